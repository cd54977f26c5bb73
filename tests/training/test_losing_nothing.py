"""No training is lost, and no advice leads to a refusal."""

import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from selfspec import SelfSpecError
from selfspec.adapter.files import load_adapter
from selfspec.data import open_prompts
from selfspec.heads.exit_files import FUSE
from selfspec.heads.learning.recipe import load_recipe
from selfspec.training import run
from selfspec.training.teacher import Teacher
from tests import tiny
from tests.adapter.test_stored_formats import STORED

SMALL = {"tokens": 200, "buffer_tokens": 100}
PICKY = (
    "{% for message in messages %}{% if 'Again' in message.content %}"
    "{{ raise_exception('Once is enough') }}{% endif %}{{ message.content }}{% endfor %}"
)
WITH_TOOLS = (
    "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}{% for message in messages %}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "{{ message.content }};{% endfor %}"
)


@pytest.fixture
def model(model_folder, tmp_path):
    return Path(shutil.copytree(model_folder, tmp_path / "model"))


def stop_after_a_checkpoint(model, output, **settings):
    save = run.save_checkpoint

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with mock.patch.object(run, "save_checkpoint", save_and_stop), pytest.raises(KeyboardInterrupt):
        tiny.train_adapter(model, output, **SMALL | settings)
    return output


def rows(path, *conversations, **columns):
    lines = [{"messages": [{"role": "user", "content": text} for text in turns], **columns} for turns in conversations]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return open_prompts(str(path))


def train(model, output, source=None):
    return run.train(run.TrainingJob(str(model), output, load_recipe(None, tokens=200, **tiny.QUICK), source))


def test_the_models_generation_config_cannot_break_a_run(model, tmp_path):
    settings = {"stop_strings": ["a"], "num_beams": 2, "num_return_sequences": 2, "cache_implementation": "static"}
    (model / "generation_config.json").write_text(json.dumps(settings | {"eos_token_id": 0}))
    assert train(model, tmp_path / "head").adapter.config.speed.tokens_per_round >= 1


@pytest.mark.parametrize("step", ["score_head", "try_adapter"])
def test_the_adapter_is_saved_before_anything_optional(model, tmp_path, step):
    with mock.patch(f"selfspec.training.finishing.{step}", side_effect=RuntimeError("broken")):
        assert "saved, but could not be" in train(model, tmp_path / "a").notes[0]
    with (
        mock.patch(f"selfspec.training.finishing.{step}", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        train(model, tmp_path / "b")
    torch.testing.assert_close(load_adapter(tmp_path / "a").heads, load_adapter(tmp_path / "b").heads)
    assert train(model, tmp_path / "b").adapter.config.speed  # the same command, as the message says


def test_a_row_that_the_template_refuses_is_skipped_and_counted(model, tmp_path):
    (model / "chat_template.jinja").write_text(PICKY)
    source = rows(tmp_path / "a.jsonl", ["Hi", "Again"], ["Hi"], ["Ho"])
    (note,) = train(model, tmp_path / "head", source).notes
    assert note.startswith("1 rows were skipped") and "Once is enough" in note
    with pytest.raises(SelfSpecError, match=r"No prompt suits this model.*Once is enough"):
        train(model, tmp_path / "other", rows(tmp_path / "b.jsonl", ["Hi", "Again"]))


def test_a_text_that_overflows_is_dropped_and_counted(model, tmp_path):
    base, (token,) = tiny.make_model(), tiny.make_tokenizer().encode("~")
    base.model.embed_tokens.weight.data[token] = torch.inf
    base.lm_head.weight.data[token] = 0
    base.save_pretrained(model)
    source = rows(tmp_path / "a.jsonl", ["~"], *([f"Hi {n}"] for n in range(3)))
    outcome = train(model, tmp_path / "head", source)
    assert "the model overflowed" in outcome.notes[0]
    assert outcome.adapter.config.training.tokens == 200


def test_tools_and_calls_are_trained_on_whether_or_not_the_template_shows_them(model, tmp_path):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": '{"a": 1}'}}]}
    turns = [
        {"role": "user", "content": "Hi"},
        call,
        {"role": "tool", "content": "3"},
        {"role": "user", "content": "So"},
    ]
    (path := tmp_path / "a.jsonl").write_text(json.dumps({"messages": turns, "tools": [{"name": "add"}]}))

    def first_text(output):
        with mock.patch.object(Teacher, "_samples", autospec=True, side_effect=Teacher._samples) as samples:
            assert not train(model, output, open_prompts(str(path))).notes
        return tiny.make_tokenizer().decode(samples.call_args_list[0].args[1].tokens)

    written = '{"name": "add", "arguments": {"a": 1}}'
    assert written in first_text(tmp_path / "a")
    (model / "chat_template.jinja").write_text(WITH_TOOLS)
    assert first_text(tmp_path / "b").startswith(f"add;Hi;<tool_call>{written}</tool_call>;3;So;")


def test_a_run_goes_on_with_what_its_errors_tell_users_to_change(model, tmp_path, capsys):
    output = stop_after_a_checkpoint(model, tmp_path / "head")
    job = {"source": rows(tmp_path / "a.jsonl", ["Hi"]), "loader": {"dtype": torch.bfloat16}}
    tiny.train_adapter(model, output, job=job, prompt_tokens=450, learning_rate=0.001, step_tokens=64, **SMALL)
    told = capsys.readouterr().out
    assert all(part in told for part in ("after 100 tokens", "prompt_tokens", "learning_rate", "data", "loading"))
    training = load_adapter(output).config.training
    assert (training.tokens, training.recipe["step_tokens"]) == (200, 64)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_the_heads_of_any_checkpoint_can_be_carried_on(model, tmp_path, version):
    folder = Path(shutil.copytree(STORED / f"checkpoint-{version}", tmp_path / "my run"))
    with pytest.raises(SelfSpecError, match=f"--init '{folder}'"):
        tiny.train_adapter(model, folder, seed=5)
    output = tiny.train_adapter(model, tmp_path / "head", 64, {"init": str(folder)}, rank=2, learning_rate=1e-9)
    adapter, stored = load_adapter(output), load_file(folder / "checkpoint.safetensors")
    fuse = stored["1/fuse.modules_to_save.default.weight"]
    torch.testing.assert_close(adapter.heads[1][FUSE][:, : fuse.shape[1]], fuse.bfloat16())
    assert adapter.config.training.tokens == 364


@pytest.mark.parametrize("file", ["checkpoint*", "whiteners*"])
def test_a_checkpoint_whose_end_was_zeroed_is_refused(model, tmp_path, file):
    (path,) = stop_after_a_checkpoint(model, tmp_path / "head").glob(file)
    path.write_bytes(path.read_bytes()[:-20_000] + bytes(20_000))
    with pytest.raises(SelfSpecError, match=r"is damaged.*--overwrite"):
        tiny.train_adapter(model, tmp_path / "head", **SMALL)
    assert load_adapter(tiny.train_adapter(model, tmp_path / "head", job={"overwrite": True}, **SMALL))


def test_other_weights_at_the_models_path_are_refused(model, tmp_path):
    output, base = stop_after_a_checkpoint(model, tmp_path / "head"), tiny.make_model()
    base.model.layers[0].mlp.down_proj.weight.data.neg_()  # which no fingerprint samples
    base.save_pretrained(model)
    with pytest.raises(SelfSpecError, match=r"other weights.*--init"):
        tiny.train_adapter(model, output, **SMALL)
    assert load_adapter(tiny.train_adapter(model, tmp_path / "new", 64, {"init": str(output)}))
