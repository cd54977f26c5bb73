"""Makes a job of a request, or refuses it. All that can be checked is checked here, before the queue."""

from collections.abc import Callable, Mapping

from transformers import LogitsProcessorList

from selfspec.errors import SelfSpecError
from selfspec.server.bodies import Body, ChatBody, CompletionBody, Function, NamedChoice
from selfspec.server.errors import ApiError
from selfspec.server.formats import HERMES, Family, ReplyFormat, special_tokens
from selfspec.server.grammars import Grammar, Vocabulary, check_size
from selfspec.server.processors import Constraint, Penalties, StrictCalls, WholeAnswer, sampling_arguments
from selfspec.server.prompts import Encoder
from selfspec.server.reading import Reader, ReplyParser
from selfspec.server.served_models import Served, ServedModels
from selfspec.server.sharing import Client
from selfspec.server.worker import Job, PieceQueue

COMPLETION_TOKENS = 16  # OpenAI's default
# Whatever the model's generation config says, a request is for one answer, streamed, and nothing else.
ONE_ANSWER = {"num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": False, "max_length": None}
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
        self.served, self.tokenizer, self.context = served, served.tokenizer, context
        self.defaults = models.model.generation_config
        self.size = models.model.config.get_text_config().vocab_size
        self.format = ReplyFormat.of(self.tokenizer)
        self.encoder = Encoder(self.tokenizer, self.format, context)
        added = self.tokenizer.added_tokens_encoder
        ends = [*served.ends, *(added[end] for end in self.format.ends if end in added)]
        self.ends = [token for token in dict.fromkeys(ends) if token < self.size]
        spelled = {token: self.tokenizer.decode([token]) for token in self.ends}
        self.special = spelled | special_tokens(self.tokenizer)  # none of which a client sees
        self._vocabulary: Vocabulary | None = None

    def prepare(self, body: Body, client: Client, queue: PieceQueue) -> Job:
        if isinstance(body, ChatBody):
            prompt, text, transcript = self.encoder.chat(body)
            length = self._length(body, prompt.tokens, "messages", self.context)
            reader, constraint = self._reply(body, text)
        else:
            assert isinstance(body, CompletionBody)
            prompt, transcript = self.encoder.completion(body.prompt), None
            length = self._length(body, prompt.tokens, "prompt", COMPLETION_TOKENS)
            reader = Reader(self.tokenizer, self.special, body.stop, before=prompt.tokens)
            constraint = self._json(body, None)

        processors = LogitsProcessorList()
        if body.logit_bias or body.frequency_penalty or body.presence_penalty:
            processors.append(Penalties(body, len(prompt.tokens), self.size))
        if constraint:
            processors.append(constraint)
        arguments = sampling_arguments(body, self.defaults.do_sample) | ONE_ANSWER
        arguments |= ANY_LENGTH if isinstance(constraint, WholeAnswer) else {}
        arguments |= {"max_new_tokens": length, "eos_token_id": self.ends or None, "logits_processor": processors}
        arguments["tokenizer"] = self.tokenizer  # for stop strings in the generation config
        return Job(self.served, client, prompt, transcript, arguments, body.seed, reader, queue)

    def _length(self, body: Body, prompt: list[int], param: str, default: int) -> int:
        """The most tokens that the answer may have."""
        if not prompt:
            raise ApiError(f"{param} is empty. Give some text.", param)
        if not 0 <= min(prompt) <= max(prompt) < self.size:
            raise ApiError(f"{param} holds a token that is not between 0 and {self.size - 1}.", param)
        counts = f"The context holds {self.context} tokens, and the prompt has {len(prompt)}."
        if (room := self.context - len(prompt)) < 1:
            raise ApiError(f"{counts} Shorten {param}.", param, code="context_length_exceeded")
        limits = body.model_dump(include={"max_tokens", "max_completion_tokens"}, exclude_none=True)
        if len(set(limits.values())) > 1:
            raise ApiError("max_tokens and max_completion_tokens differ. Give one of them.", "max_tokens")
        for name, limit in limits.items():
            if limit > room:
                raise ApiError(f"{counts} Lower {name} to {room}.", name, code="context_length_exceeded")
        return min(limits.values(), default=min(default, room))

    def _reply(self, body: ChatBody, prompt: str) -> tuple[Reader, Constraint | None]:
        """How a chat's reply is read, and what it is held to."""
        functions = _callable_functions(body)
        several = body.parallel_tool_calls and not isinstance(body.tool_choice, NamedChoice)
        if not functions:
            constraint = self._json(body, prompt)
        elif body.tool_choice == "auto":
            constraint = self._free_calls(body, functions, prompt)
        else:
            check_size([function.parameters for function in functions.values()], "tools")
            constraint = self._whole(lambda grammar: grammar.calls([*functions.values()], several), prompt, "tools")
        template = self.format.template(bool(functions), isinstance(constraint, WholeAnswer))
        spelled = str(template).replace("\\", "")
        markers = {token for token, text in self.special.items() if text in spelled and token not in self.ends}
        parser = ReplyParser(template, prompt, functions, several)
        return Reader(self.tokenizer, self.special, body.stop, parser, markers), constraint

    def _json(self, body: Body, prompt: str | None) -> Constraint | None:
        wanted = body.response_format
        if wanted.type == "text":
            return None
        schema = wanted.json_schema.json_schema if wanted.json_schema else {"type": "object"}
        check_size([schema], "response_format")
        return self._whole(lambda grammar: grammar.answer(schema), prompt, "response_format")

    def _whole(self, write: Callable[[Grammar], str], prompt: str | None, param: str) -> Constraint:
        """`prompt` is a chat's. A raw completion has no reasoning, and no family's markers."""
        family = HERMES if prompt is None else self.format.family or HERMES
        grammar, reasoning, end = self._grammar(family, param), self.format.reasoning, (prompt or "").rstrip()
        first = answer = write(grammar)
        if prompt is not None and self.format.reasons and not end.endswith(reasoning.close):
            first = grammar.or_reasoning(answer, reasoning)
        sources = grammar.source(first), grammar.source(grammar.after_reasoning(answer, reasoning))
        return WholeAnswer(*sources, grammar.vocabulary, reasoning, end.endswith(reasoning.open), param)

    def _free_calls(self, body: ChatBody, functions: Mapping[str, Function], prompt: str) -> Constraint | None:
        family, reasoning = self.format.family, self.format.reasoning
        remedy = 'Set tool_choice to "required", to "none" or to a function.'
        if body.response_format.type != "text":
            raise ApiError(f"response_format leaves the model no way to choose a tool. {remedy}", "response_format")
        if family is None and "tool_calls" not in (self.format.own or {}).get("fields", ()):
            raise ApiError(f"This model's calls cannot be read: it has no response_template. {remedy}", "tool_choice")
        if not (strict := [function.parameters for function in functions.values() if function.strict]):
            return None
        if family is None:
            raise ApiError(f"There is no grammar for this model's calls, so they cannot be strict. {remedy}", "tools")
        check_size(strict, "tools")
        held = [one if one.strict else one.model_copy(update={"parameters": {}}) for one in functions.values()]
        grammar = self._grammar(family, "tools")
        source = grammar.source(grammar.calls(held, several=not family.is_closed))
        is_reasoning = prompt.rstrip().endswith(reasoning.open)
        return StrictCalls(source, family, functions, grammar.vocabulary, reasoning, is_reasoning, "tools")

    def _grammar(self, family: Family, param: str) -> Grammar:
        if self._vocabulary is None:
            self._vocabulary = Vocabulary(self.tokenizer, self.size, self.ends, param)
        return Grammar(self._vocabulary, family)


def _callable_functions(body: ChatBody) -> dict[str, Function]:
    functions, choice = {tool.function.name: tool.function for tool in body.tools}, body.tool_choice
    if len(functions) < len(body.tools):
        raise ApiError("Two tools have the same name. Rename one.", "tools")
    if isinstance(choice, NamedChoice):
        if (name := choice.function.name) not in functions:
            raise ApiError(f"tool_choice names {name}, which is not in tools.", "tool_choice")
        return {name: functions[name]}
    if choice == "required" and not functions:
        raise ApiError("tool_choice requires a call, but there are no tools. Give some.", "tool_choice")
    return {} if choice == "none" else functions
