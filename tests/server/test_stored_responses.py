"""The Responses API's store, its truncation and its logprobs."""

import pytest

from support.scripted import scripted, strict, write_model
from support.servers import MODEL, said
from tailrace._http import limits
from tailrace.server.stored import Stored, StoredResponses

openai = pytest.importorskip("openai")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with scripted(write_model(tmp_path_factory.mktemp("model")), {"session_len": 400}, api_keys=["a", "b"]) as served:
        served.mine, served.theirs = (strict(served.openai(key)).responses for key in "ab")
        yield served


def test_a_conversation_continues_and_branches(server):
    first = server.mine.create(model=MODEL, input="One", instructions="Rhyme.")
    second = server.mine.create(model=MODEL, input="Two", previous_response_id=first.id)
    counted = server.mine.input_tokens.count(model=MODEL, input="Three", previous_response_id=second.id).input_tokens
    third = server.mine.create(model=MODEL, input="Three", previous_response_id=second.id)
    assert (third.previous_response_id, third.usage.input_tokens) == (second.id, counted)
    done = {"role": "assistant", "content": "Done."}
    server.mine.create(model=MODEL, input=[*said("One"), done, *said("Two"), done, *said("Three")])
    assert server.script.prompts[-1] == server.script.prompts[-2]
    server.mine.create(model=MODEL, input="Other", previous_response_id=first.id)
    assert "One" in server.script.prompt and "Two" not in server.script.prompt
    assert server.mine.retrieve(second.id) == second
    server.mine.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        server.mine.retrieve(first.id)
    server.mine.create(model=MODEL, input="Four", previous_response_id=third.id)
    assert "One" in server.script.prompt


def test_the_input_items_come_in_pages(server):
    turns = [*said("One"), {"role": "assistant", "content": "Two"}, *said("Three")]
    listed = server.mine.input_items.list(server.mine.create(model=MODEL, input=turns).id, limit=2)
    assert (len(listed.data), [item.content[0].text for item in listed]) == (2, ["Three", "Two", "One"])


def test_no_response_crosses_keys_or_salts(server):
    kept = server.mine.create(model=MODEL, input="Secret")
    salted = server.mine.create(model=MODEL, input="Secret", extra_body={"cache_salt": "s"})
    unstored = server.mine.create(model=MODEL, input="Secret", store=False)
    for client, response in ((server.theirs, kept), (server.mine, salted), (server.mine, unstored)):
        with pytest.raises(openai.BadRequestError, match="previous_response_id"):
            client.create(model=MODEL, input="Tell me", previous_response_id=response.id)
        with pytest.raises(openai.NotFoundError, match="item_reference"):
            client.create(model=MODEL, input=[{"id": response.output[0].id}])
        for ask in (client.retrieve, client.delete):
            with pytest.raises(openai.NotFoundError):
                ask(response.id)
    server.mine.create(model=MODEL, input="Go on", previous_response_id=salted.id, extra_body={"cache_salt": "s"})
    assert "Secret" in server.script.prompt


def test_references_cannot_make_a_request_larger_than_a_body(server, monkeypatch):
    item = server.mine.create(model=MODEL, input="One").output[0]
    monkeypatch.setattr(limits, "BODY_BYTES", 10_000)
    with pytest.raises(openai.BadRequestError, match="stored items"):
        server.mine.create(model=MODEL, input=[{"id": item.id}] * 100)


def test_the_store_is_bounded_and_keeps_whole_conversations(monkeypatch):
    monkeypatch.setattr(limits, "STORED_BYTES", 10_000)
    store = StoredResponses()

    def keep(owner, name, previous=None):
        store.keep(owner, stored := Stored(name, owner, previous, b"x" * 1000, b"[]", {f"item of {name}": b"{}"}))
        return stored

    quiet, last = keep("quiet", "q"), keep("busy", "root")
    for number in range(50):
        keep("busy", str(number))
        last = (
            keep("busy", f"turn {number}", last)
            if number % 20 == 0
            else keep("busy", f"branch {number}", last).previous
        )
        assert sum(each.size for each in set(store._by_id.values())) <= 10_000
    assert store.find("quiet", "q") is quiet and store.find("busy", "item of root")
    assert not store.find("busy", "0") and not store.find("busy", "item of 0")
    store.delete("quiet", quiet)
    assert "q" not in store._by_id
    monkeypatch.setattr(limits, "STORED_RESPONSES", 2)
    keep("busy", "new")
    assert len(set(store._by_id.values())) == 2


def test_truncation_drops_the_earliest_turns(server):
    def step(number):
        return [
            {"type": "function_call", "call_id": str(number), "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": str(number), "output": f"result {number}"},
        ]

    items = [*said("Old"), *step(0), *said("Task"), *(item for number in range(1, 30) for item in step(number))]
    fields = {"model": MODEL, "instructions": "Rhyme.", "max_output_tokens": 50}
    with pytest.raises(openai.BadRequestError, match="prompt is too long"):
        server.mine.create(**fields, input=items)
    assert 250 < server.mine.create(**fields, input=items, truncation="auto").usage.input_tokens <= 350
    prompt = server.script.prompt
    assert prompt.startswith(
        "<|im_start|>system\nRhyme.<|im_end|>\n<|im_start|>user\nTask<|im_end|>\n<|im_start|>assistant"
    )
    assert "result 29" in prompt and "Old" not in prompt
    server.mine.create(**fields, input=items[:4], truncation="auto")
    assert "Old" in server.script.prompt
    with pytest.raises(openai.BadRequestError, match="prompt is too long"):
        server.mine.create(**fields, input="~" * 500, truncation="auto")


def test_logprobs_are_of_the_answer(server, monkeypatch):
    monkeypatch.setattr(server.script, "text", "<think>Hmm.</think>Yes, 北京.")
    fields = {"model": MODEL, "input": "Hello", "top_logprobs": 2, "include": ["message.output_text.logprobs"]}
    entries = server.mine.create(**fields).output[-1].content[0].logprobs
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "Yes, 北京."
    assert [top.logprob for top in entries[0].top_logprobs] == [-0.5, -2.0]
    events = list(server.mine.create(**fields, stream=True))
    streamed = [entry.token for e in events if e.type == "response.output_text.delta" for entry in e.logprobs]
    assert streamed == [entry.token for entry in entries]
    assert events[-1].response.output[-1].content[0].logprobs == entries
