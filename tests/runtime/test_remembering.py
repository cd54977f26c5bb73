"""What earlier calls left makes later ones quicker, and never changes them."""

import copy
import pickle
import random
from unittest import mock

import pytest
import torch
from peft import LoraConfig
from transformers import DynamicCache

from selfspec import SelfSpecError
from selfspec.hf.parts import cache_keyword
from selfspec.model import SelfSpecModel
from selfspec.runtime.runtime import Runtime
from selfspec.runtime.stores import BlockTrie
from tests import replay, tiny
from tests.harness import DRAFTERS, assert_same

PROMPT = tiny.prompts(150)["input_ids"][0].tolist()


def batch(*texts):
    width = max(map(len, texts))
    ids = torch.tensor([[tiny.PAD] * (width - len(text)) + text for text in texts])
    return {"input_ids": ids, "attention_mask": torch.arange(width) >= width - torch.tensor([[len(t)] for t in texts])}


def ask(model, text=PROMPT, **arguments):
    return model.generate(**batch(text), **{"max_new_tokens": 4, "return_dict_in_generate": True} | arguments)


def graphed(folder, family):
    model = replay.wrap(tiny.make_model(family))
    model._runtime = Runtime.open(model.base, None, model._runtime.options, remember=True)
    return model


WAYS = {
    "packed": lambda folder, family: SelfSpecModel.from_pretrained(folder, device="cpu", remember=True),
    "unpacked": lambda folder, family: SelfSpecModel.from_pretrained(folder, device="cpu", pack=False, remember=True),
    "graphed": graphed,
}


@pytest.fixture
def model(model_folder):
    return SelfSpecModel.from_pretrained(model_folder, device="cpu", remember=True)


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3", "gpt2"])
def test_any_sequence_of_related_prompts_equals_stock(family, way, tmp_path):
    rng = random.Random(family + way)
    stock = tiny.make_model(family)
    model = WAYS[way](tiny.save_model(tmp_path, family), family)
    texts = [PROMPT[:70]]
    cached = 0
    for _ in range(7):
        starts = [rng.choice(texts)[: rng.choice([999, rng.randint(1, 90)])] for _ in range(rng.choice([1, 1, 3]))]
        inputs = batch(*(start + rng.sample(range(256), rng.choice([0, 1, 9])) for start in starts))
        arguments = {"do_sample": len(starts) == 1 and rng.random() < 0.5, "eos_token_id": list(range(0, 256, 9))}
        arguments |= {"return_dict_in_generate": True, "output_logits": True}
        if rng.random() < 0.3:  # then rows that end early leave the cache
            arguments |= {"return_dict_in_generate": False, "output_logits": False}
        output = assert_same(stock, model, inputs, rng.choice([None, *DRAFTERS]), max_new_tokens=8, **arguments)
        texts += [row[row != tiny.PAD].tolist() for row in getattr(output, "sequences", output)]
        cached += output.stats.cached_tokens if hasattr(output, "stats") else 0
    assert cached


def test_only_what_is_new_is_read_and_an_answer_counts_as_read(model):
    first = ask(model, max_new_tokens=20, min_new_tokens=20)
    assert first.stats.cached_tokens == 0
    assert ask(model, [*PROMPT[:135], 259, 2, 3]).stats.cached_tokens == 135
    assert ask(model, [*first.sequences[0].tolist(), 1, 2]).stats.cached_tokens == 169


@pytest.mark.parametrize("speculation", ["tree", "specinfer"])
def test_a_head_drafts_as_well_after_a_reused_prefix(adapter_folder, speculation):
    def stats(model):
        torch.manual_seed(0)
        return ask(model, speculation=speculation, max_new_tokens=40, do_sample=speculation != "tree").stats

    model = SelfSpecModel.from_pretrained(adapter_folder, device="cpu", remember=True)
    cold = stats(model)
    model.forget()
    ask(model, PROMPT[:100], speculation="off")
    ask(model, [*PROMPT[:140], 259], speculation=speculation)
    warm = stats(model)
    assert (warm.cached_tokens, warm.rounds, warm.accepted) == (140, cold.rounds, cold.accepted) and cold.accepted


@pytest.mark.parametrize("pack", [True, False])
def test_in_16_bits_a_repeat_starts_from_the_same_bits(model_folder, pack):
    model = SelfSpecModel.from_pretrained(model_folder, device="cpu", dtype=torch.bfloat16, pack=pack, remember=True)
    first, second = (ask(model, output_logits=True, speculation="off") for _ in range(2))
    assert second.stats.cached_tokens == len(PROMPT)
    assert torch.equal(torch.cat(first.logits), torch.cat(second.logits))


@pytest.mark.parametrize("with_head", [True, False])
def test_a_repeat_is_drafted_from_its_last_answer(model_folder, adapter_folder, with_head):
    model = SelfSpecModel.from_pretrained(adapter_folder if with_head else model_folder, device="cpu", remember=True)
    call = {"inputs": tiny.prompts(9), "max_new_tokens": 60, "min_new_tokens": 60, "do_sample": True}
    paces = [assert_same(tiny.make_model(), model, **call).stats.tokens_per_round for _ in range(2)]
    assert paces[0] < 4 and paces[1] >= 5


