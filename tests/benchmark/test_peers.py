import io
import pickle
from contextlib import nullcontext
from dataclasses import replace
from importlib.util import find_spec
from unittest.mock import MagicMock

import pytest
import torch
from rich.console import Console
from torch.testing import assert_close

from mink import models, nn
from mink.benchmark.cases import Case
from mink.benchmark.engines import VARIANTS, MinkEngine, variant_names
from mink.benchmark.peers import PEERS, LoadedEngine, installed_peers, load_peer
from mink.benchmark.peers.libraries import MinkowskiPeer, SpconvPeer
from mink.benchmark.processes import _EngineWorker, engine_processes
from mink.benchmark.results import CaseResult, result_table, run_case
from mink.benchmark.timing import Timing
from mink.compat import minkowski
from mink.compat import spconv as spconv_drop_in
from mink.engine.backends import arena
from mink.engine.backends.cpu import CpuBackend
from mink.errors import BackendError, InputError, MinkWarning
from tests.oracles import random_rows

CPU = torch.device("cpu")
NARROW = {"channels": [8] * 4, "depths": [1] * 4, "stem_channels": 8}


def rows_of(dimension):
    return random_rows(0, 3000, dimension, extent=24 // dimension, items=1).abs().unique(dim=0)


def compat():
    return nullcontext(LoadedEngine("", lambda rows: MinkowskiPeer(minkowski.MODULES["MinkowskiEngine"], rows)))


def compat_spconv():
    return nullcontext(LoadedEngine("", lambda rows: SpconvPeer(spconv_drop_in.MODULES["spconv.pytorch"], rows)))


def spconv():
    if find_spec("spconv") is None:
        pytest.skip("needs spconv, whose CPU build exists only for Linux on x86-64")
    return load_peer("spconv", "cpu", CPU)


@pytest.mark.parametrize("peer", [compat, compat_spconv, pytest.param(spconv, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("make", "dimension"),
    [
        (lambda: nn.Conv(3, 4, 3), 3),
        (lambda: models.create("minkunet14a", 3, 5, **NARROW), 3),
        (lambda: models.create("resunet34e", 3, 5, **NARROW), 3),
        (lambda: models.create("res16unet14a", 3, 5, time="tesseract", **NARROW), 4),
    ],
)
def test_a_port_computes_the_same_as_mink(peer, make, dimension):
    """On one thread, where spconv's CPU build is right. So the benchmark compares equal work."""
    torch.set_num_threads(1)
    rows, model = rows_of(dimension), make().eval()
    features = torch.randn(len(rows), 3)
    expected = MinkEngine(rows, "cpu").port(model, keep_maps=False)[1](features)
    with peer() as loaded:
        port, forward = loaded.on_rows(rows).port(model, keep_maps=True)
        port.eval()
        for _ in range(2):
            assert_close(forward(features), expected, rtol=0, atol=1e-4 * float(expected.detach().abs().max()))


def test_on_a_gpu_spconv_may_use_its_fast_algorithm_for_large_kernels():
    library, rows = MagicMock(), MagicMock(is_cpu=False)
    library.SubMConv3d.return_value.weight = torch.zeros(4, 5, 5, 5, 3)
    rows.__getitem__.return_value = rows_of(3)[:, 1:]
    SpconvPeer(library, rows).conv(nn.Conv(3, 4, 5), 0)
    options = library.SubMConv3d.call_args.kwargs
    assert options["large_kernel_fast_algo"]
    assert not options.keys() & {"algo", "fp32_accum"}


@pytest.mark.usefixtures("forked_engines")
def test_a_peer_that_fails_is_named_and_timed_in_the_next_case():
    names, rows = ["mink", "mink.compat", "mink.compat.spconv"], rows_of(3)
    with engine_processes(names, "cpu", CPU) as processes:
        engines = dict(zip(names, processes, strict=True))
        first, second = (run_case(Case("", rows, model), "cpu", engines, 1) for model in (None, nn.Conv(4, 4, 3)))
    assert (list(first.timings), list(second.timings)) == (names[::2], names)
    assert "Not timed, mink.compat: builds its kernel maps within a layer" in str(result_table([first, second]).caption)


def test_peers_that_are_not_installed_get_one_warning(monkeypatch):
    monkeypatch.setattr("mink.benchmark.peers.find_spec", lambda package: None)
    with pytest.warns(MinkWarning, match=r"not installed: spconv, ocnn\.$"):
        assert installed_peers(["spconv", "torchsparse", "mink.compat", "ocnn"], CPU) == ["mink.compat"]


@pytest.mark.parametrize(
    ("change", "threads", "dtype"), [("one_thread", 1, torch.float32), ("bfloat16", 2, torch.bfloat16)]
)
def test_a_variant_runs_with_its_change(change, threads, dtype, monkeypatch):
    # The worker sets this for its whole process.
    monkeypatch.setattr(arena, "PATIENCE_SECONDS_PER_BYTE", arena.PATIENCE_SECONDS_PER_BYTE)
    (_, name), worker = variant_names([change, change], "cpu", CPU), _EngineWorker()
    worker.start(name, "cpu", CPU, 2)
    worker.warm_up(pickle.dumps(Case("", rows_of(3), nn.Conv(4, 4, 3))))
    assert (torch.get_num_threads(), worker.result.dtype) == (threads, dtype)


def test_a_variant_s_wrong_answer_is_not_timed(monkeypatch):
    def wrong_in_bfloat16(*arguments, original=CpuBackend.convolve):
        output = original(*arguments)
        return 2 * output if output.dtype == torch.bfloat16 else output

    monkeypatch.setattr(CpuBackend, "convolve", wrong_in_bfloat16)
    with pytest.raises(BackendError, match="differs from the reference"):
        run_case(Case("", rows_of(3), nn.Conv(4, 4, 3)), "cpu", dict.fromkeys(["mink", "mink bfloat16"]), 1)


def test_int8_is_timed_on_a_network_s_inference_alone_and_only_if_it_is_right(monkeypatch):
    network = torch.nn.Sequential(*(nn.ConvNorm(nn.Conv(width, 8, 3)) for width in (3, 8)))
    case, int8 = Case("", rows_of(3), network), VARIANTS["mink int8"]
    others = [replace(case, trains=True), replace(case, model=None), replace(case, model=nn.Conv(4, 4, 3))]
    assert [own.admits(int8) for own in (case, *others)] == [True, False, False, False]
    case.check("cpu:portable", [int8])
    monkeypatch.setattr(CpuBackend, "convolve_bytes", lambda *given, own=CpuBackend.convolve_bytes: own(*given) // 2)
    with pytest.raises(BackendError, match="differs from the reference"):
        case.check("cpu:portable", [int8])
    with pytest.raises(InputError, match="VNNI, not reference"):
        variant_names(["int8"], "reference", CPU)


def test_an_unknown_variant_gets_a_suggestion():
    with pytest.raises(InputError, match="one_thread"):
        variant_names(["one-thread"], "cpu", CPU)


def result_of(name, seconds):
    timings = {engine: Timing(median, median / 2, median * 2) for engine, median in seconds.items()}
    return CaseResult(name, 1000, timings, dict.fromkeys(timings, 12_345e6), {}, 3_500 * 10**9, 350e9)


def test_the_table_fits_120_columns_with_every_engine():
    seconds = dict.fromkeys([*VARIANTS, *PEERS], 20.0) | {"spconv": 45.0}
    console = Console(width=1000, file=io.StringIO())
    console.print(result_table([result_of("res16unet34c, 4D hybrid and CRF, training step", seconds)]))
    lines = console.file.getvalue().splitlines()
    assert max(map(len, lines)) <= 120
    rows = {line.split("20,000")[0].strip(): " ".join(line.split()) for line in lines}
    assert rows["mink"] == "mink 20,000 (10,000-40,000) 12,345 1.00 2.25 50% of 350"
    assert rows["mink.compat.spconv"].endswith("1.00 2.25")


def test_the_json_entry_keeps_its_released_keys():
    entry = result_of("case", {"mink": 20.0, "spconv": 50.0, "mink.compat.spconv": 25.0}).as_dict()
    assert entry.keys() >= {"name", "voxels", "timings", "peak_bytes", "not_timed", "operations"}
    assert (entry["limit"], entry["share_of_limit"]) == (350e9, 0.5)
    assert entry["times_as_fast"] == {"spconv": 2.5, "mink.compat.spconv": 1.25}
    assert entry["speedup_over_spconv"]["mink.compat.spconv"] == 2
