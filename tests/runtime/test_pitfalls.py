"""Faults that users of other speculative decoders have hit. Most show only when several drafts are accepted."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import DynamicCache, GenerationConfig, LogitsProcessor, StoppingCriteria, TextIteratorStreamer

from selfspec import SelfSpecError
from selfspec.hf.parts import cache_keyword
from selfspec.model import SelfSpecModel
from tests import tiny
from tests.harness import DRAFT, DRAFTERS, Recorder, assert_same, assert_same_cache, scripted

INPUTS = tiny.prompts(7)
each_drafter = pytest.mark.parametrize("drafter", DRAFTERS)


@pytest.fixture(scope="module")
def answer(base):
    return base.generate(**INPUTS, max_new_tokens=20)[0, 7:].tolist()


class Spy(LogitsProcessor):
    """Stateful, as a grammar is: what it allows depends on how often it has been called."""

    def __init__(self):
        self.seen = []

    def __call__(self, input_ids, scores):
        self.seen.append(input_ids.tolist())
        scores[:, len(self.seen) % 3 :: 3] = -torch.inf
        return scores


class StopAt(StoppingCriteria):
    def __init__(self, *lengths):
        self.lengths = torch.tensor(lengths)

    def __call__(self, input_ids, scores, **kwargs):
        return self.lengths <= input_ids.shape[1]


def test_the_scripted_drafters_are_what_they_claim(base, model):
    stats = {d: assert_same(base, model, INPUTS, d, max_new_tokens=19).stats for d in DRAFTERS}
    assert stats["perfect"].rounds == 1 + 18 // (DRAFT + 1)
    assert stats["perfect"].accepted > stats["middling"].accepted > stats["useless"].accepted == 0
    assert stats["useless"].rounds == stats["useless"].new_tokens == 19


@each_drafter
def test_eos_anywhere_in_a_block(base, model, drafter, answer):
    for token in answer[:12]:
        output = assert_same(base, model, INPUTS, drafter, max_new_tokens=20, eos_token_id=token)
        assert output.sequences[0, 7:].tolist() == answer[: answer.index(token) + 1]


@each_drafter
def test_the_models_own_generation_config_counts(base, drafter, answer):
    base = copy.deepcopy(base)
    model = SelfSpecModel.from_model(base)
    model.generation_config = GenerationConfig(eos_token_id=[answer[9], answer[3]], pad_token_id=0, max_new_tokens=20)
    assert assert_same(base, model, INPUTS, drafter).sequences[0, -1] == answer[3]
    base.generation_config.repetition_penalty = 0.5
    assert_same(base, model, INPUTS, drafter)
    assert_same(
        base, model, INPUTS, drafter, generation_config=GenerationConfig(no_repeat_ngram_size=1, max_length=19)
    )


@pytest.mark.slow
@each_drafter
def test_every_length_limit(base, model, drafter, answer):
    for count in (1, 2, DRAFT, DRAFT + 1, DRAFT + 2):
        assert assert_same(base, model, INPUTS, drafter, max_new_tokens=count).stats.new_tokens == count
        assert_same(base, model, INPUTS, drafter, max_length=7 + count)
    for least in range(1, 9):
        assert_same(base, model, INPUTS, drafter, max_new_tokens=14, eos_token_id=answer[1], min_new_tokens=least)
    assert assert_same(base, model, INPUTS, drafter, max_new_tokens=50, max_time=0.0).stats.new_tokens == 1


@each_drafter
@pytest.mark.parametrize("end", [4, 8])  # inside a block, and across two
def test_stop_strings_and_criteria_cut_at_the_token(base, model, drafter, end):
    tokenizer = tiny.make_tokenizer()
    letters = {"suppress_tokens": list(range(94, tiny.VOCABULARY)), "max_new_tokens": 20}
    text = base.generate(**INPUTS, **letters)[0, 7:]
    stop = tokenizer.decode(text[end - 3 : end])
    output = assert_same(base, model, INPUTS, drafter, stop_strings=[stop], tokenizer=tokenizer, **letters)
    assert output.stats.new_tokens == end
    output = assert_same(base, model, INPUTS, drafter, stopping_criteria=[StopAt(7 + end)], **letters)
    assert output.stats.new_tokens == end


@each_drafter
def test_an_emoji_split_over_tokens_streams_whole(base, model, drafter):
    tokenizer = tiny.make_tokenizer()
    text = tokenizer.encode("a 🌊 and a 🌙 rise")
    force = {"prefix_allowed_tokens_fn": lambda row, ids: [text[len(ids) - 7]], "max_new_tokens": len(text)}
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=30)
    with scripted(drafter, base.generate(**INPUTS, **force), INPUTS["attention_mask"]):
        thread = threading.Thread(target=model.generate, kwargs=INPUTS | force | {"streamer": streamer})
        thread.start()
        assert "".join(streamer) == "a 🌊 and a 🌙 rise"
        thread.join()


@each_drafter
@pytest.mark.parametrize(("lengths", "sampling"), [((7,), False), ((7,), True), ((2, 9), False), ((2, 9), True)])
def test_a_stateful_processor_is_called_once_per_token_in_order(base, model, drafter, lengths, sampling):
    spies = []

    def fresh():
        spies.append(Spy())
        return {"logits_processor": spies[-1:]}

    arguments = {"do_sample": sampling, "max_new_tokens": 16, "eos_token_id": list(range(0, 256, 20))}
    assert_same(base, model, tiny.prompts(*lengths), drafter, fresh=fresh, output_scores=True, **arguments)
    assert spies[0].seen == spies[1].seen


@each_drafter
@pytest.mark.parametrize("as_dict", [False, True])
def test_each_row_of_a_batch_equals_its_solo_run(base, model, drafter, as_dict):
    inputs = tiny.prompts(1, 5, 17)
    eos = int(base.generate(**inputs, max_new_tokens=4)[1, -1])
    arguments = {"max_new_tokens": 20, "eos_token_id": eos, "return_dict_in_generate": as_dict}
    output = assert_same(base, model, inputs, drafter, **arguments)
    for row, length in enumerate((1, 5, 17)):
        solo = base.generate(inputs["input_ids"][row : row + 1, -length:], max_new_tokens=20, eos_token_id=eos)
        expected = solo[0, length:].tolist()
        ours = (output.sequences if as_dict else output)[row, 17:].tolist()
        assert ours == expected + [tiny.PAD] * (len(ours) - len(expected))


def test_rows_accept_their_own_counts(base, model):
    """Each row misses at other tokens than the others, so in step they could never accept a draft."""
    stats = assert_same(base, model, tiny.prompts(3, 4, 5), "middling", max_new_tokens=30).stats
    assert stats.rounds <= 12


@each_drafter
@pytest.mark.parametrize("eos", [tiny.EOS, None])
def test_rows_that_a_criterion_ends_go_on_as_in_stock(base, model, drafter, eos):
    arguments = {"stopping_criteria": [StopAt(12, 20)], "max_new_tokens": 20, "eos_token_id": eos}
    assert_same(base, model, tiny.prompts(4, 9), drafter, output_logits=True, **arguments)


def test_several_return_sequences_differ(model):
    torch.manual_seed(0)
    rows = model.generate(**INPUTS, do_sample=True, num_return_sequences=3, max_new_tokens=10, min_new_tokens=10)
    assert rows.shape == (3, 17)
    assert (rows[:, :7] == INPUTS["input_ids"]).all()
    assert len({tuple(row) for row in rows.tolist()}) == 3


@pytest.mark.slow
@each_drafter
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("family", ["mistral", "gemma3"])
def test_sliding_windows(family, attention, drafter):
    base = tiny.make_model(family, attention=attention)
    model = SelfSpecModel.from_model(base)
    for lengths in [(6,), (7,), (8,), (9,), (10,), (3, 12)]:
        assert_same(base, model, tiny.prompts(*lengths), drafter, max_new_tokens=30, output_logits=True)


@each_drafter
def test_drafts_may_run_past_the_last_position(drafter):
    base = tiny.make_model("gpt2", max_position_embeddings=32)
    model = SelfSpecModel.from_model(base)
    for new in (4, 5):  # the last token needs no position
        assert_same(base, model, tiny.prompts(28), drafter, max_new_tokens=new)
    with pytest.raises(SelfSpecError, match="outgrown the model's 32 positions"):
        model.generate(**tiny.prompts(28), max_new_tokens=6)
    with pytest.raises(SelfSpecError, match="40 tokens, but the model has only 32"):
        model.generate(**tiny.prompts(40), max_new_tokens=1)


def second_turn(sequences, mask):
    more = tiny.prompts(*[4] * len(mask), seed=5)["input_ids"]
    ids = torch.cat([sequences, more], 1)
    return {
        "input_ids": ids,
        "attention_mask": torch.nn.functional.pad(mask, (0, ids.shape[1] - mask.shape[1]), value=1),
    }


@pytest.mark.parametrize("lengths", [(7,), (3, 9)])
@pytest.mark.parametrize(("first", "second"), [("ours", "ours"), ("stock", "ours"), ("ours", "stock")])
def test_two_turns_share_a_cache(base, model, lengths, first, second):
    inputs = tiny.prompts(*lengths)
    name = cache_keyword(base)
    results = []
    ours = {"ours": lambda **call: model.generate(**call, speculation="tree"), "stock": base.generate}
    for turns in ((base.generate, base.generate), (ours[first], ours[second])):
        cache = DynamicCache()
        again = second_turn(turns[0](**inputs, max_new_tokens=9, **{name: cache}), inputs["attention_mask"])
        results.append((turns[1](**again, max_new_tokens=12, **{name: cache}), cache))
    assert torch.equal(results[0][0], results[1][0])
    assert_same_cache(results[1][1], results[0][1], inputs["attention_mask"])


def test_a_sliding_cache_is_taken_up_again():
    base = tiny.make_model("gemma3")
    model = SelfSpecModel.from_model(base)
    name = cache_keyword(base)
    first = base.generate(**INPUTS, max_new_tokens=12, return_dict_in_generate=True)
    again = second_turn(first.sequences, INPUTS["attention_mask"])
    assert_same(base, model, again, "middling", fresh=lambda: {name: copy.deepcopy(first[name])}, max_new_tokens=15)


def test_a_second_turn_does_not_read_the_first_again_and_drafts_as_well(base, native):
    name = cache_keyword(base)
    tree = {"speculation": "tree", "return_dict_in_generate": True, "max_new_tokens": 20}
    first = native.generate(**INPUTS, **tree)
    again = second_turn(first.sequences, INPUTS["attention_mask"])
    read = []
    hook = base.model.layers[-1].register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].shape[1]))
    cached = native.generate(**again, **tree, **{name: first[name]})
    hook.remove()
    assert read[0] == 5
    assert vars(cached.stats) == vars(native.generate(**again, **tree).stats) | {"cached_tokens": 26}


def test_no_state_survives_a_call_even_an_interrupted_one(base, model):
    class Interrupt(Recorder):
        def put(self, tokens):
            super().put(tokens)
            if len(self.events) == 6:
                raise KeyboardInterrupt

    tree = {"speculation": "tree"}  # the planner of `auto` is meant to learn from call to call
    before = assert_same(base, model, INPUTS, ours=tree, max_new_tokens=20).stats
    cache = DynamicCache()
    streamer = Interrupt()
    with pytest.raises(KeyboardInterrupt):
        model.generate(
            **tiny.prompts(30, seed=3), max_new_tokens=20, streamer=streamer, **{cache_keyword(base): cache}
        )
    assert cache.get_seq_length() == 0
    assert streamer.events[-1] == "end"
    assert assert_same(base, model, INPUTS, ours=tree, max_new_tokens=20).stats == before
    assert_same(base, model, INPUTS, max_new_tokens=20)


def test_threads_do_not_corrupt_one_another(base, model):
    calls = [tiny.prompts(5 + seed, seed=seed) | {"max_new_tokens": 20} for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda call: model.generate(**call).tolist(), calls))
    assert outputs == [base.generate(**call).tolist() for call in calls]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_differs_only_at_a_near_tie(adapter_folder, dtype):
    base = tiny.make_model().to(dtype)
    model = SelfSpecModel.from_model(base, adapter_folder)
    for seed in range(6):
        inputs = tiny.prompts(9, seed=seed) | {"max_new_tokens": 20, "min_new_tokens": 20}
        stock = base.generate(**inputs, return_dict_in_generate=True, output_scores=True)
        ours = model.generate(**inputs, speculation="tree")[0, 9:]
        step = int((ours != stock.sequences[0, 9:]).byte().argmax())
        scores = stock.scores[step][0]
        assert scores.max() - scores[ours[step]] <= 16 * torch.finfo(dtype).eps * scores.max()


@pytest.mark.slow
def test_the_cache_grows_past_its_first_size(base, model):
    assert_same(base, model, tiny.prompts(3, 200), "perfect", max_new_tokens=300, min_new_tokens=300)
