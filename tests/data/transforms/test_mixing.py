import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import pdist

from mink.data import Classes, Sample
from mink.data.transforms.mixing import MIXES, LaserMix, Mix3D, PolarMix
from mink.errors import InputError


def sweep(label, positions):
    return Sample(positions, labels=np.full(len(positions), label), extras={"row": np.arange(len(positions))})


def points(seed, count=500):
    return np.random.default_rng(seed).normal(0, (10, 10, 3), (count, 3))


@given(st.sampled_from([LaserMix(), PolarMix()]), st.integers(0, 1000))
def test_each_direction_comes_from_exactly_one_sweep(mix, seed):
    rays = points(seed)
    mixed = mix.apply(sweep(0, rays), sweep(1, 2 * rays), np.random.default_rng(seed))
    assert sorted(mixed.extras["row"]) == list(range(len(rays)))
    assert np.array_equal(mixed.positions, rays[mixed.extras["row"]] * (1 + mixed.labels[:, None]))
    assert set(mixed.labels) == {0, 1}


def test_laser_mix_changes_sweep_at_equal_steps_of_elevation():
    degrees = np.arange(-29.5, 10)
    rays = np.column_stack([np.ones(40), np.zeros(40), np.tan(np.radians(degrees))])
    mixed = LaserMix(fewest_bands=4, most_bands=4).apply(sweep(0, rays), sweep(1, rays), np.random.default_rng(0))
    labels = mixed.labels[mixed.extras["row"].argsort()]
    assert degrees[1:][np.diff(labels) != 0].tolist() == [-17.5, -10.5, -3.5]


def test_mix3d_overlays_survey_tiles_that_lie_far_apart_and_keeps_both_rigid():
    first, second = points(0) + np.array([5e5, 6e6, 90]), points(1, 300)
    mixed = Mix3D().apply(sweep(0, first), sweep(1, second), np.random.default_rng(0))
    kept, moved = (mixed.positions[mixed.labels == label] for label in (0, 1))
    assert np.array_equal(kept, first)
    np.testing.assert_allclose(moved.mean(axis=0), first.mean(axis=0), rtol=0, atol=1e-6)
    np.testing.assert_allclose(pdist(moved), pdist(second), atol=1e-6)


@pytest.mark.parametrize("spec", [{"name": "laser_mix", "lowest": -25}, {"name": "polar_mix", "angle": 180}])
def test_degrees_are_refused(spec):
    with pytest.raises(InputError, match=list(spec)[1]):
        MIXES.create(spec)


def test_polar_mix_pastes_the_named_classes_turned_about_the_sensor():
    mix = PolarMix(angle=0, paste=["car"], copies=4).for_classes(Classes.parse(["road", "wall", "car"]))
    second = Sample([[3.0, 4, -1], [9, 9, 9]], labels=np.array([2, 1]), extras={"row": np.arange(2)})
    mixed = mix.apply(sweep(0, points(0)), second, np.random.default_rng(0))
    assert np.bincount(mixed.labels).tolist() == [500, 0, 4]
    x, y, z = mixed.positions[500:].T
    turns = (x + 1j * y) / (3 + 4j)
    np.testing.assert_allclose([abs(turns), z], [[1] * 4, [-1] * 4])
    assert (np.angle(turns) // (np.pi / 2) % 4).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(("paste", "message"), [(["cars"], "Did you mean 'car'"), ("car", "Give a list")])
def test_what_is_no_list_of_classes_is_not_pasted(paste, message):
    with pytest.raises(InputError, match=message):
        PolarMix(paste=paste).for_classes(Classes.parse(["road", "car"]))
