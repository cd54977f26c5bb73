"""Models small enough to enumerate. `p(text)` and `q(text, drafter)` depend on what `recall` keeps."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch


@dataclass(frozen=True)
class Toy:
    p: Callable
    q: Callable
    recall: Callable = tuple


def probs(*weights):
    return torch.tensor(weights, dtype=torch.float64) / sum(weights)


def contextless(p, q):
    return Toy(lambda text: p, lambda text, drafter: q, recall=lambda text: ())


def markov(p_rows, q_rows):
    """The row is the previous token, and 0 at the start."""
    p, q = [probs(*row) for row in p_rows], [probs(*row) for row in q_rows]
    return Toy(
        lambda text: p[text[-1] if text else 0],
        lambda text, drafter: q[text[-1] if text else 0],
        recall=lambda text: text[-1:] if any(text[-1:]) else (),
    )


def historic(size, p_support, q_support, *, trimmed=False, seed=0):
    """A distribution depends on the whole text, and has so many entries above 0. A trimmed q lacks the last token."""

    @cache
    def row(text, owner, support, candidates):
        rng = random.Random(f"{seed} {owner} {text}")
        kept = rng.sample(range(candidates), support)
        return probs(*(rng.randint(1, 9) if token in kept else 0 for token in range(size)))

    return Toy(
        lambda text: row(text, "target", p_support, size),
        lambda text, drafter: row(text, drafter, q_support, size - trimmed),
    )


_ROWS = [(5, 3, 2), (1, 6, 3), (4, 0, 6)]
A = contextless(probs(1, 2), probs(2, 1))
B = markov(_ROWS, [(2, 5, 3), (5, 5, 0), (1, 3, 6)])
C = markov(_ROWS, [(0, 1, 0), (0, 0, 1), (1, 0, 0)])

BINARY = historic(2, 2, 2)
# Many seeds give one-token residuals, which hide faults. This one exposes every planted bias.
DENSE = historic(3, 3, 3, seed=5)
TRIMMED = historic(3, 3, 2, trimmed=True, seed=5)
ZEROS = historic(3, 2, 2)
ONE_HOT_DRAFT = historic(3, 3, 1)
ONE_HOT_TARGET = historic(3, 1, 2)
