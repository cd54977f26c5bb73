"""An EAGLE-3 head while it learns. It has no pretrained layer to lean on, so it starts as a ridge regression."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from selfspec.adapter.config import Exit
from selfspec.heads.eagle3 import RECORDED
from selfspec.models.parts import ModelParts
from selfspec.training.attention_loss import AttentionLoss
from selfspec.training.batches import Batch
from selfspec.training.optimizer import Learned, Muon, whiten, whiten_into
from selfspec.training.student import Student, Total, precise, shift, unrolled_mask
from selfspec.training.teacher import Sample

ATTENTION, MLP = "midlayer.self_attn.", "midlayer.mlp."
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


class Eagle3Student(Student):
    def __init__(self, parts: ModelParts, exit: Exit, state: int, initial: dict[str, Tensor] | None) -> None:
        super().__init__(parts, exit, state, initial)
        start = initial or {
            name: torch.full(weight.shape, weight.ndim == 1) for name, weight in self.head.named_parameters()
        }
        self.head.load_state_dict(
            {name: tensor.to(self.device, torch.float32, copy=True) for name, tensor in start.items()}, assign=True
        )
        self.head.requires_grad_(False)
        self.weights = {f"{name}.weight": self._weight(name).requires_grad_() for name in STEPS}
        self.whiteners = {
            name: torch.eye(self._weight(name).shape[1], device=self.device)
            for name, (_, source) in STEPS.items()
            if name == source
        }
        learned = [
            Learned(self._weight(n), step, self.whiteners.get(str(source))) for n, (step, source) in STEPS.items()
        ]
        self.optimizer, self.scale = Muon(learned, self.dtype), torch.ones((), device=self.device)
        self.attention_loss = AttentionLoss(self.head)
        self.head.get_submodule(ATTENTION + "o_proj").register_forward_hook(
            lambda linear, inputs, output: self.attention_loss.see_output(output)
        )
        self._generator = torch.Generator().manual_seed(torch.initial_seed())

    def _weight(self, name: str) -> Tensor:
        return self.head.get_parameter(f"{name}.weight")

    def snapshot(self) -> dict[str, Tensor]:
        return dict(self.head.named_parameters()) | super().snapshot()

    def constants(self) -> dict[str, Tensor]:
        return {f"{name}.whitener": whitener for name, whitener in self.whiteners.items()}

    def trained_tensors(self) -> dict[str, Tensor]:
        return {name: weight.detach().to("cpu", torch.bfloat16) for name, weight in self.head.named_parameters()}

    @torch.no_grad()
    def begin(self, samples: list[Sample], total: Total) -> None:
        self._regress(samples, total)
        self.fit_whiteners({name: w for name, w in self.whiteners.items() if name != "fc"}, samples, total)
        if self.is_new:  # `down_proj` stays zero, so the MLP starts silent
            for name in ("gate_proj", "up_proj"):
                weight = self._weight(MLP + name)
                weight.copy_(self._random(*weight.shape) @ self.whiteners[MLP + "gate_proj"].T)

    def _regress(self, samples: list[Sample], total: Total) -> None:
        """Of the last layer's output, on the taps of the token before and on the token's embedding."""
        width, tapped = self._weight("fc").shape
        inputs = tapped + width
        moments, sums = (self.scale.new_zeros(shape) for shape in ((inputs + width, inputs), (RECORDED,)))
        gains = self.scale.new_zeros(2, width)
        for sample in samples:
            states, learned = sample.states.to(self.device).float(), sample.learned
            finals, (embeddings, *taps) = states[0], states[self.state : self.state + RECORDED]
            both = torch.cat([*map(shift, taps), embeddings, finals], -1)[learned]
            moments.addmm_(both.T, both[:, :inputs])
            sizes = sample.sizes[self.state + 1 : self.state + RECORDED].median(1).values
            sums += F.pad(sizes, (1, 0), value=1).to(sums) * len(both)
            gains += torch.stack([self.norm(finals) * finals, finals.square()]).sum(1)
        sums, gains = total(sums), total(gains)
        count = sums[0]
        squares, targets = total(moments).div_(count).split(inputs)
        of_tokens = whiten(precise(squares[tapped:, tapped:]), float(count)).float().to(self.device)
        whitener = torch.empty_like(squares)
        whiten_into(whitener, squares.cpu() if squares.is_mps else squares, float(count))
        # The head reads taps at their own sizes, which differ a hundredfold between layers.
        per_size = (count / sums[1:]).repeat_interleave(width)
        self.whiteners["fc"].copy_(whitener[:tapped, :tapped] * per_size[:, None])
        if self.is_new:
            from_taps, from_token = (targets @ whitener @ whitener.T).split(tapped, 1)
            self._weight("fc").copy_(from_taps * per_size)
            self._weight("norm").copy_(gains[0] / gains[1].clamp(min=1e-20))  # the model's own, in any family's form
            self._pass_on_the_token(from_token, of_tokens)

    def _pass_on_the_token(self, matrix: Tensor, whitener: Tensor) -> None:
        """Makes attention add `matrix` times the token's embedding: keys equal queries, so each token sees itself."""
        design, width = self.head.design, len(matrix)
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
        """The same in every process."""
        return (torch.randn(outputs, inputs, generator=self._generator) / inputs**0.5).to(self.device)

    def unrolled(self, batch: Batch, steps: int) -> Iterator[Tensor]:
        own = slice(self.state, self.state + RECORDED)
        embeddings, *taps = batch.states[own] * batch.sizes[own, ..., None]
        slots = torch.arange(embeddings.shape[1], device=self.device)
        # The first token has no state before it, and so no entry in an engine's cache.
        has_entry = (slots > 0) | (slots[:, None] == 0)
        cached: list[tuple[Tensor, Tensor]] = []
        self.attention_loss.seen.clear()

        def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            self.attention_loss.see(queries, keys)
            mask = unrolled_mask(slots, len(cached), None)
            mask[:, : len(slots)] &= has_entry
            cached.append((keys, values))
            keys, values = (torch.cat(parts, 2) for parts in zip(*cached, strict=True))
            return F.scaled_dot_product_attention(queries, keys, values, mask, enable_gqa=True)

        with self.autocast():
            before = self.head.fc(torch.cat(taps, -1)).float()
        for _ in range(steps):
            with self.autocast():
                before = self.head(embeddings, shift(before), batch.positions, attend)
            yield self.head.norm(before.flatten(0, 1)[batch.learned])
