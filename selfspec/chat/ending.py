"""Finds how a chat template frames the assistant's words, and where it ends the turn."""

import re
from dataclasses import dataclass

from selfspec.chat.markup import TAG, any_of, beyond, loosely
from selfspec.chat.probes import ANSWER, ARGUMENTS, FOLLOW_UP, THOUGHT, Prober, turn
from selfspec.chat.reasoning import SWITCHED_ON, Reasoning
from selfspec.chat.rendering import special_tokens


@dataclass(frozen=True)
class Ending:
    header: str  # markup that the model writes before an answer
    footer: str  # and after it, before it ends its turn
    ends: tuple[str, ...]  # each is a token of the model's, or else text that it spells
    closers: tuple[str, ...]  # all the markers that stand only at the end of a turn, or after it

    @classmethod
    def of(cls, prober: Prober, reasoning: Reasoning) -> "Ending":
        answer = turn("assistant", ANSWER)
        before, _, last = prober.reply(answer).partition(ANSWER)
        # Some templates close a turn only by opening the next.
        gap = prober.reply(answer, turn("user", FOLLOW_UP)).partition(ANSWER)[2].partition(FOLLOW_UP)[0]
        closing = last if last.strip() else gap
        within = _within_a_turn(prober) + reasoning.close
        closers = [marker for marker in _markers(prober, closing) if marker not in within]
        if closers:
            ends = closers[:1]
        else:  # a transcript in plain words, such as "User:" and "Assistant:"
            is_words = re.search(r"\w", gap) and not _markers(prober, gap)
            ends = [gap.rstrip()] if is_words else []
        footer = closing.partition(closers[0])[0] if closers else ""
        ends += _end_after_calls(prober, closers)
        return cls(_header(before, prober.opening(), reasoning), footer.strip(), tuple(ends), (*closers, *ends))

    @property
    def frames(self) -> list[str]:
        """Returns patterns for the header and the footer."""
        return [loosely(frame) for frame in (self.header, self.footer) if TAG.search(frame)]

    def cut(self, reply: str) -> str:
        """Returns a reply up to the end of its turn."""
        for closer in self.closers:
            reply = reply.partition(closer)[0]
        return reply


def _markers(prober: Prober, text: str) -> list[str]:
    """Returns the added tokens and the tags in a text, in their order."""
    added = [token for token in prober.tokenizer.added_tokens_encoder if token.strip() and token in text]
    return re.findall(f"{TAG.pattern}|{any_of(added)}", text)


def _within_a_turn(prober: Prober) -> str:
    """gpt-oss, for one, ends each message of a turn with the marker that also stands at the end of the last."""
    thinking = prober.reply(turn("assistant", ANSWER, reasoning_content=THOUGHT), **SWITCHED_ON)
    gap, is_shown, _ = thinking.partition(THOUGHT)[2].partition(ANSWER)
    return gap if is_shown else ""


def _end_after_calls(prober: Prober, closers: list[str]) -> list[str]:
    """A turn that holds calls may end with a token of its own."""
    rest = prober.reply(prober.calling(ARGUMENTS)).partition(ARGUMENTS["port"])[2].rstrip()
    closes_last_turn = prober.reply(turn("assistant", ANSWER)).partition(ANSWER)[2].strip()
    if not closes_last_turn or any(closer in rest for closer in closers):
        return []
    return [token for token in special_tokens(prober.tokenizer).values() if rest.endswith(token)]


def _header(before: str, prompt: str, reasoning: Reasoning) -> str:
    """`before` is what the template wrote before an earlier answer."""
    if reasoning.skip_empty(beyond(prompt, before)):  # it asks for an answer in other words than it shows one
        return ""
    header = reasoning.skip_empty(beyond(before, prompt)).rstrip()
    return header if TAG.search(header) else ""
