"""Reads a whole model's config, tokenizer and weights, and downloads just the files that each needs."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GgufConfig,
)

from selfspec.errors import SelfSpecError
from selfspec.loading.gguf import check_all_used, gguf_place, is_gguf, read_header, restore_scalars, unmark
from selfspec.loading.gguf_config import complete_config
from selfspec.loading.hub import FILE_ARGUMENTS, Snapshot, explained, locate, pick
from selfspec.loading.unread import check_all_read

BASE_ARGUMENTS = ("base", "base_revision")  # which put a fine-tune on another copy of its base
OUR_ARGUMENTS = (*FILE_ARGUMENTS, *BASE_ARGUMENTS, "moved_from")  # which transformers never sees
SHARED_ARGUMENTS = (*OUR_ARGUMENTS, "trust_remote_code")
TOKENIZER_FILES = (
    *("*token*.json", "*tokenizer*.model*", "*.model", "*.tiktoken", "tekken.json", "*vocab*.json", "*vocab*.txt"),
    *("merges.txt", "bpe.codes", "emoji.json", "chat_template.*", "additional_chat_templates/*.jinja"),
)
CODE_FILES = ("*.py", "*.json", "*.txt", "custom_generate/*")  # a model's own code may read any of them


def is_wrapper(config: Any) -> bool:
    """Tells whether a language model lies inside it, beside the parts that take images."""
    return type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and "text_config" in config.sub_configs


@contextmanager
def _place(name: str, arguments: dict[str, Any], files: tuple[str, ...] = ()) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields a local folder with these optional files, and the arguments with which transformers reads it."""
    with explained(name):
        if is_gguf(name):
            with gguf_place(name, arguments, tensors=()) as place:
                yield place
            return
        snapshot = locate(name, **arguments)
        trust = pick(arguments, ("trust_remote_code",))
        if arguments.get("trust_remote_code"):
            files += CODE_FILES
        yield str(snapshot.fetch(*snapshot.matching(*files))), trust


def read_config(name: str, arguments: dict[str, Any]) -> Any:
    with explained(name):
        config = arguments.get("config")
        if isinstance(config, str):
            name = config
        elif config is not None:
            return config
        if is_gguf(name):
            return complete_config(read_header(name, arguments))
        locate(name, **arguments).fetch("config.json")
    with _place(name, arguments) as (folder, place):
        return AutoConfig.from_pretrained(folder, **place)


def read_tokenizer(name: str, arguments: dict[str, Any]) -> Any:
    with _place(name, arguments, TOKENIZER_FILES) as (folder, place):
        # `generate` reads the tokenizer too, and must never ask on the terminal.
        tokenizer = AutoTokenizer.from_pretrained(folder, **{"trust_remote_code": False} | place)
        if not tokenizer.encode("a b", add_special_tokens=False):  # what a folder with no tokenizer files gives
            raise ValueError("it has no tokenizer files")
    tokenizer.name_or_path = name
    return tokenizer


def read_model(name: str, arguments: dict[str, Any], is_text_only: bool = False) -> Any:
    """A wrapper is loaded whole, so that it still takes images."""
    config = read_config(name, arguments)
    if is_gguf(name):
        model, missing = read_gguf_piece(name, arguments, read_header(name, arguments).sizes)
        check_whole(name, missing)
        check_all_used(name, arguments, model)
        return model
    # The tokenizer comes before the weights, so that a cached model is whole.
    with _place(name, arguments, (*TOKENIZER_FILES, "generation_config.json")) as (folder, place):
        _fetch_weights(locate(name, **arguments), config, arguments)
        model, report = _from_pretrained(name, folder, arguments | place, config, is_text_only)
        check_whole(name, _lacking(report))
        check_all_read(name, Path(folder), model, report["unexpected_keys"])
    _spare_odd_layers(model)
    return model


def read_gguf_piece(name: str, arguments: dict[str, Any], tensors: Collection[str]) -> tuple[Any, set[str]]:
    """Returns the model with these of the file's tensors, and the names of the weights that it lacks."""
    arguments = arguments | {"config": read_config(name, arguments)}
    if arguments.get("device_map") is None:  # the CPU's kernel reads no GGUF blocks
        arguments["quantization_config"] = arguments.get("quantization_config") or GgufConfig(dequantize=True)
    with explained(name), gguf_place(name, arguments, tensors) as (folder, place):
        model, report = _from_pretrained(name, folder, arguments | place, arguments["config"])
    unmark(model)
    return model, _lacking(report) - restore_scalars(name, arguments, model)


def _from_pretrained(
    name: str, folder: str, arguments: dict[str, Any], config: Any, is_text_only: bool = False
) -> tuple[Any, dict[str, Any]]:
    """Returns the model, and transformers' report on its weights."""
    theirs = {key: value for key, value in arguments.items() if key not in OUR_ARGUMENTS}
    # On a GPU transformers would download kernels from the Hub, and put them in place of the layers' own forward.
    theirs.setdefault("use_kernels", theirs.get("kernel_config") is not None)
    if "config" in theirs:  # transformers applies overrides only to a config that it reads itself
        theirs["config"] = config
        overrides = [key for key in theirs if "dtype" not in key and key != "quantization_config"]
        config.update({key: theirs.pop(key) for key in overrides if hasattr(config, key)})
    is_whole = is_wrapper(config) and not (is_text_only and type(config) in MODEL_FOR_CAUSAL_LM_MAPPING)
    kind = AutoModelForImageTextToText if is_whole else AutoModelForCausalLM
    try:
        model, report = kind.from_pretrained(folder, **theirs | {"output_loading_info": True})
    except RuntimeError as error:
        if "report" not in str(error):
            raise
        raise SelfSpecError(f"The weights of {name} do not fit its config. Download or save it again.") from error
    model.name_or_path = name
    model.config.name_or_path = name
    return model, report


def _lacking(report: dict[str, Any]) -> set[str]:
    return {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}


def check_whole(name: str, missing: Collection[str]) -> None:
    if missing:
        raise SelfSpecError(
            f"{name} lacks {len(missing)} of its model's weights, such as {min(missing)}, which would be left random. "
            "Download or save it again, as a whole causal language model."
        )


def _spare_odd_layers(model: Any) -> None:
    """With AVX-512 BF16, bitsandbytes repacks 4-bit layers, and fails on sizes that its blocks do not divide."""
    for layer in (part for part in model.modules() if getattr(part, "support_avx512bf16_for_cpu", False)):
        if layer.out_features % 32 or layer.in_features % layer.weight.blocksize:
            layer.support_avx512bf16_for_cpu = False


def _fetch_weights(snapshot: Snapshot, config: Any, arguments: dict[str, Any]) -> None:
    """Downloads the one set that transformers would choose, and a native head that lies apart."""
    variant = f".{arguments['variant']}" if arguments.get("variant") else ""
    safe = [f"model{variant}.safetensors", f"model.safetensors.index{variant}.json"]
    pickled = [f"pytorch_model{variant}.bin", f"pytorch_model.bin.index{variant}.json"]
    names = {True: safe, False: pickled, None: safe + pickled}[arguments.get("use_safetensors")]
    named = getattr(config, "transformers_weights", None)
    if named:
        names = [named]
    file = next(filter(snapshot.has, names), None)
    if not file:
        raise snapshot.lacks(f"weights ({names[0]})")
    folder = snapshot.fetch(file, *filter(snapshot.has, ("mtp.safetensors", *getattr(config, "extra_files", ()))))
    if file.endswith(".json"):
        snapshot.fetch(*sorted(set(json.loads((folder / file).read_bytes()).get("weight_map", {}).values())))
