"""What the benchmark asks of an engine, mink's own entry, and the variants of mink that can be timed beside it."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

from mink import Coordinates, Kernel, SparseTensor, kernel_map
from mink.benchmark.timing import Job
from mink.engine.backends import get_backend
from mink.errors import InputError, choose

# mink's name in the results.
MINK = "mink"

# A forward pass from features `[N, C_in]` to features `[N, C_out]`, where N counts the workload's voxels.
Forward = Callable[[Tensor], Tensor]


class BenchmarkedEngine(Protocol):
    """A library that has been given the workload's coordinates. It raises `NotImplementedError` for what it lacks."""

    def kernel_map_job(self) -> Job:
        """A job that hashes the coordinates and builds the kernel map (rulebook) of a 3x3x3 submanifold layer."""

    def port(self, model: nn.Module, *, keep_maps: bool) -> tuple[nn.Module, Forward]:
        """This library's equivalent of mink's `model`, and its forward pass.

        Without `keep_maps`, every forward pass builds all its kernel maps again, as it would for a new cloud.
        """


class MinkEngine:
    """mink's native layers on the coordinates `rows`, with the backend named `backend`."""

    def __init__(self, rows: Tensor, backend: str) -> None:
        self.rows, self.backend = rows, backend

    def kernel_map_job(self) -> Job:
        kernel = Kernel.cube(3)

        def build() -> object:
            coordinates = Coordinates(self.rows, backend=self.backend)
            plan = kernel_map(coordinates, coordinates, kernel).plan
            # On a GPU the sorted tiles are made on first use, and are part of a map's cost.
            return getattr(plan, "tiles", plan)

        return build

    def port(self, model: nn.Module, *, keep_maps: bool) -> tuple[nn.Module, Forward]:
        copy = deepcopy(model)
        kept = Coordinates(self.rows, backend=self.backend) if keep_maps else None

        def forward(features: Tensor) -> Tensor:
            coordinates = Coordinates(self.rows, backend=self.backend) if kept is None else kept
            return copy(SparseTensor(features, coordinates)).features

        return copy, forward


@dataclass(frozen=True)
class Variant:
    """mink with one setting changed. It is timed in the same run as plain mink, so that their ratio is reliable.

    A field that is None keeps the run's own setting. `recomputes` and `in_int8` are those of a `Case`.
    """

    backend: str | None = None
    threads: int | None = None
    dtype: torch.dtype | None = None
    recomputes: bool = False
    in_int8: bool = False


_CHANGES = {
    "one_thread": Variant(threads=1),
    "avx2": Variant(backend="cpu:avx2"),
    "bfloat16": Variant(dtype=torch.bfloat16),
    "int8": Variant(dtype=torch.float32, in_int8=True),
    "recompute": Variant(recomputes=True),
}
# Plain mink and its variants, by their names in the results.
VARIANTS = {MINK: Variant()} | {f"{MINK} {name}": variant for name, variant in _CHANGES.items()}


def variant_names(changes: Sequence[str], backend: str, device: torch.device) -> list[str]:
    """The names of plain mink and of mink with each of `changes`. A change that cannot run on `device` is an error."""
    for change in changes:
        variant = choose(_CHANGES, change, "A variant")
        kernels = get_backend(variant.backend or backend, device)
        if variant.in_int8 and not kernels.multiplies_bytes:
            raise InputError(f"The variant int8 needs a CPU with AVX-512 VNNI, not {kernels.name}. Leave it out.")
    return [MINK, *(f"{MINK} {change}" for change in dict.fromkeys(changes))]
