import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from selfspec.backends.cpu import training
from selfspec.backends.cpu.kernel.library import load_library

sides = st.integers(16, 70)


@pytest.fixture(autouse=True)
def small_products_too(monkeypatch):
    if not (library := load_library()) or not library.can_round():
        pytest.skip("this machine has no integer matmuls")
    monkeypatch.setattr(training, "has_fast_bfloat16", lambda device: False)
    monkeypatch.setattr(training, "SHORTEST_SIDE", 16)


def assert_rounded(results, exact_results):
    for result, exact in zip(results, exact_results, strict=True):
        assert 0 < (result - exact).norm() < 1e-3 * exact.norm()


@given(sides, sides, sides, st.sampled_from([1e-7, 1.0]), st.booleans())
def test_a_layer_and_its_gradients_are_close(rows, inputs, outputs, scale, bias):
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(inputs, outputs, bias), torch.randn(2, rows, inputs, requires_grad=True)

    def run():
        y = layer(x)
        return y, *torch.autograd.grad(y.sin().sum() * scale, [x, layer.weight])

    with training.fast_matmuls(x.device):
        results = run()
    assert_rounded(results, run())


def test_the_weights_of_a_sum_count():
    torch.manual_seed(0)
    a, b, c = torch.randn(3, 32, 32)
    with training.fast_matmuls(a.device):
        results = [torch.addmm(a, b, c, beta=3, alpha=-2)]
    assert_rounded(results, [3 * a - 2 * b @ c])


def test_other_dtypes_stay_exact():
    a, b = torch.randn(2, 32, 32, dtype=torch.float64)
    with training.fast_matmuls(a.device):
        result = a @ b
    assert torch.equal(result, a @ b)
