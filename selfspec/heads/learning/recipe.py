"""A recipe holds every setting that shapes a training run."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from selfspec.errors import SelfSpecError, describe_invalid

MAX_EXITS = 64
MAX_RANK = 8192
MAX_FEATURES = 1 << 15
MAX_TOKENS = 1 << 20  # of a text, or of a step
MAX_BYTES = 1 << 16  # of the file
MAX_ALIASES = 16  # aliases of aliases multiply


class Recipe(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    # The budget: one of the two, or 30 minutes.
    tokens: int | None = Field(None, ge=1, le=10**12)
    minutes: float | None = Field(None, gt=0, le=10**6)
    seed: int = Field(0, ge=0, le=2**63)

    # The head.
    head: str | None = None  # its kind; by default that of the initial adapter or the model's own, or else exit
    taps: list[int] | None = None  # the three layers whose inputs an EAGLE-3 head reads
    exit_layers: list[int] | None = Field(None, min_length=1, max_length=MAX_EXITS)  # by default the device's
    rank: int | None = Field(None, ge=1, le=MAX_RANK)  # by default the kind's, or that of the initial adapter
    borrowed: int | None = Field(None, ge=0, le=MAX_FEATURES)  # features of the model's attention that it reads
    draft_layer: bool | None = None  # by default on an accelerator, or if the initial adapter has one
    vocabulary: int | None = Field(None, ge=1)  # by default an eighth of the model's, and at least 4,096

    # The text.
    prompt_tokens: int = Field(1024, ge=8, le=MAX_TOKENS)  # longer prompts lose their middle
    answer_tokens: int = Field(192, ge=1, le=MAX_TOKENS)
    sampled_share: float = Field(0.7, ge=0, le=1)  # of the answers; the rest are greedy
    low_bit_teacher: bool | None = None  # by default for a new exit head, where the model drafts in 4 bits
    teacher_rows: int | None = Field(None, ge=1, le=16384)  # by default as many as fit
    buffer_tokens: int | None = Field(None, ge=16, le=64 * MAX_TOKENS)  # written, learned and checkpointed at a time

    # The optimiser.
    epochs: int = Field(2, ge=1, le=1000)  # over each buffer
    step_tokens: int | None = Field(None, ge=8, le=MAX_TOKENS)
    learning_rate: float = Field(0.007, gt=0)  # relative to each matrix's own scale
    unroll: int = Field(2, ge=1, le=8)
    state_weight: float = Field(1.0, ge=0)  # of the regression on the final state
    prefix_only_share: float = Field(0.05, ge=0, le=1)  # of the rows, trained without the second input

    def changed(self, settings: Iterable[str]) -> list[str]:
        """Returns those of these settings that do not have their default."""
        return [name for name in settings if getattr(self, name) != Recipe.model_fields[name].default]


def usual_vocabulary(size: int) -> int:
    return max(4096, size // 8)


def load_recipe(path: Path | None, **overrides: Any) -> Recipe:
    """Reads the file's settings, and lays `overrides` over them.

    A budget given here replaces either kind in the file.
    """
    settings = _read(path) if path else {}
    overrides = {name: value for name, value in overrides.items() if value is not None}
    if {"tokens", "minutes"} & overrides.keys():
        settings |= {"tokens": None, "minutes": None}
    try:
        recipe = Recipe.model_validate(settings | overrides)
    except ValidationError as error:
        where = f" in {path} or the options" if path else ""
        raise SelfSpecError(
            f"Bad training setting{where}: {describe_invalid(error)}. See docs/training.md."
        ) from error
    if recipe.tokens and recipe.minutes:
        raise SelfSpecError("Both tokens and minutes are set. Give one budget.")
    if not recipe.tokens and not recipe.minutes:
        return recipe.model_copy(update={"minutes": 30.0})
    return recipe


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES or sum(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)) > MAX_ALIASES:
            raise ValueError(f"it is past the limit of {MAX_BYTES >> 10} kB and {MAX_ALIASES} aliases.")
        settings = yaml.safe_load(text)
    except (OSError, ValueError, yaml.YAMLError, RecursionError) as error:
        raise SelfSpecError(f"The recipe {path} cannot be read: {' '.join(str(error).split())}") from error
    if not isinstance(settings, dict):
        raise SelfSpecError(f"The recipe {path} must hold lines of `name: value`. See docs/training.md.")
    return settings
