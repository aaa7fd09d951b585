"""Makes the changes that requests ask of the model, one at a time and off the event loop."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor

from tailrace._core import InvalidArgumentError, TailraceError
from tailrace._http.errors import HttpError
from tailrace._pipeline import Pipeline


class Changes:
    def __init__(self, pipe: Pipeline, follow: Callable[[], Awaitable[None]]) -> None:
        """`follow` runs after each change."""
        self.uploading = asyncio.Lock()  # So that the disk holds one body at most.
        self.before: set[Callable[[], None]] = set()  # Called as each change is asked for.
        self._pipe, self._follow = pipe, follow
        self._thread = ThreadPoolExecutor(1, "tailrace-change")
        self._under_way: set[asyncio.Task[None]] = set()

    @property
    def are_under_way(self) -> bool:
        return bool(self._under_way)

    async def make(self, change: Callable[[Pipeline], None]) -> None:
        """The engine cannot stop halfway, so a change runs to its end even if its client leaves."""
        for call in self.before:
            call()
        task = asyncio.ensure_future(self._make(change))
        self._under_way.add(task)
        task.add_done_callback(self._forget)
        await asyncio.shield(task)

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._under_way.discard(task)
        if not task.cancelled():
            task.exception()  # Or asyncio would log it, where nobody waits for it.

    async def _make(self, change: Callable[[Pipeline], None]) -> None:
        try:
            await asyncio.get_running_loop().run_in_executor(self._thread, change, self._pipe)
        except InvalidArgumentError:
            raise
        except TailraceError as error:
            raise HttpError.from_code("engine_unavailable", str(error)) from None
        finally:
            await self._follow()
