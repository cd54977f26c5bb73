"""Number formats on a GPU: float16 before Ampere, 8-bit weights, and FP8 or MXFP4 experts."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from transformers.integrations.finegrained_fp8 import FP8Experts
from transformers.integrations.mxfp4 import FP4_VALUES, Mxfp4GptOssExperts

from selfspec import SelfSpecError
from selfspec.hf.parts import ModelParts
from selfspec.hf.weights import copy_last_layer
from selfspec.loading.base import load_base
from selfspec.model import SelfSpecModel
from selfspec.utils.machine import best_device
from tests import replay, tiny
from tests.shrinking import small_model

RARE = 5  # a token that no probe holds


@pytest.fixture
def t4():
    """The CPU loads as that GPU would, and keeps torch's own weights."""
    with mock.patch.multiple(
        "selfspec.loading.base", emulates_bfloat16=lambda device: True, take_weights=mock.DEFAULT
    ):
        yield


def saved(folder, change=lambda model: None, family="llama", dtype=torch.bfloat16):
    with torch.no_grad():
        model = tiny.make_model(family)
        change(model)
    model.to(dtype).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("stored", "asked", "dtype"),
    [
        ({}, {}, torch.float16),
        ({}, {"dtype": torch.bfloat16}, torch.bfloat16),
        ({}, {"pack": False}, torch.bfloat16),  # as an export loads it
        ({"dtype": torch.float32}, {}, torch.float32),
        ({"family": "gemma3"}, {}, torch.bfloat16),
        ({"change": lambda model: model.model.layers[1].mlp.down_proj.weight.mul_(1e5)}, {}, torch.bfloat16),
    ],
    ids=["usual", "asked", "unpacked", "float32", "known to overflow", "overflows"],
)
def test_an_old_gpu_gets_float16_unless_the_model_overflows(t4, tmp_path, stored, asked, dtype):
    assert load_base(saved(tmp_path, **stored), device="cpu", **asked).dtype == dtype


@pytest.mark.parametrize("wrap", [SelfSpecModel.from_model, replay.wrap], ids=["eager", "replayed"])
def test_a_later_overflow_is_an_error_on_every_path(t4, tmp_path, wrap, caplog):
    base = load_base(saved(tmp_path, lambda model: model.model.embed_tokens.weight[RARE].fill_(1e5)), device="cpu")
    model = wrap(base)
    sound = torch.tensor([[1, 2, 3]])
    fatal = torch.tensor([[1, RARE, 3]])
    assert base.dtype == torch.float16
    for call in ({}, {"do_sample": True}, {"num_beams": 2}, {"do_sample": True, "no_repeat_ngram_size": 2}):
        with pytest.raises(SelfSpecError, match="dtype='bfloat16'"):
            model.generate(fatal, max_new_tokens=4, **call)
    with pytest.raises(SelfSpecError, match="dtype='bfloat16'"):
        model(fatal)
    # Here the prompt is sound, and the first round overflows.
    first = model.generate(sound, max_new_tokens=4, return_dict_in_generate=True)
    assert first.stats.new_tokens == 4 and "CUDA graphs cannot" not in caplog.text
    base.model.embed_tokens.weight.data[first.sequences[0, 3]] = torch.inf
    with pytest.raises(SelfSpecError, match="dtype='bfloat16'"):
        model.generate(sound, max_new_tokens=2)


def test_a_logit_that_overflows_is_not_taken_for_the_best():
    base = tiny.make_model().half()
    model = SelfSpecModel.from_model(base)
    base.lm_head.weight.data[7:9] = torch.tensor([[6e4], [-6e4]])
    with pytest.raises(SelfSpecError, match="overflowed"):
        model.generate(**tiny.prompts(5), max_new_tokens=8)


def test_in_8_bits_a_tokens_logits_do_not_depend_on_the_rest_of_its_pass(tmp_path):
    pytest.importorskip("bitsandbytes")
    folder = saved(tmp_path, lambda model: model.model.layers[0].input_layernorm.weight.mul_(4), dtype=torch.float32)
    base = load_base(folder, device="cpu", pack=False, quantize="8bit")
    with torch.no_grad():
        first, second = (base(torch.tensor([[1, 2, *draft]])).logits[0, :2] for draft in (range(9), range(50, 59)))
    torch.testing.assert_close(first, second)


def test_a_mac_runs_on_its_cpu_unless_asked():
    with mock.patch("torch.backends.mps.is_available", return_value=True):
        assert best_device().type != "mps"


def test_a_head_copies_fp8_experts():
    base = small_model("qwen3_moe")
    parts = ModelParts(base)
    mlp = base.model.layers[-1].mlp
    narrow = FP8Experts(base.config, block_size=(12, 8))
    expected = {}
    for name in ("gate_up_proj", "down_proj"):
        weights = getattr(narrow, name)
        scales = getattr(narrow, f"{name}_scale_inv")
        weights.data = torch.randn(weights.shape).to(weights.dtype)
        scales.data = torch.rand(scales.shape)
        rows = torch.arange(weights.shape[1]) // 12
        columns = torch.arange(weights.shape[2]) // 8
        expected[name] = weights.float() * scales[:, rows[:, None], columns]
    mlp.experts = narrow
    torch.testing.assert_close(copy_last_layer(parts).mlp.experts.state_dict(), expected)


def test_a_head_copies_mxfp4_experts():
    """The GPU kernels' tensors are imitated, with no rearranged layout."""

    def held(tensor):
        layout = SimpleNamespace(unswizzle_data=lambda data: data)
        return SimpleNamespace(storage=SimpleNamespace(data=tensor.mT, layout=layout))

    base = small_model("gpt_oss", hidden_size=64, intermediate_size=32)
    parts = ModelParts(base)
    narrow = Mxfp4GptOssExperts(base.config)
    expected = {name: bias.normal_() for name, bias in narrow.named_parameters() if name.endswith("bias")}
    for name in ("gate_up_proj", "down_proj"):
        packed = narrow._parameters.pop(name).random_(256)
        scales = torch.randint(120, 130, (*packed.shape[:2], packed.shape[2] // 16), dtype=torch.uint8)
        values = torch.tensor(FP4_VALUES)[torch.stack([packed % 16, packed // 16], -1).flatten(2).long()]
        expected[name] = (values * 2 ** (scales.float() - 127).repeat_interleave(32, -1)).mT
        setattr(narrow, name, held(packed))
        setattr(narrow, f"{name}_precision_config", SimpleNamespace(weight_scale=held(scales)))
    base.model.layers[-1].mlp.experts = narrow
    torch.testing.assert_close(copy_last_layer(parts).mlp.experts.state_dict(), expected)
