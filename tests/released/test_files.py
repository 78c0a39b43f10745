"""What each release stored still opens, and gives what it gave then."""

import json
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors
import torch
from safetensors.numpy import load_file, save_file

from mink import __version__
from mink.data import DATASETS, read_scan
from mink.data.cache import Cache
from mink.errors import InputError
from mink.inference import load_model
from mink.paths import ROOT
from mink.reporting.differences import differences
from mink.reporting.run_folder import RunFolder
from mink.reproduce.workspace import Workspace
from mink.storage import ADDED_KEYS
from mink.training.validation import BestModel
from tests.cli.conftest import mink
from tests.released.files import RELEASES, STOPPED_AT, TRAIN, USAGE, lay_out, logits
from tests.released.surface import stored_settings
from tests.runs import history, run

__all__ = ["mink"]


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def release(request, tmp_path, monkeypatch):
    """Its files, in the current folder. The plugin is forgotten afterwards."""
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)
    lay_out(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(DATASETS, "_factories", dict(DATASETS._factories))
    __import__("released_rooms")
    yield request.param
    del sys.modules["released_rooms"]


# 0.1.0 wrote none of the files that these tests open.
since_the_second_release = pytest.mark.parametrize("release", RELEASES[1:], indirect=True, ids=lambda path: path.name)


def open_cache(**arguments):
    dataset = DATASETS.create({"name": "released_rooms"})
    return Cache.of(dataset, {"name": "released_rooms", **arguments}, "cache"), dataset.scenes("val")[0]


def contents(pattern):
    return {path: path.read_bytes() for path in Path().glob(pattern)}


def test_the_first_release_and_this_one_are_among_them():
    assert {"0.1.0", __version__} <= {release.name for release in RELEASES}


@pytest.mark.slow
def test_the_next_release_can_be_recorded(tmp_path):
    result = run(sys.executable, "-m", "tests.released.record", tmp_path / "next", PYTHONPATH=str(ROOT))
    assert result.returncode == 0, result.stderr
    models = {path.name for path in RELEASES[-1].glob("*.safetensors")}
    assert models <= {path.name for path in (tmp_path / "next").iterdir()}


def test_models_give_the_recorded_logits(release):
    recorded = load_file("logits.safetensors")
    assert recorded.keys() >= {"trained", "resnet", "hybrid_crf"}
    for name, expected in recorded.items():
        spread = expected.std(axis=0).min()
        found = logits(load_model(f"{name}.safetensors"))
        np.testing.assert_allclose(found, expected, atol=1e-3 * spread, rtol=1e-5, err_msg=name)


@since_the_second_release
def test_a_model_keeps_its_unit_and_its_usage(release):
    model = load_model("oacnns.safetensors")
    assert (model.preprocessing.unit, model.usage) == (1, USAGE)


@since_the_second_release
def test_a_calibrated_model_runs_in_int8(release):
    model, room = load_model("calibrated.safetensors"), read_scan("val.txt")
    exact, found = model.logits(room), model.logits(room, backend="cpu:portable", precision="int8")
    assert 0 < np.abs(found - exact).max() < 0.05 * np.ptp(exact, axis=0).max()


@since_the_second_release
def test_a_finished_run_keeps_its_scores_and_its_best_step(release, mink):
    recorded = json.loads(Path("finished/metrics.json").read_text())
    assert f"{recorded['accuracy']:.2f}" in mink("compare", "finished").out
    best = BestModel(RunFolder(Path("finished")), SimpleNamespace(monitor="val_miou"), {}, [])
    best.resume(6)
    assert best.record == recorded["best"]


@since_the_second_release
def test_a_folder_s_report_keeps_its_earlier_tiles(release, mink):
    assert mink("predict", "checkpoint=trained.safetensors", "input=t*.txt", "output=labelled").status == 0
    tiles = json.loads(Path("labelled/report.json").read_text())["tiles"]
    assert {tile["file"]: tile["points"] for tile in tiles} == {
        f"{name}.ply": len(Path(name).read_text().splitlines()) - 1 for name in ("train.txt", "val.txt")
    }


def test_a_stopped_run_goes_on_from_its_cache_to_the_recorded_model(release, mink):
    # With its size and time kept, a scan counts as unchanged. So these can only come from the cache.
    for scan in map(Path, ("train.txt", "val.txt")):
        status = scan.stat()
        scan.write_bytes(bytes(status.st_size))
        os.utime(scan, ns=(status.st_atime_ns, status.st_mtime_ns))
    cache, rows = contents("cache/*/*"), history("run")
    result = mink(*TRAIN, "resume=true")
    assert result.status == 0, result.err
    assert f"resuming after step {STOPPED_AT}" in result.out
    assert [row["step"] for row in history("run")] == list("123456")
    # The earlier rows have their times, so those steps were not done again.
    assert all(old.items() <= new.items() for old, new in zip(rows, history("run")[:STOPPED_AT], strict=True))
    assert contents("cache/*/*") == cache
    found, expected = load_file("run/model.safetensors"), load_file("trained.safetensors")
    # The constant input at the kernel's centre is a bias, which batch norm removes. Its gradient is only rounding,
    # which differs between instruction sets, and Adam makes whole steps of that.
    for weights in (found, expected):
        weights["stem.conv.weight"][13, 0] = 0
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, atol=1e-3, err_msg=name)


