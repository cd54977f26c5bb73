"""A new drafter, rule, kind of head or backend is one class and one line."""

from unittest import mock

import pytest
import torch

from selfspec import SelfSpecError
from selfspec.backends.eager.backend import EagerBackend
from selfspec.backends.eager.layers import with_clones
from selfspec.decoding.decoder import Drafter
from selfspec.drafting.base import Method, chain_draft
from selfspec.drafting.classic.drafters import chains
from selfspec.drafting.classic.methods import by_rule
from selfspec.drafting.classic.proposal import Verdict
from selfspec.heads.base import Head
from selfspec.heads.kinds import HEADS
from selfspec.heads.learning.batches import shift, unit
from selfspec.model import SelfSpecModel, runtime_of
from selfspec.runtime.methods import METHODS
from tests import replay, tiny
from tests.harness import assert_same, by_the_head_alone

CALL = {"max_new_tokens": 30, "repetition_penalty": 0.2}


class Stutterer(Drafter):
    """Guesses that the last token comes three more times."""

    max_nodes = 4

    def draft(self, text, cache):
        return chain_draft(text, [text.texts[row][-1:] * 3 for row in text.rows])


@pytest.mark.parametrize("way", ["packed", "modules", "graphed"])
@pytest.mark.parametrize("sampling", [False, True])
def test_a_new_drafter(model_folder, way, sampling):
    base = tiny.make_model()
    model = (
        replay.wrap(base) if way == "graphed" else SelfSpecModel.from_pretrained(model_folder, pack=way == "packed")
    )
    with mock.patch.dict(METHODS, stutter=Method(lambda setup: Stutterer(), needs_head=False)):
        inputs = tiny.prompts(9) if sampling else tiny.prompts(4, 9)
        output = assert_same(base, model, inputs, ours={"speculation": "stutter"}, do_sample=sampling, **CALL)
    assert 0 < output.stats.accepted < output.stats.drafted


def test_a_new_rule(adapter_folder):
    def accept_nothing(proposal, target, choose):
        return Verdict([], choose(target(0)))

    base = tiny.make_model()
    model = SelfSpecModel.from_model(base, adapter_folder)
    with mock.patch.dict(METHODS, wary=Method(chains, by_rule(lambda: accept_nothing))):
        call = tiny.prompts(9) | CALL | {"do_sample": True, "top_k": 1, "return_dict_in_generate": True}
        output = model.generate(**call, speculation="wary")
    assert torch.equal(output.sequences, base.generate(**call).sequences)
    assert output.stats.drafted > output.stats.accepted == 0


class ToyHead(Head):
    """One matrix over a token's embedding and the state before it. No layer of the model runs on its drafts."""

    kind = "toy"
    title = "toy head"

    def __init__(self, parts, spec, place=0):
        super().__init__(parts, spec, place)
        self.module = torch.nn.Linear(2 * parts.config.hidden_size, parts.config.hidden_size, bias=False)

    def guess(self, embeddings, before):
        return self.module(torch.cat([unit(embeddings), unit(before)], -1))

    def draft(self, tokens):
        return self.guess(tokens.state(0), tokens.parent_state())

    def unroll(self, batch, steps):
        before, embeddings = batch.states
        for _ in range(steps):
            before = self.guess(embeddings, shift(before))
            yield before


def test_a_new_kind_of_head_trains_saves_loads_and_drafts(model_folder, tmp_path):
    def train(name, learning_rate, tokens, **job):
        settings = {"head": "toy", "rank": None, "learning_rate": learning_rate}
        return tiny.train_adapter(model_folder, tmp_path / name, tokens, job, **settings)

    def accepted(folder, pack=False):
        model = SelfSpecModel.from_pretrained(folder, device="cpu", pack=pack)
        call = {"max_new_tokens": 60}
        return assert_same(
            tiny.make_model(), model, tiny.prompts(4, 9), ours={"speculation": "tree"}, **call
        ).stats.accepted

    with mock.patch.dict(HEADS, toy=ToyHead), by_the_head_alone():
        untrained = train("untrained", 1e-9, 64)
        trained = train("trained", 0.3, 3000, init=str(untrained))
        copy = tmp_path / "copy"
        SelfSpecModel.from_pretrained(trained).save_pretrained(copy)
        assert (copy / "toy.safetensors").read_bytes() == (trained / "toy.safetensors").read_bytes()
        assert "toy head" in (copy / "README.md").read_text()
        assert min(accepted(copy), accepted(copy, pack=True)) > 2 * accepted(untrained) + 5
    with pytest.raises(SelfSpecError, match="newer selfspec"):
        SelfSpecModel.from_pretrained(trained)


class EinsumBackend(EagerBackend):
    """Runs every matrix through a kernel of its own. The rest of a backend comes from its base."""

    def adapt(self, module):
        return with_clones(module, is_linear, use_einsum)


def is_linear(module):
    return type(module) is torch.nn.Linear


def use_einsum(module):
    if is_linear(module):
        module.forward = lambda inputs: torch.einsum("...i,oi->...o", inputs, module.weight)


def test_a_new_backend(adapter_folder):
    base = tiny.make_model()
    with mock.patch("selfspec.backends.choosing.BACKENDS", [EinsumBackend]):
        model = SelfSpecModel.from_model(base, adapter_folder)
    with mock.patch("torch.einsum", wraps=torch.einsum) as kernel:
        output = assert_same(base, model, tiny.prompts(9), ours={"speculation": "tree"}, **CALL)
    assert output.stats.drafted
    assert kernel.called


def test_a_new_backend_is_held_to_the_models_own_forward(caplog):
    base = tiny.make_model(attention_bias=True)  # which the kernel above forgets
    with mock.patch("selfspec.backends.choosing.BACKENDS", [EinsumBackend]):
        model = SelfSpecModel.from_model(base)
    assert type(runtime_of(model).backend) is EagerBackend
    assert "in the output of layer 0" in caplog.text
