"""PCD, the Point Cloud Library's format: `ascii`, `binary` or `binary_compressed`."""

import codecs
import io
import re
import struct
from pathlib import Path
from typing import NamedTuple

import lzf
import numpy as np

from mink.data.readers.columns import Columns
from mink.data.readers.faults import DAMAGED, UnreadableError

_PADDING = "_"
_PACKED_COLORS = ("rgb", "rgba")
_DTYPES = {f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)} | {"f4", "f8"}
# LZF's longest match is 264 bytes, and takes 3 to write.
_MAX_EXPANSION = 88


class _Field(NamedTuple):
    name: str
    dtype: np.dtype
    values: int

    @property
    def width(self) -> int:
        return self.dtype.itemsize * self.values

    @property
    def is_scalar(self) -> bool:
        return self.values == 1 and self.name != _PADDING

    @property
    def is_color(self) -> bool:
        return self.name.lower() in _PACKED_COLORS and self.dtype.itemsize == 4


def read(path: Path) -> Columns:
    """The scalar fields, each `[N]`, with a packed `rgb` as three. As in PCL, the viewpoint moves no point."""
    data = path.read_bytes().removeprefix(codecs.BOM_UTF8)
    end = re.search(rb"[\r\n][ \t]*DATA[ \t]+(\S+)[ \t]*(\r\n|\n|\r)", data, re.IGNORECASE)
    if not end:
        raise UnreadableError("it is cut short or is no PCD file: it has no 'DATA' line")
    fields, points = _header(data[: end.start()].decode(errors="replace"))
    encoding = end[1].decode(errors="replace").lower()
    if encoding not in _ENCODINGS:
        raise UnreadableError(f"its DATA is {encoding[:40]!r}, and not one of {', '.join(_ENCODINGS)}")
    columns: Columns = []
    for field, values in _ENCODINGS[encoding](data[end.end() :], fields, points) if points else []:
        columns += _unpacked(values) if field.is_color else [(field.name, values)]
    return columns if points else [(field.name, np.empty(0)) for field in fields if field.is_scalar]


def _header(text: str) -> tuple[list[_Field], int]:
    entries = {words[0].upper(): words[1:] for words in map(str.split, text.splitlines()) if words}
    # Versions before 0.6 say COLUMNS, and may leave out the types and counts.
    if not (names := entries.get("FIELDS") or entries.get("COLUMNS")):
        raise UnreadableError("its header names no FIELDS")
    lists = {
        key: entries.get(key, [usual] * len(names)) for key, usual in [("TYPE", "F"), ("SIZE", "4"), ("COUNT", "1")]
    }
    for key, words in lists.items():
        if len(words) != len(names):
            raise UnreadableError(f"its header has {len(names)} FIELDS and {len(words)} entries in {key}")
    fields = []
    for name, kind, size, count in zip(names, *lists.values(), strict=True):
        if (code := kind.lower() + size) not in _DTYPES:
            raise UnreadableError(f"its field '{name}' has TYPE {kind} and SIZE {size}, which is no type of PCD's")
        fields.append(_Field(name, np.dtype(f"<{code}"), _whole([count], "COUNT")))
    if not any(field.is_scalar for field in fields):
        raise UnreadableError("it has only array fields", remedy="Export it with x, y and z")
    if "WIDTH" not in entries:
        return fields, _whole(entries.get("POINTS", []), "POINTS")
    points = _whole(entries["WIDTH"], "WIDTH") * _whole(entries.get("HEIGHT", ["1"]), "HEIGHT")
    if "POINTS" in entries and (stated := _whole(entries["POINTS"], "POINTS")) != points:
        raise UnreadableError(f"its header has POINTS {stated:,}, but WIDTH times HEIGHT is {points:,}")
    return fields, points


