import errno
import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load, load_file

from selfspec import SelfSpecError
from selfspec.adapter.files import load_adapter
from selfspec.heads.learning.recipe import Recipe, load_recipe
from selfspec.model import SelfSpecModel
from selfspec.training import checkpoint, run, trainer
from selfspec.training.teacher import Teacher
from tests import tiny

ROOT = Path(__file__).parents[2]
SMALL = {"tokens": 1800, "buffer_tokens": 600}
CHECKPOINT, WHITENERS = "checkpoint.safetensors", "whiteners-ID.safetensors"


def stored(folder):
    return sorted(re.sub("[0-9a-f]{32}", "ID", path.name) for path in folder.rglob("*") if path.is_file())


def weights(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in sorted(folder.rglob("*.safetensors"))}


@pytest.fixture(scope="module")
def unbroken(model_folder, tmp_path_factory):
    return weights(tiny.train_adapter(model_folder, tmp_path_factory.mktemp("unbroken"), **SMALL))


def on_second_buffer(effect):
    """Patches the head's loss, once a checkpoint exists."""
    loss = trainer.distillation_loss
    save = mock.Mock(side_effect=run.save_checkpoint)

    def faulty(*arguments):
        return effect(loss(*arguments)) if save.called else loss(*arguments)

    return mock.patch.object(trainer, "distillation_loss", faulty), mock.patch.object(run, "save_checkpoint", save)


def interrupt(loss):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("effect", "error"), [(interrupt, KeyboardInterrupt), (lambda loss: loss * torch.nan, SelfSpecError)]
)
@pytest.mark.slow
def test_a_stopped_run_resumes_to_the_same_adapter(model_folder, tmp_path, unbroken, effect, error):
    fault, saves = on_second_buffer(effect)
    with fault, saves, pytest.raises(error):
        tiny.train_adapter(model_folder, tmp_path, **SMALL)
    assert stored(tmp_path) == [CHECKPOINT, WHITENERS]
    assert all(tensor.isfinite().all() for tensor in load_file(tmp_path / CHECKPOINT).values())
    with pytest.raises(SelfSpecError, match="seed was 0"):
        tiny.train_adapter(model_folder, tmp_path, seed=1, **SMALL)
    with mock.patch("selfspec.training.sizes.free_memory", return_value=1):  # the sizes come from the checkpoint
        assert weights(tiny.train_adapter(model_folder, tmp_path, **SMALL)) == unbroken


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_adapter(model_folder, tmp_path, unbroken, capsys):
    code = f"""
import os, pathlib
from tests import tiny
replace = pathlib.Path.replace
# Dies with the second checkpoint written, but not yet in its place.
pathlib.Path.replace = lambda old, new: os.kill(os.getpid(), 9) if new.exists() else replace(old, new)
tiny.train_adapter({str(model_folder)!r}, pathlib.Path({str(tmp_path)!r}), **{SMALL})
"""
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=os.environ | {"OMP_NUM_THREADS": "1"}).returncode
    assert weights(tiny.train_adapter(model_folder, tmp_path, **SMALL)) == unbroken
    assert "Resuming after 600 tokens" in capsys.readouterr().out
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.slow
@pytest.mark.parametrize("writes", [2, 6])  # the disk fills at a checkpoint, or within the adapter
def test_a_full_disk_keeps_the_last_checkpoint(model_folder, tmp_path, unbroken, writes):
    full = mock.patch("os.fsync", side_effect=[*[None] * writes, OSError(errno.ENOSPC, "No space left on device")])
    with full, pytest.raises(SelfSpecError, match="No space left"):
        tiny.train_adapter(model_folder, tmp_path, **SMALL)
    assert stored(tmp_path) == [CHECKPOINT, WHITENERS]
    assert weights(tiny.train_adapter(model_folder, tmp_path, **SMALL)) == unbroken


def test_whiteners_are_written_once_and_go_with_the_checkpoint(model_folder, tmp_path):
    with mock.patch.object(checkpoint, "write_files", side_effect=checkpoint.write_files) as write:
        tiny.train_adapter(model_folder, tmp_path, tokens=300, buffer_tokens=100)
    first, *later = (call.args[1] for call in write.call_args_list)
    assert len(first) == 2
    assert [list(files) for files in later] == [[CHECKPOINT]] * 2
    assert not any("whitener" in name for name in load(first[CHECKPOINT]))
    assert not {CHECKPOINT, WHITENERS} & set(stored(tmp_path))


