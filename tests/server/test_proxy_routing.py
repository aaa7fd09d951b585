"""A proxy sends a request only where it can be answered rightly: by model, cache salt and stored response."""

import contextlib
import json

import pytest

from support import mock_servers
from support.servers import said, threaded_proxy
from tailrace.proxy.routed import Routed

INTERACTIVE = "/v1/chat/interactive"


def named_node(name, *models):
    """It answers with its name, and stores the ids that hold that."""

    def answer(request):
        asked = request.path + request.body.decode()
        if request.path == "/v1/models":
            request.reply(json.dumps({"data": [{"id": model} for model in models]}).encode(), Connection="close")
        elif ("resp_" in asked or "msg_" in asked) and name not in asked:
            request.reply(b'"absent"', 404, x_tailrace_not_stored=1, Connection="close")
        else:
            request.reply(json.dumps(name).encode(), Connection="close")

    return mock_servers.serving(answer)


@pytest.fixture(scope="module")
def two_models():
    with named_node("A", "a", "tuned") as a, named_node("B", "b") as b, threaded_proxy(a.url, b.url) as proxy:
        yield proxy


@pytest.mark.parametrize("path", ["/v1/encode", "/generate", INTERACTIVE, "/tokenize", "/detokenize", "/v1/responses"])
def test_with_two_models_a_request_must_name_one(two_models, path):
    for fields in ({}, {"session_id": 5}, {"model": ""}):
        refusal = two_models.http.post(path, json={"prompt": "Hi"} | fields).json()
        assert (refusal["code"], refusal["param"]) == (400, "model")
        assert "'a', 'b'" in refusal["message"]
    for fields, name in (({"model": "a"}, "A"), ({"model": "b"}, "B"), ({"adapter_name": "tuned"}, "A")):
        assert {two_models.http.post(path, json=fields).json() for _ in range(4)} == {name}


def test_a_session_or_a_query_names_its_model(two_models):
    def turn(**fields):
        return two_models.http.post(INTERACTIVE, json={"session_id": 7, "interactive_mode": True} | fields)

    assert turn(interactive_mode=False, request_output_len=0).status_code == 200
    assert [turn(model="b").json(), turn().json(), turn(model="a").json()["param"]] == ["B", "B", "model"]
    assert two_models.http.get("/tokenizer_info").status_code == 400
    assert two_models.http.get("/tokenizer_info?model=b").json() == "B"


def test_one_model_needs_no_name_whatever_adapters_its_nodes_have():
    with named_node("A", "m", "tuned") as a, named_node("B", "m") as b, threaded_proxy(a.url, b.url) as proxy:
        assert proxy.http.post("/generate", json={}).json() in ("A", "B")
        assert {proxy.http.post("/generate", json={"lora_path": "tuned"}).json() for _ in range(8)} == {"A"}


def test_prompts_under_two_cache_salts_share_no_affinity():
    def marks(**fields):
        return set(Routed(messages=said(), **fields).route("key", "m").marks)

    assert marks(cache_salt="one") == marks(cache_salt="one") != set()
    assert not marks(cache_salt="one") & (marks(cache_salt="two") | marks())


def test_a_stored_response_is_found_on_whichever_node_holds_it():
    names = [digit * 8 for digit in "01234"]
    with contextlib.ExitStack() as stack:
        nodes = [stack.enter_context(named_node(name, "m")) for name in names]
        proxy = stack.enter_context(threaded_proxy(*(node.url for node in nodes)))

        def calls():
            return sum(path.startswith("/v1/responses") for node in nodes for _, path in node.seen)

        for name in names:
            assert proxy.answer("/v1/responses", model="m", previous_response_id=f"resp_{name}ab") == name
            before, reference = calls(), {"type": "item_reference", "id": f"msg_{name}cd"}
            assert proxy.answer("/v1/responses", model="m", input=[*said(), reference]) == name
            assert proxy.http.get(f"/v1/responses/resp_{name}ab").json() == name
            assert proxy.http.delete(f"/v1/responses/resp_{name}ab").json() == name
            assert calls() == before + 3  # It is sought only once.
        assert proxy.http.get("/v1/responses/resp_ffffffffab").status_code == 404
        nodes[0].answer = lambda request: None
        assert proxy.http.get(f"/v1/responses/resp_{names[0]}ab").status_code == 503
