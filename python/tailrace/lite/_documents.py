"""The texts and chats in a user's file, or in one of the data sets that LMDeploy names."""

import contextlib
import importlib
import itertools
import json
import os
import reprlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

from tailrace._core import InvalidArgumentError, TailraceError
from tailrace.text import content
from tailrace.text.files import read_text
from tailrace.text.templates import Message

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_FORMS = '{"text": "..."} or {"messages": [{"role": "user", "content": "..."}, ...]}'


class Document(NamedTuple):
    origin: str  # For messages.
    body: str | list[Message]


class _DataSet(NamedTuple):
    repository: str
    arguments: dict[str, str]
    read: Callable[[Any], Any] = lambda row: row["text"]
    rows: int = 4000


def _exchange(question: str, answer: str) -> list[Message]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


_DATA_SETS = {
    "wikitext2": _DataSet("Salesforce/wikitext", {"name": "wikitext-2-raw-v1"}, rows=40000),
    "ptb": _DataSet(
        "ptb-text-only/ptb_text_only", {"revision": "refs/convert/parquet"}, lambda row: row["sentence"], 50000
    ),
    "c4": _DataSet("allenai/c4", {"data_files": "en/c4-train.00000-of-01024.json.gz"}),
    "pileval": _DataSet("mit-han-lab/pile-val-backup", {"split": "validation"}),
    "gsm8k": _DataSet("openai/gsm8k", {"name": "main"}, lambda row: _exchange(row["question"], row["answer"])),
    "neuralmagic_calibration": _DataSet("neuralmagic/calibration", {"name": "LLM"}, lambda row: row["messages"]),
    "open-platypus": _DataSet(
        "garage-bAInd/Open-Platypus", {}, lambda row: _exchange(f"{row['instruction']} {row['input']}", row["output"])
    ),
    "openwebtext": _DataSet("Skylion007/openwebtext", {}),
}


def read_documents(dataset: str | os.PathLike[str]) -> list[Document]:
    name = os.fspath(dataset)
    path = os.path.expanduser(name)  # noqa: PTH111 - Path.expanduser raises for an unknown user.
    if name in _DATA_SETS and not os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises for an overlong name.
        documents = _download(name)
    elif os.path.lexists(path):
        documents = _read_file(Path(path))
    else:
        raise InvalidArgumentError(
            f"the data set {name} is neither a file nor one of {', '.join(_DATA_SETS)}; leave it out, and the model "
            "samples its own text"
        )
    documents = [each for each in documents if not isinstance(each.body, str) or each.body.strip()]
    if not documents:
        raise InvalidArgumentError(f"{name} holds no text; fill it, or leave it out")
    return documents


def _download(name: str) -> list[Document]:
    known = _DATA_SETS[name]
    otherwise = "leave the data set out, and the model samples its own text"
    try:
        datasets = importlib.import_module("datasets")
    except ImportError as error:
        raise TailraceError(f"fetching {name} needs `pip install datasets`; or {otherwise}") from error
    try:
        rows = datasets.load_dataset(known.repository, **{"split": "train"} | known.arguments, streaming=True)
        bodies = list(map(known.read, itertools.islice(rows, known.rows)))
    except Exception as error:  # The client, and each library under it, has exceptions of its own.
        cause = " ".join(str(error).split())
        raise TailraceError(
            f"{name} could not be fetched from {known.repository} ({cause}); check the network, or {otherwise}"
        ) from error
    return [Document(f"{name}, row {number}", body) for number, body in enumerate(bodies, 1)]


def _read_file(path: Path) -> list[Document]:
    text = _read_text(path)
    if path.suffix.lower() not in _JSON_SUFFIXES and not text.lstrip().startswith(('{"', '[{"')):
        return [Document(str(path), text)]
    documents = []
    for origin, value in _array_items(path, text) or _lines(path, text):
        try:
            documents.append(Document(origin, _body(value, path.parent)))
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{origin}: {error}") from None
    return documents


def _array_items(path: Path, text: str) -> list[tuple[str, Any]]:
    """Empty unless the whole file is one array, other than a chat."""
    with contextlib.suppress(ValueError, RecursionError):
        whole = json.loads(text)
        if isinstance(whole, list) and not _is_chat(whole):
            return [(f"{path}, item {number}", item) for number, item in enumerate(whole, 1)]
    return []


def _lines(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(text.split("\n"), 1):
        origin = f"{path}, line {number}"
        try:
            if line.strip():
                yield origin, json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise InvalidArgumentError(f"{origin} is not JSON ({cause}); write each line as {_FORMS}") from None


def _read_text(path: Path) -> str:
    try:
        text = read_text(path).replace("\r", "\n")
        bad = text.find("\0")
    except OSError as error:
        raise InvalidArgumentError(f"{path} cannot be read: {error.strerror}; name a text or JSONL file") from error
    except UnicodeDecodeError as error:
        text = error.object[: error.start].decode(error.encoding, "replace")
        bad = len(text)
    if bad >= 0:
        number = text.count("\n", 0, bad) + 1
        raise InvalidArgumentError(f"{path}, line {number} is not UTF-8 text; save the file as UTF-8, uncompressed")
    return text


def _is_chat(value: Any) -> TypeGuard[list[Message]]:
    return isinstance(value, list) and bool(value) and all(isinstance(each, dict) and "role" in each for each in value)


def _body(value: Any, folder: Path) -> str | list[Message]:
    body = value.get("messages") or value.get("text") if isinstance(value, dict) else value
    if isinstance(body, str):
        if any("\ud800" <= letter <= "\udfff" for letter in ("" if body.isascii() else body)):
            raise InvalidArgumentError("the text has half of a surrogate pair; mend or remove it")
        return body
    if not _is_chat(body):
        raise InvalidArgumentError(f"{reprlib.repr(value)} is no text or chat; write each line as {_FORMS}")
    return [_with_images_from(folder, message) for message in body]


def _with_images_from(folder: Path, message: Message) -> Message:
    """An image's relative path starts at the file's own folder, if the image is there."""
    parts = content.parts_of(message.get("content"))
    if all(isinstance(part, str) for part in parts):
        return message

    def located(image: content.ImagePart) -> dict[str, Any]:
        beside = isinstance(image.source, str) and os.path.isfile(folder / image.source)  # noqa: PTH113
        source = folder / image.source if beside else image.source
        return {"type": "image", "image": source, "max_dynamic_patch": image.most_tiles, **image.pixels._asdict()}

    return message | {"content": [part if isinstance(part, str) else located(part) for part in parts]}
