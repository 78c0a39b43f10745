"""mink with one thing changed, timed beside itself so that the ratio comes from one run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from mink.benchmark.cases import Case
from mink.engine.backends import get_backend
from mink.errors import choose

OURS = "mink"


@dataclass(frozen=True)
class Variant:
    """What is None stays as the run has it."""

    backend: str | None = None
    threads: int | None = None
    dtype: torch.dtype | None = None
    recomputes: bool = False

    def of(self, case: Case) -> Case:
        return replace(case, dtype=self.dtype or case.dtype, recomputes=self.recomputes)


_CHANGES = {
    "one_thread": Variant(threads=1),
    "avx2": Variant(backend="cpu:avx2"),
    "bfloat16": Variant(dtype=torch.bfloat16),
    "recompute": Variant(recomputes=True),
}
# By the name that results have.
VARIANTS = {OURS: Variant()} | {f"{OURS} {name}": variant for name, variant in _CHANGES.items()}


def variant_names(changes: Sequence[str], device: torch.device) -> list[str]:
    """`OURS`, and it with each of `changes`. One that cannot run here is an error."""
    for change in changes:
        if backend := choose(_CHANGES, change, "A variant").backend:
            get_backend(backend, device)
    return [OURS, *(f"{OURS} {change}" for change in dict.fromkeys(changes))]
