"""Each sampled method is a way to draw a draft, and a rule that accepts it."""

from collections.abc import Callable
from functools import cache, partial

from torch import Tensor

from selfspec.decoding.backend import Backend
from selfspec.decoding.cache import KVCache
from selfspec.decoding.decoder import Accepted, Acceptor, Draft
from selfspec.decoding.matching import Emitter, HostMatching, accepted_paths, to_probs, walk
from selfspec.decoding.text import Text
from selfspec.drafting.base import Method
from selfspec.drafting.classic.drafters import SampledDraft, chains, mixed_chains, sequoia_tree, star_or_chain
from selfspec.drafting.classic.proposal import Rule, draw
from selfspec.drafting.classic.rules import SequentialGBV, block_k_seq, k_seq, multi_step, traversal
from selfspec.drafting.costs import MAX_DRAFT_SIZE, Shape
from selfspec.errors import SelfSpecError


def by_rule(new_rule: Callable[[], Rule]) -> Callable[[Text, Backend], Acceptor]:
    """Each row gets a rule of its own, since one may carry something over from round to round."""

    def make(text: Text, backend: Backend) -> Acceptor:
        request = text.request
        if request.config.do_sample and request.has_stateless_processors and (len(text.rows) == 1 or not text.in_step):
            return RuleAcceptor([new_rule() for _ in text.rows])
        acceptor = HostMatching()
        if request.config.do_sample:
            acceptor.notice = (
                "Custom processors or criteria see only emitted tokens, so this method accepts its drafts by "
                "matching. The distribution is the same."
            )
        return acceptor

    return make


class RuleAcceptor(Acceptor):
    def __init__(self, rules: list[Rule]) -> None:
        self.rules = rules

    def accept(self, draft: Draft, logits: Tensor, text: Text, cache: KVCache) -> Accepted:
        emitter = Emitter(text, draft)
        finished = [not text.goes_on(row) for row in text.rows]
        walk(emitter, logits, [place for place, is_over in enumerate(finished) if is_over])
        for place in (place for place, is_over in enumerate(finished) if not is_over):
            _judge(emitter, place, self.rules[text.rows[place]], logits[place])
        return Accepted(emitter.tokens, accepted_paths(emitter.paths, draft, cache))


def _judge(emitter: Emitter, place: int, rule: Rule, logits: Tensor) -> None:
    assert isinstance(emitter.draft, SampledDraft)
    text = emitter.text
    proposal = emitter.draft.proposals[place]
    nodes = emitter.draft.places[place]
    group = [text.rows[place]]

    @cache
    def scored(node: int) -> tuple[Tensor, Tensor]:
        return text.score(group, logits[nodes[node]][None], [proposal.tokens[step] for step in proposal.path(node)])

    verdict = rule(proposal, cache(lambda node: to_probs(scored(node)[1])[0].cpu()), draw)
    path = [0, *verdict.path]
    tokens = [*(proposal.tokens[node] for node in verdict.path), verdict.extra]
    # Before any token is emitted, since `scored` extends the text.
    kept = [scored(node) for node in path] if text.request.keeps_scores or text.request.keeps_logits else []
    for step, token in enumerate(tokens):
        if kept:
            text.keep(group, *kept[step])
        emitter.paths[place].append(nodes[path[step]])
        emitter.emit([place], [token], drafted=step + 1 < len(tokens))
        if not text.goes_on(group[0]):
            break


def chain_shape(usual_width: int, shape: Shape) -> Shape:
    length = shape.length
    width = shape.width
    size = shape.size
    if not width:
        if size and length:
            width = max(1, size // length)
        elif size:
            width = max(n for n in range(1, usual_width + 1) if size % n == 0)
        else:
            width = usual_width
    if not length:
        length = max(1, size // width) if size else 2
    if size not in (None, length * width) or length * width > MAX_DRAFT_SIZE:
        raise SelfSpecError(
            f"drafts draft_length x draft_width tokens, here {length} x {width}. "
            f"That must equal draft_size if it is given, and be at most {MAX_DRAFT_SIZE}."
        )
    return Shape(length, width, length * width)


def one_chain(shape: Shape) -> Shape:
    if shape.width not in (None, 1):
        raise SelfSpecError("drafts one chain. For several, use 'spectr' or 'specinfer'.")
    return chain_shape(1, Shape(shape.length, 1, shape.size))


SAMPLED_METHODS = {
    "sequoia": Method(sequoia_tree, by_rule(lambda: multi_step)),
    "speculative": Method(chains, by_rule(lambda: multi_step), one_chain),
    "spectr": Method(chains, by_rule(lambda: k_seq), partial(chain_shape, 2)),
    "specinfer": Method(mixed_chains, by_rule(lambda: multi_step), partial(chain_shape, 3)),
    "block": Method(star_or_chain, by_rule(lambda: traversal), partial(chain_shape, 1)),
    "spectr-gbv": Method(partial(chains, prefix_only=True), by_rule(SequentialGBV), partial(chain_shape, 2)),
    "spectr-block": Method(chains, by_rule(lambda: block_k_seq), partial(chain_shape, 2)),
}
