"""Neither the shortlisted head nor the CPU's cache of packed weights changes an answer."""

import dataclasses
import shutil
import time

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.checkpoints import Recipe, write_checkpoint
from support.matching import open_engine, random_prompts
from support.requests import make_request, run

# Just large enough for both.
RECIPE = Recipe(group_size=128, vocabulary=32003, hidden_size=512, tied=True)
PROMPTS = random_prompts([70, 3, 40, 9], RECIPE.vocabulary)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), RECIPE)


def logits_of(folder, **settings):
    with open_engine(folder, **settings) as engine:
        return run(engine, make_request(PROMPTS[0], max_new_tokens=2, output_logits="generation"))[0].logits.tobytes()


@pytest.mark.parametrize("devices", [[0], [0, 0]], ids=["whole", "sharded"])
def test_tokens_are_those_of_the_whole_head(folder, devices):
    with open_engine(folder, devices=devices) as engine:
        [first] = run(engine, make_request(PROMPTS[0], max_new_tokens=1, logprobs=1000))
        likeliest = list(first.top_logprobs[0])
        hot = {"temperature": 50.0}
        for fields in [
            {},
            {"top_k": 50, **hot},
            {"top_k": 20, "bad_token_ids": likeliest[:20], **hot},
            {"presence_penalty": -2.0, "repetition_penalty": 0.01},
            {"top_k": 5, "repetition_penalty": 100.0, **hot},
            # Each of these reaches beyond any shortlist.
            hot,
            {"top_k": 2000, **hot},
            {"bad_token_ids": likeliest},
            {"logit_bias": {5: 100.0}},
        ]:
            # Logprobs take the whole head, and the two kinds of row take turns in the batch.
            requests = [
                make_request(prompt, max_new_tokens=8, seed=7, logprobs=logprobs, **fields)
                for prompt in PROMPTS[:2]
                for logprobs in (-1, 0)
            ]
            tokens = [update.token_ids for update in run(engine, *requests)]
            assert tokens[0::2] == tokens[1::2] and len(tokens[0]) == 8, fields


def test_tokens_are_those_of_the_whole_head_in_batches_of_their_own(folder, device):
    """A GPU shortlists only a batch in which no row needs the whole head."""
    with open_engine(folder, device, max_batch_size=12) as engine:
        hot = [{"top_k": 50, "temperature": 50.0}, {"top_k": 2000, "temperature": 50.0}]
        for fields in [{}, *hot, {"repetition_penalty": 3.0}, {"presence_penalty": -2.0, "repetition_penalty": 0.01}]:
            for prompts in (PROMPTS[:1], PROMPTS * 3):
                listed, whole = (
                    run(engine, *(make_request(p, max_new_tokens=4, seed=7, logprobs=n, **fields) for p in prompts))
                    for n in (-1, 0)
                )
                assert [update.token_ids for update in listed] == [update.token_ids for update in whole], fields


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    """Its head's rows are near copies of a few, as are a real one's for tokens that training never saw."""
    recipe = Recipe(group_size=128, vocabulary=16500, layers=1)
    folder = write_checkpoint(tmp_path_factory.mktemp("crowded"), recipe)
    tensors = load_file(folder / "model.safetensors")
    head = tensors["lm_head.weight"]
    tensors["lm_head.weight"] = head[torch.arange(len(head)) // 2000] + 0.02 * head
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("devices", [[0], [0, 0]], ids=["whole", "sharded"])
def test_a_crowded_head_gives_the_tokens_that_it_does_without_a_shortlist(crowded, device, devices):
    def answers(head_shortlist):
        with open_engine(crowded, device, devices=devices, head_shortlist=head_shortlist) as engine:
            return [
                [update.token_ids for update in run(engine, *(make_request(p, **fields) for p in prompts))]
                for fields in ({"max_new_tokens": 50}, {"max_new_tokens": 20, "top_k": 5, "temperature": 1.0})
                for prompts in ([[7, 8]], random_prompts([3, 9, 4], 16500))
            ]

    listed = answers(True)
    assert listed == answers(False) and len(set(listed[0][0])) > 10


def test_the_cache_follows_the_checkpoint(folder, tmp_path, monkeypatch):
    cache, model = tmp_path / "cache", shutil.copytree(folder, tmp_path / "model")
    monkeypatch.setenv("TAILRACE_CACHE_DIR", str(cache))
    first = logits_of(model)
    [file] = cache.iterdir()
    written = file.stat().st_ino, file.stat().st_size
    with file.open("rb"):  # Keeps its number from being used again.
        assert logits_of(model, num_threads=1) == first
    assert [(file.stat().st_ino, file.stat().st_size) for file in cache.iterdir()] == [written]

    with file.open("r+b") as damaged:
        damaged.write(bytes(4096))
    assert logits_of(model) == first

    # Other weights, of the same size, in the same files.
    for other in write_checkpoint(tmp_path / "other", dataclasses.replace(RECIPE, spiked=True)).iterdir():
        (model / other.name).write_bytes(other.read_bytes())
    changed = logits_of(model)
    monkeypatch.setenv("TAILRACE_CACHE_GB", "0")
    assert changed == logits_of(model) != first
    assert len(list(cache.iterdir())) == 2


def test_an_idle_engine_sleeps(folder):
    with open_engine(folder, num_threads=4) as engine:
        run(engine, make_request(PROMPTS[0], max_new_tokens=2))
        time.sleep(0.1)
        before = time.process_time()
        time.sleep(0.3)
        assert time.process_time() - before < 0.03
