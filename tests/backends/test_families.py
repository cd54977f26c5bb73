import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from selfspec import SelfSpecError
from selfspec.backends.cpu.backend import CpuBackend
from selfspec.backends.cpu.kernel.library import load_library
from selfspec.model import SelfSpecModel
from selfspec.runtime.methods import METHODS
from tests import tiny
from tests.harness import always_in_4_bits, assert_same, run, scripted
from tests.shrinking import save_small, small_model


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=[] if name in ("llama", "gpt2") else pytest.mark.slow) for name in tiny.FAMILIES],
)
@pytest.mark.slow
def test_a_family_trains_and_generates(family, tmp_path):
    folder = tiny.save_model(tmp_path / "model", family, chat=family != "gpt2")
    adapter = tiny.train_adapter(folder, tmp_path / "adapter", tokens=1000)
    base = AutoModelForCausalLM.from_pretrained(folder)
    loaded = SelfSpecModel.from_pretrained(adapter, device="cpu")
    if load_library():
        assert isinstance(loaded._runtime.backend, CpuBackend)
    for model in (loaded, SelfSpecModel.from_model(base, adapter)):
        tree = {"speculation": "tree", "draft_size": 12}
        output = assert_same(base, model, tiny.prompts(3, 13), ours=tree, max_new_tokens=30, output_logits=True)
        assert output.stats.accepted > 0
        assert_same(base, model, tiny.prompts(9), "perfect", max_new_tokens=20, do_sample=True)


def test_a_draft_deeper_than_the_window(tmp_path):
    folder = tiny.save_model(tmp_path, "mistral", sliding_window=2)
    base = AutoModelForCausalLM.from_pretrained(folder)
    for model in (SelfSpecModel.from_pretrained(folder, device="cpu"), SelfSpecModel.from_model(base)):
        assert_same(base, model, tiny.prompts(9), "perfect", max_new_tokens=20, output_logits=True)


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 1e4}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        (
            "llama",
            {
                "max_position_embeddings": 24,
                "rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4},
            },
        ),
        ("phi3", {"original_max_position_embeddings": 24, "rope_parameters": LONGROPE}),
    ],
)
def test_rope_that_changes_with_the_length(family, changes, caplog, tmp_path):
    base = tiny.make_model(family, **changes)
    base.save_pretrained(tmp_path)
    for model in (
        SelfSpecModel.from_model(tiny.make_model(family, **changes)),
        SelfSpecModel.from_pretrained(tmp_path),
    ):
        for count in (15, 16, 17, 30):
            call = {"max_new_tokens": count, "min_new_tokens": count, "output_logits": True}
            assert assert_same(base, model, tiny.prompts(9), "perfect", **call).stats.accepted >= 11
        assert_same(base, model, tiny.prompts(9), "middling", max_new_tokens=30, do_sample=True)
        assert_same(base, model, tiny.prompts(9), max_new_tokens=30, return_dict_in_generate=False)
        assert_same(base, model, tiny.prompts(9), max_new_tokens=20, use_cache=False)
        for length in (23, 24, 25):
            base(**tiny.prompts(2))  # or stock's dynamic rope stays as the last long text left it
            assert_same(base, model, tiny.prompts(length), max_new_tokens=5, output_logits=True)
        batch = tiny.prompts(9, 4, 7)
        for column in (12, 26):  # where the longest row ends, whose positions go on counting
            end = int(base.generate(**batch, max_new_tokens=30)[0, column])
            for whole in (True, False):
                call = {"max_new_tokens": 30, "eos_token_id": end, "return_dict_in_generate": whole}
                assert_same(base, model, batch, "middling", **call)
    assert "more than 24 tokens" in caplog.text
    ours = model.generate(**batch, min_new_tokens=30, max_new_tokens=30, do_sample=True, return_dict_in_generate=True)
    assert ours.sequences.shape == (3, 39) and ours.stats.new_tokens == 90


