"""Describes the ways in which models write a tool call.

A family is data. transformers' response parser reads a reply by it, and the server writes a grammar from it. Those
below hold what no chat template tells, such as the other spellings that their models use. Any other family is learned
from the template, by `learning.py`.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

Template = dict[str, Any]  # a response template, or one of its fields


@dataclass(frozen=True)
class Family:
    """In its layouts, a line break or a tab stands for any short whitespace, and a tab is written as none."""

    calls: Template  # the field that reads them
    layouts: tuple[str, ...]  # of a call, the chat template's own first. CODE is an id, and WORD is any word.
    arguments: Literal["json", "tagged", "gemma", "python"] = "json"
    member: str = ""  # the layout of one tagged argument
    before: str = ""  # all the calls
    between: str | None = "\n"  # None where a reply holds one call at most
    after: str = ""
    is_closed: bool = False  # whether a marker closes each call, so that prose may follow it
    trigger: str | None = None  # the marker that begins the calls, and nothing else
    naming: str = ""  # with no trigger, the pattern of a call's start, which captures its name
    lead: str = ""  # a marker that may come before the calls
    headers: str | None = None  # a pattern for what frames the content
    answer: str = ""  # what comes before the content
    ends: tuple[str, ...] = ()  # of a turn

    def write(self, functions: Sequence[Mapping[str, Any]]) -> str:
        """Returns calls as the model would write them. Each function has a name and arguments."""
        calls = [
            _filled(self.layouts[0], NAME=function["name"], ARGUMENTS=self._arguments(function["arguments"]))
            for function in functions
        ]
        return _filled(self.before) + _filled(self.between or "").join(calls) + _filled(self.after)

    def start(self, name: str) -> str:
        """Returns what comes before the arguments of a first call."""
        return _filled(self.before + self.layouts[0].partition("ARGUMENTS")[0], NAME=name).rstrip()

    def _arguments(self, arguments: Mapping[str, Any]) -> str:
        if self.arguments == "json":
            return as_json(arguments)
        if self.arguments == "gemma":
            return in_gemma(dict(arguments))
        if self.arguments == "python":
            return ", ".join(f"{key}={as_json(value)}" for key, value in arguments.items())
        texts = {key: value if isinstance(value, str) else as_json(value) for key, value in arguments.items()}
        return "".join(_filled(self.member, KEY=key, VALUE=text) + "\n" for key, text in texts.items())


def _filled(layout: str, **parts: str) -> str:
    parts |= {"\t": "", "WORD": "0"}
    return re.sub("|".join(parts), lambda found: parts[found[0]], layout)


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def in_gemma(value: Any) -> str:
    if isinstance(value, str):
        return GEMMA_QUOTE + value + GEMMA_QUOTE
    if isinstance(value, list):
        return "[" + ",".join(map(in_gemma, value)) + "]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{in_gemma(key)}:{in_gemma(item)}" for key, item in value.items()) + "}"
    return json.dumps(value)


def functions_in(value: Any) -> list[Any]:
    """A parsed region holds a call or a list of them, with or without OpenAI's wrapper."""
    calls = value if isinstance(value, list) else [value]
    return [call.get("function", call) if isinstance(call, dict) else call for call in calls]


def _outside_strings(opening: str, closing: str) -> str:
    """A pattern for `closing`, unless it lies in a JSON string that began after `opening`."""
    return rf'{closing}(?<={opening}(?:[^"\\]|"(?:\\.|[^"\\])*")*)'


NAME = r"(?P<name>[\w.-]+)"
NAMED = {"transform": {"function": {"name": "{name}", "arguments": "{content}"}}}
CALL = '{"name": "NAME", "arguments": ARGUMENTS}'

