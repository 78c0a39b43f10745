"""Measuring one case, on all engines or on a growing cloud, and showing the results as a table and a chart."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from matplotlib.figure import Figure
from rich.table import Table

from mink.benchmark.cases import Case
from mink.benchmark.engines import MINK, VARIANTS, MinkEngine
from mink.benchmark.loader import LoaderSpeed
from mink.benchmark.processes import EngineProcess, time_in_turn
from mink.benchmark.timing import Timing
from mink.benchmark.workloads import side_by_side
from mink.engine.backends import get_backend
from mink.engine.backends.cpu import CpuBackend
from mink.reporting.tables import plain_table

_MEMORY_NOTE = "Memory is the most that running the case adds to its process."


@dataclass(frozen=True)
class CaseResult:
    """The measurements of one case. The dictionaries have the engines' names as keys.

    Attributes:
        name: The case's name.
        voxels: The number of input voxels.
        timings: The time of one run.
        peak_bytes: The memory that the runs added at most, or None where that cannot be measured.
        not_timed: Why a peer could not run the case.
        operations: The useful FLOPs of one run, if it has convolutions.
        peak_flops: The CPU's peak FLOP/s. It drifts on a shared machine, so each case measures it between its rounds.
    """

    name: str
    voxels: int
    timings: dict[str, Timing]
    peak_bytes: dict[str, int | None]
    not_timed: dict[str, str]
    operations: int | None
    peak_flops: float | None

    @property
    def share_of_peak(self) -> float | None:
        """mink's useful FLOP/s, as a share of the peak."""
        if not (self.operations and self.peak_flops):
            return None
        return self.operations / self.timings[MINK].median / self.peak_flops

    def time_ratio(self, engine: str, other: str) -> float | None:
        """The time of `engine` as a multiple of the time of `other`, if both were timed."""
        timed = engine in self.timings and other in self.timings
        return self.timings[engine].median / self.timings[other].median if timed else None

    def as_dict(self) -> dict[str, Any]:
        """The entry in benchmark.json, whose format calls the peak FLOP/s the `limit`."""
        entry = asdict(self)
        entry["limit"], entry["share_of_limit"] = entry.pop("peak_flops"), self.share_of_peak
        entry["times_as_fast"] = {name: self.time_ratio(name, MINK) for name in self.timings if name != MINK}
        if "spconv" in self.timings:
            entry["speedup_over_spconv"] = {name: self.time_ratio("spconv", name) for name in self.timings}
        return entry


def run_case(case: Case, backend: str, engines: Mapping[str, EngineProcess], repeats: int) -> CaseResult:
    """Check mink's output for `case` on `backend`, then time the `engines` in turn for `repeats` rounds."""
    engines = {name: own for name, own in engines.items() if name not in VARIANTS or case.admits(VARIANTS[name])}
    case.check(backend, [VARIANTS[name] for name in engines if name in VARIANTS])
    operations, not_timed = case.operations(MinkEngine(case.rows, backend)), {}
    for name, engine in engines.items():
        try:
            engine.warm_up(case)
        except Exception as error:
            # Whatever stops a peer, the others are still worth timing.
            if name in VARIANTS:
                raise
            not_timed[name] = str(error).strip().partition("\n")[0] or type(error).__name__
    kernels = get_backend(backend, case.rows.device)
    peaks: list[float] = []

    def measure_peak_flops() -> None:
        if isinstance(kernels, CpuBackend) and operations:
            # The first measurement may find the cores asleep, and a peak that is too low would flatter the share.
            peaks.append(max(kernels.measure_limit() for _ in range(2)))

    ready = {name: engine for name, engine in engines.items() if name not in not_timed}
    timings = time_in_turn(ready, repeats, before_round=measure_peak_flops)
    peak_bytes = {name: engine.finish() for name, engine in ready.items()}
    peak_flops = statistics.median(peaks) if peaks else None
    return CaseResult(case.name, len(case.rows), timings, peak_bytes, not_timed, operations, peak_flops)


def result_table(results: Sequence[CaseResult]) -> Table:
    """A section for each case with a row for each engine, so that more engines make it longer and never wider."""
    header = ["", "ms", "peak\nMB", "time /\nmink's", "speed-up\non spconv", "share of\npeak\nGFLOP/s"]
    sections = [[_cells(result, engine) for engine in result.timings] for result in results]
    filled = [column for column in range(len(header)) if any(row[column] for rows in sections for row in rows)]
    reasons = dict.fromkeys(f"Not timed, {name}: {why}" for result in results for name, why in result.not_timed.items())
    return plain_table(
        [header[column] for column in filled],
        *(
            [[result.name], *([row[column] for column in filled] for row in rows)]
            for result, rows in zip(results, sections, strict=True)
        ),
        caption="\n".join([f"Medians, with the fastest and slowest in brackets. {_MEMORY_NOTE}", *reasons]),
    )


