"""A head finds its local base, whichever of the two have been moved or copied."""

import shutil

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from selfspec import SelfSpecError
from selfspec.adapter.bases import find_base
from selfspec.adapter.files import load_adapter, save_adapter
from selfspec.model import SelfSpecModel
from tests import tiny


def save_head(adapter_folder, folder, base):
    adapter = load_adapter(adapter_folder)
    save_adapter(adapter.with_base(adapter.config.base.model_copy(update={"name": str(base)})), folder)


@pytest.fixture
def project(model_folder, adapter_folder, tmp_path):
    save_head(adapter_folder, tmp_path / "old/head", shutil.copytree(model_folder, tmp_path / "old/base"))
    return tmp_path / "old"


def base_of(head):
    return find_base(load_adapter(head), head)[0]


@pytest.mark.filterwarnings("ignore:.*other weights")
def test_a_head_its_lora_and_that_ones_base_move_together(project, adapter_folder, tmp_path):
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    tuned = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(project / "base"), config)
    tuned.save_pretrained(project / "tunes/lora")
    save_head(adapter_folder, project / "head", project / "tunes/lora")
    model = SelfSpecModel.from_pretrained(project.rename(tmp_path / "new") / "head", device="cpu")
    inputs = tiny.prompts(9) | {"max_new_tokens": 8}
    assert torch.equal(model.generate(**inputs), tuned.generate(**inputs)) and len(model.tokenizer) == 260


def test_a_copy_takes_the_base_beside_it(project, tmp_path):
    assert base_of(shutil.copytree(project, tmp_path / "new") / "head") == str(tmp_path / "new/base")


def test_a_stranger_in_either_place_is_passed_over(project, tmp_path):
    tiny.save_model(tmp_path / "other/base", seed=1)
    assert base_of(shutil.copytree(project / "head", tmp_path / "other/head")) == str(project / "base")
    project.rename(tmp_path / "new")
    tiny.save_model(project / "base", seed=1)
    assert base_of(tmp_path / "new/head") == str(tmp_path / "new/base")


def test_a_head_that_moved_alone_and_then_lost_its_base(project, tmp_path):
    head = (project / "head").rename(tmp_path / "head")
    assert base_of(head) == str(project / "base")
    shutil.rmtree(project)
    with pytest.raises(SelfSpecError, match="not here"):
        base_of(head)