HERMES = Family(  # Qwen 2 to 3, Granite 4, SmolLM3, and any model whose template knows no tools
    {"open": "<tool_call>", "close_pattern": _outside_strings("<tool_call>", "</tool_call>")},
    (f"<tool_call>\n{CALL}\n</tool_call>",),
    is_closed=True,
    trigger="<tool_call>",
)
QWEN_XML = Family(  # Qwen 3.5, Qwen3-Coder
    {
        "open_pattern": rf"<tool_call>\s*<function={NAME}>",
        "close_pattern": r"</function>\s*(?:</tool_call>|\Z)",
        "content": "xml-inline",
        "content_args": {
            "tag_pattern": r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?(?:</parameter>\s*(?=<parameter=|\Z)|\Z)"
        },
        **NAMED,
    },
    ("<tool_call>\n<function=NAME>\nARGUMENTS</function>\n</tool_call>",),
    arguments="tagged",
    member="<parameter=KEY>\nVALUE\n</parameter>",
    is_closed=True,
    trigger="<tool_call>",
)
LLAMA_KEY = '"(?:parameters|arguments)":'
LLAMA_NAMING = rf'\{{\s*(?:"type":\s*"function",\s*)?"name":\s*"{NAME}",\s*{LLAMA_KEY}'
LLAMA = Family(
    {
        "open_pattern": rf"{LLAMA_NAMING}\s*(?=\{{)",
        "close_pattern": _outside_strings(LLAMA_KEY, r"\}\s*(?:;|(?=\{)|\Z)"),
        **NAMED,
    },
    ('{"name": "NAME", "parameters":\tARGUMENTS}', '{"type": "function", "name": "NAME", "parameters":\tARGUMENTS}'),
    between=";\t",
    naming=LLAMA_NAMING,
    lead="<|python_tag|>",
    ends=("<|eom_id|>",),
)
MISTRAL = Family(
    {
        "open_pattern": rf"\[TOOL_CALLS\]\s*{NAME}(?:\[CALL_ID\]\w+)?\[ARGS\]",
        "close_pattern": r"(?=\[TOOL_CALLS\])",
        **NAMED,
    },
    ("[TOOL_CALLS]NAME[ARGS]ARGUMENTS", "[TOOL_CALLS]NAME[CALL_ID]CODE[ARGS]ARGUMENTS"),
    between="",
    trigger="[TOOL_CALLS]",
)
MISTRAL_LIST = Family(  # up to Mistral Small 3.1
    {"open": "[TOOL_CALLS]"},
    (CALL, CALL.removesuffix("}") + ', "id": "CODE"}'),
    before="[TOOL_CALLS]\t[",
    between=",\t",
    after="]",
    trigger="[TOOL_CALLS]",
)
GRANITE_3 = Family(
    {"open": "<|tool_call|>"},
    (CALL,),
    before="<|tool_call|>\t[",
    between=",\t",
    after="]",
    trigger="<|tool_call|>",
    headers="</?response>",
)
GEMMA_QUOTE = '<|"|>'
GEMMA = Family(
    {
        "open_pattern": rf"<\|tool_call>call:{NAME}(?=\{{)",
        "close": "<tool_call|>",
        "content_args": {"unquoted_keys": True, "string_delims": [[GEMMA_QUOTE, GEMMA_QUOTE]]},
        **NAMED,
    },
    ("<|tool_call>call:NAMEARGUMENTS<tool_call|>",),
    arguments="gemma",
    between="",
    is_closed=True,
    trigger="<|tool_call>",
    ends=("<turn|>", "<|tool_response>"),
)
CHANNEL = r"[^<]*(?:<\|constrain\|>[^<]*)?"
HARMONY_NAMING = rf"(?:<\|channel\|>\w+)? ?to=functions\.{NAME}(?: ?<\|channel\|>)?{CHANNEL}<\|message\|>"
HARMONY = Family(  # gpt-oss
    {
        "open_pattern": HARMONY_NAMING,
        "close": ["<|call|>", "<|end|>"],
        **NAMED,
    },
    (
        " to=functions.NAME<|channel|>commentary json<|message|>ARGUMENTS",
        " to=functions.NAME<|channel|>commentary\t<|constrain|>json<|message|>ARGUMENTS",
        "<|channel|>commentary to=functions.NAME\t<|constrain|>json<|message|>ARGUMENTS",
        "<|channel|>commentary to=functions.NAME json<|message|>ARGUMENTS",
    ),
    between=None,
    naming=HARMONY_NAMING,
    headers=rf"<\|channel\|>{CHANNEL}(?:<\|message\|>|\Z)|<\|end\|>|<\|start\|>assistant",
    answer="<|channel|>final<|message|>",
    ends=("<|call|>", "<|return|>"),
)
LFM = Family(
    {"open": "<|tool_call_start|>", "close": "<|tool_call_end|>", "content": "python-call-list"},
    ("NAME(ARGUMENTS)",),
    arguments="python",
    before="<|tool_call_start|>[",
    between=", ",
    after="]<|tool_call_end|>",
    trigger="<|tool_call_start|>",
)
FAMILIES = (HERMES, QWEN_XML, MISTRAL, MISTRAL_LIST, GRANITE_3, GEMMA, LLAMA, LFM)
