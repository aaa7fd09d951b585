"""Prometheus metrics under LMDeploy's names. Only the event loop touches them, so they are plain numbers."""

import bisect
import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from tailrace import _core
from tailrace.server.log_stream import dropped_lines

_TOKENS = [digit * 10**power for power in range(7) for digit in (1, 2, 5)]
_SECONDS = [float(f"{digits}e{power}") for power in range(-3, 4) for digits in (1, 1.5, 2.5, 4, 6)]
_SHARES = [tenths / 10 for tenths in range(11)]
_Kind = type[GaugeMetricFamily] | type[CounterMetricFamily]
_REASONS = ("stop", "length", "abort", "error")


class Histogram:
    def __init__(self, meaning: str, bounds: Sequence[float]) -> None:
        self.meaning = meaning
        self.sum = 0.0
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)

    def observe(self, value: float, times: int = 1) -> None:
        self._counts[bisect.bisect_left(self._bounds, value)] += times
        self.sum += value * times

    def buckets(self) -> list[tuple[str, float]]:
        names = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        return list(zip(names, itertools.accumulate(self._counts), strict=True))


def dropped_log_lines(labels: dict[str, str]) -> Metric:
    meaning = "Lines of the log that were dropped, as nothing was reading it"
    family = CounterMetricFamily("lmdeploy:log_lines_dropped_total", meaning, labels=list(labels))
    family.add_metric(list(labels.values()), dropped_lines())
    return family


class AdapterMetrics:
    """Counted as each reply ends, so that a token costs nothing more."""

    def __init__(self) -> None:
        self.finished = dict.fromkeys(_REASONS, 0)
        self.prompt_tokens = self.generation_tokens = 0
        self.time_to_first_token_seconds = Histogram("From arrival to the first token, by adapter", _SECONDS)
        self.e2e_request_latency_seconds = Histogram("From arrival to the last token, by adapter", _SECONDS)


