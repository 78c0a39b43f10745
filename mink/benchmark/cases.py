"""The cases that are timed: building a kernel map, single layers and whole networks, in inference or training."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor, nn

from mink.architectures import Time
from mink.benchmark.engines import BenchmarkedEngine, Forward, MinkEngine, Variant
from mink.benchmark.timing import Job
from mink.engine.tensor import SparseTensor
from mink.errors import BackendError, choose
from mink.models import WithCRF, create
from mink.nn import Conv, recompute_blocks
from mink.nn.fusion import running_layers_with
from mink.nn.int8 import Calibration, Int8

IN_CHANNELS, CLASSES = 3, 20
# The entry of `cases` that times the data loader, and no engine.
LOADER = "loader"
PRECISIONS = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


@dataclass(frozen=True)
class Case:
    """One piece of work that every engine is timed on.

    Attributes:
        name: Its title in the results.
        rows: The input's coordinates, `[N, 1 + D]`.
        model: The layer or network, in mink's native layers. None stands for building a kernel map and nothing else.
        dtype: Inference casts the model to it, and training uses it under autocast.
        trains: Whether a run is a training step with SGD, and not a forward pass.
        keeps_maps: Whether the kernel maps are built once beforehand, and not in each run.
        recomputes: Whether mink's residual blocks use gradient checkpointing.
        in_int8: Whether mink's network is calibrated on the input, and then runs in int8.
    """

    name: str
    rows: Tensor
    model: nn.Module | None = None
    dtype: torch.dtype = torch.float32
    trains: bool = False
    keeps_maps: bool = False
    recomputes: bool = False
    in_int8: bool = False

    def admits(self, variant: Variant) -> bool:
        """Whether `variant` applies. int8 passes bytes from layer to layer, so it is for a network's inference."""
        return not variant.in_int8 or not (self.trains or self.model is None or isinstance(self.model, Conv))

    def as_variant(self, variant: Variant) -> "Case":
        """This case with the settings of `variant`."""
        return replace(self, dtype=variant.dtype or self.dtype, recomputes=variant.recomputes, in_int8=variant.in_int8)

    def job(self, engine: BenchmarkedEngine) -> Job:
        """One run of this case on `engine`."""
        if self.model is None:
            return engine.kernel_map_job()
        module, forward = engine.port(self.model, keep_maps=self.keeps_maps)
        features = self._features()
        if not self.trains:
            module.eval().to(self.dtype)
            features = features.to(self.dtype)
            if self.in_int8:
                forward = _in_int8(module, forward, features)
            return torch.no_grad()(lambda: forward(features))
        is_single_layer = isinstance(self.model, Conv)
        if self.recomputes and not is_single_layer:
            recompute_blocks(module)
        optimizer = torch.optim.SGD(module.train().parameters(), lr=1e-3, momentum=0.9, fused=True)
        labels = torch.arange(len(features), device=features.device) % self._channels[1]
        # A single layer stands for one within a network, whose input needs its gradient.
        features.requires_grad_(is_single_layer)

        def step() -> Tensor:
            with torch.autocast(features.device.type, self.dtype, enabled=self.dtype != torch.float32):
                logits = forward(features)
                loss = nn.functional.cross_entropy(logits, labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            features.grad = None
            return logits.detach()

        return step

    @torch.no_grad()
    def check(self, backend: str, variants: Iterable[Variant]) -> None:
        """Compare each variant's output on `backend` with the reference's, so that no wrong result is timed."""
        if self.model is None or self.trains:
            return
        module, forward = MinkEngine(self.rows, "reference").port(self.model, keep_maps=False)
        module.eval()
        expected = forward(self._features())
        for variant in {replace(own, threads=None, recomputes=False) for own in variants}:
            case, name = self.as_variant(variant), variant.backend or backend
            found = cast(Tensor, case.job(MinkEngine(self.rows, name))())
            rounding = 1 / 127 if case.in_int8 else torch.finfo(case.dtype).eps
            if not (found - expected).norm() <= max(1e-4, 10 * rounding) * expected.norm():
                raise BackendError(
                    f"In '{self.name}' the output of {name} differs from the reference's. Run `mink doctor`."
                )

    @torch.no_grad()
    def operations(self, engine: MinkEngine) -> int | None:
        """The useful FLOPs of one run: 2 x pairs x C_in x C_out for each convolution, and triple that in training."""
        if self.model is None:
            return None
        counts = []

        def count(conv: Conv, inputs: tuple[SparseTensor, ...], output: SparseTensor) -> None:
            pairs = sum(conv.rulebook(inputs[0].coordinates, output.coordinates).map.pairs().counts)
            counts.append(2 * pairs * conv.in_channels * conv.out_channels)

        module, forward = engine.port(self.model, keep_maps=False)
        for layer in module.eval().to(self.dtype).modules():
            if isinstance(layer, Conv):
                layer.register_forward_hook(count)
        forward(self._features().to(self.dtype))
        return sum(counts) * (3 if self.trains else 1)

    @property
    def _channels(self) -> tuple[int, int]:
        return (
            (self.model.in_channels, self.model.out_channels)
            if isinstance(self.model, Conv)
            else (IN_CHANNELS, CLASSES)
        )

    def _features(self) -> Tensor:
        values = torch.randn(len(self.rows), self._channels[0], generator=torch.Generator().manual_seed(0))
        return values.to(self.rows.device)


def _in_int8(module: nn.Module, forward: Forward, features: Tensor) -> Forward:
    with torch.no_grad(), running_layers_with(calibration := Calibration(module)):
        forward(features)
    return running_layers_with(Int8(module, calibration.ranges))(forward)


def plan_cases(
    kinds: Sequence[str],
    rows: Tensor,
    window: Callable[[], Tensor],
    *,
    widths: Sequence[int],
    network: str | None,
    dtype: torch.dtype,
) -> Iterator[Case]:
    """Make the cases one at a time, so that only one is in memory.

    Args:
        kinds: The groups of cases to make, from the config key `cases`.
        rows: The coordinates of the 3D cases.
        window: Makes the coordinates of the 4D cases, if any is asked for.
        widths: The numbers of channels of the single layers.
        network: The name of the network, or None to leave out the cases that need one.
        dtype: The precision of all cases.
    """

    def layers(title: str, *, trains: bool) -> Iterator[Case]:
        for width in widths:
            yield Case(f"{title}, {width} channels", rows, Conv(width, width, 3).to(rows.device), dtype, trains, True)

    def networks(note: str, time: Time | None = None, *, keeps_maps: bool = False, crf: bool = False) -> Iterator[Case]:
        if network is not None:
            model, coordinates = create(network, IN_CHANNELS, CLASSES, time=time), rows if time is None else window()
            # The features are standard normal. At this scale most fall into neighbouring cells of the CRF's grid.
            model = (WithCRF(model, CLASSES, std=6, probability=1) if crf else model).to(rows.device)
            yield Case(f"{network}{note} inference", coordinates, model, dtype, False, keeps_maps)
            yield Case(f"{network}{note} training step", coordinates, model, dtype, True, keeps_maps)

    # These are generators, so only the kinds that are asked for do any work.
    groups = {
        "map": iter([Case("hash and 3x3x3 map", rows)]),
        "layers": layers("forward", trains=False),
        "layer_training": layers("training step", trains=True),
        "network": networks(""),
        "kept_maps": networks(", maps kept,", keeps_maps=True),
        "hybrid": networks(", 4D hybrid,", "hybrid"),
        "tesseract": networks(", 4D tesseract,", "tesseract"),
        "crf": networks(", 4D hybrid and CRF,", "hybrid", crf=True),
        LOADER: iter([]),
    }
    for cases in [choose(groups, kind, "A case") for kind in kinds]:
        yield from cases
