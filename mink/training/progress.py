"""A run's step and recent loss, on a progress bar."""

import logging
from collections import deque
from statistics import fmean

from pytorch_lightning import LightningModule, Trainer

from mink.progress import ProgressBar
from mink.training.monitor import Monitor
from mink.training.steps import StepCallback

logger = logging.getLogger(__name__)


class StepProgress(StepCallback):
    def __init__(self, bar: ProgressBar, monitor: Monitor) -> None:
        self.bar, self.monitor = bar, monitor
        self.losses: deque[float] = deque(maxlen=20)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.bar("Training", trainer.global_step, trainer.max_steps)

    def on_step_end(self, trainer: Trainer, step: int) -> None:
        self.losses.append(self.monitor.loss)
        steps = trainer.max_steps
        self.bar("Training", step, steps, f"step {step}/{steps}", f"loss {fmean(self.losses):.3f}")
        if step == steps:
            logger.info(self.bar.status)
