"""Where to cut a scene so that each tile, with its halo, fits in memory. Lengths are in voxels."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from mink.data import Sample

_ODD_NUMBERS = (0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0xD6E8FEB86659FD93)
# Bounds the search for a grid, since one stray point can make a box millions of tiles wide.
_MOST_PARTS_PER_BUDGET = 16


@dataclass(frozen=True)
class DensityEstimate:
    """Where a scene's points and voxels lie, from a random subsample of one in `weight` of each.

    Attributes:
        count: The exact number of points.
        bounds: `[2, 3]`, their exact bounding box.
        points: `[P, 3]`, the positions of the sampled points.
        voxels: `[V, 3]`, a position in each sampled voxel.
        weight: How many points or voxels each sampled one stands for.
        withheld: How many more points the scene has that are withheld.
    """

    count: int
    bounds: np.ndarray
    points: np.ndarray
    voxels: np.ndarray
    weight: int
    withheld: int = 0

    @classmethod
    def of(cls, chunks: Iterable[Sample], voxel_size: float | np.ndarray, weight: int) -> DensityEstimate:
        """Estimate in one pass. Voxels are sampled by their hash, so one that many chunks touch counts once."""
        rng = np.random.default_rng(0)
        count, corners, points = 0, [], []
        hashes, voxels = np.empty(0, np.uint64), np.empty((0, 3))
        for chunk in filter(len, chunks):
            count += len(chunk)
            corners.append(chunk.bounds())
            points.append(chunk.positions[rng.integers(weight, size=len(chunk)) == 0])
            chunk_hashes = _voxel_hashes(chunk, voxel_size)
            kept = np.flatnonzero(chunk_hashes <= (2**64 - 1) // weight)
            hashes, first = np.unique(np.concatenate([hashes, chunk_hashes[kept]]), return_index=True)
            voxels = np.concatenate([voxels, chunk.positions[kept]])[first]
        bounds = Sample(np.concatenate([np.empty((0, 3)), *corners])).bounds()
        return cls(count, bounds, np.concatenate([np.empty((0, 3)), *points]), voxels, weight)

    def costs(self, per_point: float, per_voxel: float) -> tuple[np.ndarray, np.ndarray]:
        """The sampled positions `[P + V, 3]`, and the bytes `[P + V]` of all that each one stands for."""
        costs = np.repeat([per_point, per_voxel], [len(self.points), len(self.voxels)])
        return np.concatenate([self.points, self.voxels]), self.weight * costs


def _voxel_hashes(chunk: Sample, voxel_size: float | np.ndarray) -> np.ndarray:
    """The grid starts at 0, since the scene's corner is not known yet. That hardly changes the number of voxels."""
    hashes = np.zeros(len(chunk), np.uint64)
    axes = list(np.floor(np.divide(chunk.positions, voxel_size, order="F").T) + 0.0)
    if chunk.frames is not None:
        axes.append(chunk.frames.astype(np.float64))
    for axis, odd in zip(axes, _ODD_NUMBERS, strict=False):
        hashes ^= axis.view(np.uint64)
        hashes ^= hashes >> 32
        hashes *= odd
    return hashes


@dataclass(frozen=True)
class Cut:
    """A plane across `axis` at the coordinate `at`. Each side holds a further cut, or None if it is a tile."""

    axis: int
    at: int
    below: Cut | None
    above: Cut | None


