"""Whatever peft's AutoPeftModelForCausalLM loads, selfspec loads and trains, with the same tokens."""

import functools
import shutil
from dataclasses import replace

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from selfspec import SelfSpecError
from selfspec.adapter.files import load_adapter, save_adapter
from selfspec.model import SelfSpecModel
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


@pytest.mark.slow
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


@pytest.fixture
def bundled(adapter_folder, tmp_path, monkeypatch):
    """The tiny Llama's head, as if the package held it."""
    adapter = load_adapter(adapter_folder)
    base = adapter.config.base.model_copy(update={"name": "acme/Tiny"})
    save_adapter(replace(adapter, config=adapter.config.model_copy(update={"base": base})), tmp_path / "heads/Tiny")
    monkeypatch.setattr("selfspec.adapter.hub.BUNDLED", tmp_path / "heads")


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("kind", ["LoRA", "added tokens", "full"])
def test_a_fine_tune_drafts_with_its_bases_bundled_head(bundled, kind, tmp_path, caplog):
    folder = save_fine_tune(tmp_path, lora(), adds_tokens=kind == "added tokens")
    stock = peft.AutoPeftModelForCausalLM.from_pretrained(folder)
    if kind == "full":
        stock, folder = stock.merge_and_unload(), tmp_path / "full"
        for weight in stock.parameters():
            weight.data += 0.02 * torch.randn_like(weight)
        stock.save_pretrained(folder)
    model = SelfSpecModel.from_pretrained(folder, device="cpu")
    output = model.generate(**INPUTS, speculation="tree", return_dict_in_generate=True)
    assert torch.equal(output.sequences, stock.generate(**INPUTS)) and output.stats.draft_levels
    assert caplog.text.count("bundled head of acme/Tiny") == 1 and "--init acme/Tiny" in caplog.text
    model.save_pretrained(tmp_path / "saved")
    assert len(load_adapter(tmp_path / "saved").token_counts) == model.config.vocab_size


def test_neither_the_base_nor_a_stranger_counts_as_a_fine_tune(bundled, caplog):
    assert SelfSpecModel.from_model(tiny.make_model())._runtime.adapter and "bundled" not in caplog.text
    assert not any(SelfSpecModel.from_model(tiny.make_model(seed=seed))._runtime.adapter for seed in (1, 2, 3))


def test_init_takes_the_name_of_a_base(bundled, model_folder, tmp_path):
    folder = save_fine_tune(tmp_path, lora())
    adapter = load_adapter(tiny.train_adapter(folder, tmp_path / "head", 64, {"init": "acme/Tiny"}))
    assert adapter.config.training.tokens == 6064
    assert SelfSpecModel.from_pretrained(model_folder, "tiny")._runtime.adapter.config.base.name == "acme/Tiny"
    with pytest.raises(SelfSpecError, match="stand for bundled ones: acme/Tiny"):
        tiny.train_adapter(folder, tmp_path / "other", 64, {"init": str(model_folder)})


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("kind", sorted(KINDS.keys() - {"repeated layers"}))
def test_export_merges_a_fine_tune(cli, kind, tmp_path):
    family, config = KINDS[kind]
    folder = save_fine_tune(tmp_path, config(), family, adds_tokens=kind.startswith("added"))
    expected = peft.AutoPeftModelForCausalLM.from_pretrained(folder).generate(**INPUTS)
    status, _, messages = cli("export", tmp_path / "served", "--model", folder, "--merge", "--device", "cpu")
    assert status == 0 and "Merged" in messages and "16 bits" not in messages and "slower" not in messages
    (tmp_path / "base").rename(tmp_path / "gone")
    served = AutoModelForCausalLM.from_pretrained(tmp_path / "served", trust_remote_code=True)
    assert torch.equal(served.generate(**INPUTS), expected)


def test_export_quantises_after_it_merges(cli, tmp_path):
    pytest.importorskip("bitsandbytes")
    folder, options = save_fine_tune(tmp_path, lora()), ("--quantize", "4bit", "--device", "cpu")
    merge = ("--model", folder, "--merge")
    assert "can change a few tokens" in cli("export", tmp_path / "half", *merge, "--dtype", "bf16")[2]
    cli("export", tmp_path / "merged", *merge)
    for output, model in (("direct", merge), ("in steps", ("--model", tmp_path / "merged"))):
        status, _, messages = cli("export", tmp_path / output, *model, *options)
        assert status == 0, messages
    assert len({(tmp_path / output / "model.safetensors").read_bytes() for output in ("direct", "in steps")}) == 1


@pytest.mark.parametrize("config", [KINDS["repeated layers"][1], ONLY_IN_PEFT["aLoRA"]])
def test_export_explains_what_cannot_be_merged(cli, config, tmp_path):
    status, _, messages = cli("export", tmp_path / "served", "--merge", "--model", save_fine_tune(tmp_path, config()))
    assert status == 1 and "cannot be merged" in messages and not (tmp_path / "served").exists()


def test_export_merges_only_when_asked_and_able(cli, tmp_path):
    folder, export = save_fine_tune(tmp_path, lora()), ("export", tmp_path / "served", "--model")
    assert "Add --merge" in cli(*export, folder)[2]
    assert "Leave out --merge" in cli(*export, tmp_path / "base", "--merge")[2]
    shutil.copytree(tmp_path / "base", folder, dirs_exist_ok=True)
    assert "both weights and a peft adapter" in cli(*export, folder, "--merge")[2]
    assert not (tmp_path / "served").exists()
