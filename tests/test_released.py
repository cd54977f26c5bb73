"""Everything that a release offered. Add to these lists, and never take from them."""

import inspect
import json
import runpy
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import typer.main
from transformers import AutoModelForCausalLM, pipeline

from selfspec import serving
from selfspec.cli import app
from selfspec.heads.learning.recipe import load_recipe
from selfspec.model import SelfSpecModel
from tests import tiny
from tests.adapter.test_stored_formats import STORED
from tests.harness import assert_same

ROOT = Path(__file__).parents[1]
DRAFT = "speculation='auto', draft_length=None, draft_width=None, draft_size=None"
# from_pretrained's `remember` was True. The changelog has the upgrade step.
SIGNATURES = {
    SelfSpecModel: "base, adapter=None, compile=None, source=None, remember=None",
    SelfSpecModel.from_pretrained: "name, adapter=None, compile=None, *, base=None, adapter_revision=None, "
    "base_revision=None, pack=True, quantize=None, low_bit_draft=None, remember=None, **kwargs",
    SelfSpecModel.from_model: "base, adapter=None, compile=None, *, remember=None",
    SelfSpecModel.generate: f"self, *args, {DRAFT}, **kwargs",
    SelfSpecModel.custom_generate: f"self, model, input_ids, {DRAFT}, **prepared",
    SelfSpecModel.forget: "self",
    SelfSpecModel.forward: "self, *args, **kwargs",
    SelfSpecModel.save_pretrained: "self, folder",
    SelfSpecModel.push_to_hub: "self, repo_id, *, private=None, token=None, revision=None, commit_message=None",
    serving.generate: "model, **arguments",
}
METHODS = "auto off tree speculative spectr specinfer sequoia block spectr-gbv spectr-block"
STATS = "new_tokens rounds drafted accepted draft_levels tokens_per_round acceptance_rate"
LOADING = "--model --device --dtype --quantize --trust-remote-code"
RUNNING = f"{LOADING} --adapter --compile --no-compile --low-bit-draft --no-low-bit-draft"
DATA = "--split --data-config --column"
ANSWERING = f"{RUNNING} --max-new-tokens --temperature --seed"
TIMING = f"{ANSWERING} {DATA} --prompts --per-task --json --plot"
COMMANDS = {
    "generate": f"prompt {ANSWERING} {DATA} --show-drafts --speculation --system --prompts --output",
    "chat": f"{ANSWERING} --show-drafts --system",
    "serve": f"{RUNNING} --name --lora --host --port --api-key --metrics-key --allow-origin --allow-host "
    "--max-running --cache-memory --max-queue --max-model-len --shutdown-timeout --remember --no-remember",
    "train": f"{LOADING} {DATA} --output --tokens --minutes --head --exit-layers --init --recipe --seed --overwrite "
    "--push-to-hub --private --tracker --data --keep-answers --answer-column --system --revision",
    "bench": f"{TIMING} --memory --peers --assistant --llama-cpp",
    "tune": TIMING,
    "push": "adapter repository --private",
    "export": f"output {LOADING} --adapter --merge --format",
    "doctor": f"{RUNNING} --shape",
}
CHOICES = """--dtype=auto --dtype=bfloat16 --dtype=float16 --dtype=float32 --dtype=bf16 --dtype=fp16 --dtype=fp32
--quantize=4bit --quantize=8bit --device=cpu --device=auto"""
KINDS = """train --head=exit --output=head
train --head=eagle3 --output=head
train --head=mtp --output=head
export folder --format=eagle3
export folder --format=gguf
export folder --format=mtp"""
VARIABLES = "LLAMA_CPP SELFSPEC_API_KEY SELFSPEC_CACHE SELFSPEC_KERNEL SELFSPEC_METRICS_KEY SELFSPEC_PREFIX_CACHE_MB"
RECIPE = (
    "{tokens: 9, seed: 1, exit_layers: [1], rank: 2, vocabulary: 3, prompt_tokens: 8, answer_tokens: 4, "
    "sampled_share: 0.5, teacher_rows: 5, buffer_tokens: 16, epochs: 3, step_tokens: 8, learning_rate: 0.1, "
    "unroll: 3, state_weight: 0.5, prefix_only_share: 0.25, minutes: null}"
)


@pytest.mark.parametrize("function", SIGNATURES, ids=lambda function: function.__qualname__)
def test_a_call_that_fitted_still_fits(function):
    released = inspect.signature(eval(f"lambda {SIGNATURES[function]}: None")).parameters.values()
    now = list(inspect.signature(function).parameters.values())
    for place, old in enumerate(released):
        new = next(new for new in now if new.name == old.name)
        assert (new.kind, new.default) == (old.kind, old.default)
        assert old.kind != old.POSITIONAL_OR_KEYWORD or now.index(new) == place


