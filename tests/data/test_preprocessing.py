from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from mink import IGNORE_LABEL
from mink.data import Feature, Preprocessing, Sample, collate
from mink.data.summary import Summary
from mink.data.transforms import DropVoxels
from mink.errors import InputError, MinkWarning
from tests.scans import SURVEY_ORIGIN, yard


def preprocessing(*names, voxel_size=1.0):
    return Preprocessing(voxel_size, tuple(map(Feature.named, names or ["constant"])))


def test_a_small_scene_by_hand():
    sample = Sample(
        [[10.0, 0, 0], [12.25, 0, 0.5], [10.5, 0, 0], [12.75, 0, 0]],
        labels=np.array([1, 0, 1, 2]),
        colors=np.array([[255, 0, 127.5]] * 4, dtype=np.float32),
        extras={"return_number": np.array([1, 2, 3, 4], dtype=np.uint8)},
    )
    batch = preprocessing("constant", "RGB", "ReturnNumber", "voxel_offset")(sample)
    assert batch.coordinates.tolist() == [[0, 0, 0, 0], [0, 2, 0, 0]]
    assert (batch.labels.tolist(), batch.point_labels.tolist()) == ([1, IGNORE_LABEL], [1, 0, 1, 2])
    assert (batch.index.tolist(), batch.inverse.tolist()) == ([0, 1], [0, 1, 0, 1])
    expected = [[1, 0.5, -0.5, 0, 1, -0.5, -0.5, -0.5], [1, 0.5, -0.5, 0, 2, -0.25, -0.5, 0]]
    assert_close(batch.features, torch.tensor(expected), atol=1e-3, rtol=0)


@pytest.mark.parametrize("voxel_size", [0.02, 0.1, 0.5])
def test_survey_coordinates_give_the_voxels_of_exact_arithmetic(voxel_size):
    positions = yard(0)[0]
    centimetres = np.rint(100 * positions).astype(int)
    batch = preprocessing(voxel_size=voxel_size)(Sample(positions + SURVEY_ORIGIN))
    expected = (centimetres - centimetres.min(axis=0)) // round(100 * voxel_size)
    assert batch.coordinates[batch.inverse, 1:].tolist() == expected.tolist()


def test_flat_voxels_with_the_means_of_their_points_by_hand():
    sample = Sample(
        [[0.0, 0, 0], [0.5, 0.2, 0.3], [0.5, 0.4, 0.1]],
        colors=np.array([[255, 0, 0], [0, 0, 0], [255, 255, 0]], dtype=np.float32),
        extras={"intensity": np.array([200, 7, 250], dtype=np.uint8)},
    )
    cubes = preprocessing("color", "intensity", "voxel_offset", "point_count")
    flat = replace(cubes, voxel_height=0.25, average_points=True)
    batch = Preprocessing.from_dict(flat.as_dict())(sample)
    assert batch.coordinates.tolist() == [[0, 0, 0, 0], [0, 0, 0, 1]]
    expected = [[0.5, 0, -0.5, 225, -0.25, -0.3, -0.3, -0.0098], [-0.5, -0.5, -0.5, 7, 0, -0.3, -0.3, -1]]
    assert_close(batch.features, torch.tensor(expected), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("key", "value"), [("voxel_height", 0), ("voxel_height", "thin"), ("average_points", "no")])
def test_a_bad_kind_of_voxel_is_refused(key, value):
    with pytest.raises(InputError, match=f"data.{key} is"):
        replace(preprocessing(), **{key: value})


def test_frames_become_a_fourth_axis():
    batch = preprocessing()(Sample(np.zeros((3, 3)), frames=np.array([0, 2, 0])))
    assert batch.coordinates.tolist() == [[0, 0, 0, 0, 0], [0, 0, 0, 0, 2]]


def test_fields_are_standardised_over_all_scenes():
    values = [1e9 + np.array([1.0, 2, 3]), 1e9 + np.array([10.0])]
    scenes = [Sample(np.zeros((len(v), 3)), extras={"time": v, "flat": np.full(len(v), 0.1)}) for v in values]
    constant, time, flat = preprocessing("constant", "time", "flat").fitted([*map(Summary.of, scenes)]).features
    assert (constant.mean, constant.std, flat.std) == (0, 1, 1)
    assert (time.mean - 1e9, time.std) == pytest.approx((4, np.std([1, 2, 3, 10])))


def test_points_with_a_non_finite_feature_are_left_out_and_counted():
    sample = Sample(
        np.eye(3), extras={"used": np.array([1, np.nan, np.inf]), "unused": np.full(3, np.nan)}, name="tile"
    )
    with pytest.warns(MinkWarning, match="tile: left out 2 of 3 points"):
        assert preprocessing("used").usable(sample).index.tolist() == [0]


def test_a_missing_feature_is_named_with_its_file():
    with pytest.raises(InputError, match=r"tile has no 'intensty'.*Did you mean 'intensity'"):
        preprocessing("intensty")(Sample(np.eye(3), extras={"intensity": np.ones(3)}, name="tile"))


def test_collation_offsets_the_maps_and_keeps_empty_items():
    scenes = [Sample(yard(0)[0]), Sample(np.zeros((0, 3))), Sample(yard(1, 700)[0]), Sample(np.zeros((0, 3)))]
    rng = np.random.default_rng(0)
    items = [preprocessing()(scene, [DropVoxels(probability=1)], rng) for scene in scenes]
    batch = collate([collate(items[:2]), collate(items[2:])])
    assert batch.tensor().coordinates.batch_size == 4
    assert torch.equal(batch.inverse[batch.index], torch.arange(len(batch.index)))
    kept = batch.inverse >= 0
    assert torch.equal(kept, torch.cat([item.inverse >= 0 for item in items]))
    assert 0.7 < kept.float().mean() < 0.9
    expected = [[number, *(p - s.positions.min(0) + 1e-6) // 1] for number, s in enumerate(scenes) for p in s.positions]
    assert torch.equal(batch.coordinates[batch.inverse[kept]], torch.tensor(expected).int()[kept])
