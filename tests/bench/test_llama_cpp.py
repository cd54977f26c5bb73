"""These need the `llama` extra, which takes too long to build for CI."""

import json

import pytest
import torch

from selfspec import SelfSpecError
from selfspec.bench.llama_cpp import open_llama_cpp
from tests import tiny

pytest.importorskip("llama_cpp")
SIZES = {"hidden_size": 128, "intermediate_size": 256, "initializer_range": 0.05}  # in whole blocks of 32


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SELFSPEC_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@torch.no_grad()
def errors(model):
    ids = tiny.prompts(20)["input_ids"]
    exact, peers = model(ids).logits[0, -1], open_llama_cpp(model, 32).values()
    return [float((torch.tensor(peer.read(ids[0].tolist())) - exact).norm() / exact.norm()) for peer in peers]


def test_each_form_is_the_same_model_with_its_own_rounding():
    half, eight, four = errors(tiny.make_model(attention_bias=True, head_dim=64, **SIZES))
    assert half < 0.005 < eight < 0.05 < four < 0.5


def test_a_model_is_converted_once_and_again_when_a_weight_changes(cache, caplog):
    model = tiny.make_model(**SIZES)
    assert errors(model) == errors(model)
    assert caplog.text.count("Converting") == 1
    model.model.layers[2].mlp.up_proj.weight.data[5, 7] += 1
    assert errors(model)[0] < 0.005
    assert caplog.text.count("Converting") == 2
    assert sorted(path.name for path in cache.glob("gguf/*/*")) == sorted(["f16.gguf", "Q8_0.gguf", "Q4_0.gguf"] * 2)


def test_another_family_and_an_unusable_cache_are_named(cache):
    with pytest.raises(SelfSpecError, match="only Llama"):
        open_llama_cpp(tiny.make_model("gpt2"), 32)
    cache.touch()
    with pytest.raises(SelfSpecError, match="SELFSPEC_CACHE"):
        open_llama_cpp(tiny.make_model(**SIZES), 32)


def test_bench_has_a_row_for_each_form_with_how_many_texts_equal_stocks(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("selfspec.bench.limits.PROBE_SHAPE", (1024, 256))
    folder, report = tiny.save_model(tmp_path / "model", **SIZES), tmp_path / "r.json"
    status, _, messages = cli("bench", "--model", folder, "--max-new-tokens", 8, "--llama-cpp", "--json", report)
    assert status == 0, messages
    rows = json.loads(report.read_text())["contestants"]
    half, eight, four = (rows[f"llama.cpp {form}"]["same_output"] for form in ("f16", "Q8_0", "Q4_0"))
    assert rows["auto"]["same_output"] == half >= eight >= four < half
