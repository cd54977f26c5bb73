import itertools
import subprocess
import sys
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from selfspec.backends.cpu import backend as cpu
from selfspec.backends.cpu.backend import CpuBackend
from selfspec.backends.cpu.kernel import matrices
from selfspec.backends.cpu.kernel.formats import FLOATS, GroupPanels, PlainPanels, TwelvePanels, exact_panels
from selfspec.backends.cpu.kernel.library import build_library, load_library
from selfspec.backends.cpu.kernel.matrices import KernelMatrix, can_pack, narrowest
from selfspec.backends.cpu.packing import is_packed
from selfspec.decoding.cache import FINAL
from selfspec.decoding.tree import PassLayout
from selfspec.model import SelfSpecModel
from tests import tiny
from tests.harness import assert_same, run


@pytest.fixture(scope="module")
def library():
    return load_library() or pytest.skip("no C compiler")


@pytest.fixture(scope="module", params=[4, 8, 16], ids="{} lanes".format)
def any_width(request, library):
    """The compiler splits vectors that the CPU lacks, so the AVX-512 layout runs anywhere."""
    return build_library(f"-DLANES={request.param}", "-O0")


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@given(st.integers(1, 130), st.integers(1, 70), st.integers(1, 30), st.sampled_from(FLOATS), st.booleans())
def test_a_product_is_right_and_a_row_has_the_same_bits_in_any_batch(any_width, outputs, inputs, rows, dtype, biased):
    torch.manual_seed(0)
    weight, bias, x = (
        torch.randn(outputs, inputs).to(dtype),
        torch.randn(outputs) if biased else None,
        torch.randn(rows, inputs),
    )
    matrix = KernelMatrix(exact_panels(any_width, weight), bias)
    torch.testing.assert_close(matrix(x), torch.nn.functional.linear(x, weight.float(), bias), atol=1e-4, rtol=1e-5)
    assert torch.equal(matrix(x)[-1], matrix(x[-1]))
    assert torch.equal(matrix.dense(), weight)


@given(st.integers(1, 70), st.sampled_from([132, 256]), st.integers(60, 200))
@settings(max_examples=20)
def test_a_prompts_rows_have_the_bits_that_they_have_alone(any_width, outputs, inputs, rows):
    """So many rows read a 12-bit panel in another way. The tiny weights are its corrections."""
    torch.manual_seed(0)
    weight = torch.randn(outputs, inputs)
    weight[::3, inputs - 3] *= 1e-6
    x = torch.randn(rows, inputs)
    x[:, inputs - 3] *= 1e4
    panels = exact_panels(any_width, weight.bfloat16())
    assert len(panels.corrections)
    matrix = KernelMatrix(panels)
    assert torch.equal(matrix(x), torch.cat([matrix(some) for some in x.split(5)]))


@given(st.integers(1, 130), st.sampled_from([32, 96, 4096]), st.integers(1, 100))
def test_bfloat16_weights_meet_all_of_a_float32_input(library, outputs, inputs, rows):
    """These widths go to AMX where there is one, and the widest in several slabs."""
    torch.manual_seed(0)
    weight, x = torch.randn(outputs, inputs).bfloat16(), torch.randn(rows, inputs)
    weight[0] = torch.arange(inputs) == 5
    matrix, last = KernelMatrix(exact_panels(library, weight)), torch.tensor([outputs - 1])
    y = matrix(x)
    assert torch.equal(y[:, 0], x[:, 5])
    torch.testing.assert_close(y.double(), x.double() @ weight.double().T, atol=2e-7 * inputs, rtol=1e-6)
    assert torch.equal(matrix(x)[-1], matrix(x[-1]))
    assert torch.equal(matrix.dense(), weight)
    assert torch.equal(matrix.rows(last).bfloat16(), weight[last])


@given(st.integers(1, 70), st.sampled_from([16, 40, 48, 1024]), st.integers(1, 60), st.sampled_from(FLOATS))
def test_rounded_products_are_close_and_leave_the_matrix_exact(library, outputs, inputs, rows, dtype):
    torch.manual_seed(0)
    weight, x = (
        torch.randn(outputs, inputs).to(dtype),
        torch.randn(rows, inputs) * torch.logspace(-6, 6, rows)[:, None],
    )
    x[0] = weight[0]  # the largest sum that there can be
    matrix = KernelMatrix(exact_panels(library, weight))
    exact, lengths = matrix(x), x.norm(dim=1)[:, None] * weight.float().norm(dim=1)
    tolerance = 2**-8 if dtype == torch.bfloat16 and library.request_amx() else 2e-4
    assert ((matrix.rounded()(x) - exact).abs() < tolerance * lengths).all()
    assert torch.equal(matrix(x), exact)


