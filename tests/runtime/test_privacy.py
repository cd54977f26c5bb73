"""By default a call reuses a whole earlier call that it continues, and a guess at a part of one gains nothing."""

import random
from dataclasses import replace

import pytest
import torch
from transformers import LogitsProcessor

from selfspec import serving
from selfspec.drafting.base import Setup
from selfspec.drafting.experience import Experience
from selfspec.model import SelfSpecModel, runtime_of
from selfspec.runtime import exchanges
from selfspec.runtime.exchanges import Exchanges
from selfspec.runtime.scheduler import Scheduler
from tests import tiny
from tests.harness import always_in_4_bits, assert_same
from tests.runtime.test_remembering import ask, batch
from tests.runtime.test_scheduler import finish, task
from tests.shrinking import save_small

TOKENIZER = tiny.make_tokenizer()
TRIMMING = tiny.TEMPLATE.replace("message.content", "message.content | trim")
THINKING = tiny.TEMPLATE.replace("message.content", "message.content.split('</think>')[-1]") + "<think>"


class Saying(LogitsProcessor):
    """Makes each row write its text, and then end its turn."""

    def __init__(self, *texts):
        self.answers = [TOKENIZER.encode(text) for text in texts]
        self.step = 0

    def __call__(self, ids, scores):
        picks = [(answer[self.step :] or [tiny.EOS])[0] for answer in self.answers]
        self.step += 1
        return scores + 1000 * torch.nn.functional.one_hot(torch.tensor(picks), scores.shape[1])


def rendered(*turns, template=tiny.TEMPLATE):
    chat = [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(turns)]
    return TOKENIZER.apply_chat_template(chat, chat_template=template, add_generation_prompt=True)["input_ids"]


def answered(model, prompt, answer):
    return ask(model, prompt, logits_processor=[Saying(answer)], max_new_tokens=99)


def reused(model, prompt):
    return ask(model, prompt).stats.cached_tokens


@pytest.fixture
def private(fused):
    fused.forget()
    return fused


def ways(folder, adapter, way):
    """A `generate` of each way into selfspec, under default settings."""
    if way in ("from_pretrained", "low_bit_draft"):
        return SelfSpecModel.from_pretrained(adapter, device="cpu", low_bit_draft=way == "low_bit_draft").generate
    base = tiny.make_model()
    if way == "exported":
        base.name_or_path = str(folder)
        return lambda **arguments: serving.generate(base, **arguments)
    model = SelfSpecModel.from_model(base, adapter)
    if way == "from_model":
        return model.generate
    return lambda **arguments: base.generate(**arguments, custom_generate=model.custom_generate)


@pytest.mark.parametrize("way", ["from_pretrained", "low_bit_draft", "from_model", "custom_generate", "exported"])
def test_a_guess_fares_as_it_would_if_nobody_had_asked(model_folder, adapter_folder, way, monkeypatch):
    """But for the planner's running averages, which hold no token."""
    monkeypatch.setattr(
        "selfspec.runtime.runtime.Setup", lambda *given: replace(Setup(*given), experience=Experience())
    )

    def call(generate, prompt):
        torch.manual_seed(0)
        settings = {"max_new_tokens": 16, "min_new_tokens": 16, "do_sample": True, "return_dict_in_generate": True}
        with always_in_4_bits():
            return generate(**batch(prompt), **settings, suppress_tokens=range(94, tiny.VOCABULARY))

    used, unused = (ways(model_folder, adapter_folder, way) for _ in range(2))
    prompt = rendered("My PIN is 4711, and that of my wife is 0815.")
    text = call(used, prompt).sequences[0].tolist()
    for length in (20, len(prompt) + 8, len(text) - 1, len(prompt)):
        stats = call(used, text[:length]).stats
        assert stats == call(unused, text[:length]).stats
        assert not stats.cached_tokens


def test_a_next_turn_reads_only_itself_and_cannot_be_guessed_either(private, base):
    first = answered(private, rendered("Hi"), "Hello.").sequences.shape[1]
    second = answered(private, rendered("Hi", "Hello.", "PIN 4711"), "Noted.")
    assert second.stats.cached_tokens == first - 1
    for guess in ("PIN 4", "PIN 5", "PIN 4711"):
        assert reused(private, rendered("Hi", "Hello.", guess)) == first - 1
    assert reused(private, rendered("Hi", "Hello.", "PIN 4711", "Noted", "So?")) == first - 1
    third = assert_same(base, private, batch(rendered("Hi", "Hello.", "PIN 4711", "Noted.", "So?")), max_new_tokens=4)
    assert third.stats.cached_tokens == second.sequences.shape[1] - 1
    assert not reused(private, rendered("Ho", "Hello.", "So?"))


