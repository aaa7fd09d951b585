"""A caller's choice of chat template, and ours when there is none."""

import dataclasses
import json
import os
import re
from pathlib import Path
from typing import Any

from tailrace._core import CheckpointError, InvalidArgumentError
from tailrace._log import logger, notice
from tailrace._options import TEXT, WORDS, Options, Rule, check, one_of, option, suggestion
from tailrace.text.fences import unfenced
from tailrace.text.files import read_text
from tailrace.text.jinja_template import JinjaTemplate, ProcessorTemplate, _compile
from tailrace.text.templates import MARKERS, MODELS, BaseChatTemplate
from tailrace.text.vocabulary import Vocabulary

# Families whose authors' code differs from their Jinja: our template, and a token that a tokenizer for it must have.
_OUR_TEMPLATES = {
    "internlm2": ("internlm2", "<|im_start|>"),
    "glm4": ("glm4", "<|assistant|>"),
    "xcomposer2": ("internlm-xcomposer2", "[UNUSED_TOKEN_146]"),
    "xcomposer2 2.5": ("internlm-xcomposer2d5", "[UNUSED_TOKEN_146]"),
    "internvl2": ("internvl2-internlm2", "<|im_start|>"),
    "internvl2 internvl2_5": ("internvl2_5", "<|im_start|>"),
}
_JINJA_SUFFIXES = (".jinja", ".jinja2", ".j2")
_CAPABILITY = Rule(one_of("chat", "completion").holds, "'chat' or 'completion', the two that this release has")


@dataclasses.dataclass
class ChatTemplateConfig(Options):
    """Names a template; the fields that are set replace its own. `system` is a marker, not the system's text."""

    model_name: str = dataclasses.field(metadata={"rule": TEXT})
    model_path: str | None = option(None, TEXT)
    system: str | None = option(None, TEXT)
    meta_instruction: str | None = option(None, TEXT)
    eosys: str | None = option(None, TEXT)
    user: str | None = option(None, TEXT)
    eoh: str | None = option(None, TEXT)
    assistant: str | None = option(None, TEXT)
    eoa: str | None = option(None, TEXT)
    tool: str | None = option(None, TEXT)
    eotool: str | None = option(None, TEXT)
    separator: str | None = option(None, TEXT)
    capability: str | None = option(None, _CAPABILITY)
    stop_words: list[str] | None = option(None, WORDS)
    chat_template: str | None = option(None, TEXT)  # Jinja, in place of the checkpoint's own.

    @classmethod
    def from_json(cls, file_or_string: str | os.PathLike[str]) -> "ChatTemplateConfig":
        """Reads a file of JSON or of Jinja, or such text."""
        given = os.fspath(file_or_string).removeprefix("\ufeff")
        path = os.path.expanduser(given)
        is_text = "{" in given and not os.path.lexists(path)
        try:
            values = _fields_in(given, "") if is_text else _fields_in(read_text(Path(path)), Path(path).suffix.lower())
            known = [field.name for field in dataclasses.fields(cls)]
            if unknown := [key for key in values if key not in known]:
                raise ValueError(f"there is no field {unknown[0]!r}{suggestion(unknown[0], known)}")
            config = cls(**values)
            if config.chat_template is not None:
                _check_jinja(config.chat_template)
        except (OSError, ValueError, RecursionError) as error:
            source = "the text given" if is_text else given
            raise InvalidArgumentError(f"{source} cannot be used as a chat template: {error}") from error
        return config

    def to_json(self, file_path: str | os.PathLike[str] | None = None) -> str:
        """The JSON text, also written to `file_path` if given."""
        values = dataclasses.asdict(self)
        if self.chat_template is None:
            del values["chat_template"]  # LMDeploy, which has no such field, can then read it.
        text = json.dumps(values, ensure_ascii=False, indent=4)
        if file_path is not None:
            Path(file_path).write_text(text, encoding="utf-8")
        return text


