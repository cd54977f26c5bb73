import copy
import pickle
import sys
from unittest import mock

import numpy
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from selfspec import SelfSpecError
from selfspec.hf.changes import Values
from selfspec.model import SelfSpecModel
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
    "the state dict": lambda base: base.state_dict()["lm_head.weight"].copy_(torch.ones(260, 32)),
    "the state dict in inference mode": torch.inference_mode()(
        lambda base: base.state_dict()["lm_head.weight"].zero_()
    ),
    "a chunk": lambda base: base.lm_head.weight.data.chunk(2)[1].zero_(),
    "each row": lambda base: [row.zero_() for row in base.lm_head.weight.data],
    "a list of tensors": lambda base: torch._foreach_mul_([base.lm_head.weight.data], 2),
    "an output": lambda base: torch.neg(torch.ones(260, 32), out=base.lm_head.weight.data),
    "DLPack": lambda base: torch.from_dlpack(base.lm_head.weight.data).zero_(),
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


def test_packed_weights_are_read_only_to_numpy_and_their_copies_are_free(model_folder, tmp_path):
    base = SelfSpecModel.from_pretrained(model_folder, device="cpu").base
    state = base.state_dict()
    for weight in (base.lm_head.weight, state["lm_head.weight"]):
        for array in (weight.numpy(), weight.detach().cpu()[2:].numpy(), numpy.asarray(weight)):
            with pytest.raises(ValueError, match="read-only"):
                array[0] = 1
    torch.save(state, tmp_path / "state.pt")
    for other in (torch.load(tmp_path / "state.pt", weights_only=True), copy.deepcopy(state)):
        torch.testing.assert_close(dict(other), dict(tiny.make_model().state_dict()), atol=0, rtol=0)
        assert not other["lm_head.weight"].zero_().any()


UNCOUNTED = {
    "one value": lambda weight: weight[5, 3].add_(0.01),
    "the last value": lambda weight: weight[-1, -1].add_(0.01),
    "two rows traded": lambda weight: weight[5:7].copy_(weight[5:7].flip(0)),
    "two columns traded": lambda weight: weight[:8].copy_(weight[:8, [2, 1, 0, *range(3, weight.shape[1])]]),
    "every other sign": lambda weight: weight[:, 1::2].neg_(),
}


@pytest.mark.parametrize("write", UNCOUNTED)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_any_write_through_data_is_seen(write, dtype):
    values = torch.randn(1 + 512 * 256, generator=torch.Generator().manual_seed(0)).to(dtype)
    large = values[1:].view(512, 256)  # and not aligned
    for weight in (large, large.T, large[:, ::2], large[:9, :8].clone()):
        watch = Values(torch.nn.ParameterList([torch.nn.Parameter(weight)]))
        assert not watch.have_changed()
        UNCOUNTED[write](weight.data)
        assert watch.have_changed()


def test_the_prefix_cache_gives_no_answer_of_old_weights(model_folder):
    model = SelfSpecModel.from_pretrained(model_folder, device="cpu", pack=False, remember=True)
    inputs = tiny.prompts(20)
    model.generate(**inputs, max_new_tokens=4)
    model.base.get_input_embeddings().weight.data[inputs["input_ids"][0, 3], 1] = 5.0
    assert not assert_same(model.base, model, inputs, max_new_tokens=4, output_logits=True).stats.cached_tokens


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
    with mock.patch("selfspec.runtime.runtime.choose_backend") as choose:
        for generate in (model.generate, model.base.generate, model.generate):
            generate(**tiny.prompts(9), max_new_tokens=4)
    assert not choose.called


def test_a_packed_model_follows_a_patched_function(model_folder, monkeypatch):
    model, base = SelfSpecModel.from_pretrained(model_folder, device="cpu"), tiny.make_model()
    assert_same(base, model, tiny.prompts(9), max_new_tokens=4)
    monkeypatch.setattr(sys.modules[type(base).__module__], "rotate_half", lambda x: x)
    assert_same(base, model, tiny.prompts(9), max_new_tokens=4, output_logits=True)


def test_a_packed_embedding_follows_its_scale_and_refuses_a_norm(tmp_path):
    base = AutoModelForCausalLM.from_pretrained(tiny.save_model(tmp_path, "gemma3"))
    model = SelfSpecModel.from_pretrained(tmp_path, device="cpu")
    for change in (
        lambda table: setattr(table, "embed_scale", torch.tensor(2.0)),
        lambda table: table.embed_scale.neg_(),
    ):
        change(base.get_input_embeddings())
        change(model.get_input_embeddings())
        assert_same(base, model, tiny.prompts(9), max_new_tokens=4, output_logits=True)
    with pytest.raises(SelfSpecError, match="pack=False"):
        model.get_input_embeddings().max_norm = 1.0
