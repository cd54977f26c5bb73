"""Whole rounds in the CPU kernel, on sizes that fill no vector, panel or tile. scripts/sanitize.sh runs these too."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from selfspec.backends.cpu.backend import CpuBackend
from selfspec.backends.cpu.kernel.library import load_library
from selfspec.model import SelfSpecModel
from tests import tiny
from tests.harness import assert_same


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_rounds_on_odd_sizes(seed, tmp_path):
    if not load_library():
        pytest.skip("no C compiler")
    rng = random.Random(seed)
    family, key_heads, group = rng.choice(["llama", "mistral", "qwen2", "qwen3"]), rng.randint(1, 3), rng.randint(1, 5)
    sizes = {
        "num_key_value_heads": key_heads,
        "num_attention_heads": key_heads * group,
        "head_dim": rng.choice([8, 24, 40]),
    }
    sizes |= {"hidden_size": 8 * key_heads * group, "intermediate_size": rng.randrange(1, 99, 2)}
    dtype = rng.choice([torch.bfloat16, torch.float16, torch.float32])
    folder = tiny.save_model(tmp_path / "model", family, dtype=dtype, vocab_size=rng.randrange(261, 333, 2), **sizes)
    head = tiny.train_adapter(folder, tmp_path / "head", 48, vocabulary=rng.randrange(1, 99, 2), teacher_rows=17)
    base = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    model, rounding = (SelfSpecModel.from_pretrained(head, device="cpu", **d) for d in ({}, {"dtype": "bfloat16"}))
    assert isinstance(model._runtime.backend, CpuBackend)
    torch.set_num_threads(rng.randint(1, 3))
    try:
        for speculation in ("auto", "tree", "sequoia", "spectr-gbv"):
            inputs = tiny.prompts(*(rng.choice([1, 15, 17, 33, 211]) for _ in range(rng.randint(1, 3))))
            ours = {"speculation": speculation, "draft_size": rng.choice([1, 7, 19])}
            assert_same(base, model, inputs, ours=ours, max_new_tokens=7)
            assert rounding.generate(**inputs, **ours, max_new_tokens=2, do_sample=True).shape[0] == len(
                inputs["input_ids"]
            )
    finally:
        torch.set_num_threads(1)
