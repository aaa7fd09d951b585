"""The Responses API's input items, as the messages of a chat."""

import dataclasses
import json
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from tailrace._http.routing import Body, Items
from tailrace.server.routes.known_fields import Fields, Names, refusing
from tailrace.server.routes.parts import (
    NO_FILES,
    ONLY_TEXT_AND_IMAGES,
    Content,
    Part,
    as_parts,
    file_part,
    image_part,
    instructions,
    record_part,
    text_part,
    unsealed,
)
from tailrace.server.routes.responses.tools import Toolbox, function_name
from tailrace.server.routes.template_fields import Reasoning, Verbosity

_VIDEO_ITEMS = ("video_metadata_call", "video_metadata_call_output", "video_read_call", "video_read_call_output")
_LACKS = {
    **dict.fromkeys(("compaction", "compaction_trigger"), "does not compact conversations"),
    **dict.fromkeys(_VIDEO_ITEMS, ONLY_TEXT_AND_IMAGES),
    "reasoning_deadline": "has no persistent reasoning",
}


class _Part(Fields):
    HARMLESS: ClassVar[Names] = ("prompt_cache_breakpoint",)
    REFUSED = {"file_id": NO_FILES, "file_url": "fetches only images"}


class TextPart(_Part):
    HARMLESS = ("annotations", "logprobs", "parsed")

    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str

    def part(self) -> Part:
        return text_part(self.text)


class RefusalPart(_Part):
    type: Literal["refusal"]
    refusal: str

    def part(self) -> Part:
        return text_part(self.refusal)


class ImagePart(_Part):
    type: Literal["input_image", "computer_screenshot"]
    image_url: str
    detail: str = "auto"

    def part(self) -> Part:
        return image_part(self.image_url, self.detail)


class FilePart(_Part):
    HARMLESS = ("detail",)  # Of a PDF's pages.

    type: Literal["input_file"]
    file_data: str
    filename: str = ""

    def part(self) -> Part:
        return file_part(self.file_data, self.filename, "input")


_AnyPart = Annotated[
    TextPart | RefusalPart | ImagePart | FilePart,
    Field(discriminator="type"),
    refusing(dict.fromkeys(("input_audio", "input_video_reference"), ONLY_TEXT_AND_IMAGES)),
]
_Content = str | Items[_AnyPart]


def _content(content: str | list[Any]) -> Content:
    return content if isinstance(content, str) else [part.part() for part in content]


class TextOptions(Fields):
    format: dict[str, Any] = {"type": "text"}
    verbosity: Verbosity | None = None


@dataclasses.dataclass
class Conversation:
    """An assistant's reasoning, text and calls are items apart here, and one message to a template."""

    toolbox: Toolbox
    effort: str | None = None
    format: dict[str, Any] | None = None
    messages: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    def finished(self) -> list[dict[str, Any]]:
        """The messages, whose reasoning has so far been a list of texts."""
        for message in self.messages:
            if "reasoning_content" in message:
                message["reasoning_content"] = "\n\n".join(message["reasoning_content"])
        return self.messages

    def assistant(self, *, opens: bool = False) -> dict[str, Any]:
        """The message that the assistant's next item belongs to. One that `opens` cannot follow a finished answer."""
        last = self.messages[-1] if self.messages else {}
        if last.get("role") != "assistant" or (opens and last["content"] and "tool_calls" not in last):
            self.messages.append(last := {"role": "assistant", "content": ""})
        return last

    def say(self, content: Content) -> None:
        message = self.assistant()
        if message["content"]:
            message["content"] = as_parts(message["content"])
            message["content"] += as_parts(content)
        else:
            message["content"] = content

    def call(self, call_id: str, name: str, arguments: Any) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self.assistant().setdefault("tool_calls", []).append(call)

    def answer(self, call_id: str, content: Content, **more: str) -> None:
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": content, **more})


class _Item(Fields):
    HARMLESS: ClassVar[Names] = ("status", "caller", "async", "async_", "created_by")

    id: str = ""

    def add_to(self, conversation: Conversation) -> None:
        raise NotImplementedError


class MessageItem(_Item):
    HARMLESS = ("phase",)

    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content

    def add_to(self, conversation: Conversation) -> None:
        if self.role == "assistant":
            conversation.say(_content(self.content))
        elif self.role == "user":
            conversation.messages.append({"role": "user", "content": _content(self.content)})
        else:
            conversation.messages += instructions(self.role, _content(self.content))


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    content: Items[TextPart] = []
    summary: Items[TextPart] = []
    encrypted_content: str = ""

    def text(self) -> str:
        whole = "".join(part.text for part in self.content) or unsealed(self.encrypted_content)
        return whole or "\n\n".join(part.text for part in self.summary)

    def add_to(self, conversation: Conversation) -> None:
        if text := self.text():
            conversation.assistant(opens=True).setdefault("reasoning_content", []).append(text)


class CallItem(_Item):
    HARMLESS = ("parsed_arguments",)

    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str
    namespace: str = ""

    def add_to(self, conversation: Conversation) -> None:
        conversation.call(self.call_id, function_name(self.name, self.namespace), self.arguments)


class CustomCallItem(_Item):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    input: str
    namespace: str = ""

    def add_to(self, conversation: Conversation) -> None:
        conversation.call(self.call_id, function_name(self.name, self.namespace), {"input": self.input})


