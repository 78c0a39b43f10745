"""Rigid and scaling changes, about the middle of the sample. z is up."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator
from scipy.spatial.transform import Rotation

from mink.data.sample import Sample
from mink.data.transforms.base import TRANSFORMS, Transform


@TRANSFORMS.register("rotate")
@dataclass(frozen=True, kw_only=True)
class Rotate(Transform):
    """Turn by up to `yaw` about z and up to `tilt` about x and y, in radians, composed in a random order."""

    yaw: float = math.pi
    tilt: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check("yaw")
        self.check("tilt")

    def apply(self, sample: Sample, rng: Generator) -> Sample:
        limits = np.array([self.tilt, self.tilt, self.yaw])
        first, second, third = Rotation.from_rotvec(rng.permutation(np.diag(rng.uniform(-limits, limits)))).as_matrix()
        return _moved(sample, third @ second @ first)


@TRANSFORMS.register("scale")
@dataclass(frozen=True, kw_only=True)
class Scale(Transform):
    """Scale all axes alike, by a factor within `spread` of 1."""

    spread: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check("spread", maximum=0.9)

    def apply(self, sample: Sample, rng: Generator) -> Sample:
        return _moved(sample, np.eye(3), scale=rng.uniform(1 - self.spread, 1 + self.spread))


@TRANSFORMS.register("flip")
@dataclass(frozen=True, kw_only=True)
class Flip(Transform):
    """Mirror x, y and, with `time`, a temporal window's frames: each in half of the cases."""

    probability: float = 0.95
    time: bool = True

    def apply(self, sample: Sample, rng: Generator) -> Sample:
        x, y, time = rng.choice([-1, 1], size=3)
        if self.time and sample.frames is not None and time < 0:
            sample = replace(sample, frames=sample.frames.max() - sample.frames)
        return _moved(sample, np.diag([x, y, 1.0]))


def _moved(sample: Sample, orthogonal: np.ndarray, *, scale: float = 1.0) -> Sample:
    middle = np.mean(sample.bounds(), axis=0)
    normals = None if sample.normals is None else apply_matrix(sample.normals, orthogonal).astype(np.float32)
    centred = np.subtract(sample.positions, middle, order="F")
    return replace(sample, positions=apply_matrix(centred, scale * orthogonal) + middle, normals=normals)


def apply_matrix(vectors: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """`[N, 3]`, stored column by column: NumPy is several times faster on long columns than on rows of three."""
    # Not `@`: BLAS would start threads of its own, which then spin on the cores that the network needs.
    return np.einsum("ij,jn->in", matrix, np.ascontiguousarray(vectors.T)).T
