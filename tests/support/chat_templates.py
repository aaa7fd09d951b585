"""Templates of our own, each with the quirks of a published family."""

_CALLS = "{% for call in m.tool_calls or [] %}"
_TOOLS = "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}"
_LAST_USER = (
    "{% set last = namespace(user=-1) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index0 %}{% endif %}{% endfor %}"
)
_PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
_IN_TURN = (
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{% if (m.role == 'user') != (loop.index % 2 == 1) %}{{ raise_exception('take turns') }}{% endif %}{% endfor %}"
)
_ONLY_FIRST = "{% if m.role == 'system' and not loop.first %}{{ raise_exception('system comes first') }}{% endif %}"

TEMPLATES = {
    # As SmolLM2's.
    "plain": "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}" + _PROMPT,
    # As Gemma 2's.
    "no system": _IN_TURN + "{% for m in messages %}{% if m.role not in ('user', 'assistant') %}"
    "{{ raise_exception('no such role') }}{% endif %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>"
    "{% endfor %}" + _PROMPT,
    # As the R1 distills': the last system message leads, and earlier reasoning is cut from the content.
    "last system": "{{ (messages | selectattr('role', 'eq', 'system') | list or [{}])[-1].content }}"
    "{% for m in messages if m.role != 'system' %}<|im_start|>{{ m.role }}\n"
    "{{ m.content.split('</think>')[-1] if m.role == 'assistant' else m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}",
    # As Qwen3.8's: arguments are a mapping, content may be parts, and only some efforts are known.
    "tags": "{% if reasoning_effort is defined and reasoning_effort not in ('low', 'medium', 'xhigh') %}"
    "{{ raise_exception('no such effort') }}{% endif %}{{ reasoning_effort }}" + _TOOLS + _LAST_USER
    + "{% for m in messages %}" + _ONLY_FIRST + "<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content and loop.index0 > last.user %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content if m.content is string else m.content | map(attribute='text') | join }}" + _CALLS
    + "<tool_call><function={{ call.function.name }}>{% for key, value in call.function.arguments | items %}"
    "<parameter={{ key }}>{{ value }}</parameter>{% endfor %}</function></tool_call>{% endfor %}<|im_end|>{% endfor %}"
    + _PROMPT + "{{ '<think></think>' if add_generation_prompt and enable_thinking is false }}",
    # As SmolLM3's: tools are printed as Python does, and neither calls nor reasoning come back.
    "forgetful": "{# <tool_call> <think> #}{% for tool in tools or [] %}{{ tool | string }}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}" + _PROMPT,
    # As Llama 3.1's and gpt-oss's: one call a turn, without its text, and reasoning under another key.
    "one call": _TOOLS + "{% for m in messages %}<|im_start|>{{ 'ipython' if m.role == 'tool' else m.role }}\n"
    "{% if m.tool_calls %}{% if m.tool_calls[1:] %}{{ raise_exception('one call') }}{% endif %}"
    "{% if m.thinking %}<think>{{ m.thinking }}</think>{% endif %}"
    '{"name": "{{ m.tool_calls[0].function.name }}", "parameters": {{ m.tool_calls[0].function.arguments | tojson }}}'
    "{% else %}{{ m.content }}{% endif %}<|im_end|>{% endfor %}" + _PROMPT,
    # As Mistral Nemo's: the system message goes only into a last turn of the user's, and ids have nine characters.
    "short ids": _IN_TURN + _TOOLS + "{% for m in messages %}" + _ONLY_FIRST + "{% if m.role == 'user' %}[INST]"
    "{{ messages[0].content + '\n\n' if loop.last and messages[0].role == 'system' }}{{ m.content }}[/INST]"
    "{% elif m.tool_calls %}[TOOL_CALLS]" + _CALLS + "{% if call.id | length != 9 %}{{ raise_exception('bad id') }}"
    "{% endif %}{{ call.function | tojson }}#{{ call.id }}{% endfor %}{{ eos_token }}"
    "{% elif m.role == 'tool' %}{% if m.tool_call_id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}"
    "[RESULT]{{ m.content }}#{{ m.tool_call_id }}{% elif m.role == 'assistant' %}{{ m.content + eos_token }}{% endif %}"
    "{% endfor %}",
    # As Magistral's: reasoning is a part of the content.
    "thinking parts": _IN_TURN + _TOOLS + "{% for m in messages %}" + _ONLY_FIRST + "<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content or [] %}"
    "{{ '[THINK]' + part.thinking + '[/THINK]' if part.type == 'thinking' else part.text }}{% endfor %}{% endif %}"
    + _CALLS + "[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}{% endfor %}<|im_end|>"
    "{% endfor %}" + _PROMPT,
    # As DeepSeek's: arguments are text, and reasoning has a switch of another name.
    "text arguments": _TOOLS + "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}" + _CALLS
    + """<tool_call>{{ '{"name": "' + call.function.name + '", "arguments": ' + call.function.arguments }}}"""
    "</tool_call>{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ '<think>' if thinking else '</think>' }}{% endif %}",
    # As DeepSeek V3.1's: it has a place for calls and results, but none for tools.
    "calls without tools": "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% if m.tool_calls %}"
    "<｜tool▁calls▁begin｜>" + _CALLS + "<｜tool▁call▁begin｜>{{ call.function.name + '<｜tool▁sep｜>' + "
    "call.function.arguments }}<｜tool▁call▁end｜>{% endfor %}<｜tool▁calls▁end｜>{% endif %}<|im_end|>{% endfor %}"
    + _PROMPT,
    # As Kimi K2's: a call's id is all that names its function.
    "named ids": _TOOLS + "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.tool_call_id }}{{ m.content }}"
    "{% if m.tool_calls %}<|tool_calls_section_begin|>" + _CALLS + "<|tool_call_begin|>{{ call.id }}"
    "<|tool_call_argument_begin|>{{ call.function.arguments | tojson }}<|tool_call_end|>{% endfor %}"
    "<|tool_calls_section_end|>{% endif %}<|im_end|>{% endfor %}" + _PROMPT,
    # As Phi-4-mini's: tools are text in a field of the system message.
    "tools in system": "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{{ '<|tool|>' + m.tools + '<|/tool|>' if m.tools }}<|im_end|>{% endfor %}" + _PROMPT,
}  # fmt: skip

# In ../shared/checkpoints.
PUBLISHED = [
    *["GLM-4.5", "Nemotron-3-Nano-30B-A3B", "Qwen3-VL-4B-Instruct", "Qwen3.5-0.8B", "Qwen3.6-35B-A3B", "Qwen3.8-27B"],
    *["SmolLM3-3B", "gemma-4-31B-it", "gemma-4-E2B-it", "gpt-oss-20b"],
]
