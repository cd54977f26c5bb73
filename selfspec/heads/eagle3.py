"""This is the EAGLE-3 head (Li et al., 2025), as vLLM, SGLang and llama.cpp compute it.

    g = fc([three states of the token before])
    r = g + attention([norm(embedding) ; norm(g)])
    y = r + mlp(norm(r))

`y` goes through `norm` and the model's LM head, and is the `g` of the next drafted token. No layer of the model
runs on a draft. The head has no pretrained layer to lean on, so its training starts as a ridge regression.
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from selfspec.errors import SelfSpecError
from selfspec.heads import eagle3_export
from selfspec.heads.base import ExportSource, Head, HeadSpec, Tensors, Total
from selfspec.heads.eagle3_module import Eagle3Design, Eagle3Module, check_taps, usual_taps
from selfspec.heads.learning.attention_loss import AttentionLoss
from selfspec.heads.learning.batches import Batch, Sample, shift, unrolled_mask
from selfspec.heads.learning.optimizer import Learned, precise, usual_damping, whiten, whiten_into
from selfspec.heads.learning.recipe import Recipe
from selfspec.heads.passes import HeadPass
from selfspec.heads.vocabulary import commonest
from selfspec.hf.attention import additive_mask, grouped_attention
from selfspec.hf.parts import ModelParts

RECORDED = 4  # states of each token in training: its embedding and three taps

ATTENTION = "midlayer.self_attn."
MLP = "midlayer.mlp."
# How fast each matrix learns, and the layer whose inputs it shares.
STEPS = {
    "fc": (1.0, "fc"),
    ATTENTION + "q_proj": (2.0, ATTENTION + "q_proj"),
    ATTENTION + "k_proj": (2.0, ATTENTION + "q_proj"),
    ATTENTION + "v_proj": (2.0, ATTENTION + "q_proj"),
    ATTENTION + "o_proj": (1.0, None),
    MLP + "gate_proj": (3.0, MLP + "gate_proj"),
    MLP + "up_proj": (3.0, MLP + "gate_proj"),
    MLP + "down_proj": (1.0, None),
}
OWN_SCORE = 10.0  # that a token gives itself at the start; the others get about 0


class Eagle3Head(Head):
    kind = "eagle3"
    title = "EAGLE-3 head"
    tags = ("eagle3",)
    settings: ClassVar[tuple[str, ...]] = ("taps",)
    export_formats: ClassVar = {"eagle3": "eagle3-head", "gguf": "eagle3-head.gguf"}
    export_width = 2  # an engine cannot add the context's tokens to the vocabulary, so it gets more of the common ones
    sees_first_token = False
    reads_last_states = False
    module: Eagle3Module

    def __init__(self, parts: ModelParts, spec: HeadSpec, place: int = 0) -> None:
        super().__init__(parts, spec, place)
        design = Eagle3Design.model_validate(spec.design)
        self.design = design
        self.own_layers = [(design.key_value_heads, design.head_size)]
        self.window = design.context
        self.module = Eagle3Module(parts.config.hidden_size, design, self.device)

    @classmethod
    def taps(cls, spec: HeadSpec) -> list[int]:
        return [0, *Eagle3Design.model_validate(spec.design).taps]

    # Drafting

    def draft(self, tokens: HeadPass) -> Tensor:
        """A token's entry lies one slot later than in the engines. Rotary attention sees only distances."""

        def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            tokens.store(keys, values)
            return tokens.attend(queries)

        if tokens.parents_are_verified:
            before = self.module.fuse([tokens.parent_state(tap) for tap in self.design.taps])
        else:
            before = tokens.parent_state()
        return self.module(tokens.state(0), before, tokens.positions, attend)

    def normalize(self, output: Tensor) -> Tensor:
        return output if self.design.norm_output else self.module.norm(output)

    # Training

    @classmethod
    def check_recipe(cls, recipe: Recipe, depth: int, initial: list[HeadSpec], initial_name: str | None) -> None:
        taps = usual_taps(depth) if recipe.taps is None else recipe.taps
        check_taps(taps, depth)
        if initial:
            known = cls.taps(initial[0])[1:]
            if recipe.taps not in (None, known):
                raise SelfSpecError(f"{initial_name} has the taps {known}, not {recipe.taps}. Leave taps out.")

    @classmethod
    def specs_to_train(cls, recipe: Recipe, parts: ModelParts, initial: list[HeadSpec]) -> list[HeadSpec]:
        if initial:
            return initial
        design = Eagle3Design.usual(parts, recipe.taps)
        return [HeadSpec(kind=cls.kind, design=design.model_dump(mode="json", exclude_unset=True))]

    def start_training(self, initial: Tensors | None) -> dict[str, Learned]:
        start = initial or {  # norms start as ones, and matrices as zeros
            name: torch.ones(shape) if len(shape) == 1 else torch.zeros(shape)
            for name, shape in self.stored_shapes().items()
        }
        self.module.load_state_dict(
            {name: tensor.to(self.device, torch.float32, copy=True) for name, tensor in start.items()}, assign=True
        )
        self.module.requires_grad_(False)
        self.whiteners = {
            name: torch.eye(self._weight(name).shape[1], device=self.device)
            for name, (_, source) in STEPS.items()
            if name == source
        }
        watcher = AttentionLoss(self.module, torch.ones((), device=self.device))
        self.attention_loss = watcher
        self.module.get_submodule(ATTENTION + "o_proj").register_forward_hook(
            lambda linear, inputs, output: watcher.see_output(output)
        )
        self._generator = torch.Generator().manual_seed(torch.initial_seed())
        return {
            f"{name}.weight": Learned(self._weight(name).requires_grad_(), step, self.whiteners.get(str(source)))
            for name, (step, source) in STEPS.items()
        }

    def fit(self, samples: list[Sample], total: Total, is_new: bool) -> None:
        self._regress(samples, total, is_new)
        self.fit_whiteners({name: w for name, w in self.whiteners.items() if name != "fc"}, samples, total)
        if is_new:  # `down_proj` stays zero, so the MLP starts silent
            for name in ("gate_proj", "up_proj"):
                weight = self._weight(MLP + name)
                weight.copy_(self._random(*weight.shape) @ self.whiteners[MLP + "gate_proj"].T)

    def _regress(self, samples: list[Sample], total: Total, is_new: bool) -> None:
        """Regresses the last layer's output on the taps of the token before and on the token's embedding."""
        width, tapped = self._weight("fc").shape
        inputs = tapped + width
        moments = torch.zeros(inputs + width, inputs, device=self.device)
        sums = torch.zeros(RECORDED, device=self.device)
        gains = torch.zeros(2, width, device=self.device)
        for sample in samples:
            states = sample.states.to(self.device).float()
            learned = sample.learned
            finals = states[0]
            embeddings, *taps = states[1:]
            both = torch.cat([*map(shift, taps), embeddings, finals], -1)[learned]
            moments.addmm_(both.T, both[:, :inputs])
            sizes = sample.sizes[2:].median(1).values
            sums += F.pad(sizes, (1, 0), value=1).to(sums) * len(both)
            gains += torch.stack([self.model_norm(finals) * finals, finals.square()]).sum(1)
        sums = total(sums)
        gains = total(gains)
        count = sums[0]
        squares, targets = total(moments).div_(count).split(inputs)
        of_tokens = whiten(precise(squares[tapped:, tapped:]), float(count)).float().to(self.device)
        whitener = torch.empty_like(squares)
        whiten_into(whitener, squares, usual_damping(squares, float(count)))
        # The head reads taps at their own sizes, which differ a hundredfold between layers.
        per_size = (count / sums[1:]).repeat_interleave(width)
        self.whiteners["fc"].copy_(whitener[:tapped, :tapped] * per_size[:, None])
        if is_new:
            from_taps, from_token = (targets @ whitener @ whitener.T).split(tapped, 1)
            self._weight("fc").copy_(from_taps * per_size)
            self._weight("norm").copy_(gains[0] / gains[1].clamp(min=1e-20))  # the model's own, in any family's form
            self._pass_on_the_token(from_token, of_tokens)

    def _pass_on_the_token(self, matrix: Tensor, whitener: Tensor) -> None:
        """Makes attention add `matrix` times the token's embedding: keys equal queries, so each token sees itself."""
        design = self.design
        width = len(matrix)
        queries, keys, values, output = (self._weight(f"{ATTENTION}{name}_proj") for name in "qkvo")
        sharing = design.heads // design.key_value_heads

        def for_each_head(rows: Tensor) -> Tensor:
            return rows.unflatten(0, (-1, design.head_size)).repeat_interleave(sharing, 0).flatten(0, 1)

        keys[:, :width] = self._random(len(keys), width) @ whitener * (OWN_SCORE / design.head_size**0.5) ** 0.5
        queries.copy_(for_each_head(keys))
        # The values may be too few for all of it, so they carry the directions that matter most.
        left, strengths, right = torch.linalg.svd(precise(matrix @ whitener.inverse()))
        kept = min(len(values), width)
        spread = torch.linalg.qr(self._random(len(values), kept).cpu()).Q.to(self.device)  # evenly over the heads
        values[:, :width] = spread @ right[:kept].float().to(self.device) @ whitener
        output.copy_(for_each_head(spread @ (left * strengths).T[:kept].float().to(self.device)).T / sharing)

    def _random(self, outputs: int, inputs: int) -> Tensor:
        """Draws a matrix that is the same in every process."""
        return (torch.randn(outputs, inputs, generator=self._generator) / inputs**0.5).to(self.device)

    def _weight(self, name: str) -> Tensor:
        return self.module.get_parameter(f"{name}.weight")

    def unroll(self, batch: Batch, steps: int) -> Iterator[Tensor]:
        embeddings, *taps = batch.states[1:] * batch.sizes[1:, ..., None]
        slots = torch.arange(embeddings.shape[1], device=self.device)
        # The first token has no state before it, and so no entry in an engine's cache.
        has_entry = (slots > 0) | (slots[:, None] == 0)
        cached: list[tuple[Tensor, Tensor]] = []

        def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            if self.attention_loss:
                self.attention_loss.see(queries, keys)
            sees = unrolled_mask(slots, len(cached), None)
            sees[:, : len(slots)] &= has_entry
            cached.append((keys, values))
            keys, values = (torch.cat(parts, 2) for parts in zip(*cached, strict=True))
            mixed, _ = grouped_attention(None, queries, keys, values, additive_mask(sees[None], queries))
            return mixed.transpose(1, 2)

        with self.autocast():
            before = self.module.fuse(taps).float()
        for _ in range(steps):
            with self.autocast():
                before = self.module(embeddings, shift(before), batch.positions, attend)
            yield before

    def checkpoint_constants(self) -> Tensors:
        return {f"{name}.whitener": whitener for name, whitener in self.whiteners.items()}

    # The stored form

    @classmethod
    def check_spec(cls, spec: HeadSpec, depth: int | None) -> None:
        if spec.layer or spec.rank or not spec.design:
            raise ValueError("an EAGLE-3 head needs a design, and has neither a layer nor a rank")
        check_taps(cls.taps(spec)[1:], depth or sys.maxsize)

    # Export

    @torch.no_grad()
    def export(self, format: str, path: Path, source: ExportSource) -> None:
        tokens = commonest(source.token_counts, self.export_width * source.vocabulary).sort().values
        eagle3_export.write_head(format, path, self.design, self.parts, source, tokens)

    @classmethod
    def engine_commands(cls, format: str, family: str, model: str, export: str) -> str:
        return eagle3_export.engine_commands(format, family, model, export)
