import json
import shutil
import warnings

import pytest
import torch
from peft import LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from selfspec import SelfSpecError
from selfspec.loading.base import quantization
from selfspec.model import SelfSpecModel
from tests import tiny
from tests.harness import assert_same

TREE = {"ours": {"speculation": "tree"}, "max_new_tokens": 24}


@pytest.fixture
def fine_tune(model_folder, tmp_path):
    torch.manual_seed(1)
    config = LoraConfig(r=2, lora_alpha=1, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    get_peft_model(AutoModelForCausalLM.from_pretrained(model_folder), config).save_pretrained(tmp_path / "fine-tune")
    return tmp_path / "fine-tune"


def test_a_peft_fine_tune_trains_from_the_bases_head_and_generates(model_folder, adapter_folder, fine_tune, tmp_path):
    adapter = tiny.train_adapter(fine_tune, tmp_path / "adapter", job={"init": str(adapter_folder)})
    tuned = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model_folder), fine_tune)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*other weights")
        models = SelfSpecModel.from_pretrained(adapter, device="cpu"), SelfSpecModel.from_model(tuned, adapter)
    for model in models:
        assert assert_same(tuned.get_base_model(), model, tiny.prompts(9), output_logits=True, **TREE).stats.accepted
    with pytest.warns(UserWarning, match="other weights"):
        SelfSpecModel.from_model(tuned, adapter_folder)


@pytest.mark.parametrize(
    ("file", "key", "is_beside"),
    [
        ("base/model.safetensors", "layers.1.mlp.up_proj", False),
        ("base/model.safetensors", "lm_head", False),
        ("base/model.safetensors", "layers.1.mlp.up_proj", True),
        ("lora/adapter_model.safetensors", "layers.2.self_attn.q_proj.lora_B", False),
        ("lora/adapter_model.safetensors", "layers.2.self_attn.q_proj.lora_B", True),
        ("lora/adapter_model.safetensors", "model.norm", False),
    ],
)
def test_a_missing_weight_is_an_error(model_folder, tmp_path, file, key, is_beside):
    base = AutoModelForCausalLM.from_pretrained(shutil.copytree(model_folder, tmp_path / "base"))
    get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", modules_to_save=["model.norm"])).save_pretrained(
        tmp_path / "lora"
    )
    kept = {name: tensor.clone() for name, tensor in load_file(tmp_path / file).items() if key not in name}
    save_file(kept, tmp_path / file, {"format": "pt"})
    if is_beside:
        shutil.copytree(tmp_path / "base", tmp_path / "lora", dirs_exist_ok=True)
    with pytest.raises(SelfSpecError, match=f"lacks .*{key}"):
        SelfSpecModel.from_pretrained(tmp_path / "lora")


EXACT = {
    "saved LM head": {"modules_to_save": ["lm_head"]},
    "saved norms and embedding": {"modules_to_save": ["norm", "embed_tokens"]},
    "trained biases": {"bias": "all"},
    "trainable tokens": {"trainable_token_indices": list(range(200))},
    "DoRA": {"use_dora": True},
    "PiSSA": {"init_lora_weights": "pissa"},
}


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("way", ["packed", "unpacked", "beside its base"])
@pytest.mark.parametrize("kind", EXACT)
def test_nothing_of_a_fine_tune_is_rounded_to_its_bases_16_bits(kind, way, tmp_path):
    folder = tiny.save_model(tmp_path / "base", dtype=torch.bfloat16, attention_bias=True)
    base = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tuned = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=2, **EXACT[kind])).eval()
    for weight in tuned.parameters():
        weight.data += 0.05 * torch.randn_like(weight) * weight.requires_grad
    tuned.save_pretrained(folder := folder if way == "beside its base" else tmp_path / "lora")
    model = SelfSpecModel.from_pretrained(folder, device="cpu", pack=way != "unpacked")
    assert_same(tuned.get_base_model(), model, tiny.prompts(9), max_new_tokens=4, output_logits=True)


def test_a_dora_is_named_as_what_rules_out_the_low_bit_draft(model_folder, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(model_folder)
    get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", use_dora=True)).save_pretrained(tmp_path)
    with pytest.raises(SelfSpecError, match=r"low_bit_draft.*(plain LoRA|DoRA).*--merge"):
        SelfSpecModel.from_pretrained(tmp_path, device="cpu", low_bit_draft=True)


def test_the_tokenizer_pads_on_the_left_whatever_was_saved(model_folder, tmp_path):
    config = shutil.copytree(model_folder, tmp_path / "model") / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"padding_side": "right"}))
    model = SelfSpecModel.from_pretrained(config.parent)
    for tokenizer in (model.tokenizer, SelfSpecModel.from_model(model.base).tokenizer):
        assert tokenizer(["a", "abc"], padding=True).attention_mask[0] == [0, 0, 1]


