"""The same round, with the steps that run layers or move the cache compiled."""

import logging
import os
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from selfspec.decoding.round import Round
from selfspec.decoding.static import StaticRound
from selfspec.drafting.growth import Roots
from selfspec.drafting.likely import Advisor, Plan
from selfspec.drafting.offers import Hints
from selfspec.drafting.tree import Tree
from selfspec.errors import first_line
from selfspec.runtime.machine import cpu_features, digest
from selfspec.runtime.store import Store

logger = logging.getLogger(__name__)

SHAPES = 64  # of each step; dynamo's default of 8 is shared by every model in the process


def _cache_tag() -> str:
    """torch's cache ignores the CPU, and loops written for one vector width skip elements on another."""
    return torch.compiler.config.cache_key_tag + digest(torch.backends.cpu.get_cpu_capability(), cpu_features())


class CompiledRound(StaticRound):
    """The cache's size and the extent are symbolic, so only a new batch size or plan compiles anything."""

    def __init__(self, eager: Round, failure: threading.Event) -> None:
        """`failure` is shared by a model's rounds: once one has failed to compile, none tries again."""
        super().__init__(eager)
        self._compiled = {step: torch.compile(step, fullgraph=True, dynamic=False) for step in STEPS}
        self._eager = eager
        self._extents: dict[int, Tensor] = {}
        self._seen: set[tuple[int, Plan]] = set()
        self._failure = failure
        self._tag = _cache_tag()

    def new_store(self, batch: int, slots: int, stacked: bool = False) -> Store:
        return super().new_store(batch, slots, stacked=False)

    def begin(self, store: Store, slots: int) -> int:
        extent = super().begin(store, slots)
        if not hasattr(store.keys[0], "_dynamo_dynamic_indices"):
            for tensor in store.tensors:
                torch._dynamo.mark_dynamic(tensor, 3)
        return extent

    def draft(
        self, store: Store, roots: Roots, plan: Plan, hints: Hints, advisor: Advisor | None = None
    ) -> tuple[Tree, Tensor]:
        if (shape := (len(store.rows), plan)) not in self._seen and not self._failure.is_set():
            self._seen.add(shape)
            logger.warning(
                "Compiling rounds of %d tokens at batch %d. The first time can take minutes; it is cached in %s.",
                plan.size + 1,
                shape[0],
                os.environ.get("TORCHINDUCTOR_CACHE_DIR", "torch's compile cache"),
            )
        numbers = (plan.levels, plan.width, plan.size, plan.copied)
        return self._call(_draft, store, *self._symbolic(roots), numbers, hints)

    def verify(self, store: Store, roots: Roots, tree: Tree, exit_states: Tensor) -> Tensor:
        return self._call(_verify, store, *self._symbolic(roots), tree, exit_states)

    def close_up(self, store: Store, lengths: Tensor, path: Tensor) -> None:
        self._call(_close_up, store, lengths, path)

    def _symbolic(self, roots: Roots) -> tuple[Roots, Tensor]:
        """A number would be baked into the graph; a tensor's length need not be."""
        if roots.extent not in self._extents:
            self._extents[roots.extent] = ruler = torch.empty(
                roots.extent, dtype=torch.bool, device=self.runner.device
            )
            torch._dynamo.mark_dynamic(ruler, 0)
        return replace(roots, extent=0), self._extents[roots.extent]

    def _call(self, step: Callable[..., Any], *arguments: Any) -> Any:
        if not self._failure.is_set():
            try:
                with (
                    torch._dynamo.config.patch(recompile_limit=SHAPES),
                    torch.compiler.config.patch(cache_key_tag=self._tag),  # type: ignore[attr-defined]
                ):
                    return self._compiled[step](self._eager, *arguments)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # compilers fail in many ways, all before the step has run
                self._failure.set()
                logger.warning(
                    "Compiling failed (%s), so rounds run eagerly. The output is the same.", first_line(error)
                )
        return step(self._eager, *arguments)


def _draft(round: Round, store: Store, roots: Roots, ruler: Tensor, plan: tuple[int, ...], hints: Hints) -> Any:
    return round.draft(store, replace(roots, extent=ruler.shape[0]), Plan(*plan), hints)


def _verify(round: Round, store: Store, roots: Roots, ruler: Tensor, tree: Tree, exit_states: Tensor) -> Tensor:
    return round.verify(store, replace(roots, extent=ruler.shape[0]), tree, exit_states)


def _close_up(round: Round, store: Store, lengths: Tensor, path: Tensor) -> None:
    round.close_up(store, lengths, path)


STEPS: tuple[Callable[..., Any], ...] = (_draft, _verify, _close_up)
