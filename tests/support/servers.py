"""Real servers on loopback: in a process of their own, or on a thread where a test must reach inside."""

import contextlib
import dataclasses
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import httpx

import tailrace
from tailrace._http import listening
from tailrace.proxy import membership
from tailrace.proxy.node_file import keep_nodes
from tailrace.proxy.nodes import Nodes
from tailrace.proxy.running import Proxy
from tailrace.server.joining import Membership
from tailrace.server.running import Server, service_for
from tailrace.server.settings import ServerSettings

MODEL = "tiny"
PATIENCE_SECONDS = 90
# Each of pytest's workers has its own.
_FIRST_PORT = 10_000 + 500 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_OWN_PORTS = iter(range(_FIRST_PORT, _FIRST_PORT + 500))


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.01)
    return found


def free_port():
    """Below those that the system hands out, so that no connection or other server takes it before its use."""
    for port in _OWN_PORTS:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is free")


def events(text):
    """The JSON of each server-sent event."""
    return [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: {")]


def said(text="Hello"):
    return [{"role": "user", "content": text}]


@dataclasses.dataclass
class Served:
    port: int
    process: subprocess.Popen | None = None
    log: Path | None = None
    pipe: tailrace.Pipeline | None = None

    def __post_init__(self):
        self.url = f"http://127.0.0.1:{self.port}"
        headers = {"anthropic-version": "2023-06-01"}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=PATIENCE_SECONDS, trust_env=False)

    def post(self, path, /, **fields):
        return self.http.post(path, json={"model": MODEL} | fields)

    def answer(self, path, /, **fields):
        """The JSON of a reply that must succeed, or of each of its events."""
        response = self.post(path, **fields)
        assert response.status_code == 200, response.text
        return events(response.text) if fields.get("stream") else response.json()

    def send(self, path, /, **fields):
        """Gives the open socket, for a test to read or to drop."""
        body = json.dumps({"model": MODEL} | fields)
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=PATIENCE_SECONDS)
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nanthropic-version: 2023-06-01\r\n"
        head += f"Content-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        return connection

    def metric(self, name):
        lines = re.findall(rf"^(?:lmdeploy:)?{name}(?:\{{.*\}})? (\S+)$", self.http.get("/metrics").text, re.MULTILINE)
        assert lines, name
        return sum(map(float, lines))

    def wait_until_idle(self):
        names = ("num_api_requests_routed", "num_requests_running", "num_requests_waiting", "gpu_cache_usage_perc")
        wait_for(lambda: not any(map(self.metric, names)))

    def openai(self, key="none"):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)

    def anthropic(self, key="none"):
        import anthropic

        return anthropic.Anthropic(base_url=self.url, api_key=key, max_retries=0)


def environment(**more):
    inherited = {name: value for name, value in os.environ.items() if name != "TAILRACE_API_KEYS"}
    return inherited | {"TAILRACE_DEVICE": "cpu", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))} | more


def launched(folder, *flags, **more):
    return serving("api_server", folder, "--model-name", MODEL, *flags, **more)


@contextlib.contextmanager
def serving(*words, program="tailrace", port=0, **variables):
    command = [sys.executable, "-m", program, "serve", *words]
    with tempfile.NamedTemporaryFile("ab") as file:
        log = Path(file.name)
        process = subprocess.Popen(
            [*map(str, command), "--server-port", str(port)], stderr=file, env=environment(**variables)
        )

        def announced():
            assert process.poll() is None, log.read_text()
            return re.search(r'(?:^tailrace: |"message": ")serving .* at \S+:(\d+)["\n]', log.read_text(), re.MULTILINE)

        try:
            served = Served(int(wait_for(announced)[1]), process, log)
            with served.http:
                yield served
            assert "Traceback" not in log.read_text()
        finally:
            process.kill()
            process.wait()


@contextlib.contextmanager
def _on_a_thread(settings, make, pipe=None, before_exit=lambda: None):
    with listening.listen(settings) as listener:
        served, ready = Served(listener.getsockname()[1], pipe=pipe), threading.Event()
        server = make(ready.set)
        thread = threading.Thread(target=server.run, args=([listener.dup()],), daemon=True)
        thread.start()
        try:
            wait_for(ready.is_set)
            with served.http:
                yield served
        finally:
            before_exit()
            server.should_exit = True
            thread.join()


@contextlib.contextmanager
def threaded(folder, engine=None, **settings):
    settings = ServerSettings(**{"server_port": 0, "served_name": MODEL} | settings)
    config = tailrace.TurbomindEngineConfig(device="cpu", num_threads=1, **engine or {})
    with tailrace.pipeline(folder, config) as pipe:

        def make(ready):
            joining = Membership(settings.proxy_url, settings) if settings.proxy_url else None
            return Server(service_for(pipe, settings), settings, ready, joining)

        with _on_a_thread(settings, make, pipe, pipe.close) as served:
            yield served


@contextlib.contextmanager
def threaded_proxy(*urls, remembers=False, has_forgotten=False, **settings):
    """Before the servers at `urls`. One that `remembers` keeps its files under XDG_CACHE_HOME."""
    settings, nodes = ServerSettings(**{"server_port": 0} | settings), Nodes("min_expected_latency", 90)
    nodes.keepers.has_forgotten = has_forgotten
    if remembers:
        keep_nodes(nodes, 1)
    with _on_a_thread(settings, lambda ready: Proxy(nodes, settings, ready, membership.router)) as proxy:
        proxy.nodes = nodes
        if settings.api_keys:
            proxy.http.headers["Authorization"] = f"Bearer {settings.api_keys[0]}"
        for url in urls:
            proxy.answer("/nodes/add", url=url)
        yield proxy


def smallest_model(folder, positions=60_000):
    from support.checkpoints import Recipe, write_checkpoint

    recipe = Recipe(positions=positions, layers=1, hidden_size=64, intermediate_size=64, heads=1, kv_heads=1)
    return write_checkpoint(folder, recipe)
