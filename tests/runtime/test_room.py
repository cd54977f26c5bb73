"""A call that does not fit in memory gets an error with the remedy, and the model goes on."""

import errno
import gc
import weakref
from unittest import mock

import pytest
import torch

from selfspec import SelfSpecError
from selfspec.decoding.cache import KVCache
from selfspec.model import runtime_of
from selfspec.runtime import cache_manager
from selfspec.runtime.room import NoMemoryError, is_out_of_memory
from selfspec.runtime.scheduler import Scheduler
from tests import tiny
from tests.harness import Recorder, assert_same
from tests.runtime.test_remembering import PROMPT, ask
from tests.runtime.test_scheduler import finish, stocks, task


def too_much_for_torch():
    torch.empty(1 << 60, dtype=torch.uint8)


def raising(error):
    def fail():
        raise error

    return fail


FAILURES = {
    "mmap": raising(OSError(errno.ENOMEM, "Cannot allocate memory")),
    "cpu": too_much_for_torch,
    "cuda": raising(torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")),
    "mps": raising(RuntimeError("MPS backend out of memory (MPS allocated: 9.00 GiB)")),
    "kernel": raising(MemoryError()),
}


def failing_past(slots, fail):
    """No cache's values get more slots than that, though its keys do."""
    zeros = KVCache._zeros
    large = []

    def limited(cache, shape, dtype, device):
        if shape[3] > slots:
            large.append(shape)
            if len(large) > 1:
                fail()
        return zeros(cache, shape, dtype, device)

    return mock.patch.object(KVCache, "_zeros", limited)


def assert_refused(model, inputs, **arguments):
    streamer = Recorder()
    with pytest.raises(SelfSpecError, match=r"not enough memory.*fewer prompts") as caught:
        model.generate(**inputs, **arguments, streamer=streamer)
    assert isinstance(caught.value, torch.OutOfMemoryError)
    assert streamer.events.count("end") == 1
    return streamer.events


@pytest.mark.parametrize("failure", FAILURES)
def test_a_cache_that_cannot_be_made(base, model, failure):
    inputs = tiny.prompts(9, 5, 7, 2, 3)
    runtime_of(model).caches.clear()
    with failing_past(2, FAILURES[failure]):
        assert_refused(model, inputs, max_new_tokens=3)
    assert_same(base, model, inputs, max_new_tokens=3)


@pytest.mark.parametrize("lengths", [(9,), (9, 5)])
@pytest.mark.parametrize("way", ["native", "fused"])
def test_a_cache_that_cannot_grow_in_the_middle_of_an_answer(base, request, way, lengths):
    model = request.getfixturevalue(way)
    inputs = tiny.prompts(*lengths)
    with mock.patch("selfspec.runtime.sequence.GROWTH", 8), failing_past(100, too_much_for_torch):
        assert len(assert_refused(model, inputs, max_new_tokens=60, min_new_tokens=60)) > 8
    assert_same(base, model, inputs, max_new_tokens=20)


def test_an_answer_that_would_outgrow_the_machine_ends_before_it_does(base, fused):
    fused.forget()
    with (
        mock.patch("selfspec.runtime.sequence.GROWTH", 8),
        mock.patch("selfspec.decoding.cache.free_memory", return_value=1000),
    ):
        assert len(assert_refused(fused, tiny.prompts(9), max_new_tokens=60, min_new_tokens=60)) > 8
    assert_same(base, fused, tiny.prompts(9), max_new_tokens=60)


def test_a_batch_that_the_machine_cannot_hold_is_refused_before_it_is_touched(base, fused):
    ask(fused)
    with mock.patch.object(cache_manager, "free_memory", return_value=20_000_000):
        with mock.patch.object(KVCache, "_zeros", side_effect=AssertionError):
            assert_refused(fused, tiny.prompts(*[400] * 100), max_new_tokens=3)
        assert runtime_of(fused).caches.kept_size
        assert_same(base, fused, tiny.prompts(9, 5), max_new_tokens=3)


def test_the_prefix_cache_gives_way_to_a_call_that_needs_its_memory(fused):
    fused.forget()
    text = ask(fused).sequences[0].tolist()
    with mock.patch.multiple(cache_manager, SMALL_CACHE=0, free_memory=lambda device: 0):
        ask(fused, PROMPT[:9])
    assert not ask(fused, [*text, 5]).stats.cached_tokens


def test_the_error_holds_no_cache(fused):
    caches = []
    grow = KVCache.grow

    def failing(cache, slots):
        caches.append(weakref.ref(cache))
        return grow(cache, slots) if len(caches) < 5 else too_much_for_torch()

    gc.disable()
    try:
        with mock.patch.object(KVCache, "grow", failing), pytest.raises(NoMemoryError) as caught:
            ask(fused, max_new_tokens=30, min_new_tokens=30)
        assert caught.value and not any(cache() for cache in caches)
    finally:
        gc.enable()


def test_a_task_that_runs_out_of_memory_ends_alone(base, fused):
    scheduler = Scheduler(runtime_of(fused))
    with failing_past(100, FAILURES["mmap"]):
        before, large, after = finish(scheduler, task(seed=1), task(PROMPT), task())
    assert isinstance(large.errors[0], NoMemoryError)
    assert [before.tokens, after.tokens] == [stocks(base, before), stocks(base, after)]


def test_other_failures_are_not_taken_for_it():
    assert not any(
        map(is_out_of_memory, [OSError(errno.EPIPE, ""), RuntimeError("shape"), ValueError("out of memory")])
    )
