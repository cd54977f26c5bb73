"""Finds adapters in folders, on the Hub and inside this package."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import constants, hf_hub_download, metadata_load, try_to_load_from_cache
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from selfspec.adapter.card import CARD_FILE
from selfspec.adapter.config import Base
from selfspec.adapter.files import CONFIG_FILE, Adapter, data_files, load_adapter, read_config
from selfspec.adapter.fingerprint import is_related
from selfspec.errors import SelfSpecError, first_line
from selfspec.models.parts import ModelParts

BUNDLED = Path(__file__).with_name("bundled")
HUB_ARGUMENTS = ("token", "cache_dir", "local_files_only", "force_download")
MODEL_CONFIGS = ("config.json", "adapter_config.json")  # of transformers, and of peft
LOG_IN = "run `hf auth login` or set HF_TOKEN"


def find_adapter(name: str | Path, revision: str | None = None, **hub: Any) -> Adapter | None:
    """The adapter in this folder or repository, or None if it holds something else."""
    if Path(name).is_dir():
        if not (Path(name) / CONFIG_FILE).exists():
            return None
        if revision is not None:
            raise SelfSpecError(f"{name} is a folder, so it has no revision {revision!r}. Leave the revision out.")
        return load_adapter(Path(name))
    try:
        folder = Path(hf_hub_download(str(name), CONFIG_FILE, revision=revision, **hub)).parent
    except RemoteEntryNotFoundError:
        return None
    except HFValidationError as error:
        raise SelfSpecError(explain_hub_error(str(name), error)) from error
    except Exception as error:  # the client lets its transport's own errors through
        if _is_offline(hub) or cached_commit(str(name), revision, hub.get("cache_dir")):
            return None  # transformers loads a cached model whatever the Hub says
        raise SelfSpecError(explain_hub_error(str(name), error)) from error
    for file in data_files(read_config(folder)):
        try:
            hf_hub_download(str(name), file, revision=folder.name, **hub)  # the folder is named after its commit
        except Exception as error:
            cause = explain_hub_error(str(name), error) if is_outage(error) else first_line(error)
            raise SelfSpecError(f"Cannot get {file} of the adapter {name}. {cause}") from error
    return load_adapter(folder)


def open_adapter(name: str | Path, revision: str | None = None, **hub: Any) -> Adapter:
    """A base's name, with or without its owner, stands for its bundled adapter."""
    bases = bundled()
    if revision is None and not Path(name, CONFIG_FILE).exists():
        for folder, base in bases.items():
            if str(name).casefold() in (str(base.name).casefold(), folder.name.casefold()):
                return load_adapter(folder)
    if adapter := find_adapter(name, revision, **hub):
        return adapter
    where = " in the local cache, and the Hub is switched off" if _is_offline(hub) and not Path(name).is_dir() else ""
    raise SelfSpecError(
        f"{name} is not a selfspec adapter: there is no {CONFIG_FILE}{where}. `selfspec train` makes adapters, "
        f"and these names stand for bundled ones: {', '.join(str(base.name) for base in bases.values())}."
    )


def _is_offline(hub: dict[str, Any]) -> bool:
    return bool(constants.HF_HUB_OFFLINE or hub.get("local_files_only"))


def cached_commit(model: str, revision: str | None = None, cache_dir: str | None = None) -> str | None:
    """Of a model or a fine-tune that has been downloaded."""
    for file in () if Path(model).exists() or model.count("/") > 1 else MODEL_CONFIGS:  # that names a GGUF file
        if isinstance(path := try_to_load_from_cache(model, file, cache_dir, revision), str):
            return Path(path).parent.name
    return None


def bundled() -> dict[Path, Base]:
    """The folder of each adapter in this package, and its base."""
    return {path.parent: read_config(path.parent).base for path in sorted(BUNDLED.glob(f"*/{CONFIG_FILE}"))}


def find_bundled(parts: ModelParts) -> Adapter | None:
    """The one that was made for this model, or for the model of which this is a fine-tune."""
    for folder, base in bundled().items():
        if is_related(base.fingerprint, parts):
            return load_adapter(folder).with_vocabulary(parts.config.vocab_size)
    return None


def find_license(model: str, revision: str | None = None) -> str | None:
    """From the model's card, if it has one that can be reached."""
    try:
        card = (
            Path(model) / CARD_FILE if Path(model).is_dir() else hf_hub_download(model, CARD_FILE, revision=revision)
        )
        name = (metadata_load(card) or {}).get("license")
    except Exception:  # a finished run must not be lost over this
        return None
    return name if isinstance(name, str) else None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__  # transformers raises some of its own without `from`


def _status(error: BaseException) -> int:
    return getattr(getattr(error, "response", None), "status_code", 0)


def is_outage(error: BaseException) -> bool:
    """A busy or broken server, a lost connection, or a download that ended early."""
    for cause in _causes(error):
        if status := _status(cause):
            return status >= 500 or status in (408, 429)
        if type(cause).__module__.startswith("http") or "Consistency check failed" in str(cause):
            return True
    return False


def explain_hub_error(name: str, error: BaseException) -> str:
    if is_outage(error):
        status = next(filter(None, map(_status, _causes(error))), None)
        cause = f"it answered {status}" if status else first_line([*_causes(error)][-1])
        return f"The Hub is unavailable, or the connection was lost, while loading {name} ({cause}). Try again later."
    error = next((cause for cause in _causes(error) if isinstance(cause, HfHubHTTPError | HFValidationError)), error)
    if isinstance(error, GatedRepoError):
        return f"{name} is gated. Accept its terms on huggingface.co, then {LOG_IN}."
    if isinstance(error, RevisionNotFoundError):
        return f"{name} has no such revision. Check the branch, tag or commit."
    if isinstance(error, HFValidationError):
        return f"{name} is neither a folder nor a Hub id of the form owner/name. Check the spelling."
    if isinstance(error, RepositoryNotFoundError) or _status(error) in (401, 403, 404):
        return (
            f"{name} is neither a folder nor a Hub repository that you can read. "
            f"Check the spelling; if it is private or gated, {LOG_IN}."
        )
    if "`trust_remote_code=True`" in str(error):  # on a later line
        return f"{name} brings Python code of its own. Read it, and if you trust it, add trust_remote_code=True."
    return f"Cannot load {name}: {first_line(error)}"
