"""Picks for a whole tree at once, against stock's processors on each node's own text."""

import random

import pytest
import torch
import transformers
from transformers import GenerationConfig, LogitsProcessorList

from selfspec.decoding.picking import NONE, Picker, SeenTokens
from selfspec.decoding.request import Request
from selfspec.decoding.tree import Tree
from tests import replay, tiny
from tests.harness import assert_same

VOCABULARY = 9000
PROCESSORS = {
    "RepetitionPenaltyLogitsProcessor": [0.7, 1.8],
    "TemperatureLogitsWarper": [0.3, 1.4],
    "TopKLogitsWarper": [1, 20, 400],
    "TopPLogitsWarper": [0.5, 0.9],
    "MinPLogitsWarper": [0.2],
    "TypicalLogitsWarper": [0.6],
}


def request(ids, processors, sampling=True):
    return Request(
        ids, ids >= 0, LogitsProcessorList(processors), [], GenerationConfig(do_sample=sampling), None, None
    )


def test_each_node_gets_stocks_token(device):
    for seed in range(100):
        rng = random.Random(seed)
        chosen = {name: rng.choice(values) for name, values in PROCESSORS.items() if rng.random() < 0.6}
        check_a_tree(chosen, rng.random() < 0.8, seed, device)


def check_a_tree(chosen, sampling, seed, device):
    torch.manual_seed(seed)
    parents = [[0, 0, 0, 1, 1, 3, 2]] * 2
    prompts = torch.randint(12, (2, 3), device=device)
    drafts = torch.randint(12, (2, 7), device=device)
    call = request(
        prompts, [getattr(transformers, name)(chosen[name]) for name in PROCESSORS if name in chosen], sampling
    )
    texts = prompts.tolist()
    picker = Picker.of(call)
    tree = Tree.of_lists(drafts.tolist(), parents)
    tree = tree.to(device)
    seen = picker.penalty and SeenTokens(call, texts, VOCABULARY, prompts.device)
    for text, root in zip(texts, drafts[:, 0].tolist(), strict=True):
        text += [int(torch.randint(12, ())), root]
    logits = (4 * torch.randn(2, 7, VOCABULARY, device=device)).round() / 4  # with as many ties as half precision has
    logits[..., :12] += 3
    noise = torch.empty(2, 4, VOCABULARY, device=device).exponential_() if sampling else None
    picks = picker.pick(tree, logits, noise, seen and seen.marks([0, 1]))
    for row, node in torch.ones_like(picks).nonzero().tolist():
        path = drafts[row, tree.ancestors[row, node]].tolist()
        scores = call.processors(torch.tensor([texts[row] + path[1:]], device=device), logits[row, node][None])
        if sampling:
            scores = scores.softmax(-1) / noise[row, len(path) - 1]
        assert picks[row, node] == scores.argmax()


def test_more_ties_than_candidates_are_left_to_the_host():
    root = torch.zeros(1, 1, dtype=torch.long)
    picker = Picker.of(request(root, [transformers.TopKLogitsWarper(5)]))
    flat = torch.zeros(1, 1, VOCABULARY)
    assert picker.pick(Tree.of_root(root), flat, flat + 1, None).item() == NONE


def test_the_host_then_gives_stocks_sample(adapter_folder):
    base = tiny.make_model()
    base.lm_head.weight.data[4:] = base.lm_head.weight.data[3]
    model = replay.wrap(base, adapter_folder)
    assert_same(base, model, tiny.prompts(9), ours={"speculation": "tree"}, do_sample=True, top_k=5, max_new_tokens=20)


@pytest.mark.parametrize(("temperature", "shared"), [(0.7, True), (0.8, False)])
def test_only_equal_settings_share_a_graph(temperature, shared):
    root = torch.zeros(1, 1, dtype=torch.long)
    pickers = {Picker.of(request(root, [transformers.TemperatureLogitsWarper(t)])) for t in (0.7, temperature)}
    assert (len(pickers) == 1) == shared
