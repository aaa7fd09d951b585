"""A request for OpenAI's chat completions."""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import ConfigDict, Field
from typing_extensions import Required, TypedDict

from tailrace._http import limits
from tailrace._http.errors import HttpError
from tailrace._http.routing import Items
from tailrace.server.generate_params import GenerateParams
from tailrace.server.routes.custom_tools import LEFT_OUT, cannot_choose, custom_function
from tailrace.server.routes.fields import Prompted, RawTokens, TokenCount, Tools
from tailrace.server.routes.openai_shapes import OpenAiRequest
from tailrace.server.routes.parts import NO_FILES, ONLY_TEXT_AND_IMAGES, Part, file_part, instructions, text_part
from tailrace.server.routes.template_fields import TemplateFields

# Of OpenAI's billing, logs and cache, on chat completions and Responses alike.
ACCOUNT_FIELDS = ("safety_identifier", "service_tier", "prompt_cache_key", "prompt_cache_retention")
_Role = Literal["system", "developer", "user", "assistant", "tool", "function", "environment", "observation"]
_CLIENTS_OWN = ("parsed", "annotations", "index", "parsed_arguments")  # What the openai client adds to a reply.


class ChatMessage(TypedDict, total=False):
    __pydantic_config__ = ConfigDict(extra="allow")  # type: ignore[misc]

    role: Required[_Role]
    content: str | Items[dict[str, Any]] | None
    reasoning_content: str | None
    refusal: str | None
    name: str | None
    tool_calls: Items[dict[str, Any]] | None
    tool_call_id: str | None
    function_call: dict[str, Any] | None


ChatMessages = Annotated[list[ChatMessage], Field(max_length=limits.MESSAGES)]


def _part(part: Part) -> Part:
    kind = part.get("type")
    if kind in ("refusal", "input_text", "output_text"):
        return text_part(part.get("refusal" if kind == "refusal" else "text"))  # type: ignore[arg-type]
    if kind == "file":
        file = part["file"] if isinstance(part.get("file"), dict) else {}
        if file.get("file_id"):
            raise HttpError(f"messages has a file_id, but this server {NO_FILES}; send the file's text", "messages")
        return file_part(file.get("file_data"), file.get("filename"), "messages")
    return part


def _given(fields: Any) -> Any:
    """Templates test for keys, so null ones go."""
    if not isinstance(fields, dict):
        return fields
    return {key: value for key, value in fields.items() if value is not None and key not in _CLIENTS_OWN}


def _call(call: dict[str, Any]) -> dict[str, Any]:
    call = dict(_given(call))
    if isinstance(custom := call.pop("custom", None), dict):
        wrapped = {"name": custom.get("name"), "arguments": {"input": custom.get("input") or ""}}
        return call | {"type": "function", "function": wrapped}
    if isinstance(function := call.get("function"), dict):
        # The name leads, as the model wrote it. The openai client sorts the keys.
        return call | {"function": {"name": function.get("name")} | _given(function)}
    return call


def plain_messages(messages: ChatMessages) -> list[dict[str, Any]]:
    """With the older `function_call` and role `function` as calls and results. A null content is an empty one."""
    plain: list[dict[str, Any]] = []
    call_id = ""
    for given in messages:
        message = _given(given) | ({"content": given["content"]} if "content" in given else {})
        if message.get("audio"):
            raise HttpError(f"messages has audio, but this server {ONLY_TEXT_AND_IMAGES}", "messages")
        if isinstance(content := message.get("content"), list):
            message["content"] = list(map(_part, content))
        if refusal := message.pop("refusal", None):
            parts = [content] if isinstance(content, str) and content else message.get("content") or []
            message["content"] = [*parts, refusal]
        if function := message.pop("function_call", None):
            call_id = f"call_{len(plain)}"
            message["tool_calls"] = [*message.get("tool_calls", ()), {"id": call_id, "function": function}]
        if "tool_calls" in message:
            message["tool_calls"] = list(map(_call, message["tool_calls"]))
        if message["role"] == "function":
            message = {"tool_call_id": call_id, "content": None} | message | {"role": "tool"}
        if message["role"] in ("system", "developer") and "content" in message:
            plain += [message | kept for kept in instructions(message["role"], message["content"])]
        else:
            plain.append({"content": None} | message if message["role"] == "assistant" else message)
    return plain


