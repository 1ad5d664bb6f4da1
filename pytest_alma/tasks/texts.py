"""The texts in a user's file: one on each line, or in a column of a table or of JSON records."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from ..errors import UsageError, one_line
from ..results import units
from ..scenarios.generation.prompts import is_chat
from .extra import require

_TABLES, _RECORDS = (".csv", ".tsv", ".tab"), (".jsonl", ".ndjson", ".json")
_OTHER_FORMATS = (".xlsx", ".xls", ".ods", ".numbers", ".parquet", ".arrow", ".gz", ".zip", ".docx", ".pdf", ".rtf")
_USUAL_NAMES = ("text", "sentence", "prompt", "messages", "content", "review", "document", "input")
_LONGEST_TITLE = 8
_LETTER = re.compile(r"[^\W\d_]")
_NOT_BLANK = re.compile(r"\S")

Columns = dict[str, list[Any]]


class Texts(NamedTuple):
    """A sample is a text, a pair of texts or a chat. `columns` are those that they came from."""

    samples: list[Any]
    columns: tuple[str, ...] = ()


def read(path: Path, wanted: Sequence[str], *, takes_all: bool = False) -> Texts:
    """Two `wanted` columns make pairs. If it `takes_all`, each column of text gives samples of its own instead."""
    suffix = path.suffix.lower()
    if suffix in _OTHER_FORMATS:
        raise UsageError(f"{path} is a {suffix} file. Save its texts as CSV, as JSON lines, or with one on each line.")
    content = _content(path)
    if suffix in _TABLES:
        columns = _of_table(path, content, wanted)
    elif suffix in _RECORDS:
        columns = _of_records(path, content)
    elif wanted:
        raise UsageError(f"{path} is read as one text on each line, so it has no columns. Name it .csv or .jsonl.")
    else:
        return Texts([text for line in content.split("\n") if (text := line.strip())])
    names = _named(path, columns, wanted) if wanted else _likeliest(path, columns, takes_all)
    if len(names) == 1 or takes_all:
        return Texts([cell for name in names for cell in columns[name] if cell], tuple(filter(None, names)))
    return Texts([row for row in zip(*(columns[name] for name in names), strict=True) if all(row)], names)


def _content(path: Path) -> str:
    fix = "Save it as UTF-8, which Excel calls CSV UTF-8."
    try:
        content = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path} is not text in UTF-8: line {line} has another encoding. {fix}") from None
    if "\0" in content:
        raise UsageError(f"{path} is not text in UTF-8: it holds zero bytes, as UTF-16 does. {fix}")
    return content


def _of_records(path: Path, content: str) -> Columns:
    """JSON lines, one JSON list, or records that are spread over several lines."""
    records, decoder = [], json.JSONDecoder()
    end = 0
    while start := _NOT_BLANK.search(content, end):
        try:
            record, end = decoder.raw_decode(content, start.start())
        except (json.JSONDecodeError, RecursionError) as error:
            fix = "Write one record on each line, or name a file of plain texts .txt."
            raise UsageError(f"{path} is not JSON: {str(error)[:200]}. {fix}") from None
        records.append(record)
    if len(records) == 1 and isinstance(records[0], list) and not is_chat(records[0]):
        records = records[0]
    rows = [record if isinstance(record, Mapping) else {"": record} for record in records]
    return {name: [_cell(row.get(name)) for row in rows] for name in dict.fromkeys(key for row in rows for key in row)}


def _of_table(path: Path, content: str, wanted: Sequence[str]) -> Columns:
    rows = list(filter(any, (list(map(_cell, row)) for row in _rows(path, content))))
    names = {_folded(name) for name in (*wanted, *_USUAL_NAMES) if not name.isdigit()}
    starts = (at for at, row in enumerate(rows[:_LONGEST_TITLE]) if names & set(map(_folded, filter(None, row))))
    # A spreadsheet pads a title with empty cells.
    full = (at for at, row in enumerate(rows[:_LONGEST_TITLE]) if sum(map(bool, row)) > 1)
    start = next(starts, None)
    rows = rows[next(full, 0) if start is None else start :]
    header = rows.pop(0) if rows and (start is not None or _is_header(rows[0], rows[1:])) else []
    columns: Columns = {}
    for number, cells in enumerate(zip(*rows, strict=True), start=1):
        name = header[number - 1] if header else None
        columns[name if name and name not in columns else str(number)] = [
            None if cell == name else cell for cell in cells
        ]
    return columns


def _rows(path: Path, content: str) -> list[tuple[str | None, ...]]:
    """DuckDB finds the separator, the quotes and any title. Where rows are uneven, it takes much for a title."""
    require("duckdb")
    import duckdb

    content = re.sub(r"(?m)^[^\S\n]+$", "", content)
    lines = list(filter(None, content.split("\n")))
    if not lines:
        return []
    try:
        with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
            table = database.read_csv(io.StringIO(content), header=False, all_varchar=True, comment="", sample_size=-1)
            rows: list[tuple[str | None, ...]] = table.fetchall()
    except duckdb.Error as error:
        raise UsageError(f"{path} cannot be read as a table: {one_line(error, 120)}. Check its quotes.") from None
    skipped = len(lines) - sum(1 + sum((cell or "").count("\n") for cell in row) for row in rows)
    whole = set(lines)
    unsplit = sum(row[0] in whole and bool(re.search("[,;\t|]", row[0] or "")) for row in rows if len(row) == 1)
    if skipped > min(_LONGEST_TITLE, len(rows)) or 2 * unsplit > len(rows):
        raise UsageError(
            f"the rows of {path} have different numbers of cells. Quote each text that holds a separator, and remove"
            " any lines below the table. If each line is one text, name the file .txt."
        )
    return rows


def _is_header(first: Sequence[Any], others: Sequence[Sequence[Any]]) -> bool:
    """It has no number, and has a name above numbers or a single word above sentences."""
    if not others or any(map(_is_number, first)):
        return False
    return any(
        name and (all(map(_is_number, filter(None, cells))) or (" " not in name and _has_sentences(cells)))
        for name, cells in zip(first, zip(*others, strict=True), strict=True)
        if any(cells)
    )


def _named(path: Path, columns: Columns, wanted: Sequence[str]) -> tuple[str, ...]:
    known = {str(number): name for number, name in enumerate(columns, start=1)}
    known |= {_folded(name): name for name in columns}
    if unknown := [name for name in wanted if _folded(name) not in known]:
        raise UsageError(f"{path} has no column {unknown[0]!r}. It has {_listed(list(columns))}.")
    return tuple(known[_folded(name)] for name in wanted)


def _likeliest(path: Path, columns: Columns, takes_all: bool) -> tuple[str, ...]:
    with_words = [name for name, cells in columns.items() if not all(map(_is_number, filter(None, cells)))]
    usual = [name for name in with_words if _folded(name) in _USUAL_NAMES]
    found = usual or [name for name in with_words if _has_sentences(columns[name]) or len(columns) == 1]
    if not found:
        fix = (
            f"If {_listed(with_words)} has them, name it with --column." if with_words else "Give it a column of them."
        )
        raise UsageError(f"{path} holds no texts of several words. {fix}")
    if len(found) > 1 and not takes_all:
        raise UsageError(
            f"{path} has several columns of text: {_listed(found)}. Name one with --column, or two for pairs of texts."
        )
    return tuple(found)


def _has_sentences(cells: Sequence[Any]) -> bool:
    """Ids, dates and labels have few words. Chinese and Japanese are written without spaces."""
    words = [len(re.findall(r"[\u3040-\u9fff]|[^\W\d_]+\S*", str(cell))) for cell in cells[:1000] if cell]
    return bool(words) and fmean(words) > 2


def _cell(value: Any) -> Any:
    return (value.strip() or None) if isinstance(value, str) else value if is_chat(value) else None


def _is_number(cell: Any) -> bool:
    """Or a date, or anything else without a letter."""
    return bool(cell) and not _LETTER.search(str(cell))


def _folded(name: str) -> str:
    return name.strip().casefold()


def _listed(names: Sequence[str]) -> str:
    return units.listed([repr(name[:40]) for name in names], most=8)
