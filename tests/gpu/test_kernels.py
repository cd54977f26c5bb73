"""The Triton kernels against the model's own modules. On a CPU, Triton's interpreter runs them."""

import random

import pytest
import torch
import torch.nn.functional as F

from selfspec.backends.layers import visible
from selfspec.backends.modules import ModuleBackend, Options
from selfspec.engine.tree import PassLayout, Tree
from selfspec.models.parts import ModelParts
from tests import tiny

pytest.importorskip("triton")

from selfspec.backends.cuda.attention import Visible, attend
from selfspec.backends.cuda.backend import TritonBackend
from selfspec.backends.cuda.rowwise import add_and_normalize, gate

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


@pytest.fixture(autouse=True)
def needs_an_interpreter_on_a_cpu(device):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton either interprets or compiles, and here it compiles")


def half(device):
    """The interpreter has no bfloat16."""
    return torch.bfloat16 if device == "cuda" else torch.float16


def error(ours, expected):
    return float((ours.double() - expected.double()).norm() / expected.double().norm())


def random_span(rng, batch, longest, device):
    lengths = torch.tensor([[rng.randrange(longest)] for _ in range(batch)], device=device)
    tokens, extent = rng.choice([1, 2, 7, 33]), longest + 33
    first = torch.tensor([rng.randint(0, int(length)) for length in lengths], device=device)
    first = rng.choice([None, first])
    if rng.random() < 0.3:
        return PassLayout.causal(lengths + torch.arange(tokens, device=device), extent, first)
    parents = [[rng.randint(max(0, node - 3), max(0, node - 1)) for node in range(tokens)] for _ in range(batch)]
    tree = Tree.of_lists(parents, parents).to(device)
    return PassLayout(**vars(tree.layout(lengths, extent, rng.randrange(tokens))) | {"first": first})


@pytest.mark.parametrize(
    ("key_heads", "group", "size", "is_half"), [(2, 2, 8, False), (1, 7, 128, True), (3, 1, 80, True)]
)
def test_attention_sees_what_the_mask_shows(device, key_heads, group, size, is_half):
    rng, dtype = random.Random(size), half(device) if is_half else torch.float32
    torch.manual_seed(0)
    for _ in range(60 if device == "cuda" else 8):
        batch, longest = rng.choice([1, 1, 3]), rng.choice([1, 40, 5000 if device == "cuda" else 200])
        layout, window = random_span(rng, batch, longest, device), rng.choice([None, None, 3, 70])
        queries = 2 * torch.randn(*layout.slots.shape, key_heads * group, size, device=device, dtype=dtype)
        keys, values = torch.randn(2, batch, key_heads, layout.extent, size, device=device, dtype=dtype)
        expected = F.scaled_dot_product_attention(
            *(part.double() for part in (queries.transpose(1, 2), keys, values)),
            visible(layout, window)[:, None],
            enable_gqa=True,
        )
        mixed = attend(queries, keys, values, Visible.of(layout, window), size**-0.5)
        assert error(mixed, expected.transpose(1, 2).flatten(2)) < TOLERANCE[dtype]


@torch.no_grad()
def test_norms_and_gates_round_as_stock_does(device):
    norm = tiny.make_model(hidden_size=200).model.norm.to(device, half(device))
    hidden, branch = 30 * torch.randn(2, 3, 9, 200, device=device, dtype=half(device))
    total, normed = add_and_normalize(hidden, branch, norm)
    assert torch.equal(total, hidden + branch)
    # A sum in another order, or another exp, may tip a rare value to its neighbour.
    for ours, expected in ((normed, norm(total)), (gate(hidden / 10, branch), F.silu(hidden / 10) * branch)):
        assert (ours != expected).float().mean() < 0.005
        assert error(ours, expected) < 1e-3


@pytest.mark.parametrize("family", ["llama3", "yarn", "mistral", "qwen2", "qwen3"])
@torch.no_grad()
def test_a_stack_gives_the_states_and_the_cache_of_the_models_own_layers(device, family):
    kinds = tiny.FAMILIES[family][1].get("layer_types")
    base = tiny.make_model(family, num_hidden_layers=2, **{"layer_types": kinds[:2]} if kinds else {})
    parts, tokens, results = ModelParts(base.to(device)), tiny.prompts(12, 12)["input_ids"], []
    tree = Tree.of_chain(tokens[:, :3]).with_children(torch.zeros_like(tokens[:, :1]), tokens[:, 5:6]).to(device)
    for backend in (kind(parts, Options()) for kind in (ModuleBackend, TritonBackend)):
        cache = backend.new_cache(2, 24)
        backend.read(tokens.tolist(), [0, 0], cache)
        cache.reserve([12, 7], 4)
        results.append([backend.verify(tree, cache), *cache.tensors])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
