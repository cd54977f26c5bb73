"""Answers a source of prompts into a JSON Lines file, in order, so that a run that was killed can go on."""

import json
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from selfspec.chat.rendering import encode_chat, opening_turns
from selfspec.data import Prompt
from selfspec.errors import SelfSpecError
from selfspec.generation.scheduler import Scheduler
from selfspec.generation.task import Task
from selfspec.utils.machine import digest

FORMAT_VERSION = 1
WINDOW = 256  # answers that may wait for an earlier one before they are written


class AnswerFile:
    """A line for each prompt. Its `key` is a digest of the prompt and the settings, so other ones are noticed."""

    def __init__(self, path: Path, file: BinaryIO, settings: dict[str, Any]) -> None:
        self.path, self._file, self._settings = path, file, settings
        self.count = self.errors = 0  # lines

    def skip_answered(self, prompts: Iterator[Prompt]) -> None:
        """Takes as many of `prompts` as the file answers. It is changed only once all of it has proved to be ours."""
        self._file.seek(0)
        end, line = 0, b"\n"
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
        extras = {name: value for name in ("category", "tools") if (value := getattr(prompt, name))}
        record = {"index": self.count, "messages": prompt.messages, **extras, **result}
        record |= {"key": self._key(prompt), "format_version": FORMAT_VERSION}
        self._append(json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
        self._count(record)

    def _append(self, content: bytes) -> None:
        self._file.write(content)
        self._file.flush()

    def _key(self, prompt: Prompt) -> str:
        return digest(json.dumps([self._settings, prompt.messages, prompt.tools], sort_keys=True))

    def _count(self, record: dict[str, Any]) -> None:
        self.count, self.errors = self.count + 1, self.errors + ("error" in record)

    def _is_torn(self, line: bytes) -> bool:
        """Whether it is the start of the line that comes next. A power cut may leave zeros in its place."""
        start, written = f'{{"index": {self.count}, "messages": '.encode(), line.rstrip(b"\0\r\n")
        return not self._file.read().strip() and written[: len(start)] == start[: len(written)]

    def _check(self, record: Any, prompt: Prompt | None, number: int) -> None:
        if not isinstance(record, dict) or not {"key", "format_version"} <= record.keys():
            raise self._refusal(f"line {number} was not written by this command")
        if record["format_version"] != FORMAT_VERSION:
            raise self._refusal(f"line {number} has a format_version that this version of selfspec does not know")
        if prompt is None:
            raise self._refusal(f"it has more answers than the {self.count} prompts")
        if record["key"] != self._key(prompt):
            is_same = record.get("messages") == json.loads(json.dumps(prompt.messages))
            cause = "was written with another model or other settings" if is_same else "answers another prompt"
            raise self._refusal(f"line {number} {cause}")
        self._count(record)

    def _refusal(self, cause: str) -> SelfSpecError:
        return SelfSpecError(
            f"Cannot go on in {self.path}: {cause}. It is unchanged. "
            "Name another --output, or run the very command that began it."
        )


@contextmanager
def open_answers(path: Path, settings: dict[str, Any]) -> Iterator[AnswerFile]:
    """`settings` are all that an answer depends on, beside its prompt."""
    if path.exists() and not path.is_file():
        raise SelfSpecError(f"{path} is not a file. Give --output a name such as answers.jsonl.")
    try:
        with path.open("a+b") as file, FileLock(lock := Path(f"{path.resolve()}.lock"), timeout=0):
            try:
                yield AnswerFile(path, file, settings)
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
class PromptTask(Task):
    prompt: Prompt
    error: BaseException | None = None

    def on_end(self, error: BaseException | None) -> None:
        self.error = error


@dataclass
class Answerer:
    scheduler: Scheduler
    tokenizer: Any
    arguments: dict[str, Any]  # of `generate`
    system: str | None = None
    seed: int | None = None  # of the first prompt; each later one has the next

    def __post_init__(self) -> None:
        model = self.scheduler.runtime.backend.parts.model
        self._context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or float("inf")
        self._opening, ends = opening_turns(self.system, self.tokenizer), model.generation_config.eos_token_id
        self._ends = [ends] if isinstance(ends, int) else ends or []

    def answer(self, prompts: Iterable[Prompt], file: AnswerFile, on_line: Callable[[], object]) -> None:
        """`prompts` are those that the file lacks."""
        tasks = (self._submit(prompt, index) for index, prompt in enumerate(prompts, file.count))
        pending: deque[PromptTask] = deque()
        while True:
            while not self.scheduler.waiting and len(pending) < WINDOW and (task := next(tasks, None)):
                pending.append(task)
            if not pending:
                return
            self.scheduler.step()
            while pending and pending[0].ended is not None:
                file.write(pending[0].prompt, self._result(pending.popleft()))
                on_line()

    def _submit(self, prompt: Prompt, index: int) -> PromptTask:
        task = PromptTask(prompt=prompt, seed=None if self.seed is None else self.seed + index)
        opening = [] if prompt.messages[0]["role"] == "system" else self._opening
        try:
            task.ids = encode_chat(self.tokenizer, [*opening, *prompt.messages], prompt.tools)
            if (room := self._context - len(task.ids)) < 1:
                raise SelfSpecError(f"The prompt has {len(task.ids)} tokens, and the context holds {self._context}.")
        except SelfSpecError as error:
            task.end(error)
        else:
            length = min(room, self.arguments["max_new_tokens"])
            task.arguments = self.arguments | {"max_new_tokens": length, "tokenizer": self.tokenizer}
            self.scheduler.submit(task)
        return task

    def _result(self, task: PromptTask) -> dict[str, Any]:
        """A fault of the prompt's own is noted in its line. Any other ends the run, so that the next tries again."""
        if task.error and task.submitted is not None:
            raise task.error
        if task.error:
            return {"answer": None, "error": str(task.error)}
        ran_out = len(task.tokens) == task.arguments["max_new_tokens"] and task.tokens[-1] not in self._ends
        answer = self.tokenizer.decode(task.tokens, skip_special_tokens=True)
        return {"answer": answer, "finish_reason": "length" if ran_out else "stop", "tokens": len(task.tokens)}
