"""Results are torch tensors where torch is installed, and NumPy arrays elsewhere."""

import importlib.util
from collections.abc import Callable, Sequence
from typing import Any


def tensor_maker() -> Callable[[Any], Any]:
    """Gives the function from an array to a result. The first call imports torch, which takes seconds."""
    if importlib.util.find_spec("torch") is None:
        return lambda array: array
    import torch

    from_numpy: Callable[[Any], Any] = torch.from_numpy
    return from_numpy


def join_rows(parts: Sequence[Any]) -> Any:
    import numpy as np

    return parts[0] if len(parts) == 1 else np.concatenate([np.asarray(part) for part in parts])


def as_float32(rows: Any) -> Any:
    import numpy as np

    if hasattr(rows, "detach"):
        rows = rows.detach().float().cpu().numpy()
    return np.ascontiguousarray(rows, dtype=np.float32)
