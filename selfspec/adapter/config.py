"""What `selfspec_config.json` holds."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, model_validator

FORMAT_VERSION = 2
MAX_EXITS, MAX_RANK, MAX_RATES = 64, 8192, 32

Share = Annotated[float, Field(ge=0, le=1)]
Rates = Annotated[list[Share], Field(min_length=1, max_length=MAX_RATES)]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, protected_namespaces=())


class Fingerprint(Record):
    architecture: dict[str, Any]
    plain_weights: list[float]  # from tensors that quantisation leaves alone
    linear_weights: list[float] | None  # None for a quantised model


class Base(Record):
    name: str | None  # a Hub id or a folder
    revision: str | None = None
    commit: str | None = None  # that the head was trained on; loading follows `revision`
    license: str | None = None
    fingerprint: Fingerprint

    @property
    def is_local(self) -> bool:
        """Folders are recorded as absolute paths, of any system."""
        return bool(self.name and (self.name.startswith("/") or "\\" in self.name or Path(self.name).is_absolute()))


class Exit(Record):
    """One head. Its figures come from held-out text."""

    kind: str = "exit"
    layer: int = Field(ge=1)
    rank: int = Field(ge=1, le=MAX_RANK)
    agreement: Share | None = None  # how often its first choice is the model's
    sharpness: float = Field(default=1.0, gt=0)  # scales its logits so that softmax gives chances of acceptance
    sampling_sharpness: float = Field(default=1.0, gt=0)  # the same, so that softmax gives the model's own law
    greedy_rates: Rates = [0.4, 0.1, 0.05, 0.03]  # that its k-th choice is accepted
    sampled_rates: Rates = [0.4, 0.1, 0.05, 0.03]  # the same at temperature 1


class Training(Record):
    """The budget, summed over all runs that this adapter continues."""

    tokens: int = 0
    minutes: float = 0
    hardware: str = ""
    recipe: dict[str, Any] = {}


class Speed(Record):
    """Measured at the end of training, greedy, on held-out prompts."""

    tokens_per_round: float
    over_plain: float
    hardware: str


class AdapterConfig(Record):
    format_version: int = FORMAT_VERSION
    base: Base
    exits: list[Exit] = Field(min_length=1, max_length=MAX_EXITS)
    default_exit: int
    vocabulary: int = Field(ge=1)  # how many of the commonest tokens the heads choose from
    training: Training = Training()
    speed: Speed | None = None
    checksums: dict[str, dict[str, int]] = {}  # file -> tensor -> CRC-32

    @model_validator(mode="after")
    def _has_default(self) -> "AdapterConfig":
        if self.default_exit not in [exit.layer for exit in self.exits]:
            raise ValueError(f"default_exit {self.default_exit} is not among the exits")
        if len({exit.layer for exit in self.exits}) < len(self.exits):
            raise ValueError("an exit is listed twice")
        return self
