"""Turns rows of any usual shape into prompts, and keeps a tally of what was skipped and chosen."""

from collections import Counter
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from selfspec.data.conversations import (
    NO_REPLY,
    Message,
    Prompt,
    RowOrigin,
    clean_text,
    is_message,
    message,
    read_history,
    read_message,
    read_tools,
    split_conversation,
    unread_fields,
)
from selfspec.data.rows import (
    ANSWERS,
    CONVERSATIONS,
    HISTORIES,
    INPUTS,
    MEDIA,
    REASONINGS,
    SYSTEMS,
    TOOLS,
    BadRow,
    Columns,
    DataRow,
    Fields,
    LeftOut,
    SkippedRow,
    check_limits,
    fault,
    fold,
    is_blank,
    is_media,
    is_row_number,
    listing,
    parse_cell,
)
from selfspec.errors import SelfSpecError

_MOST_NOTES = 20
_MOST_NAMES = 1000
_EMPTY = "with an empty prompt"
_UNANSWERED = "with no answer"
_LIST_OF_TEXTS = (
    "the prompt is a list, which could be several prompts or the turns of one. Give each prompt a row of its own, "
    "or name the list's column with --column to take the first turn."
)


class Shaper:
    """Makes the prompts of one pass over a source."""

    def __init__(self, named: Columns, need_answers: bool) -> None:
        self._named = named
        self._names = named.prompt_names
        self._first_columns: list[str] = []
        self._need_answers = need_answers
        self._choices: dict[str, None] = {}  # a set that keeps its order
        self._left_out: dict[str, None] = {}
        self.skipped: Counter[str] = Counter()
        self.rows = 0

    def prompts(self, row: DataRow, file: str | None = None) -> list[Prompt]:
        """Most rows give one prompt. A row that is skipped has none, and a row of `instances` may have several."""
        if isinstance(row.value, LeftOut):
            self._leave_out(row.value.names)
            return []
        self.rows += 1
        found = []
        try:
            check_limits(row.value)
            for value in flat_rows(row.value, self._named):
                try:
                    prompt, used = self._shape(*self._fields(value))
                    origin = RowOrigin(file, row.line, self._others(value, row, used))
                    found.append(replace(prompt, origin=origin))
                except SkippedRow as reason:
                    self.skipped[str(reason)] += 1
        except BadRow as cause:
            raise fault(row.place, cause) from None
        return found

    def notes(self) -> list[str]:
        skips = [f"Skipped {n:,} {'row' if n == 1 else 'rows'} {reason}." for reason, n in self.skipped.items()]
        notes = [*skips, *self._choices]
        if self._left_out:
            notes.append(
                f"Left out {listing(self._left_out, 40)}. If the model should read that, add it to the prompt."
            )
        return notes

    def nothing_usable(self, place: object) -> SelfSpecError:
        remedy = "Add some, or pick another --column."
        naming = f"Give --answer-column one of {listing(self._first_columns)}"
        if self.skipped[_UNANSWERED] and self._named.answer is not None:
            remedy = f"No row has text in {self._named.answer!r}. {naming}."
        elif self.skipped[_UNANSWERED]:
            add = f"{naming}, add" if self._first_columns else "Add"
            remedy = f"{add} an answer column ({listing(ANSWERS)}), or leave out --keep-answers."
        return fault(place, " ".join(["found no usable prompts.", *self.notes(), remedy]))

    def _fields(self, value: object) -> tuple[Fields, object]:
        """The cell that --answer-column names comes apart, so that it cannot pass for a piece of the prompt."""
        if isinstance(value, SkippedRow):
            raise value
        if value is None or value in ({}, []):
            raise SkippedRow(_EMPTY)
        if not isinstance(value, dict):
            for flag, name in (("--column", self._named.prompt), ("--answer-column", self._named.answer)):
                if name is not None:
                    raise BadRow(f"the row has no named columns, so {flag} {name} cannot apply. Leave it out.")
            return Fields({"prompt": value}), None
        fields = Fields(value)
        self._first_columns = self._first_columns or list(value)
        if not fields.present(self._names):
            raise BadRow(self._named.no_prompt_among(list(value)))
        apart = self._named.answer_names
        if not apart:
            return fields, None
        others = {name: cell for name, cell in value.items() if fold(name) not in apart}
        return Fields(others), fields.first(*apart)

    def _others(self, value: object, row: DataRow, used: set[str]) -> dict[str, object]:
        if not (self._named.keeps_others and isinstance(value, dict)):
            return {}
        return {name: row.cells.get(name, cell) for name, cell in value.items() if fold(name) not in used}

    def _shape(self, fields: Fields, named_answer: object) -> tuple[Prompt, set[str]]:
        """It also returns the names of the fields that went into the prompt."""
        filled = fields.filled()
        found = fields.present(self._names)
        name = next((name for name in found if not is_blank(fields.first(name))), found[0])
        if found[0] == "instruction" and name in ("input", "text"):
            name = found[0]  # in Alpaca these go with the instruction, also where it is empty
        if any(is_media(other) for other in filled if fold(other) != name):
            raise SkippedRow(MEDIA)

        used = {name, *TOOLS, "category"}
        messages, reply = self._read_prompt(fields, name, used)
        histories = fields.present(HISTORIES)
        if len(messages) == 1 and histories and histories[0] != name:
            history = read_history(_unpack(fields.first(histories[0]), histories[0]))
            if history is not None:
                messages[:0] = history
                used.add(histories[0])
        for other in fields.present(SYSTEMS):
            system = message("system", clean_text(fields.first(other), "the system prompt"))
            if system["content"] and messages[0]["role"] != "system" and other != name:
                messages.insert(0, system)
            if messages[0] == system:
                used.add(other)
        tools = []
        for other in fields.present(TOOLS):
            cell = fields.first(other)
            if not is_blank(cell):
                tools += read_tools(cell)

        if self._named.answer_names:
            reply = _read_reply(named_answer)
        elif not reply["content"]:
            reply = self._reply(fields, name)
        if self._need_answers and not reply["content"]:
            raise SkippedRow(_UNANSWERED)
        known = {*used, *ANSWERS, *(REASONINGS if reply["content"] else ())}
        self._name_the_unused(name, [other for other in filled if fold(other) not in known])
        category = _optional_text(fields.first("category"), "the category")
        beside = _beside_answer(reply, fields) if reply["content"] else {}
        return Prompt(tuple(messages), reply["content"] or None, category or None, tuple(tools), beside), used

    def _read_prompt(self, fields: Fields, name: str, used: set[str]) -> tuple[list[Message], Message]:
        """Returns the messages in a column, and the reply if the column holds that too."""
        value = _unpack(fields.first(name), name)
        if isinstance(value, list) and value and isinstance(value[0], dict):
            messages, reply = split_conversation(value)
            self._leave_out(unread_fields(value))
        else:
            if isinstance(value, list):
                if len(value) > 1 and self._named.prompt is None and name not in CONVERSATIONS:
                    raise BadRow(_LIST_OF_TEXTS)
                if len(value) > 1:
                    self._choices[f"Took only the first turn of each list in {name!r}."] = None
                value = value[0] if value else None
            parts = [clean_text(value, f"the column {name!r}")]
            for other in fields.present(INPUTS) if name == "instruction" else ():
                parts.append(clean_text(fields.first(other), f"the {other}"))
                used.add(other)
            messages = [message("user", "\n\n".join(filter(None, parts)))]
            reply = NO_REPLY
        if not messages[-1]["content"]:
            raise SkippedRow(_EMPTY)
        return messages, reply

    def _name_the_unused(self, name: str, unused: list[str]) -> None:
        rivals = [other for other in self._names if other in map(fold, unused)]
        if rivals and len(self._choices) < _MOST_NOTES:
            self._choices[f"Took the prompts from {name!r}, not {listing(rivals)}; --column picks another."] = None
        self._leave_out([other for other in unused if fold(other) not in rivals])

    def _leave_out(self, names: list[str]) -> None:
        if len(self._left_out) < _MOST_NAMES:
            self._left_out |= dict.fromkeys(name for name in names if not is_row_number(name))

    def _reply(self, fields: Fields, prompt_name: str) -> Message:
        found = [name for name in fields.present(ANSWERS) if name != prompt_name]
        if self._need_answers and len(found) > 1:
            choice = f"Took the answers from {found[0]!r}, not {listing(found[1:])}; --answer-column picks another."
            self._choices[choice] = None
        return _read_reply(fields.first(*found))


