"""A request's `logits_processors`, which see each row of logits before its token is drawn."""

from collections.abc import Callable, Sequence
from typing import Any

from tailrace import _core
from tailrace._runtime.tensors import as_float32, tensor_maker


class Processors:
    def __init__(self, processors: Sequence[Callable[[Any, Any], Any]], engine: _core.Engine) -> None:
        self._processors, self._engine = list(processors), engine
        self._make_tensor = tensor_maker()

    def answer(self, request_id: int, ids: Sequence[int], logits: Any) -> str:
        """Gives the engine what they make of `logits`. Returns what went wrong instead, if anything did."""
        import numpy as np

        shape, logits = logits.shape, self._make_tensor(logits)
        tokens = self._make_tensor(np.array(ids, np.int64))
        for place, processor in enumerate(self._processors):
            try:
                logits = processor(tokens, logits)
            except BaseException as error:  # Even sys.exit must not end the thread that every request needs.
                return f"logits_processors[{place}] raised {type(error).__name__}: {error}"
            if tuple(getattr(logits, "shape", ())) != shape:
                found = f"the shape {tuple(logits.shape)}" if hasattr(logits, "shape") else type(logits).__name__
                return f"logits_processors[{place}] returned {found}; return logits of the shape {shape}"
        self._engine.supply_logits(request_id, as_float32(logits))
        return ""
