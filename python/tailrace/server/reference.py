"""The API's reference: a page made from the OpenAPI schema. It has no script, and loads nothing."""

import base64
import hashlib
import html
import json
from collections.abc import Iterator
from typing import Any

from starlette.responses import HTMLResponse

_STYLE = (
    ":root{color-scheme:light dark}"
    "body{font:15px/1.5 system-ui,sans-serif;max-width:64em;margin:2em auto;padding:0 1em}"
    "h3{margin:1.6em 0 .2em}p{margin:.3em 0}table{border-collapse:collapse;width:100%}"
    "td,th{border-top:1px solid #8884;padding:.2em .6em .2em 0;text-align:left;vertical-align:top}"
    ":target{background:#fc04}"
)
_STYLE_HASH = base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()
CLOSED_POLICY = "default-src 'none'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
_HEADERS = {
    "Content-Security-Policy": f"{CLOSED_POLICY}; style-src 'sha256-{_STYLE_HASH}'",
    "X-Content-Type-Options": "nosniff",
}
_BOUNDS = {
    "minimum": "at least {}",
    "exclusiveMinimum": "above {}",
    "maximum": "at most {}",
    "exclusiveMaximum": "below {}",
    "minItems": "at least {} items",
    "maxItems": "at most {} items",
    "minLength": "at least {} characters",
    "maxLength": "at most {} characters",
    "maxProperties": "at most {} keys",
}
_Schema = dict[str, Any]


def _text(value: object) -> str:
    return html.escape(str(value))


def _literal(value: object) -> str:
    return f"<code>{_text(json.dumps(value, ensure_ascii=False))}</code>"


def _prose(text: object) -> str:
    """Backticks mark code."""
    return "".join(f"<code>{part}</code>" if place % 2 else part for place, part in enumerate(_text(text).split("`")))


def _type(schema: Any) -> str:
    if not isinstance(schema, dict):
        return "any"
    if "$ref" in schema:
        name = _text(schema["$ref"].rpartition("/")[2])
        return f'<a href="#{name}">{name}</a>'
    if members := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        return " | ".join(dict.fromkeys(_type(member) for member in members if member != {"type": "null"}))
    if "enum" in schema or "const" in schema:
        return " | ".join(map(_literal, schema.get("enum") or [schema.get("const")]))
    kind = _text(schema.get("type", "any"))
    if "items" in schema:
        kind = f"[{_type(schema['items'])}]"
    elif isinstance(schema.get("additionalProperties"), dict):
        kind = f"object of {_type(schema['additionalProperties'])}"
    bounds = [words.format(_text(schema[key]).removesuffix(".0")) for key, words in _BOUNDS.items() if key in schema]
    return f"{kind} ({', '.join(bounds)})" if bounds else kind


def _fields(schema: _Schema) -> Iterator[str]:
    if "properties" not in schema:
        yield f"<p>{_type(schema)}</p>"
        return
    yield "<table><tr><th>Field<th>Type<th>Default<th>Notes"
    for name, field in schema["properties"].items():
        default = _literal(field["default"]) if "default" in field else ""
        default = "required" if name in schema.get("required", ()) else default
        yield f"<tr><td><code>{_text(name)}</code><td>{_type(field)}<td>{default}"
        yield f"<td>{_prose(field.get('description', ''))}"
    yield "</table>"


def _routes(document: _Schema) -> Iterator[str]:
    groups: dict[str, list[str]] = {}
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            group = groups.setdefault(next(iter(operation.get("tags", ())), "Routes"), [])
            group.append(f"<h3><code>{_text(method.upper())} {_text(path)}</code></h3>")
            group.append(f"<p>{_prose(operation.get('description', ''))}</p>")
            for body in operation.get("requestBody", {}).get("content", {}).values():
                group.append(f"<p>Its body is {_type(body.get('schema'))}.</p>")
    for tag, group in groups.items():
        yield from (f"<h2>{_text(tag)}</h2>", *group)


def reference_page(document: _Schema) -> HTMLResponse:
    """Nothing in `document` is trusted, since a proxy has it from a node."""
    title = _text(f"{document['info']['title']} {document['info']['version']}")
    parts = ['<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">']
    parts += [f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>"]
    parts += ['<p>Bodies are JSON. The same reference is in <a href="openapi.json">OpenAPI</a>.</p>']
    parts += [*_routes(document), "<h2>Bodies</h2>"]
    for name, schema in document.get("components", {}).get("schemas", {}).items():
        parts += [f'<h3 id="{_text(name)}">{_text(name)}</h3><p>{_prose(schema.get("description", ""))}</p>']
        parts += _fields(schema)
    return HTMLResponse("\n".join(parts).encode(errors="replace"), headers=_HEADERS)
