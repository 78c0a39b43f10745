"""A network's input features, by name: the fields of a file, and values computed from the points in or near a voxel."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from mink.data import kernels
from mink.data.readers import field_name
from mink.data.sample import Sample, with_fields
from mink.data.summary import DERIVED_FIELDS, Summary
from mink.data.terrain import (
    PROMINENCE_CHANNELS,
    PROMINENCE_REACH,
    above_terrain,
    find_strays,
    prominence,
    terrain_reach,
)
from mink.errors import InputError, check_number, suggest
from mink.registry import Registry

# Survey coordinates are whole centimetres or millimetres, so many would lie exactly on a voxel's face, on a side that
# rounding picks. The grid starts this share of a voxel lower, so that a scene gets the same voxels wherever it lies.
GRID_MARGIN = 1e-4
# The sides of the cells in which `above_ground` looks for the ground, in voxels. What is narrower than three cells
# stands on the ground: a bush, a car, a house.
GROUND_CELLS = (2, 4, 16)
# Likewise for `above_terrain`, in which what is narrower than about two cells stands on the ground.
TERRAIN_CELLS = (2, 4, 8, 24)
# The side of the cubes whose 3 by 3 by 3 give `wide_shape`, in voxels.
WIDE_CELL = 2
# The field that holds intensity as a multiple of its mean over the file.
RELATIVE_INTENSITY = "relative_intensity"
# Points that spread less than this many voxels across their longest axis are a line, which has no normal.
THINNEST_PLANE = 0.01

_SPELLINGS = {"colour": "color", "colors": "color", "rgb": "color", "normals": "normal"}


@dataclass(frozen=True)
class Voxelization:
    """How the N points of an augmented sample fall into M voxels. A `FeatureExtractor` computes from this.

    Attributes:
        points: The sample of N points, with the fields that the features read.
        voxels: `[M, D]` int32 voxel coordinates. A fourth axis is the frame.
        index: `[M]` int64, the first point of each voxel.
        inverse: `[N]` int64, the voxel of each point.
        origin: `[3]`, the corner of the grid.
        voxel_shape: `[3]`, a voxel's sides.
        average_points: Whether a voxel takes the mean of its points' values, or else its first point's.
    """

    points: Sample
    voxels: np.ndarray
    index: np.ndarray
    inverse: np.ndarray
    origin: np.ndarray
    voxel_shape: np.ndarray
    average_points: bool

    @cached_property
    def grid_positions(self) -> np.ndarray:
        """`[N, 3]` float64, the points in units of voxels. Rounded down, these are their voxel coordinates."""
        return kernels.to_grid(self.points.positions, self.origin, self.voxel_shape, GRID_MARGIN)

    @cached_property
    def counts(self) -> np.ndarray:
        """`[M]` int64, the number of points in each voxel."""
        return np.bincount(self.inverse, minlength=len(self.voxels))

    def reduce(self, values: np.ndarray) -> np.ndarray:
        """Turn per-point values into per-voxel ones: the first point's or the mean, as `average_points` says.

        Args:
            values: `[N]` or `[N, C]`.

        Returns:
            `[M]` or `[M, C]`. Means are float64.
        """
        if not self.average_points:
            return kernels.take_rows(values, self.index)
        if values.ndim == 1:
            return self.reduce(values[:, None])[:, 0]
        return kernels.voxel_means(values, self.inverse, len(self.voxels))

    @cached_property
    def _local_shapes(self) -> tuple[np.ndarray, np.ndarray]:
        return kernels.local_shapes(self.grid_positions, self.voxels, self.inverse, self.voxel_shape, THINNEST_PLANE)

    @cached_property
    def _centroids(self) -> tuple[np.ndarray, np.ndarray | None]:
        """The mean of each voxel's points `[M, 3]`, in voxel sides along z too, and each voxel's frame."""
        means = kernels.voxel_means(self.grid_positions, self.inverse, len(self.voxels))
        means[:, 2] *= self.voxel_shape[2] / self.voxel_shape[0]
        return means, self.voxels[:, 3] if self.voxels.shape[1] > 3 else None

    @cached_property
    def _strays(self) -> np.ndarray:
        middles, frames = self._centroids
        return find_strays(middles, self.counts, frames)


class FeatureExtractor:
    """Base class of computed input features. Register a subclass in `FEATURES`, and name it in `data.features`.

    A subclass overrides one of `of_points` and `of_voxels`. The network sees `(value - mean) / std`. A model file
    stores only the name, so the plugin must be loaded wherever the model is used.

    Attributes:
        channels: The number of values for each voxel.
        mean: Subtracted from the values.
        std: Divides them.
        fields: The fields of the files that it reads, such as `intensity` or `color`. Others are not loaded.
        reach: How many voxels away a point can change a voxel's value. Tiled prediction adds this to its halo.
        defaults: For those of `fields` that a file may lack, the value that its points then get.

    Example:
        >>> import numpy as np
        >>> from mink.data import FEATURES, Feature, FeatureExtractor, Preprocessing, Sample
        >>> @FEATURES.register("brightest")
        ... class Brightest(FeatureExtractor):
        ...     fields = ("intensity",)
        ...     def of_voxels(self, voxelization):
        ...         highest = np.zeros(len(voxelization.voxels))
        ...         np.maximum.at(highest, voxelization.inverse, voxelization.points.extras["intensity"])
        ...         return highest
        >>> cloud = Sample(np.zeros((2, 3)), extras={"intensity": np.array([3, 8])})
        >>> Preprocessing(0.1, (Feature.named("brightest"),))(cloud).features
        tensor([[8.]])
    """

    channels: ClassVar[int] = 1
    mean: ClassVar[float] = 0.0
    std: ClassVar[float] = 1.0
    fields: ClassVar[tuple[str, ...]] = ()
    reach: ClassVar[int] = 0
    defaults: ClassVar[Mapping[str, float]] = {}

    def of_points(self, sample: Sample, grid_positions: np.ndarray) -> np.ndarray:
        """Compute the feature for each point, after the crop and before any mix or augmentation.

        A voxel then takes the value of its first point, or the mean of its points, as it does for a field.

        Args:
            sample: The N points.
            grid_positions: `[N, 3]`, their positions in units of voxels.

        Returns:
            `[N, channels]`, or `[N]` for one channel.
        """
        raise NotImplementedError

    def of_voxels(self, voxelization: Voxelization) -> np.ndarray:
        """Compute the feature for each voxel, after the augmentation of the points.

        Args:
            voxelization: The points and their M voxels.

        Returns:
            `[M, channels]`, or `[M]` for one channel.
        """
        raise NotImplementedError

    def _finish(self, values: Any, voxels: Sample, voxel_size: float, middle: np.ndarray | None) -> np.ndarray:
        """The last step, on the `voxels` that augmentation has left. `values` are those of the methods above."""
        return values


FEATURES: Registry[FeatureExtractor] = Registry(
    "feature",
    """The computed input features that `data.features` can name. Any other name there is a field of the files.

    Register a subclass of `FeatureExtractor` that takes no arguments. Its own help has an example.

    Example:
        >>> from mink.data import FEATURES
        >>> FEATURES.create({"name": "estimated_normal"}).channels
        3
    """,
)


@FEATURES.register("constant")
class _Constant(FeatureExtractor):
    def _finish(self, values: Any, voxels: Sample, voxel_size: float, middle: np.ndarray | None) -> np.ndarray:
        return np.ones(len(voxels))


@FEATURES.register("color")
class _Color(FeatureExtractor):
    channels, mean, std, fields = 3, 127.5, 255.0, ("color",)

    def _finish(self, values: Any, voxels: Sample, voxel_size: float, middle: np.ndarray | None) -> np.ndarray:
        return field_values(voxels, self.fields[0])


@FEATURES.register("normal")
class _Normal(_Color):
    mean, std, fields = 0.0, 1.0, ("normal",)


@FEATURES.register("position")
class _Position(FeatureExtractor):
    channels = 3

    def _finish(self, values: Any, voxels: Sample, voxel_size: float, middle: np.ndarray | None) -> np.ndarray:
        if middle is None:
            middle = np.einsum("ij->j", voxels.positions) / max(len(voxels), 1)
        return kernels.to_grid(voxels.positions, np.multiply(middle, (1, 1, 0)), np.full(3, float(voxel_size)), 0.0)


@FEATURES.register("voxel_offset")
class _VoxelOffset(FeatureExtractor):
    channels, mean = 3, 0.5

    def of_voxels(self, voxelization: Voxelization) -> np.ndarray:
        places = voxelization.reduce(voxelization.grid_positions)
        return places - np.floor(places)


@FEATURES.register("estimated_normal")
class _EstimatedNormal(FeatureExtractor):
    channels, reach = 3, 1

    def of_voxels(self, voxelization: Voxelization) -> np.ndarray:
        return voxelization._local_shapes[1]


# The next three are logarithms, since a kerb and a roof, or a wall and a bush, differ by factors.
@FEATURES.register("point_count")
class _PointCount(FeatureExtractor):
    mean, std = 0.7, 0.7

    def of_voxels(self, voxelization: Voxelization) -> np.ndarray:
        return np.log(voxelization.counts)


@FEATURES.register("local_shape")
class _LocalShape(FeatureExtractor):
    channels, mean, reach = 3, -1.0, 1

    def of_voxels(self, voxelization: Voxelization) -> np.ndarray:
        return np.log(voxelization._local_shapes[0] + 0.02)


@FEATURES.register("wide_shape")
class _WideShape(FeatureExtractor):
    """In a sparse survey a voxel has no neighbours, and a roof shows as a plane only from further away."""

    channels, reach = 6, 2 * WIDE_CELL

    def of_voxels(self, voxelization: Voxelization) -> np.ndarray:
        middles, frames = voxelization._centroids
        places, cube = middles / WIDE_CELL, np.ones(3)
        cells, _, owners, _ = kernels.voxelize(
            places, frames, np.zeros(len(places), np.int64), -1, np.zeros(3), cube, 0
        )
        spreads, normals = kernels.local_shapes(places, cells, owners, cube, THINNEST_PLANE)
        return np.hstack([np.log(spreads + 0.01) + 1, normals]).astype(np.float32).take(owners, axis=0)


@FEATURES.register("above_ground")
class _AboveGround(FeatureExtractor):
    channels, mean, std = len(GROUND_CELLS), 1.5, 1.5
    # A point's own cell, the neighbours whose lowest points it takes, and theirs.
    reach = 3 * max(GROUND_CELLS)

    def of_points(self, sample: Sample, grid_positions: np.ndarray) -> np.ndarray:
        return kernels.above_ground(grid_positions, sample.frames, GROUND_CELLS)

    def _finish(self, values: Any, voxels: Sample, voxel_size: float, middle: np.ndarray | None) -> np.ndarray:
        return np.log1p(4 * values)


@FEATURES.register("above_terrain")
class _AboveTerrain(FeatureExtractor):
    channels, reach = len(TERRAIN_CELLS) + 1, terrain_reach(TERRAIN_CELLS)

    def of_voxels(self, voxelization: Voxelization) -> np.ndarray:
        middles, frames = voxelization._centroids
        heights = above_terrain(middles, voxelization._strays, frames, TERRAIN_CELLS).astype(np.float32)
        # Like a logarithm, but for points below the terrain too.
        return np.column_stack([np.arcsinh(4 * heights) / 2, voxelization._strays])


@FEATURES.register("prominence")
class _Prominence(FeatureExtractor):
    channels, mean, reach = PROMINENCE_CHANNELS, 0.5, PROMINENCE_REACH

    def of_voxels(self, voxelization: Voxelization) -> np.ndarray:
        middles, frames = voxelization._centroids
        return np.arcsinh(prominence(middles, voxelization._strays, frames) / 2)


@FEATURES.register("echoes")
class _Echoes(FeatureExtractor):
    channels, mean, std, fields = 2, 0.15, 0.35, ("return_number", "number_of_returns")
    defaults: ClassVar[Mapping[str, float]] = dict.fromkeys(fields, 1)

    def of_voxels(self, voxelization: Voxelization) -> np.ndarray:
        number, count = (voxelization.points.extras[name] for name in self.fields)
        # Numbers that were never filled in, or only one of the two, count as single returns.
        is_valid = (number >= 1) & (number <= count)
        flags = np.column_stack([is_valid & (number < count), is_valid & (number > 1)]).astype(np.float32)
        return voxelization.reduce(flags)


@FEATURES.register(RELATIVE_INTENSITY)
class _RelativeIntensity(FeatureExtractor):
    mean, std, fields = 1.0, 0.5, (RELATIVE_INTENSITY,)

    def _finish(self, values: Any, voxels: Sample, voxel_size: float, middle: np.ndarray | None) -> np.ndarray:
        # Reflectors and glints can be a hundred times brighter than all else.
        return field_values(voxels, RELATIVE_INTENSITY).clip(-4, 4)


BUILT_IN = tuple(FEATURES)


@dataclass(frozen=True)
class Feature:
    """One input of a network, with its scaling: the network sees `(value - mean) / std`.

    Attributes:
        name: A name in `FEATURES`, such as `color`, or else a field of the files, such as `intensity`.
        mean: Subtracted from the values. A field of several channels has a tuple, with a number for each.
        std: Divides them, and is a tuple if `mean` is.

    Example:
        >>> from mink.data import Feature
        >>> Feature.named("RGB")
        Feature(name='color', mean=127.5, std=255.0)
        >>> Feature.named("x", channels=2)
        Feature(name='x', mean=(0.0, 0.0), std=(1.0, 1.0))
    """

    name: str
    mean: Any
    std: Any

    def __post_init__(self) -> None:
        # JSON gives lists.
        for name in ("mean", "std"):
            if np.ndim(getattr(self, name)):
                object.__setattr__(self, name, tuple(map(float, getattr(self, name))))

    @classmethod
    def named(cls, name: str, *, channels: int = 1) -> Feature:
        """A registered feature with its own scaling, or a field that is not scaled.

        Training standardises a field by its mean and deviation over the training scenes, and finds its channels.

        Args:
            name: The feature or field. Other spellings work too, such as `ReturnNumber` and `rgb`.
            channels: The width of a field `[N, C]`, such as the `x` that `from_packed` gives.

        Returns:
            The feature.
        """
        check_number("A feature's channels", channels, minimum=1, whole=True)
        if name not in FEATURES:
            name = _SPELLINGS.get(canonical := field_name(str(name)), canonical)
        if extractor := cls(name, 0.0, 1.0).extractor:
            return cls(name, extractor.mean, extractor.std)
        return cls(name, 0.0, 1.0) if channels == 1 else cls(name, (0.0,) * channels, (1.0,) * channels)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Feature:
        """The reverse of `as_dict`."""
        if stored.get("plugin"):
            # This asks for the plugin if it is not loaded. The name would otherwise be taken for a field.
            FEATURES.create({"name": stored["name"]})
        return cls(stored["name"], stored["mean"], stored["std"])

    def as_dict(self) -> dict[str, Any]:
        """The plain values that a model file stores."""
        return asdict(self) | ({"plugin": True} if self.extractor and self.name not in BUILT_IN else {})

    @cached_property
    def extractor(self) -> FeatureExtractor | None:
        """What computes it, or None for a field."""
        return FEATURES.create({"name": self.name}) if self.name in FEATURES else None

    @property
    def channels(self) -> int:
        """The number of input channels that it fills."""
        return self.extractor.channels if self.extractor else np.size(self.mean)

    @cached_property
    def fields(self) -> tuple[str, ...]:
        """The fields of the files that it reads."""
        return tuple(self.extractor.fields) if self.extractor else (self.name,)

    @property
    def key(self) -> str:
        """The name under which its computed values travel among a sample's extras. No field's name starts so."""
        return f"_{self.name}"

    def computes(self, method: str) -> bool:
        """Whether its extractor has its own `method`, which is `of_points` or `of_voxels`."""
        inherited = getattr(FeatureExtractor, method)
        return getattr(type(self.extractor), method, inherited) is not inherited

    def unscaled(
        self, voxels: Sample, voxel_size: float, middle: np.ndarray | None
    ) -> tuple[np.ndarray, Sequence[float], Sequence[float]]:
        """Its values `[M, C]`, and the mean and deviation of each channel. `middle` `[3]` is as for `Preprocessing`."""
        if self.extractor is None:
            values = field_values(voxels, self.name)
        else:
            values = self.extractor._finish(voxels.extras.get(self.key), voxels, voxel_size, middle)
            if values is None:
                raise InputError(f"The feature '{self.name}' gives no values. Override of_points or of_voxels.")
            values = _as_columns(values)
        channels, is_scalar = values.shape[1], not isinstance(self.mean, tuple)
        # A field with one mean for all its channels may have any number of them.
        if (self.extractor or not is_scalar) and channels != self.channels:
            raise InputError(
                f"{voxels.name}: '{self.name}' has {channels} channels, and the model takes {self.channels}."
            )
        means, stds = (own if isinstance(own, tuple) else (float(own),) * channels for own in (self.mean, self.std))
        return values, means, stds

    def fitted(self, scenes: Sequence[Summary]) -> Feature:
        """A field standardised over `scenes`, channel by channel. A registered feature keeps its own scaling."""
        if self.extractor:
            return self
        moments = [scene.channels.get(self.name) or [scene.fields[self.name]] for scene in scenes]
        if len(widths := {len(own) for own in moments}) > 1:
            raise InputError(
                f"The field '{self.name}' has {min(widths)} channels in one training scene and {max(widths)} in "
                "another. Give it the same number in all."
            )
        means, stds = zip(*map(_pooled, zip(*moments, strict=True)), strict=True)
        return replace(self, mean=means, std=stds) if len(means) > 1 else replace(self, mean=means[0], std=stds[0])


def field_values(sample: Sample, name: str) -> np.ndarray:
    """`[N, C]`: a field of `sample`, its `color` or `normal`, or one of the `DERIVED_FIELDS`."""
    if name in sample.extras:
        return _as_columns(sample.extras[name])
    arrays = {"color": sample.colors, "normal": sample.normals, **sample.extras}
    available = {key: values for key, values in arrays.items() if values is not None}
    if name in available:
        return _as_columns(available[name])
    if name == RELATIVE_INTENSITY:
        return field_values(with_relative_intensity(sample, mean_intensity([sample])), name)
    if name in DERIVED_FIELDS:
        return DERIVED_FIELDS[name](sample.positions)[:, None]
    # An older model may know a field by a spelling that the readers no longer give.
    if field_name(name) in available:
        return _as_columns(available[field_name(name)])
    no_choice = {*arrays} if "intensity" in available else {*arrays, RELATIVE_INTENSITY}
    computed = [feature for feature in FEATURES if feature not in no_choice]
    raise InputError(
        f"{sample.name} has no '{name}' besides its labels, and the model takes that as input. Use files that have "
        f"it, or train with other data.features. {suggest(name, [*computed, *DERIVED_FIELDS, *available])}"
    )


def mean_intensity(chunks: Iterable[Sample]) -> float:
    """The mean of the finite intensities of a scene that comes in `chunks`."""
    total, count = 0.0, 0
    for chunk in chunks:
        values = field_values(chunk, "intensity")
        values = values[np.isfinite(values)]
        total, count = total + values.sum(dtype=np.float64), count + len(values)
    return float(total / max(count, 1))


def with_relative_intensity(part: Sample, mean: float) -> Sample:
    """A `part` of a scene whose mean intensity is `mean`. If that is 0, there is no contrast and every point gets 1."""
    intensity = field_values(part, "intensity")[:, 0]
    relative = (intensity / abs(mean) if mean else intensity + 1).astype(np.float32)
    return with_fields(part, extras={RELATIVE_INTENSITY: relative} | part.extras)


def _as_columns(values: np.ndarray) -> np.ndarray:
    return values[:, None] if values.ndim == 1 else values


def _pooled(moments: Sequence[Sequence[float]]) -> tuple[float, float]:
    """The mean and standard deviation of several sets of values, from each one's count, mean and variance."""
    counts, means, variances = np.array(moments).T
    mean = np.average(means, weights=counts)
    std = np.sqrt(np.average(variances + (means - mean) ** 2, weights=counts))
    # What is left of a constant field after rounding must not be blown up to an input.
    return float(mean), float(std) if std > 1e-12 * abs(mean) else 1.0
