"""A text of any length is tokenised in bounded memory, no further than it needs to be, and to the same ids."""

import random
import subprocess
import sys
import time

import pytest

from support.checkpoints import Recipe, write_checkpoint
from support.servers import environment
from support.text_folders import KINDS, WORDS, text_folder
from tailrace import GenerationConfig, TurbomindEngineConfig, pipeline
from tailrace.text import side_by_side, windows
from tailrace.text.content import parts_of
from tailrace.text.prompts import PromptEncoder, PromptTooLongError
from tailrace.text.template_config import choose_template
from tailrace.text.vocabulary import load_vocabulary
from tailrace.text.windows import Room

LONG = ["中文", "🌊", "x", " ", "1", "the river ", "<|im_end|></s><|user|>"]


@pytest.fixture(scope="module")
def encoder(request):
    vocabulary = load_vocabulary(text_folder(request.param, request))
    return PromptEncoder(vocabulary, choose_template(None, KINDS[request.param][0], vocabulary))


@pytest.mark.parametrize("encoder", KINDS, indirect=True)
def test_windows_give_the_ids_of_the_whole_text(encoder, monkeypatch):
    chance = random.Random(1)
    words = [*WORDS, *LONG, "-", "ab", "\ufdd0"]
    texts = ["".join(chance.choice(words) * chance.choice([1, 1, 1, 2, 7, 150]) for _ in range(150)) for _ in range(3)]
    texts += [word * 3000 for word in LONG[:5]] + ["\n" + " " * 3000 + "\nab"]
    whole = [encoder.encode(texts, templated, {}) for templated in (False, True)]
    for name, value in {"_LEAST_BYTES": 2500, "_USUAL_BYTES": 2500, "_OVERLAP": 512}.items():
        monkeypatch.setattr(windows, name, value)
    for templated, wanted in zip((False, True), whole, strict=True):
        assert encoder.encode(texts, templated, {}) == wanted
        assert encoder.encode(texts[:2], templated, {}, room=Room(99, keep_last=99)) == [
            ids[-99:] for ids in wanted[:2]
        ]
        for text, ids in zip(texts[2:4], wanted[2:4], strict=True):
            assert encoder.encode([text], templated, {}, room=Room(len(ids))) == [ids]
            assert isinstance(encoder.encode([text], templated, {}, room=Room(len(ids) - 1))[0], PromptTooLongError)


@pytest.mark.parametrize("encoder", KINDS, indirect=True)
def test_parts_side_by_side_give_the_ids_of_the_whole_text(encoder):
    codec, chance, calls = encoder._vocabulary.codec, random.Random(2), []

    def encode(texts):
        calls.append(texts)
        return codec.encode([*texts, ""])[:-1]  # The codec reads each of several texts whole.

    words = [*WORDS, *LONG, " a b", " 12 345", "\n", "-", "\ufdd0"]
    for _ in range(40):
        text = "".join(chance.choice(words) * chance.choice([1, 1, 1, 2, 7, 40]) for _ in range(300))
        assert side_by_side.encode_side_by_side(encode, text, chance.randint(2, 16)) == encode([text])[0]
    prose = " ".join(chance.choices(["the", "river", "runs", "7", "miles."], k=4000))
    assert side_by_side.encode_side_by_side(encode, prose, 8) == encode([prose])[0]
    assert max(map(len, calls[-2])) < len(prose) / 6


def test_parts_that_disagree_are_not_joined():
    def encode(texts):
        """A word's id depends on how far into the text it lies."""
        return [[place % 1000 for place, _ in enumerate(text.split())] for text in texts]

    text = "word " * 3000
    assert side_by_side.encode_side_by_side(encode, text, 7) == encode([text])[0]


@pytest.mark.parametrize("encoder", ["byte-level", "llama", "glm4"], indirect=True)
@pytest.mark.parametrize("word", LONG[:4])
def test_tokenising_stops_past_the_limit(encoder, word, monkeypatch):
    codec, read = encoder._vocabulary.codec, []
    encode = codec.encode
    monkeypatch.setattr(codec, "encode", lambda texts: read.extend(map(len, texts)) or encode(texts))
    long, short = encoder.encode([word * 2_000_000, "Hi"], False, {}, room=Room(4095))
    assert "prompt is too long: at least" in str(long)
    assert sum(read) < 100_000
    assert short == encoder.encode(["Hi"], False, {})[0]


UNDER_A_CAP = """
import resource, sys
from concurrent.futures import ThreadPoolExecutor
resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
from tailrace import TurbomindEngineConfig, pipeline
pipe = pipeline(sys.argv[1], TurbomindEngineConfig(device="cpu", num_threads=1), log_level="CRITICAL")
prompts = ["中文" * 1_000_000] * 6 + ["🌊" * 2_000_000, "word " * 10_200_000]
prompts.append([{"role": "user", "type": "image", "content": "x" * 55_000_000}])
prompts.append([{"role": "user", "content": ["x" * 8_000_000] + [""] * 200_000}])
with ThreadPoolExecutor(8) as pool:
    print(*(response.error_code for response in pool.map(pipe, prompts)))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llama"), Recipe(positions=32768))


def test_huge_prompts_at_once_under_a_cap_on_memory_and_time(folder):
    variables = environment(RAYON_NUM_THREADS="2", MALLOC_ARENA_MAX="8", OPENBLAS_NUM_THREADS="1")
    done = subprocess.run([sys.executable, "-c", UNDER_A_CAP, folder], capture_output=True, text=True, env=variables)
    assert (done.returncode, done.stdout.split()) == (0, ["context_length_exceeded"] * 10), done.stderr


def test_empty_parts_do_not_each_copy_a_long_one():
    def seconds(first):
        start = time.thread_time()
        [text] = parts_of([{"type": "text", "text": text} for text in (first, *[""] * 10_000)])
        assert text == first + "\n" * 10_000
        return time.thread_time() - start

    assert seconds("x" * 2**22) < 10 * seconds("x") + 0.1


def test_a_refusal_has_the_words_that_clients_look_for(folder):
    with pipeline(folder, TurbomindEngineConfig(device="cpu", num_threads=1, session_len=64)) as pipe:
        refused = pipe("x" * 64, do_preprocess=False)
        assert pipe("x" * 63, do_preprocess=False).finish_reason != "error"
        assert pipe("x" * 64, GenerationConfig(max_new_tokens=0), do_preprocess=False).finish_reason == "length"
    assert "prompt is too long: 64 tokens > 63 maximum, as the context length of 64 " in refused.error_message
    assert refused.error_message.endswith("raise session_len (--session-len), up to 32768")
    with pipeline(folder, TurbomindEngineConfig(device="cpu", num_threads=1)) as pipe:
        assert pipe("x" * 40_000).error_message.endswith("32768 must hold the reply too; shorten it")
