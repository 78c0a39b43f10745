import json
import re
import shutil
import signal
import struct
import subprocess
import sys
from pathlib import Path

import laspy
import numpy as np
import pytest
from plyfile import PlyData
from rich.console import Console

from mink.data import DATASETS, Classes, Window, read_scan
from mink.data.simulator.layouts import LAYOUTS
from mink.inference import Predictor, Segmenter, StreamingPredictor, Views, load_model, save_model
from mink.paths import ROOT
from mink.signals import handling
from tests.scans import write_las, write_ply, yard
from tests.segmenters import TINY_UNET, untrained


@pytest.fixture
def predict(mink):
    save_model(untrained("intensity", "voxel_offset"), "model")
    return lambda *arguments: mink("predict", "checkpoint=model", *arguments)


def content(folder="."):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def score_with_laspy(source, target, codes):
    """The confusion matrix of two folders, after checking that only the classification differs."""
    confusion = np.zeros((len(codes), len(codes)), dtype=int)
    for path in Path(source).iterdir():
        before, after = laspy.read(path), laspy.read(Path(target, path.name))
        for name in set(before.point_format.dimension_names) - {"classification"}:
            assert np.array_equal(after[name], before[name])
        assert [(vlr.user_id, vlr.record_id, vlr.record_data_bytes()) for vlr in after.vlrs] == [
            (vlr.user_id, vlr.record_id, vlr.record_data_bytes()) for vlr in before.vlrs
        ]
        assert np.array_equal(
            [after.header.scales, after.header.offsets], [before.header.scales, before.header.offsets]
        )
        for (row, column), _ in np.ndenumerate(confusion):
            true, found = (
                np.isin(before.classification, codes[row]),
                np.asarray(after.classification) == codes[column][0],
            )
            confusion[row, column] += np.sum(true & found)
    return confusion.tolist()


def confusion_of(folder):
    return json.loads(Path(folder, "metrics.json").read_text())["confusion"]


def test_real_tiles_get_the_labels_that_evaluation_scored(mink, shared):
    root, classes = shared / "data/aerial", Classes.from_card("aerial")
    save_model(untrained("intensity", "voxel_offset", classes=classes), "model")
    assert mink("evaluate", "checkpoint=model", f"data.root={root}", "output_dir=run").status == 0
    assert mink("predict", "checkpoint=model", f"input={root / 'val'}", "output=labelled").status == 0
    assert np.count_nonzero(np.sum(confusion_of("run"), axis=0)) > 1
    assert score_with_laspy(root / "val", "labelled", classes.codes) == confusion_of("run")


def test_the_modern_aerial_model_labels_as_its_run_scored_whole_and_in_tiles(mink, scans):
    positions, codes, intensity = yard(2, points=6000)
    write_las(scans / "val/c.las", positions * (40, 1, 1), codes, intensity)
    quick = ["model.channels=[8,8]", "model.depths=[1,1]", "trainer.max_steps=8", "tta.flip=true"]
    assert mink("train", "experiment=aerial_modern", f"data.root={scans}", *quick, "output_dir=run").status == 0
    assert np.count_nonzero(np.sum(confusion_of("run"), axis=0)) > 1
    command = ["predict", "checkpoint=run/model.safetensors", f"input={scans / 'val'}"]
    assert "tiles" not in mink(*command, "output=whole").out
    assert "tiles" in mink(*command, "output=cut", "memory_gb=0.004", "margin_voxels=full").out
    mink("evaluate", "checkpoint=run/model.safetensors", "output_dir=same")
    mink("evaluate", "checkpoint=run/model.safetensors", "tta=none", "output_dir=one")
    assert confusion_of("same") == confusion_of("run") != confusion_of("one")
    for folder in ("whole", "cut"):
        assert score_with_laspy(scans / "val", folder, Classes.from_card("aerial").codes) == confusion_of("run")


