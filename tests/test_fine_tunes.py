"""Whatever peft's AutoPeftModelForCausalLM loads, selfspec loads and trains, with the same tokens."""

import functools

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from selfspec import SelfSpecError, SelfSpecModel
from selfspec.adapter.files import load_adapter
from tests import tiny

INPUTS = tiny.prompts(9) | {"max_new_tokens": 12}
lora = functools.partial(peft.LoraConfig, task_type="CAUSAL_LM", target_modules="all-linear")
KINDS = {
    "added tokens": ("llama", lora),
    "added tokens, tied": ("llama3", lora),
    "saved ends, tied": ("llama3", lambda: lora(modules_to_save=["embed_tokens", "lm_head"])),
    "saved norms and MLPs": ("gemma3", lambda: lora(target_modules=["q_proj"], modules_to_save=["norm", "mlp"])),
    "LoRA on the ends": ("llama3", lambda: lora(target_modules=["embed_tokens", "lm_head"])),
    "trainable tokens": ("llama3", lambda: lora(trainable_token_indices=[1, 5, 9])),
    "DoRA": ("llama", lambda: lora(use_dora=True)),
    "repeated layers": ("llama", lambda: lora(layer_replication=[(0, 3), (1, 4)])),
    "IA3": ("llama", lambda: peft.IA3Config(task_type="CAUSAL_LM")),
}
ONLY_IN_PEFT = {
    "aLoRA": lambda: lora(alora_invocation_tokens=INPUTS["input_ids"][0, 4:6].tolist()),
    "adaption prompt": lambda: peft.AdaptionPromptConfig(task_type="CAUSAL_LM", adapter_layers=2, adapter_len=3),
    "Lily": lambda: peft.LilyConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "o_proj"]),
}


def save_fine_tune(folder, config, family="llama", adds_tokens=False):
    base, tuned = AutoModelForCausalLM.from_pretrained(tiny.save_model(folder / "base", family)), folder / "my tune"
    if adds_tokens:
        tokenizer = tiny.make_tokenizer()
        tokenizer.add_tokens(["<new>"])
        tokenizer.save_pretrained(tuned)
        base.resize_token_embeddings(len(tokenizer))
    model = peft.get_peft_model(base, config)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(tuned)
    return tuned


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("kind", KINDS)
def test_a_fine_tune_loads_and_trains(kind, tmp_path):
    family, config = KINDS[kind]
    folder = save_fine_tune(tmp_path, config(), family, adds_tokens=kind.startswith("added"))
    expected = peft.AutoPeftModelForCausalLM.from_pretrained(folder).generate(**INPUTS)
    assert not torch.equal(expected, tiny.make_model(family).generate(**INPUTS))
    assert torch.equal(SelfSpecModel.from_pretrained(folder, device="cpu").generate(**INPUTS), expected)
    model = SelfSpecModel.from_pretrained(tiny.train_adapter(folder, tmp_path / "head", 64), device="cpu")
    assert torch.equal(model.generate(**INPUTS, speculation="tree"), expected)
    assert len(model.tokenizer) == model.config.vocab_size


@pytest.mark.parametrize("kind", ONLY_IN_PEFT)
def test_a_method_that_needs_peft_runs_there_with_a_notice(kind, tmp_path, caplog):
    folder = save_fine_tune(tmp_path, ONLY_IN_PEFT[kind]())
    tuned = peft.AutoPeftModelForCausalLM.from_pretrained(folder)
    for model in (SelfSpecModel.from_pretrained(folder, device="cpu"), SelfSpecModel.from_model(tuned)):
        assert torch.equal(model.generate(**INPUTS), tuned.generate(**INPUTS))
    assert caplog.text.count("cannot serve") == 2
    with pytest.raises(SelfSpecError, match="would not help"):
        tiny.train_adapter(folder, tmp_path / "head")


def test_init_takes_the_head_of_a_smaller_vocabulary(adapter_folder, tmp_path):
    folder = save_fine_tune(tmp_path, lora(), adds_tokens=True)
    adapter = load_adapter(tiny.train_adapter(folder, tmp_path / "head", 64, {"init": str(adapter_folder)}))
    assert (len(adapter.token_counts), adapter.config.training.tokens) == (tiny.VOCABULARY + 1, 6064)


def test_added_tokens_without_their_tokenizer_are_explained(tmp_path):
    folder = save_fine_tune(tmp_path, lora(), adds_tokens=True)
    for path in folder.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(SelfSpecError, match="save its tokenizer beside it"):
        SelfSpecModel.from_pretrained(folder)


def test_the_hint_names_what_the_user_loaded(tmp_path, caplog):
    folder = save_fine_tune(tmp_path, lora())
    SelfSpecModel.from_pretrained(folder)
    assert f"selfspec train --model '{folder}'" in caplog.text


@pytest.mark.parametrize("pack", [True, False])
def test_adapters_are_loaded_and_switched_through_transformers(tmp_path, pack):
    folder = save_fine_tune(tmp_path, lora())
    tuned = peft.AutoPeftModelForCausalLM.from_pretrained(folder).generate(**INPUTS)
    later = SelfSpecModel.from_pretrained(tmp_path / "base", device="cpu", pack=pack)
    plain = later.generate(**INPUTS)
    later.load_adapter(folder)
    for model in (later, SelfSpecModel.from_pretrained(folder, device="cpu", pack=pack)):
        assert torch.equal(model.generate(**INPUTS), tuned)
        model.disable_adapters()
        assert torch.equal(model.generate(**INPUTS), plain)
