"""An exit head reads the model's own cache, in training as in drafting, on every backend."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from selfspec import SelfSpecError
from selfspec.adapter.files import CONFIG_FILE, load_adapter
from selfspec.backends.choosing import choose_backend
from selfspec.decoding.tree import Tree
from selfspec.heads.borrowing import BorrowedAttention
from selfspec.heads.drafting import HeadLoader
from selfspec.heads.exit import ExitHead
from selfspec.heads.exit_files import FUSE
from selfspec.heads.learning.batches import collate
from selfspec.heads.learning.lending import with_attention
from selfspec.heads.learning.student import Student
from selfspec.heads.learning.survey import choose_attention, on_offer
from selfspec.loading.base import load_base
from selfspec.model import SelfSpecModel
from selfspec.training.opening import taps_with
from selfspec.training.teacher import Teacher
from selfspec.training.text_plans import Prefill
from tests import tiny
from tests.harness import assert_same
from tests.shrinking import small_model

STORED = Path(__file__).parents[1] / "adapter/stored"
TEXT = list(range(5, 25))  # longer than the tiny windows


def write(backend, taps, texts):
    plans = ([Prefill(text[:1]), Prefill(text[1:], is_answer=True)] for text in texts)
    return Teacher(backend, taps, set(), longest=100).write(plans, 10_000, 1, torch.Generator())


@pytest.mark.parametrize(
    ("family", "rope"),
    [
        ("yarn", "llama"),
        ("gemma3", "llama"),
        ("qwen3", "llama"),
        ("gpt2", None),
        ("cohere", "cohere"),
        ("glm", "glm"),
        ("stablelm", "llama"),  # which turns only a part
    ],
)
@torch.no_grad()
def test_true_queries_find_what_the_layer_found(family, rope):
    model = tiny.make_model(family, **{"head_dim": 8} if family == "glm" else {})
    backend = choose_backend(model)
    offer = on_offer(backend.parts)[1].model_copy(update={"key_heads": [1]})
    assert offer.rope == rope
    layer = backend.parts.layers[offer.layer]
    output = layer.attn.c_proj if family == "gpt2" else layer.self_attn.o_proj
    seen = []
    with output.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0])):
        model(torch.tensor([TEXT[:-1]]))
    (sample,) = with_attention(backend.parts, [offer], write(backend, [offer.layer], [TEXT]), [offer.layer], 0)
    own_token_too = collate([sample], model.device).lender(backend.parts, -1, torch.float32)
    found = BorrowedAttention(backend.parts, [offer], 1).find(sample.queries[None].float(), *own_token_too)
    size = found.shape[-1]
    torch.testing.assert_close(found, seen[0][..., size : 2 * size], atol=0.05, rtol=0.02)


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize(("family", "draft_layer"), [("llama", True), ("gemma3", False), ("gpt2", False)])
def test_drafting_computes_what_training_unrolled(tmp_path, family, draft_layer, pack):
    folder = tiny.save_model(tmp_path / "model", family)
    adapter = load_adapter(tiny.train_adapter(folder, tmp_path / "head", borrowed=40, draft_layer=draft_layer))
    (spec,) = adapter.config.exits
    backend = choose_backend(tiny.make_model(family))
    taps = taps_with([1], spec.borrowed)
    (sample,) = with_attention(backend.parts, spec.borrowed, write(backend, taps, [TEXT]), taps, 1)
    head = ExitHead(backend.parts, spec)
    head.training_dtype = torch.float32
    student = Student(head, adapter.heads[1])
    rows = backend.parts.lm_head.weight
    trained = [student.logits(normed, rows) for normed, _ in student.guesses(collate([sample], rows.device), 3)]

    backend = choose_backend(load_base(str(folder), pack=pack, device="cpu"))
    heads = HeadLoader(backend, adapter.head_set).load([1])
    assert bool(heads.fused) == backend.traits.traces
    cache, root = backend.new_cache(1, 32, [1]), 14
    with torch.no_grad():
        backend.prefill([TEXT[:root]], [0], cache)
        cache.reserve([root], 3)
        for depth in range(3):
            chain = Tree.of_chain(torch.tensor([TEXT[root : root + depth + 1]]))
            (logits,) = heads.logits(chain, cache, depth, redo=root)
            expected = trained[depth][root + depth, heads.vocabulary.tokens[: tiny.VOCABULARY]]
            torch.testing.assert_close(logits[0, 0, : tiny.VOCABULARY], expected, atol=0.08, rtol=0)


def test_the_survey_finds_the_one_head_that_matters():
    model = tiny.make_model()
    with torch.no_grad():
        for index, layer in enumerate(model.model.layers):
            layer.self_attn.q_proj.weight.mul_(0.1)
            layer.mlp.down_proj.weight.mul_(0.05)
            layer.self_attn.o_proj.weight[:, : 16 if index == 2 else 32] = 0
    backend = choose_backend(model)
    offers = on_offer(backend.parts)
    taps = taps_with([1], offers)
    samples = write(backend, taps, torch.randint(256, (200, 5), generator=torch.Generator().manual_seed(0)).tolist())
    (chosen,) = choose_attention(backend.parts, offers, samples, taps, features=16)
    assert (chosen.layer, chosen.key_heads) == (2, [1])


@pytest.mark.parametrize(("family", "borrows"), [("qwen3_next", True), ("falcon_h1", True), ("gptj", False)])
def test_a_head_borrows_where_it_can_and_otherwise_has_a_layer(tmp_path, family, borrows):
    base = small_model(family)
    base.save_pretrained(tmp_path / "model")
    tiny.make_tokenizer().save_pretrained(tmp_path / "model")
    folder = tiny.train_adapter(tmp_path / "model", tmp_path / "head", tokens=100, answer_tokens=12)
    (spec,) = load_adapter(folder).config.exits
    assert (bool(spec.borrowed), spec.has_layer) == (borrows, not borrows)
    model = SelfSpecModel.from_pretrained(folder, device="cpu")
    assert assert_same(base, model, tiny.prompts(9), ours={"speculation": "tree"}, max_new_tokens=12).stats.drafted


def test_an_older_head_begins_to_borrow_with_no_change_to_its_drafts(model_folder, tmp_path):
    folder = tiny.train_adapter(
        model_folder, tmp_path, job={"init": str(STORED / "adapter-2")}, rank=2, borrowed=32, learning_rate=1e-9
    )
    adapter = load_adapter(folder)
    assert adapter.config.exits[0].borrowed and adapter.config.exits[0].has_layer
    before = load_file(STORED / "adapter-2/exit-1/adapter_model.safetensors")[FUSE]
    added = adapter.heads[1][FUSE].shape[1] - before.shape[1]
    torch.testing.assert_close(adapter.heads[1][FUSE], torch.nn.functional.pad(before, (0, added)))


@pytest.mark.parametrize(
    "damage", [{"layer": 4}, {"key_heads": [2]}, {"key_heads": [-1]}, {"rope": "new"}, {"group": 7}]
)
def test_attention_that_the_model_lacks_is_refused(adapter_folder, tmp_path, damage):
    folder = shutil.copytree(adapter_folder, tmp_path / "head")
    config = json.loads((folder / CONFIG_FILE).read_text())
    config["exits"][0]["borrowed"][0] |= damage
    (folder / CONFIG_FILE).write_text(json.dumps(config))
    with pytest.raises(SelfSpecError, match="selfspec train"):
        SelfSpecModel.from_model(tiny.make_model(), folder)


@pytest.mark.parametrize(
    ("settings", "continues", "message"),
    [
        ({"borrowed": 0, "draft_layer": False}, False, "needs a draft layer"),
        ({"draft_layer": False}, True, "cannot be added to .* or taken away"),
        ({"borrowed": 16}, True, "has chosen the attention"),
    ],
)
def test_a_form_that_cannot_be_had_is_refused(model_folder, adapter_folder, tmp_path, settings, continues, message):
    with pytest.raises(SelfSpecError, match=message):
        tiny.train_adapter(
            model_folder, tmp_path, job={"init": str(adapter_folder) if continues else None}, **settings
        )
