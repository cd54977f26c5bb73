"""Finds a model's family by having its chat template write calls, and learns the family if it is a new one."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from selfspec.chat import probes
from selfspec.chat.ending import Ending
from selfspec.chat.families import FAMILIES, HARMONY, HERMES, NAME, NAMED, Family, Template
from selfspec.chat.markup import TAG, atoms, beyond, common_end, common_start, loosely
from selfspec.chat.probes import ANSWER, ARGUMENTS, FUNCTION, PARAMETERS, QUESTION, THOUGHT, TOOL, Habits, Prober, turn
from selfspec.chat.reading import ReplyParser, functions_of, response_template, text_of
from selfspec.chat.reasoning import ANALYSIS, SWITCHED_ON, Reasoning
from selfspec.chat.rendering import Message

TWO_ARGUMENTS = ARGUMENTS | {"quay": "Malbert"}
NUMBER = {"port": 4711}
EVERY_TYPE = ARGUMENTS | {"quay": '<b> & "c"\nd', "depth": 7, "boat": {"sails": [1, "jib"]}}
STAND_INS = {  # what each word of a probe becomes in a layout
    FUNCTION: "NAME",
    "|".join(TWO_ARGUMENTS): "KEY",
    "Brest|Malbert|4711": "VALUE",
    "|".join(probes.IDS) + r"|\d+": "WORD",
}
JSON_MEMBERS = re.compile(r'\{\s*"KEY"\s*:\s*"VALUE"\s*\}')
JSON_OBJECT = r'(?P<arguments>(?P<object>\{(?:[^{}"]++|"(?:[^"\\]++|\\.)*+"|(?&object))*+\}))'
PATTERNS = {"NAME": r"[\w.-]+", "KEY": r'[^<>"\n]+', "WORD": r"\w+"}

Writer = Callable[..., str]  # writes a call for each of its arguments, as the model would


def find_family(prober: Prober, habits: Habits, reasoning: Reasoning, ending: Ending) -> Family | None:
    """Returns None if the calls cannot be read. The template decides, since a fine-tune may speak another's format."""
    if reasoning.open == ANALYSIS.open:
        return HARMONY
    if not habits.shows_tools:
        return HERMES
    if not habits.shows_calls:
        return _announced(prober)
    write = _writer(prober, reasoning, ending)
    count = 2 if habits.shows_two_calls else 1
    for family in FAMILIES:
        text = write(*[ARGUMENTS] * count)
        for end in family.ends:
            text = text.removesuffix(end)
        if _reads(family, reasoning, text, [ARGUMENTS] * count):
            return family
    plain = prober.reply(turn("assistant", ANSWER, reasoning_content=THOUGHT), **SWITCHED_ON)
    learned = _learn(write, habits.shows_two_calls, plain)
    calls = [EVERY_TYPE, {}][:count]
    return learned if learned and _reads(learned, reasoning, write(*calls), calls) else None


def _announced(prober: Prober) -> Family | None:
    """A template that writes no calls back may tell the model how to begin one. Failing that, the vocabulary may."""
    offer = prober.render([turn("user", QUESTION)], [TOOL])
    for place in (offer, prober.tokenizer.added_tokens_encoder):
        if found := [family for family in FAMILIES if family.trigger and family.trigger in place]:
            # Families share triggers, so the one whose whole start is spelled out comes first.
            starts = {loosely(family.layouts[0].partition("NAME")[0]): family for family in found}
            return next((family for start, family in starts.items() if re.search(start, offer)), found[0])
    return None


def _writer(prober: Prober, reasoning: Reasoning, ending: Ending) -> Writer:
    """Cuts what the template writes down to the calls."""
    prompt = prober.opening()

    def start_of(text: str) -> str:
        return text.partition(FUNCTION)[0]

    alone = reasoning.skip_empty(beyond(prober.reply(prober.calling(ARGUMENTS)), prompt))
    after_words = prober.reply(prober.calling(ARGUMENTS, content=ANSWER)).partition(ANSWER)[2]
    start = common_end(start_of(alone), start_of(after_words)) if FUNCTION in after_words else start_of(alone)

    def write(*arguments: Message) -> str:
        _, name, rest = prober.reply(prober.calling(*arguments)).partition(FUNCTION)
        return ending.cut(start + name + rest).strip()

    return write


def _reads(family: Family, reasoning: Reasoning, text: str, arguments: Sequence[Message]) -> bool:
    """Tells whether the family finds those calls in the text, and nothing else."""
    parser = ReplyParser(response_template(family, reasoning, True), "", {FUNCTION: PARAMETERS}, several=True)
    pieces = parser.add(text) + parser.end()
    calls = [{"name": FUNCTION, "arguments": own} for own in arguments]
    return functions_of(pieces) == calls and not text_of(pieces, "content").strip()


class Repeat(NamedTuple):
    """A text that holds some part once or several times."""

    before: str
    part: str
    between: str
    after: str

    @classmethod
    def of(cls, once: str, twice: str) -> "Repeat":
        period = len(twice) - len(once)
        start = len(once) - len(common_end(once, twice))
        end = min(len(common_start(once, twice)), start + period)
        part = once[start:end]
        start += len(part) - len(part.lstrip())
        end -= len(part) - len(part.rstrip())
        return cls(once[:start], once[start:end], twice[end : start + period], once[end:])


