"""Tuning an MTP head for a fine-tune, and putting it back into the checkpoint."""

import json
import shutil
from unittest import mock

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from selfspec import SelfSpecError
from selfspec.adapter.card import is_unedited, model_card
from selfspec.adapter.files import adapter_files, load_adapter
from selfspec.backends.choosing import choose_backend
from selfspec.data import open_prompts
from selfspec.decoding.tree import Tree
from selfspec.export.head import export_head
from selfspec.heads.learning.batches import collate
from selfspec.heads.learning.student import Student
from selfspec.heads.mtp import MtpHead
from selfspec.model import SelfSpecModel
from selfspec.training.checkpoint import open_initial
from selfspec.training.teacher import Teacher
from selfspec.training.text_plans import Prefill
from tests import tiny
from tests.fake_hub import read_all, serving
from tests.harness import assert_same, by_the_head_alone
from tests.heads.test_mtp import save_with_head
from tests.shrinking import LAYERS
from tests.training.test_run import interrupt, on_second_buffer, weights

RUN = {"tokens": 96, "buffer_tokens": 48, "answer_tokens": 12, "prompt_tokens": 200, "teacher_rows": 4}
COPIES = {f"model.layers.{LAYERS}.{name}.weight" for name in ("embed_tokens", "shared_head.head")}


@pytest.fixture(scope="module", autouse=True)
def brief_finish():
    """So few tokens cannot tell whether a run has harmed a head."""
    untimed = lambda backend, adapter, *_: (adapter, [], None)  # noqa: E731
    with mock.patch.multiple(
        "selfspec.training.finishing", try_adapter=untimed, _write_held_out=held_out, MOST_LOSS=1
    ):
        yield


def train(model, output, init=None, **settings):
    (data := output.with_name("prompts.txt")).write_text("".join(f"Add {n}\n" for n in range(20)))
    job = {"init": init and str(init), "source": open_prompts(str(data))}
    return tiny.train_adapter(model, output, job=job, **RUN | settings)


def held_out(trainer):
    return trainer.teacher.write(trainer.writer.held_out(), 16, 2, torch.Generator())


def fine_tune(base, folder, card=None):
    """As transformers saves one: without the head, and without a vision tower."""
    model = AutoModelForCausalLM.from_pretrained(base)
    for weight in model.parameters():
        weight.data = weight.data + 0.02 * torch.randn_like(weight)
    model.save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    if card:
        (folder / "README.md").write_text(f"---\nbase_model:\n- {card}\n---\n# Zoë", "utf-8-sig", newline="\r\n")
    return model


