"""A layer that is fused with another is not called, so that is done only where nobody watches it."""

from torch import nn


def has_hooks(layer: nn.Module) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks)
