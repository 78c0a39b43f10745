"""A stand-in for two GPUs, under which unchanged code runs on `cuda:0` and `cuda:1` with real values.

    from tests.gpu.emulation import device

    device.install()  # First, and for good: it needs a process of its own.
    with device.counting() as counts:
        torch.ones(3, device="cuda:1").sum().item()

Tensors live in host memory and torch's CPU kernels compute them (`device.cpp`), under CUDA's rules on devices and
autocast. mink's CUDA C++ runs on host threads, and its Triton kernels in Triton's interpreter. docs/verification.md
says what this can and cannot prove.
"""

import ctypes
import os
import time
from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import torch

from tests.gpu.emulation import triton_interpreter
from tests.gpu.emulation.compiling import load_library

TESTED_TORCH = "2.13.0+cpu"
# Operations that make a view or an allocation, and so start nothing on a GPU.
FREE = {"empty", "empty_strided", "resize_", "set_", "is_set_to"}
FREE |= {"view", "as_strided", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"}


@dataclass
class Counts:
    """What the host asked of the device, by name. An operation that waits is in `waits` only.

    A torch operation is one call that reaches a CUDA kernel of torch's, and may be several launches on a real GPU.
    """

    launches: Counter = field(default_factory=Counter)
    operations: Counter = field(default_factory=Counter)
    waits: Counter = field(default_factory=Counter)

    @property
    def calls(self):
        return self.launches.total() + self.operations.total()


state = SimpleNamespace(is_installed=False, counts=Counts(), runs_triton=True)


def why_unavailable():
    if torch.__version__ == TESTED_TORCH and triton_interpreter.is_tested_version():
        return None
    return (
        f"the stand-in GPU uses the private API of torch {TESTED_TORCH} and Triton "
        f"{triton_interpreter.TESTED_TRITON}, and this is torch {torch.__version__}"
    )


def install(architecture=90, multiprocessors=132):
    """Call it before Triton, Lightning or mink is imported. The defaults are an H100's."""
    assert not why_unavailable(), why_unavailable()
    os.environ["TRITON_INTERPRET"] = "1"
    # Imported later, it would look for the parts of a CUDA build that are not replaced here.
    import torch._dynamo  # noqa: F401

    _library().install()
    _add_operations()
    _replace_torch_cuda(architecture, multiprocessors)
    _connect_cuda_kernels()
    _connect_triton()
    state.is_installed = True


@contextmanager
def counting(*, run_triton=True):
    """Yields the `Counts` of the block. Without `run_triton` a large network is quick, and its features are NaN."""
    counts = Counts()

    @ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_bool)
    def observe(name, waits):
        if name.decode() not in FREE:
            (counts.waits if waits else counts.operations)[name.decode()] += 1

    state.counts, state.runs_triton = counts, run_triton
    _library().set_observer(observe)
    try:
        yield counts
    finally:
        _library().set_observer(None)
        state.counts, state.runs_triton = Counts(), True


@cache
def _library():
    root = Path(torch.__file__).parent
    flags = [f"-I{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-lc10", "-ltorch_cpu"]
    return load_library(Path(__file__).with_suffix(".cpp").read_text(), flags, depends_on=[torch.__version__])


def _add_operations():
    """Every operation with a CPU kernel, and those that have a kernel of their own on CUDA only."""
    softmaxes = ("_softmax", "_log_softmax")
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        is_wanted = has_kernel(name, "CPU") or name == "aten::copy_" or name.startswith("aten::_foreach_")
        is_softmax = name.removeprefix("aten::").removesuffix("_backward_data") in softmaxes
        if name.startswith("aten::") and is_wanted and not is_softmax and not has_kernel(name, "CUDA"):
            _library().add_operation(name.encode())
    state.softmaxes = torch.library.Library("aten", "IMPL", "CUDA")
    for name in softmaxes:
        _add_softmax(name)


def _add_softmax(name):
    """Only CUDA's softmax takes float16 and gives float32, which autocast asks of it."""

    def forward(values, dim, half_to_float):
        values = values.float() if half_to_float else values
        return getattr(torch.ops.aten, name).out(values, dim, False, out=values.new_empty(values.shape))

    def backward(gradient, output, dim, input_dtype):
        operation = getattr(torch.ops.aten, f"{name}_backward_data").out
        result = {operation._schema.arguments[-1].name: output.new_empty(output.shape)}
        return operation(gradient, output, dim, output.dtype, **result).to(input_dtype)

    state.softmaxes.impl(name, forward)
    state.softmaxes.impl(f"{name}_backward_data", backward)


