"""The copy drafter: proposes what followed the longest match of the text's end, there or in an earlier answer."""

from selfspec.memory.answers import Answers
from selfspec.planning.planner import LONGEST_MATCH, Copy

KEY_LENGTHS = (8, 4, 3, 2, 1)  # n-grams that are indexed; a longer match is found by extending one of them


class CopyDrafter:
    def __init__(self, text: list[int], answers: Answers | None = None) -> None:
        """`text` is a prompt, and grows as the caller appends to it."""
        self.text, self.answers = text, answers
        self._follower: dict[tuple[int, ...], int] = {}  # n-gram -> the position after its latest occurrence
        self._indexed = 1
        self._start, self._last_answer = len(text), answers.to(text) if answers else []

    def propose(self, count: int, text: list[int] | None = None) -> Copy:
        """`text` may go on past the caller's with guesses, which are matched but not indexed."""
        text = text or self.text
        # A repeated request follows its last answer for as long as the two agree: no match is a better sign.
        written = len(text) - self._start
        if written < len(self._last_answer) and text[self._start :] == self._last_answer[:written]:
            return Copy(_from(self._last_answer, written, count), LONGEST_MATCH)
        own = self._copy_own_text(count, text)
        if self.answers and (place := self.answers.after(text)) and (match := _match(text, *place)) > own.match:
            return Copy(_from(*place, count), match)
        return own

    def _copy_own_text(self, count: int, text: list[int]) -> Copy:
        end = len(text)
        # The last n-gram is left out, as nothing follows it yet.
        for position in range(self._indexed, len(self.text)):
            for length in KEY_LENGTHS:
                if length <= position:
                    self._follower[tuple(text[position - length : position])] = position
        self._indexed = len(self.text)
        for length in KEY_LENGTHS:
            if length < end and (source := self._follower.get(tuple(text[-length:]))):
                # A copy that reaches the end of the text goes on with what it has just copied.
                return Copy(
                    [text[source + step % (end - source)] for step in range(count)], _match(text, text, source)
                )
        return Copy([text[-1]] * count, 0)


def _match(text: list[int], source: list[int], position: int) -> int:
    """How many tokens before `position` equal the text's last."""
    most = min(position, len(text), LONGEST_MATCH)
    return next((match for match in range(most) if source[position - match - 1] != text[-match - 1]), most)


def _from(answer: list[int], position: int, count: int) -> list[int]:
    """A copy has `count` tokens even where the answer ends."""
    return (answer[position : position + count] + answer[-1:] * count)[:count]