def all_tensors(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    save_with_head(folder := tmp_path_factory.mktemp("glm"), "glm4_moe", with_copies)
    return folder


def with_copies(head):
    head |= {name: torch.zeros(tiny.VOCABULARY, 32) for name in COPIES}


@pytest.fixture(scope="module")
def lost(base, tmp_path_factory):
    fine_tune(base, folder := tmp_path_factory.mktemp("lost"))
    return folder


@pytest.fixture(scope="module")
def head(base, lost, tmp_path_factory):
    return train(lost, tmp_path_factory.mktemp("run") / "head", init=base)


@torch.no_grad()
@pytest.mark.parametrize("family", ["qwen3_5_text", "deepseek_v3"])
def test_training_computes_what_the_stored_head_drafts(family, tmp_path):
    backend, text = choose_backend(save_with_head(tmp_path, family)), tiny.prompts(9)["input_ids"]
    spec, tensors = MtpHead.shipped_with(tmp_path, LAYERS)
    (head := MtpHead(backend.parts, spec.model_copy(update={"rank": 4}))).training_dtype = torch.float32
    student = Student(head, tensors)
    for weight in student.weights.values():
        weight.normal_(0, 0.1)
    plan = [Prefill(text[0, :1].tolist()), Prefill(text[0, 1:].tolist(), is_answer=True)]
    samples = Teacher(backend, [0], set(), 16).write(iter([plan]), 8, 1, torch.Generator())
    first, second = (backend.parts.lm_head(y[0]) for y in head.unroll(collate(samples, text.device), 2))

    save_file(load_file(path := tmp_path / "model.safetensors") | head.stored_tensors(), path, {"format": "pt"})
    runtime = SelfSpecModel.from_pretrained(tmp_path, device="cpu", pack=False)._runtime
    heads = runtime.loader.load([0])
    cache = runtime.backend.new_cache(1, 16, heads.taps)
    runtime.backend.prefill([text[0, :6].tolist()], [0], cache)
    cache.reserve([6], 2)
    heads.catch_up(cache, 6)
    levels = heads.logits(Tree.of_root(text[:, 6:7]), cache, 0, 0)
    levels += heads.logits(Tree.of_chain(text[:, 6:8]), cache, 1, 0)
    for drafted, trained in zip(levels, (first[6], second[7]), strict=True):
        torch.testing.assert_close(drafted[0, 0, : tiny.VOCABULARY], trained, atol=0.02, rtol=0)


@pytest.mark.slow
def test_tuning_raises_acceptance(tmp_path):
    """The model's layers are damped, so that its next token mostly follows from the last."""
    save_with_head(base := tmp_path / "base", "qwen3_5_text")
    tensors = load_file(path := base / "model.safetensors")
    for name, tensor in tensors.items():
        tensor *= 0.02 if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")) else 1
    save_file(tensors, path, {"format": "pt"})

    def accepted(name):
        call = {"speculation": "tree", "draft_size": 8, "max_new_tokens": 24, "return_dict_in_generate": True}
        return (
            SelfSpecModel.from_pretrained(name, device="cpu").generate(**tiny.prompts(*[9] * 6), **call).stats.accepted
        )

    longer = {"tokens": 800, "buffer_tokens": 800, "answer_tokens": 48, "teacher_rows": 8, "epochs": 8, "rank": 32}
    with by_the_head_alone():
        assert accepted(train(base, tmp_path / "head", learning_rate=0.03, **longer)) > 1.5 * accepted(base)


def test_tuning_changes_every_linear_layer_and_leaves_the_experts_alone(base, head):
    own, tuned = all_tensors(base), load_adapter(head).heads[0]
    assert tuned.keys() == {name for name in own if f".layers.{LAYERS}." in name} - COPIES
    changed = {name.split(".")[-2] for name in tuned if not torch.equal(tuned[name], own[name])}
    assert changed == {f"{name}_proj" for name in ("eh", "q", "k", "v", "o", "gate", "up", "down")}
    assert all(torch.equal(tuned[name], own[name]) for name in tuned if ".experts." in name)


def test_a_run_that_harms_the_head_leaves_it_as_it_was(base, tmp_path):
    agreements = iter([0.5, 0.8])
    score = lambda student, **_: student.spec.model_copy(update={"agreement": next(agreements)})  # noqa: E731
    with mock.patch.multiple("selfspec.training.finishing", score_head=score, MOST_LOSS=0.02):
        adapter = load_adapter(train(base, tmp_path / "head"))
    assert adapter.config.exits[0].agreement == 0.8
    torch.testing.assert_close(adapter.heads[0], MtpHead.shipped_with(base, LAYERS)[1], atol=0, rtol=0)


def test_it_is_the_default_unless_a_setting_is_another_kinds(base, tmp_path, capsys):
    assert load_adapter(train(base, tmp_path / "default")).config.kind is MtpHead
    assert f"Starting from the MTP head of {base}. It has seen" in capsys.readouterr().out
    assert load_adapter(train(base, tmp_path / "exit", exit_layers=[1])).config.kind.kind == "exit"


def test_a_lost_head_is_refused_if_asked_for_and_otherwise_replaced_with_a_notice(lost, tmp_path, capsys):
    with pytest.raises(SelfSpecError, match=r"holds no MTP head.*--init BASE"):
        train(lost, tmp_path / "head", head="mtp")
    assert load_adapter(train(lost, tmp_path / "head")).config.kind.kind == "exit"
    assert "--init BASE" in capsys.readouterr().out


def test_an_incomplete_head_is_treated_likewise(tmp_path, capsys):
    save_with_head(tmp_path / "model", "glm4_moe", lambda head: head.pop(f"model.layers.{LAYERS}.enorm.weight"))
    with pytest.raises(SelfSpecError, match=r"is missing.*--init BASE"):
        train(tmp_path / "model", tmp_path / "head", head="mtp")
    assert load_adapter(train(tmp_path / "model", tmp_path / "head")).config.kind.kind == "exit"
    assert "is missing" in capsys.readouterr().out


def test_the_head_of_another_architecture_is_refused(base, model_folder, tmp_path):
    with pytest.raises(SelfSpecError, match="architecture differs"):
        train(model_folder, tmp_path / "head", init=base)


def test_of_a_recorded_base_on_the_hub_only_the_heads_shard_is_fetched(base, tmp_path):
    own = MtpHead.shipped_with(base, LAYERS)[1]
    shards = dict.fromkeys(all_tensors(base), "body.safetensors") | dict.fromkeys([*own, *COPIES], "end.safetensors")
    (remote := tmp_path / "remote").mkdir()
    save_file(own, remote / "end.safetensors")
    (remote / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    shutil.copy(base / "config.json", remote)
    fine_tune(base, tmp_path / "tuned", card="maker/base")
    with serving(tmp_path / "home") as hub:
        with pytest.raises(SelfSpecError, match=r"maker/base is neither.*--init BASE"):
            train(tmp_path / "tuned", tmp_path / "head", head="mtp")
        hub.add("maker/base", read_all(remote) | {"body.safetensors": b""})
        adapter = load_adapter(train(tmp_path / "tuned", tmp_path / "head"))
    assert hub.downloads() == read_all(remote).keys()
    assert adapter.heads[0].keys() == own.keys() and adapter.without_local_path().config.base.origin == "maker/base"


def test_a_stopped_run_resumes_to_the_same_head_or_hands_it_on(base, lost, head, tmp_path):
    fault, saves = on_second_buffer(interrupt)
    with fault, saves, pytest.raises(KeyboardInterrupt):
        train(lost, tmp_path / "stopped", init=base)
    unfinished, finished = open_initial(str(tmp_path / "stopped")), load_adapter(head)
    assert unfinished.heads[0].keys() == finished.heads[0].keys() and unfinished.config.base.origin == str(base)
    assert weights(train(lost, tmp_path / "stopped", init=base)) == weights(head)


def test_a_run_that_began_with_an_exit_head_ends_with_one(base, tmp_path):
    fault, saves = on_second_buffer(interrupt)
    before = mock.patch("selfspec.training.run.find_start", return_value=None)  # as the default was
    with before, fault, saves, pytest.raises(KeyboardInterrupt):
        train(base, tmp_path / "run")
    assert load_adapter(train(base, tmp_path / "run")).config.kind.kind == "exit"


def test_init_carries_a_tuned_head_on(lost, head, tmp_path):
    carried, first = load_adapter(train(lost, tmp_path / "next", init=head, learning_rate=1e-12)), load_adapter(head)
    torch.testing.assert_close(carried.heads, first.heads)
    assert (carried.config.training.tokens, carried.config.base.origin) == (192, first.config.base.origin)


def test_what_is_published_names_no_local_path(base, head):
    adapter = load_adapter(head).without_local_path()
    assert not any(str(base.parent).encode() in content for content in adapter_files(adapter).values())
    card = model_card(adapter.config, "you/head")
    assert "--adapter you/head --format mtp" in card and is_unedited(card.encode(), adapter.config)


def test_an_export_has_the_bases_tensors_with_the_fine_tunes_copies(base, lost, head, tmp_path):
    commands = export_head(out := tmp_path / "out", "mtp", str(head), None)
    assert all(words in commands for words in (f"vllm serve {out} ", "sglang", "--spec-type draft-mtp"))
    assert f"--model-path {out} --dtype bfloat16" in commands
    exported, tuned = all_tensors(out), all_tensors(lost)
    assert exported.keys() == all_tensors(base).keys()
    assert exported.keys() == json.loads((out / "model.safetensors.index.json").read_text())["weight_map"].keys()
    copies = dict(zip(sorted(COPIES), (tuned["model.embed_tokens.weight"], tuned["lm_head.weight"]), strict=True))
    torch.testing.assert_close(exported, tuned | load_adapter(head).heads[0] | copies, atol=0, rtol=0)
    assert json.loads((out / "config.json").read_text())["num_nextn_predict_layers"] == 1


@pytest.mark.parametrize(
    ("family", "is_lora"),
    [("qwen3_5", False), ("qwen3_5", True), pytest.param("qwen3_5_moe", False, marks=pytest.mark.slow)],
)
def test_a_fine_tune_of_the_language_model_alone_is_put_back_into_its_base(family, is_lora, tmp_path):
    tied = {"tie_word_embeddings": is_lora}  # as the smaller real ones are
    save_with_head(base := tmp_path / "base", family, outer=tied, **tied)
    if is_lora:
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "up_proj"], init_lora_weights=False)
        (stock := peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)).save_pretrained(
            tmp_path / "tuned"
        )
        stock = stock.merge_and_unload()
    else:
        stock = fine_tune(base, tmp_path / "tuned", card=base)
    export_head(out := tmp_path / "out", "mtp", str(train(tmp_path / "tuned", tmp_path / "head")), None)
    assert all_tensors(out).keys() == all_tensors(base).keys()
    assert json.loads((out / "config.json").read_text())["text_config"]["mtp_num_hidden_layers"] == 1
    inputs = tiny.prompts(9) | {"max_new_tokens": 8}
    assert torch.equal(AutoModelForImageTextToText.from_pretrained(out).generate(**inputs), stock.generate(**inputs))
    ours = SelfSpecModel.from_pretrained(out, device="cpu")
    assert_same(stock, ours, tiny.prompts(9), ours={"speculation": "tree"}, max_new_tokens=8)  # which needs a head


def test_an_export_whose_head_is_not_whole_leaves_nothing(head, tmp_path):
    def zeroed(tensors, path, metadata):
        save_file({name: torch.zeros_like(tensor) for name, tensor in tensors.items()}, path, metadata)

    with mock.patch("selfspec.heads.mtp.save_file", zeroed), pytest.raises(SelfSpecError, match="is not the head's"):
        export_head(tmp_path / "out", "mtp", str(head), None)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("option", "words"), [("--merge", "no LoRA to merge"), ("--quantize=4bit", "plain weights")])
def test_an_option_that_would_do_nothing_is_refused(cli, head, tmp_path, option, words):
    status, _, said = cli("export", tmp_path / "out", "--model", head, "--format", "mtp", option)
    assert status == 1 and words in said
