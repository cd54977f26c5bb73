"""Turns an answer's tokens into what its reader gets: whole characters, no stop string, and each part in its place."""

import ast
import json
import re
from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import load_response_template

from selfspec.chat.families import Family, Template, functions_in
from selfspec.chat.reasoning import Reasoning
from selfspec.chat.rendering import decode
from selfspec.chat.schemas import Schema, parameter_types

REASONING = ("reasoning_content", "reasoning", "thinking")  # its names in response templates
SELF_CLOSING = ("json", "python-call-list")  # these do not parse when cut short
BROKEN = "\ufffd"  # what the first bytes of a character decode to
Kind = Literal["content", "reasoning_content", "name", "arguments"]


class Piece(NamedTuple):
    """A name begins a call, and the arguments that follow are that call's."""

    kind: Kind
    text: str


def response_template(family: Family, reasoning: Reasoning, has_calls: bool) -> Template:
    """Returns what transformers' parser needs to read a reply."""
    unopened = rf"\A\s*{re.escape(reasoning.close)}"  # with which some models say that they have not reasoned
    markup = "|".join(filter(None, [family.headers, unopened]))
    fields = {"reasoning_content": reasoning.field, "content": {"close_pattern": markup}}
    if has_calls:
        fields["tool_calls"] = {"repeats": True, "content": "json"} | family.calls
    # Of the prompt, only the start of reasoning at its very end belongs to the reply.
    opened = rf"{re.escape(reasoning.open)}\s*"
    return {"start_anchor_pattern": rf"(?={opened}\Z)|\Z(?<!{opened})", "fields": fields}


def _arguments_of(call: Mapping[str, Any]) -> dict[str, Any]:
    arguments = call.get("arguments", call.get("parameters")) or {}
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        raise TypeError("The arguments are no object.")
    return arguments


