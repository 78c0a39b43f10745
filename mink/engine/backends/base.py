"""The interface of a backend: a few primitives on plain tensors, with no autograd and no caching."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from mink.engine.axes import round_down

Stride = tuple[int, ...]
TableType = TypeVar("TableType")
PlanType = TypeVar("PlanType")


class Pairs(NamedTuple):
    """A kernel map (rulebook) as plain row numbers, listed offset by offset and sorted by target within each.

    Attributes:
        sources: `[P]` int64, the input row of each pair.
        targets: `[P]` int64, the output row of each pair.
        counts: The number of pairs at each kernel offset.
    """

    sources: Tensor
    targets: Tensor
    counts: list[int]

    def by_offset(self) -> list[tuple[Tensor, Tensor]]:
        """The sources and targets of each offset."""
        return list(zip(self.sources.split(self.counts), self.targets.split(self.counts), strict=True))


class Segments(NamedTuple):
    """Entries in CSR form: segment s has those from `starts[s]` up to `starts[s + 1]`. Later ones are never read.

    Entry e stands for row `rows[e]` of some values, and may be multiplied by row `factor_rows[e]` of some factors. All
    three tensors are int64.
    """

    starts: Tensor
    rows: Tensor
    factor_rows: Tensor | None = None


class Norm(NamedTuple):
    """A batch norm's tensors, each `[C]`: `(x - mean) / sqrt(variance + eps) * weight + bias`. Absent ones are None."""

    mean: Any
    variance: Any
    weight: Any
    bias: Any
    eps: float

    def folded(self) -> tuple[Tensor, Tensor]:
        """The scale and the shift that it amounts to, in float32 at least."""
        dtype = summing_dtype(self.mean.dtype)
        scale = (self.variance.to(dtype) + self.eps).rsqrt()
        scale = scale if self.weight is None else scale * self.weight
        return scale, -self.mean * scale if self.bias is None else self.bias - self.mean * scale


@dataclass(frozen=True)
class Epilogue:
    """What a backend applies to a convolution's sums as it stores them: `relu(norm(sums * scale + shift) + residual)`.

    `scale` and `shift` are `[C_out]` and `residual` is `[M, C_out]`, in any floating dtype.
    """

    scale: Tensor | None = None
    shift: Tensor | None = None
    residual: Tensor | None = None
    relu: bool = False
    norm: Norm | None = None

    def folded(self) -> "Epilogue":
        """The same function, with the norm folded into the scale and the shift."""
        if self.norm is None:
            return self
        scale, shift = self.norm.folded()
        shift = shift if self.shift is None else shift + self.shift * scale
        return Epilogue(scale if self.scale is None else scale * self.scale, shift, self.residual, self.relu)

    def apply(self, sums: Tensor) -> Tensor:
        """The same steps in plain torch, overwriting `sums`."""
        steps = self.folded()
        if steps.scale is not None:
            sums *= steps.scale
        if steps.shift is not None:
            sums += steps.shift
        if steps.residual is not None:
            sums += steps.residual
        return sums.relu_() if steps.relu else sums


def summing_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of sums of `dtype`. 16-bit values are accumulated in float32 and rounded once."""
    return torch.promote_types(dtype, torch.float32)


class NormUpdate(NamedTuple):
    """How a training batch changes a norm's running statistics.

    Attributes:
        momentum: The batch's share in the new statistics.
        batches: The count of batches to add one to, if there is one.
        group: The process group whose rows make up the batch, or None for this process alone.
    """

    momentum: float = 0.0
    batches: Tensor | None = None
    group: Any = None


class NormGradients(NamedTuple):
    """The gradients of a fused norm's inputs."""

    features: Tensor
    weight: Tensor
    bias: Tensor
    residual: Tensor | None


class FusesNorm(ABC):
    """A backend with fused kernels for `relu(batch_norm(features) + residual)`. Other backends leave that to torch.

    `features` and `residual` are `[N, C]` of one dtype, and the norm has a weight and a bias. A batch's moments are
    `[3, C]`, of the summing dtype: its number of rows, its mean and its biased variance.

    Attributes:
        recomputes_norms: Whether a layer should compute a norm's output again in backward, rather than save it.
    """

    recomputes_norms: bool

    @abstractmethod
    def fuses_norm(self, dtype: torch.dtype, parameters: torch.dtype, *, across_ranks: bool) -> bool:
        """Whether it has the kernels for features of `dtype`, with a norm whose tensors are of `parameters`."""

    @abstractmethod
    def normalize(self, features: Tensor, norm: Norm, residual: Tensor | None, *, relu: bool) -> Tensor:
        """The output for the statistics in `norm`."""

    @abstractmethod
    def normalize_batch(
        self, features: Tensor, norm: Norm, update: NormUpdate, residual: Tensor | None, *, relu: bool
    ) -> tuple[Tensor, Tensor]:
        """The output for the batch's own statistics, and its moments. The statistics in `norm`, if any, are updated.

        N is at least 2, except across ranks. If they have fewer rows between them, the running statistics stand in for
        the batch's, and stay as they are.
        """

    @abstractmethod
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
        """The gradients of `normalize_batch`. Its `output` is needed only for a ReLU after a residual."""


