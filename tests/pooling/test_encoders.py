"""Encoders with random weights, against sentence-transformers and transformers."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import tailrace
from support import pooling_models as made
from support.pooling_models import NORMALIZE, dense, edit_json, loaded, pooling, relative_errors, sentences
from tailrace import _core, cli

WIDTH = 192
# With the two special tokens, these cross the edges of pages and tiles.
TEXTS = sentences(0, 1, 14, 62, 63, 126, 127, 142, 143, 255, 398, 5)
SHORT = sentences(3, 20, 70)
EVERY_POOLING = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")


def _limit(device, dtype=torch.float16):
    return 0.0005 if device == "cpu" and dtype == torch.float16 else 0.004 if dtype == torch.float16 else 0.03


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    made.write_encoder(folder)
    made.write_modules(folder, pooling(WIDTH, "mean_tokens"), NORMALIZE)
    return folder


@pytest.fixture
def folder(bert, tmp_path):
    return shutil.copytree(bert, tmp_path / "bert")


@pytest.mark.parametrize(
    ("family", "dtype", "fields"),
    [
        ("bert", torch.float16, {"num_attention_heads": 6}),
        ("bert", torch.bfloat16, {"hidden_act": "gelu_new"}),
        ("xlm-roberta", torch.float16, {}),
        ("roberta", torch.bfloat16, {"num_attention_heads": 6}),
    ],
)
def test_every_pooling_matches(family, dtype, fields, device, tmp_path):
    made.write_encoder(tmp_path, family, dtype=dtype, **fields)
    made.write_modules(tmp_path, pooling(WIDTH, *EVERY_POOLING))
    expected = made.their_embedder(tmp_path).encode(TEXTS, batch_size=1)
    with loaded(tmp_path, device, max_prefill_token_num=700) as pipe:
        found = pipe.embed(TEXTS)
    assert relative_errors(found.reshape(-1, WIDTH), expected.reshape(-1, WIDTH)).max() < _limit(device, dtype)


def test_dense_layers_and_prompts_match_in_both_layouts(folder, device, tmp_path):
    layers = [dense(WIDTH, 50, "activation.Tanh"), dense(50, 50, "activation.GELU", use_residual=True)]
    layers += [
        dense(50, 37, "activation.ReLU"),
        dense(37, 37, "activation.Sigmoid"),
        dense(37, 21, "linear.Identity", False),
    ]
    made.write_modules(folder, pooling(WIDTH, "mean_tokens", include_prompt=False), *layers, NORMALIZE)
    prompts = {"query": "query: what is ", "document": "describe "}
    edit_json(folder / "config_sentence_transformers.json", prompts=prompts, default_prompt_name="document")
    theirs = made.their_embedder(folder)
    theirs.save(str(tmp_path / "saved"), create_model_card=False)
    for each in (folder, tmp_path / "saved"):
        with loaded(each, device, dtype="float16") as pipe:
            for keywords in ({}, {"prompt_name": "query"}, {"prompt": "a river "}, {"prompt": ""}):
                errors = relative_errors(pipe.embed(SHORT, **keywords), theirs.encode(SHORT, **keywords))
                assert errors.max() < _limit(device) / 4, keywords
            with pytest.raises(ValueError, match=r"prompt_name is 'passage', but the model's are .*'query'"):
                pipe.embed("a", prompt_name="passage")


@pytest.mark.parametrize("family", ["bert", "xlm-roberta"])
def test_a_cross_encoder_matches_with_long_pairs_cut(family, device, tmp_path):
    made.write_encoder(tmp_path, family, "AutoModelForSequenceClassification", num_labels=1)
    edit_json(tmp_path / "tokenizer_config.json", model_max_length=40)
    theirs, documents = made.their_reranker(tmp_path), sentences(1, 9, 17, 18, 19, 30, 31, 80)
    with loaded(tmp_path, device) as pipe:
        for query in sentences(4, 30, 60):
            ranked = pipe.rerank(query, documents, truncate=True)
            expected = theirs.predict([(query, document) for document in documents])
            assert made.scores_in_order(ranked) == pytest.approx(expected, abs=_limit(device))
            assert [document.score for document in ranked] == sorted((each.score for each in ranked), reverse=True)
        assert pipe.rerank(query, documents, top_n=2, truncate=True) == ranked[:2]
        with pytest.raises(ValueError, match=r"documents\[7\] is too long with the query"):
            pipe.rerank("a", documents)


@pytest.mark.parametrize(("problem", "activation"), [(None, "softmax"), ("multi_label_classification", "sigmoid")])
def test_a_classifier_matches(problem, activation, tmp_path):
    labels = dict(enumerate(("sad", "calm", "glad")))
    kind = "AutoModelForSequenceClassification"
    model = made.write_encoder(tmp_path, "bert", kind, id2label=labels, problem_type=problem)
    with loaded(tmp_path) as pipe:
        logits = torch.cat([model(torch.tensor([pipe.tokenizer.encode(text)])).logits for text in SHORT])
        expected = logits.softmax(-1) if activation == "softmax" else logits.sigmoid()
        assert pipe.classify(SHORT) == pytest.approx(expected.numpy(), abs=0.0005)
        assert pipe.labels == list(labels.values())
        with pytest.raises(ValueError, match="cannot rerank: it sorts texts into 3 classes"):
            pipe.rerank("a", ["a"])


def test_robertas_padding_token_has_its_own_position(tmp_path):
    model, ids = made.write_encoder(tmp_path, "xlm-roberta"), [0, 9, 1, 1, 12, 2]
    with loaded(tmp_path) as pipe:
        assert relative_errors(pipe.embed(ids), model(torch.tensor([ids]))[0][0].mean(0).numpy()) < 0.0005


def test_a_text_ignores_its_neighbours_and_the_ranks(bert, device):
    with loaded(bert, device, batch_invariant=True) as pipe:
        alone = np.stack([pipe.embed(text) for text in TEXTS])
    ranks = {"tp": 2, "devices": [0, 0]}
    for options in ({}, {"max_batch_size": 3, "max_prefill_token_num": 200}, ranks):
        with loaded(bert, device, batch_invariant=True, **options) as pipe, ThreadPoolExecutor(3) as callers:
            for found in callers.map(pipe.embed, [TEXTS] * 3):
                assert np.array_equal(found, alone)


def test_a_long_list_keeps_its_order_and_shows_its_progress(bert, capsys):
    texts = sentences(*[1, 2, 3] * 400)
    with loaded(bert) as pipe:
        found = pipe.embed(texts, use_tqdm=True)
        assert "1200/1200" in capsys.readouterr().err
        assert np.array_equal(found[[0, 511, 512, 1199]], pipe.embed([texts[at] for at in (0, 511, 512, 1199)]))
        assert pipe.embed([]).shape == (0, WIDTH)


def test_dimensions_ids_and_special_tokens(bert):
    with loaded(bert) as pipe:
        whole, raw = pipe.embed(SHORT), pipe.embed(SHORT, normalize=False)
        assert np.linalg.norm(raw, axis=1).min() > 2
        assert pipe.embed(SHORT, dimensions=8) == pytest.approx(
            torch.nn.functional.normalize(torch.tensor(raw[:, :8])).numpy(), abs=1e-6
        )
        assert np.array_equal(pipe.embed([pipe.tokenizer.encode(text) for text in SHORT]), whole)
        [long] = sentences(500)
        assert np.array_equal(pipe.embed(pipe.tokenizer.encode(long), truncate=True), pipe.embed(long, truncate=True))
        assert np.array_equal(pipe.embed("a [SEP] river"), pipe.embed("a [ sep ] river"))
        for bad, words in (
            ([9, 10], "check_embedding_ctx_length"),
            ([0, 64, 2], "end at 63"),
            ([0, -1, 2], "texts is"),
        ):
            with pytest.raises(ValueError, match=words):
                pipe.embed(bad)
        for bad in (None, ["a", [0, 2]], [[]], [0, 1.5]):
            with pytest.raises(tailrace.InvalidArgumentError, match="texts"):
                pipe.embed(bad)
        with pytest.raises(tailrace.InvalidArgumentError, match=r"texts\[50\] is nan"):
            pipe.embed(["a"] * 50 + [np.nan])
        with pytest.raises(ValueError, match="cannot generate text: it makes embeddings"):
            pipe("Hello")
    with pytest.raises(tailrace.TailraceError, match="closed"):
        pipe.embed("a")


def test_the_first_releases_names_and_left_truncation(folder):
    edit_json(folder / "tokenizer_config.json", truncation_side="left")
    edit_json(folder / "sentence_bert_config.json", max_seq_length=16)
    expected = made.their_embedder(folder).encode(SHORT)
    tensors = load_file(folder / "model.safetensors")
    renamed = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): values.clone()
        for name, values in tensors.items()
    }
    save_file(renamed | {"cls.predictions.bias": torch.ones(64)}, folder / "model.safetensors")
    with loaded(folder) as pipe:
        assert relative_errors(pipe.embed(SHORT, truncate=True), expected).max() < 0.0005


def test_truncation_never_leaves_only_the_prompt(folder):
    with loaded(folder, session_len=16) as pipe:
        [prompt] = sentences(13)
        assert np.array_equal(pipe.embed("river a", prompt=f"{prompt} ", truncate=True), pipe.embed(f"{prompt} river"))
        with pytest.raises(ValueError, match="no room for texts"):
            pipe.embed(SHORT, prompt=f"{prompt} a ", truncate=True)
    edit_json(folder / "tokenizer_config.json", truncation_side="left")
    with loaded(folder, session_len=16) as pipe:
        found = pipe.embed("river", prompt=f"a a {prompt} ", truncate=True)
        assert np.array_equal(found, pipe.embed(f"{prompt} river"))


@pytest.mark.parametrize("head", ["TokenClassification", "QuestionAnswering", "MultipleChoice"])
def test_a_head_for_another_job_is_dropped_only_on_request(head, tmp_path):
    model, ids = made.write_encoder(tmp_path, "bert", f"AutoModelFor{head}"), [0, 9, 12, 2]
    with pytest.raises(tailrace.CheckpointError, match=f"BertFor{head}.*task='embed'"):
        loaded(tmp_path)
    with loaded(tmp_path, task="embed") as pipe:
        assert relative_errors(pipe.embed(ids), model.bert(torch.tensor([ids]))[0][0].mean(0).numpy()) < 0.0005


def test_a_saved_cross_encoder_is_not_said_to_lack_its_modules(tmp_path, caplog):
    made.write_encoder(tmp_path, "bert", "AutoModelForSequenceClassification", num_labels=1)
    made.their_reranker(tmp_path).save(str(tmp_path / "saved"), create_model_card=False)
    with pytest.raises(ValueError, match="gives scores; leave task unset"):
        loaded(tmp_path / "saved", task="embed")
    assert "no modules.json" not in caplog.text


def test_an_encoder_with_only_the_older_tokenizer_files_is_refused(tmp_path):
    made.write_encoder(tmp_path, "roberta")
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "vocab.json").write_text(json.dumps({"<s>": 0, "<pad>": 1, "</s>": 2, "a": 3}))
    (tmp_path / "merges.txt").write_text("#version: 0.2\n")
    with pytest.raises(tailrace.CheckpointError, match=r"no tokenizer\.json.*save_pretrained"):
        loaded(tmp_path)


def test_a_result_that_is_not_finite_is_an_error(folder):
    tensors = {name: values.clone() for name, values in load_file(folder / "model.safetensors").items()}
    tensors["embeddings.position_embeddings.weight"][10, 0] = torch.inf
    save_file(tensors, folder / "model.safetensors")
    with loaded(folder) as pipe:
        with pytest.raises(tailrace.TailraceError, match="NaN or an infinity"):
            pipe.embed(SHORT)
        assert np.isfinite(pipe.embed(SHORT[0])).all()


def test_a_text_that_overflows_does_not_spoil_those_in_its_step(folder, device):
    tensors = {name: values.clone() for name, values in load_file(folder / "model.safetensors").items()}
    tensors["embeddings.position_embeddings.weight"][10, 0] = torch.inf
    save_file(tensors, folder / "model.safetensors")
    request = _core.PoolingRequest([[2, 7, 3], [2, 8, 9, 3], [7] * 20, [2, 7, 3]], [], 0)
    with loaded(folder, device) as pipe:
        vectors = pipe._pooler.submit(request).result(60)
        assert np.isfinite(vectors).all(axis=1).tolist() == [True, True, False, True]
        assert relative_errors(vectors[:1], vectors[3:]).max() < _limit(device)
        # Whether a text is at fault shows only when it runs alone.
        assert pipe._pooler.engine.step_sizes()[20] == 1


def test_weights_that_change_fail_every_request(folder):
    with loaded(folder) as pipe:
        pipe.embed("a")
        os.truncate(folder / "model.safetensors", 100)
        for _ in range(2):
            with pytest.raises(tailrace.TailraceError, match=r"engine has failed.*model\.safetensors"):
                pipe.embed("a")
        assert "model.safetensors" in pipe._pooler.engine.stats().fault


@pytest.mark.parametrize(
    ("file", "fields", "words"),
    [
        ("config.json", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("config.json", {"hidden_act": "relu"}, "hidden_act"),
        ("config.json", {"is_decoder": True}, "is_decoder"),
        ("config.json", {"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ("config.json", {"num_attention_heads": 5}, "should divide"),
        ("config.json", {"num_hidden_layers": 1}, "encoder.layer.1"),
        ("config.json", {"max_position_embeddings": 512}, "position_embeddings.weight"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode"),
        ("sentence_bert_config.json", {"query_length": 32}, "query_length"),
        ("config_sentence_transformers.json", {"default_prompt_name": "query"}, "default_prompt_name"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused(folder, file, fields, words):
    edit_json(folder / file, **fields)
    with pytest.raises(tailrace.CheckpointError, match=words):
        loaded(folder)


def test_modules_and_options_that_cannot_be_honoured_are_refused(folder):
    for options in ({"session_len": 403}, {"quant_policy": 8}, {"task": "rerank"}, {"hf_overrides": {"hiden": 1}}):
        with pytest.raises(tailrace.InvalidArgumentError, match=next(iter(options))):
            loaded(folder, **options)
    with pytest.raises(tailrace.CheckpointError, match="cannot generate"):
        loaded(folder, task="generate")
    mean = pooling(WIDTH, "mean_tokens")
    for steps, words in (
        ([mean, dense(100, 8, "activation.Tanh")], "with 192 inputs"),
        ([mean, dense(WIDTH, 8, "activation.Mish")], "activation_function"),
        ([mean, NORMALIZE, dense(WIDTH, 8, "activation.Tanh")], "lists Pooling, Normalize, Dense"),
        ([("LSTM", {}), mean], "lists LSTM"),
    ):
        made.write_modules(folder, *steps)
        with pytest.raises(tailrace.CheckpointError, match=words):
            loaded(folder)
    (folder / "modules.json").write_text(json.dumps([{"type": "Pooling", "path": "../other"}]))
    with pytest.raises(tailrace.CheckpointError, match="names a folder beside this file"):
        loaded(folder)


def test_inspect_plans_for_a_gpu(bert, capsys):
    assert cli._main("tailrace", ["inspect", str(bert), "--gpu-memory", "24GB"]) == 0
    shown = capsys.readouterr().out
    assert all(line in shown for line in ("family: bert", "gives: vectors", "session_len: 400", "fits: yes"))
    assert cli._main("tailrace", ["inspect", str(bert), "--gpu-memory", "300MB"]) == 1
    assert "fits: no" in capsys.readouterr().out
