"""Anthropic's messages."""

from tailrace.server.anthropic.routes import router

__all__ = ["router"]
