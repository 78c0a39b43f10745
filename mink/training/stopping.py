"""Signals that ask a run to stop. Between two checkpoints they wait for the end of the step."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from mink.errors import Interrupted
from mink.signals import handling

# What submitit has SLURM send before a job's time is up. Its handler puts the job back in the queue and exits.
REQUEUE = signal.SIGUSR2
SIGNALS = (signal.SIGTERM, signal.SIGINT, REQUEUE)
# One Ctrl-C can arrive twice, from the terminal and from a parent that passes it on.
_SECONDS_TO_INSIST = 2


class Stopped(Interrupted):
    """`step` is that of the checkpoint that was just written, if one was."""

    def __init__(self, step: int | None, number: int) -> None:
        place = "" if step is None else f" at step {step}"
        super().__init__(f"Stopped{place}. Add resume=true to the same command to continue.", number)
        self.step, self.number = step, number

    def __reduce__(self) -> Any:
        return Stopped, (self.step, self.number)


class Stop:
    """Notes signals in `received`. Where nothing would be lost, or at a second Ctrl-C, it raises `Stopped` at once."""

    def __init__(self) -> None:
        self.received: list[int] = []
        self.waits = True
        self.first_time = 0.0

    @contextmanager
    def listening(self, wait_for_others: Callable[[], object] = lambda: None) -> Iterator[None]:
        with handling(self._receive, *SIGNALS) as earlier:
            try:
                yield
            except Stopped:
                if REQUEUE in self.received and callable(requeue := earlier[REQUEUE]):
                    # Only the first task's handler acts. SLURM may end the whole job if another leaves before that.
                    requeue(REQUEUE, None)
                    with suppress(RuntimeError):
                        wait_for_others()
                raise

    @contextmanager
    def at_once(self) -> Iterator[None]:
        """For work that follows a checkpoint and may take longer than a scheduler's notice, such as scoring."""
        self.waits = False
        try:
            if self.received:
                raise Stopped(None, self.received[0])
            yield
        finally:
            self.waits = True

    def _receive(self, number: int, _: object) -> None:
        if not self.received:
            self.first_time = time.monotonic()
        self.received.append(number)
        insists = number == signal.SIGINT and time.monotonic() - self.first_time > _SECONDS_TO_INSIST
        if insists or not self.waits:
            self.waits = True
            raise Stopped(None, number)


def leave_signals_to_parent(_worker: int) -> None:
    """Terminals and schedulers signal a whole job, and a loader worker that died would end the step too early."""
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
