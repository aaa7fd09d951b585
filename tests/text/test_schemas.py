"""What pydantic and zod write for everyday types is enforced, in answers and in calls, and within stated limits."""

import datetime
import enum
import json
import pathlib
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from support.chats import chat_with
from support.tool_calls import with_schema
from tailrace import InvalidArgumentError
from tailrace.text.call_formats import CALL_FORMATS


class Colour(enum.Enum):
    RED = "red"
    ONE = "1"


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"
    lives: Literal[9] = 9


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"] = "dog"


ID = "123e4567-e89b-42d3-a456-426614174000"
# A type, a value that it takes, and one that it does not.
TYPES = [
    (pathlib.Path, "a/b", [1]),
    (bytes, "1", [1]),
    (pydantic.SecretStr, "true", [1]),
    (pydantic.UUID4, ID, ID.replace("-4", "-1")),
    (pydantic.Base64Str, "YQ==", "Y"),
    (pydantic.IPvAnyAddress, "10.0.0.1", "10.0.0.256"),
    (datetime.date, "2024-02-29", "2024-02-30"),
    (datetime.datetime | None, "2024-02-03T04:05:06Z", "2024"),
    (dict[Colour, bool], {"1": True}, {"blue": True}),
    (dict[uuid.UUID, bool], {ID: True}, {"a": True}),
    (dict[Annotated[str, pydantic.Field(max_length=2)], bool], {"ab": True}, {"abc": True}),
    (Annotated[Cat | Dog, pydantic.Field(discriminator="kind")], {"kind": "dog"}, {"kind": "dog", "lives": 9}),
    (Annotated[str, pydantic.Field(min_length=2, max_length=3)] | None, "12", "1234"),
    (Annotated[str, pydantic.Field(pattern=r"^\d+$|x")], "axb", "1a"),
    (str | None, "10115", [1]),
    (Colour | None, "1", "2"),
    (tuple[bool, Colour], [True, "red"], [True]),
]
FLAGS = {"type": "object", "additionalProperties": {"type": "boolean"}}
EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"  # As pydantic 2.12 writes it.
SCHEMAS = [
    (FLAGS | {"propertyNames": {"type": "string"}}, {"a": True}, {"a": 1}),
    (FLAGS | {"propertyNames": {"type": "string", "enum": ["a"]}, "required": ["a"]}, {"a": True}, {"b": True}),
    (FLAGS | {"propertyNames": {"type": "string", "pattern": "^a"}}, {"ab": True}, {"b": True}),
    ({"type": "string", "format": "email", "pattern": EMAIL}, "a.b@c.de", "a..b@c.de"),
    ({"type": "string", "format": "nanoid", "pattern": "^[a-z]{3}$"}, "abc", "ab"),
    ({"anyOf": [{"type": "number"}, {"type": "string", "pattern": DECIMAL}]}, 1.5, "a"),
    ({"anyOf": [{"not": {}}, {"type": "boolean"}]}, True, 1),
    ({"type": "array", "items": {"type": "null"}, "maxItems": 2, "uniqueItems": False}, [None, None], [1]),
    ({"type": "integer", "format": "int32", "minimum": 1, "maximum": 5}, 5, 6),
]


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return chat_with(tmp_path_factory.mktemp("chat"))


def enforced(chat, schema, good, bad, validate):
    masks = chat.answer_masks(with_schema(schema))
    texts = [json.dumps({"a": value}) for value in (good, bad)]
    assert [chat.takes(masks, ids) for ids in chat.vocabulary.encode(texts)] == [True, False]
    validate(chat.text(chat.walk(masks, 0)))
    for name in ("qwen", "qwen3coder", "glm47", "gemma4"):
        plan = chat.plan([name], tools=[{"name": "f", "parameters": schema}], tool_choice="required")
        fit, unfit = (CALL_FORMATS[name].write([("f", {"a": value})]) for value in (good, bad))
        assert chat.accepts(plan, fit)
        assert chat.reply(plan, fit).calls == [("f", texts[0])]
        if chat.accepts(plan, unfit):  # Bare, it may spell a string.
            validate(chat.reply(plan, unfit).calls[0][1])


