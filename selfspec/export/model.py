"""Writes a model with its head: as a folder whose stock `generate` speculates, or as its makers would ship it."""

import gc
import logging
import shutil
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer

from selfspec.adapter.config import check_architecture
from selfspec.adapter.files import Adapter, load_adapter, save_adapter
from selfspec.adapter.hub import ADAPTER_FOLDER, open_adapter
from selfspec.backends.choosing import choose_backend
from selfspec.errors import SelfSpecError, first_line
from selfspec.heads.base import ExportSource
from selfspec.heads.kinds import copy_shipped_head, find_shipped_head
from selfspec.hf.parts import ModelParts, stop_tokens
from selfspec.loading.base import load_base, load_config, load_tokenizer
from selfspec.loading.checkpoints import is_wrapper
from selfspec.loading.fine_tunes import is_fine_tune, merge, unwrap
from selfspec.loading.hub import locate, pick
from selfspec.model import SelfSpecModel, runtime_of, source_of
from selfspec.serving import STUB
from selfspec.utils.files import Mismatch, reading_back, staging
from selfspec.utils.logs import silenced
from selfspec.utils.machine import fit_threads

logger = logging.getLogger(__name__)

PROBE = "The tide rises twice a day, because the Moon pulls on the sea.\ndef f(x):\n    return x + 42  # Zoë's 月"
PROBE_TOKENS = 48
# How far logits may move, as a share of their spread. Scrambled weights move them by about 1.
IN_FLOAT32 = 0.002
IN_FEWER_BITS = 0.05
BY_A_ROUNDED_MERGE = 0.25
MIXED_FOLDER = "holds both weights and a peft fine-tune. Move one of them to a folder of its own."
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


@dataclass(frozen=True)
class Expected:
    """This is what the source does, and so what its export must do."""

    logits: Tensor
    stop_tokens: set[int]
    tokenizer: Any
    has_adapter: bool
    ships_a_head: bool


def export_model(output: Path, name: str, adapter: str | None, merges: bool = False, **loader: Any) -> None:
    fit_threads()
    with staging(output) as staged, ExitStack() as later:
        if merges and not loader.get("quantize"):
            loader = _for_merging(loader)
        elif merges:  # quantised only after the merge, or rounding would undo a small change
            merged = staged.with_name("merged")
            plain = _for_merging(pick(loader, ("dtype", "trust_remote_code", "base")))
            loader.pop("base", None)
            _check(merged, _write(merged, name, adapter, True, plain), plain)
            name = str(merged)
            adapter = None
            merges = False
            later.enter_context(silenced("selfspec.model"))  # they were given, and would now name a scratch folder
        _check(staged, _write(staged, name, adapter, merges, loader), loader)


def write_with_head(folder: Path, format: str, name: str, head: Adapter, merges: bool, loader: dict[str, Any]) -> None:
    """Writes a checkpoint in the layout of the model with which the head came. A LoRA is merged."""
    if is_fine_tune(name, **loader):
        loader = _for_merging(loader)
    elif merges:
        raise SelfSpecError(f"{name} has no LoRA to merge. Leave out --merge.")
    _check(folder, _write_with_head(folder, format, name, head, loader), loader)


