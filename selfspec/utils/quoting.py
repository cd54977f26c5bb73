"""Keeps names and texts from users, or from their files, as text wherever they are written."""

import os
import re
import shlex

_CONTROL = re.compile("[\\x00-\\x08\\x0b-\\x1f\\x7f-\\x9f\\u202a-\\u202e\\u2066-\\u2069\\ud800-\\udfff]")
_MARKDOWN = re.compile(r"[\\`*_\[\]<>|&~#$@]|:(?=\S)|(?<=www)\.", re.IGNORECASE)


def printable(text: str) -> str:
    """Spells out the characters that would steer a terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def markdown(text: str) -> str:
    """Puts the text on one line, with no markup, link or HTML."""
    return _MARKDOWN.sub(r"\\\g<0>", printable(" ".join(text.split())))


def shell(name: str | os.PathLike[str]) -> str:
    """Quotes a folder or a Hub id as one word of a command."""
    name = os.fspath(name)
    return shlex.quote(f"./{name}" if name.startswith("-") else name)
