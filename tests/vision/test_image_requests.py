"""Requests with images under batching, caching and preemption, in sessions, and beside slow downloads."""

import contextlib
import ctypes
import functools
import gc
import io
import os
import re
import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from support.checkpoints import Recipe
from support.gpus import free_bytes
from support.images import blotches, image_part, open_pipeline, saved, user
from support.matching import WORST_ROW_FACTOR, kl_limit
from support.mock_servers import serving
from support.vision_checkpoints import VisionRecipe, write_vision_checkpoint
from tailrace import ChatTemplateConfig, GenerationConfig
from tailrace._runtime.runner import Batch
from tailrace.cli import run

RECIPES = {
    "4khd": VisionRecipe("4khd", Recipe("internlm2", group_size=128), hidden_size=64, layers=1),
    "internvl": VisionRecipe("300m"),
}
# Without the system message, which this tokenizer spells byte by byte.
TEMPLATES = {
    "4khd": ChatTemplateConfig("internlm-xcomposer2", meta_instruction=""),
    "internvl": ChatTemplateConfig("internvl2-internlm2", meta_instruction=""),
}
SETTINGS = {
    "crowd": {},
    "chunked": {"max_prefill_token_num": 37},
    "cached": {"enable_prefix_caching": True, "max_batch_size": 2},
    "preempted": {"cache_max_entry_count": 16, "session_len": 1024},
}
FIRST = GenerationConfig(max_new_tokens=1, ignore_eos=True, output_logits="generation")
SHORT = GenerationConfig(max_new_tokens=3, ignore_eos=True, logprobs=2)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder_for = functools.cache(lambda name: write_vision_checkpoint(tmp_path_factory.mktemp(name), RECIPES[name]))
    return lambda name, device="cpu", **settings: open_pipeline(folder_for(name), device, TEMPLATES[name], **settings)


def stats(pipe):
    return pipe._runner.engine.stats()


@pytest.fixture(scope="module")
def run_crowd(load):
    @functools.cache
    def run(name, device, **settings):
        budget = 1 if name == "4khd" else 12
        images = [image_part(blotches(seed, (400, 300 - 100 * seed)), max_dynamic_patch=budget) for seed in range(2)]
        prompts = [[user("One?", images[0])], [user("Two?", images[1])], "Describe a river.", [user(*images)]]
        prompts.append([user("One? Or not?", images[0])])
        if "cache_max_entry_count" in settings and name == "internvl":  # Its images are shorter.
            settings |= {"cache_max_entry_count": 12, "session_len": 768}
        with load(name, device, **{"enable_prefix_caching": False} | settings) as pipe:
            # Submitted together, so that how they crowd each other does not depend on threads.
            runner = pipe._runner
            encoded = runner.encode(prompts, templated=True, variables={}, policy=pipe._image_policy)
            config = GenerationConfig(max_new_tokens=160, ignore_eos=True, output_logits="generation")
            batch = Batch(runner, runner.generations(encoded, [config] * len(prompts), stream=False, templated=True))
            responses = sorted(batch.results(), key=lambda response: response.index)
            assert [response.generate_token_len for response in responses] == [160] * len(prompts)
            assert (stats(pipe).preemptions > 0) == ("cache_max_entry_count" in settings)
            assert any(response.cached_tokens for response in responses) == ("enable_prefix_caching" in settings)
            return responses, kl_limit(runner.engine, device)

    return run


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("setting", SETTINGS)
def test_an_answer_ignores_how_it_was_scheduled(run_crowd, device, name, setting):
    run = run_crowd if device == "cpu" else run_crowd.__wrapped__  # Each kernel path has its own results.
    (alone, limit), (crowded, _) = run(name, device, max_batch_size=1), run(name, device, **SETTINGS[setting])
    for expected, found in zip(alone, crowded, strict=True):
        if device == "cpu":
            assert found.logits.numpy().tobytes() == expected.logits.numpy().tobytes()
        # On a GPU, rounding may tip a choice, after which the texts part.
        rows = int(np.cumprod(np.equal(expected.token_ids, found.token_ids)).sum()) + 1
        wanted, got = (response.logits[:rows].double().log_softmax(-1) for response in (expected, found))
        assert (wanted.exp() * (wanted - got)).sum(-1).max() < WORST_ROW_FACTOR * limit


@pytest.mark.parametrize("name", RECIPES)
def test_the_cache_keys_on_the_pixels(load, device, name):
    image = blotches(0, (336, 336))
    nearly = image.copy()
    nearly.paste("white", (0, 0, 4, 4))

    def ask(image):
        return pipe([user("What is it? " * 9, image_part(image, max_dynamic_patch=1))], FIRST)

    with load(name, device) as pipe:
        first, other, again = ask(image), ask(nearly), ask(image.copy())
    assert (first.cached_tokens, other.cached_tokens) == (0, 0)
    assert not np.array_equal(first.logits, other.logits)
    assert again.cached_tokens == (again.input_token_len - 1) // 64 * 64 > 0


