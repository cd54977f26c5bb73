"""How likely a node's children are: by the head, tilted by the noise of sampling and weighed against a copy."""

from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor

from selfspec.drafters.builder import TreeBuilder

NOISY_BRANCHES = 24  # noise can lift a lower token to the top, but top-k and top-p mostly cut those below these
# A copied token's weight is its odds times (COPY_FLOOR + COPY_GAIN * the head's probability), fitted by log loss.
COPY_FLOOR, COPY_GAIN = 0.5, 5.0
# A child is always less likely than its parent, so taking the likeliest never skips an ancestor.
LEAST_PROB, MOST_PROB = 1e-6, 0.99

Prob = TypeVar("Prob", float, Tensor)


@dataclass(frozen=True)
class DraftInputs:
    """What the drafter knows besides the head's logits."""

    copied: Tensor | None = None  # [batch, count]
    copy_probs: Tensor | None = None  # [batch, count]: that each is right, if those before it are
    noise: Tensor | None = None  # [batch, depth, vocabulary]: what sampling will divide the probabilities by
    temperature: Tensor | None = None


def head_candidates(builder: TreeBuilder, inputs: DraftInputs, branches: int) -> tuple[Tensor, Tensor]:
    """Runs the head on the newest nodes. Returns their likeliest children's probs and tokens, [batch, nodes, n]."""
    logits = builder.consult_heads()[0]
    vocabulary, sharpness, home = (
        builder.heads.vocabulary,
        builder.heads.exits[0].sharpness,
        builder.tree.tokens.device,
    )
    wanted = branches if inputs.noise is None else max(branches, NOISY_BRANCHES)
    probs, tokens = (part.to(home) for part in vocabulary.likeliest(logits, sharpness, wanted))
    if inputs.noise is None or inputs.temperature is None:
        return probs, tokens
    depths = builder.tree.depths[:, -tokens.shape[1] :, None].clamp(max=inputs.noise.shape[1] - 1)
    noise = inputs.noise.flatten(1).gather(1, (depths * inputs.noise.shape[2] + tokens).flatten(1))
    tilted = probs.log() - noise.view_as(tokens).log() * (inputs.temperature * sharpness)
    probs, kept = (tilted.softmax(-1) * probs.sum(-1, keepdim=True)).topk(min(branches, tokens.shape[2]))
    return probs, tokens.gather(2, kept)


def copy_weight(prior: Prob, by_head: Prob) -> Prob:
    """Of a copied token, where every other token weighs the head's probability for it."""
    return prior / (1 - prior) * (COPY_FLOOR + COPY_GAIN * by_head)
