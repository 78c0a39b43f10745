"""One point cloud on its way from a file to a batch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from mink.errors import InputError

_PER_ROW = ("positions", "labels", "colors", "normals", "frames", "scored", "voxels", "index")


@dataclass(frozen=True, eq=False)
class Sample:
    """Arrays with one row per point, or per voxel once voxelised. Steps return a new sample and never write to one.

    Attributes:
        positions: `[N, 3]` float64, in the file's own unit and origin.
        labels: `[N]` int64 class numbers, `IGNORE_LABEL` where there is none. A dataset gives its files' codes.
        colors: `[N, 3]` float32 from 0 to 255.
        normals: `[N, 3]` float32.
        frames: `[N]` int32, each point's place in a temporal window.
        scored: `[N]` bool. Where clouds overlap, the points that this one answers for; the others are context.
        voxels: `[N, D]` int32 grid cells, once voxelised.
        extras: further named arrays, such as `intensity`, which follow every crop.
        name: what messages call this sample, usually its file.
        index: `[N]` int64, the original point of each row. None while rows are the original points.
        inverse: `[P]` int64, the row of each original point, or -1 if it was dropped. None as for `index`.
        label: the class of the whole cloud, where it has one.
        original_positions: `[P, 3]`, where another library's loader kept the original points.
        original_labels: `[P]` int64, likewise.
    """

    positions: np.ndarray
    labels: np.ndarray | None = None
    colors: np.ndarray | None = None
    normals: np.ndarray | None = None
    frames: np.ndarray | None = None
    scored: np.ndarray | None = None
    voxels: np.ndarray | None = None
    extras: dict[str, np.ndarray] = field(default_factory=dict)
    name: str = "sample"
    index: np.ndarray | None = None
    inverse: np.ndarray | None = None
    label: int | None = None
    original_positions: np.ndarray | None = None
    original_labels: np.ndarray | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "positions", np.asarray(self.positions, dtype=np.float64))
        if self.positions.ndim != 2 or self.positions.shape[1] != 3:
            raise InputError(f"{self.name}: positions must have shape [N, 3], not {list(self.positions.shape)}.")
        for name, values in (self._arrays() | self.extras).items():
            if len(values) != len(self):
                raise InputError(
                    f"{self.name}: '{name}' has {len(values)} rows for {len(self)} points. Give one row per point."
                )

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def nbytes(self) -> int:
        """The memory that the per-row arrays take."""
        return sum(values.nbytes for values in (*self._arrays().values(), *self.extras.values()))

    def bounds(self) -> np.ndarray:
        """`[2, 3]`: the lowest and highest position on each axis, or zeros if there are no rows."""
        if not len(self):
            return np.zeros((2, 3))
        # Column by column, because NumPy is many times slower along the long axis of an [N, 3] array.
        return np.array([(column.min(), column.max()) for column in self.positions.T]).T

    def select(self, rows: np.ndarray, inverse: np.ndarray | None = None) -> Sample:
        """Keep the distinct row numbers `rows`, composing `index` and `inverse`.

        The other rows are dropped, unless `inverse` `[N]` names the kept row that stands for each of them.
        """
        if inverse is None:
            inverse = np.full(len(self), -1)
            inverse[rows] = np.arange(len(rows))
        if self.inverse is not None:
            # The appended entry is the one that -1 finds, so dropped points stay dropped.
            inverse = np.append(inverse, -1)[self.inverse]
        arrays = {"index": rows} | {name: _take(values, rows) for name, values in self._arrays().items()}
        extras = {name: _take(values, rows) for name, values in self.extras.items()}
        return replace(self, extras=extras, inverse=inverse, **arrays)  # type: ignore[arg-type]

    def as_original(self) -> Sample:
        """The same rows, taken as the original points from here on."""
        return replace(self, index=None, inverse=None, original_positions=None, original_labels=None)

    def _arrays(self) -> dict[str, np.ndarray]:
        return {name: values for name in _PER_ROW if (values := getattr(self, name)) is not None}


def _take(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`values[rows]`, several times faster for rows of three, whether they are stored by row or by column."""
    return values.T.take(rows, axis=-1).T if values.flags.f_contiguous else values.take(rows, axis=0)


def concatenate(samples: Sequence[Sample], *, name: str) -> Sample:
    """The rows of `samples`, which have the first one's arrays, as the original points of a new one."""
    parts = [sample.as_original()._arrays() for sample in samples]
    arrays = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
    extras = {key: np.concatenate([sample.extras[key] for sample in samples]) for key in samples[0].extras}
    return Sample(**arrays, extras=extras, name=name)  # type: ignore[arg-type]
