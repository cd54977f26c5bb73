"""Asks a chat template, in short conversations, what it shows, what it drops, and how it writes a reply."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from selfspec.chat.rendering import Dialect, Message, Refused

# No template holds these words, so each can be found again in what it writes.
RULE = "Speak as a sailor"
QUESTION = "Whence the tide"
THOUGHT = "The moon pulls"
RESULT = "Nine fathoms"
ANSWER = "It is high"
REMINDER = "Mind the rocks"
FOLLOW_UP = "And the ebb"
FUNCTION = "find_tide"
ARGUMENTS = {"port": "Brest"}
IDS = ("callidone", "callidtwo")  # Mistral's templates take nine letters or digits, and nothing else
PROPERTIES = {
    "port": {"type": "string", "description": "A port."},
    "quay": {"type": "string", "description": "A quay."},
    "depth": {"type": "integer", "description": "A depth."},
    "boat": {"type": "object", "description": "A boat."},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["port"]}
TOOL = {"type": "function", "function": {"name": FUNCTION, "description": "Finds it.", "parameters": PARAMETERS}}
SWITCHES = ("enable_thinking", "thinking")  # the variables with which templates turn reasoning on and off


def turn(role: str, content: str, **fields: Any) -> dict[str, Any]:
    return {"role": role, "content": content, **fields}


@dataclass(frozen=True)
class Habits:
    """These say what a chat template shows by itself. `fitting.py` makes up for the rest."""

    shows_system: bool
    shows_two_systems: bool
    shows_late_system: bool  # in its place
    shows_role_twice: bool  # in a row
    shows_tools: bool
    shows_calls: bool
    shows_two_calls: bool  # in one message
    shows_results: bool
    shows_user_after_result: bool
    needs_short_ids: bool
    takes_thoughts_with_words: bool  # in a message that also has calls


class Prober:
    """A conversation that the template refuses comes back as an empty text."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.dialect = Dialect()
        self._try_dialect("parts", lambda: QUESTION in self.render([turn("user", QUESTION)]))
        self._try_dialect("tool_list", lambda: QUESTION in self.render([turn("user", QUESTION)]))
        self._try_dialect("thoughts", lambda: ANSWER in self.reply(turn("assistant", ANSWER)))
        self._try_dialect("json_arguments", self.shows_calls)

    def _try_dialect(self, trait: str, works: Callable[[], bool]) -> None:
        """Adopts the trait if the template works with it, and not without."""
        if works():
            return
        before = self.dialect
        self.dialect = replace(before, **{trait: True})
        if not works():
            self.dialect = before

    def render(self, messages: Sequence[Message], tools: Sequence[Message] = (), **variables: Any) -> str:
        try:
            return self.dialect.apply(self.tokenizer, messages, tools, **variables)
        except Refused:
            return ""

    def opening(self, **variables: Any) -> str:
        """Returns what the template writes between a question and the model's first token."""
        return self.render([turn("user", QUESTION)], **variables).rpartition(QUESTION)[2]

    def reply(self, message: Message, *following: Message, **variables: Any) -> str:
        """Returns all that the template writes after the question, for a conversation that goes on so."""
        tools = [TOOL] if "tool_calls" in message else []
        text = self.render(
            [turn("user", QUESTION), message, *following], tools, add_generation_prompt=False, **variables
        )
        return text.rpartition(QUESTION)[2]

    def calling(self, *arguments: Message, content: str = "", ids: Sequence[str] = IDS, **fields: Any) -> Message:
        """Returns the assistant's message, with a call for each of the `arguments`."""
        calls = []
        for code, own in zip(ids, arguments, strict=False):
            function = {"name": FUNCTION, "arguments": own}
            calls.append({"id": code, "type": "function", "function": function})
        return turn("assistant", content, tool_calls=calls, **fields)

    def shows_calls(self, ids: Sequence[str] = IDS) -> bool:
        return ARGUMENTS["port"] in self.reply(self.calling(ARGUMENTS, ids=ids))

    def heeds(self, variable: str, one: Any, other: Any) -> bool:
        question = [turn("user", QUESTION)]
        return self.render(question, **{variable: one}) != self.render(question, **{variable: other})

    def habits(self) -> Habits:
        rule = turn("system", RULE)
        reminder = turn("system", REMINDER)
        question = turn("user", QUESTION)
        answer = turn("assistant", ANSWER)
        follow_up = turn("user", FOLLOW_UP)
        # A template that offers no tools is of a model that may never have learned its way of writing calls.
        shows_tools = FUNCTION in self.render([question], [TOOL])
        shows_calls = shows_tools and self.shows_calls()
        call = self.calling(ARGUMENTS) if shows_calls else answer
        result = turn("tool", RESULT, tool_call_id=IDS[0], name=FUNCTION)
        return Habits(
            shows_system=RULE in self.render([rule, question]),
            shows_two_systems=self._shows_in_order(rule, reminder, question),
            shows_late_system=(
                self._shows_in_order(question, reminder, follow_up)
                and self._shows_in_order(rule, question, answer, reminder, follow_up)
            ),
            shows_role_twice=self._shows_in_order(question, follow_up),
            shows_tools=shows_tools,
            shows_calls=shows_calls,
            shows_two_calls=self.reply(self.calling(ARGUMENTS, ARGUMENTS)).count(ARGUMENTS["port"]) > 1,
            shows_results=shows_tools and RESULT in self.render([question, call, result], [TOOL]),
            shows_user_after_result=FOLLOW_UP in self.render([question, call, result, follow_up], [TOOL]),
            needs_short_ids=shows_calls and not self.shows_calls(ids=["call_of-another-server"]),
            takes_thoughts_with_words=bool(
                self.reply(self.calling(ARGUMENTS, content=ANSWER, reasoning_content=THOUGHT))
            ),
        )

    def _shows_in_order(self, *messages: Message) -> bool:
        text = self.render(messages)
        places = [text.find(message["content"]) for message in messages]
        return min(places) >= 0 and places == sorted(places)
