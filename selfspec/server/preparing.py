"""Makes a request's prompts and answers, or refuses it. All that can be checked is checked here, before the queue."""

import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from transformers import LogitsProcessor, LogitsProcessorList

from selfspec.chat.families import HERMES
from selfspec.chat.reading import Reader, StopStrings
from selfspec.chat.rendering import decode
from selfspec.chat.templates import ChatTemplate
from selfspec.chat.turns import SAMPLING, sampling_arguments
from selfspec.errors import SelfSpecError
from selfspec.server.answers import Answer
from selfspec.server.errors import ApiError
from selfspec.server.grammars import Grammar, check_size
from selfspec.server.logprobs import Speller
from selfspec.server.processors import Constraint, Penalties, StrictCalls, WholeAnswer
from selfspec.server.prompts import Encoder
from selfspec.server.protocols.chat import ChatBody, NamedChoice
from selfspec.server.protocols.completions import MAX_ANSWERS, CompletionBody, GenerationBody
from selfspec.server.protocols.history import joined
from selfspec.server.protocols.tools import Function
from selfspec.server.served_models import Served, ServedModels
from selfspec.server.sharing import Client, EncodedPrompt
from selfspec.server.vocabulary import GrammarVocabulary

logger = logging.getLogger(__name__)

MAX_PROMPT_TOKENS = 262_144  # of all a request's prompts, or of a count, unless the context is longer
MAX_ECHOED = 250_000  # logprobs of a request's prompts, with their alternatives
MAX_LOGPROBS = 250_000  # of a request's answers, with their alternatives; each takes some 500 bytes until it is sent
COMPLETION_TOKENS = 16  # OpenAI's default
# A grammar alone says where its answer ends.
ANY_LENGTH = {"min_length": 0, "min_new_tokens": None, "forced_eos_token_id": None}


def context_length(models: ServedModels, limit: int | None) -> int:
    own = getattr(models.model.config.get_text_config(), "max_position_embeddings", None)
    if limit and own and limit > own:
        raise SelfSpecError(f"--max-model-len is {limit}, but the model has only {own} positions. Lower it.")
    length = limit or own
    if not length:
        raise SelfSpecError("The model's config does not say how many tokens it can hold. Give --max-model-len.")
    return length


def within_limit(body: GenerationBody, context: int) -> GenerationBody:
    """Refuses a request for too many logprobs. A chat that names no length gets the longest that is allowed."""
    if body.alternatives is None:
        return body
    prompts = len(body.prompt) if isinstance(body, CompletionBody) else 1
    longest = MAX_LOGPROBS // (prompts * body.n * (1 + body.alternatives))
    for param, tokens in body.limits.items():
        if min(tokens, context) > longest:
            message = f"A request can report {MAX_LOGPROBS} logprobs, with their alternatives."
            raise ApiError(f"{message} Lower {param} to {longest}, or ask for fewer answers or alternatives.", param)
    if isinstance(body, ChatBody) and not body.limits:
        return body.model_copy(update={"max_tokens": longest})
    return body


