"""Opens a head that others have published: a `config.json` beside safetensors. None of its code is ever run."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import PreTrainedConfig

from selfspec.adapter.audition import audition
from selfspec.adapter.files import MAX_CONFIG_BYTES
from selfspec.decoding.backend import Backend
from selfspec.errors import SelfSpecError, describe_invalid, first_line
from selfspec.heads.base import HeadSpec, Tensors
from selfspec.heads.drafting import HeadSet
from selfspec.heads.kinds import PUBLISHED, set_of
from selfspec.heads.layouts import Layout
from selfspec.heads.published import Published
from selfspec.loading.hub import Snapshot

CONFIG = "config.json"
WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors")
HEAD_NAMES = re.compile("eagle|dflash|dspark|speculator|assistant|medusa", re.IGNORECASE)  # of architectures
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

    def spec(self, model: PreTrainedConfig) -> HeadSpec:
        """Reads its config, for a model whose text part has this one."""
        layout = Layout(self.name, self.config)
        kind = _kind(layout)
        with _refusing(layout):
            spec = kind.published_spec(layout, model)
        depth = model.num_hidden_layers
        if outside := [tap for tap in kind.taps(spec) if not 0 <= tap < depth]:
            raise layout.refusal(f"it reads the input of layer {outside[0]}, and the model has {depth} layers")
        layout.check_all_read()
        return spec

    def read(self) -> Tensors:
        tensors: Tensors = {}
        for file in self.files:
            try:
                tensors |= load_file(file)
            except (OSError, SafetensorError) as error:
                raise SelfSpecError(f"{file} is damaged ({error}). Download or copy the head again.") from error
        return tensors

    def head_set(self, backend: Backend) -> HeadSet:
        """Builds the head for this model, and scores it."""
        layout = Layout(self.name, self.config)
        spec = self.spec(backend.parts.config)
        tensors = self.read()
        with torch.inference_mode(False), torch.no_grad():  # later calls may be outside it
            with _refusing(layout):
                head = _kind(layout)(backend.parts, spec)
            if fault := head.misfit(tensors):
                raise layout.refusal(f"its {fault}")
            head.load(tensors)
        head.spec = audition(layout, head, backend, tensors)
        return set_of(head)


def _kind(layout: Layout) -> type[Published]:
    for kind in PUBLISHED:
        if layout.architecture in kind.architectures:
            return kind
    raise layout.refusal(f"selfspec does not know its architecture, {layout.architecture}")


@contextmanager
def _refusing(layout: Layout) -> Iterator[None]:
    try:
        yield
    except SelfSpecError:
        raise
    except ValidationError as error:
        raise layout.refusal(f"its config.json is damaged ({describe_invalid(error)})") from error
    except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise layout.refusal(f"its config.json is damaged ({first_line(error)})") from error
