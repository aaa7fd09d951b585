"""A caller's choice of chat template, and ours when there is none."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from tailrace._core import InvalidArgumentError
from tailrace._log import logger, notice
from tailrace._options import TEXT, WORDS, Options, Rule, check, one_of, option, suggestion
from tailrace.text.files import read_text
from tailrace.text.jinja_template import JinjaTemplate, ProcessorTemplate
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

    @classmethod
    def from_json(cls, file_or_string: str | os.PathLike[str]) -> "ChatTemplateConfig":
        """Reads a JSON file, or JSON text."""
        given = os.fspath(file_or_string).removeprefix("\ufeff")
        is_text = given.lstrip().startswith("{")
        source = "the chat template's JSON" if is_text else given
        try:
            values = json.loads(given if is_text else read_text(Path(given)))
            if not isinstance(values, dict) or "model_name" not in values:
                raise ValueError('it must be an object with a "model_name"')
            known = [field.name for field in dataclasses.fields(cls)]
            if unknown := [key for key in values if key not in known]:
                raise ValueError(f"there is no field {unknown[0]!r}{suggestion(unknown[0], known)}")
            return cls(**values)
        except (OSError, ValueError, RecursionError) as error:
            raise InvalidArgumentError(f"{source} cannot be used as a chat template: {error}") from error

    def to_json(self, file_path: str | os.PathLike[str] | None = None) -> str:
        """The JSON text, also written to `file_path` if given."""
        text = json.dumps(dataclasses.asdict(self), ensure_ascii=False, indent=4)
        if file_path is not None:
            Path(file_path).write_text(text, encoding="utf-8")
        return text


def choose_template(
    config: ChatTemplateConfig | None, family: str, vocabulary: Vocabulary, variant: str = ""
) -> BaseChatTemplate:
    has_jinja = "default" in vocabulary.settings.templates
    release = vocabulary.settings.conversation if family == "internvl2" else variant
    ours, needed = _OUR_TEMPLATES.get(f"{family} {release}") or _OUR_TEMPLATES.get(family, ("", ""))
    name = ours if needed in vocabulary.control_ids else "hf" if has_jinja else "base"
    fields: dict[str, Any] = {}
    if config is None:
        if name == "base":
            notice("the checkpoint has no chat template, so prompts reach the model as they are")
    else:
        check(config)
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
    return (ProcessorTemplate if family == "smolvlm" else JinjaTemplate)(vocabulary.settings, **fields)
