"""The EAGLE-3 head (Li et al., 2025), as vLLM, SGLang and llama.cpp compute it, under the names that they load.

    g = fc([three states of the token before])
    r = g + attention([norm(embedding) ; norm(g)])
    y = r + mlp(norm(r))

`y` goes through `norm` and the model's LM head, and is the `g` of the next drafted token. No layer of the model
runs on a draft. The head has no pretrained layer to lean on, so its training starts as a ridge regression.
"""

import json
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import ClassVar

import torch
import torch.nn.functional as F
from pydantic import BaseModel, ConfigDict, Field, model_validator
from safetensors.torch import load_file, save
from torch import Tensor, nn
from transformers import LlamaConfig, PreTrainedTokenizerBase

from selfspec.errors import SelfSpecError
from selfspec.heads.base import ExportSource, Head, HeadPass, HeadSpec, Tensors, Total
from selfspec.heads.engines import ENGINE_DRAFTS, sglang_command
from selfspec.heads.learning.attention_loss import AttentionLoss
from selfspec.heads.learning.batches import Batch, Sample, shift, unrolled_mask
from selfspec.heads.learning.optimizer import Learned, precise, whiten, whiten_into
from selfspec.heads.learning.recipe import Recipe
from selfspec.heads.vocabulary import commonest
from selfspec.hf.attention import additive_mask, grouped_attention
from selfspec.hf.gguf_writing import gguf_writer, interleave_rotary, token_settings
from selfspec.hf.parts import ModelParts
from selfspec.hf.weights import head_like, row_reader
from selfspec.utils.files import Mismatch, json_bytes, reading_back
from selfspec.utils.quoting import shell

EPSILON = 1e-6
RECORDED = 4  # states of each token: its embedding and three taps. A cache has a spare layer for each.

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

TAPPED_EVERYWHERE = "llama mistral qwen3 qwen3_moe qwen3_next qwen3_5_text qwen3_5_moe_text gemma4_text gpt_oss"
VLLM_THROUGH_TRANSFORMERS = "qwen2 phi3 smollm3"
# Each engine's format, the further families whose layers it taps, and those that it cannot tap.
# Read from the source of vLLM 0.36.0, SGLang 1.0.1 and llama.cpp f5e6915c2.
ENGINES = {
    "vLLM": ("eagle3", f"granite {VLLM_THROUGH_TRANSFORMERS}", "gemma3_text lfm2 granitemoehybrid"),
    "SGLang": ("eagle3", "qwen2 gemma3_text", "lfm2 granite granitemoe granitemoehybrid"),
    "llama.cpp": ("gguf", "lfm2 granite granitemoehybrid", "qwen2 gemma3_text phi3 smollm3 ministral3"),
}
GGUF_NAMES = {
    "fc": "fc",
    "midlayer.input_layernorm": "blk.0.attn_norm",
    "midlayer.hidden_norm": "blk.0.attn_norm_2",
    "midlayer.self_attn.q_proj": "blk.0.attn_q",
    "midlayer.self_attn.k_proj": "blk.0.attn_k",
    "midlayer.self_attn.v_proj": "blk.0.attn_v",
    "midlayer.self_attn.o_proj": "blk.0.attn_output",
    "midlayer.post_attention_layernorm": "blk.0.ffn_norm",
    "midlayer.mlp.gate_proj": "blk.0.ffn_gate",
    "midlayer.mlp.up_proj": "blk.0.ffn_up",
    "midlayer.mlp.down_proj": "blk.0.ffn_down",
    "norm": "output_norm",
    "lm_head": "output",
}

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # of queries, keys and values, all [batch, head, token, size]


