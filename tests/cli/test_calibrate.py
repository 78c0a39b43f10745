"""`mink calibrate`, and the precision int8 that it allows. On the portable kernels, every CPU runs that."""

import pickle
from dataclasses import replace
from pathlib import Path

import laspy
import numpy as np
import pytest
import torch

from mink.data import Window, read_scan
from mink.engine.backends import get_backend
from mink.errors import InputError
from mink.inference import Predictor, StreamingPredictor, load_model, save_model, score_files
from mink.inference.precision import faster_precisions
from tests.runs import read_json
from tests.scans import write_folder
from tests.segmenters import ONE_LEVEL, TINY_PTV3, untrained

PORTABLE = "cpu:portable"
IN_INT8 = ["precision=int8", f"engine.backend={PORTABLE}"]


@pytest.fixture
def calibrate(mink):
    write_folder(Path("scans"))
    save_model(untrained("intensity", "voxel_offset"), "model")
    return lambda *others: mink("calibrate", "checkpoint=model", "input=scans/train", "output=c.safetensors", *others)


def test_the_copy_has_the_same_weights_and_nearly_the_same_logits_in_int8(calibrate):
    assert calibrate().status == 0
    assert sorted(path.name for path in Path().iterdir()) == ["c.safetensors", "model", "scans"]
    scan = read_scan("scans/train/b.laz")
    exact = Predictor("model").label(scan).logits
    assert np.array_equal(Predictor("c.safetensors").label(scan).logits, exact)
    predictor = Predictor("c.safetensors", precision="int8", backend=PORTABLE)
    logits = predictor.label(scan).logits
    assert 0 < np.abs(logits - exact).max() < 0.05 * np.abs(exact - exact.mean(axis=0)).max()
    assert np.array_equal(pickle.loads(pickle.dumps(predictor)).label(scan).logits, logits)


def test_the_ranges_of_a_folder_span_those_of_its_files(calibrate):
    files = sorted(Path("scans/train").iterdir())
    for number, source in enumerate([*files, "scans/train/*"]):
        assert calibrate(f"input={source}", f"output={number}.safetensors").status == 0
    *each, together = (load_model(f"{number}.safetensors").int8_ranges for number in range(len(files) + 1))
    assert each[0] != each[1]
    for name, (low, high) in together.items():
        assert low == np.min([own[name][0] for own in each], axis=0).tolist()
        assert high == np.max([own[name][1] for own in each], axis=0).tolist()


def test_evaluation_scores_what_prediction_writes(mink, calibrate):
    calibrate()
    data = ["data.root=scans", "output_dir=scored"]
    assert mink("evaluate", "checkpoint=c.safetensors", *IN_INT8, *data).status == 0
    assert mink("predict", "checkpoint=c.safetensors", *IN_INT8, "input=scans/val", "output=out").status == 0
    written = score_files("out", "scans/val", classes={"ground": 2, "vegetation": [5, 4], "building": 6})
    scored = read_json("scored/metrics.json")
    assert (scored["precision"], scored["miou"]) == ("int8", pytest.approx(written["pooled"]["miou"]))


def test_fine_tuning_drops_the_ranges(mink, calibrate):
    calibrate()
    data = ["data=folder", "data.root=scans", "data.classes={ground: 2, vegetation: [5, 4], building: 6}"]
    result = mink("train", "finetune.checkpoint=c.safetensors", *data, "trainer.max_steps=1", "output_dir=run")
    assert result.status == 0, result.err
    assert not load_model("run").int8_ranges


def test_auto_tries_int8_first_but_only_for_a_calibrated_model():
    cpu = torch.device("cpu")
    kernels = get_backend("cpu", cpu)
    has_vnni = kernels.multiplies_bytes and kernels.instruction_set == "avx512"
    assert "int8" not in (others := faster_precisions("cpu", cpu, False))
    assert faster_precisions("cpu", cpu, True) == ["int8"] * has_vnni + others
    assert faster_precisions(PORTABLE, cpu, True) == []


def test_int8_is_refused_where_it_cannot_run(calibrate):
    calibrate()
    with pytest.raises(InputError, match=r"not calibrated.*mink calibrate"):
        Predictor("model", precision="int8", backend=PORTABLE)
    with pytest.raises(InputError, match=r"VNNI.*reference.*precision=auto"):
        Predictor("c.safetensors", precision="int8", backend="reference")
    with pytest.raises(InputError, match="precision is 'int8'"):
        StreamingPredictor(load_model("c.safetensors"), precision="int8")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("input=nothing", "no input 'nothing'"),
        ("input=empty.las", "no points"),
        ("input=broken", "a.las"),
        ("output=model", "ends in .safetensors"),
        ("output=taken.safetensors", "overwrite=true"),
        ("checkpoint=ptv3", "could run in int8"),
        ("checkpoint=4d", "for 3D models"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(calibrate, setting, message):
    save_model(untrained("constant", architecture=TINY_PTV3), "ptv3")
    save_model(untrained("constant", architecture=ONE_LEVEL | {"dimension": 4}, window=Window(2)), "4d")
    laspy.create().write("empty.las")
    Path("broken").mkdir()
    for name in ("taken.safetensors", "broken/a.las"):
        Path(name).write_text("something else")
    before = sorted(Path().rglob("*"))
    result = calibrate(setting)
    assert (result.status, message in result.err) == (1, True), result.err
    assert sorted(Path().rglob("*")) == before


@pytest.mark.parametrize("damage", [[[0], [1]], [[0] * 8, [float("nan")] * 8], [[1] * 8, [2] * 8], [[0] * 8], "text"])
def test_damaged_ranges_are_refused(tmp_path, damage):
    model = untrained("constant")
    name = next(name for name, _ in model.network.named_modules() if name.endswith(".conv"))
    save_model(replace(model, int8_ranges={name: [[0] * 8, [1] * 8]}), tmp_path / "whole")
    assert load_model(tmp_path / "whole").int8_ranges == {name: [[0] * 8, [1] * 8]}
    save_model(replace(model, int8_ranges={name: damage}), tmp_path / "damaged")
    with pytest.raises(InputError, match="damaged description"):
        load_model(tmp_path / "damaged")


def test_the_bundled_model_keeps_its_labels_on_a_town_that_calibration_did_not_see(mink, shared):
    scans = shared / "data/aerial"
    assert mink("calibrate", "checkpoint=airborne", f"input={scans}/train", "output=c.safetensors").status == 0
    scan = read_scan(scans / "other/ign_870000_6618000_rgb.las")
    exact = Predictor("airborne", precision="float32").label(scan).labels
    found = Predictor("c.safetensors", precision="int8", backend=PORTABLE).label(scan).labels
    assert np.mean(found == exact) > 0.995
