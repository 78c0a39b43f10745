"""PLY, text or binary. This is the only module that imports plyfile, which is under the GPL.

plyfile parses the header. Its readers of the rows are not used: they allocate whatever count the header claims, take
many seconds over a large mesh, and round survey coordinates in a text file to the `float` that it often declares.
"""

import codecs
import io
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote

import numpy as np
from plyfile import PlyData, PlyElement, PlyListProperty, PlyParseError

from mink.data.readers.columns import Columns
from mink.data.readers.faults import DAMAGED, UnreadableError


@dataclass(frozen=True)
class Parts:
    """A file cut at its vertex rows, so that it can be put together again with longer ones.

    Attributes:
        header: its lines, with their ends.
        byte_order: `<` or `>`, or None for text.
        properties: the names of the vertex element's, lists included.
        before, rows, after: the body. Text is without its empty rows, and has a line feed after each row.
        ends: `[N]`, where each vertex ends in `rows`: in text, before its line feed.
    """

    header: list[bytes]
    byte_order: str | None
    properties: list[str]
    before: bytes
    rows: bytes
    after: bytes
    ends: np.ndarray


def read(path: Path) -> Columns:
    """The scalar properties of the vertex element, each `[N]`. Other elements are only checked for being whole."""
    with _as_invalid():
        _, header, vertex, body = _parse(path)
        columns = (_text if header.text else _binary)(body, header, vertex)
    return [(unquote(name), values) for name, values in columns]


def split(path: Path) -> Parts:
    """The parts of a file that `read` accepts."""
    lines, header, vertex, body = _parse(path)
    earlier = header.elements[: header.elements.index(vertex)]
    if header.text:
        rows = [row.rstrip() + b"\n" for row in body.splitlines() if row.strip()]
        body, first = b"".join(rows), sum(element.count for element in earlier)
        start = sum(map(len, rows[:first]))
        ends = np.cumsum([len(row) for row in rows[first : first + vertex.count]]) - 1
        stop = start + ends[-1] + 1
    else:
        start = 0
        for element in earlier:
            start = int(_row_ends(body, start, element, header.byte_order).max(initial=start))
        ends = _row_ends(body, start, vertex, header.byte_order) - start
        stop = start + ends[-1]
    names = [unquote(p.name) for p in vertex.properties]
    return Parts(
        lines, None if header.text else header.byte_order, names, body[:start], body[start:stop], body[stop:], ends
    )


@contextmanager
def _as_invalid() -> Iterator[None]:
    try:
        yield
    except (PlyParseError, ValueError) as error:
        # What follows a semicolon is NumPy's advice to programmers.
        raise UnreadableError(f"it is not valid PLY ({str(error).split(';')[0].rstrip('.')})") from None


def _parse(path: Path) -> tuple[list[bytes], PlyData, PlyElement, bytes]:
    """The header's lines, what they say, its vertex element, and the body."""
    data = path.read_bytes().removeprefix(codecs.BOM_UTF8)
    end = re.search(rb"[\r\n][ \t]*end_header[ \t]*(\r\n|\n|\r)", data)
    if not end:
        raise UnreadableError(f"{DAMAGED}: its header has no 'end_header' line")
    lines = data[: end.end()].splitlines(keepends=True)
    # plyfile takes only ASCII and single spaces in places, while comments and names come in any language.
    header = PlyData._parse_header(io.StringIO("".join(" ".join(map(quote, line.split())) + "\n" for line in lines)))
    vertex = next((element for element in header if element.name.lower() == "vertex"), None)
    if vertex is None:
        raise UnreadableError("it has no 'vertex' element", remedy="Export it as a point cloud or a mesh")
    if any(element.count < 0 for element in header):
        raise UnreadableError("its header gives a negative count")
    return lines, header, vertex, data[end.end() :]


def _binary(body: bytes, header: PlyData, vertex: PlyElement) -> Columns:
    offset, columns = 0, []
    for element in header:
        dtype = _scalar_dtype(element, header.byte_order)
        if len(dtype.names or ()) == len(element.properties):
            rows, offset = memoryview(body)[offset:], offset + element.count * dtype.itemsize
        else:
            rows, offset = _skip_lists(body, offset, element, header.byte_order)
        if offset > len(body):
            raise UnreadableError(f"it is cut short within the {element.count:,} '{element.name}' rows of its header")
        if element is vertex:
            columns = [(name, np.frombuffer(rows, dtype, count=element.count)[name]) for name in dtype.names or ()]
    if body[offset:].strip():
        raise UnreadableError(f"it has {len(body) - offset:,} more bytes than its header describes")
    return columns


