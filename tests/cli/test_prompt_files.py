"""`selfspec generate --prompts`, and the progress of a long prefill."""

import json
from pathlib import Path
from unittest import mock

import pandas
import peft
import pytest
import torch
from filelock import FileLock
from transformers import AutoModelForCausalLM

from selfspec.cli.console import console
from selfspec.model import SelfSpecModel
from selfspec.runtime.answer_files import AnswerFile
from tests import tiny
from tests.cli.test_commands import stock_answer, user

QUESTIONS = ["Why?", "A longer question, in café French\u2028", "Why?", "=1+1", "Who?"]


@pytest.fixture
def output(tmp_path):
    return tmp_path / "answers.jsonl"


@pytest.fixture
def answer(cli, model_folder, fused, tmp_path, output):
    def run(*options, questions=QUESTIONS):
        (tmp_path / "p.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in questions))
        files = ("--prompts", tmp_path / "p.jsonl", "--output", output)
        with mock.patch.object(SelfSpecModel, "from_pretrained", return_value=fused):
            return cli("generate", "--model", model_folder, "--max-new-tokens", 8, *files, *options)

    return run


def lines(path):
    return list(map(json.loads, path.read_bytes().splitlines()))


def test_each_prompt_gets_stocks_answer_in_order(answer, output, model_folder):
    status, text, messages = answer("--system", "Be brief.")
    assert (status, text) == (0, "") and "answers 5 of 5" in messages
    assert not list(output.parent.glob("*.lock"))
    system = {"role": "system", "content": "Be brief."}
    for index, (line, question) in enumerate(zip(lines(output), QUESTIONS, strict=True)):
        assert (line["index"], line["messages"]) == (index, [user(question.strip())])
        assert line["answer"] == stock_answer(model_folder, [system, *line["messages"]], max_new_tokens=8)


def test_a_run_goes_on_from_wherever_it_was_cut(answer, output):
    sampling = ("--temperature", 1, "--seed", 4)
    answer(*sampling)
    whole = output.read_bytes()
    assert lines(output)[0]["answer"] != lines(output)[2]["answer"]
    first = whole.index(b"\n")
    for cut in (0, 3, first - 1, first, first + 1, whole.index("é".encode(), first) + 1, len(whole) - 1, len(whole)):
        output.write_bytes(whole[:cut])
        assert answer(*sampling)[0] == 0 and output.read_bytes() == whole
    output.write_bytes(whole[: first + 1] + bytes(50))
    assert answer(*sampling)[0] == 0 and output.read_bytes() == whole
    output.write_bytes(b"\xef\xbb\xbf" + whole.replace(b"\n", b"\r\n\r\n"))
    assert answer(*sampling, questions=[*QUESTIONS, "More?"])[0] == 0
    assert json.loads(output.read_bytes().splitlines()[-1])["index"] == 5


def test_an_interrupt_keeps_what_was_written(answer, output):
    write = AnswerFile.write

    def interrupted(file, *arguments):
        if file.count == 2:
            raise KeyboardInterrupt
        write(file, *arguments)

    with mock.patch.object(AnswerFile, "write", interrupted):
        assert answer()[0] and len(lines(output)) == 2
    assert "has 2 answers already" in answer()[2] and len(lines(output)) == 5


def test_a_file_of_something_else_is_left_alone(answer, output):
    answer()
    whole = output.read_bytes()
    for content, options, questions, cause in [
        (whole[:-9], ["--temperature", 1], QUESTIONS, "other settings"),
        (whole, ["--speculation", "off"], QUESTIONS, "other settings"),
        (whole, ["--no-think"], QUESTIONS, "other settings"),
        (whole, [], QUESTIONS[::-1], "line 1 answers another prompt"),
        (whole, [], QUESTIONS[:2], "more answers than the 2 prompts"),
        (whole[:20] + b"\n" + whole, [], QUESTIONS, "line 1 is not JSON"),
        (whole.decode().encode("utf-16"), [], QUESTIONS, "not JSON in UTF-8"),
        (whole.replace(b'version": 2', b'version": 3'), [], QUESTIONS, "format_version"),
        (b"my notes", [], QUESTIONS, "line 1 is not JSON"),
        (b'{"prompt": "Hi"}', [], QUESTIONS, "not written by this command"),
    ]:
        output.write_bytes(content)
        status, _, messages = answer(*options, questions=questions)
        assert (status, output.read_bytes()) == (1, content) and cause in messages
    with FileLock(f"{output}.lock"):
        assert "Another run" in answer()[2]


def test_a_stored_file_of_each_version_goes_on(cli, tmp_path, monkeypatch):
    """The names and the contents of the model's files are part of a key, so they are given here."""
    (tmp_path / "p.txt").write_text("Hi\nHo\n")
    model = tiny.save_model(tmp_path / "model")
    monkeypatch.setattr("selfspec.loading.digests.files_digests", lambda name, **arguments: ["abc"])
    load = SelfSpecModel.from_pretrained
    monkeypatch.setattr(SelfSpecModel, "from_pretrained", lambda name, *more, **options: load(model, **options))
    for version in (1, 2):
        stored = (Path(__file__).with_name("stored") / f"answers-{version}.jsonl").read_bytes()
        (output := tmp_path / "a.jsonl").write_bytes(stored)
        command = ("generate", "--model", "a/b", "--prompts", tmp_path / "p.txt", "--output", output)
        assert "other settings" in cli(*command, "--max-new-tokens", 4, "--repetition-penalty", 2)[2]
        assert cli(*command, "--max-new-tokens", 4)[0] == 0
        assert output.read_bytes().startswith(stored) and [line["index"] for line in lines(output)] == [0, 1]


@pytest.mark.parametrize("changed", ["base", "lora"])
def test_a_model_that_was_trained_again_in_place_does_not_go_on(cli, tmp_path, output, changed):
    def save_lora(seed):
        base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        torch.manual_seed(seed)
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], init_lora_weights=False)
        peft.get_peft_model(base, config).save_pretrained(tmp_path / "lora")

    tiny.save_model(tmp_path / "base")
    save_lora(0)
    (tmp_path / "p.txt").write_text("Hi")
    command = ("generate", "--model", tmp_path / "lora", "--prompts", tmp_path / "p.txt", "--output", output)
    assert cli(*command, "--max-new-tokens", 2)[0] == 0
    whole = output.read_bytes()
    save_lora(1) if changed == "lora" else tiny.save_model(tmp_path / "base", seed=1)
    status, _, messages = cli(*command, "--max-new-tokens", 2)
    assert (status, output.read_bytes()) == (1, whole) and "other weights" in messages


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_an_answer_can_be_joined_to_its_row(cli, model_folder, tmp_path, output, suffix):
    table = pandas.DataFrame({"id": ["a", "b", "c"], "prompt": ["Hi", "", "Ho"], "answer": ["Yes", "", "No"]})
    (tmp_path / "in").mkdir()
    path = tmp_path / f"in/p.{suffix}"
    options = {"orient": "records", "lines": True} if suffix == "jsonl" else {"index": False}
    getattr(table, f"to_{suffix.removesuffix('l')}")(path, **options)
    cli("generate", "--model", model_folder, "--prompts", path.parent, "--output", output, "--max-new-tokens", 2)
    first = 2 if suffix == "csv" else 1
    assert [(line["file"], line["line"], line["fields"]) for line in lines(output)] == [
        (path.name, first, {"id": "a", "answer": "Yes"}),
        (path.name, first + 2, {"id": "c", "answer": "No"}),
    ]


