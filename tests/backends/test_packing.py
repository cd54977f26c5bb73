"""Which models are packed, and that packing loses nothing of them."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from selfspec import SelfSpecError, SelfSpecModel
from selfspec.backends.cpu.backend import CpuBackend
from selfspec.kernel.library import load_library
from selfspec.models.packing import is_quantized
from selfspec.planning.tuning import Tuning, find_tuning, save_tuning, tuning_keys
from tests import tiny
from tests.harness import assert_same
from tests.test_checkpoint_formats import gguf_file  # noqa: F401

pytestmark = pytest.mark.skipif(not load_library(), reason="no kernel")


def save_lora(folder, base_folder, **settings):
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(base_folder, dtype=torch.float32)
    tuned = get_peft_model(base, LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM", **settings))
    tuned.save_pretrained(folder)
    return tuned.eval()


@pytest.mark.parametrize(
    "arguments", [{}, {"low_bit_draft": True}, {"quantize": "8bit"}, {"quantize": "4bit"}], ids=str
)
def test_a_gguf_gets_the_fast_path(gguf_file, arguments):  # noqa: F811
    model = SelfSpecModel.from_pretrained(gguf_file, device="cpu", **arguments)
    assert isinstance(model._runtime.backend, CpuBackend)
    assert is_quantized(model.base) == ("quantize" in arguments)
    if "quantize" not in arguments:
        assert bool(model._runtime.backend.low_bit) == bool(arguments)
        base = AutoModelForCausalLM.from_pretrained(gguf_file.parent, gguf_file=gguf_file.name, dtype=torch.float32)
        assert_same(base, model, tiny.prompts(9), max_new_tokens=8, output_logits=True)


def test_the_low_bit_draft_names_a_dora_as_its_obstacle(model_folder, tmp_path):
    save_lora(tmp_path, model_folder, use_dora=True)
    with pytest.raises(SelfSpecError, match=r"low_bit_draft=True.*DoRA.*--merge"):
        SelfSpecModel.from_pretrained(tmp_path, device="cpu", low_bit_draft=True)


def test_12_and_16_bits_are_tuned_apart_and_find_a_released_tuning(tmp_path, monkeypatch):
    folders = [tiny.save_model(tmp_path / str(dtype), dtype=dtype) for dtype in (torch.bfloat16, torch.float16)]
    runtimes = [SelfSpecModel.from_pretrained(f, device="cpu", low_bit_draft=False)._runtime for f in folders]
    twelve, sixteen = (tuning_keys(runtime.backend, None) for runtime in runtimes)
    assert twelve[0] not in sixteen and sixteen[0] not in twelve
    monkeypatch.setenv("SELFSPEC_CACHE", str(tmp_path))
    old, new = (Tuning(costs=runtimes[0].tuning.costs.plus(n, n), exit_layer=0) for n in (1, 2))
    save_tuning(twelve[1], old)
    save_tuning(twelve[0], new)
    assert (find_tuning(twelve, []), find_tuning(sixteen, [])) == (new, old)
