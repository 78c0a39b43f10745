"""The speed and memory optimisations of the layers. None of them changes what a network computes.

- In inference, batch norm, the residual and ReLU are folded into the convolution before them.
- In training, on a backend that has the kernels (`cpu` and `cuda`), those three are one fused operation.
- That operation saves its input for backward, and its output is cheap to compute again from it. So on a CPU a
  convolution that reads such an output does not save it too, but recomputes it in backward (`_Recomputable`).
- In inference on a CPU, convolutions read the two halves of a skip connection where they lie (`_Concatenation`).
- `running_layers_with` hands the folded layers to other code. int8 uses it, and is the one exception: it rounds.
- `checkpoint` is gradient checkpointing of whole blocks, which a user turns on.

A fused layer is never called as a module. So layers are fused only if their `forward` is mink's and no hook watches.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, distributed, nn
from torch.utils import checkpoint as torch_checkpoint

from mink.engine.backends.base import Backend, Epilogue, FusesNorm, Norm, NormUpdate, ReadsParts
from mink.engine.coordinates import Coordinates
from mink.engine.operators.convolution import convolve, convolve_fused, convolve_parts
from mink.engine.operators.normalization import differentiable_norm_gradients
from mink.engine.operators.rulebooks import Rulebook
from mink.engine.recipes import Recipe
from mink.engine.tensor import SparseTensor, cat, check_channels, check_sparse
from mink.engine.tracing import NativeFunction, is_plain_eager, untraced
from mink.nn.convolution import Conv


class FoldedLayer(NamedTuple):
    """One call of a convolution in inference, with the norm, residual and ReLU that are its epilogue."""

    conv: Conv
    norm: Norm
    input: SparseTensor
    residual: SparseTensor | None
    relu: bool
    rules: Rulebook

    @property
    def parts(self) -> list[SparseTensor]:
        """The tensors whose concatenation is the input."""
        return (isinstance(self.input, _Concatenation) and self.input.parts) or [self.input]

    def compute(self) -> SparseTensor:
        """The layer's output, in floating point."""
        conv, added = self.conv, None if self.residual is None else self.residual._features
        epilogue = Epilogue(None, conv.bias, added, self.relu, self.norm)
        if len(self.parts) > 1:
            return convolve_parts(self.parts, conv.weight, epilogue, conv.kernel, self.rules)
        return convolve_fused(self.input, conv.weight, epilogue, conv.kernel, self.rules)


LayerRunner = Callable[[FoldedLayer], SparseTensor]
_runner = ContextVar[LayerRunner]("runner", default=FoldedLayer.compute)


@contextmanager
def running_layers_with(runner: LayerRunner) -> Iterator[None]:
    """A block in which `runner` gives the output of each folded layer that this thread calls."""
    token = _runner.set(runner)
    try:
        yield
    finally:
        _runner.reset(token)


def has_hooks(layer: nn.Module) -> bool:
    """Whether calling `layer` would run a hook: its own, or a global one such as a profiler registers."""
    own = layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks
    return bool(own or nn.modules.module._has_any_global_hook())


def can_fuse(layer: nn.Module, cls: type[nn.Module]) -> bool:
    """Whether a call of `layer` would do exactly what `cls.forward` does, so that it need not be made."""
    return type(layer).forward is cls.forward and "forward" not in vars(layer) and not has_hooks(layer)


def _is_frozen(norm: nn.BatchNorm1d) -> bool:
    """Whether a call of `norm` is now only a scale and a shift, with no derivatives."""
    return not norm.training and norm.running_mean is not None and not torch.is_grad_enabled() and is_plain_eager()


