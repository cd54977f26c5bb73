"""Tiny checkpoints with an MTP head, in the layouts of the real ones."""

import copy
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import modeling_layers

from selfspec import SelfSpecError
from selfspec.decoding.tree import Tree
from selfspec.export.model import export_model
from selfspec.heads.whole_vocabulary import WholeVocabulary
from selfspec.model import SelfSpecModel
from tests import tiny
from tests.harness import always_in_4_bits, assert_same
from tests.shrinking import LAYERS, save_small, small_model

QWEN = ["mtp.layers.0.", "mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"]
DEEPSEEK = [f"model.layers.{LAYERS}.{name}" for name in ("", "eh_proj", "enorm", "hnorm", "shared_head.norm")]


def save_with_head(folder, family, change=None, **settings):
    """The head's layer is the last attention layer of another random model, as transformers stores it."""
    base = save_small(folder, family, **settings)
    layer, fuse, *norms = QWEN if family.startswith("qwen") else DEEPSEEK
    small_model(family, seed=1).save_pretrained(folder / "donor")
    donor, mark = load_file(folder / "donor/model.safetensors"), f".layers.{LAYERS - 1}."
    head = {
        layer + name.split(mark)[1]: tensor for name, tensor in donor.items() if mark in name and "visual" not in name
    }
    head |= {f"{fuse}.weight": 0.15 * torch.randn(32, 64), **{f"{name}.weight": torch.rand(32) for name in norms}}
    if change:
        change(head)
    save_file(load_file(folder / "model.safetensors") | head, folder / "model.safetensors", {"format": "pt"})
    return base


def reference(base):
    """transformers knows the head only under the real models' numbers of layers, and not at all for Qwen."""
    base, config = copy.deepcopy(base), {"num_mtp_layers": 1}
    if is_qwen := base.config.model_type.startswith("qwen"):
        config["mtp_layer_types"] = ["full_attention"]
    base._keys_to_ignore_on_load_unexpected = [r"^mtp.*" if is_qwen else rf"model\.layers\.{LAYERS}.*"]
    base.config.update(config)
    return modeling_layers.MtpModel.from_pretrained(base).eval()


@torch.no_grad()
@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next", "deepseek_v3", "glm4_moe"])
def test_the_heads_logits_are_those_of_transformers_own(family, tmp_path):
    base, text = save_with_head(tmp_path, family), tiny.prompts(8)["input_ids"]
    runtime = SelfSpecModel.from_model(base)._runtime
    backend, heads = runtime.backend, runtime.loader.load([0])
    cache, tree = backend.new_cache(1, 16, heads.taps), Tree.of_chain(text[:, 6:])
    backend.prefill([text[0, :6].tolist()], [0], cache)
    cache.reserve([6], 2)
    heads.catch_up(cache, 6)
    levels = heads.logits(Tree.of_root(text[:, 6:7]), cache, 0, 0) + heads.logits(tree, cache, 1, 0)

    theirs, states = reference(base), base.model(text[:, :6]).last_hidden_state
    for end, logits in enumerate(levels, 7):  # the second level reads the head's own output
        output = theirs.forward_layer(0, states, torch.arange(1, end)[None], None, input_ids=text[:, 1:end])[:, -1:]
        torch.testing.assert_close(logits[..., : tiny.VOCABULARY], base.lm_head(output), atol=1e-4, rtol=1e-3)
        states = torch.cat([states, output], 1)


