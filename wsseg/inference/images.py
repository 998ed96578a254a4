"""The kinds of image that `predict` takes, brought to one form."""

from __future__ import annotations

import contextlib
import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from wsseg.data import PixelFormat, photo_from_pil, photo_size, read_photo
from wsseg.data.opening import open_image
from wsseg.data.photos import photo_from_array
from wsseg.inference.old_workers import in_order, pool
from wsseg.inference.views import Shape, shape_of

ImageLike = str | os.PathLike[str] | Image.Image | NDArray[Any] | Tensor

_CHANNEL_COUNTS = (1, 3, 4)
_JPEG_SUFFIXES = (".jpg", ".jpeg")


class Photo(NamedTuple):
    pixels: Tensor  # uint8 (3, h, w)
    shape: Shape  # the image's own, of which `pixels` may be a reduction
    file: Path | None = None  # where `pixels` are reduced: the whole image


class Reader(NamedTuple):
    """How a model reads images. A JPEG may be decoded at a half, quarter or eighth, down to `least_side`."""

    format: PixelFormat
    least_side: float = math.inf
    both_sides: bool = False  # or only the long one

    def read(self, image: ImageLike) -> Photo:
        """A path, PIL image, array or tensor, read as the same pixels in a file are."""
        if isinstance(image, str | os.PathLike):
            path = Path(image).expanduser()
            return self.read_file(path, photo_size(path))
        if isinstance(image, Image.Image):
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
        return Photo(pixels, shape_of(pixels))

    def read_ahead(self, images: Iterable[ImageLike | Photo], ahead: int) -> Iterator[Photo | Exception]:
        """`read` of each image, or the error that it raises. Threads read up to `ahead` files early."""

        def attempt(read: Callable[..., Photo], *arguments: Any) -> Photo | Exception:
            try:
                return read(*arguments)
            except (ValueError, OSError, ImportError) as error:
                return error

        def start(image: ImageLike | Photo) -> tuple[Future[Photo | Exception], int]:
            if isinstance(image, str | os.PathLike):
                with contextlib.suppress(ValueError, OSError, ImportError):  # `read` meets the same fault
                    shape = photo_size(path := Path(image).expanduser())
                    return threads.submit(attempt, self.read_file, path, shape), math.prod(shape)
            done: Future[Photo | Exception] = Future()
            # At once: the caller may close or refill the image.
            done.set_result(image if isinstance(image, Photo) else attempt(self.read, image))
            return done, 0

        with pool() as threads:
            yield from in_order(map(start, images), ahead)

    def reduction(self, path: Path, shape: Shape) -> int:
        """By how much the sides of a file of `shape` shrink as it is read."""
        room = self._side(shape) / self.least_side if path.suffix.lower() in _JPEG_SUFFIXES else 1
        return next((factor for factor in (8, 4, 2) if factor <= room), 1)

    def read_file(self, path: Path, shape: Shape) -> Photo:
        if self.reduction(path, shape) > 1:
            side = self._side(shape)
            with open_image(path) as image:
                width, height = (math.ceil(length * self.least_side / side) for length in image.size)
                if image.draft(None, (width, height)):
                    return Photo(photo_from_pil(image, self.format), shape, path)
        pixels = read_photo(path, self.format)
        return Photo(pixels, shape_of(pixels))

    def _side(self, shape: Shape) -> int:
        return min(shape) if self.both_sides else max(shape)

    def _from_array(self, array: NDArray[Any], usual_axis: int) -> Tensor:
        """`usual_axis` is where the array's library keeps the channels. The other end is tried too."""
        ends = (usual_axis, 2 - usual_axis) if array.ndim == 3 else ()
        axes = [axis for axis in ends if array.shape[axis] in _CHANNEL_COUNTS]
        if self.format.bands is not None:
            axes += sorted(ends, key=lambda axis: array.shape[axis])
        if array.size == 0 or not (axes or array.ndim == 2):
            raise ValueError(
                f"image has shape {array.shape}, but must be one photo: (H, W), (H, W, C) or (C, H, W), "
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
