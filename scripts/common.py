"""What the measuring scripts share: their options, their prompts, their tables, and models with random weights."""

import argparse
from collections.abc import Callable, Iterable, Sequence

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedModel

from selfspec.bench.prompts import Case, encode_cases, open_source, sample_tasks
from selfspec.cli.options import DEFAULT_MODEL
from selfspec.data import Prompt
from selfspec.model import SelfSpecModel

SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
# name -> family, the sizes above, other settings, and the sampling that the model ships with
SHAPES = {
    "Llama-3.1-8B": (
        "llama",
        (128256, 4096, 14336, 32, 32),
        {"num_key_value_heads": 8},
        {"temperature": 0.6, "top_p": 0.9},
    ),
    "Qwen2.5-1.5B": (
        "qwen2",
        (151936, 1536, 8960, 28, 12),
        {"num_key_value_heads": 2, "tie_word_embeddings": True},
        {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.1},
    ),
    "tiny": ("llama", (1024, 64, 128, 4, 8), {"num_key_value_heads": 2}, {"top_p": 0.9}),  # checks a script itself
}


def parser(description: str | None, per_task: int = 2) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("--model", default=DEFAULT_MODEL)
    options.add_argument("--prompts", help="by default the built-in ones")
    options.add_argument("--per-task", type=int, default=per_task)
    options.add_argument("--tasks", nargs="*", help="by default all")
    options.add_argument("--max-new-tokens", type=int, default=128)
    return options


def load_cases(
    model: SelfSpecModel, options: argparse.Namespace, change: Callable[[Prompt], Prompt] = lambda prompt: prompt
) -> list[Case]:
    tasks = sample_tasks(open_source(options.prompts, None, None, None), options.per_task)
    chosen = {task: list(map(change, tasks[task])) for task in options.tasks or tasks}
    return encode_cases(chosen, model, options.max_new_tokens)


def print_markdown(header: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header)):
        print("|", " | ".join(map(str, row)), "|")
    for row in rows:
        print(
            "|", " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row), "|", flush=True
        )
    print()


def random_model(shape: str, device: torch.device) -> PreTrainedModel:
    """In the shape of a real one, for timing a GPU with no download."""
    family, sizes, settings, sampling = SHAPES[shape]
    settings = dict(zip(SIZES, sizes, strict=True)) | settings
    config = AutoConfig.for_model(family, **settings, max_position_embeddings=32768, eos_token_id=None)
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16 if device.type == "cuda" else torch.float32
        )
    model.generation_config = GenerationConfig(do_sample=True, pad_token_id=0, **sampling)
    return model.eval()