@pytest.mark.parametrize("name", RECIPES)
def test_a_repeated_image_skips_the_tower(load, device, name):
    def tiles_for(text, seed):
        before = stats(pipe).tiles_encoded
        response = pipe(
            [user(text + "<IMAGE_TOKEN>", image_part(blotches(seed, (200, 100)), max_dynamic_patch=2))], FIRST
        )
        assert (response.generate_token_len, response.cached_tokens) == (1, 0)
        return stats(pipe).tiles_encoded - before

    with load(name, device) as pipe:
        assert [tiles_for("A", 0), tiles_for("B", 0), tiles_for("C", 1), tiles_for("D", 0)] == [3, 0, 3, 0]


def test_a_session_keeps_each_image_as_it_was(load, tmp_path):
    camera, pictures = tmp_path / "camera.png", [blotches(0), blotches(1)]
    with load("internvl") as pipe:
        session, turns = pipe.session(), []
        for picture in [*pictures, None]:
            camera.unlink(missing_ok=True)
            if picture:
                picture.save(camera)
            pipe.chat(("And now?", camera) if picture else "And now?", session, SHORT)
            turns.append(user("And now?", *[image_part(picture)] * bool(picture)))
            assert session.response.logprobs == pipe(turns, SHORT).logprobs
            turns.append({"role": "assistant", "content": session.response.text})
        assert session.response.cached_tokens >= 192
        assert pipe.chat(("And now?", camera), session, SHORT).response.finish_reason == "error"
        assert len(session.history) == 3


@contextlib.contextmanager
def held_download():
    """An image's URL, an event that says it was asked for, and one that lets it arrive."""
    asked, released = threading.Event(), threading.Event()

    def answer(request):
        asked.set()
        released.wait(120)
        request.reply(saved(blotches(0)))

    with serving(answer) as server, contextlib.ExitStack() as stack:
        stack.callback(released.set)
        yield server.url, asked, released


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setenv("LMDEPLOY_IMAGE_FETCH_TIMEOUT", "120")
    monkeypatch.setenv("no_proxy", "*")


@pytest.mark.usefixtures("patient")
def test_slow_downloads_hold_up_nothing_else(load):
    with load("internvl") as pipe, held_download() as (url, asked, released):
        prompts = [*[("A", url)] * 20, "A", ("A", blotches(0))]
        stream = pipe.stream_infer(prompts, SHORT, stream_response=False)
        quick = sorted((next(stream), next(stream)), key=lambda response: response.index)
        assert [response.index for response in quick] == [20, 21]
        assert asked.wait(120)
        assert pipe(("B", blotches(1)), SHORT).generate_token_len == 3
        released.set()
        assert [response.logprobs for response in stream] == [quick[1].logprobs] * 20


@pytest.mark.usefixtures("patient")
@pytest.mark.parametrize("ending", ["abort", "close"])
def test_a_prompt_can_end_while_its_image_downloads(load, ending):
    with load("internvl") as pipe, held_download() as (url, asked, released):
        session = pipe.session()

        def end():
            asked.wait(120)
            session.abort() if ending == "abort" else (pipe.close(), released.set())

        threading.Thread(target=end).start()
        response = pipe.chat(("A", url), session).response
    assert (response.finish_reason, response.error_code) == (
        ("abort", None) if ending == "abort" else ("error", "engine_unavailable")
    )


def test_the_console_attaches_images(load, tmp_path, monkeypatch, caplog):
    with load("internvl") as pipe:
        folder = pipe.model_name
    path = tmp_path / "my photo.jpg"
    blotches(0).save(path)
    lines = [
        f"/image {path}",
        "What?",
        "",
        "end",
        "What?",
        f"/image '{path}' ",
        "",
        "end",
        "What?",
        "",
        "/image absent",
    ]
    template = '{"model_name": "internvl2-internlm2", "stop_words": ["\\ufffd", "e", " "]}'
    flags = ["--device", "cpu", "--log-level", "info", "--chat-template", template]
    monkeypatch.setattr("sys.argv", ["tailrace", "chat", folder, *flags])
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
    with pytest.raises(SystemExit, match="1"):
        run()
    typed, dragged, bare, _ = map(int, re.findall(r"a prompt of (\d+) tokens", caplog.text))
    assert typed == dragged == bare + 7 * 16 + 3
    assert "absent cannot be loaded" in caplog.text


def resident_bytes():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.exclusive
def test_a_thousand_requests_leave_memory_level(load, device):
    """Keeping each request's 113 KB of tiles, or its 49 KB of rows, would show several times over."""
    generator = np.random.default_rng(0)

    def serve(count):
        for _ in range(count // 100):
            images = map(Image.fromarray, generator.integers(0, 256, (100, 20, 40, 3), np.uint8))
            responses = pipe([("What?", saved(image)) for image in images], GenerationConfig(max_new_tokens=1))
            assert {response.finish_reason for response in responses} <= {"length", "stop"}
        return resident_bytes(), free_bytes() if device == "cuda" else 0

    with load("internvl", device, cache_max_entry_count=32, session_len=256) as pipe:
        # The CPU commits its 2,048 cached tiles as they fill. A GPU's libraries load kernels as they first meet each
        # size of batch, and a large host starts more threads.
        warm_up = 2000 if device == "cuda" else 700
        (host_before, gpu_before), (host_after, gpu_after) = serve(warm_up), serve(1000)
        assert (stats(pipe).tiles_encoded, stats(pipe).pages_in_use) == (3 * (warm_up + 1000), 0)
    assert host_after - host_before < 16e6
    assert gpu_before - gpu_after < 8e6
