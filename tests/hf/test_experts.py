import copy

import pytest
import torch

from selfspec import SelfSpecError
from selfspec.backends.cpu.experts import PackedExperts
from selfspec.backends.cpu.kernel.library import load_library
from selfspec.backends.cpu.packing import packed_matrices
from selfspec.model import SelfSpecModel
from tests import tiny
from tests.harness import assert_same
from tests.shrinking import save_small

pytestmark = pytest.mark.skipif(not load_library(), reason="no kernel")


def experts_of(model):
    return next(module for name, module in model.named_modules() if name.endswith(".experts"))


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text"])  # plain, transposed with a bias, and dense
def test_packed_experts_are_the_stock_ones(family, tmp_path):
    base = save_small(tmp_path, family, torch.bfloat16)
    model = SelfSpecModel.from_pretrained(tmp_path, device="cpu", low_bit_draft=True)
    assert isinstance(experts_of(model), PackedExperts)
    assert all(matrix.draft for matrix in packed_matrices(model))
    assert_same(base, model, tiny.prompts(9), "middling", max_new_tokens=8, output_logits=True)
    torch.testing.assert_close(dict(model.base.state_dict()), dict(base.state_dict()), atol=0, rtol=0)
    with pytest.raises(SelfSpecError, match="cannot be changed"):
        experts_of(model).load_state_dict(experts_of(base).state_dict())


def test_a_gradient_passes_through_packed_experts(tmp_path):
    base = save_small(tmp_path, "qwen3_moe")
    packed = copy.deepcopy(experts_of(SelfSpecModel.from_pretrained(tmp_path, device="cpu")))
    inputs, weights = torch.randn(3, 32, requires_grad=True), torch.rand(3, 2, requires_grad=True)
    chosen = torch.tensor([[0, 2], [3, 2], [2, 0]])
    ours, stocks = (
        torch.autograd.grad(experts(inputs, chosen, weights).square().sum(), [inputs, weights])
        for experts in (packed, experts_of(base))
    )
    torch.testing.assert_close(ours, stocks, atol=1e-4, rtol=1e-3)


def clamped_gate(gate_and_up):
    gate, up = gate_and_up.chunk(2, -1)
    return gate.clamp(-0.2, 0.2) * up


@pytest.mark.parametrize(
    ("family", "name", "value"),
    [
        ("qwen3_moe", "act_fn", torch.nn.ReLU()),
        ("qwen3_moe", "_apply_gate", clamped_gate),
        ("gpt_oss", "limit", 0.2),
        ("llama4_text", "act_fn", torch.nn.Tanh()),
    ],
)
def test_packed_experts_follow_a_new_attribute(family, name, value, tmp_path):
    base = save_small(tmp_path, family)
    model = SelfSpecModel.from_pretrained(tmp_path, device="cpu")
    call = {"max_new_tokens": 4, "output_logits": True}
    before = assert_same(base, model, tiny.prompts(9), **call)
    for changed in (base, model):
        setattr(experts_of(changed), name, value)
    after = assert_same(base, model, tiny.prompts(9), **call)
    assert not torch.allclose(after.logits[0], before.logits[0], atol=0.01)
    assert isinstance(experts_of(model), PackedExperts)
    assert getattr(experts_of(model), name) is value


def test_what_packed_experts_cannot_follow_is_refused(tmp_path, monkeypatch):
    base = save_small(tmp_path, "qwen3_moe")
    model = SelfSpecModel.from_pretrained(tmp_path, device="cpu")
    with pytest.raises(SelfSpecError, match="pack=False"):
        experts_of(model).is_transposed = True
    kind = type(experts_of(base))
    monkeypatch.setattr(kind, "forward", lambda *arguments, stock=kind.forward: -stock(*arguments))
    with pytest.raises(SelfSpecError, match="another forward"):
        model.generate(**tiny.prompts(9), max_new_tokens=2)
    anew = SelfSpecModel.from_pretrained(tmp_path, device="cpu")
    assert_same(base, anew, tiny.prompts(9), max_new_tokens=4, output_logits=True)