def _read_reply(cell: object) -> Message:
    """The cell holds text or messages: a reply alone, or a whole conversation that ends with it."""
    value = _unpack(cell, "the answer")
    if isinstance(value, list) and value and is_message(value[0]):
        replies = (read_message(turn) for turn in (value[0], value[-1]) if is_message(turn))
        return next((reply for reply in replies if reply["role"] == "assistant"), NO_REPLY)
    return message("assistant", _optional_text(value, "the answer"))


def _beside_answer(reply: Message, row: Fields) -> dict[str, Any]:
    """Returns a reply's calls, and its reasoning, which may also have a column of its own."""
    cells = (Fields(reply).first(*REASONINGS), row.first(*REASONINGS))
    thoughts = next(filter(None, (_optional_text(cell, "the reasoning") for cell in cells)), "")
    parts = {"reasoning_content": thoughts, "tool_calls": reply.get("tool_calls")}
    return {name: part for name, part in parts.items() if part}


def _unpack(value: object, name: str) -> object:
    """Reads the list that a table can only hold as text."""
    if not isinstance(value, str) or not value.lstrip().startswith("["):
        return value
    expected = name in CONVERSATIONS
    try:
        unpacked = parse_cell(value)
    except (ValueError, BadRow) as error:
        if not expected:
            return value
        if isinstance(error, ValueError):
            raise BadRow(f"the column {name!r} is not valid JSON ({error}). Write it with json.dumps.") from None
        raise
    # Elsewhere "[1, 2]" may well be the prompt itself.
    is_list = expected or name in HISTORIES
    return unpacked if isinstance(unpacked, list) and (is_list or (unpacked and is_message(unpacked[0]))) else value


