"""A network's inputs, by name. Each comes from the points of a voxel, or from those about it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mink.data.readers import field_name
from mink.data.sample import Sample
from mink.data.summary import DERIVED_FIELDS, Summary
from mink.errors import InputError, suggest

# name: (channels, mean, standard deviation). Any other name is a field, with one channel.
BUILT_IN = {
    "constant": (1, 0.0, 1.0),
    "color": (3, 127.5, 255.0),
    "normal": (3, 0.0, 1.0),
    "voxel_offset": (3, 0.5, 1.0),
    "position": (3, 0.0, 1.0),
    "point_count": (1, 0.7, 0.7),
    "estimated_normal": (3, 0.0, 1.0),
    "local_shape": (3, -1.0, 1.0),
    "above_ground": (3, 1.5, 1.5),
}
COMPUTED = ("constant", "voxel_offset", "position", "point_count", "estimated_normal", "local_shape", "above_ground")
# What `Preprocessing` leaves among a sample's extras for these, in voxels. Positions count from the grid's corner.
GRID_POSITIONS, SPREADS, ABOVE_GROUND = "_grid_positions", "_spreads", "_above_ground"
COUNTS, NORMALS = "_counts", "_normals"
_SPELLINGS = {"colour": "color", "colors": "color", "rgb": "color", "normals": "normal"}


@dataclass(frozen=True)
class Feature:
    """The network sees `(value - mean) / std`."""

    name: str
    mean: float
    std: float

    @classmethod
    def named(cls, name: str) -> Feature:
        """A built-in feature with its fixed scaling, or a field that is not scaled until it is `fitted`."""
        name = field_name(str(name))
        name = _SPELLINGS.get(name, name)
        _, mean, std = BUILT_IN.get(name, (1, 0.0, 1.0))
        return cls(name, mean, std)

    @property
    def channels(self) -> int:
        return BUILT_IN[self.name][0] if self.name in BUILT_IN else 1

    def stored(self, sample: Sample) -> np.ndarray | None:
        """The values `[N, channels]` that come from the file, or None for a feature that is computed."""
        if self.name in COMPUTED:
            return None
        if self.name in DERIVED_FIELDS and self.name not in sample.extras:
            return DERIVED_FIELDS[self.name](sample.positions)[:, None]
        arrays = {"color": sample.colors, "normal": sample.normals, **sample.extras}
        available = {name: values for name, values in arrays.items() if values is not None}
        if self.name not in available:
            raise InputError(
                f"{sample.name} has no '{self.name}' besides its labels, and the model takes that as input. Use files "
                "that have it, or train with other data.features. "
                f"{suggest(self.name, [*COMPUTED, *DERIVED_FIELDS, *available])}"
            )
        return available[self.name].reshape(len(sample), self.channels)

    def values(self, sample: Sample, voxel_size: float, middle: np.ndarray | None = None) -> np.ndarray:
        """`[N, channels]` float32, for a voxelised sample. `middle` `[3]` replaces the mean of its positions."""
        values = self.stored(sample)
        if values is None:
            values = self._computed(sample, voxel_size, middle)
        return ((values.astype(np.float64) - self.mean) / self.std).astype(np.float32)

    def fitted(self, scenes: Sequence[Summary]) -> Feature:
        """A field standardised over `scenes`, so that its unit does not matter. Built-in features stay as they are."""
        if self.name in BUILT_IN:
            return self
        counts, means, variances = np.array([scene.fields[self.name] for scene in scenes]).T
        mean = np.average(means, weights=counts)
        std = np.sqrt(np.average(variances + (means - mean) ** 2, weights=counts))
        # What is left of a constant field after rounding must not be blown up to an input.
        return replace(self, mean=float(mean), std=float(std) if std > 1e-12 * abs(mean) else 1.0)

    def _computed(self, sample: Sample, voxel_size: float, middle: np.ndarray | None) -> np.ndarray:
        if self.name == "constant":
            return np.ones((len(sample), 1))
        if self.name == "voxel_offset":
            return sample.extras[GRID_POSITIONS] % 1
        if self.name == "estimated_normal":
            return sample.extras[NORMALS]
        # Logarithms, since a kerb and a roof, or a wall and a bush, differ by factors.
        if self.name == "point_count":
            return np.log(sample.extras[COUNTS])[:, None]
        if self.name == "local_shape":
            return np.log(sample.extras[SPREADS] + 0.02)
        if self.name == "above_ground":
            return np.log1p(4 * sample.extras[ABOVE_GROUND])
        if middle is None:
            middle = sample.positions.sum(axis=0) / max(len(sample), 1)
        return (sample.positions - middle * (1, 1, 0)) / voxel_size
