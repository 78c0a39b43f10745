"""SYNTHIA's camera files. A camera's axes are x right, y up and z backward."""

from pathlib import Path

import numpy as np

from mink.data.readers.faults import reading
from mink.errors import InputError

# Both layouts give their points in this camera's frame.
REFERENCE = "Stereo_Right/Omni_F"
CAMERAS = tuple(f"Stereo_{side}/Omni_{view}" for side in ("Right", "Left") for view in "FBLR")

# A quarter turn about x, after which a camera looks along y with z up.
_UPRIGHT = np.array([[1.0, 0, 0, 0], [0, 0, -1, 0], [0, 1, 0, 0], [0, 0, 0, 1]])


def upright(points: np.ndarray) -> np.ndarray:
    """`points` `[N, 3]`, turned from a camera's axes to x right, y forward and z up."""
    return np.stack([points[:, 0], -points[:, 2], points[:, 1]], axis=1)


def pose_file(parameters: Path, frame: str, camera: str = REFERENCE) -> Path:
    """Where a sequence's `CameraParams` folder has the pose of one camera."""
    return parameters / camera / f"{frame}.txt"


def read_pose(path: Path) -> np.ndarray:
    """The rigid `[4, 4]` from a camera's `upright` axes to a world with z up, in metres."""
    numbers = _numbers(path)
    if len(numbers) != 16 or not _keeps_distances(matrix := numbers.reshape(4, 4, order="F")):
        raise InputError(f"{path} is no pose: 16 numbers that give a rigid 4x4, column by column. Copy it again.")
    if np.linalg.det(matrix) < 0:
        # The world is left-handed. Mirroring it leaves the motion between any two cameras as it was.
        matrix[0] *= -1
    return _UPRIGHT @ matrix @ _UPRIGHT.T


def read_intrinsics(path: Path) -> tuple[float, float, float]:
    """The focal length, and the column and row of the principal point, in pixels."""
    numbers = _numbers(path)
    if len(numbers) != 4 or numbers[0] <= 0:
        raise InputError(f"{path} should hold four numbers: focal length, cx, cy and baseline. Copy it again.")
    return numbers[0], numbers[1], numbers[2]


def _numbers(path: Path) -> np.ndarray:
    """All the numbers in a file, or none if anything in it is not a finite number."""
    with reading(path):
        if not path.exists():
            raise InputError(
                f"There is no camera file {path}. Temporal windows and depth images need the CameraParams folders, "
                "which the Synthia 4D release lacks: they come with the SYNTHIA video sequences, from "
                "synthia-dataset.net. Copy each into its SYNTHIA-SEQS-* folder, or set data.camera_root to the folder "
                "that holds those sequences."
            )
        words = path.read_text("utf-8-sig", "replace").split()
    try:
        numbers = np.array(words, dtype=np.float64)
    except ValueError:
        return np.empty(0)
    return numbers if np.isfinite(numbers).all() else np.empty(0)


def _keeps_distances(matrix: np.ndarray) -> bool:
    turn = matrix[:3, :3]
    return np.allclose(turn.T @ turn, np.eye(3), atol=0.01) and np.allclose(matrix[3], (0, 0, 0, 1), atol=1e-4)