def _row_ends(body: bytes, offset: int, element: PlyElement, byte_order: str) -> np.ndarray:
    """The offset behind each row of a binary element that starts at `offset`."""
    dtype = _scalar_dtype(element, byte_order)
    if len(dtype.names or ()) == len(element.properties):
        return offset + dtype.itemsize * np.arange(1, element.count + 1)
    ends: list[int] = []
    _skip_lists(body, offset, element, byte_order, ends.append)
    return np.array(ends, dtype=np.int64)


def _skip_lists(
    body: bytes, offset: int, element: PlyElement, byte_order: str, on_row_end: Callable[[int], None] | None = None
) -> tuple[memoryview, int]:
    """The scalars of an element that has lists, and the offset of its end, which is past `body` if that is cut."""
    layout = []
    for p in element.properties:
        first, item = p.list_dtype() if isinstance(p, PlyListProperty) else (p.dtype(), None)
        width = np.dtype(first).itemsize
        unsigned = struct.Struct(byte_order + {1: "B", 2: "H", 4: "I", 8: "Q"}[width])
        layout.append((width, np.dtype(item).itemsize if item else 0, unsigned.unpack_from))
    scalars = bytearray()
    try:
        for _ in range(element.count):
            for width, item_width, unpack in layout:
                if item_width:
                    offset += width + item_width * unpack(body, offset)[0]
                else:
                    scalars += body[offset : offset + width]
                    offset += width
            if on_row_end:
                on_row_end(offset)
    except (struct.error, OverflowError):
        offset = len(body) + 1
    return memoryview(scalars), offset


def _text(body: bytes, header: PlyData, vertex: PlyElement) -> Columns:
    lines = [line for line in body.splitlines() if line.strip()]
    promised = sum(element.count for element in header)
    if len(lines) != promised:
        raise UnreadableError(f"it is cut short or edited: its header promises {promised:,} rows, not {len(lines):,}")
    last = next((element for element in reversed(header.elements) if element.count), None)
    if last is not None:
        _scalar_words(lines[-1], last)
    if last is vertex and not body[-1:].isspace():
        cause = f"its last line has no line end, so its last number, {quote(lines[-1].split()[-1])}, may be cut short"
        raise UnreadableError(cause, remedy="If the file is whole, add a line end; otherwise copy it again")
    start = sum(element.count for element in header.elements[: header.elements.index(vertex)])
    rows, dtype = lines[start : start + vertex.count], _scalar_dtype(vertex, "=")
    if len(dtype.names or ()) < len(vertex.properties):
        rows = [b" ".join(_scalar_words(row, vertex)) for row in rows]
    wide = np.dtype([(name, np.float64) for name in dtype.names or ()])
    table = np.loadtxt(rows, wide, comments=None, ndmin=1) if rows and wide.names else np.empty(0, wide)
    return [(name, _as_declared(table[name], name, dtype[name])) for name in wide.names or ()]


def _scalar_words(line: bytes, element: PlyElement) -> list[bytes]:
    """The words of one text row without its lists, after checking that the row is whole."""
    words, scalars, at = line.split(), [], 0
    for p in element.properties:
        if not isinstance(p, PlyListProperty):
            scalars += words[at : at + 1]
        elif at < len(words):
            at += int(words[at])
        at += 1
    if at != len(words):
        shown = line[:80].decode("ascii", "replace")
        raise UnreadableError(f"the '{element.name}' row {shown!r} has {len(words)} values and should have {at}")
    return scalars


def _as_declared(values: np.ndarray, name: str, dtype: np.dtype) -> np.ndarray:
    """Give float64 `values` `[N]` from a text file their declared type. Coordinates keep all their digits."""
    if name.lower() in ("x", "y", "z"):
        return values
    # Some writers declare a signed byte and print 0-255.
    narrow = values.astype(np.uint8 if dtype == np.int8 and values.max(initial=0) > 127 else dtype)
    if dtype.kind != "f" and (wrong := values[narrow != values]).size:
        cause = f"its property '{name}' is declared as {dtype} and holds {wrong[0]:g}"
        raise UnreadableError(cause, remedy="Correct the type in the header")
    return narrow


def _scalar_dtype(element: PlyElement, byte_order: str) -> np.dtype:
    return np.dtype([(p.name, p.dtype(byte_order)) for p in element.properties if not isinstance(p, PlyListProperty)])