def test_a_model_is_refused_by_its_layer_type(tmp_path):
    AutoConfig.for_model("llama", num_hidden_layers=2).save_pretrained(tmp_path)
    config = AutoConfig.from_pretrained(tmp_path)
    config.layer_types = ["full_attention", "indexed_attention"]
    with pytest.raises(SelfSpecError, match="indexed_attention"):
        SelfSpecModel.from_pretrained(tmp_path, config=config)


def test_a_recurrent_model_is_refused():
    config = AutoConfig.for_model("mamba", hidden_size=8, num_hidden_layers=2, vocab_size=16)
    with pytest.raises(SelfSpecError, match="roll"):
        SelfSpecModel.from_model(AutoModelForCausalLM.from_config(config))


def test_an_encoder_decoder_is_refused():
    config = AutoConfig.for_model("t5", d_model=8, d_ff=8, num_layers=1, vocab_size=16)
    with pytest.raises(SelfSpecError, match="encoder-decoder"):
        SelfSpecModel.from_model(AutoModelForSeq2SeqLM.from_config(config))


def test_a_forward_that_does_more_than_its_layers_is_refused():
    base = tiny.make_model()
    base.model.register_forward_hook(lambda module, inputs, output: output.last_hidden_state.neg_() is None or output)
    with pytest.raises(SelfSpecError, match="differs from its own forward"):
        SelfSpecModel.from_model(base)


def test_dropout_is_named_as_the_cause():
    with pytest.raises(SelfSpecError, match=r"model\.eval\(\)"):
        SelfSpecModel.from_model(tiny.make_model("gpt2").train())


PHI_4_MINI = {**LONGROPE, "partial_rotary_factor": 0.5, "short_factor": [1.0, 1.5], "long_factor": [4.0] * 2}


@pytest.mark.skipif(not load_library(), reason="no kernel")
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("phi3", {"rope_parameters": PHI_4_MINI, "original_max_position_embeddings": 48, "intermediate_size": 50}),
        ("smollm3", {"no_rope_layers": [1, 0, 1, 0]}),
        ("gemma3_text", {"head_dim": 16}),
        ("gemma3_text", {"final_logit_softcapping": 2.0}),
        ("granite", {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 2.0}),
    ],
)
def test_a_family_runs_wholly_in_the_kernel(family, changes, tmp_path):
    base = save_small(tmp_path, family, torch.bfloat16, **changes)
    model = SelfSpecModel.from_pretrained(tmp_path, device="cpu", low_bit_draft=True)
    assert isinstance(model._runtime.backend, CpuBackend)
    model.base(tiny.prompts(60)["input_ids"])  # which leaves Phi's rope at its long frequencies
    assert_same(base, model, tiny.prompts(3, 36), "middling", max_new_tokens=12, output_logits=True)
    with always_in_4_bits():
        assert assert_same(base, model, tiny.prompts(9), max_new_tokens=12).stats.accepted


NAMED = "qwen3_5 qwen3_next qwen3_moe gemma2 gemma4 granitemoehybrid lfm2 gpt_oss olmo2 gpt2"
OTHERS = "qwen3_5_moe mixtral olmo3 cohere gptj gpt_neox falcon_h1 nemotron_h glm4_moe mimo_v2_flash apertus beam"


@pytest.mark.skipif(not load_library(), reason="no kernel")
@pytest.mark.parametrize(
    "family", [*NAMED.split(), *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS.split())]
)
@pytest.mark.parametrize("quantize", [None, pytest.param("4bit", marks=pytest.mark.slow)])
def test_a_token_of_any_family_has_the_same_bits_in_any_tree(family, quantize, tmp_path, caplog):
    base = save_small(tmp_path, family, torch.bfloat16)
    model = SelfSpecModel.from_pretrained(tmp_path, device="cpu", quantize=quantize, remember=False)
    assert isinstance(model._runtime.backend, CpuBackend) and "which is slower" not in caplog.text
    inputs, call = tiny.prompts(19), {"max_new_tokens": 14, "min_new_tokens": 14, "output_logits": True}
    plain = run(model, inputs, speculation="off", **call)[0]
    with scripted("middling", plain.sequences, inputs["attention_mask"]):
        drafted = [run(model, inputs, **call)[0]]
    if not quantize:
        with always_in_4_bits():
            drafted.append(assert_same(base, model, inputs, **call))
    assert drafted[0].stats.accepted
    for output in drafted:
        assert torch.equal(torch.cat(output.logits), torch.cat(plain.logits))


