import io
import json
import shutil
from unittest import mock

import pytest
import torch

from selfspec import SelfSpecError
from selfspec.loading.base import quantization
from selfspec.training.checkpoint import Progress, describe_loading, loader_to_resume
from tests.cli.test_commands import stock_answer, user

OWN_CODE = """from transformers import LlamaConfig, LlamaForCausalLM
class OwnConfig(LlamaConfig):
    model_type = "own"
class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.mark.parametrize("command", ["generate Hi", "chat", "bench", "tune"])
@pytest.mark.parametrize(("flag", "drafts"), [("--low-bit-draft", True), ("--no-low-bit-draft", False)])
def test_the_flags_reach_the_loader(cli, model_folder, command, flag, drafts):
    with mock.patch("selfspec.model.load_base", side_effect=SelfSpecError("Far enough.")) as load:
        cli(*command.split(), "--model", model_folder, flag, "--quantize", "4bit", "--trust-remote-code")
    assert load.call_args.kwargs == {
        "pack": True,
        "quantize": "4bit",
        "low_bit_draft": drafts,
        "trust_remote_code": True,
    }


@pytest.mark.parametrize("command", ["generate Hi", "chat"])
def test_a_system_prompt_comes_first(cli, model_folder, monkeypatch, command):
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n"))
    text = cli(*command.split(), "--model", model_folder, "--system", "Be brief.", "--max-new-tokens", 12)[1]
    turns = [{"role": "system", "content": "Be brief."}, user("Hi")]
    assert text == stock_answer(model_folder, turns, max_new_tokens=12) + "\n"


def test_a_models_own_code_runs_only_if_it_is_trusted(cli, model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("sys.stdin", io.StringIO())
    folder = shutil.copytree(model_folder, tmp_path / "model")
    (folder / "own.py").write_text(OWN_CODE)
    config = json.loads((folder / "config.json").read_text())
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "own", "auto_map": classes}))
    command = ("generate", "Hi", "--model", folder, "--max-new-tokens", 8)
    assert "if you trust it, add --trust-remote-code" in cli(*command)[2]
    assert cli(*command, "--trust-remote-code")[1] == stock_answer(model_folder, [user("Hi")], max_new_tokens=8) + "\n"


def test_a_run_resumes_in_the_quantisation_that_it_began_with():
    def began(loader):
        return Progress.model_construct(identity={"loading": describe_loading(loader)})

    cpu = torch.device("cpu")
    ours = {"device": cpu, "quantize": "4bit", "revision": "v1"}
    theirs = {"device": cpu, "quantization_config": quantization("4bit", cpu, None), "revision": "v1"}
    assert loader_to_resume(began(ours), ours) == ours
    assert describe_loading(loader_to_resume(began(theirs), ours)) == describe_loading(theirs)
    assert loader_to_resume(began(theirs), {"device": cpu}) == {"device": cpu}
