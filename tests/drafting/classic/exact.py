"""Exact distributions of the shipped draws and rules, found by replaying them for every sequence of random choices."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch

from selfspec.drafting.classic.drafters import ChainDraw, ShapeDraw, star
from selfspec.drafting.classic.rules import Correction, SequentialGBV, block_k_seq, k_seq, multi_step, traversal


class _Replay:
    """A `Choose` that follows a script, then takes first options and notes the scripts that lead to the others."""

    def __init__(self, script, prob, unexplored):
        self.script, self.prob, self.unexplored = script, prob, unexplored
        self.made = 0

    def __call__(self, weights):
        if self.made == len(self.script):
            weights = weights.tolist()
            assert all(weight >= 0 for weight in weights), weights
            scale = self.prob / sum(weights)
            options = [((*self.script, index), scale * weight) for index, weight in enumerate(weights) if weight]
            self.script, self.prob = options.pop()
            self.unexplored += options
        self.made += 1
        return self.script[self.made - 1]


def outcomes(procedure):
    """Every result of `procedure(choose)`, with its probability."""
    unexplored = [((), 1.0)]
    while unexplored:
        choose = _Replay(*unexplored.pop(), unexplored)
        yield procedure(choose), choose.prob


@dataclass(frozen=True)
class Method:
    """A draw and a rule. `carry` gives the corrections that the next round gets."""

    start: Callable
    rule: Callable
    drafters: int = 1
    carry: Callable = tuple


def chains(rule, length, width=1, copied=(), **options):
    return Method(lambda choose: ChainDraw(length, width, choose, copied), rule, **options)


def shape(rule, parents):
    return Method(lambda choose: ShapeDraw(parents, choose), rule)


METHODS = {
    "speculative": lambda length, width: chains(multi_step, length),
    "block": lambda length, width: chains(traversal, length),
    "gbv": lambda length, width: chains(SequentialGBV, length),
    "spectr": lambda length, width: chains(k_seq, length, width),
    "specinfer": lambda length, width: chains(multi_step, length, width),
    "spectr-gbv": lambda length, width: chains(SequentialGBV, length, width),
    "spectr-block": lambda length, width: chains(block_k_seq, length, width),
    "traversal-trie": lambda length, width: chains(traversal, length, width),
    "sequoia": lambda length, width: shape(multi_step, star(length, width)),
    "traversal-star": lambda length, width: shape(traversal, star(length, width)),
}


def spell(proposal, node):
    return tuple(proposal.tokens[step] for step in proposal.path(node))


def propose(model, method, text, choose):
    drawing = method.start(choose)
    while drawing.frontier:
        prefixes = {node: text + spell(drawing.proposal, node) for node in drawing.frontier}
        drawing.extend(
            {node: [model.q(prefix, n) for n in range(method.drafters)] for node, prefix in prefixes.items()}
        )
    return drawing.proposal


@cache
def _proposals(model, method, text):
    return [
        (proposal, [model.p(text + spell(proposal, node)) for node in range(len(proposal.tokens))], prob)
        for proposal, prob in outcomes(lambda choose: propose(model, method, text, choose))
    ]


def _verdicts(method, proposal, targets, corrections):
    def verify(choose):
        if method.rule is not SequentialGBV:
            return method.rule(proposal, targets.__getitem__, choose), ()
        rule = SequentialGBV(corrections)
        return rule(proposal, targets.__getitem__, choose), method.carry(rule.corrections)

    return outcomes(verify)


@cache
@torch.inference_mode()
def round_probs(model, method, text=(), corrections=()):
    """The probability of each (emitted tokens, corrections left) in one round."""
    probs = defaultdict(float)
    for proposal, targets, drawn in _proposals(model, method, text):
        for ((path, extra), left), prob in _verdicts(method, proposal, targets, corrections):
            # Rounding lets states that differ in the last bit share their future.
            left = tuple(Correction(positions, float(f"{weight:.13g}")) for positions, weight in left)
            probs[(*(proposal.tokens[node] for node in path), extra), left] += drawn * prob
    return probs


def text_probs(model, method, count):
    """The distribution of the first `count` tokens, over as many rounds as they take."""
    probs, states = defaultdict(float), {((), ()): 1.0}
    while states:
        following = defaultdict(float)
        for (text, corrections), reached in states.items():
            for (emitted, left), prob in round_probs(model, method, model.recall(text), corrections).items():
                if len(text + emitted) >= count:
                    probs[(text + emitted)[:count]] += reached * prob
                else:
                    following[text + emitted, left] += reached * prob
        states = following
    return probs


def bias(model, method, count):
    """The largest error in the probability of any text of `count` tokens."""
    probs = text_probs(model, method, count)
    return max(
        abs(probs[text] - math.prod(model.p(text[:at])[token].item() for at, token in enumerate(text)))
        for text in itertools.product(range(len(model.p(()))), repeat=count)
    )


def expected_accepted(model, method, round_number=1):
    states = {((), ()): 1.0}
    for _ in range(round_number):
        accepted, following = 0.0, defaultdict(float)
        for (text, corrections), reached in states.items():
            for (emitted, left), prob in round_probs(model, method, text, corrections).items():
                accepted += reached * prob * (len(emitted) - 1)
                following[model.recall(text + emitted), left] += reached * prob
        states = following
    return accepted
