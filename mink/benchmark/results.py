"""Timing a case, and the ratios that come of it."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from rich.table import Table

from mink.benchmark.cases import Case
from mink.benchmark.contenders import Mink
from mink.benchmark.processes import EngineProcess, time_in_turn
from mink.benchmark.timing import Timing
from mink.benchmark.variants import OURS, VARIANTS
from mink.engine.backends import get_backend
from mink.engine.backends.cpu import CpuBackend
from mink.reporting.tables import plain_table


@dataclass(frozen=True)
class Result:
    """`limit` is in operations a second. A shared machine's drifts, so it is measured in this case's own rounds."""

    name: str
    voxels: int
    timings: dict[str, Timing]
    peak_bytes: dict[str, int | None]
    not_timed: dict[str, str]
    operations: int | None
    limit: float | None

    @property
    def share_of_limit(self) -> float | None:
        return self.operations / self.timings[OURS].median / self.limit if self.operations and self.limit else None

    @property
    def times_as_fast(self) -> dict[str, float]:
        ours = self.timings[OURS].median
        return {name: timing.median / ours for name, timing in self.timings.items() if name != OURS}

    def as_dict(self) -> dict[str, Any]:
        return {**asdict(self), "share_of_limit": self.share_of_limit, "times_as_fast": self.times_as_fast}


def run_case(case: Case, backend: str, engines: Mapping[str, EngineProcess], repeats: int) -> Result:
    """`engines` are `OURS`, its variants and the peers."""
    ours, own_backend = Mink(case.rows, backend), get_backend(backend, case.rows.device)
    variants = [VARIANTS[name] for name in engines if name in VARIANTS]
    case.check({(variant.backend or backend, variant.dtype or case.dtype) for variant in variants})
    operations, not_timed = case.operations(ours), {}
    for name, engine in engines.items():
        try:
            engine.warm_up(case)
        except Exception as error:
            # Whatever stops a peer, the others are still worth timing.
            if name in VARIANTS:
                raise
            not_timed[name] = str(error).strip().partition("\n")[0] or type(error).__name__
    limits: list[float] = []

    def measure_limit() -> None:
        if isinstance(own_backend, CpuBackend) and operations:
            # The first may find the cores asleep, and a limit that is too low would flatter the share.
            limits.append(max(own_backend.measure_limit() for _ in range(2)))

    ready = {name: engine for name, engine in engines.items() if name not in not_timed}
    timings = time_in_turn(ready, repeats, before_round=measure_limit)
    peaks = {name: engine.finish() for name, engine in ready.items()}
    limit = statistics.median(limits) if limits else None
    return Result(case.name, len(case.rows), timings, peaks, not_timed, operations, limit)


def result_table(results: Sequence[Result]) -> Table:
    rows = [_cells(result) for result in results]
    header = list(dict.fromkeys(title for row in sorted(rows, key=len, reverse=True) for title in row))
    reasons = dict.fromkeys(f"{name}: {why}" for result in results for name, why in result.not_timed.items())
    notes = ["Medians, with the fastest and slowest in brackets. Memory is what running the case adds to its process."]
    notes += [f"Not timed, {reason}" for reason in reasons]
    return plain_table(header, [[row.get(title, "") for title in header] for row in rows], caption="\n".join(notes))


def _cells(result: Result) -> dict[str, str]:
    cells = {"": result.name}
    for name, timing in result.timings.items():
        digits = 2 if timing.median < 0.001 else 1 if timing.median < 0.1 else 0
        median, fastest, slowest = (f"{1000 * s:,.{digits}f}" for s in (timing.median, timing.fastest, timing.slowest))
        cells[f"{name}, ms"] = f"{median} ({fastest}-{slowest})"
        if (peak := result.peak_bytes[name]) is not None:
            cells[f"{name}, MB"] = f"{peak / 1e6:,.0f}"
        if name != OURS:
            cells[f"{name} / mink"] = f"{result.times_as_fast[name]:.1f}"
        elif result.limit:
            cells |= {"limit, GFLOP/s": f"{result.limit / 1e9:.0f}", "share": f"{result.share_of_limit:.0%}"}
    return cells
