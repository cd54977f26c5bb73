"""A static cache whose steps go through torch.compile."""

import logging
import os
from collections.abc import Callable
from typing import Any

import torch

from selfspec.backends.static import StaticCache
from selfspec.errors import first_line
from selfspec.system.machine import cpu_features, digest

logger = logging.getLogger(__name__)

SHAPES = 64  # of each step; dynamo's default of 8 is shared by every model in the process


class Compiler:
    """For one model: once a step has failed to compile, none tries again."""

    def __init__(self) -> None:
        self._compiled: dict[Callable[..., Any], Callable[..., Any]] = {}
        self._announced: set[tuple[int, int]] = set()
        self._has_failed = False
        # torch's cache ignores the CPU, and loops written for one vector width skip elements on another.
        cpu = digest(torch.backends.cpu.get_cpu_capability(), cpu_features())
        self._tag = torch.compiler.config.cache_key_tag + cpu

    def announce(self, rows: int, nodes: int) -> None:
        if (rows, nodes) not in self._announced and not self._has_failed:
            self._announced.add((rows, nodes))
            logger.warning(
                "Compiling rounds of %d tokens at batch %d. The first time can take minutes; it is cached in %s.",
                nodes,
                rows,
                os.environ.get("TORCHINDUCTOR_CACHE_DIR", "torch's compile cache"),
            )

    def run(self, step: Callable[..., Any], *inputs: Any) -> Any:
        if not self._has_failed:
            if step not in self._compiled:
                self._compiled[step] = torch.compile(step, fullgraph=True, dynamic=False)
            try:
                with (
                    torch._dynamo.config.patch(recompile_limit=SHAPES),
                    torch.compiler.config.patch(cache_key_tag=self._tag),  # type: ignore[attr-defined]
                ):
                    return self._compiled[step](*inputs)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # compilers fail in many ways, all before the step has run
                self._has_failed = True
                logger.warning(
                    "Compiling failed (%s), so rounds run eagerly. The output is the same.", first_line(error)
                )
        return step(*inputs)


class CompiledCache(StaticCache):
    """Its size and extent are symbolic, so only a new batch size or plan compiles anything."""

    stacks_layers = False  # a compiler may copy a whole tensor to update a part of it

    def __init__(self, compiler: Compiler, *arguments: Any) -> None:
        self.compiler = compiler
        self._extent_tensor = torch.empty(0)
        super().__init__(*arguments)

    @property
    def extent(self) -> int:
        """A number would be baked into the compiled code; a tensor's length need not be."""
        return self._extent_tensor.shape[0]

    @extent.setter
    def extent(self, extent: int) -> None:
        if extent != self.extent:
            with torch.inference_mode(False):
                self._extent_tensor = self.rows.new_empty(extent, dtype=torch.bool)
            torch._dynamo.mark_dynamic(self._extent_tensor, 0)

    def reserve(self, lengths: list[int], nodes: int) -> None:
        super().reserve(lengths, nodes)
        self.compiler.announce(len(lengths), nodes)
        if not hasattr(self.keys[0], "_dynamo_dynamic_indices"):
            for tensor in self.tensors:
                torch._dynamo.mark_dynamic(tensor, 3)

    def _run(self, step: Callable[..., Any], *inputs: Any) -> Any:
        return self.compiler.run(step, self, *inputs)
