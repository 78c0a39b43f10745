import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from mink import Coordinates, Kernel, SparseTensor, kernel_map
from mink.engine.backends import get_backend
from mink.engine.backends.base import Epilogue
from mink.engine.backends.cpu import instruction_sets, native
from mink.nn.functional import conv
from tests.oracles import random_rows

PATHS = [f"cpu:{name}" for name in instruction_sets()]


def products(backend, rows, features, weight, direction):
    features, weight = features.clone().requires_grad_(), weight.clone().requires_grad_()
    output = conv(SparseTensor(features, rows, backend=backend), weight, Kernel.cube(3)).features
    return output.detach(), *torch.autograd.grad(output, [features, weight], direction)


def problem(rows, in_channels, out_channels, dtype=torch.float32):
    shapes = [(len(rows), in_channels), (27, in_channels, out_channels), (len(rows), out_channels)]
    return [torch.randn(shape, dtype=dtype) for shape in shapes]


@pytest.mark.parametrize("path", PATHS)
@given(st.integers(1, 140), st.integers(1, 140), st.integers(0, 700), st.sampled_from([torch.float32, torch.float64]))
def test_every_width_and_tail_agrees_with_the_reference(path, in_channels, out_channels, count, dtype):
    rows = random_rows(count, count, 3, extent=5)
    operands = problem(rows, in_channels, out_channels, dtype)
    expected = products("reference", rows, *(operand.double() for operand in operands))
    for ours, theirs in zip(products(path, rows, *operands), expected, strict=True):
        assert_close(ours.double(), theirs, rtol=0, atol=2000 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("path", PATHS)
def test_many_tiles_and_chunks_give_the_same_bits_at_any_thread_count(path):
    rows = random_rows(0, 20_000, 3, extent=14)
    operands = problem(rows, 19, 83)
    results = []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        results.append(products(path, rows, *operands))
    assert all(all(map(torch.equal, results[0], other)) for other in results[1:])
    assert_close(results[0], products("reference", rows, *operands), rtol=1e-4, atol=1e-3)


def test_forcing_a_path_runs_other_code():
    """The portable path rounds each product before adding it, and the others do not."""
    if "cpu:avx2" not in PATHS:
        pytest.skip("only on x86 with AVX2 do the paths round differently")
    rows = random_rows(0, 100, 3)
    operands = problem(rows, 32, 32)
    assert not torch.equal(products(PATHS[0], rows, *operands)[0], products("cpu:portable", rows, *operands)[0])


@pytest.mark.parametrize("path", PATHS)
def test_the_epilogue_is_its_steps_in_order_and_keeps_nan(path):
    coordinates = Coordinates(random_rows(0, 600, 3, extent=6), backend=path)
    plan, backend = kernel_map(coordinates, coordinates, Kernel.cube(3)).plan, coordinates.backend
    features, weight, residual = problem(coordinates.rows, 5, 70)
    features[0, 0] = torch.nan
    scale, shift = torch.randn(2, 70)
    expected = (backend.convolve(plan, features, weight, Epilogue()) * scale + shift + residual).relu()
    assert 0 < expected.isnan().sum() < expected.numel() / 10
    found = backend.convolve(plan, features, weight, Epilogue(scale, shift, residual, relu=True))
    assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize("path", PATHS)
def test_strided_operands_are_read_as_they_lie(path):
    rows = random_rows(0, 100, 3)
    features, weight = torch.randn(14, len(rows)).T[:, ::2], torch.randn(40, 7, 54).permute(2, 1, 0)[::2, :, ::2]
    found = conv(SparseTensor(features, rows.T.contiguous().T, backend=path), weight, Kernel.cube(3))
    expected = conv(SparseTensor(features.contiguous(), rows, backend=path), weight.contiguous(), Kernel.cube(3))
    assert torch.equal(found.features, expected.features)


def test_the_limit_is_a_plausible_rate():
    assert 1e7 < get_backend("cpu", "cpu").measure_limit(rounds=10_000) < 1e15


@pytest.mark.parametrize(
    ("argument", "value", "error"),
    [
        ("input", [torch.zeros(2, 4)], ValueError),
        ("input", [torch.zeros(3, 1), torch.zeros(2, 3)], ValueError),
        ("input", [], ValueError),
        ("input", [torch.zeros(3, 4).double()], TypeError),
        ("weights", torch.zeros(2, 4, 5), ValueError),
        ("weights", torch.zeros(3, 3, 5), ValueError),
        ("shift", torch.zeros(4), ValueError),
        ("residual", torch.zeros(3, 4), ValueError),
        ("output", torch.zeros(2, 5), ValueError),
        ("output", torch.zeros(5, 3).T, TypeError),
        ("machine", native().Machine("sse9", 1), ValueError),
    ],
)
def test_the_bindings_check_what_they_are_given(argument, value, error):
    coordinates = Coordinates(torch.tensor([[0, 0], [0, 1], [0, 2]]), backend="cpu")
    good = {
        "pairs": kernel_map(coordinates, coordinates, Kernel.cube((3,))).plan.pairs,
        "input": [torch.zeros(3, 1), torch.zeros(3, 3)],
        "weights": torch.zeros(3, 4, 5),
        **dict.fromkeys(["scale", "shift", "residual"]),
        "relu": False,
        "output": torch.zeros(3, 5),
        "machine": native().Machine("portable", 1),
    }
    native().convolve(**good)
    with pytest.raises(error):
        native().convolve(**good | {argument: value})


@pytest.mark.parametrize("path", PATHS)
@given(st.integers(1, 70), st.integers(1, 90), st.integers(0, 300), st.booleans(), st.integers(0, 1))
def test_bfloat16_is_summed_in_float32_and_rounded_once(path, in_channels, out_channels, count, transposed, offset):
    """Small whole numbers make every sum exact, whatever its order, so the rounding must be torch's to the bit."""
    coordinates = Coordinates(random_rows(count, count, 3, extent=4), backend=path)
    plan, backend = kernel_map(coordinates, coordinates, Kernel.cube(3)).plan, coordinates.backend
    features, weight, residual = (own.mul(9).round() for own in problem(coordinates.rows, in_channels, out_channels))
    features[:1, 0] = torch.nan
    scale, shift = torch.randint(-3, 4, (2, out_channels)).float()
    expected = backend.convolve(plan, features, weight, Epilogue(scale, shift, residual, relu=transposed))

    features = torch.cat([torch.zeros(offset), features.flatten()]).bfloat16()[offset:].view_as(features)
    weight = weight.mT.bfloat16().contiguous().mT if transposed else weight.bfloat16()
    found = backend.convolve(plan, features, weight, Epilogue(scale, shift, residual.bfloat16(), relu=transposed))
    assert_close(found, expected.bfloat16(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("path", [path for path in PATHS if get_backend(path, "cpu").multiplies_bytes])
@given(st.lists(st.integers(1, 18), min_size=1, max_size=2), st.integers(1, 90), st.integers(0, 300), st.booleans())
def test_bytes_are_summed_exactly_and_saturate(path, fours, out_channels, count, has_residual):
    rows = random_rows(count, count, 3, extent=4)
    coordinates = Coordinates(rows, backend=path)
    parts = [torch.randint(256, (len(rows), 4 * own), dtype=torch.uint8) for own in fours]
    weight = torch.randint(-128, 128, (27, 4 * sum(fours), out_channels), dtype=torch.int8)
    residual = torch.randint(256, (len(rows), out_channels), dtype=torch.uint8) if has_residual else None
    scale, shift, step = torch.rand(3, out_channels) * torch.tensor([[2e-3], [255], [0.5]])
    plan = kernel_map(coordinates, coordinates, Kernel.cube(3)).plan
    found = coordinates.backend.convolve_bytes(plan, parts, weight, Epilogue(scale, shift, residual), step)

    joined = SparseTensor(torch.cat(parts, dim=1).double(), rows, backend="reference")
    exact = conv(joined, weight.double(), Kernel.cube(3)).features * scale + shift
    exact = (exact + residual * step if has_residual else exact).clamp(0, 255)
    assert found.dtype == torch.uint8
    assert_close(found.double(), exact, rtol=0, atol=0.501)


def test_every_cpu_has_a_path_that_multiplies_bytes():
    assert get_backend("cpu:portable", "cpu").multiplies_bytes


def test_every_cpu_has_a_path_that_multiplies_bfloat16_pairs():
    assert get_backend("cpu:portable", "cpu").multiplies_bfloat16


@pytest.mark.parametrize("path", PATHS)
@given(st.integers(1, 70), st.integers(1, 90), st.integers(0, 700))
def test_the_weight_gradient_of_bfloat16_is_summed_in_float32(path, in_channels, out_channels, count):
    coordinates = Coordinates(random_rows(count, count, 3, extent=5), backend=path)
    plan, backend = kernel_map(coordinates, coordinates, Kernel.cube(3)).plan, coordinates.backend
    features, _, gradient = (own.mul(9).round() for own in problem(coordinates.rows, in_channels, out_channels))
    features[:1, 0] = torch.inf
    found = backend.weight_gradient(plan, features.bfloat16(), gradient.bfloat16())
    assert_close(found, backend.weight_gradient(plan, features, gradient), rtol=0, atol=0, equal_nan=True)
