"""A job is one process with a run folder of its own. Its state is read from the disk, and kept nowhere else."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from mink.errors import InputError
from mink.reporting.differences import INCIDENTAL, differences, without
from mink.reporting.run_folder import RESULT_FORMAT_VERSION, RunFolder
from mink.reproduce.table import TIME_VIDEO
from mink.storage import check_version

# An evaluation's model counts by the job that trains it.
_IGNORED = (*INCIDENTAL, "checkpoint", "datasets")


class State(StrEnum):
    NOT_RUN = "not run"
    UNFINISHED = "unfinished"
    FAILED = "failed"
    CHANGED = "settings changed"
    FINISHED = "finished"


class Status(NamedTuple):
    state: State
    reason: str = ""


@dataclass(frozen=True, eq=False)
class Job:
    """A `command` with its `overrides`, which compose to `config`.

    Attributes:
        name: the folder's path within the table's.
        flags: of Hydra's own, which precede the overrides.
        needs: the job that trains this one's model.
    """

    name: str
    folder: RunFolder
    command: str
    overrides: tuple[str, ...]
    config: Mapping[str, Any]
    flags: tuple[str, ...] = ()
    needs: Job | None = None

    @property
    def arguments(self) -> list[str]:
        program = [f"mink.cli.{TIME_VIDEO}"] if self.command == TIME_VIDEO else ["mink", self.command]
        return [sys.executable, "-m", *program, *self.flags, *self.overrides]

    @property
    def errors(self) -> Path:
        """What the process last wrote to its standard error. It lies beside the folder, which has to start empty."""
        return self.folder.path.with_suffix(".stderr")

    @property
    def failure(self) -> Path:
        """Holds the reason, if the last attempt failed."""
        return self.folder.path.with_suffix(".failed")

    @property
    def result(self) -> Path:
        return self.folder.path / "metrics.json"

    def metrics(self) -> dict[str, Any]:
        return json.loads(self.result.read_bytes())

    def status(self) -> Status:
        if self.needs is not None and (needed := self.needs.status().state) in (State.CHANGED, State.FAILED):
            return Status(needed, f"It takes the model of {self.needs.name}.")
        try:
            if changes := self._changes():
                remedy = f"Repeat the earlier settings, or remove {self.folder.path} to run it anew."
                return Status(State.CHANGED, f"{'; '.join(changes)}. {remedy}")
            if self._is_finished():
                return Status(State.FINISHED)
        except InputError as error:
            return Status(State.CHANGED, str(error))
        except (ValueError, yaml.YAMLError, AttributeError):
            return Status(State.CHANGED, f"mink cannot read the files of {self.folder.path}. Remove it to run it anew.")
        if self.failure.exists():
            return Status(State.FAILED, self.failure.read_text("utf-8", "replace").strip())
        return Status(State.UNFINISHED if self.folder.config.exists() else State.NOT_RUN)

    def _changes(self) -> list[str]:
        """How `config` differs from the one that the run itself recorded."""
        if not self.folder.config.exists():
            return ["config.yaml is missing"] if self.result.exists() else []
        # How the engine runs changes only a timing.
        ignored = _IGNORED if self.command == TIME_VIDEO else (*_IGNORED, "engine")
        recorded = yaml.safe_load(self.folder.config.read_bytes())
        return differences(without(recorded, ignored), without(self.config, ignored))

    def _is_finished(self) -> bool:
        if not self.result.exists():
            return False
        check_version(self.result, self.metrics().get("format_version"), RESULT_FORMAT_VERSION)
        if self.needs is None:
            return True
        # A score is outdated once its model has been trained again.
        is_trained = self.needs.status().state is State.FINISHED
        return is_trained and self.result.stat().st_mtime_ns >= self.needs.result.stat().st_mtime_ns
