"""The pipeline on real SmolLM2, against transformers."""

import pytest
import torch
import transformers

from tailrace import GenerationConfig, TurbomindEngineConfig, pipeline

QUESTION = "What is the capital of France?"
ANSWER = "The capital of France is Paris."


@pytest.fixture(scope="module")
def pipe(smollm2):
    with pipeline(smollm2, TurbomindEngineConfig(device="cpu", session_len=512)) as pipe:
        yield pipe


@pytest.fixture(scope="module")
def reference(smollm2):
    return transformers.AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32).requires_grad_(False)


def ask(pipe, **fields):
    return pipe(QUESTION, GenerationConfig(**{"max_new_tokens": 12} | fields))


def test_it_answers(smollm2, device):
    with pipeline(smollm2, TurbomindEngineConfig(device=device, session_len=512, cache_max_entry_count=64)) as pipe:
        first, second = pipe([QUESTION, "Describe a river."], GenerationConfig(max_new_tokens=10))
    assert (first.text, first.finish_reason, first.generate_token_len, first.input_token_len) == (ANSWER, "stop", 7, 37)
    assert (second.finish_reason, second.generate_token_len, second.index) == ("length", 10, 1)
    assert "river" in second.text
    assert str(first).startswith(f"text={ANSWER}\ngenerate_token_len=7\n")


def test_tokens_logits_and_logprobs_equal_those_of_transformers(pipe, reference):
    response = ask(pipe, logprobs=3, output_logits="generation", output_last_hidden_state="all")
    prompt = pipe.tokenizer.encode(pipe.chat_template.messages2prompt(QUESTION))
    expected = reference(torch.tensor([prompt + response.token_ids[:-1]]), output_hidden_states=True)
    logits = expected.logits[0, len(prompt) - 1 :]
    assert response.token_ids == logits.argmax(-1).tolist()
    torch.testing.assert_close(response.logits, logits, atol=0.5, rtol=0)
    assert torch.cosine_similarity(response.last_hidden_state, expected.hidden_states[-1][0]).min() > 0.99
    for found, row in zip(response.logprobs, logits.log_softmax(-1), strict=True):
        assert list(found.values()) == pytest.approx(row.topk(3).values.tolist(), abs=0.25)
        assert list(found.values()) == pytest.approx(row[list(found)].tolist(), abs=0.25)


def test_loss_and_logits_of_given_ids(pipe, reference):
    long, short = pipe.tokenizer.encode(ANSWER), pipe.tokenizer.encode("A river runs")
    expected = [reference(torch.tensor([ids]), labels=torch.tensor([ids])) for ids in (long, short)]
    assert pipe.get_ppl([long, short]) == pytest.approx([output.loss.item() for output in expected], abs=0.05)
    logits = pipe.get_logits([long, short])
    assert logits.shape == (2, len(long), 49152)
    torch.testing.assert_close(logits[1, : len(short)], expected[1].logits[0], atol=0.5, rtol=0)
    assert not logits[1, len(short) :].any()
    rows = reference.get_input_embeddings().weight[short[1:]]
    assert torch.equal(pipe.get_logits([short[0], 9, 9], [[rows]], [[(1, 3)]])[0], logits[1, :3])


@pytest.mark.parametrize(
    ("fields", "text", "count"),
    [
        ({"stop_words": ["nce is P"]}, "The capital of Fra", 4),
        ({"stop_words": [" France", "never"]}, "The capital of", 3),
        ({"stop_words": ["nce is P"], "include_stop_str_in_output": True}, "The capital of France is P", 6),
        ({"stop_words": ["Paris.!"]}, ANSWER, 7),
        ({"stop_token_ids": [314]}, "The capital of France", 4),
        ({"include_stop_str_in_output": True, "skip_special_tokens": False}, ANSWER + "<|im_end|>", 8),
    ],
)
def test_stops(pipe, fields, text, count):
    config = GenerationConfig(logprobs=0, output_logits="generation", **fields)
    whole = pipe(QUESTION, config)
    assert (whole.text, whole.finish_reason, whole.generate_token_len) == (text, "stop", count)
    assert len(whole.token_ids) == len(whole.logprobs) == len(whole.logits) == count
    first, *rest = pipe.stream_infer(QUESTION, config)
    for delta in rest:
        first.extend(delta)
    assert (first.text, first.token_ids, first.logprobs) == (whole.text, whole.token_ids, whole.logprobs)
    assert torch.equal(first.logits, whole.logits)


def test_the_end_can_be_put_off(pipe):
    ignoring = ask(pipe, ignore_eos=True, max_new_tokens=9)
    assert (ignoring.token_ids[7], ignoring.generate_token_len, ignoring.finish_reason) == (2, 9, "length")
    assert ask(pipe, min_new_tokens=9, max_new_tokens=9).token_ids[7] != 2


def test_bad_words(pipe, caplog):
    response = ask(pipe, bad_words=["Paris", "no such token"], max_new_tokens=7)
    assert response.text.startswith("The capital of France is")
    assert "Paris" not in response.text
    assert "'no such token' cannot be banned" in caplog.text


def test_chat_remembers(pipe):
    config = GenerationConfig(max_new_tokens=8)
    session = pipe.chat(QUESTION, gen_config=config)
    streamed = "".join(delta.text for delta in pipe.chat("And of Italy?", session, config, stream_response=True))
    assert "Rome" in streamed
    assert session.history == [(QUESTION, ANSWER), ("And of Italy?", streamed)]
    assert session.response.text == streamed