@pytest.mark.parametrize("family", ["qwen3_5", pytest.param("qwen3_5_moe", marks=pytest.mark.slow), "glm4_moe"])
def test_a_checkpoints_own_head_drafts_with_no_training(family, tmp_path, caplog):
    base = save_with_head(tmp_path, family)
    model = SelfSpecModel.from_pretrained(tmp_path, device="cpu", low_bit_draft=True)
    assert "no exit head" not in caplog.text
    tree = {"speculation": "tree", "draft_size": 100, "draft_length": 2}
    assert assert_same(
        base, model, tiny.prompts(3, 9), ours=tree, max_new_tokens=12, output_logits=True
    ).stats.accepted
    with always_in_4_bits():
        assert_same(base, model, tiny.prompts(5), max_new_tokens=8)
    with pytest.raises(SelfSpecError, match="no adapter to save"):
        model.save_pretrained(tmp_path / "adapter")
    with pytest.raises(SelfSpecError, match="MTP head"):
        model.generate(**tiny.prompts(5), speculation="spectr-gbv", max_new_tokens=2)


def test_an_untrained_head_chooses_tokens_with_high_ids(tmp_path):
    """Where Qwen has Chinese."""
    base = save_with_head(tmp_path, "glm4_moe")
    base.resize_token_embeddings(40_000, mean_resizing=False)
    base.lm_head.weight.data[:39_990] = 0
    heads = SelfSpecModel.from_model(base)._runtime.loader.load([0])
    logits = heads.vocabulary.logits(base.lm_head.weight[None, -1:].detach())
    assert heads.vocabulary.likeliest(logits, 1.0, 1)[1].item() >= 39_990


def test_a_large_vocabulary_is_read_whole_once_the_text_leaves_the_low_ids(tmp_path):
    base = save_small(tmp_path, "qwen3_5_text", vocab_size=70_000)
    vocabulary = WholeVocabulary(SelfSpecModel.from_pretrained(tmp_path, device="cpu")._runtime.backend.parts)
    state, english, chinese = torch.randn(1, 1, 32), mock.Mock(), mock.Mock()

    def offered(call, tokens=()):
        vocabulary.serve(call)
        vocabulary.admit(tokens)
        logits = vocabulary.logits(state)
        torch.testing.assert_close(
            logits[logits.isfinite()], base.lm_head(state)[logits.isfinite()], atol=1e-4, rtol=0
        )
        return set(logits[0, 0].isfinite().nonzero()[:, 0].tolist())

    few = offered(english, [*range(100), 50_000])
    assert {0, 32_767, 50_000, 69_999} <= few
    assert 60_000 not in few or not vocabulary.weights.can_narrow
    assert len(offered(chinese, [1, 2, 40_000])) == 70_000
    assert offered(english) == few


def test_an_export_keeps_the_head(tmp_path):
    save_with_head(tmp_path / "model", "glm4_moe")
    export_model(tmp_path / "exported", str(tmp_path / "model"), None)
    runtime = SelfSpecModel.from_pretrained(tmp_path / "exported", device="cpu")._runtime
    assert runtime.adapter is None and runtime.heads.specs[0].kind == "mtp"


def test_a_fine_tune_that_has_lost_its_head(tmp_path, caplog):
    assert save_small(tmp_path, "glm4_moe").config.num_nextn_predict_layers
    assert SelfSpecModel.from_pretrained(tmp_path, device="cpu")._runtime.heads is None
    assert "no exit head" in caplog.text


@pytest.mark.parametrize("lost", ["mtp.norm.weight", "mtp.layers.0.mlp.up_proj.weight"])
def test_an_incomplete_head_is_left_out_with_a_notice(lost, tmp_path, caplog):
    save_with_head(tmp_path, "qwen3_5_text", lambda head: head.pop(lost))
    assert SelfSpecModel.from_pretrained(tmp_path, device="cpu")._runtime.heads is None
    assert "MTP head" in caplog.text


def test_a_head_in_fp8_is_scaled_back(tmp_path):
    def quantise(head):
        head["mtp.fc.weight"] = torch.ones(32, 64).to(torch.float8_e4m3fn)
        head["mtp.fc.weight_scale_inv"] = torch.tensor([[0.25]])

    base = save_with_head(tmp_path, "qwen3_5_text", quantise)
    assert SelfSpecModel.from_model(base)._runtime.loader.load([0]).heads[0].module.fuse.weight.eq(0.25).all()
