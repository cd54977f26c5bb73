"""examples/early_exit.py must stay true to the product."""

import itertools
import runpy
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from selfspec.decoding.tree import Tree
from selfspec.model import SelfSpecModel, runtime_of

pytestmark = pytest.mark.real
EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples/early_exit.py"))


@pytest.fixture(scope="module")
def stock():
    return AutoModelForCausalLM.from_pretrained(EXAMPLE["MODEL"], dtype=torch.float32)


@pytest.fixture(scope="module")
def product(stock):
    return SelfSpecModel.from_model(stock)


@pytest.fixture(scope="module")
def prompt(product):
    chat = [{"role": "user", "content": "Explain tides to a child."}]
    return product.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)


@pytest.fixture(scope="module")
def rounds(stock, prompt):
    return list(itertools.islice(EXAMPLE["EarlyExit"](stock).rounds(prompt), 16))


def test_its_tokens_are_stocks(stock, prompt, rounds):
    answer = [token for _, new in rounds for token in new]
    expected = stock.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=len(answer))
    assert prompt + answer == expected[0].tolist()
    assert len(answer) > len(rounds)


@torch.no_grad()
def test_its_drafts_are_the_products(product, prompt, rounds):
    """The product's head chooses among the common tokens, so the example's rare ones are put on offer too."""
    runtime = runtime_of(product)
    heads = runtime.loader.load([EXAMPLE["EXIT"]])
    heads.vocabulary.admit(token for draft, _ in rounds for token in draft)
    text = prompt + rounds[0][1]
    for draft, new in rounds[1:]:
        root = len(text) - 1
        cache = runtime.backend.new_cache(1, root + len(draft), heads.taps)
        runtime.backend.prefill([text[:root]], [0], cache)
        cache.reserve([root], len(draft))
        for depth, token in enumerate(draft):
            chain = Tree.of_chain(torch.tensor([[text[root], *draft[:depth]]]))
            (logits,) = heads.logits(chain, cache, depth, redo=root)
            assert heads.vocabulary.tokens[logits.argmax()] == token
        text += new
