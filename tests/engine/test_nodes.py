"""One model over several processes, on loopback: through their own links on the CPU, and through NCCL on a GPU."""

import contextlib
import ctypes
import os
import re
import shutil
import signal
import socket
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from support import nodes as fixtures
from support.checkpoints import Recipe, write_checkpoint
from support.gpus import needs_gpu
from support.nodes import LIMITS, NCCL_ON_LOOPBACK, assert_answers_as_one_rank, nodes
from support.saved_vision_models import QwenRecipe, write_qwen
from support.servers import wait_for
from support.tool_calls import with_pattern
from support.vision_checkpoints import VisionRecipe, write_vision_checkpoint
from tailrace import DeviceError, GenerationConfig, InvalidArgumentError, TurbomindEngineConfig, pipeline
from tailrace._loading.libraries import library_folders

address, folder, launch, node = fixtures.address, fixtures.folder, fixtures.launch, fixtures.node


def assert_all_fail(leader, cause):
    """The running request, a later one, and the engine's health."""
    for error in leader.hear():
        assert re.search(cause, error)
    assert leader.status() == 0


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu])])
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
@needs_gpu
def test_two_threads_answer_as_one_through_nccl(node, folder, tmp_path):
    if (version := nccl_version()) < (2, 30):
        pytest.skip("NCCL {}.{} allows one rank a GPU; 2.30 has NCCL_MULTI_RANK_GPU_ENABLE".format(*version))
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


def test_nodes_draw_under_the_same_masks(node, folder, address):
    pattern = with_pattern("([a-m]{3} [0-9]{2},){9}")
    configs = [GenerationConfig(response_format=form, logprobs=0, max_new_tokens=80) for form in (pattern, None)]

    def answers(settings):
        with pipeline(folder, TurbomindEngineConfig(**settings)) as pipe:
            return pipe(["A river", "The sea"], configs)

    node(nodes(address, 1))
    found, expected = answers(nodes(address, 0)), answers(LIMITS | {"device": "cpu"})
    assert re.fullmatch(pattern["regex_schema"], found[0].text)
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.logprobs == [pytest.approx(place, abs=1e-3) for place in theirs.logprobs]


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
        ({"devices": [0, 0]}, "this node's GPUs alone"),
        ({"nnodes": 1}, "nnodes is 1"),
        *(({"dist_init_addr": text}, "a free port") for text in (None, "127.0.0.1", ":1", "127.0.0.1:70000")),
    ],
)
def test_a_bad_setting_is_explained(settings, message, folder, address):
    with pytest.raises(InvalidArgumentError, match=message):
        pipeline(folder, TurbomindEngineConfig(**nodes(address, 0) | settings))
