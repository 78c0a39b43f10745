import itertools
import tracemalloc
from dataclasses import replace

import laspy
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mink import Kernel, SparseTensor, nn
from mink.data import Window, read_scan
from mink.errors import InputError, MinkWarning
from mink.experiment.process_state import preserved_process_state
from mink.inference import Predictor, Views
from mink.inference.tiling.plan import DensityEstimate, TilePlan
from mink.inference.tiling.receptive_field import NetworkProbe
from mink.models import Traits, traits_of
from tests.scans import SURVEY_ORIGIN, write_las
from tests.segmenters import ONE_LEVEL, TINY_UNET, FunctionalConvs, hills, untrained

RESNET = {"name": "resnet", "channels": [8], "depths": [1], "stem_channels": 8, "stem_kernel_size": 3}
WITH_CRF = ONE_LEVEL | {"crf": {"guide": "intensity", "chroma_sigma": 3000, "spatial_sigma": 2, "iterations": 2}}


class Counted:
    """A predictor's `progress`, which counts the tiles."""

    tiles = 0

    def __call__(self, stage, done, total):
        assert 0 <= done <= total
        self.tiles += stage.startswith("Labelling")


@pytest.mark.parametrize(
    ("architecture", "features", "halo"),
    [
        (TINY_UNET, ["constant", "intensity", "voxel_offset"], 24),
        (ONE_LEVEL, ["position", "height", "normal"], 8),
        (ONE_LEVEL, ["estimated_normal", "local_shape"], 8),
        (RESNET, ["intensity"], 8),
        (WITH_CRF, ["intensity"], 14),
    ],
)
def test_with_the_full_halo_tiles_give_the_whole_scene_s_logits(architecture, features, halo):
    model = untrained(*features, architecture=architecture)
    assert Predictor(model, margin_voxels="full").tiling.halo == halo
    side = 4.1 * (2 * halo + 1)
    scene = hills(side / 2, int(side**2))
    expected, memory = model.logits(scene), 1.5e-7 * len(scene)
    found = Predictor(model, memory_gb=memory, margin_voxels="full", progress=(counted := Counted())).label(scene)
    assert counted.tiles >= 9
    np.testing.assert_allclose(found.logits, expected, rtol=1e-5, atol=1e-5)
    assert np.abs(Predictor(model, memory_gb=memory, margin_voxels=1).label(scene).logits - expected).max() > 1e-3


@pytest.mark.parametrize(
    "architecture", [TINY_UNET, ONE_LEVEL | {"stem_kernel_size": 5, "block": "bottleneck"}, RESNET]
)
def test_the_probed_receptive_field_is_as_far_as_gradients_cross_a_cut(architecture):
    model = untrained("constant", architecture=architecture | {"stem_channels": 16})
    for weight in model.network.parameters():
        weight.data.abs_()
    places = torch.arange(-64, 64)
    rows = torch.nn.functional.pad(places[:, None], (1, 2)).int()
    features = torch.ones(len(rows), 1, requires_grad=True)
    logits = model.network(SparseTensor(features, rows)).features
    furthest = 0
    for own in (places < 0, places >= 0):
        (gradient,) = torch.autograd.grad(logits[own].sum(), features, retain_graph=True)
        furthest = max(furthest, int((gradient[~own] != 0).sum()))
    probe, declared = NetworkProbe(model), traits_of(model.network)
    probed, is_certain = probe.traits()
    assert (is_certain, probed.stride, probed.is_global) == (True, declared.stride, False)
    assert furthest <= probed.receptive_field <= furthest + probed.stride
    assert 0.8 < probe.bytes_per_voxel() / declared.bytes_per_voxel < 1.5


