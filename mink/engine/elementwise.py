"""torch's `cat`, `add` and `relu` on features `[N, C]`, written into a backend's own memory where it has any.

Between convolutions these are a network's largest tensors, and torch would fault each one in page by page.
"""

from typing import Any

import torch
from torch import Tensor

from mink.engine.backends.base import Backend, HasMemory


def join(backend: Backend, *parts: Tensor) -> Tensor:
    return _Join.apply(backend, *parts) if _is_placed(backend, *parts) else torch.cat(parts, dim=1)


def add(backend: Backend, first: Tensor, second: Tensor) -> Tensor:
    """The two have one shape."""
    return _Add.apply(backend, first, second) if _is_placed(backend, first, second) else first + second


def relu(backend: Backend, features: Tensor, *, inplace: bool) -> Tensor:
    # torch refuses these before it writes, and a custom function only afterwards.
    is_doubtful = inplace and (features._is_view() or (features.is_leaf and features.requires_grad))
    if _is_placed(backend, features) and not is_doubtful:
        return _Rectify.apply(features, backend, inplace)
    return torch.nn.functional.relu(features, inplace)


def _is_placed(backend: Backend, first: Tensor, *others: Tensor) -> bool:
    return (
        isinstance(backend, HasMemory)
        and backend.would_place(first)
        and all(other.dtype == first.dtype for other in others)
    )


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, memory: HasMemory, *parts: Tensor) -> Tensor:
        ctx.widths = [part.shape[1] for part in parts]
        return torch.cat(parts, dim=1, out=memory.empty((len(parts[0]), sum(ctx.widths)), parts[0].dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *gradient.split(ctx.widths, dim=1)


class _Add(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, memory: HasMemory, first: Tensor, second: Tensor) -> Tensor:
        return torch.add(first, second, out=memory.empty(first.shape, first.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, gradient, gradient


class _Rectify(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, memory: HasMemory, inplace: bool) -> Tensor:
        output = torch.clamp_min(features, 0, out=features if inplace else memory.empty(features.shape, features.dtype))
        if inplace:
            ctx.mark_dirty(features)
        ctx.save_for_backward(output)
        ctx.memory = memory
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (output,) = ctx.saved_tensors
        # With `out` there would be no second derivative.
        out = {} if torch.is_grad_enabled() else {"grad_input": ctx.memory.empty(output.shape, output.dtype)}
        return torch.ops.aten.threshold_backward(gradient, output, 0, **out), None, None
