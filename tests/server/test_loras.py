import json
import shutil

import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, GenerationConfig

from selfspec import SelfSpecError
from selfspec.model import SelfSpecModel
from selfspec.server.served_models import ServedModels
from tests import tiny
from tests.server.running import expected, running


@pytest.mark.parametrize("first", ["base", "tickets"])
def test_the_requests_model_chooses_the_lora(first, loras, model_folder, stock, caplog):
    answers = {name: expected(peft.AutoPeftModelForCausalLM.from_pretrained(path)) for name, path in loras.items()}
    assert len({*answers.values(), expected(stock)}) == 3
    answers |= {} if first == "base" else {"base": expected(stock)}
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
            ServedModels(
                SelfSpecModel.from_pretrained(model_folder, device="cpu", pack=False), "tiny", {name: str(path)}
            )


@pytest.mark.parametrize("file", ["generation config", "tokenizer", "chat template"])
def test_a_lora_stops_at_its_own_end_of_turn(file, loras, model_folder, tmp_path):
    folder, tokenizer = shutil.copytree(loras["tickets"], tmp_path / "own"), tiny.make_tokenizer()
    if file == "generation config":
        GenerationConfig(eos_token_id=tokenizer.convert_tokens_to_ids("<other>")).save_pretrained(folder)
    else:
        tokenizer.eos_token = "<other>" if file == "tokenizer" else "</s>"
        tokenizer.chat_template = tiny.TEMPLATE.replace("</s>", "</s>" if file == "tokenizer" else "<other>")
        tokenizer.save_pretrained(folder)
    model = SelfSpecModel.from_pretrained(folder, device="cpu")
    with running(model, {"again": str(folder)}) as served, served.saying("Four.<other>And?"):
        assert [served.text(model=name) for name in ("tiny", "again", "base")] == ["Four.", "Four.", "Four.And?"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", ["kasa", "olora", "a saved embedding", "an unchanged embedding"])
def test_a_base_is_served_only_if_its_weights_are_its_own(how, model_folder, tmp_path):
    settings = {"kasa": {"kasa_config": peft.KasaConfig()}, "olora": {"init_lora_weights": "olora"}}.get(how, {})
    base = AutoModelForCausalLM.from_pretrained(model_folder)
    base.get_input_embeddings().weight.data[5] += how == "a saved embedding"
    tuned = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **settings))
    tuned.save_pretrained(tmp_path, save_embedding_layers="embedding" in how)
    models = ServedModels(SelfSpecModel.from_pretrained(tmp_path, device="cpu"), "tuned", {})
    assert ("base" in models.served) == (how == "an unchanged embedding")


@pytest.mark.parametrize("first", ["base", "text"])
def test_a_wrapper_takes_loras_of_either_class(first, tmp_path):
    text = tiny.SIZES | {"num_hidden_layers": 2, "head_dim": 8, "layer_types": ["linear_attention", "full_attention"]}
    text |= {f"linear_{part}": 4 for part in ("key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = AutoConfig.for_model("qwen3_5", text_config=text | {"eos_token_id": tiny.EOS}, vision_config=vision)
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "base")
    tiny.make_tokenizer().save_pretrained(tmp_path / "base")
    answers = {}
    for name, kind in (("text", AutoModelForCausalLM), ("whole", AutoModelForImageTextToText)):
        lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
        (tuned := peft.get_peft_model(kind.from_pretrained(tmp_path / "base"), lora)).save_pretrained(tmp_path / name)
        answers[name] = expected(tuned, length=8)
    model = SelfSpecModel.from_pretrained(tmp_path / first, device="cpu")
    with running(model, {name: str(tmp_path / name) for name in answers}) as served:
        assert {name: served.text(model=name, max_tokens=8) for name in answers} == answers
