"""Makes an order of a request, or refuses it. All that can be checked is checked here, before the queue."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from transformers import LogitsProcessor, LogitsProcessorList

from selfspec.chat.families import HERMES
from selfspec.chat.reading import Reader, StopStrings
from selfspec.chat.rendering import decode
from selfspec.chat.templates import ChatTemplate
from selfspec.chat.turns import SAMPLING, sampling_arguments
from selfspec.errors import SelfSpecError
from selfspec.server.answers import Answer, Order
from selfspec.server.bodies import MAX_ANSWERS, Body, ChatBody, CompletionBody, Function, NamedChoice, joined
from selfspec.server.errors import ApiError
from selfspec.server.grammars import Grammar, Vocabulary, check_size
from selfspec.server.jobs import Job, PieceQueue
from selfspec.server.logprobs import Speller
from selfspec.server.processors import Constraint, Penalties, StrictCalls, WholeAnswer
from selfspec.server.prompts import Encoder
from selfspec.server.served_models import Served, ServedModels
from selfspec.server.sharing import Client, Prompt

logger = logging.getLogger(__name__)

MAX_PROMPT_TOKENS = 262_144  # of all a request's prompts, or of a count, unless the context is longer
MAX_ECHOED = 250_000  # logprobs of a request's prompts, with their alternatives
COMPLETION_TOKENS = 16  # OpenAI's default
# A grammar alone says where its answer ends.
ANY_LENGTH = {"min_length": 0, "min_new_tokens": None, "forced_eos_token_id": None}


def context_length(models: ServedModels, limit: int | None) -> int:
    own = getattr(models.model.config.get_text_config(), "max_position_embeddings", None)
    if limit and own and limit > own:
        raise SelfSpecError(f"--max-model-len is {limit}, but the model has only {own} positions. Lower it.")
    if not (length := limit or own):
        raise SelfSpecError("The model's config does not say how many tokens it can hold. Give --max-model-len.")
    return length


class Preparer:
    """For one of the served names."""

    def __init__(self, models: ServedModels, served: Served, context: int) -> None:
        self.served = served
        self.tokenizer = served.tokenizer
        self.context = context
        self.defaults = models.model.generation_config
        self.template = ChatTemplate.of(served.model, self.tokenizer, served.ends)
        self.size = self.template.vocabulary_size
        self.encoder = Encoder(self.template, context)
        if self.template.has_grammar and not self.template.knows_calls:
            logger.warning("%s writes tool calls in an unknown way, so its prompts will ask for another.", served.name)
        self._vocabulary: Vocabulary | None = None

    def prepare(self, body: Body, client: Client) -> Order:
        if isinstance(body, ChatBody):
            prompt, text, transcript = self.encoder.chat(body)
            prompts = [prompt]
            lengths = [self._length(body, prompt.tokens, "messages", self.context)]
        else:
            assert isinstance(body, CompletionBody)
            prompts = self._prompts(body)
            text = ""
            transcript = None
            lengths = [self._length(body, prompt.tokens, "prompt", COMPLETION_TOKENS) for prompt in prompts]
        echo = isinstance(body, CompletionBody) and body.echo
        prediction = self.encoder.prediction(joined(body.prediction.content)) if body.prediction else []

        def make(index: int, queue: PieceQueue) -> Answer:
            place, repeat = divmod(index, body.n)
            tokens = prompts[place].tokens
            shown = ""
            if isinstance(body, ChatBody):
                reader, constraints = self._reply(body, text, tokens)
            else:
                reader = Reader(self.tokenizer, self.template.special, StopStrings(body.stop), before=tokens)
                constraints = [self._json(body, None)]
                shown = self._text(body, place)
            arguments = self._arguments(body, len(tokens), lengths[place], constraints)
            seed = body.seed if body.seed is None or not repeat else (body.seed + repeat) % 2**64
            basics = self.served, client, prompts[place], transcript, arguments, seed, reader, queue
            job = Job(*basics, logprobs=body.alternatives, echo=echo, prediction=prediction)
            speller = (
                None
                if job.logprobs is None
                else Speller(self._vocabulary_for("logprobs"), self.template.special.keys(), shown)
            )
            return Answer(index, job, shown if job.echo else None, speller)

        return Order(self.served.name, len(prompts) * body.n, sum(len(prompt.tokens) for prompt in prompts), make)

    def count(self, body: ChatBody) -> int:
        """Clients count to learn by how much a chat is too long, so the context is no limit."""
        return len(Encoder(self.template, max(self.context, MAX_PROMPT_TOKENS)).chat(body)[0].tokens)

    def _prompts(self, body: CompletionBody) -> list[Prompt]:
        if len(body.prompt) * body.n > MAX_ANSWERS:
            raise ApiError(f"A request can have {MAX_ANSWERS} answers. Lower n, or give fewer prompts.", "n")
        if body.max_tokens == 0 and not body.echo:
            raise ApiError("max_tokens is 0, which asks for nothing without echo. Raise it.", "max_tokens")
        prompts = []
        total = 0
        most = max(self.context, MAX_PROMPT_TOKENS)
        for prompt in map(self.encoder.completion, body.prompt):
            if len(prompt.tokens) > self.context:
                raise ApiError.too_long("prompt", self.context, len(prompt.tokens))
            if (total := total + len(prompt.tokens)) > most:
                raise ApiError(f"A request's prompts can have {most} tokens in all. Give fewer.", "prompt")
            prompts.append(prompt)
        if body.echo and body.logprobs is not None and total * body.n * (1 + body.logprobs) > MAX_ECHOED:
            raise ApiError(f"echo can report {MAX_ECHOED} logprobs. Lower logprobs, or give fewer prompts.", "echo")
        return prompts

    def _text(self, body: Body, place: int) -> str:
        """A raw prompt's, if the reply has a use for it."""
        if not (isinstance(body, CompletionBody) and (body.echo or body.logprobs is not None)):
            return ""
        prompt = body.prompt[place]
        return prompt if isinstance(prompt, str) else decode(self.tokenizer, prompt)

    def _arguments(
        self, body: Body, start: int, length: int, constraints: list[LogitsProcessor | None]
    ) -> dict[str, Any]:
        """Of `generate`, for an answer that follows `start` tokens."""
        processors = LogitsProcessorList(filter(None, constraints))
        if body.logit_bias or body.frequency_penalty or body.presence_penalty:
            processors.insert(0, Penalties(body, start, self.size))
        arguments = sampling_arguments(body.model_dump(include=set(SAMPLING)), self.defaults.do_sample)
        arguments |= self.template.arguments()
        if any(isinstance(constraint, WholeAnswer) for constraint in constraints):
            for param in (name for name in ("ignore_eos", "min_tokens") if getattr(body, name)):
                raise ApiError(f"The schema says where this answer ends. Leave out {param}.", param)
            arguments |= ANY_LENGTH
        if body.min_tokens > length:
            raise ApiError(f"The answer can have {length} tokens at most. Lower min_tokens.", "min_tokens")
        if body.min_tokens and not body.ignore_eos:
            arguments["min_new_tokens"] = body.min_tokens
        if body.ignore_eos:
            arguments["eos_token_id"] = None
        return arguments | {"max_new_tokens": length, "logits_processor": processors}

    def _length(self, body: Body, prompt: list[int], param: str, default: int) -> int:
        """The most tokens that the answer may have."""
        if not prompt:
            raise ApiError(f"{param} is empty. Give some text.", param)
        if not 0 <= min(prompt) <= max(prompt) < self.size:
            raise ApiError(f"{param} holds a token that is not between 0 and {self.size - 1}.", param)
        if (room := self.context - len(prompt)) < (body.max_tokens != 0):
            raise ApiError.too_long(param, self.context, len(prompt))
        limits = body.model_dump(include={"max_tokens", "max_completion_tokens"}, exclude_none=True)
        if len(set(limits.values())) > 1:
            raise ApiError("max_tokens and max_completion_tokens differ. Give one of them.", "max_tokens")
        return min(room, *limits.values() or [default])

    def _reply(self, body: ChatBody, prompt: str, tokens: list[int]) -> tuple[Reader, list[LogitsProcessor | None]]:
        """How a chat's reply is read, and what it is held to."""
        functions = _callable_functions(body)
        reasoning = self.template.reasoning
        several = body.parallel_tool_calls and not isinstance(body.tool_choice, NamedChoice)
        if body.continue_final_message:
            if body.response_format.type != "text" or (functions and body.tool_choice != "auto"):
                message = "continue_final_message: an answer in a schema, or a forced call, cannot be continued."
                raise ApiError(f"{message} End with a user's message.", "continue_final_message")
            begun = joined(body.messages[-1].content).lstrip()
            prompt = reasoning.open if begun.startswith(reasoning.open) and reasoning.close not in begun else prompt
        if not functions:
            constraint = self._json(body, prompt)
        elif body.tool_choice != "auto":
            check_size([function.parameters for function in functions.values()], "tools")
            constraint = self._whole(lambda grammar: grammar.calls([*functions.values()], several), prompt, "tools")
        elif body.response_format.type != "text":
            constraint = self._json(body, prompt, _held(functions), several)
        else:
            constraint = self._free_calls(functions, prompt)
        reader = self.template.reader(
            prompt,
            {name: function.parameters for name, function in functions.items()},
            several=several,
            stops=body.stop,
            is_forced=isinstance(constraint, WholeAnswer),
            ignores_ends=body.ignore_eos,
            before=tokens if body.continue_final_message else (),
        )
        return reader, [self.template.budget(prompt, body.reasoning_effort, body.thinking_token_budget), constraint]

    def _json(
        self, body: Body, prompt: str | None, functions: list[Function] | None = None, several: bool = False
    ) -> Constraint | None:
        """With `functions`, the model may call those instead."""
        if (wanted := body.response_format).type == "text":
            return None
        check_size([wanted.schema_to_fit, *(function.parameters for function in functions or ())], "response_format")

        def write(grammar: Grammar) -> str:
            answer = grammar.answer(wanted.schema_to_fit, not wanted.json_schema or wanted.json_schema.strict)
            return f"({answer} | {grammar.calls(functions, several)})" if functions else answer

        return self._whole(write, prompt, "response_format")

    def _whole(self, write: Callable[[Grammar], str], prompt: str | None, param: str) -> Constraint:
        """`prompt` is a chat's. A raw completion has no reasoning, and no family's markers."""
        grammar = Grammar(self._vocabulary_for(param), HERMES if prompt is None else self.template.family)
        reasoning = self.template.reasoning
        first = answer = write(grammar)
        if prompt is not None and self.template.reasons and not reasoning.is_closed_by(prompt):
            first = grammar.or_reasoning(answer, reasoning)
        sources = grammar.source(first), grammar.source(grammar.after_reasoning(answer, reasoning))
        return WholeAnswer(*sources, grammar.vocabulary, reasoning, prompt or "", param)

    def _free_calls(self, functions: Mapping[str, Function], prompt: str) -> Constraint | None:
        family = self.template.family
        if not (strict := [function.parameters for function in functions.values() if function.strict]):
            return None
        if not self.template.has_grammar:
            remedy = 'Set tool_choice to "required" or to a function, or leave out strict.'
            raise ApiError(f"There is no grammar for this model's calls, so they cannot be strict. {remedy}", "tools")
        check_size(strict, "tools")
        grammar = Grammar(self._vocabulary_for("tools"), family)
        source = grammar.source(grammar.calls(_held(functions), several=not family.is_closed))
        return StrictCalls(source, family, functions, grammar.vocabulary, self.template.reasoning, prompt, "tools")

    def _vocabulary_for(self, param: str) -> Vocabulary:
        if self._vocabulary is None:
            self._vocabulary = Vocabulary(self.tokenizer, self.size, self.template.ends, param)
        return self._vocabulary


def _held(functions: Mapping[str, Function]) -> list[Function]:
    """Where the model is free to call, only a strict function's arguments are held to its schema."""
    return [one if one.strict else one.model_copy(update={"parameters": {}}) for one in functions.values()]


def _callable_functions(body: ChatBody) -> dict[str, Function]:
    functions = {tool.function.name: tool.function for tool in body.tools}
    choice = body.tool_choice
    if len(functions) < len(body.tools):
        raise ApiError("Two tools have the same name. Rename one.", "tools")
    if isinstance(choice, NamedChoice):
        if (name := choice.function.name) not in functions:
            raise ApiError(f"tool_choice names {name}, which is not in tools.", "tool_choice")
        return {name: functions[name]}
    if choice == "required" and not functions:
        raise ApiError("tool_choice requires a call, but there are no tools. Give some.", "tool_choice")
    return {} if choice == "none" else functions
