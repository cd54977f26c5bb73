"""Users' text stays text."""

import io
import json
import shlex
import shutil
from unittest import mock

import pytest
import yaml
from markdown_it import MarkdownIt

from selfspec.adapter.card import model_card
from selfspec.adapter.files import load_adapter, save_adapter
from selfspec.runtime.call import GenerateCall
from selfspec.utils.quoting import shell
from tests.adapter.test_stored_formats import STORED

HOSTILE = "a | [b](http://example.org) ![c](d) <img src=e> *f* `g`\n---\n# h"


def test_in_the_card(adapter_folder):
    config = load_adapter(adapter_folder).config
    base = config.base.model_copy(update={"license": HOSTILE, "name": "maker/_tiny_"})
    training = config.training.model_copy(update={"hardware": HOSTILE})
    _, header, body = model_card(config.model_copy(update={"base": base, "training": training})).split("---\n", 2)
    assert yaml.safe_load(header)["license"].split() == HOSTILE.split()
    tokens = MarkdownIt().enable("table").parse(body)
    parts = [part for token in tokens for part in token.children or ()]
    assert {part.type for part in parts} <= {"text", "softbreak"}
    assert {" ".join(HOSTILE.split()), "maker/_tiny_"} <= {part.content for part in parts}


def test_a_card_is_replaced_only_until_it_is_edited(adapter_folder, tmp_path):
    folder = shutil.copytree(adapter_folder, tmp_path / "head")
    card, other = folder / "README.md", load_adapter(STORED / "adapter-2")
    released = "<!-- Written by selfspec. Remove this line to keep your edits. -->"
    lines = [released if line.startswith("<!--") else line for line in card.read_text().splitlines()]
    card.write_bytes("\r\n".join(lines).encode())
    save_adapter(other, folder)
    assert card.read_text() == model_card(other.config)
    card.write_text(edited := card.read_text() + "My notes.")
    save_adapter(load_adapter(adapter_folder), folder)
    assert card.read_text() == edited


def test_in_the_terminal_and_in_plots(cli, model_folder, tmp_path):
    folder = shutil.copytree(model_folder, tmp_path / "$\\frac$ [red]\x1b[2J")
    (tmp_path / "p.jsonl").write_text(json.dumps({"prompt": "Hi", "category": "\x1b]0;x\x07[b]y\x9b"}))
    options = ("--prompts", tmp_path / "p.jsonl", "--plot", tmp_path / "r.svg", "--max-new-tokens", 3)
    status, _, messages = cli("bench", "--model", folder, *options)
    assert status == 0, messages
    assert not {"\x1b", "\x07", "\x9b"} & set(messages)
    assert "\\x1b]0;x\\x07[b]y\\x9b" in messages
    assert "$\\frac$ [red]\\x1b[2J" in (tmp_path / "r.svg").read_text()


@pytest.mark.parametrize("name", ["my head", "it's $HOME; `x`", "-rf"])
def test_in_suggested_commands(name):
    assert shlex.split(f"--model {shell(name)}") == ["--model", "./-rf" if name == "-rf" else name]


def test_what_train_and_export_suggest_runs(cli, model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("selfspec.training.trial.Comparison.helps", True)
    messages = cli("train", "--model", model_folder, "--tokens", 32, "--output", "my head")[2]
    assert cli(*shlex.split(messages.partition("Try it: selfspec ")[2]), "--max-new-tokens", 2)[0] == 0
    assert "serve 'my export' --" in cli("export", "my export", "--model", "my head")[2]
    files = [path for path in (tmp_path / "my export").rglob("*") if path.is_file()]
    assert not [path for path in files if str(model_folder.parent).encode() in path.read_bytes()]


def test_bytes_that_are_no_text_are_refused(cli, model_folder, monkeypatch):
    status, _, messages = cli("generate", "caf\udce9", "--model", model_folder)
    assert status == 1 and "not UTF-8" in messages
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"caf\xe9\nHi\n"), "utf-8"))
    status, text, messages = cli("chat", "--model", model_folder, "--max-new-tokens", 2)
    assert status == 0 and text and "not UTF-8" in messages


def test_chat_says_that_it_was_interrupted(cli, model_folder, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n"))
    with mock.patch.object(GenerateCall, "generate", side_effect=KeyboardInterrupt):
        assert "Interrupted. That turn is forgotten." in cli("chat", "--model", model_folder)[2]
