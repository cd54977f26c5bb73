"""Requests share their rounds on every backend, and each gets the answer that it would get alone."""

import logging
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from selfspec.adapter.files import load_adapter
from selfspec.bench.random_models import untrained_head
from selfspec.decoding.backend import Options
from selfspec.decoding.cache import KVCache
from selfspec.decoding.decoder import Decoder
from selfspec.drafting.costs import Costs, Plan, Tuning
from selfspec.drafting.experience import Experience
from selfspec.drafting.planner import Planner
from selfspec.heads.drafting import DraftHeads
from selfspec.loading.base import load_base
from selfspec.model import runtime_of
from selfspec.runtime import seating
from selfspec.runtime.runtime import Runtime
from selfspec.runtime.scheduler import Scheduler
from tests import replay, tiny
from tests.heads.test_published import load, saved
from tests.runtime.test_scheduler import PROMPT, finish, stocks, task, trickle
from tests.shrinking import save_small

TREE = {"speculation": "tree"}
WAYS = ["kernel", "eager", "graphs"]


def open_runtime(way, folder, head=None, remember=False):
    base = load_base(str(folder), device="cpu", pack=way == "kernel")
    options = Options(backend=replay.TapeBackend if way == "graphs" else None)
    return Runtime.open(base, load_adapter(head) if head else untrained_head(base), options, remember=remember)


@pytest.fixture(scope="module", params=WAYS)
def runtime(request, model_folder, adapter_folder):
    return open_runtime(request.param, model_folder, adapter_folder)


@contextmanager
def rounds():
    """Yields the drafts of the rounds that run within it."""
    drafts, accept = [], Decoder.accept

    def noting(decoder, verified):
        drafts.append(verified.draft)
        accept(decoder, verified)

    with mock.patch.object(Decoder, "accept", noting):
        yield drafts


def varied(count, **arguments):
    extras = [{}, {"repetition_penalty": 1.3}, {"temperature": 0.6, "top_k": 9}, {"no_repeat_ngram_size": 2}]
    for n in range(count):
        yield task(
            PROMPT[n : 3 + 7 * n], 20 - 2 * (n % 5), n if n % 4 > 1 or n > 4 else None, extras[n % 4] | arguments
        )


def assert_stocks(base, tasks):
    for one in tasks:
        assert (one.errors, one.tokens) == ((None,), stocks(base, one))


@pytest.mark.parametrize("method", ["auto", "tree", "off"])
def test_requests_with_their_own_settings_share_passes(runtime, base, method, caplog):
    with rounds() as drafts, caplog.at_level(logging.WARNING):
        tasks = trickle(Scheduler(runtime), list(varied(7, speculation=method)))
    assert_stocks(base, tasks)
    assert max(len(draft.tree.tokens) for draft in drafts) >= 4
    assert len(drafts) < sum(one.stats.rounds - 1 for one in tasks) / 2
    assert (sum(one.stats.accepted for one in tasks) > 0) == (method != "off")
    assert "took turns" not in caplog.text and "graphs cannot" not in caplog.text


