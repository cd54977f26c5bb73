"""The exit head is the default. It drafts from the state that a token has after the model's first layers.

Verifying goes on from those states, so no token meets a layer twice. `exit_module.py` has the head's forward.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from selfspec.backends.cpu.packing import is_packed
from selfspec.errors import SelfSpecError
from selfspec.heads.base import Head, HeadSpec, Regimen, Tensors, Total
from selfspec.heads.borrowing import BorrowedAttention
from selfspec.heads.exit_files import FUSE, PEFT_PREFIX, lora_settings, with_third_input
from selfspec.heads.exit_module import QUERY, ExitModule
from selfspec.heads.learning.attention_loss import AttentionLoss
from selfspec.heads.learning.batches import Batch, Sample, UnrolledLayer, chunks, collate, shift, unit
from selfspec.heads.learning.optimizer import Learned
from selfspec.heads.learning.recipe import Recipe
from selfspec.heads.learning.regression import regress
from selfspec.heads.passes import HeadPass
from selfspec.hf.parts import ModelParts
from selfspec.hf.weights import plain_linear

DEFAULT_RANK = 96
# `fuse` writes this many times larger than the last layer's output. The draft layer normalises its input, so its
# frozen branches then start as a small correction instead of undoing the ridge regression.
HEADROOM = 8.0
LORA_STEP = 5.0  # LoRA learns this many times faster than `fuse`, which starts near its goal
QUERY_STEP = 2.0  # and that of the queries this many, as they start near theirs too
# A head with no draft layer is nearly linear. It learns best from a few long steps, over all its text at once.
LINEAR_STEP = 9.0
LINEAR = Regimen(momentum=0.5, step_tokens=8192, buffer_tokens=131072, teacher_share=0.62, vocabulary_share=1 / 4)
FROZEN = (f"{QUERY}.weight", "attention.centre", "attention.gain")  # fitted in closed form, and then left alone


class ExitHead(Head):
    kind = "exit"
    title = "exit head"
    format_version = 5
    can_be_prefix_only = True
    can_borrow = True
    bits = 4
    summary = (
        "With this head the model's first layers draft tokens and its other layers verify them, so it generates\n"
        "faster with the same output. It loads with selfspec, not as a peft adapter of the base."
    )
    settings = ("exit_layers", "rank", "borrowed", "draft_layer", "prefix_only_share")
    module: ExitModule

    def __init__(self, parts: ModelParts, spec: HeadSpec, place: int = 0) -> None:
        super().__init__(parts, spec, place)
        self.module = ExitModule(parts, spec)

    # Drafting

    @torch.no_grad()
    def load(self, tensors: Tensors) -> None:
        """Merges each LoRA into a copy of its matrix."""
        dtype = torch.bfloat16 if is_packed(self.parts.model) else self.parts.dtype  # rounding changes only drafts
        self.module.fuse = plain_linear(tensors[FUSE].to(self.device, dtype))
        for name, weight in self._frozen().items():
            weight.copy_(tensors[PEFT_PREFIX + name])
        for name in self.module.lora_targets:
            a = tensors[f"{PEFT_PREFIX}{name}.lora_A.weight"].to(self.device, torch.float32)
            b = tensors[f"{PEFT_PREFIX}{name}.lora_B.weight"].to(self.device, torch.float32)
            linear: Any = self.module.get_submodule(name)
            merged = linear.weight.to(torch.float32, copy=True).addmm_(b, a)
            self.module.set_submodule(name, plain_linear(merged.to(dtype), linear.bias))
        self.pack()

    @property
    def draft_layer(self) -> nn.Module | None:
        return self.module.twin

    def draft(self, tokens: HeadPass) -> Tensor:
        exits = tokens.state(self.spec.layer)
        exits_before = tokens.parent_state(self.spec.layer)
        finals_before = torch.zeros_like(exits) if self.prefix_only else tokens.parent_state()
        states, found = self.module.inputs(exits, finals_before, exits_before, (tokens.rotations, tokens.borrow))
        if self.prefix_only and found is not None:  # it depends on where the round began
            found = torch.zeros_like(found)
        return self.module(states, found, tokens.run_layer)

    def normalize(self, output: Tensor) -> Tensor:
        """A regression shrinks where it is unsure. A norm would undo that, and make every guess look certain."""
        normed = self.model_norm(output)
        return normed if self.spec.has_layer else normed * output.square().mean(-1, keepdim=True).sqrt()

    def _frozen(self) -> Tensors:
        attention = self.module.attention
        if not attention:
            return {}
        query: Any = getattr(attention.query, "base_layer", attention.query)
        return dict(zip(FROZEN, (query.weight, attention.centre, attention.gain), strict=True))

    # Training

    @classmethod
    def check_recipe(cls, recipe: Recipe, depth: int, initial: list[HeadSpec], initial_name: str | None) -> None:
        ranks = {spec.layer: spec.rank for spec in initial}
        layers = recipe.exit_layers or list(ranks) or [1]
        if len(set(layers)) < len(layers):
            raise SelfSpecError(f"The exit layers {layers} name a layer twice.")
        for layer in layers:
            _check_layer(layer, depth)
            if ranks and layer not in ranks:
                raise SelfSpecError(f"{initial_name} has no head at exit {layer}. It has {sorted(ranks)}.")
            if ranks and recipe.rank not in (None, ranks[layer]):
                raise SelfSpecError(f"{initial_name} has rank {ranks[layer]}, not {recipe.rank}. Leave rank out.")
        if initial and recipe.draft_layer not in (None, initial[0].has_layer):
            raise SelfSpecError(
                f"A draft layer cannot be added to {initial_name} or taken away. Leave draft_layer out."
            )
        if initial and initial[0].borrowed and recipe.borrowed is not None:
            raise SelfSpecError(f"{initial_name} has chosen the attention that it borrows. Leave borrowed out.")

    @classmethod
    def specs_to_train(cls, recipe: Recipe, parts: ModelParts, initial: list[HeadSpec]) -> list[HeadSpec]:
        """An accelerator can afford to try several exits, and writes enough text for a draft layer to learn from."""
        known = {spec.layer: spec for spec in initial}
        rank = recipe.rank or DEFAULT_RANK
        on_cpu = parts.device.type == "cpu"
        has_layer = not on_cpu if recipe.draft_layer is None else recipe.draft_layer
        wanted = (1,) if on_cpu else (1, 2, 4)
        deepest = max(1, parts.depth // 4)
        usual = {min(layer, deepest) for layer in wanted}
        layers = recipe.exit_layers or list(known) or sorted(usual)
        return [known.get(layer) or HeadSpec(layer=layer, rank=rank, has_layer=has_layer) for layer in layers]

    @property
    def regimen(self) -> Regimen:
        return Regimen() if self.spec.has_layer else LINEAR

    def completed(self, initial: Tensors) -> Tensors:
        """A head that begins to borrow gives no weight to what it finds, and so drafts as before."""
        if not self.module.attention or FUSE not in initial or any(QUERY in name for name in initial):
            return initial
        added = {name: torch.zeros(shape) for name, shape in self.stored_shapes().items() if ".attention." in name}
        return initial | added | {FUSE: F.pad(initial[FUSE], (0, len(self.module.attention.gain)))}

    def start_training(self, initial: Tensors | None) -> dict[str, Learned]:
        from peft import LoraConfig, get_peft_model

        module = self.module
        width = self.parts.config.hidden_size
        for weight in module.parameters():  # a CPU's LayerNorm refuses narrower weights than its input
            weight.data = weight.data.to(self.training_dtype if weight.ndim > 1 else torch.float32)
        module.fuse.float()
        self.scale = torch.zeros((), device=self.device)  # the usual size of what `fuse` writes
        self.query_scale = torch.zeros((), device=self.device)  # and of a query
        self.whitener = torch.zeros(module.fuse.in_features, module.fuse.in_features, device=self.device)
        self.lora_whiteners = {  # wider inputs would cost too much
            name: torch.eye(width, device=self.device)
            for name in module.lora_targets
            if module.get_parameter(f"{name}.weight").shape[1] == width and name != QUERY
        }
        if module.twin:
            self.attention_loss = AttentionLoss(module.twin, self.scale)
        get_peft_model(module, LoraConfig(**lora_settings(self.spec.rank, module.lora_targets)))
        if module.attention:
            module.attention.query.cast_input_dtype_enabled = False  # type: ignore[assignment]  # autocast would undo it
        unused = module.get_parameter("fuse.original_module.weight")  # peft trains a copy
        unused.data = unused.new_empty(0)
        if initial:
            for name, tensor in self._stored().items():
                tensor.data.copy_(initial[name])
        return {name: self._learned(name, weight) for name, weight in self.checkpoint_weights().items()}

    def _learned(self, name: str, weight: Tensor) -> Learned:
        """Steps are relative to the frozen weights' size, so that one learning rate suits every model."""
        if name.startswith("fuse."):
            return Learned(weight, self.scale, self.whitener, 1 if self.spec.has_layer else LINEAR_STEP)
        if name.startswith(f"{QUERY}.lora_A"):  # its inputs are the first of `fuse`, whose whitener is triangular
            return Learned(weight, QUERY_STEP, self.whitener[: weight.shape[1], : weight.shape[1]])
        if name.startswith(QUERY):
            return Learned(weight, self.query_scale, haste=QUERY_STEP)
        if ".lora_A" in name:
            whitener = self.lora_whiteners.get(name.partition(".lora_A")[0])
            return Learned(weight, LORA_STEP, whitener)
        frozen = self.module.get_parameter(name.partition(".lora_B")[0] + ".base_layer.weight")
        return Learned(weight, LORA_STEP * float(frozen.float().norm()) / self.spec.rank**0.5)

    def fit(self, samples: list[Sample], total: Total, is_new: bool) -> None:
        """Regresses the queries on the states, and then the last layer's output on the states and what was found."""
        fuse = self.module.get_parameter("fuse.modules_to_save.default.weight")
        counts = fuse.new_tensor([len(sample.learned) for sample in samples])
        sizes = fuse.new_tensor([sample.scale for sample in samples])
        self.scale.fill_(HEADROOM * total(counts @ sizes) / total(counts.sum()) if self.module.twin else 1)
        if self.module.attention:
            self._fit_attention(self.module.attention, samples, total)

        def pairs() -> Iterator[tuple[Tensor, Tensor]]:
            for batch in self._batches(samples):
                states, found = self._inputs(batch, batch.states[0], 0)
                inputs = states if found is None else torch.cat([states, found], -1)
                yield batch.at_learned(inputs), batch.at_learned(batch.states[0])

        weights = regress(pairs(), self.whitener, len(fuse), self.training_dtype, total)
        if is_new:
            fuse.copy_(weights).mul_(self.scale)
        del weights  # which are large, and the next fit needs room too
        if self.lora_whiteners:
            self.fit_whiteners(self.lora_whiteners, samples, total)

    def _fit_attention(self, attention: BorrowedAttention, samples: list[Sample], total: Total) -> None:
        query: Any = attention.query
        outputs, inputs = query.base_layer.weight.shape
        squares = (sample.queries.float().square().mean() for sample in samples if sample.queries is not None)
        self.query_scale.copy_((total(sum(squares, torch.zeros(()))) / total(torch.tensor(len(samples)))).sqrt())
        if attention.gain.any():  # an earlier run has fitted it
            return

        def pairs() -> Iterator[tuple[Tensor, Tensor]]:
            for chunk in chunks(samples):
                states = [torch.cat([text.states[1 + self.place], shift(text.states[0])], 1) for text in chunk]
                asked = [text.queries[text.learned] for text in chunk if text.queries is not None]
                learned = [own[text.learned] for own, text in zip(states, chunk, strict=True)]
                yield torch.cat(learned).to(self.device), torch.cat(asked).to(self.device)

        whitener = self.whitener.new_empty(inputs, inputs)
        query.base_layer.weight.copy_(regress(pairs(), whitener, outputs, self.training_dtype, total))
        down = query.lora_A.default.weight
        down.copy_(torch.randn(down.shape, generator=torch.Generator().manual_seed(0)).to(down) @ whitener.T)
        down.div_(inputs**0.5)
        attention.gain.fill_(1)
        some = next(self._batches(samples), None)
        found = some.at_learned(self._inputs(some, some.states[0], 0)[1]) if some else attention.gain[None][:0]
        attention.even_out(found, total)

    def _batches(self, samples: list[Sample]) -> Iterator[Batch]:
        return (collate(chunk, self.device) for chunk in chunks(samples))

    def _inputs(self, batch: Batch, finals: Tensor, step: int) -> tuple[Tensor, Any]:
        dtype = self.training_dtype
        exits = batch.states[1 + self.place].to(dtype)
        finals_before = shift(finals.to(dtype) * batch.has_history)
        with self.autocast():
            states, found = self.module.inputs(
                exits, finals_before, shift(exits), batch.lender(self.parts, step, dtype)
            )
        return states, None if found is None else found * batch.has_history

    def unroll(self, batch: Batch, steps: int) -> Iterator[Tensor]:
        finals = batch.states[0]  # the model's own at first, and then the head's guesses
        twin = self.module.twin
        layer = twin and UnrolledLayer(self.parts, twin, finals, batch.positions)
        for step in range(steps):
            # In a linear head only the first step teaches the queries, which saves a third of the work.
            with torch.set_grad_enabled(torch.is_grad_enabled() and bool(twin or not step)):
                inputs = self._inputs(batch, finals, step)
            with self.autocast():
                finals = self.module(*inputs, layer).float()
            finals = unit(finals) if twin else finals
            yield finals

    def checkpoint_weights(self) -> Tensors:
        return {name: weight for name, weight in self.module.named_parameters() if weight.requires_grad}

    def checkpoint_constants(self) -> Tensors:
        whiteners = {f"{name}.whitener": whitener for name, whitener in self.lora_whiteners.items()}
        borrowing = self._frozen() | {"query_scale": self.query_scale} if self.module.attention else {}
        return whiteners | borrowing | {"whitener": self.whitener, "scale": self.scale}

    @classmethod
    def from_checkpoint(cls, tensors: Tensors) -> Tensors:
        """Drops what peft adds to the names while it trains."""
        return {
            FUSE if name.startswith("fuse.") else PEFT_PREFIX + name.replace(".default.", "."): tensor
            for name, tensor in tensors.items()
            if name.endswith(".default.weight") or name in FROZEN
        }

    # The stored form is the module's LoRA, as peft would save it, and the matrices that are not the model's

    def _stored(self) -> Tensors:
        return self.from_checkpoint(self.checkpoint_weights() | self._frozen())

    def stored_tensors(self) -> Tensors:
        return {
            name: tensor.detach().to("cpu", torch.bfloat16).contiguous() for name, tensor in self._stored().items()
        }

    def stored_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = {PEFT_PREFIX + name: tuple(weight.shape) for name, weight in self._frozen().items()}
        shapes[FUSE] = tuple(self.module.fuse.weight.shape)
        for name in self.module.lora_targets:
            outputs, inputs = self.module.get_parameter(f"{name}.weight").shape
            shapes[f"{PEFT_PREFIX}{name}.lora_A.weight"] = (self.spec.rank, inputs)
            shapes[f"{PEFT_PREFIX}{name}.lora_B.weight"] = (outputs, self.spec.rank)
        return shapes

    @classmethod
    def check_spec(cls, spec: HeadSpec, depth: int | None) -> None:
        if spec.design or not (spec.layer and spec.rank):
            raise ValueError("an exit head needs a layer and a rank from 1 on, and has no design")
        if not (spec.has_layer or spec.borrowed):
            raise ValueError("an exit head needs a draft layer or borrowed attention")
        if depth:
            _check_layer(spec.layer, depth)

    @classmethod
    def tensor_file(cls, spec: HeadSpec) -> str:
        return f"exit-{spec.layer}/adapter_model.safetensors"

    @classmethod
    def json_files(cls, spec: HeadSpec, tensors: Tensors, base: str | None) -> dict[str, dict[str, Any]]:
        from peft import LoraConfig

        names = (name.removeprefix(PEFT_PREFIX) for name in tensors if ".lora_A" in name)
        targets = sorted(name.removesuffix(".lora_A.weight") for name in names)
        lora = LoraConfig(**lora_settings(spec.rank, targets), base_model_name_or_path=base)
        return {f"exit-{spec.layer}/adapter_config.json": lora.to_dict() | {"target_modules": targets}}

    @classmethod
    def upgrade(cls, tensors: Tensors, version: int) -> Tensors:
        if version == 1 and FUSE in tensors:  # a missing tensor is reported when the head is built
            return tensors | {FUSE: with_third_input(tensors[FUSE])}
        return tensors


def _check_layer(layer: int, depth: int) -> None:
    if not 1 <= layer < depth:
        raise SelfSpecError(
            f"Exit layer {layer} is out of range: the model has {depth} layers, so choose from 1 to {depth - 1}."
        )