class TypedCallItem(_Item):
    """A call to a tool that has a type and no name."""

    HARMLESS = ("pending_safety_checks", "environment", "execution")

    type: Literal[
        "local_shell_call", "shell_call", "apply_patch_call", "computer_call", "tool_search_call", "clock_call"
    ]
    call_id: str = ""
    action: dict[str, Any] = {}
    actions: Items[dict[str, Any]] = []
    operation: dict[str, Any] = {}
    arguments: Any = None

    def add_to(self, conversation: Conversation) -> None:
        arguments = self.arguments or self.operation or self.action
        if self.type == "computer_call":
            arguments = {"actions": self.actions} if self.actions else {"action": self.action}
        elif self.type == "local_shell_call":
            arguments = {key: value for key, value in self.action.items() if key != "type" and value}
        elif self.type == "shell_call":
            arguments = {key: value for key, value in self.action.items() if value is not None}
        conversation.call(self.call_id or self.id, self.type.removesuffix("_call"), arguments)


class CallOutputItem(_Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: _Content
    name: str = ""
    namespace: str = ""

    @classmethod
    def reshaped(cls, value: dict[str, Any]) -> dict[str, Any]:
        """The function's name may stand for the call's id."""
        return value | {"call_id": value.get("call_id") or ""} if value.get("name") else value

    def add_to(self, conversation: Conversation) -> None:
        named = {"name": function_name(self.name, self.namespace)} if self.name else {}
        conversation.answer(self.call_id, _content(self.output), **named)


class TypedOutputItem(_Item):
    HARMLESS = ("max_output_length",)

    type: Literal["local_shell_call_output", "shell_call_output", "apply_patch_call_output", "clock_call_output"]
    call_id: str = ""
    output: str | Items[dict[str, Any]] = ""
    status: str = ""

    def add_to(self, conversation: Conversation) -> None:
        text = self.output if isinstance(self.output, str) else json.dumps(self.output, ensure_ascii=False)
        conversation.answer(
            self.call_id or self.id, f"Error: {text}" if self.status == "failed" else text or self.status
        )


class ScreenshotItem(_Item):
    HARMLESS = ("acknowledged_safety_checks",)

    type: Literal["computer_call_output"]
    call_id: str
    output: ImagePart

    def add_to(self, conversation: Conversation) -> None:
        conversation.answer(self.call_id, [self.output.part()])


class ToolsItem(_Item):
    HARMLESS = ("role", "execution")

    type: Literal["additional_tools", "tool_search_output"]
    call_id: str = ""
    tools: Items[dict[str, Any]]

    def add_to(self, conversation: Conversation) -> None:
        conversation.toolbox.add(self.tools, loaded=self.type == "tool_search_output")
        if self.type == "tool_search_output":
            names = ", ".join(str(tool.get("name") or tool.get("type")) for tool in self.tools)
            conversation.answer(
                self.call_id or self.id, f"These can now be called: {names}" if names else "None found."
            )


class UpdateItem(_Item):
    type: Literal["configuration_update"]
    reasoning: Reasoning | None = None
    text: TextOptions | None = None
    tools: dict[str, Any] = {}

    def add_to(self, conversation: Conversation) -> None:
        conversation.effort = (self.reasoning and self.reasoning.effort) or conversation.effort
        conversation.format = self.text.format if self.text else conversation.format
        conversation.toolbox.update(self.tools)


class TimeItem(_Item):
    type: Literal["current_time_reminder"]
    current_time: str

    def add_to(self, conversation: Conversation) -> None:
        conversation.messages.append({"role": "system", "content": f"The time is now {self.current_time}."})


class RecordItem(Body):
    """A record of a tool that another provider ran, which the model reads as it is."""

    model_config = ConfigDict(extra="allow")

    type: Literal[
        "web_search_call",
        "file_search_call",
        "code_interpreter_call",
        "image_generation_call",
        "mcp_list_tools",
        "mcp_approval_request",
        "mcp_approval_response",
        "mcp_call",
        "program",
        "program_output",
    ]

    def add_to(self, conversation: Conversation) -> None:
        part = record_part(self.model_dump(exclude={"result"} if self.type == "image_generation_call" else None))
        if self.type == "mcp_approval_response":
            conversation.messages.append({"role": "user", "content": [part]})
        else:
            conversation.say([part])


class Reference(_Item):
    type: Literal["item_reference"]
    id: str = Field()


def _typed(item: Any) -> Any:
    """A message and a reference may leave their type out."""
    if not isinstance(item, dict) or item.get("type") is not None:
        return item
    is_reference = "id" in item and "role" not in item and "content" not in item
    return item | {"type": "item_reference" if is_reference else "message"}


Item = Annotated[
    MessageItem
    | ReasoningItem
    | CallItem
    | CustomCallItem
    | TypedCallItem
    | CallOutputItem
    | TypedOutputItem
    | ScreenshotItem
    | ToolsItem
    | UpdateItem
    | TimeItem
    | RecordItem
    | Reference,
    Field(discriminator="type"),
    refusing(_LACKS),
    BeforeValidator(_typed),
]


def referred_ids(items: Iterable[Item]) -> list[tuple[str, bool]]:
    """Each with whether the item is nothing without it. Some clients return reasoning as its id alone."""
    return [
        (item.id, isinstance(item, Reference))
        for item in items
        if isinstance(item, Reference)
        or (isinstance(item, ReasoningItem) and not (item.content or item.encrypted_content))
    ]
