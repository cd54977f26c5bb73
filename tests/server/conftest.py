"""A real server on loopback, with a tiny model and two LoRAs."""

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from selfspec.model import SelfSpecModel
from tests import tiny
from tests.server.running import running


@pytest.fixture(scope="session")
def loras(model_folder, tmp_path_factory):
    folders = {}
    for name, targets in (("tickets", "all-linear"), ("poems.v2", ["q_proj", "v_proj"])):
        torch.manual_seed(len(name))
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, init_lora_weights=False)
        folders[name] = str(tmp_path_factory.mktemp("lora"))
        peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model_folder), config).save_pretrained(folders[name])
    return folders


@pytest.fixture(scope="session")
def stock(model_folder):
    return AutoModelForCausalLM.from_pretrained(model_folder)


@pytest.fixture(scope="module")
def served(adapter_folder):
    with running(SelfSpecModel.from_pretrained(adapter_folder, device="cpu"), max_queue=0) as server:
        yield server


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    """With room for tools in the prompt, and a template that can switch reasoning off."""
    folder = tiny.save_model(tmp_path_factory.mktemp("roomy"), max_position_embeddings=2048, num_hidden_layers=2)
    model = SelfSpecModel.from_pretrained(folder, device="cpu")
    model.tokenizer.chat_template = (
        "{% for m in messages %}<s>{{ m.role[0] }}:"
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>"
        "{% endif %}{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}<s>a:"
        "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
    )
    with running(model) as server:
        yield server