def _cells(result: CaseResult, engine: str) -> list[str]:
    timing, peak_bytes = result.timings[engine], result.peak_bytes[engine]
    digits = 2 if timing.median < 0.001 else 1 if timing.median < 0.1 else 0
    median, fastest, slowest = (f"{1000 * s:,.{digits}f}" for s in (timing.median, timing.fastest, timing.slowest))
    ratios = result.time_ratio(engine, MINK), result.time_ratio("spconv", engine)
    return [
        f"  {engine}",
        f"{median} ({fastest}-{slowest})",
        "" if peak_bytes is None else f"{peak_bytes / 1e6:,.0f}",
        *("" if ratio is None else f"{ratio:.2f}" for ratio in ratios),
        f"{result.share_of_peak:.0%} of {result.peak_flops / 1e9:.0f}" if engine == MINK and result.peak_flops else "",
    ]


def plot(results: Sequence[CaseResult], title: str) -> Figure:
    """A bar chart of each engine's time for each case, as a multiple of mink's."""
    engines = list(dict.fromkeys(name for result in results for name in result.timings))
    figure = Figure(figsize=(8, 1.3 + len(results) * (0.15 + 0.2 * len(engines))), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(engines)
    for number, name in enumerate(engines):
        timed = {row: result for row, result in enumerate(results) if name in result.timings}
        bars = axes.barh(
            [row + (number - (len(engines) - 1) / 2) * height for row in timed],
            [result.timings[name].median / result.timings[MINK].median for result in timed.values()],
            height,
            label=name,
        )
        labels = [f"{1000 * result.timings[name].median:,.1f} ms" for result in timed.values()]
        axes.bar_label(bars, labels, padding=3, fontsize=8)
    axes.set_yticks(range(len(results)), [result.name for result in results])
    axes.set_xlabel("time as a multiple of mink's; shorter is faster")
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, fontsize=11, parse_math=False)
    figure.legend(loc="outside lower center", ncols=min(len(engines), 4), frameon=False)
    return figure


@dataclass(frozen=True)
class ScalingResult:
    """mink's median time and peak memory in one case. Each pair is for the cloud, then for many copies of it."""

    name: str
    seconds: tuple[float, float]
    peak_bytes: tuple[int | None, int | None]

    def as_dict(self) -> dict[str, Any]:
        """The entry in benchmark.json."""
        return asdict(self)


def run_scaling(case: Case, copies: int, small: EngineProcess, large: EngineProcess, repeats: int) -> ScalingResult:
    """Time `case` in the process `small`, in turn with `copies` of its cloud in `large`, for `repeats` rounds."""
    small.warm_up(case)
    large.warm_up(replace(case, rows=side_by_side(case.rows, copies)))
    first, second = time_in_turn({"small": small, "large": large}, repeats).values()
    return ScalingResult(case.name, (first.median, second.median), (small.finish(), large.finish()))


def scaling_table(results: Iterable[ScalingResult], copies: int) -> Table:
    """A row for each case, with the time and memory of one cloud and of its `copies`."""

    def cells(small: float | None, large: float | None, unit: float) -> list[str]:
        return (
            [f"{value:,.1f}" for value in (small / unit, large / unit, large / small)] if small and large else [""] * 3
        )

    rows = [(result.name, *cells(*result.seconds, 1e-3), *cells(*result.peak_bytes, 1e6)) for result in results]
    header = ("", "ms", f"ms,\n{copies} copies", "ratio", "peak MB", f"peak MB,\n{copies} copies", "ratio")
    return plain_table(header, rows, caption=f"Medians. {_MEMORY_NOTE}")


def loader_table(speeds: Iterable[LoaderSpeed]) -> Table:
    """A row for each recipe whose data loader was timed."""
    rows = [
        (
            speed.recipe,
            f"{speed.voxels_per_batch:,.0f}",
            f"{1000 * speed.seconds_per_batch:,.0f}",
            f"{speed.megabytes_per_batch:,.1f}",
            f"{speed.voxels_per_second:,.0f}",
        )
        for speed in speeds
    ]
    header = ("data loader", "voxels\nper batch", "ms\nper batch", "MB\nper batch", "voxels\nper second")
    return plain_table(header, rows, caption="Mean CPU time of one worker, on simulated scenes with a warm cache.")
