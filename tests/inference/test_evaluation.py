import tracemalloc
from dataclasses import replace
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from mink import IGNORE_LABEL, Kernel
from mink.data import Classes, Feature, Preprocessing, Sample, Scene, Window
from mink.data.cache import Cache
from mink.data.split import Split
from mink.errors import InputError, MinkWarning
from mink.inference import Predictor, Segmenter, Views
from mink.inference.evaluation import Evaluation
from mink.nn import Conv, Linear
from tests.scans import Listed
from tests.segmenters import ONE_LEVEL, FunctionalConvs, hills, untrained

CLASSES = Classes.parse({"low": [5, 50], "high": 7})


def threshold(window=None):
    """Says `high` where the field `vote` is positive."""
    network = Linear(1, 2, bias=False)
    network.weight.data = torch.tensor([[-1.0], [1.0]])
    return Segmenter(network, {}, CLASSES, Preprocessing(1.0, (Feature("vote", 0, 1),), window), {})


def scenes(model, samples):
    """One sequence, from a sensor that goes 10 along x with each frame."""

    def pose(frame):
        return np.eye(4) + 10 * frame * np.outer((1, 0, 0, 0), (0, 0, 0, 1))

    listed = [Scene(f"s/{n}", partial(samples.__getitem__, n), (), "s", partial(pose, n)) for n in range(len(samples))]
    return Split(Listed(listed), "val", CLASSES, model.preprocessing)


def frame(xs, votes, codes=None, **arrays):
    labels = None if codes is None else np.array(codes)
    return Sample([[x, 0, 0] for x in xs], labels=labels, extras={"vote": np.array(votes, dtype=float)}, **arrays)


def test_temporal_averaging_takes_the_mean_logits_of_the_frames_that_have_a_voxel():
    # The point at 30 in the world is in all three frames, and each frame has one of its own.
    frames = [frame([30, 0], [1, 1], [5, 7]), frame([20, 0], [-9, 1], [5, 7]), frame([10, 0], [1, -1], [5, 5])]
    model = threshold()
    assert Evaluation()(model, scenes(model, frames)).confusion.tolist() == [[2, 2], [0, 2]]
    assert Evaluation(average=Window(3))(model, scenes(model, frames)).confusion.tolist() == [[4, 0], [0, 2]]


@pytest.mark.parametrize("looks_ahead", [False, True])
@pytest.mark.parametrize("window", [None, Window(1), Window(3), Window(2, 3), Window(7)])
def test_each_point_is_scored_once_however_frames_and_processes_share_the_work(window, looks_ahead):
    frames = [frame(range(n + 1), [1] * (n + 1), [7] * n + [5], scored=np.arange(n + 1) != 1) for n in range(7)]
    model = threshold(window)
    if window and looks_ahead:
        model = replace(model, network=Conv(1, 2, Kernel([(0, 0, 0, 0), (0, 0, 0, 1)])))
        model.network.weight.data = torch.tensor([[[-1.0, 1.0]], [[0, 0]]])
    split = scenes(model, frames)
    expected = [[0, 6], [0, sum(range(7)) - 5]]
    labels = []
    tally = Evaluation(views=Views(2)).tally(
        model, split, on_batch=lambda _, batch: labels.extend(batch.labels.tolist())
    )
    assert tally.confusion.tolist() == expected
    assert [labels.count(0), labels.count(1)] == np.sum(expected, axis=1).tolist()
    assert tally.protocol["name"] == ("scenes" if window is None else "windows" if looks_ahead else "streaming")
    first, second = (Evaluation().tally(model, split, slice(rank, None, 2)) for rank in (0, 1))
    assert (first + second).scores(split).confusion.tolist() == expected


def test_an_unlabelled_split_has_no_score_and_a_prediction_for_every_point_of_the_file(tmp_path):
    model = threshold()
    with pytest.warns(MinkWarning, match="left out 1 of 3"):
        assert Evaluation(predictions=tmp_path)(model, scenes(model, [frame([0, 2, 4], [1, np.nan, -1])])) is None
    assert (tmp_path / "s/0.txt").read_text() == "7\n5\n5\n"


def test_scenes_without_labels_among_others_are_counted_in_a_warning():
    model = threshold()
    with pytest.warns(MinkWarning, match="1 of the 2 scenes have no labels"):
        assert Evaluation()(model, scenes(model, [frame([0], [1]), frame([0], [1], [7])])).accuracy == 100


