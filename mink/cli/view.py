"""`mink view`: show a file, a dataset's sample or a prediction, in a window or as a PNG."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mink.cli.launch import launch
from mink.cli.plugins import import_plugins
from mink.cli.settings import EngineSettings, check_seed
from mink.cli.view_subjects import dataset_subject, file_subject
from mink.errors import InputError, check_number
from mink.inference import Predictor, load_model
from mink.reporting.colorings import Subject
from mink.reporting.picture import panels_across, picture, save_png
from mink.reporting.rendering import Camera, rasterize
from mink.reporting.window import NoWindowError, show_window

logger = logging.getLogger(__name__)

_FALLBACK = "view.png"
_MIN_PANEL_WIDTH = 240


@dataclass
class CameraSettings:
    azimuth: float
    elevation: float
    zoom: float


@dataclass
class ViewSettings:
    input: str | None
    data: dict[str, Any]
    split: str | None
    sample: Any
    augment: bool
    seed: int
    checkpoint: str | None
    prediction_field: str | None
    color: Any
    output: str | None
    title: str | None
    camera: CameraSettings
    hide_top: float
    max_points: int
    point_size: int | None
    width: int
    plugins: list[str]
    engine: EngineSettings
    # An experiment sets these too. A view reads only its data.
    model: Any = None
    optim: Any = None
    loss: Any = None
    trainer: Any = None

    def __post_init__(self) -> None:
        check_seed("seed", self.seed)
        check_number("hide_top", self.hide_top, minimum=0, maximum=1)
        check_number("max_points", self.max_points, minimum=1, whole=True)
        check_number("width", self.width, minimum=_MIN_PANEL_WIDTH, maximum=8000, whole=True)
        if self.point_size is not None:
            check_number("point_size", self.point_size, minimum=1, maximum=64, whole=True)
        if self.output is not None and Path(self.output).suffix.lower() != ".png":
            raise InputError(f"output is '{self.output}'. Give a name that ends in .png.")
        if self.color == []:
            raise InputError("color is an empty list. Name input, truth, prediction, error or a field.")
        if self.input is not None and self.augment:
            raise InputError("augment=true is for a dataset's sample. Give experiment=NAME or data=NAME, and no input.")
        if self.prediction_field is not None and (self.input is None or self.checkpoint is not None):
            raise InputError("prediction_field reads a prediction from a file. Give input=FILE, and no checkpoint.")

    @property
    def colors(self) -> list[str] | None:
        if self.color is None:
            return None
        return [str(name) for name in (self.color if isinstance(self.color, list) else [self.color])]


def main(arguments: list[str]) -> None:
    launch("view", arguments, ViewSettings, view)


def view(settings: ViewSettings) -> None:
    import_plugins(settings.plugins)
    camera = Camera(**vars(settings.camera))
    subject = _subject(settings)
    # Coloured before any point is hidden, so that the legend's figures are those of the whole cloud.
    shown = _shown_rows(subject.sample.positions, settings)
    colorings = [replace(coloring, colors=coloring.colors[shown]) for coloring in subject.colorings(settings.colors)]
    positions = subject.sample.positions[shown]
    title = subject.sample.name if settings.title is None else settings.title
    logger.info(f"Showing {len(shown):,} of the {len(subject.sample):,} points of {subject.sample.name}")
    if settings.output is None:
        try:
            show_window(positions, colorings, camera, title, settings.point_size)
            return
        except NoWindowError as error:
            logger.info(str(error))
    output = Path(settings.output or _FALLBACK).expanduser()
    width = max(settings.width // panels_across(len(colorings)), _MIN_PANEL_WIDTH)
    save_png(picture(rasterize(positions, camera, width, settings.point_size), colorings, title), output)
    logger.info(f"Wrote {output}")


def _subject(settings: ViewSettings) -> Subject:
    predictor = None
    if settings.checkpoint is not None:
        model = load_model(settings.checkpoint)
        device, backend = settings.engine.start()
        predictor = Predictor(model, backend=backend, device=device)
    if settings.input is not None:
        return file_subject(Path(settings.input).expanduser(), settings.data, predictor, settings.prediction_field)
    seed = settings.seed if settings.augment else None
    return dataset_subject(settings.data, predictor, settings.split, settings.sample, seed)


def _shown_rows(positions: np.ndarray, settings: ViewSettings) -> np.ndarray:
    heights = positions[:, 2]
    rows = np.flatnonzero(heights - heights.min() <= (1 - settings.hide_top) * np.ptp(heights))
    if len(rows) > settings.max_points:
        rows = np.sort(np.random.default_rng(settings.seed).choice(rows, settings.max_points, replace=False))
    return rows
