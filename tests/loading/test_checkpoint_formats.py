"""GGUF files, and checkpoints that are quantised already."""

import peft
import pytest
import torch
from gguf import RopeScalingType
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from selfspec import SelfSpecError
from selfspec.model import SelfSpecModel
from tests import tiny
from tests.fake_hub import read_all, serving
from tests.harness import assert_same
from tests.loading.gguf_files import write_gguf

LINEAR = {"rope_scaling_type": RopeScalingType.LINEAR, "rope_scaling_factor": 4.0}
YARN = LINEAR | {"rope_scaling_type": RopeScalingType.YARN, "rope_scaling_orig_ctx_len": 128}
LLAMA31 = tiny.LLAMA3_ROPE | {"rope_theta": 5e5, "original_max_position_embeddings": 8192}
SHORT, LONG = [1.0, 1.5, 2.0, 2.5], [2.0, 3.0, 5.0, 9.0]


def rope(kind="default", **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, **settings}}


def yarn(**settings):
    return rope("yarn", factor=4.0, original_max_position_embeddings=128, **settings)


# A family, its settings, and the metadata that llama.cpp's converter writes for them.
SOURCES = {
    "Llama 3.1": ("llama", {"rope_parameters": LLAMA31, "max_position_embeddings": 2**17}, {"rope_freq_base": 5e5}),
    "other rope_freqs": ("llama3", {}, {}),
    "linear": ("llama", rope("linear", factor=4.0), LINEAR),
    "YaRN": ("qwen2", yarn() | {"use_sliding_window": False, "layer_types": None}, YARN),
    "tuned YaRN": (
        "llama",
        yarn(attention_factor=1.5, beta_fast=4.0),
        YARN | {"rope_scaling_yarn_attn_factor": 1.5, "rope_scaling_yarn_beta_fast": 4.0},
    ),
    "LongRoPE": (
        "phi3",
        rope("longrope", short_factor=SHORT, long_factor=LONG) | {"original_max_position_embeddings": 16},
        {"rope_scaling_orig_ctx_len": 16, "sliding_window": 8},
    ),
    "partial rotary": ("phi3", rope(partial_rotary_factor=0.5), {"rope_dimension_count": 4, "sliding_window": 8}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}, {}),
    "head size": ("qwen3", {}, {}),
    "soft caps": (
        "gemma2",
        {"query_pre_attn_scalar": 8},
        {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0, "sliding_window": 8},
    ),
    "Gemma 3": (
        "gemma3",
        {
            "query_pre_attn_scalar": 8,
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 2e4},
                "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
            },
        },
        LINEAR
        | {"rope_freq_base": 2e4, "rope_freq_base_swa": 500.0, "sliding_window": 8, "sliding_window_pattern": 2},
    ),
    "experts": (
        "qwen3_moe",
        {"norm_topk_prob": True},
        {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 16},
    ),
}


def assert_is(source, name):
    model = SelfSpecModel.from_pretrained(name, device="cpu")
    assert_same(source, model, tiny.prompts(9), max_new_tokens=5, output_logits=True)
    assert_same(source, model, tiny.prompts(40), max_new_tokens=5, output_logits=True)
    return model


@pytest.fixture(scope="module")
def gguf_file(tmp_path_factory):
    """Alone in its folder, as such files are published."""
    path = tmp_path_factory.mktemp("gguf") / "tiny.Q8_0.gguf"
    return write_gguf(path, tiny.make_model(intermediate_size=64), kind="Q8_0")


@pytest.mark.parametrize("kind", SOURCES)
def test_a_gguf_file_is_the_model_that_it_was_made_from(kind, tmp_path):
    family, settings, metadata = SOURCES[kind]
    source, tensors = tiny.make_model(family, **settings), {}
    if (scaling := source.config.rope_parameters).get("rope_type") == "llama3":
        plain = scaling["rope_theta"] ** -(torch.arange(4) / 4)
        tensors = {"rope_freqs.weight": plain / source.model.rotary_emb.inv_freq}
    elif kind == "LongRoPE":
        tensors = {"rope_factors_short.weight": SHORT, "rope_factors_long.weight": LONG}
    model = assert_is(source, write_gguf(tmp_path / "x.gguf", source, metadata, tensors))
    assert kind != "Llama 3.1" or model.config.rope_parameters == LLAMA31