def test_each_view_of_a_stream_keeps_its_frames_aligned():
    """The network gives the vote that the frame before had in the same voxel, and the sensor turns as it goes."""
    network = Conv(1, 2, Kernel([(0, 0, 0, -1)]))
    network.weight.data = torch.tensor([[[-1.0, 1.0]]])
    model = replace(threshold(Window(2)), network=network)
    world, turn = np.array([[3.3, 1.4, 0.5], [7.6, -2.7, 0.5]]), Rotation.from_euler("z", 0.7).as_matrix()
    pose = np.block([[turn, np.array([[5.0], [2], [0]])], [np.zeros(3), 1]])
    frames = [
        Sample(world, extras={"vote": np.array([1.0, -1])}),
        Sample((world - (5, 2, 0)) @ turn, extras={"vote": np.zeros(2)}),
    ]
    listed = [
        Scene(str(n), partial(frames.__getitem__, n), (), "s", [partial(np.eye, 4), pose.copy][n]) for n in (0, 1)
    ]
    split = Split(Listed(listed), "val", CLASSES, model.preprocessing)
    *_, last = Evaluation(views=Views(3, True, (0.9, 1.2))).logits(model, split)
    ((_, logits),) = last.parts
    np.testing.assert_allclose(np.exp(logits[:, 1]), 1 / (1 + np.exp([-2, 2])), rtol=1e-5)


def test_a_stream_that_is_shorter_than_a_training_window_gets_no_warning(recwarn):
    model = replace(threshold(Window(5, 2)), network=Conv(1, 2, Kernel([(0, 0, 0, 0), (0, 0, 0, -1)])))
    assert len(list(Evaluation().logits(model, scenes(model, [frame([0], [1])] * 3)))) == 3
    assert not recwarn


def test_a_4d_network_is_not_averaged():
    model = threshold(Window(2))
    with pytest.raises(InputError, match="for 3D networks"):
        Evaluation(average=Window(2))(model, scenes(model, [frame([0], [1])]))


@pytest.mark.parametrize(
    ("architecture", "features", "reason"),
    [({"crf": {"guide": "intensity"}}, ["intensity"], "is a CRF"), ({}, ["position"], "feature 'position'")],
)
def test_a_causal_model_that_cannot_be_streamed_says_why(architecture, features, reason):
    causal = ONE_LEVEL | {"dimension": 4, "block_kernel": "causal"}
    model = untrained(*features, architecture=causal | architecture, window=Window(3))
    with pytest.warns(MinkWarning, match=f"run on windows of 3 frames, and not streamed: .*{reason}"):
        protocol = Evaluation().protocol(model)
    assert (protocol["name"], protocol["frames"], reason in protocol["not_streamed_because"]) == ("windows", 3, True)


@pytest.mark.parametrize("functional", [False, True])
def test_windows_are_no_surprise_for_a_model_that_looks_ahead(functional, recwarn):
    model = untrained(
        "intensity", architecture=ONE_LEVEL | {"dimension": 4, "block_kernel": "hybrid"}, window=Window(3)
    )
    if functional:
        model = replace(model, network=FunctionalConvs(Kernel.hybrid(3, dimension=4)))
    assert Evaluation().protocol(model)["name"] == "windows"
    assert not recwarn


def test_predictions_that_saw_later_frames_get_a_warning(tmp_path):
    model = threshold()
    with pytest.warns(MinkWarning, match="saw later frames"):
        Evaluation(average=Window(2), predictions=tmp_path)(model, scenes(model, [frame([0], [1])] * 2))


def labelled_hills(model, side, points, cache=None, *, void=()):
    """A split of one scene, of which the reader left out a point, with a target and with no input at `void`."""
    rng, scene = np.random.default_rng(0), hills(side, points + 1)
    extras = {"intensity": scene.extras["intensity"].astype(float), "number": np.arange(points + 1)}
    scene = replace(scene, labels=rng.choice([2, 4, 6], points + 1), scored=rng.random(points + 1) < 0.9, extras=extras)
    scene = scene.select(np.delete(np.arange(points + 1), 7))
    scene.extras["intensity"][list(void)] = np.nan
    listed = Scene("hills", lambda: scene)
    if cache is not None:
        cache.store(listed)
    return scene, Split(Listed([listed]), "val", model.classes, model.preprocessing, cache, targets=["number"])


