"""A traced program gives what the PyTorch code gives, or the tracer says what it did not understand."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from selfspec.backends.cpu.backend import KernelPass, Segment
from selfspec.backends.cpu.kernel.library import load_library
from selfspec.backends.traced import NotUnderstood
from selfspec.decoding.cache import FINAL
from selfspec.model import SelfSpecModel, runtime_of

pytestmark = pytest.mark.skipif(not load_library(), reason="no C compiler")
WIDTH, TOKENS = 32, 5
GENERATOR = torch.Generator().manual_seed(0)
WEIGHT, MATRIX = torch.randn(WIDTH, generator=GENERATOR), torch.randn(WIDTH, WIDTH, generator=GENERATOR) / 6


def heads(x):
    return x.unflatten(-1, (4, 8))


def halved_in_place(x):
    y = x.clone()
    y[..., 5:20] /= 2
    return y + x


def routed(x):
    weights, places = x.softmax(-1).topk(3)
    return torch.zeros_like(x).scatter(-1, places, weights * WEIGHT[places]) + x.gather(-1, places).sum(-1, True)


STEPS = [
    *(F.silu, F.gelu, F.softplus, F.relu, torch.tanh, torch.sigmoid, torch.abs, torch.cos, halved_in_place, routed),
    lambda x: F.gelu(x, approximate="tanh"),
    lambda x: F.rms_norm(x, (WIDTH,), WEIGHT, 1e-2),
    lambda x: F.layer_norm(heads(x), (8,), WEIGHT[:8], WEIGHT[8:16], 1e-2).flatten(-2),
    lambda x: F.linear(x, MATRIX, WEIGHT),
    lambda x: x * (1 + WEIGHT) - 0.3 * x.pow(3).clamp(-1, 2),
    lambda x: torch.cat([-x[..., 16:], x[..., :16]], -1) * x,
    lambda x: torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2),
    lambda x: heads(x).transpose(-1, -2).flatten(-2) + x,
    lambda x: heads(x)[..., :2, :].repeat_interleave(2, -2).flatten(-2) + x[..., :8].repeat(1, 1, 4),
    lambda x: (heads(x) - heads(x).mean(-2, keepdim=True)).flatten(-2),
    lambda x: torch.where(x > 0, x, x.expm1()).masked_fill(~(WEIGHT < 1), 0.5),
    lambda x: x / (1 + x.max(-1, keepdim=True).values.square()).sqrt(),
]


@pytest.fixture(scope="module")
def backend(model_folder):
    return runtime_of(SelfSpecModel.from_pretrained(model_folder, device="cpu")).backend


def in_the_kernel(backend, function, x):
    cache = backend.new_cache(1, TOKENS)
    cache.states[FINAL][0, 0, 0] = x[:, 0]
    program = backend.trace(lambda token: function(token.state(FINAL)))
    return KernelPass(backend, [Segment(cache, torch.zeros(1, TOKENS, dtype=torch.long), None, [0])]).run(program)[
        :, None
    ]


@settings(max_examples=150)
@given(steps=st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 5)), min_size=1, max_size=5))
def test_any_mix_of_steps_gives_pytorchs_numbers(backend, steps):
    def function(x):
        results = [x]
        for step, other in steps:  # earlier results stay in use, so that memory is reused only when it may be
            results.append(step(results[-1] * 0.8 + 0.4 * results[other % len(results)]))
        return results[-1]

    x = torch.randn(TOKENS, 1, WIDTH, generator=torch.Generator().manual_seed(len(steps)))
    torch.testing.assert_close(in_the_kernel(backend, function, x), function(x), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("function", [F.silu, F.gelu, F.relu, torch.tanh, torch.sigmoid, lambda x: x.clamp(-1, 1)])
def test_nan_stays_nan(backend, function):
    assert in_the_kernel(backend, function, torch.full((TOKENS, 1, WIDTH), torch.nan)).isnan().all()


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x if x[0, 0, 0] > 0 else -x, "branches on a value"),
        (lambda x: x.cumsum(-1), "calls cumsum"),
        (lambda x: x.bfloat16(), "computes in torch.bfloat16"),
        (lambda x: x.long(), "rounds to whole numbers"),
        (lambda x: torch.div(x, 2, rounding_mode="trunc"), "calls div with rounding_mode"),
        (lambda x: x * WEIGHT.clone().add_(1) * MATRIX[0].mul_(1), "changes its own weights"),
        (lambda x: F.dropout(x, 0.5), "calls bernoulli"),
        (lambda x: x[0].T @ x[0], "not a linear layer's"),
    ],
)
def test_anything_else_is_refused_by_name(backend, function, cause):
    with pytest.raises(NotUnderstood, match=cause):
        backend.trace(lambda token: function(token.state(FINAL)))