def test_views_change_predict_and_evaluate_alike(mink, predict, scans):
    for tta in ("none", "turns"):
        mink("evaluate", "checkpoint=model", f"data.root={scans}", f"tta={tta}", f"output_dir=run_{tta}")
        predict(f"input={scans / 'val'}", f"output={tta}", f"tta={tta}")
        assert score_with_laspy(scans / "val", tta, [[2], [5, 4], [6]]) == confusion_of(f"run_{tta}")
    assert confusion_of("run_none") != confusion_of("run_turns")


def test_a_folder_goes_on_past_a_bad_file_and_skips_what_is_done(predict):
    positions, codes, intensity = yard(0)
    for name in ("a.las", "cut.laz", "deep/b.copc.laz"):
        write_las(Path("in", name), positions, codes, intensity)
    write_ply(Path("in/a.ply"), positions, intensity=intensity.astype("u2"))
    write_ply(Path("in/plain.ply"), positions)
    np.savetxt("in/a.txt", np.column_stack([positions, intensity]), header="x y z intensity")
    whole = Path("in/cut.laz").read_bytes()
    Path("in/cut.laz").write_bytes(whole[:-100])
    before, command = content("in"), ("input=in", "output=in/classés (1)")
    result = predict(*command)
    assert result.status == 1
    assert re.search(
        r"cut.laz: it is cut short.*\n.*plain.ply has no 'intensity'.*\nError: 2 of the inputs", result.err
    )
    written = sorted(name for name in content("in/classés (1)") if not name.startswith(".report"))
    assert written == ["a.las", "a.ply", "a.txt.ply", "deep", "deep/b.laz", "report.html", "report.json"]
    assert before.items() <= content("in").items()
    expected = laspy.read("in/classés (1)/a.las").classification
    for name in ("a.ply", "a.txt.ply"):
        assert np.array_equal(PlyData.read(f"in/classés (1)/{name}")["vertex"]["scalar_predicted_label"], expected)

    Path("in/cut.laz").write_bytes(whole)
    Path("in/plain.ply").unlink()
    Path("in/classés (1)/a.las").write_text("done")
    result = predict(*command)
    assert (result.status, result.err) == (0, "")
    assert "Wrote 1 file" in result.out
    assert "Skipped 4 " in result.out
    assert Path("in/classés (1)/a.las").read_text() == "done"
    assert "Wrote 5 files" in predict(*command, "overwrite=true").out


def test_no_output_lands_on_an_input_or_on_another_output(predict):
    for name in ("in/in/a.las", "in/a.las", "in/b.laz", "in/b.copc.laz"):
        write_las(Path(name), *yard(len(name)))
    before, result = content("in"), predict("input=in", "output=.", "overwrite=true")
    assert "in/a.las, which is an input" in result.err
    assert "would both be written to b.laz" in result.err
    assert (result.status, content("in")) == (1, before)


