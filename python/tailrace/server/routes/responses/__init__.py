"""OpenAI's Responses."""

from tailrace.server.routes.responses.routes import router

__all__ = ["router"]
