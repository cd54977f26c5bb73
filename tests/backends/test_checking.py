"""A model gives its own tokens, or is refused, in every dtype. A sound one is never refused for its rounding."""

import random
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from selfspec import SelfSpecError
from selfspec.backends import checking
from selfspec.backends.choosing import choose_backend
from selfspec.backends.cpu.backend import CpuBackend
from selfspec.backends.cpu.kernel import library
from selfspec.backends.cpu.kernel.interface import ENUMS, ffi
from selfspec.backends.cpu.kernel.library import load_library
from selfspec.decoding.backend import Options
from selfspec.hf import attention
from selfspec.hf.sample import PROMPT, STEPS, passing_inputs
from selfspec.loading.base import load_base
from selfspec.model import SelfSpecModel, runtime_of
from tests import tiny
from tests.harness import assert_same
from tests.replay import TapeBackend
from tests.shrinking import save_small, small_config, small_model

needs_kernel = pytest.mark.skipif(not load_library(), reason="no kernel")
LOADINGS = {
    "float32": {},
    "bfloat16": {"pack": False, "dtype": torch.bfloat16},
    "float16": {"pack": False, "dtype": torch.float16},
    "8bit": {"quantize": "8bit"},
    "4bit": {"quantize": "4bit"},
}
WINDOW = {"use_sliding_window": True, "sliding_window": 30}
MSCALES = {"short_mscale": 1.0, "long_mscale": 1.4, "original_max_position_embeddings": 40}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}


@pytest.mark.parametrize("loading", LOADINGS)
def test_alibi_is_refused_in_every_format(loading, tmp_path):
    save_small(tmp_path, "falcon", alibi=True)
    with pytest.raises(SelfSpecError, match="attention mask that does more"):
        SelfSpecModel.from_pretrained(tmp_path, device="cpu", **LOADINGS[loading])


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_moe", WINDOW | {"layer_types": ["full_attention"] * 4}),
        ("mixtral", {"sliding_window": 30, "layer_types": ["full_attention"] * 4}),
        ("phimoe", {"rope_parameters": YARN | MSCALES}),
        ("doge", {"keep_window_size": 40}),
        ("phi4_multimodal", {"original_max_position_embeddings": 40}),
        ("afmoe", {"mup_enabled": True}),
        ("bamba", {"time_step_limit": (0.1, 0.2)}),
        ("hyperclovax", {"logits_scaling": 1.02, "embedding_multiplier": 1.01}),
        ("minicpm3", {"dim_model_base": 24}),
    ],
)
def test_an_option_that_only_the_models_forward_shows(family, changes, tmp_path):
    base = save_small(tmp_path, family, **changes)
    call = {"max_new_tokens": 24, "eos_token_id": None, "output_logits": True}
    for model in (SelfSpecModel.from_model(base), SelfSpecModel.from_pretrained(tmp_path, device="cpu")):
        assert assert_same(base, model, tiny.prompts(25), "middling", **call).stats.accepted


@pytest.mark.parametrize(("family", "cause"), [("gemma3n_text", "several hidden states"), ("dory", "layers once")])
def test_another_way_through_the_layers_is_refused_by_name(family, cause):
    with pytest.raises(SelfSpecError, match=cause):
        choose_backend(small_model(family))


def perturbed(family, seed):
    """Flips or scales about half of the family's own options."""
    rng = random.Random(seed)
    changes = {}
    for name, value in vars(small_config(family)).items():
        is_option = not (name.startswith(("_", "is_", "output_", "return_", "use_cache", "add_")) or "drop" in name)
        if is_option and isinstance(value, bool | float) and rng.random() < 0.5:
            changes[name] = not value if isinstance(value, bool) else value * rng.choice([0.6, 1.03])
    return changes


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
@pytest.mark.parametrize("family", ["afmoe", "cohere", "falcon_h1", "gpt2", "granite"])
def test_any_options_give_stocks_tokens(family, seed, tmp_path):
    base = save_small(tmp_path, family, **perturbed(family, seed))
    model = SelfSpecModel.from_pretrained(tmp_path, device="cpu")
    assert_same(base, model, tiny.prompts(7), "middling", max_new_tokens=8, output_logits=True)


@pytest.mark.parametrize("window", [1000, 4096, 131072])
def test_a_window_of_any_size_is_read_from_the_mask(window):
    base = tiny.make_model("mistral", sliding_window=window, layer_types=["full_attention"] * 4).bfloat16()
    parts = choose_backend(base).parts
    assert (parts.windows, parts.prompt_limit) == ([window] * 4, None)


@pytest.mark.parametrize("length", [2, 37, 4096, 131072])
def test_the_rope_itself_tells_where_it_changes(length):
    rope = YARN | MSCALES | {"original_max_position_embeddings": length + 20}
    assert choose_backend(small_model("phimoe", rope_parameters=rope)).parts.rope_threshold == length + 20
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    base = tiny.make_model(rope_parameters=rope, max_position_embeddings=length + 20)
    base.model.rotary_emb(torch.zeros(1), torch.tensor([[2 * length + 50]]))  # which leaves it at other frequencies
    assert choose_backend(base).parts.rope_threshold == length + 20
    assert choose_backend(tiny.make_model("yarn")).parts.rope_threshold is None


