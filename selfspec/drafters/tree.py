"""Drafts the head's likeliest prefixes, in the same shape every round."""

from collections.abc import Sequence

import torch

from selfspec.drafters.candidates import DraftInputs
from selfspec.drafters.head_state import HeadState
from selfspec.drafters.likely import Advisor, draft_likely
from selfspec.drafters.list_pool import ListPool
from selfspec.drafters.setup import Setup
from selfspec.drafters.tensor_pool import TensorPool
from selfspec.engine.protocols import Cache, Draft, Drafter
from selfspec.engine.text import Text
from selfspec.planning.costs import tree_plan
from selfspec.planning.plan import Plan
from selfspec.system.machine import upload

NOISY_LEVELS = 4  # an early stop rarely goes deeper, and a deeper node only gets a worse guess


class TreeDrafter(Drafter):
    def __init__(self, setup: Setup, plan: Plan | None = None) -> None:
        shape, text = setup.shape, setup.text
        self.plan = plan or tree_plan(shape.size or 1, shape.length or 1, shape.width)
        self.max_nodes, self.exits = self.plan.size + 1, setup.heads().taps
        self.on_host = setup.backend.traits.free_host_reads
        self.state = HeadState(setup.heads(), None if self.on_host else self.plan.depth)
        self.temperature = upload([text.request.temperature], text.device, torch.float32) if text.noise else None

    def draft(self, text: Text, cache: Cache) -> Draft:
        return self.draft_to(self.plan, text, cache)

    def draft_to(
        self,
        plan: Plan,
        text: Text,
        cache: Cache,
        copied: Sequence[list[int]] = (),
        copy_probs: Sequence[list[float]] = (),
        advisor: Advisor | None = None,
    ) -> Draft:
        """Each row's copied chain competes with the head's tokens, and `advisor` may stop the draft early."""
        noisy = min(plan.levels, NOISY_LEVELS) if advisor else plan.levels if self.on_host else plan.depth
        inputs = DraftInputs(
            copied=upload(list(copied), text.device) if copied else None,
            copy_probs=upload(list(copy_probs), text.device, torch.float32) if copied else None,
            noise=text.noise.peek(text.rows, noisy) if text.noise else None,
            temperature=self.temperature,
        )
        arguments = (self.state.heads, self.state.roots(text, cache), plan, inputs)
        pool = ListPool if self.on_host else TensorPool
        tree, nodes_done = cache.launch(draft_likely, *arguments, pool, advisor, reach=plan.size + 1)
        return Draft(tree, plan.depth, nodes_done, plan.levels, copied)
