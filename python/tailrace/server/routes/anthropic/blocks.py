"""Anthropic's turns and their blocks, as OpenAI's chat has them."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field

from tailrace._http.routing import Body, Items
from tailrace.server.routes.anthropic.tools import Tool, Toolbox, function_name
from tailrace.server.routes.known_fields import Fields, Names, refusing
from tailrace.server.routes.parts import (
    NO_FILES,
    ONLY_TEXT_AND_IMAGES,
    Content,
    Part,
    as_parts,
    instructions,
    record_part,
    text_part,
    unsealed,
)
from tailrace.server.routes.template_fields import Effort

_BY_TYPE = Field(discriminator="type")
_NO_PDF = "reads no PDF, only documents of text"


class _Block(Fields):
    HARMLESS: ClassVar[Names] = ("cache_control",)

    def parts(self) -> list[Part]:
        """Its text and images."""
        return []


class TextBlock(_Block):
    HARMLESS = ("citations", "parsed_output")

    type: Literal["text"]
    text: str

    def parts(self) -> list[Part]:
        return [text_part(self.text)]


class ImageSource(Fields):
    HARMLESS = ("media_type",)

    type: Literal["base64", "url"]
    data: str = ""
    url: str = ""


class Transformations(Fields):
    oversized_image: Literal["downsize"] = "downsize"


class ImageBlock(_Block):
    type: Literal["image"]
    source: Annotated[ImageSource, refusing({"file": NO_FILES})]
    transformations: Transformations | None = None

    def parts(self) -> list[Part]:
        url = self.source.url if self.source.type == "url" else f"data:image/*;base64,{self.source.data}"
        return [{"type": "image_url", "image_url": url}]


class Citations(Fields):
    REFUSED = {"enabled": "writes no citations"}


class DocumentSource(Fields):
    HARMLESS = ("media_type",)

    type: Literal["text", "content"]
    data: str = ""
    content: str | Items[Annotated[TextBlock | ImageBlock, _BY_TYPE]] = ""


class DocumentBlock(_Block):
    type: Literal["document"]
    source: Annotated[DocumentSource, refusing({"base64": _NO_PDF, "url": _NO_PDF, "file": NO_FILES})]
    title: str = ""
    context: str = ""
    citations: Citations | None = None

    def parts(self) -> list[Part]:
        texts = (self.title, self.context, self.source.data)
        return [*map(text_part, filter(None, texts)), *as_parts(content_of(self.source.content))]


class SearchResultBlock(_Block):
    type: Literal["search_result"]
    title: str
    source: str
    content: Items[TextBlock]
    citations: Citations | None = None

    def parts(self) -> list[Part]:
        return [text_part(f"{self.title} ({self.source})"), *as_parts(content_of(self.content))]


class ToolReferenceBlock(_Block):
    type: Literal["tool_reference"]
    tool_name: str

    def parts(self) -> list[Part]:
        return [text_part(f"The tool {self.tool_name} can now be called.")]


class RecordBlock(Body):
    """A record of tools at work, which the model reads as it is."""

    model_config = ConfigDict(extra="allow")

    type: Literal[
        "browser_state",
        "server_tool_use",
        "web_search_tool_result",
        "web_fetch_tool_result",
        "code_execution_tool_result",
        "bash_code_execution_tool_result",
        "text_editor_code_execution_tool_result",
        "tool_search_tool_result",
        "advisor_tool_result",
        "mcp_tool_use",
        "mcp_tool_result",
        "mcp_tool_listing",
    ]

    def parts(self) -> list[Part]:
        return [record_part(self.model_dump())]


class FallbackBlock(_Block):
    """Notes that another model took over."""

    HARMLESS = ("from", "to", "trigger")

    type: Literal["fallback"]


class CompactionBlock(_Block):
    HARMLESS = ("encrypted_content", "signature")
    REFUSED = {"tool_changes": "takes changes of tools only as blocks of their own"}

    type: Literal["compaction"]
    content: str = ""

    def parts(self) -> list[Part]:
        return as_parts(self.content)


class ThinkingBlock(_Block):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""
    data: str = ""


class ToolUseBlock(_Block):
    HARMLESS = ("caller",)

    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any] = {}
    toolset_name: str | None = None


_Readable = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | RecordBlock


class ToolResultBlock(_Block):
    HARMLESS = ("toolset_name",)

    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[Annotated[_Readable | ToolReferenceBlock, _BY_TYPE]] = ""
    is_error: bool = False
    status: Literal["running", "completed", "failed"] = "completed"

    def message(self) -> dict[str, Any]:
        """No template has a place for the status, so it is told in words."""
        content = content_of(self.content)
        if self.is_error or self.status != "completed":
            word = "Still running:" if self.status == "running" else "Error:"
            content = f"{word} {content}" if isinstance(content, str) else [text_part(word), *content]
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content}


class ChangedTool(Fields):
    HARMLESS = ("server_name",)

    type: Literal["tool_reference", "tool_definition", "mcp_tool_reference", "mcp_toolset_reference"]
    name: str = ""
    definition: Tool | None = None


class ToolChangeBlock(_Block):
    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool


_AnyBlock = Annotated[
    _Readable | ThinkingBlock | ToolUseBlock | ToolResultBlock | ToolChangeBlock | CompactionBlock | FallbackBlock,
    _BY_TYPE,
    refusing({"container_upload": f"has no containers, and {ONLY_TEXT_AND_IMAGES}"}),
]


class TurnConfig(Fields):
    effort: Effort | None = None


class Turn(Fields):
    role: Literal["system", "user", "assistant"]
    content: str | Items[_AnyBlock] = ""
    output_config: TurnConfig | None = None
    clear_at: Literal["next_user_message", "never"] = "never"

    def messages(self, toolbox: Toolbox) -> list[dict[str, Any]]:
        """A tool's result is a message of its own, ahead of the rest of the turn."""
        results: list[dict[str, Any]] = []
        message: dict[str, Any] = {"role": self.role, "content": content_of(self.content)}
        thoughts = []
        for block in () if isinstance(self.content, str) else self.content:
            if isinstance(block, ToolResultBlock):
                results.append(block.message())
                for inner in () if isinstance(block.content, str) else block.content:
                    if isinstance(inner, ToolReferenceBlock):
                        toolbox.load(inner.tool_name)
            elif isinstance(block, ToolUseBlock):
                function = {"name": (name := function_name(block.name, block.toolset_name)), "arguments": block.input}
                message.setdefault("tool_calls", []).append({"id": block.id, "type": "function", "function": function})
                toolbox.load(name)
            elif isinstance(block, ThinkingBlock):
                thoughts.append(block.thinking or unsealed(block.signature or block.data))
            elif isinstance(block, ToolChangeBlock):
                if block.tool.definition:
                    toolbox.add(block.tool.definition)
                elif block.tool.type == "tool_reference":
                    toolbox.switch(block.tool.name, on=block.type == "tool_addition")
        if any(thoughts):
            message["reasoning_content"] = "\n\n".join(filter(None, thoughts))
        if self.role == "system":
            return results + (instructions("system", message["content"]) if message["content"] else [])
        return results if results and not message["content"] else [*results, message]


def content_of(blocks: str | Sequence[_Block | RecordBlock]) -> Content:
    return blocks if isinstance(blocks, str) else [part for block in blocks for part in block.parts()]
