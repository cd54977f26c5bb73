"""An unmerged LoRA runs in the kernel."""

import peft
import pytest
from transformers import AutoModelForCausalLM

from selfspec.backends.cpu.backend import CpuBackend
from selfspec.backends.cpu.kernel.library import load_library
from selfspec.model import SelfSpecModel
from tests import tiny
from tests.harness import assert_same
from tests.loading.test_fine_tunes import lora, save_fine_tune
from tests.shrinking import save_small

pytestmark = pytest.mark.skipif(load_library() is None, reason="no C compiler")
CONFIGS = {
    "all": lambda: lora(r=16),
    "odd ranks": lambda: lora(r=3, rank_pattern={"k_proj": 9, "down_proj": 33}, use_rslora=True),
    "some": lambda: lora(target_modules=["q_proj", "v_proj", "up_proj"], layers_to_transform=[1, 3]),
}


@pytest.mark.parametrize("low_bit_draft", [False, True])
@pytest.mark.parametrize("kind", CONFIGS)
def test_it_gives_pefts_tokens(tmp_path, kind, low_bit_draft, caplog):
    folder = save_fine_tune(tmp_path, CONFIGS[kind](), "qwen2")
    model = SelfSpecModel.from_pretrained(folder, low_bit_draft=low_bit_draft)
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(folder)
    output = assert_same(theirs, model, tiny.prompts(30), max_new_tokens=40, eos_token_id=None, output_logits=True)
    assert isinstance(model._runtime.backend, CpuBackend)
    assert "slower" not in caplog.text
    assert output.stats.tokens_per_round > 1.3 or not low_bit_draft


@pytest.mark.parametrize(("family", "bias"), [("gpt2", False), ("qwen3_next", False), ("gemma4_text", True)])
def test_it_runs_in_the_kernel_on_any_family(tmp_path, family, bias):
    base = save_small(tmp_path / "base", family)
    targets = [name for name, part in base.named_modules() if type(part).__name__ in ("Linear", "Conv1D")][:-1]
    targets = [name for name in targets if "shared_expert." not in name]  # peft would take those for the experts
    theirs = peft.get_peft_model(base, lora(target_modules=targets, lora_bias=bias)).eval()
    theirs.save_pretrained(tmp_path / "lora")
    model = SelfSpecModel.from_pretrained(tmp_path / "lora")
    assert_same(theirs, model, tiny.prompts(20), "middling", max_new_tokens=10, output_logits=True)
    assert isinstance(model._runtime.backend, CpuBackend)


def test_several_at_once_and_none(tmp_path):
    first, second = (save_fine_tune(tmp_path / kind, CONFIGS[kind]()) for kind in ("all", "some"))
    ours = SelfSpecModel.from_pretrained(first, low_bit_draft=True)
    theirs = AutoModelForCausalLM.from_pretrained(first)
    for model in (ours, theirs):
        model.load_adapter(str(second), "second")
    for change in (lambda model: model.set_adapter(["default", "second"]), lambda model: model.disable_adapters()):
        for model in (ours, theirs):
            change(model)
        assert_same(theirs, ours, tiny.prompts(9), max_new_tokens=20, output_logits=True)
        assert isinstance(ours._runtime.backend, CpuBackend)


def test_a_kind_that_the_kernel_lacks_gets_one_notice(tmp_path, caplog):
    model = SelfSpecModel.from_pretrained(save_fine_tune(tmp_path, lora(use_dora=True)))
    for _ in range(2):
        model.generate(**tiny.prompts(5), max_new_tokens=2)
    assert caplog.text.count("selfspec export --merge") == 1
