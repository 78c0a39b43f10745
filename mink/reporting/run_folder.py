"""The folder that one run writes into."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from mink.errors import InputError
from mink.reporting.provenance import uncommitted_diff
from mink.storage import replacing, write_record, write_text

RESULT_FORMAT_VERSION = 1


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def log(self) -> Path:
        return self.path / "run.log"

    @property
    def history(self) -> Path:
        return self.path / "metrics.csv"

    @property
    def model(self) -> Path:
        return self.path / "model.safetensors"

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoints" / "last.ckpt"

    @property
    def predictions(self) -> Path:
        return self.path / "predictions"

    @property
    def identity(self) -> Path:
        """The settings that decide a training run's weights."""
        return self.path / "identity.json"

    @property
    def holds_training(self) -> bool:
        return self.identity.is_file() or self.checkpoint.is_file()

    def check_unused(self) -> None:
        """Refuse a folder that has anything in it, so that no run is ever overwritten."""
        if self.path.exists() and (not self.path.is_dir() or any(self.path.iterdir())):
            resume = ", or continue that run by training with resume=true" if self.holds_training else ""
            raise InputError(f"{self.path} already exists and is no empty folder. Choose another output_dir{resume}.")

    def create(self, config: dict[str, Any]) -> None:
        """Claim the folder, and record the resolved `config` and any uncommitted change to mink."""
        self.check_unused()
        self.path.mkdir(parents=True, exist_ok=True)
        # Of two runs that start together, only one can make this file.
        self.log.touch(exist_ok=False)
        self.write_config(config)

    def write_config(self, config: dict[str, Any]) -> None:
        write_text(self.config, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
        if diff := uncommitted_diff():
            with replacing(self.path / "uncommitted.diff") as file:
                file.write(diff)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Refuse a folder that another process is training in. The lock ends with its process, however that ends."""
        with (self.path / ".lock").open("a") as file:
            try:
                os.lockf(file.fileno(), os.F_TLOCK, 0)
            except OSError as error:
                # Any other error is that of a cluster's file system with no locks, which must not keep a run off it.
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    raise InputError(
                        f"Another process is training in {self.path}. Let it end, or choose another output_dir."
                    ) from None
            yield

    def write_result(self, name: str, result: dict[str, Any]) -> None:
        write_record(self.path / name, RESULT_FORMAT_VERSION, result)
