"""Minkowski convolutional networks for 3D and 4D point clouds, on a sparse-convolution engine of their own.

Where to start:

- `mink.train` and `mink.evaluate` run an experiment from Hydra overrides, as the commands of those names do.
- `mink.voxelize` turns points into a `mink.SparseTensor`, which the layers of `mink.nn` and the networks of
  `mink.models` take. `mink.models.NETWORKS` and `mink.training.LOSSES` register your own for `mink.train`.
- `mink.inference` labels files and streams with a trained model, and `mink.data` reads them.
- `mink.compat` runs code that was written for MinkowskiEngine or spconv.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mink import errors, models, nn
    from mink.cli.library import evaluate, train
    from mink.engine.backends.arena import empty_cache
    from mink.engine.coordinates import Coordinates, kernel_map
    from mink.engine.grid import Grid
    from mink.engine.kernels import Kernel
    from mink.engine.operators.points import voxelize
    from mink.engine.quantization import IGNORE_LABEL, quantize
    from mink.engine.serialization import curve_codes, serialize
    from mink.engine.tensor import SparseTensor, cat

__version__ = "0.2.0"

__all__ = [
    "IGNORE_LABEL",
    "Coordinates",
    "Grid",
    "Kernel",
    "SparseTensor",
    "cat",
    "curve_codes",
    "empty_cache",
    "errors",
    "evaluate",
    "kernel_map",
    "models",
    "nn",
    "quantize",
    "serialize",
    "train",
    "voxelize",
]

# Names load on first use, so that the command line answers before torch is imported.
_MODULES = {
    "Coordinates": "engine.coordinates",
    "kernel_map": "engine.coordinates",
    "empty_cache": "engine.backends.arena",
    "Grid": "engine.grid",
    "Kernel": "engine.kernels",
    "IGNORE_LABEL": "engine.quantization",
    "quantize": "engine.quantization",
    "curve_codes": "engine.serialization",
    "serialize": "engine.serialization",
    "SparseTensor": "engine.tensor",
    "cat": "engine.tensor",
    "voxelize": "engine.operators.points",
    "train": "cli.library",
    "evaluate": "cli.library",
}
_PACKAGES = ("compat", "data", "errors", "inference", "models", "nn", "training")


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f"mink.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module 'mink' has no attribute '{name}'")
    globals()[name] = getattr(import_module(f"mink.{_MODULES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*__all__, *_PACKAGES})
