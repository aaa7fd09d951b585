"""The routes that a training loop uses."""

import pytest

from support.servers import smallest_model, threaded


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
