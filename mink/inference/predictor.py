"""Labelling users' own points: arrays, samples and files of any size."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike

from mink.data import Classes, Sample
from mink.data.readers.columns import Columns, to_sample
from mink.data.units import Units
from mink.data.writers import Fields
from mink.errors import InputError
from mink.inference.model_file import load_model
from mink.inference.precision import check_precision
from mink.inference.segmenter import Segmenter
from mink.inference.surveys.labeller import Labeller
from mink.inference.surveys.rules import Coder, LabelRules
from mink.inference.surveys.scan import check_finite, confidence_of
from mink.inference.tiling.predict import Tiling, check_limits, no_progress
from mink.inference.tta import Views
from mink.progress import Progress

_TRIPLES = {"positions": ("x", "y", "z"), "colors": ("red", "green", "blue"), "normals": ("nx", "ny", "nz")}


@dataclass(frozen=True, eq=False)
class Prediction:
    """What a `Predictor` found for each of N points.

    A point that is withheld or excluded, or has a non-finite position or input, has equal logits, and so the first
    class with the lowest confidence.

    Attributes:
        logits: `[N, classes]` float32. With test-time augmentation they are the log of the mean probability.
        classes: The model's classes, in the order of the logits.
        written_codes: `[N]` int64, the result of the predictor's `LabelRules`, which `codes` then returns.
    """

    logits: np.ndarray
    classes: Classes
    written_codes: np.ndarray | None = None

    def __post_init__(self) -> None:
        check_finite(self.logits)

    @property
    def labels(self) -> np.ndarray:
        """The class of each point, as `[N]` int64 indices into `classes.names`."""
        return self.logits.argmax(axis=1)

    @property
    def codes(self) -> np.ndarray:
        """The class of each point, as `[N]` int64 label codes of the dataset, such as 2 for ground in LAS."""
        return self.classes.decode(self.labels) if self.written_codes is None else self.written_codes

    @property
    def confidence(self) -> np.ndarray:
        """The softmax probability of each point's class, as `[N]` float32."""
        return confidence_of(self.logits)

    def for_original_points(self, sample: Sample) -> "Prediction":
        """Extend the prediction to the points that were left out of a sample, such as a file's rows with no position.

        Args:
            sample: The sample that was labelled. Its `inverse` gives the row of each of the P original points.

        Returns:
            A prediction with `[P, classes]` logits, which are zero for the points that were left out.
        """
        if sample.inverse is None:
            return self
        codes = self.written_codes
        codes = None if codes is None else np.append(codes, self.classes.codes[0][0])[sample.inverse]
        return Prediction(np.pad(self.logits, ((0, 1), (0, 0)))[sample.inverse], self.classes, codes)


