"""How a reply begins and ends."""

import pytest
import tokenizers

from support.checkpoints import Recipe, write_checkpoint
from support.text_folders import edit_json, write_llama_sentencepiece, write_metaspace
from support.tool_calls import with_pattern
from tailrace import BaseChatTemplate, GenerationConfig, TurbomindEngineConfig, pipeline

INST = (
    "{{ bos_token }}{% for m in messages %}"
    "{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' else ' ' + m.content + eos_token }}{% endfor %}"
)


def write_word_pieces(folder):
    pieces = {piece: index for index, piece in enumerate(["[UNK]", "<s>", "</s>", "the", "##s"])}
    model = tokenizers.Tokenizer(tokenizers.models.WordPiece(pieces))
    model.decoder = tokenizers.decoders.WordPiece()
    model.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", bos_token="<s>", eos_token="</s>")


@pytest.fixture(scope="module", params=[write_metaspace, write_llama_sentencepiece, write_word_pieces])
def pipe(request, tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("spaced"), Recipe())
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    request.param(folder)
    edit_json(folder / "tokenizer_config.json", chat_template=INST)
    with pipeline(folder, TurbomindEngineConfig(device="cpu", num_threads=1)) as pipe:
        yield pipe


def test_only_a_new_turn_loses_the_tokenizers_space(pipe):
    ids = pipe.tokenizer.get_vocab()
    config = GenerationConfig(max_new_tokens=3, logit_bias={ids.get("▁the") or ids["the"]: 100})
    reply = pipe("hi", config)
    assert reply.text == pipe.tokenizer.decode(reply.token_ids) == "the the the"
    assert "".join(item.text for item in pipe.stream_infer("hi", config)) == "the the the"
    begun = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "It is"}]
    assert pipe(begun, config).text == pipe("hi", config, do_preprocess=False).text == " the the the"
    assert pipe("hi", GenerationConfig(response_format=with_pattern(" the"))).text == " the"


def test_without_a_template_a_reply_continues_the_text(pipe, monkeypatch):
    ids = pipe.tokenizer.get_vocab()
    monkeypatch.setattr(pipe, "chat_template", BaseChatTemplate())
    assert (
        pipe("hi", GenerationConfig(max_new_tokens=1, logit_bias={ids.get("▁the") or ids["the"]: 100})).text == " the"
    )


def test_only_allowed_ids_are_drawn(pipe):
    config = GenerationConfig(max_new_tokens=20, temperature=2, ignore_eos=True, allowed_token_ids=[3, 4])
    assert set(pipe("hi", config).token_ids) <= {3, 4}


def test_a_streams_last_item_has_no_logprobs(pipe):
    *gains, last = pipe.stream_infer("hi", GenerationConfig(max_new_tokens=2, ignore_eos=True, logprobs=1))
    assert (sum(len(gain.logprobs) for gain in gains), last.logprobs) == (2, None)
