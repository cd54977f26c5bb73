"""The sampled methods end to end. Their rules are proved exactly in tests/acceptors."""

import itertools
from collections import Counter
from dataclasses import replace
from unittest import mock

import pytest
import torch
from scipy.stats import chisquare
from transformers import RepetitionPenaltyLogitsProcessor, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from selfspec import SelfSpecError
from selfspec.drafting.classic import drafters
from selfspec.drafting.classic.methods import by_rule
from selfspec.drafting.classic.proposal import Verdict
from selfspec.drafting.costs import Shape
from selfspec.model import SelfSpecModel
from selfspec.runtime.methods import METHODS, choose
from selfspec.training.text_plans import Decode, Prefill, TextPlanner
from tests import tiny
from tests.harness import assert_same

SAMPLED = [name for name in METHODS if name not in ("auto", "off", "tree")]
PROMPT = tiny.prompts(6)
SAMPLING = {"do_sample": True, "temperature": 0.7, "top_k": 3, "top_p": 0.9, "repetition_penalty": 1.2}
PROCESSORS = [
    RepetitionPenaltyLogitsProcessor(1.2),
    TemperatureLogitsWarper(0.7),
    TopKLogitsWarper(3),
    TopPLogitsWarper(0.9),
]
LENGTH, ROWS = 4, 1200
UNLIKELY = 0.002  # a p-value


@pytest.fixture(scope="module")
def exact_law(base):
    texts = {(): 1.0}
    for _ in range(LENGTH):
        ids = torch.cat([PROMPT["input_ids"].expand(len(texts), -1), torch.tensor(list(texts), dtype=torch.long)], 1)
        scores = base(ids).logits[:, -1].detach()
        for processor in PROCESSORS:
            scores = processor(ids, scores)
        laws = zip(texts.items(), scores.double().softmax(-1).tolist(), strict=True)
        texts = {(*text, token): chance * p for (text, chance), law in laws for token, p in enumerate(law) if p}
    return texts


@pytest.fixture(scope="module")
def trimmed(model_folder, adapter_folder, tmp_path_factory):
    """Two heads that know under half of the vocabulary, and have met texts like those of the test."""
    script = [Prefill(PROMPT["input_ids"][0].tolist()), Decode(LENGTH + 2, 0.25, is_answer=True)]
    with mock.patch.object(TextPlanner, "training", return_value=itertools.repeat(script)):
        job, output = {"init": str(adapter_folder)}, tmp_path_factory.mktemp("trimmed")
        folder = tiny.train_adapter(model_folder, output, 900, job, vocabulary=120, step_tokens=128)
    return SelfSpecModel.from_pretrained(folder, device="cpu")


def fit(model, exact_law, **method):
    """Each CPU trains other heads and so draws other samples. A bias shows in a second one too; bad luck does not."""
    p_value, stats = fit_sample(model, exact_law, 0, method)
    return (p_value, stats) if p_value > UNLIKELY else fit_sample(model, exact_law, 1, method)


def fit_sample(model, exact_law, seed, method):
    """The p-value of a chi-square test, and the stats."""
    torch.manual_seed(seed)
    arguments = {"max_new_tokens": LENGTH, "num_return_sequences": ROWS, "eos_token_id": None}
    output = model.generate(**PROMPT, **SAMPLING, **arguments, **method, return_dict_in_generate=True, use_cache=False)
    counts = Counter(map(tuple, output.sequences[:, 6:].tolist()))
    assert counts.keys() <= exact_law.keys()
    bins = [[text] for text in exact_law if exact_law[text] * ROWS >= 5]
    bins[-1] += [text for text in exact_law if exact_law[text] * ROWS < 5]
    expected = [ROWS * sum(exact_law[text] for text in texts) for texts in bins]
    return chisquare([sum(counts[text] for text in texts) for texts in bins], expected).pvalue, output.stats


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    [{"speculation": name} for name in ("tree", *SAMPLED)]
    + [{"speculation": "block", "draft_width": 2}, {"speculation": "spectr-gbv", "draft_width": 1}],
    ids=lambda method: "-".join(map(str, method.values())),
)
def test_samples_fit_the_exact_joint_law(trimmed, exact_law, method):
    p_value, stats = fit(trimmed, exact_law, **method)
    assert p_value > UNLIKELY
    assert stats.accepted > ROWS / 4


@pytest.mark.slow
def test_a_planted_bias_fails_that_test(trimmed, exact_law):
    def accept_whatever_is_possible(proposal, target, choose):
        slot = proposal.slots[0][0]
        return (
            Verdict([slot.child], choose(target(slot.child)))
            if target(0)[slot.token]
            else Verdict([], choose(target(0)))
        )

    biased = replace(METHODS["speculative"], acceptor=by_rule(lambda: accept_whatever_is_possible))
    with mock.patch.dict(METHODS, speculative=biased):
        assert fit(trimmed, exact_law, speculation="speculative")[0] < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("speculation", SAMPLED)
