import copy
import pickle
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from selfspec import SelfSpecError, SelfSpecModel
from tests import tiny
from tests.harness import assert_same

LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}


def negate(module, inputs, output):
    return -output


def negate_logits(module, inputs, output):
    output.logits = -output.logits


WRITES = {
    "scaled weights": lambda base: base.model.layers[0].mlp.up_proj.weight.data.mul_(2),
    "a row": lambda base: base.lm_head.weight.detach()[3].zero_(),
    "new data": lambda base: setattr(base.lm_head.weight, "data", torch.ones(260, 32)),
    "a new parameter": lambda base: setattr(base.lm_head, "weight", torch.nn.Parameter(torch.ones(260, 32))),
    "an init": lambda base: torch.nn.init.normal_(base.lm_head.weight),
    "loaded weights": lambda base: base.load_state_dict(tiny.make_model(seed=1).state_dict(), strict=False),
    "a merge": lambda base: get_peft_model(base, LoraConfig(init_lora_weights=False)).merge_and_unload(),
    "more tokens": lambda base: base.resize_token_embeddings(300),
}
CHANGES = {
    "a LoRA": lambda base: base.add_adapter(LoraConfig(target_modules="all-linear", init_lora_weights=False)),
    "a new layer": lambda base: base.model.layers.__setitem__(1, tiny.make_model(seed=1).model.layers[1]),
    "a new norm": lambda base: setattr(base.model, "norm", torch.nn.Identity()),
    "an attribute": lambda base: setattr(base.model.layers[2].self_attn, "scaling", 5.0),
    "a hook on a projection": lambda base: base.model.layers[0].mlp.up_proj.register_forward_hook(negate),
    "a hook on the LM head": lambda base: base.lm_head.register_forward_hook(negate),
    "a hook on the model": lambda base: base.register_forward_hook(negate_logits),
    "an activation": lambda base: setattr(base.model.layers[0].mlp, "act_fn", torch.nn.ReLU()),
    "an epsilon": lambda base: setattr(base.model.norm, "variance_epsilon", 9.0),
    "rotary frequencies": lambda base: base.model.rotary_emb.inv_freq.data.mul_(0.3),
    "a norm's values": lambda base: base.model.norm.weight.data.neg_(),
    "a dtype": lambda base: base.double(),
    "assigned weights": lambda base: base.load_state_dict(tiny.make_model(seed=1).state_dict(), assign=True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_generate_follows_a_change_to_the_base(change):
    base = tiny.make_model()
    model = SelfSpecModel.from_model(base)
    assert_same(base, model, tiny.prompts(9), max_new_tokens=4)
    CHANGES[change](base)
    assert_same(base, model, tiny.prompts(9), "middling", max_new_tokens=12, output_logits=True)


@pytest.mark.parametrize("change", sorted(CHANGES.keys() - {"a dtype", "assigned weights"}))
def test_a_packed_model_follows_too(change, model_folder):
    model, base = SelfSpecModel.from_pretrained(model_folder, device="cpu"), tiny.make_model()
    assert_same(base, model, tiny.prompts(9), max_new_tokens=4)
    for changed in (base, model.base):
        torch.manual_seed(0)
        CHANGES[change](changed)
    assert_same(base, model, tiny.prompts(9), "middling", max_new_tokens=12, output_logits=True)


@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_packed_weights_is_refused_with_the_way_round(write, model_folder):
    model = SelfSpecModel.from_pretrained(model_folder, device="cpu")
    with pytest.raises(SelfSpecError, match="pack=False"):
        WRITES[write](model.base)
    model = SelfSpecModel.from_pretrained(model_folder, device="cpu", pack=False)
    WRITES[write](model.base)
    assert_same(model.base, model, tiny.prompts(9), max_new_tokens=8)


def test_a_packed_model_that_is_cast_never_reaches_c(model_folder):
    model = SelfSpecModel.from_pretrained(model_folder, device="cpu")
    model.base.half()
    assert_same(model.base, model, tiny.prompts(9), max_new_tokens=8)


def test_a_global_hook_is_honoured(model_folder):
    model, base = SelfSpecModel.from_pretrained(model_folder, device="cpu"), tiny.make_model()

    def negate_mlps(module, inputs, output):
        return -output if type(module).__name__ == "LlamaMLP" else None

    with torch.nn.modules.module.register_module_forward_hook(negate_mlps):
        assert_same(base, model, tiny.prompts(9), max_new_tokens=8)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "llama3", "gpt2", "gemma3"])
@pytest.mark.parametrize("pack", [True, False])
def test_a_model_can_be_copied_pickled_and_saved(family, pack, tmp_path):
    model = SelfSpecModel.from_pretrained(tiny.save_model(tmp_path / "model", family), device="cpu", pack=pack)
    model.base.save_pretrained(tmp_path / "saved")
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), copy.deepcopy(model.base)]
    del model
    for other in (*copies, AutoModelForCausalLM.from_pretrained(tmp_path / "saved")):
        assert_same(tiny.make_model(family), other, tiny.prompts(9), max_new_tokens=8)


def test_a_change_that_the_head_cannot_follow_is_refused(adapter_folder):
    base = tiny.make_model()
    model = SelfSpecModel.from_model(base, adapter_folder)
    base.resize_token_embeddings(200)
    with pytest.raises(SelfSpecError, match=r"vocab_size 260, not 200.*selfspec train"):
        model.generate(torch.ones(1, 3, dtype=torch.long))


@pytest.mark.parametrize("kind", ["plain", "packed", "offloaded", "longrope"])
def test_generating_is_no_change(kind, model_folder, tmp_path):
    if kind == "packed":
        model = SelfSpecModel.from_pretrained(model_folder, device="cpu")
    elif kind == "offloaded":
        places = {"model.embed_tokens": "cpu", "model.layers": "disk", "model.norm": "cpu", "lm_head": "cpu"}
        places["model.rotary_emb"] = "cpu"
        model = SelfSpecModel.from_model(
            AutoModelForCausalLM.from_pretrained(model_folder, device_map=places, offload_folder=tmp_path)
        )
    else:
        changes = {"rope_parameters": copy.deepcopy(LONGROPE)} if kind == "longrope" else {}
        model = SelfSpecModel.from_model(tiny.make_model("phi3", **changes))
    with mock.patch("selfspec.runtime.choose_backend") as choose:
        for generate in (model.generate, model.base.generate, model.generate):
            generate(**tiny.prompts(9), max_new_tokens=4)
    assert not choose.called
