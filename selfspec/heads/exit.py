"""The exit head is the default. It drafts from the state that a token has after the model's first layers.

    x = fuse([exit state of a token ; last-layer state of the one before ; exit state of the one before])
    y = draft layer(x)

The draft layer is the model's last layer plus LoRA, with a cache layer of its own. The third input lets its
attention repeat what followed an earlier occurrence of the token. Verifying goes on from the exit states, so no
token meets a layer twice.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from selfspec.backends.cpu.packing import is_packed
from selfspec.errors import SelfSpecError
from selfspec.heads.base import Head, HeadPass, HeadSpec, Tensors, Total
from selfspec.heads.learning.attention_loss import AttentionLoss
from selfspec.heads.learning.batches import Batch, Sample, UnrolledLayer, shift, unit
from selfspec.heads.learning.optimizer import Learned, whiten_into
from selfspec.heads.learning.recipe import Recipe
from selfspec.hf.parts import ModelParts
from selfspec.hf.weights import copy_last_layer, head_like, linear_names, plain_linear

DEFAULT_RANK = 96
PEFT_PREFIX = "base_model.model."
FUSE = f"{PEFT_PREFIX}fuse.weight"
# `fuse` writes this many times larger than the last layer's output. The draft layer normalises its input, so its
# frozen branches then start as a small correction instead of undoing the ridge regression.
HEADROOM = 8.0
LORA_STEP = 5.0  # LoRA learns this many times faster than `fuse`, which starts near its goal


class ExitModule(nn.Module):
    """This holds the modules that peft wraps for training. The stored tensors follow their names."""

    def __init__(self, parts: ModelParts) -> None:
        super().__init__()
        width = parts.config.hidden_size
        self.fuse = plain_linear(head_like(parts).new_zeros(width, 3 * width))
        self.twin = copy_last_layer(parts)  # the draft layer, under its name in stored files

    def forward(
        self, exits: Tensor, finals_before: Tensor, exits_before: Tensor, run_layer: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Training and drafting differ only in `run_layer`, which brings the draft layer's mask and cache."""
        inputs = torch.stack([exits, finals_before, exits_before], -2)  # [rows, tokens, 3, width]
        fused = self.fuse(unit(inputs).flatten(-2))
        return run_layer(fused)


