"""The column names that are understood, and how a name is matched."""

import re

from selfspec.data.rows import BadRow, listing

CONVERSATIONS = ("messages", "conversations", "conversation", "turns")
# By preference: in Alpaca, for one, `text` repeats `instruction` with the answer attached.
PROMPTS = (*CONVERSATIONS, "instruction", "prompt", "question", "query", "problem", "text", "input")
ANSWERS = ("output", "response", "answer", "completion")
INPUTS = ("input", "context")
SYSTEMS = ("system", "systemprompt")
KNOWN = frozenset((*PROMPTS, *ANSWERS, *INPUTS, *SYSTEMS, "category"))

_FILLER = re.compile(r"[\s_\-\ufeff\u200b]+")


def fold(name: str) -> str:
    """Make " System Prompt" and "system_prompt" the same name."""
    return _FILLER.sub("", name).casefold()


def prompt_names(column: str | None) -> tuple[str, ...]:
    return PROMPTS if column is None else (fold(column),)


def no_prompt_column(found: list[str], column: str | None) -> str:
    if column is None:
        return f"found no prompt column among {listing(found)}. Name one with --column, or rename it to 'prompt'."
    return f"there is no column {column!r} among {listing(found)}. Give --column one of these."


class Fields:
    """The fields of a row or a message, looked up by folded name."""

    def __init__(self, values: dict[str, object]) -> None:
        self._values = values
        self._spellings: dict[str, list[str]] = {}
        for name in values:
            self._spellings.setdefault(fold(name), []).append(name)

    def present(self, names: tuple[str, ...]) -> list[str]:
        return [name for name in names if name in self._spellings]

    def first(self, *names: str) -> object:
        """The value under the first of these names that is present, or None."""
        for name in self.present(names):
            spellings = self._spellings[name]
            if len(spellings) > 1:
                raise BadRow(f"the names {listing(spellings)} mean the same column. Rename or remove all but one.")
            return self._values[spellings[0]]
        return None
