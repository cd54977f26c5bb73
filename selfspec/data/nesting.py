"""Rows that hold their prompts one level down."""

from itertools import zip_longest
from typing import Any

from selfspec.data.cells import parse_cell
from selfspec.data.columns import Columns, Fields, fold, is_blank


def flat_rows(row: object, named: Columns) -> list[object]:
    if not isinstance(row, dict):
        return [row]
    fields = Fields(row)
    if not fields.present(named.prompt_names) and isinstance(request := fields.first("body"), dict):
        # A line of an OpenAI batch file. The Responses API calls its system prompt `instructions`.
        request = {"system" if name == "instructions" else name: value for name, value in request.items()}
        return [_merged(_without(row, "body", "method", "url"), request)]
    if "instances" in (*named.prompt_names, *named.answer_names) or is_blank(cell := fields.first("instances")):
        return [row]
    # Self-Instruct: each instance is a prompt, with the row's instruction before its input.
    shared = _without(row, "instances")
    return [_merged(shared, instance) for instance in instances] if (instances := _instances(cell)) else [row]


def _instances(cell: object) -> list[dict[str, object]]:
    """Empty if the cell holds anything else. It is then left out like any other column."""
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
