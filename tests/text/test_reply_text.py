"""Detokenising and stop strings, against a plain search of the whole text."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import checkpoint_tokenizers as tiny
from support.chats import joined
from tailrace.text.reasoning import Reasoning
from tailrace.text.reply import ReplyText
from tailrace.text.reply_parser import ReplyParser
from tailrace.text.vocabulary import load_vocabulary

PARTS = st.sampled_from(["the", " the", " is", "t", "h", "e", " ", "é", "🌊", "\n"])
STOPS = st.lists(st.lists(PARTS, min_size=1, max_size=3).map("".join), max_size=3)


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    folder = tmp_path_factory.mktemp("glm4")
    tiny.write_glm4(folder)
    return load_vocabulary(folder)


def feed(reply, ids, sizes):
    deltas = []
    for size in [*sizes, len(ids)]:
        group, ids = ids[:size], ids[size:]
        deltas.append(reply.add(group, last=not ids))
        if reply.stopped or not ids:
            break
    return deltas


@settings(max_examples=400)
@given(parts=st.lists(PARTS, max_size=12), stops=STOPS, include=st.booleans(), sizes=st.lists(st.integers(0, 3)))
def test_the_reply_ends_at_the_first_stop_string_however_tokens_arrive(vocabulary, parts, stops, include, sizes):
    text = "".join(parts)
    ids = vocabulary.encode([text])[0]
    ends = ((end, end - len(stop)) for end in range(len(text) + 1) for stop in stops if text[:end].endswith(stop))
    first = min(ends, default=None)
    expected = text if first is None else text[: first[0] if include else first[1]]

    reply = ReplyText(vocabulary, stop_strings=stops, include_stop=include)
    assert "".join(feed(reply, ids, sizes)) == expected
    assert bool(reply.stopped) == (first is not None)
    fewest = next(n for n in range(len(ids) + 1) if len(vocabulary.to_bytes(ids[:n], True)) >= len(expected.encode()))
    assert reply.token_count == fewest


@settings(max_examples=200)
@given(
    parts=st.lists(PARTS | st.sampled_from(["<think>", "</think>", "<", "</th"]), max_size=10),
    stops=STOPS | st.sampled_from([["<"], ["think"], [">\n"]]),
    begun=st.booleans(),
    sizes=st.lists(st.integers(0, 3)),
)
def test_stop_strings_bound_only_the_answer(vocabulary, parts, stops, begun, sizes):
    def sorted_out(text):
        return joined(ReplyParser(Reasoning(begun=begun)).feed(text, "stop"))

    text = "".join(parts)
    reasoning, answer, _ = sorted_out(text)
    bounded = ReplyText(vocabulary, stop_strings=stops).add(vocabulary.encode([answer])[0], last=True)
    reply = ReplyText(vocabulary, stop_strings=stops, reasoning=Reasoning(begun=begun))
    assert sorted_out("".join(feed(reply, vocabulary.encode([text])[0], sizes))) == (reasoning, bounded, [])


@given(data=st.binary(max_size=12), sizes=st.lists(st.integers(0, 3)), stops=st.sampled_from([[], ["\U0010ffff" * 4]]))
def test_any_bytes_give_valid_text(vocabulary, data, sizes, stops):
    reply = ReplyText(vocabulary, stop_strings=stops)
    assert "".join(feed(reply, list(data), sizes)) == data.decode(errors="replace")
    assert reply.token_count == len(data)


def test_only_what_may_become_a_stop_string_is_held(vocabulary):
    reply = ReplyText(vocabulary, stop_strings=["abc"])
    assert [reply.add([byte], last=False) for byte in b"xaabd"] == ["x", "", "a", "", "abd"]


def test_no_stop_string_ends_a_reply_before_its_minimum(vocabulary):
    reply = ReplyText(vocabulary, stop_strings=["."], min_tokens=2)
    assert reply.add(list(b"a.b.c"), last=True) == "a.b"


def test_the_templates_opening_is_dropped_once(vocabulary):
    assert feed(ReplyText(vocabulary, opening="\n"), list(b"\n\na\n"), [1, 1]) == ["", "\n", "a\n"]
