"""`train --init` fits a published head to a model, and `export` writes it back in the layout that it came in."""

import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from selfspec import SelfSpecError
from selfspec.adapter.card import model_card
from selfspec.adapter.files import adapter_files, load_adapter
from selfspec.backends.choosing import choose_backend
from selfspec.export.head import export_head
from selfspec.heads.learning.batches import collate
from selfspec.heads.learning.recipe import Recipe
from selfspec.heads.learning.student import Student
from selfspec.training.starting import open_start
from selfspec.training.teacher import Teacher
from selfspec.training.text_plans import Prefill
from selfspec.training.trial import compare
from tests import tiny
from tests.harness import assert_same
from tests.heads.published import Assistant, write
from tests.heads.test_published import DRAFTS, LAYOUTS, TEXT, drafted_logits, load, saved
from tests.shrinking import save_small

STORED = Path(__file__).parents[1] / "adapter" / "stored"
FORMATS = {"SpecForge": "eagle3", "speculators": "eagle3", "z-lab": "dflash", "DeepSpec": "dspark"}
BRIEF = {"tokens": 96, "buffer_tokens": 48, "rank": 2, "answer_tokens": 12, "teacher_rows": 4}


def fit(model, start, output, **settings):
    """So few tokens cannot tell whether a run has harmed a head."""
    with mock.patch("selfspec.training.finishing.MOST_LOSS", 1):
        return tiny.train_adapter(model, output, job={"init": str(start)}, **settings)


@torch.no_grad()
@pytest.mark.parametrize("layout", LAYOUTS)
def test_training_computes_what_transformers_own_layers_do(layout, base, tmp_path):
    theirs, folder = saved(layout, base, tmp_path)
    adapter, backend = open_start(str(folder), base.config, {}), choose_backend(base)
    (spec,) = adapter.config.kind.specs_to_train(Recipe(), backend.parts, adapter.config.exits)
    head = adapter.config.kind(backend.parts, spec)
    head.training_dtype = torch.float32
    student = Student(head, adapter.heads[0])
    # The first text is there so that the batch has padding, and roots in two rows.
    plans = [
        [Prefill(TEXT[:3]), Prefill(TEXT[3:7], is_answer=True)],
        [Prefill(TEXT), Prefill([*DRAFTS, 1], is_answer=True)],
    ]
    samples = Teacher(backend, head.taps(spec), set(), 100).write(iter(plans), 100, 1, torch.Generator())
    batch, rows = collate(samples, base.device), head.whole_lm_head()[theirs.tokens]
    expected = theirs.logits(base, TEXT, DRAFTS)
    with mock.patch("selfspec.heads.block.DENSITY", 3):  # every other token is a root
        guesses = list(student.guesses(batch, len(expected)))
    assert len(guesses) >= len(expected)
    for depth, (wanted, (normed, places)) in enumerate(zip(expected, guesses, strict=False)):
        found = student.logits(normed, rows)[torch.arange(8)[places] == 4 + depth]
        torch.testing.assert_close(found[0], wanted, rtol=0, atol=0.02 * float(expected.std()))


@pytest.mark.parametrize("layout", FORMATS)
def test_a_fitted_head_guesses_better_and_goes_back_into_its_layout(layout, base, model_folder, tmp_path, capsys):
    folder = saved(layout, base, tmp_path / "published")[1]
    with mock.patch("selfspec.training.finishing.compare", wraps=compare) as race:
        fitted = fit(model_folder, folder, tmp_path / "fitted", tokens=1500, learning_rate=0.03, rank=16)
    (before,), (after,) = race.call_args.args[1].heads.specs, load_adapter(fitted).config.exits
    assert after.sampled_rates[0] > 1.05 * before.sampled_rates[0]
    model = load(fitted, None, pack=False)
    assert assert_same(base, model, tiny.prompts(12), ours={"speculation": "tree"}, max_new_tokens=12).stats.drafted

    commands = export_head(tmp_path / "out", FORMATS[layout], str(fitted), None)
    assert all(engine in commands for engine in ("vllm serve", "sglang.launch_server", "llama-server"))
    config, written = (json.loads((path / "config.json").read_text()) for path in (folder, tmp_path / "out"))
    assert written == config
    tensors, exported = (load_file(path / "model.safetensors") for path in (folder, tmp_path / "out"))
    assert {n: (t.shape, t.dtype) for n, t in exported.items()} == {n: (t.shape, t.dtype) for n, t in tensors.items()}
    changed = {name for name in tensors if not torch.equal(tensors[name], exported[name])}
    assert changed == {name for name in tensors if name == "fc.weight" or name.endswith("_proj.weight")}
    again = load(model_folder, tmp_path / "out", pack=False)
    torch.testing.assert_close(drafted_logits(again), drafted_logits(model), atol=1e-5, rtol=0)