def test_temperature_zero_gives_the_greedy_text(base, model, speculation):
    ours = {"speculation": speculation}
    outputs = [
        assert_same(base, model, tiny.prompts(*lengths), ours=ours, max_new_tokens=30, output_scores=True)
        for lengths in ((7,), (2, 11, 5))
    ]
    assert any(output.stats.accepted for output in outputs)


@pytest.mark.parametrize("speculation", SAMPLED)
def test_scores_and_cache_belong_to_the_sampled_text(base, native, speculation):
    torch.manual_seed(1)
    arguments = {"max_new_tokens": 12, "eos_token_id": list(range(0, 256, 15)), "output_logits": True}
    output = native.generate(
        **tiny.prompts(6, 6, 6), **SAMPLING, **arguments, speculation=speculation, return_dict_in_generate=True
    )
    whole = base(output.sequences[:, :-1], use_cache=True)
    torch.testing.assert_close(torch.stack(output.logits, 1), whole.logits[:, 5:], atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(output[-1].layers[-1].keys, whole[-1].layers[-1].keys, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("speculation", SAMPLED)
def test_a_custom_processor_sees_only_emitted_tokens(native, speculation):
    seen = []

    def processor(ids, scores):
        seen.append(ids[0].tolist())
        return scores

    text = native.generate(
        **PROMPT, **SAMPLING, speculation=speculation, max_new_tokens=10, logits_processor=[processor]
    )
    assert seen == [text[0, :length].tolist() for length in range(6, text.shape[1])]


def test_half_precision_drafts_are_judged_by_the_law_they_came_from(adapter_folder):
    model = SelfSpecModel.from_model(tiny.make_model().bfloat16(), adapter_folder)
    with mock.patch.object(
        drafters.ChainDraw, "extend", autospec=True, side_effect=drafters.ChainDraw.extend
    ) as extend:
        model.generate(**PROMPT, **SAMPLING, speculation="speculative", max_new_tokens=20)
    laws = [law for call in extend.call_args_list for (law,) in call.args[1].values()]
    assert laws
    assert all(law.dtype == torch.float32 and abs(law.sum() - 1) < 1e-5 for law in laws)


def test_specinfer_merges_two_heads_and_copies(native):
    text = {"input_ids": PROMPT["input_ids"].repeat(1, 4), "repetition_penalty": 0.1, "max_new_tokens": 30}
    with mock.patch.object(
        drafters.ChainDraw, "extend", autospec=True, side_effect=drafters.ChainDraw.extend
    ) as extend:
        native.generate(**text, do_sample=True, speculation="specinfer")
    first, second = extend.call_args_list[0].args[1][0]
    assert not torch.equal(first, second)
    assert any(call.args[0].copied for call in extend.call_args_list)


@pytest.mark.slow
def test_gbv_drafts_from_the_prefix_alone(trimmed):
    """The law at a prefix is the same whether a draft reached it or a round starts there."""
    laws, extend = {}, drafters.ChainDraw.extend
    emitted = []

    def record(draw, given):
        for node, (law,) in given.items():
            prefix = (*emitted, *(draw.proposal.tokens[step] for step in draw.proposal.path(node)))
            laws.setdefault(prefix, []).append(law)
        extend(draw, given)

    streamer = mock.Mock(put=lambda tokens: emitted.extend(tokens.flatten().tolist()))
    with mock.patch.object(drafters.ChainDraw, "extend", record):
        for length in (1, 4):
            emitted.clear()
            trimmed.generate(
                **PROMPT, speculation="spectr-gbv", draft_length=length, max_new_tokens=60, streamer=streamer
            )
    pairs = [pair for met in laws.values() for pair in itertools.pairwise(met)]
    assert pairs
    for first, second in pairs:
        torch.testing.assert_close(first, second, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("arguments", "shape"),
    [
        (("speculative", None, None, 6), (6, 1, 6)),
        (("spectr", None, None, 6), (3, 2, 6)),
        (("spectr", 2, None, 6), (2, 3, 6)),
        (("block", 4, 2, None), (4, 2, 8)),
        (("tree", None, None, None), (6, None, 8)),
    ],
)
def test_missing_numbers_follow_from_those_given(arguments, shape):
    assert choose(*arguments).shape == Shape(*shape)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"speculation": "sequioa"}, "Did you mean 'sequoia'"),
        ({"speculation": "off", "draft_size": 4}, "drafts nothing"),
        ({"speculation": "speculative", "draft_width": 2}, "one chain"),
        ({"speculation": "spectr", "draft_length": 3, "draft_width": 2, "draft_size": 5}, "must equal draft_size"),
        ({"speculation": "tree", "draft_length": 9, "draft_size": 4}, "Raise draft_size"),
        ({"draft_size": 0}, "whole number"),
        ({"draft_length": 2.5}, "whole number"),
    ],
)
def test_contradictory_shapes_are_refused(native, arguments, message):
    with pytest.raises(SelfSpecError, match=message):
        native.generate(**PROMPT, **arguments)


def test_named_methods_need_a_head(base):
    with pytest.raises(SelfSpecError, match="selfspec train"):
        SelfSpecModel.from_model(base).generate(**PROMPT, speculation="tree")
