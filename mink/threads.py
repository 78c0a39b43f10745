"""How many cores this process may use, how its threads wait, and working ahead in further threads."""

import math
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# Long enough to bridge the gap between two kernels. GNU OpenMP's default of 300,000 holds a core for milliseconds,
# which on a busy machine is the core that the awaited thread needs.
_SPIN_ROUNDS = 2000
# Each item under way takes memory, and one thread must still fetch the items and take the results.
_MOST_UNDER_WAY = 4


def available_cores() -> int:
    """The cores that this process may use. SLURM and `taskset` limit which ones, and a container for how long."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(cores, cpu_quota()))


def cpu_quota(membership: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")) -> float:
    """The cores' worth of time that the process's control group and those above it allow. Infinite if none says."""
    quotas = [math.inf]
    for line in membership.read_text(errors="replace").splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Version 1 names its controllers. In a container the mount is the process's own group, whatever its path.
        names, group = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"], Path(path.lstrip("/"))
        for folder in (mount / controllers / level for level in (group, *group.parents)):
            # No limit is written as "max" or -1.
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                quotas.append(quota / period if quota > 0 else math.inf)
    return min(quotas)


def limit_spinning() -> None:
    """Make idle OpenMP threads sleep soon, unless the user has chosen. The runtime reads this when torch loads it."""
    if "torch" not in sys.modules and "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(_SPIN_ROUNDS))
        # LLVM's runtime, which macOS uses, counts in milliseconds and starts at 200.
        os.environ.setdefault("KMP_BLOCKTIME", "1")


@contextmanager
def one_ahead(items: Iterable[Item], *, threads: int) -> Iterator[Iterator[Item]]:
    """`items`, each made by a second thread while the caller works on the one before, if it may use two `threads`.

    An error in making an item is raised where the caller asks for that item. The thread ends with the block.
    """
    if threads < 2:
        yield iter(items)
        return
    # In lists, so that an empty one marks the end, and so that taking an item out leaves no other reference to it.
    wrapped = map(lambda item: [item], items)  # noqa: C417 - A generator's variable would keep the item alive.

    def ready() -> Iterator[Item]:
        coming = pool.submit(next, wrapped, list[Item]())
        while found := coming.result():
            coming = pool.submit(next, wrapped, list[Item]())
            yield found.pop()

    with ThreadPoolExecutor(1, "mink-ahead") as pool:
        yield ready()


def in_threads(function: Callable[[Item], Result], items: Iterable[Item], *, threads: int) -> Iterator[Result]:
    """`map`, with several items under way at a time. The results keep their order, and an error waits for its turn."""
    if (workers := min(threads, _MOST_UNDER_WAY)) < 2:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(workers, "mink-map") as pool:
        under_way = deque[Future[Result]]()
        for item in items:
            under_way.append(pool.submit(function, item))
            if len(under_way) > workers:
                yield under_way.popleft().result()
        while under_way:
            yield under_way.popleft().result()
