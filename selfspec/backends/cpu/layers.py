"""Runs the model's own modules on one traced token, which yields a program for the kernel.

Most of a layer is arithmetic, which the tracer follows by itself. What it cannot see into gets a stand-in here: packed
matrices, attention, and the functions by which a mixer looks back along the text. They go by the kind of part, never
by the family.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.activations import ACT2FN

from selfspec.backends.cpu.cache import VIEW_FROM
from selfspec.backends.cpu.experts import PackedExperts
from selfspec.backends.cpu.kernel.interface import ENUMS, ffi, pointer
from selfspec.backends.cpu.kernel.matrices import KernelMatrix
from selfspec.backends.cpu.kernel.programs import Operation
from selfspec.backends.cpu.kernel.tracing import Tracer
from selfspec.backends.cpu.linears import describe_matrices, describe_matrix, kernel_matrix
from selfspec.backends.cpu.packing import PackedEmbedding
from selfspec.backends.cpu.readout import KernelReadout
from selfspec.backends.cpu.rotations import Rotations
from selfspec.backends.eager.layers import with_clones
from selfspec.backends.readout import Readout
from selfspec.backends.traced import NotUnderstood
from selfspec.hf.changes import is_stock
from selfspec.hf.kinds import is_mixer
from selfspec.hf.parts import ModelParts, layer_output
from selfspec.utils.compat import attention_name, set_attention_name, set_forward, with_functions

TRACED_ATTENTION = "selfspec_traced"
# Code from elsewhere may count its calls or read a global, which one run would not show.
KNOWN_CODE = ("transformers.", "torch.nn.", "peft.", "selfspec.")
# Arguments of an attention function that the layer's kind already tells, or that change nothing.
IDLE_ARGUMENTS = {"sliding_window", "position_ids", "use_cache", "output_attentions", "is_causal"}


class TracedToken:
    """It is made and used inside `with tracer`. `ProgramToken` says what a head may ask of it."""

    def __init__(self, tracer: Tracer, parts: ModelParts, rotations: Rotations) -> None:
        self.tracer = tracer
        self.width = parts.config.hidden_size
        self.stores_entries = True  # unless the cache has its keys and values already
        self.tokens = tracer.header(ENUMS.TOKEN, torch.long)
        self.positions = tracer.header(ENUMS.POSITION, torch.long)
        self.lengths = tracer.header(ENUMS.LENGTH, torch.long)
        self.is_text = tracer.header(ENUMS.IS_TEXT, torch.bool)
        self._rotations = rotations.split(self._load(ENUMS.LOAD_POSITION, rotations.size))
        self._stored: dict[int, tuple[int, int, int]] = {}  # key heads, key size and value size, by cache layer
        self._config = copy.deepcopy(parts.config)
        self._skips_cap = attention_name(self._config) == "sdpa"  # as stock does there
        AttentionInterface.register(TRACED_ATTENTION, _attention)
        set_attention_name(self._config, TRACED_ATTENTION)
        self.parts = copy.copy(parts)
        self.parts.embedding = self.traceable(parts.embedding)
        self.parts.lm_head = self.traceable(parts.lm_head)

    def traceable(self, module: nn.Module) -> Any:
        """Returns a shallow copy with the stand-ins in place."""
        for part in module.modules():
            if not is_stock(part):
                raise NotUnderstood("has a hook. Remove it for full speed", part)
            if not type(part).forward.__module__.startswith(KNOWN_CODE):
                raise NotUnderstood("runs code that is not transformers' own", part)
        return with_clones(module, lambda part: True, self._stand_in)

    def embed(self) -> Tensor:
        return self.parts.embed(self.tokens, self.positions)

    def state(self, index: int) -> Tensor:
        return self._load(ENUMS.LOAD, self.width, self.tracer.buffer(("state", index)))

    def parent_state(self, index: int) -> Tensor:
        """A text's first token gets zeros."""
        return self._load(ENUMS.LOAD_PARENT, self.width, self.tracer.buffer(("state", index)))

    def keep_state(self, index: int, state: Tensor) -> None:
        """A committed token's state stays as it is."""
        self._store(ENUMS.STORE_NEW, ("state", index), state.view(1, -1))

    def layers(self, layers: Sequence[nn.Module], first: int, hidden: Tensor) -> Tensor:
        """Runs the layers over the cache's layers from `first` on."""
        parts = self.parts
        layer_inputs = None
        if layers and first < parts.depth and parts.has_layer_inputs:
            parts = copy.copy(parts)
            parts.decoder = self.traceable(parts.decoder)
            layer_inputs = parts.layer_inputs(self.tokens)
        for index, layer in enumerate(layers, first):
            kind = parts.kind(index)
            cache = LayerCache(self, index)
            if kind.is_chunked:
                raise NotUnderstood("attends in chunks", layer)
            arguments = parts.layer_arguments(self.positions, self.rotations(index))
            arguments |= {parts.cache_keyword: cache, "attention_mask": None}
            if kind.keys_of is not None:
                arguments["attention_mask"] = cache.mask
            if kind.keys_of is not None and not kind.shape:
                arguments["shared_kv_states"] = {kind.name: cache.entries(kind.keys_of)}
            if layer_inputs is not None:
                arguments["per_layer_input"] = layer_inputs[:, :, index]
            hidden = layer_output(self.traceable(layer)(hidden, **arguments))
        return hidden

    def store_entries(self, index: int, keys: Tensor, values: Tensor) -> None:
        """Both are [1, heads, 1, size]."""
        self._stored[index] = (keys.shape[1], keys.shape[3], values.shape[3])
        for role, entries in (("keys", keys), ("values", values)):
            self._store(ENUMS.STORE, (role, index), entries[0, :, 0])

    def attend(
        self,
        index: int,
        queries: Tensor,
        scaling: float | None = None,
        window: int | None = None,
        cap: float | None = None,
        sinks: Tensor | None = None,
        layer: int | None = None,
        borrowed: Tensor | None = None,
        sight: int = ENUMS.ANCESTORS,
    ) -> Tensor:
        """Attends over cache layer `index`. Queries are [1, heads, 1, size], and the result [1, 1, heads, size].

        With `layer`, it notes where it looks under that number, and in a draft looks only there. `borrow` explains
        `borrowed`.
        """
        tracer = self.tracer
        shape = self.parts.kind(index).shape
        _, heads, _, size = queries.shape
        assert shape is not None
        own = self._stored.get(index) if index >= self.parts.depth else None  # a head's layer may have any sizes
        key_heads, key_size, value_size = own or (shape.heads, shape.key_size, shape.value_size)
        if borrowed is not None:
            key_heads = len(borrowed)
        if size != key_size or heads % key_heads or (sinks is not None and tracer.is_traced(sinks)):
            raise NotUnderstood("has queries or sinks that do not fit its keys")
        buffers = [tracer.buffer((role, index)) for role in ("keys", "values")]
        views = [-1 if layer is None else tracer.buffer((role, layer)) for role in ("masses", "view")]
        if borrowed is not None:  # where a head looks says little of where the model does
            views[0] = -1
        sizes = [heads, key_heads, size, value_size, window or 0]
        factors = [size**-0.5 if scaling is None else scaling, 0 if self._skips_cap else cap or 0]
        queries = tracer.dense(queries[0, :, 0], 1)
        mixed = tracer.new(1, 1, heads, value_size)
        step = Operation(ENUMS.ATTEND, (1, 1, 1), tracer.operand(mixed), tracer.operand(queries, queries.stride()))
        fields = [*buffers, *sizes, *factors, pointer(sinks, (heads,)), *views]
        fields += [pointer(borrowed, (key_heads,), torch.long), sight]
        step.details = lambda in_4_bits: [ffi.new("Attention *", fields), sinks, borrowed]
        tracer.operations.append(step)
        return mixed

    def borrow(self, layer: int, key_heads: Tensor, queries: Tensor) -> Tensor:
        window = self.parts.window(layer)
        return self.attend(
            layer, queries, window=window, layer=self.viewed(layer), borrowed=key_heads, sight=ENUMS.TEXT
        )

    def attend_in_block(self, index: int, queries: Tensor, window: int | None, is_causal: bool) -> Tensor:
        return self.attend(index, queries, window=window, sight=ENUMS.BLOCK_SO_FAR if is_causal else ENUMS.WHOLE_BLOCK)

    def rotations(self, layer: int) -> tuple[Tensor, ...] | None:
        return self._rotations.get(self.parts.kind(layer).name)

    def viewed(self, index: int) -> int | None:
        """Returns the cache layer if a low-bit draft attends to a part of it, and otherwise None."""
        has_view = index < self.parts.depth and (self.parts.window(index) or VIEW_FROM) >= VIEW_FROM
        return index if has_view else None

    def read_out(self, readout: Readout, normed: Tensor) -> Tensor:
        assert isinstance(readout, KernelReadout)
        matrix = readout.matrix
        return self.tracer.matmul(normed, matrix.shape[0], lambda in_4_bits: [matrix.struct, matrix])

    def _matmul(self, module: nn.Module, x: Tensor) -> Tensor:
        matrix = kernel_matrix(module)
        assert matrix is not None
        return self.tracer.matmul(x, matrix.shape[0], describe_matrix(module))

    def _stand_in(self, clone: Any) -> None:
        if isinstance(clone, PackedEmbedding):
            set_forward(clone, self._embed)
        elif isinstance(clone, PackedExperts):
            set_forward(clone, self._experts)
        elif kernel_matrix(clone):
            set_forward(clone, self._matmul)
            clone.unpacked = partial(self.tracer.placeholder, "packed weights", 1)  # some code asks for their dtype
        elif is_mixer(clone):
            set_forward(clone, with_functions(type(clone).forward, STAND_INS))
        elif hasattr(clone, "config") and any(hasattr(clone, name) for name in ("is_causal", "scaling")):
            clone.config = self._config

    def _embed(self, module: PackedEmbedding, tokens: Tensor) -> Tensor:
        tracer = self.tracer
        matrix = module.matrix
        assert isinstance(matrix, KernelMatrix)
        row = tracer.new(*tokens.shape, matrix.shape[1])
        step = Operation(ENUMS.EMBED, (1, 1, 1), tracer.operand(row), tracer.operand(tokens))
        step.details = lambda in_4_bits: [matrix.struct, matrix]
        tracer.operations.append(step)
        return module.scaled(row)

    def _experts(self, module: PackedExperts, x: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:
        routing = (*routing, *named.values())
        if len(routing) != 2:
            raise NotUnderstood("gives every expert every token", module.stock)
        tracer = self.tracer
        chosen, weights = routing
        up, down = module.matrices.values()

        def matmul(matrices: list[KernelMatrix], inputs: Tensor) -> Tensor:
            outputs = tracer.new(chosen.numel(), matrices[0].shape[0])
            inputs = tracer.dense(inputs, 1)
            operands = tracer.operand(outputs), tracer.operand(inputs, inputs.stride()), tracer.operand(places)
            step = Operation(ENUMS.ROUTED_MATMUL, (len(matrices), len(outputs), 1), *operands)
            step.details = describe_matrices(matrices)
            tracer.operations.append(step)
            return outputs

        places = tracer.dense(chosen)
        outputs = matmul(down, module.activate(matmul(up, x.expand(chosen.numel(), -1)))) * weights.reshape(-1, 1)
        return sum(outputs[1:].unbind(), outputs[0])[None]

    def _load(self, kind: int, size: int, index: int = 0) -> Tensor:
        y = self.tracer.new(1, 1, size)
        self.tracer.operations.append(Operation(kind, (1, 1, size), self.tracer.operand(y), index=index))
        return y

    def _store(self, kind: int, buffer: tuple[str, int], heads: Tensor) -> None:
        tracer = self.tracer
        heads = self.tracer.dense(heads, 1)
        source = tracer.operand(heads, heads.stride())
        tracer.operations.append(Operation(kind, (1, *heads.shape), a=source, index=tracer.buffer(buffer)))


@dataclass
class LayerCache:
    """It stands in for a traced layer's cache. Keys, values and the mask are placeholders that lead back to it."""

    token: TracedToken
    index: int

    @property
    def mask(self) -> Tensor:
        mask = self.token.tracer.placeholder("its attention mask", 1, 1, 1, 1)
        vars(mask)["cache"] = self
        return mask

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        if self.token.stores_entries:
            self.token.store_entries(self.index, keys, values)
        return self.entries(self.index)

    def entries(self, index: int) -> tuple[Tensor, ...]:
        shape = self.token.parts.kind(index).shape
        placeholder = self.token.tracer.placeholder
        assert shape is not None
        keys = placeholder("the keys of earlier tokens", 1, shape.heads, 1, shape.key_size)
        values = placeholder("the values of earlier tokens", 1, shape.heads, 1, shape.value_size)
        vars(keys)["entries"] = index, values
        return keys, values

    def get_seq_length(self, *args: Any) -> int:
        raise NotUnderstood("counts the cache's tokens")

    def get_recurrent_state(self, *args: Any, **kwargs: Any) -> "LayerCache":
        """A mixer only hands it on to one of the stand-ins."""
        return self

    def update_recurrent_state(self, *args: Any, **kwargs: Any) -> None:
        """The kernel updates the state itself."""

    def to(self, *args: Any) -> "LayerCache":
        return self

    def recur(self, kind: int, slot: int | None, record: Tensor, size: int, **fields: Any) -> Tensor:
        """Returns a convolution's or a scan's `size` outputs. The tensors among the fields are weights."""
        tracer = self.token.tracer
        record = self.token.tracer.dense(record)
        key = (self.index, slot)
        fields |= {"state": tracer.buffer(("recurrence", key)), "log": tracer.buffer(("log", key, record.numel()))}
        y = tracer.new(size)
        fields["record_size"] = record.numel()
        struct = {name: pointer(x, x.shape) if isinstance(x, Tensor) else x for name, x in fields.items()}
        step = Operation(kind, (1, 1, 1), tracer.operand(y), tracer.operand(record))
        step.details = lambda in_4_bits: [ffi.new("Recurrence *", struct), fields]
        tracer.operations.append(step)
        return y

    def scan(self, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None) -> Tensor:
        """See recurrent.h. The first three are [..., heads, size]; queries and keys may have fewer heads."""
        groups, key_size = key.shape[-2:]
        heads, value_size = value.shape[-2:]
        if decay.numel() != heads:
            raise NotUnderstood("decays each channel of its state on its own")
        if value_size % ENUMS.SCAN_COLUMNS:
            raise NotUnderstood(f"has a state whose heads' size is no multiple of {ENUMS.SCAN_COLUMNS}")
        pieces = (query, key, value, decay.exp(), *([] if beta is None else [beta]))
        sizes = {"heads": heads, "groups": groups, "key_size": key_size, "value_size": value_size}
        record = torch.cat([piece.reshape(-1) for piece in pieces])
        mixed = self.recur(ENUMS.SCAN, None, record, value.numel(), is_delta_rule=beta is not None, **sizes)
        return mixed.view(value.shape)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    cache = getattr(attention_mask, "cache", None)
    index, values = getattr(key, "entries", (0, None))
    if cache is None or value is not values:
        raise NotUnderstood("alters its mask, keys or values before it attends")
    if unknown := [name for name, x in others.items() if x is not None and name not in IDLE_ARGUMENTS]:
        raise NotUnderstood(f"attends with {unknown[0]}")
    if dropout:
        raise NotUnderstood("is in training mode")
    token = cache.token
    window = cache.token.parts.window(cache.index)
    return token.attend(index, query, scaling, window, softcap, s_aux, token.viewed(cache.index)), None


def _convolve(
    conv1d: nn.Conv1d,
    inputs: Tensor,
    cache: LayerCache,
    layer_idx: int,
    activation: str | None = None,
    state_idx: int = 0,
    **others: Any,
) -> Tensor:
    if others.get("dilation", 1) != 1:
        raise NotUnderstood("has a dilated convolution")
    weights = {"weights": conv1d.weight} | ({} if conv1d.bias is None else {"bias": conv1d.bias})
    mixed = cache.recur(ENUMS.CONVOLVE, state_idx, inputs, inputs.numel(), taps=conv1d.kernel_size[0], **weights)
    return (ACT2FN[activation](mixed) if activation else mixed).view(inputs.shape)


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: LayerCache,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, LayerCache]:
    if use_qk_l2norm_in_kernel:
        query, key = (part * torch.rsqrt(part.pow(2).sum(-1, keepdim=True) + 1e-6) for part in (query, key))
    return initial_state.scan(query * key.shape[-1] ** -0.5, key, value, g, beta), initial_state


def _mamba2(mixer: Any, x: Tensor, b: Tensor, c: Tensor, step: Tensor, cache: LayerCache, **_: Any) -> Tensor:
    step = F.softplus(step + mixer.dt_bias)
    step = torch.where(cache.token.is_text, step.clamp(*mixer.time_step_limit), step)  # stock limits only a prompt's
    query, key = (part.unflatten(-1, (mixer.n_groups, -1)) for part in (c, b))
    heads = x.unflatten(-1, (mixer.num_heads, -1))
    mixed = cache.scan(query, key, heads * step[..., None], step * -mixer.A_log.exp(), None)
    return (mixed + heads * mixer.D[:, None]).flatten(2)


def _mamba(*args: Any, **kwargs: Any) -> Tensor:
    raise NotUnderstood("decays each channel of its state on its own")


STAND_INS = {
    "causal_conv1d_forward": _convolve,
    "torch_recurrent_gated_delta_rule": _delta_rule,
    "recurrent_kimi_delta_attention": _delta_rule,
    "mamba2_scan_forward": _mamba2,
    "mamba_scan_forward": _mamba,
}
