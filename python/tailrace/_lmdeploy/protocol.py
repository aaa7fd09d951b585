"""`lmdeploy.serve.openai.protocol`: models with which a client builds requests and reads replies.

The server has its own, stricter ones. These keep a field that they do not declare, so that it reaches the other side.
"""

import os
import time
from typing import Any, Literal

import pydantic
from pydantic import Field


def _new_id(prefix: str) -> Any:
    return Field(default_factory=lambda: f"{prefix}-{os.urandom(12).hex()}")


class _Open(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="allow", protected_namespaces=())


class _Dated(_Open):
    created: int = Field(default_factory=lambda: int(time.time()))


class ErrorResponse(_Open):
    object: str = "error"
    code: int
    type: str
    param: str | None = None
    message: str


class ModelPermission(_Dated):
    id: str = _new_id("modelperm")
    object: str = "model_permission"


class ModelCard(_Dated):
    id: str
    object: str = "model"
    owned_by: str = "lmdeploy"
    root: str | None = None
    parent: str | None = None
    permission: list[ModelPermission] = []


class ModelList(_Open):
    object: str = "list"
    data: list[ModelCard] = []


class Function(_Open):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(_Open):
    type: str = "function"
    function: Function


class ToolChoiceFuncName(_Open):
    name: str


class ToolChoice(_Open):
    type: Literal["function"] = "function"
    function: ToolChoiceFuncName


class StreamOptions(_Open):
    include_usage: bool | None = False


class _Sampled(_Open):
    """None leaves a field to the server."""

    session_id: int | None = -1
    stream: bool | None = False
    stop: str | list[str] | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool | None = False
    skip_special_tokens: bool | None = True
    spaces_between_special_tokens: bool | None = True
    include_stop_str_in_output: bool | None = False


class _OpenAiRequest(_Sampled):
    model: str
    n: int | None = 1
    seed: int | None = None
    max_completion_tokens: int | None = None
    presence_penalty: float | None = 0.0
    frequency_penalty: float | None = 0.0
    logit_bias: dict[str, float] | None = None
    stream_options: StreamOptions | None = None
    user: str | None = None


class ChatCompletionRequest(_OpenAiRequest):
    messages: str | list[dict[str, Any]]
    tools: list[Tool] | None = None
    tool_choice: ToolChoice | dict[str, Any] | str | None = Field("auto", union_mode="left_to_right")
    parallel_tool_calls: bool | None = True
    response_format: dict[str, Any] | None = None
    logprobs: bool | None = False
    top_logprobs: int | None = None
    min_new_tokens: int | None = None
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    return_token_ids: bool | None = False


class CompletionRequest(_OpenAiRequest):
    prompt: str | list[Any]
    suffix: str | None = None
    echo: bool | None = False
    logprobs: int | None = None


class GenerateReqInput(_Sampled):
    prompt: str | list[str] | None = None
    input_ids: list[int] | list[list[int]] | None = None
    image_data: Any = None
    max_tokens: int | None = 128
    stop_token_ids: list[int] | None = None
    return_logprob: bool | None = None


class EncodeRequest(_Open):
    input: str | list[str]
    add_bos: bool | None = True
    do_preprocess: bool | None = False


class PPLRequest(_Open):
    input: str | list[int]


class AbortRequest(_Open):
    session_id: int | None = -1
    abort_all: bool = False


class FunctionCall(_Open):
    name: str
    arguments: str


class ToolCall(_Open):
    id: str = _new_id("call")
    type: Literal["function"] = "function"
    function: FunctionCall


class DeltaFunctionCall(_Open):
    name: str | None = None
    arguments: str | None = None


class DeltaToolCall(_Open):
    index: int
    id: str | None = None
    type: Literal["function"] | None = "function"
    function: DeltaFunctionCall | None = None


class _Said(_Open):
    content: str | None = None
    reasoning_content: str | None = None


class ChatMessage(_Said):
    role: str
    tool_calls: list[ToolCall] | None = None


class DeltaMessage(_Said):
    role: str | None = None
    tool_calls: list[DeltaToolCall] | None = None


class TopLogprob(_Open):
    token: str
    logprob: float
    bytes: list[int] | None = None


class ChatCompletionTokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChoiceLogprobs(_Open):
    content: list[ChatCompletionTokenLogprob] | None = None


class LogProbs(_Open):
    tokens: list[str] = []
    token_logprobs: list[float | None] = []
    top_logprobs: list[dict[str, float] | None] | None = None
    text_offset: list[int] = []


class PromptTokensDetails(_Open):
    cached_tokens: int = 0


class CompletionTokensDetails(_Open):
    reasoning_tokens: int = 0


class UsageInfo(_Open):
    prompt_tokens: int = 0
    completion_tokens: int | None = 0
    total_tokens: int = 0
    prompt_tokens_details: PromptTokensDetails | None = None
    completion_tokens_details: CompletionTokensDetails | None = None


class _Choice(_Open):
    index: int
    finish_reason: str | None = None


class _ChatChoice(_Choice):
    logprobs: ChoiceLogprobs | None = None
    output_ids: list[int] | None = None
    output_token_logprobs: list[tuple[float, int]] | None = None


class ChatCompletionResponseChoice(_ChatChoice):
    message: ChatMessage


class ChatCompletionResponseStreamChoice(_ChatChoice):
    delta: DeltaMessage


class CompletionResponseChoice(_Choice):
    text: str
    logprobs: LogProbs | None = None


class _Reply(_Dated):
    model: str
    usage: UsageInfo | None = None


class ChatCompletionResponse(_Reply):
    id: str = _new_id("chatcmpl")
    object: str = "chat.completion"
    choices: list[ChatCompletionResponseChoice]


class ChatCompletionStreamResponse(_Reply):
    id: str = _new_id("chatcmpl")
    object: str = "chat.completion.chunk"
    choices: list[ChatCompletionResponseStreamChoice]


class CompletionResponse(_Reply):
    id: str = _new_id("cmpl")
    object: str = "text_completion"
    choices: list[CompletionResponseChoice]


# A completion's chunk has the shape of the whole.
CompletionResponseStreamChoice = CompletionResponseChoice
CompletionStreamResponse = CompletionResponse


class GenerateReqMetaOutput(_Open):
    finish_reason: dict[str, Any] | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    output_token_logprobs: list[tuple[Any, ...]] | None = None


class GenerateReqOutput(_Open):
    text: str
    output_ids: list[int]
    meta_info: GenerateReqMetaOutput


class EncodeResponse(_Open):
    length: int | list[int]
    input_ids: list[int] | list[list[int]]


class PPLResponse(_Open):
    ppl: float
