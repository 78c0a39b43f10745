"""How a text file of points is laid out: what separates its cells, where its rows start and what its columns are."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mink.data.readers.columns import field_name
from mink.data.readers.faults import UnreadableError

SKIPPED = "_"
NAME_THEM = (
    "Add a header such as x,y,z,intensity, or name the columns in order, as in data.columns=[x,y,z,intensity] "
    "(for mink predict, columns=[...])"
)

# None is any run of blanks.
Delimiter = str | None

_AXES = {"x", "y", "z"}
_LINES_SEARCHED = 200
_NUMBER = re.compile(r"[+-]?((\d+([.,]\d+)*\.?|[.,]\d+)(e[+-]?\d+)?|nan|inf(inity)?)", re.IGNORECASE)
_UNIT = re.compile(r"\s*[(\[][^()\[\]]*[)\]]")
# The words of survey software, ParaView and CloudCompare. Each counts only where the file has no better one.
_SYNONYMS = {
    "x": ("easting", "east", "points_0", "pos_x", "position_x"),
    "y": ("northing", "north", "points_1", "pos_y", "position_y"),
    "z": ("elevation", "elev", "height", "altitude", "points_2", "pos_z", "position_z"),
    "r": ("rf",),
    "g": ("gf",),
    "b": ("bf",),
}
# The suffixes that say what follows x, y and z, by the number of columns.
_CONVENTIONS = {
    (".pts", 4): ("intensity",),
    (".pts", 6): ("red", "green", "blue"),
    (".pts", 7): ("intensity", "red", "green", "blue"),
    (".xyzn", 6): ("nx", "ny", "nz"),
    (".xyzrgb", 6): ("red", "green", "blue"),
}


class Line(NamedTuple):
    number: int
    text: str

    def __str__(self) -> str:
        return f"line {self.number:,} ({self.text.strip()[:60]!r})"


@dataclass(frozen=True)
class Layout:
    """The rows begin with `lines[start]`. `is_named` is false where only their places say what x, y and z are."""

    start: int
    delimiter: Delimiter
    names: list[str]
    is_named: bool


def split(text: str, delimiter: Delimiter) -> list[str]:
    """The cells of one line, without their quotes and blanks."""
    if '"' not in text:
        return [cell.strip() for cell in text.split(delimiter)]
    text = text if delimiter else " ".join(text.split())
    return [cell.strip() for cell in next(csv.reader([text], delimiter=delimiter or " ", skipinitialspace=True))]


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def has_points(lines: Sequence[str]) -> bool:
    """Whether a line has three numbers or more, and is no sentence that merely mentions them."""
    after_header = False
    for text in lines:
        cells = _filled(text, _delimiter(text))
        if _count_numbers(cells) >= (3 if after_header else max(3, len(cells) / 2)):
            return True
        after_header = _header(text) is not None
    return False


def stated_count(text: str) -> int | None:
    """The number on a line that has no other cell. PTS and CloudCompare put the number of points on one."""
    return int(count[1]) if (count := re.fullmatch(r"\s*([0-9]{1,18})[\s,;]*", text)) else None


def find_layout(lines: Sequence[Line], suffix: str, given: Sequence[str] | None) -> Layout:
    """From the first of a file's `lines`, none of them empty. The names `given` replace the file's own."""
    header: tuple[list[str], Delimiter] | None = None
    for start, line in enumerate(lines[:_LINES_SEARCHED]):
        if named := _header(line.text):
            header = named
        elif _is_row(line.text, after_header=header is not None):
            return _layout(lines, start, header, suffix, given)
    cause = "it has a header and no points" if header else "it does not begin with rows of three numbers or more"
    raise UnreadableError(cause, remedy="Export it with a line of x, y and z for each point")


def _is_row(text: str, *, after_header: bool) -> bool:
    """A damaged first row counts too, so that it is reported and not passed over as a title."""
    if text.lstrip().startswith(("#", "//")) or stated_count(text) is not None:
        return False
    cells = _filled(text, _delimiter(text))
    if after_header:
        return _count_numbers(cells) > 0
    return has_points([text]) or _count_numbers(cells) >= max(2, len(cells) - 1)


def _layout(
    lines: Sequence[Line],
    start: int,
    header: tuple[list[str], Delimiter] | None,
    suffix: str,
    given: Sequence[str] | None,
) -> Layout:
    first = lines[start].text
    delimiter = header[1] if header and _count_numbers(split(first, header[1])) >= 3 else _delimiter(first)
    if names := given or (header and header[0]):
        return Layout(start, delimiter, list(names), is_named=True)
    width = max(len(_without_empty_end(split(line.text, delimiter))) for line in lines[start:][:_LINES_SEARCHED])
    if width < 3:
        raise UnreadableError(f"its rows, from {lines[start]}, have no three columns", remedy="Export x, y and z")
    for line in lines[:start]:
        if len(_without_empty_end(split(_bare(line.text), delimiter))) == width:
            cause = f"{line} may be a header, but does not name x, y and z"
            raise UnreadableError(cause, remedy=f"{NAME_THEM}. If it is a title, remove it")
    others = _CONVENTIONS.get((suffix, width), [f"column_{number}" for number in range(4, width + 1)])
    return Layout(start, delimiter, ["x", "y", "z", *others], is_named=False)


def _header(text: str) -> tuple[list[str], Delimiter] | None:
    """The names on a line that has x, y and z among them, and what separates them."""
    for delimiter in (";", "\t", ",", "|", None):
        cells = _without_empty_end(split(_bare(text), delimiter))
        names = [cell if field_name(cell) else f"column_{place}" for place, cell in enumerate(cells, start=1)]
        keys = [field_name(name) for name in names]
        for key, synonyms in _SYNONYMS.items():
            if key not in keys and (synonym := next((word for word in synonyms if word in keys), None)):
                names[keys.index(synonym)] = key
        if set(map(field_name, names)) >= _AXES:
            return names, delimiter
    return None


def _bare(text: str) -> str:
    """A header without its comment mark and its units."""
    return _UNIT.sub("", text).lstrip(" ").lstrip("#/%").lstrip(" ")


def _delimiter(text: str) -> Delimiter:
    """The one that gives the most numbers. Commas come last, since between other delimiters they are decimal."""
    counts = {delimiter: _count_numbers(split(text, delimiter)) for delimiter in (";", "|", None, "\t", ",")}
    others = max((";", "|", None, "\t"), key=counts.__getitem__)
    return "," if counts[others] < min(3, counts[","]) else others


def _filled(text: str, delimiter: Delimiter) -> list[str]:
    return [cell for cell in split(text, delimiter) if cell]


def _count_numbers(cells: list[str]) -> int:
    return sum(map(is_number, cells))


def _without_empty_end(cells: list[str]) -> list[str]:
    return cells[: max((place for place, cell in enumerate(cells, start=1) if cell), default=0)]