def _optional_text(value: object, what: str) -> str:
    """A side column that is not text counts as absent: the prompt is still good."""
    if isinstance(value, bool):
        return str(value)
    return clean_text(value, what) if isinstance(value, str | int | float) else ""


def flat_rows(row: object, named: Columns) -> list[object]:
    if not isinstance(row, dict):
        return [row]
    fields = Fields(row)
    request = None if fields.present(named.prompt_names) else fields.first("body")
    if isinstance(request, dict):
        # A line of an OpenAI batch file. The Responses API calls its system prompt `instructions`.
        request = {"system" if name == "instructions" else name: value for name, value in request.items()}
        return [_merged(_without(row, "body", "method", "url"), request)]
    if "instances" in (*named.prompt_names, *named.answer_names):
        return [row]
    cell = fields.first("instances")
    instances = [] if is_blank(cell) else _instances(cell)
    if not instances:
        return [row]
    # Self-Instruct: each instance is a prompt, with the row's instruction before its input.
    shared = _without(row, "instances")
    return [_merged(shared, instance) for instance in instances]


def _instances(cell: object) -> list[dict[str, object]]:
    """The list is empty if the cell holds anything else. The cell is then left out like any other column."""
    try:
        cell = parse_cell(cell) if isinstance(cell, str) else cell
    except ValueError:
        return []
    if isinstance(cell, dict) and all(isinstance(column, list) for column in cell.values()):  # as `datasets` has it
        cell = [dict(zip(cell, values, strict=False)) for values in zip_longest(*cell.values())]
    items: list[Any] = cell if isinstance(cell, list) else [cell]
    return items if all(isinstance(item, dict) and all(isinstance(key, str) for key in item) for item in items) else []


def _without(row: dict[str, object], *names: str) -> dict[str, object]:
    return {name: cell for name, cell in row.items() if fold(name) not in names}


def _merged(outer: dict[str, object], inner: dict[str, object]) -> dict[str, object]:
    """Where both fill a field the inner one is read, and the outer one stays under a name that a note can give."""
    filled = set(map(fold, Fields(inner).filled()))
    kept = {f"outer {name}" if fold(name) in filled else name: cell for name, cell in outer.items()}
    return kept | {name: cell for name, cell in inner.items() if fold(name) in filled or name not in outer}
