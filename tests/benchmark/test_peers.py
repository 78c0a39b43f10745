import pickle
from contextlib import nullcontext

import pytest
import torch
from torch.testing import assert_close

from mink import models, nn
from mink.benchmark.cases import Case
from mink.benchmark.contenders import Mink
from mink.benchmark.peers import Loaded, Minkowski, installed_peers, load_peer
from mink.benchmark.processes import _Worker, engine_processes
from mink.benchmark.results import result_table, run_case
from mink.benchmark.variants import variant_names
from mink.compat.minkowski import MODULES
from mink.engine.backends.cpu import CpuBackend
from mink.errors import BackendError, InputError, MinkWarning
from tests.oracles import random_rows

CPU = torch.device("cpu")
NARROW = {"channels": [8] * 4, "depths": [1] * 4, "stem_channels": 8}


def rows_of(dimension):
    return random_rows(0, 3000, dimension, extent=24 // dimension, items=1).abs().unique(dim=0)


def compat():
    return nullcontext(Loaded("", lambda rows: Minkowski(MODULES["MinkowskiEngine"], rows)))


def spconv():
    return load_peer("spconv", "cpu", CPU)


@pytest.mark.parametrize("peer", [compat, pytest.param(spconv, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("make", "dimension"),
    [
        (lambda: nn.Conv(3, 4, 3), 3),
        (lambda: models.create("minkunet14a", 3, 5, **NARROW), 3),
        (lambda: models.create("resunet34e", 3, 5, **NARROW), 3),
        (lambda: models.create("res16unet14a", 3, 5, time="tesseract", **NARROW), 4),
    ],
)
def test_a_peer_s_twin_computes_the_same(peer, make, dimension):
    """On one thread, where spconv's CPU build is right. So the benchmark compares equal work."""
    torch.set_num_threads(1)
    rows, model = rows_of(dimension), make().eval()
    features = torch.randn(len(rows), 3)
    expected = Mink(rows, "cpu").twin(model, keep_maps=False)[1](features)
    with peer() as loaded:
        twin, forward = loaded.on_rows(rows).twin(model, keep_maps=True)
        twin.eval()
        for _ in range(2):
            assert_close(forward(features), expected, rtol=0, atol=1e-4 * float(expected.detach().abs().max()))


@pytest.mark.usefixtures("forked_engines")
def test_a_peer_that_fails_is_named_and_timed_in_the_next_case():
    names, rows = ["mink", "mink.compat"], rows_of(3)
    with engine_processes(names, "cpu", CPU) as processes:
        engines = dict(zip(names, processes, strict=True))
        first, second = (run_case(Case("", rows, model), "cpu", engines, 1) for model in (None, nn.Conv(4, 4, 3)))
    assert (list(first.timings), list(second.times_as_fast)) == (["mink"], ["mink.compat"])
    assert "Not timed, mink.compat: builds its maps within a layer" in str(result_table([first, second]).caption)


def test_peers_that_are_not_installed_get_one_warning(monkeypatch):
    monkeypatch.setattr("mink.benchmark.peers.find_spec", lambda package: package == "mink" or None)
    with pytest.warns(MinkWarning, match=r"not installed: spconv, ocnn\.$"):
        assert installed_peers(["spconv", "torchsparse", "mink.compat", "ocnn"], CPU) == ["mink.compat"]


@pytest.mark.parametrize(
    ("change", "threads", "dtype"), [("one_thread", 1, torch.float32), ("bfloat16", 2, torch.bfloat16)]
)
def test_a_variant_runs_with_its_change(change, threads, dtype):
    (_, name), worker = variant_names([change, change], CPU), _Worker()
    worker.start(name, "cpu", CPU, 2)
    worker.warm_up(pickle.dumps(Case("", rows_of(3), nn.Conv(4, 4, 3))))
    assert (torch.get_num_threads(), worker.job.result.dtype) == (threads, dtype)


def test_a_variant_s_wrong_answer_is_not_timed(monkeypatch):
    def wrong_in_bfloat16(*arguments, original=CpuBackend.convolve):
        output = original(*arguments)
        return 2 * output if output.dtype == torch.bfloat16 else output

    monkeypatch.setattr(CpuBackend, "convolve", wrong_in_bfloat16)
    with pytest.raises(BackendError, match="differs from the reference"):
        run_case(Case("", rows_of(3), nn.Conv(4, 4, 3)), "cpu", dict.fromkeys(variant_names(["bfloat16"], CPU)), 1)


def test_an_unknown_variant_gets_a_suggestion():
    with pytest.raises(InputError, match="one_thread"):
        variant_names(["one-thread"], CPU)
