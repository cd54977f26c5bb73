"""Real weights, downloaded on first use. `pytest -m "not real"` leaves these out."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from selfspec.chat.templates import ChatTemplate
from selfspec.model import SelfSpecModel
from tests import tiny
from tests.harness import run

pytestmark = pytest.mark.real
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["Explain tides to a child.", "Write a Python function that reverses a string."]


def compare(name, model, question, **arguments):
    base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = torch.tensor([ChatTemplate(model.tokenizer).render([{"role": "user", "content": question}]).tokens()])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    expected, expected_stream, expected_next = run(base, inputs, **arguments)
    for speculation in ("off", "auto", "tree"):
        output, stream, next_random = run(model, inputs, speculation=speculation, **arguments)
        assert torch.equal(output.sequences, expected.sequences)
        assert (stream, next_random) == (expected_stream, expected_next)
    return output.stats


@pytest.mark.parametrize("sampling", [{}, {"do_sample": True, "temperature": 0.7, "top_p": 0.9}])
def test_smollm2_with_its_bundled_head(sampling):
    model = SelfSpecModel.from_pretrained(SMOL, dtype=torch.float32, device="cpu")
    stats = [compare(SMOL, model, question, max_new_tokens=32, **sampling) for question in QUESTIONS]
    assert sum(part.new_tokens for part in stats) > 1.6 * sum(part.rounds for part in stats)


def test_gpt2_trains_and_generates(tmp_path):
    name = "distilbert/distilgpt2"
    model = SelfSpecModel.from_pretrained(tiny.train_adapter(name, tmp_path, tokens=256), device="cpu")
    assert compare(name, model, "The tide rises because", max_new_tokens=32).accepted
    compare(name, model, "The tide rises because", max_new_tokens=16, do_sample=True)
