"""Shows how a load is going. A quick load shows nothing, and so imports nothing."""

import logging
import sys
import time
from typing import Any

from tailrace._log import logger, notice

_SECONDS_BEFORE_BAR = 0.5
_SECONDS_BETWEEN_LINES = 3.0


class LoadProgress:
    """A bar on a terminal or in a notebook; elsewhere a line every few seconds."""

    def __init__(self) -> None:
        self._interactive = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        self._due = time.monotonic() + (_SECONDS_BEFORE_BAR if self._interactive else _SECONDS_BETWEEN_LINES)
        self._bar: Any = None

    def update(self, done: int, total: int) -> None:
        if self._bar is not None:
            self._bar.update(done - self._bar.n)
        elif done < total and time.monotonic() >= self._due and logger.isEnabledFor(logging.WARNING):
            if self._interactive:
                from tqdm import tqdm

                self._bar = tqdm(desc="Loading weights", initial=done, total=total, unit="B", unit_scale=True)
            else:
                notice(f"loading weights: {done / 1e9:.2f} of {total / 1e9:.2f} GB")
                self._due = time.monotonic() + _SECONDS_BETWEEN_LINES

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