@dataclass(frozen=True)
class TilePlan:
    """A k-d tree whose leaves are the tiles. They fill all space, and a tile's name is its path from the root.

    Attributes:
        root: The first cut, or None if there is only one tile.
        halo: How far beyond its own voxels a tile sees.
        peak: The cost of the most expensive tile with its halo. It is over the budget if that tile is too small to cut.
    """

    root: Cut | None
    halo: int
    peak: float

    @classmethod
    def plan(cls, voxels: np.ndarray, costs: np.ndarray, *, budget: float, stride: int, halo: int) -> TilePlan:
        """Cut at multiples of `stride` until the `costs` `[N]` of each tile's `voxels` `[3, N]` fit `budget`."""
        # Thinner tiles would be nearly all halo, and save little memory for much time.
        thinnest = round_up(max(1, halo // 2), stride)
        tile_costs = [0.0]

        def cut(rows: np.ndarray, in_core: np.ndarray) -> Cut | None:
            if not in_core.any():
                return None
            needed, seen, core = costs[rows].sum(), voxels[:, rows], voxels[:, rows[in_core]]
            low, high = core.min(axis=1) // stride * stride, (core.max(axis=1) // stride + 1) * stride
            if needed <= budget or (high - low).max() < 2 * thinnest:
                tile_costs.append(needed)
                return None
            axis, share = _first_cut(needed / budget, np.ptp(seen, axis=1) + 1, (high - low) // thinnest, halo)
            even = np.quantile(seen[axis], share, weights=costs[rows], method="inverted_cdf")
            at = int(np.clip(round(even / stride) * stride, low[axis] + thinnest, high[axis] - thinnest))
            return Cut(axis, at, *(cut(*side) for side in _sides(voxels[axis], rows, in_core, at, halo)))

        root = cut(np.arange(len(costs)), np.ones(len(costs), dtype=bool))
        return cls(root, halo, max(tile_costs))

    def assign(self, voxels: np.ndarray) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        """Distribute `voxels` `[3, N]` over the tiles.

        Yields:
            For each tile that sees any of them: its name, their indices in order, and a mask that is True for those in
            the tile's core and False for those in its halo.
        """
        waiting = [("tile", self.root, np.arange(voxels.shape[1]), np.ones(voxels.shape[1], dtype=bool))]
        while waiting:
            name, cut, rows, in_core = waiting.pop()
            if not len(rows):
                continue
            if cut is None:
                yield name, rows, in_core
            else:
                below, above = _sides(voxels[cut.axis], rows, in_core, cut.at, self.halo)
                waiting += [(f"{name}1", cut.above, *above), (f"{name}0", cut.below, *below)]


def _first_cut(budgets: float, widths: np.ndarray, most_parts: np.ndarray, halo: int) -> tuple[int, float]:
    """The axis of a box's next cut, and the share of the box's cost that lies below it.

    It is the middle cut of the grid that would repeat the least work in its halos, if the cost lay evenly in the box.

    Args:
        budgets: The box's cost, as a multiple of what a tile may cost.
        widths: `[3]`, its sides, with the halo that it has from earlier cuts.
        most_parts: `[3]`, how often each side can be divided.
        halo: Each cut adds it to both sides.
    """
    axes = np.lexsort((widths, most_parts))[:0:-1]
    first, second = overlaps = np.minimum(2 * halo / widths[axes], 1)
    # One of n parts along an axis sees overlap + (1 - overlap) / n of it.
    along = np.arange(1, min(most_parts[axes[0]], _MOST_PARTS_PER_BUDGET * budgets) + 1)
    strips = first + (1 - first) / along
    across = np.ceil((1 - second) / (1 / (budgets * strips) - second).clip(min=1e-12)).clip(min=1)
    fits = (budgets * strips * second <= 1) & (across <= max(1, most_parts[axes[1]]))
    if not fits.any():
        return int(axes[0]), 0.5
    best = np.where(fits, along * strips * (across * second + 1 - second), np.inf).argmin()
    which = int(across[best] > along[best])
    parts, overlap = (along[best], across[best])[which], overlaps[which]
    return int(axes[which]), parts // 2 / parts * (1 - overlap) + overlap / 2


def _sides(
    coordinates: np.ndarray, rows: np.ndarray, in_core: np.ndarray, at: int, halo: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    """The `rows` that each side of a cut sees, with their core masks."""
    coordinates = coordinates[rows]
    sides = [(coordinates < at + halo, coordinates < at), (coordinates >= at - halo, coordinates >= at)]
    return [(rows.compress(seen), (in_core & inside).compress(seen)) for seen, inside in sides]


def round_up(value: int, multiple: int) -> int:
    """The smallest multiple of `multiple` that is at least `value`."""
    return -(-value // multiple) * multiple
