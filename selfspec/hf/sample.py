"""What the model's own forward makes of a short text, layer by layer. A backend must make the same of it."""

import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from selfspec.errors import SelfSpecError, first_line
from selfspec.hf.skeleton import Skeleton, cache_keyword
from selfspec.utils.logs import silenced

PROMPT = 17  # tokens; more than fit in one tile of the CPU kernel's matmuls
STEPS = 3  # tokens after the prompt, each in a pass of its own
FAILURES = (AttributeError, LookupError, RuntimeError, TypeError, ValueError)  # of a family that works otherwise


@dataclass(frozen=True)
class ForwardSample:
    """It was read as stock `generate` reads: a prompt at once, and then token by token."""

    text: list[int]
    states: list[Tensor]  # what each layer and then the final norm was given, [1, tokens, width]
    logits: Tensor  # [1, tokens, vocabulary]
    cache: DynamicCache
    extra_outputs: dict[nn.Module, int]  # of the layers that return a tuple, after their hidden states

    @property
    def prompt(self) -> list[int]:
        return self.text[:-STEPS]


def sample_text(vocabulary_size: int, length: int, number: int = 0) -> list[int]:
    """Each `number` gives another text."""
    return [(place * 397 + 11) % vocabulary_size for place in range(number * length, (number + 1) * length)]


def take_sample(parts: Skeleton, text: list[int], inputs: Sequence[Tensor] = ()) -> ForwardSample:
    """With `inputs`, each layer runs on its own of those, and not on what it was given."""
    modules = [*parts.layers, parts.norm]
    given: list[list[Tensor]] = [[] for _ in modules]
    extra_outputs: dict[nn.Module, int] = {}
    cache = DynamicCache(config=parts.config)

    def note(index: int, hidden: Tensor) -> Tensor:
        start = sum(earlier.shape[1] for earlier in given[index])
        given[index].append(hidden.clone())
        return inputs[index][:, start : start + hidden.shape[1]] if index < len(inputs) else hidden

    def count(layer: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, tuple):
            extra_outputs[layer] = len(output) - 1

    with passing_inputs(modules, note), ExitStack() as hooks:
        for layer in parts.layers:
            hooks.enter_context(layer.register_forward_hook(count))
        logits = [own_forward(parts, text[:-STEPS], cache)]
        for position in range(len(text) - STEPS, len(text)):
            logits.append(own_forward(parts, [text[position]], cache, position))
    if any(len(passes) != len(logits) for passes in given):
        raise parts.refusal("does not run each of its layers once")
    if any(passes[0].ndim != 3 for passes in given):
        raise parts.refusal("passes several hidden states from layer to layer")
    states = [torch.cat(passes, 1) for passes in given]
    return ForwardSample(text, states, torch.cat(logits, 1), cache, extra_outputs)


@torch.no_grad()
def own_forward(parts: Skeleton, tokens: list[int], cache: DynamicCache, start: int = 0, padding: int = 0) -> Tensor:
    """Returns the logits after each token."""
    model = parts.model
    places = torch.arange(start, start + len(tokens), device=parts.input_device)[None]
    # Without positions, a multimodal model would count on from its last image.
    arguments = {cache_keyword(model): cache, "use_cache": True, "position_ids": places}
    if padding:
        arguments["attention_mask"] = (places >= padding).long()
    try:
        with _plainly():
            return model(places.new_tensor([tokens]), **arguments).logits
    except torch.OutOfMemoryError:
        raise
    except FAILURES as failure:
        raise SelfSpecError(
            f"{type(model).__name__} fails in its own forward over a DynamicCache ({first_line(failure)}). "
            "Undo the last change to it, or use transformers' own generate."
        ) from failure


@contextmanager
def _plainly() -> Iterator[None]:
    with ExitStack() as stack:
        # transformers would call a hybrid's reference code slow, which a round never runs.
        stack.enter_context(silenced("transformers.integrations.hub_kernels"))
        if "torch._dynamo" in sys.modules:  # a forward that the user has compiled would pass over new hooks
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


@contextmanager
def passing_inputs(modules: Sequence[nn.Module], change: Callable[[int, Tensor], Tensor]) -> Iterator[None]:
    """Within it, each module and its shallow copies get `change(index, hidden)` for their input, on this thread."""
    thread = threading.get_ident()

    def hook(index: int, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if threading.get_ident() != thread:
            return None
        if args:
            return (change(index, args[0]), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": change(index, kwargs["hidden_states"])}

    with ExitStack() as hooks:
        for index, module in enumerate(modules):
            own = functools.partial(hook, index)
            hooks.enter_context(module.register_forward_pre_hook(own, prepend=True, with_kwargs=True))
        yield
