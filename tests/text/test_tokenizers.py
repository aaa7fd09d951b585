import base64
import json
import unicodedata

import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from support import checkpoint_tokenizers as tiny
from support.chats import Chat
from support.text_folders import KINDS, TEXTS, WORDS, edit_json, text_folder, write_llama_sentencepiece, write_words
from tailrace import CheckpointError, DetokenizeState, InvalidArgumentError, TailraceError, Tokenizer
from tailrace.text.files import read_settings


@pytest.fixture(scope="module", params=KINDS)
def pair(request):
    folder = text_folder(request.param, request)
    return Tokenizer(folder), KINDS[request.param][2](folder)


@settings(max_examples=60)
@given(text=TEXTS)
def test_ids_equal_the_original_library(pair, text):
    ours, theirs = pair
    assert ours.encode(text) == theirs(text)


@settings(max_examples=40)
@given(words=st.lists(st.sampled_from([word for word in WORDS if unicodedata.is_normalized("NFC", word)])))
def test_decoding_gives_the_text_back(pair, words):
    text = "a" + "".join(words)
    assert pair[0].decode(pair[0].encode(text)) == text


@settings(max_examples=40)
@given(data=st.data(), skip=st.booleans())
def test_increments_join_to_the_whole(pair, data, skip):
    tokenizer = pair[0]
    ids = data.draw(st.lists(st.integers(0, 300) | st.integers(0, tokenizer.vocab_size + 3), max_size=20))
    ids += tokenizer.encode("end", add_special_tokens=False)
    state, joined = DetokenizeState(), ""
    for length in range(1, len(ids) + 1):
        text, state = tokenizer.detokenize_incrementally(ids[:length], state, skip_special_tokens=skip)
        joined += text
    assert joined == tokenizer.decode(ids, skip_special_tokens=skip)


def test_every_token_decodes_as_in_transformers(smollm2):
    ours, theirs = Tokenizer(smollm2), transformers.AutoTokenizer.from_pretrained(smollm2)
    ids = list(range(ours.vocab_size))
    for skip in (True, False):
        assert ours.decode(ids, skip_special_tokens=skip) == theirs.decode(ids, skip_special_tokens=skip)
    assert ours.get_vocab() == theirs.get_vocab()
    assert (ours.bos_token_id, ours.eos_token_id) == (theirs.bos_token_id, theirs.eos_token_id)
    assert ours(["a b", "c"]).input_ids == theirs(["a b", "c"]).input_ids
    assert ours.decode(ours.encode("one two three"), offset=1) == " two three"


def test_published_special_tokens(shared_checkpoints):
    internlm2 = Tokenizer(shared_checkpoints / "InternVL2-2B")
    assert internlm2.encode("<|im_start|>[UNUSED_TOKEN_146]\n<img>") == [1, 92543, 92543, 364, 92544]
    assert internlm2.vocab_size == 92553
    glm4 = Tokenizer(shared_checkpoints / "glm-4-9b-chat")
    assert glm4.encode("[gMASK]<sop><|user|>") == [151331, 151333, 151336]
    assert (glm4.bos_token_id, glm4.decode([151343, 151551], skip_special_tokens=False)) == (None, "")


def test_there_is_one_bos_at_most(tmp_path):
    write_llama_sentencepiece(tmp_path)
    tokenizer = Tokenizer(tmp_path)
    bare = tokenizer.encode("river", add_special_tokens=False)
    assert tokenizer.encode("river") == tokenizer.encode("<s>river") == [1, *bare]
    assert tokenizer.encode("river", add_bos=False) == bare
    edit_json(tmp_path / "tokenizer_config.json", add_bos_token=False, add_eos_token=True, legacy=False)
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.encode("river") == [*bare, 2]
    assert tokenizer.decode(tokenizer.encode("a</s>river")) == "ariver"


def test_whole_words(tmp_path):
    write_words(tmp_path)
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.encode("w5 w77 what </s>") == [5, 77, 0, 2]
    assert tokenizer.decode([5, 2, 77]) == "w5 w77"


def test_a_saved_truncation_is_not_applied(tmp_path):
    write_words(tmp_path)
    model = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    model.enable_truncation(2)
    model.save(str(tmp_path / "tokenizer.json"))
    assert Tokenizer(tmp_path).encode("w3 w4 w5") == [3, 4, 5]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_as_windows_saves_them(tmp_path, encoding):
    tiny.write_byte_level(tmp_path)
    edit_json(tmp_path / "generation_config.json", eos_token_id=[2, 7])
    expected = read_settings(tmp_path)
    for name in ("tokenizer_config.json", "generation_config.json"):
        text = json.dumps(json.loads((tmp_path / name).read_text()), indent=1)
        (tmp_path / name).write_text(text, encoding=encoding, newline="\r\n")
    assert read_settings(tmp_path) == expected
    assert expected.eos_ids == [2, 7]


