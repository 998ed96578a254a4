"""Images of any common format and colour mode, as upright 8-bit RGB."""

from __future__ import annotations

import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image

from wsseg.data.faults import parsing, unless_faulty
from wsseg.data.files import walk
from wsseg.data.images.decoders import DICOM_SUFFIXES, Header, PillowDecoder, Raster, open_image
from wsseg.data.images.pixels import PixelFormat, sample_of
from wsseg.data.limits import require_pixels
from wsseg.data.masks import distinct_values

if TYPE_CHECKING:
    from torch import Tensor

# HEIC cannot be decoded. It is listed so that such images are named instead of passed over.
IMAGE_SUFFIXES: tuple[str, ...] = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".tif", ".tiff")
IMAGE_SUFFIXES += (".webp", ".gif", ".avif", ".ppm", ".pgm", *DICOM_SUFFIXES, ".heic", ".heif")
_TRANSPARENT = (
    "has a last band that is taken for transparency, and laid over white. "
    "If it holds data, such as near infrared, train with data.bands=[1,2,3]."
)
ANOTHER_RANGE = "Give another with data.range=[<black>,<white>]."
_FLAT_LEVELS = 8  # An image with fewer of the 256 has lost its contrast.
_DEFAULT = PixelFormat()

Source = str | Path | Image.Image | np.ndarray


class Bands(NamedTuple):
    """The bands of an image that are read, before scaling."""

    name: object  # for messages
    values: np.ndarray  # (H, W, 1 or 3)
    no_data: np.ndarray | None  # bool (H, W); None if every pixel has data
    white: int | None
    header: Header
    is_transparent: bool = False  # and was laid over white

    def with_data(self) -> np.ndarray:
        """As `values`, with one column of the pixels that have data, if some have none."""
        return self.values if self.no_data is None else self.values[~self.no_data][:, None]

    def as_rgb(self, pixels: PixelFormat, fill: bool = False) -> np.ndarray:
        """uint8 (H, W, 3). No-data is black or, with `fill`, the mean colour, which shows no class."""
        with parsing(f"{self.name} cannot be read", MemoryError):
            if pixels.no_data == "mean" and self.no_data is not None:
                data = pixels.scale(self.with_data(), self.white)[:, 0]
                levels: np.ndarray = np.zeros(self.values.shape, np.uint8)
                levels[~self.no_data] = data
                levels[self.no_data] = data.mean(axis=0).round() if fill and data.size else 0
            elif pixels.no_data == "black" and self.header.is_deep and self.header.no_data_value is not None:
                with np.errstate(over="ignore"):
                    has_data = self.values != self.header.no_data_value
                levels = pixels.scale(np.where(has_data, self.values, 0), self.white) * has_data
            else:
                levels = pixels.scale(self.values, self.white)
        return np.ascontiguousarray(levels if levels.shape[2] == 3 else np.dstack([levels] * 3))

    def losses(self, image: np.ndarray, pixels: PixelFormat) -> list[str]:
        """What is lost in the `image` of `as_rgb`, and the key against it. Each text follows a name."""
        found = [] if self.header.has_alpha and self.no_data is not None else left_out(self.header, pixels)
        if self.is_transparent and not pixels.tiff_alpha:
            found.append(_TRANSPARENT)
        if self.header.is_deep:
            levels = distinct_values(image.reshape(len(image), -1))
            is_flat = len(levels) < _FLAT_LEVELS <= len(np.unique(sample_of(self.with_data())))
            if is_flat or (pixels.range is None and 0 < max(levels) <= 16):
                low, high = pixels.range or (0, self.white or 65535)
                found.append(f"is nearly flat in the range {low:g} to {high:g}. {ANOTHER_RANGE}")
        return found


class Decoded(NamedTuple):
    image: Tensor  # uint8 (3, h, w), which may be a reduction
    no_data: np.ndarray | None  # bool (H, W); None if every pixel has data
    size: tuple[int, int]  # the upright (H, W)


