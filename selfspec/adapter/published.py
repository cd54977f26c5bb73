"""Opens a head that others have published: a `config.json` beside safetensors. None of its code is ever run."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from selfspec.adapter.audition import audition
from selfspec.adapter.files import MAX_CONFIG_BYTES
from selfspec.decoding.backend import Backend
from selfspec.errors import SelfSpecError, describe_invalid, first_line
from selfspec.heads.base import Head, Tensors
from selfspec.heads.drafting import HeadSet
from selfspec.heads.kinds import PUBLISHED, set_of
from selfspec.heads.layouts import Layout
from selfspec.hf.parts import ModelParts
from selfspec.loading.hub import Snapshot
from selfspec.utils.machine import digest

CONFIG = "config.json"
WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors")
HEAD_NAMES = re.compile("eagle|dflash|dspark|speculator|assistant|medusa", re.IGNORECASE)  # of architectures
TRAINERS_OWN = ("t2d", "verifier_lm_head.weight", "verifier_norm.weight")  # tensors that no draft reads
COMPARED_ROWS = 64  # of two embeddings
LEAST_LIKENESS = 0.9  # their mean cosine, after any fine-tuning or rounding
# By the model's name. These are listed by their makers, or in the docs of llama.cpp or transformers.
KNOWN_HEADS = {
    "llama-3.1-8b-instruct": "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat",
    "qwen3-1.7b": "AngelSlim/Qwen3-1.7B_eagle3",
    "qwen3-4b": "deepseek-ai/dspark_qwen3_4b_block7",
    "qwen3-8b": "deepseek-ai/dspark_qwen3_8b_block7",
    "qwen3-14b": "deepseek-ai/dspark_qwen3_14b_block7",
    "qwen3-32b": "AngelSlim/Qwen3-32B_eagle3",
    **{f"qwen3.5-{size.lower()}": f"z-lab/Qwen3.5-{size}-DFlash" for size in ("4B", "9B", "27B", "35B-A3B")},
    **{f"gpt-oss-{size}": f"z-lab/gpt-oss-{size}-DFlash" for size in ("20b", "120b")},
    "gemma-4-e2b-it": "google/gemma-4-e2b-it-assistant",
    **{f"gemma-4-{size.lower()}-it": f"RedHatAI/gemma-4-{size}-it-speculator.eagle3" for size in ("26B-A4B", "31B")},
}


class UnreadableConfig(SelfSpecError):
    """It is not JSON, or is larger than a head's would be."""


def known_head(model: str) -> str | None:
    """Names a head that is published for the model of this Hub id or folder."""
    return KNOWN_HEADS.get(Path(model).name.lower())


def head_config(snapshot: Snapshot) -> dict[str, Any] | None:
    """Returns the config of this folder or repository, if it is a draft head's."""
    if not snapshot.has(CONFIG):
        return None
    with (snapshot.fetch(CONFIG) / CONFIG).open("rb") as file:
        try:
            config = json.loads(file.read(MAX_CONFIG_BYTES))
        except (ValueError, RecursionError) as error:
            raise UnreadableConfig(f"{file.name} cannot be read ({error}). Download or copy it again.") from error
    if isinstance(config, dict) and (
        "draft_vocab_size" in config or HEAD_NAMES.search(str(config.get("architectures")))
    ):
        return config
    return None


