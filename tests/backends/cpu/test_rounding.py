"""Calibrated 4-bit weights, and keeping them between loads."""

import os
from unittest import mock

import pytest
import torch
from filelock import FileLock
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from selfspec import SelfSpecError, SelfSpecModel
from selfspec.backends.cpu import rounding, weight_cache
from selfspec.backends.cpu.kernel.formats import GroupPanels, PlainPanels
from selfspec.backends.cpu.kernel.library import load_library
from selfspec.backends.cpu.kernel.matrices import KernelMatrix
from selfspec.backends.cpu.packing import pack_model, packed_matrices
from selfspec.loading.base import load_base
from tests import tiny

pytestmark = pytest.mark.skipif(load_library() is None, reason="no C compiler")


def rounded_words(model):
    return torch.cat([(matrix.draft or matrix).panels.data.flatten() for matrix in packed_matrices(model)])


def in_4_bits(folder):
    return rounded_words(load_base(str(folder), quantize="4bit", device="cpu"))


def with_a_copy(folder):
    return rounded_words(SelfSpecModel.from_pretrained(folder, low_bit_draft=True, device="cpu").base)


@pytest.mark.parametrize("width", [96, 128, 200, 448])
def test_calibration_shrinks_the_error_on_other_inputs_of_the_same_kind(width):
    torch.manual_seed(0)
    weight = torch.randn(40, width)
    inputs = torch.randn(2, 1000, 12) @ torch.randn(12, width) + 0.5 * torch.randn(2, 1000, width)
    source = PlainPanels(load_library(), weight)
    panels = GroupPanels.of(source, 4)

    def error():
        return (KernelMatrix(panels)(inputs[1]) - inputs[1] @ weight.T).square().mean()

    blind = error()
    panels.fill(source, rounding.feedback_from(load_library(), inputs[0]))
    assert error() < 0.4 * blind


@pytest.mark.parametrize("value", [0.0, 1e-30, 1e30, torch.inf, torch.nan])
def test_no_inputs_can_spoil_the_weights(value):
    torch.manual_seed(0)
    weight = torch.randn(40, 160)
    source = PlainPanels(load_library(), weight)
    panels = GroupPanels.of(source, 4)
    panels.fill(source, rounding.feedback_from(load_library(), torch.full((3, 160), value)))
    assert (panels.dense() - weight).norm() < 0.1 * weight.norm()


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3", "qwen3_moe"])
def test_a_calibrated_model_strays_less(tmp_path, family, caplog):
    folder = tiny.save_model(tmp_path, family)
    tokens = tiny.make_tokenizer()("Nothing of this sentence is in the text that calibrates.", return_tensors="pt")
    blind = AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        exact = blind(tokens.input_ids).logits
        pack_model(blind, 4)
        models = load_base(str(folder), quantize="4bit", device="cpu"), blind
        ours, theirs = ((model(tokens.input_ids).logits - exact).norm() for model in models)
    assert "calibrated" not in caplog.text
    assert ours < theirs


@pytest.mark.parametrize("load", [in_4_bits, with_a_copy])
def test_the_weights_do_not_depend_on_the_threads(model_folder, load):
    alone = load(model_folder)
    torch.set_num_threads(3)
    try:
        before = torch.__config__.parallel_info()
        with mock.patch("torch.set_num_threads", side_effect=AssertionError):  # its effects would last
            assert torch.equal(load(model_folder), alone)
        assert torch.__config__.parallel_info() == before
    finally:
        torch.set_num_threads(1)


def test_a_model_with_no_tokenizer_is_rounded_all_the_same_and_says_so(tmp_path, caplog):
    tiny.make_model().save_pretrained(tmp_path)
    assert len(in_4_bits(tmp_path))
    assert "not calibrated" in caplog.text