def test_rounded_products_keep_zeros_and_do_not_hide_an_overflow(library):
    x = torch.zeros(16, 32)
    x[1, 3], x[2, 5] = torch.inf, torch.nan
    y = KernelMatrix(PlainPanels(library, torch.ones(8, 32))).rounded()(x)
    assert not y[0].any()
    assert not y[1:3].isfinite().any()


def test_every_finite_bfloat16_keeps_its_value(any_width):
    """Each row holds one binade and the zeros; one in each also lies far below the rest."""
    values = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).view(512, 128)
    weight = torch.cat([values, torch.zeros(512, 127), torch.full((512, 1), 1e-38)], 1).bfloat16()
    small = weight[(weight.abs().amax(1) < 2.0**63) & (values.abs().amin(1) > 0)]
    panels = exact_panels(any_width, small)
    assert isinstance(panels, TwelvePanels)
    assert torch.equal(panels.dense(), small)
    finite = weight[weight.isfinite().all(1)]
    assert torch.equal(exact_panels(any_width, finite).dense(), finite)


@pytest.mark.parametrize("flaw", [torch.inf, torch.nan, 1e30, "spread"])
def test_a_matrix_that_does_not_suit_12_bits_stays_in_16(library, flaw):
    weight = torch.randn(40, 64).bfloat16()
    if flaw == "spread":
        weight[:, ::2] *= 1e-9
    else:
        weight[39, 5] = flaw
    panels = exact_panels(library, weight)
    assert panels.bits == 16
    torch.testing.assert_close(panels.dense(), weight, atol=0, rtol=0, equal_nan=True)


@given(st.integers(1, 70), st.integers(1, 300), st.integers(1, 50), st.sampled_from([4, 8]))
def test_quantised_weights_are_close_and_can_be_replaced(any_width, outputs, inputs, rows, bits):
    torch.manual_seed(0)
    weight, x = torch.randn(outputs, inputs) * torch.logspace(-2, 1, outputs)[:, None], torch.randn(rows, inputs)
    matrix, last = KernelMatrix(GroupPanels.of(PlainPanels(any_width, weight), bits)), torch.tensor([outputs - 1])
    weight[last] = torch.randn(inputs)
    matrix.set_rows(last, weight[last])
    dense = matrix.dense()
    assert ((dense - weight).abs() <= weight.abs().amax(1, keepdim=True) * 3 / 2**bits).all()
    assert torch.equal(matrix.rows(last), dense[last])
    lengths = x.norm(dim=1)[:, None] * dense.norm(dim=1)
    for multiply, error in ((matrix, 1e-5), (matrix.rounded(), 3 / 2 ** min(2 * bits, 14))):
        assert ((multiply(x) - x @ dense.T).abs() <= lengths * error).all()
        assert torch.equal(multiply(x)[-1], multiply(x[-1]))


def test_weights_are_narrowed_only_if_nothing_is_lost():
    weight = torch.randn(8, 8)
    for dtype in FLOATS:
        assert narrowest(weight.to(dtype).float()).dtype == dtype


@pytest.mark.parametrize("head_dim", [8, 64, 72, 128])
def test_a_token_has_the_same_bits_in_a_tree_as_alone(library, tmp_path, head_dim, two_threads):
    folder = tiny.save_model(tmp_path, head_dim=head_dim, dtype=torch.bfloat16)
    model, base = (
        SelfSpecModel.from_pretrained(folder, device="cpu"),
        AutoModelForCausalLM.from_pretrained(folder, dtype="float32"),
    )
    inputs, arguments = tiny.prompts(70), {"max_new_tokens": 20, "output_logits": True}
    drafted = assert_same(base, model, inputs, "middling", **arguments)
    plain = assert_same(base, model, inputs, ours={"speculation": "off"}, **arguments)
    assert torch.equal(torch.cat(drafted.logits), torch.cat(plain.logits))


