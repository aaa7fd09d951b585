"""Tools, a call to one as each family writes it, and response formats."""

WEATHER = {
    "name": "get_weather",
    "description": "The weather in a city",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
        "required": ["city"],
    },
}
CLOCK = {"name": "get_time"}
TOOLS = [{"type": "function", "function": function} for function in (WEATHER, CLOCK)]

ARGUMENTS = '{"city": "上海 42", "days": 3}'
CALLS = {
    "qwen": f'<tool_call>\n{{"name": "get_weather", "arguments": {ARGUMENTS}}}\n</tool_call>',
    "internlm": f'<|action_start|><|plugin|>\n{{"name": "get_weather", "parameters": {ARGUMENTS}}}<|action_end|>',
    "llama3": f'<|python_tag|>{{"name": "get_weather", "parameters": {ARGUMENTS}}}',
    "glm4": f"<|assistant|>get_weather\n{ARGUMENTS}",
    "qwen3coder": "<tool_call>\n<function=get_weather>\n<parameter=city>\n上海 42\n</parameter>\n"
    "<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>",
    "glm47": "<tool_call>get_weather<arg_key>city</arg_key><arg_value>上海 42</arg_value>"
    "<arg_key>days</arg_key><arg_value>3</arg_value></tool_call>",
    "glm45": "<tool_call>get_weather\n<arg_key>city</arg_key>\n<arg_value>上海 42</arg_value>\n"
    "<arg_key>days</arg_key>\n<arg_value>3</arg_value>\n</tool_call>",
    "mistral": f"[TOOL_CALLS]get_weather[ARGS]{ARGUMENTS}",
    "mistral-list": f'[TOOL_CALLS][{{"name": "get_weather", "arguments": {ARGUMENTS}}}]',
}


def with_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def with_pattern(pattern):
    return {"type": "regex_schema", "regex_schema": pattern}
