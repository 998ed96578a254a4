"""How the values in a file become the 8-bit RGB that wsseg works in."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

import numpy as np

from wsseg.config.data import PixelSettings

_USUAL_WHITES = (1, 255, 1023, 4095, 16383, 65535)
_OUTLIERS = 1e-4  # the share of an image's pixels, at each end, that may be dead or hot
_BRIGHT = 0.99  # the quantile that stands for an image's brightness
_UNDECLARED_NO_DATA = (-9999, -32767, -32768, 65535, float(np.finfo("f4").min))
_MEASURED_PIXELS = 2**18
_GREY_SPREAD = 4  # levels between the channels of a grey image, after compression


@dataclass(frozen=True)
class PixelFormat:
    """The range and the bands that a data set is read with, and that its checkpoints keep.

    Args:
        range: The values that become black and white, in images of more than 8 bits. 8-bit images are
            never rescaled. None stands for 0 to 65,535 in integers and 0 to 1 in floats.
        bands: The one or three bands to read, counted from 1. None stands for the first three.
        tiff_alpha: Lay a TIFF's alpha band over white, as a PNG's is.
        no_data: What a model sees where a file declares no data: the image's "mean" colour, or the values
            as "stored". "black" is the latter, but for GDAL's value in an image of more than 8 bits.
        brightness: Measured on the training images, if all have more than 8 bits: the lowest and the highest
            99th percentile. It tells when a new image has another bit depth.
        in_colour: Measured: no training image is grey.

    Example:
        >>> image = read_photo("field.tif", PixelFormat(range=(0, 4095), bands=(4, 3, 2)))
    """

    range: tuple[float, ...] | None = None
    bands: tuple[int, ...] | None = None
    tiff_alpha: bool = False
    no_data: Literal["mean", "black", "stored"] = "mean"
    brightness: tuple[float, ...] | None = field(default=None, compare=False)
    in_colour: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        checked = PixelSettings(range=self.range, bands=self.bands, tiff_alpha=self.tiff_alpha)
        object.__setattr__(self, "range", checked.range)
        object.__setattr__(self, "bands", checked.bands)
        object.__setattr__(self, "brightness", self.brightness and tuple(map(float, self.brightness)))

    def as_dict(self) -> dict[str, Any]:
        """Plain values, for a checkpoint or a JSON file."""
        return {
            name: list(value) if isinstance(value, tuple) else value for name, value in vars(self).items()
        }

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "PixelFormat":
        """The inverse of `as_dict`."""
        return cls(**{each.name: values[each.name] for each in fields(cls) if each.name in values})

    def with_keys(self, range: Any = None, bands: Any = None) -> "PixelFormat":
        """With what a user typed, where it is not None or "auto". A typed range is taken on trust."""
        pixels = self if range in (None, "auto") else replace(self, range=range, brightness=None)
        return pixels if bands in (None, "auto") else replace(pixels, bands=bands)

    def indices(self, count: int) -> list[int]:
        """Which of `count` bands are read, counted from 0."""
        if self.bands is None or (count == 1 and self.bands == (1, 2, 3)):
            return [0, 1, 2] if count >= 3 else [0]
        if max(self.bands) > count:
            raise ValueError(f"it has {count} band{'s' * (count > 1)}, but data.bands is {list(self.bands)}")
        return [band - 1 for band in self.bands]

    def scale(self, values: np.ndarray, white: int | None = None) -> np.ndarray:
        """Values of any type as uint8. `white` is the top of the file's own range, if it states one."""
        if values.dtype == np.uint8 or not values.size:
            return values.astype(np.uint8, copy=False)
        levels = values.astype(np.float32)
        least, most = np.fmin.reduce(levels, axis=None), np.fmax.reduce(levels, axis=None)
        low, high = self.range or (0, white or (1 if values.dtype.kind in "fb" else 65535))
        are_fractions = values.dtype.kind == "f" and not white and least >= -0.001 and most <= 1.001
        if are_fractions and not 0 < high < 255:
            low, high = 0, 1  # Such floats are scaled already. Resizing leaves rounding errors.
        elif self.range is None and (least < -0.001 or most > high + 0.001):
            raise ValueError(
                f"its values, {least:g} to {most:g}, lie outside 0 to {high}. "
                "Give range=[<black>,<white>], which is data.range in training"
            )
        levels = np.nan_to_num(levels.clip(low, high, out=levels), copy=False, nan=low)
        return ((levels - low) * (255 / (high - low)) + 0.5).astype(np.uint8)

    def depth_mismatch(self, values: np.ndarray, white: int | None) -> str:
        """Why `scale` would give a model's input the wrong brightness, with the cure; or ""."""
        if values.dtype == np.uint8:
            if self.brightness and self.range and (self.range[0] != 0 or self.range[1] not in _USUAL_WHITES):
                return (
                    f"has 8 bits, but the model was trained on the values {self.range[0]:g} to "
                    f"{self.range[1]:g} of deeper images. If it shows them from black to white, give "
                    "range=[0,255]; if not, give it in its original depth"
                )
            return ""
        if values.dtype.kind not in "iu" or (levels := _levels(values)) is None:
            return ""
        darkest, bright, brightest = levels
        if self.range is None:  # A camera's 10, 12 or 14 bits are stored in 16, as is a dark 16-bit image.
            is_other, trained = not white and brightest <= _USUAL_WHITES[-2], "8-bit images"
        elif self.brightness:
            low, high = self.brightness
            # Two bits are a factor of 4. Darkness says nothing where the training images vary that much.
            is_other = bright > 2 * high > 0 or (bright < low / 2 and 4 * low > high)
            trained = f"images that reach {low:g} to {high:g}"
        else:
            return ""
        if not is_other or darkest == brightest:
            return ""
        top = next((top for top in _USUAL_WHITES[1:] if brightest <= top), int(brightest))
        return (
            f"has values up to {brightest:g}, but the model was trained on {trained}. Say which values are "
            f"black and white: range=[0,{top}] if it has {top.bit_length()} bits"
        )

    def measured(self, images: Iterable[np.ndarray]) -> "PixelFormat":
        """With the facts of these training images, each (H, W, 1 or 3), and their range if none is given."""
        deep, in_colour = [], []
        for values in filter(np.size, images):
            is_deep = values.dtype != np.uint8
            in_colour.append(np.ptp(sample_of(values), axis=2).mean() > (0 if is_deep else _GREY_SPREAD))
            if not is_deep or (levels := _levels(values)):
                deep.append(levels if is_deep else None)
        facts = replace(self, in_colour=bool(in_colour) and all(in_colour))
        if not any(deep):
            return facts
        darkest, bright, brightest = zip(*filter(None, deep), strict=True)
        brightness = (min(bright), max(bright)) if all(deep) else None
        return replace(facts, range=self.range or _range(min(darkest), max(brightest)), brightness=brightness)


def sample_of(values: np.ndarray) -> np.ndarray:
    """Evenly spaced rows and columns of (H, W, bands)."""
    stride = math.ceil(math.sqrt(values.size / _MEASURED_PIXELS)) or 1
    return values[::stride, ::stride]


def _levels(values: np.ndarray) -> list[float] | None:
    """An image's darkest value, its brightness and its brightest value; None if it has no data."""
    sample = sample_of(values).astype(np.float64)
    if not (data := sample[np.isfinite(sample) & ~np.isin(sample, _UNDECLARED_NO_DATA)]).size:
        return None
    return np.quantile(data, [_OUTLIERS, _BRIGHT, 1 - _OUTLIERS], method="nearest").tolist()


def _range(low: float, high: float) -> tuple[float, float]:
    """A usual range, such as 0 to 4,095, wins if the values fill half of it."""
    white = next((white for white in _USUAL_WHITES if high <= white), None)
    if white and low >= 0 and (high - low >= white / 2 or high == low):
        return 0, white
    return low, high if high > low else low + 1
