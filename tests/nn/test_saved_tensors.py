"""What a training step keeps for its backward pass, and that keeping less changes no result."""

import copy
import gc
import weakref

import pytest
import torch
from torch.testing import assert_close

from mink import SparseTensor, nn
from mink.engine.backends import arena
from mink.models import UNet
from tests.oracles import random_rows

ROWS = random_rows(0, 150, 3)


def small_unet(block="basic", depths=(1, 2, 0, 2)):
    return UNet(2, 3, channels=(4, 4, 4, 4), depths=depths, stem_channels=4, stem_kernel_size=3, block=block).double()


def watched(network):
    """A hook could edit what it sees, so such a network keeps every tensor."""
    network = copy.deepcopy(network)
    for layer in network.modules():
        if isinstance(layer, nn.ConvNorm):
            layer.register_forward_hook(lambda *_: None)
    return network


def loss_of(network, backend="cpu"):
    features = torch.randn(len(ROWS), 2, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    return network(SparseTensor(features, ROWS, backend=backend)).features.sin().sum()


def step(network, backend="cpu"):
    """The bytes of features that were kept, and the gradients."""
    kept = {}

    def note(tensor):
        if tensor.ndim == 2:
            kept[tensor.data_ptr()] = tensor.nbytes
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = loss_of(network, backend)
    return sum(kept.values()), torch.autograd.grad(loss, list(network.parameters()))


@pytest.mark.parametrize("block", ["basic", "bottleneck"])
@pytest.mark.parametrize("min_bytes", [1, arena.MIN_BYTES])
def test_remaking_keeps_less_and_gives_the_same_bits(block, min_bytes, monkeypatch):
    monkeypatch.setattr(arena, "MIN_BYTES", min_bytes)
    network = small_unet(block)
    (less, found), (more, expected) = step(network), step(watched(network))
    assert less < 0.85 * more
    assert_close(found, expected, rtol=0, atol=0)
    assert_close(found, step(network, "reference")[1])


def test_second_derivatives_pass_through_what_is_remade():
    def penalty_gradients(network, backend):
        weights = [layer.weight for layer in network.modules() if isinstance(layer, nn.Conv | nn.BatchNorm)]
        gradients = torch.autograd.grad(loss_of(network, backend), weights, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), weights)

    network = small_unet()
    assert_close(penalty_gradients(network, "cpu"), penalty_gradients(network, "reference"))


@pytest.mark.parametrize("name", ["encoder.0", "decoder.1.0", "decoder.1.0.layers.1", "decoder.1.0.layers.1.conv"])
def test_a_hook_that_edits_an_input_behind_autograd_s_back_is_obeyed(name):
    def double(_, inputs):
        inputs[0].features.data.mul_(2)

    network = small_unet()
    network.get_submodule(name).register_forward_pre_hook(double)
    assert_close(step(network)[1], step(network, "reference")[1])


def test_nothing_is_kept_past_the_backward_pass():
    network, kept = small_unet(), []

    def note(tensor):
        if tensor.ndim == 2:
            kept.append(weakref.ref(tensor.untyped_storage()))
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = loss_of(network)
    assert all(storage() is not None for storage in kept)
    gc.disable()
    try:
        loss.backward()
        assert all(storage() is None for storage in kept)
    finally:
        gc.enable()


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_recomputed_blocks_keep_less_and_count_each_batch_once(backend):
    plain = small_unet(depths=(2, 2, 2, 2))
    recomputed = nn.recompute_blocks(copy.deepcopy(plain))
    buffers = list(recomputed.buffers())
    (less, found), (more, expected) = step(recomputed, backend), step(plain, backend)
    assert less < more
    assert_close((found, recomputed.state_dict()), (expected, plain.state_dict()), rtol=0, atol=0)
    assert all(old is new for old, new in zip(buffers, recomputed.buffers(), strict=True))
    assert step(nn.recompute_blocks(recomputed, False), backend)[0] == more


def test_a_recomputed_block_keeps_its_input_alone():
    assert (
        step(nn.recompute_blocks(nn.Bottleneck(2, 8).double()))[0] == len(ROWS) * (2 + 32) * 8
    )  # and the loss its own