class Predictor:
    """Labels point clouds of any size with a trained model: arrays, samples or files.

    A scene that does not fit the memory budget is cut into tiles, each of which is run with a halo of context around
    it. Threads can share a predictor, and it can be pickled for a process pool if its `progress` can.

    Args:
        model: A model, or the path of its file.
        backend: The engine backend that runs the network.
        device: The device to move the network to. None leaves it where it is, which is the CPU for a file.
        views: The test-time augmentation. None is the one stored in the model, and `Views()` is none at all.
        memory_gb: The budget for a scene's points and the network's activations.
        margin_voxels: The halo: how many voxels beyond its own a tile sees. "full" is the network's receptive field,
            with which tiles give the whole scene's logits. None is the model's own, or about a quarter of that.
        precision: "bfloat16" or "float16" runs the network under autocast, and "tf32" lets a CUDA GPU multiply float32
            on its tensor cores. "int8" needs a calibrated model and a CPU with VNNI. "float32" leaves torch's own
            settings as they are. "auto" takes the fastest that keeps the labels in a trial, and None the model's own
            choice. Logits are float32 in any case.
        progress: Called with the name of a stage, how much of it is done, and how much there is in all.
        unit: That of arrays, and of files whose coordinate system gives none: a name such as "metre", "foot" or
            "us_survey_foot", or a list of the horizontal and the vertical one. None is what training took them for.
        rules: Which points keep their code, and which codes the others get.

    Example:
        >>> import numpy as np
        >>> from mink.data import Classes, Feature, Preprocessing
        >>> from mink.inference import Predictor, Segmenter
        >>> architecture = {"name": "unet", "channels": [8, 8], "depths": [1, 1]}
        >>> preprocessing = Preprocessing(0.5, (Feature.named("intensity"),))
        >>> model = Segmenter.create(architecture, Classes.parse({"ground": 2, "roof": 6}), preprocessing, {})
        >>> points = np.random.default_rng(0).uniform(0, 10, (100, 4))
        >>> prediction = Predictor(model).label_arrays(points[:, :3], intensity=points[:, 3])
        >>> prediction.logits.shape, set(prediction.codes) <= {2, 6}
        ((100, 2), True)
    """

    def __init__(
        self,
        model: Segmenter | str | Path,
        *,
        backend: str = "auto",
        device: torch.device | str | None = None,
        views: Views | None = None,
        memory_gb: float = 2.0,
        margin_voxels: int | Literal["full"] | None = None,
        precision: str | None = None,
        progress: Progress | None = None,
        unit: Any = None,
        rules: LabelRules | None = None,
    ) -> None:
        check_limits(memory_gb, margin_voxels)
        self.model = model if isinstance(model, Segmenter) else load_model(model)
        precision = self.model.usage.precision if precision is None else precision
        check_precision(precision, for_scenes=True)
        if device is not None:
            self.model.network.to(device)
        self.backend, self.views, self.progress = backend, views or self.model.views, progress or no_progress
        self.tiling = Tiling(self.model, backend, self.views, memory_gb, margin_voxels, precision, self.progress)
        units = Units.parse(self.model.usage.unit if unit is None else unit, "unit")
        coder = Coder(rules or LabelRules(), self.model.classes, self.model.preprocessing.unit or 1)
        self.labeller = Labeller(self.tiling, units, coder)

    @property
    def codes(self) -> list[int]:
        """The label code that each class is written as. Of one that is split by height, the highest band's."""
        return self.labeller.coder.class_codes

    def label(self, sample: Sample, *, source: str | Path | None = None) -> Prediction:
        """Label a sample, such as one from `mink.data.read_scan`.

        Args:
            sample: N points, with the fields that the model takes as input.
            source: The file that it was read from, if its unit is to be taken from that file's coordinate system.

        Returns:
            The prediction for its N rows.
        """
        if not len(sample):
            return Prediction(self.tiling.whole(sample), self.model.classes)
        result = self.labeller.sample(sample, None if source is None else Path(source), None, Fields())
        return Prediction(result.logits, self.model.classes, result.codes)

    def label_arrays(self, positions: ArrayLike, **fields: ArrayLike) -> Prediction:
        """Label points that are given as arrays.

        Args:
            positions: `[N, 3]`, in the predictor's `unit`, or else in that of the model's training data.
            **fields: `colors` or `normals` `[N, 3]`, and any other input `[N]` by its name, such as `intensity`. They
                are read as a file's fields are, so colours may range from 0 to 1, 255 or 65535.

        Returns:
            The prediction for the N points.
        """
        arrays = {name: np.asarray(values) for name, values in {"positions": positions, **fields}.items()}
        count = len(np.atleast_1d(arrays["positions"]))
        columns: Columns = []
        for name, values in arrays.items():
            shape = (count, 3) if name in _TRIPLES else (count,)
            if values.shape != shape or values.dtype.kind not in "biuf":
                raise InputError(f"{name} is {values.dtype} of shape {list(values.shape)}. Give {list(shape)} numbers.")
            columns += zip(_TRIPLES[name], values.T, strict=True) if name in _TRIPLES else [(name, values)]
        sample = to_sample(columns, name="The input") if count else Sample(np.empty((0, 3)))
        return self.label(sample).for_original_points(sample)

    def label_file(
        self,
        source: str | Path,
        target: str | Path,
        *,
        field: str | None = None,
        confidence: bool | str = False,
        columns: Sequence[str] | None = None,
        height: bool | str = False,
    ) -> int:
        """Write a copy of a scan with the predicted class of each point. LAS and LAZ may be larger than memory.

        A scan with no points is copied as it is. If `target` has another format, it is skipped with a warning.

        Args:
            source: A scan that `mink.data.read_scan` reads. It is never changed.
            target: The output, which appears whole or not at all and replaces any file of that name. It ends in `.las`
                or `.laz` for a LAS or LAZ scan, and in `.ply` or `.label` for any other.
            field: The name of a new field for the class. None replaces `classification` in LAS, and adds
                `predicted_label` to PLY.
            confidence: Whether to add the class's probability as the field `confidence`, or another name for it.
            columns: The names of the columns of a text or `.bin` file, as `read_scan` takes them.
            height: Whether to add the height above the predicted ground as `height_above_ground`, or another name.

        Returns:
            The number of points that were written.
        """
        source, target = Path(source).expanduser(), Path(target).expanduser()
        return self.labeller.file(source, target, Fields(field, confidence, height), columns)
