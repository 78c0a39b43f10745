"""The tuned CPU backend: thin calls into the C++ in `csrc/`."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from mink.engine.backends import arena
from mink.engine.backends.base import (
    Backend,
    Epilogue,
    FusesNorm,
    HasAllocator,
    Norm,
    NormGradients,
    NormUpdate,
    Pairs,
    ReadsParts,
    Segments,
    summing_dtype,
)
from mink.errors import BackendError, suggest

_INTERFACE = 8
_NORM_DTYPES = (torch.bfloat16, torch.float32, torch.float64)
_REBUILD = "Install a C++20 compiler (GCC 11 or Clang 14 at least), then install mink again."


@cache
def native() -> ModuleType:
    """The compiled extension. torch is imported first, so that both share torch's OpenMP runtime."""
    try:
        import _mink_native
    except ImportError as error:
        raise BackendError(f"The cpu backend's extension did not load ({error}). {_REBUILD}") from error
    if _mink_native.INTERFACE != _INTERFACE:
        raise BackendError(
            f"The cpu backend's extension has interface {_mink_native.INTERFACE} and this source needs {_INTERFACE}. "
            "Install mink again to rebuild it."
        )
    return _mink_native


def instruction_sets() -> list[str]:
    """The kernels that this CPU can run, fastest first, out of `avx512`, `avx2`, `neon` and `portable`."""
    return list(native().supported_instruction_sets())


@dataclass(frozen=True)
class NativePlan:
    """The cpu backend's kernel map: the extension's pairs, and the number of rows on either side."""

    pairs: Any
    source_rows: int
    target_rows: int


