"""The unfinished requests of each API key, for /abort_request."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from tailrace._http.exchange import Exchange


class Ticket:
    """One request's, from its admission, so that it can be aborted while it still waits."""

    def __init__(self, session_id: int) -> None:
        self.session_id = session_id
        self.aborted = False
        self.on_abort: Callable[[], object] | None = None

    def abort(self) -> None:
        if not self.aborted:
            self.aborted = True
            if self.on_abort:
                self.on_abort()

    async def wait_for(self, waiting: Coroutine[Any, Any, None]) -> None:
        """An abort ends the wait."""
        task = asyncio.ensure_future(waiting)
        self.on_abort = task.cancel
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()


class Aborts:
    def __init__(self) -> None:
        self._tickets: dict[str, set[Ticket]] = {}  # By owner, of which there are only as many as keys.

    def enter(self, exchange: Exchange, session_id: int) -> Ticket:
        ticket, tickets = Ticket(session_id), self._tickets.setdefault(exchange.owner, set())
        tickets.add(ticket)
        exchange.cleanup.callback(tickets.discard, ticket)
        return ticket

    def abort(self, owner: str, session_id: int | None) -> int:
        """None is all of the owner's. Gives how many there were."""
        found = [ticket for ticket in self._tickets.get(owner, ()) if session_id in (None, ticket.session_id)]
        for ticket in found:
            ticket.abort()
        return len(found)
