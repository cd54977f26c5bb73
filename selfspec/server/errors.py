"""What a client is told when its request fails."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


class ApiError(Exception):
    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code

    @classmethod
    def unexpected(cls, error: BaseException) -> "ApiError":
        """Its message may hold paths or other clients' text, so only the log has it."""
        return cls(f"The request failed with {type(error).__name__}. The server's log has the details.", status=500)

    @classmethod
    def too_long(cls, param: str, context: int, tokens: int | None = None) -> "ApiError":
        """Agents shorten a chat when they meet this code, or these very words, which are Anthropic's."""
        if tokens is None:
            excess = f"the context holds {context} tokens"
        else:
            excess = f"{tokens} tokens > {min(context, tokens - 1)} maximum"  # an answer needs a token too
        return cls(f"prompt is too long: {excess}. Shorten {param}.", param, code="context_length_exceeded")

    @classmethod
    def shutting_down(cls) -> "ApiError":
        return cls("The server is shutting down. Send the request again later.", status=503, code="shutting_down")


@contextmanager
def renaming(names: Mapping[str, str]) -> Iterator[None]:
    """Errors about a chat's fields get the `names` that the client's protocol has for those."""
    try:
        yield
    except ApiError as error:
        param = error.param or ""
        field = re.split(r"[.\[]", param)[0]
        if name := names.get(field):
            raise ApiError(str(error).replace(param, name), name, error.status, error.code) from None
        raise
