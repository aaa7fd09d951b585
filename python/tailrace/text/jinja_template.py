"""A checkpoint's own chat template, rendered in Jinja's sandbox with the names that transformers provides."""

import datetime
import functools
import json
import re
from collections.abc import Callable
from typing import Any, NoReturn

from tailrace._core import CheckpointError, InvalidArgumentError
from tailrace.text.call_formats import format_shown_by
from tailrace.text.conversation import Message
from tailrace.text.files import TextSettings
from tailrace.text.fitting import fitted_prompt
from tailrace.text.reasoning import markers_shown_by
from tailrace.text.shield import IMAGE
from tailrace.text.template_traits import Traits
from tailrace.text.templates import MODELS, BaseChatTemplate

# These tags only mark what to train on.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


@MODELS.register_module("hf")
class JinjaTemplate(BaseChatTemplate):
    _writes_bos = True

    def __init__(self, settings: TextSettings, is_token: Callable[[str], bool] = bool, **fields: Any) -> None:
        super().__init__(**fields)
        self._is_token = is_token
        self._settings = settings
        self._known: dict[str, Traits] = {}

    def _render(self, messages: list[Message], sequence_start: bool, /, **variables: Any) -> str:
        return fitted_prompt(self._traits(variables.get("tools") is not None), self._with_system(messages), variables)

    def _traits(self, has_tools: bool) -> Traits:
        templates = self._settings.templates
        source = (has_tools and templates.get("tool_use")) or templates["default"]
        if source not in self._known:
            markers = markers_shown_by(source + templates["default"])
            shown = format_shown_by(source, self._is_token)
            self._known[source] = Traits(functools.partial(self._fill_in, source), shown, markers)
        return self._known[source]

    def _fill_in(self, source: str, messages: list[Message], variables: dict[str, Any]) -> str:
        template = _compile(source)
        names = {**self._settings.named_tokens, "tools": None, "documents": None, **variables, "messages": messages}
        try:
            text: str = template.render(names)
        except Exception as error:  # A template can raise anything.
            raise InvalidArgumentError(f"the model's chat template refused the conversation: {error}") from error
        return text


class ProcessorTemplate(JinjaTemplate):
    """SmolVLM's Jinja takes content as a list of parts, and writes `<image>` for each image."""

    _reply_opening = " "

    def _fill_in(self, source: str, messages: list[Message], variables: dict[str, Any]) -> str:
        return super()._fill_in(source, list(map(_in_parts, messages)), variables).replace("<image>", IMAGE)


def _in_parts(message: Message) -> Message:
    if not isinstance(message["content"], str):
        return message
    pieces = [piece for piece in re.split(f"({IMAGE})", message["content"]) if piece] or [""]
    parts = [{"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces]
    return message | {"content": parts}


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _end_idle_loops(tree: Any) -> None:
    """For each message, Gemma 4's template walks all the later ones, though a flag soon leaves it nothing to do."""
    from jinja2 import nodes

    for loop in list(tree.find_all(nodes.For)):
        if len(loop.body) != 1 or loop.else_ or loop.test or not isinstance(guard := loop.body[0], nodes.If):
            continue
        flag = guard.test.node if isinstance(guard.test, nodes.Not) else guard.test
        if not (isinstance(flag, nodes.Getattr) and isinstance(flag.node, nodes.Name)):
            continue
        if not isinstance(loop.target, nodes.Name) or flag.node.name in ("loop", loop.target.name):
            continue
        # A round that does nothing leaves the flag as it is, so no later round does anything.
        if not guard.body:
            guard.body = [nodes.Break(lineno=guard.lineno)]
        elif not (guard.elif_ or guard.else_):
            guard.else_ = [nodes.Break(lineno=guard.lineno)]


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
        tree = sandbox.parse(
            _GENERATION_TAG.sub(lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}", source)
        )
        _end_idle_loops(tree)
        return sandbox.from_string(tree)
    except TemplateSyntaxError as error:
        raise CheckpointError(
            f"line {error.lineno} of the checkpoint's chat template is not valid Jinja: {error.message} Mend it, or "
            "pass a chat_template_config"
        ) from error
