"""What `train` claims for a head is what the head adds. Other drafts are fast without one."""

import itertools
from unittest import mock

import pytest
import torch

from selfspec.adapter.files import load_adapter
from selfspec.model import SelfSpecModel, runtime_of
from selfspec.runtime.timing import Timed, time_generation
from tests import tiny


def train_at_a_set_pace(cli, model, output, with_head):
    """`with_head` gives the new head's tokens a second on each prompt in turn. Its rival makes 40."""
    paces = itertools.cycle(with_head)

    def at_a_set_pace(generate, ids, length):
        adapter, is_off = generate.func.__self__.runtime.adapter, generate.args[0].name == "off"
        is_new = adapter is not None and adapter.config.training.tokens == 32
        pace = 15 if is_off else next(paces) if is_new else 40
        return Timed([], 0, 120 / pace, 120, time_generation(generate, ids, 2).stats)

    with mock.patch("selfspec.training.trial.time_generation", side_effect=at_a_set_pace) as timed:
        status, _, messages = cli("train", "--model", model, "--tokens", 32, "--output", output)
    assert status == 0
    return " ".join(messages.split()), timed.call_count


@pytest.mark.parametrize(
    ("with_head", "verdict"), [(40.4, "The head does not help yet: 1.01x"), (60, "The head's own gain: 1.50x")]
)
def test_the_gain_is_over_the_model_with_no_head(cli, model_folder, tmp_path, with_head, verdict):
    messages, _ = train_at_a_set_pace(cli, model_folder, tmp_path / "head", [with_head])
    assert verdict in messages
    assert ("Try it" in messages) == (with_head == 60)
    assert all(row in messages for row in (f"with the new head {with_head:.1f}", "with no head 40.0", "off 15.0"))
    speed = load_adapter(tmp_path / "head").config.speed
    assert (speed.over_no_head, speed.over_plain) == (round(with_head / 40, 2), round(with_head / 15, 2))


def test_a_bundled_head_is_the_one_to_beat(cli, model_folder, adapter_folder, tmp_path):
    with mock.patch("selfspec.runtime.runtime.find_bundled", return_value=load_adapter(adapter_folder)):
        messages, _ = train_at_a_set_pace(cli, model_folder, tmp_path / "head", [30])
    assert "does not help yet: 0.75x as fast as with the bundled head" in messages
    assert load_adapter(tmp_path / "head").config.speed.over_no_head is None


def test_the_trial_goes_on_while_the_prompts_disagree(cli, model_folder, tmp_path):
    _, steady = train_at_a_set_pace(cli, model_folder, tmp_path / "a", [60])
    messages, unsteady = train_at_a_set_pace(cli, model_folder, tmp_path / "b", [30, 90])
    assert unsteady > steady
    assert "does not help yet" in messages  # though its mean is 1.12


def test_a_run_that_is_out_of_time_is_measured_all_the_same(cli, model_folder, tmp_path):
    status, _, messages = cli("train", "--model", model_folder, "--minutes", 0.0001, "--output", tmp_path / "head")
    assert status == 0 and "as fast as with no head" in " ".join(messages.split())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_trial_has_the_low_bit_draft_where_a_load_has_it(tmp_path, dtype):
    folder = tiny.save_model(tmp_path / "model", dtype=dtype)
    with mock.patch("selfspec.training.trial.time_generation", wraps=time_generation) as timed:
        tiny.train_adapter(folder, tmp_path / "head", tokens=32)
    tried = {bool(call.args[0].func.__self__.runtime.backend.low_bit) for call in timed.call_args_list}
    assert tried == {bool(runtime_of(SelfSpecModel.from_pretrained(folder)).backend.low_bit)}
