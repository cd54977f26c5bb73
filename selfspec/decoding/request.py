"""A request is one call of `generate`, as transformers has prepared it."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Generator, Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList
from transformers.generation import logits_process, stopping_criteria


def _classes(module: Any, names: str) -> frozenset[type]:
    return frozenset(getattr(module, name) for name in names.split() if hasattr(module, name))


# Stock processors by what they read. Any other, a subclass too, may keep state and is called exactly as stock does.
WARPERS = _classes(  # the scores' values alone, so they suit a trimmed vocabulary too
    logits_process,
    """TemperatureLogitsWarper TopKLogitsWarper TopPLogitsWarper MinPLogitsWarper TypicalLogitsWarper
    EpsilonLogitsWarper EtaLogitsWarper LogitNormalization""",
)
STATELESS = WARPERS | _classes(  # and one row's text
    logits_process,
    """RepetitionPenaltyLogitsProcessor NoRepeatNGramLogitsProcessor MinLengthLogitsProcessor TopHLogitsWarper
    MinNewTokensLengthLogitsProcessor NoBadWordsLogitsProcessor SequenceBiasLogitsProcessor
    ForcedBOSTokenLogitsProcessor ForcedEOSTokenLogitsProcessor InfNanRemoveLogitsProcessor
    ExponentialDecayLengthPenalty SuppressTokensLogitsProcessor SuppressTokensAtBeginLogitsProcessor""",
)
STOCK_CRITERIA = _classes(stopping_criteria, "MaxLengthCriteria MaxTimeCriteria EosTokenCriteria StopStringCriteria")


@dataclass(frozen=True)
class Request:
    input_ids: Tensor
    mask: Tensor  # boolean, on the CPU: false on padding
    processors: LogitsProcessorList
    criteria: StoppingCriteriaList
    config: GenerationConfig
    cache: Any  # a transformers Cache that the caller will see again, or None
    streamer: Any
    generator: Generator | None = None  # of its samples, if that is not torch's own
    # Is told each token of a single row, with its logits if those are kept, and returns whether the text ends there.
    on_token: Callable[[int, Tensor | None], bool] | None = None

    @property
    def is_stateless(self) -> bool:
        """Says whether rows and tree nodes may be judged in any order."""
        stock_criteria = all(type(criterion) in STOCK_CRITERIA for criterion in self.criteria)
        return stock_criteria and self.has_stateless_processors

    @property
    def has_stateless_processors(self) -> bool:
        return all(type(processor) in STATELESS for processor in self.processors)

    @property
    def temperature(self) -> float:
        warpers = (step for step in self.processors if type(step) is logits_process.TemperatureLogitsWarper)
        return next((warper.temperature for warper in warpers), 1.0)

    @property
    def keeps_scores(self) -> bool:
        return bool(self.config.return_dict_in_generate and self.config.output_scores)

    @property
    def keeps_logits(self) -> bool:
        return bool(self.config.return_dict_in_generate and self.config.output_logits)

    @property
    def end_tokens(self) -> set[int]:
        return self.plain_stops[1]

    @cached_property
    def plain_stops(self) -> tuple[float, set[int]]:
        """The criteria have nothing to say before this length, unless the text ends in one of these tokens."""
        length = float("inf")
        tokens = set()
        for criterion in self.criteria:
            if type(criterion) is stopping_criteria.EosTokenCriteria:
                tokens.update(criterion.eos_token_id.flatten().tolist())
            elif type(criterion) is stopping_criteria.MaxLengthCriteria:
                length = min(length, criterion.max_length, criterion.max_position_embeddings or length)
            else:
                length = 0
        return length, tokens

    def processors_of(self, row: int) -> LogitsProcessorList:
        """Returns those for one row on its own. The repetition penalty knows each row's padding."""
        processors = LogitsProcessorList(self.processors)
        for index, processor in enumerate(processors):
            padding = getattr(processor, "prompt_ignore_length", None)
            if isinstance(padding, Tensor):
                processors[index] = copy.copy(processor)
                processors[index].prompt_ignore_length = padding[row : row + 1]
        return processors

    def warp(self, scores: Tensor) -> Tensor:
        """Applies temperature, top-k, top-p and their like to [rows, tokens]."""
        for processor in self.processors:
            if type(processor) in WARPERS:
                scores = processor(None, scores)
        return scores
