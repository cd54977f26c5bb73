"""The chances of a node's children: the head's own, tilted by the noise of sampling and weighed against a copy."""

from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor

from selfspec.drafting.growth import Growth

NOISY_BRANCHES = 24  # noise can lift a lower token to the top, but top-k and top-p mostly cut those below these
# A copied token's weight is its odds times (COPY_FLOOR + COPY_GAIN * the head's chance for it), fitted by log loss.
COPY_FLOOR, COPY_GAIN = 0.5, 5.0
# A child is always less likely than its parent, so taking the likeliest never skips an ancestor.
LEAST_CHANCE, MOST_CHANCE = 1e-6, 0.99

Chance = TypeVar("Chance", float, Tensor)


@dataclass(frozen=True)
class Hints:
    """What the drafter knows besides the head's logits."""

    copied: Tensor | None = None  # [batch, count]
    copy_chances: Tensor | None = None  # [batch, count]: that each is right, if those before it are
    noise: Tensor | None = None  # [batch, depth, vocabulary]: what sampling will divide the probabilities by
    temperature: Tensor | None = None


def head_offers(growth: Growth, hints: Hints, branches: int) -> tuple[Tensor, Tensor]:
    """Runs the head on the newest nodes. Returns their likeliest children's chances and tokens, [batch, nodes, n]."""
    logits = growth.consult_heads()[0]
    assert growth.drafter is not None
    vocabulary, sharpness, home = growth.drafter.vocabulary, growth.drafter.exit.sharpness, growth.tree.tokens.device
    wanted = branches if hints.noise is None else max(branches, NOISY_BRANCHES)
    chances, tokens = (part.to(home) for part in vocabulary.likeliest(logits, sharpness, wanted))
    if hints.noise is None or hints.temperature is None:
        return chances, tokens
    depths = growth.tree.depths[:, -tokens.shape[1] :, None].clamp(max=hints.noise.shape[1] - 1)
    noise = hints.noise.flatten(1).gather(1, (depths * hints.noise.shape[2] + tokens).flatten(1))
    tilted = chances.log() - noise.view_as(tokens).log() * (hints.temperature * sharpness)
    chances, kept = (tilted.softmax(-1) * chances.sum(-1, keepdim=True)).topk(min(branches, tokens.shape[2]))
    return chances, tokens.gather(2, kept)


def copy_weight(prior: Chance, by_head: Chance) -> Chance:
    """Of a copied token, where every other token weighs the head's chance for it."""
    return prior / (1 - prior) * (COPY_FLOOR + COPY_GAIN * by_head)