@untraced
def conv_norm(
    conv: Conv,
    norm: Any,
    input: SparseTensor,
    target: Coordinates | None,
    residual: SparseTensor | None,
    *,
    relu: bool,
) -> SparseTensor:
    """`relu(norm(conv(input, target)) + residual)` for a `Conv` and a `BatchNorm` that `can_fuse`."""
    rules = conv.rulebook(input.coordinates, target)
    if residual is not None:
        check_channels(residual, conv.out_channels, "The residual")
    # On other coordinates the sum is over their union, which no kernel fuses.
    is_aligned = residual is None or residual.coordinates == rules.target
    if is_aligned and _is_frozen(norm) and _has_shape_of(conv.weight, norm.running_mean):
        frozen = Norm(norm.running_mean, norm.running_var, norm.weight, norm.bias, norm.eps)
        return _runner.get()(FoldedLayer(conv, frozen, input, residual, relu, rules))

    # Through the slot, since reading `.features` would stop the residual from being recomputed by other layers.
    added = None if residual is None else residual._features
    features = convolve(input, conv.weight, conv.bias, conv.kernel, rules, _recipe_of(input)).features
    backend, arguments = rules.target.backend, norm_arguments(norm)
    if not (norm.training and is_aligned and has_kernel(backend, features, arguments, added)):
        return add_and_relu(norm(SparseTensor(features, rules.target)), residual, relu=relu)

    output, moments = train_norm(backend, features, arguments, added, relu=relu)
    if not (backend.recomputes_norms and output.requires_grad) or (residual is not None and not relu):
        return SparseTensor(output, rules.target)
    if residual is not None:
        # The fused norm has saved this output as its ReLU's mask, so keeping it costs nothing more.
        return _Recomputable(output, rules.target, Recipe.keeping(output))
    compute = NormAgain(backend, norm.eps, relu)
    return _Recomputable(output, rules.target, Recipe(compute, (features, norm.weight, norm.bias, moments)))


def add_and_relu(output: SparseTensor, residual: SparseTensor | None, *, relu: bool) -> SparseTensor:
    """The end of `conv_norm`, unfused. It overwrites the features of `output`."""
    if residual is not None:
        output = output + residual
    return output.with_features(output.features.relu_()) if relu else output


def join_skip(upsampled: SparseTensor, skip: SparseTensor) -> SparseTensor:
    """`cat([upsampled, skip])`, for a caller that does not write to either of them afterwards."""
    can_wait = is_plain_eager() and not torch.is_grad_enabled() and isinstance(skip.coordinates.backend, ReadsParts)
    if can_wait and upsampled.coordinates == skip.coordinates and upsampled.dtype == skip.dtype:
        return _Concatenation([upsampled, skip])
    return cat([upsampled, skip])


class _Concatenation(SparseTensor):
    """A sparse tensor whose features are joined only if something reads them. Until then it has its `parts`."""

    __slots__ = ("_joined", "parts")

    def __init__(self, parts: list[SparseTensor]) -> None:
        self.parts, self._coordinates = parts, parts[0].coordinates

    @property
    def _features(self) -> Tensor:  # type: ignore[override]
        if self.parts:
            self._joined, self.parts = cat(self.parts).features, []
        return self._joined

    def __reduce__(self) -> tuple[Any, ...]:
        return SparseTensor, (self.features, self.coordinates)


class NormArguments(NamedTuple):
    """The arguments of `torch.nn.functional.batch_norm` after its input, and then two of `NormUpdate`."""

    running_mean: Any
    running_var: Any
    weight: Any
    bias: Any
    training: bool
    momentum: float
    eps: float
    batches: Tensor | None = None
    group: Any = None


def norm_arguments(norm: Any) -> NormArguments:
    """The arguments of the next call of a `RowBatchNorm`."""
    momentum, running, batches = norm.momentum, (norm.running_mean, norm.running_var), None
    if norm.training and not norm.track_running_stats:
        running = None, None
    elif norm.training and (batches := norm.num_batches_tracked) is not None and momentum is None:
        momentum = 1 / (int(batches) + 1)
    training = norm.training or norm.running_mean is None
    group = (norm.process_group or distributed.group.WORLD) if norm.spans_ranks else None
    return NormArguments(*running, norm.weight, norm.bias, training, momentum or 0.0, norm.eps, batches, group)


def batch_norm(backend: Backend | None, features: Tensor, norm: NormArguments) -> Tensor:
    """`torch.nn.functional.batch_norm`, with the backend's own kernel where it has one. Only that can span ranks."""
    if has_kernel(backend, features, norm):
        if norm.training:
            return train_norm(backend, features, norm, None, relu=False)[0]
        if norm.running_mean is not None and not torch.is_grad_enabled():
            return _evaluate(backend, features, norm)
    if norm.batches is not None:
        norm.batches.add_(1)
    return nn.functional.batch_norm(features, *norm[:7])