def test_an_export_has_the_fine_tunes_embedding_and_its_own_mask_token(base, model_folder, tmp_path):
    _, config, tensors = LAYOUTS["DeepSpec"](base)
    own = tensors["embed_tokens.weight"].detach()
    stale = own + 0.1 * own.std() * torch.randn_like(own)
    fitted = fit(
        model_folder, write(tmp_path, config, tensors | {"embed_tokens.weight": stale}), tmp_path / "head", **BRIEF
    )
    export_head(tmp_path / "out", "dspark", str(fitted), None)
    table = load_file(tmp_path / "out" / "model.safetensors")["embed_tokens.weight"]
    assert torch.equal(table[7], stale[7])
    torch.testing.assert_close(table[8:], own[8:], rtol=0.02, atol=0)


def test_the_card_credits_the_published_head():
    adapter = load_adapter(STORED / "adapter-6")
    fitted = adapter.with_base(adapter.config.base.model_copy(update={"origin": "org/head"}))
    assert "| Fitted from | org/head" in model_card(fitted.config)


def test_an_upload_does_not_say_where_the_heads_model_lay(base, model_folder, tmp_path):
    _, config, tensors = LAYOUTS["speculators"](base)
    config |= {"speculators_config": {"verifier": {"name_or_path": "/home/someone/model"}}}
    adapter = load_adapter(fit(model_folder, write(tmp_path, config, tensors), tmp_path / "head", **BRIEF))
    assert any(b"someone" in file for file in adapter_files(adapter).values())
    assert not any(b"someone" in file for file in adapter_files(adapter.without_local_path()).values())


@pytest.mark.parametrize(
    ("layout", "settings", "cause"),
    [
        ("z-lab", {"unroll": 3}, "unroll does not apply"),
        ("SpecForge", {"vocabulary": 50}, "vocabulary does not apply"),
        ("SpecForge", {"taps": [1, 2, 3]}, "has no taps"),
        ("z-lab", {"head": "eagle3"}, "another kind, dflash"),
        ("speculators' DSpark", {"head": "dflash"}, "another kind, dspark"),
    ],
)
def test_a_setting_that_does_not_apply_is_refused(layout, settings, cause, base, model_folder, tmp_path):
    with pytest.raises(SelfSpecError, match=cause):
        fit(model_folder, saved(layout, base, tmp_path)[1], tmp_path / "head", **settings)


def test_what_cannot_be_fitted_or_exported_says_what_can(model_folder, tmp_path):
    with pytest.raises(SelfSpecError, match="Name a published one with --init"):
        tiny.train_adapter(model_folder, tmp_path / "new", head="dflash")
    with pytest.raises(SelfSpecError, match="Use --format dspark"):
        export_head(tmp_path / "out", "gguf", str(model_folder), str(STORED / "adapter-6"))
    gemma = save_small(tmp_path / "gemma", "gemma4_text", num_hidden_layers=4, num_kv_shared_layers=2, **tiny.MIXED)
    Assistant(gemma, has_clusters=False).stock.save_pretrained(tmp_path / "assistant")
    with pytest.raises(SelfSpecError, match="cannot fit"):
        fit(tmp_path / "gemma", tmp_path / "assistant", tmp_path / "head")


def test_a_stored_fitted_head_drafts_as_its_file_says(base, model_folder, tmp_path):
    adapter = load_adapter(STORED / "adapter-6")
    tensors = load_file(STORED / "adapter-6" / "dspark.safetensors")
    published = write(tmp_path, adapter.config.exits[0].design["config"], tensors)
    ours, theirs = (load(model_folder, head, pack=False) for head in (STORED / "adapter-6", published))
    torch.testing.assert_close(drafted_logits(ours), drafted_logits(theirs), atol=1e-5, rtol=0)


def test_a_stored_checkpoint_of_a_published_head_resumes_or_is_carried_on(base, model_folder, tmp_path, capsys):
    output = Path(shutil.copytree(STORED / "checkpoint-6", tmp_path / "run"))
    carried = load_adapter(fit(model_folder, output, tmp_path / "carried", **BRIEF))
    assert carried.config.training.tokens == 48 + 96
    start = {name.removeprefix("0/"): t for name, t in load_file(next(output.glob("whiteners*"))).items()}
    tensors = {name: tensor for name, tensor in start.items() if not name.endswith(".whitener")}
    published = write(tmp_path / "published", carried.config.exits[0].design["config"], tensors)
    assert load_adapter(fit(model_folder, published, output, **BRIEF)).config.training.tokens == 96
    assert "Resuming after 48 tokens" in capsys.readouterr().out
