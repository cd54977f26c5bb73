"""A server switches among LoRAs from one request to the next."""

from unittest import mock

import pytest
from peft import LoraConfig, get_peft_model
from torch import manual_seed

from selfspec.model import SelfSpecModel
from selfspec.runtime import runtime
from tests import tiny
from tests.harness import assert_same

CALL = {"inputs": tiny.prompts(70), "max_new_tokens": 24, "min_new_tokens": 24, "output_logits": True}


def with_loras(base, names):
    manual_seed(0)
    configs = [LoraConfig(target_modules="all-linear", init_lora_weights=False) for _ in names]
    tuned = get_peft_model(base, configs[0], names[0])
    for name, config in zip(names[1:], configs[1:], strict=True):
        tuned.add_adapter(name, config)
    return tuned.eval()


def switch(tuned, name):
    if name:
        tuned.enable_adapter_layers()
        tuned.set_adapter(name, inference_mode=True)
    else:
        tuned.disable_adapter_layers()


@pytest.mark.slow
@pytest.mark.parametrize("pack", [True, False])
def test_a_switch_back_finds_all_as_it_was_left(adapter_folder, pack):
    model = SelfSpecModel.from_pretrained(adapter_folder, device="cpu", pack=pack, remember=True)
    ours = with_loras(model.base, "ab")
    theirs = with_loras(tiny.make_model(), "ab")

    def ask(name):
        switch(ours, name), switch(theirs, name)
        return assert_same(theirs.get_base_model(), model, **CALL)

    first = [ask(name) for name in ("a", None, "b")]
    assert len({tuple(output.sequences[0].tolist()) for output in first}) == 3
    assert [output.stats.cached_tokens for output in first] == [0, 0, 0]
    with mock.patch.multiple(runtime, choose_backend=None, load_tuning=None):
        again = [ask(name).stats for name in (None, "a", "b", "a")]
    assert all(stats.cached_tokens == 70 and stats.tokens_per_round > 3 for stats in again)

    for tuned in (ours, theirs):
        tuned.get_base_model().model.layers[0].mlp.up_proj.scaling["b"] = 3.0
    assert not ask("b").stats.cached_tokens
