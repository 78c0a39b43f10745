import gc
import multiprocessing
import os
import warnings
from functools import cached_property
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from mink.engine import backends
from mink.engine.backends.cpu import instruction_sets
from mink.engine.backends.cuda.backend import CudaBackend
from tests.gpu.emulation.host import HostGpu
from tests.gpu.emulation.shuttle import Shuttle

pytest_plugins = ["tests.commands", "tests.plans"]

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")

settings.register_profile(
    "mink", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("mink")

SHARED = Path(__file__).resolve().parents[2] / "shared"


def pytest_addoption(parser):
    parser.addoption("--on-gpu", action="store_true", help="run the cuda backend on a real GPU, not an emulated one")
    parser.addoption("--only-cuda", action="store_true", help="of the tests that all backends share, run cuda's")


def pytest_configure(config):
    if not config.getoption("--on-gpu"):
        os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The modules and the tests live until the end, so the garbage collector need never search them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(config, items):
    def is_on_cuda(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        return "cuda" in (parameters.get("backend"), parameters.get("any_path"))

    # Each of these is a whole suite. Started last, it would leave the other workers idle for minutes.
    items.sort(key=lambda item: item.path.name != "test_emulators.py")
    if not config.getoption("--on-gpu"):
        for item in items:
            if item.get_closest_marker("needs_gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU, and --on-gpu"))
    if config.getoption("--only-cuda"):
        config.hook.pytest_deselected(items=[item for item in items if not is_on_cuda(item)])
        items[:] = filter(is_on_cuda, items)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """xdist cannot send captured output that holds a file name which is no UTF-8."""
    report = yield
    report.sections = [(title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections]
    return report


@pytest.fixture(scope="session")
def on_gpu(request):
    return request.config.getoption("--on-gpu")


@pytest.fixture(scope="session")
def shared():
    """The folder of real scans and recorded vectors beside the checkout."""
    if not SHARED.is_dir():
        reason = "needs the real scans and recorded vectors in ../shared"
        if os.environ.get("MINK_REQUIRE_SHARED"):
            pytest.fail(reason)
        pytest.skip(reason)
    return SHARED


class CudaBackends:
    """The cuda backend in the two forms that tests use."""

    def __init__(self, on_gpu):
        self.on_gpu, self.original = on_gpu, backends._get_backend

    @cached_property
    def tuned(self):
        return self.original("cuda", torch.device("cuda", 0)) if self.on_gpu else CudaBackend(HostGpu())

    @cached_property
    def for_cpu_tensors(self):
        """Triton's interpreter is too slow for whole suites, so the emulated GPU is an old one, which uses torch."""
        return Shuttle(self.tuned if self.on_gpu else CudaBackend(HostGpu(architecture=75)))

    def instead_of_cuda(self, form="tuned"):
        return lambda name, device: getattr(self, form) if name == "cuda" else self.original(name, device)


@pytest.fixture(scope="session")
def cuda_backend(on_gpu):
    return CudaBackends(on_gpu)


def usable(request, monkeypatch):
    name, _, instruction_set = request.param.partition(":")
    if instruction_set and instruction_set not in instruction_sets():
        pytest.skip(f"this CPU has no {instruction_set}")
    if name == "cuda":
        monkeypatch.setattr(
            backends, "_get_backend", request.getfixturevalue("cuda_backend").instead_of_cuda("for_cpu_tensors")
        )
        warnings.filterwarnings("ignore", "Convolutions on .* go through plain torch")
    return request.param


def leg_name(name):
    """With no GPU, the shared tests run the CUDA kernels for maps and reductions, and torch for the multiplications."""
    return "cuda-maps" if name == "cuda" and os.environ.get("TRITON_INTERPRET") else name


@pytest.fixture(params=["reference", "cpu", "cuda"], ids=leg_name)
def backend(request, monkeypatch):
    return usable(request, monkeypatch)


@pytest.fixture(params=["reference", "cpu:avx512", "cpu:avx2", "cpu:portable", "cuda"], ids=leg_name)
def any_path(request, monkeypatch):
    """Every backend, with each instruction set that this CPU has."""
    return usable(request, monkeypatch)


@pytest.fixture
def forked_engines(monkeypatch):
    """The benchmark's processes come from one server that has done their imports. The slow tests spawn theirs."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["mink.benchmark.processes"])
    monkeypatch.setattr("mink.benchmark.processes.get_context", lambda _: context)


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _same_start():
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
