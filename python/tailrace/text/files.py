"""Text files, and the small ones of a checkpoint that concern text."""

import contextlib
import dataclasses
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tailrace._core import CheckpointError, InvalidArgumentError, TailraceError
from tailrace._options import BOOLEAN, TEXT, TOKEN_ID, Rule, instance, list_of, optional

_OBJECT = instance(dict, "an object")
_TOKEN = Rule(
    lambda value: isinstance(value.get("content") if isinstance(value, dict) else value, str),
    'a string or an object with a "content" string',
)
_IDS = Rule(lambda value: TOKEN_ID.holds(value) or list_of(TOKEN_ID).holds(value), "a token id or a list of them")
_NAMED_TEMPLATE = Rule(
    lambda value: isinstance(value, dict) and all(isinstance(value.get(key), str) for key in ("name", "template")),
    'an object with "name" and "template"',
)
_TEMPLATES = Rule(lambda value: isinstance(value, str) or list_of(_NAMED_TEMPLATE).holds(value), "a Jinja template")
_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
ENCODER_TOKENIZERS = {
    "bert": "BertTokenizer",
    "roberta": "RobertaTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
    "camembert": "CamembertTokenizer",
}
# Under the names that tokenizers' BertNormalizer gives them.
_BERT_FLAGS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_TOKENIZER_RULES = {
    **dict.fromkeys(_ROLES, _TOKEN),
    **dict.fromkeys(("add_bos_token", "add_eos_token", "add_prefix_space", "legacy", *_BERT_FLAGS), BOOLEAN),
    "additional_special_tokens": list_of(_TOKEN),
    "extra_special_tokens": Rule(
        lambda value: list_of(_TOKEN).holds(list(value.values()) if isinstance(value, dict) else value),
        "a list of tokens, or an object of them by name",
    ),
    "added_tokens_decoder": _OBJECT,
    "tokenizer_class": TEXT,
    "chat_template": _TEMPLATES,
}


@dataclasses.dataclass(frozen=True)
class AddedToken:
    text: str
    id: int
    special: bool
    lstrip: bool = False
    rstrip: bool = False


@dataclasses.dataclass
class TextSettings:
    tokenizer_class: str
    named_tokens: dict[str, str]  # Such as "eos_token": "</s>".
    special_texts: list[str]
    added_tokens: list[AddedToken]
    add_bos: bool | None
    add_eos: bool | None
    add_prefix_space: bool | None
    legacy: bool
    templates: dict[str, str]  # Jinja, by name; "default" serves unless there are tools and a "tool_use".
    eos_ids: list[int]
    conversation: str = ""  # The template of its authors' code that an InternVL's config names.
    bert_flags: dict[str, bool] = dataclasses.field(default_factory=dict)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Names the file in whatever its reader raises; tokenizers raises plain Exception."""
    try:
        yield
    except InvalidArgumentError as error:
        raise CheckpointError(f"{path}: {error}") from None
    except TailraceError:
        raise
    except Exception as error:
        raise CheckpointError(f"{path} cannot be read: {error}. Mend it or download it again") from error


def read_bytes(path: Path) -> bytes:
    data = path.read_bytes()
    if data.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder")
    return data


def open_text(stream: io.BufferedReader, errors: str = "strict") -> io.TextIOWrapper:
    """The one place where a user's bytes become text: UTF-8, UTF-16 or UTF-32, with any line ending."""
    return io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), errors)


def decode_text(data: bytes) -> str:
    """Raises UnicodeDecodeError. The engine reads its JSON files through this too."""
    return open_text(io.BufferedReader(io.BytesIO(data))).read()


def read_text(path: Path) -> str:
    return decode_text(read_bytes(path))


def read_object(path: Path, rules: dict[str, Rule]) -> dict[str, Any]:
    """Empty if there is no such file."""
    if not path.is_file():
        return {}
    with reading(path):
        values: dict[str, Any] = json.loads(read_text(path))
        _OBJECT.check("the top level", values)
        for key, rule in rules.items():
            Rule(optional(rule).holds, rule.expected).check(key, values.get(key))
    return values