def as_tensor(values: np.ndarray) -> Tensor:
    """(H, W) stays; (H, W, 3) becomes (3, H, W). torch is imported here, as checking data needs none."""
    import torch

    tensor = torch.from_numpy(values)
    return tensor.permute(2, 0, 1) if values.ndim == 3 else tensor


def find_photos(folder: str | Path) -> list[Path]:
    """Every image file in a folder, sorted, as `folder / relative name`. System files are passed over.

    Args:
        folder: Its sub-folders are searched too, and links are followed.

    Example:
        >>> predictions = model.predict_many(find_photos("holiday"))
    """
    return [Path(folder, name) for name in walk(Path(folder)) if is_photo(folder, name)]


def is_photo(folder: str | Path, name: str) -> bool:
    """By its extension or, as scanners name files `IM0001` or `1.2.840.7`, by DICOM's mark in its header."""
    if name.lower().endswith(IMAGE_SUFFIXES):
        return True
    path, has_extension = os.path.join(folder, name), os.path.splitext(name)[1][1:2].isalpha()
    if not has_extension and not name.lower().endswith("dicomdir") and os.path.isfile(path):
        with unless_faulty(), open(path, "rb") as file:
            return file.read(132)[128:] == b"DICM"
    return False


def read_photo(path: str | Path, pixels: PixelFormat | None = None) -> Tensor:
    """Read an image file. Errors name it, and a warning tells of any band or page that is left out.

    Args:
        path: A JPEG, PNG, WebP, AVIF, TIFF, BMP, GIF, PPM, PGM or DICOM file.
        pixels: The range and bands to read it with, such as a data set's or a checkpoint's.

    Returns:
        The upright image, uint8 (3, H, W), with channels last in memory. No-data is black.

    Example:
        >>> image = read_photo("scan.png", PixelFormat(range=(0, 4095)))
    """
    pixels = pixels or _DEFAULT
    bands = read_bands(path, pixels)
    image = bands.as_rgb(pixels)
    _warn_of_losses(bands, image, pixels)
    return as_tensor(image)


def read_image(source: Source, pixels: PixelFormat, least_size: tuple[int, int] | None = None) -> Decoded:
    """Read a model's input. Unlike `read_photo`, it refuses an image of another bit depth than the model's.

    Args:
        source: A file, a Pillow image, or an array (H, W) or (H, W, bands).
        pixels: The model's format.
        least_size: A JPEG file may be decoded smaller, down to this upright (H, W).
    """
    bands = read_bands(source, pixels, least_size)
    image = bands.as_rgb(pixels, fill=True)
    if mismatch := pixels.depth_mismatch(bands.with_data(), bands.white):
        raise ValueError(f"{bands.name} {mismatch}.")
    _warn_of_losses(bands, image, pixels)
    return Decoded(as_tensor(image), bands.no_data, bands.header.size)


def read_quietly(source: Source, pixels: PixelFormat) -> Tensor:
    """As `read_photo`, for an image whose warnings the user has had."""
    return as_tensor(read_bands(source, pixels).as_rgb(pixels))


def photo_from_pil(image: Image.Image, pixels: PixelFormat | None = None) -> Tensor:
    """A Pillow image as `read_photo` would give it: uint8 (3, H, W).

    Args:
        image: Of any mode. It is left as it is.
        pixels: The range and bands to read it with.

    Example:
        >>> photo_from_pil(Image.new("L", (4, 2))).shape
        torch.Size([3, 2, 4])
    """
    return read_quietly(image, pixels or _DEFAULT)


def photo_size(path: str | Path) -> tuple[int, int]:
    """An image's upright (H, W), from its header alone.

    Args:
        path: Any file that `read_photo` takes.

    Example:
        >>> height, width = photo_size("cat.jpg")
    """
    with open_image(path) as decoder:
        return decoder.header.size


def verify_image(path: Path, pixels: PixelFormat = _DEFAULT, decode: bool = False) -> Header:
    """The header of an image that is whole. Unless asked, decodes only a file that ends oddly."""
    with open_image(path) as decoder:
        header = decoder.header
        pixels.indices(header.bands * header.pages)
        is_whole = decoder.is_whole()
    if decode or not is_whole or (header.is_deep and pixels.range is None):
        read_bands(path, pixels, (1, 1)).as_rgb(pixels)  # A JPEG is read whole, at an eighth of its size.
    return header