class ExitHead(Head):
    kind = "exit"
    title = "exit head"
    can_be_prefix_only = True
    summary = (
        "With this head the model's first layers draft tokens and its other layers verify them, so it generates\n"
        "faster with the same output. It loads with selfspec, not as a peft adapter of the base."
    )
    settings = ("exit_layers", "rank", "prefix_only_share")
    module: ExitModule

    def __init__(self, parts: ModelParts, spec: HeadSpec, place: int = 0) -> None:
        super().__init__(parts, spec, place)
        self.module = ExitModule(parts)
        self.lora_targets = [f"twin.{name}" for name in linear_names(self.module.twin)]

    # Drafting

    @torch.no_grad()
    def load(self, tensors: Tensors) -> None:
        """Merges LoRA into a copy of the layer."""
        dtype = torch.bfloat16 if is_packed(self.parts.model) else self.parts.dtype  # rounding changes only drafts
        self.module.fuse = plain_linear(tensors[FUSE].to(self.device, dtype))
        for name in self.lora_targets:
            a = tensors[f"{PEFT_PREFIX}{name}.lora_A.weight"].to(self.device, torch.float32)
            b = tensors[f"{PEFT_PREFIX}{name}.lora_B.weight"].to(self.device, torch.float32)
            linear: Any = self.module.get_submodule(name)
            merged = linear.weight.to(torch.float32, copy=True).addmm_(b, a)
            self.module.set_submodule(name, plain_linear(merged.to(dtype), linear.bias))
        self.pack()

    @property
    def draft_layer(self) -> nn.Module:
        return self.module.twin

    def draft(self, tokens: HeadPass) -> Tensor:
        exits = tokens.state(self.spec.layer)
        exits_before = tokens.parent_state(self.spec.layer)
        finals_before = torch.zeros_like(exits) if self.prefix_only else tokens.parent_state()
        return self.module(exits, finals_before, exits_before, tokens.run_layer)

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

    @classmethod
    def specs_to_train(cls, recipe: Recipe, parts: ModelParts, initial: list[HeadSpec]) -> list[HeadSpec]:
        """An accelerator can afford to try several exits, and may favour a deeper one."""
        known = {spec.layer: spec for spec in initial}
        rank = recipe.rank or DEFAULT_RANK
        wanted = (2,) if parts.device.type == "cpu" else (1, 2, 4)
        deepest = max(1, parts.depth // 4)
        usual = {min(layer, deepest) for layer in wanted}
        layers = recipe.exit_layers or list(known) or sorted(usual)
        return [known.get(layer) or HeadSpec(kind=cls.kind, layer=layer, rank=rank) for layer in layers]

    def start_training(self, initial: Tensors | None) -> dict[str, Learned]:
        from peft import LoraConfig, get_peft_model, set_peft_model_state_dict

        module = self.module
        width = self.parts.config.hidden_size
        for weight in module.parameters():  # a CPU's LayerNorm refuses narrower weights than its input
            weight.data = weight.data.to(self.training_dtype if weight.ndim > 1 else torch.float32)
        module.fuse.float()
        self.scale = torch.zeros((), device=self.device)  # the usual size of what `fuse` writes
        self.attention_loss = AttentionLoss(module.twin, self.scale)
        self.whitener = torch.zeros(3 * width, 3 * width, device=self.device)
        self.lora_whiteners = {  # wider inputs would cost too much
            name: torch.eye(width, device=self.device)
            for name in self.lora_targets
            if module.get_parameter(f"{name}.weight").shape[1] == width
        }
        wrapped = get_peft_model(module, LoraConfig(**_lora_settings(self.spec.rank, self.lora_targets)))
        if initial:
            set_peft_model_state_dict(wrapped, initial)
        unused = module.get_parameter("fuse.original_module.weight")  # peft trains a copy
        unused.data = unused.new_empty(0)
        return {name: self._learned(name, weight) for name, weight in self.checkpoint_weights().items()}

    def _learned(self, name: str, weight: Tensor) -> Learned:
        """Steps are relative to the frozen weights' size, so that one learning rate suits every model."""
        if name.startswith("fuse."):
            return Learned(weight, self.scale, self.whitener)
        if ".lora_A" in name:
            whitener = self.lora_whiteners.get(name.partition(".lora_A")[0])
            return Learned(weight, LORA_STEP, whitener)
        frozen = self.module.get_parameter(name.partition(".lora_B")[0] + ".base_layer.weight")
        return Learned(weight, LORA_STEP * float(frozen.float().norm()) / self.spec.rank**0.5)

    def fit(self, samples: list[Sample], total: Total, is_new: bool) -> None:
        """Whitens the inputs, and starts a new head's `fuse` as a ridge regression on the last layer's output."""
        fuse = self.module.get_parameter("fuse.modules_to_save.default.weight")
        width, inputs = fuse.shape
        moments = fuse.new_zeros(inputs + width, inputs)  # inputs by inputs, above targets by inputs
        sums = fuse.new_zeros(2)  # the number of tokens, and the sum of their states' sizes
        for sample in samples:
            finals, exits = sample.states[[0, 1 + self.place]].to(self.device).float()
            both = torch.cat([exits, shift(finals), shift(exits), finals], -1)[sample.learned]
            moments.addmm_(both.T, both[:, :inputs])
            sums += sums.new_tensor([1, sample.scale]) * len(both)
        count, scale = total(sums)
        squares, targets = total(moments).div_(count).split(inputs)
        whiten_into(self.whitener, squares.cpu() if squares.is_mps else squares, float(count))
        self.scale.copy_(HEADROOM * scale / count)
        if is_new:
            fuse.copy_(targets @ self.whitener @ self.whitener.T).mul_(self.scale)
        del moments, squares, targets  # which are large, and the next fit needs room too
        self.fit_whiteners(self.lora_whiteners, samples, total)

    def unroll(self, batch: Batch, steps: int) -> Iterator[Tensor]:
        exits = batch.states[1 + self.place]
        finals = batch.states[0]  # the model's own at first, and then the head's guesses
        layer = UnrolledLayer(self.parts, self.module.twin, exits, batch.positions)
        for _ in range(steps):
            finals_before = shift(finals.where(batch.has_history, 0))
            with self.autocast():
                output = self.module(exits, finals_before, shift(exits), layer)
                finals = unit(output.float())
            yield finals

    def checkpoint_weights(self) -> Tensors:
        return {name: weight for name, weight in self.module.named_parameters() if weight.requires_grad}

    def checkpoint_constants(self) -> Tensors:
        whiteners = {f"{name}.whitener": whitener for name, whitener in self.lora_whiteners.items()}
        return whiteners | {"whitener": self.whitener, "scale": self.scale}

    @classmethod
    def from_checkpoint(cls, tensors: Tensors) -> Tensors:
        """Drops what peft adds to the names while it trains."""
        return {
            FUSE if name.startswith("fuse.") else PEFT_PREFIX + name.replace(".default.", "."): tensor
            for name, tensor in tensors.items()
            if name.endswith(".default.weight")
        }

    # The stored form is the module's LoRA, as peft would save it

    def stored_tensors(self) -> Tensors:
        tensors = self.from_checkpoint(self.checkpoint_weights())
        return {name: tensor.detach().to("cpu", torch.bfloat16).contiguous() for name, tensor in tensors.items()}

    def stored_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = {FUSE: tuple(self.module.fuse.weight.shape)}
        for name in self.lora_targets:
            outputs, inputs = self.module.get_parameter(f"{name}.weight").shape
            shapes[f"{PEFT_PREFIX}{name}.lora_A.weight"] = (self.spec.rank, inputs)
            shapes[f"{PEFT_PREFIX}{name}.lora_B.weight"] = (outputs, self.spec.rank)
        return shapes

    @classmethod
    def check_spec(cls, spec: HeadSpec, depth: int | None) -> None:
        if spec.design or not (spec.layer and spec.rank):
            raise ValueError("an exit head needs a layer and a rank from 1 on, and has no design")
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
        lora = LoraConfig(**_lora_settings(spec.rank, targets), base_model_name_or_path=base)
        return {f"exit-{spec.layer}/adapter_config.json": lora.to_dict() | {"target_modules": targets}}

    @classmethod
    def upgrade(cls, tensors: Tensors, version: int) -> Tensors:
        if version == 1 and FUSE in tensors:  # a missing tensor is reported when the head is built
            return tensors | {FUSE: _with_third_input(tensors[FUSE])}
        return tensors


def read_unlisted_heads(tensors: Tensors, version: int) -> tuple[list[HeadSpec], Tensors]:
    """Finds an old checkpoint's heads from their tensors, and brings those to today's form."""
    ranks = {int(name.partition("/")[0]): len(tensor) for name, tensor in tensors.items() if ".lora_A" in name}
    specs = [HeadSpec(layer=layer, rank=rank) for layer, rank in sorted(ranks.items())]
    if version == 1:  # the run goes on as it began: with no third input for `fuse`, and no whitening for LoRA
        widths = {len(tensor) for name, tensor in tensors.items() if "/fuse." in name}
        for name, tensor in list(tensors.items()):
            if "/fuse." in name:
                tensors[name] = _with_third_input(tensor)
            elif name.endswith("/whitener"):
                tensors[name] = F.pad(_with_third_input(tensor), (0, 0, 0, len(tensor) // 2))
            elif ".lora_A" in name and tensor.shape[-1] in widths:
                tensors[name.partition(".lora_A")[0] + ".whitener"] = torch.eye(tensor.shape[-1])
    return specs, tensors


def _with_third_input(fuse: Tensor) -> Tensor:
    """Format 1 had only the first two inputs. Zeros for the third leave the head's output as it was."""
    return F.pad(fuse, (0, fuse.shape[-1] // 2)) if fuse.ndim else fuse


def _lora_settings(rank: int, targets: list[str]) -> dict[str, Any]:
    """Returns the arguments for peft's LoraConfig. Alpha equals the rank, so a layer's change is plain B @ A."""
    return {"r": rank, "lora_alpha": rank, "target_modules": targets, "modules_to_save": ["fuse"]}


def _check_layer(layer: int, depth: int) -> None:
    if not 1 <= layer < depth:
        raise SelfSpecError(
            f"Exit layer {layer} is out of range: the model has {depth} layers, so choose from 1 to {depth - 1}."
        )
