"""Tools, calls and results as turns of a conversation, laid out as InternLM2's and GLM-4's authors do."""

from typing import Any

from tailrace.text.call_formats import CALL_FORMATS
from tailrace.text.conversation import Message
from tailrace.text.shield import BREAK
from tailrace.text.tools import Function, as_json_text, function_of, functions_by_name

_GLM4_INTRODUCTION = (
    "你是一个名为 ChatGLM 的人工智能助手。你是基于智谱AI训练的语言模型 GLM-4 模型开发的，"
    "你的任务是针对用户的问题和要求提供适当的答复和支持。\n\n# 可用工具"
)
_GLM4_INSTRUCTION = "在调用上述函数时，请使用 Json 格式表示调用的参数。"


class NamedTurn(Message):
    """A message whose opening marker carries `label` before its newline."""

    def __init__(self, role: str, label: str, content: str) -> None:
        super().__init__(role=role, content=content)
        self.label = label


def _calls(message: Message) -> list[Function]:
    """Arguments that are text stay so: decoding an escape here could spell a special token past the shield."""
    return [{"arguments": {}} | function_of("a tool call", call) for call in message.get("tool_calls") or ()]


def internlm2_turns(messages: list[Message], tools: Any) -> list[Message]:
    plugin, markers = " name=<|plugin|>", CALL_FORMATS["internlm"]
    turns: list[Message] = []
    for message in messages:
        if calls := _calls(message):
            bodies = (as_json_text({"name": call["name"], "parameters": call["arguments"]}) for call in calls)
            actions = "".join(f"{markers.opener}\n{body}{markers.closer}" for body in bodies)
            turns.append(NamedTurn("assistant", "", f"{message.get('content') or ''}{actions}"))
        else:
            turns.append(NamedTurn("tool", plugin, message["content"]) if message["role"] == "tool" else message)
    if tools:
        listed = as_json_text(list(functions_by_name(tools).values()), indent=4)
        turns.insert(int(bool(turns) and turns[0]["role"] == "system"), NamedTurn("system", plugin, listed))
    return turns


def glm4_turns(messages: list[Message], tools: Any) -> list[Message]:
    turns: list[Message] = []
    if tools:
        functions = functions_by_name(tools).items()
        sections = (
            f"\n\n## {name}\n\n{as_json_text(entry, indent=4)}\n{_GLM4_INSTRUCTION}" for name, entry in functions
        )
        turns.append({"role": "system", "content": _GLM4_INTRODUCTION + "".join(sections)})
    for message in messages:
        calls = _calls(message)
        if not calls or str(message.get("content") or "").removeprefix(BREAK):
            turns.append(message)
        turns += [NamedTurn("assistant", call["name"], as_json_text(call["arguments"])) for call in calls]
    return turns


TOOL_TURNS = {"internlm": internlm2_turns, "glm4": glm4_turns}
