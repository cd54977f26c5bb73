"""What a client is told when its request fails."""

from typing import Any

TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class ApiError(Exception):
    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    @classmethod
    def unexpected(cls, error: Exception) -> "ApiError":
        """Its message may hold paths or other clients' text, so only the log has it."""
        return cls(f"The request failed with {type(error).__name__}. The server's log has the details.", status=500)

    @property
    def body(self) -> dict[str, Any]:
        """In OpenAI's form."""
        kind = TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}
