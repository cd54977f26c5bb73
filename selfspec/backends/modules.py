"""The general backend. A faster one is a subclass that swaps in its own layers."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from selfspec.adapter.files import Adapter
from selfspec.backends.cache import FINAL, SlotCache
from selfspec.backends.compiled import CompiledCache, Compiler
from selfspec.backends.eagle3 import LoadedEagle3
from selfspec.backends.heads import LoadedHeads
from selfspec.backends.layers import ModuleStack, Stack
from selfspec.backends.low_bit import LowBitModel, make_copies
from selfspec.backends.mtp import LoadedMtp
from selfspec.backends.notices import slow_path_notice
from selfspec.backends.recording import Recorder, open_recorder
from selfspec.backends.static import StaticCache
from selfspec.backends.vocabulary import DraftVocabulary
from selfspec.engine.protocols import Heads, LowBit, Traits
from selfspec.engine.tree import CHUNK, PassLayout, Tree
from selfspec.kernel.library import products_in_order, rounded_products
from selfspec.models.packing import is_packed
from selfspec.models.parts import ModelParts

GPU_CHUNK = 2048  # tokens of a prompt; a smaller pass takes longer to launch than to run


@dataclass(frozen=True)
class Options:
    compile: bool | None = None  # None replays graphs on CUDA, True compiles them first, and False is eager
    prefill_in_16_bits: bool = False  # on the CPU kernel
    low_bit_draft: bool | None = False  # None drafts in 4 bits where that costs next to no memory
    open_recorder: Callable[[nn.Module, torch.device], Recorder | None] = open_recorder


class ModuleBackend:
    tuning_name = "NativeRunner"  # part of stored tunings' keys
    cache_type = SlotCache

    @classmethod
    def suits(cls, parts: ModelParts, options: Options) -> bool:
        return True

    def __init__(self, parts: ModelParts, options: Options) -> None:
        self.parts, self.options, self.norm = parts, options, self.normalizer(parts.norm)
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
        self.low_bit: LowBit | None = LowBitModel(parts.vocabulary_size) if has_copies else None
        self.pads_prompts = parts.device.type != "cpu"  # there, padding would cost as much as text
        self._stacks: dict[tuple[int, int], Stack] = {}
        self._kept: dict[tuple[int, ...], StaticCache] = {}
        self._heads: dict[tuple[tuple[int, ...], bool], Any] = {}
        self._vocabulary: DraftVocabulary | None = None

    @property
    def notice(self) -> str | None:
        return slow_path_notice(self.parts, self.options.compile)

    def stack(self, layers: Sequence[nn.Module], first: int) -> Stack:
        """Runs `layers` over the cache's layers from `first` on."""
        return ModuleStack(self.parts, layers, first)

    def normalizer(self, norm: nn.Module) -> Callable[[Tensor], Tensor]:
        return norm

    def autograd_off(self) -> AbstractContextManager[None]:
        """Inference mode is quicker, but would taint any buffer that a user's model creates on the way."""
        return torch.inference_mode() if self._owns_model else torch.no_grad()

    def new_cache(self, rows: int, slots: int, exits: Sequence[int] = (), heads: bool = True) -> SlotCache:
        self._cut_at(exits)
        return self.cache_type(self.parts, rows, slots, exits, heads)

    @contextmanager
    def lend_cache(self, rows: int, slots: int, exits: Sequence[int] = (), trial: bool = False) -> Iterator[SlotCache]:
        compiler = None if trial else self.compiler
        # MPS has no graphs to replay, but keeps a plan for every shape that it has seen.
        if not (compiler or self.recorder or self.parts.device.type == "mps"):
            yield self.new_cache(rows, slots, exits)
            return
        self._cut_at(exits)
        cache = None if trial else self._kept.pop(tuple(exits), None)
        if not (cache and cache.reuse(rows, slots)):
            del cache  # first, or both would be held
            arguments = (self.parts, rows, slots, exits, self.recorder)
            cache = CompiledCache(compiler, *arguments) if compiler else StaticCache(*arguments)
        try:
            yield cache
        finally:
            is_whole = len({tensor.shape[3] for tensor in cache.tensors}) == 1  # memory may run out as it grows
            if is_whole and not trial:
                self._kept[tuple(exits)] = cache

    @torch.inference_mode(False)  # later calls may be outside it
    def load_heads(self, adapter: Adapter, exits: Sequence[int], prefix_only: bool = False) -> Heads:
        if (key := (tuple(exits), prefix_only)) not in self._heads:
            vocabulary = self._vocabulary or DraftVocabulary(
                self.parts, adapter.token_counts, adapter.config.vocabulary
            )
            self._vocabulary = vocabulary
            if adapter.native:
                self._heads[key] = LoadedMtp(self, adapter, vocabulary, prefix_only)
            elif adapter.config.is_eagle3:
                self._heads[key] = LoadedEagle3(self.parts, adapter, vocabulary, prefix_only)
            else:
                self._heads[key] = self._new_heads(adapter, exits, vocabulary, prefix_only)
        return self._heads[key]

    def _new_heads(
        self, adapter: Adapter, exits: Sequence[int], vocabulary: DraftVocabulary, prefix_only: bool
    ) -> LoadedHeads:
        built = {exit.layer: head for loaded in self._heads.values() for exit, head in loaded.modules}
        return LoadedHeads(self, adapter, exits, vocabulary, prefix_only, built)

    def release(self) -> None:
        self._kept, self._heads, self._vocabulary = {}, {}, None
        if self.recorder:
            self.recorder.release()

    def read(self, texts: list[list[int]], starts: list[int], cache: SlotCache) -> Tensor:
        unread = [torch.tensor(text[start:]) for text, start in zip(texts, starts, strict=True)]
        cache.grow(max(starts) + max(map(len, unread)))
        chunk = GPU_CHUNK if self.parts.device.type == "cuda" else CHUNK
        if self.pads_prompts:
            self._read_chunks(pad_sequence(unread, batch_first=True).to(self.parts.device), starts, cache, chunk)
        else:
            for row, tokens in enumerate(unread):
                with rounded_products() if self.options.prefill_in_16_bits else nullcontext():
                    self._read_chunks(tokens[None].to(self.parts.device), [starts[row]], cache.row(row), chunk)
        ends = torch.tensor([[len(text) - 1] for text in texts], device=self.parts.device)
        return cache.read_state(FINAL, ends)

    def _read_chunks(self, tokens: Tensor, starts: list[int], cache: SlotCache, size: int) -> None:
        origin = torch.tensor(starts, device=tokens.device)[:, None]
        for first in range(0, tokens.shape[1], size):
            end = min(first + size, tokens.shape[1])
            layout = PassLayout.causal(origin + torch.arange(first, end, device=tokens.device), max(starts) + end)
            self.run(tokens[:, first:end], replace(layout, ends_the_text=len(set(starts)) == 1), cache)

    def verify(self, tree: Tree, cache: SlotCache, nodes_done: int = 0) -> Tensor:
        with products_in_order():
            return cache.launch(self._verify, tree, nodes_done, reach=tree.size)

    def _verify(self, cache: SlotCache, tree: Tree, nodes_done: int) -> Tensor:
        layout = tree.layout(cache.lengths, cache.extent)
        if not nodes_done:
            return self.logits(self.run(tree.tokens, layout, cache))
        if nodes_done < tree.size:
            self.trunk(tree.tokens[:, nodes_done:], tree.layout(cache.lengths, cache.extent, nodes_done), cache)
        exit_states = cache.read_state(1 + cache.exits.index(max(cache.exits)), layout.slots)
        return self.logits(self._rest(exit_states, layout, cache))

    def run(self, tokens: Tensor, layout: PassLayout, cache: SlotCache) -> Tensor:
        layout = replace(layout, tokens=tokens)
        return self._rest(self.trunk(tokens, layout, cache), layout, cache)

    def trunk(self, tokens: Tensor, layout: PassLayout, cache: SlotCache) -> Tensor:
        """The layers up to the cache's last exit."""
        hidden, start = self.parts.embed(tokens, layout.positions), 0
        for stop in sorted(cache.exits):
            hidden, start = self._stacks[start, stop](hidden, layout, cache) if stop else hidden, stop
            cache.write_state(1 + cache.exits.index(stop), layout.slots, hidden)
        return hidden

    def _rest(self, hidden: Tensor, layout: PassLayout, cache: SlotCache) -> Tensor:
        hidden = self._stacks[max([0, *cache.exits]), self.parts.depth](hidden, layout, cache)
        cache.write_state(FINAL, layout.slots, hidden)
        return hidden

    def logits(self, final: Tensor) -> Tensor:
        parts = self.parts
        return parts.shape_logits(parts.lm_head(self.norm(final))).to(parts.device, torch.float32)

    def _cut_at(self, exits: Sequence[int]) -> None:
        for start, stop in itertools.pairwise([0, *sorted(exits), self.parts.depth]):
            if (start, stop) not in self._stacks:
                self._stacks[start, stop] = self.stack(self.parts.layers[start:stop], start)
