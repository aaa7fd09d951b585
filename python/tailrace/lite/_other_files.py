"""What goes beside the quantised weights: the config, the tokenizer, the licence, and code that other engines import.

People publish the result, so nothing else is copied from a folder that may also hold a trainer's data and state.
"""

import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tailrace._loading.hub import SETTINGS_FILES, VOCABULARY_FILES
from tailrace._loading.hub_snapshot import matching
from tailrace._log import logger, notice
from tailrace.lite._declaration import declaration
from tailrace.lite._work_folder import some_of, write_json
from tailrace.text.files import read_object

_FOR_OTHER_ENGINES = (
    "*.tiktoken",
    "tokenizer.model.v[0-9]*",
    "tekken.json",
    "vocab.txt",
    "video_preprocessor_config.json",
    "configuration.json",
)
_LICENCES = (
    *(f"{stem}{suffix}" for stem in ("LICENSE", "NOTICE") for suffix in ("", ".txt", ".md")),
    *(f"{stem}{suffix}" for stem in ("[Ll]icen[cs]e", "Notice") for suffix in ("", ".txt", ".md", ".pdf")),
    *("*LICEN[CS]E*", "COPYING*", "USE_POLICY.md", "MODEL_LICENSE"),
)
_MODEL_CODE = tuple(f"{kind}{rest}.py" for kind in ("modeling", "configuration", "tokenization") for rest in ("", "_*"))
_NAMING_CODE = ("config.json", "tokenizer_config.json", "preprocessor_config.json", "processor_config.json")
_RELATIVE_IMPORT = re.compile(rb"^[ \t]*from[ \t]+\.(\w*)[ \t]+import[ \t]+(\([\w\s,]*|[\w \t,]*)", re.MULTILINE)
_REWRITTEN = ("config.json", "quantize_config.json")
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin", "*.index.json")


def wanted_files(source: Path) -> list[str]:
    """Patterns, beyond those that a pipeline reads."""
    whole_names = {f"{module}.py" for module in _modules(source)}
    return [*_FOR_OTHER_ENGINES, *_LICENCES, *(each for each in _MODEL_CODE if "*" in each), *sorted(whole_names)]


def _modules(source: Path) -> set[str]:
    """The model's own code, and all that it imports from the folder, as transformers gathers it."""
    waiting = [*_named_modules(source), *(name.removesuffix(".py") for name in matching(_files(source), _MODEL_CODE))]
    found = set()
    while waiting:
        if (module := waiting.pop()) not in found:
            found.add(module)
            file = source / f"{module}.py"
            for origin, names in _RELATIVE_IMPORT.findall(file.read_bytes() if file.is_file() else b""):
                waiting += map(bytes.decode, [origin] if origin else re.findall(rb"(\w+)(?:\s+as\s+\w+)?", names))
    return found


def _named_modules(source: Path) -> set[str]:
    def in_auto_maps(value: Any, inside: bool) -> Iterator[str]:
        if isinstance(value, (dict, list)):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from in_auto_maps(item, inside or key == "auto_map")
        elif inside and isinstance(value, str) and (named := re.fullmatch(r"(\w+)\.\w+", value)):
            yield named[1]

    return {module for name in _NAMING_CODE for module in in_auto_maps(read_object(source / name, {}), False)}


def _files(source: Path) -> list[str]:
    files = (*source.iterdir(), *source.glob("additional_chat_templates/*"))
    return [str(file.relative_to(source)) for file in files if file.is_file() and not file.name.startswith(".")]


def files_to_copy(source: Path) -> list[str]:
    known = matching(_files(source), [*SETTINGS_FILES, *VOCABULARY_FILES, *wanted_files(source)])
    return [name for name in known if name not in _REWRITTEN]


def tell_what_is_left(source: Path, work_folder: Path) -> None:
    copied = {name.partition("/")[0] for name in files_to_copy(source)}
    entries = (entry for entry in source.iterdir() if entry.resolve() != work_folder.resolve())
    others = {entry.name for entry in entries if not entry.name.startswith(".")} - copied - set(_REWRITTEN)
    if left := others - set(matching(others, _WEIGHTS)):
        notice(f"not copied, as loading the result needs none of them: {some_of(left, 30)}")
    if missing := {f"{module}.py" for module in _named_modules(source)} - copied:
        logger.warning(
            "%s lacks %s, which its configs name; copy that into the result if another engine is to load it",
            source,
            some_of(missing),
        )


def write_other_files(
    source: Path, folder: Path, family: str, kept: list[str], format: str, group_size: int, dtype: str
) -> None:
    """`folder` has the weights already, and `kept` is as `declaration` takes it."""
    for name in files_to_copy(source):
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(source / name, folder / name)
    config = read_object(source / "config.json", {})
    config.pop("transformers_weights", None)  # It names the source's files.
    # Where LMDeploy puts it, and so where other engines look.
    decoder = config["llm_config"] if family == "internvl2" else config
    if format != "unrounded":
        tensors = read_object(folder / "model.safetensors.index.json", {})["weight_map"]
        decoder["quantization_config"] = declaration(format, group_size, family, kept, tensors)
    if dtype != "auto":
        for part in (config, decoder):
            part["dtype" if "dtype" in part else "torch_dtype"] = dtype
    write_json(folder / "config.json", config)
