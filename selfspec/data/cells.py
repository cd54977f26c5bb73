"""Lists and objects inside a table's cells."""

import ast
import json
import warnings

from selfspec.data.rows import TOO_DEEP, BadRow, check_limits


def parse_cell(text: str) -> object:
    """A list or an object that a table can only hold as text: JSON, or Python's spelling, as pandas writes it."""
    try:
        try:
            value = json.loads(text, strict=False)
        except ValueError as error:
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    # numpy parts an array's items by line breaks alone.
                    value = ast.literal_eval(text.strip().replace("}\n {", "}, {"))
            except (SyntaxError, TypeError, ValueError):
                raise error from None
    except (RecursionError, MemoryError):
        raise BadRow(TOO_DEEP) from None
    check_limits(value)
    return value
