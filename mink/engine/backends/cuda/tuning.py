"""Block sizes, by architecture, precision and channels. Nothing is tuned at run time, and rows play no part.

They come from what compiles without spills and fits each GPU's shared memory. None has been timed.
"""

from typing import Any

import torch

from mink.engine.backends.cuda.plans import TILE_ROWS

# Datacentre GPUs give a block 163 kB of shared memory or more, and the others 99 kB.
_LARGE_SHARED_MEMORY = (80, 90, 100, 103)


def precision(dtype: torch.dtype) -> str:
    """Triton's name for it. float32 uses tensor cores only where torch's own matrix products may."""
    return "tf32" if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


def convolve_options(architecture: int, dtype: torch.dtype, padded_in: int, padded_out: int) -> dict[str, Any]:
    is_half = dtype.itemsize == 2
    on_tensor_cores = is_half or precision(dtype) == "tf32"
    deepest = (64 if architecture in _LARGE_SHARED_MEMORY else 32) if is_half else 32 if on_tensor_cores else 16
    block_out = _covering(padded_out, 128 if is_half else 64)
    return {
        "PRECISION": precision(dtype),
        "BLOCK_ROWS": TILE_ROWS,
        # The largest power of two that divides the channels, so that this axis needs no mask.
        "BLOCK_IN": min(padded_in & -padded_in, deepest),
        "BLOCK_OUT": block_out,
        "num_warps": 8 if block_out >= (128 if on_tensor_cores else 64) else 4,
        # The rows depend on a loaded index, which halves the depth: five stages fetch two steps ahead.
        "num_stages": 5,
    }


def weight_gradient_options(architecture: int, dtype: torch.dtype, padded_in: int, padded_out: int) -> dict[str, Any]:
    is_half = dtype.itemsize == 2
    block_in, block_out = (_covering(channels, 128 if is_half else 64) for channels in (padded_in, padded_out))
    return {
        "PRECISION": precision(dtype),
        "BLOCK_PAIRS": (64 if architecture in _LARGE_SHARED_MEMORY else 32) if is_half else 16,
        "BLOCK_IN": block_in,
        "BLOCK_OUT": block_out,
        "num_warps": 8 if block_in * block_out > 64 * 128 else 4,
        "num_stages": 5,
    }


def _covering(channels: int, largest: int) -> int:
    return min(1 << (channels - 1).bit_length(), largest)
