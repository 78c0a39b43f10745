"""What a dataset is: for each split, a list of scenes that can be read one at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from mink.data.sample import Sample
from mink.errors import InputError
from mink.registry import Registry
from mink.storage import write_text


@dataclass(frozen=True)
class Scene:
    """One cloud that has not been read yet. It is pickled for other processes.

    Attributes:
        name: a relative path that no other cloud of the dataset has, such as `Area_5/office_1`.
        read: gives the points, z up, with the files' own codes as labels, or with none if they are withheld.
        files: all that `read` opens. A change to one outdates the cache, and one that is absent is reported.
        sequence: shared by the frames of one recording, which a dataset lists in the order of time.
        pose: gives the `[4, 4]` from the points' frame to their sequence's world. None if they are in it already.
            Only temporal windows call it, so 3D work needs no pose files.
    """

    name: str
    read: Callable[[], Sample]
    files: tuple[Path, ...] = ()
    sequence: str | None = None
    pose: Callable[[], np.ndarray] | None = None


class Dataset(ABC):
    """A reader for one layout of files. Its arguments are the keys of its config."""

    splits: ClassVar[tuple[str, ...]] = ("train", "val")
    # The arguments that only say which scenes a split has. One cache serves all their values.
    split_arguments: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def scenes(self, split: str) -> Sequence[Scene]:
        """The scenes of `split`, one or more, in a fixed order. No other split needs to exist."""

    def published_size(self, split: str) -> int | None:
        """The scenes that a complete download has in `split`, where that is known."""
        return None

    def write_prediction(self, scene: Scene, codes: np.ndarray, folder: Path) -> None:
        """Write a code for each point of the scene's file under `folder`, in the benchmark's submission format."""
        path = folder / f"{scene.name}.txt"
        write_text(path, "".join(f"{code}\n" for code in codes.tolist()))


DATASETS: Registry[Dataset] = Registry("dataset")


def existing_root(root: str | None, content: str) -> Path:
    """`data.root` as a folder. `content` says what it should hold."""
    if root is None:
        raise InputError(f"data.root is not set. Add data.root=DIR, the folder that holds {content}.")
    folder = Path(str(root)).expanduser()
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}. Set data.root to the folder that holds {content}.")
    return folder