def test_a_cached_scene_is_what_its_reader_gives_now(release):
    cache, scene = open_cache()
    assert cache.entry(scene) is not None
    np.testing.assert_equal(vars(cache.read(scene)), vars(scene.read()))


def test_each_config_key_that_came_later_has_its_default_on_record(release):
    known = {tuple(line.split()) for line in Path("settings.txt").read_text().splitlines()}
    files = {file for file, _ in known}
    missing = {
        key: value
        for (file, key), value in stored_settings().items()
        if file in files and (file, key) not in known and (key, value) not in ADDED_KEYS.items()
    }
    assert not missing, f"Runs of {release.name} lack these keys. Add them to mink.storage.ADDED_KEYS."


def test_a_key_that_came_later_counts_as_unchanged_at_its_default_only(release, mink, monkeypatch):
    checkpoint = torch.load("run/checkpoints/last.ckpt")
    del checkpoint["mink"]["settings"]["trainer"]["accumulate"]
    torch.save(checkpoint, "run/checkpoints/last.ckpt")
    monkeypatch.setitem(ADDED_KEYS, "trainer.accumulate", 1)
    assert "trainer.accumulate was 1 and is 2" in mink(*TRAIN, "trainer.accumulate=2").err
    assert f"resuming after step {STOPPED_AT}" in mink(*TRAIN).out


def test_a_key_that_came_later_changes_no_other_row_and_no_cache(release, monkeypatch):
    monkeypatch.setitem(ADDED_KEYS, "data.thinned", False)
    assert differences({"data": {"name": "a"}}, {"data": {"name": "a", "thinned": False}}) == []
    assert differences({"data": {"thinned": True}}, {"data": {"thinned": False}}) == [
        "data.thinned was True and is False"
    ]
    assert open_cache()[0] == open_cache(thinned=False)[0] != open_cache(thinned=True)[0]


# A newer format need have nothing but its version.
NEWER = {"format_version": 99}


def newer_safetensors(path):
    with safetensors.safe_open(path, "np") as file:
        assert "format_version" in json.loads(file.metadata()["mink"])
    save_file({}, path, {"mink": json.dumps(NEWER)})


def newer_identity(path):
    Path("run/checkpoints/last.ckpt").unlink()
    path.write_text(json.dumps(NEWER))


@pytest.mark.parametrize(
    ("pattern", "make_newer", "command"),
    [
        ("trained.safetensors", newer_safetensors, ("evaluate", "checkpoint=trained.safetensors")),
        ("cache/*/val*", newer_safetensors, TRAIN),
        ("run/checkpoints/last.ckpt", lambda path: torch.save({"mink": NEWER}, path), TRAIN),
        ("run/identity.json", newer_identity, TRAIN),
    ],
    ids=["model", "cache", "checkpoint", "identity"],
)
def test_a_newer_format_is_refused_by_name_and_left_as_it_is(release, mink, pattern, make_newer, command):
    (path,) = Path().glob(pattern)
    make_newer(path)
    before = path.read_bytes()
    result = mink(*command)
    assert result.status == 1
    assert f"{path} has format version 99, and this mink reads version" in result.err
    assert path.read_bytes() == before


def test_a_table_s_folder_of_a_newer_format_is_refused_by_name(tmp_path):
    (tmp_path / "reproduction.json").write_text('{"format_version": 1, "table": "2", "scale": "smoke"}')
    Workspace(tmp_path, "2", "smoke", ()).check()
    (tmp_path / "reproduction.json").write_text(json.dumps(NEWER))
    with pytest.raises(InputError, match=r"reproduction\.json has format version 99"):
        Workspace(tmp_path, "2", "smoke", ()).check()
