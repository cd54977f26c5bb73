"""Tools and their calls, in the form that chat templates take."""

import json
from typing import Any

from selfspec.data.cells import parse_cell
from selfspec.data.rows import SkippedRow


def read_tools(value: object) -> list[dict[str, Any]]:
    functions = (
        tool if "type" in tool else {"type": "function", "function": tool} for tool in _objects(value, "tools")
    )
    return list(functions)


def read_tool_calls(value: object) -> list[dict[str, Any]]:
    calls = []
    for call in _objects(value, "tool calls"):
        (function, *_), rest = _objects(call.get("function") or call, "tool calls"), call if "function" in call else {}
        arguments = function.get("arguments") or {}
        if isinstance(arguments, str):  # OpenAI's form; templates expect an object
            (arguments, *_) = _objects(arguments, "tool calls") or [{}]
        calls.append(rest | {"type": "function", "function": {"name": function.get("name"), "arguments": arguments}})
    return calls


def _objects(value: object, what: str) -> list[dict[str, Any]]:
    try:
        value = parse_cell(value) if isinstance(value, str) else value
        items = (
            [parse_cell(item) if isinstance(item, str) else item for item in value]
            if isinstance(value, list)
            else [value]
        )
        if all(isinstance(item, dict) for item in items):
            json.dumps(items, ensure_ascii=False).encode()
            return list(map(_without_nulls, items))
    except (TypeError, ValueError):
        pass
    raise SkippedRow(f"with {what} that are not JSON objects")


def _without_nulls(value: Any) -> Any:
    """Parquet gives every object the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
