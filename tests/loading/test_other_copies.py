"""`base=` puts a LoRA or a head on another copy of its base, and never leaves a fine-tune out in silence."""

import json
import shutil

import pytest
import torch

from selfspec import SelfSpecError
from selfspec.adapter.files import load_adapter
from selfspec.model import SelfSpecModel
from tests import tiny
from tests.loading.fine_tunes import lora, save_trained

INPUTS = tiny.prompts(9) | {"max_new_tokens": 12}


def name_base(folder, name):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": name, "revision": "v1"}))


def writes(expected, *arguments, **keywords):
    return torch.equal(
        SelfSpecModel.from_pretrained(*arguments, device="cpu", **keywords).generate(**INPUTS), expected
    )


@pytest.mark.parametrize("named", ["unsloth/tiny-bnb-4bit", None])
def test_a_lora_goes_on_the_copy_that_is_named(named, adapter_folder, model_folder, tmp_path):
    folder, trained = save_trained(tmp_path, lora())
    name_base(folder, named)
    with pytest.raises(SelfSpecError, match="name that with base="):
        SelfSpecModel.from_pretrained(folder, local_files_only=True)
    expected = trained.generate(**INPUTS)
    assert writes(expected, folder, base=model_folder)
    with pytest.warns(match="other weights"):
        assert writes(expected, folder, adapter_folder, base=model_folder)


def test_what_is_given_in_the_wrong_place_is_explained(model_folder, tmp_path):
    folder, _ = save_trained(tmp_path, lora())
    with pytest.raises(SelfSpecError, match=f"--model '{folder}'"):
        SelfSpecModel.from_pretrained(model_folder, adapter=folder)
    with pytest.raises(SelfSpecError, match="is a whole model"):
        SelfSpecModel.from_pretrained(model_folder, base=model_folder)


def test_a_head_and_an_export_follow_the_copy(model_folder, tmp_path):
    from selfspec.export.model import export_model

    folder, trained = save_trained(tmp_path, lora())
    name_base(folder, "unsloth/tiny-bnb-4bit")
    expected, copy = trained.generate(**INPUTS), str(tmp_path / "base")
    head = tiny.train_adapter(folder, tmp_path / "head", 64, {"loader": {"base": copy}})
    assert writes(expected, head)
    assert writes(expected, head, base=model_folder)
    export_model(tmp_path / "merged", str(folder), None, merges=True, base=copy)
    assert writes(expected, tmp_path / "merged")
    assert copy not in load_adapter(head).without_local_path().config.model_dump_json()


@pytest.mark.parametrize("targets", ["all-linear", ["down_proj"]])
def test_a_head_for_a_lora_never_runs_with_the_untuned_model(targets, model_folder, tmp_path):
    folder, trained = save_trained(tmp_path, lora(target_modules=targets))
    expected, head = trained.generate(**INPUTS), tiny.train_adapter(folder, tmp_path / "head", 64)
    card = (head / "README.md").read_text()
    assert "my tune, a fine-tune of a local model" in card and str(tmp_path) not in card
    assert writes(expected, head, base=model_folder)

    moved = shutil.move(folder, tmp_path / "elsewhere")
    for base in (None, model_folder):
        with pytest.raises(SelfSpecError, match="trained for my tune, a fine-tune of"):
            SelfSpecModel.from_pretrained(head, base=base)
    assert writes(expected, head, base=moved)


def test_a_head_for_a_lora_takes_its_merge(tmp_path):
    folder, trained = save_trained(tmp_path, lora())
    expected, head = trained.generate(**INPUTS), tiny.train_adapter(folder, tmp_path / "head", 64)
    trained.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert writes(expected, head, base=tmp_path / "merged")
