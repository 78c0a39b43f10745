"""KITTI sweeps: little-endian float32 x, y, z and remission, with no header."""

from pathlib import Path

import numpy as np

from mink.data.readers.columns import Columns
from mink.data.readers.faults import UnreadableError

_POINT_BYTES = 16


def read(path: Path) -> Columns:
    """`x`, `y`, `z` in metres and `intensity`, each `[N]` float32. A cut between two points cannot be seen."""
    data = path.read_bytes()
    if len(data) % _POINT_BYTES:
        cause = f"its {len(data):,} bytes are not whole {_POINT_BYTES}-byte points, so it is cut short or not KITTI"
        raise UnreadableError(cause, remedy="Copy it again, or export it as LAS or PLY")
    if not resembles_sweep(data):
        cause = "its values are not those of a KITTI sweep (float32 x, y, z, remission)"
        raise UnreadableError(cause, remedy="Export it as LAS or PLY")
    return list(zip(("x", "y", "z", "intensity"), _points(data).T, strict=True))


def resembles_sweep(data: bytes) -> bool:
    """Whether `data`, a file or its start, has a sweep's values. With no header, nothing else tells formats apart."""
    points = _points(data)
    points = points[np.isfinite(points).all(axis=1)]
    # Text and integers read as tiny or huge floats, and another number of columns puts coordinates among the
    # remissions, where -1 (for "unknown") is the lowest value in use.
    largest = np.abs(points).max(initial=0)
    return bool((largest == 0 or 1e-3 < largest < 1e7) and points[:, 3].min(initial=0) >= -1)


def _points(data: bytes) -> np.ndarray:
    return np.frombuffer(data, "<f4", count=len(data) // _POINT_BYTES * 4).reshape(-1, 4)
