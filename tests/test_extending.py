"""A new drafter, rule, head or backend is one class and one line."""

import json
import shutil
from unittest import mock

import pytest
import torch

from selfspec import SelfSpecError, SelfSpecModel
from selfspec.acceptors.rules import Verdict
from selfspec.acceptors.sampling import by_rule
from selfspec.backends.modules import ModuleBackend
from selfspec.drafters.chains import chain_draft
from selfspec.drafters.sampled import chains
from selfspec.engine.protocols import Drafter
from selfspec.heads import HEADS
from selfspec.heads.exit import ExitHead
from selfspec.methods import METHODS, Method
from selfspec.model import runtime_of
from tests import replay, tiny
from tests.harness import assert_same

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

    model = SelfSpecModel.from_model(base := tiny.make_model(), adapter_folder)
    with mock.patch.dict(METHODS, wary=Method(chains, by_rule(lambda: accept_nothing))):
        call = tiny.prompts(9) | CALL | {"do_sample": True, "top_k": 1, "return_dict_in_generate": True}
        output = model.generate(**call, speculation="wary")
    assert torch.equal(output.sequences, base.generate(**call).sequences)
    assert output.stats.drafted > output.stats.accepted == 0


@pytest.mark.parametrize("pack", [True, False])
def test_a_new_head(adapter_folder, tmp_path, pack):
    class ForgetfulHead(ExitHead):
        calls = 0

        def forward(self, exits, finals_before, exits_before, run_twin):
            ForgetfulHead.calls += 1
            return run_twin(exits)

    path = shutil.copytree(adapter_folder, tmp_path / "head") / "selfspec_config.json"
    config = json.loads(path.read_text())
    path.write_text(json.dumps(config | {"exits": [exit | {"kind": "forgetful"} for exit in config["exits"]]}))
    with pytest.raises(SelfSpecError, match="newer selfspec"):
        SelfSpecModel.from_pretrained(path.parent)
    with mock.patch.dict(HEADS, forgetful=ForgetfulHead):
        model = SelfSpecModel.from_pretrained(path.parent, device="cpu", pack=pack)
        ForgetfulHead.calls = 0
        stats = assert_same(tiny.make_model(), model, tiny.prompts(9), ours={"speculation": "tree"}, **CALL).stats
    assert ForgetfulHead.calls >= stats.draft_levels > 0


def test_a_new_backend(adapter_folder):
    class FunctionalNorms(ModuleBackend):
        def normalizer(self, norm):
            return lambda x: torch.nn.functional.rms_norm(x, x.shape[-1:], norm.weight, norm.variance_epsilon)

    with mock.patch("selfspec.backends.choosing.BACKENDS", [FunctionalNorms]):
        model = SelfSpecModel.from_model(base := tiny.make_model(), adapter_folder)
    assert isinstance(runtime_of(model).backend, FunctionalNorms)
    assert assert_same(base, model, tiny.prompts(9), ours={"speculation": "tree"}, **CALL).stats.drafted