class FunctionalPools(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(1, 3)

    def forward(self, input):
        cell, cube = Kernel.cell(3, dimension=3), Kernel.cube(3, dimension=3)
        coarse = nn.functional.pool(self.linear(input), cell, "mean", stride=3)
        coarse = nn.functional.pool(coarse, cube, "max")
        return nn.functional.pool_transpose(coarse, cell, stride=3, target=input.coordinates)


class Attention(torch.nn.Module):
    """Among the voxels for whose coordinates `[N, 3]` the function `attends` gives True in `[N, N]`."""

    def __init__(self, attends):
        super().__init__()
        self.linear, self.attends = torch.nn.Linear(1, 3), attends

    def forward(self, input):
        values, mask = self.linear(input.features)[None], self.attends(input.coordinates.rows[:, 1:].double())
        mixed = torch.nn.functional.scaled_dot_product_attention(values, values, values, mask)
        return SparseTensor(mixed[0], input.coordinates)


def in_windows(voxels):
    return torch.cdist(voxels // 6, voxels // 6, p=1) == 0


def nearest(voxels):
    distances = torch.cdist(voxels, voxels, p=1)
    return distances <= distances.kthvalue(3, keepdim=True).values


def assert_tiles_are_exact(network, **options):
    model, scene = replace(untrained("intensity"), network=network), hills(24, 1500)
    predictor = Predictor(model, progress=(counted := Counted()), **{"memory_gb": 0.0006} | options)
    np.testing.assert_allclose(predictor.label(scene).logits, model.logits(scene), rtol=1e-4, atol=1e-4)
    assert counted.tiles > 1
    return predictor.tiling


@pytest.mark.parametrize(
    ("network", "stride", "halo"),
    [
        (FunctionalConvs, 1, 3),
        (FunctionalPools, 3, 3),
        (lambda: FunctionalConvs(Kernel([(0, 0, 0), (2, 2, 0)])), 1, 6),
    ],
    ids=["F.conv", "F.pool", "a kernel that no line of voxels feels"],
)
def test_a_network_of_functions_gets_its_halo(network, stride, halo):
    tiling = assert_tiles_are_exact(network(), memory_gb=0.0004)
    assert (tiling.traits.stride, tiling.halo) == (stride, halo)


def test_window_attention_gets_a_measured_halo_and_a_warning():
    with pytest.warns(MinkWarning, match=r"could only be estimated, at \d+ voxels.*traits\(\)"):
        tiling = assert_tiles_are_exact(Attention(in_windows), memory_gb=0.008, margin_voxels="full")
    # In a window of 6, a voxel reads those up to 5 away.
    assert 5 <= tiling.halo <= 2 * 5


@pytest.mark.parametrize("attends", [nearest, lambda voxels: None], ids=["nearest neighbours", "all voxels"])
def test_attention_with_no_limit_of_distance_is_global(attends):
    assert NetworkProbe(replace(untrained("intensity"), network=Attention(attends))).traits()[0].is_global


class ByIndex(torch.nn.Module):
    """Its input is an index, which the probe's random features are not."""

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(8, 3)

    def forward(self, input):
        return SparseTensor(self.table((input.features[:, 0] + 2).floor().long()), input.coordinates)


def test_a_network_that_fails_on_the_probe_is_run_whole():
    model, scene = replace(untrained("intensity"), network=ByIndex()), hills(24, 1500)
    assert np.array_equal(Predictor(model).label(scene).logits, model.logits(scene))
    with pytest.warns(MinkWarning, match=r"cannot be probed.*IndexError.*run whole.*traits\(\)"):
        assert np.array_equal(Predictor(model, memory_gb=0.001).label(scene).logits, model.logits(scene))


def test_the_probe_ignores_torch_s_default_device():
    probe = NetworkProbe(replace(untrained("intensity"), network=FunctionalConvs()))
    with torch.device("meta"):
        assert probe.traits() == (Traits(receptive_field=3), True)


def test_declared_traits_are_taken_with_no_probe(monkeypatch):
    class Declared(Attention):
        def traits(self):
            return Traits(stride=6, receptive_field=0, bytes_per_voxel=500)

    monkeypatch.delattr(NetworkProbe, "_logits")
    assert assert_tiles_are_exact(Declared(in_windows)).halo == 0


def test_the_memory_of_a_network_of_functions_grows_with_its_width():
    narrow, wide = (replace(untrained("intensity"), network=FunctionalConvs(width=width)) for width in (8, 256))
    # At the least, a layer's input and output are held at once, in float32.
    assert NetworkProbe(narrow).bytes_per_voxel() < 2 * 256 * 4 < NetworkProbe(wide).bytes_per_voxel()


def test_every_halo_but_a_given_one_covers_the_ground_that_an_input_reads():
    model, scene = untrained("above_ground", architecture=ONE_LEVEL), hills(150, 12_000)
    x, y = ((scene.positions - SURVEY_ORIGIN)[:, :2] // 8).astype(int).T
    scene.positions[:, 2] += np.random.default_rng(0).uniform(0, 9, (19, 19))[x, y]
    # A network that sees one voxel is wrong only where its input is.
    pointwise = replace(model, network=nn.Linear(3, 3))
    for own, margin, exact in [(model, "full", True), (pointwise, None, True), (pointwise, 12, False)]:
        found = Predictor(own, memory_gb=0.003, margin_voxels=margin, progress=(counted := Counted())).label(scene)
        assert counted.tiles > 1
        assert np.allclose(found.logits, own.logits(scene), atol=1e-5) == exact


def test_a_scene_that_fits_is_run_whole_whatever_the_halo():
    model, scene = untrained("intensity"), hills(20, 3000)
    assert np.array_equal(Predictor(model, margin_voxels=0).label(scene).logits, model.logits(scene))


def test_views_and_unusable_points_in_tiles():
    model, scene = untrained("intensity", "position", "normal", architecture=ONE_LEVEL), hills(30, 4500)
    intensity = scene.extras["intensity"].astype(float)
    # A whole chunk, and a point that would move the grid.
    intensity[1000:2001], scene.positions[2000] = np.nan, 0
    scene, views = replace(scene, extras={"intensity": intensity}), Views(3, scales=(1.1,))
    with pytest.warns(MinkWarning, match="left out 1,001 of 4,500") as caught:
        found = Predictor(model, views=views, memory_gb=0.001, margin_voxels="full").label(scene)
    assert len(caught) == 1
    usable = np.flatnonzero(np.isfinite(intensity))
    kept = scene.select(usable)
    expected = views.average(model.logits(view(kept, kept.bounds().mean(axis=0))) for view in views)
    np.testing.assert_allclose(found.logits[usable], expected, atol=1e-5)
    np.testing.assert_allclose(found.confidence[1000:2001], 1 / 3)


def test_a_window_of_frames_in_tiles():
    model = untrained("intensity", architecture=ONE_LEVEL | {"dimension": 4}, window=Window(2))
    scene = replace(hills(30, 4000), frames=np.arange(4000, dtype=np.int32) % 2)
    found = Predictor(model, memory_gb=0.002, margin_voxels="full", progress=(counted := Counted())).label(scene)
    assert counted.tiles > 1
    np.testing.assert_allclose(found.logits, model.logits(scene), atol=1e-5)


class SqueezeExcite(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(1, 3)

    def forward(self, input):
        return nn.Broadcast("multiply")(own := self.linear(input), nn.functional.global_pool(own, "mean"))


@pytest.mark.parametrize("network", [SqueezeExcite, lambda: torch.nn.Sequential(nn.Linear(1, 3), nn.InstanceNorm(3))])
def test_a_layer_that_sees_the_whole_scene_gets_a_warning_only_with_tiles(network, recwarn):
    model, scene = replace(untrained("intensity"), network=network()), hills(30, 3000)
    Predictor(model).label(scene)
    Predictor(untrained("intensity", architecture=ONE_LEVEL), memory_gb=0.001).label(scene)
    assert not recwarn
    with pytest.warns(MinkWarning, match="sees the whole scene.*tiles change its result"):
        Predictor(model, memory_gb=0.0005).label(scene)


def test_a_budget_below_the_smallest_tile_is_refused():
    with pytest.raises(InputError, match=r"smallest tile needs about .* GB.*Raise it, or lower margin_voxels"):
        Predictor(untrained("intensity"), memory_gb=1e-5).label(hills(30, 3000))


def test_the_colour_range_and_the_grid_are_the_whole_file_s(tmp_path):
    """The first chunks are so dark that they would pass for 8-bit, and the header's bounds are wrong."""
    scene, rng = hills(30, 3500), np.random.default_rng(0)
    colors = np.concatenate([np.zeros((2000, 3), int), rng.integers(0, 256, (1500, 3))])
    model, found = untrained("color", architecture=ONE_LEVEL), []
    for stored in (colors, colors * 256 + rng.integers(0, 256, colors.shape)):
        las = laspy.create(point_format=2)
        las.header.offsets = SURVEY_ORIGIN
        (las.x, las.y, las.z), (las.red, las.green, las.blue) = scene.positions.T, stored.T
        las.write(tmp_path / "a.laz")
        data = (tmp_path / "a.laz").read_bytes()
        (tmp_path / "a.laz").write_bytes(data[:179] + bytes(48) + data[227:])
        predictor = Predictor(model, memory_gb=0.001, margin_voxels="full")
        predictor.label_file(tmp_path / "a.laz", tmp_path / "b.laz", confidence=True)
        found.append(laspy.read(tmp_path / "b.laz").confidence)
    assert np.array_equal(*found)
    np.testing.assert_allclose(found[1], Predictor(model).label(read_scan(tmp_path / "a.laz")).confidence, atol=1e-6)


def test_a_file_s_arrays_stay_within_the_budget(tmp_path):
    """tracemalloc sees NumPy's arrays. `scripts/large_scenes.py` measures the whole process."""
    scene = hills(200, 300_000)
    write_las(tmp_path / "a.las", scene.positions - SURVEY_ORIGIN, np.zeros(len(scene), int), scene.extras["intensity"])
    predictor = Predictor(untrained("intensity", architecture=ONE_LEVEL), memory_gb=0.03)
    peaks = []
    for run in (
        lambda: read_scan(tmp_path / "a.las"),
        lambda: predictor.label_file(tmp_path / "a.las", tmp_path / "b.las"),
    ):
        tracemalloc.start()
        run()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 30e6 < peaks[0]


@given(st.integers(0, 1000), st.sampled_from([1, 4, 6]), st.integers(0, 9))
def test_tiles_own_each_voxel_once_see_its_halo_and_fit_the_budget(seed, stride, halo):
    voxels = np.random.default_rng(seed).integers(0, [[300], [200], [20]], (3, 400)).astype(float)
    tiles = TilePlan.plan(voxels, np.ones(400), budget=60, stride=stride, halo=halo)
    shares = list(tiles.assign(voxels))
    assert sorted(itertools.chain(*(rows[own] for _, rows, own in shares))) == list(range(400))
    for _, rows, own in shares:
        distances = np.abs(voxels[:, :, None] - voxels[:, None, rows[own]]).max(axis=0)
        assert set(np.flatnonzero((distances <= halo).any(axis=1))) <= set(rows)
        assert len(rows) <= tiles.peak <= 60
    cells = [set(map(tuple, voxels[:, rows[own]].T // stride)) for _, rows, own in shares]
    assert sum(map(len, cells)) == len(set().union(*cells))


@pytest.mark.parametrize(
    ("width", "depth", "budget", "halo"), [(240, 240, 21_000, 20), (600, 60, 9500, 20), (360, 240, 20_500, 10)]
)
def test_even_ground_is_cut_with_no_more_work_than_by_the_best_grid(width, depth, budget, halo):
    voxels = np.indices((width, depth, 1)).reshape(3, -1).astype(float)
    tiles = TilePlan.plan(voxels, np.ones(width * depth), budget=budget, stride=1, halo=halo)
    works = {
        (x, y): (width + 2 * halo * (x - 1)) * (depth + 2 * halo * (y - 1)) for x, y in np.ndindex(12, 12) if x * y
    }
    least = min(work for (x, y), work in works.items() if work <= budget * x * y)
    assert tiles.peak <= budget
    assert sum(len(rows) for _, rows, _ in tiles.assign(voxels)) <= least


def test_the_density_estimate_counts_voxels_that_many_chunks_share():
    chunks = [hills(100, 100_000, seed) for seed in range(3)]
    density = DensityEstimate.of(chunks, voxel_size=0.5, weight=10)
    voxels = np.floor(np.concatenate([chunk.positions for chunk in chunks]) / 0.5)
    assert density.weight * len(density.voxels) == pytest.approx(len(set(map(bytes, voxels))), rel=0.05)
    assert density.weight * len(density.points) == pytest.approx(density.count, rel=0.05)


@pytest.mark.parametrize("memory_gb", [0.12, 2])
def test_a_file_s_labels_do_not_depend_on_the_threads(tmp_path, memory_gb):
    """Two threads decompress in parallel and prepare one tile ahead. With the larger budget nothing waits on disk."""
    scene, model = hills(250, 210_000), untrained("intensity", architecture=ONE_LEVEL)
    write_las(tmp_path / "a.laz", scene.positions - SURVEY_ORIGIN, np.zeros(len(scene), int), scene.extras["intensity"])
    written, counted = [], Counted()
    for threads in (1, 2):
        with preserved_process_state():
            torch.set_num_threads(threads)
            predictor = Predictor(model, memory_gb=memory_gb, progress=counted)
            predictor.label_file(tmp_path / "a.laz", tmp_path / "b.las", confidence=True)
        written.append((tmp_path / "b.las").read_bytes())
    assert written[0] == written[1]
    assert (counted.tiles > 2) == (memory_gb < 1)
