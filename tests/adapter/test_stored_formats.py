"""What a release stored must open, whole, in every later one. Never regenerate the files in `stored/`."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from selfspec.adapter import files
from selfspec.adapter.files import load_adapter, save_adapter
from selfspec.heads.exit_files import FUSE
from selfspec.model import SelfSpecModel
from selfspec.training.checkpoint import read_checkpoint
from tests import tiny
from tests.heads.test_mtp import save_with_head
from tests.shrinking import small_model

STORED = Path(__file__).with_name("stored")


@pytest.fixture
def counted(monkeypatch):
    """How many tokens a run had counted at each save. Its files do not say."""
    sums, tiers = [], files._tiers
    monkeypatch.setattr(files, "_tiers", lambda adapter: sums.append(adapter.token_counts.sum()) or tiers(adapter))
    return sums


@pytest.mark.parametrize("version", [1, 2, 5])
@pytest.mark.filterwarnings("ignore:.*other weights")
def test_a_stored_adapter_drafts(version):
    folder = STORED / f"adapter-{version}"
    config = load_adapter(folder).config
    assert (config.default_exit, config.training.tokens, config.exits[0].rank) == (1, 600, 2)
    model = SelfSpecModel.from_model(tiny.make_model(), folder)
    assert model.generate(
        **tiny.prompts(5), max_new_tokens=5, speculation="tree", return_dict_in_generate=True
    ).stats.drafted


def test_a_stored_eagle3_head_drafts():
    model = SelfSpecModel.from_model(tiny.make_model(), STORED / "adapter-3")
    call = {"max_new_tokens": 30, "speculation": "tree", "return_dict_in_generate": True}
    assert model.generate(**tiny.prompts(5), **call).stats.accepted
    assert load_adapter(STORED / "adapter-3").config.exits[0].design["taps"] == [1, 2, 3]


def test_a_stored_mtp_head_drafts():
    model = SelfSpecModel.from_model(small_model("glm4_moe"), STORED / "adapter-4")
    call = {"max_new_tokens": 12, "speculation": "tree", "draft_size": 100, "return_dict_in_generate": True}
    assert model.generate(**tiny.prompts(5), **call).stats.accepted
    stored = load_file(STORED / "adapter-4/mtp.safetensors")
    torch.testing.assert_close(load_adapter(STORED / "adapter-4").heads[0], stored, atol=0, rtol=0)


def test_a_stored_checkpoint_of_an_mtp_head_resumes(tmp_path, capsys, counted):
    output = Path(shutil.copytree(STORED / "checkpoint-4", tmp_path / "run"))
    start = {name: t.clone() for name, t in read_checkpoint(output)[1].items() if name.endswith(("weight", "bias"))}
    save_with_head(tmp_path / "model", "glm4_moe", lambda head: head.update({n[2:]: t for n, t in start.items()}))
    run = {"tokens": 96, "buffer_tokens": 48, "rank": 2, "answer_tokens": 12, "teacher_rows": 4}
    tiny.train_adapter(tmp_path / "model", output, **run)
    assert counted[-1] == 2 * 96
    assert "Resuming after 48 tokens" in capsys.readouterr().out


def test_an_adapter_of_format_1_ignores_the_third_input_and_is_saved_in_todays(tmp_path):
    stored = load_file(STORED / "adapter-1/exit-1/adapter_model.safetensors")
    save_adapter(load_adapter(STORED / "adapter-1"), tmp_path)
    assert '"format_version": 5' in (tmp_path / "selfspec_config.json").read_text()
    expected = stored | {FUSE: torch.cat([stored[FUSE], stored[FUSE].new_zeros(32, 32)], 1)}
    torch.testing.assert_close(load_adapter(tmp_path).heads[1], expected, atol=0, rtol=0)


@pytest.mark.parametrize(("version", "default_share"), [(1, 0.3), (2, 0.7), (3, 0.7), (5, 0.7)])
def test_a_stored_checkpoint_resumes_with_the_defaults_of_its_day(
    model_folder, tmp_path, version, default_share, counted
):
    output = Path(shutil.copytree(STORED / f"checkpoint-{version}", tmp_path / "run"))
    progress, read = read_checkpoint(output)
    assert progress.tokens == 300
    for name, stored in (item for path in output.iterdir() for item in load_file(path).items()):
        assert torch.equal(read[name][tuple(map(slice, stored.shape))], stored)
        assert read[name].count_nonzero() == stored.count_nonzero()
    finished = load_adapter(tiny.train_adapter(model_folder, output, tokens=600, buffer_tokens=300, rank=2))
    assert counted[-1] == 2 * 600
    assert finished.config.training.recipe["sampled_share"] == default_share
