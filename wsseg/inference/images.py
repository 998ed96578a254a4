"""The kinds of image that `predict` takes, brought to one form."""

import math
import os
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from wsseg.data import PixelFormat, photo_from_array, photo_from_pil, photo_size, read_photo
from wsseg.data.opening import open_image
from wsseg.inference.views import Shape, shape_of
from wsseg.workers import map_ahead

UNREADABLE = (ValueError, OSError, ImportError)

_CHANNEL_COUNTS = (1, 3, 4)
_JPEG_SUFFIXES = (".jpg", ".jpeg")
_GPU_AHEAD, _CPU_AHEAD = 32, 2  # images that are read early


class Input(NamedTuple):
    """An image that has been read."""

    pixels: Tensor  # uint8 (3, h, w)
    size: Shape  # the image's own, of which `pixels` may be a reduction
    no_data: NDArray[np.bool_] | None = None  # (H, W)
    reduced_from: Path | None = None
    true_tags: Collection[int] | None = None  # if given, the only classes that may enter its mask


ImageLike = str | os.PathLike[str] | Image.Image | NDArray[Any] | Tensor
Source = ImageLike | Input | Callable[[], Tensor]  # such a function gives uint8 (3, H, W)


class Reader(NamedTuple):
    """How a model reads images. A JPEG may be decoded at a half, quarter or eighth, down to `least_side`."""

    format: PixelFormat
    least_side: float = math.inf
    both_sides: bool = False  # or only the long one

    def read(self, image: Source) -> Input:
        """A PIL image, array or tensor is read as the same pixels in a file are."""
        if isinstance(image, Input):
            return image
        if isinstance(image, str | os.PathLike):
            return self._read_file(Path(image).expanduser())
        if callable(image):
            pixels = image()
        elif isinstance(image, Image.Image):
            pixels = photo_from_pil(image, self.format)
        elif isinstance(image, Tensor):
            values = image.detach().cpu()
            pixels = self._from_array(
                (values.float() if values.dtype == torch.bfloat16 else values).numpy(), 0
            )
        elif isinstance(image, np.ndarray):
            pixels = self._from_array(image, 2)
        else:
            raise ValueError(
                f"image must be one path, PIL image, NumPy array or tensor, but is a {type(image).__name__}."
            )
        return Input(pixels, shape_of(pixels))

    def read_ahead(self, images: Iterable[Source], device: torch.device) -> Iterator[Input | Exception]:
        """`read` of each image, or the error that it raises. Threads read files early."""
        largest = 2**27  # a guess at an image's bytes, until one is known
        is_first = True

        def attempt(image: Source | Exception) -> Input | Exception:
            try:
                return image if isinstance(image, Exception) else self.read(image)
            except UNREADABLE as error:
                return error

        # What is in memory is read at once, as the caller may close or refill it.
        taken = (
            each if isinstance(each, str | os.PathLike) or callable(each) else attempt(each)
            for each in images
        )
        ahead = _GPU_AHEAD if device.type == "cuda" else _CPU_AHEAD
        for image in map_ahead(attempt, taken, ahead=ahead, size=lambda _: largest):  # noqa: B023
            if isinstance(image, Input):
                largest, is_first = max(0 if is_first else largest, image.pixels.numel()), False
            yield image

    def reduction(self, path: Path, size: Shape) -> int:
        """By how much the sides of a file of `size` shrink as it is read."""
        room = self._side(size) / self.least_side if path.suffix.lower() in _JPEG_SUFFIXES else 1
        return next((factor for factor in (8, 4, 2) if factor <= room), 1)

    def _read_file(self, path: Path) -> Input:
        if self.reduction(path, shape := photo_size(path)) > 1:
            side = self._side(shape)
            with open_image(path) as image:
                width, height = (math.ceil(length * self.least_side / side) for length in image.size)
                if image.draft(None, (width, height)):
                    return Input(photo_from_pil(image, self.format), shape, reduced_from=path)
        pixels = read_photo(path, self.format)
        return Input(pixels, shape_of(pixels))

    def _side(self, size: Shape) -> int:
        return min(size) if self.both_sides else max(size)

    def _from_array(self, array: NDArray[Any], usual_axis: int) -> Tensor:
        """`usual_axis` is where the array's library keeps the channels. The other end is tried too."""
        ends = (usual_axis, 2 - usual_axis) if array.ndim == 3 else ()
        axes = [axis for axis in ends if array.shape[axis] in _CHANNEL_COUNTS]
        if self.format.bands is not None:
            axes += sorted(ends, key=lambda axis: array.shape[axis])
        if array.size == 0 or not (axes or array.ndim == 2):
            raise ValueError(
                f"image has shape {array.shape}, but must be one image: (H, W), (H, W, C) or (C, H, W), "
                "with 1, 3 or 4 channels."
            )
        array = np.moveaxis(array, axes[0], 2) if axes else array[..., None]
        if self.format.range is None and array.dtype not in (np.uint8, np.uint16):
            _require_unit_floats(array)
        elif array.shape[2] == 4 and array.dtype != np.uint8 and self.format.bands is None:
            warnings.warn("The image has 4 bands, of which the first three are read as RGB.", stacklevel=2)
        return photo_from_array(array, self.format)


def _require_unit_floats(array: NDArray[Any]) -> None:
    if array.dtype.kind != "f":
        raise ValueError(f"image has type {array.dtype}, but must be uint8, uint16, or float from 0 to 1.")
    low, high = array.min(), array.max()
    if not (low >= -0.001 and high <= 1.001):  # resizing leaves rounding errors; NaN fails too
        raise ValueError(
            f"image has floats from {low:g} to {high:g}, but they must lie from 0 to 1. "
            "Give plain pixels: the model does its own normalisation."
        )
