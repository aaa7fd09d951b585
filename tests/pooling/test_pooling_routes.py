"""Real servers, driven by OpenAI's, LangChain's and Cohere's clients, directly and through a proxy."""

import base64
import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support import pooling_models as made
from support.pooling_models import QUERY, TEXTS, sentences
from support.servers import MODEL, said, smallest_model, threaded, threaded_proxy, wait_for

DOCUMENTS = [TEXTS[3], "A river runs from the hills to the sea.", TEXTS[0]]


@pytest.fixture(scope="module")
def embedder(real_model):
    with threaded(real_model("sentence-transformers/all-MiniLM-L6-v2")) as served:
        yield served


@pytest.fixture(scope="module")
def reranker(real_model):
    with threaded(real_model("cross-encoder/ms-marco-MiniLM-L6-v2"), served_name="ranker") as served:
        yield served


def _refusal(served, path, /, status=400, **fields):
    response = served.post(path, **fields)
    assert response.status_code == status, response.text
    return response.json()["error"]


def test_openais_client_gets_the_pipelines_vectors(embedder):
    expected, create = embedder.pipe.embed(DOCUMENTS), embedder.openai().embeddings.create
    ids = [embedder.pipe.tokenizer.encode(text) for text in DOCUMENTS]
    for fields in ({"input": DOCUMENTS}, {"input": DOCUMENTS, "encoding_format": "float"}, {"input": ids}):
        reply = create(model=MODEL, **fields)
        assert np.array_equal(np.float32([item.embedding for item in reply.data]), expected)
        assert [(item.index, item.object) for item in reply.data] == [(index, "embedding") for index in range(3)]
        assert (reply.model, reply.object, reply.usage.prompt_tokens) == (MODEL, "list", sum(map(len, ids)))
    for single in (DOCUMENTS[0], ids[0]):
        assert np.array_equal(np.float32(create(model=MODEL, input=single).data[0].embedding), expected[0])
    for count in (1, 2, 3):  # Each has its own padding in base64.
        [item] = embedder.answer("/v1/embeddings", input="a", dimensions=count, encoding_format="base64")["data"]
        assert item["embedding"] == base64.b64encode(embedder.pipe.embed("a", dimensions=count).tobytes()).decode()
    [number] = embedder.answer("/v1/embeddings", input="a", dimensions=1)["data"][0]["embedding"]
    assert isinstance(number, float) and abs(number) == 1


def test_langchain_retrieves(embedder):
    import openai
    from langchain_core.vectorstores import InMemoryVectorStore
    from langchain_openai import OpenAIEmbeddings

    embeddings = OpenAIEmbeddings(
        model=MODEL, base_url=f"{embedder.url}/v1", api_key="none", check_embedding_ctx_length=False
    )
    store = InMemoryVectorStore.from_texts(DOCUMENTS, embeddings)
    assert [found.page_content for found in store.similarity_search(QUERY, k=1)] == [TEXTS[0]]
    # By default it sends the ids of OpenAI's own tokenizer, such as these.
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        embeddings.client.create(model=MODEL, input=[[791, 6864, 315, 9822]])


def test_coheres_clients_rerank(reranker):
    import cohere

    expected = [(index, score) for index, score, _ in reranker.pipe.rerank(QUERY, DOCUMENTS)]
    fields = {"model": "ranker", "query": QUERY, "documents": DOCUMENTS}
    first = cohere.Client("none", base_url=reranker.url).rerank(**fields, return_documents=True)
    assert [(result.index, result.relevance_score) for result in first.results] == expected
    assert first.results[0].document.text == TEXTS[0]
    second = cohere.ClientV2("none", base_url=reranker.url)
    assert [(each.index, each.relevance_score) for each in second.rerank(**fields, top_n=2).results] == expected[:2]
    [cut] = second.rerank(**fields | {"documents": [TEXTS[0]]}, max_tokens_per_doc=3).results
    assert cut.relevance_score == reranker.pipe.rerank(QUERY, ["The capital of"])[0].score


def test_jinas_shape(reranker):
    fields = {"model": "ranker", "query": QUERY, "documents": [{"text": text} for text in DOCUMENTS], "top_n": 1}
    reply = reranker.answer("/rerank", **fields)
    assert [(result["index"], result["document"]) for result in reply["results"]] == [(2, {"text": TEXTS[0]})]
    assert reply["usage"]["total_tokens"] > 40
    assert "document" not in reranker.answer("/rerank", **fields, return_documents=False)["results"][0]
    assert _refusal(reranker, "/rerank", **fields, rank_fields=["title"])["param"] == "rank_fields"


