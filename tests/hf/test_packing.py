"""Which models are packed, and that packing loses nothing of them."""

from unittest import mock

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from selfspec import SelfSpecError
from selfspec.backends.cpu.backend import CpuBackend
from selfspec.backends.cpu.experts import PackedExperts
from selfspec.backends.cpu.kernel.library import load_library
from selfspec.backends.cpu.packing import is_quantized, pack_model
from selfspec.model import SelfSpecModel
from selfspec.runtime import cache_manager, runtime
from tests import tiny
from tests.harness import assert_same
from tests.loading.test_checkpoint_formats import gguf_file  # noqa: F401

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


def test_12_and_16_bits_are_tuned_apart(tmp_path):
    folders = [tiny.save_model(tmp_path / str(dtype), dtype=dtype) for dtype in (torch.bfloat16, torch.float16)]
    runtimes = [SelfSpecModel.from_pretrained(f, device="cpu", low_bit_draft=False)._runtime for f in folders]
    assert runtimes[0].key != runtimes[1].key


@pytest.mark.parametrize("route", ["load_adapter", "PeftModel"])
@pytest.mark.parametrize("targets", ["all-linear", r".*\.(q|down)_proj", ["q_proj"]], ids=str)
def test_a_lora_on_a_packed_mixture_loads_whole(tmp_path, route, targets):
    folder = tiny.save_model(tmp_path / "base", "qwen3_moe")
    tuned = save_lora(tmp_path / "lora", folder, target_modules=targets)
    model = SelfSpecModel.from_pretrained(folder, device="cpu")
    if route == "load_adapter":
        model.load_adapter(str(tmp_path / "lora"))
    else:
        PeftModel.from_pretrained(model.base, tmp_path / "lora")
    assert_same(tuned.get_base_model(), model, tiny.prompts(9), "middling", max_new_tokens=8, output_logits=True)
    model.base.save_pretrained(tmp_path / "saved")
    assert any(isinstance(part, PackedExperts) for part in model.modules()) == (targets == ["q_proj"])


def test_a_write_to_packed_experts_is_refused_or_takes_effect(tmp_path):
    base = tiny.make_model("qwen3_moe")
    model = SelfSpecModel.from_pretrained(tiny.save_model(tmp_path, "qwen3_moe"), device="cpu")
    model.base.save_pretrained(tmp_path / "saved")
    experts = model.base.model.layers[0].mlp.experts
    assert isinstance(experts, PackedExperts)
    with pytest.raises(SelfSpecError, match="pack=False"):
        experts.state_dict()["down_proj"].zero_()
    with pytest.raises(SelfSpecError, match="pack=False"):
        experts.down_proj = base.model.layers[1].mlp.experts.down_proj
    for changed in (base, model.base):
        changed.model.layers[0].mlp.experts.down_proj.data.neg_()
    assert_same(base, model, tiny.prompts(9), max_new_tokens=8, output_logits=True)


def test_a_packed_layer_in_target_parameters_is_refused(model_folder, tmp_path):
    save_lora(tmp_path, model_folder, target_modules=["q_proj"], target_parameters=["up_proj.weight"])
    model = SelfSpecModel.from_pretrained(model_folder, device="cpu")
    model.load_adapter(str(tmp_path))
    with pytest.raises(SelfSpecError, match=r"up_proj.*pack=False"):
        model.generate(**tiny.prompts(3), max_new_tokens=1)


@pytest.mark.parametrize("bits", [None, 4])
def test_packing_rounds_nothing_of_a_fine_tune(bits):
    config = LoraConfig(target_modules=["q_proj", "embed_tokens"], modules_to_save=["lm_head", "o_proj"])
    base = get_peft_model(tiny.make_model("gemma3", tie_word_embeddings=False).bfloat16(), config).get_base_model()
    for name, weight in base.named_parameters():
        if ".default" in name:
            weight.data = torch.randn(weight.shape)
    trained = {name: weight.clone() for name, weight in base.state_dict().items() if ".default" in name}
    pack_model(base, bits)
    torch.testing.assert_close({name: base.state_dict()[name] for name in trained}, trained, atol=0, rtol=0)
    assert base.get_input_embeddings().base_layer.embed_scale == torch.tensor(32**0.5)


@pytest.mark.parametrize("is_short", [False, True])
def test_any_number_of_loras_in_turn_rebuild_no_backend(adapter_folder, is_short):
    model, names = SelfSpecModel.from_pretrained(adapter_folder, device="cpu"), "abcdef"
    for name in names:
        model.add_adapter(LoraConfig(target_modules=["q_proj"], init_lora_weights=False), name)

    def ask(name):
        model.set_adapter(name)
        return model.generate(**tiny.prompts(3), max_new_tokens=4, speculation="tree").tolist()

    first = [ask(name) for name in names]
    with (
        mock.patch.object(runtime, "choose_backend", None),
        mock.patch.object(cache_manager, "free_memory", lambda device: 0 if is_short else 1 << 60),
    ):
        assert [ask(name) for name in names] == first
    assert [bool(kept.loader._groups) for kept in model._runtime._backends.values()] == [not is_short] * 5 + [True]
