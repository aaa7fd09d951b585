"""A request for Anthropic's messages."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from tailrace._http import limits
from tailrace._http.routing import Items
from tailrace.server.generate_params import GenerateParams
from tailrace.server.routes.anthropic.blocks import TextBlock, Turn, TurnConfig, content_of
from tailrace.server.routes.anthropic.tools import Tool, Toolbox, ToolChoice
from tailrace.server.routes.custom_tools import LEFT_OUT
from tailrace.server.routes.fields import Prompted, RawTokens, Sampling, StopStrings, schema_format
from tailrace.server.routes.known_fields import Fields, Names, refusing
from tailrace.server.routes.parts import instructions
from tailrace.server.routes.template_fields import TemplateFields, Thinking

_NO_EDITS = "does not shorten a conversation itself"


class OutputFormat(Fields):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(TurnConfig):
    REFUSED = {"task_budget": "keeps no budget from one request to the next"}

    format: OutputFormat | None = None


class KeptTurns(Fields):
    type: Literal["thinking_turns", "all"]
    value: int = Field(default=1, ge=0)


class ClearThinking(Fields):
    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"] | KeptTurns = KeptTurns(type="thinking_turns")

    def apply(self, messages: list[dict[str, Any]]) -> None:
        """A turn runs from one of the user's messages to the next."""
        if isinstance(self.keep, str) or self.keep.type == "all":
            return
        turns, is_counted = 0, False
        for message in reversed(messages):
            is_counted &= message["role"] != "user"
            if "reasoning_content" in message:
                turns, is_counted = turns + (not is_counted), True
                if turns > self.keep.value:
                    del message["reasoning_content"]


class ContextManagement(Fields):
    edits: list[
        Annotated[ClearThinking, refusing({"clear_tool_uses_20250919": _NO_EDITS, "compact_20260112": _NO_EDITS})]
    ] = Field([], max_length=8)


class Resumption(Fields):
    type: Literal["disabled"]


class CountRequest(Prompted, TemplateFields, RawTokens):
    # Of Anthropic's billing, regions, cache and refusals.
    HARMLESS: ClassVar[Names] = (
        *("metadata", "service_tier", "speed", "inference_geo", "cache_control", "diagnostics", "billing_policy"),
        *("fallbacks", "fallback_credit_token", "server_timeout_minutes", "user_profile_id", "workspace_id"),
    )
    REFUSED = {
        "container": "has no containers",
        "compaction": _NO_EDITS,
        "thread": "keeps conversations only on /v1/responses",
    }

    model: str
    messages: list[Turn] = Field(max_length=limits.MESSAGES)
    system: str | Items[TextBlock] = ""
    tools: Items[Tool] = []
    tool_choice: ToolChoice = ToolChoice()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    context_management: ContextManagement = ContextManagement(edits=[])
    mcp_servers: Items[dict[str, Any]] = []
    resumption: Annotated[Resumption, refusing({"enabled": "gives no tokens for resumption"})] | None = None

    def to_params(self, config: dict[str, Any]) -> tuple[GenerateParams, Toolbox]:
        toolbox = Toolbox(self.tools)
        LEFT_OUT.tell(["mcp_servers"] if self.mcp_servers else [])
        asked = max((place for place, turn in enumerate(self.messages) if turn.role == "user"), default=0)
        messages, effort = [], self.output_config.effort
        for place, turn in enumerate(self.messages):
            gained = turn.messages(toolbox)
            messages += gained if turn.clear_at == "never" or place >= asked else []
            effort = (turn.output_config and turn.output_config.effort) or effort
        if messages and self.system:
            messages[:0] = instructions("system", content_of(self.system))
        for edit in self.context_management.edits:
            edit.apply(messages)
        field, prompt = self.prompt_from("messages", messages)
        functions, choice = toolbox.offered(self.tool_choice)
        params = self.params_of(
            field,
            [prompt],
            config,
            templated=field == "messages",
            variables=self.variables(effort),
            tools=functions,
            tool_choice=choice,
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
        )
        return params, toolbox


class MessagesRequest(CountRequest, Sampling):
    max_tokens: int = Field(ge=0)  # 0 only fills the prefix cache.
    stop_sequences: StopStrings = []
    stream: bool = False

    def generation_params(self) -> tuple[GenerateParams, Toolbox]:
        wanted = self.output_config.format or self.output_format
        config = self.config(
            self.max_tokens,
            stop=self.stop_sequences,
            return_routed_experts=self.return_routed_experts,
            wanted=schema_format(wanted.json_schema) if wanted else None,
            logprobs=0 if self.return_logprob else None,
        )
        return self.to_params(config)

    def omits_thinking(self) -> bool:
        is_omitted = isinstance(self.thinking, Thinking) and self.thinking.display != "summarized"
        return is_omitted or not self.shows_reasoning()
