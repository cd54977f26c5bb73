"""What `train` claims for a head is what the head adds. Other drafts are fast without one."""

from unittest import mock

import pytest
import torch

from selfspec.adapter.files import load_adapter
from selfspec.model import SelfSpecModel, runtime_of
from selfspec.runtime.timing import Timed, time_generation
from tests import tiny


@pytest.mark.parametrize(
    ("with_head", "verdict"), [(41, "The head adds nothing yet: 1.02x"), (60, "The head's own gain: 1.50x")]
)
def test_the_gain_is_over_the_model_with_no_head(cli, model_folder, tmp_path, with_head, verdict):
    def at_a_set_pace(generate, ids, length):
        has_head, is_off = generate.func.__self__.runtime.adapter is not None, generate.args[0].name == "off"
        stats = time_generation(generate, ids, 2).stats
        return Timed([], 0, 1, 15 if is_off else with_head if has_head else 40, stats)

    with mock.patch.multiple("selfspec.training.finishing", time_generation=at_a_set_pace, PROMPTS=2):
        status, _, messages = cli("train", "--model", model_folder, "--tokens", 32, "--output", tmp_path / "head")
    assert status == 0 and verdict in messages
    rows = [line.split()[:-1] for line in messages.splitlines()]
    assert all(row.split() in rows for row in (f"with the head {with_head}.0", "with no head 40.0", "off 15.0"))
    speed = load_adapter(tmp_path / "head").config.speed
    assert (speed.over_no_head, speed.over_plain) == (round(with_head / 40, 2), round(with_head / 15, 2))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_trial_has_the_low_bit_draft_where_a_load_has_it(tmp_path, dtype):
    folder = tiny.save_model(tmp_path / "model", dtype=dtype)
    with mock.patch("selfspec.training.finishing.time_generation", wraps=time_generation) as timed:
        tiny.train_adapter(folder, tmp_path / "head", tokens=32)
    tried = {bool(call.args[0].func.__self__.runtime.backend.low_bit) for call in timed.call_args_list}
    assert tried == {bool(runtime_of(SelfSpecModel.from_pretrained(folder)).backend.low_bit)}
