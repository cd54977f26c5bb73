import logging
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, pipeline

from selfspec.model import SelfSpecModel
from tests import tiny
from tests.harness import Recorder
from tests.loading.fine_tunes import KINDS


@pytest.fixture(scope="module")
def base(model_folder):
    return AutoModelForCausalLM.from_pretrained(model_folder)


@pytest.fixture
def exported(cli, adapter_folder, tmp_path):
    assert cli("export", tmp_path / "served", "--model", adapter_folder)[0] == 0
    return tmp_path / "served"


@pytest.mark.parametrize("prompt", ["Hello", [{"role": "user", "content": "Hello"}], ["Hi", "Good morning"]])
def test_the_text_generation_pipeline(base, adapter_folder, prompt, caplog):
    model = SelfSpecModel.from_pretrained(adapter_folder, device="cpu")
    texts = []
    for candidate, extra in ((base, {}), (model, {"speculation": "tree"})):
        pipe = pipeline(
            "text-generation", model=candidate, tokenizer=tiny.make_tokenizer(), device="cpu", batch_size=2
        )
        torch.manual_seed(0)
        texts.append(pipe(prompt, max_new_tokens=12, do_sample=prompt == "Hello", **extra))
    assert texts[0] == texts[1]
    assert "cannot serve" not in caplog.text


def test_other_libraries_raise_no_false_alarms(model_folder, caplog, monkeypatch):
    model = SelfSpecModel.from_pretrained(model_folder, device="cpu")
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    pipeline("text-generation", model=model, tokenizer=model.tokenizer, device="cpu")
    logging.getLogger("bitsandbytes.backends.cpu.ops").warning("Failed to load CPU gemm_4bit_forward: %s", "trust")
    logging.getLogger("transformers.pipelines.base").error("Another error")
    assert {record.message for record in caplog.records if not record.name.startswith("selfspec")} == {"Another error"}


@pytest.mark.parametrize("family", ["llama3", "qwen2", "qwen3_moe", "gpt2"])
def test_packed_weights_are_counted(family, tmp_path):
    stock = AutoModelForCausalLM.from_pretrained(tiny.save_model(tmp_path, family))
    model = SelfSpecModel.from_pretrained(tmp_path, device="cpu")
    assert model.num_parameters() == stock.num_parameters()
    assert model.num_parameters(exclude_embeddings=True) == stock.num_parameters(exclude_embeddings=True)
    assert model.get_memory_footprint() == pytest.approx(stock.get_memory_footprint(), rel=0.1)


@pytest.mark.parametrize("loaded", ["base", "my tune"])
def test_tying_the_weights_as_lm_eval_does_changes_nothing(loaded, tmp_path):
    KINDS["saved ends, tied"].save(tmp_path)
    model = SelfSpecModel.from_pretrained(tmp_path / loaded, device="cpu")
    ids = tiny.prompts(9)["input_ids"]
    before = model(ids).logits
    model.eval().tie_weights()
    assert torch.equal(model(ids).logits, before)


def test_as_custom_generate(base, adapter_folder):
    hook = SelfSpecModel.from_model(base, adapter_folder).custom_generate
    inputs = tiny.prompts(7) | {"max_new_tokens": 20}
    ours = Recorder()
    theirs = Recorder()
    output = base.generate(
        **inputs, custom_generate=hook, speculation="tree", streamer=ours, return_dict_in_generate=True
    )
    assert torch.equal(output.sequences, base.generate(**inputs, streamer=theirs))
    assert output.stats.accepted
    assert ours.events == theirs.events
    for unserved in ({"num_beams": 2}, {"position_ids": torch.arange(7)[None] * 2}):
        assert torch.equal(
            base.generate(**inputs, **unserved, custom_generate=hook), base.generate(**inputs, **unserved)
        )


def test_an_exported_model_speculates_in_its_own_generate(base, exported):
    model = AutoModelForCausalLM.from_pretrained(exported, trust_remote_code=True)
    inputs = tiny.prompts(7)
    output = model.generate(inputs["input_ids"], max_new_tokens=20, speculation="tree", return_dict_in_generate=True)
    assert torch.equal(output.sequences, base.generate(**inputs, max_new_tokens=20))
    assert output.stats.accepted


@contextmanager
def served(folder, log):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [
        Path(sys.executable).with_name("transformers"),
        "serve",
        folder,
        "--trust-remote-code",
        "--device",
        "cpu",
    ]
    with log.open("w") as file:
        server = subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)], stdout=file, stderr=file)
    try:
        for _ in range(600):
            assert server.poll() is None, log.read_text()
            with socket.socket() as client:
                if client.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        server.kill()
        server.wait()


@pytest.mark.slow
def test_an_openai_client_gets_speculative_output_from_transformers_serve(base, exported, tmp_path, monkeypatch):
    openai = pytest.importorskip("openai")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    stub = exported / "custom_generate" / "generate.py"
    stub.write_text(
        stub.read_text().replace("    return speculate", "    print('speculating', flush=True)\n    return speculate")
    )
    tokenizer = tiny.make_tokenizer()
    messages = [{"role": "user", "content": "Hello"}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    answer = base.generate(**inputs, max_new_tokens=16)[0, inputs["input_ids"].shape[1] :]
    with served(exported, tmp_path / "log") as url:
        client = openai.OpenAI(base_url=url, api_key="unused", max_retries=0, timeout=60)
        request = {"model": str(exported), "messages": messages, "max_tokens": 16, "temperature": 0}
        whole = client.chat.completions.create(**request).choices[0].message.content
        chunks = client.chat.completions.create(**request, stream=True)
        streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)
    assert whole == tokenizer.decode(answer, skip_special_tokens=True)
    assert streamed
    assert whole.startswith(streamed)  # the server holds back a last incomplete character
    log = (tmp_path / "log").read_text()
    assert log.count("speculating") == 2
    assert "cannot serve" not in log
    assert "no exit head" not in log
