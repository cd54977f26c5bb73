"""A text repeats itself, so a head's guess is mixed with the token that followed the best earlier match."""

import torch
import torch.nn.functional as F
from torch import Tensor

# How often a copied token is right after a match of 0, 1, 2, ... tokens. Counted on SmolLM2-135M-Instruct's answers.
NGRAM_PRIOR = (0.0, 0.2, 0.5, 0.62, 0.68, 0.74, 0.78, 0.81, 0.83, 0.85, 0.87, 0.89, 0.94)
LONGEST_MATCH = len(NGRAM_PRIOR) - 1  # tokens; beyond this, a longer match is no better a sign
COPY_ODDS = tuple(prob / (1 - prob) for prob in NGRAM_PRIOR)
NOTHING = -1  # fills the start of a short text


def look_back(text: Tensor, ends: Tensor, known: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Finds the longest, and then the latest, match in each row's text for each of its ends.

    `text` is [rows, tokens], and `ends` is [rows, count, LONGEST_MATCH]. Only the first `known` tokens count for an
    end. It returns the tokens that followed, and the lengths of the matches.
    """
    before = F.pad(text, (LONGEST_MATCH, -1), value=NOTHING).unfold(1, LONGEST_MATCH, 1)
    differs = (before[:, None] != ends[:, :, None]) | (ends == NOTHING)[:, :, None]
    columns = torch.arange(1, LONGEST_MATCH + 1, dtype=torch.uint8, device=text.device)
    matches = LONGEST_MATCH - (differs * columns).amax(-1).long()  # the tokens after the last difference
    places = torch.arange(text.shape[1], device=text.device)
    if known is not None:
        matches = matches * (places < known[..., None])
    best = (matches * text.shape[1] + places).argmax(-1)
    return text.gather(1, best), matches.gather(2, best[..., None])[..., 0]


def mix(probs: Tensor, tokens: Tensor, copied: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Adds one copied token to each node's candidates, [..., count]. All the head's tokens together weigh 1.

    A copied token that the head has not offered takes the place of its last.
    """
    same = tokens == copied[..., None]
    is_new = (weights > 0) & ~same.any(-1)
    replaced = F.pad(is_new[..., None], (tokens.shape[-1] - 1, 0))
    mixed = probs.masked_fill(replaced, 0) + (same | replaced) * weights[..., None]
    return mixed / (1 + weights[..., None]), torch.where(replaced, copied[..., None], tokens)
