"""Find scan files, and hand each to the reader of its format."""

import codecs
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

import numpy as np

from mink.data.readers import kitti, las, pcd, ply, text
from mink.data.readers.columns import Columns, to_sample
from mink.data.readers.faults import UnreadableError, reading
from mink.data.sample import Sample
from mink.errors import InputError, MinkWarning

READERS: dict[str, Callable[[Path], Columns]] = {
    ".bin": kitti.read,
    ".las": las.read,
    ".laz": las.read,
    ".pcd": pcd.read,
    ".ply": ply.read,
    **dict.fromkeys(text.SUFFIXES, text.read),
}

# Point clouds that would be missed if they were passed over in silence.
_OTHER_CLOUDS = (".e57", ".ptx", ".zlas")
# Notes and lists have these too.
_ANY_TEXT = (".asc", ".csv", ".tsv", ".txt")
_LFS_POINTER = b"version https://git-lfs"
# A file's first bytes: what it then is, the suffixes that suit it, and the remedy under any other suffix.
_SIGNATURES: dict[bytes, tuple[str, tuple[str, ...], str]] = {
    b"LASF": ("a LAS or LAZ file", (".las", ".laz"), "Rename it to end in .las or .laz"),
    b"ply": ("a PLY file", (".ply",), "Rename it to end in .ply"),
    b"CCB": ("a CloudCompare project", (), "Export the cloud from CloudCompare as LAS or PLY"),
    b"# .PCD": ("a PCD file", (".pcd",), "Rename it to end in .pcd"),
    b"ncols": ("a raster", (), "Export its cells as points"),
    b"NCOLS": ("a raster", (), "Export its cells as points"),
    b"PK\x03\x04": ("a ZIP archive", (), "Unpack it"),
    b"\x1f\x8b\x08": ("a gzip archive", (), "Unpack it"),
    _LFS_POINTER: ("a Git LFS pointer", (), "Run 'git lfs pull' to fetch the scan"),
}


def read_scan(path: str | Path, *, columns: Sequence[str] | None = None) -> Sample:
    """Read a LAS, LAZ, PLY, PCD, KITTI `.bin` or text file, or raise `InputError`.

    `columns` names a text file's columns in order, in place of any header, with `_` for one to skip.

    The sample has `positions` `[N, 3]` float64 in the file's unit and origin and, where the file has them, `colors`
    `[N, 3]` float32 from 0 to 255 and `normals` `[N, 3]` float32. Every other scalar field is in `extras`, `[N]` in its
    own dtype, under its `field_name`. `labels` is None. Points with no finite position are left out, with a warning.
    """
    file = Path(path).expanduser()
    if columns is not None and not (isinstance(columns, list | tuple) and all(isinstance(c, str) for c in columns)):
        raise InputError(f"columns is {columns!r}. Give a list of names, such as [x,y,z,intensity].")
    # Casting a NaN makes NumPy warn, and the values that matter are checked anyway.
    with reading(path), np.errstate(all="ignore"):
        _check_format(file)
        return to_sample(read_columns(file, columns), name=str(path))


def read_columns(path: Path, names: Sequence[str] | None) -> Columns:
    """The fields as the file has them. `names` are those of a text file's columns."""
    suffix = path.suffix.lower()
    return text.read(path, names) if suffix in text.SUFFIXES else READERS[suffix](path)


def find_scans(folder: str | Path) -> list[Path]:
    """The scan files under `folder`, at any depth and sorted, without hidden ones. Links are followed."""
    found, visited = [], set()
    for parent, folders, names in os.walk(folder, onerror=_refuse_folder, followlinks=True):
        # A link may lead back to a folder that was already listed.
        first_visit = (real := Path(parent).resolve()) not in visited
        visited.add(real)
        folders[:] = sorted(name for name in folders if first_visit and not name.startswith((".", "__MACOSX")))
        found += [Path(parent, name) for name in names if first_visit and not name.startswith(".")]
    scans = sorted(path for path in found if path.suffix.lower() in READERS and not _is_note(path))
    others = {path for path in scans if path.suffix.lower() == ".bin" and not _may_be_sweep(path)}
    note = f" Skipped {len(others):,} .bin that are not KITTI sweeps, such as {min(others)}." if others else ""
    if unread := [path for path in found if path.suffix.lower() in _OTHER_CLOUDS]:
        note += f" Skipped {len(unread):,} in other formats, such as {min(unread)}: convert them to LAS or PLY."
    if len(others) == len(scans):
        raise InputError(f"{folder}: there are no scans in it. Give a folder of {', '.join(READERS)} files.{note}")
    if unread or any(not _head(path).startswith(b"CCB") for path in others):
        warnings.warn(f"{folder}:{note}", MinkWarning, stacklevel=2)
    return [path for path in scans if path not in others]


def _check_format(path: Path) -> None:
    head, suffix = _head(path).removeprefix(codecs.BOM_UTF8), path.suffix.lower()
    if suffix not in READERS:
        raise UnreadableError(f"its suffix is not one of {', '.join(READERS)}", remedy="Convert it to LAS or PLY")
    if not head:
        raise UnreadableError("it is empty")
    for signature, (kind, suffixes, remedy) in _SIGNATURES.items():
        if head.startswith(signature) and suffix not in suffixes:
            raise UnreadableError(f"it is {kind}, in spite of its suffix", remedy=remedy)
    for signature, (kind, suffixes, _) in _SIGNATURES.items():
        # A PCD file's first line is only a comment.
        if suffix in suffixes and suffix != ".pcd" and not head.startswith(signature):
            cause = f"it is not {kind}: it starts with {repr(head[:8])[1:]} and not '{signature.decode()}'"
            raise UnreadableError(cause)


def _is_note(path: Path) -> bool:
    """Text with no row of numbers. A file that is unreadable or not yet fetched is none, so that it is reported."""
    if path.suffix.lower() not in _ANY_TEXT:
        return False
    try:
        head = _head(path)
    except OSError:
        return False
    return not head.startswith(_LFS_POINTER) and not text.resembles_points(path.name, head)


def _may_be_sweep(path: Path) -> bool:
    """A sweep that is unreadable, cut or not yet fetched counts, so that it is reported and not passed over."""
    try:
        head = _head(path)
    except OSError:
        return True
    return head.startswith(_LFS_POINTER) or (not head.startswith(tuple(_SIGNATURES)) and kitti.resembles_sweep(head))


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4096)


def _refuse_folder(error: OSError) -> NoReturn:
    raise InputError(f"{error.filename}: cannot list it ({error.strerror}). Give a readable folder of scans.") from None
