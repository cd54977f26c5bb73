"""Writes llguidance's grammars: for an answer in JSON, and for tool calls in the model's own format."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

import llguidance
from llguidance import LLMatcher

from selfspec.chat.families import GEMMA_QUOTE, Family, in_gemma
from selfspec.chat.reasoning import Reasoning
from selfspec.chat.schemas import Schema, choices
from selfspec.server.errors import ApiError
from selfspec.server.protocols.tools import Function
from selfspec.server.vocabulary import GrammarVocabulary

MAX_SCHEMA_CHARACTERS = 100_000
STACK_BYTES = 256 << 20  # llguidance compiles by recursion, and a long chain of $refs would overflow a usual stack
SPACE = r"/[ \n]{1,2}/?"  # where whitespace is free, a small model may write nothing else
ANY_TEXT = "/(?s:.*)/"
MEMBER_BITS = 64  # llguidance can track this many members of an object, in any order
LOOSE_PATTERN = re.compile(r"(?<!\\)\.|\[\^|\\[DSWs]|\A[^^]|[^$]\Z")  # one that may let a control character through
DATE = r"\d{4}-\d\d-\d\d"
TIME = r"\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)"
STRING_FORMATS = {
    "date": DATE,
    "time": TIME,
    "date-time": f"{DATE}T{TIME}",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": r"[^@\s]+@[^@\s]+",
}
# Qwen's template writes Python's words.
XML_WORDS = {"boolean": ["true", "false", "True", "False"], "null": ["null", "None"]}


def check_size(schemas: Sequence[Schema], param: str) -> None:
    size = sum(len(json.dumps(schema, ensure_ascii=False)) for schema in schemas)
    if size > MAX_SCHEMA_CHARACTERS:
        raise ApiError(f"{param}: {size} characters of schema exceed the limit of {MAX_SCHEMA_CHARACTERS}.", param)


def unenforceable(param: str, cause: str) -> ApiError:
    cause = " ".join(cause.split("<state>")[0].split())[:300]
    return ApiError(f"{param}: the schema cannot be enforced ({cause}).", param)


class Grammar:
    """Writes one grammar, in Lark's syntax. A method adds the rules for a part, and returns the part."""

    def __init__(self, vocabulary: GrammarVocabulary, family: Family) -> None:
        self.vocabulary = vocabulary
        self.family = family
        self._rules: list[str] = []
        self._values: dict[tuple[int, str], str] = {}  # the rule for each schema met so far, which may hold itself
        self._is_lenient = False  # whether the schema at hand may have keywords that are passed over

    def source(self, start: str) -> str:
        return LLMatcher.grammar_from_lark("\n".join([f"start: {start}", *self._rules]))

    def text(self, text: str) -> str:
        special = self.vocabulary.special
        pieces = self.vocabulary.split(text)
        return " ".join(f"<[{special[piece]}]>" if piece in special else _quoted(piece) for piece in pieces)

    def or_reasoning(self, answer: str, reasoning: Reasoning) -> str:
        return f"{answer} | {self.text(reasoning.open)}"

    def after_reasoning(self, answer: str, reasoning: Reasoning) -> str:
        return f"{self.text(reasoning.resume) or SPACE} {answer}"

    def answer(self, schema: Schema, is_strict: bool) -> str:
        """The JSON stands on one line."""
        self._is_lenient = not is_strict
        return f"{self.text(self.family.answer)} {self._json(schema, ', ', ': ')}"

    def calls(self, functions: Sequence[Function], several: bool) -> str:
        family = self.family
        call = self._rule(" | ".join(self._call(function) for function in functions))
        more = f"({self._layout(family.between)} {call})*" if several and family.between is not None else ""
        lead = f"{self.text(family.lead)}?" if family.lead in self.vocabulary.special else ""
        return self._rule(f"{lead} {self._layout(family.before)} {call} {more} {self._layout(family.after)}")

    def _rule(self, body: str, name: str | None = None) -> str:
        name = name or f"rule_{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
        return name

    def _lexeme(self, body: str) -> str:
        return self._rule(body, f"TEXT_{len(self._rules)}")

    def _layout(self, layout: str, **parts: str) -> str:
        parts |= {"\n": SPACE, "\t": SPACE, "CODE": "/[a-zA-Z0-9]{9}/", "WORD": "/[a-zA-Z0-9_]{1,32}/"}
        return " ".join(parts.get(piece) or self.text(piece) for piece in re.split(f"({'|'.join(parts)})", layout))

    def _call(self, function: Function) -> str:
        root = function.parameters | {"type": "object"}
        self._is_lenient = not function.strict
        if self.family.arguments == "json":
            arguments = self._json(root, ", ?", ": ?")
        else:
            as_json = LLMatcher.grammar_from_json_schema(root, overrides={"lenient": self._is_lenient})
            if fault := LLMatcher.validate_grammar(as_json):
                raise unenforceable("tools", fault)
            try:
                arguments = self._any_of(self._members(whole, root) for whole in choices(root, root))
            except (LookupError, RecursionError, ValueError) as error:
                raise unenforceable("tools", str(error)) from None
            if self.family.arguments == "gemma":
                arguments = f'"{{" {arguments} "}}"'
        parts = {"NAME": _quoted(function.name), "ARGUMENTS": arguments}
        return self._any_of(self._layout(layout, **parts) for layout in self.family.layouts)

    def _any_of(self, parts: Iterable[str]) -> str:
        return self._rule(" | ".join(parts))

    def _json(self, schema: Schema, comma: str, colon: str) -> str:
        options: dict[str, Any] = {"whitespace_flexible": False, "item_separator": comma, "key_separator": colon}
        options["lenient"] = self._is_lenient
        # Models spell José as Jos\u00e9. Where llguidance takes \u00 but only control characters after it, as under a
        # pattern, the model would be trapped. There it gets no \u at all, and writes the letter itself.
        options["json_allow_general_unicode_escapes"] = True
        if any(map(LOOSE_PATTERN.search, _patterns(schema))):
            options["json_allowed_escapes"] = 'nrbtf\\"'
        return self._rule(f"%json {json.dumps(schema | {'x-guidance': options})}")

    def _members(self, schema: Schema, root: Schema) -> str:
        """Allows each of an object's members once at most, in any order, since a chat template may sort them."""
        unknown = schema.keys() & {"patternProperties", "minProperties", "maxProperties"}
        if unknown and not self._is_lenient:
            raise ValueError(f"this model's calls cannot be held to {min(unknown)}")
        properties = schema.get("properties", {})
        others = schema.get("additionalProperties", True)
        required = list(dict.fromkeys(schema.get("required", ())))
        if len(required) > MEMBER_BITS:
            raise ValueError(f"this model's calls cannot be held to more than {MEMBER_BITS} required properties")
        names = [name for name in dict.fromkeys([*required, *properties]) if properties.get(name) is not False]
        members = [self._member(self._key(name), properties.get(name, others), root) for name in names]
        repeatable = members[MEMBER_BITS:]
        if others is not False:
            unlisted = "".join(f" & ~{_quoted(name)}" for name in properties)
            repeatable.append(self._member(self._lexeme(rf"/\w+/{unlisted}"), others, root))
        comma = "" if self.family.arguments == "tagged" else '"," " "?'
        rest = f"rest_{len(self._rules)}"
        firsts = [f"{member} {rest}::{1 << bit:#x}" for bit, member in enumerate(members[:MEMBER_BITS])]
        firsts += [f"{member} {rest}::0x0" for member in repeatable]
        nexts = [
            f"{comma} {member} {rest}::set_bit({bit}) %if bit_clear({bit})"
            for bit, member in enumerate(members[:MEMBER_BITS])
        ]
        nexts += [f"{comma} {member} {rest}::_" for member in repeatable]
        if not firsts:
            return '""'
        end = f'"" %if is_ones([0:{len(required)}])' if required else '""'
        self._rule(" | ".join([end, *nexts]), f"{rest}::_")
        return self._any_of(firsts if required else [*firsts, '""'])

    def _key(self, name: str) -> str:
        is_bare = self.family.arguments != "gemma" or re.fullmatch(r"\w+", name)
        return _quoted(name) if is_bare else self.text(in_gemma(name))

    def _member(self, key: str, schema: Any, root: Schema) -> str:
        if self.family.arguments == "gemma":
            return self._rule(f'{key} ":" {self._gemma_value(schema, root)}')
        if self.family.arguments == "python":
            values = (self._json_within(choice, root) for choice in choices(schema, root))
            return self._rule(f'{key} "=" {self._any_of(values)}')
        opening, _, closing = self.family.member.partition("VALUE")
        value = self._any_of(self._tagged_value(choice, root, closing) for choice in choices(schema, root))
        space = opening[len(opening.rstrip()) :]  # which must be exact, since a value may begin with whitespace
        return self._rule(f"{self._layout(opening.rstrip(), KEY=key)} {self.text(space)} {value} {SPACE}")

    def _tagged_value(self, schema: Schema, root: Schema, closing: str) -> str:
        """The value includes its closing tag, which is all that ends a bare string."""
        kind = schema.get("type", "string")
        if kind == "string":
            return self._tagged_string(schema, closing)
        if kind in XML_WORDS:
            words = [word for word in XML_WORDS[kind] if word.lower() == str(schema.get("const", word)).lower()]
            return f"({' | '.join(map(_quoted, words))}) {self.text(closing)}"
        return f"{self._json_within(schema, root)} {self.text(closing)}"

    def _tagged_string(self, schema: Schema, closing: str) -> str:
        after_arguments = self.family.layouts[0].partition("ARGUMENTS")[2].split()[0]
        letters = _string(schema, [closing.strip(), after_arguments])
        first, *rest = self.vocabulary.split(closing)
        if first not in self.vocabulary.special:  # the lexer is greedy, so it must see the end within the lexeme
            return f"{self._lexeme(f'({letters}) {_quoted(first)}')} {self.text(''.join(rest))}"
        return f"{self._letters(schema, letters)} {self.text(closing)}"

    def _letters(self, schema: Schema, letters: str) -> str:
        """Writes a string that a special token ends. A lexeme of its own must not be empty."""
        lexeme = self._lexeme(f"({letters}) & /(?s:.+)/")
        has_form = "pattern" in schema or "format" in schema
        needs_letters = has_form or schema.get("minLength") or schema.get("const")
        return lexeme if needs_letters else f"{lexeme}?"

    def _json_within(self, schema: Schema, root: Schema) -> str:
        """References lead from the root, so it comes along, and they are bent to it."""
        moved = json.dumps(schema | {"$defs": {"root": root}}).replace('"$ref": "#', '"$ref": "#/$defs/root')
        return self._json(json.loads(moved), ", ?", ": ?")

    def _gemma_value(self, schema: Any, root: Schema) -> str:
        key = (id(root), json.dumps(schema))
        if key not in self._values:
            name = f"value_{len(self._values)}"
            self._values[key] = name
            self._rule(" | ".join(self._gemma_choice(choice, root) for choice in choices(schema, root)), name)
        return self._values[key]

    def _gemma_choice(self, schema: Schema, root: Schema) -> str:
        if "const" in schema:
            return self.text(in_gemma(schema["const"]))
        kind = schema.get("type")
        if kind is None:
            kinds = ["string", "number", "boolean", "null", "array", "object"]
            return self._gemma_value(schema | {"type": kinds}, root)
        if kind == "string":
            quote = self.text(GEMMA_QUOTE)
            body = _string(schema, [GEMMA_QUOTE, "<tool_call|>"])
            if GEMMA_QUOTE not in self.vocabulary.special:
                return self._lexeme(f"{quote} ({body}) {quote}")
            return f"{quote} {self._letters(schema, body)} {quote}"
        if kind == "object":
            return f'"{{" {self._members(schema, root)} "}}"'
        if kind == "array":
            return f'"[" {self._gemma_items(schema, root)} "]"'
        return self._json({key: value for key, value in schema.items() if key != "$defs"}, ",", ":")

    def _gemma_items(self, schema: Schema, root: Schema) -> str:
        comma = ' "," " "? '
        leading = [self._gemma_value(part, root) for part in schema.get("prefixItems", ())]
        least = schema.get("minItems", 0)
        most = schema.get("maxItems")
        if schema.get("items") is False or (most is not None and most <= len(leading)):
            return comma.join(leading[:most])
        item = self._gemma_value(schema.get("items", True), root)
        leading = leading or [item]
        least_more = max(least - len(leading), 0)
        most_more = "" if most is None else most - len(leading)
        more = "" if most_more == 0 else f"({comma}{item}){{{least_more},{most_more}}}"
        items = f"({comma.join(leading)} {more})"
        return items if least else f"{items}?"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _string(schema: Schema, closers: Sequence[str]) -> str:
    """Returns a lexeme for the letters of a string that has no escapes, and so cannot hold what would close it."""
    if "const" in schema:
        return _quoted(schema["const"])
    parts = [f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"]
    parts += [f"~({ANY_TEXT} {_quoted(closer)} {ANY_TEXT})" for closer in closers]
    if pattern := STRING_FORMATS.get(schema.get("format", "")):
        parts.append(f"/{llguidance.regex_to_lark(pattern)}/")
    if pattern := schema.get("pattern"):
        before = "" if pattern.startswith("^") else ANY_TEXT
        after = "" if pattern.endswith("$") else ANY_TEXT
        unanchored = pattern.removeprefix("^").removesuffix("$")
        parts.append(f"({before} /{llguidance.regex_to_lark(unanchored, 'dw')}/ {after})")
    return " & ".join(parts)


def _patterns(schema: Any) -> Iterable[str]:
    if isinstance(schema, dict):
        if isinstance(schema.get("pattern"), str):
            yield schema["pattern"]
        for part in schema.values():
            yield from _patterns(part)
    elif isinstance(schema, list):
        for part in schema:
            yield from _patterns(part)
