"""How far long work has come: a bar in a terminal, and elsewhere a line now and then."""

import logging
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Self

from rich import get_console, progress

Progress = Callable[[str, int, int], None]
"""Is told a stage's name, how much of it is done, and how much there is."""

_SECONDS_BETWEEN_LINES = 15

logger = logging.getLogger(__name__)


class ProgressBar:
    """A `Progress` for the length of a `with` block. `status` is its latest text, which a run's log always gets."""

    def __init__(self, *, visible: bool = True) -> None:
        self.status = ""
        self._stage, self._first, self._done = "", 0, 0
        self._start = self._last_line = time.monotonic()
        # No refresh thread: workers are forked, and must not inherit a lock that it holds.
        self._bar = progress.Progress(
            progress.BarColumn(),
            progress.TextColumn("{task.description}", markup=False),
            auto_refresh=False,
            transient=True,
            disable=not (visible and get_console().is_terminal),
        )
        self._task = self._bar.add_task("", total=None)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    def __call__(self, stage: str, done: int, total: int, *notes: str) -> None:
        now = time.monotonic()
        if stage != self._stage or done < self._done:
            self._stage, self._first, self._start = stage, done, now
        self._done = done
        parts = [f"{stage}: {done / max(total, 1):.0%}", *notes]
        if self._first < done < total:
            seconds = (now - self._start) / (done - self._first) * (total - done)
            parts.append(f"{timedelta(seconds=round(seconds))} left")
        self.status = ", ".join(parts)
        self._bar.update(self._task, description=self.status, completed=done, total=total, refresh=True)
        if now - self._last_line > _SECONDS_BETWEEN_LINES:
            logger.log(logging.INFO if self._bar.disable else logging.DEBUG, self.status)
            self._last_line = now
