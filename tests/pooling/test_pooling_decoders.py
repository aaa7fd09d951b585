"""Decoders as embedders, rerankers, classifiers and reward models, against transformers on random weights."""

import copy
import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import tailrace
from support import pooling_models as made
from support.checkpoint_tokenizers import write_byte_level
from support.checkpoints import Recipe, write_checkpoint
from support.hybrid_checkpoints import hybrid_model
from support.latent_checkpoints import latent_model
from support.matching import random_prompts
from support.pooling_models import NORMALIZE, edit_json, loaded, pooling, relative_errors, sentences
from support.saved_gemmas import GEMMA, sharp_gemma
from support.saved_models import AWKWARD, save_model, sharp_model

WIDTH = AWKWARD["hidden_size"]
TEXTS = sentences(1, 9, 40, 90)
IDS = random_prompts([1, 63, 64, 65, 200, 7], 300)
TWO_RANKS = {"tp": 2, "devices": [0, 0]}


def _limit(device):
    return 0.001 if device == "cpu" else 0.01


def _write_tokenizer(folder, appends_end=False):
    from tokenizers import Tokenizer, processors

    write_byte_level(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["yes", "no"])
    if appends_end:
        tokenizer.post_processor = processors.TemplateProcessing("$A <|endoftext|>", None, [("<|endoftext|>", 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", pad_token="<|endoftext|>")
    return tokenizer


def _last_states(body, lists):
    return torch.stack([body(torch.tensor([ids]), use_cache=False).last_hidden_state[0, -1] for ids in lists])


def _with_head(folder, architecture, unwanted, head):
    tensors = {name: values.clone() for name, values in load_file(folder / "model.safetensors").items()}
    del tensors[unwanted]
    save_file(tensors | head, folder / "model.safetensors")
    edit_json(folder / "config.json", architectures=[architecture])


@pytest.mark.parametrize("options", [{}, TWO_RANKS])
def test_qwen3_embedding_matches(options, device, tmp_path):
    save_model(sharp_model("qwen3", tie_word_embeddings=False).model, tmp_path)
    _write_tokenizer(tmp_path, appends_end=True)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    edit_json(tmp_path / "tokenizer_config.json", pad_token="<|endoftext|>")
    made.write_modules(tmp_path, pooling(WIDTH, "lasttoken"), NORMALIZE)
    edit_json(tmp_path / "config_sentence_transformers.json", prompts={"query": "Instruct: Find it\nQuery:"})
    theirs = made.their_embedder(tmp_path)
    with loaded(tmp_path, device, max_prefill_token_num=256, **options) as pipe:
        for keywords in ({}, {"prompt_name": "query"}):
            expected = theirs.encode(TEXTS, batch_size=1, **keywords)
            assert relative_errors(pipe.embed(TEXTS, **keywords), expected).max() < _limit(device)


def test_a_bidirectional_decoder_matches(device, tmp_path):
    model = sharp_model("llama", num_attention_heads=4, is_causal=False)
    _write_tokenizer(save_model(model, tmp_path))
    expected = [model.model(torch.tensor([ids]), use_cache=False).last_hidden_state[0].mean(0) for ids in IDS]
    with loaded(tmp_path, device, task="embed") as pipe:
        assert relative_errors(pipe.embed(IDS), torch.stack(expected).numpy()).max() < _limit(device)
    with loaded(tmp_path, device, task="embed", hf_overrides={"is_causal": True}) as pipe:
        assert relative_errors(pipe.embed(IDS), torch.stack(expected).numpy())[1:].min() > 0.1
    with pytest.raises(tailrace.CheckpointError, match=r"is_causal.*task='embed'"):
        loaded(tmp_path)


OTHER_LAYERS = {
    "windowed": lambda: sharp_model("qwen2", use_sliding_window=True, sliding_window=20, max_window_layers=1),
    "hybrid": lambda: hybrid_model("qwen3_5_text"),
    # Its layers would let an image see itself.
    "gemma": lambda: sharp_gemma("gemma3_text", torch.float16, **GEMMA),
    "latent": lambda: latent_model("deepseek_v3"),
}


@pytest.mark.parametrize("kind", OTHER_LAYERS)
def test_other_layers_match_when_causal_and_are_refused_when_not(kind, device, tmp_path):
    model = OTHER_LAYERS[kind]()
    _write_tokenizer(save_model(model, tmp_path))
    expected = _last_states(model.model, IDS).numpy()
    with loaded(tmp_path, device, task="embed", max_batch_size=4) as pipe:
        assert relative_errors(pipe.embed(IDS), expected).max() < 2 * _limit(device)
    with pytest.raises(tailrace.CheckpointError, match="is_causal"):
        loaded(tmp_path, task="embed", hf_overrides={"is_causal": False})


def test_qwen3_reranker_matches_its_model_card(device, tmp_path):
    model = sharp_model("qwen3", tie_word_embeddings=False)
    tokenizer = _write_tokenizer(save_model(model, tmp_path))
    opening = (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
        'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    )
    ending = tokenizer.encode("<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n").ids
    usual = "Given a web search query, retrieve relevant passages that answer the query"

    def expected(instruction, document):
        ids = tokenizer.encode(f"{opening}<Instruct>: {instruction}\n<Query>: a river\n<Document>: {document}").ids
        logits = model(torch.tensor([ids[: 400 - len(ending)] + ending])).logits[0, -1]
        return (logits[tokenizer.token_to_id("yes")] - logits[tokenizer.token_to_id("no")]).item()

    documents = sentences(1, 12, 300)
    with loaded(tmp_path, device, task="rerank", session_len=400) as pipe:
        for prompt in (None, "Find rivers"):
            scores = torch.tensor(made.scores_in_order(pipe.rerank("a river", documents, prompt=prompt, truncate=True)))
            logits = [expected(prompt or usual, document) for document in documents]
            assert scores.logit().tolist() == pytest.approx(logits, abs=10 * _limit(device))
        with pytest.raises(ValueError, match=r"no room for documents.*shorten the query"):
            pipe.rerank(documents[2], documents, truncate=True)
    with loaded(tmp_path) as pipe, pytest.raises(ValueError, match=r"generates text, and cannot rerank.*task='rerank'"):
        pipe.rerank("a", ["a"])


def test_a_reranker_that_sentence_transformers_saved_matches(tmp_path):
    _write_tokenizer(save_model(sharp_model("qwen3", tie_word_embeddings=True), tmp_path / "plain"))
    template = "{% for turn in messages %}<|im_start|>{{ turn.role }}: {{ turn.content }}\n{% endfor %}<|im_end|>So"
    edit_json(tmp_path / "plain" / "tokenizer_config.json", chat_template=template)
    theirs = made.their_reranker(tmp_path / "plain")
    theirs.prompts, theirs.default_prompt_name = {"query": "Find it"}, "query"
    theirs.activation_fn = torch.nn.Identity()
    theirs.save(str(tmp_path / "saved"), create_model_card=False)
    with loaded(tmp_path / "saved") as pipe:
        expected = theirs.predict([("a river", text) for text in TEXTS], batch_size=1)
        assert made.scores_in_order(pipe.rerank("a river", TEXTS)) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("labels", [1, 3])
def test_a_sequence_classifier_matches(labels, device, tmp_path):
    import transformers

    body = sharp_model("llama", num_attention_heads=4, num_labels=labels, pad_token_id=0).model
    model = transformers.AutoModelForSequenceClassification.from_config(copy.deepcopy(body.config)).requires_grad_(
        False
    )
    model.model = body
    model.score.weight.copy_(torch.randn(labels, WIDTH, generator=torch.Generator().manual_seed(0)).half() / 2)
    _write_tokenizer(save_model(model.eval(), tmp_path))
    lists = [*IDS, [5, 0, 7, 0, 0]]
    logits = torch.cat([model(torch.tensor([ids])).logits for ids in lists])
    with loaded(tmp_path, device) as pipe:
        if labels == 1:
            assert pipe.get_reward_score(lists) == pytest.approx(logits[:, 0].tolist(), abs=5 * _limit(device))
        else:
            assert pipe.classify(lists) == pytest.approx(logits.softmax(-1).numpy(), abs=2 * _limit(device))


def test_qwen2s_reward_model_matches(device, tmp_path):
    model = sharp_model("qwen2", tie_word_embeddings=False)
    torch.manual_seed(0)
    head = torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.ReLU(), torch.nn.Linear(WIDTH, 1))
    _write_tokenizer(save_model(model, tmp_path))
    _with_head(tmp_path, "Qwen2ForRewardModel", "lm_head.weight", head.state_dict(prefix="score."))
    expected = head(_last_states(model.model, IDS))[:, 0].tolist()
    with loaded(tmp_path, device) as pipe:
        assert pipe.get_reward_score(IDS) == pytest.approx(expected, abs=_limit(device) / 10)
        assert pipe.get_reward_score(np.array(IDS[1])) == pytest.approx(expected[1:2], abs=_limit(device) / 10)


def test_internlm2s_reward_is_the_logit_that_its_head_would_give(tmp_path, capfd):
    write_checkpoint(
        tmp_path, Recipe("internlm2", hidden_size=128, intermediate_size=128, layers=1, heads=2, kv_heads=1)
    )
    with loaded(tmp_path) as pipe:
        expected = [float(pipe.get_logits(ids)[0, -1, 9]) for ids in IDS]
    for shard in tmp_path.glob("*.safetensors"):
        tensors = {name: values.clone() for name, values in load_file(shard).items()}
        if (head := tensors.pop("output.weight", None)) is not None:
            save_file(tensors | {"v_head.weight": head[9:10].clone()}, shard)
    config = json.loads((tmp_path / "config.json").read_text()) | {"architectures": ["InternLM2ForRewardModel"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with loaded(tmp_path) as pipe:
        assert pipe.get_reward_score(IDS) == pytest.approx(expected, abs=0.001)
    assert "left out" not in capfd.readouterr().err
