"""The sparse tensor: a row of features for each row of a coordinate set."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from mink.engine import elementwise
from mink.engine.arrays import as_tensor
from mink.engine.axes import PerAxis, join_items, with_batch_column
from mink.engine.coordinates import Coordinates
from mink.engine.remaking import Remake
from mink.errors import InputError, check_number


class SparseTensor:
    """`features` `[N, C]` at `coordinates`: unique integers `[N, 1 + D]`, batch index first, or a `Coordinates`.

    `stride`, `batch_size` and `backend` describe plain rows, as in `Coordinates`; a `Coordinates` brings its own.
    """

    __slots__ = ("_coordinates", "_features")

    def __init__(
        self,
        features: Tensor,
        coordinates: Tensor | Coordinates,
        *,
        stride: PerAxis = 1,
        batch_size: int | None = None,
        backend: str = "auto",
    ) -> None:
        features = as_tensor(features, "The features")
        if not isinstance(coordinates, Coordinates):
            coordinates = Coordinates(coordinates, stride=stride, batch_size=batch_size, backend=backend)
        elif (stride, batch_size, backend) != (1, None, "auto"):
            raise InputError("stride, batch_size and backend belong to the Coordinates. Give them when you make it.")
        if features.ndim != 2 or len(features) != len(coordinates):
            raise InputError(
                f"The features have shape {list(features.shape)} for {len(coordinates)} coordinates. "
                f"Give [{len(coordinates)}, C]."
            )
        coordinates.check_space(coordinates.dimension, features.device, "the features")
        self._features, self._coordinates = features, coordinates

    @property
    def features(self) -> Tensor:
        return self._features

    @property
    def coordinates(self) -> Coordinates:
        return self._coordinates

    @property
    def channels(self) -> int:
        return self._features.shape[1]

    @property
    def dtype(self) -> torch.dtype:
        return self._features.dtype

    @property
    def device(self) -> torch.device:
        return self._features.device

    def with_features(self, features: Tensor) -> SparseTensor:
        """Other features `[N, C']` on the same coordinates, sharing their tables and maps."""
        return SparseTensor(features, self._coordinates)

    def to(self, *args: Any, **kwargs: Any) -> SparseTensor:
        """As `Tensor.to`. A dtype applies to the features, and a device to the coordinates too."""
        features = self._features.to(*args, **kwargs)
        return SparseTensor(features, self._coordinates.to(features.device))

    def detach(self) -> SparseTensor:
        return self.with_features(self._features.detach())

    @classmethod
    def from_items(
        cls, features: Sequence[Tensor], voxels: Sequence[Tensor], *, stride: PerAxis = 1, backend: str = "auto"
    ) -> SparseTensor:
        """A batch from each item's `features` `[N, C]` and `voxels` `[N, D]`. Empty items keep their place."""
        sizes = [len(item) for item in features]
        if not sizes or sizes != [len(item) for item in voxels]:
            raise InputError(
                f"The items have {sizes} rows of features and {[len(item) for item in voxels]} voxels. "
                "Give one or more items, each with as many of both."
            )
        rows = with_batch_column(join_items(voxels, "voxels"), sizes)
        return cls(join_items(features, "features"), rows, stride=stride, batch_size=len(sizes), backend=backend)

    def item(self, index: int) -> SparseTensor:
        """One item as a batch of one, with its rows in their order. A negative `index` counts from the end."""
        batch_size = self._coordinates.batch_size
        check_number("The item's index", index, minimum=-batch_size, maximum=batch_size - 1, whole=True)
        starts, rows, _ = self._coordinates.item_links().groups
        first, end = starts[index % batch_size :][:2].tolist()
        return self._as_one_item(rows[first:end])

    def items(self) -> list[SparseTensor]:
        """Every item as a batch of one, empty ones too."""
        return [self._as_one_item(rows) for rows in self._coordinates.item_rows()]

    def packed(self) -> SparseTensor:
        """The same tensor with its rows grouped by item, in their order within each."""
        order = self._coordinates.item_links().groups.rows
        return SparseTensor(self._features[order], self._coordinates.like(self._coordinates.rows[order])[0])

    def _as_one_item(self, rows: Tensor) -> SparseTensor:
        own = self._coordinates
        return self.from_items(
            [self._features[rows]], [own.rows[rows, 1:]], stride=own.stride, backend=own.backend_name
        )

    def __add__(self, other: Operand) -> SparseTensor:
        return self._combine(other, operator.add)

    def __sub__(self, other: Operand) -> SparseTensor:
        return self._combine(other, operator.sub)

    def __mul__(self, other: Operand) -> SparseTensor:
        return self._combine(other, operator.mul)

    def __truediv__(self, other: Operand) -> SparseTensor:
        return self._combine(other, operator.truediv)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: Operand) -> SparseTensor:
        return -self + other

    def __rtruediv__(self, other: Operand) -> SparseTensor:
        return self._combine(other, lambda own, theirs: theirs / own)

    def __neg__(self) -> SparseTensor:
        return self.with_features(-self._features)

    def _combine(self, other: Operand, operation: Callable[[Any, Any], Tensor]) -> SparseTensor:
        """Two sparse tensors meet on the union of their rows, as dense ones would with zeros where they have none.

        A number or a plain tensor meets the features of the rows that exist.
        """
        if isinstance(other, SparseTensor) or hasattr(type(other), "native"):
            first, second = align([self, cast(SparseTensor, other)])
            if operation is operator.add:
                operation = partial(elementwise.add, first.coordinates.backend)
            return first.with_features(operation(first.features, second.features))
        if isinstance(other, Tensor) and other.ndim:
            self._coordinates.check_space(self._coordinates.dimension, other.device, "the other operand")
            sizes = zip(other.shape[::-1], self._features.shape[::-1], strict=False)
            if other.ndim > 2 or any(size not in (1, own) for size, own in sizes):
                raise InputError(
                    f"A tensor of shape {list(other.shape)} does not fit features of {list(self._features.shape)}. "
                    "Give one that broadcasts to them."
                )
        return self.with_features(operation(self._features, other))

    def __len__(self) -> int:
        return len(self._features)

    def __repr__(self) -> str:
        return f"SparseTensor({self.channels} channels of {self.dtype} on {self.device}, {self._coordinates})"


