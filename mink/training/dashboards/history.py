"""`metrics.csv`. Lightning's own CSV logger would delete a resumed run's earlier rows."""

import csv
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mink.data import Classes
from mink.inference.metrics import Scores
from mink.storage import write_text

_TRAINING = ("loss", "lr", "voxels_per_second", "data_wait_seconds", "memory_gb", "gpu_memory_gb")
_MEANS = ("miou", "macc", "accuracy")


def score_row(scores: Scores) -> dict[str, float]:
    means = {f"val_{name}": getattr(scores, name) for name in _MEANS}
    return means | {f"val_iou/{name}": iou for name, iou in scores.iou.items() if iou is not None}


class History:
    """One row for each step that is logged, on disk at once. Rows after `step` go, since the run repeats them."""

    def __init__(self, path: Path, classes: Classes, step: int) -> None:
        self.path = path
        scores = [*(f"val_{name}" for name in _MEANS), *(f"val_iou/{name}" for name in classes.names)]
        self.columns = ["step", *_TRAINING, *scores]
        rows = [row for row in self._read() if int(row["step"]) <= step]
        self._write(rows)
        self.last_step = int(rows[-1]["step"]) if rows else None

    def log(self, step: int, values: Mapping[str, float]) -> None:
        if step == self.last_step:
            *earlier, last = self._read() or [{"step": step}]
            self._write([*earlier, {**last, **values}])
        else:
            with self.path.open("a", encoding="utf-8", newline="") as file:
                csv.DictWriter(file, self.columns).writerow({"step": step, **values})
        self.last_step = step

    def _read(self) -> list[dict[str, Any]]:
        text = self.path.read_text(encoding="utf-8-sig") if self.path.exists() else ""
        # What follows the last line end is a row that a kill cut short.
        rows = csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1]))
        return [row for row in rows if row.get("step", "").isdecimal()]

    def _write(self, rows: list[dict[str, Any]]) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, self.columns, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)
        write_text(self.path, text.getvalue())
