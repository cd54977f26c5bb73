import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from selfspec import SelfSpecError
from selfspec.adapter.files import load_adapter
from selfspec.adapter.hub import BUNDLED
from selfspec.heads.exit_module import ExitModule
from selfspec.hf.parts import ModelParts
from selfspec.model import SelfSpecModel
from tests import tiny

HEAD = "exit-1/adapter_model.safetensors"
FUSE = "base_model.model.fuse.weight"


@pytest.fixture
def adapter(adapter_folder, tmp_path):
    return Path(shutil.copytree(adapter_folder, tmp_path / "adapter"))


def edit_tensors(change):
    def damage(folder):
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / HEAD).items()}
        change(tensors)
        save_file(tensors, folder / HEAD)

    return damage


def edit_config(change):
    def damage(folder):
        config = json.loads((folder / "selfspec_config.json").read_text())
        change(config)
        (folder / "selfspec_config.json").write_text(json.dumps(config))

    return damage


def test_only_json_safetensors_and_trained_tensors_are_saved(adapter):
    assert {path.suffix for path in adapter.rglob("*") if path.is_file()} == {".json", ".safetensors", ".md"}
    names = load_file(adapter / HEAD).keys()
    assert len(names) == 1 + 3 + 2 * 8
    assert all(name == FUSE or ".lora_" in name or ".attention." in name for name in names)


def test_peft_reads_the_head(adapter):
    head = ExitModule(ModelParts(tiny.make_model()), load_adapter(adapter).config.exits[0])
    PeftModel.from_pretrained(head, adapter / "exit-1")
    stored = load_file(adapter / HEAD)
    assert torch.equal(head.fuse.modules_to_save.default.weight, stored[FUSE].float())
    assert torch.equal(
        head.twin.mlp.up_proj.lora_B.default.weight, stored["base_model.model.twin.mlp.up_proj.lora_B.weight"].float()
    )


def test_saving_again_gives_the_same_files_and_keeps_a_users_readme(adapter, tmp_path):
    copy = tmp_path / "copy"
    copy.mkdir()
    (copy / "README.md").write_text("mine")
    SelfSpecModel.from_pretrained(adapter).save_pretrained(adapter)  # so that both record the same way to the base
    SelfSpecModel.from_pretrained(adapter).save_pretrained(copy)
    for path in [*adapter.rglob("*.json"), *adapter.rglob("*.safetensors")]:
        assert (copy / path.relative_to(adapter)).read_bytes() == path.read_bytes()
    assert (copy / "README.md").read_text() == "mine"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edit_tensors(lambda tensors: tensors.pop(FUSE)), f"lacks the tensor {FUSE}"),
        (edit_tensors(lambda tensors: tensors[FUSE][0].add_(1)), f"{FUSE} .* is damaged"),
        (edit_tensors(lambda tensors: tensors[FUSE][0].fill_(torch.nan)), "is damaged"),
        (edit_tensors(lambda tensors: tensors.update({FUSE: tensors[FUSE].view(-1, 32)})), "has shape"),
        (edit_tensors(lambda tensors: tensors.update(extra=torch.ones(1))), "extra"),
        (lambda folder: (folder / HEAD).write_bytes((folder / HEAD).read_bytes()[:-9]), "missing or damaged"),
        (lambda folder: (folder / HEAD).unlink(), "missing or damaged"),
        (lambda folder: (folder / "vocabulary.safetensors").write_bytes(b""), "missing or damaged"),
        (lambda folder: (folder / "selfspec_config.json").write_text("{"), "cannot be read"),
        (lambda folder: (folder / "selfspec_config.json").write_text("[]"), "format_version"),
        (edit_config(lambda config: config.update(format_version=7)), "Upgrade"),
        (edit_config(lambda config: config.update(default_exit=3)), "not among the exits"),
        (edit_config(lambda config: config.pop("base")), "base: Field required"),
        (edit_config(lambda config: config["exits"].append({"layer": 4, "rank": 8})), "Exit layer 4 is out of range"),
    ],
)
def test_damage_is_named(adapter, damage, message):
    damage(adapter)
    with pytest.raises(SelfSpecError, match=message):
        SelfSpecModel.from_pretrained(adapter)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 64}, "hidden_size 32, not 64"),
        ({"vocab_size": 300}, "vocab_size"),
        ({"family": "qwen3"}, "model_type"),
        ({"head_dim": 16}, "has shape"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*other weights")
def test_another_architecture_is_an_error(adapter, changes, message):
    with pytest.raises(SelfSpecError, match=message):
        SelfSpecModel.from_model(tiny.make_model(**changes), adapter)


def test_other_weights_get_a_warning_and_the_right_output(adapter):
    base, inputs = tiny.make_model(seed=1), tiny.prompts(7) | {"max_new_tokens": 12}
    with pytest.warns(UserWarning, match="trained on other weights"):
        model = SelfSpecModel.from_model(base, adapter)
    assert torch.equal(model.generate(**inputs, speculation="tree"), base.generate(**inputs))


@pytest.mark.parametrize(("name", "megabytes"), [("SmolLM2-135M-Instruct", 8), ("SmolLM2-360M-Instruct", 18)])
def test_the_bundled_adapters_are_whole_and_small(name, megabytes):
    folder = BUNDLED / name
    assert load_adapter(folder).config.base.name == f"HuggingFaceTB/{name}"
    assert sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) < megabytes * 1e6
