"""The copy drafter: proposes what followed the longest earlier match of the text's end."""

from selfspec.planning.planner import LONGEST_MATCH, Copy

KEY_LENGTHS = (8, 4, 3, 2, 1)  # n-grams that are indexed; a longer match is found by extending one of them


class CopyDrafter:
    def __init__(self, text: list[int]) -> None:
        self.text = text  # grows as the caller appends to it
        self._follower: dict[tuple[int, ...], int] = {}  # n-gram -> the position after its latest occurrence
        self._indexed = 1

    def propose(self, count: int) -> Copy:
        text, end = self.text, len(self.text)
        for position in range(self._indexed, end):
            for length in KEY_LENGTHS:
                if length <= position:
                    self._follower[tuple(text[position - length : position])] = position
        self._indexed = end
        for length in KEY_LENGTHS:
            if length < end and (source := self._follower.get(tuple(text[-length:]))):
                match = length
                while match < min(source, LONGEST_MATCH) and text[source - match - 1] == text[-match - 1]:
                    match += 1
                # A copy that reaches the end of the text goes on with what it has just copied.
                return Copy([text[source + step % (end - source)] for step in range(count)], match)
        return Copy([text[-1]] * count, 0)
