"""`mink calibrate`: copy a model, with the ranges that int8 needs."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mink.data.writers import Fields, output_name
from mink.errors import InputError
from mink.experiment.plugins import import_plugins
from mink.experiment.settings import EngineSettings
from mink.inference import Predictor, Segmenter, load_model, save_model
from mink.inference.calibration import calibrated
from mink.inference.surveys.jobs import is_pattern, outputs_of
from mink.progress import ProgressBar
from mink.storage import scratch_beside

logger = logging.getLogger(__name__)


@dataclass
class CalibrateSettings:
    """The keys of `configs/calibrate.yaml`, which explains them."""

    checkpoint: str
    input: str
    output: str
    overwrite: bool
    unit: Any
    columns: list[str] | None
    memory_gb: float
    plugins: list[str]
    engine: EngineSettings


def run(settings: CalibrateSettings) -> None:
    """Label the input in float32, and write the model with what its layers gave."""
    import_plugins(settings.plugins)
    source, target = Path(settings.input).expanduser(), Path(settings.output).expanduser()
    if not settings.input or not (source.exists() or is_pattern(source)):
        raise InputError(f"There is no input '{settings.input}'. Set it to a scan, or to a folder of scans.")
    if target.suffix.lower() != ".safetensors" or target.is_dir():
        raise InputError(f"output is '{settings.output}'. Give the name of a file that ends in .safetensors.")
    if target.exists() and not settings.overwrite:
        raise InputError(f"{target} already exists. Choose another output, or add overwrite=true.")
    model = load_model(settings.checkpoint)
    device, backend = settings.engine.start()

    def label(observed: Segmenter) -> int:
        points = 0
        options: dict[str, Any] = {"memory_gb": settings.memory_gb, "unit": settings.unit, "precision": "float32"}
        with ProgressBar() as bar, scratch_beside(target) as scratch:
            predictor = Predictor(observed, backend=backend, device=device, progress=bar, **options)
            for scan in [source] if source.is_file() else outputs_of(source, scratch, Fields()):
                # Prediction's own way through a file of any size, whose labelled copy is not needed.
                copy = scratch / output_name(scan, Fields())
                points += predictor.label_file(scan, copy, columns=settings.columns)
                copy.unlink(missing_ok=True)
        return points

    save_model(calibrated(model, label), target)
    logger.info(f"Wrote {target}. Score it with `mink evaluate checkpoint={target} precision=int8`.")
