"""What every protocol's request comes down to."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from tailrace.text.prompts import Prompt, has_images


@dataclasses.dataclass
class TokenIds:
    ids: list[int]
    images: Sequence[dict[str, Any]] = ()


@dataclasses.dataclass
class GenerateParams:
    """Making one reads the whole request, so a large one is made off the event loop."""

    field: str  # Where the request had its prompts.
    prompts: Sequence[Prompt | TokenIds]
    config: dict[str, Any]  # The fields of a GenerationConfig that the request sets.
    templated: bool = False
    parsed: bool = True  # Whether a templated reply is searched for reasoning and calls.
    n: int = 1
    variables: dict[str, Any] = dataclasses.field(default_factory=dict)
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    prompt_logprobs: int | None = None  # How many of the likeliest tokens to list in each of the prompt's places.
    session_id: int = -1
    salts: Sequence[str] = ()
    keep_last: int | None = None  # Of each prompt's tokens; -1 for as many as fit.
    drops_turns: bool = False  # Whether a conversation that is too long loses its earliest turns.
    add_special_tokens: bool | None = None
    has_history: bool = False  # Whether the server added stored turns, so that the body's size says little.

    def __post_init__(self) -> None:
        self.has_images = any(
            prompt.images if isinstance(prompt, TokenIds) else has_images(prompt) for prompt in self.prompts
        )
        self.grammar_characters = self._grammar_characters()

    def _grammar_characters(self) -> int:
        wanted = self.config.get("response_format")
        tools = (self.tools or []) if self.tool_choice != "none" else []
        functions = [tool.get("function", tool) for tool in tools]
        is_strict = any(isinstance(function, dict) and function.get("strict") for function in functions)
        enforced = tools if wanted or is_strict or self.tool_choice not in (None, "auto") else []
        return sum(len(json.dumps(part)) for part in (wanted, *enforced) if part)
