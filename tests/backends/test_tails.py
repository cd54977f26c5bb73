"""A prefill stops where no later token needs more, and goes on only for the tokens whose last state is read."""

from unittest import mock

import pytest
import torch

from selfspec.backends.cpu.kernel.library import load_library
from selfspec.decoding.cache import FINAL
from selfspec.model import SelfSpecModel, runtime_of
from tests import tiny
from tests.harness import DRAFTERS, assert_same
from tests.shrinking import save_small

KERNEL = pytest.param("kernel", marks=pytest.mark.skipif(not load_library(), reason="no C compiler"))
FAMILIES = {"llama": {}, "gemma4_text": {"num_kv_shared_layers": 2, "num_hidden_layers": 4, **tiny.MIXED}}


def load(folder, backend):
    options = {"kernel": {}, "eager": {"pack": False}}[backend]
    return SelfSpecModel.from_pretrained(folder, device="cpu", remember=True, **options)


@pytest.fixture(scope="module", params=FAMILIES)
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return folder, save_small(folder, request.param, **FAMILIES[request.param])


@pytest.fixture(scope="module", params=[KERNEL, "eager"])
def pair(request, saved):
    folder, base = saved
    return base, load(folder, request.param)


def tokens_through_the_tail(model, inputs):
    backend = runtime_of(model).backend
    with mock.patch.object(backend, "run_tail", wraps=backend.run_tail) as run_tail:
        model.generate(**inputs, max_new_tokens=1)
    return sum(call.args[0].numel() for call in run_tail.call_args_list)


def test_the_tail_starts_where_the_cache_has_all_that_it_needs(pair):
    base, model = pair
    backend = runtime_of(model).backend
    stateful = base.config.num_hidden_layers - getattr(base.config, "num_kv_shared_layers", 0)
    assert backend.new_cache(1, 1).tail == (stateful - 1 if backend.traits.traces else stateful)


def test_only_a_prompts_last_token_runs_the_tail(pair):
    _, model = pair
    has_tail = runtime_of(model).backend.new_cache(1, 1).tail_state != FINAL
    assert tokens_through_the_tail(model, tiny.prompts(30, 11)) == (2 if has_tail else 0)


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_a_prompt_may_end_anywhere_in_a_remembered_text(pair, drafter):
    settings = {"max_new_tokens": 10, "output_logits": True}
    text = assert_same(*pair, tiny.prompts(30, seed=1), drafter, **settings).sequences
    for length in (36, 30, 17):  # in the answer, at the prompt's end, and inside it
        inputs = {"input_ids": text[:, :length], "attention_mask": torch.ones_like(text[:, :length])}
        assert assert_same(*pair, inputs, drafter, **settings).stats.cached_tokens == length


def test_finishing_changes_no_keys_or_values(pair):
    backend = runtime_of(pair[1]).backend
    text = tiny.prompts(20)["input_ids"].tolist()
    with backend.autograd_off():
        backend.fill(text, [0], cache := backend.new_cache(1, 20))
        for keys in cache.keys:
            keys.mul_(2)
        before = [keys.clone() for keys in cache.keys]
        backend.finish(text, [0], cache)
    assert all(map(torch.equal, before, cache.keys))


@pytest.mark.skipif(not load_library(), reason="no C compiler")
def test_a_head_with_a_layer_gets_every_last_state(adapter_folder):
    assert tokens_through_the_tail(load(adapter_folder, "kernel"), tiny.prompts(30)) >= 30
