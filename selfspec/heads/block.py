"""DFlash and DSpark heads guess a whole block of tokens in one pass of a few layers like Qwen3's.

    context = hidden_norm(fc([taps of a verified token]))     from which each layer makes its keys and values
    block   = the last written token, and then mask tokens    which attend to those, and to one another

So the guesses do not depend on one another. DSpark makes up for that: it adds to each place's logits a low-rank
term of the token before. Its confidence head is not used, since the planner has the draft's own probabilities.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedConfig

from selfspec.heads.base import Guess, HeadSpec
from selfspec.heads.engines import converted_for_llama_cpp, sglang_command, vllm_command
from selfspec.heads.layers import Attention, LayerDesign, Mlp, Norm, Rotary, Turn
from selfspec.heads.layouts import Layout
from selfspec.heads.learning.batches import Batch
from selfspec.heads.passes import HeadPass
from selfspec.heads.published import Fittable, Value
from selfspec.hf.attention import additive_mask, grouped_attention
from selfspec.hf.parts import ModelParts
from selfspec.hf.weights import head_like
from selfspec.utils.quoting import shell

MOST_LAYERS = 32
DENSITY = 4  # blocks that cover each position in training

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # of a layer's number, and its queries, keys and values


class BlockDesign(LayerDesign):
    block: int = Field(ge=2, le=64)
    mask_token: int = Field(ge=0)
    first_guess: int  # the place in the block that guesses the token after the last written one
    windows: list[Annotated[int, Field(ge=1)] | None] = Field(min_length=1, max_length=MOST_LAYERS)  # of each layer
    are_causal: list[bool]
    markov_rank: int = Field(ge=0, le=8192)
    markov_sizes: tuple[int, int]  # the tokens that it reads, and those that it scores


class DFlashHead(Fittable):
    kind = "dflash"
    title = "DFlash head"
    tags = ("dflash",)
    export_formats: ClassVar = {"dflash": "dflash-head"}
    architectures: ClassVar[tuple[str, ...]] = ("DFlashDraftModel", "DFlashSpeculator")
    reads_last_states = False
    unused_settings = (*Fittable.unused_settings, "unroll")  # it always learns its whole block
    frozen = ("markov_head.markov_w2.weight",)
    has_markov_head: ClassVar[bool] = False
    module: "BlockModule"

    def __init__(self, parts: ModelParts, spec: HeadSpec, place: int = 0) -> None:
        super().__init__(parts, spec, place)
        design = BlockDesign.model_validate(spec.design)
        self.design = design
        self.block = design.block
        self.first_guess = design.first_guess
        self.reach = design.block - design.first_guess
        self.own_layers = [(design.key_value_heads, design.head_size)] * len(design.windows)
        self.window = design.context
        self.refines_logits = bool(design.markov_rank)
        self.rotary = Rotary.of(design, self.device)
        with torch.device("meta"):
            self.module = BlockModule(parts.config.hidden_size, design)

    @classmethod
    def taps(cls, spec: HeadSpec) -> list[int]:
        return list(BlockDesign.model_validate(spec.design).taps)

    # Drafting

    def block_inputs(self, roots: Tensor) -> Tensor:
        embedded = self.parts.embedding(roots).to(self._mask) * self._embedding_scale
        return torch.cat([embedded, self._mask.expand(len(roots), self.block - 1, -1)], 1)

    def draft(self, tokens: HeadPass) -> Tensor:
        """Committed tokens only get their entries. The others are a block, and its inputs lie in their last states."""
        design = self.design
        turn = self.rotary.at(tokens.positions)
        if tokens.parents_are_verified:
            context = self.module.context([tokens.state(tap) for tap in design.taps])
            for spare, layer in enumerate(self.module.layers):
                keys, values = layer.self_attn.entries(context, turn)
                tokens.store(keys, values, spare)
            return context

        def attend(spare: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            tokens.store(keys, values, spare)
            return tokens.attend_in_block(queries, spare, design.windows[spare], design.are_causal[spare])

        return self.module(tokens.state(), turn, attend)

    def normalize(self, output: Tensor) -> Tensor:
        return self.module.norm(output)

    def refine(self, logits: Tensor, outputs: Tensor, tokens: Tensor) -> Tensor:
        bias = self.module.markov_head["markov_w2"](self._markov_features(tokens))
        return logits + F.pad(bias, (0, logits.shape[-1] - bias.shape[-1]))

    def _markov_features(self, tokens: Tensor) -> Tensor:
        known = tokens.clamp(max=self.design.markov_sizes[0] - 1)  # a fine-tune may have added tokens
        return self.module.markov_head["markov_w1"](known.to(self.device))

    # Training

    def guesses(self, batch: Batch, steps: int) -> Iterator[Guess]:
        """With more than one step it guesses whole blocks, from roots that lie far enough apart to afford that."""
        depths = self.reach if steps > 1 else 1
        roots = batch.learned[:: math.ceil(depths / DENSITY)]
        outputs = self._blocks_at(roots, batch)
        length = batch.text.shape[1]
        for depth in range(depths):
            is_learned = torch.isin(roots + depth, batch.learned) & (roots % length + depth < length)
            positions = roots[is_learned] + depth
            normed = self.normalize(outputs[is_learned, self.first_guess + depth])
            if self.refines_logits:
                normed = torch.cat([normed, self._markov_features(batch.text.flatten()[positions])], -1)
            if len(positions):
                yield Guess(normed, torch.searchsorted(batch.learned, positions))

    def _blocks_at(self, roots: Tensor, batch: Batch) -> Tensor:
        """Takes rising indices into the batch's rows * length, and returns [roots, block, width]."""
        design = self.design
        rows, length = batch.text.shape
        counts = torch.bincount(roots // length, minlength=rows)
        starts = pad_sequence(list((roots % length).split(counts.tolist())), batch_first=True)
        places = torch.arange(self.block, device=roots.device)
        positions = (batch.positions.gather(1, starts)[..., None] + places).flatten(1)
        inputs = self.block_inputs(batch.text.gather(1, starts).view(-1, 1).to(self.parts.device))
        with self.autocast():
            context = self.module.context(list(batch.states[1:] * batch.sizes[1:, ..., None]))
        context_turn = self.rotary.at(batch.positions)

        def attend(spare: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            past = self.module.layers[spare].self_attn.entries(context, context_turn)
            keys, values = (torch.cat(both, 2) for both in zip(past, (keys, values), strict=True))
            sees = _sight(starts, length, self.block, design.windows[spare], design.are_causal[spare])
            return grouped_attention(None, queries, keys, values, additive_mask(sees, queries))[0].transpose(1, 2)

        with self.autocast():
            outputs = self.module(inputs.float().view(rows, -1, inputs.shape[-1]), self.rotary.at(positions), attend)
        is_real = torch.arange(starts.shape[1], device=roots.device) < counts[:, None]
        return outputs.unflatten(1, (-1, self.block))[is_real].float()

    def whole_lm_head(self) -> Tensor:
        """The Markov term is one more product, so its rows lie beside the LM head's."""
        rows = super().whole_lm_head()
        if not self.refines_logits:
            return rows
        scoring = self.module.get_parameter("markov_head.markov_w2.weight")[: len(rows)].to(rows)
        tokens = self.lm_rows[0] if self.lm_rows else torch.arange(len(scoring))
        markov = rows.new_zeros(len(rows), scoring.shape[1])
        markov[tokens[: len(scoring)]] = scoring[: len(tokens)]
        return torch.cat([rows, markov], 1)

    # As others publish it

    @classmethod
    def read_design(cls, layout: Layout, model: PreTrainedConfig) -> dict[str, Any]:
        layers = layout.count("num_hidden_layers", MOST_LAYERS)
        windows = layout.windows(layers)
        design: dict[str, Any] = layout.layer_design(model.hidden_size)
        if design["rotated_share"] != 1:  # its trainers and its engines disagree on that
            raise layout.refusal("it has a partial_rotary_factor")
        if layout.is_speculators:
            taps = layout.get("aux_hidden_state_layer_ids")
            slides_causally = not layout.get("sliding_window_non_causal", default=False)
            are_causal = [bool(window) and slides_causally for window in windows]
        else:
            taps = [layer + 1 for layer in layout.get("target_layer_ids")]  # these name a layer's output
            are_causal = [layout.get("is_causal", "causal", default=False)] * layers
        layout.get("enable_confidence_head", "confidence_head_with_markov", default=None)
        layout.one_of("markov_head_type", "vanilla")
        size = layout.get("vocab_size")
        design |= {
            "taps": taps,
            "norms_heads": True,
            "block": layout.get("block_size"),
            "mask_token": layout.get("mask_token_id"),
            "first_guess": 0 if layout.get("sample_from_anchor", default=cls.has_markov_head) else 1,
            "windows": windows,
            "are_causal": are_causal,
            "markov_rank": layout.get("markov_rank") if cls.has_markov_head else 0,
            "markov_sizes": (size, layout.get("draft_vocab_size", default=size)),
        }
        checked = BlockDesign.model_validate(design)
        if checked.mask_token >= min(size, model.vocab_size):
            raise layout.refusal("its mask_token_id lies outside the vocabulary")
        return checked.model_dump(mode="json")

    @classmethod
    def renamed(cls, named: Mapping[str, Value]) -> dict[str, Value]:
        return {name: value for name, value in named.items() if not name.startswith("confidence_head.")}

    @torch.no_grad()
    def take_embedding(self, table: Tensor | None) -> None:
        """A table of its own may have a trained mask token."""
        token = self.design.mask_token
        mask = self.parts.embedding(torch.tensor(token, device=self.parts.device)) if table is None else table[token]
        self._mask = mask.to(head_like(self.parts), copy=True)
        self._embedding_scale = 1.0 if table is None else self.embedding_scale(table)

    def fresh_table(self, table: Tensor) -> Tensor:
        fresh = super().fresh_table(table)
        fresh[self.design.mask_token] = table[self.design.mask_token]
        return fresh

    @classmethod
    def engine_commands(cls, format: str, family: str, model: str, export: str) -> str:
        sglang = sglang_command(model, cls.kind.upper(), f"--speculative-draft-model-path {shell(export)}")
        lines = ["# vLLM", vllm_command(model, cls.kind, export), "# SGLang", sglang]
        return "\n".join([*lines, "# llama.cpp", converted_for_llama_cpp(cls.kind, export)])


class DSparkHead(DFlashHead):
    kind = "dspark"
    title = "DSpark head"
    tags = ("dspark",)
    export_formats: ClassVar = {"dspark": "dspark-head"}
    architectures = ("Qwen3DSparkModel", "DSparkDraftModel", "DSparkSpeculator")
    has_markov_head = True


def _sight(starts: Tensor, length: int, block: int, window: int | None, is_causal: bool) -> Tensor:
    """Marks what each token of the blocks sees of the text and of the blocks: [rows, tokens, length + tokens]."""
    behind = starts.repeat_interleave(block, 1)[..., None] - torch.arange(length, device=starts.device)
    sees_text = (behind > 0) & (behind <= (window or length))
    slots = torch.arange(starts.shape[1] * block, device=starts.device)
    sees_own = slots[:, None] // block == slots // block
    if is_causal:
        sees_own &= slots <= slots[:, None]
    return torch.cat([sees_text, sees_own.expand(len(starts), -1, -1)], -1)


class BlockModule(nn.Module):
    """Its parts have the names that the published files have."""

    layers: Any

    def __init__(self, width: int, design: BlockDesign) -> None:
        super().__init__()
        self.fc = nn.Linear(len(design.taps) * width, width, bias=False)
        self.hidden_norm = Norm(width, design.epsilon)
        self.layers = nn.ModuleList(_Layer(width, design) for _ in design.windows)
        self.norm = nn.RMSNorm(width, design.epsilon)
        self.markov_head = nn.ModuleDict()
        if design.markov_rank:
            read, scored = design.markov_sizes
            self.markov_head["markov_w1"] = nn.Embedding(read, design.markov_rank)
            self.markov_head["markov_w2"] = nn.Linear(design.markov_rank, scored, bias=False)

    def context(self, taps: list[Tensor]) -> Tensor:
        return self.hidden_norm(self.fc(torch.cat(taps, -1)))

    def forward(self, hidden: Tensor, turn: Turn, attend: Attend) -> Tensor:
        """Training and drafting differ only in `attend`, which brings the mask and the text's keys and values."""
        for spare, layer in enumerate(self.layers):
            normed = layer.input_layernorm(hidden)
            mixed = attend(spare, layer.self_attn.queries(normed, turn), *layer.self_attn.entries(normed, turn))
            hidden = hidden + layer.self_attn.output(mixed)
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        return hidden


class _Layer(nn.Module):
    def __init__(self, width: int, design: BlockDesign) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(width, design.epsilon)
        self.self_attn = Attention(width, width, design)
        self.post_attention_layernorm = nn.RMSNorm(width, design.epsilon)
        self.mlp = Mlp(width, design)