@pytest.mark.parametrize("speculation", METHODS.split())
def test_each_method_and_its_stats(model_folder, adapter_folder, speculation):
    model = SelfSpecModel.from_pretrained(model_folder, adapter_folder, device="cpu")
    shape = {} if speculation == "off" else {"draft_length": 2, "draft_width": 1, "draft_size": 2}
    ours = {"speculation": speculation} | shape
    stats = assert_same(tiny.make_model(), model, tiny.prompts(9), ours=ours, max_new_tokens=6).stats
    assert all(getattr(stats, name) >= 0 for name in STATS.split())


def test_attributes_and_the_pipeline(model_folder, adapter_folder):
    model = SelfSpecModel.from_pretrained(adapter_folder, base=model_folder, device_map="cpu", dtype="float32")
    assert model.config is model.base.config and model.generation_config is model.base.generation_config
    assert (model.device.type, model.dtype, model.name_or_path) == ("cpu", torch.float32, str(model_folder))
    pipe = pipeline("text-generation", model=model, tokenizer=model.tokenizer, device="cpu")
    assert pipe("Hi", max_new_tokens=2)[0]["generated_text"].startswith("Hi")


@pytest.mark.parametrize("command", COMMANDS)
def test_each_commands_options(command):
    options = typer.main.get_command(app).commands[command].params
    parameters = [name for option in options for name in option.opts + option.secondary_opts]
    released = COMMANDS[command].split()
    assert set(released) <= set(parameters)
    arguments = [name for name in released if name[0] != "-"]
    assert [name for name in parameters if name[0] != "-"][: len(arguments)] == arguments


@pytest.mark.parametrize("choice", CHOICES.split())
def test_each_choice_gets_as_far_as_the_model(cli, choice):
    assert "neither a folder nor a Hub id" in cli("generate", "Hi", "--model=./no/such/model", choice)[2]


@pytest.mark.parametrize("command", KINDS.splitlines())
def test_each_kind_and_format_gets_as_far_as_the_model(cli, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "neither a folder nor a Hub id" in cli(*command.split(), "--model=./no/such/model")[2]


@pytest.mark.parametrize("variable", VARIABLES.split())
def test_each_variable_is_still_read(variable):
    assert any(f'"{variable}"' in path.read_text("utf-8") for path in (ROOT / "selfspec").rglob("*.py"))


def test_train_py(model_folder, tmp_path, monkeypatch):
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    assert load_recipe(tmp_path / "recipe.yaml").prefix_only_share == 0.25
    monkeypatch.setattr(sys, "argv", ["train.py", f"--model={model_folder}", f"--output={tmp_path}", "--tokens=16"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(ROOT / "train" / "train.py"), run_name="__main__")
    assert SelfSpecModel.from_pretrained(tmp_path)


@pytest.mark.filterwarnings("ignore:.*other weights")
def test_a_stored_tuning_is_found_and_read(model_folder, tmp_path, monkeypatch):
    (path,) = (STORED / "tuning-1").iterdir()
    shutil.copy(path, tmp_path)
    monkeypatch.setenv("SELFSPEC_CACHE", str(tmp_path))
    with (
        mock.patch("selfspec.runtime.older_tunings.describe", return_value="any CPU"),
        mock.patch("selfspec.runtime.tuning.best_exit", return_value=mock.Mock(layer=2)),  # unlike the stored choice
    ):
        model = SelfSpecModel.from_pretrained(model_folder, STORED / "adapter-2", device="cpu")
    stored = json.loads(path.read_text())
    assert model._runtime.tuning.exit_layer == stored["exit_layer"]
    assert model._runtime.tuning.costs.passes != stored["costs"]["passes"]  # those were an older kernel's


def test_a_stored_export_speculates():
    model = AutoModelForCausalLM.from_pretrained(STORED / "exported", trust_remote_code=True)
    stock, ours = AutoModelForCausalLM.from_pretrained(STORED / "exported"), {"speculation": "tree"}
    assert assert_same(stock, model, tiny.prompts(9), ours=ours, max_new_tokens=6).stats.drafted


@pytest.mark.parametrize(("variable", "value"), [("SELFSPEC_KERNEL", "0"), ("CC", "false")])
def test_the_environment_can_rule_the_kernel_out(variable, value, tmp_path, monkeypatch):
    from selfspec.backends.cpu.kernel.library import load_library

    monkeypatch.setenv(variable, value)
    monkeypatch.setenv("SELFSPEC_CACHE", str(tmp_path))
    assert load_library.__wrapped__() is None


def test_an_export_brings_its_head_to_from_pretrained():
    model = SelfSpecModel.from_pretrained(STORED / "exported", device="cpu")
    stock = AutoModelForCausalLM.from_pretrained(STORED / "exported")
    assert_same(stock, model, tiny.prompts(9), ours={"speculation": "tree"}, max_new_tokens=12)  # which needs a head
