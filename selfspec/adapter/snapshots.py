"""Resolves a name to a local folder. No other download asks the Hub what a repository holds.

The answer is one commit and the list of its files, so nothing depends on how a mirror reports a missing file.
Libraries are then given the folder, and need neither the network nor a token.
"""

import functools
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import HfApi, constants, hf_hub_download, snapshot_download
from huggingface_hub.errors import HFValidationError, RevisionNotFoundError
from huggingface_hub.file_download import repo_folder_name

from selfspec.adapter.hub_errors import explained, is_timeout, short_cause
from selfspec.errors import SelfSpecError
from selfspec.system.atomic import write_files

logger = logging.getLogger(__name__)

HUB_ARGUMENTS = ("token", "cache_dir", "local_files_only", "force_download")
FILE_ARGUMENTS = (*HUB_ARGUMENTS, "revision", "subfolder")
MODEL_CONFIGS = ("config.json", "adapter_config.json")  # of transformers, and of peft
PATIENCE, PATIENCE_IF_CACHED = 30, 3  # seconds for the Hub's answer
QUIET = 60  # seconds for which a Hub that timed out is not asked about what is cached

_answers: ContextVar[dict[Any, "Snapshot"] | None] = ContextVar("answers", default=None)
_quiet_until: dict[str, float] = {}
_notice_once = functools.cache(logger.warning)


@dataclass(frozen=True)
class Snapshot:
    """A folder, or one commit of a repository in the Hub's cache."""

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
        return (self.folder / file).is_file() if self.listed is None else self._in_repository(file) in self.listed

    def matching(self, *patterns: str) -> list[str]:
        """A star stays within one folder."""
        if self.listed is None:
            paths = (path for pattern in patterns for path in self.folder.glob(pattern) if path.is_file())
            return sorted({path.relative_to(self.folder).as_posix() for path in paths})
        start = f"{PurePosixPath(self.subfolder)}/" if self.subfolder else ""
        files = (file.removeprefix(start) for file in self.listed if file.startswith(start))
        return [f for f in files if any(fnmatchcase(f, p) and f.count("/") == p.count("/") for p in patterns)]

    def fetch(self, *files: str) -> Path:
        """The folder, with these files in it."""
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
        """The error to raise, under `explained`."""
        return self.obstacle or SelfSpecError(f"{self.name} has no {what}. Check the name, or copy it again.")

    def _in_repository(self, file: str) -> str:
        return PurePosixPath(self.subfolder, file).as_posix()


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
    name, subfolder = str(name), arguments.get("subfolder") or ""
    if Path(name).is_dir():
        return Snapshot(name, Path(name), subfolder)
    revision = arguments.get("revision") or "main"
    with asking_once() as answers, explained(name):
        if (key := (name, revision, subfolder)) not in answers:
            answers[key] = _ask(name, revision, subfolder, pick(arguments, HUB_ARGUMENTS))
        return answers[key]


def cached_root(name: str, revision: str | None = None, cache_dir: str | Path | None = None) -> Path | None:
    """The folder of what has been downloaded, which is named after its commit."""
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
        if cached and time.monotonic() < _quiet_until.get(constants.ENDPOINT, 0):
            return Snapshot(name, cached, subfolder, obstacle=TimeoutError("timed out"))
        patience = PATIENCE_IF_CACHED if cached else PATIENCE
        state = HfApi().model_info(name, revision=revision, timeout=patience, token=hub.get("token"))
        commit, files = str(state.sha), tuple(file.rfilename for file in state.siblings or ())
        snapshot = Snapshot(name, storage / "snapshots" / commit, subfolder, files, hub)
        snapshot.fetch(*filter(snapshot.has, MODEL_CONFIGS))  # a gated repository lists its files to anyone
    except Exception as error:  # the client lets its transport's own errors through
        if not cached or isinstance(error, RevisionNotFoundError):
            raise
        if is_timeout(error):
            _quiet_until[constants.ENDPOINT] = time.monotonic() + QUIET
        if not is_offline:
            _notice_once(f"The Hub did not serve a request ({short_cause(error)}), so cached files are used.")
        return Snapshot(name, cached, subfolder, obstacle=error)
    if revision != commit and cached != snapshot.root:
        with suppress(SelfSpecError):  # a shared cache may be read-only
            write_files(storage / "refs", {revision: commit.encode()})  # which a download by commit leaves out
    return snapshot
