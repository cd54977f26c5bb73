"""What a drafter is made from, for one call."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from selfspec.adapter.config import Exit
from selfspec.adapter.files import Adapter
from selfspec.engine.protocols import Backend, Heads
from selfspec.engine.text import Text
from selfspec.memory.answers import Answers
from selfspec.planning.cost_model import Corrections
from selfspec.planning.plan import Shape
from selfspec.planning.tuning import Tuning


@dataclass(frozen=True)
class Setup:
    backend: Backend
    adapter: Adapter | None
    tuning: Tuning  # its costs include this call's matching
    corrections: defaultdict[int, Corrections] | None
    text: Text
    shape: Shape
    answers: Answers | None = None  # of earlier calls

    @property
    def exit(self) -> Exit | None:
        """The one that this machine favours."""
        exits = self.adapter.exits if self.adapter else ()
        return next((exit for exit in exits if exit.layer == self.tuning.exit_layer), None)

    def heads(self, exits: Sequence[int] = (), prefix_only: bool = False) -> Heads:
        assert self.adapter is not None
        return self.backend.load_heads(self.adapter, exits or [self.tuning.exit_layer], prefix_only)