class Design(BaseModel):
    """What a head reads, and its sizes."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    taps: tuple[int, int, int]  # tap i is the input of layer i, counted from 0
    heads: int = Field(ge=1, le=1024)
    key_value_heads: int = Field(ge=1, le=1024)
    head_size: int = Field(ge=2, le=1024, multiple_of=2)
    intermediate_size: int = Field(ge=1, le=1 << 18)
    rope_theta: float = Field(default=1e5, gt=1)

    @model_validator(mode="after")
    def _is_sound(self) -> "Design":
        if not 0 < self.taps[0] < self.taps[1] < self.taps[2] or self.heads % self.key_value_heads:
            raise ValueError("the taps must ascend from 1, and the heads must share keys evenly")
        return self

    @classmethod
    def usual(cls, parts: ModelParts, taps: list[int] | None = None) -> "Design":
        """It has the model's key heads, since SGLang budgets a head's cache as one more layer of the model's."""
        width = parts.config.hidden_size
        last = parts.shapes[-1]
        depth = parts.depth
        # The engines read the config as Llama's, whose width must divide by its heads.
        most = min(parts.config.num_attention_heads, 1024)
        heads = max((n for n in range(last.heads, most + 1, last.heads) if width % n == 0), default=last.heads)
        low, middle, high = taps or _usual_taps(depth)
        return cls(
            taps=(low, middle, high),
            heads=heads,
            key_value_heads=last.heads,
            head_size=last.key_size,
            intermediate_size=-(-width * 8 // 3 // 256) * 256,
        )


def _usual_taps(depth: int) -> list[int]:
    return [2, depth // 2, depth - 3] if depth >= 8 else [1, depth // 2, depth - 1]


def _check_taps(taps: list[int], depth: int) -> None:
    if depth < 4:
        raise SelfSpecError(f"An EAGLE-3 head taps three layers after the first, and this model has only {depth}.")
    if len(taps) != 3 or not 0 < taps[0] < taps[1] < taps[2] < depth:
        raise SelfSpecError(f"The taps {taps} do not fit the model. Choose three rising layers from 1 to {depth - 1}.")


class Eagle3Module(nn.Module):
    """Its weights are empty until they are loaded or fitted."""

    def __init__(self, width: int, design: Design, device: torch.device) -> None:
        super().__init__()
        with torch.device("meta"):
            self.fc = nn.Linear(3 * width, width, bias=False)
            self.midlayer = _Layer(width, design)
            self.norm = nn.RMSNorm(width, EPSILON)
        steps = torch.arange(0, design.head_size, 2, device=device, dtype=torch.float32)
        self.frequencies = design.rope_theta ** (-steps / design.head_size)

    def forward(self, embeddings: Tensor, before: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """`before` is `g`. Training and drafting differ only in `attend`, which brings the mask and the cache."""
        angles = positions[:, None, :, None].to(self.frequencies) * self.frequencies
        return self.midlayer(embeddings, before, angles.cos(), angles.sin(), attend)


class _Layer(nn.Module):
    def __init__(self, width: int, design: Design) -> None:
        super().__init__()
        queries = design.heads * design.head_size
        keys = design.key_value_heads * design.head_size
        self.head_size = design.head_size
        inner = design.intermediate_size
        self.input_layernorm, self.hidden_norm, self.post_attention_layernorm = (
            nn.RMSNorm(width, EPSILON) for _ in range(3)
        )
        self.self_attn = _linears(
            q_proj=(2 * width, queries), k_proj=(2 * width, keys), v_proj=(2 * width, keys), o_proj=(queries, width)
        )
        self.mlp = _linears(gate_proj=(width, inner), up_proj=(width, inner), down_proj=(inner, width))

    def forward(self, embeddings: Tensor, before: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        attention = self.self_attn
        mlp = self.mlp
        both = torch.cat([self.input_layernorm(embeddings), self.hidden_norm(before)], -1)
        queries, keys, values = (
            attention[name](both).unflatten(-1, (-1, self.head_size)).transpose(1, 2)
            for name in ("q_proj", "k_proj", "v_proj")
        )
        mixed = attend(_rotate(queries, cos, sin), _rotate(keys, cos, sin), values)
        hidden = before + attention["o_proj"](mixed.transpose(1, 2).flatten(2))
        normed = self.post_attention_layernorm(hidden)
        return hidden + mlp["down_proj"](F.silu(mlp["gate_proj"](normed)) * mlp["up_proj"](normed))


def _linears(**sizes: tuple[int, int]) -> nn.ModuleDict:
    return nn.ModuleDict({name: nn.Linear(*size, bias=False) for name, size in sizes.items()})


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(heads.dtype)


class Eagle3Head(Head):
    kind = "eagle3"
    title = "EAGLE-3 head"
    tags = ("eagle3",)
    settings = ("taps",)
    export_formats: ClassVar = {"eagle3": "eagle3-head", "gguf": "eagle3-head.gguf"}
    export_width = 2  # an engine cannot add the context's tokens to the vocabulary, so it gets more of the common ones
    sees_first_token = False
    module: Eagle3Module

    def __init__(self, parts: ModelParts, spec: HeadSpec, place: int = 0) -> None:
        super().__init__(parts, spec, place)
        self.design = design = Design.model_validate(spec.design)
        _check_taps(list(design.taps), parts.depth)
        last = parts.shapes[-1]
        self.cache_layers, rest = divmod(design.key_value_heads, last.heads)
        if rest or self.cache_layers > RECORDED or {last.key_size, last.value_size} != {design.head_size}:
            raise SelfSpecError(
                f"An EAGLE-3 head's keys and values do not fit the cache of {parts.config.model_type}. "
                "Train an exit head, which is the default."
            )
        self.module = Eagle3Module(parts.config.hidden_size, design, self.device)

    @classmethod
    def taps(cls, spec: HeadSpec) -> list[int]:
        return [0, *Design.model_validate(spec.design).taps]

    # Drafting

    def draft(self, tokens: HeadPass) -> Tensor:
        """A token's entry lies one slot later than in the engines. Rotary attention sees only distances."""

        def attend(*parts: Tensor) -> Tensor:
            """A stored head may have more key heads than the model, and then fills several of the cache's layers."""
            shares = zip(*(part.chunk(self.cache_layers, 1) for part in parts), strict=True)
            return torch.cat([tokens.attend(q, k, v, spare=spare) for spare, (q, k, v) in enumerate(shares)], 1)

        if tokens.parents_are_verified:
            before = self.module.fc(torch.cat([tokens.parent_state(tap) for tap in self.design.taps], -1))
        else:
            before = tokens.parent_state()
        return self.module(tokens.state(0), before, tokens.positions, attend)

    def normalize(self, output: Tensor) -> Tensor:
        return self.module.norm(output)

    # Training

    @classmethod
    def check_recipe(cls, recipe: Recipe, depth: int, initial: list[HeadSpec], initial_name: str | None) -> None:
        _check_taps(_usual_taps(depth) if recipe.taps is None else recipe.taps, depth)
        if initial and recipe.taps not in (None, known := cls.taps(initial[0])[1:]):
            raise SelfSpecError(f"{initial_name} has the taps {known}, not {recipe.taps}. Leave taps out.")

    @classmethod
    def specs_to_train(cls, recipe: Recipe, parts: ModelParts, initial: list[HeadSpec]) -> list[HeadSpec]:
        return initial or [HeadSpec(kind=cls.kind, design=Design.usual(parts, recipe.taps).model_dump(mode="json"))]

    def start_training(self, initial: Tensors | None) -> dict[str, Learned]:
        start = initial or {name: torch.full(shape, len(shape) == 1) for name, shape in self.stored_shapes().items()}
        self.module.load_state_dict(
            {name: tensor.to(self.device, torch.float32, copy=True) for name, tensor in start.items()}, assign=True
        )
        self.module.requires_grad_(False)
        self.whiteners = {
            name: torch.eye(self._weight(name).shape[1], device=self.device)
            for name, (_, source) in STEPS.items()
            if name == source
        }
        self.attention_loss = watcher = AttentionLoss(self.module, torch.ones((), device=self.device))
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
        """Of the last layer's output, on the taps of the token before and on the token's embedding."""
        width, tapped = self._weight("fc").shape
        inputs = tapped + width
        moments, sums = (torch.zeros(shape, device=self.device) for shape in ((inputs + width, inputs), (RECORDED,)))
        gains = torch.zeros(2, width, device=self.device)
        for sample in samples:
            states = sample.states.to(self.device).float()
            learned = sample.learned
            finals = states[0]
            (embeddings, *taps) = states[1:]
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
        whiten_into(whitener, squares.cpu() if squares.is_mps else squares, float(count))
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
        """The same in every process."""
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
            before = self.module.fc(torch.cat(taps, -1)).float()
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
        Design.model_validate(spec.design)

    # Export

    @torch.no_grad()
    def export(self, format: str, path: Path, source: ExportSource) -> None:
        """With an LM head of its own. It has no embedding, since the engines take the model's."""
        like = head_like(self.parts)
        tokens = commonest(source.token_counts, self.export_width * source.vocabulary).sort().values
        tensors = source.tensors | {"lm_head.weight": row_reader(self.parts.lm_head, like)(tokens.to(like.device))}
        tensors = {name: tensor.to("cpu", torch.bfloat16).contiguous() for name, tensor in tensors.items()}
        if format == "gguf":
            self._write_gguf(path, tensors, tokens, source.tokenizer)
        else:
            self._write_folder(path, tensors, tokens)
        # An engine given a wrong head still writes the right text, only slower, so no one else would notice.
        with reading_back():
            stored, stored_tokens, taps = _read_gguf(path) if format == "gguf" else _read_folder(path)
            for name, tensor in tensors.items():
                found = stored.get(name)
                if found is None or not (found.isfinite().all() and torch.equal(found.float(), tensor.float())):
                    raise Mismatch(f"its tensor {name} is not the head's")
            if not torch.equal(stored_tokens, tokens) or taps != list(self.design.taps):
                raise Mismatch("its tokens or taps are not the head's")

    def _write_folder(self, path: Path, tensors: Tensors, tokens: Tensor) -> None:
        """For vLLM and SGLang. `tokens` are those that the LM head's rows stand for."""
        design = self.design
        size = self.parts.vocabulary_size
        if len(tokens) < size:
            offered = torch.zeros(size, dtype=torch.bool).index_fill_(0, tokens, True)
            tensors = tensors | {"d2t": tokens - torch.arange(len(tokens)), "t2d": offered}
        config = {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            "dtype": "bfloat16",
            "num_hidden_layers": 1,
            "hidden_size": self.parts.config.hidden_size,
            "intermediate_size": design.intermediate_size,
            "hidden_act": "silu",
            "num_attention_heads": design.heads,
            "num_key_value_heads": design.key_value_heads,
            "head_dim": design.head_size,
            "rms_norm_eps": EPSILON,
            "rope_theta": design.rope_theta,
            "max_position_embeddings": self._context,
            "vocab_size": size,
            "draft_vocab_size": len(tokens),
            "tie_word_embeddings": False,
            "eagle_aux_hidden_state_layer_ids": design.taps,
            # SGLang reads this one, and adds 1.
            "eagle_config": {
                "use_aux_hidden_state": True,
                "eagle_aux_hidden_state_layer_ids": [tap - 1 for tap in design.taps],
            },
        }
        path.mkdir()
        (path / "model.safetensors").write_bytes(save(tensors, {"format": "pt"}))
        (path / "config.json").write_bytes(json_bytes(config))

    def _write_gguf(self, path: Path, tensors: Tensors, tokens: Tensor, tokenizer: PreTrainedTokenizerBase) -> None:
        """Not in float16, to which llama.cpp would round the taps too: the first token's can pass its range."""
        import gguf

        design = self.design
        width = self.parts.config.hidden_size
        size = self.parts.vocabulary_size
        settings = {
            "file_type": gguf.LlamaFileType.MOSTLY_BF16,
            "block_count": 1,
            "context_length": self._context,
            "vocab_size": size,
            "embedding_length": width,
            "feed_forward_length": design.intermediate_size,
            "head_count": design.heads,
            "head_count_kv": design.key_value_heads,
            "key_length": design.head_size,
            "value_length": design.head_size,
            "rope_dimension_count": design.head_size,
            "rope_freq_base": design.rope_theta,
            "layer_norm_rms_eps": EPSILON,
        }
        with gguf_writer(path, "eagle3", settings | token_settings(tokenizer, size)) as writer:
            writer.add_array("eagle3.target_layers", list(design.taps))
            writer.add_uint32("eagle3.target_hidden_size", width)
            writer.add_bool("eagle3.norm_before_residual", False)
            writer.add_bool("eagle3.norm_before_fc", False)
            for ours, theirs in GGUF_NAMES.items():
                weight = tensors[f"{ours}.weight"]
                if ours.endswith(("q_proj", "k_proj")):
                    weight = interleave_rotary(weight, design.head_size)
                if weight.ndim == 1:
                    writer.add_tensor(f"{theirs}.weight", weight.float().numpy())
                else:
                    raw = weight.contiguous().view(torch.uint8).numpy()
                    writer.add_tensor(f"{theirs}.weight", raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
            if len(tokens) < size:
                writer.add_tensor("d2t", tokens.numpy())

    @property
    def _context(self) -> int:
        return getattr(self.parts.config, "max_position_embeddings", None) or 2048

    @classmethod
    def engine_commands(cls, format: str, family: str, model: str, export: str) -> str:
        vllm = json.dumps({"method": "eagle3", "model": export, "num_speculative_tokens": ENGINE_DRAFTS})
        through = " --model-impl transformers" * (family in VLLM_THROUGH_TRANSFORMERS.split())
        commands = {
            "vLLM": f"vllm serve {shell(model)}{through} --speculative-config {shlex.quote(vllm)}",
            "SGLang": f"{sglang_command(model, 'EAGLE3')} --speculative-draft-model-path {shell(export)}",
            "llama.cpp": f"llama-server -m MODEL.gguf -md {shell(export)} --spec-type draft-eagle3 "
            f"--spec-draft-n-max {ENGINE_DRAFTS}",
        }
        lines = []
        for name, (loads, taps, cannot_tap) in ENGINES.items():
            if loads == format and family in cannot_tap.split():
                lines.append(f"# {name} cannot tap the layers of {family}, so it cannot use this head.")
            elif loads == format:
                is_known = family in f"{TAPPED_EVERYWHERE} {taps}".split()
                doubt = "" if is_known else " is not known to tap this family's layers. If yours does:"
                lines += [f"# {name}{doubt}", commands[name]]
        return "\n".join(lines)


def _read_folder(folder: Path) -> tuple[Tensors, Tensor, list[int]]:
    """The tensors, tokens and taps that an engine finds in an export."""
    config = LlamaConfig.from_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    tokens = torch.arange(config.draft_vocab_size) + tensors.get("d2t", 0)
    return {name: t.clone() for name, t in tensors.items()}, tokens, config.eagle_aux_hidden_state_layer_ids


def _read_gguf(path: Path) -> tuple[Tensors, Tensor, list[int]]:
    import gguf

    reader = gguf.GGUFReader(path)
    found = {t.name: t for t in reader.tensors}
    head_size = reader.fields["eagle3.attention.key_length"].contents()
    tensors = {}
    for ours, theirs in GGUF_NAMES.items():
        stored = found[f"{theirs}.weight"]
        weight = torch.tensor(gguf.dequantize(stored.data, stored.tensor_type))
        if ours.endswith(("q_proj", "k_proj")):
            weight = weight.unflatten(0, (-1, head_size // 2, 2)).transpose(1, 2).flatten(0, 2)
        tensors[f"{ours}.weight"] = weight
    every_token = torch.arange(reader.fields["eagle3.vocab_size"].contents())
    tokens = torch.tensor(found["d2t"].data) if "d2t" in found else every_token
    return tensors, tokens, reader.fields["eagle3.target_layers"].contents()