def _fields_in(text: str, suffix: str) -> dict[str, Any]:
    text, _ = unfenced(text)
    try:
        values = json.loads(text)
    except json.JSONDecodeError:
        looks_like_json = suffix == ".json" or (suffix not in _JINJA_SUFFIXES and text.lstrip().startswith("{"))
        if looks_like_json and not text.lstrip().startswith(("{%", "{{", "{#")):
            raise
        values = text
    if isinstance(values, str):  # Also as a JSON string, the way that it stands in a tokenizer's config.
        return {"model_name": "hf", "chat_template": values}
    if isinstance(values, dict) and "model_name" in values:
        return values
    if isinstance(values, dict) and isinstance(values.get("chat_template"), str):
        ours = {field.name for field in dataclasses.fields(ChatTemplateConfig)}
        # All else is a tokenizer's settings.
        return {"model_name": "hf"} | {key: value for key, value in values.items() if key in ours}
    raise ValueError('it must be Jinja, or a JSON object with a "model_name" or a "chat_template" string')


def _check_jinja(source: str) -> None:
    try:
        _compile(source)
    except CheckpointError as error:
        cause: Any = error.__cause__
        raise ValueError(f"line {cause.lineno} is not valid Jinja: {cause.message}") from error
    if not re.search(r"\{[%{]", source) or "messages" not in source:
        raise ValueError("it is not JSON, nor Jinja that reads `messages`, so no prompt would reach the model")


def _with_file_read(config: ChatTemplateConfig) -> ChatTemplateConfig:
    """`model_name` may name a file, as --chat-template does."""
    name = config.model_name
    is_file = os.path.isfile(os.path.expanduser(name))  # noqa: PTH113 - Path's raise for odd names.
    if name in MODELS or not (
        is_file or name.lower().endswith((".json", *_JINJA_SUFFIXES)) or re.search(r"\{[%{]", name)
    ):
        return config
    changes = {key: value for key, value in vars(config).items() if value is not None and key != "model_name"}
    return dataclasses.replace(ChatTemplateConfig.from_json(name), **changes)


def _put_in_place(config: ChatTemplateConfig, source: str, vocabulary: Vocabulary) -> ChatTemplateConfig:
    try:
        if config.model_name in MODELS and config.model_name != "hf":
            raise ValueError(f"model_name is {config.model_name!r}, which names another template; set it to 'hf'")
        _check_jinja(source)
    except ValueError as error:
        raise InvalidArgumentError(f"ChatTemplateConfig.chat_template cannot be used: {error}") from error
    vocabulary.settings.templates = {"default": source}
    return dataclasses.replace(config, model_name="hf", chat_template=None)


def choose_template(
    config: ChatTemplateConfig | None, family: str, vocabulary: Vocabulary, variant: str = ""
) -> BaseChatTemplate:
    """A caller's Jinja takes the place of the checkpoint's in `vocabulary`, from which tools and reasoning are told."""
    if config is not None:
        check(config)
        config = _with_file_read(config)
        if config.chat_template is not None:
            config = _put_in_place(config, config.chat_template, vocabulary)
    has_jinja = "default" in vocabulary.settings.templates
    release = vocabulary.settings.conversation if family == "internvl2" else variant
    ours, needed = _OUR_TEMPLATES.get(f"{family} {release}") or _OUR_TEMPLATES.get(family, ("", ""))
    name = ours if needed in vocabulary.control_ids else "hf" if has_jinja else "base"
    fields: dict[str, Any] = {}
    if config is None:
        if name == "base":
            notice("the checkpoint has no chat template, so prompts reach the model as they are")
    else:
        fields = {key: value for key, value in vars(config).items() if value is not None and "model_" not in key}
        if config.model_name in MODELS:
            name = config.model_name
        elif any(marker in fields for marker in MARKERS):
            name = "base"
        elif config.model_name:
            logger.warning("there is no chat template %r; using %r, which suits this model", config.model_name, name)
    template = MODELS.module_dict[name]
    if template is not JinjaTemplate:
        return template(**fields)
    if not has_jinja:
        raise InvalidArgumentError(
            "the checkpoint has no Jinja chat template for 'hf'; `tailrace list` shows the others"
        )
    if markers := [marker for marker in MARKERS if marker in fields]:
        raise InvalidArgumentError(f"the 'hf' template has no {markers[0]} marker to replace; use another model_name")
    kind = ProcessorTemplate if family == "smolvlm" else JinjaTemplate
    return kind(vocabulary.settings, vocabulary.is_token, **fields)
