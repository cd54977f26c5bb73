from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from selfspec.model import SelfSpecModel
from selfspec.runtime.methods import METHODS
from tests import tiny


@pytest.mark.parametrize("speculation", METHODS)
def test_no_token_passes_a_layer_twice(base, native, speculation):
    tokens = Counter()
    calls = Counter()
    layers = base.model.layers

    def count(index):
        def hook(_, inputs):
            tokens[index] += inputs[0].shape[1]
            calls[index] += 1

        return hook

    hooks = [layer.register_forward_pre_hook(count(index)) for index, layer in enumerate(layers)]
    torch.manual_seed(0)
    arguments = {"max_new_tokens": 30, "do_sample": True, "temperature": 0.3, "return_dict_in_generate": True}
    stats = native.generate(**tiny.prompts(9), speculation=speculation, **arguments).stats
    for hook in hooks:
        hook.remove()
    assert set(tokens.values()) == {9 + (stats.rounds - 1) + stats.drafted}  # the prompt, the roots and the drafts
    assert calls[len(layers) - 1] == stats.rounds


def test_generating_leaves_the_users_model_as_it_was(adapter_folder):
    def snapshot(model):
        modules = [
            (name, type(module), sorted(vars(module)), module.training) for name, module in model.named_modules()
        ]
        weights = [(name, w.requires_grad, w.data_ptr(), w.tolist()) for name, w in model.named_parameters()]
        return (
            modules,
            weights,
            model.config.to_dict(),
            model.config._attn_implementation,
            model.generation_config.to_dict(),
        )

    base = tiny.make_model()
    inputs = tiny.prompts(9)
    base.generate(**inputs, max_new_tokens=2)
    before = snapshot(base)
    model = SelfSpecModel.from_model(base, adapter_folder)
    model.generate(**inputs, max_new_tokens=20, speculation="tree")
    with pytest.raises(ZeroDivisionError):
        model.generate(**inputs, max_new_tokens=20, logits_processor=[lambda ids, scores: 1 / 0])
    assert snapshot(base) == before
    base(**inputs, labels=inputs["input_ids"]).loss.backward()
    assert all(weight.grad is not None for weight in base.parameters())


def test_a_trained_head_is_accepted(model):
    stats = model.generate(
        **tiny.prompts(9), max_new_tokens=80, speculation="tree", return_dict_in_generate=True
    ).stats
    assert stats.tokens_per_round > 1.25
    assert stats.new_tokens in (stats.rounds + stats.accepted, stats.rounds + stats.accepted - 1)


def test_the_drafter_gains_from_reading_the_noise(native):
    """At this temperature a blind guess among 50 tokens is rarely right."""
    torch.manual_seed(0)
    arguments = {"do_sample": True, "temperature": 1.5, "max_new_tokens": 300, "min_new_tokens": 300}
    stats = native.generate(
        **tiny.prompts(9), speculation="tree", draft_size=1, return_dict_in_generate=True, **arguments
    ).stats
    assert stats.acceptance_rate > 0.2


def test_results_are_ordinary_tensors(fused):
    output = fused.generate(**tiny.prompts(5), max_new_tokens=5, return_dict_in_generate=True, output_scores=True)
    assert not any(tensor.is_inference() for tensor in (output.sequences, *output.scores, output[-1].layers[0].keys))


def test_memory_grows_linearly_with_the_prompt(adapter_folder):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor):
                self.size = max(self.size, result.numel())
                assert result.shape[-1:] != (tiny.VOCABULARY,) or result.numel() <= 64 * tiny.VOCABULARY
            return result

    model = SelfSpecModel.from_model(tiny.make_model(max_position_embeddings=8192), adapter_folder)
    sizes = []
    for length in (1024, 4096):
        with Largest() as largest:
            model.generate(**tiny.prompts(length), max_new_tokens=4, speculation="tree")
        sizes.append(largest.size)
    assert sizes[1] <= 4.1 * sizes[0]
