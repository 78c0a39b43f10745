"""PLY with a class for each vertex: the source's own bytes where that is PLY, and otherwise its fields in binary."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from mink.data.readers import ply
from mink.data.readers.files import read_columns
from mink.data.writers.fields import Fields
from mink.errors import InputError

_TYPES = {
    "i1": "char",
    "u1": "uchar",
    "i2": "short",
    "u2": "ushort",
    "i4": "int",
    "u4": "uint",
    "f4": "float",
    "f8": "double",
}


class PlyWriter:
    """For a `source` that `read_scan` accepts. The new fields start with `scalar_`, so CloudCompare shows them."""

    def __init__(self, source: Path, codes: Sequence[int], fields: Fields, columns: Sequence[str] | None) -> None:
        self.fields = fields
        self.parts = ply.split(source) if source.suffix.lower() == ".ply" else _converted(source, columns)
        self.new = fields.new(source, self.parts.properties, codes, default="predicted_label")

    def write(self, file: BinaryIO, codes: np.ndarray, confidence: np.ndarray) -> None:
        parts, added = self.parts, self.fields.filled(self.new, codes, confidence)
        file.write(self._header() + parts.before)
        if parts.byte_order is None:
            layout = b" %d" if self.fields.confidence_name is None else b" %d %.6g"
            rows = zip(parts.rows.splitlines(), added.tolist(), strict=True)
            file.writelines(row + layout % values + b"\n" for row, values in rows)
        else:
            tails = added.astype(self.new.newbyteorder(parts.byte_order)).view(np.uint8)  # type: ignore[arg-type]
            file.write(np.insert(np.frombuffer(parts.rows, np.uint8), parts.ends.repeat(self.new.itemsize), tails).data)
        file.write(parts.after)

    def _header(self) -> bytes:
        lines = self.parts.header
        words = [line.lower().split() for line in lines]
        vertex = next(at for at, own in enumerate(words) if own[:2] == [b"element", b"vertex"])
        end = next(at for at in range(vertex + 1, len(lines)) if words[at][:1] in ([b"element"], [b"end_header"]))
        new = [_property(f"scalar_{name.removeprefix('scalar_')}", self.new[name]) for name in self.new.names or ()]
        # One kind of line end throughout, which is what readers go by.
        return b"".join(line.rstrip() + b"\n" for line in [*lines[:end], *new, *lines[end:]])


def _converted(source: Path, text_columns: Sequence[str] | None) -> ply.Parts:
    columns = read_columns(source, text_columns)
    names = [re.sub(r"[^!-~]", "_", name) for name, _ in columns]
    # Readers know the coordinates in lower case only.
    names = [name.lower() if name.lower() in ("x", "y", "z") else name for name in names]
    names = [name if names.index(name) == at else f"{name}_{at + 1}" for at, name in enumerate(names)]
    arrays = [_storable(values, name, source) for name, values in columns]
    table = np.rec.fromarrays(arrays, dtype=[(name, own.dtype) for name, own in zip(names, arrays, strict=True)])
    header = [b"ply", b"format binary_little_endian 1.0", b"element vertex %d" % len(table)]
    header += [*(_property(name, table.dtype[name]) for name in names), b"end_header"]
    return ply.Parts(header, "<", names, b"", table.tobytes(), b"", table.itemsize * np.arange(1, len(table) + 1))


def _storable(values: np.ndarray, name: str, source: Path) -> np.ndarray:
    """PLY has no integer of 64 bits, and a double holds 53 of them."""
    if values.dtype.str[1:] in _TYPES:
        return values.astype(values.dtype.newbyteorder("<"))
    if values.dtype.kind not in "iu" or -(2**53) <= int(values.min()) <= int(values.max()) <= 2**53:
        return values.astype("<f8")
    raise InputError(f"{source}: its field '{name}' has more digits than PLY can hold. End the output in .label.")


def _property(name: str, dtype: np.dtype) -> bytes:
    return f"property {_TYPES[dtype.str[1:]]} {name}".encode()
