"""The real Hub client against a fake Hub. The client reads its settings at import, so each user is a new process."""

import json
import os
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

import pytest
import yaml
from huggingface_hub import constants

from selfspec import SelfSpecError
from selfspec.cli.options import DEFAULT_MODEL
from selfspec.model import SelfSpecModel
from tests import tiny
from tests.fake_hub import READ_ONLY_TOKEN, TOKEN, FakeHub, read_all

PRELUDE = """
import contextlib, io, pytest, torch
from selfspec import SelfSpecError, SelfSpecModel
from selfspec.cli import main

def cli(*arguments):
    with contextlib.redirect_stderr(io.StringIO()) as messages, pytest.raises(SystemExit) as exit:
        main(list(arguments))
    return exit.value.code, messages.getvalue()
"""


@pytest.fixture
def hub():
    with FakeHub() as server:
        yield server
        server.shutdown()


@pytest.fixture
def user(hub, tmp_path):
    def run(code, **variables):
        settings = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "OMP_NUM_THREADS": "1"}
        settings |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]
        done = subprocess.run(
            command, env=environment | settings | variables, cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr

    return run


@pytest.mark.slow
def test_the_readmes_first_command_with_empty_caches_behind_a_mirror(hub, user, model_folder, tmp_path):
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    arguments = shlex.split(re.search(r"&& selfspec (.*)", readme)[1])
    hub.is_mirror = True
    hub.add(DEFAULT_MODEL, read_all(model_folder))
    user(
        f"""
        from transformers import AutoModelForCausalLM, AutoTokenizer
        with contextlib.redirect_stdout(io.StringIO()) as text:
            status, messages = cli(*{arguments!r})
        assert not status, messages
        tokenizer = AutoTokenizer.from_pretrained({str(model_folder)!r})
        turns = [dict(role="user", content={arguments[-1]!r})]
        inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        stock = AutoModelForCausalLM.from_pretrained({str(model_folder)!r}).generate(**inputs, max_new_tokens=16)
        expected = tokenizer.decode(stock[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)
        letters = lambda text: "".join(filter(str.isalnum, text))
        assert letters(expected) and letters(text.getvalue()).startswith(letters(expected))
        """,
        SELFSPEC_CACHE=str(tmp_path / "cache"),
    )


@pytest.mark.slow
def test_the_round_trip(hub, user, tmp_path):
    base = tiny.save_model(tmp_path / "secret-folder")
    (base / "README.md").write_text("---\nlicense: mit\n---\n")
    commit = hub.add("maker/tiny", read_all(base))
    hub.add("maker/gated", read_all(base), gated=True)
    (tmp_path / "prompts.txt").write_text("My secret prompt\nAnother secret prompt\n")
    user(
        """
        train = ["train", "--tokens", "300", "--data", "prompts.txt"]
        status, messages = cli(*train, "--model=maker/tiny", "--output=head", "--push-to-hub=head", "--private")
        assert status == 0 and "Pushed" in messages, messages
        assert cli(*train, "--model", "secret-folder", "--output", "local", "--seed", "1")[0] == 0
        SelfSpecModel.from_pretrained("local").push_to_hub("me/head", revision="local")
        """,
        HF_TOKEN=TOKEN,
    )
    assert hub.repos["me/head"]["private"]
    for revision in ("main", "local"):
        assert not any(b"secret" in content for content in hub.files("me/head", revision).values())
    recorded = json.loads(hub.files("me/head")["selfspec_config.json"])["base"]
    assert (recorded["commit"], recorded["revision"]) == (commit, None)
    card = hub.files("me/head")["README.md"].decode()
    assert yaml.safe_load(card.split("---")[1]).items() >= {"base_model": "maker/tiny", "license": "mit"}.items()
    assert all(fact in card for fact in ('from_pretrained("me/head")', "300 tokens", "agreement", "Tokens a round"))
    assert json.loads(hub.files("me/head")["exit-1/adapter_config.json"])["base_model_name_or_path"] == "maker/tiny"

    user(f"""
        for name, message in [("me/head", "private"), ("maker/tiyn", "spelling"), ("maker/gated", "its terms")]:
            status, messages = cli("generate", "Hi", "--model", name)
            assert status == 1 and message in messages and len(messages.splitlines()) == 1, messages
        status, messages = cli("train", "--model", "maker/tiny", "--push-to-hub", "me/other")
        assert status == 1 and "hf auth login" in messages and "%" not in messages, messages

        token = dict(token={TOKEN!r})
        SelfSpecModel.from_pretrained("me/head", **token).save_pretrained("again")
        with pytest.raises(SelfSpecError, match="no such revision"):
            SelfSpecModel.from_pretrained("me/head", revision="v9", **token)
        with pytest.raises(SelfSpecError, match="base="):
            SelfSpecModel.from_pretrained("me/head", revision="local", **token)
        model = SelfSpecModel.from_pretrained("maker/tiny", "me/head", adapter_revision="local", **token)
        model.save_pretrained("other")
    """)
    head = "exit-1/adapter_model.safetensors"
    assert (tmp_path / "again" / head).read_bytes() == (tmp_path / "head" / head).read_bytes()
    assert (tmp_path / "other" / head).read_bytes() == (tmp_path / "local" / head).read_bytes()

    hub.repos.clear()
    user(
        """
        model = SelfSpecModel.from_pretrained("me/head")
        assert model.generate(torch.tensor([[1]]), speculation="tree", max_new_tokens=4).shape == (1, 5)
        with pytest.raises(SelfSpecError, match="switched off"):
            SelfSpecModel.from_pretrained("maker/tiny", "me/unseen")
        """,
        HF_HUB_OFFLINE="1",
    )


@pytest.mark.slow
def test_a_failed_upload_keeps_the_adapter_and_says_how_to_retry(hub, user, model_folder):
    hub.refuses_commits = True
    user(
        f"""
        options = ["--tokens=99", "--output=my head", "--push-to-hub=me/head", "--private"]
        status, messages = cli("train", "--model", {str(model_folder)!r}, *options)
        assert status == 1 and "selfspec push 'my head' me/head --private" in messages, messages
        """,
        HF_TOKEN=TOKEN,
    )
    hub.refuses_commits = False
    user('assert cli("push", "my head", "me/head", "--private")[0] == 0', HF_TOKEN=TOKEN)
    assert "selfspec_config.json" in hub.files("me/head")


@pytest.mark.slow
def test_a_push_does_no_harm(hub, user, model_folder, adapter_folder):
    ours = read_all(adapter_folder)
    edited = ours["README.md"] + b"\nMy notes.\n"
    hub.add("me/public", {".gitattributes": b""})
    hub.add("me/model", read_all(model_folder) | {"README.md": b"My model"})
    hub.add("me/notes", {"README.md": b"My notes"})
    hub.add("me/edited", ours | {"README.md": edited})
    hub.add("me/unedited", ours)
    before = {name: hub.files(name) for name in ("me/public", "me/model")}
    user(
        f"""
        train = ["train", "--model", {str(model_folder)!r}, "--output=head", "--push-to-hub"]
        for command in (["push", {str(adapter_folder)!r}], train):
            for arguments, cause in ((["me/public", "--private"], "is public"), (["me/model"], "holds a model")):
                status, messages = cli(*command, *arguments)
                assert status == 1 and cause in messages and "%" not in messages, messages
        for name in ("notes", "edited", "unedited"):
            status, messages = cli("push", {str(adapter_folder)!r}, "me/" + name)
            assert status == 0 and ("stays as it is" in messages) == (name != "unedited"), messages

        import os
        os.environ["HF_TOKEN"] = {READ_ONLY_TOKEN!r}
        status, messages = cli(*train, "me/public")
        assert status == 1 and "may write there" in messages and "%" not in messages, messages
        """,
        HF_TOKEN=TOKEN,
    )
    assert before == {name: hub.files(name) for name in before}
    assert [hub.files(f"me/{name}")["README.md"] for name in ("notes", "edited")] == [b"My notes", edited]
    assert "selfspec_config.json" in hub.files("me/notes")
    assert b'from_pretrained("me/unedited"' in hub.files("me/unedited")["README.md"]


def test_the_hubs_answers_are_read_rightly(hub, model_folder, adapter_folder, tmp_path):
    """In this process, so that the Hub can change between calls."""
    hub.add("maker/tiny", read_all(model_folder))
    hub.add("maker/other", read_all(model_folder))
    hub.add("me/head", read_all(adapter_folder))
    template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"

    def load(name):
        return SelfSpecModel.from_pretrained(name, cache_dir=tmp_path, token=False)

    with (
        mock.patch.multiple(constants, ENDPOINT=hub.url, HUGGINGFACE_CO_URL_TEMPLATE=template, HF_HUB_OFFLINE=False),
        mock.patch("time.sleep"),
    ):
        load("maker/tiny")
        hub.repos["maker/tiny"]["gated"] = True
        for hub.outage in (None, 503):
            assert load("maker/tiny").config.vocab_size == tiny.VOCABULARY
        for hub.outage in (503, 429, "cut"):
            for name in ("me/head", "maker/other"):
                with pytest.raises(SelfSpecError, match="Hub is unavailable"):
                    load(name)
