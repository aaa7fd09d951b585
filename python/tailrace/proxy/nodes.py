"""The servers behind a proxy: which are well, and which gets a request."""

import asyncio
import collections
import contextlib
import errno
import itertools
import json
import random
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from tailrace._http import limits
from tailrace._http.errors import HttpError
from tailrace._http.upstream import Upstream
from tailrace._log import logger, notice
from tailrace.proxy.affinity import Affinity
from tailrace.proxy.sessions import Keepers

_CHECK_SECONDS = 2
_HEALTH_PATIENCE_SECONDS = 20
_UNREACHABLE = (errno.EHOSTUNREACH, errno.ENETUNREACH)
_KEPT_LATENCIES = 15
_MOST_DISMISSED = 1024
# A node is overloaded with this many times the requests of the least busy one, and this many more.
_OVERLOAD_FACTOR, _OVERLOAD_MARGIN = 1.25, 4

_numbers = itertools.count()


class Node:
    def __init__(self, url: str, models: list[str], speed: float | None = None, key: str | None = None) -> None:
        self.upstream = Upstream(url, key)
        self.url, self.models, self.speed = url, models, speed
        self.number = next(_numbers)  # A server that returns to the same address has lost its pages.
        self.unfinished = 0
        self.maker: str | None = None  # What the ids of its stored responses share.
        self.may_have_older_sessions = True  # Until it has been seen with none.
        self.latency: collections.deque[float] = collections.deque(maxlen=_KEPT_LATENCIES)
        self.failing_since: float | None = None
        self.silent_since: float | None = None
        self.is_resting = False  # It is well, but asleep or amid an update.

    def status(self) -> dict[str, Any]:
        fields = {"models": self.models, "unfinished": self.unfinished, "latency": list(self.latency)}
        return {"role": 1, **fields, "speed": self.speed, "healthy": self.failing_since is None}

    def fail(self, reason: str) -> None:
        if self.failing_since is None:
            self.failing_since = time.monotonic()
            logger.warning("%s gets no requests until it is well: %s", self.url, reason)


class Route(NamedTuple):
    """What a request's choice of node depends on."""

    model: str | None
    marks: list[bytes]
    session: tuple[str, int] | None
    maker: str | None = None  # Of the stored response or item that the request needs, if it needs one.


