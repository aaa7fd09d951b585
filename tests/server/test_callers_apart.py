"""One caller cannot hold up the others, read their cache, or get a model that it did not name."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.adapters import write_adapter
from support.scripted import TINY, write_model
from support.servers import PATIENCE_SECONDS, events, said, threaded, wait_for
from support.tool_calls import with_schema
from tailrace._http import limits, routing
from tailrace._http.errors import HttpError
from tailrace._http.exchange import Exchange
from tailrace.server.turns import Turns

CHAT, COMPLETIONS, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses"
GENERATE = "/generate"
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def server(folder, tmp_path_factory):
    adapters = {name: str(write_adapter(tmp_path_factory.mktemp(name), TINY, len(name))) for name in ("sql", "verse")}
    with threaded(folder, {"adapters": adapters, "session_len": 4096}) as served:
        yield served


LARGE = [
    (CHAT, {"messages": said(), "n": 8, "max_tokens": 30, "logprobs": True, "top_logprobs": 64}),
    (COMPLETIONS, {"prompt": "~" * 2000, "max_tokens": 1, "logprobs": 20, "echo": True}),
    (COMPLETIONS, {"prompt": "~" * 800, "max_tokens": 1, "prompt_logprobs": 20}),
    (RESPONSES, {"input": "Hello", "max_output_tokens": 120, "top_logprobs": 64, "enable_thinking": False}),
    (GENERATE, {"prompt": "~" * 2000, "return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 20}),
    ("/v1/encode", {"input": "~" * 200_000}),
]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("path", "fields"), LARGE)
def test_the_loop_has_its_turns_while_a_large_reply_is_written(server, monkeypatch, path, fields, stream):
    """Nothing large is serialised at once, nor written without a turn of the loop."""
    make_encoder, begin = json.encoder.c_make_encoder, Exchange.__init__
    serialised, written = [], [0]

    def measured(*options):
        def encode(value, level):
            serialised.append(len(text := "".join(make_encoder(*options)(value, level))))
            return [text]

        return encode

    def watched(exchange, scope, send, *more):
        async def write(message):
            written[-1] += len(message.get("body", b""))
            asyncio.get_running_loop().call_soon(written.append, 0)
            await send(message)

        begin(exchange, scope, write, *more)

    body = json.dumps({"model": "tiny", "stream": stream} | GREEDY | fields)
    monkeypatch.setattr(Exchange, "__init__", watched)
    monkeypatch.setattr(json.encoder, "c_make_encoder", measured)
    reply = server.http.post(path, content=body)
    assert reply.status_code == 200 and sum(written) > 400_000
    assert max(serialised) < 50_000 and max(written) < 150_000
    *_, last = events(reply.text) if stream and path != "/v1/encode" else [reply.json()]
    assert not last.get("error")


def test_generate_takes_an_adapter_and_n(server):
    def text(path=GENERATE, **fields):
        reply = server.answer(path, prompt="the river", max_tokens=8, **GREEDY | fields)
        return reply["text"] if path == GENERATE else reply["choices"][0]["text"]

    wanted = text(COMPLETIONS, model="sql")
    assert wanted != text() == text(model=None)
    for name in ("model", "adapter_name", "lora_path"):
        assert text(**{name: "sql"}) == text(COMPLETIONS, **{name: "sql"}) == wanted
        for path in (GENERATE, COMPLETIONS, "/v1/encode"):
            assert server.post(path, prompt="a", input="a", **{name: "other"}).status_code == 404
    assert server.post(GENERATE, prompt="a", model="sql", lora_path="verse").status_code == 400
    replies = server.answer(GENERATE, prompt="the river", max_tokens=8, n=3, lora_path="sql", **GREEDY)
    assert [reply["text"] for reply in replies] == [wanted] * 3
    for path, fields in ((MESSAGES, {"messages": said(), "max_tokens": 1}), (RESPONSES, {"input": "a"})):
        assert "n is 2" in server.post(path, **fields, n=2).text


@pytest.mark.parametrize(
    ("path", "prompt", "limit"),
    [
        (CHAT, "messages", "max_tokens"),
        (MESSAGES, "messages", "max_tokens"),
        (RESPONSES, "input", "max_output_tokens"),
        (COMPLETIONS, "prompt", "max_tokens"),
        (GENERATE, "prompt", "max_tokens"),
        ("/v1/chat/interactive", "prompt", "request_output_len"),
    ],
)
def test_salts_keep_caches_apart(server, path, prompt, limit):
    def hits(**salts):
        before, text = server.metric("cached_tokens_total"), path + "~" * 200
        server.answer(path, **{prompt: said(text) if prompt == "messages" else text, limit: 1}, **salts)
        return server.metric("cached_tokens_total") > before

    salts = [{}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"extra_key": "a"}, {"cache_salt": "a", "extra_key": "b"}]
    assert [hits(**each) for each in salts * 2] == [False] * 5 + [True] * 5


def test_no_text_passes_for_an_image(server, monkeypatch):
    monkeypatch.setattr(server.pipe._runner, "encode", lambda *_, **__: pytest.fail("it reached the tokenizer"))
    text = "~" * 300_000
    disguised = {"type": "image", "text": text}
    for fields in (
        {"messages": [{"role": "user", "type": "image", "content": text}]},
        {"messages": [{"role": "user", "content": "a", "name": "b", "note": [disguised]}]},
        {"messages": said(), "tools": [{"type": "function", "function": {"name": "f", "parameters": disguised}}]},
        {"messages": said(), "chat_template_kwargs": {"note": disguised}},
    ):
        assert server.post(CHAT, **fields).json()["error"]["code"] == "context_length_exceeded"


def test_a_small_grammar_never_waits_behind_large_ones(server, monkeypatch):
    runner, begun, ending = server.pipe._runner, threading.Semaphore(0), threading.Event()
    generations = runner.generations

    def slow_if_large(prompts, configs, **keywords):
        if "p499" in str(configs[0].response_format):
            begun.release()
            assert ending.wait(PATIENCE_SECONDS)
            raise ValueError("it need not be compiled")
        return generations(prompts, configs, **keywords)

    monkeypatch.setattr(runner, "generations", slow_if_large)
    schema = {"type": "object", "properties": {f"p{number}": {"type": "string"} for number in range(500)}}
    with ThreadPoolExecutor(6) as clients:
        for _ in range(6):
            clients.submit(server.post, COMPLETIONS, prompt="a", response_format=with_schema(schema))
        try:
            wait_for(lambda: server.metric("num_api_requests_routed") == 6)
            assert begun.acquire(timeout=PATIENCE_SECONDS)
            for padding in ("", "x" * 50_000):
                small = {"response_format": {"type": "json_object"}, "user": padding}
                assert server.answer(COMPLETIONS, prompt="a", max_tokens=1, **small)["choices"][0]["text"][0] == "{"
        finally:
            ending.set()


def test_bodies_of_very_many_values_wait_only_for_each_other(server, monkeypatch):
    parse, parsing, ending = routing._parse, [], threading.Event()

    def slow_if_many(model, data):
        if b"0,0,0" in data:
            parsing.append(True)
            assert ending.wait(PATIENCE_SECONDS)
            raise HttpError("it need not be parsed")
        return parse(model, data)

    monkeypatch.setattr(routing, "_parse", slow_if_many)
    with ThreadPoolExecutor(33) as clients:
        try:
            for _ in range(33):  # More than asyncio has threads.
                clients.submit(server.http.post, COMPLETIONS, content=b"[" + b"0," * 140_000)
            wait_for(lambda: routing._ONE_AT_A_TIME._work_queue.qsize() == 32)
            server.answer(COMPLETIONS, prompt="a", max_tokens=1, user="x" * 200_000)
            assert len(parsing) == 1
        finally:
            ending.set()


def test_changes_to_the_tools_are_limited(server):
    changes = [{"type": "configuration_update", "tools": {"replace": []}}] * (limits.KNOWN_TOOLS + 1)
    assert "4096 tools" in server.post(RESPONSES, input=[*changes, *said()]).text
    tools = [{"type": "web_search_20250305", "name": "web_search"}] * (limits.KNOWN_TOOLS + 1)
    assert "4096 tools" in server.post(MESSAGES, messages=said(), max_tokens=1, tools=tools).text


def test_a_long_list_gives_up_its_turn(folder, monkeypatch):
    with threaded(folder, {"max_batch_size": 2}, max_concurrent_requests=1) as server, ThreadPoolExecutor(2) as clients:
        dispatcher, sizes, queued = server.pipe._runner.dispatcher, [], threading.Event()
        submit, dispatch = dispatcher.submit, dispatcher._dispatch
        is_held = threading.Event()

        def dispatch_when_queued(updates):
            is_held.set()
            queued.wait(PATIENCE_SECONDS)
            dispatch(updates)

        monkeypatch.setattr(
            dispatcher,
            "submit",
            lambda jobs, sink: sizes.append([len(job.prompt) for job in jobs]) or submit(jobs, sink),
        )
        monkeypatch.setattr(dispatcher, "_dispatch", dispatch_when_queued)
        # The poll that is under way still ends in the old method.
        assert is_held.wait(PATIENCE_SECONDS)
        fields = {"prompt": [[5 + number] for number in range(40)], "max_tokens": 2, **GREEDY}
        long = clients.submit(server.answer, COMPLETIONS, **fields)
        wait_for(lambda: sizes)
        short = clients.submit(server.answer, COMPLETIONS, prompt=[5, 6, 7], max_tokens=2)
        wait_for(lambda: server.metric("num_api_requests_waiting"))
        queued.set()
        assert short.result()["choices"] and sizes[:2] == [[1, 1], [3]]
        alone = [
            server.answer(COMPLETIONS, **fields | {"prompt": prompt})["choices"][0]["text"]
            for prompt in fields["prompt"][-3:]
        ]
        assert [choice["text"] for choice in long.result()["choices"][-3:]] == alone


def test_keys_take_turns_and_one_that_leaves_loses_none():
    async def run():
        turns, served = Turns(1), []

        async def ask(owner):
            await turns.take(owner)
            served.append(owner)
            turns.give_back()

        await turns.take("first")
        tasks = [asyncio.ensure_future(ask(owner)) for owner in "caaabd"]
        await asyncio.sleep(0)
        tasks[-1].cancel()
        turns.give_back()
        tasks[0].cancel()  # Just as its turn has come.
        await asyncio.wait(tasks)
        await ask("z")
        return "".join(served), turns.waiting

    assert asyncio.run(asyncio.wait_for(run(), PATIENCE_SECONDS)) == ("abaaz", 0)
