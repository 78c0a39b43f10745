"""The way of one scan from its file to its labelled copy."""

import shutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mink.data import Sample
from mink.data.readers import EmptyScanError, LasChunks, ScanFile, is_las
from mink.data.units import Units, conversion
from mink.data.writers import Fields, LasWriter, check_output, whole_file_writer
from mink.errors import MinkWarning
from mink.inference.segmenter import Segmenter
from mink.inference.surveys.rules import Coder
from mink.inference.surveys.scan import Context, Labelled, ScanInputs
from mink.inference.tiling.predict import Tiling
from mink.storage import remove_abandoned, replacing, scratch_beside
from mink.threads import one_ahead

ContextOf = Callable[[Path], Context | None]
OnResult = Callable[[Labelled], None]

# A file's records and inputs stay in memory if they need no more than this share of the budget, which tiles leave free.
_WAITING_SHARE = 1 / 8
# A point's position, flag, code and a few fields.
_INPUT_BYTES = 48


def no_context(scan: Path) -> None:
    """The `ContextOf` a scan that stands alone."""


def ignore_result(result: Labelled) -> None:
    """An `OnResult` that keeps nothing."""


@dataclass(frozen=True)
class Labeller:
    """Does the work of a `Predictor`, and of labelling a folder.

    Attributes:
        tiling: Runs the model.
        units: Those of the scans that declare none.
        coder: Turns the model's classes into codes.
    """

    tiling: Tiling
    units: Units
    coder: Coder

    @property
    def model(self) -> Segmenter:
        return self.tiling.model

    def file(
        self,
        source: Path,
        target: Path,
        fields: Fields,
        columns: Sequence[str] | None,
        context: ContextOf = no_context,
        on_result: OnResult = ignore_result,
    ) -> int:
        """As `Predictor.label_file`, with the `context` of the scan's neighbours. `on_result` sees each chunk."""
        if fields.height:
            self.coder.ground()
        in_chunks = is_las(source)
        check_output(source, target)
        remove_leftovers(target.resolve().parent)
        if (window := self.model.preprocessing.window) is not None and window.frames > 1:
            warnings.warn(
                f"This model was trained on {window.frames} frames at a time, and a single file gives it one. For its "
                "full accuracy, give a sequence folder with velodyne/, poses.txt and calib.txt.",
                MinkWarning,
                stacklevel=2,
            )
        try:
            scan = self.open_las(source) if in_chunks else ScanFile.read(source, columns=columns)
        except EmptyScanError:
            _pass_on_empty(source, target)
            return 0
        if isinstance(scan, LasChunks):
            return self._las_file(scan, target, fields, context, on_result)
        return self.whole_file(scan, target, fields, on_result)

    def factors(self, source: Path | None) -> np.ndarray:
        """`[3]`: what takes the positions of the file `source`, or of arrays, to the model's unit."""
        declared = Units.of_files([source] if source else [])
        return conversion(declared, self.units, self.model.preprocessing.unit, str(source))

    def open_las(self, source: Path) -> LasChunks:
        """A LAS file in chunks that fit the budget, with only the fields that the model reads."""
        chunks = LasChunks(source, self.tiling.chunk_points)
        chunks.keep_only(ScanInputs.fields_read(self.model.preprocessing))
        return chunks

    def read_las(self, chunks: LasChunks, factors: np.ndarray, scratch: Path | None) -> ScanInputs:
        """The network's input from a LAS file, which waits in the new folder `scratch`, or else in memory."""
        preprocessing = self.model.preprocessing

        def reported(samples: Iterator[Sample]) -> Iterator[Sample]:
            for number, chunk in enumerate(samples):
                self.tiling.progress("Reading", number * chunks.points, chunks.header.point_count)
                yield chunk

        with one_ahead(chunks, threads=torch.get_num_threads()) as samples:
            return ScanInputs(str(chunks.path), reported(samples), factors, preprocessing, self.coder.rules, scratch)

    def _warn_if_unlike(self, inputs: ScanInputs) -> None:
        for problem in inputs.profile.problems(self.model.usage.densities):
            warnings.warn(f"{inputs.name}: {problem}", MinkWarning, stacklevel=4)

    def sample(
        self, sample: Sample, source: Path | None, beside: Path | None, fields: Fields, logits: np.ndarray | None = None
    ) -> Labelled:
        """The result for a sample in memory. A sweep of a sequence brings the `logits` that its window gave it."""
        inputs = ScanInputs(sample.name, [sample], self.factors(source), self.model.preprocessing, self.coder.rules)
        self._warn_if_unlike(inputs)
        (points,) = inputs.scene(None, len(sample)).chunks()
        logits = self.tiling.logits(points, beside)[0] if logits is None else logits
        (result,) = inputs.labelled([logits], self.coder, with_heights=bool(fields.height))
        return result

    def whole_file(
        self,
        scan: ScanFile,
        target: Path,
        fields: Fields,
        on_result: OnResult,
        logits: np.ndarray | None = None,
    ) -> int:
        """Label and write a scan in any format but LAS, and return its number of rows."""
        codes = [*self.coder.all_codes, *self.coder.rules.keep, *self.coder.rules.exclude]
        writer = whole_file_writer(scan, target, codes, fields)
        result = self.sample(scan.sample, scan.path, target, fields, logits)
        # Withheld points bring codes of their own, which may need a wider field.
        if not min(codes) <= result.codes.min() <= result.codes.max() <= max(codes):
            writer = whole_file_writer(scan, target, [*codes, int(result.codes.min()), int(result.codes.max())], fields)
        on_result(result)
        columns: list[Any] = [result.codes, result.confidence, result.heights]
        if (rows := scan.sample.inverse) is not None:
            # The last entry is the one that -1 finds: a row of the file that has no position.
            absent = [self.coder.class_codes[0], 1 / len(self.model.classes), np.nan]
            columns = [
                own if own is None else np.append(own, last)[rows] for own, last in zip(columns, absent, strict=True)
            ]
        with replacing(target) as file:
            writer.write(file, *columns)
        return len(columns[0])

    def _las_file(
        self,
        chunks: LasChunks,
        target: Path,
        fields: Fields,
        context: ContextOf,
        on_result: OnResult,
    ) -> int:
        # A file that is in degrees, or lacks one of the model's inputs, is refused before it is decompressed.
        factors, points = self.factors(chunks.path), chunks.header.point_count
        self.model.preprocessing.inputs_only(chunks.first())
        writer = LasWriter(chunks.path, chunks.header, self.coder.all_codes, fields)

        def with_records(results: Iterator[Labelled]) -> Iterator[tuple[Any, ...]]:
            for number, (records, result) in enumerate(zip(chunks.records(), results, strict=True)):
                self.tiling.progress("Writing", number * chunks.points, points)
                on_result(result)
                yield records, result.codes, result.confidence, result.heights

        waiting_bytes = points * (chunks.header.point_bytes + _INPUT_BYTES)
        stays_in_memory = waiting_bytes <= _WAITING_SHARE * 1e9 * self.tiling.memory_gb
        # Beside the output and not in the temporary folder, which is often small or in memory.
        with scratch_beside(target) as scratch:
            for done in chunks.unpack(None if stays_in_memory else scratch):
                self.tiling.progress("Unpacking", done, points)
            if compress := target.suffix.lower() == ".laz":
                writer.check_compressible(chunks.records())
            inputs = self.read_las(chunks, factors, None if stays_in_memory else scratch / "scan")
            self._warn_if_unlike(inputs)
            logits = self.tiling.chunk_logits(inputs.scene(context(chunks.path), chunks.points), scratch)
            results = inputs.labelled(logits, self.coder, with_heights=bool(fields.height))
            with replacing(target) as file:
                writer.write(file, with_records(results), compress=compress)
        return points


def remove_leftovers(folder: Path) -> None:
    """Delete the scratch that killed runs left for outputs in `folder`. It lies higher up if that did not exist yet."""
    for place in (folder, *folder.parents):
        remove_abandoned(place)


def _pass_on_empty(source: Path, target: Path) -> None:
    """Tiling tools write scans with no points, for example over water, and a delivery should keep those tiles."""
    if source.is_file() and source.suffix.lower() == target.suffix.lower():
        with source.open("rb") as original, replacing(target) as file:
            shutil.copyfileobj(original, file)
    else:
        warnings.warn(f"{source} has no points, so {target} is not written.", MinkWarning, stacklevel=3)