@pytest.mark.slow
@pytest.mark.parametrize("lanes", [8, 16])
@pytest.mark.parametrize(("heads", "window"), [(2, None), (6, 5), (8, 90)])
def test_a_prompt_read_in_pieces_of_any_length_gives_stocks_logits(
    library, tmp_path, lanes, heads, window, two_threads
):
    sizes = {"hidden_size": 96, "head_dim": 24, "num_attention_heads": heads, "sliding_window": window}
    folder = tiny.save_model(tmp_path, "mistral", dtype=torch.bfloat16, **sizes)
    built = build_library(f"-DLANES={lanes}", "-O0")
    with (
        mock.patch.object(matrices, "load_library", lambda: built),
        mock.patch.object(cpu, "load_library", lambda: built),
        torch.no_grad(),
    ):
        backend = SelfSpecModel.from_pretrained(folder, device="cpu")._runtime.backend
        assert isinstance(backend, CpuBackend)
        tokens, cache = tiny.prompts(200, 200)["input_ids"], backend.new_cache(2, 200)
        for start, end in itertools.pairwise([0, 16, 31, 48, 133, 134, 200]):
            backend.run(tokens[:, start:end], PassLayout.causal(torch.arange(start, end).expand(2, -1), end), cache)
        logits = backend.logits(cache.read_state(FINAL, torch.arange(200).expand(2, -1)))
    expected = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")(tokens).logits
    torch.testing.assert_close(logits, expected, atol=3e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_prompts_are_rounded_only_if_bfloat16_is_asked_for(library, tmp_path, family):
    folder = tiny.save_model(tmp_path, family, dtype=torch.bfloat16)

    def logits(kind, **loader):
        model = kind.from_pretrained(folder, device_map="cpu", **loader)
        return run(model, tiny.prompts(40), max_new_tokens=1, output_logits=True)[0].logits[0]

    exact, rounded = logits(SelfSpecModel), logits(SelfSpecModel, dtype=torch.bfloat16)
    assert torch.equal(rounded, exact) != bool(library.can_round())
    for dtype, expected in {"auto": exact, "float32": exact, "bfloat16": rounded}.items():
        assert torch.equal(logits(SelfSpecModel, dtype=dtype), expected)
    full, half = (logits(AutoModelForCausalLM, dtype=dtype) for dtype in ("float32", "bfloat16"))
    assert (exact - full).norm() < 1e-3
    assert (rounded - full).norm() < (half - full).norm()


def test_a_pass_that_does_not_fit_never_reaches_c(library, model_folder):
    backend = SelfSpecModel.from_pretrained(model_folder, device="cpu")._runtime.backend
    with pytest.raises(RuntimeError, match="does not fit"):
        backend.run(torch.tensor([[1]]), PassLayout.causal(torch.tensor([[4]]), 5), backend.new_cache(1, 4))


@pytest.mark.parametrize("family", ["llama3", "qwen2", "gemma3", "gpt2"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_the_stock_forward_still_works_on_packed_weights(library, tmp_path, family, dtype):
    folder = tiny.save_model(tmp_path, family, dtype=dtype)
    model, base = (
        SelfSpecModel.from_pretrained(folder, device="cpu"),
        AutoModelForCausalLM.from_pretrained(folder, dtype="float32"),
    )
    assert is_packed(model)
    assert all(weight.ndim == 1 for name, weight in model.named_parameters() if "wpe" not in name), "no second set"
    inputs = tiny.prompts(11)
    torch.testing.assert_close(model(**inputs).logits, base(**inputs).logits, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(model.base.state_dict(), base.state_dict(), atol=0, rtol=0)


def test_without_a_compiler_pytorchs_kernel_serves(tmp_path, adapter_folder, monkeypatch, caplog):
    monkeypatch.setenv("CC", str(tmp_path / "no-compiler"))
    monkeypatch.setenv("SELFSPEC_CACHE", str(tmp_path / "cache"))
    load_library.cache_clear()
    try:
        folder = tiny.save_model(tmp_path / "model", dtype=torch.bfloat16)
        model = SelfSpecModel.from_pretrained(folder, adapter_folder, device="cpu")
        assert caplog.text.count("Install gcc") == 1
        if can_pack():
            assert is_packed(model)
            base = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
            assert assert_same(
                base, model, tiny.prompts(9), ours={"speculation": "tree"}, max_new_tokens=30
            ).stats.accepted
    finally:
        load_library.cache_clear()


def test_importing_the_package_does_no_work():
    code = "import selfspec.cli, sys; assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
