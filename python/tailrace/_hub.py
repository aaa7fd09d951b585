"""Turns a model's name into a folder, downloading only the files that we read."""

import importlib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from tailrace._core import CheckpointError, InvalidArgumentError

_TEXT_FILES = [
    "config.json",
    "generation_config.json",
    "quantize_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
]
_WEIGHT_FILES = ["*.safetensors", "*.safetensors.index.json"]
_PICKLED_FILES = ["pytorch_model*.bin", "pytorch_model.bin.index.json"]
_ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_WEIGHTS = "adapter_model.safetensors"
# Subfolders and "consolidated" files hold the same weights again, for other engines.
_COPIES = ["*/*", "consolidated*"]
_OTHER_HUBS = {"LMDEPLOY_USE_MODELSCOPE": "modelscope", "LMDEPLOY_USE_OPENMIND_HUB": "openmind_hub"}
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def model_folder(
    model_path: str | os.PathLike[str],
    *,
    weights: bool,
    download_dir: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    other_files: Sequence[str] = (),
) -> Path:
    if not isinstance(model_path, (str, os.PathLike)) or not os.fspath(model_path):
        raise InvalidArgumentError(f"model_path is {model_path!r}; set it to a checkpoint's folder or a Hub id")
    name = os.fspath(model_path)
    if path := _local_folder(name, "config.json"):
        return path
    cache = download_dir and os.fspath(download_dir)
    folder = _download(name, [*_TEXT_FILES, *other_files, *_WEIGHT_FILES * weights], cache, revision)
    if weights and not any(folder.glob("*.safetensors")):
        folder = _download(name, _TEXT_FILES + _PICKLED_FILES, cache, revision)
    return folder


def adapter_folders(
    adapters: Mapping[str, str | os.PathLike[str]] | None, download_dir: str | os.PathLike[str] | None = None
) -> dict[str, Path]:
    """The model's `revision` names nothing in an adapter's repository, so each comes from its main branch."""
    cache = download_dir and os.fspath(download_dir)
    folders = {}
    for adapter, place in (adapters or {}).items():
        try:
            folders[adapter] = _adapter_folder(os.fspath(place), cache)
        except CheckpointError as error:
            raise CheckpointError(f"cannot use the adapter {adapter!r}: {error}") from error
    return folders


def _adapter_folder(name: str, cache: str | os.PathLike[str] | None) -> Path:
    if path := _local_folder(name, _ADAPTER_CONFIG):
        return path
    folder = _download(name, [_ADAPTER_CONFIG, _ADAPTER_WEIGHTS], cache, None)
    if not (folder / _ADAPTER_WEIGHTS).exists():
        folder = _download(name, [_ADAPTER_CONFIG, "adapter_model.bin"], cache, None)
    return folder


def _local_folder(name: str, config_file: str) -> Path | None:
    """None for a Hub id."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 - Path.expanduser raises for an unknown user.
    if name and os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises for an overlong name.
        return path
    if name and os.path.lexists(path):
        raise CheckpointError(f"{name} is not a folder; name the folder that holds {config_file}")
    if not _HUB_ID.fullmatch(name):
        raise CheckpointError(f"there is no folder {name}, and it is not a Hub id of the form owner/name")
    return None


def _download(name: str, files: list[str], download_dir: str | os.PathLike[str] | None, revision: str | None) -> Path:
    switches = (switch for switch in _OTHER_HUBS if os.environ.get(switch, "").lower() in ("true", "1"))
    switch = next(switches, "")
    client = _OTHER_HUBS.get(switch, "huggingface_hub")
    try:
        snapshot_download = importlib.import_module(client).snapshot_download
    except ImportError as error:
        unset = f", or unset {switch}" if switch else ""
        raise CheckpointError(f"downloading {name} needs {client} ({error}); pip install {client}{unset}") from error
    choices = {key: value for key, value in (("cache_dir", download_dir), ("revision", revision)) if value}
    try:
        return Path(snapshot_download(name, allow_patterns=files, ignore_patterns=_COPIES, **choices))
    except Exception as error:  # Each hub's client has exceptions of its own.
        cause = " ".join(str(error).split())
        raise CheckpointError(
            f"there is no folder {name}, and {client} could not fetch it: {cause} Check the name, the revision and the "
            "network; a gated or private model needs a login."
        ) from error
