"""Turns a model's name into a folder, downloading only the files that we read."""

import fnmatch
import glob
import importlib
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from tailrace._core import CheckpointError, InvalidArgumentError
from tailrace._engine_config import DRAFTERS, SpeculativeConfig
from tailrace._loading.hub_snapshot import Snapshot
from tailrace._log import notice
from tailrace._pooling.module_files import BODY_SETTINGS_FILES, MODEL_SETTINGS_FILE, MODULES_FILE, read_modules
from tailrace.text.files import read_object

SETTINGS_FILES = (
    "config.json",
    "generation_config.json",
    "quantize_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "additional_chat_templates/tool_use.jinja",  # For a hub that lists nothing.
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
)
VOCABULARY_FILES = (
    *("tokenizer.json", "tokenizer.model", "tiktoken.model", "vocab.json", "merges.txt"),
    *("tokenizer_SMILES.model", "tokenizer_IUPAC.model", "tokenizer_FASTA.model"),  # Intern-S1's.
)
_WEIGHT_FORMATS = (("model", ".safetensors"), ("pytorch_model", ".bin"))
_ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_OTHER_HUBS = {"LMDEPLOY_USE_MODELSCOPE": "modelscope", "LMDEPLOY_USE_OPENMIND_HUB": "openmind_hub"}
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def model_folder(
    model_path: str | os.PathLike[str],
    *,
    weights: bool,
    download_dir: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    other_files: Callable[[Path], Sequence[str]] | None = None,
) -> Path:
    """`other_files` gives more patterns to fetch. It is asked again until the files fetched lead to no others."""
    if not isinstance(model_path, (str, os.PathLike)) or not os.fspath(model_path):
        raise InvalidArgumentError(f"model_path is {model_path!r}; set it to a checkpoint's folder or a Hub id")
    name = os.fspath(model_path)
    if path := _local_folder(name, "config.json"):
        return path
    anchors = ["config.json"] if weights else ["config.json", "tokenizer_config.json", *VOCABULARY_FILES]
    snapshot = _open(name, anchors, download_dir, revision)
    # What a load cannot do without comes last, so that a cache that has it also has the files that are optional.
    snapshot.fetch([*SETTINGS_FILES, MODULES_FILE])
    _fetch_modules(snapshot, weights)
    snapshot.fetch(VOCABULARY_FILES)
    asked: set[str] = set()
    while other_files and (more := sorted(set(other_files(snapshot.folder)) - asked)):
        snapshot.fetch(more)
        asked.update(more)
    if weights:
        _fetch_weights(snapshot)
    if other_files and snapshot.unreachable:
        notice(f"the hub cannot be asked, so of the licence and code of {name}, only what the cache has is at hand")
    return snapshot.folder


def _fetch_modules(snapshot: "Snapshot | _OtherHub", weights: bool) -> None:
    """The files of an embedder or a reranker that sentence-transformers saved."""
    if not (modules := read_modules(snapshot.folder)):
        return
    folders = [module.path for module in modules if module.path]
    snapshot.fetch([MODEL_SETTINGS_FILE, *BODY_SETTINGS_FILES, *(f"{folder}/config.json" for folder in folders)])
    for kind, folder in modules:
        if weights and kind == "Dense" and folder and not snapshot.fetch([f"{folder}/model.safetensors"]):
            snapshot.fetch([f"{folder}/pytorch_model.bin"])


def _fetch_weights(snapshot: "Snapshot | _OtherHub") -> None:
    """The files that the engine would choose from the whole repository."""
    lacking = ""
    for stem, suffix in _WEIGHT_FORMATS:
        single, index = f"{stem}{suffix}", f"{stem}{suffix}.index.json"
        shards = _indexed_files(snapshot.folder / index) if snapshot.fetch([index]) else []
        if single not in shards and snapshot.fetch([single]):
            return
        found = snapshot.fetch([glob.escape(shard) for shard in shards]) if shards else []
        if missing := sorted(set(shards) - set(found)):
            lacking = lacking or f"{len(missing)} of the {len(shards)} files that {index} lists, such as {missing[0]}"
            if found:
                raise snapshot.lacking(lacking)
        # An index that names none of the files is left from an earlier save.
        if found or snapshot.fetch([f"{stem}*{suffix}"]):
            return
    if not snapshot.fetch(["*.safetensors"]):
        raise snapshot.lacking(lacking or "weights: model.safetensors, pytorch_model.bin or an index of their shards")


