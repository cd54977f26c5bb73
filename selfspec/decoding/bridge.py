"""The bridge to transformers' `generate`: it prepares every call, and runs those that speculation cannot serve."""

import functools
import inspect
import logging
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import GenerationMixin, StoppingCriteriaList, StopStringCriteria
from transformers.generation import GenerateDecoderOnlyOutput, GenerationMode

from selfspec.decoding.caches import is_plain_cache
from selfspec.decoding.engine import Engine
from selfspec.decoding.generation import Generation
from selfspec.decoding.ledger import Stats
from selfspec.decoding.methods import Method
from selfspec.decoding.request import Request
from selfspec.errors import SelfSpecError
from selfspec.runtime.family import cache_keyword, check_tokens
from selfspec.runtime.fine_tunes import needs_peft

logger = logging.getLogger(__name__)

# Arguments that only transformers' own loops understand.
STOCK_ONLY = ("inputs_embeds", "assistant_model", "assistant_tokenizer", "custom_generate", "synced_gpus")
# Model arguments that the round handles itself.
UNDERSTOOD = ("attention_mask", "position_ids", "logits_to_keep", "use_cache", "cache", "past_key_values")
SERVED_MODES = (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE)
STOCK_GENERATE = inspect.unwrap(GenerationMixin.generate).__code__
MISSHAPEN_MASK = "an attention mask that is not shaped like `input_ids`"


