"""All that the installed `openai` and `anthropic` clients' types allow is honoured, left out, or refused by name.

There is a request for each field, each literal value and each member of each union. When a new release of a client
makes this fail, serve what it adds, or refuse it in the server and list it here.
"""

import collections.abc
import json
import re
import types
import typing

import pydantic
import pytest
import typing_extensions

from support.scripted import scripted, write_model
from support.servers import MODEL, said
from tailrace.server.routes.known_fields import UNKNOWN_FIELDS

anthropic, openai = pytest.importorskip("anthropic"), pytest.importorskip("openai")

SCHEMA = {"type": "object", "properties": {}}
WORDS = "WORDS"
# A value for a field whose type alone does not give a valid one.
VALUES = {
    "model": MODEL,
    "name": "f",
    "tool_name": "f",
    **dict.fromkeys(("schema", "parameters", "input_schema"), SCHEMA),
    "logit_bias": {"5": 1},
    "arguments": "{}",
    "definition": "a",
    "file_data": "data:text/plain;base64,V09SRFM=",
    **dict.fromkeys(("url", "image_url"), "data:image/png;base64,AAAA"),
}
# Each pattern matches a place in a request, and gives a word that the refusal must hold. An image is refused only
# because this model reads none; test_image_requests.py has one that does.
OPENAI_REFUSED = {
    r"^audio|\.audio$": "audio",
    r"^modalities.*=audio": "modalities",
    r"^moderation": "moderation",
    r"<input_audio>": "input_audio",
    r"<(image_url|input_image|computer_call_output)>": "image",
    r"\.file_id$": "file",
    r"^suffix": "suffix",
}
RESPONSES_REFUSED = OPENAI_REFUSED | {
    r"^background$": "background",
    r"^conversation": "conversation",
    r"^context_management": "context_management",
    r"^prompt(\.|$)": "prompt",
    r"^personality": "personality",
    r"^previous_response_id": "previous_response_id",  # These two name nothing that is stored.
    r"<item_reference>": "item_reference",
    r"reasoning\.experimental\.persistent": "experimental",
    r"^reasoning\.mode=pro": "mode",
    r"<reasoning_deadline>": "reasoning_deadline",
    r"^input\[\]<compaction": "compaction",
    r"^input.*<(input_video_reference|video_\w+_call\w*)>": "video",
    r"\.file_url$": "file_url",
    r"^tool_choice<(?!function|custom|allowed_tools)": "tool_choice",  # None of these is offered.
}
ANTHROPIC_REFUSED = {
    r"^container\.|<container_upload>": "container",
    r"^compaction": "compaction",
    r"^thread": "thread",
    r"^resumption<enabled>": "resumption",
    r"task_budget": "task_budget",
    r"<compact_\d+>": "compact",
    r"<clear_tool_uses_\d+>": "clear_tool_uses",
    r"<compaction>\.tool_changes": "tool_changes",
    r"<image>": "image|file",
    r"<document>\.source<(base64|url|file)>": "PDF|file",
    r"citations\.enabled": "citations",
}
# What the model never sees, or sees as JSON whatever it holds. Their contents are not tried.
OPAQUE = re.compile(
    r"tools\[\]<(web_|file_search|mcp|code_|image_gen|advisor|tool_search_tool)|\.citations\[\]|^fallbacks|_result>.+<"
    r"(?!text|image|document|search_result|tool_reference|browser_state)|<(web|code|bash|text_editor|tool_search|advisor"
    r"|mcp)\w+_result>|<(web_search|file_search|code_interpreter|image_generation|mcp)_call>|\.annotations\[\]"
    r"|\.definition<|<(additional_tools|tool_search_output)>\.tools\[\]<|\.cache_control|\.configs$"
)
FUNCTION = {"name": "f", "parameters": SCHEMA}
MESSAGES = {"messages": said(), "tools": [{"name": "f", "input_schema": SCHEMA}]}
RESPONSES = {"input": "Hello", "tools": [{"type": "function", **FUNCTION}]}
ROUTES = {
    "chat": (
        "/v1/chat/completions",
        openai.types.chat.completion_create_params.CompletionCreateParamsNonStreaming,
        {"messages": said(), "tools": [{"type": "function", "function": FUNCTION}], "logprobs": True},
        OPENAI_REFUSED,
        openai.types.chat.ChatCompletion,
    ),
    "completions": (
        "/v1/completions",
        openai.types.completion_create_params.CompletionCreateParamsNonStreaming,
        {"prompt": "Hello"},
        OPENAI_REFUSED,
        openai.types.Completion,
    ),
    "responses": (
        "/v1/responses",
        openai.types.responses.response_create_params.ResponseCreateParamsNonStreaming,
        RESPONSES,
        RESPONSES_REFUSED,
        openai.types.responses.Response,
    ),
    "input_tokens": (
        "/v1/responses/input_tokens",
        openai.types.responses.input_token_count_params.InputTokenCountParams,
        RESPONSES,
        RESPONSES_REFUSED,
        openai.types.responses.InputTokenCountResponse,
    ),
    "messages": (
        "/v1/messages",
        anthropic.types.message_create_params.MessageCreateParamsNonStreaming,
        MESSAGES | {"max_tokens": 1},
        ANTHROPIC_REFUSED,
        anthropic.types.Message,
    ),
    "beta_messages": (
        "/v1/messages?beta=true",
        anthropic.types.beta.message_create_params.MessageCreateParamsNonStreaming,
        MESSAGES | {"max_tokens": 1},
        ANTHROPIC_REFUSED,
        anthropic.types.beta.BetaMessage,
    ),
    "count_tokens": (
        "/v1/messages/count_tokens",
        anthropic.types.message_count_tokens_params.MessageCountTokensParams,
        MESSAGES,
        ANTHROPIC_REFUSED,
        anthropic.types.MessageTokensCount,
    ),
}
# Fields that are optional in the types, though a request needs them or one like them.
NEEDED = {"file_data", "image_url", "schema", "content", "call_id"}
# Where a request's words must reach the model.
READ = re.compile(r"^(system|instructions|messages|input)\b(?!.*(<thinking|<redacted|signature|clear_at))")
READ_KEYS = ("text", "content", "refusal", "output", "instructions", "system", "input", "title", "context")


