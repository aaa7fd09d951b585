"""What travels between GPU ranks, and what a broken link does. NCCL joins processes that share the one GPU."""

import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

from support import nodes as fixtures
from support.checkpoints import Recipe, reference_model, write_checkpoint
from support.gpus import needs_gpu
from support.matching import MEAN_KL_LIMITS, Run, assert_match, divergences, generate, open_engine, random_prompts
from support.nodes import NCCL_ON_LOOPBACK, assert_answers_as_one_rank, nodes
from tailrace import InvalidArgumentError
from tailrace._loading.libraries import library_folders

address, folder, launch, node = fixtures.address, fixtures.folder, fixtures.launch, fixtures.node
pytestmark = [pytest.mark.gpu, needs_gpu]

SAVE_LOGITS = textwrap.dedent("""
    import contextlib, json, pathlib, sys, numpy
    from support.requests import make_request, run
    from tailrace import TurbomindEngineConfig
    from tailrace._loading.loading import load

    model, settings, prompt = pathlib.Path(sys.argv[1]), *map(json.loads, sys.argv[2:])
    with contextlib.closing(load(model, TurbomindEngineConfig(**settings))[0]) as engine:
        [update] = run(engine, make_request(prompt, max_new_tokens=4, output_logits="all"))
        numpy.savez(model / "run.npz", tokens=update.token_ids, logits=update.logits)
""")

# NCCL itself, but for one answer once a file exists.
FAILING_NCCL = textwrap.dedent("""
    #include <dlfcn.h>
    #include <stdlib.h>
    #include <unistd.h>

    int ncclCommGetAsyncError(void* comm, int* state) {
      int status = ((int (*)(void*, int*))dlsym(RTLD_NEXT, "ncclCommGetAsyncError"))(comm, state);
      if (access(getenv("BROKEN_LINK"), F_OK) == 0) *state = 6;
      return status;
    }
""")


def nccl(rank, **more):
    return NCCL_ON_LOOPBACK | {"NCCL_HOSTID": f"node{rank}"} | more


@pytest.mark.parametrize(("dtype", "nccl_type"), [("float16", 6), ("bfloat16", 9)])
def test_a_long_prompts_terms_travel_in_16_bits_and_still_match(dtype, nccl_type, launch, address, tmp_path):
    recipe = Recipe(dtype=dtype, spiked=True, layers=4)
    model = write_checkpoint(tmp_path / "model", recipe)
    [prompt] = random_prompts([1100], recipe.vocabulary)
    limits = {"device": "cuda", "session_len": 1280, "cache_max_entry_count": 32}
    log = tmp_path / "nccl.log"
    logged = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "COLL", "NCCL_DEBUG_FILE": str(log)}
    processes = [
        launch("-c", SAVE_LOGITS, model, json.dumps(nodes(address, rank, **limits)), prompt, **nccl(rank, **more))
        for rank, more in enumerate([logged, {}])
    ]
    assert [process.status() for process in processes] == [0, 0], processes[0].log
    assert len(re.findall(f"AllReduce.* count {1100 * recipe.hidden_size} datatype {nccl_type} ", log.read_text())) == 8

    saved, reference = np.load(model / "run.npz"), reference_model(recipe)
    runs = [Run(len(prompt), prompt + saved["tokens"][:-1].tolist(), saved["logits"])]
    assert_match(reference, runs, MEAN_KL_LIMITS[dtype])
    with open_engine(model, **limits, devices=[0, 0]) as engine:
        [in_f32] = divergences(reference, generate(engine, [prompt]))
    [packed] = divergences(reference, runs)
    print(f"{dtype}: mean KL {packed.mean():.2e}, and {in_f32.mean():.2e} with sums in f32")
    assert packed.mean() < 1.5 * in_f32.mean()


def test_three_ranks_are_batch_invariant_through_nccl(node, folder, address):
    settings = {"device": "cuda", "tp": 3, "nnodes": 3, "batch_invariant": True, "enable_prefix_caching": False}
    leader, *_ = [node(nodes(address, rank, **settings), **nccl(rank)) for rank in range(3)]
    assert_answers_as_one_rank(leader, folder, "cuda")
    requests = [
        {"prompt": prompt, "max_new_tokens": 4, "logprobs": 0}
        for prompt in random_prompts([150, 9, 70], Recipe.vocabulary)
    ]
    assert leader.ask(requests) == [leader.ask([request])[0] for request in requests]


def test_an_error_that_nccl_only_reports_when_asked_fails_every_request(node, folder, address, tmp_path):
    real = next((path for place in library_folders() if (path := Path(place, "libnccl.so.2")).exists()), None)
    if real is None:
        pytest.skip("NCCL is not installed from PyPI")
    library = tmp_path / "nvidia/nccl/lib/libnccl.so.2"
    library.parent.mkdir(parents=True)
    link = ["-Wl,--no-as-needed,-soname,libfailing.so", real, f"-Wl,-rpath,{real.parent}", "-ldl"]
    build = ["cc", "-D_GNU_SOURCE", "-shared", "-fPIC", "-o", library, "-xc", "-", "-xnone", *link]
    subprocess.run(build, input=FAILING_NCCL, text=True, check=True)
    broken = tmp_path / "broken"
    failing = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *filter(None, sys.path)]), "BROKEN_LINK": str(broken)}
    leader, _ = [
        node(nodes(address, rank, device="cuda"), **nccl(rank, **more)) for rank, more in enumerate([failing, {}])
    ]
    assert_answers_as_one_rank(leader, folder, "cuda")
    leader.ask()
    broken.touch()
    for error in leader.hear():
        assert "NCCL failed" in error


def test_ranks_that_exchange_through_the_host_give_the_same_bits(folder, monkeypatch):
    def logits():
        with open_engine(folder, "cuda", devices=[0, 0, 0]) as engine:
            return generate(engine, random_prompts([150], Recipe.vocabulary))[0].logits

    direct = logits()
    for transport in ("peer", "host"):
        monkeypatch.setenv("TAILRACE_TRANSPORT", transport)
        np.testing.assert_array_equal(logits(), direct)
    monkeypatch.setenv("TAILRACE_TRANSPORT", "pcie")
    with pytest.raises(InvalidArgumentError, match="TAILRACE_TRANSPORT is 'pcie'"):
        logits()
