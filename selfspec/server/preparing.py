"""Makes a job of a request, or refuses it. All that can be checked is checked here, before the queue."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from transformers import LogitsProcessorList

from selfspec.chat import Refused, encode_text, shows_all
from selfspec.errors import SelfSpecError
from selfspec.server.bodies import Body, ChatBody, CompletionBody, Function, NamedChoice
from selfspec.server.catalog import Catalog, Served
from selfspec.server.decoding import Detokenizer, StopStrings
from selfspec.server.errors import ApiError
from selfspec.server.grammars import Grammar, Mask, calls_grammar, check_size, grammar_tokenizer, schema_grammar
from selfspec.server.job import Job
from selfspec.server.outbox import Outbox
from selfspec.server.readers import ForcedCalls, FreeCalls, Reader
from selfspec.server.sampling import Penalties, sampling_arguments
from selfspec.server.tool_formats import ToolFormat

COMPLETION_TOKENS = 16  # OpenAI's default
# Whatever the model's generation config says, a request is for one answer, streamed, and nothing else.
ONE_ANSWER = {"num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": False, "max_length": None}


@dataclass
class Output:
    """How an answer is constrained and read."""

    reader: Reader = field(default_factory=Reader)
    grammar: Grammar | None = None
    markers: frozenset[int] = frozenset()  # the special tokens that the reader must see


def context_length(catalog: Catalog, limit: int | None) -> int:
    own = getattr(catalog.model.config.get_text_config(), "max_position_embeddings", None)
    if limit and own and limit > own:
        raise SelfSpecError(f"--max-model-len is {limit}, but the model has only {own} positions. Lower it.")
    if not (length := limit or own):
        raise SelfSpecError("The model's config does not say how many tokens it can hold. Give --max-model-len.")
    return length


class Preparer:
    """For one of the served names."""

    def __init__(self, catalog: Catalog, served: Served, context: int) -> None:
        self.served, self.tokenizer, self.context = served, served.tokenizer, context
        self.defaults = catalog.model.generation_config
        self.vocabulary = catalog.model.config.get_text_config().vocab_size
        ends = self.defaults.eos_token_id
        self.ends: list[int] = [ends] if isinstance(ends, int) else list(ends or ())
        added = self.tokenizer.added_tokens_decoder
        self.special = {token: entry.content for token, entry in added.items() if entry.special}
        self._grammar_tokenizer: Any = None

    def prepare(self, body: Body, outbox: Outbox) -> Job:
        before: list[int] = []  # the text that the answer continues
        if isinstance(body, ChatBody):
            prompt = encode_text(self.tokenizer, text := self._render(body))
            length = self._length(body, prompt, "messages", self.context)
            output = self._calls(body, text) or self._format(body)
        else:
            assert isinstance(body, CompletionBody)
            given = body.prompt
            prompt = before = self.tokenizer.encode(given, verbose=False) if isinstance(given, str) else given
            length = self._length(body, prompt, "prompt", COMPLETION_TOKENS)
            output = self._format(body)

        processors, ends = LogitsProcessorList(), self.ends
        if body.logit_bias or body.frequency_penalty or body.presence_penalty:
            processors.append(Penalties(body, len(prompt), self.vocabulary))
        if output.grammar:
            processors.append(Mask(output.grammar, len(prompt)))
            ends = output.grammar.tokenizer.eos_tokens
        arguments = sampling_arguments(body, self.defaults.do_sample) | ONE_ANSWER
        arguments |= {"max_new_tokens": length, "eos_token_id": ends or None, "logits_processor": processors}
        arguments["tokenizer"] = self.tokenizer  # for stop strings in the generation config
        detokenizer = Detokenizer(self.tokenizer, {*self.special.keys() - output.markers, *ends}, before)
        return Job(
            self.served, prompt, arguments, body.seed, detokenizer, StopStrings(body.stop), output.reader, outbox
        )

    @cached_property
    def _tool_format(self) -> ToolFormat:
        return ToolFormat.of(self.tokenizer)

    def _render(self, body: ChatBody) -> str:
        messages = [message.for_template() for message in body.messages]
        tools = [tool.model_dump(exclude_none=True) for tool in body.tools if body.tool_choice != "none"]
        try:
            text = self._tool_format.render(self.tokenizer, messages, tools)
        except Refused as error:
            raise ApiError(str(error), "messages") from None
        for index, message in enumerate(messages):  # only first words, since templates trim and rewrite
            if not shows_all(text, [message | {"content": next(iter(message["content"].split()), "")}]):
                param = f"messages[{index}]"
                raise ApiError(f"The model's chat template drops {param}. Move its text into a user message.", param)
        return text

    def _length(self, body: Body, prompt: list[int], param: str, default: int) -> int:
        """The most tokens that the answer may have."""
        if not prompt:
            raise ApiError(f"{param} is empty. Give some text.", param)
        if not 0 <= min(prompt) <= max(prompt) < self.vocabulary:
            raise ApiError(f"{param} holds a token that is not between 0 and {self.vocabulary - 1}.", param)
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

    def _format(self, body: Body) -> Output:
        wanted = body.response_format
        if wanted.type == "text":
            return Output()
        schema = wanted.json_schema.json_schema if wanted.json_schema else {"type": "object"}
        check_size([schema], "response_format")
        return Output(grammar=self._grammar(schema_grammar(schema), "response_format"))

    def _calls(self, body: ChatBody, prompt: str) -> Output | None:
        """None if the answer can hold no call."""
        functions, choice = {tool.function.name: tool.function for tool in body.tools}, body.tool_choice
        if len(functions) < len(body.tools):
            raise ApiError("Two tools have the same name. Rename one.", "tools")
        if isinstance(choice, NamedChoice):
            if choice.function.name not in functions:
                raise ApiError(f"tool_choice names {choice.function.name}, which is not in tools.", "tool_choice")
            return self._forced_calls([functions[choice.function.name]], several=False)
        if choice == "required":
            if not functions:
                raise ApiError("tool_choice requires a call, but there are no tools. Give some.", "tool_choice")
            return self._forced_calls(list(functions.values()), body.parallel_tool_calls)
        return self._free_calls(body, functions, prompt) if functions and choice == "auto" else None

    def _forced_calls(self, functions: Sequence[Function], several: bool) -> Output:
        check_size([function.parameters for function in functions], "tools")
        return Output(ForcedCalls(), self._grammar(calls_grammar(functions, several), "tools"))

    def _free_calls(self, body: ChatBody, functions: dict[str, Function], prompt: str) -> Output:
        remedy = 'Set tool_choice to "required", to "none" or to a function.'
        if body.response_format.type != "text":
            raise ApiError(f"response_format leaves the model no way to choose a tool. {remedy}", "response_format")
        if (template := self._tool_format.template) is None:
            raise ApiError(f"This model's calls cannot be read: it has no response_template. {remedy}", "tool_choice")
        schemas = {name: function.parameters for name, function in functions.items() if function.strict}
        check_size(list(schemas.values()), "tools")
        strict = {name: self._grammar(schema_grammar(schema), "tools") for name, schema in schemas.items()}
        tools = [tool.model_dump() for tool in body.tools]
        parser = self.tokenizer.get_response_parser(template, prefix=prompt, tools=tools)
        spelled = str(template).replace("\\", "")
        markers = frozenset(token for token, text in self.special.items() if text in spelled)
        return Output(FreeCalls(parser, functions, strict, body.parallel_tool_calls), markers=markers)

    def _grammar(self, source: str, param: str) -> Grammar:
        if self._grammar_tokenizer is None:
            self._grammar_tokenizer = grammar_tokenizer(self.tokenizer, self.vocabulary, self.ends, param)
        return Grammar(self._grammar_tokenizer, source, param)
