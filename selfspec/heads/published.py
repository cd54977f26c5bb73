"""What the heads that others publish have in common: how their files are read, fitted to a model, and written back.

Such a file may hold a copy of the model's embedding, and an LM head of its own for some of the model's tokens.
"""

from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedConfig

from selfspec.errors import SelfSpecError
from selfspec.heads.base import ExportSource, Head, HeadSpec, Regimen, Tensors
from selfspec.heads.layouts import Layout
from selfspec.heads.learning.optimizer import Learned
from selfspec.heads.learning.recipe import Recipe
from selfspec.heads.pretrained import PretrainedHead
from selfspec.utils.files import Mismatch, json_bytes, reading_back

CONFIG = "config"  # the key of a design that holds the head's whole config.json
TABLE = "embed_tokens.weight"
ROWS = "lm_head.weight"
OFFSETS = "d2t"  # each token minus the number of its row
TRAINERS_OWN = ("t2d", "verifier_lm_head.weight", "verifier_norm.weight")  # no draft reads these
COMPARED_ROWS = 64  # of two embeddings
LEAST_LIKENESS = 0.9  # their mean cosine, after any fine-tuning or rounding

Value = TypeVar("Value")


class Published(Head):
    """It takes its tensors under the file's own names."""

    is_published = True
    architectures: ClassVar[tuple[str, ...]]  # that the configs of such heads name

    @classmethod
    @abstractmethod
    def read_design(cls, layout: Layout, model: PreTrainedConfig) -> dict[str, Any]:
        """Reads every setting that it knows. `model` is the config of the model's text part."""

    @classmethod
    def published_spec(cls, layout: Layout, model: PreTrainedConfig) -> HeadSpec:
        return HeadSpec(kind=cls.kind, design=cls.read_design(layout, model) | {CONFIG: layout.config})

    @classmethod
    def renamed(cls, named: Mapping[str, Value]) -> dict[str, Value]:
        """Gives the file's tensors the names of its module, and leaves out those that it has no use for."""
        return dict(named)

    @property
    def config(self) -> dict[str, Any]:
        return dict((self.spec.design or {})[CONFIG])

    def load(self, tensors: Tensors) -> None:
        super().load(self._take_ends(self.renamed(tensors)))

    def misfit(self, tensors: Tensors) -> str | None:
        named = self.renamed(tensors)
        if TABLE in named and not self._is_the_models(named[TABLE]):
            return "embed_tokens are not the model's, so it was made for another model"
        return self._misfit_of_rows(named.get(ROWS), named.get(OFFSETS)) or super().misfit(_of_module(named))

    def _take_ends(self, named: Tensors) -> Tensors:
        """Takes what it needs of the file's embedding and LM head, and returns the module's own tensors."""
        rows = named.get(ROWS)
        self.lm_rows = None if rows is None else (_tokens_of(rows, named.get(OFFSETS)), rows)
        self.take_embedding(named.get(TABLE))
        return _of_module(named)

    def take_embedding(self, table: Tensor | None) -> None:
        """Is shown the file's copy of the model's embedding, if there is one."""
        return None

    def embedding_scale(self, table: Tensor) -> float:
        """A file's table may lack the multiplier that Gemma's embedding applies."""
        theirs, own = self._compared_rows(table)
        return float(theirs.norm() / own.norm())

    def _is_the_models(self, table: Tensor) -> bool:
        if table.ndim != 2 or table.shape[1] != self.parts.config.hidden_size:
            return False
        return bool(F.cosine_similarity(*self._compared_rows(table)).mean() >= LEAST_LIKENESS)

    @torch.no_grad()
    def _compared_rows(self, table: Tensor) -> tuple[Tensor, Tensor]:
        parts = self.parts
        tokens = torch.linspace(0, min(len(table), parts.vocabulary_size) // 2, COMPARED_ROWS).long()
        return table[tokens].float(), parts.embedding(tokens.to(parts.device)).float().cpu()

    def _misfit_of_rows(self, rows: Tensor | None, offsets: Tensor | None) -> str | None:
        layout = Layout(self.title, self.config)
        size = layout.get("vocab_size", default=0)
        if rows is None and offsets is None and layout.get("draft_vocab_size", default=size) == size:
            return None
        if rows is None or rows.shape[1:] != (self.output_width,):
            return f"vocabulary is its own, and it has no lm_head of width {self.output_width}"
        if len(rows) < size if offsets is None else offsets.shape != rows.shape[:1]:
            return "lm_head has no d2t that names its tokens"
        tokens = _tokens_of(rows, offsets)
        if tokens.min() < 0 or tokens.max() >= self.parts.vocabulary_size:
            return f"lm_head has tokens outside the model's {self.parts.vocabulary_size}"
        return None

    @property
    def output_width(self) -> int:
        """Counts the features that go into its LM head."""
        return int(self.parts.config.hidden_size)


def _of_module(named: Tensors) -> Tensors:
    return {name: tensor for name, tensor in named.items() if name not in (TABLE, ROWS, OFFSETS, *TRAINERS_OWN)}


def _tokens_of(rows: Tensor, offsets: Tensor | None) -> Tensor:
    return torch.arange(len(rows)) + (0 if offsets is None else offsets.long())


class Fittable(Published, PretrainedHead):
    """`train --init` fits it to another model than its own. Its vocabulary, norms and tables stay as they are."""

    format_version = 6
    summary = "This is a published head, fitted to this model. It makes the same output come faster."
    export_width = 1
    unused_settings: ClassVar[tuple[str, ...]] = ("vocabulary", "state_weight")  # of a recipe
    frozen: ClassVar[tuple[str, ...]] = ()  # linear layers that get no LoRA

    @classmethod
    def check_recipe(cls, recipe: Recipe, depth: int, initial: list[HeadSpec], initial_name: str | None) -> None:
        if not initial:
            raise SelfSpecError(f"selfspec trains no new {cls.title}. Name a published one with --init.")
        if changed := recipe.changed(cls.unused_settings):
            raise SelfSpecError(f"{changed[0]} does not apply to {initial_name}. Leave it out.")

    @property
    def regimen(self) -> Regimen:
        return Regimen(vocabulary_share=1 / 8)  # since its vocabulary may be the model's whole one

    def start_training(self, initial: Tensors | None) -> dict[str, Learned]:
        assert initial
        weights = self._take_ends(self.renamed(initial))
        copies = {name: tensor.to(self.device, copy=True) for name, tensor in weights.items()}
        self.module.load_state_dict(copies, assign=True)
        keys = self.renamed({key: key for key in initial})
        return self.add_lora(initial, {name: key for name, key in keys.items() if name not in self.frozen})

    @classmethod
    def check_spec(cls, spec: HeadSpec, depth: int | None) -> None:
        if spec.layer or not isinstance((spec.design or {}).get(CONFIG), dict):
            raise ValueError("a published head needs a design with its config, and has no layer")
        if depth and not all(0 <= tap < depth for tap in cls.taps(spec)):
            raise ValueError("a tap lies outside the model")

    @torch.no_grad()
    def export(self, format: str, path: Path, source: ExportSource) -> None:
        """Writes the config and the tensors that it came with. Only their values have changed."""
        tensors = dict(source.tensors)
        if TABLE in tensors:
            tensors[TABLE] = self.fresh_table(tensors[TABLE])
        path.mkdir()
        save_file(tensors, path / "model.safetensors", {"format": "pt"})
        (path / "config.json").write_bytes(json_bytes(self.config))
        # An engine given a wrong head still writes the right text, only slower, so no one else would notice.
        with reading_back():
            stored = load_file(path / "model.safetensors")
            for key, tensor in tensors.items():
                if not torch.equal(stored[key], tensor):
                    raise Mismatch(f"its tensor {key} is not the head's")

    def fresh_table(self, table: Tensor) -> Tensor:
        """The head has learned from this model's embedding, of which the file's copy may be stale."""
        parts = self.parts
        count = min(len(table), parts.vocabulary_size)
        own = parts.embedding(torch.arange(count, device=parts.device)).cpu()
        return torch.cat([(own * self.embedding_scale(table)).to(table.dtype), table[count:]])
