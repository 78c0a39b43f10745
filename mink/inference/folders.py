"""Labelling a folder of scans. A bad file is reported and the rest go on, and finished files are not labelled again."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from mink.data import Dataset, Sample, Scene, read_scan
from mink.data.datasets.semantickitti import sweep_pose
from mink.data.readers import ScanFile
from mink.data.split import Split
from mink.data.writers import Fields
from mink.errors import InputError, MinkWarning
from mink.inference.evaluation import Evaluation
from mink.inference.predictor import Prediction, Predictor
from mink.inference.surveys.jobs import clashes, outputs_of, real_path, sequence_folder, share_of
from mink.inference.surveys.labeller import ContextOf, OnResult, ignore_result, no_context, remove_leftovers
from mink.inference.surveys.neighbours import Survey
from mink.inference.surveys.report import Report
from mink.storage import scratch_beside

logger = logging.getLogger(__name__)

# Labels a scan, tells the callback of each chunk's result, and returns the number of points that it wrote.
_Task = Callable[[OnResult], int]

# The side of the places whose confidence the report compares, in voxels.
_PLACE_VOXELS = 16


@dataclass(frozen=True)
class FolderReport:
    """What `label_folder` did. A file that is in none of these lists but may hold points is named in a warning.

    Attributes:
        written: The outputs that were written.
        skipped: The outputs that existed already, and were left as they are.
        failed: The inputs that could not be labelled, each with its error message.
    """

    written: list[Path]
    skipped: list[Path]
    failed: dict[Path, str]


def label_folder(
    predictor: Predictor,
    source: str | Path,
    target: str | Path,
    *,
    field: str | None = None,
    confidence: bool | str = False,
    columns: Sequence[str] | None = None,
    overwrite: bool = False,
    height: bool | str = False,
    context: bool | None = None,
    shard: str | None = None,
    report: bool = False,
) -> FolderReport:
    """Label every scan under a folder, as `Predictor.label_file` does, into the same place under another folder.

    The sweeps in a folder `velodyne/` go to `predictions/`, as in SemanticKITTI. A 4D model takes them as one sequence.

    Args:
        predictor: What labels the scans.
        source: The folder of scans, which is searched at any depth, or a glob pattern such as `tiles/*.laz`. No scan
            is ever changed.
        target: The folder for the outputs. If it lies within `source`, what it holds is no input.
        field: The name of a new field for the class, as for `label_file`.
        confidence: Whether to add the class's probability, or the name of its field, as for `label_file`.
        columns: The names of the columns of text and `.bin` files, as for `label_file`.
        overwrite: Whether to label a scan again whose output exists.
        height: Whether to add the height above the predicted ground, or the name of its field, as for `label_file`.
        context: Whether LAS and LAZ files that adjoin see each other's borders, on one voxel grid, so that no seam
            shows. None is the model's own choice.
        shard: "K/N" labels only the K-th of N equal shares of the scans, counted from 1. The others are still context.
        report: Whether to leave `report.html` and `report.json` in `target`. They cover earlier runs and other shards.

    Returns:
        Which files were written, skipped or could not be labelled. One bad file raises no error.
    """
    source, target, fields = Path(source).expanduser(), Path(target).expanduser(), Fields(field, confidence, height)
    if fields.height:
        predictor.labeller.coder.ground()
    outputs = outputs_of(source, target, fields)
    own = share_of(list(outputs), shard)
    result = FolderReport([], [], {scan: message for scan, message in clashes(outputs).items() if scan in own})
    for message in result.failed.values():
        logger.error("%s", message)
    # A killed run may have left scratch for a file that is now skipped, or no longer among the inputs.
    for folder in {output.parent for output in outputs.values()}:
        remove_leftovers(real_path(folder))
    wanted = {}
    for scan, output in outputs.items():
        if scan in own and scan not in result.failed:
            if overwrite or not os.path.isfile(real_path(output)):  # noqa: PTH113 - Path's may raise.
                wanted[scan] = output
            else:
                result.skipped.append(output)
    # A folder of .label files is a benchmark's submission, in which nothing else may lie.
    names = {scan: path.relative_to(target).as_posix() for scan, path in outputs.items() if path.suffix != ".label"}
    has_context = bool(wanted) and (predictor.model.usage.context if context is None else context)
    neighbours = _survey(predictor, list(outputs), wanted, target) if has_context else nullcontext(no_context)
    with Report(target, set(names.values())) if report else nullcontext() as kept, neighbours as context_of:
        for scan, task in _tasks(predictor, list(outputs), wanted, fields, columns, context_of):
            entry = kept.entry(names[scan], _place_side(predictor, scan)) if kept and scan in names else None
            try:
                with entry or nullcontext(ignore_result) as on_result:
                    points = task(on_result)
            except (InputError, OSError) as error:
                result.failed[scan] = str(error) if str(scan) in str(error) else f"{scan}: {error}"
                logger.error("%s", result.failed[scan])
                continue
            if wanted[scan].exists():
                result.written.append(wanted[scan])
                logger.info(f"Labelled {points:,} points into {wanted[scan]}")
    return result


@contextmanager
def _survey(predictor: Predictor, scans: list[Path], wanted: dict[Path, Path], target: Path) -> Iterator[ContextOf]:
    labeller = predictor.labeller

    def read(scan: Path, folder: Path) -> Iterator[Sample]:
        return labeller.read_las(labeller.open_las(scan), labeller.factors(scan), folder).chunks()

    halo = predictor.tiling.halo * predictor.model.preprocessing.voxel_size
    with scratch_beside(target / "borders") as scratch:
        yield Survey(scans, wanted, halo, labeller.factors, read, scratch).context


def _place_side(predictor: Predictor, scan: Path) -> float:
    """In the scan's own unit. Anything that is wrong with that is said when the scan is labelled."""
    side = _PLACE_VOXELS * predictor.model.preprocessing.voxel_size
    with suppress(InputError), warnings.catch_warnings(action="ignore", category=MinkWarning):
        side /= predictor.labeller.factors(scan)[0]
    return side


