"""Several commands share these options."""

import functools
import inspect
import json
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from selfspec.cli.console import console
from selfspec.errors import SelfSpecError

if TYPE_CHECKING:
    from selfspec.chat.turns import Asker
    from selfspec.data import Prompt
    from selfspec.model import SelfSpecModel

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


class DtypeName(str, Enum):
    auto = "auto"
    bfloat16 = "bfloat16"
    float16 = "float16"
    float32 = "float32"
    bf16 = "bf16"
    fp16 = "fp16"
    fp32 = "fp32"


class Bits(str, Enum):
    four = "4bit"
    eight = "8bit"


Model = Annotated[
    str | None,
    Option(help=f"A model or an adapter: a folder or a Hub id. By default {DEFAULT_MODEL}, or the base of --adapter."),
]
AdapterName = Annotated[
    str | None, Option("--adapter", help="An adapter or a published head for --model: a folder or a Hub id.")
]
Base = Annotated[str | None, Option(help="Another copy of the base of a LoRA or a head: a folder or a Hub id.")]
Device = Annotated[
    str | None,
    Option(help="cpu, cuda, cuda:1, mps, or auto to spread the model. By default the best one."),
]
Dtype = Annotated[
    DtypeName,
    Option(help="How the weights are rounded. On a CPU, bfloat16 reads prompts faster."),
]
Quantize = Annotated[
    Bits | None,
    Option(help="Quantise the weights: for the kernel on a CPU, else with bitsandbytes."),
]
LowBitDraft = Annotated[
    bool | None,
    Option(
        help="Draft with a 4-bit copy of the weights. By default where that costs next to no memory.",
    ),
]
NoHead = Annotated[bool, Option("--no-head", help="Draft with no head, not even a bundled one or the model's own.")]
TrustRemoteCode = Annotated[bool, Option("--trust-remote-code", help="Run the Python code that the model brings.")]
Compile = Annotated[
    bool | None,
    Option(
        help="Put rounds through torch.compile, or run them eagerly. By default CUDA replays graphs.",
    ),
]
MaxNewTokens = Annotated[int, Option(min=1, help="The longest answer.")]
Temperature = Annotated[float, Option(min=0, help="0 is greedy.")]
Seed = Annotated[int | None, Option(min=0, max=2**63 - 1, help="Makes sampling repeatable.")]
ShowDrafts = Annotated[
    bool, Option("--show-drafts", help="Colour each token by its source: head, 4-bit draft, n-gram or full model.")
]
Speculation = Annotated[str, Option(help="auto, off, tree, or a method from docs/methods.md.")]
Prompts = Annotated[str | None, Option(help="A file, folder or Hub data set. By default a few built-in prompts.")]
PerTask = Annotated[
    int | None, Option(min=1, help="Prompts of each `category`. By default 2, or 8 if there are none.")
]
TimedTokens = Annotated[int, Option(min=2, help="The longest answer.")]
Split = Annotated[str | None, Option(help="The split of a data set or folder.")]
DataConfig = Annotated[str | None, Option(help="The config of a Hub data set.")]
Column = Annotated[str | None, Option(help="The column that holds the prompt.")]
JsonFile = Annotated[Path | None, Option("--json", help="Write the results here.", dir_okay=False)]
PlotFile = Annotated[Path | None, Option(help="Write a plot here: .png, .svg or .pdf.", dir_okay=False)]


def loader_arguments(
    device: str | None,
    dtype: DtypeName,
    quantize: Bits | None,
    low_bit_draft: bool | None = None,
    trust_remote_code: bool = False,
    base: str | None = None,
) -> dict[str, Any]:
    """Returns the arguments for `from_pretrained` or `load_base`. What was left at its default is left out."""
    import torch

    from selfspec.loading.base import check_device

    arguments: dict[str, Any] = {}
    if device == "auto":
        arguments["device_map"] = "auto"
    elif device:
        arguments["device"] = check_device(device)
    if dtype is not DtypeName.auto:
        short = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
        arguments["dtype"] = getattr(torch, short.get(dtype.value, dtype.value))
    if quantize:
        arguments["quantize"] = quantize.value
    if low_bit_draft is not None:
        arguments["low_bit_draft"] = low_bit_draft
    if trust_remote_code:
        arguments["trust_remote_code"] = True
    if base is not None:
        arguments["base"] = base
    return arguments


