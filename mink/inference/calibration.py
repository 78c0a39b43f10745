"""Calibrating a model for int8. It labels scans just as prediction does, while the range of each layer is noted."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields, replace

from mink.errors import InputError
from mink.inference.segmenter import Segmenter
from mink.nn.fusion import running_layers_with
from mink.nn.int8 import Calibration

# With less of a network in int8, converting to bytes and back would cost what they save.
_LEAST_SHARE = 0.75


@dataclass(frozen=True, kw_only=True)
class _Observed(Segmenter):
    """Only its passes over scans are noted, and not those of a probe with made-up inputs."""

    calibration: Calibration

    def _computing(self, precision: str, backend: str) -> AbstractContextManager[object]:
        return running_layers_with(self.calibration)


def calibrated(model: Segmenter, label: Callable[[Segmenter], int]) -> Segmenter:
    """`model` with the `int8_ranges` of the scans that `label` runs its argument on. It counts their points."""
    if model.preprocessing.window is not None:
        raise InputError("int8 is for 3D models, and this one takes windows of frames. Use precision=bfloat16.")
    calibration = Calibration(model.network)
    if not label(_Observed(**{own.name: getattr(model, own.name) for own in fields(model)}, calibration=calibration)):
        raise InputError("The scans have no points. Calibrate on some that are like those to be labelled.")
    if (share := calibration.share_in_int8) < _LEAST_SHARE:
        raise InputError(
            f"Only {share:.0%} of this network's weights could run in int8, which would gain nothing. It suits "
            "networks of mink.nn.ConvNorm layers whose widths are multiples of 4. Use precision=bfloat16."
        )
    return replace(model, int8_ranges=calibration.ranges)
