"""Turn the named columns of any format into a sample."""

import re
import warnings
from dataclasses import replace

import numpy as np

from mink.data.sample import Sample
from mink.errors import InputError, MinkWarning

Columns = list[tuple[str, np.ndarray]]
"""A file's scalar fields in its own order, under its own names. Each is `[N]`, and may be a view in any byte order."""

_POSITIONS = [("x", "y", "z")]
_COLORS = [("red", "green", "blue"), ("r", "g", "b"), ("diffuse_red", "diffuse_green", "diffuse_blue")]
_NORMALS = [("nx", "ny", "nz"), ("normal_x", "normal_y", "normal_z"), ("normalx", "normaly", "normalz")]
# CloudCompare and PDAL export these LAS fields under other words.
_LAS_NAMES = {
    "flight_line_edge": "edge_of_flight_line",
    "infrared": "nir",
    "keypoint_flag": "key_point",
    "near_infrared": "nir",
    "overlap_flag": "overlap",
    "scan_channel": "scanner_channel",
    "synthetic_flag": "synthetic",
    "withheld_flag": "withheld",
}


def field_name(name: str) -> str:
    """The canonical name of a field: lower snake case, without CloudCompare's `scalar_`, in LAS's own words."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z0-9])(?=[A-Z][a-z])", " ", name)
    snake = re.sub(r"^(scalar_)+", "", "_".join(re.findall(r"[^\W_]+", spaced.lower())))
    return _LAS_NAMES.get(snake, snake)


def to_sample(columns: Columns, *, name: str, brightest: float = 0) -> Sample:
    """Copy `columns` into a sample called `name`, leaving out the points whose position is not finite.

    For a chunk of a file, `brightest` is the whole file's `brightest_color`.
    """
    fields = _canonical(columns, name)
    axes = _take(fields, _POSITIONS)
    if not axes:
        found = ", ".join(fields) or "none"
        raise InputError(f"{name}: it lacks x, y or z (its fields: {found}). Export it with all three coordinates.")
    channels, normals = _take(fields, _COLORS), _take(fields, _NORMALS)
    sample = Sample(
        positions=np.stack(axes, axis=1, dtype=np.float64),
        normals=np.stack(normals, axis=1, dtype=np.float32) if normals else None,
        extras={key: values.astype(values.dtype.newbyteorder("="), order="C") for key, values in fields.items()},
        name=name,
    )
    finite = np.isfinite(sample.positions).all(axis=1)
    if not finite.any():
        cause = f"none of its {len(finite):,} points has a finite position" if len(finite) else "it has no points"
        raise InputError(f"{name}: {cause}. Export it again, or leave it out.")
    if not finite.all():
        message = f"{name}: left out {(~finite).sum():,} of {len(finite):,} points, whose position is NaN or infinite."
        warnings.warn(message, MinkWarning, stacklevel=3)
        sample = sample.select(np.flatnonzero(finite))
    # Colour comes last, so that the points that were left out have no say in its range.
    return replace(sample, colors=_colors([c[finite] for c in channels], name, brightest)) if channels else sample


def brightest_color(columns: Columns, *, name: str) -> float:
    """The highest value of any colour channel, as it is stored, or 0."""
    return max((float(channel.max()) for channel in _take(_canonical(columns, name), _COLORS)), default=0)


def _canonical(columns: Columns, name: str) -> dict[str, np.ndarray]:
    """Key the columns by canonical name. A contested name goes to the field spelt that way, or else to the first."""
    wanted = {field_name(spelling) for spelling, _ in columns}
    fields: dict[str, np.ndarray] = {}
    for spelling, values in sorted(columns, key=lambda column: column[0] != field_name(column[0])):
        key = field_name(spelling)
        if key in fields:
            free = next(new for n in range(2, len(columns) + 2) if (new := f"{key}_{n}") not in {*wanted, *fields})
            message = f"{name}: two fields are both called '{key}'. Ask for '{free}' to get the file's '{spelling}'."
            warnings.warn(message, MinkWarning, stacklevel=4)
            key = free
        fields[key] = values
    return fields


def _take(fields: dict[str, np.ndarray], spellings: list[tuple[str, str, str]]) -> list[np.ndarray]:
    """Remove and return the first triple that `fields` has in full, or nothing."""
    triple = next((names for names in spellings if all(key in fields for key in names)), ())
    return [fields.pop(key) for key in triple]


def _colors(channels: list[np.ndarray], name: str, brightest: float) -> np.ndarray:
    """`[N, 3]` float32 from 0 to 255. The values decide the range, since 16-bit fields often hold 8-bit colour."""
    # Some writers declare a signed byte and store 0-255 in it.
    colors = np.stack([c.view(np.uint8) if c.dtype == np.int8 else c for c in channels], axis=1, dtype=np.float32)
    low, high = colors.min(), np.maximum(colors.max(), brightest)
    if not 0 <= low <= high <= 65535:
        raise InputError(f"{name}: its colours run from {low:g} to {high:g}. Export them as 0-1, 0-255 or 0-65535.")
    if high >= 256:
        # Flooring undoes both conventions, times 256 and times 257.
        colors = np.floor(colors / 256)
    elif high < 2 and all(values.dtype.kind == "f" for values in channels):
        # Interpolated 0-1 colours overshoot a little.
        colors *= 255
    return np.minimum(colors, 255)