@pytest.fixture
def kept(tmp_path, monkeypatch):
    """The folder of kept weights, which takes even a tiny model's."""
    load_library()
    monkeypatch.setenv("SELFSPEC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(weight_cache, "FEW_BYTES", 0)
    return tmp_path / "cache" / "weights"


def never_rounding():
    return mock.patch.object(rounding.Rounding, "round", side_effect=AssertionError)


@pytest.mark.parametrize("load", [in_4_bits, with_a_copy])
def test_a_second_load_reads_what_the_first_rounded(model_folder, kept, load):
    first = load(model_folder)
    with never_rounding():
        assert torch.equal(load(model_folder), first)
    assert kept.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    "changed", ["model.norm.weight", "model.embed_tokens.weight", "model.layers.2.mlp.up_proj.weight"]
)
@pytest.mark.parametrize("load", [in_4_bits, with_a_copy])
def test_one_other_weight_under_the_same_name_is_another_model(tmp_path, kept, load, changed):
    folder = tiny.save_model(tmp_path / "model")
    load(folder)
    model = tiny.make_model()
    model.get_parameter(changed).data.view(-1)[17] += 1
    model.save_pretrained(folder)
    load(folder)
    assert len(list(kept.glob("*.bin"))) == 2


def test_a_lora_shares_its_bases_rounded_weights(tmp_path, model_folder, kept):
    config = LoraConfig(r=4, init_lora_weights=False, target_modules=["q_proj", "up_proj"])
    get_peft_model(AutoModelForCausalLM.from_pretrained(model_folder), config).save_pretrained(tmp_path / "lora")
    tuned = in_4_bits(tmp_path / "lora")
    with never_rounding():
        assert torch.equal(in_4_bits(model_folder), tuned)
    next(kept.glob("*.bin")).unlink()
    assert torch.equal(in_4_bits(model_folder), tuned)


@pytest.mark.parametrize(
    "harm", [lambda data: data[:-9], lambda data: b"", lambda data: data[:99] + b"harm" + data[103:]]
)
def test_a_damaged_file_is_made_again(model_folder, kept, harm):
    first = in_4_bits(model_folder)
    (file,) = kept.glob("*.bin")
    whole = file.read_bytes()
    file.write_bytes(harm(whole))
    (kept / "partial").write_bytes(b"what a kill left")
    assert torch.equal(in_4_bits(model_folder), first)
    assert [path.read_bytes() for path in kept.iterdir() if path.name != "lock"] == [whole]


def test_it_does_not_wait_for_another_writer(model_folder, kept):
    with FileLock(kept / "lock"):
        assert len(in_4_bits(model_folder))
    assert not list(kept.glob("*.bin"))


def test_the_least_recently_used_give_way(tmp_path, kept, monkeypatch):
    matrices = [torch.zeros(1000, dtype=torch.uint8)]
    monkeypatch.setenv("SELFSPEC_WEIGHTS_GB", "2.5e-6")
    for age, key in enumerate("ab"):
        weight_cache.write(key, matrices)
        os.utime(next(kept.glob(f"{key}-*")), (age, age))
    assert weight_cache.read_into("a", matrices)
    weight_cache.write("c", matrices)
    assert sorted(path.name[0] for path in kept.glob("*.bin")) == ["a", "c"]


@pytest.mark.parametrize(("budget", "is_told"), [("0", False), ("1e-9", True)])
def test_nothing_is_kept_past_the_budget(model_folder, kept, monkeypatch, caplog, budget, is_told):
    monkeypatch.setenv("SELFSPEC_WEIGHTS_GB", budget)
    in_4_bits(model_folder)
    assert not list(kept.glob("*.bin"))
    assert ("cannot be kept" in caplog.text) == is_told


@pytest.mark.parametrize("budget", ["20GB", "-1", "nan"])
def test_a_budget_must_be_a_number(model_folder, monkeypatch, budget):
    monkeypatch.setenv("SELFSPEC_WEIGHTS_GB", budget)
    with pytest.raises(SelfSpecError, match="SELFSPEC_WEIGHTS_GB must be a number"):
        in_4_bits(model_folder)


def test_a_folder_that_cannot_be_written_costs_only_time(model_folder, kept, caplog):
    kept.parent.mkdir()
    kept.touch()
    assert len(in_4_bits(model_folder))
    assert "cannot be kept" in caplog.text
