"""One model over several processes, on loopback: through their own links on the CPU, and through NCCL on a card."""

import contextlib
import ctypes
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from support.cards import needs_card
from support.checkpoints import Recipe, write_checkpoint
from support.matching import open_engine, random_prompts
from support.requests import make_request, run
from support.saved_vision_models import QwenRecipe, write_qwen
from support.servers import environment, wait_for
from support.vision_checkpoints import VisionRecipe, write_vision_checkpoint
from tailrace import DeviceError, GenerationConfig, InvalidArgumentError, TurbomindEngineConfig, pipeline
from tailrace._libraries import library_folders

# Every node runs this. On node 0 it answers each line of requests, or repeats an empty line's until one fails.
SCRIPT = textwrap.dedent("""
    import contextlib, json, pathlib, sys
    from support.requests import make_request, run
    from tailrace import TurbomindEngineConfig
    from tailrace._loading import load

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
# With a host id each, processes on one card pass for machines.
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
            # A hang becomes a failure. A card's minutes are dear, and its machine is not busy.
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


def assert_all_fail(leader, cause):
    """The running request, a later one, and the engine's health."""
    for error in leader.hear():
        assert re.search(cause, error)
    assert leader.status() == 0


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_card])])
def test_two_processes_answer_as_one_and_either_outlives_the_other(device, victim, node, folder, address):
    leader, follower = (
        node(nodes(address, rank, device=device), NCCL_HOSTID=f"node{rank}", **NCCL_ON_LOOPBACK) for rank in (0, 1)
    )
    assert_answers_as_one_rank(leader, folder, device)
    leader.ask()
    (leader, follower)[victim].child.kill()
    # NCCL may notice first.
    cause = f"(Node {victim} has gone|NCCL)"
    if victim == 1:
        assert_all_fail(leader, cause)
    else:
        assert follower.status() == 1
        assert re.search(f"DeviceError: .*{cause}", follower.log)


def nccl_version():
    paths = [str(Path(folder, "libnccl.so.2")) for folder in library_folders()]
    for path in [*paths, "libnccl.so.2"]:
        with contextlib.suppress(OSError):
            version = ctypes.c_int()
            ctypes.CDLL(path).ncclGetVersion(ctypes.byref(version))
            return version.value // 10000, version.value // 100 % 100
    pytest.skip("NCCL is not installed")


@pytest.mark.gpu
@needs_card
def test_two_threads_answer_as_one_through_nccl(node, folder, tmp_path):
    if (version := nccl_version()) < (2, 30):
        pytest.skip("NCCL {}.{} allows one rank a card; 2.30 has NCCL_MULTI_RANK_GPU_ENABLE".format(*version))
    log = tmp_path / "nccl.log"
    variables = {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": str(log)}
    both = node(LIMITS | {"device": "cuda", "devices": [0, 0]}, **variables, **NCCL_ON_LOOPBACK)
    assert_answers_as_one_rank(both, folder, "cuda")
    assert both.status() == 0, both.log
    assert "nranks 2" in log.read_text().lower()


@pytest.mark.parametrize(
    ("victim", "deadline", "cause"),
    [
        (0, "TAILRACE_NODE_TIMEOUT", "Node 0 has been silent for 5 s"),
        (1, "TAILRACE_NODE_TIMEOUT", "Node 1 has been silent for 5 s"),
        (1, "TAILRACE_STEP_TIMEOUT", "A step did not end within 5 s"),
    ],
)
def test_a_stopped_process_is_an_error_on_the_other(victim, deadline, cause, node, address):
    leader, follower = (node(nodes(address, rank), **{deadline: "5"}) for rank in (0, 1))
    leader.ask()
    (leader, follower)[victim].child.send_signal(signal.SIGSTOP)
    if victim == 1:
        assert_all_fail(leader, cause)
        follower.child.send_signal(signal.SIGCONT)
    assert follower.status() == 1
    assert cause in follower.log


@pytest.mark.parametrize(
    ("write", "recipe"), [(write_vision_checkpoint, VisionRecipe("300m", layers=7)), (write_qwen, QwenRecipe())]
)
def test_three_nodes_of_two_ranks_describe_an_image_as_one_rank_does(node, address, tmp_path, write, recipe):
    model = write(tmp_path / "model", recipe)
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (112, 336, 3), dtype=np.uint8))

    def answer(settings):
        with pipeline(model, TurbomindEngineConfig(**settings)) as pipe:
            reply = pipe(("What is this?", image), GenerationConfig(max_new_tokens=6, ignore_eos=True, logprobs=1))
            return reply, pipe._runner.info.cache_tokens

    settings = {"nnodes": 3, "tp": 6, "devices": [0, 0], "session_len": 512}
    followers = [node(nodes(address, rank, **settings, cache_max_entry_count=14 - rank), model) for rank in (1, 2)]
    found, cache_tokens = answer(nodes(address, 0, **settings))
    expected, _ = answer(LIMITS | {"device": "cpu", "session_len": 512})
    assert cache_tokens == 12 * 64
    assert found.token_ids == expected.token_ids
    for ours, theirs in zip(found.logprobs, expected.logprobs, strict=True):
        assert ours == pytest.approx(theirs, abs=1e-3)
    assert [follower.status() for follower in followers] == [0, 0]


