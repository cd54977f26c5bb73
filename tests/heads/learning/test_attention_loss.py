import itertools
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from selfspec.backends.choosing import choose_backend
from selfspec.heads.base import HeadSpec
from selfspec.heads.exit import ExitHead
from selfspec.heads.learning.attention_loss import repeats
from selfspec.heads.learning.batches import PADDING, collate
from selfspec.heads.learning.student import Student
from selfspec.training.teacher import Teacher
from selfspec.training.text_plans import Prefill
from tests import tiny


def begun(family="llama", attention=None):
    """A new head, and a batch of two texts that repeat themselves."""
    backend = choose_backend(tiny.make_model(family, attention=attention))
    scripts = [[Prefill([1]), Prefill(list(range(10, 10 + period)) * 3, is_answer=True)] for period in (5, 7)]
    samples = Teacher(backend, [1], set(), longest=100).write(iter(scripts), 100, 2, torch.Generator())
    student = Student(ExitHead(backend.parts, HeadSpec(layer=1, rank=8)), None)
    student.begin(samples, lambda total: total)
    return student, collate(samples, backend.parts.device)


def learn(student, batch, loss, steps):
    """The loss before each step."""
    for _ in range(steps):
        next(student.guesses(batch, 1))
        value = loss()
        yield value.item()
        student.step(list(torch.autograd.grad(value, list(student.weights.values()), materialize_grads=True)), 0.01)


@given(st.lists(st.integers(0, 2), min_size=1, max_size=12), st.integers(0, 3))
def test_repeats_marks_the_earlier_ends_of_the_pair_to_come(text, padding):
    expected = [
        [t, s]
        for t, s in itertools.product(range(len(text) - 1), range(1, len(text)))
        if s <= t and text[s - 1 : s + 1] == text[t : t + 2]
    ]
    assert repeats(torch.tensor([text + [PADDING] * padding]))[0].nonzero().tolist() == expected


@pytest.mark.parametrize(
    ("family", "attention"),
    [("llama", None), ("llama", "eager"), ("qwen3", None), ("gemma2", "eager"), ("gpt2", None)],
)
def test_the_draft_layer_learns_where_to_look(family, attention):
    student, batch = begun(family, attention)
    first, *_, last = learn(student, batch, lambda: student.head.attention_loss.copying(batch.text, lambda *_: 0), 25)
    assert last < 0.7 * first


def test_only_saturated_attention_is_penalised_and_the_penalty_cures_it():
    student, batch = begun()
    assert list(learn(student, batch, student.head.attention_loss.saturation, 1)) == [0]
    with torch.no_grad():
        for name, weight in student.weights.items():
            if "q_proj.lora_B" in name:
                weight.normal_(std=10)
    first, *_, last = learn(student, batch, student.head.attention_loss.saturation, 40)
    assert last < 0.5 * first


def test_stretching_skips_positions_at_one_place_and_stays_in_the_context():
    _, batch = begun()
    stretched = torch.cat([batch.stretched(60, random.Random(seed)).positions for seed in range(50)])
    assert 50 < stretched.max() < 60
    assert stretched.diff().min() == 1
    assert (stretched.diff() > 1).sum(1).max() == 1
