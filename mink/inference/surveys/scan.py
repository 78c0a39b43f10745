"""One scan on its way through a model: from its reader's chunks to the network's input, and from logits to codes."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
import torch

from mink.data import Preprocessing, Sample
from mink.data.datasets.folder import USUAL_LABEL_FIELDS
from mink.data.features import RELATIVE_INTENSITY, mean_intensity, with_relative_intensity
from mink.data.sample import WITHHELD, concatenate, is_withheld, with_fields, without_withheld
from mink.errors import InputError, MinkWarning
from mink.inference.familiarity import ScanProfile
from mink.inference.surveys.ground import GroundSurface
from mink.inference.surveys.noise import NoiseMap
from mink.inference.surveys.rules import Coder, LabelRules
from mink.inference.tiling.spill import ChunkedScene, SpillFiles, as_records, as_sample
from mink.threads import in_threads

# The side of the ground surface's cells, in voxels.
_GROUND_CELL = 2
# The field with the code that a point gets whatever the network says, and its value for all other points.
_FIXED, _FREE = "_fixed_code", np.iinfo(np.int32).min


@dataclass(frozen=True)
class Labelled:
    """The result for N consecutive points of a scan.

    Attributes:
        positions: `[N, 3]`, in the file's unit.
        logits: `[N, classes]`, which are zero for the points that the network did not see.
        codes: `[N]` int64, as they are written.
        confidence: `[N]` float32, the probability of the predicted class.
        heights: `[N]` float32 above the predicted ground in the file's unit, if they were asked for.
        is_predicted: `[N]` bool, False for the points that kept their code or are noise.
    """

    positions: np.ndarray
    logits: np.ndarray
    codes: np.ndarray
    confidence: np.ndarray
    heights: np.ndarray | None
    is_predicted: np.ndarray


@dataclass(frozen=True)
class Context:
    """The points of adjacent files around a scan, as `ScanInputs` gives them, and a corner of their common grid."""

    parts: Sequence[Sample]
    origin: np.ndarray


class ScanInputs:
    """Reads a scan once, and keeps what a model needs of it, in the model's unit.

    Args:
        name: What messages call the scan.
        chunks: Its points, as a reader gives them. All but the last are equally long.
        factors: `[3]`, what takes its positions to the model's unit.
        preprocessing: The model's.
        rules: They say which points keep their code.
        scratch: A new folder in which the points wait, or None to keep them in memory.

    Attributes:
        profile: The scan's statistics.
        lengths: The number of points in each chunk.
    """

    def __init__(
        self,
        name: str,
        chunks: Iterable[Sample],
        factors: np.ndarray,
        preprocessing: Preprocessing,
        rules: LabelRules,
        scratch: Path | None = None,
    ) -> None:
        self.name, self._factors, self._preprocessing, self._rules = name, factors, preprocessing, rules
        self.profile, self.lengths = ScanProfile(preprocessing), list[int]()
        self._files, self._held = None if scratch is None else SpillFiles(scratch), list[Sample]()
        self._context: Context | None = None
        self._noise: NoiseMap | None = None
        for number, chunk in enumerate(map(self._reduced, chunks)):
            self.profile.add(chunk)
            self.lengths.append(len(chunk))
            if self._files is None:
                self._held.append(chunk)
            else:
                self._files.append(number, as_records(**chunk.arrays()))
        self._mean_intensity = None
        if RELATIVE_INTENSITY in preprocessing.fields and RELATIVE_INTENSITY not in next(self._stored()).extras:
            self._mean_intensity = mean_intensity(self._stored())

    @staticmethod
    def fields_read(preprocessing: Preprocessing) -> list[str]:
        """The fields of a scan that matter to a model with this `preprocessing`."""
        for_relative = ["intensity"] * (RELATIVE_INTENSITY in preprocessing.fields)
        return [*preprocessing.fields, *for_relative, WITHHELD, *USUAL_LABEL_FIELDS]

    def chunks(self) -> Iterator[Sample]:
        """The scan's own points as input for the network, with those that are none marked as withheld."""
        for chunk in self._stored():
            if self._mean_intensity is not None:
                chunk = with_relative_intensity(chunk, self._mean_intensity)
            yield self._without_noise(chunk)

    def scene(self, context: Context | None, chunk_points: int) -> ChunkedScene:
        """What the network is run on: the scan's points, and after them those of its `context`."""
        self._context = context
        if self._rules.noise and (density := self.profile.density):
            positions = (without_withheld(chunk).positions for chunk in self._with_context())
            self._noise = NoiseMap(positions, density, self._preprocessing.unit or 1)
        points = sum(self.lengths) + sum(map(len, context.parts if context else ()))
        origin = context.origin if context else None
        return ChunkedScene(
            self.name, points, chunk_points, lambda: _in_chunks(self._with_context(), chunk_points), origin
        )

    def labelled(self, logits: Iterable[np.ndarray], coder: Coder, *, with_heights: bool) -> Iterator[Labelled]:
        """The result for each of the scan's own chunks, from the `logits` of `scene`, which are read twice."""
        ground = self._ground(logits, coder.ground()) if with_heights or coder.splits_by_height else None

        def label(with_logits: tuple[Sample, np.ndarray]) -> Labelled:
            chunk, own = with_logits
            check_finite(own)
            labels, confidence, heights = own.argmax(axis=1), confidence_of(own), None
            if ground is not None:
                heights = np.zeros(len(chunk), np.float32)
                rows = slice(None) if with_heights else np.flatnonzero(coder.needs_height(labels))
                heights[rows] = ground.heights(chunk.positions[rows])
            is_predicted = chunk.extras[_FIXED] == _FREE
            codes = np.where(is_predicted, coder(labels, confidence, heights), chunk.extras[_FIXED])
            heights = (heights / self._factors[2]).astype(np.float32) if with_heights and heights is not None else None
            return Labelled(chunk.positions / self._factors, own, codes, confidence, heights, is_predicted)

        chunks = zip(self.chunks(), _cut(logits, self.lengths), strict=True)
        yield from in_threads(label, chunks, threads=min(torch.get_num_threads(), len(self.lengths)))

    def _ground(self, logits: Iterable[np.ndarray], label: int) -> GroundSurface:
        surface = GroundSurface(_GROUND_CELL * self._preprocessing.voxel_size)
        lengths = [*self.lengths, *map(len, self._context.parts if self._context else ())]
        for chunk, own in zip(self._with_context(), _cut(logits, lengths), strict=True):
            # A point that the network did not see has logits of zero, and so the first class.
            surface.add(chunk.positions[(own.argmax(axis=1) == label) & (own[:, label] != own[:, label - 1])])
        if surface.is_empty and not all(is_withheld(chunk).all() for chunk in self.chunks()):
            message = f"{self.name}: no point was found to be ground, so heights are unknown, and taken to be great."
            warnings.warn(message, MinkWarning, stacklevel=2)
        return surface

    def _stored(self) -> Iterator[Sample]:
        if (files := self._files) is None:
            return iter(self._held)
        return (as_sample(files.read(number), self.name) for number in files)

    def _with_context(self) -> Iterator[Sample]:
        return chain(self.chunks(), map(self._without_noise, self._context.parts if self._context else ()))

    def _reduced(self, chunk: Sample) -> Sample:
        rules, withheld = self._rules, is_withheld(chunk)
        fixed = np.full(len(chunk), _FREE, np.int32)
        if (rules.keep or rules.exclude or withheld.any()) and (codes := self._own_codes(chunk)) is not None:
            withheld = withheld | np.isin(codes, rules.exclude)
            is_kept = (withheld | np.isin(codes, rules.keep)) & (abs(codes) < 2**31)
            fixed[is_kept] = codes[is_kept]
        if (self._factors != 1).any():
            chunk = with_fields(chunk, positions=chunk.positions * self._factors)
        inputs = self._preprocessing.inputs_only(chunk).as_original()
        extras = inputs.extras | {WITHHELD: withheld, _FIXED: fixed}
        if RELATIVE_INTENSITY in extras and RELATIVE_INTENSITY not in chunk.extras:
            # It is relative to the whole scan, and not to this chunk.
            del extras[RELATIVE_INTENSITY]
            extras["intensity"] = chunk.extras["intensity"]
        return with_fields(inputs, extras=extras, labels=None, scored=None, voxels=None, targets={})

    def _own_codes(self, chunk: Sample) -> np.ndarray | None:
        name = next((name for name in USUAL_LABEL_FIELDS if name in chunk.extras), None)
        if name is None and (self._rules.keep or self._rules.exclude):
            raise InputError(
                f"{self.name} has no field {' or '.join(USUAL_LABEL_FIELDS)}, so no code to keep or to exclude. "
                "Leave out keep and exclude."
            )
        return None if name is None else chunk.extras[name].astype(np.float64)

    def _without_noise(self, chunk: Sample) -> Sample:
        if self._noise is None:
            return chunk
        withheld, fixed = chunk.extras[WITHHELD], chunk.extras[_FIXED]
        codes = np.zeros(len(chunk), np.int32)
        codes[~withheld] = self._noise.codes(chunk.positions[~withheld])
        marks = {WITHHELD: withheld | (codes > 0), _FIXED: np.where((codes > 0) & (fixed == _FREE), codes, fixed)}
        return with_fields(chunk, extras=chunk.extras | marks)


