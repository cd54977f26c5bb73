"""The student for each kind of head."""

from torch import Tensor

from selfspec.adapter.config import Exit
from selfspec.models.parts import ModelParts
from selfspec.training.eagle3_student import Eagle3Student
from selfspec.training.exit_student import ExitStudent
from selfspec.training.student import Student


def new_student(parts: ModelParts, exit: Exit, state: int, initial: dict[str, Tensor] | None) -> Student:
    return (Eagle3Student if exit.design else ExitStudent)(parts, exit, state, initial)
