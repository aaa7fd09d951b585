"""Published embedders and a reranker, against sentence-transformers in float32."""

import functools

import numpy as np
import pytest

from support.pooling_models import QUERY, TEXTS, cosines, loaded, scores_in_order, their_embedder, their_reranker

EMBEDDERS = ("sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2", "FacebookAI/xlm-roberta-base")


@functools.cache
def _their_vectors(folder):
    return their_embedder(folder).encode(TEXTS, batch_size=1)


@pytest.mark.parametrize("name", EMBEDDERS)
def test_the_vectors_are_sentence_transformers(name, device, real_model):
    folder = real_model(name)
    expected = _their_vectors(folder)
    with loaded(folder, device) as pipe:
        found = pipe.embed(TEXTS)
    assert cosines(found, expected).min() > 0.9995
    assert np.linalg.norm(found, axis=1) == pytest.approx(np.linalg.norm(expected, axis=1), rel=0.002)
    # All of XLM-R's vectors are within 0.99 of each other, so their differences must agree too.
    assert cosines(found - found.mean(0), expected - expected.mean(0)).min() > 0.999


def test_the_limit_is_the_one_in_sentence_transformers_files(real_model):
    folder = real_model(EMBEDDERS[0])
    text = " ".join(TEXTS[:4] * 2)
    with loaded(folder) as pipe:
        assert pipe.session_len == 256
        with pytest.raises(ValueError, match=r"texts\[1\] is too long: .* > 256 maximum.* truncate.* up to 512"):
            pipe.embed(["a", text])
        assert cosines(pipe.embed(text, truncate=True), their_embedder(folder).encode(text)) > 0.99999


def test_the_scores_are_sentence_transformers(device, real_model):
    folder = real_model("cross-encoder/ms-marco-MiniLM-L6-v2")
    with loaded(folder, device) as pipe:
        ranked = pipe.rerank(QUERY, TEXTS[:-1])
    expected = their_reranker(folder).predict([(QUERY, text) for text in TEXTS[:-1]], batch_size=1)
    assert ranked[0].text == TEXTS[0] and ranked[0].score > 5
    assert scores_in_order(ranked) == pytest.approx(expected, abs=0.002 if device == "cpu" else 0.03)
