"""Lets transformers' `generate` prepare every call, and run those that speculation cannot serve."""

import functools
import inspect
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from transformers import GenerationMixin, StoppingCriteriaList, StopStringCriteria
from transformers.generation import GenerateDecoderOnlyOutput, GenerationMode

from selfspec.decoding.request import Request
from selfspec.decoding.text import Stats
from selfspec.errors import SelfSpecError
from selfspec.hf.parts import ModelParts, cache_keyword, check_tokens
from selfspec.loading.fine_tunes import needs_peft
from selfspec.runtime.hf_cache import cached_length, check_origin, is_plain_cache
from selfspec.runtime.methods import Choice
from selfspec.runtime.prefix_cache import Scope
from selfspec.runtime.runtime import Runtime
from selfspec.runtime.sequence import Sequence
from selfspec.utils.compat import dropped_mask_length, is_callers_cache, stock_loop

# Arguments that only transformers' own loops understand.
STOCK_ONLY = ("inputs_embeds", "assistant_model", "assistant_tokenizer", "custom_generate", "synced_gpus")
CACHE_KEYWORDS = ("cache", "past_key_values")
# Model arguments that the round handles itself.
UNDERSTOOD = ("attention_mask", "position_ids", "logits_to_keep", "use_cache", *CACHE_KEYWORDS)
MEDIA = {"pixel_values": "images", "pixel_values_videos": "videos", "input_features": "audio"}
SERVED_MODES = (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE)
STOCK_GENERATE = inspect.unwrap(GenerationMixin.generate).__code__
WATCHED_PIECE = 192  # tokens of a prompt between two reports of progress, on a CPU


class Obstacle(NamedTuple):
    """Names something that speculation cannot serve."""

    cause: str
    remedy: str = "leave it out of the call and of the model's generation config"

    @property
    def notice(self) -> str:
        return (
            f"Speculation cannot serve {self.cause}, so transformers' own generate runs instead. "
            f"For full speed, {self.remedy}."
        )


MISSHAPEN_MASK = Obstacle("an attention mask that is not shaped like `input_ids`", "give both the whole text")


