"""Tokens and their log probabilities, in the two forms that OpenAI's clients read."""

import codecs
from collections.abc import Sequence, Set

from selfspec.runtime.task import Logprob
from selfspec.server.validation import Json
from selfspec.server.vocabulary import GrammarVocabulary

LOWEST = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot hold


class Speller:
    """It spells the tokens of one answer, which it must get in order."""

    def __init__(self, vocabulary: GrammarVocabulary, hidden: Set[int], prompt: str = "") -> None:
        """`hidden` tokens take no room in the answer's text, which follows that of the `prompt`."""
        self.vocabulary = vocabulary
        self.hidden = hidden
        self.prompt = prompt
        self._offset = len(prompt)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def for_chat(self, scores: Sequence[Logprob]) -> Json:
        content = [
            self._entry(score.token, score.logprob) | {"top_logprobs": [self._entry(*other) for other in score.top]}
            for score in scores
        ]
        return {"content": content, "refusal": None}

    def for_answer(self, scores: Sequence[Logprob]) -> Json:
        offsets = []
        for score in scores:
            offsets.append(self._offset)
            if score.token not in self.hidden:
                self._offset += len(self._decoder.decode(self._bytes(score.token)))
        return self._columns(scores) | {"text_offset": offsets}

    def for_prompt(self, first: int, scores: Sequence[Logprob]) -> Json:
        """Nothing predicts the `first` token, so it has no score."""
        offsets = []
        offset = 0
        for token in (first, *(score.token for score in scores)):
            offsets.append(offset)
            text = self._decoder.decode(self._bytes(token))
            # A tokenizer may have put a special token or a space before the text.
            shown = (form for form in (text, text.removeprefix(" ")) if self.prompt.startswith(form, offset))
            offset += len(next(shown, ""))
        self._decoder.reset()
        head: Json = {"tokens": self._text(first), "token_logprobs": None, "top_logprobs": None}
        columns = {name: [head[name], *column] for name, column in self._columns(scores).items()}
        return columns | {"text_offset": offsets}

    def _columns(self, scores: Sequence[Logprob]) -> Json:
        return {
            "tokens": [self._text(score.token) for score in scores],
            "token_logprobs": [max(score.logprob, LOWEST) for score in scores],
            "top_logprobs": list(map(self._top, scores)),
        }

    def _top(self, score: Logprob) -> dict[str, float]:
        """The chosen token is always among them. Of two that are spelled alike, the likelier stays."""
        top: dict[str, float] = {}
        for token, logprob in (*score.top, (score.token, score.logprob)):
            top.setdefault(self._text(token), max(logprob, LOWEST))
        return top

    def _entry(self, token: int, logprob: float) -> Json:
        return {"token": self._text(token), "logprob": max(logprob, LOWEST), "bytes": list(self._bytes(token))}

    def _text(self, token: int) -> str:
        try:
            return self._bytes(token).decode()
        except UnicodeDecodeError:  # a part of a character
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._bytes(token))

    def _bytes(self, token: int) -> bytes:
        return self.vocabulary.tokenizer.decode_bytes([token])