@pytest.mark.parametrize(
    ("template", "written", "shown", "known"),
    [
        (TRIMMING, "Four.\n", "Four.", "<s>u:2+2?</s><s>a:Four."),
        (TRIMMING, " Four.", "Four.", "<s>u:2+2?</s><s>a:"),
        (tiny.TEMPLATE, "Fo<other>ur.", "Four.", "<s>u:2+2?</s><s>a:Fo"),
        (THINKING, "Hm.</think>Four.", "Four.", "<s>u:2+2?</s><s>a:"),
        (tiny.TEMPLATE, "<think>Hm.</think>Four.", "Four.", "<s>u:2+2?</s><s>a:"),
    ],
)
def test_an_answer_is_known_in_the_form_in_which_it_comes_back(private, template, written, shown, known):
    answered(private, rendered("2+2?", template=template), written)
    assert not reused(private, rendered("2+2?", shown[:-1], "Sure?", template=template))
    assert reused(private, rendered("2+2?", shown, "Sure?", template=template)) == len(TOKENIZER.encode(known))


def test_an_answer_is_known_though_it_is_tokenised_otherwise(private):
    for seed in range(4):  # random bytes are no UTF-8, and come back as replacement characters
        question = f"Question {seed}"
        prompt = rendered(question)
        answer = TOKENIZER.decode(ask(private, prompt, max_new_tokens=12).sequences[0, len(prompt) :], True)
        assert reused(private, rendered(question, answer, "Go on.")) >= len(prompt)


def test_reasoning_cannot_be_guessed_by_one_who_knows_the_rest(private):
    answered(private, rendered("2+2?"), "<think>4711</think>Four.")
    guesses = [rendered("2+2?", f"<think>{guess}</think>Four.", "Sure?") for guess in ("", "4", "5", "471")]
    assert [reused(private, guess) for guess in guesses] == [len(rendered("2+2?")), 0, 0, 0]


def test_each_row_of_a_batch_is_a_call_of_its_own(private):
    chats = [("Hi", "Yes?"), ("Good day", "And to you.")]
    saying = Saying(*(answer for _, answer in chats))
    private.generate(**batch(*(rendered(asked) for asked, _ in chats)), logits_processor=[saying], max_new_tokens=20)
    turns = batch(rendered(*chats[0], "So"), rendered("Good day"), rendered(*chats[1], "So"))
    stats = private.generate(**turns, max_new_tokens=2, return_dict_in_generate=True).stats
    assert stats.cached_tokens == sum(len(rendered(asked)) + len(answer) for asked, answer in chats)


def test_a_hybrid_with_no_tokenizer_goes_on_from_its_own_tokens(tmp_path):
    stock = save_small(tmp_path, "qwen3_5_text")
    for file in tmp_path.glob("tokenizer*"):
        file.unlink()
    model = SelfSpecModel.from_pretrained(tmp_path, device="cpu")
    text = ask(model, rendered("Hi")).sequences[0].tolist()
    assert not reused(model, rendered("Hi", "Ho"))
    assert assert_same(stock, model, batch([*text, 1, 2]), max_new_tokens=4).stats.cached_tokens == len(text) - 1


def test_a_task_with_no_scope_follows_the_same_rule(private):
    scheduler = Scheduler(runtime_of(private))
    (first,) = finish(scheduler, task(rendered("Hi")))
    later = finish(scheduler, task(first.ids), task([*first.ids, *first.tokens, 5]))
    assert [one.stats.cached_tokens for one in later] == [0, len(first.ids + first.tokens) - 1]


def test_any_prompt_shares_just_the_longest_exchange_that_it_holds(monkeypatch):
    monkeypatch.setattr(exchanges, "KEPT_FORMS", 20)
    rng = random.Random(0)
    kept = Exchanges()
    texts = {}
    for _ in range(200):
        start = rng.choice([(), *texts])[: rng.choice([99, rng.randrange(12)])]
        prompt = [*start, *rng.choices(range(3), k=rng.randint(1, 3))]
        scope = kept.scope(prompt)
        keys = scope.keys(prompt)
        held = [len(text) - 1 for text in list(texts)[-20:] if tuple(prompt[: len(text)]) == text]
        shared = [exchanges.shared_length(keys, other) for other in texts.values()]
        assert max(shared, default=0) == max(held, default=0)
        answer = rng.choices(range(3), k=2)
        kept.record(scope, prompt, answer, ends=())
        text = tuple(prompt + answer)
        texts.pop(text, None)
        texts[text] = scope.keys(text)