def _learn(write: Writer, has_several: bool, plain: str) -> Family | None:
    """Learns calls whose arguments are a JSON object, or tagged keys and values. `plain` is a reply with none."""
    once = _layout(write(ARGUMENTS))
    calls = Repeat.of(once, _layout(write(ARGUMENTS, ARGUMENTS))) if has_several else Repeat("", once, "", "")
    if "NAME" not in calls.part or "VALUE" not in calls.part:
        return None
    if JSON_MEMBERS.search(calls.part):
        layout = JSON_MEMBERS.sub("ARGUMENTS", calls.part)
        member = ""
    else:
        two_members = _layout(write(TWO_ARGUMENTS)).removeprefix(calls.before).removesuffix(calls.after)
        members = Repeat.of(calls.part, two_members)
        layout = f"{members.before}ARGUMENTS{members.after}"
        member = _with_any_type(members.part, once, _layout(write(NUMBER)))
        if members.between.strip() or not re.fullmatch(r"(?s).+KEY.+VALUE.+", member):
            return None
    head, _, tail = layout.partition("ARGUMENTS")
    if "NAME" not in head or not tail.strip():
        return None
    opening = _opening(calls, head, tail)
    has_cdata = "<![CDATA[" in write(EVERY_TYPE)
    return Family(
        _tagged_field(opening, head, member, tail, has_cdata) if member else _json_field(opening, tail),
        (layout,),
        arguments="tagged" if member else "json",
        member=member,
        before=calls.before,
        between=(calls.between or "\t") if has_several else None,
        after=calls.after,
        is_closed=not (calls.before + calls.after).strip() and bool(TAG.search(tail)),
        trigger=_trigger(calls.before + head, plain),
        naming=opening,
        headers=rf"(?<={_pattern(tail)}\s*){_pattern(calls.after)}" if calls.after.strip() else None,
    )


def _layout(text: str) -> str:
    for words, stand_in in STAND_INS.items():
        text = re.sub(rf"\b(?:{words})\b", stand_in, text)
    return re.sub(r"\s*\n\s*", "\n", text)


def _with_any_type(member: str, with_string: str, with_number: str) -> str:
    """Some templates write a value's type beside it."""
    pairs = zip(atoms(with_string), atoms(with_number), strict=False)
    types = {ours for ours, theirs in pairs if ours != theirs}
    return "".join("WORD" if atom in types else atom for atom in atoms(member))


def _trigger(start: str, plain: str) -> str | None:
    """Returns the tag with which calls begin, unless a reply with no call may hold it too."""
    tag = TAG.search(re.split(r"\s|NAME|WORD", start.lstrip())[0])
    return tag.string[: tag.end()] if tag and tag[0] not in plain else None


def _pattern(layout: str, **captures: str) -> str:
    """The first of each stand-in becomes the pattern that `captures` has for it."""
    pattern = ""
    for piece in re.split(f"({'|'.join(PATTERNS)})", layout.strip()):
        pattern += captures.pop(piece, "") or PATTERNS.get(piece) or loosely(piece)
    return pattern


def _opening(calls: Repeat, head: str, tail: str) -> str:
    """A call comes either first, or after another."""
    later = rf"(?<={_pattern(tail)})\s*{_pattern(calls.between)}"
    return rf"(?:{_pattern(calls.before)}|{later})\s*{_pattern(head, NAME=NAME)}"


def _json_field(opening: str, tail: str) -> Template:
    """The arguments count as part of the opening, since only their braces tell where they end."""
    return {
        "open_pattern": rf"{opening}\s*{JSON_OBJECT}",
        "close_pattern": rf"\s*{_pattern(tail)}",
        "content": "text",
        "transform": {"function": {"name": "{name}", "arguments": "{arguments}"}},
    }


def _tagged_field(opening: str, head: str, member: str, tail: str, has_cdata: bool) -> Template:
    left, _, right = member.partition("VALUE")
    # A value keeps its own whitespace, and loses only what the template puts around every value.
    space_before = re.escape(left[len(left.rstrip()) :])
    space_after = re.escape(right[: len(right) - len(right.lstrip())])
    start = _pattern(left, KEY=f"(?P<key>{PATTERNS['KEY']})")
    value = r"(?:<!\[CDATA\[)?(?P<value>.*?)(?:\]\]>)?" if has_cdata else "(?P<value>.*?)"
    value = f"(?:{space_before})?{value}(?:{space_after})?"
    return {
        "open_pattern": opening,
        "close_pattern": rf"{_pattern(tail)}(?<=(?:{_pattern(right)}|{_pattern(head)})\s*{_pattern(tail)})",
        "content": "xml-inline",
        "content_args": {"tag_pattern": rf"{start}{value}{_pattern(right)}\s*(?={_pattern(left)}|\Z)"},
        **NAMED,
    }
