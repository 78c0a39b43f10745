"""`python -m tests.released.record [FOLDER]` stores this version's files, of simulated data, for later ones to open."""

import shutil
import signal
import sys
import tempfile
from contextlib import chdir, suppress
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from safetensors.numpy import save_file

import mink
from mink.cli import main
from mink.data import Classes, Feature, Preprocessing, Window
from mink.data.features import BUILT_IN
from mink.data.simulator import simulate_room
from mink.inference import Segmenter, load_model, save_model
from mink.training.module import SegmentationModule
from tests.released.files import HERE, STOPPED_AT, TRAIN, USAGE, lay_out, logits
from tests.released.surface import stored_settings

KEPT = ["*.txt", "*.safetensors", "cache/*/*", "run/identity.json", "run/metrics.csv", "run/checkpoints/last.ckpt"]
KEPT += ["finished/config.yaml", "finished/metrics.*", "finished/best.json", "labelled/.report/*.json"]
NARROW = {"stem_channels": 2, "stem_kernel_size": 3}
COLOR = (Feature.named("color"),)
# What the trained model lacks: the other classes of network, the other inputs and voxels, time and the CRF.
UNTRAINED = {
    "resnet": (
        {"name": "resnet", "channels": [2], "depths": [1], "block": "bottleneck", **NARROW},
        Preprocessing(0.4, tuple(Feature.named(name) for name in BUILT_IN if name != "normal")),
    ),
    "hybrid_crf": (
        {"name": "unet", "channels": [3, 3], "depths": [1, 1], "dimension": 4, "block_kernel": "hybrid", **NARROW}
        | {"crf": {"guide": "color", "chroma_sigma": 60, "iterations": 2}},
        Preprocessing(0.4, COLOR, Window(3, 1)),
    ),
    "oacnns": (
        {"name": "oacnns", "channels": [4], "depths": [1], "cell_sizes": [[2, 3]], "decoder_channels": [4]}
        | {"stem_channels": 4, "stem_depth": 1},
        Preprocessing(0.4, COLOR, voxel_height=0.2, average_points=True, unit=1.0),
    ),
    "ptv3": (
        {"name": "ptv3", "channels": [4, 4, 4], "depths": [1, 1, 1], "channels_per_head": 2, "patch_size": 16}
        | {"stem_kernel_size": 3},
        Preprocessing(0.4, COLOR),
    ),
}
CALIBRATED = (
    {"name": "unet", "channels": [4, 4], "depths": [1, 1], **NARROW, "stem_channels": 4},
    Preprocessing(0.4, COLOR),
)


def write_room(path, seed):
    room = simulate_room(seed, density=2)
    returns = np.sort(np.random.default_rng(seed).integers(1, 4, (len(room), 2)))
    table = np.column_stack([room.positions, room.colors, room.colors.mean(axis=1), returns, room.labels])
    header = "x y z red green blue intensity return_number number_of_returns label"
    np.savetxt(path, table, "%.2f %.2f %.2f" + " %d" * 7, header=header, comments="")


def command(*arguments):
    with mock.patch.object(sys, "argv", ["mink", *arguments]):
        main()


def train_and_stop():
    original = SegmentationModule.training_step

    def stopping(self, batch):
        if self.global_step + 1 == STOPPED_AT:
            signal.raise_signal(signal.SIGTERM)
        return original(self, batch)

    with mock.patch.object(SegmentationModule, "training_step", stopping), suppress(SystemExit):
        command(*TRAIN)


def write_untrained(path, architecture, preprocessing):
    torch.manual_seed(0)
    model = Segmenter.create(architecture, Classes.parse(["a", "b", "c"]), preprocessing, {"name": "released_rooms"})
    # Fresh batch norms and a fresh CRF would hide a weight that is read into the wrong place.
    for name, value in model.network.state_dict().items():
        if value.is_floating_point():
            value.uniform_(*((0.5, 1.5) if value.ndim == 1 and "mean" not in name else (-0.5, 0.5)))
    save_model(replace(model, usage=USAGE), path)


def record(release):
    with tempfile.TemporaryDirectory() as work, chdir(work):
        for seed, split in enumerate(["train", "val"]):
            write_room(f"{split}.txt", seed)
        lay_out(Path())
        command(*TRAIN, "output_dir=whole")
        command(*TRAIN, "output_dir=finished", "trainer.validate_every=3")
        train_and_stop()
        shutil.copy("whole/model.safetensors", "trained.safetensors")
        command("predict", "checkpoint=trained.safetensors", "input=v*.txt", "output=labelled")
        for name, parts in UNTRAINED.items():
            write_untrained(f"{name}.safetensors", *parts)
        write_untrained("plain", *CALIBRATED)
        command("calibrate", "checkpoint=plain", "input=val.txt", "output=calibrated.safetensors")
        save_file(
            {name: logits(load_model(f"{name}.safetensors")) for name in ["trained", *UNTRAINED]}, "logits.safetensors"
        )
        Path("settings.txt").write_text("".join(f"{file} {key}\n" for file, key in stored_settings()))
        for path in (path for pattern in KEPT for path in Path().glob(pattern)):
            (release / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, release / path)


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve() if sys.argv[1:] else HERE / mink.__version__
    if folder.exists():
        sys.exit(f"{folder} exists, and a release's files never change. Remove it only if that version is not out yet.")
    record(folder)
