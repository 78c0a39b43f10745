"""TensorBoard's event files, in the run folder's `tensorboard/`."""

import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import yaml

from mink.inference.metrics import Scores
from mink.reporting.run_folder import RunFolder
from mink.training.dashboards.base import Dashboard
from mink.training.dashboards.pictures import confusion_picture

_VIEW = {"material": {"cls": "PointsMaterial", "size": 2, "sizeAttenuation": False}}


class TensorBoard(Dashboard):
    def open(self, folder: RunFolder, config: dict[str, Any], step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # The purge hides what a killed run logged after its checkpoint.
        self.writer = SummaryWriter(str(folder.path / "tensorboard"), purge_step=step + 1)
        # Indented, it is a code block to TensorBoard's Markdown, and so stays text.
        text = textwrap.indent(yaml.safe_dump(config, sort_keys=False, allow_unicode=True), "    ")
        self.writer.add_text("config", text, step)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self.writer.add_scalar(name, value, step)
        self.writer.flush()

    def show(self, step: int, scores: Scores | None, clouds: Mapping[str, np.ndarray]) -> None:
        if scores is not None:
            self.writer.add_image("val_confusion", confusion_picture(scores), step, dataformats="HWC")
        for name, cloud in clouds.items():
            positions, colors = torch.as_tensor(cloud)[None].split(3, dim=2)
            self.writer.add_mesh(f"val_cloud/{name}", positions, colors, config_dict=_VIEW, global_step=step)
        self.writer.flush()

    def close(self, *, finished: bool) -> None:
        self.writer.close()