def test_the_serve_command_on_a_follower_leaves_its_port_alone_and_ends_with_node_0(launch, folder, address):
    settings = nodes(address, 1)
    flags = [word for name, value in settings.items() for word in (f"--{name}", value)]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        follower = launch(
            "-m", "tailrace", "serve", "api_server", folder, "--server-port", taken.getsockname()[1], *flags
        )
        with pipeline(folder, TurbomindEngineConfig(**nodes(address, 0))) as pipe:
            assert pipe("Hello", GenerationConfig(max_new_tokens=3, ignore_eos=True)).generate_token_len == 3
        assert follower.status() == 0, follower.log
    assert "node 0 has closed" in follower.log


def test_nodes_that_differ_both_say_how(node, folder, address, tmp_path):
    other = write_checkpoint(tmp_path / "other", Recipe(seed=1))
    follower = node(nodes(address, 1, session_len=128), other)
    with pytest.raises(InvalidArgumentError) as refusal:
        pipeline(folder, TurbomindEngineConfig(**nodes(address, 0)))
    assert "session_len is 128 there and 256 on node 0; the model is llama" in str(refusal.value)
    assert follower.status() == 1
    assert str(refusal.value) in follower.log


def test_only_a_node_with_the_secret_joins(node, folder, address):
    secret = "0123456789abcdef" * 2
    leader = node(nodes(address, 0), TAILRACE_NODE_SECRET=secret)
    with pytest.raises(InvalidArgumentError, match="TAILRACE_NODE_SECRET is not node 0's"):
        pipeline(folder, TurbomindEngineConfig(**nodes(address, 1)))
    node(nodes(address, 1), TAILRACE_NODE_SECRET=secret + "\n")  # As a file of secrets gives it.
    assert_answers_as_one_rank(leader, folder, "cpu")


def test_an_address_beyond_loopback_needs_a_secret(folder, address, monkeypatch):
    monkeypatch.setenv("TAILRACE_JOIN_TIMEOUT", "0.1")
    with pytest.raises(InvalidArgumentError, match="TAILRACE_NODE_SECRET is not set"):
        pipeline(folder, TurbomindEngineConfig(**nodes(address.replace("127.0.0.1", "0.0.0.0"), 0)))


def test_a_file_that_changes_on_another_node_fails_node_0(node, folder, address, tmp_path):
    weights = shutil.copytree(folder, tmp_path / "copy") / "model.safetensors"
    leader, _ = node(nodes(address, 0)), node(nodes(address, 1), weights.parent)
    leader.ask()
    os.truncate(weights, 100)
    assert_all_fail(leader, f"Node 1 failed: .*{re.escape(str(weights))}")


def test_a_node_without_room_tells_node_0(node, folder, address):
    node(nodes(address, 1, cache_max_entry_count=2))
    with pytest.raises(DeviceError, match="Node 1 failed: A session_len of 256 tokens needs"):
        pipeline(folder, TurbomindEngineConfig(**nodes(address, 0)))


def test_ctrl_c_ends_the_wait_for_a_node(node, address):
    leader = node(nodes(address, 0))
    wait_for(lambda: "waiting for the other nodes" in leader.log)
    leader.child.send_signal(signal.SIGINT)
    assert leader.status() == -signal.SIGINT
    assert "KeyboardInterrupt" in leader.log


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tp": 3}, "multiple of nnodes"),
        ({"node_rank": 2}, "numbered 0 to 1"),
        ({"devices": [0, 0]}, "this node's cards alone"),
        ({"nnodes": 1}, "nnodes is 1"),
        *(({"dist_init_addr": text}, "a free port") for text in (None, "127.0.0.1", ":1", "127.0.0.1:70000")),
    ],
)
def test_a_bad_setting_is_explained(settings, message, folder, address):
    with pytest.raises(InvalidArgumentError, match=message):
        pipeline(folder, TurbomindEngineConfig(**nodes(address, 0) | settings))