class Preparer:
    """Checks the requests for one served name, and makes their prompts and answers."""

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
        self._vocabulary: GrammarVocabulary | None = None

    def prompts(self, body: GenerationBody) -> list[EncodedPrompt]:
        """Returns a chat's one prompt, or a completion's several, if they can be answered."""
        if isinstance(body, CompletionBody):
            prompts = self._raw_prompts(body)
            param = "prompt"
        else:
            assert isinstance(body, ChatBody)
            prompts = [self.encoder.chat(body)]
            param = "messages"
            self._check_tokens(prompts[0].tokens, param)
        least_room = 0 if body.max_tokens == 0 else 1
        for prompt in prompts:
            if len(prompt.tokens) + least_room > self.context:
                raise ApiError.too_long(param, self.context, len(prompt.tokens))
        if len(set(body.limits.values())) > 1:
            raise ApiError("max_tokens and max_completion_tokens differ. Give one of them.", "max_tokens")
        return prompts

    def answers(self, body: GenerationBody, client: Client, prompts: list[EncodedPrompt]) -> Iterator[Answer]:
        """Makes `body.n` answers for each prompt, each only when it is asked for."""
        prediction = self.encoder.prediction(joined(body.prediction.content)) if body.prediction else []
        for index in range(len(prompts) * body.n):
            yield self._answer(body, client, prompts[index // body.n], index, prediction)

    def count(self, body: ChatBody) -> int:
        """Clients count to learn by how much a chat is too long, so the context is no limit."""
        encoder = Encoder(self.template, max(self.context, MAX_PROMPT_TOKENS))
        return len(encoder.chat(body).tokens)

    def _answer(
        self, body: GenerationBody, client: Client, prompt: EncodedPrompt, index: int, prediction: list[int]
    ) -> Answer:
        if isinstance(body, ChatBody):
            reader, constraints = self._reply(body, prompt.text, prompt.tokens)
        else:
            reader = Reader(self.tokenizer, self.template.special, StopStrings(body.stop), before=prompt.tokens)
            constraints = [self._json(body, None)]
        return Answer(
            ids=prompt.tokens,
            arguments=self._arguments(body, len(prompt.tokens), constraints),
            seed=_seed(body.seed, repeat=index % body.n),
            variant=self.served,
            logprobs=body.alternatives,
            echo=isinstance(body, CompletionBody) and body.echo,
            prediction=prediction,
            index=index,
            served=self.served,
            client=client,
            prompt=prompt,
            reader=reader,
            speller=self._speller(body, prompt),
        )

    def _raw_prompts(self, body: CompletionBody) -> list[EncodedPrompt]:
        if len(body.prompt) * body.n > MAX_ANSWERS:
            raise ApiError(f"A request can have {MAX_ANSWERS} answers. Lower n, or give fewer prompts.", "n")
        if body.max_tokens == 0 and not body.echo:
            raise ApiError("max_tokens is 0, which asks for nothing without echo. Raise it.", "max_tokens")
        most = max(self.context, MAX_PROMPT_TOKENS)
        prompts = []
        total = 0
        for given in body.prompt:
            tokens = self.encoder.completion(given)
            if len(tokens) > self.context:
                raise ApiError.too_long("prompt", self.context, len(tokens))
            total += len(tokens)
            if total > most:
                raise ApiError(f"A request's prompts can have {most} tokens in all. Give fewer.", "prompt")
            self._check_tokens(tokens, "prompt")
            prompts.append(EncodedPrompt(tokens, self._shown(body, given)))
        if body.echo and body.logprobs is not None and total * body.n * (1 + body.logprobs) > MAX_ECHOED:
            raise ApiError(f"echo can report {MAX_ECHOED} logprobs. Lower logprobs, or give fewer prompts.", "echo")
        return prompts

    def _shown(self, body: CompletionBody, prompt: str | list[int]) -> str:
        """Returns a raw prompt's text, if the reply has a use for it."""
        if not body.echo and body.logprobs is None:
            return ""
        return prompt if isinstance(prompt, str) else decode(self.tokenizer, prompt)

    def _speller(self, body: GenerationBody, prompt: EncodedPrompt) -> Speller | None:
        if body.alternatives is None:
            return None
        shown = prompt.text if isinstance(body, CompletionBody) else ""
        return Speller(self._vocabulary_for("logprobs"), self.template.special.keys(), shown)

    def _arguments(
        self, body: GenerationBody, start: int, constraints: list[LogitsProcessor | None]
    ) -> dict[str, Any]:
        """Returns the arguments of `generate`, for an answer that follows `start` tokens."""
        default = self.context if isinstance(body, ChatBody) else COMPLETION_TOKENS
        wanted = min(body.limits.values(), default=default)
        length = min(wanted, self.context - start)
        processors = LogitsProcessorList(filter(None, constraints))
        if body.logit_bias or body.frequency_penalty or body.presence_penalty:
            processors.insert(0, Penalties(body, start, self.size))
        arguments = sampling_arguments(body.model_dump(include=set(SAMPLING)), self.defaults.do_sample)
        arguments |= self.template.arguments()
        if any(isinstance(constraint, WholeAnswer) for constraint in constraints):
            for param in ("ignore_eos", "min_tokens"):
                if getattr(body, param):
                    raise ApiError(f"The schema says where this answer ends. Leave out {param}.", param)
            arguments |= ANY_LENGTH
        if body.min_tokens > length:
            raise ApiError(f"The answer can have {length} tokens at most. Lower min_tokens.", "min_tokens")
        if body.min_tokens and not body.ignore_eos:
            arguments["min_new_tokens"] = body.min_tokens
        if body.ignore_eos:
            arguments["eos_token_id"] = None
        return arguments | {"max_new_tokens": length, "logits_processor": processors}

    def _check_tokens(self, prompt: list[int], param: str) -> None:
        if not prompt:
            raise ApiError(f"{param} is empty. Give some text.", param)
        if not 0 <= min(prompt) <= max(prompt) < self.size:
            raise ApiError(f"{param} holds a token that is not between 0 and {self.size - 1}.", param)

    def _reply(self, body: ChatBody, prompt: str, tokens: list[int]) -> tuple[Reader, list[LogitsProcessor | None]]:
        """Returns the reader of a chat's reply, and what the reply is held to."""
        functions = _callable_functions(body)
        reasoning = self.template.reasoning
        several = body.parallel_tool_calls and not isinstance(body.tool_choice, NamedChoice)
        if body.continue_final_message:
            if body.response_format.type != "text" or (functions and body.tool_choice != "auto"):
                message = "continue_final_message: an answer in a schema, or a forced call, cannot be continued."
                raise ApiError(f"{message} End with a user's message.", "continue_final_message")
            begun = joined(body.messages[-1].content).lstrip()
            if begun.startswith(reasoning.open) and reasoning.close not in begun:
                prompt = reasoning.open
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
        budget = self.template.budget(prompt, body.reasoning_effort, body.thinking_token_budget)
        return reader, [budget, constraint]

    def _json(
        self, body: GenerationBody, prompt: str | None, functions: list[Function] | None = None, several: bool = False
    ) -> Constraint | None:
        """With `functions`, the model may call those instead."""
        wanted = body.response_format
        if wanted.type == "text":
            return None
        check_size([wanted.schema_to_fit, *(function.parameters for function in functions or ())], "response_format")

        def write(grammar: Grammar) -> str:
            is_strict = wanted.json_schema is None or wanted.json_schema.strict
            answer = grammar.answer(wanted.schema_to_fit, is_strict)
            return f"({answer} | {grammar.calls(functions, several)})" if functions else answer

        return self._whole(write, prompt, "response_format")

    def _whole(self, write: Callable[[Grammar], str], prompt: str | None, param: str) -> Constraint:
        """`prompt` is a chat's. A raw completion has no reasoning, and no family's markers."""
        grammar = Grammar(self._vocabulary_for(param), HERMES if prompt is None else self.template.family)
        reasoning = self.template.reasoning
        answer = write(grammar)
        first = answer
        if prompt is not None and self.template.reasons and not reasoning.is_closed_by(prompt):
            first = grammar.or_reasoning(answer, reasoning)
        first = grammar.source(first)
        later = grammar.source(grammar.after_reasoning(answer, reasoning))
        return WholeAnswer(first, later, grammar.vocabulary, reasoning, prompt or "", param)

    def _free_calls(self, functions: Mapping[str, Function], prompt: str) -> Constraint | None:
        family = self.template.family
        strict = [function.parameters for function in functions.values() if function.strict]
        if not strict:
            return None
        if not self.template.has_grammar:
            remedy = 'Set tool_choice to "required" or to a function, or leave out strict.'
            raise ApiError(f"There is no grammar for this model's calls, so they cannot be strict. {remedy}", "tools")
        check_size(strict, "tools")
        grammar = Grammar(self._vocabulary_for("tools"), family)
        source = grammar.source(grammar.calls(_held(functions), several=not family.is_closed))
        return StrictCalls(source, family, functions, grammar.vocabulary, self.template.reasoning, prompt, "tools")

    def _vocabulary_for(self, param: str) -> GrammarVocabulary:
        if self._vocabulary is None:
            self._vocabulary = GrammarVocabulary(self.tokenizer, self.size, self.template.ends, param)
        return self._vocabulary


def _seed(seed: int | None, repeat: int) -> int | None:
    """The answers to one prompt get different seeds, and the first gets the request's own."""
    if seed is None or repeat == 0:
        return seed
    return (seed + repeat) % 2**64


def _held(functions: Mapping[str, Function]) -> list[Function]:
    """Where the model is free to call, only a strict function's arguments are held to its schema."""
    return [one if one.strict else one.model_copy(update={"parameters": {}}) for one in functions.values()]


def _callable_functions(body: ChatBody) -> dict[str, Function]:
    functions = {tool.function.name: tool.function for tool in body.tools}
    choice = body.tool_choice
    if len(functions) < len(body.tools):
        raise ApiError("Two tools have the same name. Rename one.", "tools")
    if isinstance(choice, NamedChoice):
        name = choice.function.name
        if name not in functions:
            raise ApiError(f"tool_choice names {name}, which is not in tools.", "tool_choice")
        return {name: functions[name]}
    if choice == "required" and not functions:
        raise ApiError("tool_choice requires a call, but there are no tools. Give some.", "tool_choice")
    return {} if choice == "none" else functions
