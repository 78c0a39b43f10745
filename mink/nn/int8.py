"""Inference in int8, on a CPU with VNNI: post-training quantisation of the layers that `fusion` folds.

A layer's output is one byte for each feature, spread evenly over the range that calibration saw in its channel. The
next layer folds those scales into its weights, and rounds them to int8 with a scale for each output channel. So bytes
pass from layer to layer, and become floats only when something else reads them.

An absent neighbour counts as the byte 0, which must therefore mean 0. So only a ReLU's output is convolved in int8.
"""

from collections.abc import Mapping, Sequence
from math import inf
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from mink.engine.backends import arena
from mink.engine.backends.base import Epilogue
from mink.engine.backends.cpu import CpuBackend
from mink.engine.coordinates import Coordinates
from mink.engine.tensor import SparseTensor
from mink.nn.convolution import Conv
from mink.nn.fusion import FoldedLayer

Ranges = Mapping[str, Sequence[Sequence[float]]]
"""By the name of a convolution: the lowest and the highest output of its layer in each channel, as `[2][C]`."""

_LARGEST_BYTE, _LARGEST_WEIGHT = 255, 127
# No sum of so many products overflows int32.
_MOST_PRODUCTS = 2**31 // (_LARGEST_BYTE * _LARGEST_WEIGHT)
# A channel that calibration hardly saw may fire on other scans. It gets this share of its layer's mean range.
_LEAST_SHARE = 0.1


class _Scale(NamedTuple):
    """The byte b of a channel stands for `low + step * b`."""

    low: Tensor
    step: Tensor

    @classmethod
    def spanning(cls, low: Sequence[float], high: Sequence[float]) -> "_Scale":
        bounds = torch.tensor([low, high], dtype=torch.float32, device="cpu")
        widths = bounds[1] - bounds[0]
        return cls(bounds[0], widths.clamp(min=max(_LEAST_SHARE * float(widths.mean()), 1e-12)) / _LARGEST_BYTE)


class _Output(SparseTensor):
    """The output of the layer `conv`, as bytes or floats. Once its features are read, it is an ordinary tensor."""

    __slots__ = ("conv", "is_rectified", "scale", "values")

    def __init__(self, values: Tensor, coordinates: Coordinates, layer: FoldedLayer, scale: _Scale | None) -> None:
        self.values, self._coordinates, self.scale, self.is_rectified = values, coordinates, scale, layer.relu
        self.conv: Conv | None = layer.conv

    @property
    def _features(self) -> Tensor:  # type: ignore[override]
        if self.values.dtype == torch.uint8:
            assert self.scale is not None
            self.values = arena.empty(self.values.shape, torch.float32).copy_(self.values).mul_(self.scale.step)
            if not self.is_rectified:
                self.values += self.scale.low
        # The reader may write to them, after which they can have any range.
        self.conv = None
        return self.values

    @property
    def channels(self) -> int:
        return self.values.shape[1]

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.values.dtype == torch.uint8 else self.values.dtype

    def quantized(self) -> tuple[Tensor, _Scale]:
        """Its bytes, which then replace its floats, and their scale."""
        assert self.scale is not None
        if self.values.dtype != torch.uint8:
            low, step = self.scale
            scaled, rounded = (arena.empty(self.values.shape, dtype) for dtype in (torch.float32, torch.uint8))
            torch.addcmul(0.5 - low / step, self.values, 1 / step, out=scaled)
            self.values = rounded.copy_(scaled.clamp_(0, _LARGEST_BYTE))
        return self.values, self.scale

    def __reduce__(self) -> tuple[Any, ...]:
        return SparseTensor, (self.features, self.coordinates)


def check_ranges(network: nn.Module, ranges: Ranges) -> None:
    """Raise a `ValueError` unless each range fits its convolution in `network`, is finite and holds 0."""
    convs = {name: conv for name, conv in network.named_modules() if isinstance(conv, Conv)}
    for name, (low, high) in ranges.items():
        fits = name in convs and len(low) == len(high) == convs[name].out_channels
        if not (fits and all(-inf < lowest <= 0 <= highest < inf for lowest, highest in zip(low, high, strict=True))):
            raise ValueError(f"the int8 range of '{name}' does not fit the network")


