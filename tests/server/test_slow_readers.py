"""A peer that reads or writes slowly, or not at all, holds no turn, and only so much memory for so long."""

import asyncio
import contextlib
import http.client
import json
import socket
import types

import pytest

from support import mock_servers
from support.servers import MODEL, PATIENCE_SECONDS, events, said, smallest_model, threaded, threaded_proxy, wait_for
from tailrace._http import limits, outlet
from tailrace._http.outlet import Backlog, Outlet
from tailrace._http.upstream import Upstream
from tailrace._runtime.generation import Generation

CHAT = "/v1/chat/completions"
LONG = {"messages": said(), "stream": True, "ignore_eos": True}
WORD = "x" * 2**14


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with threaded(smallest_model(tmp_path_factory.mktemp("model"), 30_000), max_concurrent_requests=1) as served:
        yield served


@pytest.fixture(scope="module")
def proxy(server):
    with threaded_proxy(server.url) as served:
        yield served


@pytest.fixture(params=["server", "proxy"])
def either(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def long_words(monkeypatch):
    """So that a few tokens fill the sockets."""
    advance = Generation.advance

    def padded(*arguments):
        responses = advance(*arguments)
        for response in responses:
            response.text = WORD * len(response.token_ids)
        return responses

    monkeypatch.setattr(Generation, "advance", padded)


def test_a_stream_that_is_not_read_gives_up_its_turn_and_can_be_read_later(either, long_words):
    with either.send(CHAT, **LONG, max_tokens=500) as unread:
        unread.recv(1, socket.MSG_PEEK)
        either.answer(CHAT, messages=said(), max_tokens=1)
        response = http.client.HTTPResponse(unread)
        response.begin()
        chunks = events(response.read().decode())
    assert sum(len(chunk["choices"][0]["delta"].get("content") or "") for chunk in chunks) == 500 * len(WORD)


@pytest.fixture(params=["deadline", "cap"])
def tight_limit(request, monkeypatch):
    if request.param == "cap":
        monkeypatch.setattr(outlet, "ALL_UNREAD_BYTES", 2**17)
    else:
        monkeypatch.setattr(outlet, "limits", types.SimpleNamespace(SILENCE_SECONDS=0.05))


def test_a_stream_that_is_not_read_is_cut_off(server, long_words, tight_limit, caplog):
    with server.send(CHAT, **LONG, max_tokens=500) as unread:
        wait_for(lambda: f":{unread.getsockname()[1]} is cut off" in caplog.text)
        server.answer(CHAT, messages=said(), max_tokens=1)
        assert b"[DONE]" not in unread.makefile("rb").read()


def test_a_proxy_cuts_off_such_a_reader_and_cancels_its_request(tight_limit):
    ended = []

    def stream(request):
        if request.command == "GET":
            return request.reply(json.dumps({"data": [{"id": MODEL}]}).encode())
        request.reply(Content_Length=2**28, Content_Type="text/event-stream")
        with pytest.raises(OSError):
            for _ in range(2**18):
                request.wfile.write(b"data: " + b"0" * 1016 + b"\n\n")
        return ended.append(True)

    with mock_servers.serving(stream) as node, threaded_proxy(node.url) as proxy, proxy.send(CHAT):
        wait_for(lambda: ended)


class Pipe:
    """A transport whose reader takes what the test says, and a clock that the test turns."""

    def __init__(self, backlog, monkeypatch):
        self.got, self.room, self.state, self.timers = b"", 0, "open", []
        loop = types.SimpleNamespace(call_later=self._call_later, call_soon=lambda callback: callback())
        monkeypatch.setattr(outlet, "asyncio", types.SimpleNamespace(get_running_loop=lambda: loop))
        self.outlet = Outlet(self, backlog)
        self.outlet.pause()

    def _call_later(self, seconds, callback):
        assert seconds == limits.SILENCE_SECONDS
        self.timers.append(callback)
        return types.SimpleNamespace(cancel=self.timers.clear)

    def read_for_a_deadline(self, size):
        self.room += size
        if self.room > 0:
            self.outlet.resume()
        if self.timers and self.state == "open":
            self.timers.pop()()

    def write(self, data):
        self.got += data
        self.room -= len(data)
        if self.room <= 0:
            self.outlet.pause()

    def is_closing(self):
        return self.state != "open"

    def close(self):
        self.state = "closed"

    def abort(self):
        self.state = "cut"

    def get_extra_info(self, name):
        return None


@pytest.mark.parametrize(("pace", "fate"), [(0, "cut"), (100, "cut"), (outlet.LEAST_BYTES, "closed")])
def test_a_trickle_is_no_better_than_silence_and_a_steady_reader_gets_all(monkeypatch, pace, fate):
    backlog, reply = Backlog(), bytes(range(251)) * 4000
    pipe = Pipe(backlog, monkeypatch)
    pipe.outlet.write(reply[:1000])
    pipe.outlet.write(reply[1000:])
    pipe.outlet.close()
    for _ in range(2 if fate == "cut" else 16):
        pipe.read_for_a_deadline(pace)
    assert (pipe.state, pipe.got == reply, backlog.size) == (fate, fate == "closed", 0)


def test_past_the_cap_the_reader_that_has_been_behind_for_longest_goes(monkeypatch):
    monkeypatch.setattr(outlet, "ALL_UNREAD_BYTES", 1000)
    backlog = Backlog()
    pipes = [Pipe(backlog, monkeypatch) for _ in range(3)]
    for pipe, size in zip(pipes, (300, 300, 600), strict=True):
        pipe.outlet.write(b"x" * size)
    assert ([pipe.state for pipe in pipes], backlog.size) == (["cut", "open", "open"], 900)


def test_a_body_that_trickles_is_refused(server, monkeypatch):
    monkeypatch.setattr(limits, "SILENCE_SECONDS", 0.3)
    with socket.create_connection(("127.0.0.1", server.port), timeout=0.02) as connection:
        connection.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 500\r\n\r\n".encode())
        answer = b""
        while not answer:
            connection.sendall(b" ")
            with contextlib.suppress(TimeoutError):
                answer = connection.recv(12)
    assert answer == b"HTTP/1.1 408"


def test_requests_pipelined_behind_a_stream_neither_pile_up_nor_keep_it_running(server, caplog):
    body = json.dumps({"model": MODEL} | LONG)
    with socket.create_connection(("127.0.0.1", server.port), timeout=PATIENCE_SECONDS) as connection:
        connection.sendall(f"POST {CHAT} HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        connection.recv(1)
        connection.sendall(b"GET /health HTTP/1.1\r\n\r\n" * 1000)
        wait_for(lambda: f"POST {CHAT} 499" in caplog.text)
    server.wait_until_idle()
    assert "Traceback" not in caplog.text


def test_a_proxy_gives_up_on_a_node_that_does_not_read(monkeypatch):
    async def send(url):
        return await Upstream(url).fetch("POST", b"/", [], PATIENCE_SECONDS, b"x" * 2**25)

    with mock_servers.serving(lambda request: request.reply(b"%d" % len(request.body))) as node:
        assert asyncio.run(send(node.url)).body == b"%d" % 2**25
    monkeypatch.setattr(limits, "SILENCE_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as deaf, pytest.raises(ConnectionError, match="closed"):
        asyncio.run(send(f"http://127.0.0.1:{deaf.getsockname()[1]}"))
