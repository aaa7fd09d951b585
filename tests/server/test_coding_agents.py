"""Requests in the shapes that Codex and Claude Code send, the tools that clients offer, and streams that stay alive."""

import base64
import io
import json
import logging
import re
import threading

import pytest

from support.checkpoints import Recipe
from support.images import blotches
from support.scripted import TEMPLATE, Script, call, scripted, strict, write_model
from support.servers import MODEL, PATIENCE_SECONDS, said, threaded
from support.text_folders import edit_json
from support.vision_checkpoints import VisionRecipe, write_vision_checkpoint
from tailrace._http import limits
from tailrace.server.routes.anthropic import tools as anthropic_tools
from tailrace.server.routes.custom_tools import LEFT_OUT

anthropic = pytest.importorskip("anthropic")

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
RULES = "Read a file before you change it, and run the tests afterwards. " * 30
COMMAND = {"type": "object", "properties": {"cmd": {"type": "string"}}, "required": ["cmd"]}
RUN = {"type": "function", "name": "run", "description": "Runs a command.", "strict": False, "parameters": COMMAND}
SMALL = {"hidden_size": 128, "intermediate_size": 128, "layers": 1, "heads": 2, "kv_heads": 1, "positions": 16384}
PATCH = '*** Begin\n+print("é\\😀")\n*** End'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with scripted(write_model(tmp_path_factory.mktemp("model"))) as served:
        served.responses, served.messages = strict(served.openai()).responses, strict(served.anthropic()).messages
        yield served


def message(role, *texts):
    return {
        "type": "message",
        "id": "msg_1",
        "role": role,
        "content": [{"type": "input_text", "text": t} for t in texts],
    }


def as_codex(server, items):
    team = {"type": "namespace", "name": "team", "description": "Other agents.", "tools": [RUN | {"name": "ask"}]}
    *_, last = server.responses.create(
        model=MODEL,
        instructions="You mend programs.",
        input=[message("developer", RULES), message("developer", "Skills: none.", "Only read."), *items],
        tools=[RUN, team, {"type": "web_search", "external_web_access": False}],
        tool_choice="auto",
        parallel_tool_calls=True,
        reasoning={"summary": "auto"},
        store=False,
        stream=True,
        include=["reasoning.encrypted_content"],
        prompt_cache_key=str(len(server.script.prompts)),
        extra_body={"client_metadata": {"turn_id": str(len(server.script.prompts))}},
    )
    return last.response


def test_a_turn_of_codex(server, monkeypatch, caplog):
    monkeypatch.setattr(LEFT_OUT, "told", set())
    server.script.text = "<think>List them.</think>" + call("run", cmd="ls") + call("team__ask", cmd="help")
    opening = [message("user", "<cwd>/home</cwd>"), message("user", "What is here?")]
    with caplog.at_level(logging.WARNING, "tailrace"):
        _, *calls = output = as_codex(server, opening).output
        assert [(item.namespace, item.name) for item in calls] == [(None, "run"), ("team", "ask")]
        server.script.text = "One file."
        results = [{"type": "function_call_output", "call_id": item.call_id, "output": "a.py"} for item in calls]
        assert as_codex(server, [*opening, *output, *results]).output_text == "One file."
    assert caplog.text.count("'web_search'") == 1
    prompt = server.script.prompt
    order = ["Other agents.", "You mend", RULES.strip(), "Only read.", "What is here?", "List them.", '"help"', "a.py"]
    assert sorted(order, key=prompt.index) == order and "web_search" not in prompt
    assert prompt.count("team__ask") == 2
    usage = as_codex(server, [message("user", "Another matter.")]).usage
    assert usage.input_tokens_details.cached_tokens >= 0.75 * usage.input_tokens


def claude_code_fields(mark, turns):
    header = f"x-anthropic-billing-header: cc_version=2.1.0.{mark}; cc_entrypoint=cli; cch={mark};"
    return {
        "model": MODEL,
        "system": [
            {"type": "text", "text": header},
            {"type": "text", "text": RULES, "cache_control": {"type": "ephemeral"}},
        ],
        "messages": turns,
        "tools": [
            {"name": "Run", "description": "Runs a command.", "input_schema": COMMAND},
            {"name": "Later", "description": "Rarely needed.", "input_schema": COMMAND, "defer_loading": True},
        ],
        "thinking": {"type": "adaptive", "display": "omitted"},
        "output_config": {"effort": "high"},
    }