class HasAllocator(ABC):
    """A backend with a caching allocator for large features, because fresh memory is slow on its device."""

    @abstractmethod
    def is_worth_allocating(self, like: Tensor) -> bool:
        """Whether `empty` is better than torch's own for a tensor such as this."""

    @abstractmethod
    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """As `torch.empty`."""


class ReadsParts(ABC):
    """A backend that convolves a concatenation of features without making it."""

    @abstractmethod
    def convolve_parts(self, plan: Any, parts: Sequence[Tensor], weight: Tensor, epilogue: Epilogue) -> Tensor:
        """As `Backend.convolve` of `torch.cat(parts, dim=1)`. The parts have one dtype."""


class Backend(ABC, Generic[TableType, PlanType]):
    """The primitives that the engine's operators are built from.

    A table is a hash table of coordinate rows, and a plan is a kernel map (rulebook). Both are in whatever form suits
    the backend that made them. Rows are int32 `[N, 1 + D]`. The engine checks shapes, dtypes and devices beforehand.
    """

    name: str
    # Whether it has the cpu backend's `convolve_bytes`, which int8 needs.
    multiplies_bytes: bool = False

    @abstractmethod
    def unique(self, rows: Tensor) -> tuple[TableType, Tensor, Tensor]:
        """Number the distinct rows by first occurrence.

        Returns their table, the first row with each number `[M]`, and the number of each row `[N]`, both int64.
        """

    @abstractmethod
    def lookup(self, table: TableType, queries: Tensor) -> Tensor:
        """The number of each query row, or -1."""

    def round_down(self, rows: Tensor, stride: tuple[int, ...]) -> Tensor:
        """Each axis rounded down to a multiple of its stride. A result below int32 is refused."""
        return round_down(rows, stride)

    def levels(self, rows: Tensor, stride: Stride, coarser: Stride) -> dict[Stride, tuple[Tensor, TableType]]:
        """The distinct rows and their table at the stride `coarser`, from distinct `rows` at `stride`.

        A backend may add still coarser levels, if it is cheaper to build them together.
        """
        rounded = self.round_down(rows, coarser)
        table, index, _ = self.unique(rounded)
        return {coarser: (rounded.index_select(0, index), table)}

    @abstractmethod
    def plan(self, source: TableType, target: TableType, offsets: Tensor) -> PlanType:
        """Pair each target row u with the source row at u + offset, for int64 `offsets` `[K, D]` on the CPU."""

    @abstractmethod
    def transpose(self, plan: PlanType) -> PlanType:
        """The same pairs with source and target exchanged."""

    @abstractmethod
    def pairs(self, plan: PlanType) -> Pairs:
        """The plan as plain row numbers. The caller does not write to them."""

    def triples(self, plan: PlanType) -> tuple[Tensor, Tensor, Tensor]:
        """The target, source and offset number of each pair. A backend may pad them with sources of -1."""
        sources, targets, counts = self.pairs(plan)
        return targets, sources, torch.repeat_interleave(sources.new_tensor(counts), output_size=len(sources))

    @abstractmethod
    def convolve(self, plan: PlanType, features: Tensor, weight: Tensor, epilogue: Epilogue) -> Tensor:
        """Sum `features[source] @ weight[offset]` into each target row. `weight` is `[K, C_in, C_out]`, any strides."""

    @abstractmethod
    def weight_gradient(self, plan: PlanType, features: Tensor, gradient: Tensor) -> Tensor:
        """Sum the outer products of `features[source]` and `gradient[target]` by offset, to `[K, C_in, C_out]`.

        The result is of the summing dtype. Under autocast the weight is float32, and float16 would overflow sooner.
        """

    @abstractmethod
    def segment_sum(self, segments: Segments, values: Tensor, factors: Tensor | None) -> Tensor:
        """Each segment's sum of `values` `[N, C]`, times `factors` `[W, C]` or `[W, 1]`. All are of a summing dtype."""

    @abstractmethod
    def segment_max(self, segments: Segments, values: Tensor) -> tuple[Tensor, Tensor]:
        """Each segment's maximum by channel, and the int64 row that has it. `values` are of a summing dtype.

        The first of equals wins, and NaN beats any number. An empty segment gives 0 and -1.
        """
