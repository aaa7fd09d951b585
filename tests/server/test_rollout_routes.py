"""The routes that a training loop uses."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.servers import said, smallest_model, threaded, threaded_proxy, wait_for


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