def as_claude_code(server, mark, turns):
    more = {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}}
    fields = claude_code_fields(mark, turns) | {"max_tokens": 32000, "metadata": {"user_id": mark}}
    with server.messages.stream(**fields, extra_body=more, extra_query={"beta": "true"}) as stream:
        [delta] = [event for event in stream if event.type == "message_delta"]
        reply = stream.get_final_message()
    assert delta.usage.input_tokens == reply.usage.input_tokens > 0  # LangChain reads only this event.
    return reply


def test_a_turn_of_claude_code(server):
    server.script.text = "<think>List them.</think>" + call("Run", cmd="ls")
    opening = [
        *said("What is here?"),
        {"role": "system", "content": [{"type": "text", "text": "The folder is /home."}]},
    ]
    reply = as_claude_code(server, "1a2", opening)
    assert (reply.stop_reason, reply.content[-1].input) == ("tool_use", {"cmd": "ls"})
    assert server.script.prompt.endswith("assistant\n") and "Rarely" not in server.script.prompt
    server.script.text = "It failed."
    found = [{"type": "text", "text": "no ls"}, {"type": "tool_reference", "tool_name": "Later"}]
    result = {"type": "tool_result", "tool_use_id": reply.content[-1].id, "content": found, "is_error": True}
    turns = [*opening, {"role": "assistant", "content": reply.content}, *said([result])]
    assert as_claude_code(server, "3b4", turns).content[0].text == "It failed."
    order = ["Rarely needed.", RULES.strip(), "What is here?", "/home", "List them.", '"ls"', "Error:\nno ls"]
    assert sorted(order, key=server.script.prompt.index) == order
    usage = as_claude_code(server, "5c6", said("Another matter.")).usage
    counted = server.messages.count_tokens(**claude_code_fields("7", said("Another matter."))).input_tokens
    assert usage.input_tokens + usage.cache_read_input_tokens == counted
    assert usage.cache_read_input_tokens >= 0.75 * counted


HEADER = "x-anthropic-billing-header: cc_version=2.1.80.abc; cc_entrypoint=cli; cch=1a2b3;"


@pytest.mark.parametrize(
    "system",
    [
        f"{HEADER}\nBe brief.",
        f"{HEADER}\r\n\r\nBe brief.",
        f"{HEADER}Be brief.",
        [{"type": "text", "text": f"{HEADER}\nBe brief."}],
        [{"type": "text", "text": "Be brief."}, {"type": "text", "text": HEADER}],
    ],
)
def test_a_client_s_bookkeeping_never_reaches_the_model(server, system):
    turns = [{"role": "system", "content": system}, *said()]
    server.answer(MESSAGES, system="Be brief.", messages=said(), max_tokens=1)
    server.answer(MESSAGES, system=system, messages=said(), max_tokens=1)
    server.answer(MESSAGES, messages=turns, max_tokens=1)
    server.answer(CHAT, messages=turns, max_tokens=1)
    server.answer(RESPONSES, input=turns, max_output_tokens=1)
    assert len(set(server.script.prompts[-5:])) == 1
    server.answer(MESSAGES, system=HEADER, messages=said(HEADER), max_tokens=1)
    assert server.script.prompt.startswith(f"<|im_start|>user\n{HEADER}")


CLICK = {"type": "click", "button": "left", "x": 1, "y": 2}
EDIT = {"type": "update_file", "path": "a", "diff": "@@\n+b"}
SCREEN = {"display_width": 8, "display_height": 8, "environment": "linux"}
# A tool, a call to it, and what the item that comes back holds.
CLIENT_TOOLS = [
    ({"type": "custom", "name": "patch"}, call("patch", input=PATCH), {"type": "custom_tool_call", "input": PATCH}),
    (
        {"type": "local_shell"},
        call("local_shell", command=["ls"]),
        {"type": "local_shell_call", "action": {"type": "exec", "command": ["ls"], "env": {}}},
    ),
    ({"type": "shell"}, call("shell", commands=["ls"]), {"type": "shell_call", "action": {"commands": ["ls"]}}),
    ({"type": "apply_patch"}, call("apply_patch", **EDIT), {"type": "apply_patch_call", "operation": EDIT}),
    ({"type": "computer"}, call("computer", actions=[CLICK]), {"type": "computer_call", "actions": [CLICK]}),
    ({"type": "computer_use_preview", **SCREEN}, call("computer", action=CLICK), {"action": CLICK}),
    (
        {"type": "tool_search", "execution": "client"},
        call("tool_search", query="mail"),
        {"type": "tool_search_call", "arguments": {"query": "mail"}},
    ),
]


