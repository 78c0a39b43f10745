"""The logits of a scene within a memory budget: in one forward pass if it fits, and otherwise tile by tile.

A tile holds its points in the scene's order and lies on the scene's voxel grid. So it has the same voxels and input
features as the whole scene has there, and differs only in lacking what lies beyond its halo.
"""

import logging
import math
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from tempfile import gettempdir
from typing import Literal, NamedTuple

import numpy as np
import torch

from mink.data import Batch, Sample
from mink.data.preprocessing import report_unusable
from mink.data.sample import WITHHELD, concatenate, is_withheld, with_fields
from mink.engine.quantization import IGNORE_LABEL
from mink.errors import InputError, MinkWarning, check_number
from mink.inference.precision import AUTO, INT8, AutoPrecision, check_int8, faster_precisions
from mink.inference.segmenter import OnBatch, Segmenter
from mink.inference.tiling.plan import DensityEstimate, TilePlan, round_up
from mink.inference.tiling.receptive_field import NetworkProbe, ProbeError
from mink.inference.tiling.spill import ChunkedScene, SpilledArrays, SpillFiles, as_records, as_sample
from mink.inference.tta import View, Views
from mink.models import Traits, traits_of
from mink.progress import Progress
from mink.storage import scratch_beside
from mink.threads import in_threads, one_ahead

logger = logging.getLogger(__name__)

# The memory of a point in a tile, with the arrays that voxelise it, and of a point in a chunk that is read or written.
_TILE_POINT_BYTES, _CHUNK_POINT_BYTES = 140, 2000
_MAX_CHUNK_POINTS = 500_000
# For a network that can neither say nor be probed: about a MinkUNet34C's.
_ASSUMED_BYTES_PER_VOXEL = 4000
# The density estimate keeps one point and one voxel in this many: thousands a tile, which gives its size within 3%.
_WEIGHT_PER_GB = 200
# The default halo is this share of the receptive field. So few voxels cost little, and a shallow network needs them.
_DEFAULT_HALO_SHARE, _CHEAP_HALO = 1 / 4, 8
# In place of a point's index in the scene.
_IN_HALO = -1
_DECLARE_TRAITS = "Give the network a method traits() that returns a mink.models.Traits."


def no_progress(stage: str, done: int, total: int) -> None:
    """A `Progress` that shows nothing."""


def scratch_folder(beside: Path | None) -> AbstractContextManager[Path]:
    """A temporary folder for tiles, next to the path `beside` or else in the system's temporary folder."""
    return scratch_beside(beside or Path(gettempdir(), "mink-tiles"))


class _Tile(NamedTuple):
    """A tile's voxels, the rows of its own points among those of its halo, and their ascending indices in the scene."""

    batch: Batch
    core: np.ndarray
    points: np.ndarray


