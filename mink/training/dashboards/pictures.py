"""What the dashboards show of a validation. A run without them never imports matplotlib."""

import numpy as np

from mink.data import Classes, Sample
from mink.engine.quantization import IGNORE_LABEL
from mink.inference.metrics import Scores

# More would make a browser slow, and a long run's logs large.
_MAX_POINTS = 50_000


def confusion_picture(scores: Scores) -> np.ndarray:
    """`[height, width, 3]` uint8: for each true class, the percentage of its points that each class got."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    shares = 100 * scores.confusion / scores.confusion.sum(axis=1, keepdims=True).clip(min=1)
    side = min(3.5 + 0.3 * len(shares), 20)
    figure = Figure(figsize=(side, side), layout="constrained")
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=100)
    axes.set_xticks(range(len(shares)), scores.names, rotation=45, ha="right", parse_math=False)
    axes.set_yticks(range(len(shares)), scores.names, parse_math=False)
    axes.set(xlabel="prediction", ylabel="truth", title=f"% of each true class; mIoU {scores.miou:.1f}")
    for row, column in np.argwhere(shares > 0.5):
        share = shares[row, column]
        axes.text(column, row, f"{share:.0f}", ha="center", va="center", color="w" if share > 50 else "k")
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3].copy()


def painted_clouds(scene: Sample, predicted: np.ndarray, classes: Classes) -> dict[str, np.ndarray]:
    """`input`, `truth` if it is known, and `prediction`, each `[N, 6]`: centred positions and colours from 0 to 255."""
    from mink.reporting.colorings import Subject

    rows = np.sort(np.random.default_rng(0).choice(len(scene), min(len(scene), _MAX_POINTS), replace=False))
    shown = scene.select(rows)
    is_labelled = shown.labels is not None and (shown.labels != IGNORE_LABEL).any()
    names = ["input", "truth", "prediction"] if is_labelled else ["input", "prediction"]
    colorings = Subject(shown, classes, predicted[rows]).colorings(names)
    # The viewers work in float32, which survey coordinates do not fit.
    positions = shown.positions - shown.bounds().mean(axis=0)
    clouds = (np.hstack([positions, coloring.colors]).astype(np.float32) for coloring in colorings)
    return dict(zip(names, clouds, strict=True))
