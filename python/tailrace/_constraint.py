"""Keeps a request to its grammar: makes each token's mask and hands it to the engine."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from tailrace import _core
from tailrace._log import logger

if TYPE_CHECKING:
    from tailrace.text.token_masks import TokenMasks

_MASK_THREADS = 4


@functools.cache
def _mask_threads(process: int) -> ThreadPoolExecutor:
    """Apart from the dispatcher, which a slow mask must not hold up. Threads do not survive a fork."""
    return ThreadPoolExecutor(_MASK_THREADS, "tailrace-masks")


class Constraint:
    """The engine waits for each mask, so one request's are made one at a time.

    Where the grammar ends or fails, the request is cancelled, and `complete` or `failure` says why.
    """

    def __init__(self, masks: "TokenMasks", engine: _core.Engine) -> None:
        self.complete = False
        self.failure: tuple[str, str] | None = None  # An error code and a message.
        self._masks = masks
        self._engine = engine

    def follow(self, request_id: int, ids: list[int]) -> None:
        _mask_threads(os.getpid()).submit(self._follow, request_id, ids)

    def _follow(self, request_id: int, ids: list[int]) -> None:
        try:
            if all(map(self._masks.advance, ids)):
                self._engine.supply_mask(request_id, self._masks.mask)
                return
            self.complete = True
        except _core.InvalidArgumentError as error:
            self.failure = "invalid_request", str(error)
        except BaseException as error:  # A panic in Rust is no Exception.
            logger.exception("a mask could not be made")
            self.failure = "internal_error", f"{type(error).__name__}: {error}"
        self._engine.cancel(request_id)
