"""For any tiny model, way of loading it, and sequence of changes and calls, each result is stock's."""

import random

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, DynamicCache

from selfspec.hf.parts import cache_keyword
from selfspec.model import SelfSpecModel
from tests import replay, tiny
from tests.harness import DRAFTERS, assert_same

FAMILIES = ["llama", "llama3", "mistral", "qwen2", "qwen3", "gemma3", "phi3", "gpt2"]
WAYS = {
    "packed": lambda folder: SelfSpecModel.from_pretrained(folder, device="cpu"),
    "unpacked": lambda folder: SelfSpecModel.from_pretrained(folder, device="cpu", dtype="float32", pack=False),
    "wrapped": lambda folder: SelfSpecModel.from_model(load(folder)),
    "graphed": lambda folder: replay.wrap(load(folder)),
}
OPTIONS = {
    "repetition_penalty": [0.6, 1.3],
    "no_repeat_ngram_size": [2],
    "min_new_tokens": [3],
    "eos_token_id": [list(range(0, 256, 9))],
    "output_logits": [True],
}
SAMPLING = {"temperature": [0.4, 1.3], "top_k": [0, 5], "top_p": [0.8], "min_p": [0.1]}


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype="float32")


def add_a_lora(base, rng):
    if not hasattr(base, "peft_config"):
        get_peft_model(base, LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)).eval()


def switch_the_lora(base, rng):
    enabled = rng.random() < 0.5
    for module in base.modules():
        if hasattr(module, "lora_A"):
            module.enable_adapters(enabled)


def scale_a_norm(base, rng):
    rng.choice([w for name, w in base.named_parameters() if "norm" in name or "ln_" in name]).data.mul_(-1.5)


def replace_a_norms_weight(base, rng):
    norm = rng.choice([part for part in base.modules() if type(part).__name__.endswith("Norm")])
    norm.weight = torch.nn.Parameter(torch.randn_like(norm.weight))


def change_the_defaults(base, rng):
    base.generation_config.repetition_penalty = rng.choice([1.0, 1.2])


CHANGES = [add_a_lora, add_a_lora, switch_the_lora, scale_a_norm, replace_a_norms_weight, change_the_defaults]


def draw_model(rng, folder):
    family = rng.choice(FAMILIES)
    key_heads = rng.randint(1, 3)
    group = rng.randint(1, 3)
    head_size = rng.choice([8, 12, 24])
    heads = key_heads * group
    sizes = {"num_attention_heads": heads, "num_key_value_heads": key_heads, "hidden_size": heads * head_size}
    sizes |= {"intermediate_size": rng.randint(5, 90), "vocab_size": rng.randint(260, 333)}
    sizes |= {"head_dim": head_size} if family in ("qwen3", "gemma3") else {}
    return tiny.save_model(folder, family, dtype=rng.choice([torch.float32, torch.bfloat16, torch.float16]), **sizes)


def draw_call(rng):
    sampling = rng.random() < 0.5
    options = OPTIONS | SAMPLING if sampling else OPTIONS
    arguments = {name: rng.choice(values) for name, values in options.items() if rng.random() < 0.3}
    lengths = [rng.randint(1, 40) for _ in range(1 if sampling else rng.randint(1, 3))]
    inputs = tiny.prompts(*lengths, seed=rng.randrange(1000))
    return inputs, arguments | {"do_sample": sampling, "max_new_tokens": rng.randint(3, 12)}


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(n, marks=pytest.mark.slow) for n in range(6, 32))])
def test_any_sequence_equals_stock(seed, tmp_path):
    rng = random.Random(seed)
    folder = draw_model(rng, tmp_path)
    stock = load(folder)
    model = list(WAYS.values())[seed % len(WAYS)](folder)
    for step in range(4):
        inputs, arguments = draw_call(rng)
        output = assert_same(stock, model, inputs, rng.choice([None, *DRAFTERS]), **arguments)
        if len(output.sequences) == 1 and rng.random() < 0.5:  # the conversation goes on, in the same cache
            text = torch.cat([output.sequences, inputs["input_ids"][:, :2]], 1)
            cache = output[-1]
            assert isinstance(cache, DynamicCache)
            call = {"attention_mask": torch.ones_like(text), "max_new_tokens": 4}
            assert torch.equal(
                model.generate(text, **call, **{cache_keyword(stock): cache}), stock.generate(text, **call)
            )
        change = rng.choice(CHANGES)
        for base in (stock, model.base):
            torch.manual_seed(step)
            change(base, random.Random(seed + step))
