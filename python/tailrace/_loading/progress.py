"""Shows how a load is going. A quick load shows nothing, and so imports nothing."""

import contextlib
import logging
import time
from pathlib import Path
from typing import Any

from tailrace._log import can_draw_bars, logger, notice

_SECONDS_BEFORE_BAR = 0.5
_SECONDS_BETWEEN_LINES = 3.0
# The storage is blamed when a load is this slow, has this long to go, and mostly waits.
_SLOW_BYTES_A_SECOND = 300e6
_LONG_SECONDS = 10.0
_WAITING_SHARE = 0.5


def _busy_seconds() -> float:
    """The time that this process's threads have run, or queued for a core."""
    seconds = time.process_time()
    for figures in Path("/proc/self/task").glob("*/schedstat"):
        with contextlib.suppress(OSError, ValueError, IndexError):
            seconds += int(figures.read_text().split()[1]) / 1e9
    return seconds


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


class LoadProgress:
    """A bar on a terminal or in a notebook; elsewhere a line every few seconds."""

    def __init__(self, waiting: str = "") -> None:
        """`waiting` is said once, if other nodes hold up the start."""
        self._waiting = waiting
        self._interactive = can_draw_bars()
        self._bar: Any = None
        self._first: tuple[float, int] | None = None  # The time and the bytes at the first report.
        self._busy: tuple[float, float] | None = None  # The time and the busy seconds at the last look.
        self._due = 0.0
        self._blamed = False

    def update(self, done: int, total: int) -> None:
        """A total of 0 means that the engine waits for other nodes."""
        if total == 0 and self._first is None and self._waiting:
            notice(self._waiting)
            self._waiting = ""
        if total == 0 or not logger.isEnabledFor(logging.WARNING):
            return
        now = time.monotonic()
        if self._bar is not None:
            self._bar.update(done - self._bar.n)
        if self._first is None:
            self._first, self._due = (now, done), now + _SECONDS_BEFORE_BAR
        if done >= total or now < self._due:
            return
        self._due = now + _SECONDS_BETWEEN_LINES
        elapsed = now - self._first[0]
        rate = (done - self._first[1]) / elapsed
        if self._interactive and self._bar is None:
            from tqdm import tqdm

            self._bar = tqdm(desc="Loading weights", initial=done, total=total, unit="B", unit_scale=True)
        elif not self._interactive and elapsed >= _SECONDS_BETWEEN_LINES:
            pace = f"{rate / 1e6:.0f} MB/s, {_duration((total - done) / rate)} left" if rate else "nothing is arriving"
            notice(f"loading weights: {done / 1e9:.2f} of {total / 1e9:.2f} GB, {pace}")
        if not self._blamed:
            self._judge_storage(now, rate, total - done)

    def _judge_storage(self, now: float, rate: float, bytes_left: int) -> None:
        before, self._busy = self._busy, (now, _busy_seconds())
        if before is None or rate >= _SLOW_BYTES_A_SECOND or bytes_left < rate * _LONG_SECONDS:
            return
        if self._busy[1] - before[1] < _WAITING_SHARE * (now - before[0]):
            self._blamed = True
            if self._bar is not None:
                self._bar.clear()
            notice(
                f"the storage is what is slow: it gives {rate / 1e6:.0f} MB/s, and the load waits for it. Each byte is "
                "read once; keep the model on a local SSD to start sooner"
            )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