@pytest.mark.parametrize(("views", "cached"), [(Views(), False), (Views(), True), (Views(2, scales=(1.1, 1)), True)])
def test_tiles_give_the_whole_scene_s_score_predictions_batches_and_preview(tmp_path, tmp_path_factory, views, cached):
    model = replace(untrained("intensity"), network=FunctionalConvs())
    cache = Cache(tmp_path_factory.mktemp("cache")) if cached else None
    scene, split = labelled_hills(model, 30, 4000, cache, void=[1500])

    def run(name, memory_gb):
        seen = []

        def keep(outputs, batch):
            rows = batch.labels != IGNORE_LABEL
            found = outputs["logits"].features.argmax(dim=1)
            seen.append(torch.stack([batch.targets["number"], batch.labels, found], dim=1)[rows].tolist())

        evaluation = Evaluation("auto", None, tmp_path / name, True, views, memory_gb, scratch=tmp_path / "tiles")
        with pytest.warns(MinkWarning, match="left out 1 of 4,000"):
            return evaluation.tally(model, split, on_batch=keep, preview_points=len(scene)), seen

    (whole, in_one), (tiled, in_tiles) = run("whole", None), run("tiled", 0.001)
    assert whole.protocol == {"name": "scenes", "tiled_scenes": 0}
    assert (tiled + whole + tiled).protocol == {"name": "scenes", "tiled_scenes": 2, "halo_voxels": 3}
    assert len(in_one) == 1 < len(in_tiles)
    assert sorted(voxel for tile in in_tiles for voxel in tile) == sorted(in_one[0])
    assert np.array_equal(tiled.confusion, whole.confusion)
    assert whole.confusion.sum() == np.delete(scene.scored, 1500).sum()
    lines = (tmp_path / "tiled/hills.txt").read_text().split()
    assert (len(lines), lines) == (4001, (tmp_path / "whole/hills.txt").read_text().split())
    usable = np.isfinite(tiled.preview[0].extras["intensity"])
    assert np.array_equal(tiled.preview[0].positions[usable], np.delete(scene.positions, 1500, axis=0))
    assert np.array_equal(tiled.preview[1][usable], whole.preview[1])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["tiled", "whole"]


def test_tiles_are_those_of_predict_and_a_budget_that_is_too_small_still_gives_a_score(tmp_path):
    model = untrained("intensity", "voxel_offset", architecture=ONE_LEVEL)
    scene, split = labelled_hills(model, 30, 4000, Cache(tmp_path))
    results = Evaluation(memory_gb=0.001, margin_voxels=1).logits(model, split)
    logits = np.concatenate([logits for result in results for _, logits in result.parts])
    assert np.array_equal(logits, Predictor(model, memory_gb=0.001, margin_voxels=1).label(scene).logits)
    assert not np.allclose(logits, model.logits(scene), atol=1e-4)
    _, split = labelled_hills(model, 10, 400)
    with pytest.warns(MinkWarning, match="even the smallest tile needs about .* Going on"):
        assert Evaluation(memory_gb=1e-5)(model, split).miou == Evaluation()(model, split).miou


def test_a_window_that_does_not_fit_is_tiled():
    model = untrained("intensity", architecture=ONE_LEVEL | {"dimension": 4}, window=Window(2))
    frames = [replace(hills(30, 2000, seed), labels=np.arange(2000) % 5 + 2) for seed in range(3)]
    listed = [Scene(str(n), partial(frames.__getitem__, n), (), "s") for n in range(3)]
    split = Split(Listed(listed), "val", model.classes, model.preprocessing)
    whole, tiled = (Evaluation(memory_gb=memory_gb).tally(model, split) for memory_gb in (2, 0.002))
    assert (whole.protocol["tiled_scenes"], tiled.protocol["tiled_scenes"]) == (0, 3)
    assert np.array_equal(tiled.confusion, whole.confusion)


def test_a_cached_scene_is_scored_within_the_budget(tmp_path):
    """tracemalloc sees NumPy's arrays. `scripts/measure_loader.py tiles` measures the whole process."""
    model = replace(untrained("intensity"), network=Linear(1, 3))
    scene, split = labelled_hills(model, 100, 300_000, Cache(tmp_path))
    peaks = {}
    for memory_gb in (0.02, None):
        tracemalloc.start()
        tally = Evaluation(memory_gb=memory_gb).tally(model, split, preview_points=100)
        peaks[memory_gb] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert (tally.confusion.sum(), len(tally.preview[0])) == (scene.scored.sum(), 100)
    assert peaks[0.02] < 20e6 < peaks[None]


@pytest.mark.parametrize(("memory_gb", "tiled_scenes"), [(2, 0), (0.0005, 1)])
def test_a_scene_that_can_only_be_read_whole_is_read_once(memory_gb, tiled_scenes):
    model, read = untrained("intensity", architecture=ONE_LEVEL), Mock(return_value=hills(24, 1500))
    split = Split(Listed([Scene("hills", read)]), "val", model.classes, model.preprocessing)
    assert Evaluation(memory_gb=memory_gb).tally(model, split).protocol["tiled_scenes"] == tiled_scenes
    assert read.call_count == 1