class CpuBackend(Backend[Any, NativePlan], FusesNorm, HasAllocator, ReadsParts):
    """The C++ kernels for one instruction set, by default the fastest that this CPU has.

    Each call uses `torch.get_num_threads()` threads, since a forked loader worker hangs if it starts a second thread.
    """

    recomputes_norms = True

    def __init__(self, instruction_set: str | None = None) -> None:
        supported = instruction_sets()
        self.instruction_set = instruction_set or supported[0]
        if self.instruction_set not in supported:
            raise BackendError(
                f"This CPU has no instruction set '{instruction_set}'. {suggest(self.instruction_set, supported)}"
            )
        self.name = f"cpu:{self.instruction_set}"
        self.multiplies_bfloat16: bool = native().multiplies_bfloat16(self.instruction_set)
        self.multiplies_bytes = native().multiplies_bytes(self.instruction_set)

    def is_worth_allocating(self, like: Tensor) -> bool:
        return like.is_floating_point() and like.nbytes >= arena.MIN_BYTES

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return arena.empty(shape, dtype)

    def unique(self, rows: Tensor) -> tuple[Any, Tensor, Tensor]:
        index, inverse = rows.new_empty(len(rows), dtype=torch.int64), rows.new_empty(len(rows), dtype=torch.int64)
        table = native().Table(rows.contiguous(), index, inverse, torch.get_num_threads())
        return table, index[: len(table)].clone(), inverse

    def lookup(self, table: Any, queries: Tensor) -> Tensor:
        numbers = queries.new_empty(len(queries), dtype=torch.int64)
        table.lookup(queries.contiguous(), numbers, torch.get_num_threads())
        return numbers

    def plan(self, source: Any, target: Any, offsets: Tensor) -> NativePlan:
        pairs = native().Pairs(source, target, offsets.contiguous(), torch.get_num_threads())
        return NativePlan(pairs, len(source), len(target))

    def transpose(self, plan: NativePlan) -> NativePlan:
        return NativePlan(plan.pairs.transposed(torch.get_num_threads()), plan.target_rows, plan.source_rows)

    def pairs(self, plan: NativePlan) -> Pairs:
        counts = plan.pairs.counts()
        sources, targets = torch.empty(2, sum(counts), dtype=torch.int64, device="cpu")
        plan.pairs.copy_to(sources, targets)
        return Pairs(sources, targets, counts)

    def convolve(self, plan: NativePlan, features: Tensor, weight: Tensor, epilogue: Epilogue) -> Tensor:
        return self.convolve_parts(plan, [features], weight, epilogue)

    def convolve_parts(self, plan: NativePlan, parts: Sequence[Tensor], weight: Tensor, epilogue: Epilogue) -> Tensor:
        epilogue = epilogue.folded()
        dtypes = {own.dtype for own in (*parts, weight, epilogue.residual) if own is not None}
        if dtypes == {torch.bfloat16} and self.multiplies_bfloat16 and not any(part.shape[1] % 2 for part in parts):
            return self._convolve_bfloat16(plan, parts, weight, epilogue)
        dtype = summing_dtype(parts[0].dtype)
        output = arena.empty((plan.target_rows, weight.shape[2]), dtype)
        operands = [_array(part, dtype) for part in parts], weight.detach().to(dtype)
        native().convolve(plan.pairs, *operands, *_epilogue_arrays(epilogue, dtype), output, self._machine())
        return _array(output, parts[0].dtype)

    def _convolve_bfloat16(
        self, plan: NativePlan, parts: Sequence[Tensor], weight: Tensor, epilogue: Epilogue
    ) -> Tensor:
        output = arena.empty((plan.target_rows, weight.shape[2]), torch.bfloat16)
        operands = list(map(_channel_pairs, parts)), _bits(weight.detach())
        residual = None if epilogue.residual is None else _array(epilogue.residual, torch.bfloat16).view(torch.int16)
        steps = _array(epilogue.scale, torch.float32), _array(epilogue.shift, torch.float32), residual, epilogue.relu
        native().convolve(plan.pairs, *operands, *steps, output.view(torch.int16), self._machine())
        return output

    def convolve_bytes(
        self,
        plan: NativePlan,
        parts: Sequence[Tensor],
        weight: Tensor,
        epilogue: Epilogue,
        residual_scale: Tensor | None,
    ) -> Tensor:
        """`convolve_parts` of uint8 features, four channels at a time, with an int8 weight. Sums are int32.

        The epilogue's residual is uint8 too, times `residual_scale`. Its result is rounded, and saturates uint8.
        """
        output = arena.empty((plan.target_rows, weight.shape[2]), torch.uint8)
        operands = [part.view(-1).view(torch.float32).view(len(part), part.shape[1] // 4) for part in parts]
        steps = epilogue.scale, epilogue.shift, epilogue.residual, epilogue.relu
        bits = weight.view(torch.uint8)
        native().convolve(plan.pairs, operands, bits, *steps, output, self._machine(), residual_scale)
        return output

    def weight_gradient(self, plan: NativePlan, features: Tensor, gradient: Tensor) -> Tensor:
        dtype = summing_dtype(features.dtype)
        result = arena.empty((len(plan.pairs.counts()), features.shape[1], gradient.shape[1]), dtype)
        is_direct = features.dtype == gradient.dtype == torch.bfloat16 and self.multiplies_bfloat16
        operands = (_bits(_array(own, torch.bfloat16 if is_direct else dtype)) for own in (features, gradient))
        native().weight_gradient(plan.pairs, *operands, result, self._machine())
        return result

    def segment_sum(self, segments: Segments, values: Tensor, factors: Tensor | None) -> Tensor:
        sums = arena.empty((len(segments.starts) - 1, values.shape[1]), values.dtype)
        values, factors = _array(values, values.dtype), _array(factors, values.dtype)
        native().sum_groups(
            segments.starts, segments.rows, values, segments.factor_rows, factors, sums, self._machine()
        )
        return sums

    def segment_max(self, segments: Segments, values: Tensor) -> tuple[Tensor, Tensor]:
        maxima = values.new_empty(len(segments.starts) - 1, values.shape[1])
        argmax = torch.empty_like(maxima, dtype=torch.int64)
        native().max_groups(
            segments.starts, segments.rows, _array(values, values.dtype), maxima, argmax, self._machine()
        )
        return maxima, argmax

    def fuses_norm(self, dtype: torch.dtype, parameters: torch.dtype, *, across_ranks: bool) -> bool:
        return dtype in _NORM_DTYPES and parameters == summing_dtype(dtype) and not across_ranks

    def normalize(self, features: Tensor, norm: Norm, residual: Tensor | None, *, relu: bool) -> Tensor:
        output, scale = arena.empty(features.shape, features.dtype), norm.weight * (norm.variance + norm.eps).rsqrt_()
        channels = (_array(own, summing_dtype(features.dtype)) for own in (norm.mean, scale, norm.bias))
        given, added = (_bits(_array(own, features.dtype)) for own in (features, residual))
        native().normalize(given, *channels, added, relu, _bits(output), self._machine())
        return output

    def normalize_batch(
        self, features: Tensor, norm: Norm, update: NormUpdate, residual: Tensor | None, *, relu: bool
    ) -> tuple[Tensor, Tensor]:
        rows, channels = features.shape
        _, mean, variance = moments = features.new_full((3, channels), rows, dtype=summing_dtype(features.dtype))
        native().channel_moments(_bits(_array(features, features.dtype)), mean, variance, self._machine())
        if norm.mean is not None:
            norm.mean.lerp_(mean, update.momentum)
            norm.variance.lerp_(variance * (rows / (rows - 1)), update.momentum)
        if update.batches is not None:
            update.batches.add_(1)
        return self.normalize(features, norm._replace(mean=mean, variance=variance), residual, relu=relu), moments

    def normalize_gradients(
        self,
        features: Tensor,
        moments: Tensor,
        norm: Norm,
        gradient: Tensor,
        output: Tensor | None,
        *,
        relu: bool,
        for_residual: bool,
        group: Any,
    ) -> NormGradients:
        _, mean, variance = moments
        # With no output, the bias lets the kernel compute the ReLU's mask again.
        channels = (mean, (variance + norm.eps).rsqrt_(), norm.weight, norm.bias if relu and output is None else None)
        *statistics, bias = (_array(own, mean.dtype) for own in channels)
        given, gradient, output = (_bits(_array(own, features.dtype)) for own in (features, gradient, output))
        results = arena.empty(features.shape, features.dtype), torch.empty_like(mean), torch.empty_like(mean)
        passed = arena.empty(features.shape, features.dtype) if for_residual else None
        written = map(_bits, (passed, *results))
        native().normalize_gradients(given, *statistics, gradient, output, bias, *written, self._machine())
        return NormGradients(*results, passed)

    def measure_limit(self, rounds: int = 20_000_000) -> float:
        """This CPU's peak float32 FLOP/s, measured with independent multiply-adds on all threads."""
        start = time.perf_counter()
        operations = native().spin_multiply_adds(rounds, self._machine())
        return float(operations / (time.perf_counter() - start))

    def _machine(self) -> Any:
        return native().Machine(self.instruction_set, torch.get_num_threads())


def _array(values: Tensor | None, dtype: torch.dtype) -> Any:
    """`values` as the extension takes an array: detached, contiguous and of `dtype`."""
    if values is None:
        return None
    values = values.detach()
    return (
        values if values.dtype == dtype and values.is_contiguous() else arena.empty(values.shape, dtype).copy_(values)
    )


def _bits(values: Tensor | None) -> Any:
    """The extension takes bfloat16 as int16."""
    return values.view(torch.int16) if values is not None and values.dtype == torch.bfloat16 else values


def _channel_pairs(features: Tensor) -> Tensor:
    """The extension takes each pair of bfloat16 input channels as the bits of one float32."""
    features = _array(features, torch.bfloat16)
    if features.storage_offset() % 2 or features.stride() != (features.shape[1], 1):
        features = features.clone(memory_format=torch.contiguous_format)
    return features.view(torch.float32)


def _epilogue_arrays(epilogue: Epilogue, dtype: torch.dtype) -> tuple[Any, ...]:
    return *(_array(step, dtype) for step in (epilogue.scale, epilogue.shift, epilogue.residual)), epilogue.relu
