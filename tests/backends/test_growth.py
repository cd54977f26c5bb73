"""Every backend goes on past the room that its cache started with."""

from unittest import mock

import pytest
import torch

from selfspec.decoding.cache import KVCache
from selfspec.model import SelfSpecModel, runtime_of
from selfspec.runtime.cache_manager import CacheManager
from selfspec.runtime.scheduler import Scheduler
from selfspec.runtime.task import Task
from tests import replay, tiny
from tests.harness import assert_same
from tests.shrinking import save_small

CALL = {"max_new_tokens": 40, "eos_token_id": None}


class Raising(Task):
    def on_end(self, error):
        if error:
            pytest.fail(repr(error))


def eager(folder, base, head):
    return SelfSpecModel.from_model(base, head, remember=True)


def static(folder, base, head):
    return replay.wrap(base, head)


def kernel(folder, base, head):
    return SelfSpecModel.from_pretrained(folder, head, device="cpu")


def packed(folder, base, head):
    with mock.patch("selfspec.backends.choosing.BACKENDS", []):
        return kernel(folder, base, head)


@pytest.fixture(scope="module", params=["llama", pytest.param("qwen3_next", marks=pytest.mark.slow)])
def family(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    base = save_small(folder / "model", request.param)
    return folder / "model", base, tiny.train_adapter(folder / "model", folder / "head", 50, answer_tokens=8)


def cramp_caches(monkeypatch):
    """Caches start small and grow in small steps. Gives the capacities that they have grown to."""
    capacities = []
    lend = CacheManager.lend
    resize = KVCache._resize

    def lend_small(manager, kind, rows, slots, *others, **named):
        return lend(manager, kind, rows, 16, *others, **named)

    def noting(cache, capacity):
        capacities.append(capacity)
        resize(cache, capacity)

    monkeypatch.setattr(CacheManager, "lend", lend_small)
    monkeypatch.setattr(KVCache, "_resize", noting)
    monkeypatch.setattr("selfspec.decoding.cache.GROWTH", 4)
    monkeypatch.setattr("selfspec.decoding.tree.SMALLEST_BUCKET", 64)
    monkeypatch.setattr("selfspec.backends.cuda.cache.USUAL_SLOTS", 16)
    return capacities


@pytest.mark.parametrize("has_head", [False, True])
@pytest.mark.parametrize("load", [eager, packed, kernel, pytest.param(static, marks=pytest.mark.slow)])
def test_an_answer_outgrows_its_cache(family, load, has_head, monkeypatch):
    folder, base, head = family
    model = load(folder, base, head if has_head else None)
    growths = cramp_caches(monkeypatch)
    method = {"speculation": "tree"} if has_head else {}
    for inputs in (tiny.prompts(39), tiny.prompts(34, 37)):
        model.forget()
        growths.clear()
        assert_same(base, model, inputs, ours=method, **CALL)
        assert growths

    growths.clear()
    scheduler = Scheduler(runtime_of(model))
    prompts = tiny.prompts(38, 38, seed=1)["input_ids"]
    tasks = [Raising(ids=ids, arguments=CALL | method) for ids in prompts.tolist()]
    for task in tasks:
        scheduler.submit(task)
    while scheduler.waiting or scheduler.running:
        scheduler.step()
    expected = base.generate(prompts, attention_mask=torch.ones_like(prompts), **CALL)
    assert [task.ids + task.tokens for task in tasks] == expected.tolist()
    assert growths
