"""Answers a source of prompts into a JSON Lines file, in order, so that a run that was killed can go on."""

import json
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout
from pydantic_core import to_jsonable_python

from selfspec.chat.turns import Asker, Turn
from selfspec.data import Prompt
from selfspec.errors import SelfSpecError
from selfspec.runtime.room import NoMemoryError
from selfspec.runtime.scheduler import Scheduler
from selfspec.runtime.task import PolledTask
from selfspec.utils.machine import digest

FORMAT_VERSION = 2
WINDOW = 256  # answers that may wait for an earlier one before they are written


@dataclass(frozen=True)
class Settings:
    """An answer depends on these, and on its prompt."""

    name: str  # of the model
    files: list[str]  # a digest of the model's, and of its base's
    weights: list[str | None]  # how they were rounded
    answers: list[Any]  # the system prompt, the length, the temperature and the seed
    others: dict[str, Any]  # the method, and each further setting that was given

    def key(self, prompt: Prompt, version: int) -> str | None:
        """Version 1 knew a model by its name alone, and had none of the other settings but the method."""
        settings = {"weights": self.weights, "answers": self.answers}
        if version > 1:
            return _digest(settings | {"files": self.files, "others": self.others}, prompt)
        if self.others.keys() <= {"speculation"}:
            return _digest(settings | {"model": self.name}, prompt)
        return None


def _digest(settings: Mapping[str, Any], prompt: Prompt) -> str:
    return digest(json.dumps([settings, prompt.messages, prompt.tools], sort_keys=True))


class AnswerFile:
    """Each line answers a prompt. Its `key` is a digest of the prompt and the settings, so other ones are noticed."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path = path
        self._file = file
        self.count = 0  # lines
        self.errors = 0
        self.cut_short = 0

    def skip_answered(self, prompts: Iterator[Prompt], settings: Settings) -> None:
        """Takes as many of `prompts` as the file answers. It is changed only once all of it has proved to be ours."""
        self._settings = settings
        self._file.seek(0)
        end = 0
        line = b"\n"
        for number, line in enumerate(self._file, 1):
            if line.strip():
                try:
                    record = json.loads(line)
                except (ValueError, RecursionError):
                    if not self._is_torn(line):
                        raise self._refusal(f"line {number} is not JSON in UTF-8") from None
                    self._file.truncate(end)
                    return
                self._check(record, next(prompts, None), number)
            end += len(line)
        if not line.endswith(b"\n"):
            self._append(b"\n")

    def write(self, prompt: Prompt, result: dict[str, Any]) -> None:
        record = {"index": self.count, "messages": prompt.messages, **_origin(prompt), **result}
        record |= {"key": self._settings.key(prompt, FORMAT_VERSION), "format_version": FORMAT_VERSION}
        self._append(json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
        self._count(record)

    def _append(self, content: bytes) -> None:
        self._file.write(content)
        self._file.flush()

    def _count(self, record: dict[str, Any]) -> None:
        self.count += 1
        if "error" in record:
            self.errors += 1
        if record.get("finish_reason") == "length":
            self.cut_short += 1

    def _is_torn(self, line: bytes) -> bool:
        """Tells whether it is the start of the line that comes next. A power cut may leave zeros in its place."""
        start = f'{{"index": {self.count}, "messages": '.encode()
        written = line.rstrip(b"\0\r\n")
        return not self._file.read().strip() and written[: len(start)] == start[: len(written)]

    def _check(self, record: Any, prompt: Prompt | None, number: int) -> None:
        if not isinstance(record, dict) or not {"key", "format_version"} <= record.keys():
            raise self._refusal(f"line {number} was not written by this command")
        if record["format_version"] not in range(1, FORMAT_VERSION + 1):
            raise self._refusal(f"line {number} has a format_version that this version of selfspec does not know")
        if prompt is None:
            raise self._refusal(f"it has more answers than the {self.count} prompts")
        if record["key"] != self._settings.key(prompt, record["format_version"]):
            is_same = record.get("messages") == json.loads(json.dumps(prompt.messages))
            cause = "was written with other weights or other settings" if is_same else "answers another prompt"
            raise self._refusal(f"line {number} {cause}")
        self._count(record)

    def _refusal(self, cause: str) -> SelfSpecError:
        return SelfSpecError(
            f"Cannot go on in {self.path}: {cause}. It is unchanged. "
            "Name another --output, or run the very command that began it."
        )


def _origin(prompt: Prompt) -> dict[str, Any]:
    """Returns the rest of a prompt's row. A cell that JSON has no type for, such as a date, becomes text."""
    origin = prompt.origin
    fields = to_jsonable_python(origin.fields, inf_nan_mode="null", bytes_mode="base64", fallback=str)
    parts = {
        "category": prompt.category,
        "tools": prompt.tools,
        "file": origin.file,
        "line": origin.line,
        "fields": fields,
    }
    return {name: value for name, value in parts.items() if value}


