"""Puts what pydantic, zod and OpenAPI write for everyday types in terms that llguidance can enforce.

Where the two cannot be made equal, the rewrite allows less.
"""

import collections
import contextlib
from typing import Any

from tailrace.text.schemas import Resolver, Schema, TangledSchemaError, choices_of, field, mapped, parts_of

_HEX = "[0-9a-fA-F]"
_GROUP = f"{_HEX}{{1,4}}"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,30}[a-zA-Z0-9])?"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DATE = f"([0-9]{{4}}-{_DAY}|([0-9][0-9]{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_HOURS = "T([0-9]+H([0-9]+M)?([0-9]+S)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_URI = "([-a-zA-Z0-9._~:/?@!$&'()*+,;=]|%[0-9a-fA-F]{2})"
_EMAIL = rf"[a-zA-Z0-9_+-]+(\.[a-zA-Z0-9_+-]+)*@({_LABEL}\.)+[a-zA-Z]{{2,}}"


def _base64(letter: str) -> str:
    return f"({letter}{{4}})*({letter}{{2}}==|{letter}{{3}}=)?"


# The formats that llguidance knows within JSON.
STANDARD_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P([0-9]+W|([0-9]+Y([0-9]+M)?([0-9]+D)?|[0-9]+M([0-9]+D)?|[0-9]+D)({_HOURS})?|{_HOURS})",
    "email": _EMAIL,
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": f"{_GROUP}(:{_GROUP}){{7}}|({_GROUP}(:{_GROUP}){{0,3}})?::({_GROUP}(:{_GROUP}){{0,2}})?",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": f"[a-zA-Z][a-zA-Z0-9+.-]*:{_URI}*(#{_URI}*)?",
}
_OTHER_FORMATS = {
    **{f"uuid{n}": f"{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}" for n in range(1, 9)},
    **dict.fromkeys(("base64", "byte"), _base64("[A-Za-z0-9+/]")),
    **dict.fromkeys(("url", "multi-host-uri"), STANDARD_FORMATS["uri"]),
    "base64url": _base64("[A-Za-z0-9_-]"),
    "uri-reference": f"{_URI}*(#{_URI}*)?",
    "ipvanyaddress": f"{STANDARD_FORMATS['ipv4']}|{STANDARD_FORMATS['ipv6']}",
    **dict.fromkeys(("ipv4interface", "ipvanyinterface"), f"{STANDARD_FORMATS['ipv4']}/(3[0-2]|[12]?[0-9])"),
    "name-email": f"{_EMAIL}|[a-zA-Z][a-zA-Z ]* <{_EMAIL}>",
    "fraction": "-?[0-9]+(/[1-9][0-9]*)?",
}
# These say what a string is for, and allow any.
_FREE_FORMATS = ("path", "file-path", "directory-path", "binary", "password", "textarea")
_NOTES = ("title", "description", "default", "examples", "$comment")
# Patterns with look-around, by how they begin, and what allows the same or less.
_KNOWN_PATTERNS = {
    r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$": r"^[+-]?(\d+\.?\d*|\.\d+)$",
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@": f"^{_EMAIL}$",
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)": f"^{STANDARD_FORMATS['duration']}$",
}


def rewritten(root: Schema) -> Schema:
    resolver = Resolver(root)

    def rewrite(schema: Schema) -> Any:
        _strings(schema)
        _old_bounds(schema)
        if schema.get("uniqueItems") is False or schema.get("maxItems") in (0, 1):
            schema.pop("uniqueItems", None)
        with contextlib.suppress(TangledSchemaError):  # llguidance will say what it lacks.
            _property_names(schema, resolver)
            _tagged_union(schema, resolver)
        _enforceable_choices(schema)
        if schema.get("not") in ({}, True):
            return {"type": "null", "enum": [0]}  # Nothing, in a form that may stand at the top too.
        if schema.pop("nullable", None) is True:
            shared = {key: schema.pop(key) for key in ("$defs", "definitions") if key in schema}
            return shared | {"anyOf": [schema, {"type": "null"}]}
        return schema

    result: Schema = mapped(root, rewrite)
    return result


def _also(schema: Schema, more: Schema) -> None:
    if schema.keys().isdisjoint(more):
        schema |= more
    else:
        schema["allOf"] = [*field(schema, "allOf", list), more]


def _strings(schema: Schema) -> None:
    pattern, name = field(schema, "pattern", str), field(schema, "format", str)
    for beginning, plain in _KNOWN_PATTERNS.items():
        if pattern.startswith(beginning):
            schema["pattern"] = plain
    # zod spells each of its own formats out in a pattern. Its time has no zone, which the standard's must have.
    if name in _FREE_FORMATS or (pattern and (name not in STANDARD_FORMATS or name == "time")):
        schema.pop("format", None)
    elif name in _OTHER_FORMATS:
        del schema["format"]
        schema["pattern"] = f"^({_OTHER_FORMATS[name]})$"


def _old_bounds(schema: Schema) -> None:
    for bound, flag in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(flag), bool) and schema.pop(flag) and bound in schema:
            schema[flag] = schema.pop(bound)


def _property_names(schema: Schema, resolver: Resolver) -> None:
    if "propertyNames" not in schema:
        return
    choices = resolver.alternatives({"allOf": [schema["propertyNames"], {"type": "string"}]})
    rules = [{key for part in parts_of(each) for key in part} - {"type", "allOf", *_NOTES} for each in choices]
    values, patterns = schema.get("additionalProperties", True), field(schema, "patternProperties", dict)
    listed = [choices_of(each) for each, keys in zip(choices, rules, strict=True) if keys <= {"enum", "const"}]
    if not all(rules):
        pass
    elif patterns or not choices:
        return
    elif len(listed) == len(choices):
        names, own = [name for each in listed for name in each or ()], field(schema, "properties", dict)
        schema |= {"properties": {name: own.get(name, values) for name in names}, "additionalProperties": False}
    elif len(choices) == 1 and "properties" not in schema and (pattern := _key_pattern(choices[0], rules[0])):
        schema |= {"patternProperties": {pattern: values}, "additionalProperties": False}
    else:
        return
    del schema["propertyNames"]


def _key_pattern(names: Schema, keys: set[str]) -> str | None:
    if "allOf" in names:
        return None
    if keys in ({"pattern"}, {"pattern", "format"}):
        return str(names["pattern"])
    if keys == {"format"} and (known := STANDARD_FORMATS.get(field(names, "format", str))):
        return f"^({known})$"
    if keys <= {"minLength", "maxLength"}:
        return f"^.{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
    return None


def _tagged_union(schema: Schema, resolver: Resolver) -> None:
    """Alternatives whose tags have defaults overlap only where the tag is left out, so it is required."""
    options = field(schema, "oneOf", list)
    if len(options) < 2:
        return
    groups = [resolver.alternatives(option) for option in options]
    shapes = [field(each, "properties", dict) for group in groups for each in group]
    named = field(field(schema, "discriminator", dict), "propertyName", str)
    for tag in [named] if named else list(shapes[0] if shapes else ())[:8]:
        tags = [_tags(group, tag, resolver) for group in groups]
        if all(tags) and max(collections.Counter(value for each in tags for value in each).values()) == 1:
            del schema["oneOf"]
            _also(schema, {"anyOf": [{"allOf": [option, {"required": [tag]}]} for option in options]})
            schema.pop("discriminator", None)
            return


def _tags(group: list[Schema], tag: str, resolver: Resolver) -> set[str]:
    """None at all unless each alternative is an object that lists the tag's values."""
    if any(each.get("type") not in ("object", ["object"]) for each in group):
        return set()
    lists = [
        choices_of(each) for shape in group for each in resolver.alternatives(field(shape, "properties", dict).get(tag))
    ]
    return {repr(value) for each in lists for value in each or ()} if all(lists) else set()


def _enforceable_choices(schema: Schema) -> None:
    """pydantic's Decimal is a number or a string whose pattern looks around. The number will do."""
    options = [option for option in field(schema, "anyOf", list) if isinstance(option, dict)]
    if any(option.get("type") == "number" for option in options):
        unfit = [option for option in options if field(option, "pattern", str).startswith("^(?!^[-+.]*$)")]
        schema["anyOf"] = [option for option in schema["anyOf"] if option not in unfit]
