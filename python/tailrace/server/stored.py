"""The responses that `previous_response_id` and `item_reference` may name. Only the event loop touches them."""

import collections
import dataclasses
from collections.abc import Iterator

from tailrace._http import limits

_OVERHEAD_BYTES = 256  # For each item's bookkeeping.


@dataclasses.dataclass(eq=False)
class Stored:
    """All is JSON. A conversation is a chain of these, so that it takes room in proportion to its length."""

    id: str
    namespace: str
    previous: "Stored | None"
    response: bytes
    input: bytes
    output: dict[str, bytes]  # By each item's id.
    is_deleted: bool = False  # It then only holds its place in the chains of later responses.

    def __post_init__(self) -> None:
        items = (self.input, *self.output.values())
        self.items_size = sum(map(len, items))
        self.size = len(self.response) + self.items_size + _OVERHEAD_BYTES * len(items)

    def chain(self) -> Iterator["Stored"]:
        """Itself, then the earlier ones."""
        link: Stored | None = self
        while link:
            yield link
            link = link.previous


class StoredResponses:
    """When it is full, the API key that holds most loses what it used longest ago."""

    def __init__(self) -> None:
        # A response always comes before those that it continues, so that none is dropped while another needs it.
        self._by_owner: dict[str, collections.OrderedDict[Stored, None]] = {}
        self._sizes = collections.Counter[str]()
        self._by_id: dict[str, Stored] = {}  # By a response's id, and by its items'.
        self._count = 0

    def find(self, namespace: str, some_id: str) -> Stored | None:
        found = self._by_id.get(some_id)
        return found if found and found.namespace == namespace and not found.is_deleted else None

    def keep(self, owner: str, stored: Stored) -> None:
        used = self._by_owner.setdefault(owner, collections.OrderedDict())
        for link in stored.chain():
            if link in used:
                used.move_to_end(link)
            else:
                used[link] = None
                self._by_id |= dict.fromkeys((link.id, *link.output), link)
                self._sizes[owner] += link.size
                self._count += 1
        while self._count > limits.STORED_RESPONSES:
            self._drop_one_of(max(self._by_owner, key=lambda key: len(self._by_owner[key])))
        while self._sizes.total() > limits.STORED_BYTES:
            self._drop_one_of(self._sizes.most_common(1)[0][0])

    def delete(self, owner: str, stored: Stored) -> None:
        """Its text goes at once, unless a later response continues it."""
        stored.is_deleted = True
        uses = collections.Counter(link.previous for link in self._by_owner[owner])
        for link in stored.chain():
            if uses[link] or not link.is_deleted:
                break
            self._drop(owner, link)
            uses[link.previous] -= 1

    def _drop_one_of(self, owner: str) -> None:
        self._drop(owner, next(iter(self._by_owner[owner])))

    def _drop(self, owner: str, stored: Stored) -> None:
        del self._by_owner[owner][stored]
        for some_id in (stored.id, *stored.output):
            del self._by_id[some_id]
        self._sizes[owner] -= stored.size
        self._count -= 1