class Walk:
    """Gives (place, value) for a type: first its plainest value, then one for each choice within it."""

    def __init__(self):
        self._seen = set()

    def values(self, kind, place="", key="", plainest=False):
        origin, inner = typing.get_origin(kind), typing.get_args(kind)
        if origin in (typing_extensions.Required, typing_extensions.NotRequired, typing.Annotated):
            yield from self.values(inner[0], place, key, plainest)
        elif origin in (typing.Union, types.UnionType):
            # A reply's own classes mirror the request's types.
            members = [each for each in inner if each is not type(None) and not _is_reply(each)]
            if any(typing.get_origin(each) is typing.Literal for each in members) and key != "model":
                members = [each for each in members if each is not str]
            members.sort(key=lambda each: "PDF" in str(each))  # So that a document's other fields are tried on text.
            for member in members[: 1 if plainest or key in ("model", "data") else None]:
                yield from self.values(member, place, key, plainest)
        elif origin is typing.Literal:
            yield from (
                (f"{place}={value}", MODEL if key == "model" else value)
                for value in inner[: 1 if plainest or key == "model" else None]
            )
        elif typing_extensions.is_typeddict(kind):
            yield from self._objects(kind, place, plainest)
        elif origin and origin not in (dict, collections.abc.Mapping):
            yield from ((at, [value]) for at, value in self.values(inner[0], f"{place}[]", "", plainest))
        else:
            plain = {str: WORDS if key in READ_KEYS else "a", int: 1, float: 1.0, bool: True}.get(kind, {})
            wanted = VALUES.get(key, plain)
            yield place, wanted if isinstance(wanted, type(plain)) else plain

    def _objects(self, kind, place, plainest):
        fields = typing_extensions.get_type_hints(kind, include_extras=True)
        first = {
            key: next(self.values(each, "", key, plainest=True))[1]
            for key, each in fields.items()
            if _is_needed(key, each)
        }
        tag = first.get("type") or first.get("role")
        place += f"<{tag}>" if isinstance(tag, str) else ""
        yield place, first
        if plainest or OPAQUE.search(place) or (kind, place.partition("[")[0]) in self._seen:
            return
        self._seen.add((kind, place.partition("[")[0]))
        for key, each in fields.items():
            for at, value in self.values(each, f"{place}.{key}", key):
                if first.get(key) != value:
                    yield at, first | {key: value}


