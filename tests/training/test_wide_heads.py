"""Released EAGLE-3 heads have more key heads than new ones, which must fit SGLang's budget."""

from unittest import mock

import pytest

from selfspec.adapter.files import load_adapter
from selfspec.heads.eagle3_module import Eagle3Design
from selfspec.training import run
from tests import tiny


def test_a_run_that_began_with_more_key_heads_resumes_with_them(model_folder, tmp_path):
    usual, save = Eagle3Design.usual, run.save_checkpoint
    settings = {"head": "eagle3", "rank": None, "vocabulary": 100, "tokens": 200, "buffer_tokens": 100}

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with (
        mock.patch.object(
            Eagle3Design, "usual", lambda *given: usual(*given).model_copy(update={"key_value_heads": 4})
        ),
        mock.patch.object(run, "save_checkpoint", save_and_stop),
        pytest.raises(KeyboardInterrupt),
    ):
        tiny.train_adapter(model_folder, tmp_path, **settings)
    finished = load_adapter(tiny.train_adapter(model_folder, tmp_path, **settings))
    assert finished.config.exits[0].design["key_value_heads"] == 4