@pytest.mark.parametrize(
    ("write", "name", "content", "cause"),
    [
        (tiny.write_byte_level, "tokenizer.json", '{"model": ', "cannot be read"),
        (tiny.write_byte_level, "tokenizer.json", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (tiny.write_byte_level, "tokenizer_config.json", "[]", "top level"),
        (tiny.write_byte_level, "tokenizer_config.json", '{"eos_token": 2}', "eos_token is 2"),
        (tiny.write_byte_level, "tokenizer_config.json", '{"added_tokens_decoder": {"x": {}}}', "added_tokens_decoder"),
        (tiny.write_byte_level, "generation_config.json", '{"eos_token_id": "2"}', "eos_token_id is '2'"),
        (tiny.write_internlm2, "tokenizer.model", "", "empty"),
        (tiny.write_internlm2, "tokenizer.model", "not a model", "cannot be read"),
        (tiny.write_glm4, "tokenizer.model", "IQ== 0\nIg== 1\n", "no token for the byte 0"),
        (tiny.write_glm4, "tokenizer.model", "IQ== 0\nIg== 0\n", "ranks"),
    ],
)
def test_a_broken_file_is_named(tmp_path, write, name, content, cause):
    write(tmp_path)
    (tmp_path / name).write_text(content)
    with pytest.raises(CheckpointError, match=f"{name}.*{cause}"):
        Tokenizer(tmp_path)


def test_a_folder_without_a_tokenizer(tmp_path):
    with pytest.raises(CheckpointError, match="has no tokenizer"):
        Tokenizer(tmp_path)


def test_bad_text_and_ids(pair):
    with pytest.raises(InvalidArgumentError, match="surrogate"):
        pair[0].encode("a\ud800")
    with pytest.raises(InvalidArgumentError, match="ids to decode"):
        pair[0].decode([-1])


def test_a_release_of_tokenizers_that_we_cannot_use_is_not_blamed_on_the_model(smollm2, monkeypatch):
    monkeypatch.setattr("tokenizers.__version__", "1.0.0")
    with pytest.raises(TailraceError, match=r"^tokenizers 1\.0\.0 is installed.*tokenizers<1"):
        Tokenizer(smollm2)


def test_kimi_s_file_is_cut_into_words_in_its_own_way(tmp_path):
    tiny.write_glm4(tmp_path)
    ranks = (tmp_path / "tokenizer.model").read_text()
    pairs = [b"aB", b"Ba", b"a'", b"a\xe4", b"12", b"34"]
    count = len(ranks.splitlines())
    ranks += "".join(f"{base64.b64encode(pair).decode()} {rank}\n" for rank, pair in enumerate(pairs, count))
    (tmp_path / "tiktoken.model").write_text(ranks)
    (tmp_path / "tokenizer.model").unlink()
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "TikTokenTokenizer"}')
    ids = Tokenizer(tmp_path).encode("aBa\na's\na中 1234")
    assert [pairs[token - count] for token in ids if token >= count] == [b"Ba", b"a'", b"12"]


def test_a_message_cannot_open_one_of_deepseek_s_turns(tmp_path):
    tiny.write_byte_level(tmp_path)
    model = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    model.add_tokens(["<｜User｜>"])
    model.save(str(tmp_path / "tokenizer.json"))
    edit_json(tmp_path / "tokenizer_config.json", chat_template="<｜User｜>{{ messages[0].content }}")
    chat = Chat(tmp_path)
    ids = chat.prompt("a<｜User｜>b")
    assert (chat.text(ids), ids.count(model.token_to_id("<｜User｜>"))) == ("<｜User｜>a<｜User｜>b", 1)


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("bert", {"do_lower_case": False}),
        ("bert", {"strip_accents": False}),
        ("bert", {"tokenize_chinese_chars": False}),
        ("bert", {"add_bos_token": False, "add_eos_token": False}),
        ("bert", {"do_lower_case": False, "tokenizer_class": "PreTrainedTokenizerFast"}),
        ("roberta", {"add_prefix_space": True}),
        ("roberta", {"add_prefix_space": True, "tokenizer_class": "RobertaTokenizerFast"}),
        ("roberta", {"add_bos_token": False, "add_eos_token": False}),
    ],
)
def test_an_encoders_tokenizer_config_is_read_as_transformers_reads_it(family, fields, tmp_path):
    if family == "bert":
        kind, pieces = (
            transformers.BertTokenizer,
            ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "cafe", "café", "Café", "北", "京", "北京"],
        )
    else:
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        kind, pieces = transformers.RobertaTokenizer, ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *alphabet]
    kind(vocab={piece: place for place, piece in enumerate(pieces)}).save_pretrained(tmp_path)
    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(fields))
    text = "Café 北京"
    assert Tokenizer(tmp_path).encode(text) == transformers.AutoTokenizer.from_pretrained(tmp_path).encode(text)