class Nodes:
    """Only the event loop calls this."""

    def __init__(self, strategy: str, expiry_seconds: float) -> None:
        self.by_url: dict[str, Node] = {}
        self.dismissed: dict[str, None] = {}  # Removed on purpose, so not to rejoin. The oldest is first.
        self.on_change: Callable[[], None] = lambda: None
        self._strategy, self._expiry_seconds = strategy, expiry_seconds
        self._affinity = Affinity()
        self.keepers = Keepers()
        self.closed = False
        self._left: list[Node] = []
        # Where each session_id last went, on any route, so that `cancel` finds a reply that is under way.
        self._sessions: collections.OrderedDict[tuple[str, int], str] = collections.OrderedDict()

    def add(self, node: Node) -> None:
        if earlier := self.by_url.get(node.url):
            self._left.append(earlier)
        self.by_url[node.url] = node
        self.dismissed.pop(node.url, None)
        notice(f"{node.url} joins, with {', '.join(map(repr, node.models))[:2000]}")
        self.on_change()

    def remove(self, url: str) -> None:
        """Its requests under way go on."""
        if node := self.by_url.pop(url, None):
            self._left.append(node)
            notice(f"{url} leaves")
            self.on_change()

    def dismiss(self, url: str) -> None:
        """As `remove`, and it stays out until it is added again."""
        self.dismissed.pop(url, None)
        self.dismissed[url] = None
        if len(self.dismissed) > _MOST_DISMISSED:
            del self.dismissed[next(iter(self.dismissed))]
        if url in self.by_url:
            self.remove(url)
        else:
            self.on_change()

    def in_use(self) -> list[Node]:
        """The members, and those that have left with requests under way, as every server does when it drains."""
        self._left = [node for node in self._left if node.unfinished]
        return [*self.by_url.values(), *self._left]

    def close(self) -> None:
        """Fails every request under way, and chooses no node from now on."""
        self.closed = True
        for node in self.in_use():
            node.upstream.cut()

    def serving(self, model: str | None) -> list[Node]:
        return [node for node in self.by_url.values() if model is None or model in node.models]

    def well(self) -> list[Node]:
        return [node for node in self.serving(None) if node.failing_since is None]

    def check_model_is_clear(self, route: Route) -> None:
        """A node's first model is the one that answers a request that names none."""
        if route.model is None and route.maker is None:
            names = sorted({name for node in self.by_url.values() for name in node.models[:1]})
            if len(names) > 1:
                listed = ", ".join(map(repr, names))
                raise HttpError(f"this proxy serves several models, so set model to one of them: {listed}", "model")

    def choose(self, route: Route, tried: list[Node]) -> Node | None:
        untried = [node for node in self.serving(route.model) if node not in tried]
        # One that failed a moment ago may be back, and is better than a refusal.
        nodes = [node for node in untried if node.failing_since is None and not node.is_resting] or untried
        if not nodes or self.closed:
            return None
        last = self._sessions.get(route.session) if route.session else None
        wanted = [node for node in untried if route.maker and node.maker == route.maker]
        wanted += [node for node in nodes if node.url == last]
        node = wanted[0] if wanted else self._best(nodes, route.marks)
        self._affinity.note(route.marks, node.number, {each.number for each in self.by_url.values()})
        if route.session:
            self._sessions[route.session] = node.url
            self._sessions.move_to_end(route.session)
            if len(self._sessions) > 4 * limits.SESSIONS * len(self.by_url):
                self._sessions.popitem(last=False)
        return node

    def _best(self, nodes: list[Node], marks: list[bytes]) -> Node:
        random.shuffle(nodes)
        usual = statistics.fmean([node.speed for node in nodes if node.speed] or [1])
        shares = {node.number: (node.speed or usual) / usual for node in nodes}
        if self._strategy == "random":
            return random.choices(nodes, list(shares.values()))[0]

        def load(node: Node) -> float:
            return node.unfinished / shares[node.number]

        if self._strategy == "min_observed_latency":
            return min(nodes, key=lambda node: (statistics.fmean(node.latency or [0]), load(node)))
        holders = self._affinity.holders(marks, shares)
        most = _OVERLOAD_FACTOR * min(map(load, nodes)) + _OVERLOAD_MARGIN
        return min([node for node in nodes if node.number in holders and load(node) <= most] or nodes, key=load)

    async def watch(self) -> None:
        """Runs until it is cancelled. A silent node delays the check of no other."""
        checks: dict[Node, asyncio.Task[None]] = {}
        try:
            while True:
                checks = {node: check for node, check in checks.items() if not check.done()}
                for node in self.in_use():
                    if node not in checks:
                        checks[node] = asyncio.create_task(self._check(node))
                await asyncio.sleep(_CHECK_SECONDS)
        finally:
            for check in checks.values():
                check.cancel()

    async def _check(self, node: Node) -> None:
        problem = await health_problem(node)
        if self.by_url.get(node.url) is not node:
            return
        if problem:
            node.fail(problem)
        elif node.failing_since is not None:
            node.failing_since = None
            notice(f"{node.url} is well again")
        if node.failing_since is not None and time.monotonic() - node.failing_since > self._expiry_seconds:
            self.remove(node.url)


def _says_it_rests(health: bytes) -> bool:
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        return json.loads(health)["status"] in ("sleeping", "updating")
    return False


async def health_problem(node: Node) -> str:
    """Also ends the requests of a machine that has gone silent, which nothing else would."""
    asked, is_silent = time.monotonic(), False
    try:
        status, body = await node.upstream.fetch("GET", b"/health", [], _HEALTH_PATIENCE_SECONDS)
        node.is_resting = _says_it_rests(body)
        problem = "" if status == 200 else f"/health gives {status}"
    except OSError as error:
        problem = str(error) or type(error).__name__
        # A refusal is an answer. A node gives it while it drains, and its last requests may still finish.
        is_slow = time.monotonic() - asked > _CHECK_SECONDS and not isinstance(error, ConnectionRefusedError)
        is_silent = is_slow or error.errno in _UNREACHABLE
    if not is_silent:
        node.silent_since = None
        return problem
    if node.silent_since is None:
        node.silent_since = asked
    if time.monotonic() + _CHECK_SECONDS > node.silent_since + _HEALTH_PATIENCE_SECONDS:
        node.upstream.cut()
    return problem
