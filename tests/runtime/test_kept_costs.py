"""A load measures the machine only if no recent one has."""

import os
import shutil
import time
from unittest import mock

import pytest

from selfspec.drafting.costs import Tuning
from selfspec.model import SelfSpecModel
from selfspec.runtime import tuning
from selfspec.runtime.older_tunings import older_keys
from selfspec.runtime.tuning import COSTS_LAST, save_tuning
from tests.adapter.test_stored_formats import STORED


@pytest.fixture
def load(model_folder, tmp_path, monkeypatch):
    """Returns the runtime, and whether it measured."""
    monkeypatch.setenv("SELFSPEC_CACHE", str(tmp_path))
    monkeypatch.setattr("selfspec.runtime.tuning.describe", lambda device: "any CPU")

    def load(**arguments):
        with mock.patch.object(tuning, "measure_costs", wraps=tuning.measure_costs) as measure:
            model = SelfSpecModel.from_pretrained(model_folder, device="cpu", **{"pack": False} | arguments)
        return model._runtime, measure.called

    return load


def test_costs_are_kept_for_each_set_up_and_a_tuning_wins(load):
    (first, measured) = load()
    (second, measured_again) = load()
    assert (measured, measured_again, second.tuning) == (True, False, first.tuning)
    assert load(dtype="bfloat16")[1]
    tuned = Tuning(costs=first.tuning.costs.plus(1, 1), exit_layer=0)
    save_tuning(first.key, tuned)
    assert load()[0].tuning == tuned


def test_an_older_tuning_keeps_its_exit_and_not_its_timings(adapter_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("SELFSPEC_CACHE", str(tmp_path))
    fresh = SelfSpecModel.from_pretrained(adapter_folder, device="cpu")._runtime
    (other_exit,) = {1, 2} - {fresh.tuning.exit_layer}
    older = Tuning(costs=fresh.tuning.costs.plus(1, 1), exit_layer=other_exit)
    save_tuning(older_keys(fresh.backend, fresh.heads)[0], older)
    (tmp_path / f"costs-{fresh.key}.json").unlink()
    for _ in range(2):  # the second load finds what the first has measured
        found = SelfSpecModel.from_pretrained(adapter_folder, device="cpu")._runtime.tuning
        assert (found.exit_layer, found.costs) == (other_exit, fresh.tuning.costs)


def replace(old, new):
    return lambda path: path.write_text(path.read_text().replace(old, new))


SPOILERS = {
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:50]),
    "not text": lambda path: path.write_bytes(b"\xff\x00"),
    "a later format": replace('"format_version": 1', '"format_version": 2'),
    "a negative cost": replace('"layer": ', '"layer": -'),
    "another exit": replace('"exit_layer": 0', '"exit_layer": 3'),
    "old": lambda path: os.utime(path, (0, time.time() - COSTS_LAST - 1)),
    "from a clock that was ahead": lambda path: os.utime(path, (0, time.time() + 2 * COSTS_LAST)),
}


@pytest.mark.parametrize("spoiler", SPOILERS)
def test_spoilt_costs_are_replaced(load, tmp_path, spoiler, caplog):
    key = load()[0].key
    SPOILERS[spoiler](tmp_path / f"costs-{key}.json")
    assert [load()[1], load()[1]] == [True, False]
    assert "cost" not in caplog.text.replace(str(tmp_path), "")


def test_with_nowhere_to_keep_them_each_load_measures(load, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SELFSPEC_CACHE", str(tmp_path / "file"))
    assert [load()[1], load()[1]] == [True, True]


def test_stored_costs_are_read(load, tmp_path):
    shutil.copyfile(STORED / "costs-1.json", tmp_path / f"costs-{load()[0].key}.json")
    found, measured = load()
    assert not measured and found.tuning.costs.tokens[-2:] == [12, 16] and found.tuning.costs.head == 0
