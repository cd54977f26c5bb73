import copy
from unittest import mock

import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM

from selfspec import SelfSpecError, SelfSpecModel
from tests import tiny
from tests.harness import assert_same

LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
CHANGES = {
    "a LoRA": lambda base: base.add_adapter(LoraConfig(target_modules="all-linear", init_lora_weights=False)),
    "a new layer": lambda base: base.model.layers.__setitem__(1, tiny.make_model(seed=1).model.layers[1]),
    "a new norm": lambda base: setattr(base.model, "norm", torch.nn.Identity()),
    "an attribute": lambda base: setattr(base.model.layers[2].self_attn, "scaling", 5.0),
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
    with mock.patch("selfspec.decoding.engine.choose_runner") as choose:
        for generate in (model.generate, model.base.generate, model.generate):
            generate(**tiny.prompts(9), max_new_tokens=4)
    assert not choose.called
