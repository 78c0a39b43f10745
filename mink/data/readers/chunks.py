"""A LAS or LAZ file in chunks, as often as it is needed, in the memory of one chunk."""

import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mink.data.readers import las
from mink.data.readers.columns import brightest_color, to_sample
from mink.data.readers.faults import reading
from mink.data.sample import Sample
from mink.errors import InputError, MinkWarning


def is_las(path: Path) -> bool:
    """By its suffix and its first bytes. Where the two disagree, `read_scan` says what the file is."""
    with reading(path), path.open("rb") as file:
        return path.suffix.lower() in (".las", ".laz") and file.read(4) == b"LASF"


class LasChunks:
    """The samples of a file's chunks: together, what `read_scan` gives. Only the header is read before `unpack`."""

    def __init__(self, path: Path, points: int) -> None:
        self.path, self.points = path, points
        with reading(path):
            self.header = las.read_header(path)
        if not self.header.point_count:
            raise InputError(f"{path}: it has no points. Export it again, or leave it out.")
        self._records, self._start, self._brightest = path, self.header.offset_to_point_data, 0.0

    def first(self) -> Sample:
        """A few points, which show what fields there are."""
        with reading(self.path):
            columns = las.to_columns(next(las.read_records(self.path, 1)), self.header)
        return to_sample(columns, name=str(self.path))

    def unpack(self, scratch: Path) -> Iterator[int]:
        """Decompress into the folder `scratch`, and find the range of the colours. Gives the points read so far."""
        done = 0
        with (scratch / "records").open("wb") as unpacked:
            for records in self._from_source():
                if self.header.are_points_compressed:
                    unpacked.write(records.data)
                with _warned_already():
                    brightest = brightest_color(las.to_columns(records, self.header), name=str(self.path))
                self._brightest = max(self._brightest, brightest)
                yield (done := done + len(records))
        if self.header.are_points_compressed:
            self._records, self._start = scratch / "records", 0

    def records(self) -> Iterator[np.ndarray]:
        """The point records as they are stored. They are read and not mapped, so none stays in memory."""
        with self._records.open("rb") as file:
            file.seek(self._start)
            for done in range(0, self.header.point_count, self.points):
                count = min(self.points, self.header.point_count - done)
                yield np.fromfile(file, self.header.point_format.dtype(), count)

    def __iter__(self) -> Iterator[Sample]:
        for records in self.records():
            with _warned_already():
                columns = las.to_columns(records, self.header)
                sample = to_sample(columns, name=str(self.path), brightest=self._brightest)
            if len(sample) < len(records):
                raise InputError(f"{self.path}: its scales and offsets give infinite positions. Export it again.")
            yield sample

    def _from_source(self) -> Iterator[np.ndarray]:
        with reading(self.path):
            yield from las.read_records(self.path, self.points)


def _warned_already() -> warnings.catch_warnings:
    """Each chunk would repeat what `first` said of the fields' names."""
    return warnings.catch_warnings(action="ignore", category=MinkWarning)
