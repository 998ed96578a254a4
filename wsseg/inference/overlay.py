"""An image with its mask painted on, above a legend."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from wsseg.data import IGNORED, PALETTE, distinct_values

_COLOURS = np.array(PALETTE, dtype=np.uint8).reshape(-1, 3)
_MIN_WIDTH = 160  # of the picture, so that a narrow image's legend is readable
_STRIP_PIXELS = 2**20
_MAX_LABEL_LENGTH = 60
_PAPER, _INK = (255, 255, 255), (32, 32, 32)


def draw_overlay(
    image: Tensor, mask: NDArray[np.uint8], classes: Sequence[str], max_side: int | None = None
) -> Image.Image:
    """Paint `mask` (H, W) on the uint8 `image` (3, H, W), and name its classes in a band below.

    The image keeps its size and lies at the top left, unless it is reduced to fit `max_side`.
    """
    pixels = image.permute(1, 2, 0).to("cpu", torch.uint8).numpy()
    if max_side is not None and max(mask.shape) > max_side:
        picture = Image.fromarray(pixels)
        picture.thumbnail((max_side, max_side))
        pixels = np.asarray(picture)
        mask = np.asarray(Image.fromarray(mask).resize(picture.size, Image.Resampling.NEAREST))
    values, (height, width) = distinct_values(mask), mask.shape
    if IGNORED in values:  # It shows as background: the thin rims of drawn masks would each get two outlines.
        mask = mask * (mask != IGNORED)
    page_width = max(width, _MIN_WIDTH)
    present = tuple((value, classes[value - 1]) for value in values if 0 < value <= len(classes))
    legend = _draw_legend(present, page_width, max(12, min(page_width, 2 * height) // 36))

    page = Image.new("RGB", (page_width, height + legend.height), _PAPER)
    page.paste(legend, (0, height))
    step = max(1, _STRIP_PIXELS // width)
    for top in range(0, height, step):
        bottom = min(top + step, height)
        page.paste(_paint(Image.fromarray(pixels[top:bottom]), mask, top, bottom), (0, top))
    return page


def _paint(strip: Image.Image, mask: NDArray[np.uint8], top: int, bottom: int) -> Image.Image:
    """Tint the objects in rows `top` to `bottom`, and outline them so that dark colours show too."""
    values = mask[top:bottom]
    reach = max(1, max(mask.shape) // 800)
    below = mask[np.minimum(np.arange(top, bottom) + reach, mask.shape[0] - 1)]
    right = np.pad(values, ((0, 0), (0, reach)), mode="edge")[:, reach:]
    colours = Image.fromarray(values)
    colours.putpalette(_COLOURS.tobytes())
    opacity = (values > 0) * np.uint8(140)
    strip.paste(colours.convert("RGB"), mask=Image.fromarray(opacity))
    strip.paste(_PAPER, mask=Image.fromarray((values != below) | (values != right)))
    return strip


@functools.lru_cache(maxsize=4)
def _draw_legend(names: tuple[tuple[int, str], ...], width: int, text_height: int) -> Image.Image:
    """A swatch for each mask value and its name, in as many lines as they need."""
    font = legend_font(text_height)
    gap, line = text_height // 2, text_height * 3 // 2
    entries = []
    x, y = gap, gap
    for value, name in names:
        label = _fitted(f"#{value} {name}", font, width - line - 2 * gap)
        length = line + int(font.getlength(label))
        if x > gap and x + length > width - gap:
            x, y = gap, y + line
        entries.append((x, y, value, label))
        x += length + 2 * gap

    legend = Image.new("RGB", (width, y + line), _PAPER)
    draw = ImageDraw.Draw(legend)
    if not entries:
        draw.text((gap, gap + text_height // 2), "nothing found", _INK, font, anchor="lm")
    for x, y, value, label in entries:
        draw.rectangle((x, y, x + text_height, y + text_height), tuple(_COLOURS[value].tolist()), _INK)
        draw.text((x + line, y + text_height // 2), label, _INK, font, anchor="lm")
    return legend


def _fitted(label: str, font: ImageFont.FreeTypeFont | ImageFont.ImageFont, width: int) -> str:
    """`label` on one line, cut short if it is wider than `width`."""
    label = " ".join(label.split())
    kept = min(len(label), _MAX_LABEL_LENGTH)
    shown = label if kept == len(label) else label[:kept] + "..."
    while kept > 1 and font.getlength(shown) > width:
        kept -= 1
        shown = label[:kept] + "..."
    return shown


@functools.lru_cache(maxsize=32)
def legend_font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Pillow's own font has little beyond ASCII, so a common system font goes first."""
    for name in ("DejaVuSans.ttf", "Arial.ttf", "arial.ttf"):
        try:
            return ImageFont.truetype(name, size)
        except OSError:
            continue
    return ImageFont.load_default(size)
