"""A refusal, and its body in each protocol."""

from typing import Any

_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = {413: "request_too_large", 500: "api_error", 503: "overloaded_error"}
_STATUS_OF_CODE = {"internal_error": 500, "engine_unavailable": 503}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_LONGEST_MESSAGE = 2000


class HttpError(Exception):
    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        """`param` is the request's field at fault. The message is made to name it."""
        named = message if param is None or param in message else f"{param}: {message}"
        super().__init__(named[:_LONGEST_MESSAGE])
        self.param, self.status, self.code = param, status, code
        self.type = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
        self.headers = _HEADERS.get(status, {})

    @classmethod
    def from_code(cls, code: str, message: str, param: str | None = None) -> "HttpError":
        """From a Response's `error_code`."""
        status = _STATUS_OF_CODE.get(code, 400)
        return cls(message, param if status == 400 else None, status, code)

    def openai_body(self) -> dict[str, Any]:
        """OpenAI's nested object and LMDeploy's flat keys."""
        shared = {"message": str(self), "type": self.type, "param": self.param, "object": "error"}
        return {"error": shared | {"code": self.code}, **shared, "code": self.status}

    def anthropic_body(self) -> dict[str, Any]:
        return {"type": "error", "error": {"type": _ANTHROPIC_TYPES.get(self.status, self.type), "message": str(self)}}

    def body_for(self, path: str) -> dict[str, Any]:
        return self.anthropic_body() if path.startswith(("/v1/messages", "/anthropic/")) else self.openai_body()
