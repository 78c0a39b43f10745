"""Scoring during and after training, with the scenes shared out among the processes."""

import logging
from dataclasses import dataclass
from functools import partial, reduce
from operator import add

import numpy as np
from pytorch_lightning import LightningModule, Trainer
from torch import distributed

from mink.data.scenes import Scenes
from mink.inference import Segmenter
from mink.inference.evaluation import Evaluation
from mink.inference.metrics import Scores
from mink.training.dashboards import Dashboards
from mink.training.dashboards.pictures import painted_clouds
from mink.training.processes import Processes
from mink.training.settings import TrainerSettings
from mink.training.steps import StepCallback
from mink.training.stopping import Stop

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Scorer:
    """Gives every process the score of all `scenes`, each counted once, and shows it on the dashboards."""

    evaluation: Evaluation
    scenes: Scenes
    processes: Processes
    dashboards: Dashboards

    def __call__(self, model: Segmenter, step: int) -> Scores | None:
        with self.processes.together():
            own = self.evaluation.tally(model, self.scenes, self.processes.share)
        scores = reduce(add, self.processes.gather(own)).scores(self.scenes)
        self.dashboards.log_validation(step, scores, partial(self._first_scene, model))
        return scores

    def _first_scene(self, model: Segmenter) -> dict[str, np.ndarray]:
        _, scene, labels = next(self.evaluation.labelled(model, self.scenes, slice(1)))
        return painted_clouds(scene, labels, model.classes)


class Validation(StepCallback):
    """Runs just after a checkpoint, so a signal need not wait for it."""

    def __init__(self, model: Segmenter, scorer: Scorer, settings: TrainerSettings, stop: Stop) -> None:
        self.model, self.scorer, self.settings, self.stop = model, scorer, settings, stop

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The run may have been stopped before this step's validation was done.
        self.on_step_end(trainer, trainer.global_step)

    def on_step_end(self, trainer: Trainer, step: int) -> None:
        if not self.settings.validates_at(step):
            return
        if trainer.world_size > 1:
            # Batch norm that is not synchronised has other statistics in each process. The first one's are saved.
            for buffer in self.model.network.buffers():
                distributed.broadcast(buffer, 0)
        with self.stop.at_once():
            scores = self.scorer(self.model, step)
        if scores is not None:
            logger.info("Step %d: validation mIoU %.1f", step, scores.miou)
