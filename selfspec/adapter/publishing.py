"""Uploads adapters. Whatever could make an upload fail, or do harm, is found before anything is sent."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi, ModelInfo, constants, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, RevisionNotFoundError
from huggingface_hub.utils import validate_repo_id

from selfspec.adapter.card import CARD_FILE, fallbacks, model_card
from selfspec.adapter.files import CONFIG_FILE, Adapter, adapter_files, may_write_card
from selfspec.adapter.hub_errors import LOG_IN, fail, is_outage
from selfspec.adapter.snapshots import MODEL_CONFIGS
from selfspec.errors import SelfSpecError, first_line

logger = logging.getLogger(__name__)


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
    adapter, api = adapter.without_local_path(), HfApi(token=token)
    repo_id, state = prepare_repository(repo_id, private, token, revision)
    files, message = adapter_files(adapter), commit_message or "Upload selfspec adapter"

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
        remedy = f"Check that your token may write there: {LOG_IN}." if is_denied else ""
        remedy = "The Hub is unavailable, or the connection was lost: try again later." if is_outage(error) else remedy
        cause = " ".join(str(error).split()) if "Invalid metadata" in str(error) else first_line(error)
        fail(f"Cannot push to {repo_id} ({cause}). {remedy}".strip(), error)
