"""Calibration data as people keep it, and the samples that are cut from it."""

import csv
import io
import json
import os
import random
import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.checkpoints import Recipe, write_checkpoint
from support.images import blotches
from tailrace import InvalidArgumentError, OutOfMemoryError, _core
from tailrace.lite._chat_cutting import cut_chats
from tailrace.lite._documents import Document, read_documents
from tailrace.lite._samples import Sampler
from tailrace.text.prompts import EncodedPrompt, PromptEncoder
from tailrace.text.template_config import ChatTemplateConfig, choose_template
from tailrace.text.vocabulary import load_vocabulary
from tailrace.vision.reader import ImageRows

TEXTS = ['One, "two";\nthree.', "Où\test-elle?"]
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
LINES = [json.dumps(row) + "\n" for row in ROWS]


def chat(*turns, system=None):
    messages = [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(turns)]
    return [{"role": "system", "content": system}] * bool(system) + messages


def table(rows, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows([rows[0], *(row.values() for row in rows)])
    return file.getvalue()


@pytest.fixture(scope="module")
def bodies(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")

    def read(name, text):
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return [each.body for each in read_documents(folder / name)]

    return read


FILES = {
    "commas.csv": table(ROWS),
    "semicolons.csv": "sep=;\r\n" + table(ROWS, delimiter=";"),
    "titled.csv": "My export,\n\n" + table(ROWS).replace("id,text", "ID, Text ") + ",\n\n",
    "one column.csv": table([{"text": text} for text in TEXTS]),
    "tabs.tsv": table(ROWS, delimiter="\t"),
    "joined.csv": "".join("\ufeff" + table([row]) for row in ROWS),
    "excel.txt": table(ROWS, delimiter="\t").encode("utf-16"),
    "pasted.csv": f"```csv\n{table(ROWS)}```\n",
    "pasted.jsonl": f"```json\n// Mine\n{''.join(LINES)}```",
    "table.txt": table(ROWS),
    "array.txt": json.dumps(ROWS, indent=2),
    "strings.txt": json.dumps(TEXTS),
    "string lines.txt": "\n".join(map(json.dumps, TEXTS)),
    "objects.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=2),
    "joined.jsonl": "".join("\ufeff" + line for line in LINES),
    "joined closely.jsonl": "".join("\ufeff" + line.strip() for line in LINES),
    "joined arrays.json": "".join("\ufeff" + json.dumps([row], indent=1) for row in ROWS),
}


@pytest.mark.parametrize("name", FILES)
def test_every_layout_gives_the_same_texts(bodies, name):
    assert bodies(name, FILES[name]) == TEXTS


@pytest.mark.parametrize(
    "text",
    ["[1] A note.\nMore.", '"Hello," she said.\n"Yes."', "Text, image and sound\nare media.", "{{a}} b", "Text\nb"],
)
def test_prose_stays_prose(bodies, text):
    assert bodies("a.txt", text) == [text]


@given(st.lists(st.text('ab ,;"\n\t|é', max_size=9).map("x{}x".format), min_size=1), st.sampled_from(",;\t|"))
def test_what_the_csv_module_writes_is_read_back(bodies, texts, delimiter):
    assert bodies("a.csv", table([{"n": 1, "text": text} for text in texts], delimiter=delimiter)) == texts


def test_a_long_cell_and_bare_quotes(bodies):
    limit = csv.field_size_limit()
    assert bodies("a.csv", f"text\n{'a' * 2 * limit}\nb, c") == ["a" * 2 * limit, "b, c"]
    assert csv.field_size_limit() == limit
    assert bodies("a.tsv", 'id\ttext\n1\t"Hello," she said.') == ['"Hello," she said.']


def spoken(*turns):
    return [{"from": speaker, "value": text} for speaker, text in turns]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"text": "One."}, "One."),
        ({"instruction": "Add.", "input": "1, 2", "output": "3"}, chat("Add.\n1, 2", "3")),
        ({"instruction": "Add.", "input": "", "output": 0.5}, chat("Add.", "0.5")),
        ({"instruction": "c", "output": "d", "system": "s", "history": [["a", "b"]]}, chat(*"abcd", system="s")),
        ({"instruction": "a", "context": "b", "response": "c"}, chat("a\nb", "c")),
        ({"conversations": spoken(("system", "s"), ("human", "a"), ("gpt", "b"))}, chat(*"ab", system="s")),
        ({"system": "s", "conversations": spoken(("human", "a"), ("gpt", "b"))}, chat(*"ab", system="s")),
        ({"prompt": "a", "completion": "b"}, chat(*"ab")),
        ({"prompt": chat("a"), "completion": chat(*"ab")[1:]}, chat(*"ab")),
        ({"Question": "a", "Answer": "b"}, chat(*"ab")),
        ({"messages": chat(*"ab")}, chat(*"ab")),
    ],
)
def test_trainers_rows(bodies, row, expected):
    cells = {key: value if isinstance(value, str) else json.dumps(value) for key, value in row.items()}
    for name, text in {
        "a.json": json.dumps(row, indent=2),
        "a.jsonl": json.dumps(row),
        "a.csv": table([cells]),
    }.items():
        assert bodies(name, text) == [expected]


