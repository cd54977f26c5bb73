"""What a release stored must open, whole, in every later one. Never regenerate the files in `stored/`."""

import shutil
from pathlib import Path

import pytest

from selfspec import SelfSpecModel
from selfspec.adapter.files import load_adapter
from selfspec.training.checkpoint import read_progress, read_tensors
from tests import tiny

STORED = Path(__file__).with_name("stored")


@pytest.mark.filterwarnings("ignore:.*other weights")
def test_adapter_format_1():
    config = load_adapter(STORED / "adapter-1").config
    assert (config.default_exit, config.training.tokens, config.exits[0].rank) == (1, 600, 2)
    model = SelfSpecModel.from_model(tiny.make_model(), STORED / "adapter-1")
    assert model.generate(
        **tiny.prompts(5), max_new_tokens=5, speculation="tree", return_dict_in_generate=True
    ).stats.drafted


def test_checkpoint_format_1(model_folder, tmp_path):
    output = Path(shutil.copytree(STORED / "checkpoint-1", tmp_path / "run"))
    assert read_progress(output, {}, overwrite=False).tokens == 300
    assert read_tensors(output)["1/whitener"].shape == (64, 64)
    finished = tiny.train_adapter(model_folder, output, tokens=600, buffer_tokens=300, rank=2)
    assert load_adapter(finished).token_counts.sum() == 2 * 600
    assert load_adapter(finished).config.training.recipe["sampled_share"] == 0.3, "the default when it was stored"
