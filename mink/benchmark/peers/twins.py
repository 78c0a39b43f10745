"""mink's layers and U-Nets rebuilt from another engine's parts, as its users write them."""

from abc import ABC, abstractmethod
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from mink.benchmark.contenders import Forward
from mink.benchmark.timing import Job
from mink.engine.kernels import Kernel
from mink.models import UNet
from mink.nn import Conv, ConvNorm


class Peer(ABC):
    """What differs between engines: their convolution and their tensor."""

    def __init__(self, rows: Tensor) -> None:
        self.rows = rows

    @abstractmethod
    def conv(self, conv: Conv, level: int) -> nn.Module:
        """Its layer for `conv`, whose finer side lies `level` halvings below the input."""

    @abstractmethod
    def tensor(self, features: Tensor) -> Any:
        """Its tensor on the rows, with no maps yet."""

    @abstractmethod
    def features(self, tensor: Any) -> Tensor: ...

    @abstractmethod
    def with_features(self, tensor: Any, features: Tensor) -> Any:
        """Other features on the same rows and maps."""

    def as_input(self, output: Any, features: Tensor) -> Any:
        """An input that has the maps which were built for `output`."""
        return self.with_features(output, features)

    def head(self, conv: Conv) -> nn.Module:
        """Its layer for a size-1 `conv` with a bias."""
        return nn.Sequential(self.conv(conv, 0), _OnFeatures(self, _Shift(deepcopy(conv.bias))))

    def norm(self, channels: int) -> tuple[nn.Module, nn.BatchNorm1d]:
        """Its batch norm on its tensors, and torch's within that."""
        within = nn.BatchNorm1d(channels)
        return _OnFeatures(self, within), within

    def add(self, output: Any, residual: Any) -> Any:
        """`output += residual`"""
        self.features(output).add_(self.features(residual))
        return output

    def cat(self, first: Any, second: Any) -> Any:
        return self.with_features(first, torch.cat([self.features(first), self.features(second)], dim=1))

    def relu(self) -> nn.Module:
        """In place."""
        return _OnFeatures(self, nn.ReLU(inplace=True))

    def map(self) -> Job:
        raise NotImplementedError("builds its maps within a layer")

    def twin(self, model: nn.Module, *, keep_maps: bool) -> tuple[nn.Module, Forward]:
        if not isinstance(model, Conv | UNet):
            raise NotImplementedError(f"has no {type(model).__name__} here")
        module = (self.conv(model, 0) if isinstance(model, Conv) else _UNet(self, model)).to(self.rows.device)
        kept: list[Any] = []

        def forward(features: Tensor) -> Tensor:
            output = module(self.as_input(kept[0], features) if kept else self.tensor(features))
            if keep_maps and not kept:
                kept.append(self.with_features(output, features))
            return self.features(output)

        return module, forward


def box_of(conv: Conv) -> tuple[list[int], Tensor]:
    """The kernel's size on each axis, and each offset's place in that box, which it must fill."""
    offsets = torch.tensor(conv.kernel.offsets)
    places = offsets - offsets.amin(0)
    sizes = (places.amax(0) + 1).tolist()
    if len(Kernel.cube(sizes)) != len(places):
        raise NotImplementedError("has only full boxes as kernels")
    return sizes, places


class _OnFeatures(nn.Module):
    def __init__(self, peer: Peer, layer: nn.Module) -> None:
        super().__init__()
        self.peer, self.layer = peer, layer

    def forward(self, input: Any) -> Any:
        return self.peer.with_features(input, self.layer(self.peer.features(input)))


class _Shift(nn.Module):
    def __init__(self, bias: Any) -> None:
        super().__init__()
        self.bias = bias

    def forward(self, features: Tensor) -> Tensor:
        return features + self.bias


class _ConvNorm(nn.Module):
    def __init__(self, peer: Peer, unit: ConvNorm, level: int) -> None:
        super().__init__()
        self.peer, self.conv = peer, peer.conv(unit.conv, level)
        self.relu = peer.relu() if unit.relu else nn.Identity()
        self.norm, within = peer.norm(unit.norm.num_features)
        within.momentum = unit.norm.momentum
        within.load_state_dict(unit.norm.state_dict())

    def forward(self, input: Any, residual: Any = None) -> Any:
        output = self.norm(self.conv(input))
        return self.relu(output if residual is None else self.peer.add(output, residual))


class _Block(nn.Module):
    def __init__(self, peer: Peer, block: Any, level: int) -> None:
        super().__init__()
        *first, self.last = (_ConvNorm(peer, unit, level) for unit in block.layers)
        self.first = nn.Sequential(*first)
        self.shortcut = nn.Identity() if block.shortcut is None else _ConvNorm(peer, block.shortcut, level)

    def forward(self, input: Any) -> Any:
        return self.last(self.first(input), self.shortcut(input))


class _UNet(nn.Module):
    def __init__(self, peer: Peer, network: Any) -> None:
        super().__init__()

        def stage(blocks: nn.Sequential, level: int) -> nn.Sequential:
            return nn.Sequential(*(_Block(peer, block, level) for block in blocks))

        levels = range(len(network.down))
        self.peer = peer
        self.stem = nn.Sequential(_ConvNorm(peer, network.stem, 0), stage(network.stem_blocks, 0))
        self.encoder = nn.ModuleList(
            nn.Sequential(_ConvNorm(peer, network.down[i], i), stage(network.encoder[i], i + 1)) for i in levels
        )
        self.up = nn.ModuleList(_ConvNorm(peer, network.up[i], levels[-1 - i]) for i in levels)
        self.decoder = nn.ModuleList(stage(network.decoder[i], levels[-1 - i]) for i in levels)
        self.neck = _ConvNorm(peer, network.neck, 0) if isinstance(network.neck, ConvNorm) else nn.Identity()
        self.head = peer.head(network.head)

    def forward(self, input: Any) -> Any:
        output, skips = self.stem(input), []
        for stage in self.encoder:
            skips.append(output)
            output = stage(output)
        for up, stage in zip(self.up, self.decoder, strict=True):
            output = stage(self.peer.cat(up(output), skips.pop()))
        return self.head(self.neck(output))