Operand = SparseTensor | Tensor | float


class Remakeable(SparseTensor):
    """A convolution keeps its `remake` in place of its features. No user's code may see one: it might edit them."""

    __slots__ = ("remake",)

    def __init__(self, features: Tensor, coordinates: Coordinates, remake: Remake) -> None:
        super().__init__(features, coordinates)
        self.remake = remake

    def release(self) -> None:
        """Free the features after their last use, though callers still hold this tensor."""
        del self._features


def remake_of(tensor: SparseTensor) -> Remake:
    return tensor.remake if isinstance(tensor, Remakeable) else Remake.keeping(tensor.features)


def align(tensors: Sequence[SparseTensor]) -> list[SparseTensor]:
    """Tensors of equal width and stride, all on the union of their rows, with zeros where one had none."""
    _check_list(tensors, "combine")
    first = tensors[0].coordinates
    for tensor in tensors:
        check_channels(tensor, tensors[0].channels, "Combining tensors")
        first.check_space(tensor.coordinates.dimension, tensor.device, "the other tensor")
        if tensor.coordinates.stride != first.stride:
            raise InputError(
                f"Cannot combine tensors of the strides {first.stride} and {tensor.coordinates.stride}. "
                "Pool or upsample one to the other's."
            )
    if all(tensor.coordinates == first for tensor in tensors):
        return list(tensors)
    rows = torch.cat([tensor.coordinates.rows for tensor in tensors])
    batch_size = max(tensor.coordinates.batch_size for tensor in tensors)
    union, _, inverse = Coordinates.unique(rows, stride=first.stride, batch_size=batch_size, backend=first.backend_name)
    # Where the others add no row, the first one's maps stay in use.
    union = first if union == first else union
    return [
        SparseTensor(
            tensor.features.new_zeros(len(union), tensor.channels).index_copy(0, places, tensor.features), union
        )
        for tensor, places in zip(tensors, inverse.split([len(tensor) for tensor in tensors]), strict=True)
    ]


def cat(tensors: Sequence[SparseTensor]) -> SparseTensor:
    """Join the channels of tensors that have the same coordinates."""
    _check_list(tensors, "concatenate")
    for tensor in tensors:
        if tensor.coordinates != tensors[0].coordinates:
            raise InputError(
                f"Cannot concatenate {tensors[0]} and {tensor}: their rows differ. "
                "Give the layer that makes one the other's coordinates as its target."
            )
    coordinates = tensors[0].coordinates
    join = partial(elementwise.join, coordinates.backend)
    features = join(*(tensor.features for tensor in tensors))
    if any(isinstance(tensor, Remakeable) for tensor in tensors):
        return Remakeable(features, coordinates, Remake.joining(join, list(map(remake_of, tensors))))
    return SparseTensor(features, coordinates)


def _check_list(tensors: Sequence[SparseTensor], action: str) -> None:
    if isinstance(tensors, SparseTensor) or not tensors:
        raise InputError(f"Cannot {action} {tensors!r}. Give a list of one or more sparse tensors.")
    for tensor in tensors:
        check_sparse(tensor)


def check_sparse(value: object) -> None:
    if isinstance(value, SparseTensor):
        return
    if hasattr(type(value), "native"):
        raise InputError(
            "Got a MinkowskiEngine tensor. Give mink's own layers x.native, and take back x.adopt(output)."
        )
    raise InputError(f"Got a {type(value).__name__}. Give a mink.SparseTensor(features, coordinates).")


def check_channels(tensor: SparseTensor, channels: int, user: str) -> None:
    check_sparse(tensor)
    if tensor.channels != channels:
        raise InputError(f"{user} needs {channels} channels and got {tensor.channels}. Make the two agree.")
