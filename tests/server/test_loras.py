import json
import shutil

import peft
import pytest
from transformers import AutoModelForCausalLM

from selfspec import SelfSpecError, SelfSpecModel
from selfspec.server.catalog import Catalog
from tests import tiny
from tests.server.running import expected, running


@pytest.mark.parametrize("first", ["base", "tickets"])
def test_the_requests_model_chooses_the_lora(first, loras, model_folder, stock, caplog):
    answers = {name: expected(peft.AutoPeftModelForCausalLM.from_pretrained(path)) for name, path in loras.items()}
    answers[str(model_folder)] = expected(stock)
    assert len(set(answers.values())) == 3
    answers["tiny"] = answers.get(first, expected(stock))
    with running(SelfSpecModel.from_pretrained(loras.get(first, model_folder), device="cpu"), loras) as served:
        assert {card.id for card in served.client.models.list()} == set(answers)
        assert served.client.models.retrieve(str(model_folder)).max_model_len == 512
        for name in [*answers, *reversed(answers)]:
            answer = served.chat(model=name)
            assert (answer.model, answer.choices[0].message.content) == (name, answers[name])
        assert served.text(model=None) == answers["tiny"]
    assert "cannot serve" not in caplog.text


def test_a_lora_brings_its_own_chat_template(loras, model_folder, tmp_path):
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = "Ticket: {{ messages[0].content }}"
    tokenizer.save_pretrained(shutil.copytree(loras["tickets"], tmp_path / "own"))
    model = SelfSpecModel.from_pretrained(model_folder, device="cpu")
    with running(model, {"own": str(tmp_path / "own")}) as served, served.saying("") as prompts:
        served.chat(model="own")
        served.chat()
    assert prompts == ["Ticket: Hello", "<s>u:Hello</s><s>a:"]


def test_a_lora_that_cannot_share_the_base_is_refused_at_the_start(loras, model_folder, tmp_path):
    wide = AutoModelForCausalLM.from_pretrained(tiny.save_model(tmp_path / "base", hidden_size=64))
    peft.get_peft_model(wide, peft.LoraConfig(task_type="CAUSAL_LM")).save_pretrained(tmp_path / "wide")
    config = shutil.copytree(loras["tickets"], tmp_path / "pissa") / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"init_lora_weights": "pissa"}))
    (shutil.copytree(loras["tickets"], tmp_path / "bare") / "adapter_model.safetensors").unlink()
    for name, path, words in [
        ("a", tmp_path / "wide", "cannot be added"),
        ("a", tmp_path / "pissa", "changes its base's weights"),
        ("a", tmp_path / "bare", "adapter_model.safetensors"),
        ("a", model_folder, "is not a LoRA"),
        ("a", tmp_path / "missing", "missing"),
        ("tiny", loras["tickets"], "Two models are named tiny"),
    ]:
        with pytest.raises(SelfSpecError, match=words):
            Catalog(SelfSpecModel.from_pretrained(model_folder, device="cpu"), "tiny", {name: str(path)})
