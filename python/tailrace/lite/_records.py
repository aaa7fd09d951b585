"""The records in a user's file of JSON or CSV, told from prose by what the file holds as well as by its name."""

import contextlib
import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tailrace._core import InvalidArgumentError
from tailrace.lite._record_shapes import FORMS, has_known_fields, is_chat
from tailrace.text.fences import unfenced

Record = tuple[str, Any]  # Where it stands, for messages; and its value.

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
_JSON_OPENING = re.compile(r"""[\s\ufeff]*(?:(?:\[\s*){0,2}\{\s*["']|\[\s*"(?:[^"\\\n]|\\.)*"\s*[,\]])""")
# Files that were joined keep their byte-order marks, and people add comments.
_BETWEEN_VALUES = re.compile(r"[\s\ufeff,]*(?://.*[\s\ufeff,]*)*")
_WRAPPERS = ("data", "rows", "train", "instances", "examples")
_DELIMITERS = ",\t;|"
_MOST_TITLE_LINES = 20


def read_records(path: Path, text: str) -> list[Record] | None:
    """None for prose."""
    suffix = path.suffix.lower()
    text, lines_before = unfenced(text)
    text = "\n" * lines_before + text
    if suffix in _JSON_SUFFIXES or _JSON_OPENING.match(text[:65536]):
        return _json_records(path, text)
    if (rows := _table_records(path, text, named=suffix in _TABLE_SUFFIXES)) is not None:
        return rows
    if text.lstrip().startswith('"'):
        with contextlib.suppress(InvalidArgumentError):  # Prose may begin with a quotation.
            if len(records := _json_records(path, text)) > 1:
                return records
    return None


def _json_records(path: Path, text: str) -> list[Record]:
    """Any run of JSON values, however each is laid out."""
    values = list(_json_values(path, text))
    records = []
    for line, value in values:
        origin = f"{path}, line {line}"
        if isinstance(value, dict) and not has_known_fields(value):
            value = next((value[key] for key in _WRAPPERS if isinstance(value.get(key), list)), value)
        if isinstance(value, list) and not is_chat(value):
            whole = origin if len(values) > 1 else path
            records += [(f"{whole}, item {number}", item) for number, item in enumerate(value, 1)]
        else:
            records.append((origin, value))
    return records


def _json_values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    decoder = json.JSONDecoder()
    start = end = 0
    line, by_lines = 1, path.suffix.lower() in (".jsonl", ".ndjson")
    while (gap := _BETWEEN_VALUES.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # An unclosed line shows only where the next begins, whereas an indented value opens with a bare bracket.
            first_line = text[start : text.find("\n", start)].rstrip()
            if by_lines and error.lineno > line and not first_line.endswith(("[", "{")):
                place, cause = line, "it ends before its brackets are closed"
            else:
                place, cause = error.lineno, f"{error.msg}: column {error.colno}"
            raise InvalidArgumentError(f"{path}, line {place} is not JSON ({cause}); mend it. {FORMS}") from None
        except (ValueError, RecursionError) as error:
            raise InvalidArgumentError(f"{path}, line {line} is not JSON ({error}); mend it. {FORMS}") from None
        by_lines = text.find("\n", start, end) < 0
        yield line, value


def _table_records(path: Path, text: str, named: bool) -> list[Record] | None:
    """`named`: the file's suffix says that it is a table."""
    lines = text[:65536].split("\n")[:_MOST_TITLE_LINES]
    for skipped, line in enumerate(lines):
        if found := _header(line, named, "".join(lines[skipped + 1 : skipped + 2])):
            body = text[sum(len(each) + 1 for each in lines[: skipped + 1]) :]
            return _rows(path, body, skipped + 1, *found)
        if line.strip() and not named:
            return None
    if named and text.strip():
        raise InvalidArgumentError(
            f"{path} has no header that names a column to read: it begins {text.lstrip()[:80].splitlines()[0]!r}. "
            "Name the column `text`, or two of them `prompt` and `response`; or call the file .txt to read it as prose"
        )
    return None


def _names(cells: list[str]) -> list[str]:
    return [cell.strip(' \t\xa0\ufeff"').lower() for cell in cells]


def _header(line: str, named: bool, next_line: str) -> tuple[str, list[str]] | None:
    """The delimiter and the columns' names."""
    for delimiter in _DELIMITERS:
        names = _names(next(csv.reader([line], delimiter=delimiter), []))
        # Prose, too, may begin with the word "Text".
        is_plain = not any(" " in name for name in names) and (len(names) > 1 or next_line.startswith('"'))
        if has_known_fields(dict.fromkeys(names, "-")) and (named or is_plain):
            return delimiter, names
    return None


def _rows(path: Path, body: str, lines_before: int, delimiter: str, names: list[str]) -> list[Record]:
    if len(names) == 1 and path.suffix.lower() in (".tsv", ".tab"):
        delimiter = "\t"
    dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": len(names) > 1}
    usual_limit = csv.field_size_limit(max(len(body), csv.field_size_limit()))
    try:
        rows = _split(path, body, lines_before, **dialect)
    except InvalidArgumentError:
        if delimiter != "\t":
            raise
        rows = _split(path, body, lines_before, **dialect, quoting=csv.QUOTE_NONE)  # Most writers of TSV quote nothing.
    finally:
        csv.field_size_limit(usual_limit)
    records: list[Record] = []
    for origin, cells in rows:
        while len(cells) > len(names) and not cells[-1].strip():
            cells.pop()
        if not any(cell.strip() for cell in cells) or _names(cells) == names:  # Joined files repeat their header.
            continue
        if len(names) == 1:
            cells = [delimiter.join(cells)]
        if len(cells) > len(names):
            raise InvalidArgumentError(
                f"{origin} has {len(cells)} fields, but the header has {len(names)}; put quotes around a text that "
                f"holds {delimiter!r}"
            )
        records.append((origin, dict.fromkeys(names, "") | dict(zip(names, cells, strict=False))))
    return records


def _split(path: Path, body: str, lines_before: int, **dialect: Any) -> list[tuple[str, list[str]]]:
    reader = csv.reader(io.StringIO(body), strict=True, **dialect)
    rows = []
    while True:
        origin = f"{path}, line {lines_before + reader.line_num + 1}"
        try:
            rows.append((origin, next(reader)))
        except StopIteration:
            return rows
        except csv.Error as error:
            raise InvalidArgumentError(
                f"{origin} is not CSV ({error}); close each quoted field, and double the quotes inside it"
            ) from None
