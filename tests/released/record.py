"""`python -m tests.released.record` stores this version's files, from simulated data, for all later ones to open."""

import shutil
import signal
import sys
import tempfile
from contextlib import chdir, suppress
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
from tests.released.files import HERE, STOPPED_AT, TRAIN, lay_out, logits
from tests.released.surface import stored_settings

KEPT = ["*.txt", "*.safetensors", "cache/*/*", "run/identity.json", "run/metrics.csv", "run/checkpoints/last.ckpt"]
NARROW = {"stem_channels": 2, "stem_kernel_size": 3}
# What the trained model lacks: the other class of network, the other inputs, time and the CRF.
UNTRAINED = {
    "resnet": (
        {"name": "resnet", "channels": [2], "depths": [1], "block": "bottleneck", **NARROW},
        Preprocessing(0.4, tuple(Feature.named(name) for name in BUILT_IN if name != "normal")),
    ),
    "hybrid_crf": (
        {"name": "unet", "channels": [3, 3], "depths": [1, 1], "dimension": 4, "block_kernel": "hybrid", **NARROW}
        | {"crf": {"guide": "color", "chroma_sigma": 60, "iterations": 2}},
        Preprocessing(0.4, (Feature.named("color"),), Window(3, 1)),
    ),
}


def write_room(path, seed):
    room = simulate_room(seed, density=2)
    table = np.column_stack([room.positions, room.colors, room.labels])
    np.savetxt(path, table, "%.2f %.2f %.2f %d %d %d %d", header="x y z red green blue label", comments="")


def train(*overrides):
    with mock.patch.object(sys, "argv", ["mink", *TRAIN, *overrides]):
        main()


def train_and_stop():
    original = SegmentationModule.training_step

    def stopping(self, batch):
        if self.global_step + 1 == STOPPED_AT:
            signal.raise_signal(signal.SIGTERM)
        return original(self, batch)

    with mock.patch.object(SegmentationModule, "training_step", stopping), suppress(SystemExit):
        train()


def write_untrained(path, architecture, preprocessing):
    torch.manual_seed(0)
    model = Segmenter.create(architecture, Classes.parse(["a", "b", "c"]), preprocessing, {"name": "released_rooms"})
    # Fresh batch norms and a fresh CRF would hide a weight that is read into the wrong place.
    for name, value in model.network.state_dict().items():
        if value.is_floating_point():
            value.uniform_(*((0.5, 1.5) if value.ndim == 1 and "mean" not in name else (-0.5, 0.5)))
    save_model(model, path)


def record(release):
    with tempfile.TemporaryDirectory() as work, chdir(work):
        for seed, split in enumerate(["train", "val"]):
            write_room(f"{split}.txt", seed)
        lay_out(Path())
        train("output_dir=whole")
        train_and_stop()
        shutil.copy("whole/model.safetensors", "trained.safetensors")
        for name, parts in UNTRAINED.items():
            write_untrained(f"{name}.safetensors", *parts)
        save_file(
            {name: logits(load_model(f"{name}.safetensors")) for name in ["trained", *UNTRAINED]}, "logits.safetensors"
        )
        Path("settings.txt").write_text("".join(f"{file} {key}\n" for file, key in stored_settings()))
        for path in (path for pattern in KEPT for path in Path().glob(pattern)):
            (release / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, release / path)


if __name__ == "__main__":
    folder = HERE / mink.__version__
    if folder.exists():
        sys.exit(f"{folder} exists, and a release's files never change. Remove it only if that version is not out yet.")
    record(folder)
