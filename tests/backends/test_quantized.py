"""`quantize=` on the CPU kernel."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM

from selfspec.backends.cpu.backend import CpuBackend
from selfspec.backends.cpu.kernel.library import load_library
from selfspec.backends.cpu.packing import is_quantized
from selfspec.model import SelfSpecModel
from tests import tiny
from tests.harness import DRAFTERS, run, scripted

pytestmark = pytest.mark.skipif(load_library() is None, reason="no C compiler")
INPUTS = tiny.prompts(20)


@pytest.mark.parametrize(("bits", "error"), [("8bit", 0.03), ("4bit", 0.5)])
def test_the_logits_are_close_to_the_full_models(model_folder, bits, error):
    model = SelfSpecModel.from_pretrained(model_folder, quantize=bits)
    assert is_quantized(model.base)
    assert isinstance(model._runtime.backend, CpuBackend)
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(model_folder)(**INPUTS).logits
        logits = model.base(**INPUTS).logits
        assert 0 < (logits - expected).norm() / expected.norm() < error
        assert torch.equal(copy.deepcopy(model.base)(**INPUTS).logits, logits)


def test_four_bits_spare_the_matrices_that_suffer_most(model_folder):
    base = SelfSpecModel.from_pretrained(model_folder, quantize="4bit").base
    widths = {name: part.matrix.panels.level_bits for name, part in base.named_modules() if hasattr(part, "matrix")}
    spared = {name.rpartition(".")[2] for name, bits in widths.items() if bits == 8}
    assert spared == {"embed_tokens", "lm_head", "v_proj"}
    assert set(widths.values()) == {4, 8}


@pytest.mark.parametrize(("family", "sampling"), [("llama3", True), ("gemma2", False)])
@pytest.mark.parametrize("bits", ["8bit", "4bit"])
def test_speculation_gives_the_quantised_models_own_tokens(tmp_path, bits, family, sampling):
    model = SelfSpecModel.from_pretrained(tiny.save_model(tmp_path, family), quantize=bits, remember=False)
    arguments = {"max_new_tokens": 40, "do_sample": sampling, "eos_token_id": None}
    off = run(model, INPUTS, speculation="off", output_logits=True, **arguments)[0]
    plain = off.sequences
    assert torch.equal(run(model, INPUTS, **arguments)[0].sequences, plain)
    for drafter in DRAFTERS:
        with scripted(drafter, plain, INPUTS["attention_mask"]):
            output = run(model, INPUTS, output_logits=True, **arguments)[0]
        assert torch.equal(output.sequences, plain)
        torch.testing.assert_close(output.logits, off.logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("bits", ["8bit", "4bit"])
def test_a_head_of_the_full_model_drafts_and_no_logit_moves(adapter_folder, bits, caplog):
    model = SelfSpecModel.from_pretrained(adapter_folder, quantize=bits, remember=False)
    arguments = {"max_new_tokens": 40, "output_logits": True, "eos_token_id": None}
    plain, drafted = (run(model, INPUTS, speculation=name, **arguments)[0] for name in ("off", "tree"))
    assert torch.equal(torch.cat(plain.logits), torch.cat(drafted.logits))
    assert drafted.stats.accepted
    assert not caplog.text