@dataclass(frozen=True)
class Tiling:
    """Runs a model, with its test-time augmentation, on scenes of any size. Prediction and evaluation both use it.

    Attributes:
        model: The model.
        backend: The engine backend that runs its network.
        views: The test-time augmentation.
        memory_gb: The budget for a scene's points and the network's activations.
        margin_voxels: The halo: a number of voxels, "full" for the receptive field, or None for the default.
        precision: The precision of the forward passes.
        progress: Is told of each stage.
        on_batch: Sees each forward pass of the plain view, with the labels of the halo and of unscored points ignored.
        may_exceed_budget: Whether to warn and go on, rather than refuse, if even the smallest tile is over the budget.
        auto_precision: What the `precision` "auto" has come to.
    """

    model: Segmenter
    backend: str
    views: Views
    memory_gb: float
    margin_voxels: int | Literal["full"] | None
    precision: str = "float32"
    progress: Progress = no_progress
    on_batch: OnBatch | None = None
    may_exceed_budget: bool = False
    auto_precision: AutoPrecision = field(default_factory=AutoPrecision)

    def __post_init__(self) -> None:
        if self.precision == INT8:
            check_int8(self.backend, self.model.device, is_calibrated=bool(self.model.int8_ranges))

    @property
    def chunk_points(self) -> int:
        """How many points to read or write at a time."""
        return int(np.clip(1e9 * self.memory_gb / _CHUNK_POINT_BYTES, 1000, _MAX_CHUNK_POINTS))

    @property
    def traits(self) -> Traits:
        """Those that the network declares, or else those that a probe measures."""
        return self._traits_and_certainty[0]

    @property
    def halo(self) -> int:
        """How many voxels beyond its own a tile sees."""
        if self.margin_voxels not in (None, "full"):
            return int(self.margin_voxels)
        if self.margin_voxels is None and self.model.usage.margin_voxels is not None:
            return self.model.usage.margin_voxels
        # A network's far neighbours count for little, but an input feature's may decide its value.
        for_features = self.model.preprocessing.reach
        for_network = round_up(self.traits.receptive_field + for_features, self.traits.stride) - for_features
        if self.margin_voxels is None:
            for_network = max(round(_DEFAULT_HALO_SHARE * for_network), min(for_network, _CHEAP_HALO))
        return for_features + for_network

    def logits(self, sample: Sample, beside: Path | None = None) -> tuple[np.ndarray, bool]:
        """The logits `[N, classes]` of a scene that is in memory, and whether it was tiled, next to `beside`."""
        scene = ChunkedScene.of(sample, self.chunk_points)
        if (density := self.density_if_too_large(scene)) is None:
            return self.whole(sample), False
        logits = self._zeros(len(sample))
        with scratch_folder(beside) as scratch:
            for first, of_chunk in zip(scene.starts, self.tiled(scene, density, scratch), strict=True):
                logits[first : first + len(of_chunk)] = of_chunk
        return logits, True

    def chunk_logits(self, scene: ChunkedScene, scratch: Path) -> Iterable[np.ndarray]:
        """The logits of each chunk, as `tiled` gives them, but from one forward pass if the scene fits."""
        if (density := self.density_if_too_large(scene)) is not None:
            return self.tiled(scene, density, scratch)
        logits = self.whole(concatenate(list(map(self._inputs, scene.chunks())), name=scene.name), scene.origin)
        return np.split(logits, scene.starts[1:])

    def density_if_too_large(self, scene: ChunkedScene) -> DensityEstimate | None:
        """None for a scene that is run whole. It is not even read if it would fit with a voxel for each point."""
        # A scan is mostly surfaces, so its voxels grow with the square of the scale.
        budget = 1e9 * self.memory_gb / max(1, *self.views.scales) ** 2
        if budget == math.inf or scene.points * (self._bytes_per_point + self._bytes_per_voxel) <= budget:
            return None
        density = self._density(scene, View(), np.zeros(3))
        if density.costs(self._bytes_per_point, self._bytes_per_voxel)[1].sum() <= budget:
            return None
        try:
            self.traits  # noqa: B018 - Runs the probe.
        except ProbeError as error:
            message = f"{error}, so {scene.name} is run whole and may exceed memory_gb. {_DECLARE_TRAITS}"
            warnings.warn(message, MinkWarning, stacklevel=2)
            return None
        return density

    def whole(self, sample: Sample, origin: np.ndarray | None = None) -> np.ndarray:
        """The logits `[N, classes]` from one pass for each view. A withheld or non-finite point gets zeros."""
        if not (wanted := len(sample) - int(is_withheld(sample).sum())):
            return self._zeros(len(sample))
        rows, usable = self._usable(sample)
        report_unusable(sample.name, len(usable), wanted)
        self.progress("Labelling", 0, len(sample))
        pivot = usable.bounds().mean(axis=0) if origin is None else origin
        found = self.views.average(
            self._forward(self.model._voxelized(view(usable, pivot), origin), number)
            for number, view in enumerate(self.views)
        )
        if len(usable) == len(sample):
            return found
        logits = self._zeros(len(sample))
        logits[rows] = found
        return logits

    def tiled(self, scene: ChunkedScene, density: DensityEstimate, scratch: Path) -> Iterable[np.ndarray]:
        """Run the network on every tile of `scene`, whose points and logits wait in the folder `scratch`.

        Returns:
            The logits `[n, classes]` of each chunk, read from `scratch`. A withheld or non-finite point gets zeros.
        """
        report_unusable(scene.name, density.count, scene.points - density.withheld)
        self._warn_of_inexact_tiles(scene.name)
        if len(self.views) > 1:
            scene = self._spilled(scene, SpillFiles(scratch / "inputs"))
        sums, pivot = (
            SpillFiles(scratch / "sums"),
            density.bounds.mean(axis=0) if scene.origin is None else scene.origin,
        )
        for number, view in enumerate(self.views):
            tiles, results = SpillFiles(scratch / f"tiles{number}"), SpillFiles(scratch / f"results{number}")
            in_view = density if view == View() else self._density(scene, view, pivot)
            origin = in_view.bounds[0] if scene.origin is None else scene.origin
            self._cut(scene, view, pivot, self._plan(scene.name, in_view, origin), origin, tiles)
            self._run_tiles(scene, tiles, origin, results, number)
            for chunk, logits in enumerate(map(self.views.weighted, self._in_order(scene, results))):
                sums.append(chunk, np.logaddexp(sums.pop(chunk), logits) if number else logits)
        return SpilledArrays(sums)

    def precision_for(self, batch: Batch) -> str:
        """`precision`, or for "auto" the one that a trial chooses, on this `batch` if none has yet."""
        if self.precision != AUTO:
            return self.precision
        candidates = faster_precisions(self.backend, self.model.device, bool(self.model.int8_ranges))
        return self.auto_precision.choose(
            batch, candidates, lambda part, name: self.model._batch_logits(part, self.backend, name)
        )

    @cached_property
    def _traits_and_certainty(self) -> tuple[Traits, bool]:
        declared = traits_of(self.model.network)
        return NetworkProbe(self.model, self.backend).traits() if declared is None else (declared, True)

    @cached_property
    def _bytes_per_voxel(self) -> float:
        declared = traits_of(self.model.network)
        try:
            return (declared and declared.bytes_per_voxel) or NetworkProbe(self.model, self.backend).bytes_per_voxel()
        except ProbeError:
            return _ASSUMED_BYTES_PER_VOXEL

    @property
    def _bytes_per_point(self) -> int:
        channels = sum(own.channels for own in self.model.preprocessing.features if not own.computes("of_voxels"))
        floats = 2 * channels + len(self.model.classes) * (2 if len(self.views) == 1 else 4)
        return _TILE_POINT_BYTES + 4 * floats

    def _warn_of_inexact_tiles(self, name: str) -> None:
        traits, is_certain = self._traits_and_certainty
        if traits.is_global:
            message = (
                "This network has a layer that sees the whole scene, such as instance norm, global pooling or "
                f"attention, so tiles change its result whatever the halo. Raise memory_gb to run {name} whole."
            )
        elif not is_certain:
            message = (
                "This network mixes voxels by other means than sparse convolution and pooling, such as attention, so "
                f"its receptive field could only be estimated, at {traits.receptive_field} voxels. The tiles of {name} "
                f"get a halo of {self.halo}. {_DECLARE_TRAITS}"
            )
        else:
            return
        warnings.warn(message, MinkWarning, stacklevel=3)

    def _zeros(self, points: int) -> np.ndarray:
        return np.zeros((points, len(self.model.classes)), dtype=np.float32)

    def _inputs(self, sample: Sample) -> Sample:
        """Only the arrays that the network, or the callback, will read."""
        inputs = self.model.preprocessing.inputs_only(sample).as_original()
        inputs = replace(inputs, voxels=None, extras=inputs.extras | {WITHHELD: is_withheld(sample)})
        return replace(inputs, labels=None, targets={}, scored=None) if self.on_batch is None else scored_only(inputs)

    def _usable(self, sample: Sample) -> tuple[np.ndarray, Sample]:
        """The indices and the inputs of the points that are not withheld, and whose inputs are finite."""
        inputs = self._inputs(sample)
        rows = np.flatnonzero(self.model.preprocessing.finite(inputs) & ~inputs.extras[WITHHELD])
        inputs = with_fields(inputs, extras={name: own for name, own in inputs.extras.items() if name != WITHHELD})
        return rows, inputs if len(rows) == len(inputs) else inputs.select(rows).as_original()

    def _forward(self, batch: Batch, view: int) -> np.ndarray:
        on_batch = self.on_batch if view == self.views.plain else None
        return self.model._batch_logits(batch, self.backend, self.precision_for(batch), on_batch)

    def _spilled(self, scene: ChunkedScene, files: SpillFiles) -> ChunkedScene:
        """A copy of the scene's inputs on disk. Each view reads them twice, and their source may be slow to decode."""
        for number, chunk in enumerate(scene.chunks()):
            files.append(number, as_records(**self._inputs(chunk).arrays()))
        return replace(scene, chunks=lambda: (as_sample(files.read(number), scene.name) for number in files))

    def _chunks(
        self, scene: ChunkedScene, view: View, pivot: np.ndarray, stage: str
    ) -> Iterator[tuple[np.ndarray, Sample]]:
        """The usable points of each chunk: their indices in the scene, and their inputs in `view`."""
        for first, chunk in zip(scene.starts, scene.chunks(), strict=True):
            self.progress(stage, first, scene.points)
            rows, usable = self._usable(chunk)
            yield first + rows, view(usable, pivot)

    def _density(self, scene: ChunkedScene, view: View, pivot: np.ndarray) -> DensityEstimate:
        withheld = 0

        def counted() -> Iterator[Sample]:
            nonlocal withheld
            for chunk in scene.chunks():
                withheld += int(is_withheld(chunk).sum())
                yield chunk

        chunks = (chunk for _, chunk in self._chunks(replace(scene, chunks=counted), view, pivot, "Surveying"))
        weight = math.ceil(_WEIGHT_PER_GB * self.memory_gb)
        density = DensityEstimate.of(chunks, self.model.preprocessing.voxel_shape, weight)
        return replace(density, withheld=withheld)

    def _plan(self, name: str, density: DensityEstimate, origin: np.ndarray) -> TilePlan:
        positions, costs = density.costs(self._bytes_per_point, self._bytes_per_voxel)
        voxels = self._voxels(positions, origin)
        plan_within = partial(TilePlan.plan, voxels, costs, stride=self.traits.stride, halo=self.halo)
        plan = plan_within(budget=1e9 * self.memory_gb)
        if plan.peak <= 1e9 * self.memory_gb:
            return plan
        # Rounded up, so that this much is enough.
        needed_gb = math.ceil(plan.peak / 1e7) / 100
        problem = (
            f"{name}: even the smallest tile needs about {needed_gb:g} GB with a halo of {self.halo} voxels, and "
            f"memory_gb is {self.memory_gb:g}."
        )
        if not self.may_exceed_budget:
            raise InputError(f"{problem} Raise it, or lower margin_voxels.")
        warnings.warn(f"{problem} Going on with tiles of that size.", MinkWarning, stacklevel=2)
        return plan_within(budget=plan.peak)

    def _cut(
        self, scene: ChunkedScene, view: View, pivot: np.ndarray, plan: TilePlan, origin: np.ndarray, tiles: SpillFiles
    ) -> None:
        """Append each point to every tile whose core or halo holds it."""

        def divide(numbered: tuple[np.ndarray, Sample]) -> list[tuple[str, np.ndarray]]:
            points, chunk = numbered
            records, parts = as_records(point=points, **chunk.arrays()), []
            for name, rows, in_core in plan.assign(self._voxels(chunk.positions, origin)):
                part = records.take(rows)
                part["point"][~in_core] = _IN_HALO
                if chunk.labels is not None:
                    part["labels"][~in_core] = IGNORE_LABEL
                parts.append((name, part))
            return parts

        for parts in in_threads(divide, self._chunks(scene, view, pivot, "Cutting"), threads=torch.get_num_threads()):
            for name, part in parts:
                tiles.append(name, part)

    def _voxels(self, positions: np.ndarray, origin: np.ndarray) -> np.ndarray:
        """Voxel coordinates `[3, N]`, as floats. The engine checks later that they fit int32."""
        return np.floor(self.model.preprocessing.on_grid(positions, origin).T, order="C")

    def _run_tiles(
        self, scene: ChunkedScene, tiles: SpillFiles, origin: np.ndarray, results: SpillFiles, view: int
    ) -> None:
        """Append the logits of each tile's core to the results of the chunks that its points came from."""
        if not view:
            logger.info(f"{scene.name}: {len(tiles.sizes):,} tiles, with a halo of {self.halo} voxels")
        middle = self._middle(scene, tiles, origin) if self.model.preprocessing.locate("position") else None
        stage = "Labelling" if len(self.views) == 1 else f"Labelling view {view + 1} of {len(self.views)}"
        sizes = list(tiles.sizes.values())

        # Functions of their own, so that a tile's arrays are freed as soon as they have been used.
        def prepare(name: str | int) -> _Tile | None:
            records = tiles.pop(name)
            if not len(core := np.flatnonzero(records["point"] != _IN_HALO)):
                return None
            points, sample = records["point"][core], as_sample(records, scene.name)
            del records
            return _Tile(self.model._voxelized(sample, origin, middle), core, points)

        def run(tile: _Tile | None) -> None:
            if tile is None:
                return
            chunks, rows = np.divmod(tile.points, scene.chunk_points)
            logits = self._forward(tile.batch, view).take(tile.core, axis=0)
            found, firsts = as_records(row=rows.astype(np.int32), logits=logits), np.flatnonzero(np.diff(chunks)) + 1
            for number, part in zip(chunks[np.append(0, firsts)].tolist(), np.split(found, firsts), strict=True):
                results.append(number, part)

        # The budget is the sum of the points' and the network's memory, so one tile of each fits it.
        with one_ahead(map(prepare, tiles), threads=torch.get_num_threads()) as prepared:
            for number in range(len(sizes)):
                self.progress(stage, sum(sizes[:number]), sum(sizes))
                run(next(prepared))

    def _middle(self, scene: ChunkedScene, tiles: SpillFiles, origin: np.ndarray) -> np.ndarray:
        """The mean over the whole scene of each voxel's first point, from which the feature `position` is measured."""
        total, count = np.zeros(3), 0
        for records in map(tiles.read, tiles):
            core = as_sample(records[records["point"] != _IN_HALO], scene.name)
            firsts = core.positions[self.model.preprocessing(core, origin=origin).index.numpy()]
            total, count = total + (firsts - origin).sum(axis=0), count + len(firsts)
        return origin + total / count

    def _in_order(self, scene: ChunkedScene, results: SpillFiles) -> Iterator[np.ndarray]:
        for number, first in enumerate(scene.starts):
            logits = self._zeros(min(scene.chunk_points, scene.points - first))
            if number in results.sizes:
                found = results.pop(number)
                logits[found["row"]] = found["logits"]
            yield logits


def check_limits(memory_gb: object, margin_voxels: object) -> None:
    """Refuse a memory budget or a halo that is not usable."""
    check_number("memory_gb", memory_gb, minimum=1e-6, maximum=1e6)
    if margin_voxels not in (None, "full"):
        check_number("margin_voxels, if not full or null,", margin_voxels, minimum=0, maximum=2**30, whole=True)


def scored_only(sample: Sample) -> Sample:
    """`sample` with the points that are only context, by its mask `scored`, labelled `IGNORE_LABEL` instead."""
    if sample.labels is None or sample.scored is None:
        return sample
    return replace(sample, labels=np.where(sample.scored, sample.labels, IGNORE_LABEL), scored=None)
