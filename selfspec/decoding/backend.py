"""The base backend. It calls the model's own layers, and so serves any family, device and weight format.

A faster one is a subclass in `backends/` that swaps in its own layers.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from selfspec.backends.cpu.kernel.library import matmuls_in_order, rounded_matmuls
from selfspec.backends.cpu.low_bit import LowBitModel, make_copies
from selfspec.backends.cpu.packing import is_packed, packing_obstacle
from selfspec.backends.cuda.cache import CachePool, CompiledCache, Compiler, StaticCache
from selfspec.backends.cuda.fusions import fused
from selfspec.backends.cuda.graphs import Recorder, open_recorder
from selfspec.backends.eager.layers import ModuleStack, Stack
from selfspec.decoding.cache import FINAL, KVCache
from selfspec.decoding.tree import CHUNK, PassLayout, Tree
from selfspec.hf.parts import ModelParts
from selfspec.utils.machine import emulates_bfloat16

GPU_CHUNK = 2048  # tokens of a prompt; a smaller pass takes longer to launch than to run


@dataclass(frozen=True)
class Traits:
    free_host_reads: bool  # otherwise a draft cannot stop early, and matching should stay on the device
    same_bits_in_any_tree: bool  # only then may the clock shape drafts, which elsewhere could tip a near-tie
    calls_every_module: bool  # then hooks may come and go
    tuning_key: tuple[Hashable, ...]
    traces: bool = False  # whether it turns modules into programs for the CPU kernel, a head's too
    draft_context: float = math.inf  # a low-bit draft's step costs no more in a longer one


@dataclass(frozen=True)
class Options:
    compile: bool | None = None  # None replays graphs on CUDA, True compiles them first, and False is eager
    prefill_in_16_bits: bool = False  # on the CPU kernel
    low_bit_draft: bool | None = False  # None drafts in 4 bits where that costs next to no memory
    open_recorder: Callable[[nn.Module, torch.device], Recorder | None] = open_recorder


class Backend:
    """One model, in one weight format, on its devices. It takes only the caches that it made."""

    tuning_name = "NativeRunner"  # part of stored tunings' keys
    cache_type = KVCache
    static_cache_type = StaticCache
    stack_type = ModuleStack

    @classmethod
    def suits(cls, parts: ModelParts, options: Options) -> bool:
        return True

    def __init__(self, parts: ModelParts, options: Options) -> None:
        self.parts = parts
        self.options = options
        self.obstacle: str | None = None  # what kept a faster backend from serving
        self.recorder = None if options.compile is False else options.open_recorder(parts.model, parts.device)
        self.compiler = Compiler() if options.compile else None
        self._owns_model = is_packed(parts.model)
        is_eager_cpu = parts.device.type == "cpu" and not (self.recorder or self.compiler)
        self.traits = Traits(
            free_host_reads=is_eager_cpu,
            same_bits_in_any_tree=False,
            calls_every_module=is_eager_cpu and not self._owns_model,
            tuning_key=(self.tuning_name, bool(self.compiler) or (bool(self.recorder) and "graphs")),
        )
        has_copies = make_copies(parts.model, options.low_bit_draft)
        self.low_bit = LowBitModel(parts) if has_copies else None
        self.pads_prompts = parts.device.type != "cpu"  # there, padding would cost as much as text
        self._stacks: dict[tuple[int, int], Stack] = {}
        self.idle_caches = CachePool(parts.device)
        self._fuses = not (is_eager_cpu or self.compiler or self._owns_model)  # a compiler fuses more by itself
        self._norm = self._fused(parts.norm)

    @property
    def notice(self) -> str | None:
        """Why it is slower than it could be, for the user."""
        if self.obstacle:
            return f"Only this model's matrices run in the CPU kernel, which is slower, as {self.obstacle}."
        return slow_path_notice(self.parts, self.options.compile)

    def stack(self, layers: Sequence[nn.Module], first: int) -> Stack:
        """Runs `layers` over the cache's layers from `first` on."""
        return self.stack_type(self.parts, layers, first, self._fused)

    def _fused(self, module: nn.Module) -> nn.Module:
        return fused(module, is_recorded=self.recorder is not None) if self._fuses else module

    def autograd_off(self) -> AbstractContextManager[None]:
        """Inference mode is quicker, but would taint any buffer that a user's model creates on the way."""
        return torch.inference_mode() if self._owns_model else torch.no_grad()

    def new_cache(self, rows: int, slots: int, taps: Sequence[int] = (), heads: bool = True) -> KVCache:
        """For rounds of any shape."""
        self._cut_at(taps)
        return self.cache_type(self.parts, rows, slots, taps, heads)

    @contextmanager
    def lend_cache(self, rows: int, slots: int, taps: Sequence[int] = (), trial: bool = False) -> Iterator[KVCache]:
        """For rounds of a few shapes, and kept with what it has recorded. Any number may be out at once.

        One for a trial is not kept, nor does it compile.
        """
        compiler = None if trial else self.compiler
        # Even eager rounds gain from few shapes off the CPU: CUDA splits attention evenly, and MPS plans each shape.
        if not (compiler or self.recorder) and self.parts.device.type == "cpu":
            yield self.new_cache(rows, slots, taps)
            return
        self._cut_at(taps)

        def make() -> StaticCache:
            arguments = (self.parts, rows, slots, taps, self.recorder)
            return CompiledCache(compiler, *arguments) if compiler else self.static_cache_type(*arguments)

        with nullcontext(make()) if trial else self.idle_caches.lend(rows, slots, taps, make) as cache:
            yield cache

    def release(self) -> None:
        """Frees its kept caches and graphs. A later call makes them again."""
        self.idle_caches.clear()
        if self.recorder:
            self.recorder.release()

    def prefill(self, texts: list[list[int]], starts: list[int], cache: KVCache) -> Tensor:
        """Runs each row's text from its start on. Returns the last layer's output at its end, [rows, 1, width]."""
        pending = [torch.tensor(text[start:]) for text, start in zip(texts, starts, strict=True)]
        cache.grow(max(starts) + max(map(len, pending)))
        chunk = GPU_CHUNK if self.parts.device.type == "cuda" else CHUNK
        if self.pads_prompts:
            self._prefill_chunks(pad_sequence(pending, batch_first=True).to(self.parts.device), starts, cache, chunk)
        else:
            for row, tokens in enumerate(pending):
                with rounded_matmuls() if self.options.prefill_in_16_bits else nullcontext():
                    self._prefill_chunks(tokens[None].to(self.parts.device), [starts[row]], cache.row(row), chunk)
        ends = torch.tensor([[len(text) - 1] for text in texts], device=self.parts.device)
        return cache.read_state(FINAL, ends)

    def _prefill_chunks(self, tokens: Tensor, starts: list[int], cache: KVCache, size: int) -> None:
        origin = torch.tensor(starts, device=tokens.device)[:, None]
        for first in range(0, tokens.shape[1], size):
            end = min(first + size, tokens.shape[1])
            layout = PassLayout.causal(origin + torch.arange(first, end, device=tokens.device), max(starts) + end)
            self.run(tokens[:, first:end], replace(layout, ends_the_text=len(set(starts)) == 1), cache)

    def verify(self, tree: Tree, cache: KVCache, nodes_done: int = 0) -> Tensor:
        """The logits after every node, [rows, nodes, vocabulary]. The first `nodes_done` have run the trunk."""
        with matmuls_in_order():
            return cache.launch(self._verify, tree, nodes_done, reach=tree.size)

    def verify_each(self, rounds: Sequence[tuple[Tree, KVCache, int]]) -> list[Tensor]:
        """`verify` for several calls, each with its own cache. A backend that can do so takes them in one pass."""
        return [self.verify(*each) for each in rounds]

    def _verify(self, cache: KVCache, tree: Tree, nodes_done: int) -> Tensor:
        layout = tree.layout(cache.lengths, cache.extent)
        if not nodes_done:
            return self.logits(self.run(tree.tokens, layout, cache))
        if nodes_done < tree.size:
            self.trunk(tree, cache, nodes_done, self.parts.depth)
        exit_states = cache.read_state(cache.state_index(max(cache.taps)), layout.slots)
        return self.logits(self._rest(exit_states, layout, cache))

    def run(self, tokens: Tensor, layout: PassLayout, cache: KVCache) -> Tensor:
        """The last layer's output for plain text."""
        layout = replace(layout, tokens=tokens)
        return self._rest(self._trunk(tokens, layout, cache, self.parts.depth), layout, cache)

    def trunk(self, tree: Tree, cache: KVCache, start: int, depth: int) -> None:
        """Takes the nodes from `start` on up to the cache's last tap within `depth` layers."""
        self._trunk(tree.tokens[:, start:], tree.layout(cache.lengths, cache.extent, start), cache, depth)

    def _trunk(self, tokens: Tensor, layout: PassLayout, cache: KVCache, depth: int) -> Tensor:
        hidden = self.parts.embed(tokens, layout.positions)
        start = 0
        for stop in sorted([tap for tap in cache.taps if tap <= depth]):
            hidden = self._stacks[start, stop](hidden, layout, cache) if stop else hidden
            start = stop
            cache.write_state(cache.state_index(stop), layout.slots, hidden)
        return hidden

    def _rest(self, hidden: Tensor, layout: PassLayout, cache: KVCache) -> Tensor:
        hidden = self._stacks[max([0, *cache.taps]), self.parts.depth](hidden, layout, cache)
        cache.write_state(FINAL, layout.slots, hidden)
        return hidden

    def logits(self, final: Tensor) -> Tensor:
        parts = self.parts
        logits = parts.lm_head(self._norm(final))
        if logits.dtype == torch.float16:  # the acceptors refuse a NaN, but would take an overflow for the best token
            logits = logits.nan_to_num(math.nan, math.nan, -math.inf)
        return parts.shape_logits(logits).to(parts.device, torch.float32)

    def _cut_at(self, taps: Sequence[int]) -> None:
        for start, stop in itertools.pairwise([0, *sorted(taps), self.parts.depth]):
            if (start, stop) not in self._stacks:
                self._stacks[start, stop] = self.stack(self.parts.layers[start:stop], start)


def slow_path_notice(parts: ModelParts, compile: bool | None) -> str | None:
    """For a model that runs through its own layers."""
    if parts.device.type == "cuda":
        return _gpu_notice(parts)
    if parts.device.type != "cpu" or compile:
        return None
    if not is_packed(parts.model):
        cause = (
            packing_obstacle(parts.model)
            or "it must own the weights. Use from_pretrained without pack=False, or `selfspec serve`"
        )
        return f"This model runs several times slower than it would on the CPU kernel, as {cause}."
    return None  # the kernel has said why it is not there, or `choose_backend` what it did not understand


def _gpu_notice(parts: ModelParts) -> str | None:
    settings = getattr(parts.model.config, "quantization_config", None)
    if getattr(settings, "load_in_8bit", False) and getattr(settings, "llm_int8_threshold", 0):
        return (
            "bitsandbytes picks this model's outliers over a whole pass. So its rounds cannot be replayed, and drafts "
            "change its rounding. Quantise it with llm_int8_threshold=0, as quantize='8bit' does."
        )
    if parts.dtype == torch.bfloat16 and emulates_bfloat16(parts.device):
        return "This GPU only emulates bfloat16, which is slow. Use float16 unless the model overflows in it."
    return None
