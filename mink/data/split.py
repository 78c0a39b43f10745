"""The scenes of a dataset's split, read on demand: whole, in chunks, as crops or as temporal windows."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.random import Generator
from scipy.spatial import KDTree

from mink.data import kernels
from mink.data.cache import Cache, comes_in_chunks, header_points, read_chunks, read_source
from mink.data.classes import CANDIDATES, Classes, CodeMap
from mink.data.datasets import Dataset, Scene
from mink.data.features import RELATIVE_INTENSITY, mean_intensity, with_relative_intensity
from mink.data.preprocessing import Preprocessing
from mink.data.sample import INSTANCE, WITHHELD, Sample, is_withheld, with_fields, without_withheld
from mink.data.scene_file import CHUNK_POINTS, SceneFile
from mink.data.summary import DERIVED_FIELDS
from mink.data.transforms.mixing import holds_instance_ids
from mink.data.units import Units, conversion
from mink.data.windows import FrameGroup, Window, stack_frames
from mink.engine.quantization import IGNORE_LABEL
from mink.errors import InputError, MinkWarning, suggest

_PROBE_POINTS, _AREA_PROBES = 1000, 256


class Split:
    """A split's scenes as samples that are ready for `preprocessing`. No scene stays in memory.

    A sample has class numbers as its labels, only the fields that the features read, and its `targets`. Its
    positions are in the unit of `preprocessing`, and its withheld points are left out.

    Args:
        dataset: Lists and reads the scenes.
        split: The split's name, or several joined by `+`, as in `train+val`.
        classes: Maps the files' label codes to class numbers.
        preprocessing: Says which fields are read.
        cache: Where it has a scene, that is read from there. It is never written to.
        targets: The fields that become `Sample.targets`.
        units: Those of the scenes that declare none.
        converts: Whether units are read and converted at all.

    Attributes:
        listed: The `Scene` of each number.
        has_partial_labels: Whether a code means one of several classes. Samples then have the target `candidates`.
    """

    def __init__(
        self,
        dataset: Dataset,
        split: str,
        classes: Classes,
        preprocessing: Preprocessing,
        cache: Cache | None = None,
        targets: Sequence[str] = (),
        units: Units | None = None,
        *,
        converts: bool = True,
    ) -> None:
        self.dataset, self.split, self.classes, self.preprocessing = dataset, split, classes, preprocessing
        self.cache, self.targets = cache, tuple(targets)
        self.listed = [scene for part in dict.fromkeys(str(split).split("+")) for scene in list_split(dataset, part)]
        self._units, self._converts = units or Units(), converts
        self._factors, self._mean_intensities = dict[int, np.ndarray](), dict[int, float]()
        sources = {scene.source.name: scene.source for scene in self.listed if scene.source}
        self._code_maps = {
            name: CodeMap(classes, source.classes, f"data.sources.{name}.classes") for name, source in sources.items()
        }
        self.has_partial_labels = any(own.is_partial for own in self._code_maps.values())

    def __len__(self) -> int:
        return len(self.listed)

    def __getitem__(self, number: int) -> Sample:
        """A whole scene, without the points that are withheld or have a non-finite input."""
        if (file := self._open(number)) is None:
            return self.preprocessing.usable(without_withheld(self._prepared(self._read(number), number)))
        scene = without_withheld(self._prepared(file.read(self._keys(file)), number))
        return scene if self._is_finite(file) else self.preprocessing.usable(scene)

    def points(self, number: int) -> int:
        """How many rows `chunks` gives for a scene. Unless the cache or a header tells, the scene is read for that."""
        scene = self.listed[number]
        if self.cache is not None and (entry := self.cache.entry(scene)) and not entry.is_outdated:
            return entry.summary.points
        return header_points(scene) or sum(map(len, self._raw_chunks(number, CHUNK_POINTS)))

    def chunks(self, number: int, points: int) -> Iterator[Sample]:
        """A scene in its file's order, `points` rows at a time. A cached scene or a LAS file is never held whole.

        No row is dropped: a point that is withheld or has a non-finite input only loses its label.
        """
        for chunk in (self._prepared(raw, number) for raw in self._raw_chunks(number, points)):
            if chunk.labels is not None:
                counts = self.preprocessing.finite(chunk) & ~is_withheld(chunk)
                chunk = replace(chunk, labels=np.where(counts, chunk.labels, IGNORE_LABEL))
            yield chunk

    def inverse(self, number: int) -> np.ndarray | None:
        """For each point of the scene's file its row among the `chunks`, or -1. None if the reader left none out."""
        if (file := self._open(number)) is not None:
            return file.copy_of("inverse")
        return None if comes_in_chunks(self.listed[number]) else self._read(number).inverse

    def probe(self) -> Sample:
        """A few usable points of the first scene, which show that a network and the data fit each other."""
        parts = (self._finite_only(without_withheld(chunk)) for chunk in self.chunks(0, _PROBE_POINTS))
        return next((part for part in parts if len(part)), None) or self[0]

    def crop(self, number: int, side: float, rng: Generator) -> Sample:
        """As `crop_column` of the whole scene, but of a cached scene only the blocks within the crop are read."""
        if (file := self._open(number)) is None or "labels" not in file.keys:
            return crop_column(self[number], side, rng)
        middle = file.random_position(lambda codes: self.is_labelled(number, codes), rng)
        if middle is None:
            return without_withheld(self._prepared(file.read_part(self._keys(file), slice(0)), number))
        box = _column_about(middle, np.array(file.summary.bounds), side / self.factors(number)[0])
        crop = without_withheld(self._prepared(file.read_box(self._keys(file), *box), number))
        return crop if self._is_finite(file) else self._finite_only(crop)

    def encode(self, number: int, codes: np.ndarray) -> np.ndarray:
        """The class numbers of a scene's label `codes` `[N]`. A partial label gives `IGNORE_LABEL`."""
        source = self.listed[number].source
        return self.classes.encode(codes) if source is None else self._code_maps[source.name].labels(codes)

    def is_labelled(self, number: int, codes: np.ndarray) -> np.ndarray:
        """`[N]` bool: which of a scene's label `codes` mean a class, or one of several."""
        if (source := self.listed[number].source) is None:
            return self.classes.encode(codes) != IGNORE_LABEL
        return np.asarray(self._code_maps[source.name].candidates(codes).any(axis=1))

    def factors(self, number: int) -> np.ndarray:
        """`[3]`: what a scene's positions are multiplied by, to give them the unit of `preprocessing`."""
        if not self._converts:
            return np.ones(3)
        if number not in self._factors:
            scene = self.listed[number]
            declared = Units.of_files(scene.files)
            self._factors[number] = conversion(declared, self._units, self.preprocessing.unit, scene.name)
        return self._factors[number]

    def sequences(self, window: Window) -> list[list[int]]:
        """The scenes of each sequence, after checking that they can make windows like this."""
        sequences: dict[str | int, list[int]] = {}
        for number, scene in enumerate(self.listed):
            if scene.sequence is None and window.frames > 1:
                raise InputError(
                    f"The scene {scene.name} is no frame of a sequence, so there are no windows of {window.frames} "
                    "frames. Use a dataset of sequences, or a 3D network with no window."
                )
            sequences.setdefault(number if scene.sequence is None else scene.sequence, []).append(number)
        for sequence in sequences.values():
            # Missing poses are found now, and not after hours.
            self._pose(sequence[0]), self._pose(sequence[-1])
        return list(sequences.values())

    def groups(self, window: Window | None, *, scoring: bool) -> list[FrameGroup]:
        """The scenes that make up each sample. For `scoring` each scene counts once; in training, windows overlap."""
        if window is None:
            return [FrameGroup((number,)) for number in range(len(self))]
        divide = window.tiling if scoring else window.sliding
        groups = [group for sequence in self.sequences(window) for group in divide(sequence)]
        if (longest := max(len(group.scenes) for group in groups)) < window.frames:
            warnings.warn(
                f"No sequence of {self.split} is long enough for {window.frames} frames that are {window.spacing} "
                f"apart, so its windows have at most {longest}.",
                MinkWarning,
                stacklevel=2,
            )
        return groups

    def stacked(self, group: FrameGroup, frames: Sequence[Sample]) -> Sample:
        """The `frames` of `group`, aligned by their poses, as one cloud."""
        return stack_frames(frames, [self._pose(number) for number in group.scenes])

    def stacked_crop(
        self, group: FrameGroup, frames: Sequence[Sample], side: float, rng: Generator, *, at_object: bool
    ) -> Sample:
        """A column of the `stacked` frames about an object of one of them, or else about any place that it covers."""
        poses, anchor = [self._pose(number) for number in group.scenes], int(rng.integers(len(frames)))
        row = _object_row(frames[anchor], rng) if at_object else None
        if row is None and (row := _row_by_area(frames[anchor], rng)) is None:
            return crop_column(self.stacked(group, frames), side, rng)
        middles = np.linalg.solve(poses, poses[anchor] @ np.append(frames[anchor].positions[row], 1)[:, None])[:, :3, 0]

        def column(scene: Sample, middle: np.ndarray, reach: float) -> Sample:
            corner = np.array([reach, reach, np.inf])
            return scene.as_original().select(kernels.inside_box(scene.positions, middle - corner, middle + corner))

        # Frames are turned against each other, so each keeps more than half the column's diagonal.
        near = [column(frame, middle, 0.75 * side) for frame, middle in zip(frames, middles, strict=True)]
        return column(self.stacked(group, near), middles[0], side / 2)

    def no_labels(self) -> InputError:
        """The error for a split in which no point has a class."""
        first = next(self._raw_chunks(0, CHUNK_POINTS))
        found = "no labels" if first.labels is None else f"the codes {np.unique(first.labels)[:20].tolist()}"
        return InputError(
            f"No point of {self.split} has one of the classes {self.classes}: {first.name} has {found}. "
            "Use labelled files, or check data.classes and data.label_field."
        )

    @property
    def stored_fields(self) -> list[str]:
        """The fields of the files from which the network's inputs are made."""
        return ["intensity" if name == RELATIVE_INTENSITY else name for name in self.preprocessing.fields]

    def _open(self, number: int) -> SceneFile | None:
        return None if self.cache is None else self.cache.open(self.listed[number])

    def _keys(self, file: SceneFile) -> Sequence[str]:
        """The arrays to read. If a needed one is absent they are all, so that the error can list what there is."""
        special = {"color": "colors", "normal": "normals"}
        fields = {name: special.get(name, f"extras.{name}") for name in (*self.stored_fields, *self.targets)}
        if any(key not in file.keys and name not in DERIVED_FIELDS for name, key in fields.items()):
            return file.keys
        if file.summary.fields.get(WITHHELD, [0, 0])[1]:
            fields[WITHHELD] = f"extras.{WITHHELD}"
        return [key for key in file.keys if key in fields.values() or not key.startswith(("extras.", *special))]

    def _read(self, number: int) -> Sample:
        if (file := self._open(number)) is not None:
            return file.read(self._keys(file))
        return (read_source if self.cache is None else self.cache.read)(self.listed[number])

    def _raw_chunks(self, number: int, points: int) -> Iterator[Sample]:
        if (file := self._open(number)) is not None:
            for first in range(0, max(len(file), 1), points):
                yield file.read_part(self._keys(file), slice(first, first + points))
        elif comes_in_chunks(self.listed[number]):
            yield from read_chunks(self.listed[number], points)
        else:
            scene = self._read(number)
            for first in range(0, max(len(scene), 1), points):
                arrays = {key: values[first : first + points] for key, values in scene.arrays().items()}
                yield Sample.from_arrays(arrays, name=scene.name, label=scene.label)

    def _prepared(self, part: Sample, number: int) -> Sample:
        """A `part` of a scene as its reader gave it, made ready. Its withheld points are only flagged."""
        codes, source, withheld = part.labels, self.listed[number].source, is_withheld(part)
        # A scene with no labels has no targets either.
        names = [name for name in self.targets if codes is not None or name in part.extras]
        targets = part.targets | {name: _target(part, name) for name in names}
        if source is not None and codes is not None:
            withheld = withheld | np.isin(codes, source.exclude) if source.exclude else withheld
            if self.has_partial_labels:
                targets[CANDIDATES] = self._code_maps[source.name].candidates(codes)
        if ((factors := self.factors(number)) != 1).any():
            part = with_fields(part, positions=part.positions * factors)
        if RELATIVE_INTENSITY in self.preprocessing.fields and RELATIVE_INTENSITY not in part.extras:
            part = with_relative_intensity(part, self._mean_intensity(number))
        inputs = self.preprocessing.inputs_only(part)
        return with_fields(
            inputs,
            labels=None if codes is None else self.encode(number, codes),
            targets=targets,
            extras=inputs.extras | ({WITHHELD: withheld} if withheld.any() else {}),
        )

    def _mean_intensity(self, number: int) -> float:
        if number not in self._mean_intensities:
            self._mean_intensities[number] = mean_intensity(self._raw_chunks(number, CHUNK_POINTS))
        return self._mean_intensities[number]

    def _is_finite(self, file: SceneFile) -> bool:
        return all(map(file.summary.is_finite, self.stored_fields))

    def _finite_only(self, sample: Sample) -> Sample:
        finite = self.preprocessing.finite(sample)
        return sample if finite.all() else sample.select(np.flatnonzero(finite))

    def _pose(self, number: int) -> np.ndarray:
        pose = self.listed[number].pose
        return np.eye(4) if pose is None else pose()


