"""Cuts chats to a sample's length. What they share, such as a long system message, goes before what is their own."""

import numpy as np
from numpy.typing import NDArray

from tailrace import _core
from tailrace.lite._running import image_rows
from tailrace.text.prompts import EncodedPrompt

# So many tokens in a row hardly recur by chance.
_LONGEST_PHRASE = 16
_HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)


def cut_chats(chats: list[EncodedPrompt], length: int, vision: _core.VisionInfo | None) -> None:
    """In place. Images come on top of `length`, and none is cut off."""
    phrase = min(max(length // 4, 2), _LONGEST_PHRASE)
    phrases = [_phrases(chat, phrase) for chat in chats]
    # A chat that is there twice shares nothing with itself.
    distinct = {hash(tuple(chat)): np.unique(own) for chat, own in zip(chats, phrases, strict=True)}
    values, counts = np.unique(np.concatenate([np.empty(0, np.uint64), *distinct.values()]), return_counts=True)
    common = values[counts > 1]
    for chat, own in zip(chats, phrases, strict=True):
        images = image_rows(chat, vision)
        room = length + sum(map(len, images))
        if len(chat) > room and len(common) and len(own):
            found = common[np.searchsorted(common, own) % len(common)] == own
            shared = np.convolve(found, np.ones(phrase, bool))
            for rows in images:
                shared[rows.start : rows.stop] = False
            _drop_shared(chat, shared, length)
        del chat[max([room, *(rows.stop + 1 for rows in image_rows(chat, vision))]) :]


def _phrases(ids: list[int], size: int) -> NDArray[np.uint64]:
    """A hash of the `size` tokens from each place on."""
    tokens = np.array(ids, np.uint64)
    hashes = np.zeros(max(len(ids) - size + 1, 0), np.uint64)
    for offset in range(size):
        hashes = hashes * _HASH_FACTOR + tokens[offset : offset + len(hashes)]
    return hashes


def _drop_shared(chat: EncodedPrompt, shared: NDArray[np.bool_], length: int) -> None:
    """A long shared stretch keeps its two ends, where the template's markers are. The chat's opening keeps more."""
    opening, edge = max(length // 4, 1), min(length // 16, 8)
    kept = np.ones(len(chat), bool)
    for start, stop in np.flatnonzero(np.diff(shared, prepend=False, append=False)).reshape(-1, 2):
        if stop - start > opening + 2 * edge:
            kept[max(start + edge, opening) : stop - edge] = False
    places = np.cumsum(kept) - 1
    chat.pictures = [(int(places[first]), picture) for first, picture in chat.pictures]
    chat[:] = np.array(chat)[kept].tolist()
