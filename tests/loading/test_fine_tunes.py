"""Whatever peft's AutoPeftModelForCausalLM loads, selfspec loads and trains, with the same tokens."""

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
from tests.loading.fine_tunes import KINDS, lora, save_trained

INPUTS = tiny.prompts(9) | {"max_new_tokens": 12}
ONLY_IN_PEFT = {
    "aLoRA": lambda: lora(alora_invocation_tokens=INPUTS["input_ids"][0, 4:6].tolist()),
    "adaption prompt": lambda: peft.AdaptionPromptConfig(task_type="CAUSAL_LM", adapter_layers=2, adapter_len=3),
    "Lily": lambda: peft.LilyConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "o_proj"]),
}


def save_fine_tune(folder, config, adds_tokens=False):
    return save_trained(folder, config, size=tiny.VOCABULARY + 2 if adds_tokens else None)[0]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("kind", KINDS)
def test_a_fine_tune_loads_and_trains(kind, tmp_path):
    folder, trained = KINDS[kind].save(tmp_path)
    expected = trained.generate(**INPUTS)
    assert not torch.equal(expected, AutoModelForCausalLM.from_pretrained(tmp_path / "base").generate(**INPUTS))
    assert torch.equal(SelfSpecModel.from_pretrained(folder, device="cpu").generate(**INPUTS), expected)
    model = SelfSpecModel.from_pretrained(tiny.train_adapter(folder, tmp_path / "head", 64), device="cpu")
    assert torch.equal(model.generate(**INPUTS, speculation="tree"), expected)
    assert model.config.vocab_size == trained.config.vocab_size


@pytest.mark.parametrize("kind", ["experts", "DoRA"])
def test_off_the_kernel_a_fine_tune_of_a_16_bit_base_runs_in_float32(kind, tmp_path):
    folder, trained = KINDS[kind].save(tmp_path, torch.bfloat16)
    ids = INPUTS["input_ids"]
    model = SelfSpecModel.from_pretrained(folder, device="cpu")
    torch.testing.assert_close(model(ids).logits, trained(ids).logits)
    assert SelfSpecModel.from_pretrained(folder, device="cpu", dtype=torch.bfloat16).dtype == torch.bfloat16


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
    assert (len(adapter.token_counts), adapter.config.training.tokens) == (tiny.VOCABULARY + 2, 6064)


def test_the_tensors_give_the_size_of_the_vocabulary(tmp_path):
    folder, trained = KINDS["added tokens, saved ends, padded"].save(tmp_path)
    for path in folder.glob("tokenizer*"):
        path.unlink()
    assert torch.equal(
        SelfSpecModel.from_pretrained(folder, device="cpu").generate(**INPUTS), trained.generate(**INPUTS)
    )


@pytest.mark.parametrize("is_the_bases_too", [False, True])
def test_a_tokenizer_resizes_only_for_tokens_of_its_own(tmp_path, is_the_bases_too):
    folder, tokenizer = save_fine_tune(tmp_path, lora()), tiny.make_tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(folder)
    if is_the_bases_too:
        tokenizer.save_pretrained(tmp_path / "base")
    size = tiny.VOCABULARY if is_the_bases_too else tiny.VOCABULARY + 1
    assert SelfSpecModel.from_pretrained(folder, device="cpu").config.vocab_size == size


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
    folder, trained = KINDS[kind].save(tmp_path)
    expected = trained.generate(**INPUTS)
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


@pytest.mark.parametrize("config", [lambda: lora(**KINDS["repeated layers"].settings), ONLY_IN_PEFT["aLoRA"]])
def test_export_explains_what_cannot_be_merged(cli, config, tmp_path):
    status, _, messages = cli("export", tmp_path / "served", "--merge", "--model", save_fine_tune(tmp_path, config()))
    assert status == 1 and "cannot be merged" in messages and not (tmp_path / "served").exists()


def test_export_merges_only_when_asked_and_able(cli, tmp_path):
    folder, export = save_fine_tune(tmp_path, lora()), ("export", tmp_path / "served", "--model")
    assert "Add --merge" in cli(*export, folder)[2]
    assert "Leave out --merge" in cli(*export, tmp_path / "base", "--merge")[2]
    shutil.copytree(tmp_path / "base", folder, dirs_exist_ok=True)
    assert "both weights and a peft fine-tune" in cli(*export, folder, "--merge")[2]
    assert not (tmp_path / "served").exists()
