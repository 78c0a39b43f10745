"""The setting `precision`, which training, evaluation and prediction share: autocast, torch's TF32 switch, or int8."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace

import numpy as np
import torch

from mink.data import Batch
from mink.engine.backends import get_backend
from mink.engine.backends.cpu import CpuBackend
from mink.errors import InputError, choose

logger = logging.getLogger(__name__)

AUTO, INT8 = "auto", "int8"
# The share of float32's labels that a faster precision must give, in a trial of so many voxels.
_LEAST_AGREEMENT, _FEWEST_TRIAL_VOXELS, _MOST_TRIAL_VOXELS = 0.995, 2000, 50_000

PRECISIONS: dict[str, torch.dtype | None] = {
    "float32": None,
    "tf32": None,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
}
"""The values of `precision`, each with the dtype of its autocast."""


def check_precision(name: str, setting: str = "precision", *, for_scenes: bool = False) -> None:
    """Refuse a value of `setting` that is not one of `PRECISIONS`. Whole scenes, unlike streams, have two more."""
    choose(PRECISIONS | dict.fromkeys([INT8, AUTO] * for_scenes), name, setting)


def check_int8(backend: str, device: torch.device, *, is_calibrated: bool) -> None:
    """Refuse int8 for a model that has no calibration, or on a backend that has no kernels for it."""
    if not is_calibrated:
        raise InputError(
            "precision is int8, and this model is not calibrated for it. Make a copy that is, with "
            "`mink calibrate checkpoint=MODEL input=SCANS output=FILE`."
        )
    if not (kernels := get_backend(backend, device)).multiplies_bytes:
        raise InputError(
            f"precision is int8, which needs a CPU with AVX-512 VNNI, and the backend here is {kernels.name}. "
            "Use precision=auto, which takes int8 only where it runs."
        )


def faster_precisions(backend: str, device: torch.device, is_calibrated: bool) -> list[str]:
    """Those for which the hardware has instructions, fastest first. float16 is left out, since it can overflow."""
    if device.type == "cuda":
        return ["bfloat16", "tf32"] * (torch.cuda.get_device_capability(device) >= (8, 0))
    kernels = get_backend(backend, device)
    # The portable kernels only spell the instructions out.
    if not isinstance(kernels, CpuBackend) or kernels.instruction_set == "portable":
        return []
    return [INT8] * (is_calibrated and kernels.multiplies_bytes) + ["bfloat16"] * kernels.multiplies_bfloat16


@dataclass
class AutoPrecision:
    """`precision=auto`: the first batch that is large enough decides, for all later ones too."""

    chosen: str | None = None

    def choose(self, batch: Batch, candidates: list[str], logits: Callable[[Batch, str], np.ndarray]) -> str:
        """The first of `candidates` in which the `logits` of a part of `batch` give float32's labels, or float32."""
        if self.chosen is None and not candidates:
            self._settle("float32", "since the backend has no faster one on this machine")
        if self.chosen is None and len(batch.features) >= _FEWEST_TRIAL_VOXELS:
            trial = _middle_part(batch)
            expected, results = logits(trial, "float32").argmax(axis=1), []
            for name in candidates:
                agreement = np.mean(logits(trial, name).argmax(axis=1) == expected)
                results.append(f"{name} gave {agreement:.2%} of float32's labels")
                if agreement >= _LEAST_AGREEMENT:
                    break
            else:
                name = "float32"
            self._settle(name, f"since {' and '.join(results)} in a trial of {len(expected):,} points")
        return self.chosen or "float32"

    def _settle(self, name: str, reason: str) -> None:
        self.chosen = name
        logger.info(f"The precision is {name}, {reason}")


def _middle_part(batch: Batch) -> Batch:
    """Its voxels are sorted into columns, so consecutive ones lie together. Only the network's inputs are cut."""
    first = max(0, len(batch.features) - _MOST_TRIAL_VOXELS) // 2
    rows, inverse = slice(first, first + _MOST_TRIAL_VOXELS), batch.inverse - first
    inverse = inverse[(inverse >= 0) & (inverse < _MOST_TRIAL_VOXELS)]
    return replace(batch, coordinates=batch.coordinates[rows], features=batch.features[rows], inverse=inverse)


def in_precision(name: str, device: torch.device) -> AbstractContextManager[object]:
    """A block in which networks on `device` compute in the precision `name`. Their weights stay as they are.

    "float32" changes nothing, so a caller's own autocast or TF32 switch still holds. "tf32" is float32 but on CUDA.
    """
    if (dtype := choose(PRECISIONS, name, "precision")) is not None:
        return torch.autocast(device.type, dtype)
    return _tf32() if name == "tf32" and device.type == "cuda" else nullcontext()


# torch has one switch for the whole process, so the last thread to leave restores what the first one found.
_lock = threading.Lock()
_found_on_entry: list[str] = []


@contextmanager
def _tf32() -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    with _lock:
        _found_on_entry.append(matmul.fp32_precision)
        # Setting `fp32_precision` would make `torch.get_float32_matmul_precision()` raise, which Lightning calls.
        if matmul.fp32_precision != "tf32":
            matmul.allow_tf32 = True
    try:
        yield
    finally:
        with _lock:
            if (found := _found_on_entry.pop()) != "tf32" and not _found_on_entry:
                matmul.allow_tf32 = False
                matmul.fp32_precision = found