def crop_column(scene: Sample, side: float, rng: Generator, *, at_object: bool = False) -> Sample:
    """The points of an upright square column, `side` wide, about a random labelled point of `scene`.

    With `at_object`, that is a point of an object, if the scene has one.
    """
    if not at_object or (row := _object_row(scene, rng)) is None:
        if not len(labelled := _labelled_rows(scene)):
            return scene.select(labelled)
        row = labelled[rng.integers(len(labelled))]
    box = _column_about(scene.positions[row], scene.bounds(), side)
    return scene.as_original().select(kernels.inside_box(scene.positions, *box))


def _labelled_rows(scene: Sample) -> np.ndarray:
    return np.arange(len(scene)) if scene.labels is None else np.flatnonzero(scene.labels != IGNORE_LABEL)


def _row_by_area(scene: Sample, rng: Generator) -> int | None:
    """Most points of a sweep lie by its sensor, and most mistakes far from it. So sparse places count for more."""
    if not len(labelled := _labelled_rows(scene)):
        return None
    rows = rng.choice(labelled, _AREA_PROBES)
    places = scene.positions[rows, :2]
    areas = KDTree(places).query(places, [3])[0][:, 0] ** 2
    return int(rng.choice(rows, p=areas / areas.sum() if areas.any() else None))


