"""The kinds of image that `predict` takes, brought to one form."""

import math
import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from wsseg.data import PixelFormat, Record, photo_size, read_image
from wsseg.inference.views import Shape, shape_of
from wsseg.workers import Workers

UNREADABLE = (ValueError, OSError, ImportError)

_CHANNEL_COUNTS = (1, 3, 4)
_JPEG_SUFFIXES = (".jpg", ".jpeg")
_GPU_AHEAD, _CPU_AHEAD = 32, 2  # images that are read early
_UNKNOWN_BYTES = 2**27


class Input(NamedTuple):
    """An image that has been read."""

    pixels: Tensor  # uint8 (3, h, w)
    size: Shape  # the image's own, of which `pixels` may be a reduction
    no_data: NDArray[np.bool_] | None = None  # (H, W)
    reduced_from: Path | None = None
    true_tags: Collection[int] | None = None  # if given, the only classes that may enter its mask

    @property
    def is_as_stored(self) -> bool:
        """Neither reduced, nor filled in where it has no data."""
        return self.reduced_from is None and self.no_data is None


ImageLike = str | os.PathLike[str] | Image.Image | NDArray[Any] | Tensor
Source = ImageLike | Input | Record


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
        if isinstance(image, Record):
            return Input(pixels := image.read_photo(), shape_of(pixels))
        if isinstance(image, Tensor):
            values = image.detach().cpu()
            image = self._bands_last(
                (values.float() if values.dtype == torch.bfloat16 else values).numpy(), 0
            )
        elif isinstance(image, np.ndarray):
            image = self._bands_last(image, 2)
        elif not isinstance(image, Image.Image):
            raise ValueError(
                f"image must be one path, PIL image, NumPy array or tensor, but is a {type(image).__name__}."
            )
        decoded = read_image(image, self.format)
        return Input(decoded.image, decoded.size, decoded.no_data)

    def read_ahead(self, images: Iterable[Source], device: torch.device) -> Iterator[Input | Exception]:
        """`read` of each image, or the error that it raises. Threads read files early."""
        largest = 0  # image so far, in bytes

        def expected_bytes(_: object) -> int:
            return largest or _UNKNOWN_BYTES

        def attempt(image: Source) -> Input | Exception:
            try:
                return self.read(image)
            except UNREADABLE as error:
                return error

        def is_in_memory(image: Source) -> bool:
            """Such an image is read at once, as the caller may close or refill it."""
            return not isinstance(image, str | os.PathLike | Record)

        ahead = _GPU_AHEAD if device.type == "cuda" else _CPU_AHEAD
        with Workers() as threads:
            for image in threads.map(attempt, images, ahead, expected_bytes, is_quick=is_in_memory):
                if isinstance(image, Input):
                    largest = max(largest, image.pixels.numel())
                yield image

    def least_size(self, source: Path | Record) -> Shape:
        """How small an image may be decoded, from its header."""
        if isinstance(source, Record):
            return source.read_size()
        size = photo_size(source)
        if source.suffix.lower() not in _JPEG_SUFFIXES:
            return size
        factor = min(1, self.least_side / (min(size) if self.both_sides else max(size)))
        return math.ceil(size[0] * factor), math.ceil(size[1] * factor)

    def _read_file(self, path: Path) -> Input:
        may_shrink = path.suffix.lower() in _JPEG_SUFFIXES and self.least_side < math.inf
        decoded = read_image(path, self.format, self.least_size(path) if may_shrink else None)
        is_reduced = shape_of(decoded.image) != decoded.size
        return Input(decoded.image, decoded.size, decoded.no_data, path if is_reduced else None)

    def _bands_last(self, array: NDArray[Any], usual_axis: int) -> NDArray[Any]:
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
        return array


def _require_unit_floats(array: NDArray[Any]) -> None:
    if array.dtype.kind != "f":
        raise ValueError(f"image has type {array.dtype}, but must be uint8, uint16, or float from 0 to 1.")
    low, high = array.min(), array.max()
    if not (low >= -0.001 and high <= 1.001):  # resizing leaves rounding errors; NaN fails too
        raise ValueError(
            f"image has floats from {low:g} to {high:g}, but they must lie from 0 to 1. "
            "Give plain pixels: the model does its own normalisation."
        )
