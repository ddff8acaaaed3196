"""Errors for the client, in the form that OpenAI's API gives them."""

from typing import Any


class ApiError(Exception):
    """A request that is refused, or that has failed."""

    def __init__(self, message: str, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self._code = status, code

    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self._code}}
