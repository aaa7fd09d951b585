"""Who runs next under --max-concurrent-requests."""

import asyncio
import collections


class Turns:
    """API keys take turns, and each one's requests go in their order."""

    def __init__(self, count: int) -> None:
        self.waiting = 0
        self._free = count
        self._queues: dict[str, collections.deque[asyncio.Future[None]]] = {}

    async def take(self, owner: str) -> None:
        if self._free:
            self._free -= 1
            return
        granted = asyncio.get_running_loop().create_future()
        self._queues.setdefault(owner, collections.deque()).append(granted)
        self.waiting += 1
        try:
            await granted
        except asyncio.CancelledError:
            if not granted.cancelled():
                self.give_back()
            elif granted in (queue := self._queues.get(owner) or collections.deque()):
                queue.remove(granted)
            raise
        finally:
            self.waiting -= 1

    def give_back(self) -> None:
        while self._queues:
            owner = next(iter(self._queues))
            queue = self._queues.pop(owner)
            granted = queue.popleft() if queue else None
            if queue:
                self._queues[owner] = queue
            if granted and not granted.done():
                granted.set_result(None)
                return
        self._free += 1


class Turn:
    """One request's."""

    def __init__(self, turns: Turns, owner: str) -> None:
        self._turns, self._owner = turns, owner
        self._held = False

    @property
    def is_wanted(self) -> bool:
        return self._turns.waiting > 0

    async def take(self) -> None:
        await self._turns.take(self._owner)
        self._held = True

    def give_back(self) -> None:
        if self._held:
            self._held = False
            self._turns.give_back()
