"""How each family of models lays out a reply: its reasoning, its content and its tool calls.

A family is data. transformers' response parser reads a reply by it, and `grammars` writes a grammar from it.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from transformers.utils.chat_parsing import parse_response

from selfspec.chat.rendering import Message, Refused, has_template, render_chat

Template = dict[str, Any]  # a response template, or one of its fields


@dataclass(frozen=True)
class Reasoning:
    open: str
    close: str
    is_first: bool = True  # later in a reply the marker is a word like any other, as in a JSON string
    resume: str = ""  # what the model writes between its reasoning and its answer

    @property
    def field(self) -> Template:
        return {"open_pattern": r"\A\s*" * self.is_first + re.escape(self.open), "close": self.close}


THINK = Reasoning("<think>", "</think>")
ANALYSIS = Reasoning("<|channel|>analysis<|message|>", "<|end|>", is_first=False, resume="<|start|>assistant")
REASONINGS = {  # by a marker in the chat template or the vocabulary
    "<|channel|>": ANALYSIS,
    "<|channel>": Reasoning("<|channel>thought", "<channel|>", is_first=False),
    "[THINK]": Reasoning("[THINK]", "[/THINK]"),
    "<think>": THINK,
}


@dataclass(frozen=True)
class Family:
    calls: Template  # the field that reads them
    # How a call is written, the chat template's own way first. A line break stands for any short whitespace.
    layouts: tuple[str, ...]
    arguments: Literal["json", "xml", "gemma"] = "json"
    before: str = ""  # all the calls
    between: str | None = "\n"  # None where a reply holds one call at most
    after: str = ""
    is_closed: bool = False  # whether a marker closes each call, so that prose may follow it
    trigger: str | None = None  # the marker that begins a call; with none, a call has begun once its name is read
    lead: str = ""  # a marker that may come before the calls
    headers: str | None = None  # a pattern for what frames the content
    answer: str = ""  # what comes before the content
    ends: tuple[str, ...] = ()  # of a turn
    shows_one_call: bool = False  # in each of the assistant's messages, says its chat template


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
    arguments="xml",
    is_closed=True,
    trigger="<tool_call>",
)
LLAMA_KEY = '"(?:parameters|arguments)":'
LLAMA = Family(
    {
        "open_pattern": rf'\{{\s*(?:"type":\s*"function",\s*)?"name":\s*"{NAME}",\s*{LLAMA_KEY}\s*(?=\{{)',
        "close_pattern": _outside_strings(LLAMA_KEY, r"\}\s*(?:;|(?=\{)|\Z)"),
        **NAMED,
    },
    ('{"name": "NAME", "parameters":\nARGUMENTS}', '{"type": "function", "name": "NAME", "parameters":\nARGUMENTS}'),
    between=";\n",
    lead="<|python_tag|>",
    ends=("<|eom_id|>",),
    shows_one_call=True,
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
    before="[TOOL_CALLS]\n[",
    between=",\n",
    after="]",
    trigger="[TOOL_CALLS]",
)
GRANITE_3 = Family(
    {"open": "<|tool_call|>"},
    (CALL,),
    before="<|tool_call|>\n[",
    between=",\n",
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
HARMONY = Family(  # gpt-oss
    {
        "open_pattern": rf"(?:<\|channel\|>\w+)? ?to=functions\.{NAME}(?: ?<\|channel\|>)?{CHANNEL}<\|message\|>",
        "close": ["<|call|>", "<|end|>"],
        **NAMED,
    },
    (
        " to=functions.NAME<|channel|>commentary json<|message|>ARGUMENTS",
        " to=functions.NAME<|channel|>commentary\n<|constrain|>json<|message|>ARGUMENTS",
        "<|channel|>commentary to=functions.NAME\n<|constrain|>json<|message|>ARGUMENTS",
        "<|channel|>commentary to=functions.NAME json<|message|>ARGUMENTS",
    ),
    between=None,
    headers=rf"<\|channel\|>{CHANNEL}(?:<\|message\|>|\Z)|<\|end\|>|<\|start\|>assistant",
    answer="<|channel|>final<|message|>",
    ends=("<|call|>", "<|return|>"),
    shows_one_call=True,
)
FAMILIES = (HERMES, QWEN_XML, MISTRAL, MISTRAL_LIST, GRANITE_3, GEMMA, LLAMA)

QUESTION, ANSWER = "What is the tide?", "It is high"
PROBE = {"name": "find_tide", "arguments": {"port": "Brest"}}
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "A port."}}}
TOOL = {"type": "function", "function": {"name": "find_tide", "description": "Finds it.", "parameters": PARAMETERS}}
INSTRUCTION = """You can call these functions:
<tools>
{}
</tools>
To call one, write:
<tool_call>
{{"name": <its name>, "arguments": <a JSON object>}}
</tool_call>"""


@dataclass(frozen=True)
class ReplyFormat:
    """Of one model."""

    family: Family | None  # None if its chat template writes calls in a way that we do not know
    reasoning: Reasoning
    reasons: bool  # whether its files speak of reasoning
    shows_tools: bool  # whether its chat template does
    own: Template | None  # the tokenizer's response template
    ends: tuple[str, ...]  # of a turn

    @classmethod
    def of(cls, tokenizer: Any) -> "ReplyFormat":
        """From what the chat template writes, since a fine-tune may speak another family's format."""
        question: Message = {"role": "user", "content": QUESTION}
        offer = _render(tokenizer, [question], [TOOL])
        places = (str(tokenizer.chat_template), tokenizer.added_tokens_encoder)
        reasoning = next((kind for place in places for marker, kind in REASONINGS.items() if marker in place), None)
        shows_tools = "find_tide" in offer
        family = HARMONY if reasoning is ANALYSIS else _family(tokenizer, offer) if shows_tools else HERMES
        chat = _render(tokenizer, [question, {"role": "assistant", "content": ANSWER}, question])
        closing = chat.partition(ANSWER)[2].lstrip()
        ends = [token for token in special_tokens(tokenizer).values() if closing.startswith(token)]
        ends = [*(() if family is HARMONY else ends), *(family.ends if family else ())]  # its <|end|> ends a message
        own = getattr(tokenizer, "response_template", None)
        return cls(family, reasoning or THINK, reasoning is not None, shows_tools, own, tuple(ends))

    def template(self, has_calls: bool, is_forced: bool) -> Template:
        """`is_forced` says that a grammar of ours writes the whole answer."""
        if self.own and not is_forced and (not has_calls or (self.shows_tools and "tool_calls" in self.own["fields"])):
            fields = {name: field for name, field in self.own["fields"].items() if has_calls or name != "tool_calls"}
            return self.own | {"fields": fields}
        return _template(self.family or HERMES, self.reasoning, has_calls)

    def for_template(
        self, messages: Sequence[Message], tools: Sequence[Message]
    ) -> tuple[list[Message], list[Message]]:
        """The messages and the tools, such that the chat template loses none of them."""
        if not self.shows_tools:
            return _spell_out(messages, tools), []
        if self.family and self.family.shows_one_call:
            messages = _one_call_a_turn(messages)
        if self.family is HARMONY:  # which takes reasoning under another name, and not beside content
            messages = [
                {**turn, "thinking": turn["reasoning_content"]}
                if turn.get("reasoning_content") and not turn["content"]
                else turn
                for turn in messages
            ]
        return list(messages), list(tools)


