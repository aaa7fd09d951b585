"""`--replicas`: Ray Serve keeps the servers running, and this process is the proxy before them."""

import asyncio
import contextlib
import dataclasses
import functools
import itertools
import logging
import os
import secrets
import socket
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from tailrace._core import InvalidArgumentError, TailraceError
from tailrace._engine_config import TurbomindEngineConfig
from tailrace._http import listening
from tailrace._log import announce_address, is_json, logger, notice
from tailrace._options import TEXT, Options, integer, option
from tailrace._pipeline import Pipeline
from tailrace.proxy.nodes import Node, Nodes
from tailrace.proxy.running import Proxy
from tailrace.server.loading import LoadingServer
from tailrace.server.preparer import check_settings
from tailrace.server.settings import ServerSettings

if TYPE_CHECKING:
    from ray.util.queue import Queue

_MOST_REPLICAS = 1024
_EXPIRY_SECONDS = 60
_HEALTH_SECONDS = 2
_POLLS_A_NOTICE = 30
_FORGETS_CHANGES = (
    "a replica that Ray restarts would serve the model as it first was. Start servers with --proxy-url, and call each"
)
Opener = Callable[[TurbomindEngineConfig], Pipeline]


@dataclasses.dataclass(kw_only=True)
class ReplicaSettings(Options):
    replicas: int = option(1, integer(1, _MOST_REPLICAS))
    max_replicas: int | None = option(None, integer(1, _MOST_REPLICAS))
    requests_per_replica: int | None = option(None, integer(1))
    ray_address: str | None = option(None, TEXT)

    def most(self) -> int:
        return self.max_replicas or self.replicas


def check(wanted: ReplicaSettings, config: TurbomindEngineConfig, settings: ServerSettings) -> None:
    if wanted.most() < wanted.replicas:
        raise InvalidArgumentError(
            f"--max-replicas is {wanted.most()}; set it to --replicas, {wanted.replicas}, or more"
        )
    if wanted.requests_per_replica and wanted.most() == wanted.replicas:
        raise InvalidArgumentError("--requests-per-replica steers autoscaling; add a --max-replicas above --replicas")
    for flag, is_set, reason in (
        ("--devices", config.devices, "Ray chooses each replica's GPUs; CUDA_VISIBLE_DEVICES limits its choice"),
        ("--nnodes", config.nnodes > 1, "a replica stays on one machine"),
        ("--proxy-url", settings.proxy_url, "POST this server's address to that proxy's /nodes/add instead"),
        ("--allow-terminate-by-client", settings.allow_terminate_by_client, "Ray would start the replica again"),
        ("--enable-abort-handling", settings.enable_abort_handling, "close a request's connection to end it"),
        ("--enable-training-routes", settings.enable_training_routes, _FORGETS_CHANGES),
        ("--enable-adapter-routes", settings.enable_adapter_routes, _FORGETS_CHANGES),
    ):
        if is_set:
            raise InvalidArgumentError(f"{flag} does not go with --replicas or --dp: {reason}")
    check_settings(settings)
    if settings.ssl:
        listening.tls_files()


@contextlib.contextmanager
def _ray(address: str | None) -> Iterator[None]:
    if address is None:
        # Ray reads these as it is imported. The first keeps all its sockets on loopback.
        os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
        os.environ.setdefault("RAY_worker_niceness", "0")
    if is_json():  # Ray relays the replicas' lines, and would add to them and merge them.
        os.environ |= {"RAY_DISABLE_WORKER_LOG_PREFIX": "1", "RAY_DEDUP_LOGS": "0"}
    try:
        import ray
        from ray import serve
    except ImportError as error:
        raise TailraceError(f"--replicas needs Ray Serve ({error}); install Tailrace with the extra `ray`") from None
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)  # It resets levels.
    # No tensor passes through Ray, so its store can be the smallest.
    local: dict[str, Any] = {"address": "local", "include_dashboard": False, "object_store_memory": 80 << 20}
    try:
        ray.init(**{"address": address} if address else local, logging_level=logging.ERROR)
    except (ConnectionError, ValueError) as error:
        raise TailraceError(f"Ray did not start: {error}. Check --ray-address, or leave it out") from None
    try:
        serve.start(proxy_location="Disabled", logging_config={"log_level": "WARNING"})
        yield
    finally:
        ray.shutdown()


