"""Text with a prompt a line."""

import re
from collections.abc import Iterator
from pathlib import Path

from selfspec.data.columns import Columns
from selfspec.data.decoding import at_line, is_fence, numbered_lines, open_text
from selfspec.data.rows import FENCE, Row, SkippedRow, fault
from selfspec.data.tables import looks_like_header

_JSON_OBJECT = re.compile(r'\[?\s*\{\s*"[^"]*"\s*:.*[}\]],?$|[\[{]$')


def read_text(path: Path, columns: Columns) -> Iterator[Row]:
    with open_text(path) as file:
        lines = ((at_line(path, number), line) for number, line in numbered_lines(file, path) if line.strip())
        index = -1
        for place, line in lines:
            if is_fence(line):
                yield Row(place, SkippedRow(FENCE))
                continue
            index += 1
            # Any file passes for lines of text, so another format under this name would be misread in silence.
            if index == 0 and _JSON_OBJECT.match(line.strip()):
                raise fault(place, "this looks like JSON, not a prompt a line. Rename the file to .jsonl.")
            if index == 0 and looks_like_header(line, columns):
                raise fault(place, "this looks like a table's header. Rename the file to .csv, or remove the line.")
            yield Row(place, line)
