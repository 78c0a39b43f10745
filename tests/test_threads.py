import math
import os
import sys
import threading
import weakref

import pytest
import torch

from mink import threads
from mink.experiment import settings
from mink.experiment.process_state import preserved_process_state
from mink.threads import cpu_quota, in_threads, one_ahead
from tests.runs import run

V1 = {"cpu,cpuacct/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/\n", {"cpu.max": "max 100000\n"}, math.inf),
        ("0::/\n", {"cpu.max": "150000 100000\n"}, 1.5),
        ("0::/pod/job\n", {"pod/cpu.max": "200000 100000\n", "pod/job/cpu.max": "800000 100000\n"}, 2),
        ("4:cpu,cpuacct:/docker/a\n3:cpuset:/\n", V1 | {"cpu,cpuacct/cpu.cfs_quota_us": "300000\n"}, 3),
        ("4:cpu,cpuacct:/\n", V1 | {"cpu,cpuacct/cpu.cfs_quota_us": "-1\n"}, math.inf),
        (None, {}, math.inf),
    ],
)
def test_the_quota_is_the_least_on_the_way_to_the_root(tmp_path, membership, files, cores):
    for name, text in (files | ({"membership": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpu_quota(tmp_path / "membership", tmp_path) == cores


@pytest.mark.parametrize(("given", "variable", "expected"), [(None, None, 1), (3, None, 3), (None, "4", 4)])
def test_a_command_takes_as_many_threads_as_its_quota_unless_told(monkeypatch, given, variable, expected):
    monkeypatch.setattr(threads, "cpu_quota", lambda: 0.5)
    monkeypatch.setenv("OMP_NUM_THREADS", variable) if variable else monkeypatch.delenv("OMP_NUM_THREADS", False)
    with preserved_process_state():
        torch.set_num_threads(4)
        settings.EngineSettings("auto", "cpu", given).start()
        assert torch.get_num_threads() == expected


@pytest.mark.skipif(sys.platform != "linux", reason="asks GNU OpenMP for its settings")
@pytest.mark.parametrize(("own", "rounds"), [({}, threads._SPIN_ROUNDS), ({"OMP_WAIT_POLICY": "PASSIVE"}, 0)])
def test_a_command_s_threads_spin_briefly_unless_told(monkeypatch, own, rounds):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    for name, value in (own | {"OMP_DISPLAY_ENV": "VERBOSE"}).items():
        monkeypatch.setenv(name, value)
    program = "import sys; sys.argv = ['mink', '--version']; import mink.cli; mink.cli.main(); import torch"
    assert f"GOMP_SPINCOUNT = '{rounds}'" in run(sys.executable, "-c", program).stderr
    assert "GOMP_SPINCOUNT" not in os.environ


@pytest.mark.parametrize("count", [1, 2])
def test_items_come_in_order_and_an_error_at_its_turn(count):
    found = []
    with one_ahead((6 // number for number in (3, 2, 0, 1)), threads=count) as items, pytest.raises(ZeroDivisionError):
        found.extend(items)
    assert found == [2, 3]


def test_the_next_item_is_made_meanwhile_and_no_used_one_is_kept():
    made = [threading.Event() for _ in range(3)]
    with one_ahead((event.set() or torch.zeros(1) for event in made), threads=2) as items:
        first = weakref.ref(next(items))
        assert made[1].wait(60)
        assert first() is None
    assert not made[2].is_set()
    assert not any(thread.name.startswith("mink-ahead") for thread in threading.enumerate())


@pytest.mark.parametrize("count", [1, 2, 64])
def test_mapped_results_come_in_order_and_an_error_at_its_turn(count):
    found = []
    with pytest.raises(ZeroDivisionError):
        found.extend(in_threads(lambda number: 60 // number, [*range(6, 0, -1), 0, 1], threads=count))
    assert found == [10, 12, 15, 20, 30, 60]
    assert not any(thread.name.startswith("mink-map") for thread in threading.enumerate())


def test_items_are_mapped_at_the_same_time_and_few_are_taken_ahead():
    both, items = threading.Barrier(2, timeout=60), iter(range(100))
    results = in_threads(lambda number: both.wait() if number < 2 else number, items, threads=2)
    assert {next(results), next(results)} == {0, 1}
    results.close()
    assert next(items) == 4


def test_a_command_leaves_the_garbage_collector_on_and_spares_it_the_imports():
    program = (
        "import atexit, gc, sys, mink.cli; sys.argv = ['mink', 'score', 'prediction=none.laz', 'reference=none.laz'];"
        "atexit.register(lambda: print(gc.isenabled(), gc.get_freeze_count() > len(gc.get_objects()))); mink.cli.main()"
    )
    assert run(sys.executable, "-c", program).stdout.split()[-2:] == ["True", "True"]