def has_kernel(
    backend: Backend | None, features: Tensor, norm: NormArguments, residual: Tensor | None = None
) -> TypeGuard[FusesNorm]:
    """Whether the backend fuses this norm. Across ranks the rows do not matter, so that all ranks answer alike."""
    if not (isinstance(backend, FusesNorm) and is_plain_eager()) or norm.weight is None or norm.bias is None:
        return False
    across_ranks, dtype = norm.group is not None, norm.weight.dtype
    return (
        features.ndim == 2
        and (across_ranks or len(features) > 1)
        and all(own is None or (own.dtype == dtype and _has_shape_of(features, own)) for own in norm[:4])
        and (residual is None or (residual.dtype == features.dtype and residual.shape == features.shape))
        and (dtype == features.dtype or (dtype == torch.float32 and features.dtype.itemsize == 2))
        and backend.fuses_norm(features.dtype, dtype, across_ranks=across_ranks)
    )


def _has_shape_of(values: Tensor, per_channel: Tensor) -> bool:
    """Whether a kernel can read `per_channel` beside the last axis of `values`."""
    return (
        per_channel.shape == values.shape[-1:] and per_channel.device == values.device and per_channel.is_contiguous()
    )


@untraced
def _evaluate(backend: FusesNorm, features: Tensor, norm: NormArguments) -> Tensor:
    return backend.normalize(features, Norm(*norm[:4], norm.eps), None, relu=False)


@untraced
def train_norm(
    backend: FusesNorm, features: Tensor, norm: NormArguments, residual: Tensor | None, *, relu: bool
) -> tuple[Tensor, Tensor]:
    """The output and the moments of a training step. It updates the running statistics as torch does."""
    running = norm.running_mean, norm.running_var, NormUpdate(norm.momentum, norm.batches, norm.group)
    return FusedNorm.apply(features, norm.weight, norm.bias, residual, relu, norm.eps, backend, running)


class FusedNorm(NativeFunction):
    """`relu(batch_norm(features) + residual)` in training mode, and the batch's moments. See `FusesNorm`."""

    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor,
        bias: Tensor,
        residual: Tensor | None,
        relu: bool,
        eps: float,
        backend: FusesNorm,
        running: tuple[Tensor, Tensor, NormUpdate] | None = None,
    ) -> tuple[Tensor, Tensor]:
        mean, variance, update = running or (None, None, NormUpdate())
        norm = Norm(mean, variance, weight, bias, eps)
        output, moments = backend.normalize_batch(features, norm, update, residual, relu=relu)
        # With no residual, backward computes the ReLU's mask again from the features.
        ctx.save_for_backward(features, moments, weight, bias, output if relu and residual is not None else None)
        ctx.relu, ctx.eps, ctx.backend, ctx.group = relu, eps, backend, update.group
        ctx.mark_non_differentiable(moments)
        ctx.set_materialize_grads(False)
        return output, moments

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * 8
        features, moments, weight, bias, output = ctx.saved_tensors
        norm, for_residual = Norm(moments[1], moments[2], weight, bias, ctx.eps), ctx.needs_input_grad[3]
        if not torch.is_grad_enabled():
            options = {"relu": ctx.relu, "for_residual": for_residual, "group": ctx.group}
            return *ctx.backend.normalize_gradients(features, moments, norm, gradient, output, **options), *[None] * 4
        if ctx.relu:
            output = ctx.backend.normalize(features, norm, None, relu=False) if output is None else output
            gradient = gradient.masked_fill(output <= 0, 0)
        gradients = differentiable_norm_gradients(features, norm, gradient, ctx.group)
        return *gradients, gradient if for_residual else None, *[None] * 4