def test_a_long_input_is_an_error_unless_it_may_be_cut(embedder):
    long = "river " * 300
    error = _refusal(embedder, "/v1/embeddings", input=["a", long])
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input") and "input[1]" in error["message"]
    for fields, tokens in (({"truncate": True}, 256), ({"truncate_prompt_tokens": 9}, 9)):
        assert embedder.answer("/v1/embeddings", input=long, **fields)["usage"]["prompt_tokens"] == tokens


def test_bad_requests_name_their_field(embedder):
    for field, value in [
        *(("input", bad) for bad in ([], [[]], ["a", [1]], [True], [101, 10**6, 102], ["a"] * 2049, {"text": "a"})),
        *(("dimensions", 0), ("dimensions", 385), ("encoding_format", "int8"), ("prompt_name", "query")),
        *(("messages", said()), ("add_special_tokens", False), ("truncate_prompt_tokens", 0)),
    ]:
        assert field in _refusal(embedder, "/v1/embeddings", **{"input": "a", field: value})["message"]
    assert _refusal(embedder, "/v1/embeddings", 404, input="a", model="other")["code"] == "model_not_found"


def test_each_model_says_what_it_is_for(embedder, reranker, tmp_path):
    for path in ("/v1/chat/completions", "/v1/messages"):
        assert "makes embeddings" in _refusal(embedder, path, messages=said(), max_tokens=1)["message"]
    assert "cannot rerank" in _refusal(embedder, "/v1/rerank", query="a", documents=["a"])["message"]
    assert "/v1/rerank" in _refusal(reranker, "/v1/embeddings", model="ranker", input="a")["message"]
    with threaded(smallest_model(tmp_path)) as chatting:
        assert "generates text, and cannot embed" in _refusal(chatting, "/v1/embeddings", input="a")["message"]
    assert embedder.http.get("/v1/models").json()["data"][0]["max_model_len"] == 256
    assert embedder.http.get("/health").status_code == embedder.http.get("/openapi.json").status_code == 200


def test_rewards_and_classes(reranker, tmp_path):
    ids = reranker.pipe.tokenizer.encode(QUERY)
    for given in (ids, [ids], QUERY):
        data = reranker.answer("/pooling", model="ranker", input=given)["data"]
        assert data == [{"index": 0, "object": "pooling", "data": reranker.pipe.get_reward_score(ids)[0]}]
    made.write_encoder(tmp_path, kind="AutoModelForSequenceClassification", id2label={0: "no", 1: "yes"})
    with threaded(tmp_path) as served:
        [item], expected = served.answer("/classify", input="a river")["data"], served.pipe.classify("a river")
        assert (item["probs"], item["label"]) == (expected.tolist(), ["no", "yes"][expected.argmax()])


def test_requests_share_steps_and_are_counted(embedder):
    texts, engine = sentences(*range(1, 33)), embedder.pipe._pooler.engine
    tokens, steps = embedder.metric("prompt_tokens_total"), engine.stats().steps
    with ThreadPoolExecutor(len(texts)) as clients:
        replies = list(clients.map(lambda text: embedder.answer("/v1/embeddings", input=text), texts))
    assert engine.stats().steps - steps < len(texts)
    assert embedder.metric("prompt_tokens_total") - tokens == sum(reply["usage"]["total_tokens"] for reply in replies)
    assert np.array_equal(np.float32([reply["data"][0]["embedding"] for reply in replies]), embedder.pipe.embed(texts))


def test_a_long_request_holds_up_no_other_and_ends_with_its_client(embedder):
    engine = embedder.pipe._pooler.engine
    with contextlib.closing(embedder.send("/v1/embeddings", input=sentences(*[40] * 500))):
        wait_for(lambda: engine.stats().waiting > 400)
        embedder.answer("/v1/embeddings", input="a")
        left, steps = engine.stats().waiting, engine.stats().steps
    embedder.wait_until_idle()
    assert left > 300 and engine.stats().steps - steps < 15


def test_the_proxy_routes_by_model(embedder, reranker):
    with threaded_proxy(embedder.url, reranker.url) as proxy:
        assert len(proxy.openai().embeddings.create(model=MODEL, input="a").data[0].embedding) == 384
        for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
            assert proxy.answer(path, model="ranker", query=QUERY, documents=DOCUMENTS)["results"][0]["index"] == 2
        for path in ("/pooling", "/classify"):
            assert len(proxy.answer(path, model="ranker", input="a")["data"]) == 1
        assert "several models" in _refusal(proxy, "/v1/embeddings", model=None, input="a")["message"]
