"""The SYNTHIA video sequences: a frame is the depth images of up to eight cameras, back-projected and merged."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np

from mink.data.datasets.synthia.cameras import CAMERAS, pose_file, read_intrinsics, read_pose
from mink.data.readers.faults import reading
from mink.data.sample import Sample
from mink.errors import InputError, MinkError, MinkWarning, install_hint

# Metres, as in the one known script that makes PLY frames of these images.
MAX_DEPTH = 50.0
THINNING = 0.05


class _View(NamedTuple):
    """One camera's files at one moment."""

    depth: Path
    color: Path
    labels: Path
    pose: Path


@dataclass(frozen=True)
class RawFrame:
    """`cameras` have a depth image of this frame. `lacking` have some of other frames only."""

    sequence: Path
    parameters: Path
    frame: str
    cameras: tuple[str, ...]
    lacking: tuple[str, ...]

    @property
    def files(self) -> tuple[Path, ...]:
        own = [path for camera in self.cameras for path in self._view(camera)]
        return tuple(dict.fromkeys([self.parameters / "intrinsics.txt", pose_file(self.parameters, self.frame), *own]))

    def read(self) -> Sample:
        intrinsics = read_intrinsics(self.parameters / "intrinsics.txt")
        from_world = np.linalg.inv(read_pose(pose_file(self.parameters, self.frame)))
        clouds, unusable = [], [f"{self._view(camera).depth} is missing" for camera in self.lacking]
        for view in map(self._view, self.cameras):
            depth = _decode(view.depth)
            if depth is None:
                unusable.append(f"{view.depth} is corrupt")
            else:
                # Thinning each camera on its own first keeps eight million points from being held at once.
                clouds.append(_thinned(*_back_project(view, depth, intrinsics, from_world @ read_pose(view.pose))))
        if not clouds:
            raise InputError(
                f"{unusable[-1]}, and no other camera has that frame. Copy it again, or remove the frame's depth "
                "images to leave it out."
            )
        for fault in unusable:
            warnings.warn(f"{fault}, so the frame lacks what only that camera saw.", MinkWarning, stacklevel=2)
        positions, colors, codes = _thinned(*map(np.concatenate, zip(*clouds, strict=True)))
        return Sample(positions, labels=codes, colors=colors.astype(np.float32), name=str(self.sequence / self.frame))

    def _view(self, camera: str) -> _View:
        depth, color, labels = (
            self.sequence / f"{kind}/{camera}/{self.frame}.png" for kind in ("Depth", "RGB", "GT/LABELS")
        )
        return _View(depth, color, labels, pose_file(self.parameters, self.frame, camera))


def raw_frames(sequence: Path, parameters: Path) -> dict[str, RawFrame]:
    """By their numbers as written, in order: the frames of which any camera has a depth image."""
    seen = {
        camera: {path.stem for path in sequence.glob(f"Depth/{camera}/*.png") if path.stem.isdigit()}
        for camera in CAMERAS
    }
    return {
        frame: RawFrame(
            sequence,
            parameters,
            frame,
            cameras=tuple(camera for camera, own in seen.items() if frame in own),
            lacking=tuple(camera for camera, own in seen.items() if own and frame not in own),
        )
        for frame in sorted(set().union(*seen.values()))
    }


def opencv() -> ModuleType:
    """OpenCV, which is optional. Pillow will not do: it keeps only the high byte of a 16-bit colour image."""
    try:
        import cv2
    except ImportError:
        raise MinkError(f"SYNTHIA's images need OpenCV, which cannot be imported. {install_hint('synthia')}") from None
    return cv2


def _back_project(
    view: _View, depth: np.ndarray, intrinsics: tuple[float, float, float], to_reference: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Positions `[N, 3]` in the reference camera's upright axes, colours `[N, 3]` and class ids `[N]`."""
    size = depth.shape[:2]
    metres = _rgb(view.depth, depth, size, bits=16)[..., 0] / 100
    colors = _rgb(view.color, _decode(view.color), size, bits=8)
    codes = _rgb(view.labels, _decode(view.labels), size, bits=16)[..., 0]
    # The far limit also removes the sky, which has the largest depth that can be written.
    rows, columns = np.nonzero((metres > 0) & (metres <= MAX_DEPTH))
    focal_length, middle_column, middle_row = intrinsics
    ahead = metres[rows, columns]
    right, up = (columns - middle_column) * ahead / focal_length, (middle_row - rows) * ahead / focal_length
    positions = np.stack([x * right + y * ahead + z * up + offset for x, y, z, offset in to_reference[:3]], axis=1)
    return positions, colors[rows, columns], codes[rows, columns]


def _thinned(positions: np.ndarray, *others: np.ndarray) -> tuple[np.ndarray, ...]:
    """The rows of the first point in each cell, in their order."""
    if not len(positions):
        return positions, *others
    cells = np.floor(positions.T / THINNING).astype(np.int64, order="C")
    cells -= cells.min(axis=1, keepdims=True)
    _, first = np.unique(np.ravel_multi_index(tuple(cells), tuple(cells.max(axis=1) + 1)), return_index=True)
    first.sort()
    return tuple(values[first] for values in (positions, *others))


def _decode(path: Path) -> np.ndarray | None:
    """The image as OpenCV gives it, or None if it is damaged."""
    cv2 = opencv()
    with reading(path):
        data = np.frombuffer(path.read_bytes(), np.uint8)
    try:
        return cv2.imdecode(data, cv2.IMREAD_UNCHANGED)
    except cv2.error:
        return None


def _rgb(path: Path, image: np.ndarray | None, size: tuple[int, ...], *, bits: int) -> np.ndarray:
    """`[H, W, 3]` with red first. A grey image has its one channel thrice."""
    if image is None:
        raise InputError(f"{path} is damaged, or is no image. Unpack its sequence again.")
    if 8 * image.itemsize != bits or image.shape[:2] != size:
        raise InputError(
            f"{path} has {image.shape[1]}x{image.shape[0]} pixels of {8 * image.itemsize} bits, and should have "
            f"{size[1]}x{size[0]} of {bits}. Use SYNTHIA's own images, not converted or resized ones."
        )
    return np.broadcast_to(np.atleast_3d(image)[..., 2::-1], (*size, 3))
