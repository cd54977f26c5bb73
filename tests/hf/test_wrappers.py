import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from selfspec.model import SelfSpecModel
from tests import tiny
from tests.harness import assert_same
from tests.shrinking import save_small, small_model

WRAPPERS = ["gemma3", "gemma4", "mistral3", "llama4"]


@pytest.mark.parametrize("family", WRAPPERS)
def test_a_wrapper_speculates_on_text(family, tmp_path, caplog):
    base = (
        save_small(tmp_path, family, attn_temperature_tuning=False)
        if family == "llama4"
        else save_small(tmp_path, family)
    )
    model = SelfSpecModel.from_pretrained(tmp_path, device="cpu")
    assert type(model.base) is type(base)
    inputs = tiny.prompts(3, 11)
    if marks := {"gemma3": "token_type_ids", "gemma4": "mm_token_type_ids"}.get(family):  # as its processor gives them
        inputs[marks] = torch.zeros_like(inputs["input_ids"])
    assert assert_same(base, model, inputs, "middling", max_new_tokens=12, output_logits=True).stats.accepted
    assert "cannot serve" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("family", WRAPPERS)
def test_a_wrapper_trains_and_drafts_trees(family, tmp_path):
    base = save_small(tmp_path / "model", family)
    adapter = tiny.train_adapter(tmp_path / "model", tmp_path / "adapter", tokens=600, answer_tokens=24)
    tree = {"speculation": "tree", "draft_size": 12}
    for model in (SelfSpecModel.from_pretrained(adapter, device="cpu"), SelfSpecModel.from_model(base, adapter)):
        assert assert_same(
            base, model, tiny.prompts(13), ours=tree, max_new_tokens=30, output_logits=True
        ).stats.accepted


def test_images_go_to_stock_with_a_notice(tmp_path, caplog):
    sizes = {"vision_config": {"image_size": 28, "patch_size": 14}, "mm_tokens_per_image": 4, "image_token_index": 259}
    base = save_small(tmp_path, "gemma3", outer=sizes)
    inputs = tiny.prompts(9) | {"pixel_values": torch.randn(1, 3, 28, 28)}
    inputs["input_ids"][0, 2:6] = 259
    inputs["token_type_ids"] = (inputs["input_ids"] == 259).long()
    assert_same(
        base, SelfSpecModel.from_pretrained(tmp_path, device="cpu"), inputs, max_new_tokens=4, output_logits=True
    )
    assert "cannot serve images" in caplog.text


def test_gemma_4_embeds_a_stray_placeholder_as_stock_does():
    base, inputs = small_model("gemma4", outer={"image_token_id": 259}), tiny.prompts(6)
    inputs["input_ids"][0, 3] = 259
    assert_same(base, SelfSpecModel.from_model(base), inputs, "perfect", max_new_tokens=4, output_logits=True)


def test_llama_4_past_the_column_from_which_it_scales_queries(caplog):
    base = small_model("llama4_text")
    model = SelfSpecModel.from_model(base)
    assert assert_same(base, model, tiny.prompts(5), "middling", max_new_tokens=14, output_logits=True).stats.accepted
    assert_same(base, model, tiny.prompts(2, 5), max_new_tokens=6, output_logits=True)
    assert "counts columns" in caplog.text


@pytest.mark.parametrize("is_text_only", [False, True])
def test_a_fine_tune_finds_the_class_that_it_was_made_from(is_text_only, tmp_path):
    base = save_small(tmp_path / "model", "llama4")
    if is_text_only:
        base = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    tuned = get_peft_model(base, LoraConfig(target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM"))
    tuned.save_pretrained(tmp_path / "lora")
    model = SelfSpecModel.from_pretrained(tmp_path / "lora", device="cpu")
    assert_same(base.eval(), model, tiny.prompts(5), max_new_tokens=3, output_logits=True)
