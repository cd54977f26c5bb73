"""Every command on every kind of model and head, held against stock transformers and peft."""

import io
import json
import re
import shlex
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import openai
import peft
import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load, load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from selfspec.adapter.files import load_adapter
from selfspec.cli import app
from selfspec.model import SelfSpecModel
from selfspec.server.lifecycle import Server
from selfspec.server.transport import url
from tests import tiny
from tests.fake_hub import TOKEN, FakeHub
from tests.heads.test_mtp import save_with_head
from tests.loading.test_checkpoint_formats import gguf_file  # noqa: F401
from tests.shrinking import save_small

KINDS = ["dense", "hybrid", "MoE", "wrapper", "GGUF", "LoRA", "DoRA"]
FAMILIES = {"hybrid": "qwen3_5_text", "MoE": "qwen3_moe", "wrapper": "gemma3"}  # or else a Llama
# No dense family has an MTP head, and transformers reads none from a GGUF file.
WITH_MTP = {
    "hybrid": "qwen3_5_text",
    "MoE": "glm4_moe",
    "wrapper": "qwen3_5",
    "LoRA": "glm4_moe",
    "DoRA": "qwen3_5_text",
}
PAIRS = [(kind, head) for kind in KINDS for head in ("none", "exit", "eagle3")]
PAIRS += [(kind, head) for kind in WITH_MTP for head in ("own", "mtp")]  # as it came, and tuned
QUICK = [("hybrid", "none"), ("GGUF", "exit"), ("LoRA", "eagle3"), ("MoE", "own"), ("hybrid", "mtp")]
TOKENS = 6
SHORT, ON_CPU = ("--max-new-tokens", TOKENS), ("--device", "cpu")
HI = [{"role": "user", "content": "Hi"}]


@dataclass
class Case:
    kind: str
    head: str
    base: Path
    model: Path  # what a user gives as --model: the head, if one was trained
    stock: Any
    tokenizer: Any

    @property
    def is_trained(self):
        return self.model != self.base

    def answer(self, messages=HI, model=None):
        inputs = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        output = (model or self.stock).generate(**inputs, max_new_tokens=TOKENS, do_sample=False)
        return self.tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def save_base(folder, kind, head):
    if head in ("own", "mtp"):
        stock = save_with_head(folder / "base", WITH_MTP[kind])
    else:
        stock = save_small(folder / "base", FAMILIES.get(kind, "llama"))
    if kind not in ("LoRA", "DoRA"):
        return folder / "base", stock
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "o_proj"], use_dora=kind == "DoRA")
    tuned = peft.get_peft_model(stock, config).eval()
    for weight in tuned.parameters():
        weight.data += 0.2 * torch.randn_like(weight) * weight.requires_grad
    tuned.save_pretrained(folder / "my tune")
    return folder / "my tune", tuned


def train_command(folder, base, head):
    (folder / "recipe.yaml").write_text("answer_tokens: 8\nteacher_rows: 4\nepochs: 1\nvocabulary: 100")
    (folder / "data.txt").write_text("".join(f"Add {n}\n" for n in range(10)))
    files = ("--recipe", folder / "recipe.yaml", "--data", folder / "data.txt", "--output", folder / "head")
    return ["train", "--model", base, "--head", head, "--tokens", 32, *files, *ON_CPU]


@pytest.fixture(scope="module", autouse=True)
def brief_timings():
    with (
        mock.patch.multiple("selfspec.training.trial", LEAST_PROMPTS=1, NEW_TOKENS=4, WARM_UP_TOKENS=2),
        mock.patch("selfspec.bench.results.WARM_UP_TOKENS", 2),
        mock.patch("selfspec.bench.limits.PROBE_SHAPE", (64, 64)),
        mock.patch("selfspec.bench.results.can_plot", lambda: False),
    ):
        yield


