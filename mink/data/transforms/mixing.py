"""Making one training sample of two, so that a network cannot learn a scene's layout by heart."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.random import Generator
from scipy.linalg import block_diag
from scipy.spatial.transform import Rotation

from mink.data.classes import Classes
from mink.data.sample import Sample, concatenate
from mink.data.transforms.base import Chance
from mink.data.transforms.cropping import random_wedge
from mink.data.transforms.geometry import Rotate
from mink.data.windows import moved_by
from mink.errors import InputError, choose
from mink.registry import Registry


@dataclass(frozen=True, kw_only=True)
class Mix(Chance, ABC):
    @abstractmethod
    def apply(self, first: Sample, second: Sample, rng: Generator) -> Sample:
        """Of two samples that have rows, and the same arrays."""

    def for_classes(self, classes: Classes) -> Self:
        """With any names of classes among its arguments turned into their numbers."""
        return self


MIXES: Registry[Mix] = Registry("mix")


@MIXES.register("mix3d")
@dataclass(frozen=True, kw_only=True)
class Mix3D(Mix):
    """Both whole, the second turned at random and put in the middle of the first (Nekrasov et al., 2021)."""

    probability: float = 0.8

    def apply(self, first: Sample, second: Sample, rng: Generator) -> Sample:
        second = Rotate().apply(second, rng)
        move = first.positions.mean(axis=0) - second.positions.mean(axis=0)
        return _joined(first, replace(second, positions=second.positions + move))


@MIXES.register("laser_mix")
@dataclass(frozen=True, kw_only=True)
class LaserMix(Mix):
    """Bands of elevation from two sweeps in turn (Kong et al., 2023). The angles are KITTI's, in radians."""

    probability: float = 0.5
    fewest_bands: int = 3
    most_bands: int = 6
    lowest: float = math.radians(-25)
    highest: float = math.radians(3)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check("fewest_bands", minimum=2, whole=True)
        self.check("most_bands", minimum=self.fewest_bands, maximum=1000, whole=True)
        self.check("lowest", minimum=-math.pi / 2)
        self.check("highest", minimum=self.lowest, maximum=math.pi / 2)

    def apply(self, first: Sample, second: Sample, rng: Generator) -> Sample:
        bands = rng.integers(self.fewest_bands, self.most_bands, endpoint=True)
        borders, kept = np.linspace(self.lowest, self.highest, bands + 1)[1:-1], rng.integers(2)

        def is_first_s(sample: Sample) -> np.ndarray:
            x, y, z = sample.positions.T.astype(np.float32)
            return np.searchsorted(borders, np.arctan2(z, np.sqrt(x * x + y * y))) % 2 == kept

        return _joined(_where(first, is_first_s(first)), _where(second, ~is_first_s(second)))


@MIXES.register("polar_mix")
@dataclass(frozen=True, kw_only=True)
class PolarMix(Mix):
    """A wedge of `angle` radians of one sweep in place of the other's (Xiao et al., 2022).

    The other sweep's points of the classes in `paste` are added `copies` times, at turns spread about the sensor.
    """

    probability: float = 0.5
    angle: float = math.pi
    paste: Sequence[str | int] = ()
    copies: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check("angle", maximum=2 * math.pi)
        self.check("copies", minimum=1, maximum=100, whole=True)
        if not isinstance(self.paste, list | tuple):
            raise InputError(f"PolarMix's paste is {self.paste!r}. Give a list of classes, such as [car, person].")

    def for_classes(self, classes: Classes) -> Self:
        numbers = {name: number for number, name in enumerate(classes.names)}
        return replace(self, paste=[choose(numbers, str(name), "A class in PolarMix's paste") for name in self.paste])

    def apply(self, first: Sample, second: Sample, rng: Generator) -> Sample:
        inside = random_wedge(self.angle, rng)
        parts = [_where(second, inside(second))]
        if self.paste and second.labels is not None:
            objects = _where(second, np.isin(second.labels, self.paste))
            # Each in its own share of the circle, and none where the wedge has put the objects already.
            for yaw in (np.arange(self.copies) + rng.uniform(0.1, 0.9, self.copies)) * math.tau / self.copies:
                parts.append(moved_by(objects, block_diag(Rotation.from_euler("z", yaw).as_matrix(), 1)))
        return _joined(_where(first, ~inside(first)), concatenate(parts, name=second.name))


def _where(sample: Sample, kept: np.ndarray) -> Sample:
    return sample.select(np.flatnonzero(kept))


def _joined(first: Sample, second: Sample) -> Sample:
    return concatenate([first, second], name=f"{first.name} mixed with {second.name}")