def test_images_that_a_row_lists_apart(tmp_path):
    blotches(0).save(tmp_path / "a.png")
    row = {"image": "a.png", "conversations": spoken(("human", "What?\n<image>"), ("gpt", "This."))}
    (tmp_path / "a.json").write_text(json.dumps([row]))
    [document] = read_documents(tmp_path / "a.json")
    text, image = document.body[0]["content"]
    assert (text, image["image"]) == ("What?\n<IMAGE_TOKEN>", tmp_path / "a.png")


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.json", json.dumps(ROWS, indent=2).replace('"id": 1,', '"id": 1'), "line 8 is not JSON"),
        ("a.txt", json.dumps(ROWS, indent=2).replace("},", "}"), "line 6 is not JSON"),
        ("a.jsonl", LINES[0] + LINES[1].replace("}", "") + LINES[0], "line 2 is not JSON"),
        ("a.txt", "[{'text': 'a'}]", "line 1 is not JSON"),
        ("a.json", '[{"text": "a"}, {"txet": "a"}]', "item 2: .* is no text or chat"),
        ("a.jsonl", json.dumps({"conversations": spoken(("cat", "a"))}), "line 1: a turn is from 'cat'"),
        ("a.csv", "id,review\n1,Good", "no header that names a column to read: it begins 'id,review'"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c, d', "line 4 has 3 fields, but the header has 2"),
        ("a.csv", 'id,text\n1,a\n2,"b\n3,c', "line 3 is not CSV"),
        ("a.parquet", b"PAR1\0\0", "Parquet"),
        ("a.jsonl", "version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
    ],
)
def test_a_slip_is_named_where_it_is(bodies, name, text, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        bodies(name, text)


def test_a_file_past_the_limit_is_not_read(tmp_path):
    (tmp_path / "a.txt").touch()
    os.truncate(tmp_path / "a.txt", 2**30 + 1)
    with pytest.raises(InvalidArgumentError, match="past the limit of 1,073,741,824 bytes"):
        read_documents(tmp_path / "a.txt")


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    return load_vocabulary(write_checkpoint(tmp_path_factory.mktemp("source"), Recipe(layers=1)))


def sampled(vocabulary, documents, count=8, length=256, **checks):
    encoder = PromptEncoder(vocabulary, choose_template(ChatTemplateConfig("internlm2"), "llama", vocabulary))
    documents = [each if isinstance(each, Document) else Document("a", each) for each in documents]
    samples = Sampler(vocabulary, encoder, None, **checks).samples(documents, count, length)
    assert max(map(len, samples)) <= length
    return [vocabulary.to_bytes(sample, False).decode(errors="replace") for sample in samples]


def words(seed, count):
    chance = random.Random(seed)
    return " ".join("".join(chance.choices("abcdefghij", k=5)) for _ in range(count))


RULES = words("rules", 400)
SHARING = {
    "a system message": lambda n, own: chat(own, "Yes.", system=RULES),
    "one of two": lambda n, own: chat(own, "Yes.", system=words(n % 2, 400)),
    "one that begins with a date": lambda n, own: chat(own, "Yes.", system=f"Day {n}. {RULES}"),
    "the question's opening": lambda n, own: chat(f"{RULES} {own}", "Yes."),
    "worked examples": lambda n, own: chat(RULES, words("answer", 400), own, "Yes."),
}


@pytest.mark.parametrize("shared", SHARING)
def test_chats_that_share_a_long_text_give_their_own(vocabulary, shared):
    own = [words(f"own {n}", 8) for n in range(8)]
    samples = sampled(vocabulary, [SHARING[shared](n, text) for n, text in enumerate(own)])
    assert [text in sample and "Yes." in sample for text, sample in zip(own, samples, strict=True)] == [True] * 8
    assert all("<|im_start|>system" in sample[:30] for sample in samples)


def test_chats_that_share_little_are_cut_at_their_end(vocabulary):
    chats = [chat(words(n, 100), system="Be brief.") for n in range(8)]
    whole = sampled(vocabulary, chats, length=4096)
    assert all(map(str.startswith, whole, sampled(vocabulary, chats)))


def test_a_file_that_repeats_itself(vocabulary):
    assert len(set(sampled(vocabulary, [chat(f"Question {n}") for n in range(8)] * 8))) == 8
    assert len(set(sampled(vocabulary, [f"{RULES} {words(n, 100)}" for n in range(8)], length=32))) == 8


def test_a_row_s_tools_are_in_its_sample(vocabulary):
    tools = [{"type": "function", "function": {"name": "look_up_rivers", "parameters": {}}}]
    assert "look_up_rivers" in sampled(vocabulary, [Document("a", chat("Hello"), tools)], length=4096)[0]


@pytest.mark.parametrize("documents", [["a river " * 2**19], [chat(f"{n} " * 40) for n in range(4000)]])
def test_sampling_stops_once_the_tokens_cannot_fit(vocabulary, documents):
    def check_room(tokens):
        if tokens > 10**4:
            raise OutOfMemoryError(str(tokens))

    with pytest.raises(OutOfMemoryError) as refusal:
        sampled(vocabulary, documents, 65536, 4096, check_room=check_room)
    assert int(str(refusal.value)) < 3 * 10**5


def test_images_keep_their_rows_when_shared_text_is_cut_from_before_them():
    picture, chats = _core.Picture(np.zeros((8, 8, 3), np.uint8)), []
    for own in (1000, 2000):
        chats.append(EncodedPrompt(list(range(1, 400))))
        chats[-1].add_rows(ImageRows(picture, 300), {})
        chats[-1] += range(own, own + 100)
    cut_chats(chats, 64, types.SimpleNamespace(tile_size=8, image_rows=lambda *grid: 300))
    for own, sample in zip((1000, 2000), chats, strict=True):
        assert sample == [*range(1, 17), *range(396, 400), *[0] * 300, *range(own, own + 44)]
        assert sample.pictures == [(20, picture)]