def test_prompt_tuning_is_refused():
    tuned = get_peft_model(tiny.make_model(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(SelfSpecError, match="prompt-learning"):
        SelfSpecModel.from_model(tuned)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*other weights")
@pytest.mark.parametrize("bits", ["4bit", "8bit"])
def test_quantised_weights_train_and_generate(tmp_path, bits):
    pytest.importorskip("bitsandbytes")
    folder = tiny.save_model(tmp_path / "model", hidden_size=64, intermediate_size=64, initializer_range=0.05)
    loader = {"quantization_config": quantization(bits, torch.device("cpu"), torch.float32), "device": "cpu"}
    adapter = tiny.train_adapter(folder, tmp_path / "adapter", 600, {"loader": loader})
    SelfSpecModel.from_pretrained(adapter)  # the fingerprint survives
    model = SelfSpecModel.from_pretrained(adapter, **loader)
    assert model.is_quantized
    inputs = tiny.prompts(9) | {"max_new_tokens": 16}
    ours = model.generate(**inputs, speculation="tree", return_dict_in_generate=True)
    assert ours.stats.accepted
    assert torch.equal(ours.sequences, model.base.generate(**inputs))


@pytest.mark.filterwarnings("error:.*other weights")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("pack", [True, False])
def test_the_fingerprint_survives_a_change_of_dtype(adapter_folder, dtype, pack):
    model = SelfSpecModel.from_pretrained(adapter_folder, dtype=dtype, pack=pack)
    assert model.generate(
        **tiny.prompts(9), max_new_tokens=20, speculation="tree", return_dict_in_generate=True
    ).stats.accepted


@pytest.mark.filterwarnings("error:.*other weights")
@pytest.mark.parametrize(
    "offloaded", [["model.layers.1"], ["model.layers.3", "model.norm", "lm_head", "model.embed_tokens"]]
)
def test_a_device_map_with_offload(model_folder, adapter_folder, tmp_path, offloaded):
    parts = [
        "model.embed_tokens",
        *(f"model.layers.{n}" for n in range(4)),
        "model.norm",
        "model.rotary_emb",
        "lm_head",
    ]
    device_map = {part: "disk" if part in offloaded else "cpu" for part in parts}
    model = SelfSpecModel.from_pretrained(adapter_folder, device_map=device_map, offload_folder=tmp_path)
    assert any(weight.is_meta for weight in model.parameters())
    base = AutoModelForCausalLM.from_pretrained(model_folder)
    assert assert_same(base, model, tiny.prompts(4, 9), output_logits=True, **TREE).stats.accepted


def test_a_model_with_no_head_copies_and_says_so_once(model_folder, caplog):
    model = SelfSpecModel.from_pretrained(model_folder)
    inputs = tiny.prompts(6, device=model.device) | {"max_new_tokens": 80, "repetition_penalty": 0.1}
    for _ in range(2):
        assert model.generate(**inputs, return_dict_in_generate=True).stats.accepted
    assert caplog.text.count("selfspec train") == 1
    with pytest.raises(SelfSpecError, match="no adapter to save"):
        model.save_pretrained("unused")


def test_a_moved_base_can_be_named(model_folder, adapter_folder, tmp_path):
    adapter = shutil.copytree(adapter_folder, tmp_path / "adapter")
    config = json.loads((adapter / "selfspec_config.json").read_text())
    config["base"]["name"] = str(tmp_path / "gone")
    (adapter / "selfspec_config.json").write_text(json.dumps(config))
    with pytest.raises(SelfSpecError, match="base="):
        SelfSpecModel.from_pretrained(adapter)
    assert SelfSpecModel.from_pretrained(adapter, base=model_folder).name_or_path == str(model_folder)


def test_arguments_that_contradict_are_refused(model_folder, adapter_folder):
    for name, arguments, message in [
        (adapter_folder, {"adapter": adapter_folder}, "an adapter itself"),
        (adapter_folder, {"revision": "v1"}, "no revision"),
        (model_folder, {"base": model_folder}, "is a whole model"),
        (model_folder, {"adapter": model_folder}, "not a selfspec adapter"),
        (model_folder, {"adapter_revision": "v1"}, "needs adapter="),
        (model_folder, {"device": "cpu", "device_map": "auto"}, "Leave one out"),
        (model_folder, {"device": "abacus"}, "cannot be used"),
    ]:
        with pytest.raises(SelfSpecError, match=message):
            SelfSpecModel.from_pretrained(name, **arguments)


def test_a_loaded_model_is_not_moved_in_silence(model_folder):
    model = SelfSpecModel.from_pretrained(model_folder, device="cpu")
    assert model.to("cpu").eval() is model
    with pytest.raises(SelfSpecError, match="cannot be moved or cast"):
        model.half()


@pytest.mark.parametrize("arguments", [{}, {"use_kernels": True}])
def test_kernels_from_the_hub_are_used_only_on_request(model_folder, monkeypatch, arguments):
    asked = []
    monkeypatch.setattr("transformers.PreTrainedModel.set_use_kernels", lambda model, use, *_: asked.append(use))
    SelfSpecModel.from_pretrained(model_folder, device="cpu", **arguments)
    assert asked == [bool(arguments)]