def test_gemma_4_keeps_its_layers_scales_and_its_shared_keys(tmp_path):
    sizes = {"head_dim": 8, "global_head_dim": 16, "hidden_size_per_layer_input": 0, "num_kv_shared_layers": 2}
    source, tensors = tiny.make_model("gemma4_text", **sizes, **tiny.MIXED), {"blk.3.attn_k_norm.weight": [1.0] * 16}
    for index, layer in enumerate(source.model.layers):
        tensors[f"blk.{index}.layer_output_scale.weight"] = layer.layer_scalar.fill_(0.5 + index / 4)
    metadata = {"key_length_swa": 8, "sliding_window": 8, "sliding_window_pattern": [True, False] * 2}
    metadata |= {"shared_kv_layers": 2, "embedding_length_per_layer_input": 0}
    assert_is(source, write_gguf(tmp_path / "x.gguf", source, metadata, tensors))


def test_a_split_gguf_file_loads_whole_from_a_folder_or_a_mirror(tmp_path):
    (folder := tmp_path / "parts").mkdir()
    write_gguf(folder / "x.gguf", source := tiny.make_model(), part_size=15)
    first, second, third = sorted(folder.iterdir())
    assert_is(source, second)
    with serving(tmp_path / "home") as hub:
        hub.add("a/b", {f"F32/{name}": file for name, file in read_all(folder).items()} | {"other.gguf": b""})
        hub.is_mirror = True
        for hub.outage in (None, 503):
            model = SelfSpecModel.from_pretrained("a/b", gguf_file=f"F32/{first.name}", device="cpu")
            assert_same(source, model, tiny.prompts(9), max_new_tokens=5)
        assert len(hub.downloads()) == 3
    third.unlink()
    with pytest.raises(SelfSpecError, match=f"has no {third.name}"):
        SelfSpecModel.from_pretrained(first)
    with pytest.raises(SelfSpecError, match="one of 3 parts"):
        SelfSpecModel.from_pretrained(first.rename(folder / "renamed.gguf"))


@pytest.mark.parametrize(
    ("metadata", "tensors", "cause"),
    [
        ({}, {"blk.2.ffn_up.weight": None}, "lacks 1 of its model's weights, such as model.layers.2.mlp.up_proj"),
        ({}, {"blk.1.attn_q_norm.weight": [1.0] * 8}, "8 weights that transformers cannot place"),
        (YARN | {"rope_scaling_yarn_log_mul": 0.1}, {}, "yarn_log_multiplier"),
    ],
)
def test_a_gguf_file_that_would_be_another_model_is_refused(metadata, tensors, cause, tmp_path):
    with pytest.raises(SelfSpecError, match=cause):
        SelfSpecModel.from_pretrained(write_gguf(tmp_path / "x.gguf", tiny.make_model(), metadata, tensors))


def test_an_architecture_that_is_not_read_is_refused_with_the_remedy(tmp_path):
    file = write_gguf(tmp_path / "model.gguf", tiny.make_model("granite"))
    with pytest.raises(SelfSpecError, match=r"is granite, .* llama, .* original checkpoint of tiny"):
        SelfSpecModel.from_pretrained(file)


# transformers has a second, newer reader, for LFM2 and Qwen3.5.
LFM2 = (
    "lfm2",
    {"layer_types": ["conv", "full_attention"] * 2, "intermediate_size": 64, "block_auto_adjust_ff_dim": False},
    {"head_count_kv": [0, 2, 0, 2], "shortconv_l_cache": 3, "rope_freq_base": 1e4},
)


@pytest.mark.parametrize("kind", ["other rope_freqs", "biases", "Gemma 3", "experts", "LFM2"])
def test_quantising_a_few_layers_at_a_time_gives_the_same_model(kind, tmp_path, monkeypatch):
    family, settings, metadata = (SOURCES | {"LFM2": LFM2})[kind]
    source, ids = tiny.make_model(family, **settings), tiny.prompts(9)
    file = write_gguf(tmp_path / "model.gguf", source, metadata, kind="Q8_0" if kind == "LFM2" else "F32")
    whole = SelfSpecModel.from_pretrained(file, quantize="4bit")
    monkeypatch.setattr("selfspec.loading.gguf_pieces.LEAST_WEIGHTS", 1)
    monkeypatch.delattr("selfspec.loading.base.read_model")
    assert torch.equal(SelfSpecModel.from_pretrained(file, quantize="4bit")(**ids).logits, whole(**ids).logits)