class Bridge:
    def __init__(self, engine: Engine, tuned: Any = None) -> None:
        """`tuned` is the PeftModel around the engine's model, if there is one."""
        self.engine, self.model, self.tuned = engine, engine.runner.anatomy.model, tuned
        # Through the class, because a model that was exported for serving has had its `generate` replaced by ours.
        self.stock_generate = functools.partial(type(self.model).generate, self.model)
        self.cache_keyword = cache_keyword(self.model)
        self._noticed: set[str] = set()

    def generate(self, method: Method, /, **arguments: Any) -> Any:
        with self.engine.lock, torch.no_grad(), _ending_on_failure(arguments.get("streamer")):
            self._check_prompt(arguments)
            if obstacle := self._obstacle_in_model(method) or self._obstacle_in_arguments(arguments):
                return self._fall_back(obstacle, arguments)
            if isinstance(prepared := self._prepare(arguments), str):
                return self._fall_back(prepared, arguments)
            if prepared.streamer is not None:
                prepared.streamer.put(prepared.input_ids.cpu())
            return self._run(prepared, method)

    def continue_prepared(
        self, choose: Callable[[], Method], input_ids: torch.Tensor, prepared: dict[str, Any]
    ) -> Any:
        """For a call that transformers has prepared already, and whose streamer has had the prompt."""
        streamer = prepared.pop("streamer", None) or self._streamer_of_the_call()
        with self.engine.lock, _ending_on_failure(streamer):
            self._check_prompt({"input_ids": input_ids})
            method = choose()
            request = self._obstacle_in_model(method) or self._request(input_ids, streamer, **prepared)
            if not isinstance(request, str):
                return self._run(request, method)
            self._notice_stock(request)
            mode = prepared["generation_config"].get_generation_mode()
            if mode in (GenerationMode.BEAM_SEARCH, GenerationMode.BEAM_SAMPLE):
                return self.model._beam_search(input_ids, **prepared)
            if mode not in SERVED_MODES:
                raise SelfSpecError(f"custom_generate cannot run {request}. Leave one of the two out.")
            return self.model._sample(input_ids, streamer=streamer, **prepared)

    def _streamer_of_the_call(self) -> Any:
        """transformers gives it the prompt but does not pass it on, and its reader would wait forever."""
        frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code is STOCK_GENERATE)
        return next((f.f_locals.get("streamer") for f in frames if f.f_locals.get("self") is self.model), None)

    def _obstacle_in_model(self, method: Method) -> str | None:
        """Also refuses a method that needs a head, before the streamer sees anything."""
        if obstacle := self.tuned and needs_peft(self.tuned):
            return obstacle
        if self.engine.runner.anatomy.is_bypassed:
            return "a hook on the whole model"
        self.engine.follow_model()
        self.engine.round_for(method)
        return None

    def _run(self, request: Request, method: Method) -> Any:
        generation = Generation(self.engine, request, method)
        if method.is_sampled and request.config.do_sample and not generation.uses_rules:
            self._notice(
                f"Custom processors or criteria see only emitted tokens, so speculation={method.name!r} accepts "
                "its drafts by matching. The distribution is the same."
            )
        ledger = generation.run()
        if request.streamer is not None:
            request.streamer.end()
        if not request.config.return_dict_in_generate:
            return ledger.sequences
        output = GenerateDecoderOnlyOutput(
            sequences=ledger.sequences,
            scores=ledger.scores,
            logits=ledger.logits,
            **{self.cache_keyword: request.cache},
        )
        output.stats = ledger.stats
        return output

    def _request(self, input_ids: torch.Tensor, streamer: Any, **prepared: Any) -> Request | str:
        """From what transformers passes to a decoding method. A string says what speculation cannot serve."""
        config = prepared.pop("generation_config")
        processors, criteria = prepared.pop("logits_processor"), prepared.pop("stopping_criteria")
        given = prepared.get("attention_mask")
        mask = torch.ones(input_ids.shape, dtype=torch.bool) if given is None else given.bool().cpu()
        cache = prepared.get(self.cache_keyword)
        if obstacle := self._obstacle(config, mask, input_ids, prepared):
            return obstacle
        self._check_lengths(config, mask, cache)
        is_seen = config.return_dict_in_generate or getattr(cache, "_is_user_defined", False)
        return Request(input_ids, mask, processors, criteria, config, cache if is_seen else None, streamer)

    def _notice(self, message: str) -> None:
        if message not in self._noticed:
            self._noticed.add(message)
            logger.warning(message)

    def _notice_stock(self, obstacle: str) -> None:
        self._notice(f"Speculation cannot serve {obstacle}, so transformers' own generate runs instead.")

    def _setting(self, name: str, arguments: dict[str, Any]) -> Any:
        if name in arguments:
            return arguments[name]
        passed = getattr(arguments.get("generation_config"), name, None)
        return getattr(self.model.generation_config, name, None) if passed is None else passed

    def _obstacle_in_arguments(self, arguments: dict[str, Any]) -> str | None:
        for name in STOCK_ONLY:
            if arguments.get(name) is not None and arguments[name] is not False:
                return f"`{name}`"
        for name in ("token_healing", "cache_implementation", "dola_layers", "penalty_alpha"):
            if self._setting(name, arguments) not in (None, False, "dynamic", "hybrid"):
                return f"`{name}`"
        ids, mask = _prompt(arguments), arguments.get("attention_mask")
        if ids is not None and mask is not None and mask.shape != ids.shape:
            return MISSHAPEN_MASK
        return None

    def _prepare(self, arguments: dict[str, Any]) -> Request | str:
        """Lets transformers merge and check the arguments. It would drop the streamer and the tokenizer on the way."""
        arguments = dict(arguments)
        streamer, tokenizer = arguments.pop("streamer", None), arguments.pop("tokenizer", None)
        if stop_strings := self._setting("stop_strings", arguments):
            if tokenizer is None:
                raise SelfSpecError("stop_strings needs the model's tokenizer: pass tokenizer= to generate.")
            given = list(arguments.get("stopping_criteria") or ())
            if not any(type(criterion) is StopStringCriteria for criterion in given):  # as in stock, the user's wins
                given.insert(0, StopStringCriteria(tokenizer, stop_strings))
            arguments |= {"stopping_criteria": StoppingCriteriaList(given), "stop_strings": None}

        def capture(model: Any, input_ids: torch.Tensor, **prepared: Any) -> Request | str:
            return self._request(input_ids, streamer, **prepared)

        return self.stock_generate(**arguments, custom_generate=capture)

    def _obstacle(
        self, config: Any, mask: torch.Tensor, input_ids: torch.Tensor, prepared: dict[str, Any]
    ) -> str | None:
        anatomy = self.engine.runner.anatomy
        if (mode := config.get_generation_mode()) not in SERVED_MODES:
            return mode.value.replace("_", " ")
        for name, value in prepared.items():
            if name not in UNDERSTOOD and value is not None and value is not False:
                return f"`{name}`"
        cache = prepared.get(self.cache_keyword)
        if cache is not None and not is_plain_cache(cache):
            return f"a {type(cache).__name__} of this kind"
        if mask.shape != input_ids.shape or getattr(config, "_mask_length", mask.shape[1]) != mask.shape[1]:
            return MISSHAPEN_MASK
        if not mask[:, -1].all():
            return "right padding"
        if any(anatomy.windows) and (mask[:, :-1] & ~mask[:, 1:]).any():
            return "padding inside a sliding window"
        positions = prepared.get("position_ids")
        if positions is not None and not _same_positions(positions.cpu(), mask):
            return "custom `position_ids`"
        if anatomy.rope_threshold and config.max_length > anatomy.rope_threshold:
            return f"more than {anatomy.rope_threshold} tokens on a model whose rope then changes with the length"
        return None

    def _check_prompt(self, arguments: dict[str, Any]) -> None:
        ids = _prompt(arguments)
        if ids is None:
            return
        if not isinstance(ids, torch.Tensor) or ids.ndim != 2 or ids.is_floating_point():
            raise SelfSpecError(
                "The prompt must be a [batch, length] tensor of token ids. "
                "Call generate(**tokenizer(text, return_tensors='pt'))."
            )
        if arguments.get("inputs_embeds") is None and not ids.numel():
            raise SelfSpecError(
                "The prompt is empty. Give at least one token, or no prompt to start from the BOS token."
            )
        check_tokens(ids, self.engine.runner.anatomy.config.vocab_size)

    def _check_lengths(self, config: Any, mask: torch.Tensor, cache: Any) -> None:
        anatomy, longest = self.engine.runner.anatomy, int(mask.sum(1).max())
        if anatomy.position_table and longest > anatomy.position_table.num_embeddings:
            raise SelfSpecError(
                f"The prompt has {longest} tokens, but the model has only "
                f"{anatomy.position_table.num_embeddings} positions. Shorten the prompt."
            )
        past = 0 if cache is None else cache.get_seq_length()
        if past >= mask.shape[1]:
            raise SelfSpecError(
                f"The cache holds {past} tokens, but the prompt has only {mask.shape[1]}. "
                "Pass the whole conversation, with at least one token that is not in the cache."
            )
        if past and len(cache.layers[0].keys) != len(mask):
            raise SelfSpecError(f"The cache has {len(cache.layers[0].keys)} rows, but this call has {len(mask)}.")

    def _fall_back(self, obstacle: str, arguments: dict[str, Any]) -> Any:
        self._notice_stock(obstacle)
        output = (self.tuned.generate if self.tuned and needs_peft(self.tuned) else self.stock_generate)(**arguments)
        if hasattr(output, "sequences"):
            ids = _prompt(arguments)
            steps = output.sequences.shape[1] - (0 if ids is None else ids.shape[1])
            output.stats = Stats(new_tokens=steps * len(output.sequences), rounds=steps)
        return output


@contextmanager
def _ending_on_failure(streamer: Any) -> Iterator[None]:
    """Or a reader on another thread would wait forever."""
    try:
        yield
    except BaseException:
        if streamer is not None:
            streamer.end()
        raise


def _prompt(arguments: dict[str, Any]) -> Any:
    return arguments["inputs"] if arguments.get("inputs") is not None else arguments.get("input_ids")


def _same_positions(positions: torch.Tensor, mask: torch.Tensor) -> bool:
    return positions.shape[-1] == mask.shape[1] and bool(((positions == mask.cumsum(1) - 1) | ~mask).all())