@pytest.mark.parametrize(
    ("how", "remember", "prompts", "answers"),
    [
        ("from_pretrained", {}, False, False),
        ("from_pretrained", {"remember": True}, True, True),
        ("from_pretrained", {"remember": False}, False, False),
        ("from_model", {}, False, False),
        ("from_model", {"remember": True}, True, True),
        ("from_model", {"remember": False}, False, False),
    ],
)
def test_what_each_way_of_loading_keeps(model_folder, how, remember, prompts, answers):
    def kept(model):
        torch.manual_seed(0)
        stats = ask(model, max_new_tokens=30, min_new_tokens=30, do_sample=True).stats
        return bool(stats.cached_tokens), stats.tokens_per_round > 3

    model = getattr(SelfSpecModel, how)(tiny.make_model() if how == "from_model" else model_folder, **remember)
    assert [kept(model), kept(model)] == [(False, False), (prompts, answers)]
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert [kept(other), kept(other)] == [(False, False), (prompts, answers)]
    model.forget()
    assert kept(model) == (False, False)


@torch.no_grad()
def nudge_one_weight(base):
    base.model.layers[0].mlp.down_proj.weight[1, 2] += 3


CHANGES = {
    "a LoRA": lambda base: base.add_adapter(LoraConfig(target_modules="all-linear", init_lora_weights=False)),
    "one value of a norm": lambda base: base.model.layers[0].input_layernorm.weight.data[7].neg_(),
    "a matrix's data": lambda base: base.model.layers[0].mlp.up_proj.weight.data.mul_(2),
    "one weight": nudge_one_weight,
    "rotary frequencies": lambda base: base.model.rotary_emb.inv_freq.data.mul_(0.3),
    "a hook": lambda base: base.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: -output),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_reads_the_prompt_again(model_folder, change):
    model = SelfSpecModel.from_pretrained(model_folder, device="cpu", pack=False, remember=True)
    ask(model)
    CHANGES[change](model.base)
    assert not assert_same(model.base, model, batch(PROMPT), max_new_tokens=4, output_logits=True).stats.cached_tokens


def test_what_a_hook_or_autocast_made_is_not_kept(model_folder, caplog):
    model = SelfSpecModel.from_pretrained(model_folder, device="cpu", pack=False, remember=True)
    with CHANGES["a hook"](model.base):
        ask(model)
    with torch.autocast("cpu"):
        ask(model)
    assert not ask(model).stats.cached_tokens
    assert "until you remove it" in caplog.text and "off under autocast" in caplog.text


def test_what_follows_from_a_callers_cache_is_not_kept(model):
    foreign = {cache_keyword(model.base): DynamicCache()}
    tiny.make_model(seed=1)(torch.tensor([PROMPT[:100]]), **foreign)
    assert ask(model, **foreign).stats.cached_tokens == 100
    assert not assert_same(tiny.make_model(), model, batch(PROMPT), max_new_tokens=4).stats.cached_tokens


def test_a_rope_that_a_long_call_stretched_leaves_nothing_wrong(tmp_path):
    settings = {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}}
    settings["max_position_embeddings"] = 64
    folder = tiny.save_model(tmp_path, **copy.deepcopy(settings))
    model = SelfSpecModel.from_pretrained(folder, device="cpu", remember=True)
    stock = tiny.make_model(**settings)
    for length in (40, 50, 150, 55, 58):
        output = assert_same(stock, model, batch(PROMPT[:length]), max_new_tokens=4, output_logits=True)
    assert output.stats.cached_tokens >= 55


@pytest.mark.parametrize(
    "where", ["runtime.sequence.Sequence._prefill", "runtime.stores.BlockTrie._add", "decoding.cache._free_start"]
)
def test_an_interrupt_leaves_nothing_wrong(model, where):
    ask(model, [*PROMPT[:100], 259] if "BlockTrie" in where else PROMPT[:100])
    where = f"selfspec.{where}"
    with mock.patch(where, side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        ask(model)
    cached = [assert_same(tiny.make_model(), model, batch(PROMPT), max_new_tokens=4).stats.cached_tokens for _ in "ab"]
    assert cached[0] < cached[1] == len(PROMPT)


def test_a_call_that_its_streamer_ends_leaves_its_prompt(model):
    with pytest.raises(ConnectionError):
        ask(model, streamer=mock.Mock(put=mock.Mock(side_effect=[None, None, ConnectionError])))
    assert assert_same(tiny.make_model(), model, batch(PROMPT), max_new_tokens=4).stats.cached_tokens == len(PROMPT)


def test_no_memory_to_store_in_does_not_cost_the_answer(model, caplog):
    ask(model, [1, 2, 3])
    with mock.patch.object(BlockTrie, "store", side_effect=torch.OutOfMemoryError):
        assert_same(tiny.make_model(), model, batch(PROMPT), max_new_tokens=4)
    assert "ran out of memory" in caplog.text


def test_the_environment_sets_the_budget(model_folder, monkeypatch, caplog):
    monkeypatch.setenv("SELFSPEC_PREFIX_CACHE_MB", "1")
    model = SelfSpecModel.from_pretrained(model_folder, device="cpu", remember=True)
    assert 1000 < [ask(model, PROMPT * 12).stats.cached_tokens for _ in range(2)][1] < 1800
    assert caplog.text.count("outgrew the prefix cache's 1 MB") == 1
    monkeypatch.setenv("SELFSPEC_PREFIX_CACHE_MB", "1GB")
    with pytest.raises(SelfSpecError, match="whole number of megabytes"):
        SelfSpecModel.from_pretrained(model_folder, device="cpu", remember=True)