def with_own_decoder(base, change):
    """As a family would be whose forward calls its third layer with `change(hidden, arguments)`."""
    stock = type(base.model)

    class Changed(torch.nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.layer = layer

        def forward(self, hidden, **arguments):
            hidden, arguments = change(hidden, arguments)
            return self.layer(hidden, **arguments)

    def forward(decoder, *args, **kwargs):
        layers = decoder.layers
        decoder.layers = torch.nn.ModuleList([*layers[:2], Changed(layers[2]), *layers[3:]])
        try:
            return stock.forward(decoder, *args, **kwargs)
        finally:
            decoder.layers = layers

    base.model.__class__ = type("Decoder", (stock,), {"forward": forward})
    return base


def turned_further_when_far(hidden, arguments):
    cos, sin = arguments["position_embeddings"]
    is_far = arguments["position_ids"][..., None] > 100
    return hidden, arguments | {"position_embeddings": (cos, torch.where(is_far, -sin, sin))}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda hidden, arguments: (hidden * 1.01, arguments), "changes its hidden states"),
        (lambda hidden, arguments: (hidden, arguments | {"bias": torch.zeros(1)}), "`bias`"),
        (turned_further_when_far, "`position_embeddings`"),
    ],
)
def test_what_rounding_or_a_short_text_would_hide_is_refused(change, cause):
    choose_backend(with_own_decoder(tiny.make_model().bfloat16(), lambda *given: given))
    with pytest.raises(SelfSpecError, match=cause):
        choose_backend(with_own_decoder(tiny.make_model().bfloat16(), change))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("tokens", [1, 3, PROMPT])
def test_a_fault_in_one_kind_of_pass_and_one_layer_is_found(tokens, dtype):
    right = attention.grouped_attention

    def wrong(module, query, *args, **kwargs):
        is_hit = module.layer_idx == 1 and query.shape[2] == tokens
        return right(module, query / 2 if is_hit else query, *args, **kwargs)

    with mock.patch.object(attention, "grouped_attention", wrong), pytest.raises(SelfSpecError, match="of layer 1"):
        choose_backend(tiny.make_model().to(dtype))


@needs_kernel
@pytest.mark.parametrize("quantize", [None, "8bit", "4bit"])
def test_a_kernel_that_is_slightly_off_gives_way_with_a_notice(quantize, model_folder, caplog):
    right = CpuBackend.verify
    with mock.patch.object(CpuBackend, "verify", lambda *given, **named: 1.01 * right(*given, **named)):
        model = SelfSpecModel.from_pretrained(model_folder, device="cpu", quantize=quantize)
    assert not isinstance(runtime_of(model).backend, CpuBackend)
    assert "by 1.0% in its logits" in caplog.text


@needs_kernel
def test_a_load_under_autocast_keeps_the_kernel(model_folder):
    with torch.autocast("cpu"):
        model = SelfSpecModel.from_pretrained(model_folder, device="cpu", quantize="8bit")
    assert isinstance(runtime_of(model).backend, CpuBackend)


def test_a_router_that_tips_in_one_text_is_no_fault():
    right = checking.measure_errors
    places = iter(range(PROMPT + STEPS))

    def tipped(*arguments):
        errors = right(*arguments)
        errors[2:, next(places)] = 0.3
        return errors

    with mock.patch.object(checking, "measure_errors", tipped):
        assert choose_backend(tiny.make_model("mixtral"))


def test_a_layer_that_makes_much_of_a_last_bit_is_no_fault():
    base = tiny.make_model("qwen2", hidden_size=128)
    for projection in (base.model.layers[0].self_attn.q_proj, base.model.layers[0].self_attn.k_proj):
        projection.weight.data *= 8
    fusing = Options(backend=TapeBackend)  # which rounds otherwise, as on a GPU
    backend = choose_backend(base.bfloat16(), fusing)
    with torch.no_grad():
        assert checking.measure_errors(backend, backend.parts.sample).max() > checking.ROUNDED_TOLERANCE


@pytest.mark.real
@pytest.mark.parametrize("loading", ["bfloat16", "8bit", "4bit"])
def test_a_real_model_passes_at_its_first_text(loading):
    with mock.patch.object(checking, "measure_errors", wraps=checking.measure_errors) as measure:
        choose_backend(
            load_base("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu", **{"pack": True} | LOADINGS[loading])
        )
    assert measure.call_count == 1


def test_the_check_leaves_other_threads_alone_and_no_hook_behind():
    base, seen = tiny.make_model(), []
    with passing_inputs(base.model.layers, lambda index, hidden: seen.append(index) or hidden):
        thread = threading.Thread(target=base, kwargs=tiny.prompts(3))
        thread.start()
        thread.join()
        base(**tiny.prompts(3))
    assert seen == [0, 1, 2, 3]
    choose_backend(base)
    assert not any(part._forward_pre_hooks or part._forward_hooks for part in base.modules())


@pytest.mark.slow
def test_a_forward_that_was_compiled_is_checked_too():
    base = tiny.make_model()
    base.forward = torch.compile(base.forward, backend="eager")
    base(**tiny.prompts(PROMPT))
    assert_same(base, SelfSpecModel.from_model(base), tiny.prompts(5), "middling", max_new_tokens=4)


@needs_kernel
@pytest.mark.parametrize(("rows", "precision"), [(1, "IN_ORDER"), (41, "IN_ORDER"), (41, "UNROUNDED")])
def test_a_kernel_with_a_wrong_matmul_is_not_used(rows, precision, caplog):
    kernel = load_library()

    def linear(y, x, count, matrix, threads, own_precision):
        outcome = kernel.linear(y, x, count, matrix, threads, own_precision)
        if (count, own_precision) == (rows, getattr(ENUMS, precision)):
            ffi.cast("float *", y)[count * matrix.outputs - 1] += 0.01
        return outcome

    faulty = SimpleNamespace(**{name: getattr(kernel, name) for name in dir(kernel)} | {"linear": linear})
    with mock.patch.object(library, "build_library", return_value=faulty):
        assert load_library.__wrapped__() is None
    assert f"a matmul of {rows} rows" in caplog.text
