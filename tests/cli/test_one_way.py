"""One table of models and templates, through `generate`, `chat`, `--prompts`, the teacher and the server."""

import io
import itertools
import json
from dataclasses import dataclass, field
from unittest import mock

import peft
import pytest
import torch
from transformers import GenerationConfig

from selfspec.model import SelfSpecModel
from selfspec.training.teacher import Teacher
from selfspec.training.text_plans import TextPlanner
from tests import tiny
from tests.server.running import reasoning, running

RAMBLING = "And who are you?"


@dataclass
class Case:
    """A model that says these pieces, a token each, and then rambles."""

    turn: list[str]
    special: list[str] = field(default_factory=list)
    closing: str = "</s>"  # of a turn, in the chat template
    thoughts: str = ""
    is_lora: bool = False  # whose base knows nothing of its template
    generation: dict = field(default_factory=dict)

    @property
    def template(self):
        return (
            "{# " + " ".join(self.special) + " #}{% for m in messages %}<s>{{ m.role[0] }}:{{ m.content }}"
            + self.closing + "{% endfor %}{% if add_generation_prompt %}<s>a:{% endif %}"
        )  # fmt: skip


CHANNELS = ["<|channel|>analysis<|message|>", "<|end|>", "<|start|>", "<|channel|>final<|message|>"]
CASES = {
    "plain": Case(["Four.", "</s>"]),
    "beams in the generation config": Case(["Four.", "</s>"], generation={"num_beams": 2, "num_return_sequences": 2}),
    "a LoRA's end in its template": Case(["Four.", "<|eot|>"], ["<|eot|>"], "<|eot|>", is_lora=True),
    "a LoRA's end in its generation config": Case(
        ["Four.", "<other>"], is_lora=True, generation={"eos_token_id": tiny.EOS + 1}
    ),
    "an end that is not special": Case(["Four.", "<eot>"], closing="<eot>\n"),
    "an end that is no token": Case(["Four.", "<|im_", "end|>"], closing="<|im_end|>\n", is_lora=True),
    "think": Case(["<think>", "\nTwo and two.\n", "</think>", "\n\nFour.", "</s>"], thoughts="Two and two."),
    "[THINK]": Case(
        ["[THINK]", "Two and two.", "[/THINK]", "Four.", "</s>"], ["[THINK]", "[/THINK]"], thoughts="Two and two."
    ),
    "channels": Case(
        [CHANNELS[0], "Two and two.", *CHANNELS[1:3], "assistant", CHANNELS[3], "Four.", "</s>"],
        ["<|channel|>", *CHANNELS[1:3]],
        "<|end|>",
        thoughts="Two and two.",
    ),
}


def scripted(tokenizer, pieces):
    """Its layers add nothing, so each token depends on the one before it alone."""
    model = tiny.make_model(vocab_size=len(tokenizer), hidden_size=64, num_hidden_layers=2)
    chain = tokenizer.convert_tokens_to_ids([":", *pieces, RAMBLING, RAMBLING])
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.zero_()
            layer.mlp.down_proj.weight.zero_()
        model.lm_head.weight.zero_()
        for token, following in itertools.pairwise(chain):
            model.lm_head.weight[following] += 20 * model.model.embed_tokens.weight[token]
    return model


@pytest.fixture(scope="module", params=CASES)
def case(request):
    return CASES[request.param]


@pytest.fixture(scope="module")
def folder(case, tmp_path_factory):
    return save(case, tmp_path_factory)


def save(case, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(case.special, special_tokens=True)
    tokenizer.add_tokens([piece for piece in (*case.turn, RAMBLING) if piece not in tokenizer.added_tokens_encoder])
    model = scripted(tokenizer, case.turn)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if case.is_lora:
        model.name_or_path = str(folder)
        folder = tmp_path_factory.mktemp("lora")
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"])
        peft.get_peft_model(model, config).save_pretrained(folder, save_embedding_layers=False)
    if case.generation:
        GenerationConfig(**{"eos_token_id": tiny.EOS} | case.generation).save_pretrained(folder)
    tokenizer.chat_template = case.template
    tokenizer.save_pretrained(folder)
    return folder


def test_generate_and_chat(cli, case, folder, monkeypatch):
    status, text, messages = cli("generate", "Sum?", "--model", folder, "--max-new-tokens", 12)
    assert (status, text) == (0, "Four.\n")
    assert case.thoughts in messages and "cut short" not in messages
    monkeypatch.setattr("sys.stdin", io.StringIO("Sum?\nAgain?\n"))
    assert cli("chat", folder, "--max-new-tokens", 12)[:2] == (0, "Four.\nFour.\n")


def test_a_file_of_prompts(cli, case, folder, tmp_path):
    (tmp_path / "p.txt").write_text("Sum?")
    files = ("--prompts", tmp_path / "p.txt", "--output", tmp_path / "a.jsonl")
    assert cli("generate", "--model", folder, "--max-new-tokens", 12, *files)[0] == 0
    line = json.loads((tmp_path / "a.jsonl").read_text())
    assert (line["answer"], line.get("reasoning_content", "")) == ("Four.", case.thoughts)
    assert (line["finish_reason"], line["tokens"]) == ("stop", len(case.turn))


def test_the_server(case, folder):
    with running(SelfSpecModel.from_pretrained(folder, device="cpu")) as served:
        choice = served.both_ways(max_tokens=12)
    assert (choice.message.content, reasoning(choice) or "", choice.finish_reason) == ("Four.", case.thoughts, "stop")


def test_the_teacher(cli, case, folder, tmp_path):
    (tmp_path / "p.txt").write_text("Sum?")
    with mock.patch("selfspec.training.run.Trainer", side_effect=KeyboardInterrupt) as trainer:
        cli("train", "--model", folder, "--data", tmp_path / "p.txt", "--output", tmp_path / "head")
    parts = {type(part): part for part in trainer.call_args.args}
    plans = itertools.islice(parts[TextPlanner].training(0, 1, 0), 1)
    (sample,) = parts[Teacher].write(plans, 100, 1, torch.Generator().manual_seed(0))
    written = sample.top_tokens[:, 0].tolist()
    assert parts[TextPlanner].template.tokenizer.convert_ids_to_tokens(written) == case.turn


def test_thoughts_can_be_switched_off_and_a_limit_is_named(cli, tmp_path_factory):
    command = ("generate", "Sum?", "--model", save(CASES["[THINK]"], tmp_path_factory))
    _, text, messages = cli(*command, "--no-think")
    assert text == "Four.\n" and "Two and two" not in messages
    assert "still reasoning at the limit of 2 tokens" in cli(*command, "--max-new-tokens", 2)[2]
    assert "cut short at the limit of 4 tokens" in cli(*command, "--max-new-tokens", 4)[2]
