"""Chat templates made of markers, and the registry of their names."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from tailrace._core import InvalidArgumentError
from tailrace.text.conversation import Message as Message
from tailrace.text.fitting import fitted_prompt
from tailrace.text.template_traits import Traits
from tailrace.text.tool_turns import TOOL_TURNS, NamedTurn

MARKERS = ("system", "eosys", "user", "eoh", "assistant", "eoa", "tool", "eotool", "separator")


class BaseChatTemplate:
    """A turn is its role's opening marker, the content, and its closing marker. With no markers, text stays bare."""

    system = ""
    meta_instruction = ""
    eosys = ""
    user = ""
    eoh = ""
    assistant = ""
    eoa = ""
    tool = ""
    eotool = ""
    separator = ""
    capability = "chat"
    stop_words: list[str] | None = None

    _writes_bos: ClassVar[bool] = False
    _encodes_content_apart: ClassVar[bool] = False
    _reply_opening: ClassVar[str] = ""  # A character with which the model opens a reply, and which is not part of it.
    _tool_call_parser: ClassVar[str | None] = None
    _lone_image_leads: ClassVar[bool] = False  # A conversation's only image goes ahead of the first turn.
    _bos_after_image: ClassVar[bool] = False

    def __init__(self, **fields: Any) -> None:
        """Takes the attributes above; None leaves one as the class has it."""
        for name, value in fields.items():
            if name not in (*MARKERS, "meta_instruction", "capability", "stop_words"):
                raise InvalidArgumentError(f"a chat template has no field {name!r}; remove it")
            if value is not None:
                setattr(self, name, value)

    def get_prompt(self, prompt: str, sequence_start: bool = True) -> str:
        """The text for one user turn."""
        if self.capability == "completion":
            return prompt
        return self._render([{"role": "user", "content": prompt}], sequence_start)

    def messages2prompt(self, messages: str | list[Message], sequence_start: bool = True, **variables: Any) -> str:
        """The text for a conversation. One that ends on the assistant's turn is left open for the model to continue."""
        if isinstance(messages, str) and (self.capability == "completion" or not variables):
            return self.get_prompt(messages, sequence_start)
        turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return self._render(turns, sequence_start, **variables)

    def _render(self, messages: list[Message], sequence_start: bool, /, **variables: Any) -> str:
        messages = self._with_system(messages) if sequence_start else messages
        return self.separator * (not sequence_start) + fitted_prompt(self._marker_traits, messages, variables)

    def _prompt_for(self, prompt: str | list[Message], variables: dict[str, Any]) -> str:
        """A subclass that writes prompts itself may have no place for tools."""
        if self.capability == "completion" and isinstance(prompt, str) and variables.get("tools"):
            raise InvalidArgumentError("tools need a template whose capability is 'chat'; leave them out")
        if not (self._is_overridden and variables.get("tools")):
            return self.messages2prompt(prompt, **variables)
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return fitted_prompt(self._own_traits, messages, variables)

    @property
    def _has_turns(self) -> bool:
        """If not, a reply continues the text."""
        is_bare = type(self) is BaseChatTemplate and not (self.eoh or self.assistant)
        return self.capability != "completion" and not is_bare

    @property
    def _is_overridden(self) -> bool:
        return type(self).messages2prompt is not BaseChatTemplate.messages2prompt

    def _traits(self, has_tools: bool) -> Traits:
        return self._own_traits if self._is_overridden else self._marker_traits

    @functools.cached_property
    def _own_traits(self) -> Traits:
        def fill(messages: list[Message], variables: dict[str, Any]) -> str:
            try:
                return self.messages2prompt(messages, **variables)
            except (LookupError, TypeError, ValueError, AssertionError, AttributeError) as error:
                raise InvalidArgumentError(f"the chat template refused the conversation: {error}") from error

        return Traits(fill, self._tool_call_parser)

    @functools.cached_property
    def _marker_traits(self) -> Traits:
        return Traits(self._fill, self._tool_call_parser)

    def _fill(self, messages: list[Message], variables: dict[str, Any]) -> str:
        if self._tool_call_parser:
            messages = TOOL_TURNS[self._tool_call_parser](messages, variables.get("tools"))
        parts = []
        for message in messages:
            opener, closer = self._markers(message)
            if isinstance(message, NamedTurn):
                opener = opener.replace("\n", f"{message.label}\n", 1)
            parts += [opener, str(message["content"] or ""), closer]
        return "".join(parts) + self._reply_marker() * bool(variables["add_generation_prompt"])

    def _with_system(self, messages: list[Message]) -> list[Message]:
        if self.meta_instruction and not (messages and messages[0]["role"] == "system"):
            return [{"role": "system", "content": self.meta_instruction}, *messages]
        return messages

    def _markers(self, message: Message) -> tuple[str, str]:
        markers = {
            "system": (self.system, self.eosys),
            "user": (self.user, self.eoh),
            "assistant": (self.assistant, self.eoa + self.separator),
            **dict.fromkeys(("tool", "environment", "observation"), (self.tool, self.eotool)),
        }
        if message["role"] not in markers:
            raise InvalidArgumentError(f"a message's role is {message['role']!r}; use system, user, assistant or tool")
        return markers[message["role"]]

    def _reply_marker(self) -> str:
        return self.assistant


_Template = TypeVar("_Template", bound=type[BaseChatTemplate])