class GenerateCall:
    """Takes one call of `generate` from its arguments to its result."""

    def __init__(
        self,
        runtime: Runtime,
        returns_cache: bool = True,
        scope: Scope | None = None,
        has_enough: Callable[[], bool] | None = None,
    ) -> None:
        """A result that is a dict holds a copy of the cache, as in transformers, unless not `returns_cache`.

        `scope` says whose texts the call may reuse, and by default follows the model's `remember`. `has_enough` can
        end a call of one row. It is asked after the streamer has had each token.
        """
        self.returns_cache = returns_cache
        self.scope = scope
        self.has_enough = has_enough
        self.runtime = runtime
        self.model = runtime.backend.parts.model
        self.tuned = runtime.tuned
        # Through the class, because a model that was exported for serving has had its `generate` replaced by ours.
        self.stock_generate = functools.partial(type(self.model).generate, self.model)
        self.cache_keyword = cache_keyword(self.model)

    def generate(self, choice: Choice, /, **arguments: Any) -> Any:
        with self._guarded(arguments.get("streamer")), torch.no_grad():
            prepared = self.prepare(choice, arguments)
            if isinstance(prepared, Obstacle):
                return self._fall_back(prepared, arguments)
            if prepared.streamer is not None:
                prepared.streamer.put(prepared.input_ids.cpu())
            return self._run(prepared, choice)

    def prepare(self, choice: Choice, arguments: dict[str, Any]) -> Request | Obstacle:
        self._check_prompt(arguments)
        return self._obstacle_in_model(choice) or self._obstacle_in_arguments(arguments) or self._prepare(arguments)

    def continue_prepared(
        self, choose: Callable[[], Choice], input_ids: torch.Tensor, prepared: dict[str, Any]
    ) -> Any:
        """Runs a call that transformers has prepared already, and whose streamer has had the prompt."""
        streamer = prepared.pop("streamer", None) or self._streamer_of_the_call()
        with self._guarded(streamer):
            self._check_prompt(prepared | {"input_ids": input_ids})
            choice = choose()
            request = self._obstacle_in_model(choice) or self._request(input_ids, streamer, **prepared)
            if not isinstance(request, Obstacle):
                return self._run(request, choice)
            self.runtime.notice(request.notice)
            mode = prepared["generation_config"].get_generation_mode()
            if mode in (GenerationMode.BEAM_SEARCH, GenerationMode.BEAM_SAMPLE):
                return stock_loop(self.model, beams=True)(input_ids, **prepared)
            if mode not in SERVED_MODES:
                raise SelfSpecError(f"custom_generate cannot run {request.cause}. Leave one of the two out.")
            return stock_loop(self.model, beams=False)(input_ids, streamer=streamer, **prepared)

    def _run(self, request: Request, choice: Choice) -> Any:
        """Drives a prepared request to its end, and returns what transformers would."""
        has_enough = self.has_enough
        if has_enough:
            request = replace(request, on_token=lambda token, logits: has_enough())
        with closing(Sequence(self.runtime, choice, request, self.scope)) as sequence:
            sequence.open()
            if self.runtime.watch_prefill:
                _prefill_in_pieces(sequence, self.runtime.watch_prefill)
            while not sequence.is_done:
                sequence.advance()
            sequence.finish()
        text = sequence.text
        if request.streamer is not None:
            request.streamer.end()
        if not request.config.return_dict_in_generate:
            return text.sequences
        output = GenerateDecoderOnlyOutput(
            sequences=text.sequences,
            scores=text.scores,
            logits=text.logits,
            **{self.cache_keyword: request.cache},
        )
        output.stats = text.stats
        return output

    def _fall_back(self, obstacle: Obstacle, arguments: dict[str, Any]) -> Any:
        """Leaves the call to transformers' own loop, or to peft's."""
        self.runtime.notice(obstacle.notice)
        if self.has_enough:
            criteria = [*(arguments.get("stopping_criteria") or ()), _as_criterion(self.has_enough)]
            arguments = arguments | {"stopping_criteria": StoppingCriteriaList(criteria)}
        generate = self.tuned.generate if self.tuned and needs_peft(self.tuned) else self.stock_generate
        output = generate(**arguments)
        if hasattr(output, "sequences"):
            ids = _prompt(arguments)
            prompt_length = 0 if ids is None else ids.shape[1]
            steps = output.sequences.shape[1] - prompt_length
            output.stats = Stats(new_tokens=steps * len(output.sequences), rounds=steps)
        return output

    @contextmanager
    def _guarded(self, streamer: Any) -> Iterator[None]:
        with self.runtime.lock:
            try:
                with self.runtime.surviving_exhaustion():
                    yield
            except BaseException:
                if streamer is not None:
                    streamer.end()  # or a reader on another thread would wait forever
                raise

    def _streamer_of_the_call(self) -> Any:
        """transformers gives it the prompt but does not pass it on, and its reader would wait forever."""
        frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code is STOCK_GENERATE)
        return next((f.f_locals.get("streamer") for f in frames if f.f_locals.get("self") is self.model), None)

    def _obstacle_in_model(self, choice: Choice) -> Obstacle | None:
        """Also refuses a method that needs a head, before the streamer sees anything."""
        method = self.tuned and needs_peft(self.tuned)
        if method:
            return Obstacle(method, "fine-tune with a plain LoRA")
        if self.runtime.backend.parts.is_bypassed:
            return Obstacle("a hook on the whole model", "remove it")
        self.runtime.follow_model()
        self.runtime.check(choice)
        return None

    def _request(self, input_ids: torch.Tensor, streamer: Any, **prepared: Any) -> Request | Obstacle:
        """Makes it from what transformers passes to a decoding method."""
        config = prepared.pop("generation_config")
        processors = prepared.pop("logits_processor")
        criteria = prepared.pop("stopping_criteria")
        given = prepared.get("attention_mask")
        mask = torch.ones(input_ids.shape, dtype=torch.bool) if given is None else given.bool().cpu()
        cache = prepared.get(self.cache_keyword)
        if obstacle := self._obstacle(config, mask, input_ids, prepared):
            return obstacle
        self._check_lengths(config, mask, cache)
        is_seen = (self.returns_cache and config.return_dict_in_generate) or is_callers_cache(cache)
        return Request(input_ids, mask, processors, criteria, config, cache if is_seen else None, streamer)

    def _setting(self, name: str, arguments: dict[str, Any]) -> Any:
        if name in arguments:
            return arguments[name]
        passed = getattr(arguments.get("generation_config"), name, None)
        return getattr(self.model.generation_config, name, None) if passed is None else passed

    def _obstacle_in_arguments(self, arguments: dict[str, Any]) -> Obstacle | None:
        if media := _media(arguments):
            return media
        for name in STOCK_ONLY:
            if arguments.get(name) is not None and arguments[name] is not False:
                return Obstacle(f"`{name}`")
        for name in ("token_healing", "cache_implementation", "dola_layers", "penalty_alpha"):
            if self._setting(name, arguments) not in (None, False, "dynamic", "hybrid"):
                return Obstacle(f"`{name}`")
        ids = _prompt(arguments)
        mask = arguments.get("attention_mask")
        if ids is not None and mask is not None and mask.shape != ids.shape:
            return MISSHAPEN_MASK
        return None

    def _prepare(self, arguments: dict[str, Any]) -> Request | Obstacle:
        """Lets transformers merge and check the arguments. It would drop the streamer and the tokenizer on the way."""
        arguments = dict(arguments)
        streamer = arguments.pop("streamer", None)
        tokenizer = arguments.pop("tokenizer", None)
        if stop_strings := self._setting("stop_strings", arguments):
            if tokenizer is None:
                raise SelfSpecError("stop_strings needs the model's tokenizer: pass tokenizer= to generate.")
            given = list(arguments.get("stopping_criteria") or ())
            if not any(type(criterion) is StopStringCriteria for criterion in given):  # as in stock, the user's wins
                given.insert(0, StopStringCriteria(tokenizer, stop_strings))
            arguments |= {"stopping_criteria": StoppingCriteriaList(given), "stop_strings": None}

        def capture(model: Any, input_ids: torch.Tensor, **prepared: Any) -> Request | Obstacle:
            return self._request(input_ids, streamer, **prepared)

        return self.stock_generate(**arguments, custom_generate=capture)

    def _obstacle(
        self, config: Any, mask: torch.Tensor, input_ids: torch.Tensor, prepared: dict[str, Any]
    ) -> Obstacle | None:
        parts = self.runtime.backend.parts
        mode = config.get_generation_mode()
        if mode not in SERVED_MODES:
            return Obstacle(mode.value.replace("_", " "), "decode greedily or sample, with one beam and no assistant")
        if media := _media(prepared):
            return media
        # A wrapper's processor marks the images' tokens even in plain text. Other families' token types mean more.
        marks = "token_type_ids" if self.model.config.model_type == "gemma3" else "mm_token_type_ids"
        for name, value in prepared.items():
            is_unset = value is None or value is False or (isinstance(value, dict) and not value)
            if not (name in UNDERSTOOD or is_unset or (name == marks and not value.any())):
                return Obstacle(f"`{name}`")
        cache = prepared.get(self.cache_keyword)
        if cache is not None and not is_plain_cache(cache, parts):
            return Obstacle(f"a {type(cache).__name__} of this kind", "pass a plain DynamicCache, or none")
        if mask.shape != input_ids.shape or dropped_mask_length(config) not in (None, mask.shape[1]):
            return MISSHAPEN_MASK
        if obstacle := _obstacle_in_padding(parts, mask, config.max_length):
            return obstacle
        if parts.prompt_limit and mask.shape[1] > parts.prompt_limit:
            return Obstacle(
                f"a prompt longer than the sliding_window of {parts.prompt_limit}, which this family then ignores",
                "shorten the prompt",
            )
        positions = prepared.get("position_ids")
        if positions is not None and not _same_positions(positions.cpu(), mask):
            return Obstacle("custom `position_ids`", "leave them out")
        threshold = parts.rope_threshold
        if threshold and config.max_length > threshold and (mask.shape[1] >= threshold or not config.use_cache):
            return Obstacle(
                f"more than {threshold} tokens on a model whose rope then changes with the length",
                "shorten the prompt" if config.use_cache else "leave use_cache on",
            )
        return None

    def _check_prompt(self, arguments: dict[str, Any]) -> None:
        ids = _prompt(arguments)
        parts = self.runtime.backend.parts
        if ids is None:
            if arguments.get("inputs_embeds") is None:  # then transformers starts from the BOS token
                check_tokens(torch.as_tensor(self._setting("bos_token_id", arguments) or 0), parts.config.vocab_size)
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
        if not _media(arguments):  # whose placeholders may lie outside the vocabulary
            check_tokens(ids, parts.config.vocab_size)
        for keyword in CACHE_KEYWORDS:
            check_origin(arguments.get(keyword), ids, arguments.get("attention_mask"))

    def _check_lengths(self, config: Any, mask: torch.Tensor, cache: Any) -> None:
        parts = self.runtime.backend.parts
        longest = int(mask.sum(1).max())
        if parts.position_table and longest > parts.position_table.num_embeddings:
            raise SelfSpecError(
                f"The prompt has {longest} tokens, but the model has only "
                f"{parts.position_table.num_embeddings} positions. Shorten the prompt."
            )
        past = cached_length(cache)
        if past >= mask.shape[1]:
            raise SelfSpecError(
                f"The cache holds {past} tokens, but the prompt has only {mask.shape[1]}. "
                "Pass the whole conversation, with at least one token that is not in the cache."
            )
        rows = len(cache.layers[parts.keyed[0]].keys) if past else len(mask)
        if rows != len(mask):
            raise SelfSpecError(f"The cache has {rows} rows, but this call has {len(mask)}.")


