"""A PNG of a cloud: a panel for each coloring, with its legend."""

import math
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from mink.reporting.colorings import RAMP, Coloring
from mink.reporting.rendering import Raster
from mink.storage import replacing

_INK = (40, 40, 40)
_MARGIN, _LINE, _SWATCH, _RAMP_WIDTH = 12, 22, 14, 128
_EDGE = 4
_MAX_SWATCHES = 60


def panels_across(count: int) -> int:
    """Up to three lie in a row, and more in a grid."""
    return count if count <= 3 else math.ceil(math.sqrt(count))


def picture(raster: Raster, colorings: Sequence[Coloring], title: str) -> Image.Image:
    height, width = raster.points.shape
    across = panels_across(len(colorings))
    legends = [legend(coloring, width) for coloring in colorings]
    rows = [range(first, min(first + across, len(colorings))) for first in range(0, len(colorings), across)]
    tops = np.cumsum([0, *(height + max(legends[number].height for number in row) for row in rows)]).tolist()
    sheet = Image.new("RGB", (across * width, tops[-1] + (_LINE + _MARGIN if title else 0)), "white")
    for row, top in zip(rows, tops, strict=False):
        for column, number in enumerate(row):
            panel = Image.fromarray(raster.painted(colorings[number].colors))
            # A white edge keeps the points of a zoomed panel from running into its neighbour.
            ImageDraw.Draw(panel).rectangle((0, 0, width - 1, height - 1), outline="white", width=_EDGE)
            sheet.paste(panel, (column * width, top))
            sheet.paste(legends[number], (column * width, top + height))
    _write(ImageDraw.Draw(sheet), (_MARGIN, tops[-1]), title, sheet.width - 2 * _MARGIN)
    return sheet


def save_png(image: Image.Image, path: Path) -> None:
    with replacing(path) as file:
        image.save(file, "PNG", optimize=True)


def legend(coloring: Coloring, width: int) -> Image.Image:
    """The coloring's title, and below it what its colours mean, in as many lines as that takes."""
    swatches = coloring.swatches[:_MAX_SWATCHES]
    image = Image.new("RGB", (width, (len(swatches) + 4) * _LINE + _MARGIN), "white")
    draw, room = ImageDraw.Draw(image), width - 2 * _MARGIN
    _write(draw, (_MARGIN, 0), coloring.title, room, bold=True)
    x, y = _MARGIN, _LINE
    if coloring.ramp is not None:
        low, high = (f"{value:,.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:.3g}" for value in coloring.ramp)
        x += _write(draw, (x, y), low, room) + _MARGIN // 2
        image.paste(Image.fromarray(RAMP[None]).resize((_RAMP_WIDTH, _SWATCH)), (x, y + (_LINE - _SWATCH) // 2))
        x += _RAMP_WIDTH + _MARGIN // 2
        x += _write(draw, (x, y), high, room) + _MARGIN
    for name, color in swatches:
        if x > _MARGIN and x + _LINE + _font().getlength(_one_line(name)) > _MARGIN + room:
            x, y = _MARGIN, y + _LINE
        top = y + (_LINE - _SWATCH) // 2
        draw.rectangle((x, top, x + _SWATCH - 1, top + _SWATCH - 1), tuple(color), outline=_INK)
        x += _LINE + _write(draw, (x + _LINE - 3, y), name, room - _LINE) + _MARGIN
    if left_out := len(coloring.swatches) - len(swatches):
        y += _LINE
        _write(draw, (_MARGIN, y), f"and {left_out:,} more", room)
    return image.crop((0, 0, width, y + _LINE + _MARGIN))


def _write(draw: ImageDraw.ImageDraw, corner: tuple[int, int], text: str, room: int, *, bold: bool = False) -> int:
    """One line, shortened from the front to fit `room`, since a path ends in what matters. Gives its width."""
    font, text = _font(bold), _one_line(text)
    while len(text) > 1 and font.getlength(text) > room:
        text = "…" + text[2:]
    draw.text((corner[0], corner[1] + _LINE // 2), text, _INK, font, anchor="lm")
    return math.ceil(font.getlength(text))


def _one_line(text: str) -> str:
    """A file's name may hold any byte, and a font takes only text."""
    return " ".join(text.encode(errors="replace").decode().split())[-300:]


@cache
def _font(bold: bool = False) -> ImageFont.FreeTypeFont:
    """The one that matplotlib ships, so that pictures are the same on every machine."""
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf", f"DejaVuSans{'-Bold' * bold}.ttf"), 14)