@pytest.mark.parametrize(("kind", "good", "bad"), TYPES, ids=lambda value: str(value)[:24])
def test_pydantics_types(chat, kind, good, bad):
    model = pydantic.create_model("Model", a=(kind, ...), __config__={"extra": "forbid"})
    # Random bytes in base64 are no text.
    validate = json.loads if kind is pydantic.Base64Str else model.model_validate_json
    enforced(chat, model.model_json_schema(), good, bad, validate)


@pytest.mark.parametrize(("schema", "good", "bad"), SCHEMAS, ids=lambda value: str(value)[-24:])
def test_zods_types(chat, schema, good, bad):
    whole = {"type": "object", "properties": {"a": schema}, "required": ["a"], "additionalProperties": False}
    enforced(chat, whole, good, bad, lambda text: jsonschema.validate(json.loads(text), whole))


def test_names_and_values_that_look_like_keywords_are_left_alone(chat):
    value = {"format": "path", "nullable": True}
    schema = {"properties": {"propertyNames": {"const": value}}, "required": ["propertyNames"], "type": "object"}
    masks = chat.answer_masks(with_schema(schema | {"additionalProperties": False}))
    assert json.loads(chat.text(chat.walk(masks, 0))) == {"propertyNames": value}


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object", "propertyNames": {"not": {"const": "a"}}},
        {"type": "string", "format": "isbn"},
        {"type": "array", "uniqueItems": True},
        {"oneOf": [{"type": "object", "properties": {"kind": {"enum": tags}}} for tags in (["a"], ["a", "b"])]},
    ],
)
def test_what_cannot_be_enforced_stays_refused(chat, schema):
    tools = [{"name": "f", "strict": True, "parameters": {"properties": {"a": schema}}}]
    with pytest.raises(InvalidArgumentError, match="cannot be enforced"):
        chat.answer_masks(with_schema(schema))
    for name in ("qwen3coder", "gemma4"):
        with pytest.raises(InvalidArgumentError, match="cannot be enforced"):
            chat.masks(chat.plan([name], tools=tools).config.grammar)


def wide(count, name="p"):
    return {"type": "object", "properties": {f"{name}{number}": {"type": "null"} for number in range(count)}}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (wide(4000), "4000 properties in one object, and the limit is 1000"),
        ({"type": "object", "required": list(wide(1001)["properties"])}, "1001 properties in one object"),
        ({"anyOf": [wide(900, name) for name in "abcdef"]}, "5400 properties, and the limit is 5000"),
        ({"type": "object", "propertyNames": {"enum": list(map(str, range(1001)))}}, "1001 properties in one"),
        ({"enum": list(range(10_001))}, "10001 enum values, and the limit is 10000"),
        ({"anyOf": [{"const": number} for number in range(2001)]}, "2001 alternatives, and the limit is 2000"),
        ({"patternProperties": {f"^{number}_": {} for number in range(65)}}, "65 patternProperties"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schema_past_a_limit_is_refused_before_it_is_compiled(chat, schema, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        chat.plan(response_format=with_schema(schema), parsers=[None, "qwen3"])
    with pytest.raises(InvalidArgumentError, match=cause):
        chat.plan(tools=[{"name": "f", "parameters": {"properties": {"a": schema}}}], tool_choice="required")


def test_references_that_multiply_are_not_followed_to_their_end(chat):
    links = {str(link): {"anyOf": [{"$ref": f"#/$defs/{link + 1}"}] * 2} for link in range(60)} | {"60": {}}
    tools = [{"name": "f", "parameters": {"properties": {"a": {"$ref": "#/$defs/0"}}, "$defs": links}}]
    with pytest.raises(InvalidArgumentError, match="too many"):
        chat.plan(["glm47"], tools=tools, tool_choice="required")
    text = CALL_FORMATS["glm47"].write([("f", {"a": 1})])
    assert chat.reply(chat.plan(["glm47"], tools=tools), text).calls == [("f", '{"a": 1}')]


def test_the_limits_hold_within_a_grammar(chat):
    with pytest.raises(InvalidArgumentError, match="1001 properties"):
        chat.answer_masks({"type": "grammar", "grammar": f"start: %json {json.dumps(wide(1001))}"})


def test_an_object_at_the_limit_is_enforced(chat):
    masks = chat.answer_masks(with_schema(wide(1000) | {"additionalProperties": False}))
    texts = ['{"p3": null, "p999": null}', '{"p1000": null}']
    assert [chat.takes(masks, ids) for ids in chat.vocabulary.encode(texts)] == [True, False]