def _write_with_head(folder: Path, format: str, name: str, head: Adapter, loader: dict[str, Any]) -> Expected:
    whole, tuned = unwrap(load_base(name, pack=False, **loader))
    tokenizer = load_tokenizer(name, **loader)
    check_architecture(head.config.base, whole.config)
    if _is_quantized(whole):
        raise SelfSpecError(
            f"{name} is quantised, and the engines would take its head to be so too. "
            "Give the unquantised model as --model, and the head as --adapter."
        )
    if tuned is None and hasattr(whole, "peft_config"):
        raise SelfSpecError(f"{name} {MIXED_FOLDER}")
    whole = _merge(tuned, tokenizer) if tuned else whole
    logits = _logits(whole, tokenizer)
    stops = stop_tokens(whole)
    revision = None if tuned else loader.get("revision")
    tokenizer.save_pretrained(folder)
    if not is_wrapper(whole.config):
        whole = _in_wrapper(whole, head.config.base.origin or whole.name_or_path)
        revision = None
        # Under a wrapper transformers may choose another class for the same files, with a special token of its own.
        reread = AutoTokenizer.from_pretrained(folder, config=whole.config, **pick(loader, ("trust_remote_code",)))
        tokenizer = reread if reread.encode(PROBE) == tokenizer.encode(PROBE) else tokenizer
    whole.save_pretrained(folder)
    if is_wrapper(whole.config):
        _copy_processor(whole.name_or_path, revision, folder)
    (spec,) = head.config.exits
    content = ExportSource(head.heads[spec.layer], head.token_counts, head.config.vocabulary, tokenizer)
    head.config.kind(ModelParts(whole), spec).export(format, folder, content)
    return Expected(logits, stops, tokenizer, has_adapter=False, ships_a_head=True)


def _in_wrapper(model: Any, origin: str) -> Any:
    """A fine-tune of the language model alone has lost its base's vision tower, and the names that go with it."""
    try:
        if model.config.base_config_key != "text_config" or not is_wrapper(load_config(origin)):
            return model
        wrapper = load_base(origin, pack=False, dtype=model.dtype, device="cpu")
    except SelfSpecError as error:
        logger.warning("The export holds the language model alone, without its base's vision tower. %s", error)
        return model
    wrapper.model.language_model = model.to("cpu").model
    wrapper.lm_head = model.lm_head
    wrapper.config.text_config = model.config
    wrapper.generation_config = model.generation_config
    wrapper.config.tie_word_embeddings = model.config.tie_word_embeddings
    model.config.architectures = None
    return wrapper


def _for_merging(loader: dict[str, Any]) -> dict[str, Any]:
    """In 16 bits a merge would round away part of the fine-tune. In 32 the model may outgrow a GPU."""
    return {"dtype": torch.float32} | ({} if loader.get("device_map") else {"device": "cpu"}) | loader


def _write(folder: Path, name: str, adapter: str | None, merges: bool, loader: dict[str, Any]) -> Expected:
    if adapter:
        open_adapter(adapter)  # which refuses a published head
    # Unpacked, since transformers must read the folder: `quantize` then means bitsandbytes.
    with silenced("selfspec.runtime.runtime"):  # on speed, for a model that will only be saved
        model = SelfSpecModel.from_pretrained(name, adapter, pack=False, remember=False, **loader)
    _check_merging(model, name, merges)
    source = source_of(model)
    head = runtime_of(model).adapter
    tokenizer = model.tokenizer
    whole = model.base
    folder.mkdir()
    tokenizer.save_pretrained(folder)
    if whole.config.get_text_config(decoder=True) is not whole.config:
        _copy_processor(whole.name_or_path, None if merges else source.arguments.get("revision"), folder)
    if head:
        save_adapter(head.without_local_path(), folder / ADAPTER_FOLDER)
    ships_a_head = bool(runtime_of(model).heads and not head)
    if ships_a_head:
        copy_shipped_head(runtime_of(model).backend.parts, source.arguments, folder)
    (folder / "custom_generate").mkdir()
    (folder / "custom_generate" / "generate.py").write_text(STUB)

    if merges:
        whole = _merge(runtime_of(model).tuned, tokenizer)
    expected = Expected(_logits(whole, tokenizer), stop_tokens(whole), tokenizer, bool(head), ships_a_head)
    if _is_quantized(whole):
        # A forward pass may rearrange quantised weights for the hardware, as bitsandbytes does on a CPU with
        # AVX-512 BF16. So the model that is saved is one that has never run.
        del model, whole
        gc.collect()
        whole = load_base(source.name, pack=False, **source.arguments | loader)
    # transformers cannot undo its reading of a checkpoint that was quantised already.
    layout = {"save_original_format": False} if _is_quantized(whole) and not loader.get("quantize") else {}
    try:
        whole.save_pretrained(folder, **layout)
    except (NotImplementedError, ValueError) as error:
        raise Mismatch(f"transformers cannot save this model ({first_line(error)})") from error
    return expected


