import json
import shutil
from unittest import mock

import pytest
import torch

from selfspec import SelfSpecError
from selfspec.adapter.card import is_unedited, model_card
from selfspec.adapter.files import load_adapter
from selfspec.training.checkpoint import open_initial
from tests import tiny
from tests.training.test_run import interrupt, on_second_buffer, weights

RUN = {"head": "eagle3", "rank": None, "tokens": 600, "buffer_tokens": 300}


def test_a_stopped_run_resumes_to_the_same_head_or_hands_it_on(model_folder, tmp_path):
    fault, saves = on_second_buffer(interrupt)
    with fault, saves, pytest.raises(KeyboardInterrupt):
        tiny.train_adapter(model_folder, tmp_path / "stopped", **RUN)
    unfinished = open_initial(str(tmp_path / "stopped"))
    with pytest.raises(SelfSpecError, match="head was eagle3"):
        tiny.train_adapter(model_folder, tmp_path / "stopped", **RUN | {"head": None})
    stopped, unbroken = (tiny.train_adapter(model_folder, tmp_path / name, **RUN) for name in ("stopped", "unbroken"))
    assert weights(stopped) == weights(unbroken)
    finished = load_adapter(stopped)
    assert unfinished.config.exits[0].design == finished.config.exits[0].design
    assert unfinished.heads[0].keys() == finished.heads[0].keys()


def test_init_carries_the_kind_and_the_weights_on(model_folder, eagle3_folder, tmp_path):
    job = {"init": str(eagle3_folder)}
    carried = load_adapter(tiny.train_adapter(model_folder, tmp_path, job=job, rank=None, learning_rate=1e-12))
    torch.testing.assert_close(carried.heads, load_adapter(eagle3_folder).heads)
    assert carried.config.training.tokens == 1800


@pytest.mark.parametrize(
    ("settings", "init", "words"),
    [
        ({"exit_layers": [1]}, None, "EAGLE-3 head has no exit_layers"),
        ({"rank": 8}, None, "EAGLE-3 head has no rank"),
        ({"taps": [1, 2, 4]}, None, "three rising layers from 1 to 3"),
        ({"taps": []}, None, "three rising layers"),
        ({"head": "exit", "taps": [1, 2, 3]}, None, "exit head has no taps"),
        ({"head": "mtp"}, None, "holds no MTP head"),
        ({"head": "medusa"}, None, "Choose from: exit, eagle3"),
        ({}, "adapter_folder", "another kind, exit"),
        ({"head": "exit"}, "eagle3_folder", "another kind, eagle3"),
    ],
)
def test_bad_settings_are_refused_before_loading(request, model_folder, tmp_path, settings, init, words):
    job = {"init": str(request.getfixturevalue(init))} if init else {}
    with mock.patch("selfspec.training.run.load_base", None), pytest.raises(SelfSpecError, match=words):
        tiny.train_adapter(model_folder, tmp_path, job=job, **RUN | settings)


def test_the_command(cli, model_folder, tmp_path):
    with mock.patch.multiple("selfspec.training.trial", LEAST_PROMPTS=1, NEW_TOKENS=8):
        status, _, said = cli(
            "train", "--model", model_folder, "--head", "eagle3", "--tokens", 64, "--output", tmp_path
        )
    assert status == 0 and "--format eagle3" in said and "could not" not in said
    assert json.loads((tmp_path / "selfspec_config.json").read_text())["format_version"] == 3


def test_a_pushed_card_is_known_as_unedited(eagle3_folder):
    config = load_adapter(eagle3_folder).config
    card = model_card(config, "you/head")
    assert all(words in card for words in ("--adapter you/head --format gguf", "vllm serve", "sglang", "llama-server"))
    assert is_unedited(card.encode(), config)


@pytest.mark.parametrize("change", [{"design": None}, {"layer": 1}, {"kind": "exit"}])
def test_a_muddled_config_is_refused(eagle3_folder, tmp_path, change):
    path = shutil.copytree(eagle3_folder, tmp_path / "head") / "selfspec_config.json"
    config = json.loads(path.read_text())
    path.write_text(json.dumps(config | {"exits": [config["exits"][0] | change]}))
    with pytest.raises(SelfSpecError, match="damaged"):
        load_adapter(path.parent)