def confidence_of(logits: np.ndarray) -> np.ndarray:
    """The largest softmax probability of each row. torch's softmax would round differently with the thread count."""
    # Classes come first, since a few long rows are reduced many times faster than many short ones.
    by_class = np.array(logits.T, order="C")
    by_class -= by_class.max(axis=0)
    return 1 / np.exp(by_class, out=by_class).sum(axis=0)


def check_finite(logits: np.ndarray) -> None:
    """Refuse a network's output that has a NaN or an infinity in it."""
    if not np.isfinite(logits).all():
        raise InputError(
            "The network's output is not finite. Check the input for no-data values such as 1e308, and the model "
            "for a run that diverged. With precision=float16, activations may have overflowed: use bfloat16."
        )


def _in_chunks(parts: Iterable[Sample], points: int) -> Iterator[Sample]:
    """The rows of `parts`, `points` at a time."""
    waiting: list[Sample] = []
    for part in parts:
        first = 0
        while first < len(part):
            end = first + points - sum(map(len, waiting))
            waiting.append(
                Sample.from_arrays({key: own[first:end] for key, own in part.arrays().items()}, name=part.name)
            )
            first = end
            if sum(map(len, waiting)) == points:
                yield waiting[0] if len(waiting) == 1 else concatenate(waiting, name=waiting[0].name)
                waiting = []
    if waiting:
        yield concatenate(waiting, name=waiting[0].name)


def _cut(arrays: Iterable[np.ndarray], lengths: Iterable[int]) -> Iterator[np.ndarray]:
    """The first rows of `arrays`, in parts of the given `lengths`."""
    source = iter(arrays)
    rest = next(source)
    for length in lengths:
        parts = [rest]
        while sum(map(len, parts)) < length:
            parts.append(next(source))
        joined = np.concatenate(parts) if len(parts) > 1 else rest
        yield joined[:length]
        rest = joined[length:]
