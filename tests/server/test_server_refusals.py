"""A bad request gets a 4xx that names its field, a client that leaves frees its pages, and neither touches another."""

import http.client
import json
import os
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.checkpoints import Recipe, write_checkpoint
from support.servers import MODEL, events, launched, said, threaded, wait_for
from tailrace._http import limits
from tailrace._runtime.generation import Generation

CHAT, COMPLETIONS, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses"
INTERACTIVE = "/v1/chat/interactive"
GOOD = {
    CHAT: {"messages": said(), "max_tokens": 4},
    COMPLETIONS: {"prompt": "the river", "max_tokens": 4},
    MESSAGES: {"messages": said(), "max_tokens": 4},
    RESPONSES: {"input": "Hello", "max_output_tokens": 4},
    "/generate": {"prompt": "the river", "max_tokens": 4},
    INTERACTIVE: {"prompt": "Hello", "request_output_len": 4},
}
ENDLESS = {"max_tokens": 10**9, "max_output_tokens": 10**9, "request_output_len": 10**9, "ignore_eos": True}
CONTEXT = 60_000
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
# The route, what spoils a good request, and the field that the answer must name.
BAD = [
    (CHAT, {"messages": None}, "messages"),
    (CHAT, {"messages": 5}, "messages"),
    (CHAT, {"messages": [{"content": "Hi"}]}, "messages[0].role"),
    (CHAT, {"messages": [*said(), {"role": "pirate", "content": "Hi"}]}, "messages[1].role"),
    (CHAT, {"messages": said(7)}, "messages[0].content"),
    (CHAT, {"messages": said([{"type": "text", "text": 7}])}, "messages"),
    (CHAT, {"messages": said([IMAGE])}, "messages"),
    (CHAT, {"messages": said() * (limits.MESSAGES + 1)}, "messages"),
    (CHAT, {"messages": said("~" * CONTEXT)}, "messages"),
    (CHAT, {"messages": said("~" * (CONTEXT * limits.CHARACTERS_PER_TOKEN + 1))}, "messages"),
    (CHAT, {"input_ids": [1]}, "input_ids"),
    (CHAT, {"model": None}, "model"),
    (CHAT, {"temperature": 2.1}, "temperature"),
    (CHAT, {"top_p": -0.1}, "top_p"),
    (CHAT, {"top_k": -5}, "top_k"),
    (CHAT, {"repetition_penalty": 1e300}, "repetition_penalty"),
    (CHAT, {"n": limits.CHOICES + 1}, "n"),
    (CHAT, {"seed": 2**64}, "seed"),
    (CHAT, {"max_tokens": 0}, "max_tokens"),
    (CHAT, {"stop": ["x"] * (limits.STOP_STRINGS + 1)}, "stop"),
    (CHAT, {"stop": "x" * (limits.STOP_STRING_CHARACTERS + 1)}, "stop"),
    (CHAT, {"logit_bias": {"515": 1}}, "logit_bias"),
    (CHAT, {"logit_bias": {"river": 1}}, "logit_bias"),
    (CHAT, {"stop_token_ids": [515]}, "stop_token_ids"),
    (CHAT, {"top_logprobs": 3}, "top_logprobs"),
    (CHAT, {"logprobs": True, "n": limits.CHOICES, "max_tokens": None}, "logprobs"),
    (CHAT, {"tools": [{"type": "function"}]}, "tools"),
    (CHAT, {"tool_choice": "required"}, "tool_choice"),
    (CHAT, {"response_format": {"type": "regex_schema", "regex_schema": "("}}, "response_format"),
    (CHAT, {"chat_template_kwargs": {"messages": 1}}, "chat_template_kwargs"),
    (CHAT, {"repetition_ngram_size": 3}, "repetition_ngram_size"),
    (COMPLETIONS, {"prompt": ""}, "prompt"),
    (COMPLETIONS, {"prompt": []}, "prompt"),
    (COMPLETIONS, {"prompt": ["fine", [3, 515]]}, "prompt"),
    (COMPLETIONS, {"prompt": [3, -1]}, "prompt[1]"),
    (COMPLETIONS, {"prompt": ["a"] * 17, "n": 128}, "n"),
    (COMPLETIONS, {"suffix": "end"}, "suffix"),
    (COMPLETIONS, {"max_tokens": 0}, "max_tokens"),
    (COMPLETIONS, {"min_new_tokens": 2, "stop_token_ids": list(range(515))}, "min_new_tokens"),
    (MESSAGES, {"max_tokens": None}, "max_tokens"),
    (MESSAGES, {"messages": []}, "messages"),
    (MESSAGES, {"messages": said([{"type": "tool_use", "id": "1"}])}, "messages[0].content[0].name"),
    (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
    (RESPONSES, {"input": [{"type": "function_call_output"}]}, "input[0].call_id"),
    ("/generate", {"input_ids": [1]}, "input_ids"),
    (INTERACTIVE, {"cancel": True}, "session_id"),
]
NOT_JSON = [b"", b"{", b"[]", b"\xff", b'{"messages": "\\ud800"}', b'{"top_p": NaN}', b'{"a":' + b"[" * 100_000]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    recipe = Recipe(positions=CONTEXT, layers=1, hidden_size=64, intermediate_size=64, heads=1, kv_heads=1)
    return write_checkpoint(tmp_path_factory.mktemp("llama"), recipe)


@pytest.fixture(scope="module")
def server(folder):
    with threaded(folder) as served:
        yield served


@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_field_is_named(server, stream):
    for path, fields, name in BAD:
        response = server.post(path, **GOOD[path] | fields, stream=stream)
        body = response.json()
        assert (response.status_code, body["error"]["type"]) == (400, "invalid_request_error"), (path, name, body)
        assert name in body["error"]["message"]
        assert body["type"] == "error" if path == MESSAGES else body["message"] == body["error"]["message"]


def test_bodies_that_are_not_json_or_too_large(server):
    for content in NOT_JSON:
        assert server.http.post(CHAT, content=content).status_code == 400
    assert "Content-Type" in server.http.post(CHAT, data={"model": MODEL}).json()["message"]
    assert server.http.post(CHAT, content=b"[" + b"0," * limits.BODY_VALUES + b"0]").status_code == 413
    # Refused on its word, before any of it is sent.
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    connection.request("POST", CHAT, headers={"Content-Length": str(limits.BODY_BYTES + 1)})
    assert connection.getresponse().status == 413
    connection.close()


def test_limits_on_bodies_under_way(server, monkeypatch):
    monkeypatch.setattr(limits, "BODY_BYTES", 1000)
    assert server.http.post(CHAT, content=iter([b" " * 600] * 2)).status_code == 413
    monkeypatch.setattr(limits, "ALL_BODIES_BYTES", 1000)
    with server.send(CHAT, **GOOD[CHAT] | ENDLESS, user="x" * 700, stream=True) as holder:
        holder.recv(1)
        assert server.post(CHAT, **GOOD[CHAT], user="x" * 300).status_code == 429
    server.wait_until_idle()
    server.answer(CHAT, **GOOD[CHAT])
    monkeypatch.setattr(limits, "SILENCE_SECONDS", 0.05)
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    connection.request("POST", CHAT, headers={"Content-Length": "10"})
    assert connection.getresponse().status == 408
    connection.close()


def test_heads_that_never_end(server, monkeypatch):
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        connection.sendall(b"GET / HTTP/1.1\r\nCookie: " + b"x" * limits.HEAD_BYTES)
        assert connection.recv(12) == b"HTTP/1.1 400"
    monkeypatch.setattr(limits, "SILENCE_SECONDS", 0.05)
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        assert connection.recv(1) == b""


def test_an_offer_of_http2_is_declined(server):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    for _ in range(2):
        assert server.http.post(CHAT, json={"model": MODEL} | GOOD[CHAT], headers=offer).status_code == 200


def test_unknown_things(server):
    assert server.post(CHAT, **GOOD[CHAT], model="other").json()["code"] == 404
    assert server.post("/v1/moderations").json()["message"] == "this server has no route POST /v1/moderations"
    assert (server.http.get(CHAT).status_code, server.http.get(CHAT).headers["allow"]) == (405, "POST")
    server.answer(CHAT, **GOOD[CHAT], kwargs={"new": 1}, stop=None, stream_options=None, n=None)


def test_the_sessions_are_limited(server, monkeypatch):
    monkeypatch.setattr(limits, "SESSIONS", 2)

    def turn(session_id, kept=True):
        return server.post(INTERACTIVE, **GOOD[INTERACTIVE], session_id=session_id, interactive_mode=kept)

    assert [turn(session_id).status_code for session_id in (1, 2, 3, 1)] == [200, 200, 429, 200]
    assert {turn(1).status_code for _ in range(50)} == {200}
    assert turn(1, kept=False).json()["history_tokens"] > 0
    assert turn(3).status_code == 200
    monkeypatch.setattr(limits, "SESSION_IDLE_SECONDS", 0)
    assert turn(2).status_code == 410


def test_the_excess_waits_and_then_is_refused(folder):
    with threaded(folder, max_concurrent_requests=1, max_queued_requests=1) as server:
        with server.send(CHAT, **GOOD[CHAT] | ENDLESS, stream=True) as first:
            first.recv(1)
            second = server.send(CHAT, **GOOD[CHAT])
            wait_for(lambda: server.metric("num_api_requests_waiting") == 1)
            refused = server.post(CHAT, **GOOD[CHAT])
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        with second:
            assert second.recv(12) == b"HTTP/1.1 200"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", GOOD)
def test_a_client_that_leaves_is_aborted(server, path, stream):
    server.wait_until_idle()
    aborted = server.metric("num_requests_failed")
    with server.send(path, **GOOD[path] | ENDLESS, stream=stream):
        wait_for(lambda: server.metric("gpu_cache_usage_perc"))
    server.wait_until_idle()
    wait_for(lambda: server.metric("num_requests_failed") == aborted + 1)


@pytest.mark.parametrize("path", GOOD)
def test_a_failure_midway_ends_the_stream_with_an_error(server, monkeypatch, path):
    advance, failing = Generation.advance, []
    monkeypatch.setattr(Generation, "advance", lambda *arguments: 1 / 0 if failing else advance(*arguments))
    with server.http.stream("POST", path, json={"model": MODEL, "stream": True} | GOOD[path] | ENDLESS) as response:
        failing.append(True)
        last = [line for line in response.iter_lines() if "{" in line][-1]
    assert response.status_code == 200
    assert "ZeroDivisionError" in last
    assert server.post(path, **GOOD[path]).status_code == 500
    failing.clear()
    server.answer(path, **GOOD[path])


def test_schemathesis_finds_no_server_error(folder):
    """The model reads only text, so no URL that is made up here is ever fetched."""
    import hypothesis
    import schemathesis

    with threaded(folder, {"session_len": 96}) as server:
        document = server.http.get("/openapi.json").json()
        for model in document["components"]["schemas"].values():
            if "model" in model.get("properties", {}):
                model["properties"]["model"] = {"const": MODEL}
        statuses = []
        for found in schemathesis.openapi.from_dict(document).get_all_operations():

            @hypothesis.settings(
                max_examples=int(os.environ.get("TAILRACE_TEST_FUZZ_EXAMPLES", "8")),
                suppress_health_check=list(hypothesis.HealthCheck),
                phases=[hypothesis.Phase.generate],
            )
            @hypothesis.given(found.ok().as_strategy())
            def send(case):
                response = case.call(base_url=server.url, headers={"anthropic-version": "1"})
                statuses.append(response.status_code)
                assert response.status_code < 500, (case.body, response.text)
                assert response.text

            send()
        assert {200, 400} <= set(statuses)


def test_a_crowd_with_bad_and_dropped_requests(folder):
    count = int(os.environ.get("TAILRACE_TEST_CROWD", "600"))
    small = [entry for entry in BAD if len(json.dumps(entry)) < 2 * CONTEXT and entry[2] != "response_format"]

    def text_of(response, stream):
        assert response.status_code == 200, response.text
        chunks = events(response.text) if stream else [response.json()]
        assert chunks[-1]["choices"][0]["finish_reason"] == "length"
        return "".join(chunk["choices"][0]["text"] for chunk in chunks)

    def continuation(number, stream):
        fields = {"prompt": "the river " * (1 + 9 * number), "max_tokens": 12, "seed": number, "ignore_eos": True}
        return text_of(server.post(COMPLETIONS, **fields, stream=stream), stream)

    def one(seed):
        rng = random.Random(seed)
        kind, stream, path = rng.randrange(12), rng.random() < 0.5, rng.choice(list(GOOD))
        if kind == 0:
            assert server.http.post(path, content=rng.choice(NOT_JSON)).status_code == 400
        elif kind == 1:
            path, fields, _ = rng.choice(small)
            assert server.post(path, **GOOD[path] | fields).status_code == 400
        elif kind < 4:
            with server.send(path, **GOOD[path] | ENDLESS, stream=kind == 2) as connection:
                assert kind == 3 or connection.recv(1)
        elif kind < 8:
            assert server.post(path, **GOOD[path], stream=stream).raise_for_status().text
        else:
            number = rng.randrange(len(alone))
            assert continuation(number, stream) == alone[number]

    flags = ["--threads", 1, "--cache-max-entry-count", 1024, "--max-batch-size", 8]
    with launched(folder, *flags) as server, ThreadPoolExecutor(16) as clients:
        alone = [continuation(number, False) for number in range(8)]
        sizes = []
        for part in range(5):
            list(clients.map(one, range(part, count, 5)))
            server.wait_until_idle()
            sizes.append(server.metric("process_resident_memory_bytes"))
        print("resident MB:", [round(size / 1e6, 1) for size in sizes])
        assert sizes[-1] - sizes[1] < 16e6
