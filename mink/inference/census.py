"""One pass over a scene's chunks: its bounds, and where its points and voxels lie, from a sample of each."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from mink.data import Sample

_ODD_NUMBERS = (0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0xD6E8FEB86659FD93)


@dataclass(frozen=True)
class Census:
    """`points` `[P, 3]` and `voxels` `[V, 3]` are positions, each of which stands for `weight` of its kind."""

    count: int
    bounds: np.ndarray
    points: np.ndarray
    voxels: np.ndarray
    weight: int

    @classmethod
    def of(cls, chunks: Iterable[Sample], voxel_size: float | np.ndarray, weight: int) -> Census:
        """Voxels are sampled by their hash, so one that many chunks touch counts once, in any order of the points."""
        rng = np.random.default_rng(0)
        count, corners, points = 0, [], []
        hashes, voxels = np.empty(0, np.uint64), np.empty((0, 3))
        for chunk in filter(len, chunks):
            count += len(chunk)
            corners.append(chunk.bounds())
            points.append(chunk.positions[rng.integers(weight, size=len(chunk)) == 0])
            own = _voxel_hashes(chunk, voxel_size)
            kept = np.flatnonzero(own <= (2**64 - 1) // weight)
            hashes, first = np.unique(np.concatenate([hashes, own[kept]]), return_index=True)
            voxels = np.concatenate([voxels, chunk.positions[kept]])[first]
        bounds = Sample(np.concatenate([np.empty((0, 3)), *corners])).bounds()
        return cls(count, bounds, np.concatenate([np.empty((0, 3)), *points]), voxels, weight)

    def costs(self, per_point: float, per_voxel: float) -> tuple[np.ndarray, np.ndarray]:
        """Positions `[P + V, 3]`, and what those that each stands for cost."""
        costs = np.repeat([per_point, per_voxel], [len(self.points), len(self.voxels)])
        return np.concatenate([self.points, self.voxels]), self.weight * costs


def _voxel_hashes(chunk: Sample, voxel_size: float | np.ndarray) -> np.ndarray:
    """On a grid from 0, since the scene's corner is not known yet. That moves voxels and hardly changes their count."""
    hashes = np.zeros(len(chunk), np.uint64)
    axes = list(np.floor(np.divide(chunk.positions, voxel_size, order="F").T) + 0.0)
    if chunk.frames is not None:
        axes.append(chunk.frames.astype(np.float64))
    for axis, odd in zip(axes, _ODD_NUMBERS, strict=False):
        hashes ^= axis.view(np.uint64)
        hashes ^= hashes >> 32
        hashes *= odd
    return hashes