def _object_row(scene: Sample, rng: Generator) -> int | None:
    """An object's chance grows as the root of its size, so that neither a near bus nor far specks take all crops."""
    if scene.labels is None:
        return None
    rows = np.flatnonzero(scene.targets[INSTANCE] > 0)
    if not len(rows := rows[scene.labels[rows] != IGNORE_LABEL]):
        return None
    _, owners, sizes = np.unique(scene.targets[INSTANCE][rows], return_inverse=True, return_counts=True)
    weights = sizes[owners] ** -0.5
    return int(rng.choice(rows, p=weights / weights.sum()))


def _column_about(middle: np.ndarray, bounds: np.ndarray, side: float) -> tuple[np.ndarray, np.ndarray]:
    """Its corners. It is moved inwards where it would overhang the scene, so that a scene that fits is kept whole."""
    low = np.minimum(middle - side / 2, bounds[1] - side).clip(min=bounds[0])
    high = np.maximum(low + side, middle)
    low[2], high[2] = -np.inf, np.inf
    return low, high


def _target(scene: Sample, name: str) -> np.ndarray:
    """The field `name`, in a dtype that torch's losses take on any device."""
    if name not in scene.extras:
        raise InputError(f"{scene.name} has no field '{name}', which data.targets names. {suggest(name, scene.extras)}")
    values = scene.extras[name]
    if holds_instance_ids(name, values):
        # Text files and CloudCompare store ids as floats, with NaN for none.
        return np.nan_to_num(values, nan=0, posinf=0, neginf=0).astype(np.int64)
    return values.astype({"f": np.float32, "b": np.bool_}.get(values.dtype.kind, np.int64))


def list_split(dataset: Dataset, split: str) -> Sequence[Scene]:
    """A split's scenes, with a warning if the download is incomplete: its scores would not be the published ones."""
    scenes, published = dataset.scenes(split), dataset.published_size(split)
    if not scenes:
        raise InputError(f"The split {split} has no scenes. Check data.root.")
    if published not in (None, len(scenes)):
        message = f"The split {split} has {len(scenes):,} scenes here, and {published:,} in the published dataset."
        warnings.warn(message, MinkWarning, stacklevel=2)
    return scenes