def read_bands(source: Source, pixels: PixelFormat, least_size: tuple[int, int] | None = None) -> Bands:
    if isinstance(source, str | Path):
        with open_image(source, None, least_size) as decoder:
            return _choose_bands(source, decoder.read(), decoder.header, pixels)
    width, height = source.size if isinstance(source, Image.Image) else source.shape[1::-1]
    require_pixels(width, height, "The image")
    with parsing("The image cannot be read", OSError):
        if isinstance(source, Image.Image):
            decoder = PillowDecoder(source)
            return _choose_bands("The image", decoder.read(), decoder.header, pixels)
        values = np.atleast_3d(source).copy()  # The caller may refill it.
        if values.dtype.kind == "f" and values.shape[2] == 4 and pixels.range is None:
            values = pixels.scale(values)  # RGBA from 0 to 1, as Matplotlib reads a PNG
        count, is_deep = values.shape[2], values.dtype != np.uint8
        header = Header((height, width), count, 1, is_deep, has_alpha=count == 4 and not is_deep)
        return _choose_bands("The image", Raster(values), header, pixels)


def _choose_bands(name: object, raster: Raster, header: Header, pixels: PixelFormat) -> Bands:
    values, no_data, palette, white = raster
    values = values if palette is None else palette[values[..., 0]]
    alpha = values[..., header.bands - 1]
    if _lays_over_white(header, pixels):
        layer = Image.fromarray(_DEFAULT.scale(values[..., : header.bands])).convert("RGBA")
        image = Image.new("RGB", layer.size, "white")
        image.paste(layer, mask=layer)
        return Bands(name, np.array(image), None, None, header, bool(alpha.min() < 255))

    gaps = [] if no_data is None else [no_data]
    # Sensors store near infrared as alpha too. Only a band of two levels marks no-data.
    is_spare_alpha = header.has_alpha and header.is_tiff and header.bands not in (pixels.bands or ())
    if is_spare_alpha and alpha.any() and ((alpha == 0) | (alpha == alpha.max())).mean() > 0.9:
        gaps.append(alpha == 0)
    indices = pixels.indices(values.shape[2] if pixels.bands else header.bands)
    values = values if indices == list(range(values.shape[2])) else values[..., indices]
    if values.dtype.kind == "f":
        gaps.append(np.isnan(values).all(axis=2))
    no_data = np.logical_or.reduce(gaps) if any(gap.any() for gap in gaps) else None
    return Bands(name, values, no_data, white, header)


def _lays_over_white(header: Header, pixels: PixelFormat) -> bool:
    return header.has_alpha and pixels.bands is None and (pixels.tiff_alpha or not header.is_tiff)


def left_out(header: Header, pixels: PixelFormat) -> list[str]:
    """The part of `Bands.losses` that the header tells: pages or bands that are not read."""
    cure = "choose one or three with data.bands."
    if header.pages > 1 and (pixels.bands is None or max(pixels.bands) <= header.bands > 1):
        return [f"has {header.pages} pages, of which the first is read. Save each as a file, or {cure}"]
    if header.bands not in (1, 3) and pixels.bands is None and not _lays_over_white(header, pixels):
        read = "the first three are read as RGB" if header.bands > 3 else "the first is read"
        return [f"has {header.bands} bands, of which {read}. Counting from 1, {cure}"]
    return []


def _warn_of_losses(bands: Bands, image: np.ndarray, pixels: PixelFormat) -> None:
    """Python shows each text once, so what holds for whole folders is said with no name."""
    for text in bands.losses(image, pixels):
        warnings.warn(f"{'An image' if text == _TRANSPARENT else bands.name} {text}", stacklevel=3)
    if pixels.in_colour and bands.header.bands == bands.values.shape[2] == 1:
        warnings.warn("An image is grey, unlike the training images. Its mask may be poor.", stacklevel=3)
