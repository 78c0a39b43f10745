"""What a dashboard is given."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from mink.errors import Interrupted, MinkWarning
from mink.inference.metrics import Scores
from mink.reporting.run_folder import RunFolder


class Dashboard(ABC):
    """Its arguments are the keys under `logger.NAME`. Making one only checks them."""

    @abstractmethod
    def open(self, folder: RunFolder, config: dict[str, Any], step: int) -> None:
        """Start the folder's run, or continue it after `step`."""

    @abstractmethod
    def log(self, step: int, values: Mapping[str, float]) -> None: ...

    @abstractmethod
    def show(self, step: int, scores: Scores | None, clouds: Mapping[str, np.ndarray]) -> None:
        """The confusion matrix, and `clouds` `[N, 6]` of positions and colours from 0 to 255."""

    @abstractmethod
    def close(self, *, finished: bool) -> None: ...


@contextmanager
def warning_on_failure(name: str) -> Iterator[None]:
    """No dashboard is worth a run, whatever goes wrong in it."""
    try:
        yield
    except Interrupted:
        raise
    except Exception as error:
        cause = " ".join(str(error).split()) or type(error).__name__
        warnings.warn(f"Logging to {name} failed, and the run goes on: {cause}", MinkWarning, stacklevel=3)