class Metrics:
    """A "request" here is one reply: a choice, or a prompt of a list. Each histogram is exported by its name here."""

    def __init__(
        self,
        model_name: str,
        engine: _core.Engine | _core.PoolingEngine,
        backend_config: dict[str, str],
        adapters: Iterable[str],
    ) -> None:
        self._labels = {"model_name": model_name, "engine": "0"}
        self._engine = engine
        self._backend_config = backend_config
        self.finished = collections.Counter(dict.fromkeys(_REASONS, 0))
        self.adapters: dict[str, AdapterMetrics] = {}  # The first is the model itself.
        self.keep_adapters(adapters)
        self.prompt_tokens = self.generation_tokens = self.cached_tokens = 0
        self.routed = self.held_back = 0
        self.request_prompt_tokens = Histogram("Tokens in a prompt", _TOKENS)
        self.request_generation_tokens = Histogram("Tokens in a reply", _TOKENS)
        self.request_cached_tokens = Histogram("A prompt's tokens found in the prefix cache", _TOKENS)
        self.request_cache_hit_ratio = Histogram("The share of a prompt found in the prefix cache", _SHARES)
        self.iteration_tokens_total = Histogram("Tokens computed in a step", _TOKENS)
        self.time_to_first_token_seconds = Histogram("From arrival to the first token", _SECONDS)
        self.time_per_output_token_seconds = Histogram("A reply's mean time between tokens", _SECONDS)
        self.iter_token_latency = Histogram("Seconds between two tokens of a reply", _SECONDS)
        self.e2e_request_latency_seconds = Histogram("From arrival to the last token", _SECONDS)
        self.request_queue_time_seconds = Histogram("From arrival to the request's first step", _SECONDS)
        self.request_inference_time_seconds = Histogram("From the first step to the last token", _SECONDS)
        self.request_prefill_time_seconds = Histogram("From the first step to the first token", _SECONDS)
        self.request_decode_time_seconds = Histogram("From the first token to the last", _SECONDS)

    def keep_adapters(self, names: Iterable[str]) -> None:
        """An unloaded adapter's series end, so that a trainer's many names do not pile up."""
        self.adapters = {name: self.adapters.get(name) or AdapterMetrics() for name in ("", *names)}

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats()
        names, values = list(self._labels), list(self._labels.values())
        succeeded = self.finished["stop"] + self.finished["length"]
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        yield from self._single_values(
            "lmdeploy:",
            (gauge, "num_requests_succeeded", "Replies that ran to their end", succeeded),
            (gauge, "num_requests_failed", "Replies that failed or were abandoned", self.finished.total() - succeeded),
            (gauge, "num_requests_running", "Replies in the engine's batch", stats.running),
            (gauge, "num_requests_waiting", "Replies in the engine's queue", stats.waiting),
            (gauge, "num_api_requests_routed", "HTTP requests being answered", self.routed),
            (gauge, "num_api_requests_waiting", "HTTP requests held by --max-concurrent-requests", self.held_back),
            (gauge, "gpu_cache_usage_perc", "The KV cache's share in use", stats.pages_in_use / max(stats.pages, 1)),
            (
                gauge,
                "prefix_cache_hit_rate",
                "Cached over prompt tokens",
                self.cached_tokens / (self.prompt_tokens or 1),
            ),
            (counter, "prompt_tokens_total", "Tokens read", self.prompt_tokens),
            (counter, "generation_tokens_total", "Tokens written", self.generation_tokens),
            (counter, "cached_tokens_total", "Prompt tokens found in the prefix cache", self.cached_tokens),
        )
        ended = counter("lmdeploy:request_success_total", "Replies ended", labels=[*names, "finished_reason"])
        for reason, count in self.finished.items():
            ended.add_metric([*values, reason], count)
        yield ended
        yield dropped_log_lines(self._labels)
        config = gauge("lmdeploy:backend_config_info", "The engine's settings", labels=[*names, *self._backend_config])
        config.add_metric([*values, *self._backend_config.values()], 1)
        yield config
        self.iteration_tokens_total = Histogram(self.iteration_tokens_total.meaning, _TOKENS)
        for tokens, steps in self._engine.step_sizes().items():
            self.iteration_tokens_total.observe(tokens, steps)
        for name, histogram in vars(self).items():
            if isinstance(histogram, Histogram):
                spread = HistogramMetricFamily(f"lmdeploy:{name}", histogram.meaning, labels=names)
                spread.add_metric(values, histogram.buckets(), histogram.sum)
                yield spread
        yield from self._tiers(stats)
        yield from self._speculation(stats)
        yield from self._by_adapter()

    def _single_values(self, prefix: str, *rows: tuple[_Kind, str, str, float]) -> Iterator[Metric]:
        for kind, name, meaning, value in rows:
            family = kind(prefix + name, meaning, labels=list(self._labels))
            family.add_metric(list(self._labels.values()), value)
            yield family

    def _tiers(self, stats: _core.EngineStats) -> Iterator[Metric]:
        names, values = list(self._labels), list(self._labels.values())
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        hits = counter("lmdeploy:prefix_cache_hit_tokens_total", "Tokens found, by tier", labels=[*names, "tier"])
        hits.add_metric([*values, "device"], stats.device_hit_tokens)
        hits.add_metric([*values, "host"], stats.host_hit_tokens)
        yield hits
        yield from self._single_values(
            "lmdeploy:host_cache_",
            (gauge, "usage_perc", "The host cache's share filled", stats.host_pages_cached / max(stats.host_pages, 1)),
            (counter, "stored_pages_total", "Pages copied to the host", stats.host_pages_stored),
            (counter, "loaded_pages_total", "Pages copied back from the host", stats.host_pages_loaded),
            (counter, "failed_transfers_total", "Copies to or from the host that failed", stats.failed_transfers),
        )

    def _speculation(self, stats: _core.EngineStats) -> Iterator[Metric]:
        """LMDeploy's "draft" is one reply's drafts in one step. The gauges are means since the server started."""
        names, values = list(self._labels), list(self._labels.values())
        rounds, drafts, accepted = stats.draft_rounds, stats.draft_tokens, stats.accepted_drafts
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        yield from self._single_values(
            "lmdeploy:spec_decode_",
            (counter, "num_drafts_total", "Times that a reply's drafted tokens were verified", rounds),
            (counter, "num_draft_tokens_total", "Drafted tokens verified", drafts),
            (counter, "num_accepted_tokens_total", "Drafted tokens accepted", accepted),
            (gauge, "mean_accept_rate", "Accepted over drafted tokens", accepted / (drafts or 1)),
            (gauge, "mean_accept_length", "Tokens gained a verification", (rounds + accepted) / (rounds or 1)),
        )
        for kind, name, meaning, divisor in (
            (counter, "num_accepted_tokens_per_pos_total", "Drafted tokens accepted, by position", 1),
            (gauge, "per_position_accept_rate", "The share of verifications that accepted a position", rounds or 1),
        ):
            family = kind(f"lmdeploy:spec_decode_{name}", meaning, labels=[*names, "position"])
            for position, count in enumerate(stats.accepted_by_position):
                family.add_metric([*values, str(position)], count / divisor)
            yield family

    def _by_adapter(self) -> Iterator[Metric]:
        """Series of their own, since a new label on the others would change what existing queries return."""
        names = [*self._labels, "adapter"]
        rows = [([*self._labels.values(), name], each) for name, each in self.adapters.items()]
        ended = CounterMetricFamily(
            "lmdeploy:adapter_requests_total", "Replies ended, by adapter", labels=[*names, "finished_reason"]
        )
        for values, each in rows:
            for reason, count in each.finished.items():
                ended.add_metric([*values, reason], count)
        yield ended
        for name, meaning in (("prompt_tokens", "Tokens read"), ("generation_tokens", "Tokens written")):
            tokens = CounterMetricFamily(f"lmdeploy:adapter_{name}_total", f"{meaning}, by adapter", labels=names)
            for values, each in rows:
                tokens.add_metric(values, getattr(each, name))
            yield tokens
        for name, first in vars(self.adapters[""]).items():
            if isinstance(first, Histogram):
                spread = HistogramMetricFamily(f"lmdeploy:adapter_{name}", first.meaning, labels=names)
                for values, each in rows:
                    spread.add_metric(values, getattr(each, name).buckets(), getattr(each, name).sum)
                yield spread
