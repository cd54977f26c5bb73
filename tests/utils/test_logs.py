"""Slow work shows that it is under way, and quick work shows nothing."""

import threading

import pytest
from transformers.utils import logging

from selfspec.utils import logs


@pytest.fixture(autouse=True)
def bars_are_on(monkeypatch):
    monkeypatch.setattr(logging, "_tqdm_active", True)


def test_slow_work_shows_its_time(monkeypatch, capsys):
    monkeypatch.setattr(logs, "PATIENCE", 0.01)
    shown = ""
    with logs.showing_time("Thinking"):
        while "Thinking: 00:" not in shown:
            shown += capsys.readouterr().err
    assert not any(thread.name.endswith("(tick)") for thread in threading.enumerate())


def test_quick_work_shows_nothing_even_if_it_fails(monkeypatch, capsys):
    monkeypatch.setattr(logs, "PATIENCE", 3600)
    with pytest.raises(KeyError), logs.showing_time("Thinking"):
        raise KeyError
    assert capsys.readouterr().err == ""
