"""Counts the tensors that a recipe holds on a GPU at its fullest, with no GPU and little memory.

Training's own code runs in a real model's shape, but its floats are only allocated, never computed or touched.
"""

import argparse
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import torch
from accelerate import Accelerator
from common import print_markdown
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import PreTrainedModel

from selfspec.backends.eager.backend import EagerBackend
from selfspec.bench.random_models import SHAPES, random_model
from selfspec.decoding.backend import Backend, Options
from selfspec.heads.base import HeadSpec
from selfspec.heads.exit import ExitHead
from selfspec.heads.learning.batches import Sample
from selfspec.heads.learning.recipe import load_recipe
from selfspec.heads.learning.student import Student
from selfspec.hf.parts import ModelParts
from selfspec.training.checkpoint import Progress, Sizes
from selfspec.training.teacher import TOP, Teacher
from selfspec.training.text_plans import Decode, Prefill, TextPlanner
from selfspec.training.trainer import Trainer

FILLED = 1 << 16  # floats; a tensor this small may be read


def tensors(value: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


class Count(TorchDispatchMode):
    """Integers keep their values, since they decide some shapes."""

    live = peak = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        inputs = tensors((args, kwargs))
        if operator is torch.ops.aten._local_scalar_dense.default and args[0].is_floating_point():
            return 1.0
        if operator.is_view or not any(part.is_floating_point() and part.is_cpu for part in inputs):
            result = operator(*args, **kwargs)
        elif operator._schema.is_mutable:
            return args[0] if operator._schema.returns else None
        else:
            result = self.allocate(operator, args, kwargs)
        old = {id(part.untyped_storage()) for part in inputs}
        for storage in (part.untyped_storage() for part in tensors(result) if part.is_cpu):
            if id(storage) not in old:
                self.add(storage.nbytes())
                weakref.finalize(storage, self.add, -storage.nbytes())
        return result

    def allocate(self, operator, args, kwargs):
        def blank(shaped: Tensor) -> Tensor:
            tensor = torch.empty_strided(shaped.shape, shaped.stride(), dtype=shaped.dtype, device="cpu")
            if not tensor.is_floating_point():
                return tensor.fill_(tensor.dtype == torch.bool)  # every check passes, and every index is valid
            return tensor.fill_(1) if tensor.numel() <= FILLED else tensor

        if operator is torch.ops.aten.index.Tensor and getattr(args[1][0], "dtype", None) == torch.bool:
            args = (args[0], args[1][0].nonzero(as_tuple=True))
        args = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), args)
        kwargs = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), kwargs)
        kwargs |= {"device": "meta"} if "device" in kwargs else {}
        return tree_map_only(Tensor, blank, operator(*args, **kwargs))

    def add(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--shape", choices=SHAPES, default="Llama-3.1-8B")
parser.add_argument("--recipe", type=Path, default=Path(__file__).parents[1] / "train/recipes/llama-3.1-8b.yaml")
options = parser.parse_args()
recipe = load_recipe(options.recipe)
count = Count()
rows = []
if unset := [name for name in ("exit_layers", "rank", "vocabulary", *Sizes.model_fields) if not getattr(recipe, name)]:
    parser.error(f"The recipe must set {', '.join(unset)}, which a run would fit to its device.")
longest = recipe.prompt_tokens + recipe.answer_tokens + 1
exits = recipe.exit_layers


def stage(name: str, work: Callable[[], object]):
    count.peak = count.live
    with count:
        result = work()
    rows.append((name, count.live / 1e9, count.peak / 1e9))
    return result


def load() -> PreTrainedModel:
    model = random_model(options.shape, torch.device("meta")).to_empty(device="cpu")
    model.tie_weights()
    return model


def open_backend(model: PreTrainedModel) -> Backend:
    """Taking a model apart reads values, so this really computes. The large weights stay untouched pages of zeros."""
    for weight in model.parameters():
        if weight.numel() <= FILLED:
            weight.data.fill_(1)
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    return EagerBackend(ModelParts(model), Options())


def new_trainer() -> Trainer:
    parts = backend.parts
    sizes = Sizes(**recipe.model_dump(include=set(Sizes.model_fields)))
    with mock.patch("selfspec.utils.machine.has_fast_bfloat16", return_value=True):
        students = [
            Student(ExitHead(parts, HeadSpec(layer=layer, rank=recipe.rank), n), None) for n, layer in enumerate(exits)
        ]
    teacher = Teacher(backend, exits, set(), longest, longest)
    plans = mock.Mock(TextPlanner, longest=longest)
    counts = torch.zeros(parts.vocabulary_size).long()
    progress = Progress(identity={}, sizes=sizes, scripts=[0])
    lm_head = parts.lm_head.weight.detach()
    return Trainer(
        Accelerator(cpu=True), recipe, teacher, plans, students, lm_head, counts, recipe.vocabulary, progress, id
    )


def write() -> None:
    plan = [Prefill([0] * recipe.prompt_tokens), Decode(1, 0, is_answer=True)]
    trainer.teacher.write(iter([plan]), 1, recipe.teacher_rows, torch.Generator())


def worst_sample() -> Sample:
    """Of full length, all of it learned, and half of it a repeat. The buffer lies on the host, and is not counted."""
    config = backend.parts.config
    tokens = torch.randint(config.vocab_size, (longest // 2 + 1,)).repeat(2)[:longest]
    states = torch.ones(1 + len(exits), longest, config.hidden_size)
    tops = torch.randint(config.vocab_size, (longest, TOP))
    return Sample(tokens, states.half(), states[..., 0], torch.arange(longest), tops.int(), tops.float(), 1)


backend = open_backend(stage("the weights, in bf16", load))
trainer = stage("the heads, their whiteners and momenta", new_trainer)
with mock.patch("selfspec.decoding.cache.MAPPED", float("inf")):  # pages that it mapped itself would not be counted
    stage(f"the teacher writes {recipe.teacher_rows} rows", write)
samples = [worst_sample() for _ in range(max(1, round(recipe.step_tokens / longest)))]
stage("the heads' first fit", lambda: [student.begin(samples, lambda total: total) for student in trainer.students])
trainer.progress.buffers = 1
trainer._mean_clock_share = lambda: 0.0  # a float that is read here is always 1, so the time would be up
# The CPU's kernel would really compute, and a GPU takes a step in one batch.
with mock.patch.multiple("selfspec.training.trainer", fast_matmuls=nullcontext, LONGEST_BATCH=1 << 20):
    stage(
        f"steps of {len(samples) * longest:,} tokens", lambda: trainer._learn(samples, len(samples) * longest, (0, 1))
    )
print_markdown((options.shape, "held afterwards, GB", "peak, GB"), rows)
