"""Inputs that a point's surroundings give: its height above the ground, and the shape of the points near it.

Lengths are in voxels. The frames of a window do not see each other, so a stream gives the same values.
"""

from functools import cache

import numpy as np
import torch

from mink.engine.axes import as_int32
from mink.engine.coordinates import Coordinates, kernel_map
from mink.engine.kernels import Kernel
from mink.engine.operators.convolution import conv
from mink.engine.tensor import SparseTensor

# The sides of the ground's cells. What is narrower than three cells stands on it: a bush, a car, a house.
GROUND_CELLS = (2, 4, 16)
# A point's own cell, the neighbours whose lowest points it takes, and theirs.
GROUND_REACH = 3 * max(GROUND_CELLS)
SHAPE_REACH = 1

_SQUARE, _CUBE = Kernel.cube(3, dimension=2), Kernel.cube(3, dimension=3)
# The entries of a symmetric 4 by 4 matrix: the count, three sums, and six sums of products.
_ROWS, _COLUMNS = np.triu_indices(4)
# Points that spread less than this across their longest axis are a line, which has no normal.
_THINNEST = 0.01


def above_ground(grid: np.ndarray, frames: np.ndarray | None) -> np.ndarray:
    """`[N, 3]`: the height of the points `grid` `[N, 3]` above the ground at each size of cell.

    The ground is the morphological opening of the cells' lowest points, which follows slopes and steps.
    """
    heights = np.ascontiguousarray(grid[:, 2])
    cells, owners, lowest = _rows(np.floor(grid[:, :2]), frames), np.arange(len(grid)), heights
    found, last_side = [], 1
    for side in GROUND_CELLS:
        cells[:, 1:] //= side // last_side
        coordinates, _, inverse = Coordinates.unique(cells)
        lowest = _lowest(lowest, inverse.numpy(), len(coordinates))
        cells, owners, last_side = coordinates.rows.clone(), inverse.numpy()[owners], side
        pairs = kernel_map(coordinates, coordinates, _SQUARE).pairs()
        sources, targets = pairs.sources.numpy(), pairs.targets.numpy()
        eroded = _lowest(lowest[sources], targets, len(lowest))
        found.append(heights + _lowest(-eroded[sources], targets, len(lowest))[owners])
    return np.stack(found, axis=1)


def local_shapes(
    grid: np.ndarray, voxels: np.ndarray, inverse: np.ndarray, sides: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The principal axes of the points in the 27 voxels about each of the `voxels` `[M, D]`.

    `inverse` `[N]` is the voxel of each point of `grid` `[N, 3]`. Gives the standard deviations `[M, 3]` along the
    axes, least first, and the first axis `[M, 3]`: a unit normal that points upwards, or zeros where there is no plane.
    The normal is that of the scene, in which a voxel has the `sides` `[3]`.
    """
    terms = [np.ones(len(grid)), *(axis - np.floor(axis) for axis in grid.T)]
    products = (terms[row] * terms[column] for row, column in zip(_ROWS, _COLUMNS, strict=True))
    own = np.stack([np.bincount(inverse, product, len(voxels)) for product in products], axis=1)
    rows = _rows(voxels[:, :3], voxels[:, 3] if voxels.shape[1] > 3 else None)
    sums = conv(SparseTensor(torch.as_tensor(own).double(), rows), torch.tensor(_shifts()), _CUBE).features
    moments = np.empty((4, 4, len(voxels)))
    moments[_ROWS, _COLUMNS] = moments[_COLUMNS, _ROWS] = (sums / sums[:, :1]).numpy().T
    variances, normals = _principal_axes(moments[1:, 1:] - moments[0, 1:, None] * moments[0, None, 1:])
    normals /= (sides / sides.max())[:, None]
    normals /= np.sqrt(np.square(normals).sum(axis=0)) + 1e-300
    spreads = np.sqrt(variances.clip(min=0))
    return spreads.T, (normals * np.where(normals[2] < 0, -1, 1) * (spreads[1] > _THINNEST)).T


def _rows(cells: np.ndarray, frames: np.ndarray | None) -> torch.Tensor:
    rows = np.column_stack([np.zeros(len(cells)) if frames is None else frames, cells])
    return as_int32(torch.as_tensor(rows), "The voxels")


def _lowest(values: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    lowest = np.full(count, np.inf)
    np.minimum.at(lowest, groups, values)
    return lowest


@cache
def _shifts() -> np.ndarray:
    """`[27, 10, 10]`: weights that take a neighbour's moments about its own corner to ones about the centre's."""
    moves = np.tile(np.eye(4), (len(_CUBE), 1, 1))
    moves[:, 1:, 0] = _CUBE.offsets
    units = np.zeros((len(_ROWS), 4, 4))
    units[np.arange(len(_ROWS)), _ROWS, _COLUMNS] = units[np.arange(len(_ROWS)), _COLUMNS, _ROWS] = 1
    return np.einsum("kia,mab,kjb->kmij", moves, units, moves)[:, :, _ROWS, _COLUMNS]


def _principal_axes(covariances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rising eigenvalues `[3, M]` of `[3, 3, M]`, and a vector of the first. LAPACK takes several times as long."""
    identity, mean = np.eye(3)[:, :, None], np.trace(covariances) / 3
    centred = covariances - mean * identity
    size = np.sqrt(np.square(centred).sum(axis=(0, 1)) / 6)
    determinant = (centred[0] * np.cross(centred[1], centred[2], axis=0)).sum(axis=0)
    angle = np.arccos((determinant / (2 * size**3 + 1e-300)).clip(-1, 1)) / 3
    values = mean + 2 * size * np.cos(angle + np.array([[1], [2], [0]]) * (2 * np.pi / 3))
    # The vector is at right angles to all rows of this matrix, and the longest of their cross products is the surest.
    rows = covariances - values[0] * identity
    products = np.cross(rows, np.roll(rows, 1, axis=0), axis=1)
    return values, products[np.square(products).sum(axis=1).argmax(axis=0), :, np.arange(len(mean))].T
