import json
import re
import shlex
import signal
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import openai
import peft
import pytest
from transformers import AutoModelForCausalLM

from selfspec.errors import SelfSpecError
from selfspec.model import runtime_of
from selfspec.server import grammars, preparing, transport, validation
from selfspec.server.lifecycle import Server
from selfspec.server.protocols import chat, completions, tools
from selfspec.server.transport import listen
from tests.server.running import expected, serving, wait_until

ROOT = Path(__file__).parents[2]
PAGE, WALK = ((ROOT / "docs" / name).read_text() for name in ("serving.md", "lora.md"))


def test_the_version_and_help_need_no_heavy_library():
    program = """
import contextlib, sys
from selfspec.cli import app, main
for arguments in (["--version"], ["--help"], *([c.callback.__name__, "--help"] for c in app.registered_commands)):
    with contextlib.suppress(SystemExit):
        main(arguments)
assert not {"torch", "numpy", "transformers", "fastapi", "datasets", "prompt_toolkit"} & set(sys.modules)
"""
    printed = subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True, check=True).stdout
    version = re.search(r'^version = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.MULTILINE)[1]
    assert printed.startswith(f"selfspec {version}\n")


@pytest.fixture
def serve(cli, model_folder):
    """Runs the command up to the point where it would wait for requests."""

    def run(*arguments):
        with mock.patch.object(Server, "run", autospec=True) as started, mock.patch("signal.signal"):
            status, _, messages = cli("serve", "--model", model_folder, "--port", 0, "--device", "cpu", *arguments)
        return status, messages, started.call_args and started.call_args[0][0]

    return run


def test_by_default_it_listens_on_loopback_and_trusts_no_client(serve, model_folder):
    status, messages, server = serve()
    assert f"Serving {model_folder} at http://127.0.0.1:" in messages
    assert f"{model_folder} runs on the CPU kernel, and drafts with n-gram lookup." in messages
    assert (status, server.api.access.api_key, runtime_of(server.worker.models.model).remember) == (0, None, True)
    assert not server.worker.sharing.trusts_clients
    assert not server.api.access.has_metrics
    assert serve("--remember")[2].worker.sharing.trusts_clients


def test_the_model_needs_no_flag(cli, model_folder):
    with mock.patch.object(Server, "run"), mock.patch("signal.signal"):
        assert f"Serving {model_folder} at" in cli("serve", model_folder, "--port", 0, "--device", "cpu")[2]


def test_a_log_hears_of_a_long_load(serve, model_folder):
    printed = []

    def load(*arguments):
        wait_until(lambda: len(printed) > 1)
        raise SelfSpecError("Enough.")

    with mock.patch.multiple("selfspec.cli.serve", REPORT_SECONDS=0.01, _load=load):  # noqa: SIM117
        with mock.patch("selfspec.cli.serve.console", mock.Mock(is_terminal=False, print=printed.append)):
            serve()
    assert printed[0] == f"Loading {model_folder}."
    assert re.fullmatch(r"Loading .*: \d+ s so far.", printed[1])


def test_the_flags_reach_the_server(serve, loras, model_folder, monkeypatch):
    monkeypatch.setenv("SELFSPEC_API_KEY", "sesame")
    _, _, server = serve("--no-remember", "--name=a", f"--lora=b={loras['tickets']}", "--max-model-len=99")
    assert list(server.api.models.served) == ["a", "b"]
    assert (server.api.access.api_key, server.api.context) == ("sesame", 99)
    assert serve("--metrics")[2].api.access.has_metrics
    assert not runtime_of(server.worker.models.model).remember


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--lora", "folder"], "NAME=PATH"),
        (["--lora", "a=b", "--lora", "a=c"], "Two models"),
        (["--api-key", ""], "not empty"),
        (["--allow-origin", "localhost:3000"], "a site such as"),
        (["--max-model-len", 513], "only 512 positions"),
    ],
)
def test_a_bad_flag(serve, arguments, words):
    status, messages, server = serve(*arguments)
    assert (status, server) == (1, None)
    assert words in messages


def test_a_lora_that_replaces_a_whole_layer_loads_beside_its_base(serve, model_folder, stock, tmp_path):
    config = peft.LoraConfig(task_type="CAUSAL_LM", modules_to_save=["lm_head"])
    tuned = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model_folder), config)
    tuned.base_model.lm_head.modules_to_save.default.weight.data.neg_()
    tuned.save_pretrained(tmp_path)
    with serving(serve(f"--lora=head={tmp_path}", "--name=tiny")[2]) as served:
        assert served.text(model="head") == expected(tuned) != expected(stock) == served.text()


