"""What `selfspec_config.json` holds."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, model_validator

from selfspec.heads import head_type
from selfspec.heads.eagle3 import Design
from selfspec.models.parts import ModelParts

FORMAT_VERSION = 3
EXIT_FORMAT = 2  # format 3 adds only the EAGLE-3 head, so exit heads stay readable by earlier releases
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
    is_fine_tune: bool = False  # of peft, which lies apart from its own base
    relative: str | None = None  # a local base's path from the adapter's folder
    stamp: int | None = None  # a CRC-32 of samples of a local base's files
    fingerprint: Fingerprint

    @property
    def is_local(self) -> bool:
        """Folders are recorded as absolute paths, of any system."""
        return bool(self.name and (self.name.startswith("/") or "\\" in self.name or Path(self.name).is_absolute()))


class Exit(Record):
    """One head. Its figures come from held-out text."""

    kind: str = "exit"
    layer: int = Field(ge=0)  # how many of the model's layers run on a draft
    rank: int = Field(ge=0, le=MAX_RANK)
    design: Design | None = None  # of an EAGLE-3 head, whose layer and rank are 0
    agreement: Share | None = None  # how often its first choice is the model's
    sharpness: float = Field(default=1.0, gt=0)  # scales its logits so that softmax gives probabilities of acceptance
    sampling_sharpness: float = Field(default=1.0, gt=0)  # likewise, for the model's own distribution
    greedy_rates: Rates = [0.4, 0.1, 0.05, 0.03]  # that its k-th choice is accepted
    sampled_rates: Rates = [0.4, 0.1, 0.05, 0.03]  # the same at temperature 1

    @model_validator(mode="after")
    def _suits_its_kind(self) -> "Exit":
        if len({self.kind == "eagle3", self.design is not None, self.layer == 0, self.rank == 0}) > 1:
            raise ValueError("an exit head needs a layer and a rank from 1 on, and an EAGLE-3 head a design instead")
        return self

    @property
    def taps(self) -> list[int]:
        """The states that it reads besides the last layer's, each as the number of layers before it."""
        return [0, *self.design.taps] if self.design else [self.layer]

    def new_head(self, parts: ModelParts) -> Any:
        kind = head_type(self.kind)
        return kind(parts, self.design) if self.design else kind(parts)


class Training(Record):
    """The budget, summed over all runs that this adapter continues."""

    tokens: int = 0
    minutes: float = 0
    hardware: str = ""
    recipe: dict[str, Any] = {}


class Speed(Record):
    """Measured at the end of training, greedy, on held-out prompts."""

    tokens_per_round: float
    over_plain: float  # which includes the gain from copied drafts
    over_no_head: float | None = None  # the head's own gain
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
        if len(self.exits) > 1 and any(exit.design for exit in self.exits):
            raise ValueError("an EAGLE-3 head must be the only one")
        return self

    @property
    def is_eagle3(self) -> bool:
        return self.exits[0].design is not None
