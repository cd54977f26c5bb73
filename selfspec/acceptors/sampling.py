"""Accepts a sampled draft by one of the rules."""

from collections.abc import Callable
from functools import cache

from torch import Tensor

from selfspec.acceptors.host import Emitter, HostMatching, to_probs, walk
from selfspec.acceptors.rules import Rule, draw
from selfspec.engine.protocols import Accepted, Acceptor, Backend, Cache, Draft
from selfspec.engine.text import Text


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

    def accept(self, draft: Draft, logits: Tensor, text: Text, cache: Cache) -> Accepted:
        emitter, finished = Emitter(text, draft), [not text.goes_on(row) for row in text.rows]
        walk(emitter, logits, [place for place, is_over in enumerate(finished) if is_over])
        for place in (place for place, is_over in enumerate(finished) if not is_over):
            _judge(emitter, place, self.rules[text.rows[place]], logits[place])
        return emitter.accepted(cache)


def _judge(emitter: Emitter, place: int, rule: Rule, logits: Tensor) -> None:
    text, proposal, nodes = emitter.text, emitter.draft.proposals[place], emitter.draft.places[place]
    group = [text.rows[place]]

    @cache
    def scored(node: int) -> tuple[Tensor, Tensor]:
        return text.score(group, logits[nodes[node]][None], [proposal.tokens[step] for step in proposal.path(node)])

    verdict = rule(proposal, cache(lambda node: to_probs(scored(node)[1])[0].cpu()), draw)
    path, tokens = [0, *verdict.path], [*(proposal.tokens[node] for node in verdict.path), verdict.extra]
    # Before any token is emitted, since `scored` extends the text.
    kept = [scored(node) for node in path] if text.request.keeps_scores or text.request.keeps_logits else []
    for step, token in enumerate(tokens):
        if kept:
            text.keep(group, *kept[step])
        emitter.paths[place].append(nodes[path[step]])
        emitter.emit([place], [token], drafted=step + 1 < len(tokens))
        if not text.goes_on(group[0]):
            break
