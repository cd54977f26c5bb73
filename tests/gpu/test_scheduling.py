"""The scheduler on a backend that replays graphs."""

from unittest import mock

import pytest
import torch

from selfspec.bench.crowds import answer_all
from selfspec.bench.random_models import untrained_head
from selfspec.runtime.runtime import Runtime
from selfspec.runtime.scheduler import Scheduler
from selfspec.runtime.task import PolledTask
from tests import tiny
from tests.gpu.test_generating import NOTICE, watch_captures, wrap
from tests.shrinking import small_model


@pytest.mark.parametrize("family", ["llama", pytest.param("qwen3_5_text", marks=pytest.mark.slow)])
def test_requests_come_and_go_and_record_nothing_once_the_pool_is_warm(family, device, caplog):
    base = small_model(family).to(device)
    model = wrap(base)
    model._runtime = Runtime.open(base, untrained_head(base), model._runtime.options, remember=True)
    scheduler = Scheduler(model._runtime, max_running=2)
    call = {"max_new_tokens": 6, "eos_token_id": None}

    def answer(*prompts):
        tasks = [PolledTask(ids=ids, arguments=call | {"speculation": "tree"}) for ids in prompts]
        answer_all(scheduler, tasks)
        for task in tasks:
            expected = base.generate(torch.tensor([task.ids], device=device), **call)
            assert task.tokens == expected[0, len(task.ids) :].tolist()
        return tasks

    def prompts(*lengths):
        return [tiny.prompts(length, seed=length)["input_ids"][0].tolist() for length in lengths]

    answer(*prompts(12))  # alone, and so long that the head has to catch up
    answer(*prompts(9, 20, 5, 14, 30, 7))
    with watch_captures(model) as record:
        *_, last = answer(*prompts(11, 3, 40, 25))
        answer([*last.ids, *last.tokens, 1, 2, 3])  # a second turn, which goes on in the same cache
    assert not record.called
    assert NOTICE not in caplog.text


def test_a_crowd_with_several_settings_reads_the_device_once_a_round(device):
    base = small_model("llama").to(device)
    model = wrap(base)
    scheduler = Scheduler(Runtime.open(base, untrained_head(base), model._runtime.options))
    settings = [{}, {"repetition_penalty": 1.2}, {"do_sample": True, "top_p": 0.9}] * 2
    for seed, own in enumerate(settings):
        call = own | {"max_new_tokens": 200, "eos_token_id": None, "speculation": "tree"}
        scheduler.submit(PolledTask(ids=list(range(1, 4 + seed)), arguments=call, seed=seed))
    for _ in range(3):
        scheduler.step()
    reads = []
    tolist = torch.Tensor.tolist
    with mock.patch.object(torch.Tensor, "tolist", lambda own: reads.append(len(own)) or tolist(own)):
        scheduler.step()
    assert reads == [len(settings)]
