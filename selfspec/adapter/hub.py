"""Finds adapters in folders, on the Hub and inside this package, and uploads them.

Whatever could make an upload fail, or do harm, is found before anything is sent.
"""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import CommitOperationAdd, HfApi, ModelInfo, constants, get_token, metadata_load
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, RevisionNotFoundError
from huggingface_hub.utils import validate_repo_id

from selfspec.adapter.card import CARD_FILE, fallbacks, model_card
from selfspec.adapter.config import Base, is_related
from selfspec.adapter.files import (
    CONFIG_FILE,
    Adapter,
    adapter_files,
    data_files,
    load_adapter,
    may_write_card,
    read_config,
)
from selfspec.adapter.published import PublishedHead, UnreadableConfig, head_config
from selfspec.errors import SelfSpecError, first_line
from selfspec.hf.parts import ModelParts
from selfspec.loading.hub import (
    LOG_IN,
    MODEL_CONFIGS,
    Snapshot,
    asking_once,
    cached_root,
    explained,
    fail,
    is_outage,
    locate,
)
from selfspec.utils.quoting import shell

logger = logging.getLogger(__name__)


BUNDLED = Path(__file__).with_name("bundled")
ADAPTER_FOLDER = "selfspec"  # inside an exported model


class NotAnAdapter(SelfSpecError):
    """The folder or repository is there, and holds something else."""


class IsPublished(SelfSpecError):
    """It holds a head in the layout of another program."""


def find_adapter(name: str | Path, revision: str | None = None, **hub: Any) -> Adapter | None:
    """Returns the adapter in this folder or repository, or None if that holds something else."""
    if Path(name).is_file() or (str(name).lower().endswith(".gguf") and str(name).count("/") > 1):
        return None
    snapshot = locate(name, revision=revision, **hub)
    if snapshot.has(CONFIG_FILE) and revision is not None and Path(name).is_dir():
        raise SelfSpecError(f"{name} is a folder, so it has no revision {revision!r}. Leave the revision out.")
    return _adapter_in(snapshot)


def find_carried(name: str, **arguments: Any) -> Adapter | None:
    """Finds the adapter that `selfspec export` has put beside a model's weights."""
    snapshot = locate(name, **arguments)
    return _adapter_in(replace(snapshot, subfolder=PurePosixPath(snapshot.subfolder, ADAPTER_FOLDER).as_posix()))


def _adapter_in(snapshot: Snapshot) -> Adapter | None:
    if not snapshot.has(CONFIG_FILE):
        return None
    if not Path(snapshot.name).is_dir():
        snapshot.fetch(*data_files(read_config(snapshot.fetch(CONFIG_FILE))), *snapshot.matching(CARD_FILE))
    return load_adapter(snapshot.folder)


@asking_once()
def open_adapter(name: str | Path, revision: str | None = None, **hub: Any) -> Adapter:
    """A base's name, with or without its owner, stands for its bundled adapter."""
    bases = bundled()
    if revision is None and not Path(name, CONFIG_FILE).exists():
        for folder, base in bases.items():
            if str(name).casefold() in (str(base.name).casefold(), folder.name.casefold()):
                return load_adapter(folder)
    adapter = find_adapter(name, revision, **hub)
    if adapter:
        return adapter
    if not Path(name).is_file():
        snapshot = locate(name, revision=revision, **hub)
        if snapshot.obstacle:
            with explained(str(name)):
                raise snapshot.obstacle
        if head_config(snapshot):
            raise IsPublished(
                f"{name} is a head that others have published. Draft with it, as --adapter of a model. To export "
                f"or upload it, fit it to a model first: selfspec train --model MODEL --init {shell(name)}"
            )
        if snapshot.has("adapter_config.json"):
            raise NotAnAdapter(
                f"{name} is a peft fine-tune, not a selfspec adapter, which is a draft head. Load it as the model: "
                f"--model {shell(name)}. To put it on another copy of its base, name that with base=."
            )
    raise NotAnAdapter(
        f"{name} is not a selfspec adapter: there is no {CONFIG_FILE}. `selfspec train` makes adapters, "
        f"and these names stand for bundled ones: {', '.join(str(base.name) for base in bases.values())}."
    )


@asking_once()
def open_head(name: str, revision: str | None = None, **hub: Any) -> Adapter | PublishedHead:
    """Opens what `adapter=` names."""
    with suppress(IsPublished):
        return open_adapter(name, revision, **hub)
    return PublishedHead.open(locate(name, revision=revision, **hub))


def check_is_no_head(name: str, **arguments: Any) -> None:
    """A published head's config looks like a small model's, and does not say which model it belongs to."""
    with suppress(UnreadableConfig):  # the loading of models has its own word on that
        if head_config(locate(name, **arguments)):
            raise SelfSpecError(f"{name} is a draft head. Name its model too: --model MODEL --adapter {shell(name)}.")


def cached_commit(model: str, revision: str | None = None, cache_dir: str | None = None) -> str | None:
    """Returns the commit of a model or a fine-tune that has been downloaded."""
    root = None if Path(model).exists() else cached_root(model, revision, cache_dir)
    return root.name if root else None


def bundled() -> dict[Path, Base]:
    """Returns the folder of each adapter in this package, and its base."""
    return {path.parent: read_config(path.parent).base for path in sorted(BUNDLED.glob(f"*/{CONFIG_FILE}"))}