@pytest.mark.parametrize(("tool", "written", "wanted"), CLIENT_TOOLS)
def test_a_tool_that_the_client_runs_comes_back_in_its_shape(server, tool, written, wanted):
    server.script.text = written
    fields = {"model": MODEL, "input": said(), "tools": [tool]}
    with server.responses.stream(**fields) as stream:
        streamed = stream.get_final_response()
    for response in (streamed, server.responses.create(**fields)):
        [item] = response.output
        assert wanted.items() <= item.to_dict().items()
        server.responses.create(**fields | {"input": [*said(), item, *said()]})
        returned = server.script.prompt.rpartition("<tool_call>")[2].partition("</tool_call>")[0]
        assert json.loads(returned) == json.loads(written.split("\n")[1])


def test_a_custom_tool_in_chat(server):
    server.script.text = call("patch", input=PATCH)
    fields = {"messages": said(), "tools": [{"type": "custom", "custom": {"name": "patch"}}]}
    reply = strict(server.openai()).chat.completions.create(model=MODEL, **fields).choices[0].message
    assert (reply.tool_calls[0].custom.name, reply.tool_calls[0].custom.input) == ("patch", PATCH)
    deltas = [chunk["choices"][0]["delta"] for chunk in server.answer(CHAT, **fields, stream=True)]
    assert "".join(each["custom"]["input"] for delta in deltas for each in delta.get("tool_calls", ())) == PATCH
    server.answer(CHAT, **fields | {"messages": [*said(), reply.to_dict(), *said()]})
    assert json.dumps(PATCH, ensure_ascii=False) in server.script.prompt


def test_tool_choice_and_strict_reach_the_grammar(server):
    server.script.text = None
    fixed = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
    code = {"type": "custom", "name": "code", "format": {"type": "grammar", "syntax": "regex", "definition": r"\d{3}"}}
    tools = [RUN, {"type": "function", "name": "one", "parameters": fixed}, code, {"type": "web_search"}]
    fields = {"input": "Hello", "tools": tools, "enable_thinking": False, "parallel_tool_calls": False, "seed": 1}
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "one"}]}
    [item] = server.answer(RESPONSES, **fields, tool_choice=allowed)["output"]
    assert (item["name"], item["arguments"]) == ("one", '{"a": 1}') and "Runs a command" in server.script.prompt
    [item] = server.answer(RESPONSES, **fields, tool_choice={"type": "custom", "name": "code"})["output"]
    assert len(item["input"]) == 3 and item["input"].isdigit()
    for choice, offered in (({"type": "web_search"}, tools), ("required", tools[-1:])):
        refusal = server.post(RESPONSES, input="Hello", tools=offered, tool_choice=choice).json()
        assert (refusal["code"], refusal["param"]) == (400, "tool_choice") and "web_search" in refusal["message"]
    unenforceable = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
    for is_strict, status in ((False, 200), (True, 400)):
        function = {"name": "f", "parameters": unenforceable, "strict": is_strict}
        tool = {"name": "f", "input_schema": unenforceable, "strict": is_strict}
        replies = (
            server.post(CHAT, messages=said(), max_tokens=1, tools=[{"type": "function", "function": function}]),
            server.post(RESPONSES, input="Hello", max_output_tokens=1, tools=[{"type": "function", **function}]),
            server.post(MESSAGES, messages=said(), max_tokens=1, tools=[tool]),
        )
        assert {reply.status_code for reply in replies} == {status}


