"""Tasks that run together get the answers that they would get alone."""

import gc
import random
import signal
import threading
import weakref
from unittest import mock

import pytest
import torch

from selfspec import SelfSpecError
from selfspec.adapter.hub import open_adapter
from selfspec.errors import PromptTooLongError
from selfspec.model import SelfSpecModel, runtime_of
from selfspec.runtime import cache_manager
from selfspec.runtime import scheduler as module
from selfspec.runtime.room import NoMemoryError
from selfspec.runtime.scheduler import Scheduler
from selfspec.runtime.sequence import Sequence
from selfspec.runtime.task import Cancelled, Stopped, Task
from tests import tiny
from tests.shrinking import save_small

PROMPT = tiny.prompts(400)["input_ids"][0].tolist()


class Noted(Task):
    errors = ()

    def on_end(self, error):
        self.errors += (error,)


def task(ids=PROMPT[:9], length=12, seed=None, arguments=(), **fields):
    settings = {"max_new_tokens": length, "do_sample": seed is not None, "eos_token_id": None}
    return Noted(ids=ids, arguments=settings | dict(arguments), seed=seed, **fields)


def finish(scheduler, *tasks):
    for one in tasks:
        scheduler.submit(one)
    while scheduler.waiting or scheduler.running:
        scheduler.step()
    return tasks


def stocks(base, one):
    torch.manual_seed(one.seed or 0)
    ids = torch.tensor([one.ids])
    arguments = {name: value for name, value in one.arguments.items() if name != "speculation"}
    return base.generate(ids, attention_mask=torch.ones_like(ids), **arguments)[0, len(one.ids) :].tolist()


def mixed(seed, **fields):
    rng = random.Random(seed)
    for number in range(8):
        ids = PROMPT[: rng.choice([0, 5, 70])] + rng.sample(range(256), rng.choice([1, 3, 17, 40]))
        extra = rng.choice([{}, {"repetition_penalty": 1.3}, {"speculation": "off"}, {"speculation": "tree"}])
        yield task(ids, rng.randint(1, 20), number if number % 2 else None, extra, **fields)


def trickle(scheduler, tasks):
    for one in tasks:
        scheduler.submit(one)
        scheduler.step()
    finish(scheduler)
    return tasks


@pytest.fixture(scope="module")
def trusting(adapter_folder):
    return SelfSpecModel.from_pretrained(adapter_folder, device="cpu", remember=True)


@pytest.fixture
def scheduler(trusting):
    trusting.forget()
    return Scheduler(runtime_of(trusting))


def test_tasks_that_come_and_go_get_stocks_answers(model, base):
    for one in trickle(Scheduler(runtime_of(model), max_running=5), list(mixed(0))):
        assert (one.errors, one.tokens) == ((None,), stocks(base, one))


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_5_text", "granitemoehybrid"])
def test_the_kernel_gives_the_same_bits_in_any_company_piece_and_prefix(family, tmp_path):
    def tasks():
        arguments = [(one.ids, 20, one.seed) for one in mixed(1)] + [(first.ids + first.tokens + [7, 8], 9, 1)]
        return [task(*each, logprobs=2, echo=True) for each in arguments]

    save_small(tmp_path, family, torch.bfloat16)
    model = SelfSpecModel.from_pretrained(tmp_path, device="cpu", remember=True)
    runtime = runtime_of(model)
    alone = []
    if not runtime.backend.traits.same_bits_in_any_tree:
        pytest.skip("there is no kernel")
    (first,) = finish(Scheduler(runtime), task(PROMPT[:30], 40))
    for one in tasks():
        model.forget()
        alone += finish(Scheduler(runtime), one)
    finish(Scheduler(runtime), task(PROMPT[:30], 40))
    with mock.patch.object(module, "SHARED_PIECE", 7):
        together = trickle(Scheduler(runtime), tasks())
    assert together[-1].stats.cached_tokens >= 69
    for one, other in zip(alone, together, strict=True):
        assert len(one.token_logprobs) == len(one.tokens) > 0
        assert (one.token_logprobs, one.prompt_logprobs) == (other.token_logprobs, other.prompt_logprobs)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_generate_and_the_scheduler_give_the_same_logits_and_samples(family, dtype, tmp_path):
    save_small(tmp_path, family, dtype)
    model = SelfSpecModel.from_pretrained(tmp_path, device="cpu", remember=False)
    runtime = runtime_of(model)
    if not runtime.backend.traits.same_bits_in_any_tree:
        pytest.skip("there is no kernel")
    tasks = [task(PROMPT[:300], seed=1, logprobs=0), task(PROMPT[:9], seed=2, logprobs=0), task(logprobs=0)]
    for one in tasks:
        one.add = mock.Mock(wraps=one.add)
    finish(Scheduler(runtime), *tasks)
    for one in tasks:
        torch.manual_seed(one.seed or 0)
        ids = torch.tensor([one.ids])
        output = model.generate(
            ids, attention_mask=torch.ones_like(ids), **one.arguments, return_dict_in_generate=True, output_logits=True
        )
        assert output.sequences[0].tolist() == one.ids + one.tokens
        scheduled = [call.args[1] for call in one.add.call_args_list]
        assert torch.equal(torch.cat(output.logits), torch.cat(scheduled))


