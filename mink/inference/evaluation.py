"""Scoring a model on a split. Validation during training, the end of a run and `mink evaluate` all call this."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from mink.data import Sample, Window
from mink.data.cache import comes_in_chunks
from mink.data.sample import concatenate
from mink.data.split import Split
from mink.data.windows import FrameGroup
from mink.errors import InputError, MinkWarning
from mink.inference.familiarity import ScanProfile
from mink.inference.metrics import Scores, confusion_matrix
from mink.inference.precision import AUTO, check_precision
from mink.inference.segmenter import OnBatch, Segmenter
from mink.inference.streaming import StreamingPredictor, find_streaming_obstacle
from mink.inference.tiling.predict import Tiling, check_limits, scored_only, scratch_folder
from mink.inference.tiling.spill import ChunkedScene
from mink.inference.tta import Views

_MOST_UNLIKE_SCENES = 5


@dataclass(frozen=True)
class Tally:
    """What some scenes contribute to a split's score. The tallies of several ranks add up.

    Attributes:
        confusion: `[classes, classes]` counts of points.
        unlabelled: How many scenes have no labels.
        protocol: How the scenes were run, for `metrics.json`: what `Evaluation.protocol` gives, with the number of
            `tiled_scenes` and, if there are any, their `halo_voxels`.
        preview: Some random points of the split's first scene and their predicted classes, if they were asked for.
    """

    confusion: np.ndarray
    unlabelled: int
    protocol: dict[str, Any]
    preview: tuple[Sample, np.ndarray] | None = None

    def __add__(self, other: "Tally") -> "Tally":
        tiled = {"tiled_scenes": self.protocol["tiled_scenes"] + other.protocol["tiled_scenes"]}
        return Tally(
            self.confusion + other.confusion,
            self.unlabelled + other.unlabelled,
            self.protocol | other.protocol | tiled,
            self.preview or other.preview,
        )

    def scores(self, scenes: Split) -> Scores | None:
        """The scores of the split `scenes`, which this tally must cover, or None if its labels are withheld."""
        if self.unlabelled == len(scenes):
            return None
        if not self.confusion.any():
            raise scenes.no_labels()
        if self.unlabelled:
            message = f"{self.unlabelled:,} of the {len(scenes):,} scenes have no labels, and are not in the score."
            warnings.warn(message, MinkWarning, stacklevel=2)
        return Scores(scenes.classes, self.confusion)


class SceneLogits(NamedTuple):
    """The result for one scene of a split.

    Attributes:
        number: The scene's index in the split.
        points: How many points `parts` has in all.
        parts: Consecutive points with their logits `[n, classes]`. There is one part, unless the scene is read in
            chunks. They can be read once, and only until the next scene is asked for.
        inverse: Gives each point of the scene's file its row in the parts, or -1. It gives None if none was left out.
        is_tiled: Whether the network ran on tiles.
    """

    number: int
    points: int
    parts: Iterable[tuple[Sample, np.ndarray]]
    inverse: Callable[[], np.ndarray | None]
    is_tiled: bool

    @classmethod
    def in_memory(cls, number: int, scene: Sample, logits: np.ndarray, is_tiled: bool = False) -> "SceneLogits":
        """The result for a scene that was read whole."""
        return cls(number, len(scene), [(scene, logits)], lambda: scene.inverse, is_tiled)


@dataclass(frozen=True)
class Evaluation:
    """How a model is run over a split, so that each point is scored exactly once.

    Attributes:
        backend: The engine backend that runs the network.
        average: For a 3D model, the window of frames over which its logits are averaged.
        predictions: The folder for predictions, in the dataset's own format. Scenes with no labels always get them.
        predict_all: Whether scenes with labels get them too.
        views: The test-time augmentation. None is the model's own.
        memory_gb: A scene or window that needs more memory is tiled, as by a `Predictor`. None never tiles.
        margin_voxels: The tiles' halo, as for a `Predictor`.
        scratch: A path next to which tiles wait on disk. None uses the system's temporary folder.
        precision: The precision of the forward passes, as for a `Predictor`.
        warns_of_unlike_scenes: Whether the first few scenes that are unlike the model's training data get a warning.
    """

    backend: str = "auto"
    average: Window | None = None
    predictions: Path | None = None
    predict_all: bool = False
    views: Views | None = None
    memory_gb: float | None = 2.0
    margin_voxels: int | Literal["full"] | None = None
    scratch: Path | None = None
    precision: str = "float32"
    warns_of_unlike_scenes: bool = False

    def __post_init__(self) -> None:
        check_limits(1 if self.memory_gb is None else self.memory_gb, self.margin_voxels)
        check_precision(self.precision, for_scenes=True)

    def __call__(self, model: Segmenter, scenes: Split) -> Scores | None:
        """Score `model` on all the `scenes`. None if their labels are withheld."""
        return self.tally(model, scenes).scores(scenes)

    def protocol(self, model: Segmenter) -> dict[str, Any]:
        """Choose how to run `model`, with a warning if it is causal and yet cannot be streamed.

        Returns:
            The protocol's `name` and parameters. A 3D model gets `scenes` or `temporal_average`. A 4D model gets
            `streaming` if it can be streamed, and otherwise `windows`, with the reason in `not_streamed_because`.
        """
        window = model.preprocessing.window
        if window is None:
            return {"name": "scenes"} if self.average is None else {"name": "temporal_average", **vars(self.average)}
        if self.average is not None:
            raise InputError("Temporal averaging is for 3D networks, and this one is 4D. Drop average.frames.")
        if (obstacle := find_streaming_obstacle(model)) is None:
            return {"name": "streaming", "spacing": window.spacing}
        if obstacle.is_causal:
            message = f"This causal model is run on windows of {window.frames} frames, and not streamed: "
            warnings.warn(message + obstacle.reason, MinkWarning, stacklevel=2)
        return {"name": "windows", **vars(window), "not_streamed_because": obstacle.reason}

    def tally(
        self,
        model: Segmenter,
        scenes: Split,
        share: slice = slice(None),
        *,
        on_batch: OnBatch | None = None,
        preview_points: int = 0,
    ) -> Tally:
        """Run `model` over `scenes`, count its results, and write the predictions that are wanted.

        Args:
            model: The model.
            scenes: The split.
            share: Which scenes, windows or streamed sequences to take, such as one rank's.
            on_batch: Called with the named outputs and the batch of each forward pass of the plain view. Voxels that
                another pass scores, such as a tile's halo, are labelled `IGNORE_LABEL`.
            preview_points: The most points of the split's first scene to keep in `Tally.preview`.
        """
        protocol, tiling = self.protocol(model), self._tiling(model, on_batch)
        classes = len(model.classes)
        confusion = np.zeros((classes, classes), dtype=np.int64)
        unlabelled, tiled, written, preview = 0, 0, 0, None
        warnings_left = _MOST_UNLIKE_SCENES * self.warns_of_unlike_scenes
        for result in self._results(protocol, tiling, scenes, share):
            sampler = _PreviewSampler(result.points, 0 if result.number else preview_points)
            predicted, has_labels, profile = [], False, ScanProfile(model.preprocessing)
            for part, logits in result.parts:
                if self.precision == "float16" and not np.isfinite(logits).all():
                    message = "Some logits are not finite in float16, so their points are mislabelled. Use bfloat16."
                    warnings.warn(message, MinkWarning, stacklevel=2)
                labels = logits.argmax(axis=1)
                if (truth := scored_only(part).labels) is not None:
                    confusion += confusion_matrix(truth, labels, classes)
                    has_labels = True
                sampler.add(part, labels)
                if warnings_left:
                    profile.add(part)
                predicted.append(labels.astype(np.min_scalar_type(classes)))
            for problem in (problems := profile.problems(model.usage.densities)):
                warnings.warn(f"{scenes.listed[result.number].name}: {problem}", MinkWarning, stacklevel=2)
            warnings_left -= bool(problems)
            unlabelled, tiled, preview = unlabelled + (not has_labels), tiled + result.is_tiled, preview or sampler()
            if self.predictions is not None and (self.predict_all or not has_labels):
                codes = model.classes.decode(_for_every_point(np.concatenate(predicted), result.inverse()))
                scenes.dataset.write_prediction(scenes.listed[result.number], codes, self.predictions)
                written += 1
        if written and protocol.get("frames", 1) > 1:
            warnings.warn(
                "These predictions saw later frames of their window. A benchmark that allows only past scans, such as "
                "SemanticKITTI's multi-scan task, needs a model that is streamed (time=causal).",
                MinkWarning,
                stacklevel=2,
            )
        protocol |= {"tiled_scenes": tiled} | ({"halo_voxels": tiling.halo} if tiled else {})
        if tiling.auto_precision.chosen:
            protocol["chosen_precision"] = tiling.auto_precision.chosen
        return Tally(confusion, unlabelled, protocol, preview)

    def logits(self, model: Segmenter, scenes: Split) -> Iterator[SceneLogits]:
        """Run `model` over `scenes` as `tally` does, and yield each scene's logits."""
        return self._results(self.protocol(model), self._tiling(model, None), scenes, slice(None))

    def _tiling(self, model: Segmenter, on_batch: OnBatch | None) -> Tiling:
        views, memory_gb = self.views or model.views, self.memory_gb or math.inf
        tiling = Tiling(model, self.backend, views, memory_gb, self.margin_voxels, self.precision, on_batch=on_batch)
        # A budget that is too small must not cost a finished training run its score.
        return replace(tiling, may_exceed_budget=True)

    def _results(self, protocol: dict[str, Any], tiling: Tiling, scenes: Split, share: slice) -> Iterator[SceneLogits]:
        if protocol["name"] == "streaming":
            yield from _streamed(tiling, scenes, share)
            return
        run = self._scene if protocol["name"] == "scenes" else self._window
        for group in scenes.groups(self.average or tiling.model.preprocessing.window, scoring=True)[share]:
            yield from run(tiling, scenes, group)

    def _scene(self, tiling: Tiling, scenes: Split, group: FrameGroup) -> Iterator[SceneLogits]:
        (number,), size = group.scenes, tiling.chunk_points
        listed, read_chunks = scenes.listed[number], partial(scenes.chunks, number, size)
        if (scenes.cache is None or scenes.cache.open(listed) is None) and not comes_in_chunks(listed):
            # Each pass over its chunks would decode the whole scene again.
            scene = scenes[number]
            yield SceneLogits.in_memory(number, scene, *tiling.logits(scene, self.scratch))
            return
        chunked = ChunkedScene(listed.name, scenes.points(number), size, read_chunks)
        if (density := tiling.density_if_too_large(chunked)) is None:
            scene = scenes[number]
            yield SceneLogits.in_memory(number, scene, tiling.whole(scene))
            return
        with scratch_folder(self.scratch) as scratch:
            parts = zip(read_chunks(), tiling.tiled(chunked, density, scratch), strict=True)
            yield SceneLogits(number, chunked.points, parts, partial(scenes.inverse, number), is_tiled=True)

    def _window(self, tiling: Tiling, scenes: Split, group: FrameGroup) -> Iterator[SceneLogits]:
        frames = [scenes[number] for number in group.scenes]
        # An earlier window has scored the frames that are here as context.
        masked = [replace(frame, labels=None) if at < group.context else frame for at, frame in enumerate(frames)]
        logits, is_tiled = tiling.logits(scenes.stacked(group, masked), self.scratch)
        by_frame = np.split(logits, np.cumsum([len(frame) for frame in frames[:-1]], dtype=np.int64))
        for result in list(zip(group.scenes, frames, by_frame, strict=True))[group.context :]:
            yield SceneLogits.in_memory(*result, is_tiled)


