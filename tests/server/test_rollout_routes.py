"""The routes that a training loop uses."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from lmdeploy.serve.openai import protocol

from support.servers import said, smallest_model, threaded, threaded_proxy, wait_for
from tailrace.server.replies import Piece
from tailrace.server.routes import generate


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return smallest_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def server(folder):
    with threaded(folder) as served:
        yield served


def test_generate_gives_each_reply_s_prompt_ids_once(server):
    rows = [[5, 6, 7], [8]]
    fields = {"input_ids": rows, "n": 2, "max_tokens": 4, "ignore_eos": True}
    wanted = [ids for ids in rows for _ in range(2)]
    assert [
        reply["prompt_token_ids"] for reply in server.answer("/generate", **fields, return_token_ids=True)
    ] == wanted
    stream = server.answer("/generate", **fields, return_prompt_token_ids=True, stream=True)
    found = sorted((event["index"], event["prompt_token_ids"]) for event in stream if "prompt_token_ids" in event)
    assert found == list(enumerate(wanted))
    assert "prompt_token_ids" not in server.answer("/generate", **fields)[0]


@pytest.mark.parametrize("ids", [[True], [[5], [1.5]], [[5], []], [[5], [10**6]], []])
def test_generate_refuses_bad_ids(server, ids):
    response = server.post("/generate", input_ids=ids)
    assert response.status_code == 400
    assert "input_ids" in response.text


def test_keeping_a_stream_alive_does_not_take_the_place_of_a_queued_prompt_s_logprobs(server):
    fields = {"input_ids": [[5, 6], [7, 8]], "max_tokens": 1, "return_logprob": True, "logprob_start_len": 0}
    describe = generate._Writer.describe

    def after_a_silence(writer, piece):
        describe(writer, Piece(1, 0, "", [], []))
        return describe(writer, piece)

    with mock.patch.object(generate._Writer, "describe", after_a_silence):
        events = server.answer("/generate", **fields, ignore_eos=True, stream=True)
    scored = [(event["index"], event["meta_info"].get("input_token_logprobs")) for event in events]
    assert sorted((index, len(logprobs)) for index, logprobs in scored if logprobs) == [(0, 2), (1, 2)]


def test_a_reply_that_loops_is_stopped(server):
    fields = {"input_ids": [5], "allowed_token_ids": [9], "repetition_ngram_size": 2, "repetition_ngram_threshold": 3}
    reply = server.answer("/generate", **fields)
    assert (reply["output_ids"], reply["meta_info"]["finish_reason"]) == ([9] * 4, {"type": "stop"})


def test_get_ppl_is_the_pipeline_s(server):
    ids = server.answer("/v1/encode", input="the river runs")["input_ids"]
    wanted = {"ppl": pytest.approx(server.pipe.get_ppl(ids)[0], rel=1e-4)}
    assert server.answer("/get_ppl", input=ids) == wanted
    with threaded_proxy(server.url) as proxy:
        assert proxy.answer("/get_ppl", input="the river runs") == wanted
    for bad in ("", [], [5], [5, True], [5, -1], [5, 10**6], [[5, 6]], [5] * 60_001):
        response = server.post("/get_ppl", input=bad)
        assert response.status_code == 400
        assert "input" in response.text


def test_aborting_needs_its_flag(server):
    response = server.post("/abort_request", abort_all=True)
    assert response.status_code == 501
    assert "--enable-abort-handling" in response.text


def test_a_key_aborts_its_own_requests_running_or_queued(folder):
    settings = {"api_keys": ["one", "two"], "enable_abort_handling": True, "max_concurrent_requests": 1}
    with ThreadPoolExecutor(6) as pool, threaded(folder, {"max_batch_size": 2}, **settings) as server:

        def post(key, path, **fields):
            return server.http.post(path, json={"model": "tiny"} | fields, headers={"x-api-key": key})

        def start(key, path, **fields):
            before = server.http.get("/health").json()["requests"]
            future = pool.submit(post, key, path, ignore_eos=True, **fields)
            wait_for(lambda: server.http.get("/health").json()["requests"] > before)
            return future

        running = start("one", "/generate", input_ids=[5, 6], n=3, max_tokens=59_000, session_id=7)
        wait_for(lambda: server.pipe._runner.engine.stats().running)
        chat = start("two", "/v1/chat/completions", messages=said())
        response = start("two", "/v1/responses", input="a")
        message = start("two", "/v1/messages", messages=said(), max_tokens=9)
        scored = start("two", "/get_ppl", input=[5, 6])
        assert post("two", "/abort_request", session_id=7).status_code == 400
        assert post("two", "/abort_request").status_code == 400
        assert post("two", "/abort_request", abort_all=True).json() == {"aborted": 4}
        assert chat.result().json()["choices"][0]["finish_reason"] == "abort"
        assert response.result().json()["status"] == "incomplete"
        assert message.result().json()["stop_reason"] is None
        assert scored.result().status_code == 409
        assert not running.done()

        assert post("one", "/abort_request", session_id=7).json() == {"aborted": 1}
        replies = running.result().json()
        assert [reply["meta_info"]["finish_reason"] for reply in replies] == [{"type": "abort"}] * 3
        assert [bool(reply["output_ids"]) for reply in replies] == [True, True, False]
        assert len(post("one", "/generate", prompt="a", max_tokens=2, ignore_eos=True).json()["output_ids"]) == 2


def test_lmdeploy_s_protocol_classes_fit_the_routes(server):
    def ask(path, request, kind):
        answer = server.answer(path, **request.model_dump())
        return list(map(kind.model_validate, answer)) if isinstance(answer, list) else kind.model_validate(answer)

    brief = {"model": "tiny", "max_tokens": 3, "ignore_eos": True}
    chat = protocol.ChatCompletionRequest(messages=said(), logprobs=True, **brief)
    whole = ask("/v1/chat/completions", chat, protocol.ChatCompletionResponse)
    assert len(whole.choices[0].logprobs.content) == whole.usage.completion_tokens == 3
    chat.stream = True
    assert ask("/v1/chat/completions", chat, protocol.ChatCompletionStreamResponse)[-1].choices[0].finish_reason
    completion = protocol.CompletionRequest(prompt="a", logprobs=1, **brief)
    assert len(ask("/v1/completions", completion, protocol.CompletionResponse).choices[0].logprobs.tokens) == 3
    raw = protocol.GenerateReqInput(input_ids=[5], return_logprob=True, allowed_token_ids=[9], **brief)
    assert ask("/generate", raw, protocol.GenerateReqOutput).output_ids == [9] * 3
    assert ask("/v1/encode", protocol.EncodeRequest(input="a"), protocol.EncodeResponse).length > 0
    assert ask("/get_ppl", protocol.PPLRequest(input=[5, 6]), protocol.PPLResponse).ppl > 0
    assert protocol.ModelList(**server.http.get("/v1/models").json()).data[0].id == "tiny"
    assert protocol.ErrorResponse(**server.post("/generate").json()).code == 400
