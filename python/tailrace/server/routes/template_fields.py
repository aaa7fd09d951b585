"""The fields that reach a chat template, with every client's way to switch reasoning off or set its effort."""

from typing import Any, ClassVar, Literal

from pydantic import Field

from tailrace._http.routing import Items
from tailrace.server.routes.known_fields import Fields, Names, spelled

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]
_Summary = Literal["auto", "concise", "detailed", "none"]
_EFFORT_UP_TO = ((0, "none"), (4096, "low"), (16384, "medium"))


class Reasoning(Fields):
    """The Responses API's, and OpenRouter's."""

    REFUSED = {"experimental": "has no persistent reasoning"}

    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: int | None = None
    exclude: bool = False
    summary: _Summary | None = Field(default=None, validation_alias=spelled("summary", "generate_summary"))
    context: Literal["auto", "current_turn", "all_turns"] = "auto"
    mode: Literal["standard"] = "standard"


class Thinking(Fields):
    """Anthropic's, DeepSeek's and GLM's. `between_tools` is off, bar the notes that a model writes beside its calls."""

    HARMLESS = ("block_binding",)

    type: Literal["enabled", "adaptive", "auto", "disabled", "between_tools"] = "enabled"
    budget_tokens: int | None = None
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"
    clear_thinking: bool | None = None


class TemplateFields(Fields):
    HARMLESS: ClassVar[Names] = ("stream_reasoning",)

    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    documents: Items[dict[str, Any]] | None = None
    verbosity: Verbosity | None = None
    enable_thinking: bool | None = None
    reasoning_effort: Effort | None = None
    reasoning: Reasoning | bool | None = None
    thinking: Thinking | bool | None = None
    think: bool | Effort | None = None  # Ollama's.
    thinking_budget: int | None = None  # Qwen's.
    include_reasoning: bool = True
    separate_reasoning: Literal[True] = True

    def reasoning_options(self) -> Reasoning:
        return self.reasoning if isinstance(self.reasoning, Reasoning) else Reasoning(enabled=self.reasoning)

    def shows_reasoning(self) -> bool:
        return self.include_reasoning and not self.reasoning_options().exclude

    def variables(self, effort: str | None = None, verbosity: str | None = None) -> dict[str, Any]:
        """The arguments are from the protocol's own fields. `chat_template_kwargs` has the last word."""
        reasoning, thinking = self.reasoning_options(), self.thinking
        options = thinking if isinstance(thinking, Thinking) else Thinking()
        switched = options.type not in ("disabled", "between_tools") if options is thinking else thinking
        think, level = (None, self.think) if isinstance(self.think, str) else (self.think, None)
        enabled = _first(self.enable_thinking, switched, reasoning.enabled, think)
        budget = _first(options.budget_tokens, reasoning.max_tokens, self.thinking_budget)
        effort = _first(effort, self.reasoning_effort, reasoning.effort, level, _effort_for(budget))
        clears = _first(options.clear_thinking, {"current_turn": True, "all_turns": False}.get(reasoning.context))
        given = {
            "enable_thinking": False if effort == "none" and enabled else enabled,
            "reasoning_effort": None if enabled is False else effort,
            "clear_thinking": clears,
            "preserve_thinking": None if clears is None else not clears,
            "verbosity": verbosity or self.verbosity,
            "documents": self.documents,
            "add_generation_prompt": self.add_generation_prompt,
            "continue_final_message": self.continue_final_message,
        }
        return {name: value for name, value in given.items() if value is not None} | self.chat_template_kwargs


def _first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def _effort_for(budget: int | None) -> str | None:
    """Templates take an effort, and no count of tokens. A budget below 0 leaves it to the model."""
    if budget is None or budget < 0:
        return None
    return next((effort for most, effort in _EFFORT_UP_TO if budget <= most), "high")
