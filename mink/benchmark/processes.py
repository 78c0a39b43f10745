"""Running each engine in its own process, so that none inherits another's heap or threads, or shares its crash."""

from __future__ import annotations

import math
import pickle
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from multiprocessing import get_context
from typing import Any

import torch

import mink
from mink.benchmark.cases import Case
from mink.benchmark.engines import VARIANTS, MinkEngine, Variant
from mink.benchmark.peers import LoadedEngine, load_peer
from mink.benchmark.timing import Job, PeakMemory, Timing, time_once
from mink.engine.backends import arena

# OpenMP's threads spin for some milliseconds after their work, and would take a core from the next engine.
_SETTLING_SECONDS = 0.05
# The first run of a short job mostly times the cores waking up, so it is discarded and a few more are timed.
_SHORT_JOB_SECONDS, _SHORT_JOB_RUNS = 0.5, 3


class EngineProcess:
    """A handle on the process that runs the peer or variant of mink called `name`. Its errors are raised here."""

    def __init__(self, pool: ProcessPoolExecutor, name: str, backend: str, device: torch.device) -> None:
        self._pool = pool
        self._started = pool.submit(_in_process, "start", name, backend, device, torch.get_num_threads())

    def version(self) -> str:
        """The engine's version. This waits until the process has imported it."""
        return str(self._started.result())

    def warm_up(self, case: Case) -> None:
        """Build the engine's job for `case`, and run it once."""
        self.version()
        # Pickled here, since the pool would pass tensors through shared memory, of which containers have little.
        self._call("warm_up", pickle.dumps(case))

    def time(self) -> list[float]:
        """The seconds of one round of the case: one run, or a few if they are short."""
        time.sleep(_SETTLING_SECONDS)
        return list(self._call("time"))

    def finish(self) -> int | None:
        """Free the case, and return the peak memory that its runs added, in bytes."""
        return self._call("finish")

    def _call(self, method: str, *arguments: object) -> Any:
        return self._pool.submit(_in_process, method, *arguments).result()


@contextmanager
def engine_processes(names: list[str], backend: str, device: torch.device) -> Iterator[list[EngineProcess]]:
    """Start a process for each of the engines `names`, and end them all on leaving the context."""
    with ExitStack() as stack:
        pools = [stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for _ in names]
        yield [EngineProcess(pool, name, backend, device) for pool, name in zip(pools, names, strict=True)]


def time_in_turn(
    engines: Mapping[str, EngineProcess], repeats: int, *, before_round: Callable[[], object] = lambda: None
) -> dict[str, Timing]:
    """Time the warmed-up `engines` for `repeats` rounds. They take turns, so noise disturbs them all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(repeats):
        time.sleep(_SETTLING_SECONDS)
        before_round()
        for name, engine in engines.items():
            seconds[name] += engine.time()
    return {name: Timing.of(own) for name, own in seconds.items()}


class _EngineWorker:
    """The state within an engine's process. `EngineProcess` calls its methods by name."""

    job: Job
    # As in a training or inference loop, each result stays alive until the next one replaces it.
    result: object

    def start(self, name: str, backend: str, device: torch.device, threads: int) -> str:
        self.variant = VARIANTS.get(name, Variant())
        torch.set_num_threads(self.variant.threads or threads)
        # The other engines' turns are pauses that a real loop does not have. They must not count as its end.
        arena.PATIENCE_SECONDS_PER_BYTE = math.inf
        self.device, self.patches = device, ExitStack()
        if name in VARIANTS:
            self.engine = LoadedEngine(mink.__version__, partial(MinkEngine, backend=self.variant.backend or backend))
        else:
            self.engine = self.patches.enter_context(load_peer(name, backend, device))
        return self.engine.version

    def warm_up(self, pickled: bytes) -> None:
        case = pickle.loads(pickled)
        case = case.as_variant(self.variant)
        job = case.job(self.engine.on_rows(case.rows))
        self.memory = PeakMemory(self.device)
        self.result, self.job = job(), job

    def run(self) -> None:
        self.result = self.job()

    def time(self) -> list[float]:
        first = time_once(self.run, self.device)
        if first > _SHORT_JOB_SECONDS:
            return [first]
        return [time_once(self.run, self.device) for _ in range(_SHORT_JOB_RUNS)]

    def finish(self) -> int | None:
        del self.job, self.result
        return self.memory.bytes()


_this_worker = cache(_EngineWorker)


def _in_process(method: str, *arguments: object) -> Any:
    return getattr(_this_worker(), method)(*arguments)
