"""The stand-ins that spare a GPU kernels: the same tokens, the same model, and no more memory."""

import copy
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM

from selfspec.backends.cuda import fusions
from selfspec.decoding.tree import Tree
from selfspec.hf import joining
from selfspec.hf.changes import ModelWatch, Values
from selfspec.hf.joining import join_weights
from tests import tiny
from tests.gpu.test_generating import NOTICE, same, wrap
from tests.shrinking import small_model


class Kernels(TorchDispatchMode):
    """Counts the operators that write memory. In inference mode `rms_norm` arrives whole, as CUDA runs it."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        old, new = (
            {id(leaf.untyped_storage()) for leaf in tree_leaves(part) if isinstance(leaf, torch.Tensor)}
            for part in ((args, kwargs), result)
        )
        if operator._schema.is_mutable or new - old:
            self.count += 1
        return result


def count_kernels(base):
    """Of one plain step."""
    backend = wrap(base)._runtime.backend
    cache = backend.new_cache(1, 16)
    root = Tree.of_lists([[1]], [[0]]).to(base.device)
    cache.reserve([8], 1)
    with torch.inference_mode(), Kernels() as kernels:
        backend.verify(root, cache)
    return kernels.count


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_plain_step_has_a_third_fewer_kernels_and_joined_weights_save_three_a_layer(family):
    base = tiny.make_model(family).bfloat16()
    with mock.patch("selfspec.backends.cuda.backend.fused", lambda module, is_recorded: module):
        unfused = count_kernels(base)
    users = count_kernels(base)
    join_weights(base)
    assert count_kernels(base) + 3 * 4 == users <= unfused * 2 / 3


@pytest.mark.parametrize(
    "family",
    [
        *("qwen2", "gemma3_text"),
        *(
            pytest.param(family, marks=pytest.mark.slow)
            for family in ("cohere", "glm4", "olmo2", "phi3", "gemma4_text", "llama4_text", "gpt_oss", "deepseek_v3")
        ),
    ],
)
def test_joined_and_fused_layers_give_stocks_logits(family, device, caplog):
    stock = small_model(family).to(device)
    base = copy.deepcopy(stock)
    join_weights(base)
    same(stock, wrap(base), 4, 9, drafter="middling", tokens=8, output_logits=True)
    assert NOTICE not in caplog.text


def test_a_users_model_stays_as_it_was(device):
    base = tiny.make_model().to(device)
    snapshot = ModelWatch(base)
    values = Values(base)
    same(base, wrap(base), 9, tokens=4)
    assert not snapshot.is_stale() and not values.have_changed()


def test_joined_weights_lie_in_memory_once_and_can_be_changed_and_saved(device, tmp_path):
    def storages():
        return {weight.untyped_storage().data_ptr(): weight.untyped_storage().nbytes() for weight in base.parameters()}

    base = tiny.make_model("qwen2").to(device)
    before = storages()
    join_weights(base)
    assert sum(storages().values()) == sum(before.values())
    assert len(storages()) == len(before) - 4 * 5  # two weights and two biases of attention, and one of the MLP
    model = wrap(base)
    first = same(base, model, 9, tokens=8).sequences
    base.model.layers[0].self_attn.v_proj.weight.data.neg_()
    assert not torch.equal(same(base, model, 9, tokens=8).sequences, first)
    base.save_pretrained(tmp_path)
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(tmp_path).to(device).state_dict(), base.state_dict()
    )


def test_joining_stops_where_the_allocator_cannot_reuse_the_old_weights_memory():
    base = tiny.make_model()
    with mock.patch.object(joining, "_reserved", side_effect=[0, 10**9, 10**9]):
        join_weights(base)
    assert len({weight.untyped_storage().data_ptr() for weight in base.parameters()}) == len([*base.parameters()]) - 2


@pytest.mark.parametrize("tokens", [1, 7], ids=["gathered", "all experts"])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "nemotron_h"])  # plain; transposed with biases; no gate
def test_experts_equal_stocks(family, tokens):
    base = small_model(family, **{"n_routed_experts" if family == "nemotron_h" else "num_local_experts": 8})
    experts = next(module for name, module in base.named_modules() if name.endswith(".experts"))
    weights, index = torch.rand(tokens, 8).topk(2)
    inputs = (torch.randn(tokens, base.config.hidden_size), index, weights)
    ours = fusions.fused(experts, is_recorded=True)
    assert ours is not experts and len(experts.down_proj) == 8
    torch.testing.assert_close(ours(*inputs), experts(*inputs), atol=1e-5, rtol=1e-4)