class CallShapes(NamedTuple):
    """How the reply gives its calls."""

    custom: frozenset[str] = frozenset()  # The tools that take free text.
    as_function_call: bool = False  # For a request that has `functions`.


def _choice(choice: Any) -> Any:
    """A custom tool is chosen as the function that stands for it."""
    kind = choice.get("type") if isinstance(choice, dict) else None
    if kind == "custom":
        return {"type": "function", "function": choice.get("custom")}
    if kind == "allowed_tools" and isinstance(allowed := choice.get("allowed_tools"), dict):
        listed = allowed.get("tools")
        return choice | {kind: allowed | {"tools": list(map(_choice, listed))}} if isinstance(listed, list) else choice
    if kind not in (None, "function", "allowed_tools"):
        raise cannot_choose(kind)
    return choice


class Conversation(Prompted, TemplateFields):
    """What makes a chat's prompt."""

    messages: ChatMessages = []
    tools: Tools | None = None
    tool_choice: str | dict[str, Any] | None = None
    functions: Tools | None = None
    function_call: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True

    def conversation_params(self, config: dict[str, Any], **more: Any) -> tuple[GenerateParams, CallShapes]:
        if self.tool_choice is not None and self.function_call is not None:
            raise HttpError("function_call is the older tool_choice; give one of them", "function_call")
        tools, custom = [{"type": "function", "function": function} for function in self.functions or ()], set()
        for tool in self.tools or ():
            if (kind := tool.get("type")) == "custom":
                tools.append({"type": "function", "function": (function := custom_function(tool.get("custom")))})
                custom.add(str(function["name"]))
            elif kind in (None, "function") or not isinstance(kind, str):
                tools.append(tool)
            else:
                LEFT_OUT.tell([kind])
        shapes = CallShapes(frozenset(custom), bool(self.functions) and not self.tools)
        field, prompt = self._prompt()
        fields = {
            "templated": field == "messages" and isinstance(self.messages, list),
            "variables": self.variables(),
            "tools": tools,
            "tool_choice": _choice(self.function_call if self.tool_choice is None else self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls and not shapes.as_function_call,
        }
        return self.params_of(field, [prompt], config, **fields | more), shapes

    def _prompt(self) -> tuple[str, Any]:
        return "messages", plain_messages(self.messages)


class ChatRequest(OpenAiRequest, Conversation, RawTokens):
    HARMLESS = (*ACCOUNT_FIELDS, "prompt_cache_options", "metadata", "store", "prediction")
    REFUSED = {"audio": "writes only text", "moderation": "has no model for moderation"}

    model: str
    messages: ChatMessages | str = []  # type: ignore[assignment]
    max_completion_tokens: TokenCount | None = None
    max_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=limits.TOP_LOGPROBS)
    modalities: Items[Literal["text"]] = []
    web_search_options: dict[str, Any] | None = None
    do_preprocess: bool = True
    echo: bool = False
    return_prompt_text: bool = False

    def to_params(self) -> tuple[GenerateParams, CallShapes]:
        if self.top_logprobs and not self.logprobs:
            raise HttpError("top_logprobs needs logprobs to be true", "top_logprobs")
        if self.web_search_options is not None:
            LEFT_OUT.tell(["web_search"])
        listed = self.top_logprobs if self.logprobs or self.return_logprob else None
        config = self.config(
            self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_count(listed),
            return_routed_experts=self.return_routed_experts,
        )
        untemplated = {} if self.do_preprocess else {"templated": False}
        return self.conversation_params(
            config, n=self.candidates(), prompt_logprobs=self.prompt_logprobs, **untemplated
        )

    def echoed(self) -> str:
        """vLLM's `echo`: the assistant's message that the reply continues."""
        last = self.messages[-1] if self.echo and self.messages and isinstance(self.messages, list) else None
        content = last.get("content") if last and last["role"] == "assistant" else None
        if isinstance(content, list):
            return "\n".join(part["text"] for part in content if isinstance(part.get("text"), str))
        return content or ""

    def _prompt(self) -> tuple[str, Any]:
        given = self.messages if isinstance(self.messages, str) else plain_messages(self.messages)
        return self.prompt_from("messages", given)
