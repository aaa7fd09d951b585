"""Prompts that are already token ids, in lists, arrays or tensors."""

import numbers
import reprlib
from typing import Any

from tailrace._core import InvalidArgumentError
from tailrace._options import is_integer


def _is_number(value: Any) -> bool:
    return not isinstance(value, str) and (isinstance(value, numbers.Number) or getattr(value, "ndim", None) == 0)


def is_array(value: Any) -> bool:
    return hasattr(value, "tolist") and getattr(value, "ndim", 0) > 0


def looks_like_ids(value: Any) -> bool:
    """Judged by its first item, so that a float or a boolean is refused as a bad id."""
    if is_array(value):
        return bool(value.ndim == 1) and (len(value) == 0 or _is_number(next(iter(value[:1]))))
    return isinstance(value, (list, tuple, range)) and len(value) > 0 and _is_number(value[0])


class TokenPrompt:
    """The ids stay unread until their count is known to fit."""

    def __init__(self, given: Any) -> None:
        self._given = given

    def __len__(self) -> int:
        return len(self._given)

    def ids(self, vocab_size: int) -> list[int] | InvalidArgumentError:
        listed = self._given.tolist() if is_array(self._given) else self._given
        ids = [item.tolist() if type(item) is not int and hasattr(item, "tolist") else item for item in listed]
        for place, item in enumerate(ids):
            if not (is_integer(item) and 0 <= item < vocab_size):
                return InvalidArgumentError(
                    f"the prompt has {reprlib.repr(item)} at position {place}; give token ids as integers from 0 to "
                    f"{vocab_size - 1}, with no padding"
                )
        return list(map(int, ids)) or InvalidArgumentError("the prompt is empty; give at least one token id")
