"""Two real servers behind one address, as `serve proxy` and as `--replicas` put them there."""

import contextlib
import dataclasses
import ipaddress
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from support.checkpoints import Recipe, write_checkpoint
from support.servers import MODEL, Served, environment, launched, said, serving, wait_for

openai = pytest.importorskip("openai")

KEY = "first"
KEYS = ("--api-keys", KEY, "second")
# One reply at a time, so that a test can keep others waiting behind a stream.
FLAGS = (*KEYS, "--threads", 1, "--max-batch-size", 1, "--session-len", 32768)
ENDLESS = {"model": MODEL, "messages": said(), "max_tokens": 30000, "extra_body": {"ignore_eos": True}}
BRIEF = {"model": MODEL, "max_tokens": 4, "temperature": 0}


@dataclasses.dataclass
class Fleet:
    front: Served
    on_ray: bool

    def nodes(self, metric="num_api_requests_routed"):
        """Each node's figure, by its port."""
        lines = re.findall(
            rf'^lmdeploy:{metric}\{{.*node="\S+:(\d+)".* (\S+)$', self.front.http.get("/metrics").text, re.M
        )
        return {int(port): float(value) for port, value in lines}

    def wait_for_two(self):
        wait_for(lambda: list(self.nodes().values()) == [0, 0])


def own_processes():
    return psutil.Process().children(recursive=True)


def listeners(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return [link.laddr for link in process.net_connections() if link.status == psutil.CONN_LISTEN]
    return []


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llama"), Recipe(positions=32768))


@pytest.fixture(scope="module", params=["proxy", "ray"])
def fleet(request, folder):
    with contextlib.ExitStack() as stack:
        if request.param == "ray":
            front = stack.enter_context(launched(folder, *FLAGS, "--replicas", 2))
        else:
            front = stack.enter_context(serving("proxy", *KEYS))
            for _ in range(2):
                stack.enter_context(launched(folder, *FLAGS, "--proxy-url", front.url))
        front.http.headers["Authorization"] = f"Bearer {KEY}"
        fleet = Fleet(front, request.param == "ray")
        fleet.wait_for_two()
        yield fleet
        started = psutil.Process(front.process.pid).children(recursive=True)
        front.process.send_signal(signal.SIGTERM)
        assert front.process.wait(60) == 0
        wait_for(lambda: not any(map(listeners, started)))


def test_every_route_answers_as_on_one_server(fleet):
    front = fleet.front
    port = next(iter(fleet.nodes()))
    one = Served(port)
    one.http.headers["Authorization"] = f"Bearer {KEY}"
    expected = one.openai(KEY).chat.completions.create(**BRIEF, messages=said()).choices[0].message.content
    client = front.openai(KEY)
    assert client.chat.completions.create(**BRIEF, messages=said()).choices[0].message.content == expected != ""
    chunks = client.chat.completions.create(**BRIEF, messages=said(), stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected
    assert (
        client.responses.create(model=MODEL, input="Hello", max_output_tokens=4, temperature=0).output_text == expected
    )
    with front.anthropic(KEY).messages.stream(
        model=MODEL, max_tokens=4, messages=said(), extra_body={"temperature": 0}
    ) as stream:
        assert "".join(stream.text_stream) == expected
    for path, fields in (
        ("/generate", {"prompt": "Hello", "max_tokens": 4, "temperature": 0}),
        ("/v1/encode", {"input": "Hello"}),
        ("/v1/messages/count_tokens", {"messages": said()}),
        ("/v1/completions", {"prompt": "Hello", "top_p": 2}),
        ("/v1/chat/completions", {"messages": 3, "model": 3}),
    ):
        ours, theirs = front.post(path, **fields), one.post(path, **fields)
        assert (ours.status_code, ours.json()) == (theirs.status_code, theirs.json())
    for path in ("/", "/openapi.json", "/health", "/absent", f"/v1/models/{MODEL}", "/v1/models/other"):
        assert front.http.get(path).status_code == one.http.get(path).status_code
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [(MODEL, 32768)]
    assert [model["id"] for model in front.http.get("/anthropic/v1/models").json()["data"]] == [MODEL]
    with pytest.raises(openai.AuthenticationError):
        front.openai("wrong").models.list()


def test_conversations_return_to_their_pages_and_sessions_to_their_history(fleet):
    for number in range(8):
        messages, before = said(f"{number} " * 100), 0
        for _ in range(2):
            reply = fleet.front.openai(KEY).chat.completions.create(**BRIEF, messages=messages)
            assert reply.usage.prompt_tokens_details.cached_tokens >= before // 64 * 64
            before = reply.usage.prompt_tokens
            messages += [{"role": "assistant", "content": "Yes."}, *said("Go on.")]
        turn = {"session_id": number, "interactive_mode": True, "request_output_len": 2}
        histories = [fleet.front.answer("/v1/chat/interactive", prompt=word, **turn)["history_tokens"] for word in "AB"]
        assert histories[0] == 0 < histories[1]


def test_a_client_that_leaves_cancels_its_request(fleet):
    with fleet.front.openai(KEY).chat.completions.create(**ENDLESS, stream=True) as stream:
        next(stream)
        assert sorted(fleet.nodes().values()) == [0, 1]
    fleet.wait_for_two()
    assert sum(fleet.nodes("num_requests_failed").values()) >= 1


def test_nothing_listens_beyond_loopback(fleet):
    addresses = [address for process in own_processes() for address in listeners(process)]
    assert len(addresses) >= 3
    assert all(ipaddress.ip_address(address.ip.removeprefix("::ffff:")).is_loopback for address in addresses), addresses


def test_no_process_shows_a_key(fleet):
    for process in own_processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            assert not {KEY, "second"} & set(process.cmdline())


def test_a_killed_server_fails_only_the_streams_that_it_had_begun(fleet):
    client = fleet.front.openai(KEY)
    with client.chat.completions.create(**ENDLESS, stream=True) as stream, ThreadPoolExecutor(3) as pool:
        next(stream)
        [port] = (port for port, requests in fleet.nodes().items() if requests)
        # The same prompt takes them to the same server, where they wait.
        waiting = [
            pool.submit(client.chat.completions.create, **BRIEF, messages=said(), stream=flag) for flag in (0, 0, 1)
        ]
        wait_for(lambda: fleet.nodes()[port] == 4)
        [victim] = (process for process in own_processes() if port in [address.port for address in listeners(process)])
        victim.kill()
        with pytest.raises(openai.APIError, match="has failed; send the request again"):
            list(stream)
        first, second, streamed = (reply.result() for reply in waiting)
    text = "".join(chunk.choices[0].delta.content for chunk in streamed)
    assert first.choices[0].message.content == second.choices[0].message.content == text != ""
    assert port not in fleet.nodes()
    if fleet.on_ray:
        fleet.wait_for_two()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--replicas", 0], "replicas is 0"),
        (["--replicas", 3, "--max-replicas", 2], "set it to --replicas, 3, or more"),
        (["--replicas", 2, "--devices", "0,1"], "Ray chooses each replica's GPUs"),
        (["--replicas", 2], "config.json"),
    ],
)
def test_what_keeps_replicas_from_starting_is_said(tmp_path, flags, message):
    words = [sys.executable, "-m", "tailrace", "serve", "api_server", tmp_path, "--server-port", 0, *flags]
    result = subprocess.run(list(map(str, words)), capture_output=True, text=True, env=environment(), timeout=120)
    assert result.returncode == 1
    assert re.search(f"^tailrace: error: .*{message}", result.stderr, re.M), result.stderr
