"""What every engine's file is made from."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from selfspec.adapter.files import Adapter
from selfspec.backends.vocabulary import commonest
from selfspec.exports.staging import Mismatch
from selfspec.heads.eagle3 import Design
from selfspec.models.parts import ModelParts
from selfspec.models.weights import head_like, row_reader

WIDER = 2  # an engine cannot add the context's tokens to the draft vocabulary, so it gets more of the common ones


@dataclass(frozen=True)
class Stored:
    """What an engine finds in an export."""

    tensors: dict[str, Tensor]
    tokens: Tensor
    taps: list[int]


@dataclass(frozen=True)
class StandaloneHead:
    """With an LM head of its own. It has no embedding, since the engines take the model's."""

    design: Design
    tensors: dict[str, Tensor]  # in bfloat16, under the names that vLLM and SGLang load
    tokens: Tensor  # the one that each row of `lm_head` stands for, rising
    config: Any  # the model's
    tokenizer: Any

    @classmethod
    @torch.no_grad()
    def of(cls, adapter: Adapter, parts: ModelParts, tokenizer: Any) -> "StandaloneHead":
        (exit,) = adapter.exits
        assert exit.design is not None
        tokens = commonest(adapter.token_counts, WIDER * adapter.config.vocabulary).sort().values
        like = head_like(parts)
        tensors = adapter.heads[exit.layer] | {
            "lm_head.weight": row_reader(parts.lm_head, like)(tokens.to(like.device))
        }
        tensors = {name: tensor.to("cpu", torch.bfloat16).contiguous() for name, tensor in tensors.items()}
        return cls(exit.design, tensors, tokens, parts.config, tokenizer)

    def check(self, stored: Stored) -> None:
        """An engine given a wrong head still writes the right text, only slower, so no one else would notice."""
        for name, tensor in self.tensors.items():
            found = stored.tensors.get(name)
            if found is None or not (found.isfinite().all() and torch.equal(found.float(), tensor.float())):
                raise Mismatch(f"its tensor {name} is not the head's")
        if not torch.equal(stored.tokens, self.tokens) or stored.taps != list(self.design.taps):
            raise Mismatch("its tokens or taps are not the head's")

    @property
    def has_every_token(self) -> bool:
        return len(self.tokens) == self.config.vocab_size

    @property
    def context(self) -> int:
        return getattr(self.config, "max_position_embeddings", None) or 2048