def _check(folder: Path, expected: Expected, loader: dict[str, Any]) -> None:
    """It reads the files alone, since they must say themselves how they are rounded or quantised."""
    gc.collect()  # so that the source and its export need not fit in memory together
    place = {key: value for key, value in loader.items() if key in ("device", "device_map", "trust_remote_code")}
    with reading_back():
        model = load_base(str(folder), pack=False, **place)
        tokenizer = load_tokenizer(str(folder), **place)
        if _habits(tokenizer) != _habits(expected.tokenizer):
            raise Mismatch("its tokenizer or chat template differs from the source's")
        if stop_tokens(model) != expected.stop_tokens:
            raise Mismatch("it stops at other tokens than the source")
        is_exact = model.dtype.itemsize > 2 and not _is_quantized(model)
        _compare(_logits(model, tokenizer), expected.logits, IN_FLOAT32 if is_exact else IN_FEWER_BITS, "its files")
        if expected.ships_a_head and not find_shipped_head(choose_backend(model).parts, {}):
            raise Mismatch("the model's own head does not load again")
        if expected.has_adapter:
            load_adapter(folder / ADAPTER_FOLDER)  # which holds each tensor against its checksum


def _merge(tuned: Any, tokenizer: Any) -> Any:
    before = _logits(tuned, tokenizer)
    merged = merge(tuned)
    is_exact = merged.dtype.itemsize > 2
    tolerance = IN_FEWER_BITS if is_exact else BY_A_ROUNDED_MERGE
    _compare(_logits(merged, tokenizer), before, tolerance, "the merged weights")
    rounding = " Rounding them to 16 bits can change a few tokens; leave out --dtype to keep those."
    logger.warning("Merged the fine-tune into its base's weights.%s", "" if is_exact else rounding)
    return merged


@torch.no_grad()
def _logits(model: Any, tokenizer: Any) -> Tensor:
    ids = torch.tensor([tokenizer.encode(PROBE)[:PROBE_TOKENS]], device=model.device)
    logits = model(input_ids=ids, use_cache=False).logits[0].float().cpu()
    return logits - logits.mean(-1, keepdim=True)


def _compare(found: Tensor, expected: Tensor, tolerance: float, what: str) -> None:
    gap = float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).mean())
    if not gap <= tolerance:  # also if it is NaN
        raise Mismatch(f"{what} give other logits than the source ({gap:.1%} apart, where {tolerance:.1%} may be)")


def _habits(tokenizer: Any) -> tuple[object, ...]:
    return tokenizer.get_vocab(), tokenizer.encode(PROBE), tokenizer.chat_template, tokenizer.eos_token_id


def _is_quantized(model: Any) -> bool:
    return getattr(model, "is_quantized", False)


def _copy_processor(name: str, revision: str | None, folder: Path) -> None:
    """A wrapper takes no images without these. They go as files, since loading them needs the libraries for images."""
    snapshot = locate(name, revision=revision)
    for file in filter(snapshot.has, PROCESSOR_FILES):
        shutil.copyfile(snapshot.fetch(file) / file, folder / file)


def _check_merging(model: SelfSpecModel, name: str, merges: bool) -> None:
    is_fine_tune = runtime_of(model).tuned is not None
    if hasattr(model.base, "peft_config") and not is_fine_tune:
        raise SelfSpecError(f"{name} {MIXED_FOLDER}")
    if is_fine_tune and not merges:
        raise SelfSpecError(
            f"{name} is a peft fine-tune, and an exported folder needs whole weights. "
            "Add --merge, or run it as it is with `selfspec serve`."
        )
    if merges and not is_fine_tune:
        raise SelfSpecError(f"{name} has no LoRA to merge. Leave out --merge.")