def _suits_int8(layer: FoldedLayer) -> bool:
    """Whether all that the layer reads comes straight from other layers, in shapes that the kernel takes."""
    offsets, channels, _ = layer.conv.weight.shape
    read = layer.parts if layer.residual is None else [*layer.parts, layer.residual]
    return (
        all(isinstance(own, _Output) and own.conv is not None for own in read)
        and all(cast(_Output, part).is_rectified and not part.channels % 4 for part in layer.parts)
        and sum(part.channels for part in layer.parts) == channels
        and offsets * channels <= _MOST_PRODUCTS
    )


class Calibration:
    """A `LayerRunner` in floating point, which notes the range of each layer of `network`."""

    def __init__(self, network: nn.Module) -> None:
        self._network = network
        self._bounds: dict[nn.Module, Tensor] = {}
        self._in_int8: set[Conv] = set()

    def __call__(self, layer: FoldedLayer) -> SparseTensor:
        suits_int8 = _suits_int8(layer)
        read = [own for own in (*layer.parts, layer.residual) if isinstance(own, _Output)] if suits_int8 else []
        producers = [own.conv for own in read]
        output = layer.compute()
        # int8 would not have read their features.
        for own, conv in zip(read, producers, strict=True):
            own.conv = conv
        if suits_int8:
            self._in_int8.add(layer.conv)
        seen = self._bounds.get(layer.conv, output.features.new_zeros(2, output.channels))
        if len(output):
            low, high = output.features.amin(dim=0), output.features.amax(dim=0)
            seen = torch.stack([seen[0].minimum(low), seen[1].maximum(high)])
        self._bounds[layer.conv] = seen
        return _Output(output.features, output.coordinates, layer, None)

    @property
    def ranges(self) -> Ranges:
        """What has been seen so far. Every range holds 0."""
        named = self._network.named_modules()
        return {name: self._bounds[conv].tolist() for name, conv in named if conv in self._bounds}

    @property
    def share_in_int8(self) -> float:
        """The share of the network's parameters that int8 would multiply."""
        total = sum(own.numel() for own in self._network.parameters())
        return sum(conv.weight.numel() for conv in self._in_int8) / max(total, 1)


class Int8:
    """A `LayerRunner` in int8, for the layers of `network` that have `ranges`. It rounds each weight once."""

    def __init__(self, network: nn.Module, ranges: Ranges) -> None:
        self._scales = {network.get_submodule(name): _Scale.spanning(*bounds) for name, bounds in ranges.items()}
        self._weights: dict[tuple[Conv | None, ...], tuple[Tensor, Tensor]] = {}

    def __call__(self, layer: FoldedLayer) -> SparseTensor:
        if (scale := self._scales.get(layer.conv)) is None:
            return layer.compute()
        values = self._convolve(layer, scale) if _suits_int8(layer) else layer.compute().features
        return _Output(values, layer.rules.target, layer, scale)

    def _convolve(self, layer: FoldedLayer, output: _Scale) -> Tensor:
        parts = cast(list[_Output], layer.parts)
        inputs, scales = zip(*(part.quantized() for part in parts), strict=True)
        if (key := (layer.conv, *(part.conv for part in parts))) not in self._weights:
            self._weights[key] = _rounded(layer.conv.weight, torch.cat([own.step for own in scales]))
        weight, weight_step = self._weights[key]
        folded = Epilogue(weight_step, layer.conv.bias, norm=layer.norm).folded()
        scale, shift = cast(Tensor, folded.scale), cast(Tensor, folded.shift) - output.low
        residual, residual_scale = None, None
        if layer.residual is not None:
            residual, (low, step) = cast(_Output, layer.residual).quantized()
            shift, residual_scale = shift + low, step / output.step
        # A ReLU's range starts at 0, so saturation applies it.
        epilogue = Epilogue(scale / output.step, shift / output.step, residual)
        backend = cast(CpuBackend, layer.rules.map.backend)
        return backend.convolve_bytes(layer.rules.map.plan, inputs, weight, epilogue, residual_scale)


def _rounded(weight: Tensor, input_step: Tensor) -> tuple[Tensor, Tensor]:
    """The int8 weight for bytes of the step `[C_in]`, and what 1 in its sums stands for, `[C_out]`."""
    scaled = weight.detach().float() * input_step[:, None]
    step = scaled.abs().amax(dim=(0, 1)).clamp_(min=1e-30) / _LARGEST_WEIGHT
    return scaled.div_(step).round_().to(torch.int8), step
