"""Processes that are nodes of one model, on loopback. A test file imports the fixtures that it needs."""

import contextlib
import json
import socket
import subprocess
import sys
import textwrap
import threading

import numpy as np
import pytest

from support.checkpoints import Recipe, write_checkpoint
from support.matching import open_engine, random_prompts
from support.requests import make_request, run
from support.servers import environment

# Every node runs this. On node 0 it answers each line of requests, or repeats an empty line's until one fails.
SCRIPT = textwrap.dedent("""
    import contextlib, json, pathlib, sys
    from support.requests import make_request, run
    from tailrace import TurbomindEngineConfig
    from tailrace._loading.loading import load

    def answer(requests):
        updates = run(engine, *(make_request(**fields) for fields in requests))
        return [[update.token_ids, update.logprobs, update.error_message] for update in updates]

    engine, _ = load(pathlib.Path(sys.argv[1]), TurbomindEngineConfig(**json.loads(sys.argv[2])))
    with contextlib.closing(engine):
        for line in sys.stdin:
            if line.strip():
                print("=>", json.dumps(answer(json.loads(line))), flush=True)
                continue
            print("=> null", flush=True)
            while not (error := answer([{"prompt": [5, 6], "max_new_tokens": 200}])[0][2]):
                pass
            print("=>", json.dumps([error, answer([{"prompt": [5]}])[0][2], engine.stats().fault]), flush=True)
""")
LIMITS = {"session_len": 256, "max_batch_size": 4, "cache_max_entry_count": 16}
# With a host id each, processes on one GPU pass for machines.
NCCL_ON_LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llama"), Recipe())


@pytest.fixture
def address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def nodes(address, rank, **more):
    return LIMITS | {"device": "cpu", "tp": 2, "nnodes": 2, "node_rank": rank, "dist_init_addr": address} | more


class Process:
    def __init__(self, words, log, variables):
        self._log = log
        with log.open("w") as errors:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
            self.child = subprocess.Popen(
                [sys.executable, *map(str, words)], text=True, env=environment(**variables), **pipes
            )

    @property
    def log(self):
        return self._log.read_text()

    def hear(self):
        line = next((line for line in self.child.stdout if line.startswith("=> ")), None)
        assert line, self.log
        return json.loads(line[3:])

    def ask(self, requests=None):
        print(json.dumps(requests) if requests else "", file=self.child.stdin, flush=True)
        return self.hear()

    def status(self):
        self.child.stdin.close()
        return self.child.wait()


@pytest.fixture
def launch(tmp_path, request):
    with contextlib.ExitStack() as stack:
        started = []

        def start(*words, **variables):
            process = Process(words, tmp_path / f"{len(started)}.log", variables)
            started.append(process)
            stack.enter_context(process.child)
            stack.callback(process.child.kill)
            # A hang becomes a failure. A GPU's minutes are dear, and its machine is not busy.
            lifetime = threading.Timer(45 if request.node.get_closest_marker("gpu") else 240, process.child.kill)
            lifetime.start()
            stack.callback(lifetime.cancel)
            return process

        yield start


@pytest.fixture
def node(launch, folder):
    return lambda settings, model=folder, **variables: launch("-c", SCRIPT, model, json.dumps(settings), **variables)


def assert_answers_as_one_rank(leader, folder, device):
    """A rank that drew another token than node 0's would spoil every later logprob."""
    prompts = random_prompts([3, 70, 20], Recipe.vocabulary)
    extras = [{}, {"repetition_penalty": 1.3, "top_k": 40}, {"bad_token_ids": [7, 8], "top_p": 0.9}]
    shared = {"max_new_tokens": 12, "temperature": 1.0, "logprobs": 2}
    answers = leader.ask([{"prompt": prompt} | shared | extra for prompt, extra in zip(prompts, extras, strict=True)])
    with open_engine(folder, device) as engine:
        for prompt, (tokens, logprobs, error) in zip(prompts, answers, strict=True):
            assert (error, len(tokens)) == ("", 12)
            scoring = make_request(prompt + tokens, max_new_tokens=0, prompt_logprobs=True)
            (expected,) = run(engine, scoring)
            np.testing.assert_allclose(logprobs, expected.prompt_logprobs[-12:], atol=1e-3 if device == "cpu" else 0.1)
