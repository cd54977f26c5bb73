"""DFlash and DSpark heads guess a whole block of tokens in one pass of a few layers like Qwen3's.

    context = hidden_norm(fc([taps of a verified token]))     from which each layer makes its keys and values
    block   = the last written token, and then mask tokens    which attend to those, and to one another

So the guesses do not depend on one another. DSpark makes up for that: it adds to each place's logits a low-rank
term of the token before. Its confidence head is not used, since the planner has the draft's own probabilities.
"""

from collections.abc import Mapping
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn

from selfspec.heads.base import Head, HeadPass, HeadSpec, Tensors
from selfspec.heads.layers import Attention, LayerDesign, Mlp, Rotary
from selfspec.heads.layouts import Layout
from selfspec.hf.parts import ModelParts
from selfspec.hf.weights import head_like

DFLASH = ("DFlashDraftModel", "DFlashSpeculator")
DSPARK = ("Qwen3DSparkModel", "DSparkDraftModel", "DSparkSpeculator")
MOST_LAYERS = 32


class BlockDesign(LayerDesign):
    block: int = Field(ge=2, le=64)
    mask_token: int = Field(ge=0)
    first_guess: int  # the place in the block that guesses the token after the last written one
    windows: list[Annotated[int, Field(ge=1)] | None] = Field(min_length=1, max_length=MOST_LAYERS)  # of each layer
    are_causal: list[bool]
    markov_rank: int = Field(ge=0, le=8192)
    markov_sizes: tuple[int, int]  # the tokens that it reads, and those that it scores


class BlockHead(Head):
    kind = "dflash"
    title = "DFlash or DSpark head"
    architectures = DFLASH + DSPARK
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
        module = self.module
        design = self.design
        turn = self.rotary.at(tokens.positions)
        if tokens.parents_are_verified:
            context = module.hidden_norm(module.fc(torch.cat([tokens.state(tap) for tap in design.taps], -1)))
            for spare, layer in enumerate(module.layers):
                keys, values = layer.self_attn.entries(context, turn)
                tokens.store(keys, values, spare)
            return context
        hidden = tokens.state()
        for spare, layer in enumerate(module.layers):
            normed = layer.input_layernorm(hidden)
            queries = layer.self_attn.queries(normed, turn)
            keys, values = layer.self_attn.entries(normed, turn)
            tokens.store(keys, values, spare)
            mixed = tokens.attend_in_block(queries, spare, design.windows[spare], design.are_causal[spare])
            hidden = hidden + layer.self_attn.output(mixed)
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        return hidden

    def normalize(self, output: Tensor) -> Tensor:
        return self.module.norm(output)

    def refine(self, logits: Tensor, outputs: Tensor, tokens: Tensor) -> Tensor:
        markov = self.module.markov_head
        known = tokens.clamp(max=self.design.markov_sizes[0] - 1)  # a fine-tune may have added tokens
        bias = markov["markov_w2"](markov["markov_w1"](known.to(self.device)))
        return logits + nn.functional.pad(bias, (0, logits.shape[-1] - bias.shape[-1]))

    # As others publish it

    @classmethod
    def published_spec(cls, layout: Layout, parts: ModelParts) -> HeadSpec:
        is_dspark = layout.architecture in DSPARK
        layers = layout.count("num_hidden_layers", MOST_LAYERS)
        windows = layout.windows(layers)
        design: dict[str, Any] = layout.layer_design(parts.config.hidden_size)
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
            "first_guess": 0 if layout.get("sample_from_anchor", default=is_dspark) else 1,
            "windows": windows,
            "are_causal": are_causal,
            "markov_rank": layout.get("markov_rank") if is_dspark else 0,
            "markov_sizes": (size, layout.get("draft_vocab_size", default=size)),
        }
        if BlockDesign.model_validate(design).mask_token >= min(size, parts.vocabulary_size):
            raise layout.refusal("its mask_token_id lies outside the vocabulary")
        return HeadSpec(kind=cls.kind, design=design)

    @classmethod
    def renamed(cls, tensors: Mapping[str, Tensor]) -> Tensors:
        return {name: tensor for name, tensor in tensors.items() if not name.startswith("confidence_head.")}

    @torch.no_grad()
    def take_embedding(self, table: Tensor | None) -> None:
        """A table of its own is the model's, but may lack Gemma's multiplier, and may have a trained mask token."""
        like = head_like(self.parts)
        tokens = torch.tensor([self.design.mask_token, self.design.markov_sizes[0] // 3])
        mask, usual = self.parts.embedding(tokens.to(self.parts.device)).to(like)
        self._embedding_scale = 1.0
        if table is not None:
            mask, theirs = table[tokens].to(like)
            self._embedding_scale = float(theirs.float().norm() / usual.float().norm())
        self._mask = mask


class BlockModule(nn.Module):
    """Its parts have the names that the published files have."""

    layers: Any

    def __init__(self, width: int, design: BlockDesign) -> None:
        super().__init__()
        self.fc = nn.Linear(len(design.taps) * width, width, bias=False)
        self.hidden_norm = nn.RMSNorm(width, design.epsilon)
        self.layers = nn.ModuleList(_Layer(width, design) for _ in design.windows)
        self.norm = nn.RMSNorm(width, design.epsilon)
        self.markov_head = nn.ModuleDict()
        if design.markov_rank:
            read, scored = design.markov_sizes
            self.markov_head["markov_w1"] = nn.Embedding(read, design.markov_rank)
            self.markov_head["markov_w2"] = nn.Linear(design.markov_rank, scored, bias=False)


class _Layer(nn.Module):
    def __init__(self, width: int, design: BlockDesign) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(width, design.epsilon)
        self.self_attn = Attention(width, width, design)
        self.post_attention_layernorm = nn.RMSNorm(width, design.epsilon)
        self.mlp = Mlp(width, design)