@dataclass(frozen=True)
class Loading:
    """Every command that generates has these options."""

    device: Device = None
    dtype: Dtype = DtypeName.auto
    quantize: Quantize = None
    low_bit_draft: LowBitDraft = None
    trust_remote_code: TrustRemoteCode = False
    compile: Compile = None
    base: Base = None
    no_head: NoHead = False

    def arguments(self) -> dict[str, Any]:
        return loader_arguments(
            self.device, self.dtype, self.quantize, self.low_bit_draft, self.trust_remote_code, self.base
        )

    def load(self, model: str | None, adapter: str | None, **more: Any) -> "SelfSpecModel":
        from selfspec.model import SelfSpecModel

        return SelfSpecModel.from_pretrained(*self.names(model, adapter), self.compile, **self.arguments() | more)

    def names(self, model: str | None, adapter: str | None) -> tuple[str, str | Literal[False] | None]:
        """Returns the first two arguments of `from_pretrained`."""
        if self.no_head and adapter is not None:
            raise SelfSpecError("--no-head and --adapter ask for opposite things. Leave one out.")
        name, head = names(model, adapter)
        return name, False if self.no_head else head


@dataclass(frozen=True)
class Answering:
    """The commands that answer a chat have these options."""

    system: Annotated[str | None, Option(help="A system prompt.")] = None
    think: Annotated[
        bool | None, Option(help="Switch a model's reasoning on or off. By default its chat template decides.")
    ] = None
    temperature: Annotated[
        float | None, Option(min=0, help="0 is greedy, and so is the default, unless --top-p or --top-k is given.")
    ] = None
    top_p: Annotated[
        float | None, Option(min=0, max=1, help="Sample from the likeliest tokens, up to this share.")
    ] = None
    top_k: Annotated[int | None, Option(min=0, help="Sample from so many of the likeliest tokens. 0 takes all.")] = (
        None
    )
    repetition_penalty: Annotated[
        float | None, Option(min=0.01, max=100, help="Above 1, tokens that the text holds become less likely.")
    ] = None
    seed: Seed = None

    def __post_init__(self) -> None:
        for name in ("temperature", "top_p", "repetition_penalty"):
            _check_finite(name, getattr(self, name) or 0)

    def asker(self, model: "SelfSpecModel", context: int | None = None, **arguments: Any) -> "Asker":
        """It also seeds torch. `arguments` are further ones of `generate`."""
        import torch

        from selfspec.chat.templates import ChatTemplate
        from selfspec.chat.turns import Asker, sampling_arguments
        from selfspec.model import ends_of

        if self.seed is not None:
            torch.manual_seed(self.seed)
        template = ChatTemplate.of(model, model.tokenizer, ends_of(model))
        return Asker(template, arguments | sampling_arguments(vars(self)), self.system, self.think, context)


def with_loading(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the fields of each parameter that is a dataclass. The command gets them as one."""
    parameters = inspect.signature(command).parameters
    groups = {name: one.annotation for name, one in parameters.items() if one.annotation in (Loading, Answering)}
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @functools.wraps(command)
    def run(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{field: given.pop(field) for field in fields[name]})
        command(**given)

    own = [parameter for name, parameter in parameters.items() if name not in groups]
    shared = [parameter for name in reversed(groups) for parameter in fields[name].values()]
    vars(run)["__signature__"] = inspect.Signature([*own, *shared])
    return run


def one_model(argument: str | None, option: str | None) -> str | None:
    """Some commands take the model with or without its flag."""
    if argument is not None and option is not None:
        raise SelfSpecError(f"Two models are named, {argument} and {option}. Leave one out.")
    return option if argument is None else argument


def names(model: str | None, adapter: str | None) -> tuple[str, str | None]:
    """An adapter given alone names its own base."""
    if model is None:
        return adapter or DEFAULT_MODEL, None
    return model, adapter


def read_tasks(
    prompts: str | None, per_task: int | None, split: str | None, config: str | None, column: str | None
) -> dict[str, list["Prompt"]]:
    from selfspec.bench.prompts import open_source, sample_tasks

    source = open_source(prompts, split, config, column)
    tasks = sample_tasks(source, per_task)
    for note in source.notes():
        console.print(note)
    return tasks


def _check_finite(name: str, value: float) -> None:
    if not math.isfinite(value):
        raise SelfSpecError(f"--{name.replace('_', '-')} must be a finite number, not {value}.")


def timed_sampling(temperature: float) -> dict[str, Any]:
    """Returns the arguments of `generate` for `bench` and `tune`."""
    from selfspec.chat.turns import sampling_arguments

    _check_finite("temperature", temperature)
    return sampling_arguments({"temperature": temperature})


def check_outputs(json_file: Path | None, plot: Path | None) -> None:
    """Refuses a bad path before minutes of measuring, not after."""
    for path in filter(None, (json_file, plot)):
        if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
            raise SelfSpecError(f"Cannot write {path}: its folder does not exist or is read-only.")
    if plot:
        from selfspec.bench.results import check_can_plot

        check_can_plot(plot)


def write_json(path: Path, report: dict[str, Any]) -> None:
    try:
        path.write_text(json.dumps(report, indent=2) + "\n")
    except OSError as error:
        raise SelfSpecError(
            f"Cannot write {path} ({error.strerror}). Free some space, or name another file."
        ) from error
