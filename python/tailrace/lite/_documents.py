"""The texts and chats in a user's file, or in one of the data sets that LMDeploy names."""

import importlib
import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from tailrace._core import InvalidArgumentError, TailraceError
from tailrace.lite._record_shapes import body_of, tools_of
from tailrace.lite._records import read_records
from tailrace.text.files import decode_text
from tailrace.text.templates import Message

_MOST_BYTES = 2**30
_NOT_TEXT = {
    b"version https://git-lfs": ("a Git LFS pointer, not the file itself", "run `git lfs pull` in its folder"),
    b"\x1f\x8b": ("compressed with gzip", "unpack it"),
    b"PK\x03\x04": ("a ZIP archive, as a spreadsheet or a Word document is", "save it as CSV or text, in UTF-8"),
    b"PAR1": ("in Parquet's format", "export it as JSONL or CSV"),
    b"%PDF-": ("a PDF", "save its text as UTF-8"),
    b"{\\rtf": ("rich text", "save it as plain text, in UTF-8"),
}


class Document(NamedTuple):
    origin: str  # For messages.
    body: str | list[Message]
    tools: list[Any] | None = None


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
    path = os.path.expanduser(name)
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
    records = read_records(path, text)
    if records is None:
        return [Document(str(path), text)]
    documents = []
    for origin, record in records:
        try:
            documents.append(Document(origin, body_of(record, path.parent), tools_of(record)))
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{origin}: {error}") from None
    return documents


def _read_text(path: Path) -> str:
    too_large = f"{path} is past the limit of {_MOST_BYTES:,} bytes; a few megabytes of it calibrate as well"
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise InvalidArgumentError(too_large)
        data = bytearray()
        with path.open("rb") as file:  # A pipe has no size to ask for.
            while len(data) <= _MOST_BYTES and (piece := file.read(2**24)):
                data += piece
    except OSError as error:
        raise InvalidArgumentError(f"{path} cannot be read: {error.strerror}; name a text, JSON or CSV file") from error
    if len(data) > _MOST_BYTES:
        raise InvalidArgumentError(too_large)
    for start, (kind, advice) in _NOT_TEXT.items():
        if data.startswith(start):
            raise InvalidArgumentError(f"{path} is {kind}; {advice}")
    try:
        text = decode_text(bytes(data))
        bad = text.find("\0")
    except UnicodeDecodeError as error:
        text = error.object[: error.start].decode(error.encoding, "replace")
        bad = len(text)
    if bad >= 0:
        number, nul = text.count("\n", 0, bad) + 1, ", as it has a NUL character" * (bad < len(text))
        raise InvalidArgumentError(f"{path}, line {number} is not UTF-8 text{nul}; save it as UTF-8, uncompressed")
    return text
