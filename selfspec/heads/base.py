"""What a kind of head is: a subclass of `Head`, in a file of its own, listed in `kinds.py`.

A head guesses the model's last-layer state at a token that the model has not run yet. The model's own LM head
turns that guess into draft tokens, unless the head brings one.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from selfspec.backends.cpu.packing import is_packed, pack_head
from selfspec.errors import SelfSpecError
from selfspec.heads.borrowing import Borrowed
from selfspec.heads.learning.attention_loss import AttentionLoss
from selfspec.heads.learning.batches import Batch, Sample, collate
from selfspec.heads.learning.optimizer import Learned, precise, whiten
from selfspec.heads.learning.recipe import MAX_RANK, Recipe
from selfspec.heads.passes import HeadPass
from selfspec.hf.parts import ModelParts
from selfspec.hf.weights import copy_norm, head_like, read_weight
from selfspec.utils.files import Record
from selfspec.utils.machine import learning_dtype

MAX_RATES = 32
MAX_BORROWED = 64  # layers
WHITENING_TOKENS = 8192
REACH = 6  # levels of a draft; each costs as much as the first, and is less likely to count

Share = Annotated[float, Field(ge=0, le=1)]
Rates = Annotated[list[Share], Field(min_length=1, max_length=MAX_RATES)]
Tensors = dict[str, Tensor]
Total = Callable[[Tensor], Tensor]  # sums over the processes of a training run


class HeadSpec(Record):
    """Describes one head in an adapter's config. Its figures come from held-out text."""

    kind: str = "exit"
    layer: int = Field(default=0, ge=0)  # how many of the model's layers run on a draft; no two heads share one
    rank: int = Field(default=0, ge=0, le=MAX_RANK)  # of its LoRA, if it has one
    design: dict[str, Any] | None = None  # whatever else its kind needs to build it
    borrowed: list[Borrowed] = Field(default=[], max_length=MAX_BORROWED)  # the model's attention that it reads
    has_layer: bool = True  # a draft layer, with keys and values of its own
    agreement: Share | None = None  # how often its first choice is the model's
    copy_weight: float = Field(default=0.3, ge=0)  # of a copied token's odds, where all its own tokens weigh 1
    sharpness: float = Field(default=1.0, gt=0)  # scales its logits so that softmax gives probabilities of acceptance
    sampling_sharpness: float = Field(default=1.0, gt=0)  # likewise, for the model's own distribution
    greedy_rates: Rates = Field(default=[0.4, 0.1, 0.05, 0.03])  # that the mixture's k-th choice is accepted
    sampled_rates: Rates = Field(default=[0.4, 0.1, 0.05, 0.03])  # that its own is, at temperature 1


class Guess(NamedTuple):
    """This is what a head makes of a batch's tokens, as those at one depth of a draft."""

    normed: Tensor  # [positions, width]: the input of its LM head
    places: Tensor | slice  # which of the batch's learned positions those are


@dataclass(frozen=True)
class Regimen:
    """This is how a head of some form learns best."""

    momentum: float = 0.9
    step_tokens: int = 1024  # on a CPU, at most
    buffer_tokens: int = 32768  # likewise
    teacher_share: float = 0.4  # of the time, until that has been measured
    vocabulary_share: float = 2 / 3  # that a step scores besides its own tokens; the rest costs more than it teaches


@dataclass(frozen=True)
class ExportSource:
    """A file for another engine is made from these, and from the model."""

    tensors: Tensors  # as the adapter stores them
    token_counts: Tensor
    vocabulary: int
    tokenizer: PreTrainedTokenizerBase


