"""`pytest -m gpu`. These download nothing: a head is trained on the spot, on a small random model."""

import warnings

import pytest
import torch
from torch._dynamo.utils import counters
from transformers import AutoModelForCausalLM

from selfspec import SelfSpecModel
from selfspec.decoding.methods import NAMES
from tests import tiny
from tests.harness import run

# The CPU variant keeps these tests themselves working where there is no GPU.
pytestmark = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu), "cpu"])


@pytest.fixture
def base(model_folder, device):
    return AutoModelForCausalLM.from_pretrained(model_folder).to(device)


def compare(base, model, inputs, speculation, **arguments):
    expected, expected_stream, _ = run(base, inputs, max_new_tokens=40, **arguments)
    output, stream, _ = run(model, inputs, max_new_tokens=40, speculation=speculation, **arguments)
    assert torch.equal(output.sequences, expected.sequences)
    assert stream == expected_stream
    return output.stats


def test_every_method_equals_stock(base, adapter_folder, device):
    model = SelfSpecModel.from_model(base, adapter_folder)
    for speculation in NAMES:
        stats = compare(base, model, tiny.prompts(3, 11, device=device), speculation)
        assert stats.accepted or speculation in ("off", "auto")
    for speculation in ("off", "auto", "tree"):
        compare(base, model, tiny.prompts(9, device=device), speculation, do_sample=True, temperature=0.7)


def test_compiled_rounds_equal_stock_and_are_recorded(base, adapter_folder, device, caplog):
    if device == "cpu":
        pytest.skip("tests/decoding/test_compiled.py covers the CPU")
    torch.compiler.reset()
    counters.clear()
    model = SelfSpecModel.from_model(base, adapter_folder, compile=True)
    assert compare(base, model, tiny.prompts(9, device=device), "tree").accepted
    graphs = counters["stats"]["unique_graphs"]
    for length in (1, 40, 300):
        compare(base, model, tiny.prompts(length, device=device), "tree")
    assert counters["stats"]["unique_graphs"] == graphs
    compare(base, model, tiny.prompts(9, device=device), "auto", do_sample=True, temperature=0.7)
    assert "failed" not in caplog.text
    assert not counters["inductor"]["cudagraph_skips"]


def test_a_round_waits_for_the_device_once(base, adapter_folder, device):
    if device == "cpu":
        pytest.skip("a CPU never waits for itself")
    model, inputs, counts = SelfSpecModel.from_model(base, adapter_folder), tiny.prompts(9, device=device), []
    for length in (20, 20, 60):
        with warnings.catch_warnings(record=True) as waits:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            output = model.generate(**inputs, speculation="tree", max_new_tokens=length, return_dict_in_generate=True)
            torch.cuda.set_sync_debug_mode("default")
        counts.append(len(waits) - output.stats.rounds)
    assert counts[1] == counts[2]


def test_a_head_trains_on_half_precision_weights(model_folder, tmp_path, device):
    loader = {"device": device, "dtype": torch.bfloat16}
    model = SelfSpecModel.from_pretrained(
        tiny.train_adapter(model_folder, tmp_path, 3000, {"loader": loader}), **loader
    )
    call = tiny.prompts(9, device=device) | {"max_new_tokens": 60, "return_dict_in_generate": True}
    assert model.generate(**call, speculation="tree").stats.tokens_per_round > 1.2