def _indexed_files(index: Path) -> list[str]:
    """The engine explains an index that names anything but files beside it."""
    places = read_object(index, {}).get("weight_map")
    names = places.values() if isinstance(places, dict) else ()
    return sorted({name for name in names if isinstance(name, str) and re.fullmatch(r"[^./\0][^/\0]*", name)})


def adapter_folders(
    adapters: Mapping[str, str | os.PathLike[str]] | None, download_dir: str | os.PathLike[str] | None = None
) -> dict[str, Path]:
    """The model's `revision` names nothing in an adapter's repository, so each comes from its main branch."""
    folders = {}
    for adapter, place in (adapters or {}).items():
        try:
            folders[adapter] = _adapter_folder(os.fspath(place), download_dir)
        except CheckpointError as error:
            raise CheckpointError(f"cannot use the adapter {adapter!r}: {error}") from error
    return folders


def _adapter_folder(name: str, download_dir: str | os.PathLike[str] | None) -> Path:
    if path := _local_folder(name, _ADAPTER_CONFIG):
        return path
    snapshot = _open(name, [_ADAPTER_CONFIG], download_dir, None)
    if not any(snapshot.fetch([file]) for file in _ADAPTER_WEIGHTS):
        raise snapshot.lacking(" or ".join(_ADAPTER_WEIGHTS))
    return snapshot.folder


def drafter_folder(
    speculation: SpeculativeConfig | None, download_dir: str | os.PathLike[str] | None, *, weights: bool = True
) -> Path | None:
    """As an adapter does, it comes from its main branch. Nothing is fetched for a method that the engine refuses."""
    if not (speculation and speculation.model and speculation.method in DRAFTERS):
        return None
    name = os.fspath(speculation.model)
    try:
        if path := _local_folder(name, "config.json"):
            return path
        snapshot = _open(name, ["config.json"], download_dir, None)
        if weights:
            _fetch_weights(snapshot)
    except CheckpointError as error:
        raise CheckpointError(f"cannot use the drafter: {error}") from error
    return snapshot.folder


def _local_folder(name: str, config_file: str) -> Path | None:
    """None for a Hub id."""
    path = Path(os.path.expanduser(name))
    if name and os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises for an overlong name.
        return path
    if name and os.path.lexists(path):
        raise CheckpointError(f"{name} is not a folder; name the folder that holds {config_file}")
    if not _HUB_ID.fullmatch(name):
        raise CheckpointError(f"there is no folder {name}, and it is not a Hub id of the form owner/name")
    return None


def _open(
    name: str, anchors: Sequence[str], download_dir: str | os.PathLike[str] | None, revision: str | None
) -> "Snapshot | _OtherHub":
    cache = os.path.expanduser(download_dir) if download_dir else None
    for switch in _OTHER_HUBS:
        if os.environ.get(switch, "").lower() in ("true", "1"):
            return _OtherHub(switch, name, anchors, cache, revision)
    return Snapshot(name, anchors, cache, revision or None)


class _OtherHub:
    """As Snapshot, through a client that lists the files itself."""

    unreachable = ""

    def __init__(self, switch: str, name: str, anchors: Sequence[str], cache: str | None, revision: str | None) -> None:
        self._name, self._client = name, _OTHER_HUBS[switch]
        self._anchors = anchors
        self._choices = {key: value for key, value in (("cache_dir", cache), ("revision", revision)) if value}
        try:
            self._download = importlib.import_module(self._client).snapshot_download
        except ImportError as error:
            raise CheckpointError(
                f"downloading {name} needs {self._client} ({error}); pip install {self._client}, or unset {switch}"
            ) from error
        self.fetch([])

    def fetch(self, patterns: Sequence[str]) -> list[str]:
        # With the anchors, something always matches. Subfolders hold the same weights again, for other engines.
        nested = [f"*/*{suffix}" for _, suffix in _WEIGHT_FORMATS]
        ignored = [] if any(fnmatch.filter(patterns, pattern) for pattern in nested) else nested
        wanted = {"allow_patterns": [*self._anchors, *patterns], "ignore_patterns": ignored}
        try:
            self.folder = Path(self._download(self._name, **wanted, **self._choices))
        except Exception as error:  # Each hub's client has exceptions of its own.
            cause = " ".join(str(error).split())
            raise CheckpointError(
                f"there is no folder {self._name}, and {self._client} could not fetch it: {cause} Check the name, the "
                "revision and the network; a gated or private model needs a login."
            ) from error
        return [str(file.relative_to(self.folder)) for pattern in patterns for file in self.folder.glob(pattern)]

    def lacking(self, what: str) -> CheckpointError:
        return CheckpointError(f"{self._name}, as {self._client} fetched it, lacks {what}. Use another release")
