"""LAS and LAZ, through laspy. It believes the header, so the header is first held against the file's size."""

import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import laspy
import lazrs
import numpy as np

from mink.data.readers.columns import Columns
from mink.data.readers.faults import DAMAGED, UnreadableError

CHUNK_POINTS = 1_000_000
VLR_HEADER_BYTES, EVLR_HEADER_BYTES = 54, 60


def read(path: Path) -> Columns:
    """`x`, `y`, `z` as `[N]` float64 in the file's unit, then every other scalar dimension, scaled if it says so."""
    header = read_header(path)
    # In chunks, so that memory follows the points that really decompress.
    return to_columns(np.concatenate([np.empty(0, header.point_format.dtype()), *read_records(path)]), header)


def read_header(path: Path) -> laspy.LasHeader:
    """The header of a file that is large enough for what the header says. No point is read."""
    with _opened(path) as reader:
        return reader.header


def read_records(path: Path, points: int = CHUNK_POINTS) -> Iterator[np.ndarray]:
    """The point records as they are stored once decompressed, at most `points` at a time."""
    with _opened(path) as reader:
        while True:
            with _as_damage():
                records = reader.read_points(points).array
            if not len(records):
                return
            yield records


def to_columns(records: np.ndarray, header: laspy.LasHeader) -> Columns:
    with _as_damage():
        points = laspy.ScaleAwarePointRecord(records, header.point_format, header.scales, header.offsets)
        names = [d.name for d in points.point_format.dimensions[3:] if d.num_elements == 1]
        return [(name, np.asarray(points[name])) for name in ("x", "y", "z", *names)]


@contextmanager
def _as_damage() -> Iterator[None]:
    logger = logging.getLogger("laspy")
    level = logger.level
    # laspy logs each error before raising it, and warns about records that are not used here.
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    except BaseException as error:
        # A Rust panic is no Exception, and its class cannot be imported.
        faults = (laspy.LaspyException, lazrs.LazrsError, ValueError, LookupError, ArithmeticError)
        if isinstance(error, faults) or type(error).__name__ == "PanicException":
            raise UnreadableError(f"{DAMAGED} ({error})") from None
        raise
    finally:
        logger.setLevel(level)


@contextmanager
def _opened(path: Path) -> Iterator[laspy.LasReader]:
    with path.open("rb") as file:
        with _as_damage():
            reader = _checked_reader(file, path.stat().st_size)
        yield reader


def _checked_reader(file: BinaryIO, size: int) -> laspy.LasReader:
    start, num_vlrs = _integer(file, 96, 4), _integer(file, 100, 4)
    if not num_vlrs * VLR_HEADER_BYTES < start <= size:
        raise UnreadableError(f"{DAMAGED} within its header")
    compressed = _integer(file, 104, 1) & 0x80
    file.seek(0)
    # The parallel backend's thread pool does not survive a fork, so it would hang in DataLoader workers.
    reader = laspy.LasReader(file, laz_backend=laspy.LazBackend.Lazrs, read_evlrs=False)
    header = reader.header
    end = _end_of_points(file, header, size)
    if compressed:
        _check_chunk_table(file, start, end)
    least, most = _laz_capacity(file, header) if compressed else _las_capacity(file, header, end)
    if not least <= header.point_count <= most:
        room = f"at most {most:,}" if header.point_count > most else f"at least {least:,}"
        raise UnreadableError(f"{DAMAGED}: its header promises {header.point_count:,} points and it holds {room}")
    file.seek(start)
    return reader


def _end_of_points(file: BinaryIO, header: laspy.LasHeader, size: int) -> int:
    """The offset at which the points must end, after checking that the extended records behind them are whole."""
    end = header.start_of_first_evlr
    for _ in range(header.number_of_evlrs):
        end += EVLR_HEADER_BYTES + _integer(file, min(end + 20, size), 8)
        if end > size:
            raise UnreadableError(f"{DAMAGED}: the records that follow its points are missing")
    starts = (header.start_of_first_evlr if header.number_of_evlrs else 0, header.start_of_waveform_data_packet_record)
    return min([size, *(start for start in starts if start >= header.offset_to_point_data)])


def _las_capacity(file: BinaryIO, header: laspy.LasHeader, end: int) -> tuple[int, int]:
    """The fewest and the most points that an uncompressed file can be holding."""
    start, width = header.offset_to_point_data, header.point_format.size
    most = (end - start) // width
    # Zeros after the last point are padding; anything else is a point that the header forgot.
    forgotten = most > header.point_count and _integer(file, start + header.point_count * width, width)
    return most if forgotten else 0, most


def _check_chunk_table(file: BinaryIO, start: int, end: int) -> None:
    """The table of chunks follows the compressed points that begin at `start`."""
    table = _integer(file, start, 8)
    if table == 2**64 - 1:
        # A writer that could not seek back puts the table's offset last.
        table = _integer(file, end - 8, 8)
    # lazrs allocates for the number of chunks unchecked, and a failure there ends the process.
    if not start < table <= end - 8 or _integer(file, table + 4, 4) > table - start:
        raise UnreadableError(f"{DAMAGED}: the table that follows its compressed points is missing")


def _laz_capacity(file: BinaryIO, header: laspy.LasHeader) -> tuple[int, int]:
    """The fewest and the most points that a compressed file can be holding, by its table of chunks."""
    start = header.offset_to_point_data
    file.seek(start)
    layout = lazrs.LazVlr(header.vlrs[header.vlrs.index("LasZipVlr")].record_data)
    width = header.point_format.size
    if layout.item_size() != width:
        raise UnreadableError(f"{DAMAGED}: its points have {width} bytes, but {layout.item_size()} once decompressed")
    chunks = [(count, length) for count, length in lazrs.read_chunk_table(file, layout) if length >= width]
    if not chunks:
        return 0, 0
    full = sum(count for count, _ in chunks[:-1])
    last = start + 8 + sum(length for _, length in chunks[:-1])
    if last + chunks[-1][1] > file.seek(0, io.SEEK_END):
        raise UnreadableError(f"{DAMAGED}: its table of chunks lists more bytes than it has")
    if header.point_format.id >= 6:
        # The table rounds the last chunk up, but in these formats a chunk gives its count after its first point.
        exact = full + _integer(file, last + width, 4)
        return exact, exact
    if full < header.point_count <= full + chunks[-1][0]:
        file.seek(last)
        _decompress_alone(file.read(chunks[-1][1]), header.point_count - full, layout)
    return full + 1, full + chunks[-1][0]


def _decompress_alone(chunk: bytes, points: int, layout: lazrs.LazVlr) -> None:
    """Fails if `chunk` has too few points. Within its file, the bytes behind it would become the missing ones."""
    file = io.BytesIO()
    file.write((8 + len(chunk)).to_bytes(8, "little") + chunk)
    lazrs.write_chunk_table(file, [(points, len(chunk))], layout)
    file.seek(0)
    decompressor = lazrs.LasZipDecompressor(file, layout.record_data())
    file.truncate(8 + len(chunk))
    try:
        for done in range(0, points, CHUNK_POINTS):
            decompressor.decompress_many(bytearray(min(CHUNK_POINTS, points - done) * layout.item_size()))
    except lazrs.LazrsError:
        raise UnreadableError(f"{DAMAGED}: its header promises more points than it holds") from None


def _integer(file: BinaryIO, offset: int, width: int) -> int:
    file.seek(offset)
    return int.from_bytes(file.read(width), "little")
