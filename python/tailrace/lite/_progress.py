"""Shows how a long stage is going, and the time that it has left."""

import logging
import time
from typing import Any

from tailrace._log import can_draw_bars, logger, notice

_SECONDS_BETWEEN_LINES = 5.0


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


class Progress:
    """A bar on a terminal or in a notebook; elsewhere a line every few seconds."""

    def __init__(self, activity: str, total: int, unit: str) -> None:
        self._activity, self._total, self._unit = activity, total, unit
        self._bar: Any = None
        self._start_at(0)
        if not logger.isEnabledFor(logging.WARNING):
            return
        if can_draw_bars():
            from tqdm import tqdm

            self._bar = tqdm(desc=activity, total=total, unit=f" {unit}")
        else:
            notice(f"{activity}: {total:,} {unit}")

    def _start_at(self, done: int) -> None:
        self._first, self._started = done, time.monotonic()
        self._due = self._started + _SECONDS_BETWEEN_LINES

    def skip_to(self, done: int) -> None:
        """For work that tells nothing of the pace."""
        self._start_at(done)
        if self._bar is not None:
            self._bar.n = self._bar.initial = self._bar.last_print_n = done
            self._bar.start_t = self._bar.last_print_t = time.time()
            self._bar.refresh()

    def update(self, done: int) -> None:
        now = time.monotonic()
        if self._bar is not None:
            self._bar.update(done - self._bar.n)
        elif now >= self._due and self._first < done < self._total:
            self._due = now + _SECONDS_BETWEEN_LINES
            left = (now - self._started) * (self._total - done) / (done - self._first)
            notice(f"{self._activity}: {done:,} of {self._total:,} {self._unit}, {duration(left)} left")

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()
