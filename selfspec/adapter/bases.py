"""Which model an adapter is loaded with: the one that it records, or the one that `base=` names."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from selfspec.adapter.config import SAMPLE, Base
from selfspec.adapter.files import Adapter
from selfspec.errors import SelfSpecError
from selfspec.loading.fine_tunes import fine_tune_config, is_fine_tune, of_base
from selfspec.loading.hub import pick
from selfspec.loading.samples import have_same_weights, is_rounded_from, stored_samples
from selfspec.utils.quoting import shell

Place = tuple[str, dict[str, Any]]  # a model's name, and the arguments with which its files are found


def find_base(
    adapter: Adapter, name: str | Path, given: str | None = None, revision: str | None = None, **hub: Any
) -> Place:
    """For the adapter `name`. `given` and `revision` are `base=` and `base_revision=`.

    A head that was trained for a fine-tune stands for that fine-tune, so it never runs with the untuned model.
    """
    base = adapter.config.base
    named = pick({"revision": revision}, ("revision",))
    if given is None:
        if not _is_here(base):
            model = "FINE_TUNE" if base.is_fine_tune else "BASE"
            raise SelfSpecError(
                f"{name} was trained for {_describe(base)}, which is not here. Name it: "
                f"from_pretrained({str(name)!r}, base=...), or --model {model} --adapter {shell(name)}."
            )
        return str(base.name), _recorded_place(adapter) | named
    if not base.is_fine_tune or is_fine_tune(given, **hub, **named):
        return given, named
    samples = stored_samples(given, hub | named)
    if _is_here(base) and _lies_beneath(adapter, given, samples, hub):
        return str(base.name), _recorded_place(adapter) | {"base": given, "base_revision": revision}
    if _holds_the_merge(base, samples):
        return given, named
    fine_tune = shell(str(base.name)) if _is_here(base) else "FINE_TUNE"
    raise SelfSpecError(
        f"{name} was trained for {_describe(base)}, and {given} does not seem to hold that fine-tune. "
        f"To put the fine-tune on it: --model {fine_tune} --base {shell(given)} --adapter {shell(name)}. "
        f"For its own text: --model {shell(given)} --adapter {shell(name)}."
    )


def _is_here(base: Base) -> bool:
    return base.name is not None and (not base.is_local or Path(base.name).exists())


def _describe(base: Base) -> str:
    if base.fine_tune:
        return f"{base.fine_tune.name}, a fine-tune of {base.fine_tune.base or 'a local model'}"
    if base.is_fine_tune:
        return f"the fine-tune {base.name}" if base.name else "a local fine-tune"
    return "a local model"


def _recorded_place(adapter: Adapter) -> dict[str, Any]:
    base = adapter.config.base
    place = {"revision": base.revision, "moved_from": adapter.moved_from}
    if base.fine_tune and base.fine_tune.is_on_a_copy:
        place["base"] = base.fine_tune.base
    return pick(place, tuple(place))


def _lies_beneath(adapter: Adapter, given: str, samples: dict[str, Tensor], hub: dict[str, Any]) -> bool:
    """Whether `given` is the base of the adapter's fine-tune, under any name."""
    place = hub | _recorded_place(adapter)
    config = fine_tune_config(str(adapter.config.base.name), place)
    if not (config and config.base_model_name_or_path):
        return False
    theirs, place = of_base(config, place)
    return theirs == given or bool(have_same_weights(stored_samples(theirs, place), samples))


def _holds_the_merge(base: Base, samples: dict[str, Tensor]) -> bool:
    """Whether its matrices begin with the values that the head saw, and so differ from the untuned model's."""
    if not (base.fingerprint.linear_weights and samples):
        return False
    tuned = torch.tensor(base.fingerprint.linear_weights)
    starts = torch.stack([sample[:SAMPLE] for sample in samples.values() if len(sample) >= SAMPLE])
    if len(tuned) % SAMPLE:
        return False
    found = starts[torch.cdist(tuned.view(-1, SAMPLE), starts).argmin(1)].flatten()
    if not is_rounded_from(found, tuned):
        return False
    if not (base.fine_tune and base.fine_tune.untuned_weights):
        return True
    return bool(torch.dist(found, tuned) < torch.dist(found, torch.tensor(base.fine_tune.untuned_weights)))
