"""Tell a file from a folder from a Hub data set, and open it."""

import difflib
import os
import re
from pathlib import Path

from selfspec.data.columns import Columns
from selfspec.data.decoding import format_suffix
from selfspec.data.files import READERS, select_file, select_in_folder
from selfspec.data.hub import HubPrompts, HubUnavailable
from selfspec.data.local import LocalPrompts
from selfspec.data.prompt import PromptSource
from selfspec.data.rows import fault
from selfspec.errors import SelfSpecError

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def open_prompts(
    source: str,
    *,
    split: str | None = None,
    config: str | None = None,
    column: str | None = None,
    answer_column: str | None = None,
    need_answers: bool = False,
) -> PromptSource:
    """Open a file, a folder or a Hub data set, and raise `SelfSpecError` now if it is broken or ambiguous.

    Files are checked to their end, a Hub data set by its first rows. With `need_answers`, rows without an answer
    are skipped.
    """
    if not source.strip():
        raise SelfSpecError("The source of the prompts is empty. Name a file, a folder or a Hub data set.")
    columns = Columns(column, answer_column)
    if not columns.prompt_names:
        raise SelfSpecError(f"--column and --answer-column both name {column!r}. Give each a column of its own.")
    # Unlike their pathlib twins, these two raise nothing for an unknown user or a name that is too long.
    path = Path(os.path.expanduser(source))  # noqa: PTH111
    if os.path.exists(path):  # noqa: PTH110
        select = select_in_folder if path.is_dir() else select_file
        return LocalPrompts(path, select(path, split=split, config=config), columns=columns, need_answers=need_answers)

    missing = f"there is no such file or folder{_suggestion(path)}"
    if not _HUB_ID.fullmatch(source) or format_suffix(path) in READERS:
        raise fault(source, f"{missing}. Check the path.")
    try:
        return HubPrompts(source, split=split, config=config, columns=columns, need_answers=need_answers)
    except HubUnavailable as error:
        remedy = "Check the path, or else the data set's id, --data-config, the connection and `hf auth login`."
        raise fault(source, f"{missing}, and it did not open as a Hub data set: {error}. {remedy}") from error


def _suggestion(path: Path) -> str:
    try:
        neighbours = [neighbour.name for neighbour in path.parent.iterdir()]
    except (OSError, ValueError):
        return ""
    close = difflib.get_close_matches(path.name, neighbours, n=1, cutoff=0.7)
    return f" (did you mean {path.parent / close[0]}?)" if close else ""
