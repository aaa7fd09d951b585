"""A batch's results for a caller on an event loop."""

import asyncio
from collections.abc import AsyncGenerator

from tailrace._runtime.dispatcher import Item
from tailrace._runtime.runner import Batch


async def results(batch: Batch[Item]) -> AsyncGenerator[Item, None]:
    """As `Batch.results`. Closing it, or cancelling its task, cancels the jobs."""
    loop = asyncio.get_running_loop()
    inbox: asyncio.Queue[list[Item]] = asyncio.Queue()

    def sink(items: list[Item]) -> None:
        try:
            loop.call_soon_threadsafe(inbox.put_nowait, items)
        except RuntimeError:  # The loop has closed, so nobody will read the rest.
            batch.cancel()

    running = len(batch)
    try:
        batch.start(sink)
        while running:
            if not inbox.empty():  # A reader that is behind must still give the loop its turns.
                await asyncio.sleep(0)
            for item in await inbox.get():
                running -= item.finish_reason is not None
                yield item
    finally:
        if running:
            batch.cancel()
