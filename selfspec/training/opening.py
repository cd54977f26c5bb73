"""A head that borrows attention cannot be built before the teacher's first texts have shown which is worth reading."""

from dataclasses import dataclass, field

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list, gather_object

from selfspec.backends.cpu.training import fast_matmuls
from selfspec.errors import SelfSpecError
from selfspec.heads.base import HeadSpec
from selfspec.heads.borrowing import Borrowed
from selfspec.heads.learning.batches import Sample
from selfspec.heads.learning.lending import with_attention
from selfspec.heads.learning.recipe import Recipe
from selfspec.heads.learning.survey import SURVEY_TOKENS, choose_attention, on_offer, usual_features
from selfspec.training.sizes import fit_sizes
from selfspec.training.teacher import Teacher
from selfspec.training.text_plans import TextPlanner
from selfspec.training.trainer import TOKENS_PER_ROW, fewer_rows, learning_in_memory


@dataclass(frozen=True)
class Opening:
    specs: list[HeadSpec]
    plans_taken: list[int]  # by each process
    samples: list[Sample] = field(default_factory=list)  # which the first buffer begins with


def taps_with(taps: list[int], borrowed: list[Borrowed]) -> list[int]:
    """Returns what the teacher records: the heads' own taps, and the inputs of the layers that they borrow from."""
    return [*taps, *(each.layer for each in borrowed if each.layer not in taps)]


def survey(
    accelerator: Accelerator,
    recipe: Recipe,
    teacher: Teacher,
    writer: TextPlanner,
    specs: list[HeadSpec],
    deadline: float,
) -> Opening:
    """Settles what these heads borrow. The teacher comes with their own taps."""
    parts = teacher.backend.parts
    ranks = accelerator.num_processes
    features = usual_features(parts) if recipe.borrowed is None else recipe.borrowed
    offers = on_offer(parts) if features else []
    if not offers:
        return Opening(_with_layers(specs, recipe), [0] * ranks)
    own_taps = len(teacher.taps)
    teacher.taps = taps_with(teacher.taps, offers)
    sizes = fit_sizes(parts, recipe, len(teacher.taps), writer.usual_longest())
    first_buffer = min(recipe.buffer_tokens or 2 * SURVEY_TOKENS, (recipe.tokens or 1 << 40) // ranks)
    tokens = max(1, min(SURVEY_TOKENS, first_buffer // 2))
    rows = max(1, min(sizes.teacher_rows, tokens // TOKENS_PER_ROW))
    samples = None
    while samples is None:
        teacher.plans_taken = 0
        plans = writer.training(accelerator.process_index, ranks, 0)
        generator = torch.Generator().manual_seed(recipe.seed + accelerator.process_index)
        try:
            samples = teacher.write(plans, tokens, rows, generator, deadline)
        except torch.OutOfMemoryError:
            rows = fewer_rows(rows)
    borrowed = None
    if accelerator.is_main_process:
        with fast_matmuls(parts.device), learning_in_memory():
            borrowed = choose_attention(parts, offers, samples, teacher.taps, features)
    (borrowed,) = broadcast_object_list([borrowed])
    return Opening(
        [spec.model_copy(update={"borrowed": borrowed}) for spec in specs],
        gather_object([teacher.plans_taken]),
        list(with_attention(parts, borrowed, samples, teacher.taps, own_taps)),
    )


def _with_layers(specs: list[HeadSpec], recipe: Recipe) -> list[HeadSpec]:
    """A head that borrows nothing needs attention of its own."""
    if recipe.borrowed:
        raise SelfSpecError("A head cannot borrow this model's kind of attention. Leave borrowed out.")
    if recipe.draft_layer is False:
        raise SelfSpecError("A head that borrows no attention needs a draft layer. Leave draft_layer out.")
    return [spec.model_copy(update={"has_layer": True}) for spec in specs]