def test_one_file_into_a_folder_with_named_columns(predict):
    positions, _, intensity = yard(0)
    np.savetxt("a.txt", np.column_stack([intensity, positions]))
    assert (
        predict("input=a.txt", "output=out", "columns=[intensity,x,y,z]", "field=kind", "confidence=true").status == 0
    )
    found, expected = read_scan("out/a.txt.ply"), Predictor("model").label_arrays(positions, intensity=intensity)
    assert np.array_equal(found.extras["kind"], expected.codes)
    assert np.array_equal(found.extras["confidence"], expected.confidence)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("input=a.las output=a.las overwrite=true", "is the input"),
        ("input=a.las output=link.las overwrite=true", "is the input"),
        ("input=a.las output=.", "is the input"),
        ("input=a.las output=new/../a.las", "is the input"),
        ("input=a.las output=new/..", "is the input"),
        ("input=. output=new/..", "is the input"),
        ("input=a.las output=new/../cut.las", "already exists"),
        ("input=. output=./", "is the input"),
        ("input=. output=a.las", "is a file"),
        ("input=a.las output=cut.las", "already exists.*overwrite=true"),
        ("input=a.las output=new/b.ply", r"End the output in \.las or \.laz"),
        ("input=a.las output=b.copc.laz", "not COPC"),
        ("input=absent.las output=b.las", "There is no absent.las"),
        ("input=a.las", "output is not set"),
        ("input=cut.las output=new/b.las", "cut.las: it is cut short"),
        ("input=boastful.las output=new/b.las", "promises 4,000,000,000 points and it holds at most 1,500"),
        ("input=boastful.laz output=new/b.las", "boastful.laz: .*promises more points than it holds"),
        ("input=fake.las output=b.las", "not a LAS or LAZ file"),
        ("input=a.las output=b.las checkpoint=cut.las", "damaged or is no model file"),
        ("input=a.las output=b.las checkpoint=newer", "format version 9.*Upgrade"),
        ("input=a.las output=b.las checkpoint=colour", "a.las has no 'color'"),
        ("input=a.las output=b.las memory_gb=0", "memory_gb is 0"),
        ("input=a.las output=b.las margin_voxels=wide", "margin_voxels.* is 'wide'"),
        ("input=a.las output=b.las tta.rotations=0", "tta.rotations is 0"),
        ("input=a.las output=b.las confidence=3", "confidence is 3"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(predict, arguments, message):
    for name, count in {"a.las": 1500, "boastful.las": 4_000_000_000, "boastful.laz": 1600}.items():
        write_las(Path(name), *yard(0))
        data = Path(name).read_bytes()
        Path(name).write_bytes(data[:107] + struct.pack("<I", count) + data[111:])
    Path("link.las").hardlink_to("a.las")
    Path("cut.las").write_bytes(Path("a.las").read_bytes()[:-1])
    Path("fake.las").write_text("<html>")
    Path("newer").write_bytes(Path("model").read_bytes().replace(b'format_version\\": 1', b'format_version\\": 9'))
    if "colour" in arguments:
        save_model(untrained("color"), "colour")
    before, result = content(), predict(*arguments.split())
    assert (result.status, result.err.count("\n")) == (1, 1)
    assert re.match(f"Error: .*{message}", result.err)
    assert content() == before


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_a_folder_and_leaves_no_working_files(predict, scans, monkeypatch, number):
    monkeypatch.setattr(Segmenter, "_batch_logits", lambda *_, **__: signal.raise_signal(number))
    before = content()
    with handling(signal.SIG_DFL, number):
        assert predict(f"input={scans}", "output=out").status == 128 + number
    assert content() == before


def test_under_nohup_a_closed_terminal_stops_nothing(predict, scans, monkeypatch):
    logits = Segmenter._batch_logits
    monkeypatch.setattr(Segmenter, "_batch_logits", lambda *a: signal.raise_signal(signal.SIGHUP) or logits(*a))
    with handling(signal.SIG_IGN, signal.SIGHUP):
        assert predict(f"input={scans}", "output=out").status == 0


def test_a_folder_of_arrays_is_one_scan(predict):
    positions, _, intensity = yard(0)
    Path("room").mkdir()
    np.save("room/coord.npy", positions)
    np.save("room/intensity.npy", intensity)
    assert (
        "over 8 test-time augmentations, which takes up to 8 times"
        in predict("input=room", "output=a.ply", "tta=turns").out
    )
    expected = Predictor("model", views=Views(4, True)).label_arrays(positions, intensity=intensity).codes
    assert np.array_equal(read_scan("a.ply").extras["predicted_label"], expected)


def test_a_terminal_gets_a_bar(predict, scans, monkeypatch):
    monkeypatch.setattr(
        "rich._console", Console(force_terminal=True, force_interactive=True, highlight=False, width=300)
    )
    result = predict(f"input={scans / 'val/c.las'}", "output=b.las", "memory_gb=0.0005", "margin_voxels=2")
    assert result.status == 0
    assert "2 tiles, with a halo of 2 voxels" in result.out
    assert re.search(r"Writing.*━.*%", result.out)


@pytest.fixture(scope="module")
def drives(tmp_path_factory):
    LAYOUTS["semantickitti"](root := tmp_path_factory.mktemp("drives"), frames=4)
    return root


def save_for_drives(kernel):
    architecture = TINY_UNET | ({"dimension": 4, "block_kernel": kernel} if kernel else {})
    options = {"window": kernel and Window(3), "classes": Classes.from_card("semantickitti"), "voxel_size": 1.0}
    save_model(untrained("height", "voxel_offset", architecture=architecture, **options), "model")


@pytest.mark.parametrize("kernel", [None, "hybrid", "causal"])
def test_a_sequence_gets_the_labels_that_evaluation_scored(mink, drives, kernel):
    save_for_drives(kernel)
    mink(
        "evaluate",
        "checkpoint=model",
        "data.name=semantickitti",
        f"data.root={drives}",
        "predictions=true",
        "output_dir=run",
    )
    result = mink("predict", "checkpoint=model", f"input={drives / 'dataset/sequences/08'}", "output=out")
    assert (result.status, result.err) == (0, "")
    assert content("out") == content("run/predictions/sequences/08")
    assert len(set(np.fromfile("out/predictions/000003.label", "<u4"))) > 1


def test_a_causal_model_is_streamed_over_each_sequence(mink, drives):
    save_for_drives("causal")
    assert mink("predict", "checkpoint=model", f"input={drives / 'dataset'}", "output=out").status == 0
    model = load_model("model")
    stream = StreamingPredictor(model)
    for scene in DATASETS.create({"name": "semantickitti", "root": str(drives)}).scenes("val"):
        expected = model.classes.decode(stream.push(scene.read(), scene.pose()).argmax(axis=1))
        assert np.array_equal(np.fromfile(f"out/sequences/08/predictions/{scene.name[3:]}.label", "<u4"), expected)


@pytest.mark.parametrize("kernel", ["hybrid", "causal"])
def test_a_sequence_with_a_bad_sweep_or_no_poses_and_a_lone_sweep(mink, drives, kernel):
    save_for_drives(kernel)
    shutil.copytree(drives / "dataset/sequences/08", "a")
    command = ("predict", "checkpoint=model", "input=a")
    mink(*command, "output=clean")
    Path("clean/predictions/000003.label").rename("last")
    assert "Wrote 1 file" in mink(*command, "output=clean").out
    assert Path("clean/predictions/000003.label").read_bytes() == Path("last").read_bytes()

    Path("a/velodyne/000001.bin").write_bytes(bytes(17))
    result = mink(*command, "output=out", "confidence=true")
    assert (result.status, "000001.bin: its 17 bytes" in result.err) == (1, True)
    assert sorted(content("out/predictions")) == [f"00000{frame}.bin.ply" for frame in (0, 2, 3)]

    Path("a/poses.txt").unlink()
    assert "a/poses.txt, which" in mink(*command, "output=none").err
    assert not Path("none").exists()
    result = mink("predict", "checkpoint=model", "input=a/velodyne/000000.bin", "output=one.label")
    assert "trained on 3 frames at a time, and a single file gives it one" in result.err
    assert 4 * Path("one.label").stat().st_size == Path("a/velodyne/000000.bin").stat().st_size


@pytest.mark.slow
def test_a_trained_model_on_real_tiles_whole_and_in_tiles(mink, shared):
    root = shared / "data/aerial"
    assert (
        mink("train", "experiment=aerial", f"data.root={root}", "trainer.max_steps=100", "output_dir=run").status == 0
    )
    mink("predict", "checkpoint=run/model.safetensors", f"input={root / 'val'}", "output=labelled")
    assert score_with_laspy(root / "val", "labelled", Classes.from_card("aerial").codes) == confusion_of("run")
    script = [sys.executable, ROOT / "scripts/large_scenes.py", "margins", "run/model.safetensors", root]
    script += ["--memory-gb", "0.36", "--widths", "full", "default"]
    report = subprocess.run(script, capture_output=True, text=True, check=True).stdout
    full, default = (list(map(float, row)) for row in re.findall(r"(\d+) tiles, ([\d.]+)%.* at most (\S+)", report))
    assert min(full[0], default[0]) >= 9
    assert full[2] < 1e-4
    assert default[1] >= 99.5