@pytest.fixture(
    scope="module",
    params=[pytest.param(pair, id="-".join(pair), marks=[pytest.mark.slow] * (pair not in QUICK)) for pair in PAIRS],
)
def case(request, tmp_path_factory):
    (kind, head), folder = request.param, tmp_path_factory.mktemp("case")
    if kind == "GGUF":
        base = request.getfixturevalue("gguf_file")
        stock = AutoModelForCausalLM.from_pretrained(base.parent, gguf_file=base.name, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(base.parent, gguf_file=base.name)
    else:
        (base, stock), tokenizer = save_base(folder, kind, head), tiny.make_tokenizer()
    if head in ("none", "own"):
        return Case(kind, head, base, base, stock, tokenizer)
    app(list(map(str, train_command(folder, base, head))), standalone_mode=False)
    return Case(kind, head, base, folder / "head", stock, tokenizer)


@pytest.fixture
def succeed(cli):
    def run(*arguments):
        status, text, messages = cli(*arguments)
        assert status == 0, messages
        return text, messages

    return run


@pytest.fixture
def prompts(tmp_path):
    (tmp_path / "prompts.txt").write_text("Hi\n")
    return "--prompts", tmp_path / "prompts.txt", "--json", tmp_path / "report.json"


def test_train(case, succeed, tmp_path):
    """With no head, the kind's other cases have trained one. An MTP head must not get in the way."""
    if case.head == "none":
        assert SelfSpecModel.from_pretrained(case.model, device="cpu")._runtime.heads is None
        return
    if case.head == "own":
        succeed(*train_command(tmp_path, case.base, "exit"))
    config = load_adapter(case.model if case.is_trained else tmp_path / "head").config
    assert (config.kind.kind, config.training.tokens) == (case.head.replace("own", "exit"), 32)
    assert config.exits[0].agreement is not None and config.speed.over_plain > 0


def test_generate(case, succeed):
    method = "auto" if case.head == "none" else "tree"  # which is refused if the head was not found
    text, _ = succeed("generate", "Hi", "--model", case.model, "--speculation", method, *SHORT, *ON_CPU)
    assert text == case.answer() + "\n"


def test_chat(case, succeed, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\nMore\n/reset\nHi\n"))
    first = case.answer()
    second = case.answer([*HI, {"role": "assistant", "content": first}, {"role": "user", "content": "More"}])
    assert succeed("chat", "--model", case.model, *SHORT, *ON_CPU)[0] == f"{first}\n{second}\n{first}\n"


def test_bench(case, succeed, prompts):
    peers = ["--peers"] * (case.head == "none")  # which have nothing to do with a head
    succeed("bench", "--model", case.model, *prompts, *peers, "--max-new-tokens", 4, *ON_CPU)
    rows = json.loads(prompts[-1].read_text())["contestants"]
    ours = {name: row["same_output"] for name, row in rows.items() if name in ("off", "no head", "auto")}
    assert ours == dict.fromkeys(["off", "auto"] + ["no head"] * (case.head != "none"), 1)


def test_tune(case, succeed, prompts, tmp_path, monkeypatch):
    monkeypatch.setenv("SELFSPEC_CACHE", str(tmp_path))
    succeed("tune", "--model", case.model, *prompts, "--max-new-tokens", 3, *ON_CPU)
    report, (stored,) = json.loads(prompts[-1].read_text()), tmp_path.glob("tuning-*.json")
    assert json.loads(stored.read_text()) == report["tuning"]
    assert ("sequoia" in [setup["name"] for setup in report["setups"]]) == (case.head != "none")


def test_export(case, succeed, tmp_path):
    merge = ["--merge"] * (case.kind in ("LoRA", "DoRA"))
    succeed("export", tmp_path / "out", "--model", case.model, *merge, "--dtype", "fp32", *ON_CPU)
    loader = type(case.stock) if case.kind == "wrapper" else AutoModelForCausalLM
    served = loader.from_pretrained(tmp_path / "out", trust_remote_code=True)
    assert case.answer(model=served) == case.answer()
    heads = served._selfspec._runtime.heads
    assert (heads.specs[0].kind if heads else "none") == case.head.replace("own", "mtp")


def test_export_with_the_head_put_back(case, cli, tmp_path):
    status, _, messages = cli("export", tmp_path / "out", "--model", case.model, "--format", "mtp", *ON_CPU)
    if case.head != "mtp":
        assert (status, list(tmp_path.iterdir())) == (1, []) and "--head mtp" in messages
        return
    assert status == 0 and "vllm serve" in messages, messages
    assert case.answer(model=AutoModelForCausalLM.from_pretrained(tmp_path / "out")) == case.answer()
    torch.testing.assert_close(load_file(tmp_path / "out/model-mtp.safetensors"), load_adapter(case.model).heads[0])


@pytest.mark.parametrize("format", ["eagle3", "gguf"])
def test_export_for_another_engine(case, cli, succeed, tmp_path, monkeypatch, format):
    monkeypatch.chdir(tmp_path)
    status, _, messages = cli("export", "out", "--model", case.model, "--format", format, *ON_CPU)
    if case.head != "eagle3":
        assert (status, list(tmp_path.iterdir())) == (1, []) and "--head eagle3" in messages
        return
    assert status == 0 and Path("out").exists(), messages
    if format == "eagle3":
        tensors = load_file("out/model.safetensors")
        rows = case.stock.get_output_embeddings().weight[tensors["t2d"]]
        assert torch.equal(tensors["lm_head.weight"], rows.bfloat16())
    if format == "eagle3" and case.kind in ("LoRA", "DoRA"):
        succeed(*shlex.split(re.search(r"^selfspec (export .* --merge)$", messages, re.MULTILINE)[1]))
        whole = shlex.split(re.search(r"^vllm serve (.*)", messages, re.MULTILINE)[1])[0]
        assert not Path(whole, "adapter_config.json").exists()
        assert case.answer(model=AutoModelForCausalLM.from_pretrained(whole)) == case.answer()


@pytest.fixture(scope="module")
def fake_hub():
    with FakeHub() as hub:
        yield hub
        hub.shutdown()


def test_push(case, cli, fake_hub, monkeypatch):
    template = fake_hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    settings = {"ENDPOINT": fake_hub.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
    for name, value in (settings | {"HF_HUB_DISABLE_XET": True, "HF_HUB_DISABLE_TELEMETRY": True}).items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    status, _, messages = cli("push", case.model, repository := f"me/{case.kind}-{case.head}")
    if not case.is_trained:
        assert status == 1 and "not a selfspec adapter" in messages and repository not in fake_hub.repos
        return
    assert status == 0, messages
    files = fake_hub.files(repository)
    for path in case.model.rglob("*.safetensors"):
        pushed = load(files[path.relative_to(case.model).as_posix()])
        torch.testing.assert_close(pushed, load_file(path), rtol=0, atol=0)
    assert not any(case.base.parent.name.encode() in content for content in files.values())


def test_serve(case, succeed):
    answers, run = [], Server.run

    def ask_once(server, listener):
        (thread := threading.Thread(target=run, args=[server, listener], daemon=True)).start()
        try:
            with openai.OpenAI(base_url=url(listener), api_key="none", max_retries=0) as client:
                reply = client.chat.completions.create(model="it", messages=HI, max_tokens=TOKENS, temperature=0)
            answers.append(reply.choices[0].message.content.strip())
        finally:
            server.stop()
            thread.join()

    with mock.patch.object(Server, "run", ask_once), mock.patch("signal.signal"):
        succeed("serve", "--model", case.model, "--name", "it", "--port", 0, *ON_CPU)
    assert answers == [case.answer().strip()]