def _streamed(tiling: Tiling, scenes: Split, share: slice) -> Iterator[SceneLogits]:
    """Ranks take whole sequences. Each test-time view is a stream of its own, transformed about the sensor."""
    assert tiling.model.preprocessing.window is not None
    sequences = scenes.sequences(tiling.model.preprocessing.window)
    if (precision := tiling.precision) == AUTO:
        precision = tiling.precision_for(tiling.model._voxelized(scenes[0]))
    predictor = StreamingPredictor(tiling.model, backend=tiling.backend, precision=precision)
    views = tiling.views
    # The copies share one network, and `reset` gives each a history of its own.
    streams = [(view, copy(predictor), tiling.on_batch if at == views.plain else None) for at, view in enumerate(views)]
    for sequence in sequences[share]:
        for _, stream, _ in streams:
            stream.reset()
        for number in sequence:
            frame, find_pose = scenes[number], scenes.listed[number].pose
            inputs, pose = scored_only(frame), np.eye(4) if find_pose is None else find_pose()
            logits = (
                stream.push(view(inputs, np.zeros(3)), view.of_pose(pose), on_batch=on_batch)
                for view, stream, on_batch in streams
            )
            yield SceneLogits.in_memory(number, frame, views.average(logits))


def _for_every_point(labels: np.ndarray, inverse: np.ndarray | None) -> np.ndarray:
    """A point that was left out still needs its line in a submission. Its -1 finds the first class."""
    return labels if inverse is None else np.pad(labels, (0, 1))[inverse]


class _PreviewSampler:
    """Keeps up to `wanted` random points, always the same ones, of a scene of `points` that passes by in parts."""

    def __init__(self, points: int, wanted: int) -> None:
        self._rows = np.sort(np.random.default_rng(0).choice(points, min(points, wanted), replace=False))
        self._kept: list[tuple[Sample, np.ndarray]] = []

    def add(self, part: Sample, predicted: np.ndarray) -> None:
        rows, later = np.split(self._rows, [np.searchsorted(self._rows, len(part))])
        self._rows = later - len(part)
        if len(rows):
            self._kept.append((part.select(rows).as_original(), predicted[rows]))

    def __call__(self) -> tuple[Sample, np.ndarray] | None:
        if not self._kept:
            return None
        parts, predicted = zip(*self._kept, strict=True)
        return concatenate(parts, name=parts[0].name), np.concatenate(predicted)
