"""Resolves a name to a local folder. No other download asks the Hub what a repository holds.

The answer is one commit and the list of its files, so nothing depends on how a mirror reports a missing file.
Libraries are then given the folder, and need neither the network nor a token.

`snapshot_download` cannot do this job. It sets no time limit on a silent Hub, turns to the cache without a word, and
asks for a repository's tree, which a mirror need not serve.
"""

import functools
import logging
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any, NoReturn

from huggingface_hub import HfApi, constants, hf_hub_download, snapshot_download
from huggingface_hub.errors import (
    DisabledRepoError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    HTTPError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.file_download import repo_folder_name
from safetensors import SafetensorError

from selfspec.errors import SelfSpecError, first_line
from selfspec.utils.files import write_files

logger = logging.getLogger(__name__)


HUB_ARGUMENTS = ("token", "cache_dir", "local_files_only", "force_download")
FILE_ARGUMENTS = (*HUB_ARGUMENTS, "revision", "subfolder")
MODEL_CONFIGS = ("config.json", "adapter_config.json")  # of transformers, and of peft
PATIENCE = 30  # seconds for the Hub's answer
PATIENCE_IF_CACHED = 3
_answers: ContextVar[dict[Any, "Snapshot"] | None] = ContextVar("answers", default=None)
_notice_once = functools.cache(logger.warning)

LOG_IN = "run `hf auth login` or set HF_TOKEN"
SECRETS = re.compile(r"(?<=Bearer )[^'\"]+|\bhf_[A-Za-z0-9]{20,}|(?<=://)[^/\s]+(?=@)")  # the last is a mirror's login


@dataclass(frozen=True)
class Snapshot:
    """This is a local folder, or one commit of a repository in the Hub's cache."""

    name: str
    root: Path
    subfolder: str = ""
    listed: tuple[str, ...] | None = None  # the repository's files; None if only those on disk can be had
    hub: dict[str, Any] = field(default_factory=dict, repr=False)
    obstacle: Exception | None = field(default=None, repr=False)  # why the Hub's list is lacking
    fetched: set[str] = field(default_factory=set, repr=False)

    @property
    def folder(self) -> Path:
        return self.root / self.subfolder

    def has(self, file: str) -> bool:
        if self.listed is None:
            return (self.folder / file).is_file()
        return self._in_repository(file) in self.listed

    def matching(self, *patterns: str) -> list[str]:
        """A star stays within one folder."""
        if self.listed is None:
            paths = (path for pattern in patterns for path in self.folder.glob(pattern) if path.is_file())
            return sorted({path.relative_to(self.folder).as_posix() for path in paths})
        start = f"{PurePosixPath(self.subfolder)}/" if self.subfolder else ""
        files = (file.removeprefix(start) for file in self.listed if file.startswith(start))
        return [file for file in files if any(_matches(file, pattern) for pattern in patterns)]

    def fetch(self, *files: str) -> Path:
        """Returns the folder, with these files in it."""
        with explained(self.name):
            for file in files:
                if not self.has(file):
                    raise self.lacks(file)
                is_forced = self.hub.get("force_download") and file not in self.fetched
                if self.listed is not None and (is_forced or not (self.folder / file).exists()):
                    hf_hub_download(self.name, self._in_repository(file), revision=self.root.name, **self.hub)
                    self.fetched.add(file)
        return self.folder

    def lacks(self, what: str) -> Exception:
        """Returns the error to raise, under `explained`."""
        return self.obstacle or SelfSpecError(f"{self.name} has no {what}. Check the name, or copy it again.")

    def _in_repository(self, file: str) -> str:
        return PurePosixPath(self.subfolder, file).as_posix()


def _matches(file: str, pattern: str) -> bool:
    return fnmatchcase(file, pattern) and file.count("/") == pattern.count("/")


def pick(arguments: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: arguments[name] for name in names if arguments.get(name) is not None}


@contextmanager
def asking_once(answers: dict[Any, Snapshot] | None = None) -> Iterator[dict[Any, Snapshot]]:
    """Within it a name stays at one commit. Pass what it yields to go on with the same commits later."""
    answers = next(kept for kept in (answers, _answers.get(), {}) if kept is not None)
    before = _answers.set(answers)
    try:
        yield answers
    finally:
        _answers.reset(before)


def locate(name: str | Path, **arguments: Any) -> Snapshot:
    """Takes transformers' arguments. Whatever keeps the Hub from answering, a cached copy serves, with a notice."""
    name = str(name)
    subfolder = arguments.get("subfolder") or ""
    if Path(name).is_dir():
        return Snapshot(name, Path(name), subfolder)
    revision = arguments.get("revision") or "main"
    with asking_once() as answers, explained(name):
        key = (name, revision, subfolder)
        if key not in answers:
            answers[key] = _ask(name, revision, subfolder, pick(arguments, HUB_ARGUMENTS))
        return answers[key]


def cached_root(name: str, revision: str | None = None, cache_dir: str | Path | None = None) -> Path | None:
    """Returns the folder of what has been downloaded, which is named after its commit."""
    with suppress(OSError, HFValidationError):
        place: dict[str, Any] = {"revision": revision, "cache_dir": cache_dir}
        return Path(snapshot_download(name, allow_patterns=[], local_files_only=True, **place))
    return None


def _ask(name: str, revision: str, subfolder: str, hub: dict[str, Any]) -> Snapshot:
    cached = None if hub.get("force_download") else cached_root(name, revision, hub.get("cache_dir"))
    is_offline = constants.HF_HUB_OFFLINE or hub.get("local_files_only")
    try:
        storage = Path(hub.get("cache_dir") or constants.HF_HUB_CACHE).expanduser()
        storage /= repo_folder_name(repo_id=name, repo_type="model")
        if is_offline:
            raise SelfSpecError(
                f"{name} is not a folder, nor whole in the local cache, and the Hub is switched off. "
                "Check the name, or unset HF_HUB_OFFLINE and local_files_only."
            )
        patience = PATIENCE_IF_CACHED if cached else PATIENCE
        state = HfApi().model_info(name, revision=revision, timeout=patience, token=hub.get("token"))
        commit = str(state.sha)
        files = tuple(file.rfilename for file in state.siblings or ())
        snapshot = Snapshot(name, storage / "snapshots" / commit, subfolder, files, hub)
        snapshot.fetch(*filter(snapshot.has, MODEL_CONFIGS))  # a gated repository lists its files to anyone
    except Exception as error:  # the client lets its transport's own errors through
        if not cached or isinstance(error, RevisionNotFoundError):
            raise
        if not is_offline:
            _notice_once(f"The Hub did not serve a request ({short_cause(error)}), so cached files are used.")
        return Snapshot(name, cached, subfolder, obstacle=error)
    if revision != commit and cached != snapshot.root:
        # The library notes a branch's commit only when it downloads by the branch, which could move between two files.
        with suppress(SelfSpecError):  # a shared cache may be read-only
            write_files(storage / "refs", {revision: commit.encode()})
    return snapshot


@contextmanager
def explained(name: str) -> Iterator[None]:
    try:
        yield
    except SelfSpecError:
        raise
    except struct.error as error:
        raise SelfSpecError(f"The GGUF file in {name} is damaged or cut short. Download it again.") from error
    except Exception as error:
        if not (isinstance(error, OSError | ValueError | SafetensorError | ImportError) or is_outage(error)):
            raise
        fail(_explain(name, error), error)


def fail(message: str, error: BaseException) -> NoReturn:
    """A traceback prints the causes too, so they are left off if they hold a secret."""
    is_secret = any(SECRETS.search(str(cause)) for cause in _causes(error))
    shown_cause = None if is_secret else error
    raise SelfSpecError(SECRETS.sub("***", message)) from shown_cause


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__  # transformers raises some of its own without `from`


def _status(error: BaseException) -> int:
    return getattr(getattr(error, "response", None), "status_code", 0)


def is_outage(error: BaseException) -> bool:
    """Says whether the server is busy or broken, the connection was lost, or a download ended early."""
    for cause in _causes(error):
        if status := _status(cause):
            return status >= 500 or status in (408, 429)
        if isinstance(cause, HTTPError | TimeoutError):
            return True
        if "Consistency check failed" in str(cause):  # the library raises a bare OSError for a short file
            return True
    return False


def short_cause(error: BaseException) -> str:
    causes = list(_causes(error))
    for cause in causes:
        if status := _status(cause):
            return f"it answered {status}"
    return SECRETS.sub("***", first_line(causes[-1]))


def _explain(name: str, error: BaseException) -> str:
    """It goes by an error's words only where the libraries have no class for the fault."""
    if any("Illegal header value" in str(cause) for cause in _causes(error)):
        return f"Your Hugging Face token holds a line break or a space. Mend it, or {LOG_IN}."
    if is_outage(error):
        return (
            f"The Hub is unavailable, or the connection was lost, while loading {name} ({short_cause(error)}). "
            "Try again later."
        )
    error = next((cause for cause in _causes(error) if isinstance(cause, HfHubHTTPError | HFValidationError)), error)
    if isinstance(error, HfHubHTTPError):
        return _explain_refusal(name, error)
    if isinstance(error, HFValidationError):
        return f"{name} is neither a folder nor a Hub id of the form owner/name. Check the spelling."
    if "`trust_remote_code=True`" in str(error):  # on a later line
        return f"{name} brings Python code of its own. Read it, and if you trust it, add trust_remote_code=True."
    return f"Cannot load {name}: {first_line(error)}"


def _explain_refusal(name: str, error: HfHubHTTPError) -> str:
    """The library has no class for an expired token or a missing permission, nor for any of a mirror's refusals."""
    status = _status(error)
    said = error.response.headers.get("X-Error-Message") or ""
    if status == 401 and re.search("expired|invalid (credentials|user token|token)", said, re.IGNORECASE):
        return f"The Hub rejects your token as expired or invalid, so {name} is out of reach. For a new one, {LOG_IN}."
    is_gated = isinstance(error, GatedRepoError)
    lacks_permission = "fine-grained" in said or ("permission" in said and not is_gated)
    if status == 403 and lacks_permission:
        return f"Your token lacks the permission to read {name} ({said}). Grant it in the token's settings on the Hub."
    if is_gated:
        return f"{name} is gated. Accept its terms on huggingface.co, then {LOG_IN}."
    if isinstance(error, DisabledRepoError):
        return f"{name} has been disabled on the Hub. Ask its owner, or use a copy of your own."
    if isinstance(error, RevisionNotFoundError):
        return f"{name} has no such revision. Check the branch, tag or commit."
    path = error.response.url.path
    is_unknown = isinstance(error, RepositoryNotFoundError)
    if "/resolve/" in path and status == 404 and not is_unknown:
        return f"The Hub lists {path.rpartition('/')[2]} in {name}, but does not serve it. Check HF_ENDPOINT."
    if is_unknown or status in (401, 404):
        is_doubtful = not (is_unknown or path.endswith("/main"))
        doubt = ", or it has no such revision" if is_doubtful else ""
        return (
            f"{name} is neither a folder nor a Hub repository that you can read{doubt}. "
            f"Check the spelling; if it is private or gated, {LOG_IN}."
        )
    if said:
        return f"The Hub refused {name} with status {status}: {said}"
    return (
        f"The request for {name} was refused with status {status}, and not in the Hub's words: a firewall, proxy or "
        "mirror is in the way. Check HTTPS_PROXY and HF_ENDPOINT, or download the model elsewhere and name its folder."
    )
