"""The benchmark as bars: each engine's time for each case, as a multiple of mink's."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from mink.benchmark.results import Result
from mink.benchmark.variants import OURS


def plot(results: Sequence[Result], title: str) -> Figure:
    engines = list(dict.fromkeys(name for result in results for name in result.timings))
    figure = Figure(figsize=(8, 1.3 + len(results) * (0.15 + 0.2 * len(engines))), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(engines)
    for number, name in enumerate(engines):
        own = {row: result for row, result in enumerate(results) if name in result.timings}
        bars = axes.barh(
            [row + (number - (len(engines) - 1) / 2) * height for row in own],
            [result.timings[name].median / result.timings[OURS].median for result in own.values()],
            height,
            label=name,
        )
        labels = [f"{1000 * result.timings[name].median:,.1f} ms" for result in own.values()]
        axes.bar_label(bars, labels, padding=3, fontsize=8)
    axes.set_yticks(range(len(results)), [result.name for result in results])
    axes.set_xlabel("time as a multiple of mink's; shorter is faster")
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, fontsize=11, parse_math=False)
    figure.legend(loc="outside lower center", ncols=min(len(engines), 4), frameon=False)
    return figure