def find_bundled(parts: ModelParts) -> Adapter | None:
    """Finds the adapter that was made for this model, or for the model of which this is a fine-tune."""
    for folder, base in bundled().items():
        if is_related(base.fingerprint, parts):
            return load_adapter(folder).with_vocabulary(parts.config.vocab_size)
    return None


def find_license(model: str, revision: str | None = None) -> str | None:
    """Reads it from the model's card, if it has one that can be reached."""
    with suppress(Exception):  # a finished run must not be lost over this
        name = (metadata_load(locate(model, revision=revision).fetch(CARD_FILE) / CARD_FILE) or {}).get("license")
        return name if isinstance(name, str) else None
    return None


def prepare_repository(
    repo_id: str, private: bool | None = None, token: str | None = None, revision: str | None = None
) -> tuple[str, ModelInfo]:
    """Creates it if need be. Returns its full id, and the state that a commit to `revision` would start from."""
    _check_locally(repo_id, token)
    api = HfApi(token=token)
    with _explained(repo_id):
        # With exist_ok this succeeds for any repository that can be read, and leaves its visibility alone.
        repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
        api.auth_check(repo_id, write=True)
        try:
            state = api.model_info(repo_id, revision=revision)
        except RevisionNotFoundError:  # a new branch starts from the main one
            state = api.model_info(repo_id)
    if private and not state.private:
        raise SelfSpecError(
            f"{repo_id} exists and is public, so nothing was sent. Make it private in its settings, or name a new one."
        )
    if _files(state) & set(MODEL_CONFIGS):
        raise SelfSpecError(f"{repo_id} holds a model, so nothing was sent. Give the adapter a repository of its own.")
    if private is False and state.private:
        logger.warning("%s is private, and stays so. Its settings on the Hub can change that.", repo_id)
    return repo_id, state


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
    adapter = adapter.without_local_path()
    api = HfApi(token=token)
    repo_id, state = prepare_repository(repo_id, private, token, revision)
    files = adapter_files(adapter)
    message = commit_message or "Upload selfspec adapter"

    def commit(card: dict[str, bytes]) -> str:
        operations = [CommitOperationAdd(path, content) for path, content in (card | files).items()]
        # With a parent, an edit that was made meanwhile fails the commit and is not lost.
        return api.create_commit(
            repo_id, operations, commit_message=message, revision=revision, parent_commit=state.sha
        ).commit_url

    with _explained(repo_id):
        card = _choose_card(adapter, repo_id, _edited_card(api, repo_id, state))
        if revision not in (None, "main"):
            api.create_branch(repo_id, branch=str(revision), exist_ok=True)
        if card is None:
            return commit({})
        *earlier, last = fallbacks(card)
        for attempt in earlier:
            try:
                return commit({CARD_FILE: attempt})
            except ValueError as error:  # the client has the card checked before it sends anything else
                if "Invalid metadata" not in str(error):
                    raise
                if attempt is card:
                    logger.warning("The card's header loses what the Hub rejects. %s", " ".join(str(error).split()))
        return commit({CARD_FILE: last})


def _choose_card(adapter: Adapter, repo_id: str, theirs: bytes | None) -> bytes | None:
    """`theirs` is the repository's, if a person wrote it. Only a person's card replaces that."""
    if theirs is not None and adapter.card is None:
        logger.warning("The %s of %s was written or edited by hand, and stays as it is.", CARD_FILE, repo_id)
        return None
    if theirs is not None and adapter.card is not None and theirs not in fallbacks(adapter.card):
        logger.warning("Your %s replaces the edited one of %s, which stays in its history.", CARD_FILE, repo_id)
    return adapter.card or model_card(adapter.config, repo_id).encode()


def _check_locally(repo_id: str, token: str | None) -> None:
    try:
        validate_repo_id(repo_id)
    except HFValidationError as error:
        raise SelfSpecError(f"Cannot push to {repo_id!r}: {first_line(error)}") from error
    if constants.HF_HUB_OFFLINE:
        raise SelfSpecError(f"Cannot push to {repo_id} in offline mode. Unset HF_HUB_OFFLINE.")
    if not (token or get_token()):
        raise SelfSpecError(f"Pushing to {repo_id} needs a Hugging Face token with write access: {LOG_IN}.")


def _files(state: ModelInfo) -> set[str]:
    return {file.rfilename for file in state.siblings or ()}


def _edited_card(api: HfApi, repo_id: str, state: ModelInfo) -> bytes | None:
    with tempfile.TemporaryDirectory() as folder:
        for file in _files(state) & {CARD_FILE, CONFIG_FILE}:
            api.hf_hub_download(repo_id, file, revision=state.sha, local_dir=folder)
        return None if may_write_card(Path(folder)) else Path(folder, CARD_FILE).read_bytes()


@contextmanager
def _explained(repo_id: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client lets its transport's own errors through
        is_denied = isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403)
        if is_outage(error):
            remedy = "The Hub is unavailable, or the connection was lost: try again later."
        elif is_denied:
            remedy = f"Check that your token may write there: {LOG_IN}."
        else:
            remedy = ""
        cause = " ".join(str(error).split()) if "Invalid metadata" in str(error) else first_line(error)
        fail(f"Cannot push to {repo_id} ({cause}). {remedy}".strip(), error)
