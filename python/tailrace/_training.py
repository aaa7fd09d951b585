"""The calls with which a trainer changes a loaded model."""

import abc
import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tailrace import _core
from tailrace._loading.hub import adapter_folders
from tailrace._log import logger, notice
from tailrace._options import BOOLEAN, Rule, list_of, one_of, optional
from tailrace._pooling.pooler import Pooler
from tailrace._runtime.runner import Runner

NamedTensors = Mapping[str, Any] | Iterable[tuple[str, Any]]
_NAME = Rule(lambda value: isinstance(value, str) and value != "", "a name that is not empty")
_TAGS = optional(list_of(one_of("weights", "kv_cache")))


def _exported(pair: object) -> tuple[str, Any]:
    if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
        raise _core.InvalidArgumentError("named_tensors should hold pairs of a name and a tensor, as a state dict does")
    import numpy as np

    name, tensor = pair
    _check_storage(name, tensor)
    if isinstance(tensor, np.ndarray):
        return name, np.asarray(tensor, order="C")
    # DLPack refuses PyTorch's tensors while they need gradients.
    return name, tensor.detach().contiguous() if hasattr(tensor, "detach") else tensor


def _refusal(name: str, fault: str) -> _core.InvalidArgumentError:
    return _core.InvalidArgumentError(f"The update's tensor `{name[:200]}` {fault}. Nothing was changed.")


def _check_storage(name: str, tensor: Any) -> None:
    """PyTorch exports a DTensor, or a tensor whose storage FSDP has freed, with a null pointer."""
    if not hasattr(tensor, "untyped_storage") or not tensor.numel():
        return
    with contextlib.suppress(RuntimeError):
        if tensor.untyped_storage().data_ptr():
            return
    fix = "Give a dense tensor that lasts for the call, such as a DTensor's full_tensor()"
    raise _refusal(name, f"holds no values of its own: it is sharded, sparse or freed. {fix}")


def _some_values(name: str, tensor: Any) -> str:
    """As text, in which a NaN equals itself."""
    if not hasattr(tensor, "tolist"):
        return ""
    _check_storage(name, tensor)
    flat = tensor.reshape(-1)
    return repr(flat[:: len(flat) // 16 + 1].tolist())


def _drained(pairs: Iterator[object]) -> list[tuple[str, Any]]:
    """The engine reads the tensors only once it has them all, and a generator may fill one buffer again and again."""
    seen = [(pair, _some_values(*pair)) for pair in map(_exported, pairs)]
    for pair, values in seen:
        if _some_values(*pair) != values:
            fix = "Yield copies, or make a call with finished=False for each filling of the buffer"
            raise _refusal(pair[0], f"was overwritten while later ones were yielded. {fix}")
    if not seen:
        logger.warning("update_weights has an iterator that gave no tensor; if it was used before, make a new one")
    return [pair for pair, _ in seen]


class TrainingCalls(abc.ABC):
    """The part of a pipeline that changes its model."""

    backend_config: Any
    _pooler: Pooler | None

    @property
    @abc.abstractmethod
    def _runner(self) -> Runner: ...

    @property
    def _live_model(self) -> _core.LiveModel:
        if self._pooler:
            raise self._pooler.change_refusal()
        self._runner.dispatcher.check_open()
        return self._runner.engine.live_model

    @property
    def is_sleeping(self) -> bool:
        return not self._pooler and self._runner.engine.live_model.is_sleeping

    def sleep(self, level: int = 1) -> None:
        """Aborts all requests and frees the GPU. Level 1 keeps the weights in host memory, and 2 drops them."""
        one_of(1, 2).check("level", level)
        self._live_model.sleep(int(level))

    def wakeup(self, tags: list[str] | None = None) -> None:
        """Wakes "weights", "kv_cache", or by default both."""
        _TAGS.check("tags", tags)
        self._live_model.wake(not tags or "weights" in tags, not tags or "kv_cache" in tags)

    def update_weights(self, named_tensors: NamedTensors | str | os.PathLike[str], finished: bool = True) -> None:
        """Takes tensors under transformers' names, or a folder of them. Requests are refused until `finished`."""
        BOOLEAN.check("finished", finished)
        if isinstance(named_tensors, str | os.PathLike):
            return self._live_model.update_weights_from(Path(os.path.expanduser(named_tensors)), bool(finished))
        if not isinstance(named_tensors, Iterable):
            raise _core.InvalidArgumentError("named_tensors should be pairs of names and tensors, a dict or a folder")
        pairs = named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors
        tensors = _drained(pairs) if isinstance(pairs, Iterator) else list(map(_exported, pairs))
        return self._live_model.update_weights(tensors, bool(finished))

    def reset_prefix_cache(self) -> None:
        self._live_model.reset_prefix_cache()

    def load_adapter(self, name: str, path: str | os.PathLike[str]) -> None:
        """Adds a LoRA adapter, or replaces the one of that name. Other requests go on."""
        live_model = self._live_model
        _NAME.check("name", name)
        if not isinstance(path, str | os.PathLike):
            raise _core.InvalidArgumentError("path should be the adapter's folder, or its id on the Hub")
        folder = adapter_folders({name: path}, self.backend_config.download_dir)[name]
        for line in live_model.load_adapter(name, folder):
            notice(line)

    def unload_adapter(self, name: str) -> None:
        _NAME.check("name", name)
        self._live_model.unload_adapter(name)