@contextmanager
def open_answers(path: Path) -> Iterator[AnswerFile]:
    if path.exists() and not path.is_file():
        raise SelfSpecError(f"{path} is not a file. Give --output a name such as answers.jsonl.")
    lock = Path(f"{path.resolve()}.lock")
    try:
        with path.open("a+b") as file, FileLock(lock, timeout=0):
            try:
                yield AnswerFile(path, file)
                os.fsync(file.fileno())
            finally:
                with suppress(OSError):  # Windows removes it only once it is released
                    lock.unlink()
    except Timeout:
        raise SelfSpecError(f"Another run is writing {path}. Wait for it, or name another --output.") from None
    except OSError as error:
        raise SelfSpecError(
            f"Cannot write {path} ({error.strerror}). Mend that, and the same command goes on where it stopped."
        ) from error


@dataclass(eq=False, kw_only=True)
class PromptTask(PolledTask):
    prompt: Prompt
    turn: Turn | None = None  # None if the prompt was refused

    def on_token(self, token: int) -> bool:
        assert self.turn is not None
        self.turn.add(token)
        return self.turn.reader.is_cut


@dataclass
class Answerer:
    scheduler: Scheduler
    asker: Asker
    seed: int | None = None  # of the first prompt; each later one has the next

    def answer(self, prompts: Iterable[Prompt], file: AnswerFile, on_line: Callable[[], object]) -> None:
        """`prompts` are those that the file lacks."""
        tasks = (self._submit(prompt, index) for index, prompt in enumerate(prompts, file.count))
        pending: deque[PromptTask] = deque()
        while True:
            while self._has_room(pending) and (task := next(tasks, None)):
                pending.append(task)
            if not pending:
                return
            self.scheduler.step()
            while pending and pending[0].ended is not None:
                file.write(pending[0].prompt, _result(pending.popleft()))
                on_line()

    def _has_room(self, pending: deque[PromptTask]) -> bool:
        return self.scheduler.waiting < self.scheduler.max_running and len(pending) < WINDOW

    def _submit(self, prompt: Prompt, index: int) -> PromptTask:
        task = PromptTask(prompt=prompt, seed=None if self.seed is None else self.seed + index)
        try:
            task.turn = self.asker.turn(prompt.messages, prompt.tools)
        except SelfSpecError as error:
            task.end(error)
        else:
            task.ids = task.turn.ids
            task.arguments = task.turn.arguments
            self.scheduler.submit(task)
        return task


def _result(task: PromptTask) -> dict[str, Any]:
    """A fault of the prompt's own is noted in its line. Any other ends the run, so that the next tries again."""
    if isinstance(task.error, SelfSpecError) and not isinstance(task.error, NoMemoryError):
        return {"answer": None, "error": str(task.error)}
    if task.error:
        raise task.error
    assert task.turn is not None
    task.turn.end()
    message = task.turn.message
    result = {"answer": message["content"]}
    result |= {name: message[name] for name in ("reasoning_content", "tool_calls") if name in message}
    reason = "tool_calls" if "tool_calls" in message else "stop"
    return result | {"finish_reason": "length" if task.turn.ran_out else reason, "tokens": len(task.tokens)}
