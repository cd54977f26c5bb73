"""Sorts an answer's text, as it comes, into content, reasoning and tool calls."""

import json
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from selfspec.server.bodies import Function
from selfspec.server.grammars import Grammar
from selfspec.server.tool_formats import functions_in

OPENING = re.compile(r'\{"name": "([^"]+)", "arguments": $')  # as `calls_grammar` writes it
REASONING = ("reasoning_content", "reasoning", "thinking")  # its names in response templates


class Piece(NamedTuple):
    """A name begins a call, and the arguments that follow are that call's."""

    kind: Literal["content", "reasoning_content", "name", "arguments"]
    text: str


class Reader:
    """Takes all text as content."""

    may_end_early = False
    is_done = False  # the rest of the answer is not wanted

    def add(self, text: str) -> list[Piece]:
        return [Piece("content", text)]

    def end(self) -> list[Piece]:
        return []


class ForcedCalls(Reader):
    """Reads what `calls_grammar` allows, and passes the arguments on as they are written."""

    def __init__(self) -> None:
        self._opening: str | None = ""  # the text that leads up to a call's arguments; None within them
        self._depth, self._in_string, self._is_escaped = 0, False, False

    def add(self, text: str) -> list[Piece]:
        pieces = []
        for letter in text:
            if self._opening is None:
                pieces.append(Piece("arguments", letter))
                self._follow(letter)
                self._opening = None if self._depth else ""
            elif opening := OPENING.search(self._opening + letter):
                pieces.append(Piece("name", opening[1]))
                self._opening = None
            else:
                self._opening += letter
        return pieces

    def _follow(self, letter: str) -> None:
        if self._is_escaped:
            self._is_escaped = False
        elif self._in_string:
            self._is_escaped, self._in_string = letter == "\\", letter != '"'
        else:
            self._in_string = letter == '"'
            self._depth += (letter == "{") - (letter == "}")


class FreeCalls(Reader):
    """Reads the calls that a model chooses to make. From a faulty call on, all is content, so that nothing is lost."""

    def __init__(
        self, parser: Any, functions: Mapping[str, Function], strict: Mapping[str, Grammar], several: bool
    ) -> None:
        """`parser` is transformers' ResponseParser, and `strict` has the grammar of each strict function."""
        self.parser, self.functions, self.strict, self.may_end_early = parser, functions, strict, not several
        self._unsent = ""
        self._has_failed = self._follows_call = False

    def add(self, text: str) -> list[Piece]:
        self._unsent += text
        return self._read(lambda: self.parser.feed(text))

    def end(self) -> list[Piece]:
        return self._read(lambda: self.parser.finalize()[1])

    def _read(self, parse: Any) -> list[Piece]:
        pieces: list[Piece] = []
        try:
            for event in () if self._has_failed or self.is_done else parse():
                pieces += [] if self.is_done else self._take(event)
        except (ValueError, LookupError, TypeError, RecursionError):
            self._has_failed = True
        if self._has_failed:
            pieces.append(Piece("content", self._unsent))
            self._unsent = ""
        return pieces

    def _take(self, event: dict[str, Any]) -> list[Piece]:
        if event["field"] == "tool_calls":
            if event["type"] != "region_close":
                return []
            calls = list(map(self._call, functions_in(event["value"])))
            self._unsent, self._follows_call, self.is_done = "", True, self.may_end_early
            return [piece for call in (calls[:1] if self.is_done else calls) for piece in call]
        if event["type"] != "region_chunk" or (self._follows_call and event["text"].isspace()):
            return []
        self._unsent, self._follows_call = self._unsent.partition(event["text"])[2], False
        return [Piece("reasoning_content" if event["field"] in REASONING else "content", event["text"])]

    def _call(self, call: Any) -> list[Piece]:
        """Raises unless it is a sound call of an offered function."""
        function, arguments = self.functions[call["name"]], call.get("arguments") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if not isinstance(arguments, dict):
            raise TypeError("The arguments are no object.")
        if grammar := self.strict.get(function.name):  # which wants the keys in the schema's order
            arguments = {
                key: None for key in function.parameters.get("properties", ()) if key in arguments
            } | arguments
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        if grammar and not grammar.accepts(text):
            raise ValueError("The arguments do not fit the schema.")
        return [Piece("name", function.name), Piece("arguments", text)]