class _Registry:
    def __init__(self) -> None:
        self.module_dict: dict[str, type[BaseChatTemplate]] = {}

    def register_module(
        self, name: str | list[str] | None = None, force: bool = False
    ) -> Callable[[_Template], _Template]:
        """A decorator that lets ChatTemplateConfig choose a subclass of BaseChatTemplate by name."""

        def register(template: _Template) -> _Template:
            if not (isinstance(template, type) and issubclass(template, BaseChatTemplate)):
                raise InvalidArgumentError(f"{template!r} is no chat template; derive it from BaseChatTemplate")
            for key in name if isinstance(name, list) else [name or template.__name__]:
                if key in self.module_dict and not force:
                    raise InvalidArgumentError(
                        f"there is already a chat template {key!r}; rename it or pass force=True"
                    )
                self.module_dict[key] = template
            return template

        return register

    def get(self, name: str) -> type[BaseChatTemplate] | None:
        return self.module_dict.get(name)

    def __contains__(self, name: str) -> bool:
        return name in self.module_dict


MODELS = _Registry()
MODELS.register_module("base")(BaseChatTemplate)


class _ChatMl(BaseChatTemplate):
    system, user, assistant = "<|im_start|>system\n", "<|im_start|>user\n", "<|im_start|>assistant\n"
    eosys = eoh = eotool = "<|im_end|>\n"
    eoa, separator = "<|im_end|>", "\n"


@MODELS.register_module("qwen")
class _Qwen(_ChatMl):
    meta_instruction = "You are a helpful assistant."
    tool, eotool = "<|im_start|>user\n<tool_response>\n", "\n</tool_response><|im_end|>\n"


@MODELS.register_module("internlm2")
class _InternLm2(_ChatMl):
    """The authors' chat() has a default system message, which their Jinja lacks."""

    meta_instruction = (
        "You are an AI assistant whose name is InternLM (书生·浦语).\n"
        "- InternLM (书生·浦语) is a conversational language model that is developed by Shanghai AI Laboratory "
        "(上海人工智能实验室). It is designed to be helpful, honest, and harmless.\n"
        "- InternLM (书生·浦语) can understand and communicate fluently in the language chosen by the user such as "
        "English and 中文."
    )
    tool = "<|im_start|>environment\n"
    _tool_call_parser = "internlm"


class _XComposer(BaseChatTemplate):
    system, user, assistant = (f"[UNUSED_TOKEN_146]{role}\n" for role in ("system", "user", "assistant"))
    tool = "[UNUSED_TOKEN_146]environment\n"
    eosys = eoh = eotool = "[UNUSED_TOKEN_145]\n"
    eoa, separator = "[UNUSED_TOKEN_145]", "\n"


@MODELS.register_module(["internlm-xcomposer2", "internlm-xcomposer2-4khd"])
class _XComposer2(_XComposer):
    """The authors' chat() tokenises the text on each side of an image as a text of its own."""

    meta_instruction = (
        "You are an AI assistant whose name is InternLM-XComposer (浦语·灵笔).\n"
        "- InternLM-XComposer (浦语·灵笔) is a multi-modality conversational language model that is developed by "
        "Shanghai AI Laboratory (上海人工智能实验室). It is designed to be helpful, honest, and harmless.\n"
        "- InternLM-XComposer (浦语·灵笔) can understand and communicate fluently in the language chosen by the user "
        "such as English and 中文.\n"
        "- InternLM-XComposer (浦语·灵笔) is capable of comprehending and articulating responses effectively based on "
        "the provided image."
    )
    _bos_after_image = True


@MODELS.register_module("internlm-xcomposer2d5")
class _XComposer2d5(_XComposer):
    _lone_image_leads = True


@MODELS.register_module("internvl2-internlm2")
class _InternVl2(_ChatMl):
    """The authors' `internlm2-chat` and `Hermes-2`, which are alike. Unlike their Jinja, no newline ends a turn."""

    meta_instruction = (
        "你是由上海人工智能实验室联合商汤科技开发的书生多模态大模型，英文名叫InternVL, 是一个有用无害的人工智能助手。"
    )
    tool = "<|im_start|>environment\n"
    eosys = eoh = eotool = "<|im_end|>"
    separator = ""


@MODELS.register_module("internvl2_5")
class _InternVl2d5(_ChatMl):
    """The authors' chat() of 2.5, 3 and 3.5 has a default system message, which their Jinja may lack."""

    meta_instruction = (
        "你是书生·万象，英文名是InternVL，是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。"
    )
    tool = "<|im_start|>environment\n"


@MODELS.register_module("glm4")
class _Glm4(BaseChatTemplate):
    """A turn has no closing marker. The model itself writes the newline after the last one."""

    system, user, assistant, tool = "<|system|>\n", "<|user|>\n", "<|assistant|>\n", "<|observation|>\n"
    stop_words = ["<|endoftext|>", "<|user|>", "<|observation|>"]  # noqa: RUF012
    _encodes_content_apart = True
    _reply_opening = "\n"
    _tool_call_parser = "glm4"

    def _render(self, messages: list[Message], sequence_start: bool, /, **variables: Any) -> str:
        return "[gMASK]<sop>" * sequence_start + super()._render(messages, sequence_start, **variables)

    def _reply_marker(self) -> str:
        return self.assistant.removesuffix("\n")


@MODELS.register_module("llama3")
class _Llama3(BaseChatTemplate):
    system, user, assistant, tool = (
        f"<|start_header_id|>{role}<|end_header_id|>\n\n" for role in ("system", "user", "assistant", "ipython")
    )
    eosys = eoh = eoa = eotool = "<|eot_id|>"


@MODELS.register_module("vicuna")
class _Vicuna(BaseChatTemplate):
    meta_instruction = (
        "A chat between a curious user and an artificial intelligence assistant. "
        "The assistant gives helpful, detailed, and polite answers to the user's questions."
    )
    user, assistant, eoa = "USER: ", "ASSISTANT: ", "</s>"
    eosys = eoh = " "

    def _reply_marker(self) -> str:
        return self.assistant.removesuffix(" ")