def special_tokens(tokenizer: Any) -> dict[int, str]:
    return {token: entry.content for token, entry in tokenizer.added_tokens_decoder.items() if entry.special}


def functions_in(value: Any) -> list[Any]:
    """Of a parsed region, which holds a call or a list of them, with or without OpenAI's wrapper."""
    calls = value if isinstance(value, list) else [value]
    return [call.get("function", call) if isinstance(call, dict) else call for call in calls]


def _template(family: Family, reasoning: Reasoning, has_calls: bool) -> Template:
    fields = {"reasoning_content": reasoning.field, "content": {}}
    if family.headers:
        fields["content"] = {"close_pattern": family.headers}
    if has_calls:
        fields["tool_calls"] = {"repeats": True, "content": "json"} | family.calls
    # Of the prompt, only the start of reasoning at its very end belongs to the reply.
    opened = rf"{re.escape(reasoning.open)}\s*"
    return {"start_anchor_pattern": rf"(?={opened}\Z)|\Z(?<!{opened})", "fields": fields}


def _render(tokenizer: Any, turns: Sequence[Message], tools: Sequence[Message] = ()) -> str:
    with suppress(Refused):
        return render_chat(tokenizer, turns, tools) if has_template(tokenizer) else ""
    return ""


def _family(tokenizer: Any, offer: str) -> Family | None:
    """Has the chat template write a call, and sees which family reads it back."""
    call = {"id": "a" * 9, "type": "function", "function": PROBE}
    turns: list[Message] = [{"role": "user", "content": QUESTION}]
    turns.append({"role": "assistant", "content": "", "tool_calls": [call]})
    answer = _render(tokenizer, turns, [TOOL]).rpartition(QUESTION)[2]
    if "Brest" not in answer:  # it writes no calls back, but it may tell the model how to begin one
        return next((family for family in FAMILIES if family.trigger and family.trigger in offer), None)
    return next((family for family in FAMILIES if _reads(family, answer)), None)