def _is_reply(kind):
    return isinstance(kind, type) and issubclass(kind, pydantic.BaseModel)


def _is_needed(key, kind):
    while typing.get_origin(kind) is typing.Annotated:
        kind = typing.get_args(kind)[0]
    return key in NEEDED or key == "type" or typing.get_origin(kind) is typing_extensions.Required


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with scripted(write_model(tmp_path_factory.mktemp("model"))) as served:
        served.script.text, served.script.reads = "a", False
        yield served


def _cases(params, plainest=False):
    walk = Walk()
    for name, kind in typing_extensions.get_type_hints(params, include_extras=True).items():
        if name != "betas":  # The client sends it as a header.
            yield from ((name, *case) for case in walk.values(kind, name, name, plainest))


def _request(base, name, value):
    request = base | {name: value}
    if name in ("functions", "function_call"):
        return request | {"tools": None, "functions": request.get("functions", [FUNCTION])}
    if name == "tool_choice" and isinstance(value, dict):  # The types say nothing of what these lists hold.
        listed = json.dumps(base["tools"])
        return json.loads(json.dumps(request).replace('"tools": [{}]', f'"tools": {listed}'))
    if name in ("messages", "input") and isinstance(value, list):
        return request | {name: [*said(), *value, *said()]}
    return request


@pytest.mark.parametrize("route", ROUTES)
def test_every_request_is_honoured_or_refused_by_name(server, monkeypatch, route):
    path, params, base, refused, reply = ROUTES[route]
    monkeypatch.setattr(UNKNOWN_FIELDS, "told", told := set())
    faults, count = [], 0
    tried = {place for _, place, _ in _cases(ROUTES["messages"][1])} if route == "beta_messages" else ()
    for name, place, value in _cases(params, plainest=route.endswith("tokens")):
        if place not in tried:
            count += 1
            response = server.post(path, **_request(base, name, value))
            words = [word for pattern, word in refused.items() if re.search(pattern, place)]
            words += ["container"] * (name == "container" and isinstance(value, str))
            if words:
                is_right = response.status_code in (400, 404) and re.search("|".join(words), response.text)
            elif is_right := response.status_code == 200:
                reply.model_validate_json(response.text, strict=True)
                if READ.match(place) and WORDS in json.dumps(value) and not route.endswith("tokens"):
                    is_right = WORDS in server.script.prompt
            if not is_right or told:
                faults.append(f"{place}: {response.status_code} {told or response.text[:220]}")
            told.clear()
    assert count > 10
    assert not faults, "\n".join(faults)


def test_both_clients_read_the_list_of_models(server):
    listed = server.http.get("/v1/models").json()
    for kind in (openai.types.Model, anthropic.types.ModelInfo):
        assert kind.model_validate_json(json.dumps(listed["data"][0]), strict=True).id == MODEL
    client = server.anthropic()
    assert [model.display_name for model in client.models.list()] == [client.models.retrieve(MODEL).id] == [MODEL]