def _index(device):
    index = device if isinstance(device, int) else torch.device(device or "cuda").index
    return _library().get_current_device() if index is None else index


class _CurrentDevice:
    """`torch.cuda.device`."""

    def __init__(self, device):
        self.index = _index(device)

    def __enter__(self):
        self.previous = _library().get_current_device()
        _library().set_current_device(self.index)

    def __exit__(self, *error):
        _library().set_current_device(self.previous)


def _synchronize(*_):
    state.counts.waits["synchronize"] += 1


class _Event:
    """`torch.cuda.Event`, by the host's clock."""

    synchronize = _synchronize

    def __init__(self, **options):
        self.time = None

    def record(self, stream=None):
        self.time = time.perf_counter()

    def elapsed_time(self, end):
        return 1000 * (end.time - self.time)


def _replace_torch_cuda(architecture, multiprocessors):
    """The Python side of `torch.cuda`, whose C++ a CPU build lacks. The CPU's generator draws all random numbers."""
    major, minor = divmod(architecture, 10)
    properties = SimpleNamespace(
        name="Stand-in GPU", major=major, minor=minor, multi_processor_count=multiprocessors, total_memory=80 * 2**30
    )
    stream = SimpleNamespace(cuda_stream=0, synchronize=_synchronize, wait_stream=lambda other: None)
    answers = {
        "is_available": True,
        "is_initialized": True,
        "device_count": 2,
        "is_bf16_supported": architecture >= 80,
        "get_device_properties": properties,
        "get_device_capability": (major, minor),
        "get_device_name": properties.name,
        "current_stream": stream,
        "Stream": stream,
        "stream": nullcontext(),
        "is_current_stream_capturing": False,
        "max_memory_allocated": 0,
        "get_rng_state": torch.zeros(1, dtype=torch.uint8),
    }
    without_effect = ["_lazy_init", "empty_cache", "reset_peak_memory_stats", "set_sync_debug_mode"]
    without_effect += ["manual_seed", "manual_seed_all", "set_rng_state", "_sleep"]
    for name, answer in (answers | dict.fromkeys(without_effect)).items():
        setattr(torch.cuda, name, lambda *args, answer=answer, **kwargs: answer)
    torch.cuda.get_rng_state_all = lambda: [torch.cuda.get_rng_state()] * 2
    torch.cuda.set_rng_state_all = lambda states: None
    torch.cuda.current_device = lambda: _index(None)
    torch.cuda.set_device = lambda device: _library().set_current_device(_index(device))
    torch.cuda.device, torch.cuda.Event, torch.cuda.synchronize = _CurrentDevice, _Event, _synchronize
    torch.version.cuda = "13.0"
    torch._C._cuda_clearCublasWorkspaces = lambda: None

    def new_storage(cls, *size, device=None, **options):
        """Copying, pickling and loading make bare storages, for which only a CUDA build has an allocator."""
        if torch.device(device or "cpu").type == "cuda":
            return torch.empty(size or 0, dtype=torch.uint8, device=device).untyped_storage()
        return torch._C.StorageBase.__new__(cls, *size, **options, **({"device": device} if device else {}))

    torch.UntypedStorage.__new__ = new_storage


def _connect_cuda_kernels():
    from mink.engine.backends.cuda.gpu import THREADS_PER_BLOCK, Gpu
    from tests.gpu.emulation.host import run_on_host

    def start(gpu, program, kernel, blocks, parameters):
        state.counts.launches[kernel] += 1
        run_on_host(program, kernel, blocks, THREADS_PER_BLOCK, parameters)

    Gpu.start = start


def _connect_triton():
    from triton.runtime import interpreter

    executor, run = interpreter.GridExecutor, interpreter.GridExecutor.__call__

    def launch(self, *args, **kwargs):
        current = torch.device("cuda", torch.cuda.current_device())
        for value in (*args, *kwargs.values()):
            if isinstance(value, torch.Tensor) and value.device != current:
                raise ValueError(f"{self.fn.__name__} is launched on {current}, with a tensor on {value.device}")
        state.counts.launches[self.fn.__name__] += 1
        if state.runs_triton:
            run(self, *args, **kwargs)

    executor.__call__ = launch
    # The interpreter would copy every tensor to the host and back, but can follow this device's pointers as they are.
    executor._init_args_hst = lambda self, args, kwargs: (args, kwargs)
    executor._restore_args_dev = lambda *arguments: None
    triton_interpreter.streamline()
