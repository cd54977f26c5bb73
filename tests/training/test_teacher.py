import pytest
import torch

from selfspec.backends.choosing import choose_backend
from selfspec.chat.templates import ChatTemplate
from selfspec.data import open_prompts
from selfspec.heads.learning.batches import unit
from selfspec.heads.learning.recipe import Recipe
from selfspec.training.teacher import Teacher
from selfspec.training.text_plans import Decode, Prefill, TextPlanner
from tests import tiny


@pytest.fixture(scope="module")
def base():
    return tiny.make_model()


def write(base, plans, tokens=1000, rows=2, stop=(), inline=0):
    teacher = Teacher(choose_backend(base), [2], set(stop), longest=500)
    teacher.longest_inline_read = inline
    return teacher.write(iter(plans), tokens, rows, torch.Generator().manual_seed(0))


def test_the_supervised_positions_of_a_two_token_answer(base):
    """Tokens 5 6 7 | 8 9: position 2 predicts the 8, and position 3 the 9."""
    for answer in (Prefill([8, 9], is_answer=True), Decode(2, 0, is_answer=True)):
        (sample,) = write(base, [[Prefill([5, 6, 7]), answer]])
        assert sample.learned.tolist() == [2, 3]
        assert sample.prompt_length == 3
        assert torch.equal(sample.top_tokens[:, 0], base(sample.tokens[None]).logits[0, 2:].argmax(-1).int())


@pytest.mark.parametrize("inline", [0, 48, None])
def test_refilled_rows_write_what_stock_writes_and_keep_its_states(base, inline):
    prompts = [[1, 2, 3, *range(10 * n, 11 * n)] for n in range(1, 8)]  # with a common opening, as a template has
    stop = list(range(0, 256, 12))
    samples = write(
        base, [[Prefill(prompt), Decode(15, 0, True)] for prompt in prompts], stop=stop, rows=3, inline=inline
    )
    assert len(samples) == len(prompts)
    assert len({len(sample.learned) for sample in samples}) > 1
    for sample in samples:
        prompt = sample.tokens[None, : sample.prompt_length]
        expected = base.generate(prompt, max_new_tokens=15, eos_token_id=stop)
        assert torch.equal(sample.tokens, expected[0, :-1])
        states = base(sample.tokens[None], output_hidden_states=True).hidden_states
        torch.testing.assert_close(sample.states[1].float(), unit(states[2][0]), atol=5e-3, rtol=5e-3)


@pytest.mark.parametrize("tokens", [1, 7, 50])
def test_the_quota_is_met_exactly(base, tokens):
    plans = [[Prefill([n]), Decode(3, 1.0), Prefill([n]), Decode(9, 0, True)] for n in range(20)]
    assert sum(len(sample.learned) for sample in write(base, plans, tokens, rows=4)) == tokens


def test_held_out_prompts_are_never_trained_on_and_long_ones_are_counted(tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(f"{n} {'x' * n}" for n in range(40)))
    source = open_prompts(str(tmp_path / "prompts.txt"))
    writer = TextPlanner(ChatTemplate(tiny.make_tokenizer()), Recipe(prompt_tokens=40), source, False, 512)
    held_out = {tuple(plan[0].tokens) for plan in writer.held_out()}
    stream = writer.training(0, 1, 0)
    trained = {tuple(next(stream)[0].tokens) for _ in range(100)}
    assert (len(held_out), len(trained), held_out & trained) == (4, 36, set())
    assert max(map(len, trained)) == 40
    assert writer.notes() == ["9 prompts were shortened to 40 tokens (prompt_tokens)."]


def test_the_usual_length_follows_the_data_and_not_the_limit(tmp_path):
    (path := tmp_path / "prompts.txt").write_text("\n".join("a" * (n % 50 + 1) for n in range(100)))
    writer = TextPlanner(ChatTemplate(tiny.make_tokenizer()), Recipe(), open_prompts(str(path)), False, 4096)
    template, answer = 7, 192
    assert (writer.usual_longest(), writer.longest) == (50 + template + answer + 1, 1024 + answer + 1)