def test_a_classic_method_gives_the_sample_of_generate_and_ends_when_its_task_does(scheduler, trusting):
    whole, cut = (task(seed=1, arguments={"speculation": "specinfer"}) for _ in range(2))
    cut.on_token = lambda token: len(cut.tokens) == 3
    for one in (whole, cut):
        trusting.forget()
        finish(scheduler, one)
    trusting.forget()
    torch.manual_seed(1)
    expected = trusting.generate(torch.tensor([whole.ids]), **whole.arguments)[0, len(whole.ids) :].tolist()
    assert [whole.tokens, cut.tokens] == [expected, expected[:3]]


def test_logprobs_are_the_models_own(scheduler, base):
    sampled = task(PROMPT[:150], seed=1, arguments={"temperature": 0.5, "top_k": 3}, logprobs=2, echo=True)
    _, scored = finish(scheduler, sampled, task(PROMPT[:150], 0, logprobs=0, echo=True))
    text = sampled.ids + sampled.tokens
    expected = base(torch.tensor([text])).logits[0, :-1].log_softmax(-1)
    found = sampled.prompt_logprobs + sampled.token_logprobs
    assert [entry.token for entry in found] == text[1:]
    own = expected[range(len(found)), text[1:]].tolist()
    assert [entry.logprob for entry in found] == pytest.approx(own, abs=1e-3)
    assert [[token for token, _ in entry.top] for entry in found] == expected.topk(2).indices.tolist()
    assert (scored.tokens, len(scored.prompt_logprobs), scored.errors) == ([], 149, (None,))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("length", [0, 3])
def test_a_logprob_that_is_no_number_is_an_error(scheduler, value, length):
    def overflowing(states):
        return real(states).index_fill(-1, torch.tensor(PROMPT[3:4]), value)

    real = scheduler.runtime.backend.logits
    with mock.patch.object(scheduler.runtime.backend, "logits", overflowing):
        (one,) = finish(scheduler, task(length=length, logprobs=0, echo=True))
    assert isinstance(one.errors[0], SelfSpecError) and "overflowed" in str(one.errors[0])


def test_a_prediction_is_a_draft_and_a_wrong_one_does_no_harm(scheduler, trusting, base):
    right = stocks(base, task(length=60, seed=3))
    paces = []
    for prediction in (right, [*right[:3], 999, *right[::-1]]):
        trusting.forget()
        (one,) = finish(scheduler, task(length=60, seed=3, prediction=prediction))
        paces.append(one.stats.tokens_per_round)
        assert one.tokens == right
    assert paces[0] >= 5 > paces[1]


def test_a_short_task_does_not_wait_for_a_long_prompt_and_a_hang_up_ends_its_prefill(scheduler):
    long = task(PROMPT)
    scheduler.submit(long)
    scheduler.step()
    short = task([1, 2, 3], 4)
    scheduler.submit(short)
    while short.ended is None:
        scheduler.step()
    scheduler.abandon(long)
    scheduler.step()
    assert (scheduler.running, long.tokens, *map(type, long.errors)) == (0, [], Cancelled)
    assert 0 < finish(scheduler, task(PROMPT))[0].stats.cached_tokens < len(PROMPT)


