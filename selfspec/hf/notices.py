"""Tells a call that is off the fast path why, and what to do."""

from collections.abc import Iterator
from typing import NamedTuple

from selfspec.engine.protocols import Backend, Drafter
from selfspec.engine.text import Text


class Obstacle(NamedTuple):
    """What speculation cannot serve."""

    cause: str
    remedy: str = "leave it out of the call and of the model's generation config"

    @property
    def notice(self) -> str:
        return (
            f"Speculation cannot serve {self.cause}, so transformers' own generate runs instead. "
            f"For full speed, {self.remedy}."
        )


def past_the_rope(threshold: int | None) -> str:
    return (
        f"With more than {threshold} tokens this model's rope changes with the length, so the rest of the answer "
        "comes without speculation. For full speed, keep the text shorter."
    )


def slowdowns(text: Text, drafter: Drafter, backend: Backend) -> Iterator[str]:
    """Of a call that speculates."""
    if text.in_step and len(text.rows) > 1 and drafter.max_nodes > 1:
        yield (
            "This call's processors or criteria expect the whole batch, so its rows advance in step and accept fewer "
            "drafts. For full speed, leave them out, or generate one row at a time."
        )
    if not drafter.has_few_shapes and not backend.traits.free_host_reads:
        yield (
            "This method changes its shape each round, so it runs with no CUDA graphs and uncompiled. "
            "For full speed, use speculation='auto', which samples from the same distribution."
        )