def test_a_run_that_fails_to_replace_another_leaves_it_whole(model_folder, tmp_path, unbroken):
    fault, saves = on_second_buffer(interrupt)
    with fault, saves, pytest.raises(KeyboardInterrupt):
        tiny.train_adapter(model_folder, tmp_path, **SMALL)
    replace = Path.replace
    dies = mock.patch.object(Path, "replace", lambda old, new: interrupt(0) if new.exists() else replace(old, new))
    with dies, pytest.raises(KeyboardInterrupt):
        tiny.train_adapter(model_folder, tmp_path, seed=1, job={"overwrite": True})
    assert stored(tmp_path) == [CHECKPOINT, WHITENERS, WHITENERS]
    assert weights(tiny.train_adapter(model_folder, tmp_path, **SMALL)) == unbroken


def test_a_checkpoint_without_its_whiteners_is_refused(model_folder, tmp_path):
    shutil.copy(ROOT / "tests/adapter/stored/checkpoint-3" / CHECKPOINT, tmp_path)
    with pytest.raises(SelfSpecError, match=r"damaged.*whiteners-.*--overwrite"):
        tiny.train_adapter(model_folder, tmp_path, tokens=600, buffer_tokens=300, rank=2)


def test_several_processes_refuse_a_model_that_is_spread(model_folder, tmp_path):
    with mock.patch("accelerate.Accelerator.num_processes", 2), pytest.raises(SelfSpecError, match="--device auto"):
        tiny.train_adapter(model_folder, tmp_path, job={"loader": {"device_map": "auto"}})


def test_a_setting_that_is_left_out_on_resuming_is_noticed(model_folder, tmp_path):
    fault, saves = on_second_buffer(interrupt)
    with fault, saves, pytest.raises(KeyboardInterrupt):
        tiny.train_adapter(model_folder, tmp_path, tokens=200, buffer_tokens=100, epochs=1)
    with pytest.raises(SelfSpecError, match="epochs was 1"):
        tiny.train_adapter(model_folder, tmp_path, tokens=200, buffer_tokens=100)


def test_nothing_is_overwritten_unasked(model_folder, adapter_folder, tmp_path):
    output = Path(shutil.copytree(adapter_folder, tmp_path / "adapter"))
    with pytest.raises(SelfSpecError, match="--overwrite"):
        tiny.train_adapter(model_folder, output)
    assert weights(output) == weights(adapter_folder)
    with pytest.raises(SelfSpecError, match="holds a model"):
        tiny.train_adapter(model_folder, model_folder, job={"overwrite": True})
    (output / CHECKPOINT).write_bytes(b"junk")
    assert (
        load_adapter(tiny.train_adapter(model_folder, output, job={"overwrite": True})).config.training.tokens == 300
    )


def test_training_leaves_the_base_as_it_was_and_improves_the_head(model_folder, adapter_folder, tmp_path):
    base = tiny.make_model()
    before = {name: weight.clone() for name, weight in base.state_dict().items()}
    with mock.patch.object(run, "load_base", return_value=base):
        brief = load_adapter(tiny.train_adapter(model_folder, tmp_path, tokens=40)).config
    torch.testing.assert_close(base.state_dict(), before, atol=0, rtol=0)
    assert all(weight.grad is None and weight.requires_grad for weight in base.parameters())
    assert load_adapter(adapter_folder).config.exits[0].agreement > brief.exits[0].agreement + 0.05


def test_init_continues_and_sums_the_budget(model_folder, adapter_folder, tmp_path):
    job = {"init": str(adapter_folder)}
    old, new = (
        load_adapter(adapter_folder),
        load_adapter(tiny.train_adapter(model_folder, tmp_path / "a", job=job, learning_rate=1e-9)),
    )
    assert new.config.training.tokens == 6300
    torch.testing.assert_close(new.heads, old.heads)
    for settings, message in (({"exit_layers": [3]}, "no head at exit 3"), ({"rank": 4}, "has rank 8")):
        with pytest.raises(SelfSpecError, match=message):
            tiny.train_adapter(model_folder, tmp_path / "b", job=job, **settings)


def test_buffers_and_disk_do_not_grow_with_the_tokens(model_folder, tmp_path):
    held, disk, write, save = [], [], Teacher.write, run.save_checkpoint

    def weigh(folder, *arguments):
        save(folder, *arguments)
        disk.append(sum(path.stat().st_size for path in folder.iterdir()))

    def measure(*arguments):
        samples = write(*arguments)
        held.append(sum(len(sample.learned) for sample in samples))
        return samples

    with mock.patch.object(Teacher, "write", measure), mock.patch.object(run, "save_checkpoint", weigh):
        tiny.train_adapter(model_folder, tmp_path, tokens=3000, buffer_tokens=300)
    assert max(held) == 300
    assert len(disk) == 10
    assert max(disk) - min(disk) < 200  # bytes: the digits of its counters and checksums