@dataclass(frozen=True)
class PublishedHead:
    name: str
    config: dict[str, Any]
    files: list[Path]

    @classmethod
    def open(cls, snapshot: Snapshot) -> "PublishedHead":
        """A layout that is not known is refused before any weights are downloaded."""
        config = head_config(snapshot) or {}
        layout = Layout(snapshot.name, config)
        _kind(layout)
        files = snapshot.matching(*WEIGHTS)
        if snapshot.has("mask_embedding.pt") or not files:
            raise layout.refusal("its weights are not all in safetensors, and selfspec opens no pickle")
        folder = snapshot.fetch(*files)
        return cls(snapshot.name, config, [folder / file for file in files])

    def head_set(self, backend: Backend) -> HeadSet:
        """Builds the head for this model, and scores it."""
        layout = Layout(self.name, self.config)
        tensors = self._read(layout)
        with torch.inference_mode(False), torch.no_grad():  # later calls may be outside it
            head = _build(layout, backend.parts, tensors)
        head.spec = audition(layout, head, backend, tensors)
        return replace(set_of(head), sizes=digest(self.config))

    def _read(self, layout: Layout) -> Tensors:
        tensors: Tensors = {}
        for file in self.files:
            try:
                tensors |= load_file(file)
            except (OSError, SafetensorError) as error:
                raise SelfSpecError(f"{file} is damaged ({error}). Download or copy the head again.") from error
        return {name: tensor for name, tensor in tensors.items() if name not in TRAINERS_OWN}


def _kind(layout: Layout) -> type[Head]:
    for kind in PUBLISHED:
        if layout.architecture in kind.architectures:
            return kind
    raise layout.refusal(f"selfspec does not know its architecture, {layout.architecture}")


def _build(layout: Layout, parts: ModelParts, tensors: Tensors) -> Head:
    kind = _kind(layout)
    tensors = kind.renamed(tensors)
    try:
        spec = kind.published_spec(layout, parts)
        if outside := [tap for tap in kind.taps(spec) if not 0 <= tap < parts.depth]:
            raise layout.refusal(f"it reads the input of layer {outside[0]}, and the model has {parts.depth} layers")
        layout.check_all_read()
        head = kind(parts, spec)
    except SelfSpecError:
        raise
    except ValidationError as error:
        raise layout.refusal(f"its config.json is damaged ({describe_invalid(error)})") from error
    except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise layout.refusal(f"its config.json is damaged ({first_line(error)})") from error
    table = tensors.pop("embed_tokens.weight", None)
    if table is not None and not _is_the_models(table, parts):
        raise layout.refusal("its embed_tokens are not the model's, so it was made for another model")
    head.take_embedding(table)
    head.lm_rows = _own_lm_rows(layout, tensors, parts)
    if fault := head.misfit(tensors):
        raise layout.refusal(f"its {fault}")
    head.load(tensors)
    return head


def _is_the_models(table: Tensor, parts: ModelParts) -> bool:
    if table.ndim != 2 or table.shape[1] != parts.config.hidden_size:
        return False
    tokens = torch.linspace(0, min(len(table), parts.vocabulary_size) // 2, COMPARED_ROWS).long()
    own = parts.embedding(tokens.to(parts.device)).float().cpu()
    return bool(F.cosine_similarity(table[tokens].float(), own).mean() >= LEAST_LIKENESS)


def _own_lm_rows(layout: Layout, tensors: Tensors, parts: ModelParts) -> tuple[Tensor, Tensor] | None:
    """Takes the head's own LM head out of its tensors, if it has one. Returns the rows' tokens, and the rows."""
    rows = tensors.pop("lm_head.weight", None)
    offsets = tensors.pop("d2t", None)  # each token minus its row's number
    size = layout.get("vocab_size", default=0)
    if rows is None and offsets is None and layout.get("draft_vocab_size", default=size) == size:
        return None
    if rows is None or rows.ndim != 2:
        raise layout.refusal("it has a vocabulary of its own, and no lm_head")
    if offsets is None and len(rows) >= size:
        offsets = torch.zeros(len(rows), dtype=torch.long)
    if offsets is None or offsets.shape != rows.shape[:1]:
        raise layout.refusal("it has no d2t that names the tokens of its lm_head")
    tokens = torch.arange(len(rows)) + offsets.long()
    if tokens.min() < 0 or tokens.max() >= parts.vocabulary_size:
        raise layout.refusal(f"it drafts tokens outside the model's {parts.vocabulary_size}")
    return tokens, rows
