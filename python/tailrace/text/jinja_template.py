"""A checkpoint's own chat template, rendered in Jinja's sandbox with the names that transformers provides."""

import datetime
import functools
import json
import re
from typing import Any, NoReturn

from tailrace._core import CheckpointError, InvalidArgumentError
from tailrace.text.files import TextSettings
from tailrace.text.shield import IMAGE
from tailrace.text.templates import MODELS, BaseChatTemplate, Message

# These tags only mark what to train on.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_CONTINUE_HERE = "\ufdd2"


@MODELS.register_module("hf")
class JinjaTemplate(BaseChatTemplate):
    _writes_bos = True

    def __init__(self, settings: TextSettings, **fields: Any) -> None:
        super().__init__(**fields)
        self._settings = settings

    def _render(self, messages: list[Message], sequence_start: bool, /, **variables: Any) -> str:
        templates = self._settings.templates
        source = templates.get("tool_use" if variables.get("tools") else "default") or templates["default"]
        if variables.get("tools") and "tools" not in source:
            raise InvalidArgumentError("this model's chat template has no place for tools; leave them out")
        messages = self._with_system(messages)
        continues = bool(messages) and messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls")
        if continues:
            messages = [*messages[:-1], messages[-1] | {"content": f"{messages[-1]['content']}{_CONTINUE_HERE} "}]
        messages = list(map(self._shaped, messages))
        names = {"tools": None, "documents": None, "add_generation_prompt": not continues}
        template = _compile(source)
        try:
            text: str = template.render({**self._settings.named_tokens, **names, **variables, "messages": messages})
        except Exception as error:  # A template can raise anything.
            raise InvalidArgumentError(f"the model's chat template refused the conversation: {error}") from error
        if not continues:
            return text
        opened, found, rest = text.rpartition(_CONTINUE_HERE)
        if not found:
            raise InvalidArgumentError("the model's chat template drops the last message; end on the user's turn")
        # The space after the mark is gone if the template trims content.
        return opened if rest.startswith(" ") else opened.rstrip()

    def _shaped(self, message: Message) -> Message:
        return message


class ProcessorTemplate(JinjaTemplate):
    """SmolVLM's Jinja takes content as a list of parts, and writes `<image>` for each image."""

    _reply_opening = " "

    def _render(self, messages: list[Message], sequence_start: bool, /, **variables: Any) -> str:
        return super()._render(messages, sequence_start, **variables).replace("<image>", IMAGE)

    def _shaped(self, message: Message) -> Message:
        pieces = [piece for piece in re.split(f"({IMAGE})", message["content"]) if piece] or [""]
        parts = [{"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces]
        return message | {"content": parts}


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


@functools.lru_cache(maxsize=16)
def _compile(source: str) -> Any:
    from jinja2 import TemplateSyntaxError
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _refuse
    sandbox.globals["strftime_now"] = lambda layout: datetime.datetime.now().strftime(layout)
    try:
        return sandbox.from_string(
            _GENERATION_TAG.sub(lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}", source)
        )
    except TemplateSyntaxError as error:
        raise CheckpointError(
            f"line {error.lineno} of the checkpoint's chat template is not valid Jinja: {error.message} Mend it, or "
            "pass a chat_template_config"
        ) from error