class Head(ABC):
    """A head belongs to one model. It drafts after `load` and `attach`, or learns after `start_training`.

    A new kind needs a `module` and `draft`, and `unroll` to learn. The other methods' defaults suit a plain module.
    """

    kind: ClassVar[str]  # its name in `--head` and in stored files
    title: ClassVar[str]  # its name in a sentence
    summary: ClassVar[str] = (  # for the model card
        "This head drafts tokens and the model verifies them, so it generates faster with the same output."
    )
    tags: ClassVar[tuple[str, ...]] = ()  # on the Hub
    format_version: ClassVar[int] = 3  # of the adapters and checkpoints that hold it: the first that knows the kind
    is_pretrained: ClassVar[bool] = False  # a run only tunes it
    is_shipped: ClassVar[bool] = False  # it comes with a model, and an export puts it back
    is_published: ClassVar[bool] = False  # its output is not the model's state, and it drafts from its whole LM head
    settings: ClassVar[tuple[str, ...]] = ()  # the fields of a recipe that only this kind takes
    export_formats: ClassVar[Mapping[str, str]] = {}  # each `--format`, and a usual name for what it writes
    export_width: ClassVar[int] = 1  # how many times its draft vocabulary an export holds
    can_be_prefix_only: ClassVar[bool] = False  # whether it can draft from the text alone, without the last layer
    can_borrow: ClassVar[bool] = False  # whether it reads the attention in `spec.borrowed`
    bits: ClassVar[int] = 8  # of its weights and its rows of the LM head, in the CPU kernel
    sees_first_token: ClassVar[bool] = True  # not if its keys mean nothing without a token before
    reads_last_states: ClassVar[bool] = True  # whether its own entries need the last layer's output at each token

    own_layers: list[tuple[int, int]] | None = None  # as `Taps.layers`
    window: int | None = None  # the most tokens that it may attend to, if it was trained elsewhere
    reach = REACH  # the deepest draft that is worth planning
    block = 0  # if it guesses a whole block at once: the tokens of that pass...
    first_guess = 0  # ...and which of them guesses the draft's first
    lm_rows: tuple[Tensor, Tensor] | None = None  # an LM head of its own: its tokens, and their rows
    refines_logits = False

    module: nn.Module  # its weights and its forward, which training and drafting share
    model_norm: nn.Module  # the model's final norm
    attention_loss: AttentionLoss | None = None  # if its attention needs guidance while it learns

    def __init__(self, parts: ModelParts, spec: HeadSpec, place: int = 0) -> None:
        """Heads that train or draft together list their taps in a row, and this one's start at `place`."""
        self.parts = parts
        self.spec = spec
        self.place = place
        self.device = head_like(parts).device

    @classmethod
    def taps(cls, spec: HeadSpec) -> list[int]:
        """Returns the states that it reads besides the last layer's, each as the number of layers before it.

        The cache records them.
        """
        return [spec.layer]

    # Drafting

    def load(self, tensors: Tensors) -> None:
        """Takes its stored tensors."""
        like = head_like(self.parts)
        self.module.load_state_dict({name: tensor.to(like) for name, tensor in tensors.items()}, assign=True)
        self.pack()

    def pack(self) -> None:
        """Freezes the module. The CPU kernel reads it in few bits, which can change only a draft."""
        self.module.eval().requires_grad_(False)
        if is_packed(self.parts.model):
            pack_head(self.module, self.bits)

    @property
    def draft_layer(self) -> nn.Module | None:
        """Returns the part of its module that is a layer of the model's own kind, if it has one."""
        return None

    @property
    def cache_layer(self) -> int:
        """Returns the first of the cache's spare layers that are its own."""
        return self.parts.depth + self.place

    def attach(self, parts: ModelParts, place: int, prefix_only: bool) -> None:
        """Gets ready to draft for the model as it is now."""
        self.parts = parts
        self.place = place
        self.prefix_only = prefix_only
        self.model_norm = copy_norm(parts)

    @abstractmethod
    def draft(self, tokens: HeadPass) -> Tensor:
        """Returns its output at each token. That stands in for the last layer's until the token is verified."""

    def normalize(self, output: Tensor) -> Tensor:
        """Turns its output into the input of the model's LM head."""
        return self.model_norm(output)

    def refine(self, logits: Tensor, outputs: Tensor, tokens: Tensor) -> Tensor:
        """Changes the logits after these tokens, if it `refines_logits`. This is never traced."""
        return logits

    def block_inputs(self, roots: Tensor) -> Tensor:
        """Returns the inputs of a `block` that starts with these tokens, [rows, 1]."""
        raise NotImplementedError

    # Training

    @classmethod
    def check_recipe(cls, recipe: Recipe, depth: int, initial: list[HeadSpec], initial_name: str | None) -> None:
        """Refuses what it can before the model is loaded. `initial` holds the heads that `--init` names."""
        return None

    @classmethod
    def specs_to_train(cls, recipe: Recipe, parts: ModelParts, initial: list[HeadSpec]) -> list[HeadSpec]:
        return initial or [HeadSpec(kind=cls.kind)]

    @property
    def regimen(self) -> Regimen:
        return Regimen()

    def completed(self, initial: Tensors) -> Tensors:
        """Adds to a stored head's tensors those of the parts that it gains in this run."""
        return initial

    def start_training(self, initial: Tensors | None) -> dict[str, Learned]:
        """Sets the module up to learn, from stored tensors or afresh. Returns the matrices that learn."""
        self.module.to(self.device, torch.float32)
        if initial:
            self.module.load_state_dict(initial)
        return {name: Learned(weight, 1.0) for name, weight in self.module.named_parameters() if weight.ndim == 2}

    def fit(self, samples: list[Sample], total: Total, is_new: bool) -> None:
        """Learns what it can from the first texts in closed form, before any step."""
        return None

    def unroll(self, batch: Batch, steps: int) -> Iterator[Tensor]:
        """Yields its output at each position, as a draft's 1st, 2nd, ... token. `draft` must compute the same."""
        raise NotImplementedError

    def guesses(self, batch: Batch, steps: int) -> Iterator[Guess]:
        """Yields what the loss needs of `unroll`. A block head has only this."""
        for output in self.unroll(batch, steps):
            yield Guess(self.normalize(batch.at_learned(output)), slice(None))

    def whole_lm_head(self) -> Tensor:
        """Returns the matrix that turns its guesses into logits, with zeros for the tokens that it never drafts."""
        like = head_like(self.parts)
        if self.lm_rows is None:
            return read_weight(self.parts.lm_head, like)
        tokens, rows = self.lm_rows
        whole = like.new_zeros(self.parts.vocabulary_size, rows.shape[1])
        return whole.index_copy_(0, tokens.to(like.device), rows.to(like))

    @cached_property
    def training_dtype(self) -> torch.dtype:
        return learning_dtype(self.device)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.training_dtype, enabled=self.training_dtype != torch.float32)

    def fit_whiteners(self, whiteners: Tensors, samples: list[Sample], total: Total) -> None:
        """A few directions dominate a linear layer's inputs, and would hide those that tell one token from another."""
        squares = {self.module.get_submodule(name): torch.zeros_like(w) for name, w in whiteners.items()}

        def add(linear: nn.Module, inputs: tuple[Tensor]) -> None:
            rows = inputs[0].flatten(0, -2).float()
            squares[linear].addmm_(rows.T, rows)

        hooks = [linear.register_forward_pre_hook(add) for linear in squares]
        steps = self.block or 1  # asked for whole blocks, a block head guesses from fewer roots
        count = 0
        for sample in samples[:: 1 + sum(len(sample.tokens) for sample in samples) // WHITENING_TOKENS]:
            next(self.guesses(collate([sample], self.device), steps))
            count += len(sample.tokens)
        for hook in hooks:
            hook.remove()
        tokens = float(total(torch.tensor(float(count))))
        for kept, square in zip(whiteners.values(), map(total, squares.values()), strict=True):
            whitener = whiten(precise(square / square.diag().mean().clamp(min=1e-20)), tokens)
            kept.copy_((whitener / whitener.diag().mean()).float())

    def checkpoint_weights(self) -> Tensors:
        """Returns the live weights, for a checkpoint."""
        return dict(self.module.named_parameters())

    def checkpoint_constants(self) -> Tensors:
        """Returns the live tensors that `fit` sets for the whole run."""
        return {}

    @classmethod
    def from_checkpoint(cls, tensors: Tensors) -> Tensors:
        """Returns its weights in a checkpoint, under an adapter's names."""
        return tensors

    # The stored form

    def stored_tensors(self) -> Tensors:
        """Returns what an adapter keeps of a trained head."""
        return {name: weight.detach().to("cpu", torch.bfloat16) for name, weight in self.module.named_parameters()}

    def stored_shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns the shapes that this model needs the stored tensors to have."""
        return {name: tuple(weight.shape) for name, weight in self.module.named_parameters()}

    def misfit(self, tensors: Tensors) -> str | None:
        """Names a tensor that is missing, unknown or misshapen."""
        expected = self.stored_shapes()
        for name in sorted(expected.keys() | tensors.keys()):
            found = tuple(tensors[name].shape) if name in tensors else None
            if found != expected.get(name):
                return f"tensor {name} has shape {found}, but this model needs {expected.get(name)}"
        return None

    def check(self, tensors: Tensors) -> None:
        if fault := self.misfit(tensors):
            raise SelfSpecError(
                f"The adapter's {fault}. "
                "Use the adapter with the model it was made for, or make a new one with `selfspec train`."
            )

    @classmethod
    def check_spec(cls, spec: HeadSpec, depth: int | None) -> None:
        """Raises a ValueError if a stored config describes no head of this kind, for a model of `depth` layers."""
        return None

    @classmethod
    def tensor_file(cls, spec: HeadSpec) -> str:
        """Returns where its tensors lie in an adapter's folder."""
        return f"{cls.kind}.safetensors"

    @classmethod
    def json_files(cls, spec: HeadSpec, tensors: Tensors, base: str | None) -> dict[str, dict[str, Any]]:
        """Returns further files of that folder, for other programs to read."""
        return {}

    @classmethod
    def upgrade(cls, tensors: Tensors, version: int) -> Tensors:
        """Converts the tensors of an adapter of that format to today's."""
        return tensors

    # Among a model's own files, for a kind that `is_shipped`

    @classmethod
    def may_ship_with(cls, config: PreTrainedConfig) -> bool:
        """Tells whether models of this family come with one."""
        return False

    @classmethod
    def is_shipped_tensor(cls, key: str, depth: int) -> bool:
        return False

    @classmethod
    def shipped_with(cls, folder: Path, depth: int) -> tuple[HeadSpec, Tensors] | None:
        """Returns the head of this kind among a model's own files, if it has one."""
        return None

    # Export, for a kind with `export_formats`

    def export(self, format: str, path: Path, source: ExportSource) -> None:
        """Writes a new file or folder, reads it back, and raises a Mismatch if that does not hold the head.

        A kind that `is_shipped` finds the model saved in `path`, and adds itself.
        """
        raise NotImplementedError

    @classmethod
    def engine_commands(cls, format: str, family: str, model: str, export: str) -> str:
        """Returns lines for a shell, which start each engine that loads this format."""
        raise NotImplementedError
