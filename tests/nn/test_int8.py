"""int8 against float32. The portable kernels spell VNNI out, so every CPU runs these."""

import pytest
import torch
from torch.testing import assert_close

import mink
from mink import nn
from mink.engine.backends import get_backend
from mink.engine.backends.cpu import CpuBackend, instruction_sets
from mink.nn.fusion import running_layers_with
from mink.nn.int8 import Calibration, Int8
from tests.oracles import random_rows

PATHS = [f"cpu:{name}" for name in instruction_sets() if get_backend(f"cpu:{name}", "cpu").multiplies_bytes]
UNET = {"channels": [8, 20, 16, 12], "depths": [1, 2, 1, 1], "stem_channels": 8, "stem_kernel_size": 3}

pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.fixture
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def byte_layers(monkeypatch):
    """The number of output channels of each convolution that ran on bytes."""
    widths = []

    def counted(self, plan, parts, weight, *rest, original=CpuBackend.convolve_bytes):
        widths.append(weight.shape[2])
        return original(self, plan, parts, weight, *rest)

    monkeypatch.setattr(CpuBackend, "convolve_bytes", counted)
    return widths


def cloud(backend="cpu:portable", count=600):
    rows = random_rows(0, count, 3, extent=5)
    return mink.SparseTensor(torch.randn(len(rows), 3), rows, backend=backend)


def settled(network, input):
    """With the statistics of `input` in its norms, whose channels differ in scale."""
    for norm in network.modules():
        if isinstance(norm, nn.BatchNorm):
            norm.momentum = 1.0
            norm.weight.uniform_(0.3, 3)
            norm.bias.normal_(0, 0.3)
    network.train()(input)
    return network.eval()


def in_int8(network, seen, input=None):
    with running_layers_with(calibration := Calibration(network)):
        network(seen)
    with running_layers_with(Int8(network, calibration.ranges)):
        return network(seen if input is None else input).features, calibration.share_in_int8


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


def layer(in_channels, out_channels, **options):
    return nn.ConvNorm(nn.Conv(in_channels, out_channels, 3, bias=True), **options)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("block", ["basic", "bottleneck"])
def test_all_of_a_unet_but_its_stem_runs_on_bytes(path, block, byte_layers):
    input = cloud(path)
    network = settled(mink.models.UNet(3, 5, block=block, **UNET), input)
    expected = network(input).features
    found, share = in_int8(network, input)
    assert len(byte_layers) == sum(isinstance(own, nn.ConvNorm) for own in network.modules()) - 1
    assert 0.9 < share < 1
    assert 1e-3 < error(found, expected) < 0.1
    assert torch.equal(network(input).features, expected)


def test_one_layer_is_within_a_few_steps_of_float32_in_each_channel():
    input = cloud()
    network = settled(torch.nn.Sequential(layer(3, 16), layer(16, 7, relu=False)), input)
    expected = network(input).features
    steps = (expected.amax(dim=0) - expected.amin(dim=0)) / 255
    assert_close(in_int8(network, input)[0] / steps, expected / steps, rtol=0, atol=3)


class Negated(torch.nn.Module):
    def forward(self, input):
        input.features.neg_()
        return input


@pytest.mark.parametrize(
    "first",
    [
        lambda: [layer(3, 8, relu=False)],
        lambda: [layer(3, 8), Negated()],
        lambda: [layer(3, 6), layer(6, 8, relu=False)],
    ],
    ids=["signed", "edited in place", "six channels"],
)
def test_what_bytes_cannot_hold_stays_in_float32(first, byte_layers):
    input = cloud()
    network = settled(torch.nn.Sequential(*first(), layer(8, 8)), input)
    found, share = in_int8(network, input)
    assert (byte_layers, share) == ([], 0)
    assert torch.equal(found, network(input).features)


def test_a_sum_that_could_overflow_int32_stays_in_float32(byte_layers):
    input = cloud(count=20)
    for width in (2452, 2456):
        in_int8(torch.nn.Sequential(layer(3, width), layer(width, width % 7 + 1)).eval(), input)
    assert byte_layers == [2452 % 7 + 1]


def test_features_beyond_the_calibrated_range_saturate():
    input = cloud()
    network = settled(torch.nn.Sequential(layer(3, 8), layer(8, 8)), input)
    found, _ = in_int8(network, input, input * 100)
    assert_close(found.amax(dim=0), network(input).features.amax(dim=0))


def test_an_empty_cloud_gives_no_rows():
    network = mink.models.UNet(3, 5, **UNET).eval()
    assert in_int8(network, cloud(count=0))[0].shape == (0, 5)
