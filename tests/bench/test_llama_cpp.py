"""These need the `llama` extra, which takes too long to build for CI, and a tokenizer that llama.cpp knows."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from selfspec import SelfSpecError
from selfspec.bench.llama_cpp import FORMS, open_llama_cpp
from selfspec.cli.options import DEFAULT_MODEL
from tests import tiny

pytest.importorskip("llama_cpp")
pytestmark = pytest.mark.real
SIZES = {"hidden_size": 128, "intermediate_size": 256, "initializer_range": 0.05, "vocab_size": 49152}


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(DEFAULT_MODEL)


def save(folder, tokenizer, family, **changes):
    tokenizer.save_pretrained(tiny.save_model(folder, family, **SIZES | changes))
    return AutoModelForCausalLM.from_pretrained(folder)


@torch.no_grad()
def errors(model, forms=FORMS):
    ids = tiny.prompts(20)["input_ids"]
    exact, peers = model(ids).logits[0, -1], open_llama_cpp(model, 32, forms).values()
    return [float((torch.tensor(peer.read(ids[0].tolist())) - exact).norm() / exact.norm()) for peer in peers]


def test_each_form_is_the_same_model_with_its_own_rounding(tokenizer, tmp_path, caplog):
    half, brain, eight, four = errors(model := save(tmp_path, tokenizer, "qwen3", head_dim=64))
    assert half < brain < eight < 0.05 < four < 0.5
    assert errors(model, ["f16"]) == [half] and caplog.text.count("Converting") == 1
    assert errors(save(tmp_path, tokenizer, "llama"), ["f16"])[0] < 0.005 and caplog.text.count("Converting") == 2


def test_what_keeps_a_model_from_being_converted_is_named(tokenizer, tmp_path, monkeypatch):
    model = save(tmp_path, tokenizer, "helium", head_dim=32)
    with pytest.raises(SelfSpecError, match=r"cannot convert.*not supported"):
        open_llama_cpp(model, 32)
    monkeypatch.setenv("LLAMA_CPP", str(tmp_path))
    with pytest.raises(SelfSpecError, match="LLAMA_CPP is"):
        open_llama_cpp(model, 32)
    monkeypatch.setenv("SELFSPEC_CACHE", str(tmp_path / "config.json"))
    with pytest.raises(SelfSpecError, match="SELFSPEC_CACHE"):
        open_llama_cpp(model, 32)


def test_bench_has_a_row_for_each_form_with_how_many_texts_equal_stocks(cli, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr("selfspec.bench.limits.PROBE_SHAPE", (1024, 256))
    folder, report = tiny.save_model(tmp_path / "model", **SIZES), tmp_path / "r.json"
    tokenizer.save_pretrained(folder)
    status, _, messages = cli("bench", "--model", folder, "--max-new-tokens", 8, "--llama-cpp", "--json", report)
    assert status == 0, messages
    rows = json.loads(report.read_text())["contestants"]
    half, four = (rows[f"llama.cpp {form}"]["same_output"] for form in ("f16", "Q4_0"))
    assert rows["auto"]["same_output"] >= half > four
