"""Cutting a part out of a scene."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from mink.data.sample import Sample
from mink.data.transforms.base import TRANSFORMS, Transform
from mink.engine.quantization import IGNORE_LABEL
from mink.errors import InputError, check_number


@TRANSFORMS.register("clip")
@dataclass(frozen=True, kw_only=True)
class Clip(Transform):
    """The paper's crop: a cube that reaches `radius` from the middle, moved by up to `shift` times each extent."""

    radius: float
    shift: Sequence[float] = (0.0, 0.0, 0.0)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check("radius")
        if np.array(self.shift, dtype=object).shape != (3,):
            raise InputError(f"Clip's shift is {self.shift!r}. Give a fraction for each of x, y and z.")
        for fraction in self.shift:
            check_number("Clip's shift", fraction, minimum=0, maximum=1)

    def apply(self, sample: Sample, rng: Generator) -> Sample:
        lowest, highest = sample.bounds()
        if (highest - lowest).max() < self.radius:
            return sample
        middle = (lowest + highest) / 2 + rng.uniform(-1, 1, 3) * self.shift * (highest - lowest)
        return sample.select(_inside(sample.positions, middle - self.radius, middle + self.radius))


@TRANSFORMS.register("sector")
@dataclass(frozen=True, kw_only=True)
class Sector(Transform):
    """A wedge of `angle` radians about the z axis, which in a sweep goes through the sensor. It precedes any move."""

    angle: float = math.pi / 2

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check("angle", maximum=2 * math.pi)

    def apply(self, sample: Sample, rng: Generator) -> Sample:
        return sample.select(np.flatnonzero(random_wedge(self.angle, rng)(sample)))


def random_wedge(angle: float, rng: Generator) -> Callable[[Sample], np.ndarray]:
    """A function that says which points of a sample lie in one wedge about the z axis."""
    start = rng.uniform(0, 2 * math.pi)
    return lambda sample: (np.arctan2(*sample.positions[:, :2].T.astype(np.float32)) - start) % (2 * math.pi) < angle


class Cropper:
    """Cuts upright square columns out of `scene`. What all of them need is found once."""

    def __init__(self, scene: Sample) -> None:
        self.scene, self._bounds = scene.as_original(), scene.bounds()[:, :2]
        self._plan = np.asfortranarray(scene.positions[:, :2])
        self._labelled = np.arange(len(scene)) if scene.labels is None else np.flatnonzero(scene.labels != IGNORE_LABEL)

    @property
    def nbytes(self) -> int:
        return self.scene.nbytes + self._plan.nbytes + self._labelled.nbytes

    def column(self, side: float, rng: Generator) -> Sample:
        """The points of a column, `side` wide, about a random labelled point.

        The column is moved inwards where it would overhang the scene, so a scene that fits is kept whole.
        """
        if not len(self._labelled):
            return self.scene.select(self._labelled)
        (lowest, highest), middle = self._bounds, self._plan[rng.choice(self._labelled)]
        start = np.minimum(middle - side / 2, highest - side).clip(min=lowest)
        return self.scene.select(_inside(self._plan, start, np.maximum(start + side, middle)))


def _inside(positions: np.ndarray, lowest: np.ndarray, highest: np.ndarray) -> np.ndarray:
    inside = np.ones(len(positions), dtype=bool)
    for column, low, high in zip(positions.T, lowest, highest, strict=True):
        inside &= (column >= low) & (column <= high)
    return np.flatnonzero(inside)
