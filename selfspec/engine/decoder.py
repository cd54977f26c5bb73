"""The round."""

import time
from dataclasses import dataclass

from selfspec.engine.protocols import Acceptor, Backend, Cache, Drafter
from selfspec.engine.text import Text


@dataclass
class Decoder:
    backend: Backend
    cache: Cache
    text: Text
    drafter: Drafter
    acceptor: Acceptor

    def step(self) -> None:
        with self.backend.autograd_off():
            self.cache.reserve(self.text.lengths, self.drafter.max_nodes)
            start = time.perf_counter()
            draft = self.drafter.draft(self.text, self.cache)
            logits = self.backend.verify(draft.tree, self.cache, draft.nodes_done)
            seconds = time.perf_counter() - start
        self.text.count_round(list(map(len, draft.places)) or [draft.tree.size] * len(logits), draft.levels)
        accepted = self.acceptor.accept(draft, logits, self.text, self.cache)
        self.cache.keep(accepted.paths)
        self.drafter.observe(draft, accepted, seconds)

    def run(self) -> None:
        text = self.text
        while active := [place for place, row in enumerate(text.rows) if text.is_active(row)]:
            self.backend.parts.check_position(max(text.lengths[place] for place in active))
            if len(active) < len(text.rows) and not (text.runs_finished_rows or self.cache.keeps_shapes):
                self.cache.keep_rows(active)
                text.rows = [text.rows[place] for place in active]
            self.step()
