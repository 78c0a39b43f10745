"""A segmentation network together with everything that it needs to label points."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from mink.architectures import NEWER
from mink.data import Batch, Classes, Preprocessing, Sample
from mink.engine.operators.points import merge_rows
from mink.errors import InputError, check_number, suggest
from mink.inference.precision import INT8, check_int8, check_precision, in_precision
from mink.inference.tta import Views
from mink.models import NETWORKS, WithCRF, named_outputs
from mink.nn.fusion import running_layers_with
from mink.nn.int8 import Int8, Ranges
from mink.registry import Spec, call_with

OnBatch = Callable[[Mapping[str, Any], Batch], None]
"""A callback that receives the named outputs of one forward pass, and the batch of voxels that went into it."""


@dataclass(frozen=True)
class Usage:
    """What a model knows about the scans that it suits, and how it is best run on them.

    Attributes:
        densities: The least and the greatest density that it was trained on, in points on a square unit of ground.
        context: Whether adjacent files give each other context unless the user says otherwise.
        margin_voxels: Its default halo. None is about a quarter of the receptive field.
        unit: The default of the setting `unit`, if its training files declared none and were converted.
        precision: The default of the setting `precision` when it labels files.
    """

    densities: Sequence[float] | None = None
    context: bool = False
    margin_voxels: int | None = None
    unit: Any = None
    precision: str = "float32"

    def __post_init__(self) -> None:
        check_precision(self.precision, "usage.precision", for_scenes=True)
        if self.densities is not None:
            lowest, highest = map(float, self.densities)
            object.__setattr__(self, "densities", (lowest, highest))
        if self.margin_voxels is not None:
            check_number("usage.margin_voxels", self.margin_voxels, minimum=0, maximum=2**30, whole=True)


@dataclass(frozen=True)
class Segmenter:
    """A semantic segmentation model: a network with its classes and preprocessing. A model file stores one.

    Attributes:
        network: Maps a sparse tensor of input features to one of logits on the same voxels, or to a mapping of named
            outputs that has the key `logits`.
        architecture: The network's registered `name` and its arguments. The optional key `crf` holds the arguments of
            `mink.models.WithCRF`, and under `guide` the name of the input feature that guides the CRF.
        classes: The class names, and the label codes that stand for them in files.
        preprocessing: How points become voxels and input features.
        dataset: The name and arguments of the dataset that the model was trained on.
        views: The test-time augmentation that evaluation and a `Predictor` use unless they are given another.
        usage: The densities that it was trained on, and its defaults for labelling.
        int8_ranges: What `mink calibrate` found: by a convolution's name, the lowest and the highest output of each
            channel. The precision "int8" needs them. They hold only as long as the weights stay as they are.

    Example:
        >>> import numpy as np
        >>> from mink.data import Classes, Feature, Preprocessing, Sample
        >>> from mink.inference import Segmenter
        >>> architecture = {"name": "unet", "channels": [8, 8], "depths": [1, 1]}
        >>> preprocessing = Preprocessing(0.5, (Feature.named("constant"),))
        >>> model = Segmenter.create(architecture, Classes.parse({"ground": 2, "roof": 6}), preprocessing, {})
        >>> model.logits(Sample(np.eye(3))).shape
        (3, 2)
    """

    network: nn.Module
    architecture: Spec
    classes: Classes
    preprocessing: Preprocessing
    dataset: Spec
    views: Views = field(default_factory=Views)
    usage: Usage = field(default_factory=Usage)
    int8_ranges: Ranges = field(default_factory=dict, repr=False)

    @classmethod
    def create(cls, architecture: Spec, classes: Classes, preprocessing: Preprocessing, dataset: Spec) -> Segmenter:
        """Build a model whose network has freshly initialised weights.

        Args:
            architecture: The network's registered `name` and its arguments, and optionally `crf`.
            classes: The classes, which set the number of output channels.
            preprocessing: The voxel grid and input features, which set the number of input channels.
            dataset: The name and arguments of the training dataset. It may be empty.

        Returns:
            The model, with its network in training mode.
        """
        if preprocessing.window is not None and (name := architecture.get("name")) in NEWER:
            raise InputError(f"The network '{name}' is 3D only. Drop time and data.window_frames, or choose a U-Net.")
        arguments = {key: value for key, value in architecture.items() if key != "crf"}
        network = NETWORKS.create(arguments, in_channels=preprocessing.channels, num_classes=len(classes))
        # mink's networks voxelise with this when they are called on points, as `network(x, pos, batch)`.
        if getattr(network, "voxel_size", False) is None and preprocessing.window is None:
            is_cubic = preprocessing.voxel_height is None
            size: Any = preprocessing.voxel_size if is_cubic else preprocessing.voxel_shape.tolist()
            network.voxel_size = size
        if architecture.get("crf") is not None:
            network = _with_crf(network, architecture["crf"], len(classes), preprocessing)
        return cls(network, architecture, classes, preprocessing, dataset)

    def label(self, sample: Sample, *, backend: str = "auto") -> np.ndarray:
        """Predict the class of each point, in one forward pass over the whole sample.

        Args:
            sample: N points, with the fields that the model takes as input.
            backend: The engine backend that runs the network.

        Returns:
            `[N]` int64 indices into `classes.names`.
        """
        return self.logits(sample, backend=backend).argmax(axis=1)

    def logits(
        self,
        sample: Sample,
        *,
        backend: str = "auto",
        origin: np.ndarray | None = None,
        middle: np.ndarray | None = None,
        precision: str = "float32",
        on_batch: OnBatch | None = None,
    ) -> np.ndarray:
        """Voxelise a sample, run the network once in evaluation mode, and give each point its voxel's logits.

        There is no tiling or test-time augmentation here: a `Predictor` adds those. If the sample has several frames
        and the model is 3D, the network sees each frame separately, and each voxel's logits are averaged over time.

        Args:
            sample: N points, with the fields that the model takes as input.
            backend: The engine backend that runs the network.
            origin: `[3]`, a corner of the voxel grid. None is the sample's lowest corner. Tiles pass the scene's.
            middle: `[3]`, the point from which the feature `position` is measured. None is the sample's mean.
            precision: "float32", "tf32", "bfloat16", "float16" or "int8", as for a `Predictor`.
            on_batch: Called with the network's named outputs and the `Batch` of voxels, on the network's device. Use
                it to read other outputs than the logits: `batch.inverse` gives the voxel of each point.

        Returns:
            `[N, classes]` float32.
        """
        return self._batch_logits(self._voxelized(sample, origin, middle), backend, precision, on_batch)

    def _voxelized(self, sample: Sample, origin: np.ndarray | None = None, middle: np.ndarray | None = None) -> Batch:
        """The first half of `logits`. Tiling does it for one tile while the network runs on another."""
        if self.preprocessing.window is not None and sample.frames is None:
            sample = replace(sample, frames=np.zeros(len(sample), dtype=np.int32))
        return self.preprocessing(sample, origin=origin, middle=middle).neighbours_together()

    def _batch_logits(self, batch: Batch, backend: str, precision: str, on_batch: OnBatch | None = None) -> np.ndarray:
        inputs = batch.to(self.device)
        if averages_frames := self.preprocessing.window is None and batch.coordinates.shape[1] > 4:
            frames = int(batch.coordinates.numpy()[:, 4].max(initial=0)) + 1
            inputs = replace(inputs, coordinates=inputs.coordinates[:, [4, 1, 2, 3]], names=inputs.names * frames)
        with self.evaluating():
            with self._computing(precision, backend):
                outputs = named_outputs(self.network(inputs.tensor(backend)))
            if on_batch is not None:
                on_batch(outputs, inputs)
            logits = outputs["logits"].features.float()
            if averages_frames:
                means = merge_rows(batch.coordinates[:, :4].to(self.device), logits, "mean", backend=backend)
                logits = means.slice(means.tensor)
        return logits.cpu().index_select(0, batch.inverse).numpy()

    def _computing(self, precision: str, backend: str) -> AbstractContextManager[object]:
        if precision != INT8:
            return in_precision(precision, self.device)
        check_int8(backend, self.device, is_calibrated=bool(self.int8_ranges))
        return running_layers_with(self._int8)

    @cached_property
    def _int8(self) -> Int8:
        return Int8(self.network, self.int8_ranges)

    @property
    def device(self) -> torch.device:
        """The device that the network is on."""
        return next(self.network.parameters()).device

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Run a block in evaluation mode with no gradients. The last thread to leave restores each layer's mode."""
        layers = list(self.network.modules())
        with _modes_lock:
            for layer in layers:
                _earlier_modes.setdefault(id(layer), layer.training)
                _evaluations[id(layer)] += 1
        try:
            self.network.eval()
            with torch.no_grad():
                yield
        finally:
            with _modes_lock:
                for layer in layers:
                    _evaluations[id(layer)] -= 1
                    if not _evaluations[id(layer)]:
                        del _evaluations[id(layer)]
                        layer.training = _earlier_modes.pop(id(layer))


# The layers that are inside `Segmenter.evaluating`, by id. This is no attribute, since models may share their layers.
_modes_lock = threading.Lock()
_evaluations: Counter[int] = Counter()
_earlier_modes: dict[int, bool] = {}


def _with_crf(network: nn.Module, spec: Spec, num_classes: int, preprocessing: Preprocessing) -> WithCRF:
    if not isinstance(spec, Mapping):
        raise InputError(f"model.crf is {spec!r}. Choose crf=trilateral or crf=bilateral.")
    arguments = dict(spec)
    guide = str(arguments.pop("guide", "color"))
    if (located := preprocessing.locate(guide)) is None:
        names = [feature.name for feature in preprocessing.features]
        raise InputError(
            f"The CRF is guided by '{guide}', which is not in data.features. Add it there, or set model.crf.guide and "
            f"model.crf.chroma_sigma to another feature and a length in its unit. {suggest(guide, names)}"
        )
    feature, channels = located
    given = {"channels": channels, "mean": feature.mean, "std": feature.std}
    given |= {"network": network, "num_classes": num_classes, "dimension": 3 if preprocessing.window is None else 4}
    return call_with(WithCRF, arguments, "The CRF", **given)
