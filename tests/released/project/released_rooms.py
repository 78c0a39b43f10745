"""A user's plugin, as it was written for the first release. Its paths are relative, so that its cache can move."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from mink.data import DATASETS, Dataset, Scene, read_scan


def read_room(path):
    scan = read_scan(path)
    return replace(scan, labels=scan.extras["label"], extras={})


@DATASETS.register("released_rooms")
class Rooms(Dataset):
    def scenes(self, split):
        path = Path(f"{split}.txt")
        return [Scene(split, partial(read_room, path), files=(path,))]
