import pytest
import torch
from safetensors.torch import load_file, save_file

from selfspec import SelfSpecError
from selfspec.loading.base import load_base
from tests import tiny

LAYER = "model.layers.1"
HARMFUL = {
    f"{LAYER}.mlp.up_proj.weight_scale_inv": torch.full((1, 1), 0.1),
    f"{LAYER}.mlp.up_proj.scale_weight": torch.tensor(0.1),
    f"{LAYER}.mlp.up_proj.weight_zero_point": torch.ones(56),
    f"{LAYER}.self_attn.q_proj.bias": torch.ones(32),
    f"{LAYER}.self_attn.q_norm.weight": torch.ones(8),
    f"{LAYER}.self_attn.sinks": torch.ones(4),
    f"{LAYER}.self_attn.q_proj.lora_A.weight": torch.ones(2, 32),
    "lm_head.bias": torch.ones(tiny.VOCABULARY),
    "model.embed_tokens.weight_scale": torch.tensor(0.1),
}
HARMLESS = {
    f"{LAYER}.self_attn.rotary_emb.inv_freq": torch.rand(4),
    f"{LAYER}.self_attn.bias": torch.ones(1, 1, 8, 8),
    f"{LAYER}.self_attn.masked_bias": torch.tensor(-1e4),
    f"{LAYER}.self_attn.k_scale": torch.tensor(0.1),
    f"{LAYER}.self_attn.v_proj.v_scale": torch.tensor(0.1),
    f"{LAYER}.self_attn.o_proj.bias": torch.zeros(32),
    f"{LAYER}.mlp.up_proj.input_scale": torch.tensor(0.1),
    f"{LAYER}.mlp.up_proj.weight_scale": torch.tensor(1.0),
    f"{LAYER}.mlp.up_proj._extra_state": torch.rand(3),
    "model.layers.4.eh_proj.weight": torch.rand(32, 64),
    "model.mtp.fc.weight": torch.rand(32, 64),
    "v_head.summary.weight": torch.rand(1, 32),
    "vision_tower.patches.weight_scale": torch.tensor(0.1),
}


def store(folder, change, family="llama"):
    path = tiny.save_model(folder, family) / "model.safetensors"
    tensors = load_file(path)
    save_file(tensors | change(tensors), path, {"format": "pt"})
    return str(folder)


def in_fp8(tensors):
    scales = {key: weight.abs().max() / 448 for key, weight in tensors.items() if key.endswith("proj.weight")}
    narrow = {key: (tensors[key] / scale).to(torch.float8_e4m3fn) for key, scale in scales.items()}
    return narrow | {f"{key}_scale": scale for key, scale in scales.items()}


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_fp8_with_one_scale_a_matrix_is_refused(family, tmp_path):
    with pytest.raises(SelfSpecError, match=r"weight_scale, .* cannot read this kind of quantisation"):
        load_base(store(tmp_path, in_fp8, family))


@pytest.mark.parametrize("key", HARMFUL)
def test_an_unread_tensor_that_would_change_the_output_is_refused(key, tmp_path):
    with pytest.raises(SelfSpecError, match=f"nothing reads, such as {key}"):
        load_base(store(tmp_path, lambda _: {key: HARMFUL[key]}))


def test_other_unread_tensors_do_no_harm(base, tmp_path):
    ids = tiny.prompts(9)["input_ids"]
    model = load_base(store(tmp_path, lambda _: HARMLESS), pack=False, device="cpu")
    assert torch.equal(model(ids).logits, base(ids).logits)