def _content(token: str | dict[str, str]) -> str:
    return token if isinstance(token, str) else token["content"]


def read_settings(folder: Path) -> TextSettings:
    values = read_object(folder / "special_tokens_map.json", _TOKENIZER_RULES)
    values |= read_object(folder / "tokenizer_config.json", _TOKENIZER_RULES)
    config = read_object(folder / "config.json", {})
    if usual_class := ENCODER_TOKENIZERS.get(str(config.get("model_type")).lower()):
        # An encoder's texts always have their special tokens, and its oldest files name no class.
        values = {"tokenizer_class": usual_class} | values | {"add_bos_token": None, "add_eos_token": None}
    extra = values.get("extra_special_tokens") or []
    roles = {key: value for key, value in values.items() if key.endswith("_token") and _TOKEN.holds(value)}
    roles |= extra if isinstance(extra, dict) else {}
    named = {role: _content(token) for role, token in roles.items() if token}
    listed = [*(values.get("additional_special_tokens") or []), *(extra if isinstance(extra, list) else [])]
    special = [*named.values(), *map(_content, listed)]
    return TextSettings(
        tokenizer_class=values.get("tokenizer_class") or "",
        named_tokens=named,
        special_texts=list(dict.fromkeys(filter(None, special))),
        added_tokens=_added_tokens(folder, values.get("added_tokens_decoder") or {}, special),
        add_bos=values.get("add_bos_token"),
        add_eos=values.get("add_eos_token"),
        add_prefix_space=values.get("add_prefix_space"),
        legacy=values.get("legacy") is not False,
        templates=_templates(folder, values.get("chat_template")),
        eos_ids=_eos_ids(folder / "generation_config.json") + _eos_ids(folder / "config.json"),
        conversation=str(config.get("template") or ""),
        bert_flags={name: values[key] for key, name in _BERT_FLAGS.items() if values.get(key) is not None},
    )


def _added_tokens(folder: Path, entries: dict[str, Any], special: list[str]) -> list[AddedToken]:
    tokens = {}
    with reading(folder / "added_tokens.json"):
        for text, token_id in read_object(folder / "added_tokens.json", {}).items():
            TOKEN_ID.check(text, token_id)
            tokens[token_id] = AddedToken(text, token_id, text in special)
    with reading(folder / "tokenizer_config.json"):
        for key, entry in entries.items():
            TOKEN_ID.check("a key of added_tokens_decoder", int(key) if key.isdecimal() else key)
            for rule in (_OBJECT, _TOKEN):
                rule.check(f"added_tokens_decoder.{key}", entry)
            flags = {name: entry.get(name) or False for name in ("special", "lstrip", "rstrip")}
            for name, flag in flags.items():
                BOOLEAN.check(f"added_tokens_decoder.{key}.{name}", flag)
            flags["special"] |= entry["content"] in special
            tokens[int(key)] = AddedToken(entry["content"], int(key), **{k: bool(v) for k, v in flags.items()})
    return [tokens[token_id] for token_id in sorted(tokens) if tokens[token_id].text]


def _templates(folder: Path, inline: Any) -> dict[str, str]:
    """As in transformers, files of their own outrank the templates inside JSON."""
    others = (path for path in folder.glob("additional_chat_templates/*.jinja") if not path.name.startswith("."))
    templates = {}
    for name, path in [("default", folder / "chat_template.jinja"), *((path.stem, path) for path in sorted(others))]:
        if path.is_file():
            with reading(path):
                templates[name] = read_text(path)
    if "default" in templates:
        return templates
    for name in ("chat_template.json", "processor_config.json"):
        inline = inline or read_object(folder / name, {"chat_template": _TEMPLATES}).get("chat_template") or []
    if isinstance(inline, str):
        return {"default": inline} | templates
    return {entry["name"]: entry["template"] for entry in inline} | templates


def _eos_ids(path: Path) -> list[int]:
    found = read_object(path, {"eos_token_id": _IDS}).get("eos_token_id")
    return [] if found is None else found if isinstance(found, list) else [found]
