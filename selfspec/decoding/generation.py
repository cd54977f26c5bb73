"""One call of `generate`: read the prompt, then draft, verify, accept and close up until every row is done."""

import time

import torch
from torch import Tensor
from transformers import TemperatureLogitsWarper

from selfspec.decoding.accepting import NO_LAW, Acceptor
from selfspec.decoding.caches import extend_cache, load_cache
from selfspec.decoding.drafts import Draft, Drafts
from selfspec.decoding.engine import Engine
from selfspec.decoding.ledger import Ledger
from selfspec.decoding.methods import Method
from selfspec.decoding.noise import Noise
from selfspec.decoding.request import Request
from selfspec.drafting.growth import Roots
from selfspec.drafting.tree import Tree
from selfspec.errors import SelfSpecError
from selfspec.runtime.kernel.library import rounded_products
from selfspec.runtime.passes import FINAL
from selfspec.runtime.store import GROWTH

LONGEST_REDO = 7  # stale head entries that ride along with the root; more get a cheaper pass of their own


class Generation:
    def __init__(self, engine: Engine, request: Request, method: Method) -> None:
        self.engine, self.request, self.device = engine, request, engine.runner.device
        self.round = engine.round_for(method)
        batch, sampling = len(request.input_ids), request.config.do_sample
        self.ledger = ledger = Ledger(request, on_host=request.is_stateless and request.only_warps)
        self.rows = list(range(batch))  # the ledger's row for each row of the store

        self.uses_rules = method.is_sampled and sampling and request.has_stateless_processors
        self.uses_rules &= batch == 1 or not ledger.in_step
        self.rules = [method.new_rule() for _ in self.rows]
        home = request.input_ids.device  # where stock would sample
        plain_sampling = sampling and request.is_stateless and not method.is_sampled and home.type in ("cpu", "cuda")
        self.noise = Noise(batch, engine.vocabulary_size, home, self.device) if plain_sampling else None
        # With nothing that needs the text or the scores, the device finds the path and the host reads it once.
        self.matches_on_device = engine.fixed_shapes and request.is_stateless and request.only_warps
        self.matches_on_device &= not (request.keeps_scores or request.keeps_logits or method.is_sampled)
        self.matches_on_device &= plain_sampling or not sampling

        heats = [step.temperature for step in request.processors if type(step) is TemperatureLogitsWarper]
        self.drafts = Drafts(engine, self.round, method, ledger, self.noise, heats[0] if heats else 1.0)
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
            roots = self._roots(lengths, plan.size + 1, uses_head=plan.levels > 0, depth=plan.depth)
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
        if self.matches_on_device:
            return self._match(acceptor, draft.tree, logits, depth)
        judged = [self.uses_rules and not self.ledger.finished[row] for row in self.rows]
        paths = acceptor.walk(draft.tree, logits, [place for place, by_rule in enumerate(judged) if not by_rule])
        for place in (place for place, by_rule in enumerate(judged) if by_rule):
            nodes = draft.places[place]
            own = logits[place] if len(nodes) == draft.tree.size else logits[place, nodes]
            path = acceptor.judge(place, self.rules[self.rows[place]], draft.proposals[place], own)
            paths[place] = [nodes[node] for node in path]
        if all(path == list(range(len(path))) for path in paths):
            return None
        longest = max(map(len, paths))
        return torch.tensor([path[1:] + [0] * (longest - max(len(path), 1)) for path in paths], device=self.device)

    def _match(self, acceptor: Acceptor, tree: Tree, logits: Tensor, depth: int) -> Tensor | None:
        scores = self.request.warp(logits.flatten(0, 1)).view_as(logits)
        noise = self.noise.peek(self.rows, depth + 1) if self.noise else None
        path, picks = self.round.match(tree, scores, noise, depth)
        tokens = picks.tolist()  # the round's one transfer to the host
        if any(row[0] < 0 for row in tokens):
            raise RuntimeError(NO_LAW)
        acceptor.take_matched(tokens)
        return path if depth else None

    def _roots(self, lengths: list[int], nodes: int, uses_head: bool, depth: int) -> Roots:
        ledger = self.ledger
        extent = self.round.begin(self.store, max(lengths) + nodes)
        pad = -1 if ledger.pad is None else ledger.pad
        table = [(ledger.texts[row][-1], pad if ledger.finished[row] else -1, self.first[row]) for row in self.rows]
        columns = torch.tensor([*zip(*table, strict=True), lengths]).to(self.device, non_blocking=True)
        tokens, filler, first, starts = (column.clone() for column in columns) if self.engine.compiled else columns
        has_gap = any(self.first) or self.engine.compiled
        redo = self._sync_head(lengths, depth, first if has_gap else None) if uses_head else 0
        fills = len(ledger.ids) > 1 and ledger.runs_finished_rows
        return Roots(
            tokens[:, None],
            starts[:, None],
            extent,
            redo,
            first if has_gap else None,
            filler[:, None] if fills else None,
        )

    def _sync_head(self, lengths: list[int], depth: int, first: Tensor | None) -> int:
        """Returns how many committed tokens the head must redo along with the root."""
        assert self.round.drafter is not None
        synced = [self.synced[row] for row in self.rows]
        stale = max(length - done for length, done in zip(lengths, synced, strict=True))
        if stale > (depth if self.engine.fixed_shapes else LONGEST_REDO):
            starts = [max(0, length - stale) for length in lengths]
            self.round.drafter.catch_up(self.store, starts, stale, first)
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
        if 0 < len(active) < len(self.rows) and not (self.ledger.runs_finished_rows or self.engine.compiled):
            self.store.keep_rows(active)
            self.rows = [self.rows[place] for place in active]
        return bool(active)
