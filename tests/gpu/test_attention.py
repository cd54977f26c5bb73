"""Split attention against the unsplit one. A CPU runs it over an imitation of CUDA's kernel."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from selfspec.backends.eager.layers import visible
from selfspec.decoding.tree import Tree
from selfspec.hf import attention
from selfspec.hf.attention import additive_mask, count_chunks, grouped_attention
from tests.gpu.pretending import pretend

TREE = [0, 0, 0, 2, 1, 3, 3]
NOTICE = "Attention cannot be split"


@pytest.fixture
def gpu(device):
    with contextlib.nullcontext() if device == "cuda" else pretend(torch.nn.Identity()):
        yield torch.device("cuda", 0)


def error(gpu, lengths, parents=TREE, window=None, dtype=torch.float32, extent=1536):
    """The largest difference from plain attention, over a cache with room to spare and large values in it."""
    torch.manual_seed(0)
    rows = len(lengths)
    nodes = len(parents)
    query = torch.randn(rows, nodes, 6, 16).to(gpu, dtype).transpose(1, 2)
    key, value = (3 * torch.randn(rows, 2, extent + 8, size).to(gpu, dtype)[:, :, :extent] for size in (16, 8))
    tree = Tree.of_lists([parents] * rows, [parents] * rows).to(gpu)
    sees = visible(tree.layout(torch.tensor(lengths, device=gpu)[:, None], extent), window)
    found, _ = grouped_attention(None, query, key, value, additive_mask(sees, query), 0.2)
    exact = (part.float() for part in (query, key, value))
    expected = F.scaled_dot_product_attention(*exact, sees[:, None], scale=0.2, enable_gqa=True)
    return float((found.transpose(1, 2) - expected).abs().max())


@pytest.mark.parametrize(("dtype", "most"), [(torch.float32, 1e-4), (torch.float16, 0.02), (torch.bfloat16, 0.15)])
@pytest.mark.parametrize("window", [None, 100], ids=["whole", "window"])
@pytest.mark.parametrize("parents", [[0], TREE], ids=["step", "tree"])
@pytest.mark.parametrize("lengths", [[0], [189], [1529], [3, 1400, 766]], ids=str)  # 189: the tree spans two chunks
def test_split_attention_equals_the_unsplit(gpu, lengths, parents, window, dtype, most, caplog):
    with mock.patch.object(attention, "_split_attention", wraps=attention._split_attention) as split:
        assert error(gpu, lengths, parents, window, dtype) < most
    assert split.call_args.args[3].shape[1] == 8
    assert NOTICE not in caplog.text


@pytest.mark.parametrize("narrow", ["query", "key", "value"])
def test_mixed_dtypes_under_autocast_are_not_split(gpu, narrow):
    shapes = {"query": (1, 4, 1, 16), "key": (1, 2, 512, 16), "value": (1, 2, 512, 16)}
    inputs = {name: torch.randn(shape).to(gpu) for name, shape in shapes.items()}
    expected = F.scaled_dot_product_attention(**inputs, enable_gqa=True)
    inputs[narrow] = inputs[narrow].half()
    mask = additive_mask(torch.ones(1, 1, 512, dtype=torch.bool, device=gpu), expected)
    with torch.autocast("cuda", torch.float16):
        found, _ = grouped_attention(None, *inputs.values(), mask)
    assert float((found.transpose(1, 2) - expected).abs().max()) < 0.01


def test_an_extent_that_no_chunks_divide_is_not_split(gpu):
    assert error(gpu, [1000], extent=1007) < 1e-4


def test_the_usual_mask_value_would_be_wrong_and_the_first_use_finds_that_out(caplog):
    with pretend(torch.nn.Identity()), mock.patch.object(attention, "HIDDEN", -torch.inf):
        assert max(error(torch.device("cuda", 0), [length]) for length in (5, 900)) < 1e-4
    assert caplog.text.count(NOTICE) == 1


@pytest.mark.parametrize(
    ("rows", "nodes", "slots", "blocks"), [(1, 1, 32768, 256), (1, 32, 4096, 256), (1, 1, 256, 8), (64, 1, 4096, 512)]
)
def test_an_8b_model_fills_a_gpu_once_its_text_is_long(rows, nodes, slots, blocks):
    stacked, key = (torch.empty(rows, 8, count, 128, device="meta") for count in (4 * nodes, slots))
    assert rows * 8 * -(-4 * nodes // 64) * count_chunks(stacked, key) == blocks
