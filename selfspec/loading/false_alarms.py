"""Drops the messages of other libraries that are untrue of a SelfSpecModel, and that no user can act on."""

import logging

# By the logger that gives it. peft imports bitsandbytes for any LoRA, a head's too, and that import seeks a kernel.
MESSAGES = {
    "transformers.pipelines.base": "The model 'SelfSpecModel' is not supported for text-generation.",
    "bitsandbytes.backends.cpu.ops": "Failed to load CPU gemm_4bit_forward",
    "kernels._internals.hf_hub": "Skipping publisher trust check for 'kernels-community/quantization-bitsandbytes'",
}


def drop_false_alarms() -> None:
    for name in MESSAGES:
        logging.getLogger(name).addFilter(_is_worth_showing)  # a logger takes the same filter only once


def _is_worth_showing(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith(MESSAGES[record.name])
