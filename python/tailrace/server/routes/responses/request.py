"""A request to the Responses API."""

import dataclasses
from typing import Annotated, Any, Literal

import pydantic
import pydantic_core
from pydantic import Field

from tailrace._http import limits
from tailrace._http.errors import HttpError
from tailrace._http.routing import Items
from tailrace.server.generate_params import GenerateParams
from tailrace.server.routes.chat_request import ACCOUNT_FIELDS
from tailrace.server.routes.fields import Sampling, TokenCount, Tools
from tailrace.server.routes.known_fields import Fields
from tailrace.server.routes.parts import instructions
from tailrace.server.routes.responses.items import Conversation, Item, MessageItem, TextOptions, referred_ids
from tailrace.server.routes.responses.tools import Toolbox
from tailrace.server.routes.template_fields import TemplateFields
from tailrace.server.stored import Stored, StoredResponses

_ITEMS = pydantic.TypeAdapter(list[Item])
_KEPT = "This server keeps a response only in memory, for the same API key and cache_salt, unless store was false"


def not_stored(message: str, param: str | None, status: int, code: str) -> HttpError:
    error = HttpError(f"{message}. {_KEPT}", param, status, code)
    error.headers = {"x-tailrace-not-stored": "1"}  # A proxy then asks its other nodes.
    return error


class CacheOptions(Fields):
    HARMLESS = ("mode", "ttl", "comparison_response_id")

    prewarm: bool = False


@dataclasses.dataclass
class History:
    """What a request names in the store."""

    previous: Stored | None
    items: dict[str, bytes]

    def size(self) -> int:
        return sum(link.items_size for link in self.previous.chain()) if self.previous else 0


@dataclasses.dataclass
class Prepared:
    params: GenerateParams
    toolbox: Toolbox
    input: bytes  # The request's own items, for the store.


class ResponsesRequest(Sampling, TemplateFields):
    # `max_tool_calls` counts only the tools that the provider runs, and `image` may only compress images further.
    HARMLESS = (
        *ACCOUNT_FIELDS,
        *("access_programs", "storage_routing", "client_metadata", "stream_options", "max_tool_calls", "image"),
        "background_options",
    )
    REFUSED = {
        "background": "answers only while the client waits",
        "conversation": "continues a conversation only by previous_response_id",
        "prompt": "stores no prompts",
        "personality": "has no styles of its own, though it takes instructions",
        "context_management": "does not compact conversations, though it takes truncation",
        "moderation": "has no model for moderation",
    }

    input: str | Annotated[list[Item], Field(max_length=limits.MESSAGES)] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: TokenCount | None = None
    stream: bool = False
    tools: Tools = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    include: Items[str] = []
    top_logprobs: int = Field(0, ge=0, le=limits.TOP_LOGPROBS)
    truncation: Literal["auto", "disabled"] = "disabled"
    prompt_cache_options: CacheOptions = CacheOptions()
    metadata: dict[str, str] = Field({}, max_length=1024)

    def gives_logprobs(self) -> bool:
        return "top_logprobs" in self.model_fields_set or "message.output_text.logprobs" in self.include

    def history(self, store: StoredResponses, namespace: str) -> History:
        """Runs on the event loop, which owns the store."""
        previous = None
        if wanted := self.previous_response_id:
            previous = store.find(namespace, wanted)
            if not previous or previous.id != wanted:
                message = f"previous_response_id is {wanted[:100]!r}, which was not found"
                raise not_stored(message, "previous_response_id", 400, "previous_response_not_found")
        history = History(previous, {})
        size = history.size()
        for item_id, is_needed in referred_ids([] if isinstance(self.input, str) else self.input):
            if (found := store.find(namespace, item_id)) and item_id in found.output:
                history.items[item_id] = found.output[item_id]
                size += len(found.output[item_id])
            elif is_needed:
                raise not_stored(
                    f"input has an item_reference to {item_id[:100]!r}, which was not found",
                    "input",
                    404,
                    "item_not_found",
                )
        if size > limits.BODY_BYTES:
            message = f"the prompt is too long: its stored items have {size} bytes, far past the context length"
            raise HttpError(message, "input", code="context_length_exceeded")
        return history

    def prepared(self, history: History) -> Prepared:
        items: list[Any] = (
            [MessageItem(type="message", role="user", content=self.input)]
            if isinstance(self.input, str)
            else self.input
        )
        named = {item_id: _loaded(b"[%s]" % data)[0] for item_id, data in history.items.items()}
        items = [named.get(item.id, item) if referred_ids([item]) else item for item in items]
        conversation = Conversation(Toolbox(self.tools))
        for link in reversed(list(history.previous.chain()) if history.previous else []):
            for item in _loaded(link.input) + _loaded(b"[%s]" % b",".join(link.output.values())):
                item.add_to(conversation)
        for item in items:
            item.add_to(conversation)
        messages = conversation.finished()
        if self.reasoning_options().context == "current_turn":
            asked = max((place for place, message in enumerate(messages) if message["role"] == "user"), default=0)
            for message in messages[:asked]:
                message.pop("reasoning_content", None)
        if self.instructions:
            messages[:0] = instructions("system", self.instructions)
        if not messages:
            raise HttpError("input is missing or empty; give a text, or a list of items", "input")
        functions, choice = conversation.toolbox.offered(self.tool_choice)
        params = self.params_of(
            "input",
            [messages],
            self._config(conversation.format or self.text.format),
            templated=True,
            variables=self.variables(conversation.effort, self.text.verbosity),
            tools=functions,
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls,
            drops_turns=self.truncation == "auto",
            has_history=bool(history.previous or history.items),
        )
        kept = [item.model_dump(exclude_unset=True) for item in items] if self.store else []
        return Prepared(params, conversation.toolbox, pydantic_core.to_json(kept))

    def _config(self, wanted: dict[str, Any]) -> dict[str, Any]:
        if wanted.get("type") == "json_schema":
            wanted = {"type": "json_schema", "json_schema": {key: wanted[key] for key in wanted if key != "type"}}
        limit = 0 if self.prompt_cache_options.prewarm else self.max_output_tokens
        return self.config(limit, wanted=wanted, logprobs=self.top_logprobs if self.gives_logprobs() else None)


def _loaded(data: bytes) -> list[Any]:
    return _ITEMS.validate_python(pydantic_core.from_json(data))
