"""Minkowski convolutional networks on a sparse-convolution engine of their own."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mink import errors, models, nn
    from mink.engine.coordinates import Coordinates, kernel_map
    from mink.engine.kernels import Kernel
    from mink.engine.operators.points import voxelize
    from mink.engine.quantization import IGNORE_LABEL, quantize
    from mink.engine.tensor import SparseTensor, cat

__version__ = "0.1.0"

__all__ = [
    "IGNORE_LABEL",
    "Coordinates",
    "Kernel",
    "SparseTensor",
    "cat",
    "errors",
    "kernel_map",
    "models",
    "nn",
    "quantize",
    "voxelize",
]

# Names load on first use, so that the command line answers before torch is imported.
_ENGINE_MODULES = {
    "Coordinates": "coordinates",
    "kernel_map": "coordinates",
    "Kernel": "kernels",
    "IGNORE_LABEL": "quantization",
    "quantize": "quantization",
    "SparseTensor": "tensor",
    "cat": "tensor",
    "voxelize": "operators.points",
}
_HEAVIER_PACKAGES = ("compat", "data", "inference", "training")


def __getattr__(name: str) -> Any:
    if name not in __all__ and name not in _HEAVIER_PACKAGES:
        raise AttributeError(f"module 'mink' has no attribute '{name}'")
    if name not in _ENGINE_MODULES:
        return import_module(f"mink.{name}")
    globals()[name] = getattr(import_module(f"mink.engine.{_ENGINE_MODULES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return list(__all__)
