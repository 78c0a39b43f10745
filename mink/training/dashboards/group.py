"""All of a run's dashboards, as one."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from mink.data import Classes
from mink.errors import InputError, choose
from mink.inference.metrics import Scores
from mink.registry import call_with
from mink.reporting.run_folder import RunFolder
from mink.training.dashboards.base import Dashboard, warning_on_failure
from mink.training.dashboards.history import History, score_row
from mink.training.dashboards.tensorboard import TensorBoard
from mink.training.dashboards.wandb import Wandb

_KINDS: dict[str, Callable[..., Dashboard] | None] = {"csv": None, "tensorboard": TensorBoard, "wandb": Wandb}


class Dashboards:
    """Those that the `logger` section names. Unless they are open, as in all processes but the first, they are mute."""

    def __init__(self, section: Mapping[str, Any]) -> None:
        self.chosen: dict[str, Dashboard] = {}
        for name, arguments in section.items():
            if not isinstance(arguments, Mapping):
                raise InputError(f"logger.{name} is {arguments!r}. Choose dashboards as in logger=[wandb,tensorboard].")
            if kind := choose(_KINDS, name, "A key of logger"):
                self.chosen[name] = call_with(kind, arguments, f"logger.{name}")
        self.working: dict[str, Dashboard] = {}
        self.history: History | None = None

    @contextmanager
    def opened(self, folder: RunFolder, config: dict[str, Any], classes: Classes, step: int) -> Iterator[None]:
        """For a run that goes on after `step`."""
        self.history, finished = History(folder.history, classes, step), False
        try:
            for name, dashboard in self.chosen.items():
                with warning_on_failure(name):
                    dashboard.open(folder, config, step)
                    self.working[name] = dashboard
            yield
            finished = True
        finally:
            self._for_each(lambda dashboard: dashboard.close(finished=finished))
            self.history, self.working = None, {}

    def log(self, step: int, values: Mapping[str, float]) -> None:
        if self.history is not None:
            self.history.log(step, values)
        self._for_each(lambda dashboard: dashboard.log(step, values))

    def log_validation(self, step: int, scores: Scores | None, clouds: Callable[[], Mapping[str, np.ndarray]]) -> None:
        """`clouds` costs a forward pass, so it is called only if some dashboard can show them."""
        if scores is not None:
            self.log(step, score_row(scores))
        if self.working:
            with warning_on_failure(" and ".join(self.working)):
                made = clouds()
                self._for_each(lambda dashboard: dashboard.show(step, scores, made))

    def _for_each(self, call: Callable[[Dashboard], None]) -> None:
        for name, dashboard in self.working.items():
            with warning_on_failure(name):
                call(dashboard)
