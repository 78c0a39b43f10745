"""The points of a LAS or LAZ file, whole or in chunks. laspy defines the point formats, and lazrs decompresses."""

import io
import struct
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

import laspy
import lazrs
import numpy as np
import torch

from mink.data.readers.columns import (
    AXES,
    Columns,
    brightest_color,
    columns_of,
    field_name,
    to_sample,
    with_canonical_names,
)
from mink.data.readers.faults import DAMAGED, EmptyScanError, UnreadableError, reading, warn
from mink.data.readers.las_header import LasHeader, parse_header, read_integer
from mink.data.sample import Sample
from mink.errors import InputError

_BLOCK_BYTES = 1 << 25
_DEGREES_PER_SCAN_ANGLE = 0.006
# A disk loses data in sectors of at least this size.
_SECTOR_BYTES = 512
# In the LASzip record: the compressor that has no chunks, and the offsets of the chunk size and of the list of items.
_UNCHUNKED, _CHUNK_SIZE_AT, _ITEMS_AT = 1, 12, 34
# By point format, the number of layers in which LAZ compresses the standard fields.
_LAYERS = {6: 9, 7: 10, 8: 11, 9: 10, 10: 12}
_LASZIP_ITEM = np.dtype([("type", "<u2"), ("size", "<u2"), ("version", "<u2")])