@pytest.mark.parametrize("passes_fail", [False, True])
@pytest.mark.parametrize("head", [None, False], ids=["a head with a layer", "no head"])
def test_a_prompt_rides_along_in_the_rounds_of_others(adapter_folder, base, head, passes_fail):
    runtime = runtime_of(SelfSpecModel.from_pretrained(adapter_folder, head, device="cpu", remember=False))
    backend = runtime.backend
    if not backend.traits.traces:
        pytest.skip("no C compiler")
    effect = MemoryError if passes_fail else backend.verify_beside
    with mock.patch.object(backend, "verify_beside", side_effect=effect) as verify_beside:
        tasks = trickle(Scheduler(runtime), [task(length=40, arguments={"speculation": "off"}), task(PROMPT[:100])])
    assert [one.tokens for one in tasks] == [stocks(base, one) for one in tasks]
    pieces = [call.args[0] for call in verify_beside.call_args_list]
    assert [piece.start for piece in pieces] == list(range(0, 100, module.SHARED_PIECE))


def test_tasks_with_one_prompt_prefill_it_once(scheduler):
    tasks = finish(scheduler, *(task(PROMPT[:100], seed=seed) for seed in range(3)))
    assert [one.stats.cached_tokens for one in tasks] == [0, 100, 100]


@pytest.mark.parametrize("remember", [True, None, False])
def test_tasks_wait_or_pause_for_memory_and_all_end_right(adapter_folder, base, remember):
    runtime = runtime_of(SelfSpecModel.from_pretrained(adapter_folder, device="cpu", remember=remember))
    size = runtime.backend.new_cache(1, 1, runtime.default_taps).token_size
    scheduler = Scheduler(runtime, memory=70 * size)
    tasks = [task(PROMPT[n : n + 9], 40, n) for n in range(4)]
    tasks.insert(2, task(PROMPT[:90], 3))  # which does not fit at all, and so runs alone
    for one in tasks:
        scheduler.submit(one)
    was_paused = False
    with mock.patch.object(module, "GROWTH", 4):
        while scheduler.waiting or scheduler.running:
            scheduler.step()
            assert scheduler.running == 1 or not (tasks[2].started and not tasks[2].ended)
            under_way = [one for one in tasks if one.started and not one.ended]
            was_paused = was_paused or len(under_way) > scheduler.running
    assert was_paused and sorted(tasks, key=lambda one: one.started) == tasks
    assert [one.tokens for one in tasks] == [stocks(base, one) for one in tasks]


def test_an_answer_that_cannot_be_prefilled_again_is_not_paused(tmp_path):
    stock = save_small(tmp_path, "bamba", time_step_limit=(0.1, 0.12))
    runtime = runtime_of(SelfSpecModel.from_pretrained(tmp_path, device="cpu"))
    scheduler = Scheduler(runtime, memory=runtime.caches.cache_size(runtime.backend, ()).of([20, 20]))
    tasks = [task(PROMPT[n : n + 9], 30, n) for n in range(2)]
    counting = mock.patch.object(Sequence, "open", autospec=True, side_effect=Sequence.open)
    with mock.patch.object(module, "GROWTH", 4), counting as opened:
        finish(scheduler, *tasks)
    assert opened.call_count == 2
    assert [one.tokens for one in tasks] == [stocks(stock, one) for one in tasks]


def test_nothing_of_a_finished_task_waits_for_the_garbage_collector(scheduler):
    gc.disable()
    try:
        left = list(map(weakref.ref, finish(scheduler, task(seed=1), task(logprobs=1))))
        assert [reference() for reference in left] == [None, None]
    finally:
        gc.enable()


def test_a_prompt_that_the_machine_cannot_hold_is_refused(adapter_folder):
    runtime = runtime_of(SelfSpecModel.from_pretrained(adapter_folder, device="cpu"))
    with mock.patch.object(cache_manager, "free_memory", return_value=100_000):
        large, small = finish(Scheduler(runtime), task(PROMPT), task())
    assert isinstance(large.errors[0], PromptTooLongError) and small.errors == (None,)


