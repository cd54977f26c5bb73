"""Takes a JSON Schema apart, for a family whose calls' arguments are not written as JSON."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
STEPS = 10_000  # steps through references and unions, for one value


def choices(schema: Any, root: Schema) -> list[Schema]:
    """Returns plain schemas of which a value must fit one. Each has no reference or union, and at most one type."""
    found: list[Schema] = []
    waiting = [schema]
    for _ in range(STEPS):
        if not waiting:
            return found
        schema = waiting.pop()
        if schema is False:
            continue
        schema = dict(schema) if isinstance(schema, dict) else {}
        if parts := list(_unfolded(schema, root)):
            waiting += reversed(parts)
        else:
            found.append(schema)
    raise ValueError("its references go round in a circle, or it has too many alternatives")


def _unfolded(schema: Schema, root: Schema) -> Iterator[Any]:
    """Takes one step towards `choices`, and removes from `schema` the keyword that it follows."""
    if "$ref" in schema:
        yield _merged(_target(schema.pop("$ref"), root), schema)
    elif parts := schema.pop("allOf", None):
        first, *rest = parts
        yield from (_merged(one, schema | {"allOf": rest}) for one in choices(first, root))
    elif parts := schema.pop("anyOf", None) or schema.pop("oneOf", None):
        yield from (_merged(part, schema) for part in parts)
    elif "const" in schema:
        schema["type"] = TYPES.get(type(schema["const"]), "null")
    elif "enum" in schema:
        yield from ({"const": value} for value in schema["enum"])
    elif isinstance(kinds := schema.get("type"), list):
        yield from (schema | {"type": kind} for kind in kinds)
    elif kinds is None and "properties" in schema:
        schema["type"] = "object"


def _merged(first: Any, second: Schema) -> Any:
    if not isinstance(first, dict):
        return first and second
    merged = second | first
    if "properties" in first and "properties" in second:
        merged["properties"] = second["properties"] | first["properties"]
    for keyword in ("required", "allOf"):
        if keyword in first and keyword in second:
            merged[keyword] = [*second[keyword], *first[keyword]]
    return merged


def _target(reference: str, root: Schema) -> Any:
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        target = target[int(step)] if isinstance(target, list) else target[step.replace("~1", "/").replace("~0", "~")]
    return target


def parameter_types(parameters: Schema) -> Schema:
    """Returns a flat schema, since transformers' parser casts an argument by its `type` and follows no reference."""
    types: dict[str, list[str]] = {}
    try:
        for whole in choices(parameters, parameters):
            for name, schema in whole.get("properties", {}).items():
                for choice in choices(schema, parameters):
                    kinds = [choice["type"]] if "type" in choice else ["object", "array", "string"]
                    types.setdefault(name, []).extend(kinds)
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
        return parameters  # a schema that is not enforced need not be sound
    return {"properties": {name: {"type": kinds} for name, kinds in types.items()}}