class _Recomputable(SparseTensor):
    """An ordinary sparse tensor that also has a recipe for its features, which a convolution saves in their place.

    The features are then freed with the last Python reference. Code that has read `.features` could edit them unseen
    through `.data`, so reading them drops the recipe. Once a layer has used the recipe it stays, because gradient
    checkpointing requires a second run to save what the first one did.
    """

    __slots__ = ("is_recipe_used", "recipe", "versions")

    def __init__(self, features: Tensor, coordinates: Coordinates, recipe: Recipe) -> None:
        super().__init__(features, coordinates)
        self.recipe: Recipe | None = recipe
        self.is_recipe_used, self.versions = False, recipe.versions(features)

    @property
    def features(self) -> Tensor:
        if not self.is_recipe_used:
            self.recipe = None
        return self._features

    def _concatenated(self, others: Sequence[SparseTensor]) -> SparseTensor:
        joined = super()._concatenated(others)
        return _with_joint_recipe(joined, [self, *others])

    def __reduce__(self) -> tuple[Any, ...]:
        return SparseTensor, (self.features, self.coordinates)


def _recipe_of(tensor: SparseTensor) -> Recipe | None:
    """The recipe that still gives the tensor's features, if it has one. The caller is taken to use it."""
    if not isinstance(tensor, _Recomputable) or tensor.recipe is None:
        return None
    tensor.is_recipe_used = True
    return tensor.recipe if tensor.recipe.versions(tensor._features) == tensor.versions else None


@untraced
def _with_joint_recipe(joined: SparseTensor, parts: Sequence[SparseTensor]) -> SparseTensor:
    recipes = [recipe for part in parts if (recipe := _recipe_of(part)) is not None]
    if len(recipes) < len(parts) or not joined.features.requires_grad:
        return joined
    recipe = Recipe.concatenating(joined.coordinates.backend, recipes)
    return _Recomputable(joined.features, joined.coordinates, recipe)


@dataclass(frozen=True)
class NormAgain:
    """Computes a training batch norm's output again, from what it has saved."""

    backend: FusesNorm
    eps: float
    relu: bool

    def __call__(self, features: Tensor, weight: Tensor, bias: Tensor, moments: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            return FusedNorm.apply(features, weight, bias, None, self.relu, self.eps, self.backend)[0]
        norm = Norm(moments[1], moments[2], weight, bias, self.eps)
        return self.backend.normalize(features, norm, None, relu=self.relu)


@untraced
def checkpoint(module: nn.Module, input: SparseTensor, *, forward: Callable[[SparseTensor], Any] | None = None) -> Any:
    """Gradient checkpointing: call a module while saving only its input, and run it again in the backward pass.

    Unlike with `torch.utils.checkpoint` alone, the second run does not update the running statistics of batch norms.

    Args:
        module: A module that takes one sparse tensor.
        input: Its input.
        forward: What to call in place of `module`, when a module checkpoints part of its own `forward`.

    Returns:
        What the call returns. Values and gradients are the same as without checkpointing.

    Example:
        >>> import torch, mink
        >>> x = mink.voxelize(torch.rand(100, 3), torch.rand(100, 3), 0.2).tensor
        >>> stage = torch.nn.Sequential(mink.nn.Conv(3, 8, 3), mink.nn.BatchNorm(8), mink.nn.ReLU())
        >>> mink.nn.functional.checkpoint(stage, x).features.sum().backward()
    """
    check_sparse(input)
    call, coordinates = forward or module, input.coordinates
    if not torch.is_grad_enabled():
        return call(input)
    return torch_checkpoint.checkpoint(
        lambda features: call(SparseTensor(features, coordinates)),
        input.features,
        use_reentrant=False,
        context_fn=lambda: (nullcontext(), _TemporaryBuffers(module)),
    )


class _TemporaryBuffers:
    """Within it `module` works on copies of its buffers.

    It is a class because each backward pass through a retained graph enters it again.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __enter__(self) -> None:
        layers = self.module.modules()
        self.buffers = [(layer, *named) for layer in layers for named in layer.named_buffers(recurse=False)]
        for layer, name, buffer in self.buffers:
            setattr(layer, name, buffer.clone())

    def __exit__(self, *_: object) -> None:
        for layer, name, buffer in self.buffers:
            setattr(layer, name, buffer)
