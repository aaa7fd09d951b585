"""The calls with which a trainer changes a loaded model."""

import abc
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tailrace import _core
from tailrace._loading.hub import adapter_folders
from tailrace._log import notice
from tailrace._options import BOOLEAN, Rule, list_of, one_of, optional
from tailrace._pooling.pooler import Pooler
from tailrace._runtime.runner import Runner

NamedTensors = Mapping[str, Any] | Iterable[tuple[str, Any]]
_NAME = Rule(lambda value: isinstance(value, str) and value != "", "a name that is not empty")
_TAGS = optional(list_of(one_of("weights", "kv_cache")))


def _exported(pair: object) -> tuple[str, Any]:
    if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
        raise _core.InvalidArgumentError("named_tensors should hold pairs of a name and a tensor, as a state dict does")
    name, tensor = pair
    # DLPack refuses PyTorch's tensors while they need gradients.
    return name, tensor.detach().contiguous() if hasattr(tensor, "detach") else tensor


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
        self._live_model.sleep(level)

    def wakeup(self, tags: list[str] | None = None) -> None:
        """Wakes "weights", "kv_cache", or by default both."""
        _TAGS.check("tags", tags)
        self._live_model.wake(not tags or "weights" in tags, not tags or "kv_cache" in tags)

    def update_weights(self, named_tensors: NamedTensors | str | os.PathLike[str], finished: bool = True) -> None:
        """Takes tensors under transformers' names, or a folder of them. Requests are refused until `finished`."""
        BOOLEAN.check("finished", finished)
        if isinstance(named_tensors, str | os.PathLike):
            return self._live_model.update_weights_from(Path(named_tensors).expanduser(), finished)
        if not isinstance(named_tensors, Iterable):
            raise _core.InvalidArgumentError("named_tensors should be pairs of names and tensors, a dict or a folder")
        pairs = named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors
        return self._live_model.update_weights(list(map(_exported, pairs)), finished)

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
