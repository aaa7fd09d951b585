"""Anthropic's messages."""

from tailrace.server.routes.anthropic.routes import router

__all__ = ["router"]