def _share(wanted: ReplicaSettings, config: TurbomindEngineConfig) -> tuple[TurbomindEngineConfig, dict[str, float]]:
    """Each replica's config, and what Ray must set aside for it."""
    import ray

    machines = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus = [int(machine.get("GPU", 0)) for machine in machines]
    device = os.environ.get("TAILRACE_DEVICE", "auto") if config.device == "auto" else config.device
    if device == "cuda" or (device != "cpu" and any(gpus)):
        room, fix = sum(count // config.tp for count in gpus), f"{sum(gpus)} GPUs at --tp {config.tp}"
        config, needs = dataclasses.replace(config, device="cuda"), {"num_gpus": config.tp, "num_cpus": 0.0}
    else:
        cores = [int(machine.get("CPU", 0)) for machine in machines]
        each = config.num_threads or max(1, min(sum(cores) // wanted.most(), max(cores)))
        room, fix = sum(count // each for count in cores), f"{sum(cores)} cores at --threads {each}"
        config, needs = dataclasses.replace(config, device="cpu", num_threads=each), {"num_cpus": each}
    # A cluster may grow, and this machine cannot.
    if room < wanted.most() and wanted.ray_address is None:
        raise InvalidArgumentError(f"{wanted.most()} replicas do not fit this machine, whose {fix} hold {room}")
    return config, needs


def _deployment(wanted: ReplicaSettings, needs: dict[str, float], settings: ServerSettings) -> Any:
    from ray import serve

    from tailrace.proxy.replica import Replica, scale_by_requests

    count: dict[str, Any] = {"num_replicas": wanted.replicas}
    if wanted.most() > wanted.replicas:
        target = wanted.requests_per_replica or (64 if "num_gpus" in needs else 4)
        scaling = {"min_replicas": wanted.replicas, "max_replicas": wanted.most(), "target_ongoing_requests": target}
        scaling |= {"look_back_period_s": 15, "upscale_delay_s": 5}
        count = {"autoscaling_config": {**scaling, "policy": {"policy_function": scale_by_requests}}}
    return serve.deployment(
        Replica,
        ray_actor_options=needs,
        health_check_period_s=_HEALTH_SECONDS,
        graceful_shutdown_wait_loop_s=0,
        graceful_shutdown_timeout_s=settings.drain_seconds + 10,
        logging_config={"log_level": "WARNING"},
        **count,
    )


class _Arrivals:
    """Makes a node of each replica that reports for work."""

    def __init__(self, queue: "Queue", nodes: Nodes, adapters: list[str], key: str | None = None) -> None:
        self._queue, self._nodes, self._adapters, self._key = queue, nodes, adapters, key

    def _admit(self, arrival: tuple[str, list[str]] | TailraceError) -> None:
        if isinstance(arrival, TailraceError):
            raise arrival
        if arrival[0] not in self._nodes.by_url:  # Each reports again from time to time.
            self._nodes.add(Node(arrival[0], [*arrival[1], *self._adapters], key=self._key))

    def wait_for_first(self, count: int, application: str, loading: LoadingServer) -> None:
        from ray import serve
        from ray.util.queue import Empty

        for poll in itertools.count(1):
            loading.stage = f"{len(self._nodes.by_url)} of {count} replicas have started"
            with contextlib.suppress(Empty):
                self._admit(self._queue.get(timeout=1))
            if len(self._nodes.by_url) >= count:
                return
            status = serve.status().applications[application]
            detail = " ".join(deployment.message for deployment in status.deployments.values()) or status.message
            if status.status == "DEPLOY_FAILED" and self._queue.empty():
                raise TailraceError(f"Ray could not start a replica; each machine needs Tailrace. {detail}")
            if poll % _POLLS_A_NOTICE == 0:
                notice(f"{len(self._nodes.by_url)} of {count} replicas have started. {detail}")

    async def admit_the_rest(self) -> None:
        while True:
            try:
                self._admit(await self._queue.get_async())
            except TailraceError as error:
                logger.error("a replica could not start, and Ray will try again: %s", error)
            except Exception as error:  # Ray restarts the queue's actor, but fails the call that was waiting on it.
                logger.warning("new replicas cannot be heard from just now: %s", error)
                await asyncio.sleep(_HEALTH_SECONDS)


def replica_settings(settings: ServerSettings) -> ServerSettings:
    """On a cluster a replica's port is open to the network, so it always has a key, if only one that the proxy made."""
    front: dict[str, Any] = dict.fromkeys(("allowed_hosts", "allow_origins", "allow_methods", "allow_headers"))
    keys = settings.api_keys or [secrets.token_urlsafe(32)]
    return dataclasses.replace(settings, ssl=False, allow_credentials=False, api_keys=keys, **front)


def run(
    listener: socket.socket,
    settings: ServerSettings,
    wanted: ReplicaSettings,
    config: TurbomindEngineConfig,
    opener: Opener,
    loading: LoadingServer,
) -> None:
    """Returns once a signal has drained the proxy, and the replicas have stopped."""
    listening.allow_many_connections()
    with _ray(wanted.ray_address):
        from ray import serve
        from ray.util.queue import Queue

        config, needs = _share(wanted, config)
        queue, nodes = (
            Queue(actor_options={"num_cpus": 0, "max_restarts": -1}),
            Nodes("min_expected_latency", _EXPIRY_SECONDS),
        )
        inner = replica_settings(settings)
        own_key = inner.api_keys[0] if inner.api_keys and not settings.api_keys else None
        arrivals = _Arrivals(queue, nodes, list(config.adapters or ()), own_key)
        name = f"tailrace-{socket.gethostname()}-{listener.getsockname()[1]}"
        application = _deployment(wanted, needs, settings).bind(functools.partial(opener, config), inner, queue)

        def announce() -> None:
            listening.tell_who_can_connect(settings)
            announce_address(settings.served_names()[0], listening.url_of(listener, settings))

        try:
            serve.run_many([serve.RunTarget(application, name, None)], wait_for_applications_running=False)
            arrivals.wait_for_first(wanted.replicas, name, loading)
            loading.hand_over()
            Proxy(nodes, settings, announce, chore=arrivals.admit_the_rest).run([listener])
        finally:
            serve.delete(name)
