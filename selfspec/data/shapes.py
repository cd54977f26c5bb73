"""From rows of any usual shape to prompts, with a tally of what was skipped and chosen."""

import json
from collections import Counter

from selfspec.data import columns
from selfspec.data.columns import Fields
from selfspec.data.conversations import clean_text, is_message, message, read_message, split_conversation
from selfspec.data.prompt import Prompt
from selfspec.data.rows import TOO_DEEP, BadRow, Row, SkippedRow, check_limits, fault, listing
from selfspec.errors import SelfSpecError

_EMPTY = "with an empty prompt"
_UNANSWERED = "with no answer"
_LIST_OF_TEXTS = (
    "the prompt is a list, which could be several prompts or the turns of one. Give each prompt a row of its own, "
    "or name the list's column with --column to take the first turn."
)


class Shaper:
    """Makes the prompts of one pass over a source."""

    def __init__(self, column: str | None, need_answers: bool) -> None:
        self._column = column
        self._names = columns.prompt_names(column)
        self._need_answers = need_answers
        self._choices: dict[str, None] = {}  # a set that keeps its order
        self.skipped: Counter[str] = Counter()
        self.rows = 0

    def prompt(self, row: Row) -> Prompt | None:
        """The row's prompt, or None if the row is skipped."""
        self.rows += 1
        try:
            check_limits(row.value)
            return self._shape(self._fields(row.value))
        except SkippedRow as reason:
            self.skipped[str(reason)] += 1
            return None
        except BadRow as cause:
            raise fault(row.place, cause) from None

    def notes(self) -> list[str]:
        skips = [f"Skipped {n:,} {'row' if n == 1 else 'rows'} {reason}." for reason, n in self.skipped.items()]
        return [*skips, *self._choices]

    def nothing_usable(self, place: object) -> SelfSpecError:
        remedy = "Add some, or pick another --column."
        if self.skipped[_UNANSWERED]:
            remedy = f"Add an answer column ({listing(columns.ANSWERS)}), or leave out --keep-answers."
        return fault(place, " ".join(["found no usable prompts.", *self.notes(), remedy]))

    def _fields(self, value: object) -> Fields:
        if isinstance(value, SkippedRow):
            raise value
        if value is None or value in ({}, []):
            raise SkippedRow(_EMPTY)
        if not isinstance(value, dict):
            if self._column is not None:
                raise BadRow(f"the row has no named columns, so --column {self._column} cannot apply. Leave it out.")
            return Fields({"prompt": value})
        fields = Fields(value)
        if fields.present(self._names):
            return fields
        raise BadRow(columns.no_prompt_column(list(value), self._column))

    def _shape(self, fields: Fields) -> Prompt:
        found = fields.present(self._names)
        name = found[0]
        # An input is part of the prompt where there is an instruction, so it is no rival.
        rivals = [other for other in found[1:] if (name, other) != ("instruction", "input")]
        if rivals:
            self._choices[f"Took the prompts from {name!r}, not {listing(rivals)}; --column picks another."] = None

        messages, answer = _read_prompt(fields, name, named=self._column is not None)
        system = clean_text(fields.first(*columns.SYSTEMS), "the system prompt")
        if system and messages[0]["role"] != "system" and name not in columns.SYSTEMS:
            messages.insert(0, message("system", system))
        answer = answer or self._answer(fields, name)
        if self._need_answers and not answer:
            raise SkippedRow(_UNANSWERED)
        return Prompt(
            tuple(messages), answer or None, _optional_text(fields.first("category"), "the category") or None
        )

    def _answer(self, fields: Fields, prompt_name: str) -> str:
        found = [name for name in fields.present(columns.ANSWERS) if name != prompt_name]
        if self._need_answers and len(found) > 1:
            self._choices[f"Took the answers from {found[0]!r}, not {listing(found[1:])}."] = None
        value = fields.first(*found)
        if isinstance(value, list) and value and is_message(value[0]):
            reply = read_message(value[0])
            return reply["content"] if reply["role"] == "assistant" else ""
        return _optional_text(value, "the answer")


def _read_prompt(fields: Fields, name: str, *, named: bool) -> tuple[list[dict[str, str]], str]:
    """The messages in a column, and the reply if the column holds that too."""
    value = _unpack(fields.first(name), name)
    if isinstance(value, list) and value and isinstance(value[0], dict):
        messages, reply = split_conversation(value)
    else:
        if isinstance(value, list):
            if len(value) > 1 and not named and name not in columns.CONVERSATIONS:
                raise BadRow(_LIST_OF_TEXTS)
            value = value[0] if value else None
        text = clean_text(value, f"the column {name!r}")
        if name == "instruction":
            text = f"{text}\n\n{clean_text(fields.first(*columns.INPUTS), 'the input')}".strip()
        messages, reply = [message("user", text)], ""
    if not messages[-1]["content"]:
        raise SkippedRow(_EMPTY)
    return messages, reply


def _unpack(value: object, name: str) -> object:
    """Read the list that a table can only hold as JSON text."""
    if not isinstance(value, str) or not value.lstrip().startswith("["):
        return value
    expected = name in columns.CONVERSATIONS
    try:
        unpacked = json.loads(value, strict=False)
        check_limits(unpacked)
    except (ValueError, RecursionError, BadRow) as error:
        if not expected:
            return value
        if isinstance(error, ValueError):
            raise BadRow(f"the column {name!r} is not valid JSON ({error}). Write it with json.dumps.") from None
        raise BadRow(TOO_DEEP) from None
    # Elsewhere "[1, 2]" may well be the prompt itself.
    return unpacked if expected or (unpacked and is_message(unpacked[0])) else value


def _optional_text(value: object, what: str) -> str:
    """A side column that is not text counts as absent: the prompt is still good."""
    if isinstance(value, bool):
        return str(value)
    return clean_text(value, what) if isinstance(value, str | int | float) else ""
