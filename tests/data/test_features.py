import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import ndimage

from mink.data import FEATURES, Feature, FeatureExtractor, Preprocessing, Sample
from mink.data.features import GROUND_CELLS, THINNEST_PLANE
from mink.data.kernels import above_ground, local_shapes
from mink.data.summary import Summary
from mink.data.transforms import Rotate
from mink.errors import InputError
from tests.scans import SURVEY_ORIGIN

ALL = Preprocessing(0.5, tuple(map(Feature.named, ["above_ground", "local_shape", "estimated_normal"])))


def shapes_at(points):
    voxels, inverse = np.unique(np.floor(points).astype(np.int32), axis=0, return_inverse=True)
    return voxels, *local_shapes(points, voxels, inverse, np.ones(3), THINNEST_PLANE)


def ramp(slope):
    x, y = np.mgrid[0:20:0.25, 0:20:0.25].reshape(2, -1)
    return np.column_stack([x, y, slope * x])


@settings(max_examples=10)
@given(st.integers(0, 1000))
def test_the_ground_is_scipy_s_opening_of_the_lowest_points(seed):
    grid = np.random.default_rng(seed).uniform(-40, 40, (1500, 3))
    for side, found in zip(GROUND_CELLS, above_ground(grid, None, GROUND_CELLS).T, strict=True):
        cells = tuple((grid[:, :2] // side + 20).astype(int).T)
        lowest = np.full((40, 40), np.inf)
        np.minimum.at(lowest, cells, grid[:, 2])
        eroded = np.where(np.isinf(lowest), -np.inf, ndimage.minimum_filter(lowest, 3, mode="nearest"))
        assert np.array_equal(found, grid[:, 2] - ndimage.maximum_filter(eroded, 3, mode="nearest")[cells])


def test_a_roof_stands_on_the_wide_cells_ground_and_a_low_outlier_sinks_only_its_own_cell():
    x, y = np.mgrid[0:96, 0:96].reshape(2, -1) + 0.5
    roof = (np.abs(x - 48) < 12) & (np.abs(y - 48) < 12)
    grid = np.column_stack([x, y, 7.0 * roof])
    grid[0, 2] = -100
    heights, elsewhere = above_ground(grid, None, GROUND_CELLS), (x > 16) | (y > 16)
    assert np.array_equal(heights[elsewhere], (7.0 * roof[:, None] * (0, 0, 1))[elsewhere])


@settings(max_examples=10)
@given(st.integers(0, 1000), st.sampled_from([0, -3, 10**8]))
def test_shapes_are_lapack_s_principal_axes_of_the_points_in_27_voxels(seed, origin):
    points = np.random.default_rng(seed).uniform(0, (5, 4, 2), (150, 3)) + origin
    for voxel, spread, normal in zip(*shapes_at(points), strict=True):
        near = points[(np.abs(np.floor(points) - voxel) <= 1).all(axis=1)] - voxel
        variances, axes = np.linalg.eigh(np.cov(near.T, bias=True))
        assert_allclose(spread, np.sqrt(variances), atol=1e-6)
        assert_allclose(normal, axes[:, 0] * np.sign(axes[2, 0]), atol=1e-5)


@pytest.mark.parametrize("count", [1, 2, 9])
def test_a_point_or_a_line_has_no_normal(count):
    _, spreads, normals = shapes_at(np.linspace(0.3, 2, count)[:, None] * (1, 0.7, 0.2))
    assert not normals.any()
    assert_allclose(spreads[:, :2], 0, atol=1e-3)


@pytest.mark.parametrize("height", [None, 0.3])
def test_estimated_normals_follow_the_augmentation_whatever_the_voxels_shape(height):
    batch = replace(ALL, voxel_height=height)(
        sample := Sample(ramp(0.75) + SURVEY_ORIGIN), [Rotate()], np.random.default_rng(0)
    )
    turned = Rotate()(replace(sample, normals=np.tile([-0.6, 0, 0.8], (len(sample), 1))), np.random.default_rng(0))
    assert abs(turned.normals[0, 0] + 0.6) > 0.1
    assert_allclose(batch.features[:, 6:], turned.normals[batch.index], atol=1e-4)


def test_frames_do_not_see_each_other():
    points = np.vstack([ramp(0), ramp(0.1)])
    both = ALL(Sample(points, frames=np.repeat(np.int32([0, 1]), len(points) // 2)))
    assert torch.equal(both.features, torch.cat([ALL(Sample(ramp(slope))).features for slope in (0, 0.1)]))


def test_an_empty_sample_has_no_rows():
    assert replace(ALL, average_points=True)(Sample(np.empty((0, 3)))).features.shape == (0, 9)


def stored_and_loaded(preprocessing):
    return Preprocessing.from_dict(json.loads(json.dumps(preprocessing.as_dict())))


@pytest.mark.parametrize(("average", "expected"), [(False, [[0, 10], [4, 70]]), (True, [[1, 25], [4, 70]])])
def test_a_field_of_several_channels_is_an_input(average, expected):
    sample = Sample([[0, 0, 0], [0.1, 0, 0], [5, 0, 0]], extras={"x": np.float32([[0, 10], [2, 40], [4, 70]])})
    plain = Preprocessing(1.0, (Feature.named("x"),), average_points=average)
    assert plain(sample).features.tolist() == expected
    fitted = stored_and_loaded(plain.fitted([Summary.of(sample)]))
    assert fitted.channels == 2
    assert_allclose(fitted(sample).features, (np.array(expected) - (2, 40)) / sample.extras["x"].std(axis=0), rtol=1e-6)
    with pytest.raises(InputError, match="'x' has 3 channels, and the model takes 2"):
        fitted(replace(sample, extras={"x": np.eye(3)}))


def test_a_model_that_knows_a_field_by_an_older_spelling_finds_it():
    sample = Sample(np.eye(3), extras={"return_number": np.array([1, 2, 3])})
    assert Preprocessing(0.5, (Feature("ReturnNumber", 0, 1),))(sample).features[:, 0].tolist() == [1, 2, 3]


def test_registered_features_come_before_and_after_the_augmentation_and_need_their_plugin(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(FEATURES, "_factories", dict(FEATURES._factories))

        @FEATURES.register("weighted_x")
        class WeightedX(FeatureExtractor):
            fields, mean, std = ("weight",), 1.0, 2.0

            def of_points(self, sample, grid_positions):
                return sample.extras["weight"] * sample.positions[:, 0]

        @FEATURES.register("place")
        class Place(FeatureExtractor):
            channels, reach = 3, 5

            def of_voxels(self, voxelization):
                return voxelization.voxels

        preprocessing = Preprocessing(0.1, (Feature.named("weighted_x"), Feature.named("place")))
        sample = Sample(np.diag([3.0, 2, 1]), extras={"weight": np.full(3, 5), "unused": np.zeros(3)})
        batch = stored_and_loaded(preprocessing)(sample, [Rotate()], np.random.default_rng(0))
        assert batch.features[:, 0].tolist() == [7, -0.5, -0.5]
        assert torch.equal(batch.features[:, 1:].int(), batch.coordinates[:, 1:])
        assert (preprocessing.channels, preprocessing.reach) == (4, 5)
    with pytest.raises(InputError, match=r"no feature 'weighted_x'.*plugins="):
        stored_and_loaded(preprocessing)


def test_a_file_with_no_intensity_is_not_offered_the_relative_one():
    with pytest.raises(InputError, match="has no 'intensity'") as raised:
        Preprocessing(0.5, (Feature.named("relative_intensity"),))(Sample(np.eye(3)))
    assert "relative_intensity" not in str(raised.value)