def _whole(words: list[str], key: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", given := " ".join(words)):
        raise UnreadableError(f"its header's {key} is {given[:40]!r}, and not a count")
    return int(given)


def _binary(body: bytes, fields: list[_Field], points: int) -> list[tuple[_Field, np.ndarray]]:
    """Point after point."""
    width = sum(field.width for field in fields)
    if len(body) < points * width:
        raise UnreadableError(f"{DAMAGED}: its header promises {points:,} points and it holds {len(body) // width:,}")
    _check_end(body, points * width)
    starts = np.cumsum([0, *(field.width for field in fields)])
    return [
        (field, np.ndarray(points, field.dtype, body, start, strides=width))
        for field, start in zip(fields, starts, strict=False)
        if field.is_scalar
    ]


def _compressed(body: bytes, fields: list[_Field], points: int) -> list[tuple[_Field, np.ndarray]]:
    """Two sizes, then one LZF block that holds field after field, with no padding."""
    fields = [field for field in fields if field.name != _PADDING]
    packed, size = struct.unpack("<II", body[:8].ljust(8, b"\xff"))
    if len(body) < 8 + packed:
        raise UnreadableError(f"{DAMAGED} within its compressed points")
    _check_end(body, 8 + packed)
    width = sum(field.width for field in fields)
    if size != points * width:
        raise UnreadableError(f"{DAMAGED}: its header promises {points:,} points and it holds {size // width:,}")
    try:
        data = lzf.decompress(body[8 : 8 + packed], size) if size <= _MAX_EXPANSION * packed else None
    except ValueError:
        data = None
    if data is None or len(data) != size:
        raise UnreadableError(f"{DAMAGED}: its points do not decompress")
    starts = np.cumsum([0, *(points * field.width for field in fields)])
    return [
        (field, np.frombuffer(data, field.dtype, points, start))
        for field, start in zip(fields, starts, strict=False)
        if field.is_scalar
    ]


def _check_end(body: bytes, end: int) -> None:
    """PCL fills a file's last page with zeros."""
    if body[end:].strip(b"\0\r\n"):
        raise UnreadableError(f"it has {len(body) - end:,} more bytes than its header describes")


def _ascii(body: bytes, fields: list[_Field], points: int) -> list[tuple[_Field, np.ndarray]]:
    lines = [line for line in body.splitlines() if line.strip()]
    if len(lines) != points:
        raise UnreadableError(f"it is cut short or edited: its header promises {points:,} points, not {len(lines):,}")
    if not body[-1:].isspace():
        cause = "its last line has no line end, so its last number may be cut short"
        raise UnreadableError(cause, remedy="If the file is whole, add a line end; otherwise copy it again")
    found = len(lines[0].split())
    # PCL declares padding and does not print it. Other writers do.
    if found != sum(field.values for field in fields):
        fields = [field for field in fields if field.name != _PADDING]
    if found != (declared := sum(field.values for field in fields)):
        raise UnreadableError(f"its first point has {found} values, and its header declares {declared}")
    # Whole numbers are often printed with decimals. A double holds any of up to 32 bits.
    wide = [("", field.dtype if field.dtype.itemsize == 8 else np.float64, (field.values,)) for field in fields]
    try:
        table = np.loadtxt(io.BytesIO(b"\n".join(lines)), np.dtype(wide), comments=None, ndmin=1)
    except ValueError as error:
        # What follows a semicolon is NumPy's advice to programmers.
        raise UnreadableError(f"its points are not valid ({str(error).split(';')[0].rstrip('.')})") from None
    columns = [(field, table[f"f{number}"][:, 0]) for number, field in enumerate(fields) if field.is_scalar]
    placed = np.ones(points, dtype=bool)
    for axis in (values for field, values in columns if _is_axis(field)):
        placed &= np.isfinite(axis)
    return [(field, _as_declared(field, values, placed)) for field, values in columns]


def _is_axis(field: _Field) -> bool:
    return field.name.lower() in ("x", "y", "z")


def _as_declared(field: _Field, values: np.ndarray, placed: np.ndarray) -> np.ndarray:
    """Printed `values` in their field's type. Coordinates keep all their digits. Only the points `placed` count."""
    if _is_axis(field):
        return values
    if field.is_color:
        if np.isnan(values[placed]).any():
            cause = "some of its colours were printed as nan, and are lost"
            raise UnreadableError(cause, remedy="Save it again as binary PCD")
        # Writers print either the packed integer or the float with the same bits, which is tiny or hugely negative.
        is_integer = (values == values.round()) & (np.abs(values) < 2**32)
        return np.where(is_integer, values.astype(np.int64).astype("<u4"), values.astype("<f4").view("<u4"))
    narrow = values.astype(field.dtype)
    if field.dtype.kind != "f" and (wrong := values[placed & (narrow != values)]).size:
        cause = f"its field '{field.name}' is declared as {field.dtype} and holds {wrong[0]:g}"
        raise UnreadableError(cause, remedy="Correct the TYPE and SIZE in the header")
    return narrow


def _unpacked(colors: np.ndarray) -> Columns:
    """Four bytes a point: blue, green, red, and an alpha that is seldom set."""
    blue, green, red, _ = np.ascontiguousarray(colors).view(np.uint8).reshape(-1, 4).T
    return [("red", red), ("green", green), ("blue", blue)]


_ENCODINGS = {"ascii": _ascii, "binary": _binary, "binary_compressed": _compressed}