@pytest.mark.skipif(not load_library(), reason="no kernel")
@pytest.mark.parametrize(
    ("family", "part"),
    [("deepseek_v3", "DeepseekV3Attention computes with the keys"), ("jamba", "JambaMambaMixer decays each channel")],
)
def test_a_part_that_is_not_understood_is_named(family, part, tmp_path, caplog):
    base = save_small(tmp_path, family)
    model = SelfSpecModel.from_pretrained(tmp_path, device="cpu")
    assert_same(base, model, tiny.prompts(9), "middling", max_new_tokens=6, output_logits=True)
    assert caplog.text.count(part) == 1


@pytest.mark.parametrize("family", ["gpt2", "gptj"])
def test_a_table_of_positions_serves_to_its_end(family, tmp_path):
    base = save_small(tmp_path, family, n_positions=24)
    model = SelfSpecModel.from_pretrained(tmp_path, device="cpu")
    assert_same(base, model, tiny.prompts(9), "perfect", max_new_tokens=15, min_new_tokens=15)
    with pytest.raises(SelfSpecError, match="outgrown the model's 24 positions"):
        model.generate(**tiny.prompts(9), max_new_tokens=20, min_new_tokens=20)


def test_layers_get_all_that_the_models_forward_gives_them():
    base = small_model("beam")  # which scales its queries by their position
    assert_same(base, SelfSpecModel.from_model(base), tiny.prompts(400), max_new_tokens=2, output_logits=True)


def test_a_model_whose_norms_have_no_weights(tmp_path):
    base = save_small(tmp_path, "olmo")
    assert_same(base, SelfSpecModel.from_pretrained(tmp_path, device="cpu"), tiny.prompts(5), max_new_tokens=3)


def test_a_window_that_only_stocks_cache_knows(caplog):
    base = tiny.make_model("llama", sliding_window=6)
    model = SelfSpecModel.from_model(base)
    assert assert_same(base, model, tiny.prompts(5), "perfect", max_new_tokens=9, output_logits=True).stats.accepted
    assert_same(base, model, tiny.prompts(9), max_new_tokens=3, output_logits=True)
    assert "sliding_window of 6" in caplog.text


@pytest.mark.slow
def test_every_method_waits_where_the_rope_changes(tmp_path):
    changes = {"original_max_position_embeddings": 128, "rope_parameters": dict(LONGROPE)}
    folder = tiny.save_model(tmp_path / "model", "phi3", **changes)
    model = SelfSpecModel.from_pretrained(tiny.train_adapter(folder, tmp_path / "head"), device="cpu")
    base, call = AutoModelForCausalLM.from_pretrained(folder), {"max_new_tokens": 24, "min_new_tokens": 24}
    for method in ("auto", "tree"):
        assert_same(base, model, tiny.prompts(115, 110), ours={"speculation": method}, output_logits=True, **call)
    for method in METHODS:
        sampled = {"do_sample": True, "return_dict_in_generate": True, "output_logits": True, "speculation": method}
        output = model.generate(**(inputs := tiny.prompts(115, 115)), **sampled, **call)
        assert output.sequences.shape[1] == inputs["input_ids"].shape[1] + 24
        for end in (127, 128, 129, 138):
            expected = base(output.sequences[:, :end]).logits[:, -1]
            torch.testing.assert_close(output.logits[end - 115], expected, atol=2e-4, rtol=1e-3)
