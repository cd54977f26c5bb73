"""One call of `generate`: read the prompt, then draft, verify, accept and close up until every row is done."""

import time
from dataclasses import replace

import torch
from torch import Tensor

from selfspec.decoding.accepting import Acceptor
from selfspec.decoding.caches import extend_cache, load_cache
from selfspec.decoding.drafts import Draft, Drafts
from selfspec.decoding.engine import Engine
from selfspec.decoding.ledger import Ledger
from selfspec.decoding.matching import NONE, Picker, SeenTokens
from selfspec.decoding.methods import Method
from selfspec.decoding.noise import Noise
from selfspec.decoding.request import Request
from selfspec.drafting.growth import Roots
from selfspec.drafting.likely import Plan
from selfspec.drafting.tree import Tree
from selfspec.errors import SelfSpecError
from selfspec.runtime.kernel.library import rounded_products
from selfspec.runtime.machine import upload
from selfspec.runtime.passes import FINAL
from selfspec.runtime.store import GROWTH

LONGEST_REDO = 7  # stale head entries that ride along with the root; more get a cheaper pass of their own


class Generation:
    def __init__(self, engine: Engine, request: Request, method: Method) -> None:
        self.engine, self.request, self.device = engine, request, engine.runner.device
        self.round = engine.round_for(method)
        batch, sampling = len(request.input_ids), request.config.do_sample
        self.ledger = ledger = Ledger(request)
        self.rows = list(range(batch))  # the ledger's row for each row of the store

        self.uses_rules = method.is_sampled and sampling and request.has_stateless_processors
        self.uses_rules &= batch == 1 or not ledger.in_step
        self.rules = [method.new_rule() for _ in self.rows]
        home = request.input_ids.device  # where stock would sample
        plain_sampling = sampling and request.is_stateless and not method.is_sampled
        self.noise = Noise(batch, engine.vocabulary_size, home, self.device) if plain_sampling else None
        # With nothing that needs the text or the scores, the device finds the path and the host reads it once.
        on_device = engine.fixed_shapes and request.is_stateless and (plain_sampling or not sampling)
        on_device &= not (request.keeps_scores or request.keeps_logits or method.is_sampled)
        self.picker = Picker.of(request) if on_device else None
        penalizes = self.picker and self.picker.penalty is not None
        self.seen = SeenTokens(request, ledger.texts, engine.vocabulary_size, self.device) if penalizes else None

        self.drafts = Drafts(engine, self.round, method, ledger, self.noise, engine.costs_with(self.picker))
        longest = max(map(len, ledger.texts))
        ahead = min(request.config.max_length - ledger.start, GROWTH)
        self.store = self.round.new_store(batch, longest + ahead + self.drafts.most_nodes)
        self.first = [0] * batch  # where each row's history starts for the head
        self.synced = [0] * batch  # how many of its head entries were made from true states

    def run(self) -> Ledger:
        request, ledger = self.request, self.ledger
        try:
            self._read_prompt()
            while self._drop_finished_rows():
                self._run_round()
        finally:
            if self.noise:
                self.noise.give_back()
        self._check_positions([len(text) - 2 for text in ledger.texts])
        if request.cache is not None:
            exits, depth = self.round.passes.exits, self.engine.runner.depth
            extend_cache(request.cache, ledger.sequences, request.mask, exits, self.first, self.store, depth)
        return ledger

    def _run_round(self) -> None:
        lengths = [len(self.ledger.texts[row]) - 1 for row in self.rows]
        self._check_positions(
            [length for length, row in zip(lengths, self.rows, strict=True) if self.ledger.is_active(row)]
        )
        with self.engine.autograd_off():
            plan = self.drafts.plan(self.rows)
            roots = self._roots(lengths, plan)
            start = time.perf_counter()
            draft = self.drafts.draft(self.store, roots, plan, self.rows)
            logits = self.round.verify(self.store, roots, draft.tree, draft.exit_states)
            seconds = time.perf_counter() - start
        acceptor = Acceptor(self.ledger, self.noise, self.rows, draft.copied)
        self.ledger.stats.rounds += 1
        self.ledger.stats.drafted += draft.count([not self.ledger.finished[row] for row in self.rows])
        path = self._accept(acceptor, draft, logits, plan.depth)
        if path is not None:
            self.round.close_up(self.store, roots.lengths, path)
        self.drafts.record(draft, acceptor.emitted, seconds)

    def _accept(self, acceptor: Acceptor, draft: Draft, logits: Tensor, depth: int) -> Tensor | None:
        """Commits a path in each row. Returns the accepted nodes, unless they are in place already."""
        if self.picker:
            matched, picks = self._match(self.picker, draft.tree, logits, depth)
            if all(row[0] != NONE for row in picks):
                acceptor.take_matched(picks)
                return matched if depth else None
        judged = [self.uses_rules and not self.ledger.finished[row] for row in self.rows]
        paths = acceptor.walk(draft.tree, logits, [place for place, by_rule in enumerate(judged) if not by_rule])
        for place in (place for place, by_rule in enumerate(judged) if by_rule):
            nodes = draft.places[place]
            own = logits[place] if len(nodes) == draft.tree.size else logits[place, nodes]
            path = acceptor.judge(place, self.rules[self.rows[place]], draft.proposals[place], own)
            paths[place] = [nodes[node] for node in path]
        if all(path == list(range(len(path))) for path in paths):
            return None
        count = depth if self.round.keeps_shapes else max(map(len, paths)) - 1
        return upload([(path[1:] + [0] * count)[:count] for path in paths], self.device)

    def _match(self, picker: Picker, tree: Tree, logits: Tensor, depth: int) -> tuple[Tensor, list[list[int]]]:
        noise = self.noise.peek(self.rows, depth + 1) if self.noise else None
        seen = self.seen.marks(self.rows) if self.seen else None
        path, picks = self.round.match(tree, logits, picker, noise, seen, depth)
        return path, picks.tolist()  # the round's one transfer to the host

    def _roots(self, lengths: list[int], plan: Plan) -> Roots:
        ledger = self.ledger
        extent = self.round.begin(self.store, max(lengths) + plan.size + 1)
        pad = -1 if ledger.pad is None else ledger.pad
        table = [(ledger.texts[row][-1], pad if ledger.finished[row] else -1, self.first[row]) for row in self.rows]
        columns = upload([*zip(*table, strict=True), lengths], self.device)[..., None].unbind()
        tokens, filler, first, starts = (column.clone() for column in columns) if self.engine.compiled else columns
        has_gap = plan.levels and (any(self.first) or self.round.keeps_shapes)
        fills = len(ledger.ids) > 1 and ledger.runs_finished_rows
        roots = Roots(tokens, starts, extent, 0, first[:, 0] if has_gap else None, filler if fills else None)
        return replace(roots, redo=self._sync_head(roots, lengths, plan.depth)) if plan.levels else roots

    def _sync_head(self, roots: Roots, lengths: list[int], depth: int) -> int:
        """Returns how many committed tokens the head must redo along with the root."""
        synced = [self.synced[row] for row in self.rows]
        stale = max(length - done for length, done in zip(lengths, synced, strict=True))
        if stale > (depth if self.engine.fixed_shapes else LONGEST_REDO):
            self.round.catch_up(self.store, roots, stale)
            stale = 0
        for row, length in zip(self.rows, lengths, strict=True):
            self.synced[row] = length + 1
        return depth if self.engine.fixed_shapes else max(stale, 0)

    def _read_prompt(self) -> None:
        request, ledger, passes, runner = self.request, self.ledger, self.round.passes, self.engine.runner
        starts = [0] * len(self.rows)
        if request.cache is not None and (past := request.cache.get_seq_length()):
            self.first = load_cache(request.cache, request.input_ids, request.mask, passes.exits, self.store)
            self.synced, starts = list(self.first), request.mask[:, :past].sum(1).tolist()
        unread = [torch.tensor(text[start:]) for text, start in zip(ledger.texts, starts, strict=True)]
        with self.engine.autograd_off():
            if self.device.type == "cpu":  # padding would cost as much as text
                for row, tokens in enumerate(unread):
                    with rounded_products(self.engine.rounds_prompts):
                        passes.read(tokens[None], [starts[row]], self.store.row(row))
            else:
                tokens = torch.nn.utils.rnn.pad_sequence(unread, batch_first=True).to(self.device)
                self.round.begin(self.store, max(starts) + tokens.shape[1])
                passes.read(tokens, starts, self.store)
            ends = torch.tensor([[len(text) - 1] for text in ledger.texts], device=self.device)
            logits = runner.logits(runner.norm(self.store.read_state(FINAL, ends)))
        ledger.stats.rounds += 1
        Acceptor(ledger, self.noise, self.rows, ()).walk(Tree.of_root(ends), logits)

    def _check_positions(self, positions: list[int]) -> None:
        """Learned positions simply end. Stock fails at the same token, with an IndexError."""
        table = self.engine.runner.anatomy.position_table
        if table and max(positions) >= table.num_embeddings:
            raise SelfSpecError(
                f"The text has outgrown the model's {table.num_embeddings} positions. "
                "Shorten the prompt or lower max_new_tokens."
            )

    def _drop_finished_rows(self) -> bool:
        """Returns whether any row has more to write."""
        active = [place for place, row in enumerate(self.rows) if self.ledger.is_active(row)]
        if 0 < len(active) < len(self.rows) and not (self.ledger.runs_finished_rows or self.round.keeps_shapes):
            self.store.keep_rows(active)
            self.rows = [self.rows[place] for place in active]
        return bool(active)
