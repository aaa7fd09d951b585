"""OpenAI's Responses."""

from tailrace.server.responses.routes import router

__all__ = ["router"]
