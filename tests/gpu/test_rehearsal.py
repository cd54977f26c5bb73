"""Whole commands, each in a new process that seems to have a GPU and has no network. Nothing is loaded beforehand."""

import http.client
import json
import os
import re
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from tests import tiny
from tests.shrinking import save_small

pytestmark = pytest.mark.slow

H100 = "9.0"
T4 = "7.5"
V100 = "7.0"
HELLO = [{"role": "user", "content": "Hello"}]
TOKENS = 16


@pytest.fixture
def start(tmp_path):
    def start(gpu, *arguments):
        empty = {"HF_HOME": tmp_path / "hub", "HF_HUB_CACHE": tmp_path / "hub"}
        settings = os.environ | empty | {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "YES", "PYTHONUTF8": "1"}
        command = [sys.executable, "-m", "tests.gpu.rehearsing", gpu, *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
        return subprocess.Popen(command, env=settings, cwd=Path(__file__).parents[2], **pipes)

    return start


def finish(process, graphs=True):
    """Its stdout and stderr, if it has succeeded."""
    output, log = process.communicate()
    assert process.returncode == 0, output + log
    assert ("Graphs: 0" not in log) == graphs and "cannot be" not in output + log, output + log
    return output, " ".join(log.split())


def answer_of_stock(folder):
    tokenizer = tiny.make_tokenizer()
    inputs = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    output = AutoModelForCausalLM.from_pretrained(folder).generate(**inputs, max_new_tokens=TOKENS)
    return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def test_doctor(start, model_folder):
    report, _ = finish(start(H100, "doctor", "--shape", "tiny", "--model", model_folder))
    assert report.count("replayed as CUDA graphs") == 2 and report.endswith("Every check passed.\n")


@pytest.mark.parametrize(("gpu", "head"), [(H100, "exit"), (H100, "eagle3"), (T4, "exit")])
def test_train_and_then_generate(start, gpu, head, tmp_path):
    model = tiny.save_model(tmp_path / "model", dtype=torch.bfloat16)
    output = tmp_path / "head"
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("{answer_tokens: 24, prompt_tokens: 400, step_tokens: 512}")
    training = ("--head", head, "--tokens", 600, "--recipe", recipe, "--output", output)
    finish(start(gpu, "train", "--model", model, *training))
    assert json.loads((output / "selfspec_config.json").read_text())["training"]["hardware"] == "a pretend GPU"
    _, log = finish(start(gpu, "generate", "Hello", "--model", output, "--max-new-tokens", TOKENS))
    assert ("runs in float16" in log) == (gpu == T4)


@pytest.mark.parametrize("gpu", [H100, V100])
def test_generate_writes_stocks_text_and_passes_over_a_gpu_that_torch_cannot_use(start, gpu, model_folder, tmp_path):
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text(json.dumps({"messages": HELLO}))
    files = ("--prompts", prompts, "--output", tmp_path / "answers.jsonl")
    process = start(gpu, "generate", "--model", model_folder, *files, "--max-new-tokens", TOKENS)
    _, log = finish(process, graphs=gpu == H100)
    assert answer_of_stock(model_folder) in json.loads((tmp_path / "answers.jsonl").read_bytes()).values()
    assert log.count("has no code for this GPU") == (gpu == V100)


def test_generate_with_a_lora_of_a_hybrid_mixture(start, tmp_path):
    base = tmp_path / "base"
    save_small(base, "qwen3_5_moe_text", torch.bfloat16)
    config = LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "out_proj"], init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(tmp_path / "lora")
    finish(start(H100, "generate", "Hello", "--model", tmp_path / "lora", "--temperature", 1, "--max-new-tokens", 8))


def test_serve(start, model_folder, adapter_folder):
    server = start(H100, "serve", "--model", adapter_folder, "--name", "tiny", "--port", 0)
    try:
        log = ""
        while not (address := re.search(r"http://(127\.0\.0\.1:\d+)", log)):
            line = server.stderr.readline()
            log += line
            assert line, log
        request = json.dumps({"model": "tiny", "messages": HELLO, "max_tokens": TOKENS, "temperature": 0})
        with closing(http.client.HTTPConnection(address[1])) as client:
            client.request("POST", "/v1/chat/completions", request, {"Content-Type": "application/json"})
            reply = json.load(client.getresponse())
    finally:
        server.terminate()
    finish(server)
    assert "cannot be" not in log
    assert reply["choices"][0]["message"]["content"] == answer_of_stock(model_folder)


def test_the_gpu_tests_are_collected_without_the_other_tests_libraries():
    hide = "sys.modules.update(dict.fromkeys(['anthropic', 'openai', 'hypothesis', 'scipy', 'datasets']))"
    collect = "pytest.main(['-m', 'gpu', '--collect-only', '-q', '--disable-plugin-autoload'])"
    command = [sys.executable, "-c", f"import pytest, sys; {hide}; sys.exit({collect})"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0 and "[cuda" in done.stdout, done.stdout + done.stderr