def test_a_token_beyond_the_embedding_spoils_only_its_own_line(cli, tmp_path, output):
    tiny.save_model(tmp_path)
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["zebra"])
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "p.txt").write_text("Hi\nA zebra\nHo")
    files = ("--prompts", tmp_path / "p.txt", "--output", output)
    status, _, messages = cli("generate", "--model", tmp_path, *files, "--max-new-tokens", 2)
    assert status == 1 and "answers 2 of 3" in messages and "2 of them were cut short" in messages
    assert [line["line"] for line in lines(output) if "'zebra'" in line.get("error", "")] == [2]


def test_a_prompt_that_is_too_long_spoils_only_its_own_line(answer, output):
    status, _, messages = answer(questions=["Hi", "x" * 600, "Ho"])
    assert status == 1 and "answers 2 of 3" in messages
    assert ["the context holds 512" in line.get("error", "") for line in lines(output)] == [False, True, False]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "There is no prompt"),
        ("Hi --output a.jsonl", "belongs to --prompts"),
        ("Hi --prompts p.txt --output a.jsonl", "no other prompt"),
        ("--prompts p.txt --output a.csv", "JSON Lines"),
        ("--prompts . --output a.jsonl", "read as prompts"),
        ("--prompts p.txt --output no/a.jsonl", "Cannot write"),
    ],
)
def test_wrong_options_are_refused_before_the_model_loads(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "p.txt").write_text("Hi")
    status, _, messages = cli("generate", "--model", "./missing", *arguments.split())
    assert status == 1 and message in messages


@pytest.mark.parametrize("patience", [0, 1e9])
def test_only_a_long_prefill_shows_its_progress(cli, model_folder, monkeypatch, patience):
    monkeypatch.setattr("selfspec.cli.conversation.PATIENCE", patience)
    monkeypatch.setenv("TERM", "xterm")
    with mock.patch.multiple(console, _force_terminal=True, is_interactive=True):
        _, text, messages = cli("generate", "x" * 400, "--model", model_folder, "--max-new-tokens", 4)
    assert ("Reading the prompt" in messages) == (not patience)
    assert text == stock_answer(model_folder, [user("x" * 400)], max_new_tokens=4) + "\n"