def test_a_failure_ends_only_its_own_task(scheduler, base):
    def broken(ids, scores):
        return scores if ids.shape[1] < 13 else 1 / 0

    def verify(tree, *arguments):
        if 5 in tree.tokens[:, 0]:
            raise MemoryError
        return real(tree, *arguments)

    backend = scheduler.runtime.backend
    fives = {"sequence_bias": {(5,): 1000.0}}
    real = backend.verify
    deaf = task()
    good = task(seed=1, arguments={"suppress_tokens": [5]})
    deaf.on_token = mock.Mock(side_effect=OSError)
    rude = task([999])
    rude.on_end = mock.Mock(side_effect=OSError)
    bad = [task(arguments={"logits_processor": [broken]}), task([999]), deaf, task(arguments=fives)]
    with mock.patch.object(backend, "verify", verify):
        finish(scheduler, *bad, rude, good)
    assert [type(error) for one in bad for error in one.errors] == [
        *(ZeroDivisionError, SelfSpecError, OSError, NoMemoryError)
    ]
    assert good.tokens == stocks(base, good)


@pytest.mark.parametrize(
    ("ids", "cause"), [([3, 260], "outside 0..259"), ([-1], "outside 0..259"), ([], "empty"), (PROMPT * 2, "too long")]
)
@pytest.mark.parametrize("arguments", [{}, {"num_beams": 2}])
def test_a_fault_in_a_prompt_is_named_and_spares_the_others(scheduler, base, ids, cause, arguments):
    before, bad, after = finish(scheduler, task(seed=1), task(ids, arguments=arguments), task())
    assert isinstance(bad.errors[0], SelfSpecError) and cause in str(bad.errors[0])
    assert [before.tokens, after.tokens] == [stocks(base, before), stocks(base, after)]


def test_what_speculation_cannot_serve_is_answered_whole(scheduler, base):
    arguments = {"cache_implementation": "static"}
    whole = task(seed=1, arguments=arguments)
    cut = task(arguments=arguments)
    scored = task(logprobs=1)
    cut.on_token = lambda token: len(cut.tokens) == 3
    scored.arguments = whole.arguments
    other, *_ = finish(scheduler, task(seed=2), whole, cut, scored)
    assert [other.tokens, whole.tokens, cut.tokens] == [
        stocks(base, other),
        stocks(base, whole),
        stocks(base, cut)[:3],
    ]
    assert "no logprobs" in str(scored.errors[0])


def test_an_action_runs_alone_and_stopping_ends_everything_once(scheduler):
    first = task()
    second = task(length=99)
    scheduler.submit(first)
    scheduler.step()
    seen = scheduler.alone(lambda: (len(first.tokens), second.started))
    scheduler.submit(second)
    while not second.tokens:
        scheduler.step()
    assert seen.result(0) == (12, None)
    third = task()
    scheduler.submit(third)
    scheduler.stop()
    scheduler.run()
    assert [list(map(type, one.errors)) for one in (second, third)] == [[Stopped]] * 2 and not scheduler.running
    with pytest.raises(Stopped):
        scheduler.submit(task())


def test_each_variant_drafts_with_its_own_head(model_folder, adapter_folder, base):
    runtime = runtime_of(SelfSpecModel.from_pretrained(model_folder))
    head = open_adapter(str(adapter_folder))
    scheduler = Scheduler(runtime)
    scheduler.activate = lambda variant: runtime.draft_with(head if variant else None)
    with mock.patch.object(module, "TURN", 0):
        tasks = finish(scheduler, *(task(PROMPT[n : n + 9], 30, variant=n % 2) for n in range(4)))
    assert [one.stats.draft_levels > 0 for one in tasks] == [False, True] * 2
    assert [one.tokens for one in tasks] == [stocks(base, one) for one in tasks]
    assert max(one.first_token for one in tasks) < max(one.ended for one in tasks[::2])


def test_an_idle_scheduler_runs_the_handler_of_a_signal_that_has_not_woken_it(scheduler):
    def signal_this_thread():
        signal.pthread_kill(threading.get_ident(), signal.SIGUSR1)

    rescue = threading.Timer(30, scheduler.stop)
    previous = signal.signal(signal.SIGUSR1, lambda *_: scheduler.stop())
    try:
        rescue.start()
        threading.Timer(0.1, signal_this_thread).start()
        scheduler.run()
        assert not rescue.finished.wait(0.1)
    finally:
        rescue.cancel()
        signal.signal(signal.SIGUSR1, previous)
