"""A request's sampling fields, as arguments of `generate`."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor

from selfspec.server.bodies import Body
from selfspec.server.errors import ApiError

COLDEST = 1e-5  # a lower temperature would overflow the scores


def sampling_arguments(body: Body, samples_by_default: bool) -> dict[str, Any]:
    """What the request leaves out comes from the model's generation config, as in `generate`."""
    arguments = body.model_dump(include={"repetition_penalty"}, exclude_none=True)
    warpers = body.model_dump(include={"temperature", "top_p", "top_k", "min_p"}, exclude_none=True)
    if body.top_k == -1:
        warpers["top_k"] = 0
    if body.temperature is None:
        narrows = body.top_p not in (None, 1) or warpers.get("top_k") or body.min_p
        samples = bool(samples_by_default or narrows)
    else:
        samples = body.temperature >= COLDEST
    return arguments | {"do_sample": samples} | (warpers if samples else {})


class Penalties(LogitsProcessor):
    """OpenAI's `logit_bias` and its two penalties, which count the answer's tokens but not the prompt's."""

    def __init__(self, body: Body, prompt_length: int, vocabulary: int) -> None:
        self.frequency, self.presence, self.start = body.frequency_penalty, body.presence_penalty, prompt_length
        self._counts: Counter[int] = Counter()
        self._bias = torch.zeros(vocabulary)
        for token, bias in body.logit_bias.items():
            if int(token) >= vocabulary:
                raise ApiError(f"logit_bias: {token} is no token. The ids end at {vocabulary - 1}.", "logit_bias")
            self._bias[int(token)] = bias

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if input_ids.shape[1] > self.start:
            token = int(input_ids[0, -1])
            self._bias[token] -= self.frequency + (0 if self._counts[token] else self.presence)
            self._counts[token] += 1
        self._bias = self._bias.to(scores.device)
        return scores + self._bias
