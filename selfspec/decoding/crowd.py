"""A crowd is several requests that share their rounds. To a drafter and a backend it is one text of many rows.

Each request keeps its own text, settings and randomness, and its tokens are picked just as they would be alone.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from selfspec.decoding.cache import KVCache
from selfspec.decoding.decoder import Accepted, Acceptor, Draft
from selfspec.decoding.matching import DeviceMatching, Emitter, accepted_paths, commit, walk
from selfspec.decoding.picking import NONE, Picker, match
from selfspec.decoding.text import Noise, Text
from selfspec.utils.machine import upload


def row_bucket(rows: int) -> int:
    """Returns the next of 1, 2, 4, 8, ..., for what cannot afford a shape for every number of rows."""
    return 1 << (rows - 1).bit_length()


class CrowdText(Text):
    """It has only what drafters read of a text. Rows past the members' fill the shape up, and never grow."""

    is_crowd = True

    def __init__(self, members: Sequence[Text], rows: int) -> None:
        self.members = members
        self.device = members[0].device
        self.texts = [member.texts[0] for member in members] + [[0] for _ in range(rows - len(members))]
        self.rows = list(range(rows))
        noises = [member.noise for member in members] + [None] * (rows - len(members))
        self.noise = CrowdNoise(noises) if any(noises) else None

    @property
    def room(self) -> int:
        return max(member.room for member in self.members)

    @property
    def fillers(self) -> None:
        return None

    @property
    def temperatures(self) -> list[float]:
        own = [member.request.temperature for member in self.members]
        return own + [1.0] * (len(self.rows) - len(own))

    def count_round(self, nodes: list[int], levels: int) -> None:
        for member, size in zip(self.members, nodes, strict=False):
            member.count_round([size], levels)


class CrowdNoise(Noise):
    """Shows a drafter each row's own randomness. A greedy row has ones, which favour no token."""

    def __init__(self, noises: Sequence[Noise | None]) -> None:
        self._noises = noises
        some = next(filter(None, noises))
        self._ones = torch.ones(1, 1, some.vocabulary, dtype=torch.float32, device=some.model_device)

    def peek(self, rows: list[int], count: int) -> Tensor:
        noises = (self._noises[row] for row in rows)
        return torch.cat([noise.peek([0], count) if noise else self._ones.expand(1, count, -1) for noise in noises])


class CrowdAcceptor(Acceptor):
    """A member's own code may fail, such as its grammar or its listener. That is noted, and the others go on."""

    def __init__(self, texts: Sequence[Text], acceptors: Sequence[Acceptor]) -> None:
        self.texts = texts
        self.failures: dict[int, Exception] = {}  # by the member's row
        self._on_device = defaultdict[Picker, dict[int, DeviceMatching]](dict)  # rows with equal settings go together
        for row, acceptor in enumerate(acceptors):
            if isinstance(acceptor, DeviceMatching):
                self._on_device[acceptor.picker][row] = acceptor

    def accept(self, draft: Draft, logits: Tensor, text: Text, cache: KVCache) -> Accepted:
        matched = self._match_on_device(draft, logits, cache)
        tokens: list[list[int]] = [[] for _ in text.rows]
        paths = [[0] for _ in text.rows]
        for row, member in enumerate(self.texts):
            own = replace(draft, tree=draft.tree.of_rows(slice(row, row + 1)), copied=draft.copied[row : row + 1])
            emitter = Emitter(member, own)
            path, picks = matched.get(row, ([], [NONE]))
            try:
                if picks[0] == NONE:
                    walk(emitter, logits[row : row + 1], [0])
                else:
                    commit(emitter, 0, picks)
            except Exception as error:
                self.failures[row] = error
            else:
                tokens[row] = emitter.tokens[0]
                paths[row] = emitter.paths[0] or [0, *path]
        return Accepted(tokens, accepted_paths(paths, draft, cache))

    def _match_on_device(self, draft: Draft, logits: Tensor, cache: KVCache) -> dict[int, tuple[list[int], list[int]]]:
        """Returns each row's accepted nodes and its picks."""
        if not self._on_device:
            return {}
        found = [self._match(picker, group, draft, logits, cache) for picker, group in self._on_device.items()]
        read = torch.cat(found).tolist()  # the round's one transfer to the host
        rows = [row for group in self._on_device.values() for row in group]
        return {row: (both[: draft.depth], both[draft.depth :]) for row, both in zip(rows, read, strict=True)}

    def _match(
        self, picker: Picker, group: dict[int, DeviceMatching], draft: Draft, logits: Tensor, cache: KVCache
    ) -> Tensor:
        """The group's first row is repeated up to a bucket, so that graphs have few shapes."""
        rows = list(group)
        is_everyone = len(group) == len(self.texts)
        size = len(logits) if is_everyone else row_bucket(len(rows))
        rows += rows[:1] * (size - len(rows))
        tree = draft.tree
        if not is_everyone:
            index = upload(rows, logits.device)
            tree = tree.of_rows(index)
            logits = logits[index]
        noises, marks = zip(*(group[row].inputs(self.texts[row], draft.depth) for row in rows), strict=True)
        noise = None if noises[0] is None else torch.cat(noises)
        seen = None if marks[0] is None else torch.cat(marks)
        paths, picks = cache.replay(match, tree, logits, picker, noise, seen, draft.depth)
        return torch.cat([paths, picks], 1)[: len(group)]
