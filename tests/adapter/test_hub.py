"""The real Hub client against a fake Hub. The client reads its settings at import, so each user is a new process."""

import json
import os
import subprocess
import sys
import textwrap

import pytest
import yaml

from tests import tiny
from tests.fake_hub import TOKEN, FakeHub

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


def test_the_round_trip(hub, user, tmp_path):
    base = tiny.save_model(tmp_path / "secret-folder")
    (base / "README.md").write_text("---\nlicense: mit\n---\n")
    hub.commits["a" * 40] = {path.name: path.read_bytes() for path in base.iterdir()}
    hub.repos["maker/tiny"] = {"private": False, "refs": {"main": "a" * 40}}
    hub.repos["maker/gated"] = {"private": False, "gated": True, "refs": {}}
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


def test_a_failed_upload_keeps_the_adapter_and_says_how_to_retry(hub, user, model_folder):
    hub.refuses_commits = True
    user(
        f"""
        options = ["--tokens=99", "--output=head", "--push-to-hub=me/head"]
        status, messages = cli("train", "--model", {str(model_folder)!r}, *options)
        assert status == 1 and "selfspec push head me/head" in messages, messages
        """,
        HF_TOKEN=TOKEN,
    )
    hub.refuses_commits = False
    user('assert cli("push", "head", "me/head")[0] == 0', HF_TOKEN=TOKEN)
    assert "selfspec_config.json" in hub.files("me/head")
