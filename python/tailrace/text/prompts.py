"""From the shapes in which callers give prompts to token ids."""

import reprlib
from typing import Any

from tailrace._core import InvalidArgumentError, TailraceError
from tailrace.text.shield import BREAK
from tailrace.text.templates import BaseChatTemplate, Message
from tailrace.text.tools import with_decoded_calls
from tailrace.text.vocabulary import Vocabulary

Prompt = str | list[Message] | tuple[Any, ...]

_MEDIA = ("image", "video", "audio", "time_series")


class UnsupportedPromptError(InvalidArgumentError):
    pass


def as_batch(prompts: Any) -> tuple[list[Prompt], bool]:
    """The prompts, and whether the caller gave one alone."""
    if isinstance(prompts, dict):
        prompts = [prompts]
    if isinstance(prompts, tuple) and len(prompts) != 2:
        prompts = list(prompts)
    alone = not isinstance(prompts, list) or (bool(prompts) and isinstance(prompts[0], dict))
    batch = [prompts] if alone else prompts
    for prompt in batch:
        is_conversation = isinstance(prompt, list) and all(isinstance(message, dict) for message in prompt)
        if not (is_conversation or isinstance(prompt, (str, tuple))):
            raise InvalidArgumentError(
                f"{reprlib.repr(prompt)} is no prompt; give a string, a list of messages (dicts with a role and "
                "content), or a list of either"
            )
    return batch, alone


def _no_media(what: str) -> UnsupportedPromptError:
    return UnsupportedPromptError(f"the prompt has {what}, but this release of Tailrace runs text models only")


def _text_of(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    texts = []
    for part in content if isinstance(content, list) else [content]:
        kind = part.get("type") if isinstance(part, dict) else None
        if isinstance(kind, str) and kind.startswith(_MEDIA):
            raise _no_media(f"a part of type {kind}")
        text = part.get("text") if kind == "text" else part
        if not isinstance(text, str):
            raise InvalidArgumentError(
                f"a message's content holds {reprlib.repr(part)}; give a string, or parts like "
                "{'type': 'text', 'text': ...}"
            )
        texts.append(text)
    return "\n".join(texts)


def _plain(prompt: Prompt) -> str | list[Message]:
    """Every message's content becomes one string."""
    if isinstance(prompt, str):
        return prompt
    if isinstance(prompt, tuple):
        raise _no_media("the form (text, image); a batch of texts is a list")
    if not prompt:
        raise InvalidArgumentError("the conversation is empty; give at least one message")
    for message in prompt:
        if not isinstance(message.get("role"), str) or not ("content" in message or "tool_calls" in message):
            raise InvalidArgumentError(f"the message {reprlib.repr(message)} needs a role and content")
    return [with_decoded_calls(message) | {"content": _text_of(message.get("content"))} for message in prompt]


class PromptEncoder:
    def __init__(self, vocabulary: Vocabulary, template: BaseChatTemplate) -> None:
        self._vocabulary = vocabulary
        self.template = template

    def encode(
        self, prompts: list[Prompt], templated: bool, variables: dict[str, Any]
    ) -> list[list[int] | TailraceError]:
        """A prompt that cannot be encoded gets its error in place of ids."""
        try:
            return [*self._encode(prompts, templated, variables)]
        except TailraceError as error:
            if len(prompts) == 1:
                return [error]
        return [self.encode([prompt], templated, variables)[0] for prompt in prompts]

    def _encode(self, prompts: list[Prompt], templated: bool, variables: dict[str, Any]) -> list[list[int]]:
        plain = [_plain(prompt) for prompt in prompts]
        if not templated:
            texts = [text if isinstance(text, str) else "".join(turn["content"] for turn in text) for text in plain]
            return [self._vocabulary.opened(ids) for ids in self._vocabulary.encode(texts)]
        # A template's variables are the program's own, but tools often come from elsewhere.
        outside = {
            key: self._vocabulary.shield.value(variables[key]) for key in ("tools", "documents") if key in variables
        }
        texts = [self.template.messages2prompt(self._shielded(prompt), **variables | outside) for prompt in plain]
        encoded = self._vocabulary.encode_shielded(texts)
        if self.template._writes_bos and self.template.capability != "completion":
            return encoded
        return [self._vocabulary.opened(ids) for ids in encoded]

    def _shielded(self, prompt: str | list[Message]) -> str | list[Message]:
        shielded = self._vocabulary.shield.value(prompt)
        mark = BREAK if self.template._encodes_content_apart else ""
        if isinstance(shielded, str):
            return mark + shielded
        return [message | {"content": mark + message["content"]} for message in shielded]