@settings(max_examples=6)
@given(
    plan=st.lists(
        st.tuples(st.integers(1, 60), st.integers(1, 16), st.integers(0, 4), st.booleans()), min_size=2, max_size=6
    )
)
def test_rows_join_leave_and_hang_up_at_any_time(runtime, model_folder, plan):
    base, scheduler, tasks = load_base(str(model_folder), device="cpu", pack=False), Scheduler(runtime), []
    for number, (prompt, length, steps, hangs_up) in enumerate(plan):
        tasks.append(task(PROMPT[number : number + prompt], length, number if length % 2 else None, TREE))
        scheduler.submit(tasks[-1])
        for _ in range(steps):
            scheduler.step()
        if hangs_up and number:
            scheduler.abandon(tasks[number // 2])
    finish(scheduler)
    for one in tasks:
        expected = stocks(base, one)
        assert one.tokens == (expected[: len(one.tokens)] if one.errors[0] else expected)
    assert runtime.caches.size == runtime.caches.kept_size


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("family", ["qwen3_5_text", "deepseek_v3", "gemma4_text"])
def test_other_families_share_passes_and_keep_their_texts_for_the_next_turn(family, way, tmp_path):
    stock = save_small(tmp_path, family)
    scheduler = Scheduler(open_runtime(way, tmp_path, remember=True))
    with rounds() as drafts:
        tasks = trickle(scheduler, [task(PROMPT[9 * n : 12 * n + 4], 16 - n, arguments=TREE) for n in range(3)])
    turns = finish(scheduler, *(task([*one.ids, *one.tokens, 5, 6], 4) for one in tasks))
    assert_stocks(stock, [*tasks, *turns])
    assert max(len(draft.tree.tokens) for draft in drafts) >= 3
    assert [turn.stats.cached_tokens for turn in turns] == [one.length - 1 for one in tasks]


def test_the_head_drafts_for_all_rows_in_one_call_and_as_well_as_for_one(runtime):
    def tasks():
        return [task(PROMPT[20 * n : 20 * n + 9 + n], 40, arguments=TREE) for n in range(4)]

    alone = [finish(Scheduler(runtime), one)[0] for one in tasks()]
    with mock.patch.object(DraftHeads, "logits", autospec=True, side_effect=DraftHeads.logits) as logits:
        together = finish(Scheduler(runtime), *tasks())
    assert max(len(call.args[1].tokens) for call in logits.call_args_list) == 4
    assert [one.stats.rounds for one in together] == pytest.approx([one.stats.rounds for one in alone], abs=1)


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("layout", ["SpecForge", "speculators' DSpark"])
def test_a_published_head_drafts_for_a_crowd(layout, pack, model_folder, base, tmp_path, caplog):
    model = load(model_folder, saved(layout, base, tmp_path)[1], pack=pack)
    with rounds() as drafts:
        assert_stocks(base, finish(Scheduler(runtime_of(model)), *varied(3, **TREE)))
    assert any(draft.levels and len(draft.tree.tokens) == 3 for draft in drafts)
    assert "took turns" not in caplog.text


def test_no_request_is_offered_the_rare_tokens_of_another(model_folder, tmp_path):
    runtime = open_runtime("eager", model_folder, tiny.train_adapter(model_folder, tmp_path, vocabulary=20))
    vocabulary = runtime.loader.load([runtime.tuning.exit_layer]).vocabulary
    tasks = [task(PROMPT[40 * n : 40 * n + 30], 12, arguments=TREE) for n in range(2)]
    with rounds() as drafts:
        finish(Scheduler(runtime), *tasks)
    for row, one in enumerate(tasks):
        drafted = {
            token for draft in drafts if len(draft.tree.tokens) == 2 for token in draft.tree.tokens[row].tolist()
        }
        assert drafted and drafted <= vocabulary.common | {*one.ids, *one.tokens}


@pytest.mark.parametrize(("way", "family"), [("eager", "llama"), ("graphs", "qwen3_5_text")])
def test_a_row_that_overflowed_leaves_nothing_for_the_next(way, family, tmp_path):
    base = save_small(tmp_path, family)
    scheduler = Scheduler(open_runtime(way, tmp_path))
    stays, spoiled, late = task(PROMPT[:60], 60), task(PROMPT[:50], 60), task(PROMPT[:4], 9)
    for one in (stays, spoiled):
        scheduler.submit(one)
    while min(len(spoiled.tokens), len(stays.tokens)) < 3:
        scheduler.step()
    crowd = scheduler._sequences[spoiled].crowd
    cache, row = crowd._seating._whole, crowd.members.index(scheduler._sequences[spoiled])
    for part in [tensor[:, row, :, :50] for tensor in cache.tensors] + [t[row] for t in cache.recurrent.tensors]:
        part.fill_(torch.nan)
    scheduler.step()
    finish(scheduler, late)
    assert "overflowed" in str(spoiled.errors[0])
    assert_stocks(base, [stays, late])


@pytest.mark.parametrize("way", ["eager", "graphs"])
def test_a_crowds_cache_grows_and_a_long_text_moves_to_a_crowd_of_its_like(way, model_folder, adapter_folder, base):
    tasks = [task(PROMPT[:length], 40) for length in (5, 9, 80, 250, 240)]
    with mock.patch.multiple(seating, SHORT=100, GROWTH=1), rounds() as drafts:
        finish(Scheduler(open_runtime(way, model_folder, adapter_folder)), *tasks)
    assert_stocks(base, tasks)
    assert 2 < max(len(draft.tree.tokens) for draft in drafts) <= 4


@pytest.mark.parametrize("way", ["eager", "graphs"])
def test_a_model_that_counts_columns_takes_turns_before_they_matter(way, tmp_path):
    settings = {"floor_scale": 24, "attn_temperature_tuning": True, "attn_scale": 2.0, "no_rope_layer_interval": 2}
    stock = save_small(tmp_path, "llama4_text", **settings)
    with mock.patch("selfspec.runtime.crowds.MAX_DRAFT_SIZE", 9), rounds() as drafts:
        tasks = [task(PROMPT[:length], 30, arguments=TREE) for length in (3, 7, 40)]
        assert_stocks(stock, finish(Scheduler(open_runtime(way, tmp_path)), *tasks))
    assert max(len(draft.tree.tokens) for draft in drafts) == 2


@pytest.mark.parametrize("fails", ["lend", "copy_row", "keep"])
def test_a_crowd_that_fails_gives_no_wrong_token(fails, model_folder, adapter_folder, base, caplog):
    runtime = open_runtime("eager", model_folder, adapter_folder)
    owner = type(runtime.caches) if fails == "lend" else KVCache
    real = getattr(owner, fails)

    def failing(itself, *arguments):
        rows = arguments[1] if fails == "lend" else len(itself.rows)
        if rows > 2:
            raise MemoryError
        return real(itself, *arguments)

    with mock.patch.object(owner, fails, failing):
        tasks = finish(Scheduler(runtime), *varied(3))
    for one in tasks:
        expected = stocks(base, one)
        assert one.tokens == (expected[: len(one.tokens)] if fails == "keep" else expected)
    assert "took turns" in caplog.text or (fails == "keep" and all(one.errors[0] for one in tasks))
    assert runtime.caches.size == runtime.caches.kept_size


def test_the_copies_of_a_crowd_count_against_the_budget(model_folder, adapter_folder, base):
    runtime = open_runtime("eager", model_folder, adapter_folder)
    size = runtime.caches.cache_size(runtime.backend, runtime.default_taps)
    with rounds() as drafts:
        tasks = finish(Scheduler(runtime, memory=size.of([21] * 4)), *(task(PROMPT[n : n + 9]) for n in range(4)))
    assert_stocks(base, tasks)
    assert max(len(draft.tree.tokens) for draft in drafts) == 2


def planned(rows, is_ragged):
    """On this machine four tokens cost as much as one, and from there on a token costs a quarter of that."""
    costs = Costs(tokens=[1, 4, 16], passes=[1, 1, 4], reading=0, attending=0, head=0, layer=0)
    limits = Plan(size=15, copied=15)
    planner = Planner(Tuning(costs=costs, exit_layer=0), None, limits, Experience(), is_ragged=is_ragged)
    planner.verifier.speedup.add(1e6, 1e6)
    planner.plan([[prob] * 15 for prob in rows], 100, 100)
    return planner.copied_alone


def test_drafts_shrink_as_the_rows_use_up_the_arithmetic():
    assert [planned([0.6] * rows, is_ragged=False)[0] for rows in (1, 2, 16)] == [3, 1, 0]


def test_where_rows_may_differ_in_size_the_surest_gets_the_arithmetic():
    assert planned([0.05, 0.9], is_ragged=True)[0] == 0 < planned([0.05, 0.9], is_ragged=True)[1]
