"""Finds adapters in folders, on the Hub and inside this package, and publishes them."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, HfApi, constants, get_token, hf_hub_download, metadata_load
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import validate_repo_id

from selfspec.adapter.card import CARD_FILE, is_local, model_card
from selfspec.adapter.config import Fingerprint
from selfspec.adapter.files import CONFIG_FILE, Adapter, adapter_files, data_files, load_adapter, read_config
from selfspec.adapter.fingerprint import same_weights
from selfspec.errors import SelfSpecError, first_line

BUNDLED = Path(__file__).with_name("bundled")
HUB_ARGUMENTS = ("token", "cache_dir", "local_files_only", "force_download")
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
    except EntryNotFoundError:  # offline too, where it may still be a cached model
        return None
    except (HFValidationError, HfHubHTTPError, OSError) as error:
        raise SelfSpecError(explain_hub_error(str(name), error)) from error
    for file in data_files(read_config(folder)):
        try:
            hf_hub_download(str(name), file, revision=folder.name, **hub)  # the folder is named after its commit
        except (EntryNotFoundError, HfHubHTTPError, OSError) as error:
            raise SelfSpecError(f"Cannot get {file} of the adapter {name}: {first_line(error)}") from error
    return load_adapter(folder)


def open_adapter(name: str | Path, revision: str | None = None, **hub: Any) -> Adapter:
    if adapter := find_adapter(name, revision, **hub):
        return adapter
    offline = constants.HF_HUB_OFFLINE or hub.get("local_files_only")
    where = " in the local cache, and the Hub is switched off" if offline and not Path(name).is_dir() else ""
    raise SelfSpecError(
        f"{name} is not a selfspec adapter: there is no {CONFIG_FILE}{where}. `selfspec train` makes adapters."
    )


def find_bundled(fingerprint: Fingerprint) -> Adapter | None:
    folders = sorted(path.parent for path in BUNDLED.glob(f"*/{CONFIG_FILE}"))
    return next((load_adapter(f) for f in folders if same_weights(read_config(f).base.fingerprint, fingerprint)), None)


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


def explain_hub_error(name: str, error: BaseException) -> str:
    if isinstance(error, GatedRepoError):
        return f"{name} is gated. Accept its terms on huggingface.co, then {LOG_IN}."
    if isinstance(error, RevisionNotFoundError):
        return f"{name} has no such revision. Check the branch, tag or commit."
    if isinstance(error, HFValidationError):
        return f"{name} is neither a folder nor a Hub id of the form owner/name. Check the spelling."
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, RepositoryNotFoundError) or status in (401, 403, 404):
        return (
            f"{name} is neither a folder nor a Hub repository that you can read. "
            f"Check the spelling; if it is private or gated, {LOG_IN}."
        )
    return f"Cannot load {name}: {first_line(error)}"


def check_can_push(repo_id: str, token: str | None = None) -> None:
    """What can be known without the network."""
    try:
        validate_repo_id(repo_id)
    except HFValidationError as error:
        raise SelfSpecError(f"Cannot push to {repo_id!r}: {first_line(error)}") from error
    if constants.HF_HUB_OFFLINE:
        raise SelfSpecError(f"Cannot push to {repo_id} in offline mode. Unset HF_HUB_OFFLINE.")
    if not (token or get_token()):
        raise SelfSpecError(f"Pushing to {repo_id} needs a Hugging Face token with write access: {LOG_IN}.")


def create_repository(repo_id: str, private: bool | None = None, token: str | None = None) -> str:
    """Returns its full id. This also proves that the token may write there."""
    check_can_push(repo_id, token)
    try:
        return HfApi(token=token).create_repo(repo_id, private=private, exist_ok=True).repo_id
    except Exception as error:  # the client lets its transport's own errors through
        raise SelfSpecError(
            f"Cannot create {repo_id} ({first_line(error)}). Check the network, and that your token may write there."
        ) from error


def push_adapter(
    adapter: Adapter,
    repo_id: str,
    *,
    private: bool | None = None,
    token: str | None = None,
    revision: str | None = None,
    commit_message: str | None = None,
) -> str:
    """Uploads in one commit, and returns its address. A local path is never published."""
    config, api = adapter.config, HfApi(token=token)
    if config.base.name and is_local(config.base.name):
        config = config.model_copy(update={"base": config.base.model_copy(update={"name": None})})
    repo_id = create_repository(repo_id, private, token)
    files = {CARD_FILE: model_card(config, repo_id).encode()} | adapter_files(replace(adapter, config=config))
    try:
        if revision not in (None, "main"):
            api.create_branch(repo_id, branch=str(revision), exist_ok=True)
        operations = [CommitOperationAdd(path, content) for path, content in files.items()]
        message = commit_message or "Upload selfspec adapter"
        return api.create_commit(repo_id, operations, commit_message=message, revision=revision).commit_url
    except Exception as error:
        raise SelfSpecError(f"The upload to {repo_id} failed ({first_line(error)}).") from error
