"""Running jobs as processes, until each has ended or a signal stops them."""

import fcntl
import logging
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import BinaryIO

from mink.errors import Interrupted
from mink.reproduce.jobs import Job, State
from mink.reproduce.table import TRAIN
from mink.signals import handling
from mink.storage import write_text

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1


def run_jobs(jobs: Sequence[Job], report: Callable[[], None], *, at_once: int = 1) -> None:
    """Run those that are not finished, each after the one it needs. A failure is marked, and the rest go on.

    `report` is called whenever one has ended, and at the end.
    """
    waiting = list(jobs)
    running: list[_Process] = []
    received: list[int] = []
    # Signals are only noted, so that they never come between starting a process and keeping track of it.
    with handling(lambda number, _: received.append(number), signal.SIGINT, signal.SIGTERM):
        try:
            while (waiting or running) and not received:
                busy = {*waiting, *(process.job for process in running)}
                ready = next((job for job in waiting if job.needs not in busy), None)
                if ready is not None and len(running) < at_once:
                    waiting.remove(ready)
                    running += filter(None, [_start(ready)])
                    continue
                time.sleep(_POLL_SECONDS)
                for process in [process for process in running if process.has_ended()]:
                    running.remove(process)
                    process.close(stopped=bool(received))
                    if waiting or running:
                        report()
        finally:
            # Training writes a checkpoint before it ends.
            for process in running:
                process.child.terminate()
            for process in running:
                process.close(stopped=True)
        report()
    if received:
        raise Interrupted("Stopped. Repeat the command with the same output_dir to continue.", received[0])


class _Process:
    """A job's standard error goes to a locked file. The process holds the lock, even if it outlives this one."""

    def __init__(self, job: Job) -> None:
        job.errors.parent.mkdir(parents=True, exist_ok=True)
        with job.errors.open("ab") as errors:
            _lock(errors)
            errors.truncate(0)
            job.failure.unlink(missing_ok=True)
            # Only training can be resumed. The other commands start again, in an empty folder.
            if job.command != TRAIN and job.folder.config.exists():
                shutil.rmtree(job.folder.path)
            self.child = subprocess.Popen(job.arguments, stdin=subprocess.DEVNULL, stderr=errors)
        self.job, self.errors = job, job.errors.open(encoding="utf-8", errors="replace")

    def has_ended(self) -> bool:
        sys.stderr.write(self.errors.read())
        return self.child.poll() is not None

    def close(self, *, stopped: bool) -> None:
        self.child.wait()
        with self.errors:
            sys.stderr.write(self.errors.read())
        if not stopped and (self.child.returncode or not self.job.result.exists()):
            write_text(self.job.failure, f"{self._reason()}\n")
            logger.error("%s failed. Its messages are in %s", self.job.name, self.job.errors)

    def _reason(self) -> str:
        if self.child.returncode < 0:
            return f"The process was ended by {signal.Signals(-self.child.returncode).name}."
        lines = self.job.errors.read_text("utf-8", "replace").strip().splitlines()
        if self.child.returncode and lines:
            # mink's own message, or else the last line of a traceback.
            return next((line for line in lines[::-1] if line.startswith("Error: ")), lines[-1]).removeprefix("Error: ")
        return f"The process ended with status {self.child.returncode} and no result."


def _start(job: Job) -> _Process | None:
    state = job.status().state
    if state in (State.FINISHED, State.CHANGED):
        logger.info("%s: %s", job.name, "finished earlier" if state is State.FINISHED else state)
    elif job.needs is not None and job.needs.status().state is not State.FINISHED:
        logger.info("%s: left out, since %s is not finished", job.name, job.needs.name)
    else:
        try:
            process = _Process(job)
        except BlockingIOError:
            logger.warning("%s is left to the process that is already running it.", job.name)
        else:
            logger.info("\n%s: %s", job.name, "starting" if state is State.NOT_RUN else "starting again")
            return process
    return None


def _lock(file: BinaryIO) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # Any other error is that of a cluster's file system with no locks, which must not keep a table off it.
        if isinstance(error, BlockingIOError):
            raise