def test_tools_that_a_conversation_finds_adds_and_removes(server):
    server.script.text = "Yes."
    rare, search = RUN | {"name": "rare", "defer_loading": True}, {"type": "tool_search", "execution": "client"}

    def offered(tools, *items):
        server.answer(RESPONSES, input=[*said(), *items, *said()], tools=tools)
        listed = server.script.prompt.partition("<tool_call>: ")[2].partition("<|im_end|>")[0]
        return [tool.get("function", tool)["name"] for tool in json.loads(listed)]

    assert offered([rare, search]) == ["tool_search"]
    assert offered([rare, search | {"execution": "server"}]) == ["rare"]
    assert offered([rare, search], {"type": "tool_search_output", "call_id": "1", "tools": [rare]})[0] == "rare"
    assert offered([], {"type": "additional_tools", "role": "developer", "tools": [RUN]}) == ["run"]
    change = {"add": [{"definition": rare}], "remove": [{"type": "function", "name": "run"}]}
    assert offered([RUN], {"type": "configuration_update", "tools": change}) == ["rare"]


def test_anthropic_s_tools_that_the_client_runs(server):
    server.script.text = call("bash", command="ls") + call("computer__left_click", coordinate=[1, 2])
    tools = [
        {"type": "bash_20250124", "name": "bash"},
        {"type": "computer_toolset_20260801", "configs": {"zoom": {"enabled": False}}},
        {"type": "web_search_20250305", "name": "web_search"},
    ]
    fields = {"model": MODEL, "messages": said(), "tools": tools, "max_tokens": 500}
    content = server.messages.create(**fields).content
    assert [(block.toolset_name, block.name) for block in content] == [(None, "bash"), ("computer", "left_click")]
    assert "zoom" not in server.script.prompt and "web_search" not in server.script.prompt
    server.messages.create(**fields | {"messages": [*said(), {"role": "assistant", "content": content}, *said()]})
    assert '<tool_call>{"name": "computer__left_click"' in server.script.prompt
    refusal = server.post(MESSAGES, **fields, tool_choice={"type": "tool", "name": "web_search"})
    assert refusal.status_code == 400 and "tool_choice" in refusal.text


def test_the_toolsets_take_what_the_client_s_types_say():
    for toolset, members in anthropic_tools._TOOLSETS.items():
        assert (
            members.keys() == getattr(anthropic.types, f"{toolset.title()}ToolsetConfigsParam").__annotations__.keys()
        )
        for member, names in members.items():
            fields = getattr(anthropic.types, f"{toolset}_{member}_input".title().replace("_", "")).model_fields
            assert set(names.split()) == {name.rstrip("_") + "?" * (not f.is_required()) for name, f in fields.items()}


WRITE = {"name": "write", "parameters": COMMAND}
STREAMS = {
    CHAT: {"messages": said(), "tools": [{"type": "function", "function": WRITE}], "n": 2},
    MESSAGES: {"messages": said(), "tools": [{"name": "write", "input_schema": COMMAND}], "max_tokens": 500},
    RESPONSES: {"input": "Hello", "tools": [{"type": "function", **WRITE}]},
    "/v1/completions": {"prompt": "Hello"},
    "/generate": {"prompt": "Hello"},
}


def told(server, path):
    with server.http.stream("POST", path, json={"model": MODEL, "stream": True} | STREAMS[path]) as response:
        assert response.status_code == 200
        yield from (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))


@pytest.mark.parametrize("path", STREAMS)
def test_arguments_go_out_as_they_come_and_a_stalled_stream_stays_alive(server, monkeypatch, path):
    monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0.02)
    server.script.text = call("write", cmd="abc#def").replace("#", f"#{Script.PAUSE}")
    server.script.resume.clear()
    events = told(server, path)
    try:
        assert any("#" in json.dumps(event) for event in events)
        assert not any("def" in json.dumps(next(events)) for _ in range(3))
    finally:
        server.script.resume.set()
    assert "error" not in json.dumps(list(events)[-1]).replace('"error": null', "")


