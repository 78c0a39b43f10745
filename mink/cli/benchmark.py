"""`mink benchmark`: time the engine beside its peers and, on a CPU, beside the machine's peak FLOP/s."""

import logging
from dataclasses import asdict, dataclass
from typing import Any

import hydra
import torch

from mink.benchmark.cases import LOADER, PRECISIONS, plan_cases
from mink.benchmark.engines import MINK, variant_names
from mink.benchmark.loader import RECIPES, LoaderSpeed, measure_loader
from mink.benchmark.peers import installed_peers
from mink.benchmark.processes import engine_processes
from mink.benchmark.results import (
    CaseResult,
    ScalingResult,
    loader_table,
    plot,
    result_table,
    run_case,
    run_scaling,
    scaling_table,
)
from mink.benchmark.workloads import load_workload, simulated_window
from mink.cli.hydra import plain
from mink.errors import InputError, check_number, choose
from mink.experiment.settings import RunSettings
from mink.messages import log_file, show
from mink.storage import replacing

logger = logging.getLogger(__name__)


@dataclass
class BenchmarkSettings(RunSettings):
    """The keys of configs/benchmark.yaml, which explains each one."""

    input: Any
    simulate: str
    voxel_size: float
    cases: list[str]
    channels: list[int]
    network: str | None
    recipes: list[str]
    precision: str
    peers: list[str]
    variants: list[str]
    repeats: int
    scaling: int | None

    def __post_init__(self) -> None:
        super().__post_init__()
        choose(PRECISIONS, self.precision, "precision")
        check_number("repeats", self.repeats, minimum=1, whole=True)
        if self.scaling is not None:
            check_number("scaling", self.scaling, minimum=2, maximum=1000, whole=True)
        for recipe in self.recipes:
            choose(RECIPES, recipe, "An entry of recipes")
        for width in self.channels:
            check_number("An entry of channels", width, minimum=1, whole=True)

    @property
    def paths(self) -> list[str]:
        if self.input is None:
            return []
        return [str(path) for path in (self.input if isinstance(self.input, list) else [self.input])]


def run(settings: BenchmarkSettings) -> None:
    """Time the cases, print their tables, and write benchmark.json and a chart into the run folder."""
    folder = settings.folder
    folder.check_unused()
    device, backend = settings.engine.start()
    torch.manual_seed(settings.seed)
    workload = load_workload(settings.paths, settings.voxel_size, simulate=settings.simulate, seed=settings.seed)
    record = {"workload": workload.name, "voxels": len(workload.rows), **settings.record(device, backend)}
    cases = plan_cases(
        settings.cases,
        workload.rows.to(device),
        lambda: simulated_window(settings.voxel_size, seed=settings.seed).to(device),
        widths=settings.channels,
        network=settings.network,
        dtype=PRECISIONS[settings.precision],
    )
    compared: list[CaseResult] = []
    scaled: list[ScalingResult] = []
    if set(settings.cases) - {LOADER}:
        logger.info(f"Timing {len(workload.rows):,} voxels of {workload.name}, in {settings.precision}")
        if settings.scaling is None:
            names = [*variant_names(settings.variants, backend, device), *installed_peers(settings.peers, device)]
            with engine_processes(names, backend, device) as processes:
                engines = dict(zip(names, processes, strict=True))
                compared = [run_case(case, backend, engines, settings.repeats) for case in cases]
                record["versions"] |= {name: engines[name].version() for result in compared for name in result.timings}
        else:
            with engine_processes([MINK, MINK], backend, device) as (small, large):
                scaled = [run_scaling(case, settings.scaling, small, large, settings.repeats) for case in cases]
    loaders = [_time_loader(recipe, settings) for recipe in settings.recipes if LOADER in settings.cases]
    if not (compared or scaled or loaders):
        raise InputError(
            f"cases is {settings.cases}, which leaves nothing to time. Add a case, or set channels, network or recipes."
        )
    record["loader"] = [asdict(speed) | {"voxels_per_second": speed.voxels_per_second} for speed in loaders]
    folder.create(asdict(settings))
    with log_file(folder.log):
        folder.write_result("benchmark.json", {"cases": [one.as_dict() for one in compared or scaled], **record})
        if compared:
            title = f"{len(workload.rows):,} voxels, {settings.precision}, {backend}, {torch.get_num_threads()} threads"
            with replacing(folder.path / "benchmark.png") as file:
                plot(compared, title).savefig(file, format="png")
            show(result_table(compared))
        if scaled and settings.scaling:
            show(scaling_table(scaled, settings.scaling))
        if loaders:
            show(loader_table(loaders))
        logger.info(f"\nThe results are in {folder.path}")


def _time_loader(recipe: str, settings: BenchmarkSettings) -> LoaderSpeed:
    # The scenes are simulated, so the root is never read.
    section = plain(hydra.compose("train", [f"experiment={recipe}", "data.root=."]))["data"]
    return measure_loader(recipe, section, batches=settings.repeats, seed=settings.seed)