def read(path: Path) -> Columns:
    """`x`, `y` and `z` as `[N]` float64 in the file's unit, then every other scalar field."""
    header = _read_header(path)
    # In blocks, so that memory is taken only for points that really decompress.
    blocks = _read_records(path, header, _BLOCK_BYTES // header.point_bytes)
    records = np.concatenate([np.empty((0, header.point_bytes), np.uint8), *blocks])
    return _to_columns(records, header, is_whole_file=True)


def is_las(path: Path) -> bool:
    """Whether both the suffix and the first bytes of `path` are those of LAS or LAZ."""
    if path.suffix.lower() not in (".las", ".laz") or path.is_dir():
        return False
    with reading(path), path.open("rb") as file:
        return file.read(4) == b"LASF"


def las_point_count(path: Path) -> int:
    """The number of points in a LAS or LAZ file, from its header.

    A count of 0 is checked against the rest of the file, since a writer that was killed leaves it too.
    """
    with reading(path), path.open("rb") as file:
        return parse_header(file, path).point_count or _read_header(path).point_count


def read_las_chunks(path: Path, points: int) -> Iterator[Sample]:
    """Read a LAS or LAZ file once, in chunks of at most `points`. Together they are what `read_scan` gives."""
    return iter(LasChunks(path, points))


class LasChunks:
    """A LAS or LAZ file as a sequence of samples, which can be iterated many times in the memory of one.

    Args:
        path: The file. Only its header is read here, and `EmptyScanError` is raised if it has no points.
        points: The number of points in each chunk but the last.
    """

    def __init__(self, path: Path, points: int) -> None:
        self.path, self.points = path, points
        with reading(path):
            self.header = _read_header(path)
        if not self.header.point_count:
            raise EmptyScanError.of(path)
        # The names are resolved once, so that a warning about them is not repeated for each chunk.
        no_points = _to_columns(np.empty((0, self.header.point_bytes), np.uint8), self.header)
        self._names = [name for name, _ in with_canonical_names(no_points, str(path))]
        self._unpacked: Path | list[np.ndarray] | None = None
        self._brightest: float | None = None
        self._wanted = list(range(len(self._names)))

    def keep_only(self, fields: Collection[str]) -> None:
        """Leave all but the positions and `fields` out of the samples, which saves the time to convert the rest."""
        names = {*AXES, *(column for name in fields for column in columns_of(name))}
        self._wanted = [place for place, name in enumerate(self._names) if name in names]

    def first(self) -> Sample:
        """The first point, which shows all the fields that the file has."""
        with reading(self.path):
            records = next(_read_records(self.path, self.header, 1))
        return to_sample(self._columns(records, list(range(len(self._names)))), name=str(self.path))

    def unpack(self, scratch: Path | None) -> Iterator[int]:
        """Decompress into the folder `scratch`, or else into memory, for later passes. Yields the points so far."""
        if not self.header.laszip:
            return
        done, brightest, held = 0, 0.0, list[np.ndarray]()
        # With one thread in torch, this may be a forked process, which would hang in lazrs's thread pool.
        for records in self.records(in_parallel=torch.get_num_threads() > 1):
            if scratch is None:
                held.append(records)
            else:
                with (scratch / "records").open("ab") as file:
                    file.write(records.data)
            brightest = max(brightest, self._brightest_of(records))
            yield (done := done + len(records))
        self._unpacked, self._brightest = held if scratch is None else scratch / "records", brightest

    def records(self, *, in_parallel: bool = False) -> Iterator[np.ndarray]:
        """Each chunk's point records, as `[N, point_bytes]` uint8. `in_parallel` decompresses on all cores."""
        with reading(self.path):
            if self._unpacked is None:
                yield from _read_records(self.path, self.header, self.points, in_parallel=in_parallel)
            elif isinstance(self._unpacked, list):
                yield from self._unpacked
            else:
                with self._unpacked.open("rb") as file:
                    yield from _stored_records(file, self.header, self.points)

    def __iter__(self) -> Iterator[Sample]:
        if self._brightest is None:
            # Colours have 16 bits if any value in the whole file needs them.
            found = map(self._brightest_of, self.records() if self._colors else ())
            self._brightest = next((value for value in found if value >= 256), 0)
        for records in self.records():
            sample = to_sample(self._columns(records), name=str(self.path), brightest=self._brightest)
            if len(sample) < len(records):
                raise InputError(f"{self.path}: its scales and offsets give infinite positions. Export it again.")
            yield sample

    @property
    def _colors(self) -> list[int]:
        return [place for place in self._wanted if self._names[place] in columns_of("color")]

    def _brightest_of(self, records: np.ndarray) -> float:
        return brightest_color(self._columns(records, self._colors))

    def _columns(self, records: np.ndarray, places: list[int] | None = None) -> Columns:
        places = self._wanted if places is None else places
        columns = _to_columns(records, self.header, places)
        return [(self._names[place], values) for place, (_, values) in zip(places, columns, strict=True)]


def standard_fields(records: np.ndarray, header: LasHeader) -> laspy.PackedPointRecord:
    """A view of the standard fields of `records`, which laspy indexes by name."""
    form = header.point_format
    return laspy.PackedPointRecord(records[:, : form.size].view(form.dtype())[:, 0], form)


def laszip_items(record: bytearray) -> np.ndarray:
    """A writable view of the `type`, `size` and `version` of each item that a LASzip record lists."""
    return np.frombuffer(record, _LASZIP_ITEM, (len(record) - _ITEMS_AT) // _LASZIP_ITEM.itemsize, _ITEMS_AT)


@np.errstate(all="ignore")
def _to_columns(
    records: np.ndarray, header: LasHeader, places: Sequence[int] | None = None, *, is_whole_file: bool = False
) -> Columns:
    """All columns, or only those at `places` among them."""
    points, start = standard_fields(records, header), header.point_format.size

    def position(axis: int) -> np.ndarray:
        return points[AXES[axis].upper()] * header.scales[axis] + header.offsets[axis]

    def standard(name: str) -> np.ndarray:
        return np.asarray(points[name])

    def degrees() -> np.ndarray:
        return (points["scan_angle"] * _DEGREES_PER_SCAN_ANGLE).astype(np.float32)

    columns: list[tuple[str, Callable[[], np.ndarray]]] = [(AXES[axis], partial(position, axis)) for axis in range(3)]
    columns += [(field.name, partial(standard, field.name)) for field in header.point_format.dimensions[3:]]
    for field in header.extra_fields:
        if field.dtype is not None:
            stored = records[:, start : start + field.size].view(field.dtype)[:, 0]
            columns.append((field.name, partial(field.values, stored, is_whole_file=is_whole_file)))
        start += field.size
    if header.point_format.id >= 6 and all(field_name(own.name) != "scan_angle_rank" for own in header.extra_fields):
        # The older formats have the angle in degrees under this name, so one model can take it from any file.
        columns.append(("scan_angle_rank", degrees))
    return [(name, values()) for name, values in (columns if places is None else (columns[at] for at in places))]


def _read_header(path: Path) -> LasHeader:
    """The header, after checking that the file holds as many points as it says. No point is kept."""
    with path.open("rb") as file:
        header = parse_header(file, path)
        with _as_damage():
            least, most = _laz_capacity(file, header) if header.laszip else _las_capacity(file, header)
    if not least <= header.point_count <= most:
        room = f"at most {most:,}" if header.point_count > most else f"at least {least:,}"
        raise UnreadableError(f"{DAMAGED}: its header promises {header.point_count:,} points and it holds {room}")
    if header.lacks_evlrs:
        warn(path, "its header lists extended records (EVLRs) that it does not have. They are ignored.")
    return header


def _read_records(path: Path, header: LasHeader, points: int, *, in_parallel: bool = False) -> Iterator[np.ndarray]:
    with path.open("rb") as file:
        file.seek(header.points_start)
        if header.laszip:
            yield from _decompressed_records(file, header, points, in_parallel)
        else:
            for records in _stored_records(file, header, points):
                _check_not_zeroed(records, header, path)
                yield records


def _empty_chunks(header: LasHeader, points: int) -> Iterator[np.ndarray]:
    for done in range(0, header.point_count, points):
        yield np.empty((min(points, header.point_count - done), header.point_bytes), np.uint8)


def _stored_records(file: BinaryIO, header: LasHeader, points: int) -> Iterator[np.ndarray]:
    """The records are read and not memory-mapped, so that none stays in the process's memory."""
    for records in _empty_chunks(header, points):
        if file.readinto(records.data) < records.size:  # type: ignore[attr-defined]
            raise UnreadableError("it became shorter while it was being read")
        yield records


def _check_not_zeroed(records: np.ndarray, header: LasHeader, path: Path) -> None:
    """An interrupted download or a failing disk leaves zeros, which would be read as points at the offsets."""
    at_offsets = records[~records[:, :12].view("<i4").any(axis=1)]
    if (~at_offsets.any(axis=1)).sum() * header.point_bytes >= _SECTOR_BYTES:
        (low, high), tolerance = header.bounds, np.abs(header.scales)
        if (header.offsets < low - tolerance).any() or (header.offsets > high + tolerance).any():
            raise UnreadableError(f"{DAMAGED}: many of its points are all zero bytes, outside its header's bounds")
        if (low < high).any():
            warn(path, "many of its points are all zero bytes. If it was not copied in full, copy it again.")


def _decompressed_records(file: BinaryIO, header: LasHeader, points: int, in_parallel: bool) -> Iterator[np.ndarray]:
    if not header.point_count:
        return
    with _as_damage():
        record = _record_for_lazrs(header)
        # The parallel decompressor holds whole chunks, and needs several of them for each read.
        in_parallel = in_parallel and 2 * lazrs.LazVlr(record).chunk_size() <= points
        decompressor = (lazrs.ParLasZipDecompressor if in_parallel else lazrs.LasZipDecompressor)(file, record)
    items = laszip_items(bytearray(header.laszip or b""))
    needs_one_channel, channels = header.point_format.id >= 6 and (items["version"][1:] == 4).any(), set()
    for records in _empty_chunks(header, points):
        with _as_damage():
            decompressor.decompress_many(records.reshape(-1))
        if needs_one_channel:
            channels |= set(np.unique(standard_fields(records, header)["scanner_channel"]))
            if len(channels) > 1:
                cause = "it has several scanner channels in version 4 of LAZ compression, which lazrs cannot read"
                raise UnreadableError(cause, remedy="Decompress it to .las with LASzip")
        yield records


def _record_for_lazrs(header: LasHeader) -> bytes:
    """The LASzip record, restated so that lazrs accepts the oldest and the newest files of LASzip."""
    record = bytearray(header.laszip or b"")
    items = laszip_items(record)
    if items["size"].sum() != header.point_bytes or not items["size"].all():
        sizes = f"{header.point_bytes} bytes, but {items['size'].sum()} once decompressed"
        raise UnreadableError(f"{DAMAGED}: its points have {sizes}")
    if (items["version"] > 4).any():
        cause = f"it has version {items['version'].max()} of LAZ compression, which lazrs cannot read"
        raise UnreadableError(cause, remedy="Decompress it to .las with LASzip")
    # Version 4 differs from 3 only in how the fields after the first item follow a change of scanner channel.
    items["version"][items["version"] == 4] = 3
    if record[0] == _UNCHUNKED:
        struct.pack_into("<I", record, _CHUNK_SIZE_AT, 2**32 - 2)
    return bytes(record)


@contextmanager
def _as_damage() -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        # A Rust panic is not an Exception, and its class cannot be imported.
        if isinstance(error, lazrs.LazrsError | ValueError | OverflowError) or type(error).__name__ == "PanicException":
            raise UnreadableError(f"{DAMAGED} ({error})") from None
        raise


def _las_capacity(file: BinaryIO, header: LasHeader) -> tuple[int, int]:
    """The fewest and the most points that an uncompressed file can be holding."""
    end = header.evlrs[0].start if header.evlrs else file.seek(0, io.SEEK_END)
    most, remainder = divmod(end - header.points_start, header.point_bytes)
    if most <= header.point_count:
        return 0, most
    file.seek(header.points_start + header.point_count * header.point_bytes)
    following = file.read(header.point_bytes)
    with np.errstate(all="ignore"):
        position = np.frombuffer(following, "<i4", 3) * header.scales + header.offsets
    # Some tools append padding or an index. Whole records, or a position within the bounds, are uncounted points.
    is_point = not remainder or ((header.bounds[0] <= position) & (position <= header.bounds[1])).all()
    return most if any(following) and is_point else 0, most


def _laz_capacity(file: BinaryIO, header: LasHeader) -> tuple[int, int]:
    """The fewest and the most points that a compressed file can be holding, by its chunk table."""
    record, start, width = _record_for_lazrs(header), header.points_start, header.point_bytes
    size = file.seek(0, io.SEEK_END)
    if record[0] == _UNCHUNKED or (not header.point_count and size <= start + 8):
        # With no table, only decompression can tell.
        return 0, header.point_count
    table = read_integer(file, start, 8)
    if table == 2**64 - 1:
        # A writer that could not seek back puts the table's offset last.
        table = read_integer(file, size - 8, 8)
    # lazrs allocates for the number of chunks unchecked, and a failure there ends the process.
    if not start < table <= size - 8 or read_integer(file, table + 4, 4) > table - start:
        raise UnreadableError(f"{DAMAGED}: the chunk table that follows its compressed points is missing")
    file.seek(start)
    layout = lazrs.LazVlr(record)
    chunks = [(count, length) for count, length in lazrs.read_chunk_table(file, layout) if length >= width]
    if not chunks:
        return 0, 0
    full = sum(count for count, _ in chunks[:-1])
    last = start + 8 + sum(length for _, length in chunks[:-1])
    if last + chunks[-1][1] > size:
        raise UnreadableError(f"{DAMAGED}: its chunk table lists more bytes than it has")
    if header.point_format.id >= 6:
        # The table rounds the last chunk up, but in these formats each chunk has its own count.
        exact = _count_layered_points(file, header, [length for _, length in chunks])
        return exact, exact
    if full < header.point_count <= full + chunks[-1][0]:
        file.seek(last)
        _decompress_alone(file.read(chunks[-1][1]), header.point_count - full, layout)
    return full + 1, full + chunks[-1][0]


def _count_layered_points(file: BinaryIO, header: LasHeader, chunk_lengths: list[int]) -> int:
    """In formats 6 to 10, a chunk starts with its first point, its count, and the size of each layer of fields."""
    layers = _LAYERS[header.point_format.id] + header.extra_bytes
    start, points = header.points_start + 8, 0
    for length in chunk_lengths:
        file.seek(start + header.point_bytes)
        count, *sizes = np.frombuffer(file.read(4 * (layers + 1)), "<u4").tolist()
        # lazrs would allocate and clear gigabytes for a damaged size.
        if sum(sizes) > length:
            raise UnreadableError(f"{DAMAGED}: a compressed chunk lists more bytes than it has")
        start, points = start + length, points + count
    return points


def _decompress_alone(chunk: bytes, points: int, layout: lazrs.LazVlr) -> None:
    """Fail if `chunk` has too few points. Within its file, the bytes after it would be decoded as the missing ones."""
    file = io.BytesIO()
    file.write((8 + len(chunk)).to_bytes(8, "little") + chunk)
    lazrs.write_chunk_table(file, [(points, len(chunk))], layout)
    file.seek(0)
    decompressor = lazrs.LasZipDecompressor(file, layout.record_data())
    file.truncate(8 + len(chunk))
    step = _BLOCK_BYTES // layout.item_size()
    try:
        for done in range(0, points, step):
            decompressor.decompress_many(bytearray(min(step, points - done) * layout.item_size()))
    except lazrs.LazrsError:
        raise UnreadableError(f"{DAMAGED}: its header promises more points than it holds") from None
