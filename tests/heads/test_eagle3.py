import pytest
import torch

from selfspec import SelfSpecError
from selfspec.adapter.files import load_adapter
from selfspec.backends.choosing import choose_backend
from selfspec.decoding.tree import Tree
from selfspec.heads.drafting import HeadLoader
from selfspec.heads.eagle3 import Eagle3Head
from selfspec.heads.learning.batches import collate
from selfspec.heads.learning.student import Student
from selfspec.model import SelfSpecModel
from selfspec.runtime.methods import METHODS
from selfspec.training.teacher import Teacher
from selfspec.training.text_plans import Prefill
from tests import replay, tiny
from tests.harness import assert_same
from tests.shrinking import save_small

EAGLE3 = {"head": "eagle3", "rank": None}
TREE = {"speculation": "tree"}


@pytest.mark.parametrize("way", ["packed", "low bits", "modules", pytest.param("graphed", marks=pytest.mark.slow)])
def test_the_output_is_the_models_own(eagle3_folder, way):
    base = tiny.make_model()
    if way == "graphed":
        model = replay.wrap(base, eagle3_folder)
    else:
        model = SelfSpecModel.from_pretrained(
            eagle3_folder, device="cpu", pack=way != "modules", low_bit_draft=way == "low bits"
        )
    for lengths, ours in [((1,), TREE), ((4, 19), TREE), ((19,), {})]:
        stats = assert_same(base, model, tiny.prompts(*lengths), ours=ours, max_new_tokens=30).stats
        assert stats.accepted or not ours
    assert_same(base, model, tiny.prompts(9), ours=TREE, max_new_tokens=20, do_sample=True)


def test_every_method_works_or_says_why_not(eagle3_folder):
    model = SelfSpecModel.from_model(base := tiny.make_model(), eagle3_folder)
    call = tiny.prompts(9) | {"do_sample": True, "top_k": 1, "max_new_tokens": 12}
    for name in METHODS.keys() & {"speculative", "spectr", "specinfer", "sequoia", "block", "spectr-block"}:
        assert torch.equal(model.generate(**call, speculation=name), base.generate(**call)), name
    with pytest.raises(SelfSpecError, match="spectr-block"):
        model.generate(**call, speculation="spectr-gbv")


def test_a_callers_cache_carries_the_taps_on(eagle3_folder):
    model = SelfSpecModel.from_model(tiny.make_model(), eagle3_folder)
    call = TREE | {"max_new_tokens": 20, "return_dict_in_generate": True}
    first = model.generate(**tiny.prompts(9), **call)
    carried = model.generate(first.sequences, past_key_values=first.past_key_values, **call)
    fresh = model.generate(first.sequences, **call)
    assert torch.equal(carried.sequences, fresh.sequences)
    assert carried.stats.accepted == fresh.stats.accepted


@torch.no_grad()
def test_drafting_computes_what_training_unrolled(eagle3_folder):
    adapter, backend = load_adapter(eagle3_folder), choose_backend(base := tiny.make_model())
    (spec,), text, root = adapter.config.exits, list(range(30, 42)), 7
    teacher, plan = (
        Teacher(backend, taps := Eagle3Head.taps(spec), set(), 100),
        [Prefill(text[:1]), Prefill(text[1:], is_answer=True)],
    )
    samples = teacher.write(iter([plan]), 100, 1, torch.Generator())
    student = Student(Eagle3Head(backend.parts, spec), adapter.heads[0])
    student.head.training_dtype = torch.float32
    unrolled = [normed for normed, _ in student.guesses(collate(samples, base.device), 3)]

    heads, cache = HeadLoader(backend, adapter.head_set).load([0]), backend.new_cache(1, 32, taps)
    backend.prefill([text[:root]], [0], cache)
    cache.reserve([root], 3)
    rows = base.lm_head.weight[heads.vocabulary.tokens[:100]]
    for depth, normed in enumerate(unrolled):
        (logits,) = heads.logits(Tree.of_chain(torch.tensor([text[root : root + depth + 1]])), cache, depth, root)
        torch.testing.assert_close(logits[0, 0, :100], rows @ normed[root + depth], atol=0.02, rtol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama2", "mistral", "qwen3", "qwen3_moe", "gemma3", "granite", "gpt2"])
def test_other_families(tmp_path, family):
    folder = tiny.train_adapter(tiny.save_model(tmp_path / "model", family), tmp_path / "head", 1500, **EAGLE3)
    model = SelfSpecModel.from_pretrained(folder, device="cpu")
    assert assert_same(
        tiny.make_model(family), model, tiny.prompts(4, 19), ours=TREE, max_new_tokens=40
    ).stats.accepted


@pytest.mark.real
def test_a_real_head_drafts_after_8000_tokens(cli, tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert cli("train", "--model", name, "--head", "eagle3", "--tokens", 8000, "--output", tmp_path)[0] == 0
    model, stats = SelfSpecModel.from_pretrained(tmp_path), []
    for question in ("Explain tides to a child.", "Write a Python function that reverses a list."):
        turn = [{"role": "user", "content": question}]
        inputs = model.tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
        call = TREE | {"max_new_tokens": 96, "do_sample": False, "return_dict_in_generate": True}
        stats.append(model.generate(**inputs.to(model.device), **call).stats)
    assert sum(s.new_tokens for s in stats) > 1.2 * sum(s.rounds for s in stats)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2"])
def test_hybrids(tmp_path, family):
    base = save_small(folder := tmp_path / "model", family)
    model = SelfSpecModel.from_pretrained(tiny.train_adapter(folder, tmp_path / "head", 500, **EAGLE3), device="cpu")
    assert assert_same(base, model, tiny.prompts(4, 19), ours=TREE, max_new_tokens=30).stats.drafted
