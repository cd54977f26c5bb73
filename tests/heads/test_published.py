"""Heads in others' layouts draft what their own programs would, on every backend, or are refused by name."""

import copy
import json
import logging
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from selfspec import SelfSpecError
from selfspec.adapter import audition
from selfspec.decoding.tree import Tree
from selfspec.drafting.costs import Plan
from selfspec.export.head import export_head
from selfspec.heads.base import HeadSpec
from selfspec.model import SelfSpecModel, runtime_of
from tests import replay, tiny
from tests.conftest import STEADY_COSTS
from tests.harness import always_in_4_bits, assert_same
from tests.heads.published import (
    DRAFTED,
    LAYER,
    Assistant,
    Block,
    Eagle3,
    any_head_passes,
    nested,
    own_vocabulary,
    write,
)
from tests.shrinking import save_small

TEXT = tiny.prompts(21)["input_ids"][0].tolist()
DRAFTS = [11, 200, 35]
LLAMA = LAYER | {"model_type": "llama", "num_hidden_layers": 1, "rope_theta": 5e4}
QWEN = LAYER | {"model_type": "qwen3", "num_hidden_layers": 2, "rope_theta": 1e4}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
SLIDING = {"layer_types": ["sliding_attention"] * 2, "sliding_window": 6, "use_sliding_window": True}
FLAT = {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": len(DRAFTED)}
ALL = torch.arange(tiny.VOCABULARY)


def specforge(base, layer=LLAMA, taps=(1, 2, 3), **settings):
    head = Eagle3(layer, taps)
    return head, layer | FLAT | settings, head.tensors("midlayer.")


def speculators_eagle3(base, layer=LLAMA, taps=(0, 3), **options):
    head = Eagle3(layer, taps, **options)
    sizes = {"eagle_aux_hidden_state_layer_ids": taps, "draft_vocab_size": len(DRAFTED)}
    table = {"embed_tokens.weight": base.get_input_embeddings().weight}
    return head, nested("Eagle3Speculator", layer, **sizes, **options), head.tensors() | table


def z_lab(base, sight=(None, False), **settings):
    head = Block(QWEN, [1, 3], first_guess=1, sight=sight)
    own = {"block_size": 5, "dflash_config": {"target_layer_ids": [0, 2], "mask_token_id": 7}}
    return head, QWEN | own | {"architectures": ["DFlashDraftModel"]} | settings, head.tensors()


def deepspec(base):
    head = Block(QWEN, [0, 2, 3], first_guess=0, rank=8, tokens=ALL)
    own = {"block_size": 5, "target_layer_ids": [-1, 1, 2], "mask_token_id": 7, "markov_rank": 8}
    own |= {"architectures": ["Qwen3DSparkModel"], "markov_head_type": "vanilla", "enable_confidence_head": True}
    return head, QWEN | own, head.tensors() | {"embed_tokens.weight": base.get_input_embeddings().weight}


def speculators_block(base, kind, layer=QWEN, sight=(None, False), **settings):
    rank = 8 if kind == "DSpark" else 0
    first_guess = 0 if settings.get("sample_from_anchor", bool(rank)) else 1
    head = Block(layer, [1, 2], first_guess, rank, DRAFTED, sight)
    own = {"block_size": 5, "aux_hidden_state_layer_ids": [1, 2], "mask_token_id": 7, "markov_rank": rank}
    return head, nested(f"{kind}DraftModel", layer, draft_vocab_size=len(DRAFTED), **own, **settings), head.tensors()


LAYOUTS = {
    "SpecForge": specforge,
    "SpecForge, SGLang's taps": lambda base: specforge(
        base, taps=(1, 3), eagle_config={"eagle_aux_hidden_state_layer_ids": [0, 2], "use_aux_hidden_state": True}
    ),
    "AngelSlim, scaled rope": lambda base: specforge(
        base, LLAMA | {"rope_scaling": YARN, "attention_bias": True}, architectures=["Eagle3LlamaForCausalLM"]
    ),
    "speculators": lambda base: speculators_eagle3(base, norm_before_residual=True),
    "speculators, norm_before_fc": lambda base: speculators_eagle3(base, norm_before_fc=True),
    "speculators, EAGLE-3.1 of Qwen3": lambda base: speculators_eagle3(
        base, QWEN | {"num_hidden_layers": 1}, (0, 1, 2, 3), fc_norm=True, norm_output=True
    ),
    "z-lab": z_lab,
    "z-lab, causal": lambda base: z_lab(base, (None, True), is_causal=True),
    "DeepSpec": deepspec,
    "speculators' DFlash": lambda base: speculators_block(base, "DFlash"),
    "speculators' DFlash, sliding": lambda base: speculators_block(base, "DFlash", QWEN | SLIDING, (6, True)),
    "speculators' DSpark": lambda base: speculators_block(base, "DSpark"),
    "speculators' DSpark, sliding both ways": lambda base: speculators_block(
        base, "DSpark", QWEN | SLIDING, (6, False), sliding_window_non_causal=True, sample_from_anchor=False
    ),
}
KINDS = ["SpecForge", "z-lab", "speculators' DSpark"]


def load(model_folder, head, **arguments):
    with any_head_passes():
        return SelfSpecModel.from_pretrained(model_folder, head, device="cpu", remember=False, **arguments)


def saved(layout, base, folder):
    head, config, tensors = LAYOUTS[layout](base)
    return head, write(folder, config, tensors)


@pytest.fixture
def unrounded(monkeypatch):
    """In 8 bits, a tiny head's rounding would hide a mistake. Only its LM head is still rounded, to bfloat16."""
    for module in ("packing", "readout"):
        monkeypatch.setattr(f"selfspec.backends.cpu.{module}.draft_bits", lambda *arguments: None)


def drafted_logits(model):
    """Returns the head's logits along a chain of drafts, and their tokens."""
    runtime = runtime_of(model)
    backend, heads = runtime.backend, runtime.loader.load([0])
    assert bool(heads.fused) == backend.traits.traces
    cache, found = backend.new_cache(1, 8, heads.taps), []
    with backend.autograd_off():
        backend.prefill([TEXT[:-1]], [0], cache)
        cache.reserve([len(TEXT) - 1], 1 + len(DRAFTS))
        if heads.has_entries:
            heads.catch_up(cache, len(TEXT) - 1)
        for count in range(1 + len(DRAFTS)):
            chain = Tree.of_chain(torch.tensor([TEXT[-1:] + DRAFTS[:count]]))
            found.append(heads.logits(chain, cache, count, 0)[0][0, 0])
    return torch.stack(found), heads.vocabulary.tokens


def assert_drafts_as(model, head, base, pack):
    logits, tokens = drafted_logits(model)
    with torch.no_grad():
        expected = head.logits(base, TEXT, DRAFTS)
    assert torch.equal(tokens, head.tokens)
    spread = float(expected[expected.isfinite()].std())
    torch.testing.assert_close(logits, expected, rtol=0, atol=spread * (0.02 if pack else 1e-4))


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_logits_are_those_of_transformers_own_layers(layout, pack, model_folder, base, tmp_path, unrounded):
    head, folder = saved(layout, base, tmp_path)
    assert_drafts_as(load(model_folder, folder, pack=pack), head, base, pack)


@pytest.mark.parametrize("layout", ["z-lab", "speculators' DSpark"])
def test_on_a_gpus_path_a_block_meets_the_lm_head_once(layout, base, tmp_path):
    head, folder = saved(layout, base, tmp_path)
    with any_head_passes():
        model = replay.wrap(base, folder)
    vocabulary = runtime_of(model).loader.load([0]).vocabulary
    with mock.patch.object(vocabulary, "logits", wraps=vocabulary.logits) as logits:
        assert_drafts_as(model, head, base, pack=False)
    assert logits.call_count == 1


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma")
    return folder, save_small(folder, "gemma4_text", num_hidden_layers=4, num_kv_shared_layers=2, **tiny.MIXED)


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("has_clusters", [False, True])
def test_gemmas_assistant_drafts_as_transformers_own_class(gemma, has_clusters, pack, tmp_path, unrounded):
    folder, base = gemma
    head = Assistant(base, has_clusters)
    head.stock.save_pretrained(tmp_path)
    model = load(folder, tmp_path, pack=pack)
    assert_drafts_as(model, head, base, pack)
    assert assert_same(base, model, tiny.prompts(12, 5), ours={"speculation": "tree"}, max_new_tokens=12).stats.drafted


@pytest.mark.parametrize("layout", KINDS)
def test_every_round_drafts_as_if_it_were_the_first(layout, model_folder, base, tmp_path):
    """The head's own entries must keep up with the text, or it would only guess worse."""
    head, folder = saved(layout, base, tmp_path)
    model = load(model_folder, folder, pack=False)
    heads, seen = runtime_of(model).loader.load([0]), []
    logits = heads.logits

    def watched(tree, cache, start, redo):
        found = logits(tree, cache, start, redo)
        seen.extend([(int(cache.lengths), found[0][0, 0])] if not start else [])
        return found

    with mock.patch.object(heads, "logits", watched):
        text = model.generate(torch.tensor([TEXT]), max_new_tokens=12, speculation="tree", draft_size=40)[0].tolist()
    assert len(seen) > 3
    for length, found in seen:
        with torch.no_grad():
            torch.testing.assert_close(found, head.logits(base, text[: length + 1], [])[0], atol=1e-3, rtol=0)


@pytest.mark.parametrize("route", ["kernel", "4-bit copy", "eager", "graphs"])
@pytest.mark.parametrize("layout", KINDS)
def test_the_text_is_stocks(layout, route, model_folder, base, tmp_path):
    folder = saved(layout, base, tmp_path)[1]
    if route == "graphs":
        with any_head_passes():
            model = replay.wrap(base, folder)
    else:
        model = load(model_folder, folder, pack=route != "eager", low_bit_draft=route == "4-bit copy" or None)
    with always_in_4_bits():
        for method in ("auto", "tree"):
            for settings in ({}, {"do_sample": True}):
                inputs = tiny.prompts(9) if settings else tiny.prompts(14, 3)
                assert_same(base, model, inputs, ours={"speculation": method}, max_new_tokens=14, **settings)
    sampled = model.generate(**tiny.prompts(9), max_new_tokens=8, do_sample=True, speculation="speculative")
    assert sampled.shape[1] > 9


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("layout", KINDS)
def test_a_hybrid_takes_them_whatever_its_own_keys(layout, pack, tmp_path, unrounded):
    base = save_small(tmp_path, "qwen3_next", hidden_size=LAYER["hidden_size"], linear_value_head_dim=64, head_dim=8)
    head, folder = saved(layout, base, tmp_path / "head")
    model = load(tmp_path, folder, pack=pack)
    assert_drafts_as(model, head, base, pack)
    assert assert_same(base, model, tiny.prompts(12), ours={"speculation": "tree"}, max_new_tokens=12).stats.drafted


def test_the_planner_pays_for_a_block_once_in_a_draft():
    costs = STEADY_COSTS.model_copy(update={"block": 0.5})
    plans = [Plan(levels, 1, 4) for levels in (0, 1, 4)]
    assert [costs.round(plan, 0) - STEADY_COSTS.round(plan, 0) for plan in plans] == pytest.approx([0, 0.5, 0.5])


@pytest.fixture(scope="module")
def eagle3_folder(model_folder, tmp_path_factory):
    """It learns for long enough to beat chance."""
    settings = {"head": "eagle3", "rank": None, "vocabulary": 100}
    return tiny.train_adapter(model_folder, tmp_path_factory.mktemp("trained"), tokens=6000, **settings)


@pytest.fixture(scope="module")
def exported(eagle3_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported") / "head"
    export_head(folder, "eagle3", str(eagle3_folder), None)
    return folder


def test_our_own_export_drafts_as_its_adapter_does(exported, eagle3_folder, model_folder):
    ours, slots = drafted_logits(load(eagle3_folder, None, pack=False))
    theirs, tokens = drafted_logits(load(model_folder, exported, pack=False))
    offered = ours[0].isfinite()
    assert offered.sum() == 100
    by_token = torch.full((len(ours), tiny.VOCABULARY), torch.nan).index_copy_(1, tokens, theirs)
    torch.testing.assert_close(by_token[:, slots[offered]], ours[:, offered], atol=0.02 * float(theirs.std()), rtol=0)


def test_a_head_that_guesses_by_chance_is_refused(model_folder, base, monkeypatch, tmp_path):
    monkeypatch.setenv("SELFSPEC_CACHE", str(tmp_path / "cache"))
    with pytest.raises(SelfSpecError, match=r"no better than chance.*another model"):
        SelfSpecModel.from_pretrained(model_folder, saved("z-lab", base, tmp_path)[1], device="cpu")


def test_a_good_head_is_scored_once(exported, model_folder, monkeypatch, tmp_path):
    monkeypatch.setenv("SELFSPEC_CACHE", str(tmp_path))
    with mock.patch.object(audition, "_guess_along", wraps=audition._guess_along) as scoring:
        first, second = (SelfSpecModel.from_pretrained(model_folder, exported, pack=False) for _ in range(2))
        third = copy.deepcopy(first)
    assert scoring.call_count == 1
    assert runtime_of(first).heads.specs == runtime_of(second).heads.specs == runtime_of(third).heads.specs
    assert runtime_of(first).heads.specs[0].agreement > 0.05


def test_stored_scores_still_open():
    path = Path(__file__).parents[1] / "adapter" / "stored" / "scores-1.json"
    spec = audition.read_scores(path, HeadSpec())
    assert spec.model_dump(include=audition.SCORES) == json.loads(path.read_bytes())["scores"]


@pytest.mark.parametrize(
    ("layout", "settings", "tensors", "cause"),
    [
        ("SpecForge", {"architectures": ["MedusaModel"]}, {}, "architecture, MedusaModel"),
        ("SpecForge", {"parallel_drafting": True}, {}, "setting parallel_drafting"),
        ("SpecForge", {"eagle_config": {"parallel_draft_step": 4}}, {}, "setting parallel_draft_step"),
        ("SpecForge", {"num_hidden_layers": 2}, {}, "num_hidden_layers is 2"),
        ("SpecForge", {"hidden_size": 64}, {}, "hidden_size is 64, and the model's width is 32"),
        ("SpecForge", {"hidden_act": "gelu"}, {}, "hidden_act is 'gelu'"),
        ("SpecForge", {"rope_scaling": {"type": "dynamic"}}, {}, "rope_type is 'dynamic'"),
        ("SpecForge", {"eagle_aux_hidden_state_layer_ids": [1, 2, 9]}, {}, "layer 9, and the model has 4"),
        ("SpecForge", {"intermediate_size": None}, {}, "lacks intermediate_size"),
        ("SpecForge", {"intermediate_size": "wide"}, {}, "damaged .intermediate_size"),
        ("SpecForge", {"num_attention_heads": 0, "head_dim": None}, {}, "num_attention_heads is 0"),
        ("SpecForge", {}, {"d2t": None}, "no d2t"),
        ("SpecForge", {}, own_vocabulary(DRAFTED) | {"d2t": DRAFTED + 200}, "tokens outside the model's 260"),
        ("SpecForge", {}, {"lm_head.weight": None}, "no lm_head"),
        ("SpecForge", {}, {"norm.weight": None}, "tensor norm.weight has shape None"),
        ("SpecForge", {}, {"gate.weight": torch.ones(3)}, "tensor gate.weight"),
        ("speculators", {}, {"embed_tokens.weight": torch.ones(260, 32)}, "embed_tokens are not the model's"),
        ("z-lab", {"dflash_config": {"target_layer_ids": [0, 2]}}, {}, "lacks mask_token_id"),
        ("z-lab", {"dflash_config": 5}, {}, "dflash_config is not a group"),
        ("z-lab", {"output_multiplier": 0.5}, {}, "setting output_multiplier"),
        ("z-lab", {"block_size": 10**6}, {}, "block"),
        (
            "z-lab",
            {"num_hidden_layers": 10**9},
            {},
            "num_hidden_layers is 1000000000, not a whole number from 1 to 32",
        ),
        ("z-lab", {"num_hidden_layers": "2"}, {}, "num_hidden_layers is '2'"),
        ("DeepSpec", {"markov_head_type": "rnn"}, {}, "markov_head_type is 'rnn'"),
        ("DeepSpec", {"mask_token_id": 999}, {}, "mask_token_id lies outside"),
    ],
)
def test_what_is_not_known_is_refused_by_name(layout, settings, tensors, cause, base, tmp_path):
    _, config, own = LAYOUTS[layout](base)
    kept = {name: tensor for name, tensor in (own | tensors).items() if tensor is not None}
    with pytest.raises(SelfSpecError, match=cause):
        SelfSpecModel.from_model(base, write(tmp_path, config | settings, kept))


def test_a_config_may_have_a_byte_order_mark_and_a_broken_one_is_named(base, model_folder, tmp_path):
    head, folder = saved("z-lab", base, tmp_path)
    config = (folder / "config.json").read_text()
    (folder / "config.json").write_text(config, "utf-8-sig")
    assert_drafts_as(load(model_folder, folder, pack=False), head, base, pack=False)
    (folder / "config.json").write_text(config[:-1] + ",}")
    with pytest.raises(SelfSpecError, match=r"config\.json cannot be read .*line 1"):
        load(model_folder, folder)


def test_no_pickle_is_opened(base, tmp_path):
    folder = saved("SpecForge", base, tmp_path)[1]
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(SelfSpecError, match="opens no pickle"):
        SelfSpecModel.from_model(base, folder)


def test_commands_that_cannot_take_one_say_so(cli, exported, model_folder, tmp_path):
    assert "Name its model too" in cli("generate", "Hi", "--model", exported)[2]
    assert (
        "fit it to a model first" in cli("export", tmp_path / "out", "--model", model_folder, "--adapter", exported)[2]
    )
    with pytest.raises(SelfSpecError, match="published already"):
        load(model_folder, exported).save_pretrained(tmp_path / "saved")


def test_the_notice_of_no_head_names_a_published_one(tmp_path, caplog):
    with caplog.at_level(logging.WARNING):
        SelfSpecModel.from_pretrained(tiny.save_model(tmp_path / "Qwen3-4B"), device="cpu")
    assert "--adapter deepseek-ai/dspark_qwen3_4b_block7" in caplog.text
