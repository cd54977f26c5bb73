"""`adapter=False` and `--no-head` load a model with no head, whichever it would have had."""

import copy
from unittest import mock

import pytest

from selfspec import SelfSpecError
from selfspec.adapter.files import load_adapter
from selfspec.model import SelfSpecModel, runtime_of
from tests import tiny
from tests.harness import assert_same
from tests.heads.test_mtp import save_with_head


@pytest.fixture
def bundled(adapter_folder):
    with mock.patch("selfspec.runtime.runtime.find_bundled", return_value=load_adapter(adapter_folder)):
        yield


def test_a_bundled_head_is_left_out_without_a_notice(model_folder, base, bundled, caplog):
    assert runtime_of(SelfSpecModel.from_pretrained(model_folder)).heads
    caplog.clear()
    loaded = SelfSpecModel.from_pretrained(model_folder, adapter=False)
    for model in (loaded, copy.deepcopy(loaded), SelfSpecModel.from_model(base, False)):
        assert runtime_of(model).heads is None
        assert assert_same(base, model, tiny.prompts(9), max_new_tokens=12).stats.draft_levels == 0
    assert "head" not in caplog.text


def test_an_adapters_folder_gives_its_base(adapter_folder):
    assert runtime_of(SelfSpecModel.from_pretrained(adapter_folder, adapter=False)).heads is None


def test_a_models_own_head_is_left_out(tmp_path):
    save_with_head(tmp_path, "glm4_moe")
    assert runtime_of(SelfSpecModel.from_pretrained(tmp_path)).heads
    assert runtime_of(SelfSpecModel.from_pretrained(tmp_path, adapter=False)).heads is None


@pytest.mark.parametrize("arguments", [{"adapter": True}, {"adapter": False, "adapter_revision": "main"}])
def test_what_names_no_adapter_is_refused(model_folder, arguments):
    with pytest.raises(SelfSpecError, match=r"names no adapter|needs adapter="):
        SelfSpecModel.from_pretrained(model_folder, **arguments)


def test_the_flag(cli, model_folder, adapter_folder, bundled):
    command = ("generate", "Hi", "--model", model_folder, "--max-new-tokens", 4, "--speculation", "tree")
    assert cli(*command)[0] == 0
    for more, cause in (((), "this model has none"), (("--adapter", adapter_folder), "opposite things")):
        status, _, messages = cli(*command, "--no-head", *more)
        assert status and cause in " ".join(messages.split())
