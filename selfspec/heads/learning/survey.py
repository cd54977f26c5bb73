"""Chooses the attention that a head borrows, by measuring what each key head adds to a regression.

The useful ones lie at about three quarters of a model's depth, and differ much from their neighbours.
"""

from collections import defaultdict

import torch
from torch import Tensor

from selfspec.heads.borrowing import Borrowed, BorrowedAttention, widths
from selfspec.heads.learning.batches import Sample, collate, shift
from selfspec.heads.learning.lending import Lender, with_attention
from selfspec.heads.learning.optimizer import factorable
from selfspec.hf.parts import ModelParts
from selfspec.hf.weights import copy_norm, head_like, row_reader
from selfspec.utils.machine import learning_dtype

SURVEY_TOKENS = 6144
MOST_OFFERED = 20  # layers, since the teacher records the input of each
MOST_LAYERS = 8  # that are borrowed from, since each costs a draft level some operations
MOST_FEATURES = 4096  # by default; the regressions grow with the square of this
DIRECTIONS = 256  # of the last state, which a key head should help to guess
RIDGE = 1.0  # for each input
DAMPING = 0.1  # of what a key head finds


def usual_features(parts: ModelParts) -> int:
    return min(2 * parts.config.hidden_size, MOST_FEATURES)


def on_offer(parts: ModelParts) -> list[Borrowed]:
    """Returns all the attention that is worth a look. A model's first third seldom has any."""
    late = [index for index in parts.keyed if index >= parts.depth // 3] or parts.keyed
    offers = (Lender(parts, index).offer() for index in late[-MOST_OFFERED:])
    return [offer for offer in offers if offer]


@torch.no_grad()
def choose_attention(
    parts: ModelParts, offers: list[Borrowed], samples: list[Sample], taps: list[int], features: int
) -> list[Borrowed]:
    """Takes the key head that explains most of what is left, again and again, until they find so many features.

    The first of the `taps` is the head's exit.
    """
    regression = _Regression(parts, samples)
    left = regression.errors(_as_logits(parts, samples)).to(regression.dtype)
    bases = {offer.layer: _find(parts, offer, samples, taps, regression) for offer in offers}
    chosen = defaultdict[int, list[int]](list)
    while features > 0 and bases:
        gains = {layer: (basis @ left).float().square().mean((1, 2)).cpu() for layer, basis in bases.items()}
        for layer in chosen.keys() & gains.keys():
            gains[layer][chosen[layer]] = -1
        layer = max(gains, key=lambda layer: float(gains[layer].max()))
        chosen[layer].append(int(gains[layer].argmax()))
        basis = bases[layer][chosen[layer][-1]]
        left = left - basis.T @ (basis @ left)
        features -= len(basis)
        if len(chosen[layer]) == len(bases[layer]):
            del bases[layer]
        if len(chosen) == MOST_LAYERS:
            bases = {layer: basis for layer, basis in bases.items() if layer in chosen}
    taken = (offer for offer in offers if offer.layer in chosen)
    return [offer.model_copy(update={"key_heads": sorted(chosen[offer.layer])}) for offer in taken]


class _Regression:
    """A ridge regression on a token's exit state and on the last-layer state before it."""

    def __init__(self, parts: ModelParts, samples: list[Sample]) -> None:
        device = head_like(parts).device
        self.dtype = learning_dtype(device)
        rows = [torch.cat([sample.states[1], shift(sample.states[0])], 1)[sample.learned] for sample in samples]
        inputs = _centred(torch.cat(rows).to(device))
        kernel = inputs @ inputs.T
        kernel.diagonal().add_(RIDGE * inputs.shape[1])
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(factorable(kernel)))
        self._left_out = (inverse / inverse.diagonal()[:, None]).to(device, self.dtype)

    def errors(self, targets: Tensor) -> Tensor:
        """Each token's error is that of a fit which has not seen it, since so few tokens could be learned by heart."""
        return (self._left_out @ _centred(targets).to(self._left_out)).float()


def _centred(rows: Tensor) -> Tensor:
    rows = rows.float()
    return rows - rows.mean(0)


def _as_logits(parts: ModelParts, samples: list[Sample]) -> Tensor:
    """Returns each learned position's last state, along the directions that move the likely tokens' logits most."""
    like = head_like(parts)
    tokens, counts = torch.cat([sample.top_tokens[:, :4].flatten() for sample in samples]).unique(return_counts=True)
    rows = row_reader(parts.lm_head, like)(tokens.long().to(like.device)).float().cpu()
    shares = counts / counts.sum()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        weighted = (rows - shares @ rows) * shares.sqrt()[:, None]
        _, lengths, directions = torch.svd_lowrank(weighted, min(DIRECTIONS, *rows.shape))
    finals = torch.cat([sample.states[0, sample.learned] for sample in samples])
    return copy_norm(parts)(finals.to(like)).float() @ (directions * lengths).to(like.device)


def _find(
    parts: ModelParts, offer: Borrowed, samples: list[Sample], taps: list[int], regression: _Regression
) -> Tensor:
    """Returns an orthonormal basis of the news that each key head brings, [heads, features, positions]."""
    device = head_like(parts).device
    texts = list(with_attention(parts, [offer], list(samples), taps, 0))
    queries = torch.cat([text.queries[text.learned] for text in texts if text.queries is not None]).to(device)
    guesses = queries - regression.errors(queries)
    attention = BorrowedAttention(parts, [offer], 1)  # its queries are given
    found = []
    for text, own in zip(texts, guesses.split([len(text.learned) for text in texts]), strict=True):
        batch = collate([text], device)
        everywhere = own.new_zeros(len(text.tokens), own.shape[1]).index_copy_(0, batch.learned, own)
        found.append(attention.find(everywhere[None], *batch.lender(parts, 0, regression.dtype))[0, batch.learned])
    size = widths(parts, offer)[1] // len(offer.key_heads)
    by_head = regression.errors(torch.cat(found)).T.unflatten(0, (-1, size))
    squares = (by_head @ by_head.mT).cpu()
    diagonal = squares.diagonal(dim1=1, dim2=2)
    diagonal += DAMPING * diagonal.mean(1, keepdim=True) + 1e-12
    # MKL's general inverse fails on a batch once `torch.set_num_threads` has been called.
    identity = torch.eye(size, dtype=squares.dtype, device="cpu")
    whiteners = torch.linalg.solve_triangular(torch.linalg.cholesky(squares), identity, upper=False)
    return (whiteners.to(device) @ by_head).to(regression.dtype)
