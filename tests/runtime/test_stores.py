"""The two stores, against plain lists of all that they were given."""

import random
from unittest import mock

import pytest
import torch

from selfspec.drafting.ngram import LONGEST_MATCH, EarlierAnswers, Ngram, NgramLookup
from selfspec.runtime import stores
from selfspec.runtime.stores import BLOCK, BlockTrie, Checkpoints

TOKEN_SIZE = 8


def states(text):
    """Like keys, each depends on all the tokens up to its own."""
    return torch.tensor([hash(tuple(text[: end + 1])) for end in range(len(text))]).view(1, -1, 1)


def store(cache, text, layout="a"):
    return cache.store(text, [states(text)], layout)


def load(cache, text, layout="a"):
    target = torch.zeros(1, len(text), 1, dtype=torch.long)
    known = cache.load(text, [target], layout)
    assert torch.equal(target[:, :known], states(text)[:, :known]) and not target[:, known:].any()
    return known


def shared(first, second):
    return next((n for n in range(min(len(first), len(second)), 0, -1) if first[:n] == second[:n]), 0)


@pytest.mark.parametrize("tokens", [10**6, 700, 100])
@pytest.mark.parametrize("seed", range(4))
def test_any_texts_come_back_right_within_the_budget(seed, tokens):
    rng = random.Random(seed)
    cache = BlockTrie(tokens * TOKEN_SIZE)
    texts = [[]]
    for _ in range(40):
        start = rng.choice(texts)[: rng.choice([0, BLOCK, 2 * BLOCK, 999, rng.randrange(200)])]
        text = start + [rng.randrange(3) for _ in range(rng.choice([0, 1, BLOCK, rng.randrange(150)]))] or [0]
        known = load(cache, text)
        best = max(shared(text, other) for other in texts)
        assert known == best if tokens == 10**6 else known <= best
        assert store(cache, text) == (len(text) <= tokens)
        assert load(cache, text) == min(len(text), tokens) and not load(cache, text, "another layout")
        assert cache.size == sum(block.size for block in cache._blocks) <= cache.budget
        texts.append(text)


def test_a_shared_start_lies_once_and_outlives_its_endings():
    system = list(range(4 * BLOCK))
    cache = BlockTrie(7 * BLOCK * TOKEN_SIZE)
    first, second, third, fourth = (system + [-n] * BLOCK for n in range(1, 5))
    for text in (first, second, third, first, fourth):
        store(cache, text)
    assert [load(cache, text) // BLOCK for text in (first, second, third, fourth)] == [5, 4, 5, 5]


def test_a_growing_conversation_lies_once():
    cache = BlockTrie(10**6)
    for length in range(10, 300, 17):
        store(cache, list(range(length)))
        assert cache.size == length * TOKEN_SIZE


def test_finding_a_text_takes_no_more_comparisons_among_many():
    def comparisons(count):
        cache = BlockTrie(10**9)
        opening = [7] * 30
        for number in range(count):
            store(cache, [*opening, number, 1, 2])
        with mock.patch.object(stores, "shared_length", wraps=stores.shared_length) as compare:
            assert load(cache, [*opening, 5, 1, 3]) == 32
        return compare.call_count

    assert comparisons(10) == comparisons(300)


def test_the_last_checkpoint_along_a_text_is_found_and_the_least_used_goes():
    checkpoints = Checkpoints(3 * TOKEN_SIZE, least=0)
    for text in ([1], [2], [1, 2, 3], [1, 2, 3], [1, 4]):
        checkpoints.store(text, [states(text)[:, -1]], "a")
    found = [checkpoints.find(text, "a") for text in ([1, 2], [1, 2, 3, 4], [1, 4], [2])]
    assert [one and one.text for one in found] == [[1], [1, 2, 3], [1, 4], None]
    assert checkpoints.size == 3 * TOKEN_SIZE and not checkpoints.find([1], "b")


def test_the_oldest_answers_go_with_their_index():
    answers = EarlierAnswers(100)
    for n in range(50):
        answers.store([n] * 20, list(range(100 * n, 100 * n + 30)))
    assert [n for n in range(50) if answers.to([n] * 20)] == [48, 49]
    assert answers.size == 84 and len(answers._followers) <= 3 * 60
    assert answers.after([4801, 4802, 4803]) and not answers.after([4701, 4702, 4703])
    answers.store([1], list(range(500)))
    assert answers.size == 100


def test_a_repeat_follows_its_own_answer_among_like_ones():
    answers = EarlierAnswers(1000)
    ending = [9] * 20
    greeting = list(range(100, 130))
    for ticket in (1, 2):
        answers.store([ticket, *ending], [*greeting, ticket, 50])
    text = [1, *ending]
    copier = NgramLookup(text, answers)
    text += greeting[:-1]
    assert copier.propose(5) == Ngram([129, 1, 50, 50, 50], LONGEST_MATCH)


def test_another_answer_is_copied_only_where_it_matches_better_than_the_text():
    answers = EarlierAnswers(1000)
    answers.store([0], [1, 2, 3, 4, 5, 6])
    assert NgramLookup([4, 8, 7, 1, 2, 3, 4], answers).propose(2) == Ngram([5, 6], 4)
    assert NgramLookup([1, 2, 3, 4, 8, 7, 1, 2, 3, 4], answers).propose(2) == Ngram([8, 7], 4)