def test_the_teacher_takes_fewer_rows_when_memory_runs_out(model_folder, tmp_path):
    write = Teacher.write

    def cramped(teacher, scripts, tokens, rows, *rest):
        if rows > 2:
            raise torch.OutOfMemoryError
        return write(teacher, scripts, tokens, rows, *rest)

    with mock.patch.object(Teacher, "write", cramped):
        folder = tiny.train_adapter(model_folder, tmp_path, tokens=2100)
    assert load_adapter(folder).config.training.recipe["teacher_rows"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_precision_base_with_no_pad_token_or_template(tmp_path, dtype):
    folder = tiny.save_model(tmp_path / "model", chat=False, dtype=dtype, pad_token_id=None, eos_token_id=[258, 259])
    base = tiny.make_model(pad_token_id=None).to(dtype)
    with mock.patch.object(run, "load_base", return_value=base):  # unpacked, as on an accelerator
        adapter = tiny.train_adapter(folder, tmp_path / "adapter", tokens=1500)
    model = SelfSpecModel.from_model(base, adapter)
    assert model.generate(
        **tiny.prompts(5), max_new_tokens=40, speculation="tree", return_dict_in_generate=True
    ).stats.accepted


def test_the_head_learns_under_bfloat16_autocast(model_folder, tmp_path):
    with mock.patch("selfspec.utils.machine.has_fast_bfloat16", return_value=True):
        assert load_adapter(tiny.train_adapter(model_folder, tmp_path, tokens=2500)).config.exits[0].agreement > 0.1


def test_a_model_with_layer_norms_trains_under_bfloat16_autocast(tmp_path):
    folder = tiny.save_model(tmp_path / "model", "gpt2", chat=False)
    with mock.patch("selfspec.utils.machine.has_fast_bfloat16", return_value=True):
        adapter = load_adapter(tiny.train_adapter(folder, tmp_path / "adapter", tokens=256))
    assert adapter.config.training.tokens == 256


@pytest.mark.parametrize("path", sorted((ROOT / "train" / "recipes").glob("*.yaml")), ids=lambda path: path.stem)
def test_shipped_recipes_load(path):
    assert load_recipe(path).tokens
    assert load_recipe(path, minutes=5).tokens is None


def test_a_bare_run_takes_thirty_minutes():
    assert load_recipe(None) == Recipe(minutes=30)


SPY = """
import json, os, pathlib, runpy
from selfspec.training.trainer import Trainer

learn, texts = Trainer._learn, []

def spy(self, samples, *rest):
    learn(self, samples, *rest)
    texts.extend(sample.tokens[: sample.prompt_length].tolist() for sample in samples)
    weights = [weight.tolist() for weight in self.students[0].weights.values()]
    pathlib.Path(f"rank{self.rank}.json").write_text(json.dumps({"prompts": texts, "weights": weights}))

Trainer._learn = spy
runpy.run_path(os.environ["SCRIPT"], run_name="__main__")
"""


@pytest.mark.slow
def test_two_processes_see_other_prompts_and_end_with_the_same_weights(model_folder, tmp_path):
    (tmp_path / "spy.py").write_text(SPY)
    (tmp_path / "prompts.txt").write_text("\n".join(f"Question {n}" for n in range(200)))
    (tmp_path / "recipe.yaml").write_text("{tokens: 1201, buffer_tokens: 300, answer_tokens: 24, rank: 4}")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", ROOT / "train/accelerate/cpus.yaml"]
    options = [
        "--model",
        model_folder,
        "--output",
        "head",
        "--data",
        "prompts.txt",
        "--recipe",
        "recipe.yaml",
        "--device",
        "cpu",
    ]
    environment = os.environ | {"SCRIPT": str(ROOT / "train/train.py"), "OMP_NUM_THREADS": "1"}
    command = [*launch, "--main_process_port", str(port), "spy.py", *options]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    first, second = (json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(2))
    assert first["prompts"]
    assert not any(prompt in second["prompts"] for prompt in first["prompts"])
    assert first["weights"] == second["weights"]
    assert load_adapter(tmp_path / "head").config.training.tokens == 1201


def test_metrics_reach_accelerates_trackers(model_folder, tmp_path):
    with mock.patch("accelerate.Accelerator.log") as log:
        tiny.train_adapter(model_folder, tmp_path)
    assert {name for call in log.call_args_list for name in call.args[0]} >= {
        "loss/exit_1",
        "learning_rate",
        "agreement/exit_1",
    }
