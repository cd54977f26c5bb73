"""Compares a backend with the model's own forward at every token of a sample: in a prompt, in a tree, and alone.

Rounding is kept out of it. The kernel computes in float32, and leaves its inputs unrounded here. On other backends
each layer is given the very input that it had in the model's own forward, so no rounding adds up from layer to layer.
"""

from contextlib import nullcontext

import torch
from torch import Tensor

from selfspec.backends.cpu.packing import is_packed, is_quantized
from selfspec.decoding.backend import Backend, Precision
from selfspec.decoding.cache import FINAL
from selfspec.decoding.tree import Tree
from selfspec.hf.parts import ModelParts
from selfspec.hf.sample import ForwardSample, passing_inputs, take_sample
from selfspec.utils.logs import showing_time

EXACT_TOLERANCE = 1e-3  # of a state's norm, or the logits'
ROUNDED_TOLERANCE = 0.02
NUDGE = 2**-7  # one step of bfloat16
NUDGES = 3  # a backend may differ so many times as much as a nudged layer does
TEXTS = 4
DECOY = -1  # the place of a tree's wrong branch, whose token is the text's last


@showing_time("Checking the model")
def find_difference(backend: Backend) -> str | None:
    """Says how much the backend differs from the model, and where, if it does.

    A last bit can tip a router at a token of one text. A fault shows at the same place in every text.
    """
    parts = backend.parts
    is_exact = _computes_in_float32(parts)
    errors = measure_errors(backend, parts.sample)
    tolerance = torch.full_like(errors, EXACT_TOLERANCE if is_exact else ROUNDED_TOLERANCE)
    tolerance[0] = EXACT_TOLERANCE  # embedding takes the very same operations
    if not is_exact and (errors > tolerance).any():
        tolerance = tolerance + NUDGES * measure_noise(parts)
    for number in range(1, TEXTS):
        if (errors > tolerance).any():
            errors = errors.minimum(measure_errors(backend, parts.take_sample(number)))
    stages = ["its embeddings", *(f"the output of layer {index}" for index in range(parts.depth)), "its logits"]
    for stage, own, is_wrong in zip(stages, errors, errors > tolerance, strict=True):
        if is_wrong.any():
            return f"by {own.max():.1%} in {stage}"
    return None


def _computes_in_float32(parts: ModelParts) -> bool:
    """A GPU may be set to round its matmuls' inputs, and another library's quantiser may always do so."""
    is_plain = parts.device.type == "cpu" and not is_quantized(parts.model)
    return parts.dtype.itemsize >= 4 and (is_plain or is_packed(parts.model))


def measure_noise(parts: ModelParts) -> Tensor:
    """Measures how far each stage of the model's forward moves when its input is rounded otherwise, [stage, 1].

    A layer with huge keys, or with 8-bit inputs, makes much of a last bit.
    """
    sample = parts.sample
    generator = torch.Generator().manual_seed(0)
    inputs = []
    for state in sample.states[:-1]:
        nudges = NUDGE * torch.randn(state.shape, generator=generator, dtype=torch.float32, device="cpu")
        inputs.append((state * (1 + nudges.to(state.device))).to(state.dtype))
    nudged = take_sample(parts, sample.text, inputs)
    pairs = zip([*nudged.states, nudged.logits], [*sample.states, sample.logits], strict=True)
    return torch.stack([_distances(ours[0], theirs[0]).median() for ours, theirs in pairs]).nan_to_num(0, 0)[:, None]


def measure_errors(backend: Backend, sample: ForwardSample) -> Tensor:
    """Returns [stage, token]. The stages are the embedding, each layer, and the logits."""
    parts = backend.parts
    run = SampleRun(backend, sample)
    root = len(sample.prompt)
    with nullcontext() if backend.traits.traces else passing_inputs(parts.layers, run.swap_input):
        run.prefill()
        run.verify([root, DECOY, root + 1], parents=[0, 0, 0])
        run.cache.keep(torch.tensor([[2]], device=parts.device))
        run.verify([root + 2], parents=[0])
    return run.errors[:, :DECOY].nan_to_num(torch.inf, torch.inf)


class SampleRun:
    """Runs one backend over one sample. A pass names its tokens by their places in the sample's text."""

    def __init__(self, backend: Backend, sample: ForwardSample) -> None:
        self.backend = backend
        self.sample = sample
        self.cache = backend.new_cache(1, len(sample.text) + 1)
        # The decoy's go into a column of their own.
        self.errors = torch.zeros(len(sample.states) + 1, len(sample.text) + 1, dtype=torch.float32, device="cpu")
        self._places: list[int] = []

    def prefill(self) -> None:
        self._places = list(range(len(self.sample.prompt)))
        self.backend.prefill([self.sample.prompt], [0], self.cache, precision=Precision.UNROUNDED)
        self._compare_final_states()

    def verify(self, places: list[int], parents: list[int]) -> None:
        self._places = places
        self.cache.reserve(places[:1], len(places))
        tree = Tree.of_lists([[self.sample.text[place] for place in places]], [parents])
        logits = self.backend.verify(tree.to(self.backend.parts.device), self.cache, precision=Precision.UNROUNDED)
        self._compare_final_states()
        self._compare(-1, logits, self.sample.logits)

    def swap_input(self, index: int, hidden: Tensor) -> Tensor:
        """Compares what layer `index` is given, and gives it the sample's instead."""
        self._compare(index, hidden, self.sample.states[index])
        return self.sample.states[index][:, self._places].to(hidden)

    def _compare_final_states(self) -> None:
        slots = self._places[0] + torch.arange(len(self._places), device=self.backend.parts.device)
        self._compare(-2, self.cache.read_state(FINAL, slots[None]), self.sample.states[-1])

    def _compare(self, stage: int, ours: Tensor, theirs: Tensor) -> None:
        self.errors[stage, self._places] = _distances(ours[0], theirs[0, self._places])


def _distances(ours: Tensor, theirs: Tensor) -> Tensor:
    """Returns each token's distance, relative to the size of theirs."""
    theirs = theirs.float()
    sizes = theirs.norm(dim=-1).clamp(min=torch.finfo(torch.float32).tiny)  # a padding token's may be all zeros
    return ((ours.to(theirs) - theirs).norm(dim=-1) / sizes).cpu()
