"""Every command writes a chat for a model, knows where its turn ends, and reads its reply through this class."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from selfspec.chat import fitting
from selfspec.chat.ending import Ending
from selfspec.chat.families import HERMES, Family, Template
from selfspec.chat.learning import find_family
from selfspec.chat.probes import SWITCHES, Habits, Prober
from selfspec.chat.reading import Reader, ReplyParser, StopStrings, response_template
from selfspec.chat.reasoning import THINK, ReasoningBudget, find_reasoning
from selfspec.chat.rendering import (
    Chat,
    Guard,
    Message,
    Refused,
    decode,
    encode_marked,
    has_template,
    special_tokens,
)
from selfspec.chat.schemas import Schema

LEVELS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}  # gpt-oss knows three
# Whatever the model's generation config says, a turn is one answer, which can be streamed.
ONE_ANSWER = {"num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": False, "max_length": None}


class Dropped(Refused):
    """The template passes over a message without a word, in whatever form it is given."""

    def __init__(self, index: int, role: str) -> None:
        super().__init__(f"The model's chat template drops a {role} message. Move its text into another message.")
        self.index = index


class ChatTemplate:
    """Holds a tokenizer's chat template, with all that a few probe conversations tell about it."""

    def __init__(self, tokenizer: Any, named_ends: Iterable[int] = (), vocabulary_size: int | None = None) -> None:
        """`named_ends` are those of the model's files. `vocabulary_size` is the model's, not the tokenizer's."""
        self.tokenizer = tokenizer
        self.vocabulary_size = vocabulary_size or len(tokenizer)
        self.is_chat = has_template(tokenizer)
        prober = Prober(tokenizer)
        self._dialect = prober.dialect
        self.habits = prober.habits()
        self.switches = [name for name in SWITCHES if prober.heeds(name, True, False)]
        self.takes_effort = prober.heeds("reasoning_effort", "low", "high")
        found = find_reasoning(prober)
        self.reasoning = found or THINK
        self.reasons = found is not None  # whether its files speak of reasoning

        ending = Ending.of(prober, self.reasoning)
        family = find_family(prober, self.habits, self.reasoning, ending)
        self._own: Template | None = getattr(tokenizer, "response_template", None)
        self.knows_calls = family is not None
        self.family = _framed(family or HERMES, ending)
        # With its own response template a model calls in its own way, for which we have no grammar.
        self.has_grammar = self.knows_calls or "tool_calls" not in (self._own or {}).get("fields", ())
        if not self.knows_calls and self.has_grammar:  # so it is asked to call in a way that we can read
            self.habits = replace(self.habits, shows_tools=False, shows_calls=False, shows_results=False)

        added = tokenizer.added_tokens_encoder
        tokens = [*named_ends, *(added[end] for end in (*ending.ends, *self.family.ends) if end in added)]
        self.ends = [token for token in dict.fromkeys(tokens) if token < self.vocabulary_size]
        self.spelled_ends = [end for end in ending.ends if end not in added]
        # No reader sees any of these.
        self.special = {token: decode(tokenizer, [token]) for token in self.ends} | special_tokens(tokenizer)
        markup = (self.family.write([fitting.EXAMPLE]), fitting.RESULT, self.reasoning.open, self.reasoning.close)
        self._guard = Guard(tokenizer, "\0".join(markup))

    @classmethod
    def of(cls, model: Any, tokenizer: Any, named_ends: Iterable[int]) -> "ChatTemplate":
        return cls(tokenizer, named_ends, model.config.get_text_config(decoder=True).vocab_size)

    def render(
        self, messages: Sequence[Message], tools: Sequence[Message] = (), variables: Message | None = None
    ) -> Chat:
        """Raises `Refused` rather than lose a message. `variables` are the template's, such as `enable_thinking`."""
        messages, tools, variables = self._guard.mark([messages, tools, variables or {}])
        habits = self.habits
        text = self._apply(messages, tools, variables, habits)
        # What a template shows may also depend on the conversation, or on the words of a system message.
        if not all(_shows(text, tool.get("function", tool).get("name") or "") for tool in tools):
            habits = replace(habits, shows_tools=False)
            text = self._apply(messages, tools, variables, habits)
        if self._first_dropped(text, messages, tools, variables, habits) is not None:
            habits = replace(habits, shows_system=False)
            text = self._apply(messages, tools, variables, habits)
            index = self._first_dropped(text, messages, tools, variables, habits)
            if index is not None:
                raise Dropped(index, messages[index]["role"])
        return Chat(self.tokenizer, text)

    def encode(self, chat: Chat) -> list[int]:
        """Returns its tokens, and refuses any that the model has no embedding for."""
        tokens = chat.tokens()
        if not tokens:
            raise Refused("The prompt is empty. Give some text.")
        if max(tokens) >= self.vocabulary_size:
            spelled = decode(self.tokenizer, [max(tokens)])
            raise Refused(f"The prompt holds {spelled!r}, a token that the model has no embedding for. Remove it.")
        return tokens

    def encode_reply(self, chat: Chat, reply: Message) -> list[int]:
        """Returns the tokens with which the model would have given that reply to the chat."""
        if not self.is_chat:
            return encode_marked(self.tokenizer, f" {reply['content']}")
        reasoning = self.reasoning
        thoughts = reply.get("reasoning_content") or ""
        words = reply["content"]
        if not thoughts and words.startswith(reasoning.open) and reasoning.close in words:
            thoughts, _, words = words.removeprefix(reasoning.open).partition(reasoning.close)
        text = ""
        if reasoning.is_opened_by(chat.text):
            text = self._guard.mark(thoughts.strip()) + reasoning.closing + reasoning.resume
        elif thoughts.strip():
            text = reasoning.opening + self._guard.mark(thoughts.strip()) + reasoning.closing + reasoning.resume
        text += self.family.answer + self._guard.mark(words.strip())
        if calls := reply.get("tool_calls"):
            text += "\n" + self.family.write(self._guard.mark([call["function"] for call in calls]))
        return encode_marked(self.tokenizer, text)

    def variables_for(self, effort: str | None) -> dict[str, Any]:
        """Returns OpenAI's `reasoning_effort` in the template's own terms."""
        if effort is None:
            return {}
        variables: dict[str, Any] = dict.fromkeys(self.switches, effort != "none")
        if self.takes_effort:
            variables["reasoning_effort"] = LEVELS.get(effort, effort)
        return variables

    @property
    def can_reason(self) -> bool:
        return bool(self.switches or self.takes_effort or self.reasons)

    def budget(self, prompt: str, effort: str | None, tokens: int | None = None) -> ReasoningBudget | None:
        """Where the template has no switch to turn reasoning off, the reasoning gets no tokens."""
        speaks_of_reasoning = self.takes_effort or self.reasoning.open in str(self.tokenizer.chat_template)
        if effort == "none" and speaks_of_reasoning and not self.switches:
            tokens = 0
        if tokens is None or not self.reasons:
            return None
        return ReasoningBudget(tokens, self.tokenizer, self.reasoning, prompt)

    def arguments(self) -> dict[str, Any]:
        """Returns the arguments with which `generate` writes one turn."""
        # It needs the tokenizer for any stop strings in the generation config.
        return ONE_ANSWER | {"eos_token_id": self.ends or None, "tokenizer": self.tokenizer}

    def spells_end(self, written: Sequence[int]) -> bool:
        """Tells whether an answer has just ended its turn in words."""
        return any(end in decode(self.tokenizer, written[-len(end.encode()) :]) for end in self.spelled_ends)

    def reader(
        self,
        prompt: str,
        functions: Mapping[str, Schema] | None = None,
        *,
        several: bool = True,
        stops: Sequence[str] = (),
        is_forced: bool = False,
        ignores_ends: bool = False,
        before: Sequence[int] = (),
    ) -> Reader:
        """Returns a reader for the reply to a prompt, which may call the `functions`.

        `is_forced` says that a grammar of ours writes the whole answer. `before` is the text that the reply continues.
        """
        template = self._response_template(bool(functions), is_forced)
        spelled = json.dumps(template, ensure_ascii=False).replace("\\", "")
        markers = {token for token, text in self.special.items() if text in spelled and token not in self.ends}
        parser = ReplyParser(template, prompt, functions or {}, several)
        stop_strings = StopStrings(stops, () if ignores_ends else self.spelled_ends)
        return Reader(self.tokenizer, self.special, stop_strings, parser, markers, before)

    def _response_template(self, has_calls: bool, is_forced: bool) -> Template:
        """The tokenizer's own comes first, unless the calls are in a form that we have asked for."""
        own = self._own
        if not own or is_forced or (has_calls and not (self.habits.shows_tools and "tool_calls" in own["fields"])):
            return response_template(self.family, self.reasoning, has_calls)
        fields = {name: field for name, field in own["fields"].items() if has_calls or name != "tool_calls"}
        return own | {"fields": fields}

    def _apply(self, messages: Sequence[Message], tools: Sequence[Message], variables: Message, habits: Habits) -> str:
        turns, offered = fitting.fit(messages, tools, habits, self.family)
        return self._guard.restore(self._dialect.apply(self.tokenizer, turns, offered, **variables))

    def _first_dropped(
        self, text: str, messages: Sequence[Message], tools: Sequence[Message], variables: Message, habits: Habits
    ) -> int | None:
        """The assistant's own words do not count, since templates cut its reasoning on purpose."""
        doubted = [
            index
            for index, message in enumerate(messages)
            if message["role"] != "assistant" and not _shows(text, message["content"].strip())
        ]
        if not doubted:
            return None
        # The template may only have rewritten them, as SmolLM3's does with /no_think. It leaves a plain label alone.
        labelled = list(messages)
        for index in doubted:
            labelled[index] = {**messages[index], "content": _label(index)}
        text = self._apply(labelled, tools, variables, habits)
        return next((index for index in doubted if _label(index) not in text), None)


def _label(index: int) -> str:
    return f"Label{index}OfAMessage"


def _shows(text: str, part: str) -> bool:
    return part in text or json.dumps(part, ensure_ascii=False)[1:-1] in text


def _framed(family: Family, ending: Ending) -> Family:
    """Returns the family with the markup that this template puts around an answer."""
    if family.answer or not ending.frames:
        return family
    headers = "|".join(filter(None, [family.headers, *ending.frames]))
    return replace(family, headers=headers, answer=ending.header)
