"""Text with a row for each point, as spreadsheets, CloudCompare, NumPy and survey software write it."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mink.data.readers.columns import Columns, field_name
from mink.data.readers.faults import UnreadableError
from mink.data.readers.text_layout import (
    NAME_THEM,
    SKIPPED,
    Layout,
    Line,
    find_layout,
    has_points,
    is_number,
    split,
    stated_count,
)

SUFFIXES = (".asc", ".csv", ".pts", ".tsv", ".txt", ".xyz", ".xyzn", ".xyzrgb")

# What lies beside the sweeps of a KITTI sequence.
_COMPANIONS = re.compile(r"(calib.*|poses|times)\.txt")
_EMPTY = re.compile(r'[\s,;|"]*')
# Not every #: a spreadsheet's row may start with #N/A.
_COMMENT = re.compile(r"\s*(#+(\s|$)|//)")
_MISSING = {"", "na", "n/a", "#n/a", "null", "none"}


def read(path: Path, names: Sequence[str] | None = None) -> Columns:
    """Each column of numbers as `[N]` float64, with NaN for an empty cell. `names` replace those of a header."""
    text = path.read_text("utf-8-sig", "replace")
    if "\0" in text:
        raise UnreadableError("it is UTF-16, damaged or not text", remedy="Save it as UTF-8")
    lines = [Line(number, own) for number, own in enumerate(text.split("\n"), start=1) if not _EMPTY.fullmatch(own)]
    try:
        layout = find_layout(lines, path.suffix.lower(), names)
        rows = _rows(lines, layout.start)
        table = _plain_table(rows, layout)
        columns = _careful_columns(rows, layout) if table is None else list(zip(layout.names, table.T, strict=True))
    except csv.Error as error:
        raise UnreadableError(f"it is no table of points ({error})") from None
    if not layout.is_named:
        _check_not_numbered(columns)
    return [(name, values) for name, values in columns if name != SKIPPED]


def resembles_points(name: str, head: bytes) -> bool:
    """Whether the file called `name` that starts with `head` is meant as a cloud. Notes have the same suffixes."""
    lines = head.replace(b"\0", b"").decode("ascii", "ignore").splitlines()
    return not _COMPANIONS.fullmatch(name.lower()) and has_points(lines)


def _rows(lines: list[Line], start: int) -> list[Line]:
    """The lines of points. Where a count leads them, it and any later ones must add up to their number."""
    rows = [line for line in lines[start:] if not _COMMENT.match(line.text)]
    if not start or stated_count(lines[start - 1].text) is None:
        return rows
    counts = [stated_count(line.text) for line in (lines[start - 1], *rows)]
    rows = [line for line, count in zip(rows, counts[1:], strict=True) if count is None]
    if (promised := sum(filter(None, counts))) != len(rows):
        cause = f"it is cut short or edited: it promises {promised:,} points from {lines[start - 1]}, not {len(rows):,}"
        raise UnreadableError(cause, remedy="Copy it again or, if it is whole, remove that line")
    return rows


def _plain_table(rows: list[Line], layout: Layout) -> np.ndarray | None:
    """`[N, columns]` if every cell is a plain number, which NumPy reads many times faster."""
    try:
        table = np.loadtxt((row.text for row in rows), delimiter=layout.delimiter, comments=None, ndmin=2)
    except ValueError:
        return None
    return table if table.shape[1] == len(layout.names) else None


def _careful_columns(rows: list[Line], layout: Layout) -> Columns:
    """Allows for quotes, empty cells, decimal commas and columns of words, and names the line of any fault."""
    width, table = len(layout.names), [split(row.text, layout.delimiter) for row in rows]
    for row, cells in zip(rows, table, strict=True):
        if len(cells) < width or any(cells[width:]):
            cause = f"{row} has {len(cells)} values for the {width} columns {', '.join(layout.names[:20])}"
            raise UnreadableError(cause, remedy="Give every row a value for each column, or copy the file again")
    numeric = [
        (name, cells)
        for name, cells in zip(layout.names, zip(*table, strict=False), strict=False)
        if name != SKIPPED and (field_name(name) in ("x", "y", "z") or any(map(is_number, cells)))
    ]
    marks = {mark: _first_with(mark, numeric, rows) for mark in ".,"}
    if all(marks.values()):
        cause = f"it has numbers with a point, as in {marks['.']}, and with a comma, as in {marks[',']}"
        raise UnreadableError(cause, remedy="Export it with one decimal mark and no thousands separator")
    return [(name, _numbers(name, cells, rows)) for name, cells in numeric]


def _first_with(mark: str, columns: list[tuple[str, tuple[str, ...]]], rows: list[Line]) -> Line | None:
    places = (place for _, cells in columns for place, cell in enumerate(cells) if mark in cell and is_number(cell))
    return next((rows[place] for place in places), None)


def _numbers(name: str, cells: Sequence[str], rows: list[Line]) -> np.ndarray:
    values = np.empty(len(cells))
    for place, cell in enumerate(cells):
        try:
            values[place] = float(cell.replace(",", "."))
        except ValueError:
            if cell.lower() not in _MISSING:
                cause = f"{rows[place]} has {cell[:40]!r} for {name}, which is no plain number"
                raise UnreadableError(cause, remedy="Correct or remove that line") from None
            values[place] = np.nan
    return values


def _check_not_numbered(columns: Columns) -> None:
    """Survey software and pandas put a point's number before its position."""
    first = columns[0][1]
    if len(columns) > 3 and len(first) > 2 and first[0].is_integer() and (np.diff(first) == 1).all():
        raise UnreadableError("it has no header, and its first column counts the rows", remedy=NAME_THEM)
