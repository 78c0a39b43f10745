"""MinkowskiEngine's interface, on that engine or on `mink.compat`."""

from typing import Any, cast

import torch
from torch import Tensor, nn

from mink.benchmark.peers.twins import Peer, box_of
from mink.nn import Conv, ConvTranspose


class Minkowski(Peer):
    def __init__(self, library: Any, rows: Tensor) -> None:
        super().__init__(rows)
        self.library = library

    def conv(self, conv: Conv, level: int) -> nn.Module:
        sizes, places = box_of(conv)
        is_up = isinstance(conv, ConvTranspose)
        make = self.library.MinkowskiConvolutionTranspose if is_up else self.library.MinkowskiConvolution
        layer = make(conv.in_channels, conv.out_channels, sizes, list(conv.stride), dimension=len(sizes))
        with torch.no_grad():
            # Its offsets run through the box with the first axis fastest.
            box = layer.kernel.view(*reversed(sizes), conv.in_channels, conv.out_channels)
            box[tuple(places.flip(1).T)] = conv.weight.cpu()
        return layer

    def head(self, conv: Conv) -> nn.Module:
        layer = self.conv(conv, 0)
        layer.bias = nn.Parameter(cast(Tensor, conv.bias).detach().clone()[None])
        return layer

    def norm(self, channels: int) -> tuple[nn.Module, nn.BatchNorm1d]:
        layer = self.library.MinkowskiBatchNorm(channels)
        return layer, layer.bn

    def relu(self) -> nn.Module:
        return self.library.MinkowskiReLU(inplace=True)

    def add(self, output: Any, residual: Any) -> Any:
        output += residual
        return output

    def cat(self, first: Any, second: Any) -> Any:
        return self.library.cat(first, second)

    def tensor(self, features: Tensor) -> Any:
        return self.library.SparseTensor(features, self.rows)

    def features(self, tensor: Any) -> Tensor:
        return tensor.F

    def with_features(self, tensor: Any, features: Tensor) -> Any:
        return self.library.SparseTensor(
            features, coordinate_map_key=tensor.coordinate_map_key, coordinate_manager=tensor.coordinate_manager
        )
