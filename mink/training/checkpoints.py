"""`checkpoints/last.ckpt`: an ordinary Lightning checkpoint, with a format version and the run's settings."""

import pickle
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.plugins import TorchCheckpointIO

from mink.errors import InputError, TrainingError
from mink.storage import check_version, replacing
from mink.training.processes import Processes
from mink.training.settings import TrainerSettings
from mink.training.steps import StepCallback
from mink.training.stopping import SIGNALS, Stop, Stopped

FORMAT_VERSION = 1
_KEY = "mink"


class Checkpoints(StepCallback):
    """Saves every so many steps, before a validation, after the last step, and when any process is asked to stop."""

    def __init__(
        self, path: Path, identity: dict[str, Any], settings: TrainerSettings, processes: Processes, stop: Stop
    ) -> None:
        self.path, self.identity, self.settings, self.processes, self.stop = path, identity, settings, processes, stop

    def on_step_end(self, trainer: Trainer, step: int) -> None:
        counts = self.processes.sum(*(number in self.stop.received[:1] for number in SIGNALS))
        asked = [number for number, count in zip(SIGNALS, counts, strict=True) if count]
        is_due = step % self.settings.checkpoint_every == 0 or step == trainer.max_steps
        if asked or is_due or self.settings.validates_at(step):
            # No loss has been computed from this update yet, and the last good checkpoint is about to go.
            if not all(value.isfinite().all() for value in trainer.lightning_module.state_dict().values()):
                raise TrainingError(f"The weights are not finite after step {step}. Lower optim.lr.")
            trainer.save_checkpoint(self.path, weights_only=False)
        if asked:
            raise Stopped(step, asked[0])

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint[_KEY] = {"format_version": FORMAT_VERSION, "settings": self.identity}


class WholeFiles(TorchCheckpointIO):
    """Writes beside the old checkpoint and then renames, so that a kill or a full disk leaves the old one whole."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        path = Path(path)
        for left_by_a_kill in path.parent.glob(f".{path.name}.*.partial"):
            left_by_a_kill.unlink()
        try:
            with replacing(path) as file:
                torch.save(checkpoint, file)
        except (OSError, RuntimeError) as error:
            # torch reports a failed write as a RuntimeError of its own.
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            raise TrainingError(
                f"Cannot write {path} ({cause}). An earlier checkpoint is whole. Free some space and add resume=true."
            ) from None


def read_checkpoint(path: Path) -> tuple[int, dict[str, Any]]:
    """Its step, and the settings of its run."""
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        check_version(path, checkpoint[_KEY]["format_version"], FORMAT_VERSION)
        return checkpoint["global_step"], checkpoint[_KEY]["settings"]
    except (RuntimeError, OSError, pickle.UnpicklingError, KeyError):
        raise InputError(f"{path} is damaged or is no mink checkpoint. Start again in another output_dir.") from None