def _prefill_in_pieces(sequence: Sequence, watch: Callable[[int, int], None]) -> None:
    """Tells `watch` after each piece how many tokens are done, and how many there are."""
    piece = WATCHED_PIECE if sequence.backend.traits.pays_per_token else None
    total = sequence.left
    while sequence.left:
        sequence.advance(piece)
        watch(total - sequence.left, total)


def _as_criterion(has_enough: Callable[[], bool]) -> Callable[..., torch.Tensor]:
    return lambda ids, scores, **more: torch.full((len(ids),), has_enough(), device=ids.device)


def _prompt(arguments: dict[str, Any]) -> Any:
    return arguments["inputs"] if arguments.get("inputs") is not None else arguments.get("input_ids")


def _media(arguments: dict[str, Any]) -> Obstacle | None:
    given = (kind for name, kind in MEDIA.items() if arguments.get(name) is not None)
    return next((Obstacle(kind, "give text alone") for kind in given), None)


def _obstacle_in_padding(parts: ModelParts, mask: torch.Tensor, max_length: int) -> Obstacle | None:
    """Our rows hold no padding, so it must change nothing in stock's."""
    if not mask[:, -1].all():
        return Obstacle("right padding", "pad with padding_side='left'")
    if (any(parts.windows) or parts.is_hybrid) and (mask[:, :-1] & ~mask[:, 1:]).any():
        place = "the text of a hybrid" if parts.is_hybrid else "a sliding window"
        return Obstacle(f"padding inside {place}", "pad on the left alone")
    if parts.is_hybrid and not mask.all() and parts.minds_padding:
        return Obstacle("padding on a hybrid whose states take it in", "generate one row at a time")
    limit = parts.column_threshold
    if limit and max_length > limit and (len(mask) > 1 or not mask.all()):
        cause = f"a batch of more than {limit} tokens on a model whose attention counts columns"
        return Obstacle(cause, "generate one row at a time, without padding")
    return None


def _same_positions(positions: torch.Tensor, mask: torch.Tensor) -> bool:
    return positions.shape[-1] == mask.shape[1] and bool(((positions == mask.cumsum(1) - 1) | ~mask).all())