def _tasks(
    predictor: Predictor,
    scans: list[Path],
    wanted: dict[Path, Path],
    fields: Fields,
    columns: Sequence[str] | None,
    context_of: ContextOf,
) -> Iterator[tuple[Path, _Task]]:
    sequences: dict[Path, list[Path]] = {}
    for scan in scans:
        if predictor.model.preprocessing.window is not None and (folder := sequence_folder(scan)):
            sequences.setdefault(folder, []).append(scan)
        elif scan in wanted:
            yield scan, partial(predictor.labeller.file, scan, wanted[scan], fields, columns, context_of)
    for folder, sweeps in sequences.items():
        if any(sweep in wanted for sweep in sweeps):
            try:
                yield from _sequence_tasks(predictor, folder, sweeps, wanted, fields, columns)
            except (InputError, OSError) as error:
                yield folder, partial(_fail, error)


def _fail(error: Exception, _: object) -> int:
    raise error


@dataclass(frozen=True)
class _Sweeps(Dataset):
    listed: Sequence[Scene]

    def scenes(self, split: str) -> Sequence[Scene]:
        return self.listed


def _sequence_tasks(
    predictor: Predictor,
    folder: Path,
    sweeps: list[Path],
    wanted: dict[Path, Path],
    fields: Fields,
    columns: Sequence[str] | None,
) -> Iterator[tuple[Path, _Task]]:
    """Run a 4D model over all the good `sweeps`. Those that are not `wanted` are still context for the others."""
    model, tiling, scenes = predictor.model, predictor.tiling, {}
    for done, sweep in enumerate(sweeps):
        predictor.progress("Reading", done, len(sweeps))
        try:
            if not sweep.stem.isdecimal():
                raise InputError(f"{sweep} is not named by its frame's number, like 000000.bin. Rename or remove it.")
            read, frame = partial(read_scan, sweep, columns=columns), int(sweep.stem)
            model.preprocessing.usable(read())
            scenes[frame, sweep] = Scene(str(sweep), read, (sweep,), folder.name, partial(sweep_pose, folder, frame))
        except InputError as error:
            yield sweep, partial(_fail, error)
    if not scenes:
        return
    dataset = _Sweeps([scenes[key] for key in sorted(scenes)])
    split = Split(dataset, folder.name, model.classes, model.preprocessing, units=predictor.labeller.units)
    beside = next(wanted[sweep] for sweep in sweeps if sweep in wanted)
    evaluation = Evaluation(
        predictor.backend,
        views=tiling.views,
        memory_gb=tiling.memory_gb,
        margin_voxels=tiling.margin_voxels,
        scratch=beside,
        precision=tiling.precision,
    )
    for done, result in enumerate(evaluation.logits(model, split), start=1):
        predictor.progress("Labelling", done, len(scenes))
        (sweep,), ((points, logits),) = split.listed[result.number].files, result.parts
        if sweep in wanted:
            logits = Prediction(logits, model.classes).for_original_points(points).logits
            yield sweep, partial(_write_sweep, predictor, sweep, wanted[sweep], fields, columns, logits)


def _write_sweep(
    predictor: Predictor,
    sweep: Path,
    target: Path,
    fields: Fields,
    columns: Sequence[str] | None,
    logits: np.ndarray,
    on_result: OnResult,
) -> int:
    scan = ScanFile.read(sweep, columns=columns)
    rows = slice(None) if scan.sample.index is None else scan.sample.index
    return predictor.labeller.whole_file(scan, target, fields, on_result, logits[rows])
