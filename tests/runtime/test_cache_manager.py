"""All caches lie within one budget, and what is merely kept gives way to what is running."""

import random
from unittest import mock

import pytest
import torch

from selfspec.model import SelfSpecModel, runtime_of
from selfspec.runtime import cache_manager
from selfspec.runtime.cache_manager import CacheManager
from selfspec.runtime.leases import CacheKind
from selfspec.runtime.scheduler import Scheduler
from tests.runtime.test_remembering import PROMPT, ask
from tests.runtime.test_scheduler import finish, task


@pytest.fixture
def plain(native):
    return CacheKind(runtime_of(native).backend, (), (), True, False)


@pytest.fixture
def static(graphed):
    return CacheKind(runtime_of(graphed).backend, (), (), True, False)


def manager(kind, tokens, keeps_texts=True):
    """Its budget holds so many tokens."""
    size = kind.backend.new_cache(1, 1).token_size
    return CacheManager(kind.backend.parts, keeps_texts, mock.Mock(), tokens * size)


def borrow(caches, kind, text):
    """Returns the lease, as after a prefill, and how many tokens were known."""
    lease = caches.lend(kind, 1, len(text), [text])
    lease.cache.grow(len(text))
    (known,) = caches.prefixes.load(lease, [text], caches.leases_with_texts())
    lease.held = list(text)
    lease.turn_start = len(text)
    return lease, known


def visit(caches, kind, text):
    lease, known = borrow(caches, kind, text)
    caches.take_back(lease)
    return known


@pytest.mark.parametrize(("running", "older", "latest"), [(100, 200, 200), (750, 0, 200), (950, 0, 50), (1200, 0, 0)])
def test_older_texts_give_way_to_a_running_call_and_then_the_latest(plain, running, older, latest):
    caches = manager(plain, 1000)
    visit(caches, plain, [1] * 200)
    visit(caches, plain, [2] * 200)
    caches.take_back(caches.lend(plain, 1, running))
    assert visit(caches, plain, [2] * 200) == latest
    assert visit(caches, plain, [1] * 200) // 100 == older // 100


def test_what_is_kept_gives_way_to_a_cache_that_grows(plain):
    caches = manager(plain, 1000)
    visit(caches, plain, [1] * 200)
    lease = caches.lend(plain, 1, 10)
    assert caches.kept_size
    lease.cache.grow(1000)
    caches.follow_growth(lease)
    assert not caches.kept_size


@pytest.mark.parametrize("seed", range(3))
def test_whatever_comes_and_goes_nothing_is_kept_beyond_the_budget(plain, seed):
    rng = random.Random(seed)
    caches = manager(plain, 2000)
    leases = []
    most_kept = 0
    for number in range(60):
        if leases and rng.random() < 0.5:
            caches.take_back(leases.pop(rng.randrange(len(leases))))
            continue
        leases.append(borrow(caches, plain, [number] * rng.randint(1, 900))[0])
        assert caches.size <= caches.budget or not caches.kept_size
        most_kept = max(most_kept, caches.kept_size)
    assert most_kept > caches.budget // 4


@pytest.mark.parametrize("keeps_texts", [True, False])
def test_a_cache_with_graphs_is_lent_again_and_emptied(static, keeps_texts):
    caches = manager(static, 10_000, keeps_texts)
    first = caches.lend(static, 1, 20)
    first.cache.keys[0].fill_(1)
    first.held = [1] * 20 if keeps_texts else []
    caches.take_back(first)
    caches.forget()
    second = caches.lend(static, 1, 30)
    assert second.cache is first.cache and not second.cache.keys[0].any()
    assert caches.lend(static, 1, 30).cache is not first.cache


def test_idle_caches_go_before_texts(static):
    caches = manager(static, 5000)  # two caches of the usual size, and some text
    visit(caches, static, [1] * 100)
    leases = [caches.lend(static, 1, 20, [[2]]) for _ in range(2)]
    for lease in leases:
        caches.take_back(lease)
    caches.lend(static, 2, 20)
    assert [idle.cache for idle in caches._idle] == [leases[1].cache]
    assert caches.prefixes.size == 100 * leases[0].cache.token_size


def test_a_device_that_is_full_gets_back_what_was_kept(static):
    caches = manager(static, 10_000)
    caches.take_back(caches.lend(static, 1, 20))
    made = static.backend.cache_for_rounds(2, 20)
    with mock.patch.object(static.backend, "cache_for_rounds", side_effect=[torch.OutOfMemoryError, made]):
        assert caches.lend(static, 2, 20).cache is made
    assert not caches.kept_size


def test_less_is_kept_once_something_else_has_taken_the_memory(plain):
    caches = manager(plain, 10_000)
    visit(caches, plain, [1] * 200)
    with mock.patch.multiple(cache_manager, SMALL_CACHE=0, free_memory=lambda device: caches.budget // 100):
        caches.lend(plain, 1, 150)
    assert not caches.kept_size


def test_a_call_that_is_under_way_leaves_nothing_after_forget(plain):
    caches = manager(plain, 1000)
    lease, _ = borrow(caches, plain, [1] * 20)
    caches.forget()
    assert not visit(caches, plain, [1] * 10)
    caches.take_back(lease)
    assert visit(caches, plain, [1] * 20) == 10


def test_the_schedulers_memory_bounds_the_kept_texts_too(model_folder):
    model = SelfSpecModel.from_pretrained(model_folder, device="cpu", remember=True)
    runtime = runtime_of(model)
    budget = runtime.caches.cache_size(runtime.backend, ()).of([500])
    scheduler = Scheduler(runtime, memory=budget)
    for start in range(10):
        finish(scheduler, task(PROMPT[start:], 2))
        assert 0 < runtime.caches.size <= budget
    assert ask(model, PROMPT[9:]).stats.cached_tokens == len(PROMPT) - 9