def test_a_stream_that_waits_to_start_stays_alive(server, monkeypatch):
    """Each client must make sense of the events that come ahead of the first token."""
    monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0.02)
    server.script.text, runner, heard = "Yes.", server.pipe._runner, threading.Semaphore(0)
    encode, chat = runner.encode, strict(server.openai()).chat.completions
    monkeypatch.setattr(runner, "encode", lambda *a, **k: heard.acquire(timeout=PATIENCE_SECONDS) and encode(*a, **k))
    with chat.stream(model=MODEL, messages=said(), n=2) as stream:
        heard.release()
        assert [(c.message.role, c.message.content) for c in stream.get_final_completion().choices] == [
            ("assistant", "Yes.")
        ] * 2
    with server.messages.stream(model=MODEL, messages=said(), max_tokens=9) as stream:
        heard.release()
        reply = stream.get_final_message()
        assert (reply.content[0].text, reply.usage.input_tokens > 0) == ("Yes.", True)
    with server.responses.stream(model=MODEL, input="Hello") as stream:
        assert [next(stream).type for _ in range(4)] == ["response.created", *["response.in_progress"] * 3]
        heard.release()
        assert stream.get_final_response().output_text == "Yes."
    for path in ("/v1/completions", "/generate"):
        events = told(server, path)
        assert all('"text": ""' in json.dumps(next(events)) for _ in range(2))
        heard.release()
        assert "Y" in json.dumps(list(events))
    with server.http.stream("POST", "/v1/chat/interactive", json={"prompt": "Hello", "stream": True}) as response:
        lines = map(json.loads, response.iter_lines())
        assert [next(lines)["text"] for _ in range(2)] == ["", ""]
        heard.release()
        assert "".join(line["text"] for line in lines) == "Yes."
    with server.http.stream("POST", RESPONSES, json={"input": "~" * 20000, "stream": True}) as response:
        heard.release()
        assert '"code":"context_length_exceeded"' in list(response.iter_lines())[-2]


def test_a_prompt_that_is_too_long_is_refused_in_the_words_that_clients_look_for(server):
    for text in ("~" * 20000, "~" * 2**21):
        for path, fields in (
            (CHAT, {"messages": said(text)}),
            (MESSAGES, {"messages": said(text), "max_tokens": 1}),
            (RESPONSES, {"input": text}),
            ("/generate", {"input_ids": [5] * 20000}),
        ):
            response = server.post(path, **fields, stream=True)
            assert response.status_code == 400 and "--session-len" not in response.text
            assert "prompt is too long" in response.text and "context length" in response.text


def test_codex_s_instructions_under_a_template_that_allows_one_system_message(tmp_path):
    only_one = "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('late') }}{% endfor %}"
    edit_json(write_model(tmp_path) / "tokenizer_config.json", chat_template=only_one + TEMPLATE)
    with scripted(tmp_path) as server:
        server.answer(RESPONSES, instructions="One.", input=[message("developer", "Two."), *said("Three.")])
        assert re.search(r"system\nOne.\s+Two.<\|im_end\|>\n<\|im_start\|>user\nThree.", server.script.prompt)


def test_images_in_the_agents_shapes(tmp_path):
    folder = write_vision_checkpoint(tmp_path, VisionRecipe("300m", Recipe("internlm2", **SMALL)))
    file = io.BytesIO()
    blotches(0).resize((1600, 1200)).save(file, "JPEG")
    data = base64.b64encode(file.getvalue()).decode()
    with threaded(folder, {"session_len": 16384}) as server:

        def count(detail, wrapped=lambda part: {"role": "user", "content": [part]}):
            part = {"type": "input_image", "image_url": f"data:image/jpeg;base64,{data}", "detail": detail}
            return server.answer(f"{RESPONSES}/input_tokens", input=[*said(), wrapped(part)])["input_tokens"]

        low = count("low")
        assert count("original") >= count("high") > low
        assert count("low", lambda part: {"type": "function_call_output", "call_id": "1", "output": [part]}) >= low
        image = {"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": data}}
        result = {"type": "tool_result", "tool_use_id": "1", "content": [image]}
        assert server.answer(f"{MESSAGES}/count_tokens", messages=[*said(), *said([result])])["input_tokens"] >= low


def test_anthropic_s_limits_on_tokens(tmp_path):
    with scripted(write_model(tmp_path), {"session_len": 200}) as server:
        server.script.text = None
        fields = {"messages": said("~" * 150), "ignore_eos": True}
        warmed = server.answer(MESSAGES, **fields, max_tokens=0)
        assert (warmed["content"], warmed["stop_reason"], warmed["usage"]["output_tokens"]) == ([], "max_tokens", 0)
        short = server.answer(MESSAGES, **fields, max_tokens=2)
        assert (short["stop_reason"], short["usage"]["cache_read_input_tokens"] > 0) == ("max_tokens", True)
        assert server.answer(MESSAGES, **fields, max_tokens=100)["stop_reason"] == "model_context_window_exceeded"
