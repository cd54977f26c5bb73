"""An export is what its source was, or it is not there at all."""

import json
from unittest import mock

import gguf
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, PreTrainedModel

from selfspec.heads import eagle3_export
from tests import tiny
from tests.shrinking import save_small

UP = "model.layers.1.mlp.up_proj.weight"


def change_weights(change):
    def damage(path):
        change(tensors := {name: t.clone() for name, t in load_file(path / "model.safetensors").items()})
        save_file(tensors, path / "model.safetensors", {"format": "pt"})

    return damage


def change_json(name, **changes):
    return lambda path: (path / name).write_text(json.dumps(json.loads((path / name).read_text()) | changes))


DAMAGE = {
    "scrambled": (change_weights(lambda tensors: tensors.update({UP: tensors[UP].flip(0)})), "other logits"),
    "not finite": (change_weights(lambda tensors: tensors[UP].fill_(torch.nan)), "other logits"),
    "missing": (change_weights(lambda tensors: tensors.pop(UP)), "discarded"),
    "cut short": (lambda path: (path / "model.safetensors").write_bytes(b"\0"), "does not load again"),
    "rope": (change_json("config.json", rope_parameters={"rope_type": "default", "rope_theta": 9.0}), "other logits"),
    "stops": (change_json("generation_config.json", eos_token_id=5), "stops at other tokens"),
    "template": (lambda path: (path / "chat_template.jinja").write_text("Hi"), "chat template"),
    "head": (lambda path: (path / "selfspec/vocabulary.safetensors").unlink(), "does not load again"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_folder_that_is_not_its_source_is_discarded(cli, adapter_folder, tmp_path, kind):
    (damage, cause), save = DAMAGE[kind], PreTrainedModel.save_pretrained
    with mock.patch.object(PreTrainedModel, "save_pretrained", lambda model, path: (save(model, path), damage(path))):
        status, _, messages = cli("export", tmp_path / "new/deep/out", "--model", adapter_folder, "--device", "cpu")
    assert (status, list(tmp_path.iterdir())) == (1, []) and cause in messages


@pytest.mark.parametrize("format", ["eagle3", "gguf"])
def test_a_head_that_is_not_its_source_is_discarded(cli, eagle3_folder, tmp_path, format):
    add, save = gguf.GGUFWriter.add_tensor, eagle3_export.save
    with (
        mock.patch(
            "gguf.GGUFWriter.add_tensor", lambda self, name, t, **more: add(self, name, t[::-1].copy(), **more)
        ),
        mock.patch.object(
            eagle3_export, "save", lambda tensors, more: save({n: t.flip(0) for n, t in tensors.items()}, more)
        ),
    ):
        status, _, messages = cli("export", tmp_path / "new/out", "--model", eagle3_folder, "--format", format)
    assert (status, list(tmp_path.iterdir())) == (1, []) and "is not the head's" in messages


@pytest.mark.parametrize("source", ["plain", "quantised"])
@pytest.mark.parametrize("bits", ["4bit", "8bit"])
def test_quantised_weights_are_saved_before_they_have_run(cli, tmp_path, source, bits):
    """On some CPUs a forward pass repacks them. Here any CPU would show it, by the mark that a pass leaves."""
    pytest.importorskip("bitsandbytes")
    plain = tiny.save_model(tmp_path / "plain", hidden_size=64, intermediate_size=128)
    config = BitsAndBytesConfig(**{f"load_in_{bits}": True}, bnb_4bit_quant_type="nf4")
    stock = AutoModelForCausalLM.from_pretrained(plain, quantization_config=config, device_map="cpu")
    stock.save_pretrained(tmp_path / "quantised")
    tiny.make_tokenizer().save_pretrained(tmp_path / "quantised")
    linear, save = type(stock.model.layers[0].mlp.up_proj), PreTrainedModel.save_pretrained
    forward = linear.forward

    def marking(module, x):
        module.has_run = True
        return forward(module, x)

    def saving(model, path, **layout):
        assert not any(hasattr(module, "has_run") for module in model.modules())
        save(model, path, **layout)

    options = ["--device", "cpu", *["--quantize", bits] * (source == "plain")]
    with mock.patch.object(linear, "forward", marking), mock.patch.object(PreTrainedModel, "save_pretrained", saving):
        status, _, messages = cli("export", tmp_path / "out", "--model", tmp_path / source, *options)
    assert status == 0, messages
    exported, expected = (load_file(tmp_path / name / "model.safetensors") for name in ("out", "quantised"))
    torch.testing.assert_close(exported, expected, rtol=0, atol=0)


def test_a_merge_into_16_bits_keeps_the_whole_fine_tune(cli, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(
        tiny.save_model(tmp_path / "base", dtype=torch.bfloat16), dtype="float32"
    )
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False, lora_alpha=1)
    (tuned := peft.get_peft_model(base, config)).save_pretrained(tmp_path / "lora")
    assert cli("export", tmp_path / "out", "--model", tmp_path / "lora", "--merge")[0] == 0
    exported, inputs = AutoModelForCausalLM.from_pretrained(tmp_path / "out"), tiny.prompts(9)
    torch.testing.assert_close(exported(**inputs).logits, tuned(**inputs).logits, atol=1e-4, rtol=0)


def test_what_appears_in_the_output_meanwhile_is_kept(cli, model_folder, tmp_path):
    with mock.patch("selfspec.export.model._check", lambda *_: (tmp_path / "out/mine").write_text("mine")):
        (tmp_path / "out").mkdir()
        assert "not empty" in cli("export", tmp_path / "out", "--model", model_folder)[2]
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "mine"]


def test_a_wrapper_keeps_its_processor(cli, tmp_path):
    save_small(tmp_path / "model", "gemma3")
    (tmp_path / "model/preprocessor_config.json").write_text('{"size": 28}')
    assert cli("export", tmp_path / "out", "--model", tmp_path / "model", "--device", "cpu")[0] == 0
    assert (tmp_path / "out/preprocessor_config.json").read_text() == '{"size": 28}'