def _with_python_values(arguments: dict[str, Any], types: Schema) -> dict[str, Any]:
    """Some templates print a list or an object as Python does, and so their models do too."""
    cast = dict(arguments)
    for name, value in arguments.items():
        with suppress(LookupError, MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
            if isinstance(value, str) and "string" not in types["properties"][name]["type"]:
                cast[name] = json.loads(json.dumps(ast.literal_eval(value.strip()), allow_nan=False))
    return cast


class Detokenizer:
    """Decodes only the newest tokens, so that each costs the same in an answer of any length.

    tokenizers' DecodeStream would serve only some tokenizers, and cannot give up a last incomplete character.
    """

    def __init__(self, tokenizer: Any, hidden: Set[int], before: Sequence[int] = ()) -> None:
        """`before` is the text that the answer continues: a token's spacing depends on the one before it."""
        self.tokenizer = tokenizer
        self.hidden = hidden
        shown = [token for token in before[-4:] if token not in hidden]  # a character has at most four bytes
        tails = (shown[-count:] for count in range(1, 5))
        self._sent = next((tail for tail in tails if not self._decode(tail).endswith(BROKEN)), [])
        self._waiting: list[int] = []

    def add(self, token: int) -> str:
        if token in self.hidden:
            return ""
        self._waiting.append(token)
        text = self.rest()
        if not text or text.endswith(BROKEN):
            return ""
        self._sent = self._waiting
        self._waiting = []
        return text

    def rest(self) -> str:
        return self._decode(self._sent + self._waiting)[len(self._decode(self._sent)) :]

    def _decode(self, tokens: list[int]) -> str:
        return decode(self.tokenizer, tokens)


def text_of(pieces: Sequence[Piece], kind: Kind) -> str:
    return "".join(piece.text for piece in pieces if piece.kind == kind)


def functions_of(pieces: Sequence[Piece]) -> list[dict[str, Any]]:
    """Returns the name and the arguments of each call."""
    names = [piece.text for piece in pieces if piece.kind == "name"]
    arguments = [json.loads(piece.text) for piece in pieces if piece.kind == "arguments"]
    return [{"name": name, "arguments": own} for name, own in zip(names, arguments, strict=True)]


class StopStrings:
    """Holds text back for as long as it may be the start of a stop string."""

    def __init__(self, stops: Sequence[str], ends: Sequence[str] = ()) -> None:
        """`ends` are ends of turn that the model has no token for. They stop it too, but never count as `found`."""
        self.stops = [*stops, *ends]
        self.found = ""
        self.has_stopped = False
        self._asked = stops
        self._starts = {stop[:length] for stop in self.stops for length in range(1, len(stop))}
        self._longest = max(map(len, self._starts), default=0)
        self._held = ""
        self._shown: list[str] = []  # what each held letter comes out as

    def add(self, text: str, is_shown: bool = True) -> str:
        """Text that is not shown can still be part of a stop string."""
        self._shown += list(text) if is_shown else [""] * len(text)
        self._held += text
        text = self._held
        places = [(text.index(stop) + len(stop), text.index(stop)) for stop in self.stops if stop in text]
        if places:
            # The one that ends first counts, so that the answer does not depend on how it was split into tokens.
            end, start = min(places)
            self.has_stopped = True
            self.found = text[start:end] if text[start:end] in self._asked else ""
            text = self._release(start)
            self._release(len(self._held))
            return text
        tails = range(max(len(text) - self._longest, 0), len(text))
        return self._release(next((start for start in tails if text[start:] in self._starts), len(text)))

    def rest(self) -> str:
        return self._release(len(self._held))

    def _release(self, count: int) -> str:
        text = "".join(self._shown[:count])
        self._held = self._held[count:]
        self._shown = self._shown[count:]
        return text


class ReplyParser:
    """Sorts a chat's reply into reasoning, content and calls, through transformers' parser.

    From a faulty or unfinished call on, all is content, so that nothing is lost.
    """

    def __init__(self, template: Template, prompt: str, functions: Mapping[str, Schema], several: bool) -> None:
        self.functions = functions
        self.may_end_early = bool(functions) and not several
        self.is_done = False  # the rest of the answer is not wanted
        self.markers: Sequence[str] = ()  # special tokens that the parser must see, and the reader must not
        self._types = {name: parameter_types(parameters) for name, parameters in functions.items()}
        tools: list[Any] = [{"name": name, "parameters": types} for name, types in self._types.items()]
        loaded = load_response_template(template)
        self._parser = ResponseParser(loaded, prefix=prompt, tools=tools)
        self._fields = loaded.fields
        self._text = ""
        self._has_failed = False
        self._read = 0  # how much of the text the parser's events cover
        self._sent = 0  # how much of it the pieces cover
        self._spaces: dict[Kind, str] = {}  # for each kind that has begun, the whitespace that it ends in so far
        self._ends_in_content = True
        self.is_reasoning = False

    def add(self, text: str) -> list[Piece]:
        self._text += text
        return self._parse(lambda: self._parser.feed(text))

    def end(self) -> list[Piece]:
        pieces = self._parse(lambda: self._parser.finalize()[1])
        spaces = self._spaces.get("content", "") if self._ends_in_content else ""
        return [*pieces, Piece("content", spaces)]

    def _parse(self, parse: Callable[[], list[dict[str, Any]]]) -> list[Piece]:
        pieces: list[Piece] = []
        try:
            events = [] if self._has_failed or self.is_done else parse()
            for event in events:
                if not self.is_done:
                    pieces += self._take(event)
        except (ValueError, LookupError, TypeError, RecursionError):
            self._has_failed = True
        if self._has_failed:
            pieces += self._words("content", self._text[self._sent :])
            self._sent = len(self._text)
        return pieces

    def _take(self, event: dict[str, Any]) -> list[Piece]:
        """The parser's events do not say where they lie in the text, so each is found there again."""
        field = self._fields[event["field"]]
        self.is_reasoning = field.name in REASONING and event["type"] != "region_close"
        if event["type"] == "region_chunk":
            return self._take_chunk(field, event["text"])
        if event["type"] == "region_close":
            return self._take_close(field, event["value"])
        opening = field.open_re and field.open_re.search(self._text, self._read)
        if opening:
            self._read = opening.end()
        if field.name in ("tool_calls", *REASONING):
            self._ends_in_content = False
        return []

    def _take_chunk(self, field: Any, text: str) -> list[Piece]:
        start = max(self._text.find(text, self._read), self._read)
        self._read = start + len(text)
        if field.name == "tool_calls":  # a call is sent whole
            return []
        self._sent = self._read
        for marker in self.markers:
            text = text.replace(marker, "")
        return self._words("reasoning_content" if field.name in REASONING else "content", text)

    def _take_close(self, field: Any, value: Any) -> list[Piece]:
        is_call = field.name == "tool_calls"
        closing = field.close_re and field.close_re.match(self._text, self._read)
        if closing:
            self._read = closing.end()
        elif is_call and field.close_re and field.content not in SELF_CLOSING:
            raise ValueError("The call was cut short.")
        calls = list(map(self._call, functions_in(value))) if is_call else []
        self._sent = self._read
        if calls and self.may_end_early:
            self.is_done = True
            return calls[0]
        return [piece for call in calls for piece in call]

    def _words(self, kind: Kind, text: str) -> list[Piece]:
        """Whitespace that only parts one region from another is dropped. A plain answer keeps all of its own."""
        if kind in self._spaces or (kind == "content" and self._ends_in_content):
            text = self._spaces.get(kind, "") + text
        elif text.strip():
            text = text.lstrip()
        else:
            return []
        words = text.rstrip()
        self._spaces[kind] = text[len(words) :]
        if words:
            self._ends_in_content = kind == "content"
        return [Piece(kind, words)]

    def _call(self, call: Any) -> list[Piece]:
        """Raises unless it is a sound call of an offered function."""
        if call["name"] not in self.functions:
            raise LookupError("No such function was offered.")
        arguments = _with_python_values(_arguments_of(call), self._types[call["name"]])
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        return [Piece("name", call["name"]), Piece("arguments", text)]


class Reader:
    """Takes an answer token by token. With no parser, as for a raw completion, all of it is content."""

    def __init__(
        self,
        tokenizer: Any,
        special: Mapping[int, str],
        stops: StopStrings,
        parser: ReplyParser | None = None,
        markers: Set[int] = frozenset(),
        before: Sequence[int] = (),
    ) -> None:
        """Of the `special` tokens, the parser sees only the `markers`."""
        self.parser = parser
        self.stops = stops
        self.markers = markers
        self.detokenizer = Detokenizer(tokenizer, special.keys() - markers, before)
        self.reasoning_tokens = 0
        spelled = "\0".join(stops.stops)
        self._in_stops = {token: text for token, text in special.items() if text in spelled}
        if parser:
            parser.markers = [special[token] for token in markers]

    @property
    def is_cut(self) -> bool:
        return bool(self.stops.has_stopped or (self.parser and self.parser.is_done))

    def add(self, token: int) -> list[Piece]:
        pieces = self._sort(self._release(token))
        if self.parser and self.parser.is_reasoning:
            self.reasoning_tokens += 1
        return pieces

    def end(self) -> list[Piece]:
        rest = "" if self.is_cut else self.stops.add(self.detokenizer.rest()) + self.stops.rest()
        return self._sort(rest) + (self.parser.end() if self.parser else [])

    def _release(self, token: int) -> str:
        text = self.detokenizer.add(token)
        if token in self._in_stops and token not in self.markers:
            return self.stops.add(self._in_stops[token], is_shown=False)
        if token in self.markers and token not in self._in_stops:  # or the stop string "end" would match in <|end|>
            return self.stops.rest() + text
        return self.stops.add(text)

    def _sort(self, text: str) -> list[Piece]:
        return self.parser.add(text) if self.parser else [Piece("content", text)]
