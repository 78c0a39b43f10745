"""What recording a release's files and opening them share. Both work in the current folder."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np

from mink.data import read_scan
from mink.inference.segmenter import Usage

HERE = Path(__file__).resolve().parent
RELEASES = sorted(HERE.glob("[0-9]*"))
TRAIN = ("train", "--config-dir=conf", "experiment=released")
STOPPED_AT = 3
USAGE = Usage(densities=(1, 50), context=True, margin_voxels=8, precision="auto")


def lay_out(folder):
    """Add the user's plugin and configs, and give the scans the time that the cache knows, since git keeps none."""
    shutil.copytree(HERE / "project", folder, dirs_exist_ok=True)
    for name in ("train.txt", "val.txt"):
        os.utime(folder / name, (1e9, 1e9))


def logits(model):
    room = read_scan("val.txt")
    frames = model.preprocessing.window and np.arange(len(room), dtype=np.int32) % model.preprocessing.window.frames
    return model.logits(replace(room, frames=frames))
