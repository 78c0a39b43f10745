"""Weights & Biases. Its files lie in the run folder's `wandb/`."""

import logging
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mink.errors import InputError, choose
from mink.inference.metrics import Scores
from mink.reporting.run_folder import RunFolder
from mink.storage import write_text
from mink.training.dashboards.base import Dashboard, warning_on_failure
from mink.training.dashboards.pictures import confusion_picture

# With the network down wandb would wait for ever. What is not sent by then stays on disk, for `wandb sync`.
_SECONDS_TO_FINISH = 60

logger = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Wandb(Dashboard):
    project: str = "mink"
    entity: str | None = None
    group: str | None = None
    name: str | None = None
    tags: Sequence[str] = ()
    mode: str | None = None

    def __post_init__(self) -> None:
        if self.mode is not None:
            choose(dict.fromkeys(("online", "offline", "disabled")), self.mode, "logger.wandb.mode")
        if not isinstance(self.tags, list | tuple):
            raise InputError(f"logger.wandb.tags is {self.tags!r}. Give a list, such as [baseline].")

    def open(self, folder: RunFolder, config: dict[str, Any], step: int) -> None:
        self.run = self.start(folder.path, config, "train")
        # wandb's own counter refuses to go back, as a run does that was killed after its checkpoint.
        self.run.define_metric("*", step_metric="step")

    def start(self, folder: Path, config: dict[str, Any], job_type: str) -> Any:
        """The wandb run that belongs to `folder`."""
        import wandb

        id_file = folder / "wandb" / "run_id"
        if not id_file.exists():
            write_text(id_file, secrets.token_hex(8))
        run = wandb.init(
            id=id_file.read_text().strip(),
            resume="allow",
            reinit="create_new",
            dir=folder,
            project=str(self.project),
            entity=self.entity,
            group=None if self.group is None else str(self.group),
            name=folder.resolve().name if self.name is None else str(self.name),
            tags=[str(tag) for tag in self.tags],
            mode=self.mode,  # type: ignore[arg-type]
            job_type=job_type,
            config=config,
            allow_val_change=True,
            settings=wandb.Settings(console="off", silent=True, finish_timeout=_SECONDS_TO_FINISH),
        )
        logger.info("wandb: %s", f"offline, in {id_file.parent}" if run.offline else run.url)
        return run

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        self.run.log({"step": step, **values})

    def show(self, step: int, scores: Scores | None, clouds: Mapping[str, np.ndarray]) -> None:
        import wandb

        media: dict[str, Any] = {f"val_cloud/{name}": wandb.Object3D(cloud) for name, cloud in clouds.items()}
        if scores is not None:
            rows = [[name, *counts] for name, counts in zip(scores.names, scores.confusion.tolist(), strict=True)]
            media["val_confusion"] = wandb.Image(confusion_picture(scores))
            media["val_confusion_points"] = wandb.Table(["truth", *(f"as {name}" for name in scores.names)], rows)
        self.log(step, media)

    def close(self, *, finished: bool) -> None:
        self.run.finish(exit_code=0 if finished else 1)


def log_table(
    columns: Sequence[str],
    rows: Sequence[Sequence[Any]],
    picture: Path | None = None,
    *,
    folder: Path,
    name: str = "table",
    **options: Any,
) -> None:
    """Log a finished table and its `picture` as the wandb run of `folder`. A failure is only a warning.

    `options` are the other keys of `logger.wandb`: `project`, `entity`, `group`, `tags` and `mode`.
    """
    import wandb

    dashboard = Wandb(name=name, **options)
    with warning_on_failure("wandb"), dashboard.start(folder, {}, "table") as run:
        table = wandb.Table(list(columns), [list(row) for row in rows], allow_mixed_types=True)
        run.log({"table": table} | ({} if picture is None else {"plot": wandb.Image(str(picture))}))
