"""A training config, and the run that it describes."""

import hashlib
import logging
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mink.cli.data_settings import DataSettings
from mink.cli.settings import RunSettings
from mink.errors import InputError, MinkWarning
from mink.inference import Segmenter, load_model
from mink.inference.evaluation import Evaluation
from mink.reporting.differences import INCIDENTAL, without
from mink.training.dashboards import Dashboards
from mink.training.data_module import StreamModule
from mink.training.finetuning import FinetuneSettings, inherit_scaling, inherit_weights
from mink.training.fit import Training
from mink.training.losses import LOSSES
from mink.training.module import SegmentationModule
from mink.training.processes import Processes
from mink.training.settings import TrainerSettings
from mink.training.validation import Scorer

# What a resumed run may change. Its data counts by content, and its processes by their number.
_FREE_KEYS = (*INCIDENTAL, "engine", "data.root", "trainer.devices")
# What the model file of a fine-tuned run decides.
_INHERITED_KEYS = ("model", "crf", "time", "data.features", "data.window_frames")

logger = logging.getLogger(__name__)


@dataclass
class TrainSettings(RunSettings):
    resume: Any
    predictions: bool
    finetune: FinetuneSettings
    data: dict[str, Any]
    model: dict[str, Any]
    optim: dict[str, Any]
    loss: dict[str, Any]
    trainer: TrainerSettings
    logger: dict[str, Any]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.resume, bool) and self.resume != "auto":
            raise InputError(f"resume is {self.resume!r}. Give true, false or auto; output_dir names the run.")

    def check_overrides(self, overrides: Sequence[str]) -> None:
        """Warn of what the user typed in vain. An experiment's own choices give way to the model file in silence."""
        keys = [override.lstrip("+~").partition("=")[0] for override in overrides]
        unused = [key for key in keys if key in _INHERITED_KEYS or key.startswith("model.")]
        if unused and self.finetune.checkpoint is not None:
            message = f"The network and its inputs come from finetune.checkpoint, not from {', '.join(unused)}."
            warnings.warn(message, MinkWarning, stacklevel=2)

    def prepare(self, processes: Processes) -> tuple["TrainSettings", Training]:
        """The settings with what a model file decides, and the run. Nothing is written but the cache."""
        with processes.together():
            source = None if self.finetune.checkpoint is None else load_model(self.finetune.checkpoint)
            settings = self if source is None else self._following(source)
            data, dashboards = DataSettings.from_section(settings.data), Dashboards(self.logger)
            device, backend = self.engine.start(processes.device(self.engine.choose_device()))
            # One process on each machine fills the cache for the others.
            opened = data.open(self.seed) if processes.local_rank == 0 else None
        with processes.together():
            opened = opened or data.open(self.seed)
            stream = opened.stream
            if source is not None and not self.finetune.refit_features:
                stream = replace(stream, preprocessing=inherit_scaling(source.preprocessing, stream.preprocessing))
            torch.manual_seed(self.seed)
            model = Segmenter.create(settings.model, opened.val.classes, stream.preprocessing, data.dataset)
            if source is not None:
                inherit_weights(source, model, self.finetune.freeze)
            model.network.to(device)
            # One point is enough to show that the network and the data fit each other.
            model.label(stream.scenes[0].select(np.arange(1)), backend=backend)
            loss = LOSSES.create(self.loss, class_points=opened.class_points)
            module = SegmentationModule(
                model.network, loss, self.optim, steps=self.trainer.max_steps, backend=backend, seed=self.seed
            )
        workers = data.loader_workers // (processes.local_count if data.workers is None else 1)
        return settings, Training(
            model,
            module,
            StreamModule(stream, workers=workers, overfit=self.trainer.overfit),
            Scorer(Evaluation(backend), opened.val, processes, dashboards),
            self.trainer,
            device,
            settings._identity(opened.fingerprint, processes.count),
        )

    def _following(self, source: Segmenter) -> "TrainSettings":
        preprocessing, size = source.preprocessing, self.data.get("voxel_size")
        inputs = {
            "features": [feature.name for feature in preprocessing.features],
            "window_frames": preprocessing.window and preprocessing.window.frames,
            "voxel_size": preprocessing.voxel_size if size is None else size,
        }
        logger.info(f"Fine-tuning {self.finetune.checkpoint}, with its network and its inputs {inputs['features']}")
        if inputs["voxel_size"] != preprocessing.voxel_size:
            warnings.warn(
                f"The model was trained on voxels of {preprocessing.voxel_size:g}, and data.voxel_size is {size}. "
                "Set it to null to keep the model's.",
                MinkWarning,
                stacklevel=2,
            )
        return replace(self, model=dict(source.architecture), data=self.data | inputs)

    def _identity(self, fingerprint: str, processes: int) -> dict[str, Any]:
        """The settings that decide the weights. Files count by their content, so they may move."""
        settings = without(asdict(self), _FREE_KEYS)
        if self.finetune.checkpoint is not None:
            with Path(self.finetune.checkpoint).expanduser().open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            settings["finetune"]["checkpoint"] = f"the file with SHA-256 {digest[:16]}"
        return settings | {"the number of processes": processes, "the training data's fingerprint": fingerprint}
