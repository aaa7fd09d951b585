"""`lmdeploy.profiler`: the clock and the report of LMDeploy's offline benchmarks."""

import csv
import dataclasses
import itertools
import math
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np

__all__ = ["Profiler", "Session"]

Settings = Sequence[tuple[str, object]]


@dataclasses.dataclass
class Session:
    """One request. Its first tick is its start, and each later one has the count of tokens so far."""

    UNKNOWN: ClassVar[int] = 0
    SUCCESS: ClassVar[int] = 1
    FAIL: ClassVar[int] = 2

    input_len: int
    req_output_len: int
    status: int = UNKNOWN
    ts: list[float] = dataclasses.field(default_factory=list)
    ns: list[int] = dataclasses.field(default_factory=list)

    def tick(self, n_token: int) -> None:
        self.ts.append(time.perf_counter())
        self.ns.append(n_token)

    def finish(self, status: int) -> None:
        self.status = status

    def _is_complete(self) -> bool:
        return self.status == self.SUCCESS and len(self.ns) > 1 and self.ns[-1] >= self.req_output_len

    def _seconds_a_token(self) -> float:
        """After the first tokens, unless they all came at once."""
        since = 1 if self.ns[-1] > self.ns[1] else 0
        return (self.ts[-1] - self.ts[since]) / max(self.ns[-1] - self.ns[since], 1)


class Profiler:
    """Counts only the requests that succeeded with all the tokens that they asked for."""

    def __init__(self, stream_output: bool, percentages: Sequence[int]) -> None:
        self.stream_output, self.percentages = stream_output, percentages
        self.sessions: list[Session] = []

    def new_session(self, input_len: int, req_output_len: int) -> Session:
        self.sessions.append(Session(input_len, req_output_len))
        return self.sessions[-1]

    def start(self) -> None:
        self.t_start = time.perf_counter()

    def finish(self) -> None:
        self.elapsed_time = time.perf_counter() - self.t_start

    def compute_metrics(self) -> None:
        done = [session for session in self.sessions if session._is_complete()]
        self.success = len(done)
        self.total_input, self.total_output = sum(one.input_len for one in done), sum(one.ns[-1] for one in done)
        self.rps, self.input_throughput, self.output_throughput = (
            count / self.elapsed_time for count in (self.success, self.total_input, self.total_output)
        )
        gaps = [later - earlier for one in done for earlier, later in itertools.pairwise(one.ts[1:])]
        gains = [later - earlier for one in done for earlier, later in itertools.pairwise(one.ns)]
        self.e2e_mean, self.e2e_stat = self._spread([one.ts[-1] - one.ts[0] for one in done])
        self.ttft_mean, self.ttft_stat = self._spread([one.ts[1] - one.ts[0] for one in done])
        self.tpot_mean, self.tpot_stat = self._spread([one._seconds_a_token() for one in done])
        self.itls_mean, self.itls_stat = self._spread(gaps)
        self.tpts_mean, self.tpts_stat = self._spread(gains)

    def _spread(self, values: Sequence[float]) -> tuple[float, tuple[float, ...]]:
        if not values:
            return math.nan, (math.nan,) * len(self.percentages)
        return float(np.mean(values)), tuple(map(float, np.percentile(values, self.percentages)))

    def summarize(self, title: str, hyperparams: Settings | None = None, header: int = 40, digits: int = 10) -> None:
        """`header` and `digits` are the widths of the first column and of the others. Times are in seconds."""
        rows: list[Sequence[object]] = [
            ("Benchmark duration", self.elapsed_time),
            ("Total requests", len(self.sessions)),
            ("Successful requests", self.success),
            *(hyperparams or ()),
            ("Total input tokens", self.total_input),
            ("Total generated tokens", self.total_output),
            ("Input throughput (tok/s)", self.input_throughput),
            ("Output throughput (tok/s)", self.output_throughput),
            ("Request throughput (req/s)", self.rps),
            ("", "mean", *(f"P{share}" for share in self.percentages)),
            ("End-to-end Latency", self.e2e_mean, *self.e2e_stat),
            ("Time per Output Token (TPOT)", self.tpot_mean, *self.tpot_stat),
        ]
        if self.stream_output:
            rows += [
                ("Time to First Token (TTFT)", self.ttft_mean, *self.ttft_stat),
                ("Inter-token Latency (ITL)", self.itls_mean, *self.itls_stat),
                ("Tokens per Tick", self.tpts_mean, *self.tpts_stat),
            ]
        print(f"\n{title}")
        for name, *values in rows:
            cells = (f"{value:.3f}" if isinstance(value, float) else str(value) for value in values)
            print(str(name).ljust(header) + "".join(f" {cell}".rjust(digits) for cell in cells))

    def save_csv(self, csv_file: str | os.PathLike[str], hyperparams: Settings) -> None:
        """Appends a row, under LMDeploy's column names."""
        means = {"e2e_latency": self.e2e_mean, "ttft": self.ttft_mean, "tpot": self.tpot_mean, "itl": self.itls_mean}
        rates = {"request": self.rps, "input": self.input_throughput, "output": self.output_throughput}
        row = dict(hyperparams) | {
            "completed": self.success,
            "total_input_tokens": self.total_input,
            "total_output_tokens": self.total_output,
            "duration": self.elapsed_time,
        }
        row |= {f"{name}_throughput": f"{rate:.3f}" for name, rate in rates.items()}
        for name, seconds in means.items():
            is_known = self.stream_output or name not in ("ttft", "itl")
            row[f"mean_{name}_ms"] = f"{seconds * 1000:.3f}" if is_known else "-"
        with Path(csv_file).open("a", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([row.values()] if file.tell() else [row.keys(), row.values()])
