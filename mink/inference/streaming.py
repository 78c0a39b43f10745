"""Labelling a sequence as it arrives: one posed frame in, its logits out."""

from collections import deque
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import ArrayLike

from mink.data import Sample
from mink.data.windows import moved_by
from mink.engine.tensor import SparseTensor
from mink.errors import InputError
from mink.inference.segmenter import Segmenter
from mink.inference.stepping import History, SteppedNetwork


class StreamingPredictor:
    """Gives each frame the logits that `model` would give it in the whole sequence, at about one frame's cost.

    The voxel grid lies in the first frame's axes, with a corner at their origin. The predictor runs a copy of the
    network, on the device that it is on now. A model that cannot be streamed is refused with the reason.
    """

    def __init__(self, model: Segmenter, *, backend: str = "auto") -> None:
        window = model.preprocessing.window
        if window is None:
            raise InputError("This model is 3D, so it has no use for a stream. Label each frame by itself.")
        if model.preprocessing.locate("position") is not None:
            raise InputError(
                "This model cannot be streamed: its feature 'position' is measured from the middle of all frames. "
                "Train with height or range in its place."
            )
        self._preprocessing, self._spacing, self._backend = model.preprocessing, window.spacing, backend
        self._network = SteppedNetwork(model.network, model.preprocessing.channels)
        self.reset()

    def reset(self) -> None:
        """Forget the frames so far. The next one starts a sequence, and its pose fixes a new grid."""
        self._to_first: np.ndarray | None = None
        # A model that was trained on every n-th frame sees n sequences, which take turns.
        self._histories: deque[History] = deque({} for _ in range(self._spacing))

    def push(self, sample: Sample, pose: ArrayLike | None = None) -> np.ndarray:
        """The logits `[N, classes]` of the next frame's points, as float32. A frame that is refused changes nothing.

        `pose` `[4, 4]` takes the points to the sequence's world, and None says that they are in it. A point with a
        position or feature that is not finite takes no part, and its logits are NaN.
        """
        matrix = _checked_pose(pose, sample.name)
        points = self._usable(sample)
        if self._to_first is not None:
            points = moved_by(points, self._to_first @ matrix)
        batch, device = self._preprocessing(points, origin=np.zeros(3)), self._network.device
        rows = torch.nn.functional.pad(batch.coordinates, (0, 1))
        frame = SparseTensor(batch.features.to(device), rows.to(device), batch_size=1, backend=self._backend)
        logits = self._network(frame, self._histories[0])
        self._histories.rotate(-1)
        if self._to_first is None:
            self._to_first = np.linalg.inv(matrix)
        by_point = logits.float().cpu().index_select(0, batch.inverse)
        if points.index is None:
            return by_point.numpy()
        with_unusable = np.full((len(sample), by_point.shape[1]), np.nan, dtype=np.float32)
        with_unusable[points.index] = by_point.numpy()
        return with_unusable

    def _usable(self, sample: Sample) -> Sample:
        points = replace(sample, labels=None, frames=None).as_original()
        # One sum finds any NaN or infinity, far sooner than a test of each value.
        if not np.isfinite(points.positions.sum()):
            points = points.select(np.flatnonzero(np.isfinite(points.positions).all(axis=1)))
        return self._preprocessing.usable(self._preprocessing.inputs_only(points))


def _checked_pose(pose: ArrayLike | None, name: str) -> np.ndarray:
    matrix = np.eye(4) if pose is None else np.asarray(pose, dtype=np.float64)
    if matrix.shape != (4, 4):
        raise InputError(f"{name}: the pose has shape {list(matrix.shape)}. Give [4, 4], from the points to the world.")
    is_affine = np.isfinite(matrix).all() and np.allclose(matrix[3], (0, 0, 0, 1), atol=1e-6)
    if not is_affine or not np.allclose(matrix[:3, :3] @ matrix[:3, :3].T, np.eye(3), atol=0.01):
        raise InputError(
            f"{name}: the pose {matrix.round(3).tolist()} is no rigid move. "
            "Give a rotation with the translation in the last column, above the row 0, 0, 0, 1."
        )
    return matrix
