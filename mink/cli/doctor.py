"""`mink doctor`: what this machine can run. It exits non-zero if a backend that loads gives a wrong answer."""

import logging
import re
from importlib import metadata
from importlib.util import find_spec
from typing import cast

import torch

from mink import Kernel, SparseTensor
from mink.engine.backends import BACKENDS, get_backend
from mink.engine.backends.cpu import instruction_sets, native
from mink.engine.backends.cuda.backend import CudaBackend
from mink.engine.backends.cuda.self_check import SelfCheckError
from mink.engine.backends.cuda.sources import source_hash
from mink.errors import BackendError, InputError, install_hint
from mink.nn.functional import conv
from mink.reporting.provenance import provenance

logger = logging.getLogger(__name__)

_EXTRAS = {"open3d": "open3d", "synthia": "cv2", "submitit": "submitit"}
# Both builds are imported as `spconv`, so only the distribution's name tells them apart.
_SPCONV_EXTRAS = {"spconv": r"spconv[-_]cu\d+", "spconv-cpu": "spconv"}


def main(arguments: list[str]) -> None:
    if arguments:
        raise InputError(f"mink doctor takes no arguments, and got '{arguments[0]}'.")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    facts = provenance(device)
    _section("Versions", facts["versions"] | {"commit": facts["commit"]})
    _section("Hardware", facts["hardware"])
    _section("Extras", describe_extras())
    backends = _backends(device)
    _section("Backends", backends)
    if wrong := [name for name, state in backends.items() if state.startswith("WRONG")]:
        raise BackendError(f"The backend {wrong[0]} gives wrong results here. Use engine.backend=reference.")


def describe_extras() -> dict[str, str]:
    names = [distribution.name or "" for distribution in metadata.distributions()]
    found = {extra: any(re.fullmatch(build, name) for name in names) for extra, build in _SPCONV_EXTRAS.items()}
    found |= {extra: find_spec(module) is not None for extra, module in _EXTRAS.items()}
    return {
        extra: "installed" if is_there else f"not installed. {install_hint(extra)}" for extra, is_there in found.items()
    }


def _section(title: str, facts: dict[str, object] | dict[str, str]) -> None:
    logger.info(
        "\n".join([title, *(f"  {name:<18} {'none' if value is None else value}" for name, value in facts.items())])
    )


def _backends(device: torch.device) -> dict[str, str]:
    cpu = torch.device("cpu")
    states = {name: _check(name, {"cpu": cpu, "cuda": torch.device("cuda")}.get(name, device)) for name in BACKENDS}
    if states["auto"] == "works":
        states["auto"] = f"chooses {get_backend('auto', device).name} on {device}"
    if states["cpu"] == "works":
        states["cpu"] += "" if native().THREADED else ", on one thread: it was built without OpenMP"
        states |= {f"cpu:{path}": _check(f"cpu:{path}", cpu) for path in instruction_sets()}
    if states["cuda"] == "works":
        states |= describe_cuda(cast(CudaBackend, get_backend("cuda", "cuda")))
    return states


def describe_cuda(backend: CudaBackend) -> dict[str, str]:
    reason = backend.why_not_triton
    standing = "check themselves at first use" if backend.checks_itself else "have passed on a GPU"
    return {
        "cuda coordinates": f"NVRTC, for sm_{backend.gpu.architecture}",
        "cuda features": f"plain torch: {reason}" if reason else "Triton, and plain torch for float64",
        "cuda sources": f"{source_hash()}, which {standing}",
    }


def _check(backend: str, device: torch.device) -> str:
    """Convolves a full grid, where torch's dense convolution gives the answer."""
    generator = torch.Generator().manual_seed(0)
    dense, weight = torch.randn(8, 9, 7, generator=generator), torch.randn(9, 8, 24, generator=generator)
    rows = torch.cartesian_prod(torch.arange(1), torch.arange(9), torch.arange(7))
    try:
        get_backend(backend, device)
        input = SparseTensor(dense.flatten(1).T.to(device), rows.to(device), backend=backend)
        output = conv(input, weight.to(device), Kernel.cube(3, dimension=2)).features.cpu()
    except SelfCheckError as error:
        return f"WRONG: {error}"
    except BackendError as error:
        return f"not available. {error}"
    expected = torch.conv2d(dense, weight.view(3, 3, 8, 24).permute(3, 2, 1, 0), padding=1).flatten(1).T
    error_size = float((output - expected).abs().max() / expected.abs().max())
    return "works" if error_size < 1e-2 else f"WRONG: it differs from dense convolution by {error_size:.0%}"