def _reads(family: Family, answer: str) -> bool:
    """The model's own text would end somewhere before the template's closing tokens."""
    template = _template(family, THINK, has_calls=True)
    for end in range(answer.rindex("Brest"), len(answer) + 1):
        with suppress(ValueError, LookupError):
            (call,) = functions_in(parse_response(answer[:end], template, prefix="")["tool_calls"][0])
            if isinstance(call, dict) and PROBE.items() <= call.items():
                return True
    return False


def _one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """Each call becomes a message of its own, followed by its result."""
    turns: list[Message] = []
    rest = list(messages)
    while rest:
        turn = rest.pop(0)
        if len(calls := turn.get("tool_calls") or ()) < 2:
            turns.append(turn)
            continue
        results = []
        while rest and rest[0]["role"] == "tool":
            results.append(rest.pop(0))
        order = {call.get("id"): place for place, call in enumerate(calls)}
        results.sort(key=lambda result: order.get(result.get("tool_call_id"), len(calls)))
        for place, call in enumerate(calls):
            turns.append({**({"role": "assistant", "content": ""} if place else turn), "tool_calls": [call]})
            turns += results[place : place + 1]
        turns += results[len(calls) :]
    return turns


def _spell_out(messages: Sequence[Message], tools: Sequence[Message]) -> list[Message]:
    """Tools, calls and results as plain text, for a chat template that would drop them."""
    turns: list[dict[str, Any]] = []
    for before, message in zip([None, *messages], messages, strict=False):
        turn = {name: value for name, value in message.items() if name != "tool_calls"}
        calls = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message.get("tool_calls", ())]
        turn["content"] = "\n".join(filter(None, [turn["content"], *calls]))
        if message["role"] == "tool":
            turn = {"role": "user", "content": f"<tool_response>\n{turn['content']}\n</tool_response>"}
            if before and before["role"] == "tool":  # some templates need roles to alternate
                turn["content"] = f"{turns.pop()['content']}\n{turn['content']}"
        turns.append(turn)
    if tools:
        system = [turns.pop(0)["content"]] if turns[0]["role"] == "system" else []
        instruction = INSTRUCTION.format("\n".join(map(_json, tools)))
        turns.insert(0, {"role": "system", "content": "\n\n".join([*system, instruction])})
    return list(turns)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
