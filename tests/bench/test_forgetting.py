"""No figure gains from a repeat."""

from unittest import mock

import pytest

from selfspec.model import SelfSpecModel


@pytest.mark.parametrize("command", ["bench", "tune"])
def test_no_timed_call_finds_an_earlier_prompt_or_answer(cli, model_folder, tmp_path, monkeypatch, command):
    monkeypatch.setenv("SELFSPEC_CACHE", str(tmp_path))
    monkeypatch.setattr("selfspec.bench.results.can_plot", lambda: False)
    monkeypatch.setattr("selfspec.bench.limits.read_bandwidth", lambda device: 1e9)
    (prompts := tmp_path / "p.jsonl").write_text('{"prompt": "Explain tides."}\n{"prompt": "Explain winds."}\n')
    before, after, generate = [], [], SelfSpecModel.generate

    def held(model):
        return model._runtime.caches.kept_size, model._runtime.memory._exchanges._size

    def watched(model, **arguments):
        before.append(held(model))
        output = generate(model, **arguments)
        after.append(held(model))
        return output

    with mock.patch.object(SelfSpecModel, "generate", watched):
        status, _, messages = cli(command, "--model", model_folder, "--prompts", prompts, "--max-new-tokens", 4)
    assert status == 0, messages
    assert before == [(0, 0)] * 6  # `off` and `auto`, each warmed up and then given two prompts
    assert all(map(all, after))