@pytest.mark.parametrize("lost", ["blk.2.ffn_up.weight", "output_norm.weight"])
def test_a_piece_that_lacks_a_weight_is_refused(lost, tmp_path, monkeypatch):
    monkeypatch.setattr("selfspec.loading.gguf_pieces.LEAST_WEIGHTS", 1)
    with pytest.raises(SelfSpecError, match="lacks 1 of"):
        SelfSpecModel.from_pretrained(
            write_gguf(tmp_path / "a.gguf", tiny.make_model(), tensors={lost: None}), quantize="4bit"
        )


def test_what_lies_beside_a_gguf_file_is_left_alone(tmp_path):
    lora = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    peft.get_peft_model(tiny.make_model(), lora).save_pretrained(tmp_path)
    model = assert_is(source := tiny.make_model(), write_gguf(tmp_path / "x.gguf", source, {"eot_token_id": 7}))
    assert model.generation_config.eos_token_id == [tiny.EOS, 7] and model.tokenizer.chat_template == tiny.TEMPLATE


def test_a_gguf_file_gives_stocks_tokens(gguf_file):
    base = AutoModelForCausalLM.from_pretrained(gguf_file.parent, gguf_file=gguf_file.name, dtype=torch.float32)
    model = SelfSpecModel.from_pretrained(gguf_file.parent, gguf_file=gguf_file.name, device="cpu")
    assert assert_same(base, model, tiny.prompts(9), "middling", max_new_tokens=12, output_logits=True).stats.accepted
    assert model.tokenizer.decode(model.tokenizer.encode("ab", add_special_tokens=False)) == "ab"


@pytest.mark.slow
def test_a_head_is_trained_on_a_gguf_file_and_finds_it_again(gguf_file, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(gguf_file.parent, gguf_file=gguf_file.name, dtype=torch.float32)
    model = SelfSpecModel.from_pretrained(tiny.train_adapter(gguf_file, tmp_path, tokens=600), device="cpu")
    assert assert_same(base, model, tiny.prompts(9), ours={"speculation": "tree"}, max_new_tokens=30).stats.accepted


def test_a_gguf_file_that_is_not_named_or_not_there(gguf_file):
    with pytest.raises(SelfSpecError, match=f"name it: .*{gguf_file.name}"):
        SelfSpecModel.from_pretrained(gguf_file.parent)
    with pytest.raises(SelfSpecError, match="There is no file"):
        SelfSpecModel.from_pretrained(gguf_file.parent, gguf_file="other.gguf")


@pytest.mark.parametrize("size", [0, 100, -200])
def test_a_gguf_file_that_was_cut_short(gguf_file, size, tmp_path):
    (tmp_path / "cut.gguf").write_bytes(gguf_file.read_bytes()[:size])
    with pytest.raises(SelfSpecError):
        SelfSpecModel.from_pretrained(tmp_path / "cut.gguf")


@pytest.mark.slow
def test_a_checkpoint_that_bitsandbytes_has_quantised(tmp_path):
    pytest.importorskip("bitsandbytes")
    plain = tiny.save_model(tmp_path / "plain", hidden_size=64, intermediate_size=128)
    settings = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True), "device_map": "cpu"}
    AutoModelForCausalLM.from_pretrained(plain, **settings).save_pretrained(folder := tmp_path / "quantised")
    tiny.make_tokenizer().save_pretrained(folder)
    base = AutoModelForCausalLM.from_pretrained(folder)
    model = SelfSpecModel.from_pretrained(tiny.train_adapter(folder, tmp_path / "head", tokens=600), device="cpu")
    assert assert_same(base, model, tiny.prompts(9), ours={"speculation": "tree"}, max_new_tokens=30).stats.accepted
