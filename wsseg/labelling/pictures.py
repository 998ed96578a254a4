"""Images as a browser can show them."""

import colorsys
import io

import cv2
import numpy as np
from PIL import Image
from torch import Tensor

from wsseg.data import IGNORED
from wsseg.labelling.spans import Mask

MAX_SIDE, MAX_PIXELS = 16_384, 100_000_000  # what browsers decode and draw
_LOSSLESS_PIXELS = 600_000
_OPACITY = 0.4


def _colour(value: int) -> tuple[int, ...]:
    """Hues a golden angle apart, and bright, so that neighbours differ and all show on grey images."""
    shade = colorsys.hsv_to_rgb((0.88 + 0.618 * (value - 1)) % 1, (0.8, 0.55, 1)[(value - 1) // 8 % 3], 1)
    return tuple(round(255 * channel) for channel in shade)


COLOURS = [(0, 0, 0), *map(_colour, range(1, IGNORED)), (255, 255, 255)]  # by a mask's value


def whole_picture(image: Tensor) -> tuple[bytes, str]:
    """uint8 (3, H, W) as a file of the same size, and its media type."""
    _, height, width = image.shape
    if max(height, width) > MAX_SIDE or height * width > MAX_PIXELS:
        raise ValueError(
            f"At {width:,}×{height:,} pixels, this image is past the page's limit of {MAX_SIDE:,} a side "
            f"and {MAX_PIXELS // 10**6} megapixels. Skip it, or cut it into parts."
        )
    picture = Image.fromarray(image.permute(1, 2, 0).numpy())
    if height * width <= _LOSSLESS_PIXELS:
        return _encoded(picture, "png", compress_level=1)
    return _encoded(picture, "jpeg", quality=92)


def small_picture(image: Tensor, side: int, mask: Mask | None = None) -> tuple[bytes, str]:
    """As `whole_picture`, with a long side of `side` and under a mask (H, W), if one is given."""
    _, height, width = image.shape
    size = max(1, side * width // max(height, width)), max(1, side * height // max(height, width))
    picture = Image.fromarray(image.permute(1, 2, 0).numpy()).resize(size, reducing_gap=2)
    if mask is not None:
        values = np.asarray(Image.fromarray(mask).resize(size, Image.Resampling.NEAREST))
        is_edge = cv2.morphologyEx(values, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) > 0
        alpha = np.where(is_edge, 255, 255 * _OPACITY) * ((values > 0) & (values != IGNORED))
        colours = Image.fromarray(np.array(COLOURS, np.uint8)[values])
        picture.paste(colours, mask=Image.fromarray(alpha.astype(np.uint8)))
    return _encoded(picture, "jpeg", quality=88, subsampling=0)


def _encoded(picture: Image.Image, kind: str, **options: int) -> tuple[bytes, str]:
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue(), f"image/{kind}"