@pytest.mark.parametrize("targets", ["all-linear", ["embed_tokens", "q_proj"]])
@pytest.mark.filterwarnings("ignore")
def test_a_dora_loads_beside_its_base_on_the_slower_path(serve, model_folder, stock, tmp_path, targets):
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, use_dora=True, init_lora_weights=False)
    (tuned := peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model_folder), config)).save_pretrained(
        tmp_path
    )
    for flags, tuned_name, base in (
        ([f"--lora=a={tmp_path}"], "a", "tiny"),
        ([f"--lora=a={tmp_path}", "--model", tmp_path], "a", "base"),
    ):
        _, messages, server = serve(*flags, "--name=tiny")
        assert "a runs through the model's own layers on cpu" in messages
        with serving(server) as served:
            assert (
                served.text(model=tuned_name) == expected(tuned.eval()) != expected(stock) == served.text(model=base)
            )


def test_the_signals_drain_and_reload(cli, model_folder):
    done = threading.Semaphore(0)
    spies = {name: mock.Mock(side_effect=lambda *_: done.release()) for name in ("drain", "reload")}
    with mock.patch.multiple(Server, run=mock.Mock(), **spies), mock.patch("signal.signal") as install:
        cli("serve", "--model", model_folder, "--port", 0, "--device", "cpu", "--shutdown-timeout", 7)
        handlers = dict(call.args for call in install.call_args_list)
        for number, name, arguments in ((signal.SIGHUP, "reload", ()), (signal.SIGTERM, "drain", (7,))):
            handlers[number](number, None)
            assert done.acquire(timeout=600)
            spies[name].assert_called_once_with(*arguments)


def test_a_name_hides_every_path(serve, loras, model_folder, stock):
    with serving(serve("--model", loras["tickets"], "--name=public")[2]) as served:
        assert [card.id for card in served.client.models.list()] == ["public", "base"]
        assert served.text(model="base") == expected(stock)
        for name in ("other", str(model_folder), loras["tickets"]):
            with pytest.raises(openai.NotFoundError) as caught:
                served.chat(model=name)
            assert "/" not in caught.value.response.text


def test_a_port_in_use_is_found_before_the_model_loads(serve):
    with listen("127.0.0.1", 0) as taken:
        assert "Change --port" in serve("--port", taken.getsockname()[1], "--model", "./no/such/model")[1]


def test_a_missing_extra(serve, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    assert 'needs llguidance. In selfspec\'s folder: pip install ".[serve]"' in serve()[1]


def test_the_page_states_each_limit():
    modules = (chat, completions, tools, grammars, preparing, transport, validation)
    limits = {name: value for module in modules for name, value in vars(module).items()}
    stated = re.findall(r"\d[\d,]*(?: MiB)?", PAGE.partition("## Limits")[2].partition("\n## ")[0])
    for name, value in limits.items():
        if name.startswith("MAX_"):
            assert (f"{value >> 20} MiB" if name.endswith("BYTES") else f"{value:,}") in stated, name


@pytest.mark.slow
def test_the_pages_commands(loras, tmp_path, monkeypatch, capsys):
    """As written, but for a shorter training and a free port."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    Path("my-lora").symlink_to(loras["tickets"])
    train, serve = (shlex.split(line) for line in re.findall(r"^selfspec .*", WALK, re.MULTILINE))
    place = train.index("--minutes")
    train[place : place + 2] = ["--tokens", "64"]
    subprocess.run([sys.executable, "-m", *train], check=True)
    with subprocess.Popen([sys.executable, "-m", *serve, "--port", "0"], stderr=subprocess.PIPE, text=True) as server:
        (watchdog := threading.Timer(900, server.kill)).start()
        try:
            port = next(found[1] for line in server.stderr if (found := re.match(r"Serving .*:(\d+)/v1", line)))
            page = WALK.replace(":8000", f":{port}")
            exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], scope := {})
            curl = re.search(r"^curl .*?(?=```)", page, re.DOTALL | re.MULTILINE)[0]
            answer = json.loads(subprocess.run(["sh", "-c", curl], stdout=subprocess.PIPE, check=True).stdout)
            server.send_signal(signal.SIGTERM)
            assert server.wait() == 0
        finally:
            watchdog.cancel()
            server.kill()
    text = expected(peft.AutoPeftModelForCausalLM.from_pretrained("my-lora"), scope["messages"], 100)
    assert capsys.readouterr().out == answer["choices"][0]["message"]["content"] == text
