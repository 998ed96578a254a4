"""Masks, in which 0 is background, classes count from 1 and 255 is ignored; and how they are written."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from posixpath import splitext
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from wsseg.data.faults import unless_faulty
from wsseg.data.files import fold
from wsseg.files import replacing

if TYPE_CHECKING:
    from torch import Tensor

IGNORED = 255  # a mask's value for pixels that are neither scored nor learnt from
MASK_SUFFIXES = (".png", ".tif", ".tiff", ".bmp", ".gif", ".pgm", ".jpg", ".jpeg", ".mat")
BEFORE_ROTATION = (
    "It may have been labelled before its EXIF rotation: label the upright image, or save it without EXIF."
)
_PREDICTED = "Predicted by wsseg"


def _voc_colour(value: int) -> tuple[int, int, int]:
    """The value's bits are dealt in turn to red, green and blue, from each channel's top bit down."""
    red, green, blue = (
        sum((value >> (3 * place + channel) & 1) << (7 - place) for place in range(3)) for channel in range(3)
    )
    return red, green, blue


# The RGB colour of each mask value, as in PASCAL VOC.
PALETTE: tuple[tuple[int, int, int], ...] = tuple(_voc_colour(value) for value in range(256))
_FLAT_PALETTE = bytes(level for colour in PALETTE for level in colour)


def mask_names(photo_names: Iterable[str | Path]) -> list[str]:
    """Each image's mask name, in order: `a.jpg` gives `a.png`, or `a.jpg.png` where two would collide.

    Args:
        photo_names: Relative paths. Those that differ only in letter case collide, as on macOS and Windows.

    Example:
        >>> mask_names(["a.jpg", "b.jpg", "b.tif"])
        ['a.png', 'b.jpg.png', 'b.tif.png']
    """
    names = [name if isinstance(name, str) else name.as_posix() for name in photo_names]
    stems = [splitext(name)[0] for name in names]
    # Keeping an extension can cause a new collision: `a.jpg` with the stem of `a.jpg.png`.
    while True:
        uses = Counter(map(fold, stems))
        longer = [name if uses[fold(stem)] > 1 else stem for name, stem in zip(names, stems, strict=True)]
        if longer == stems:
            return [f"{stem}.png" for stem in stems]
        stems = longer


def write_mask(path: str | Path, mask: Tensor | np.ndarray) -> None:
    """Write a mask as a PNG in the colours of `PALETTE`, whole or not at all.

    Args:
        path: The file. Its folder is made if need be.
        mask: (H, W): 0 is background, classes count from 1, and 255 is ignored.

    Example:
        >>> write_mask("masks/cat.png", model.predict("cat.jpg").mask)
    """
    _write(Path(path), mask, None)


def write_prediction(path: Path, mask: Tensor | np.ndarray) -> None:
    """As `write_mask`, with a note in the file by which `is_prediction` knows it wherever it is moved."""
    note = PngInfo()
    note.add_text("Comment", _PREDICTED)
    _write(path, mask, note)


def is_prediction(path: Path) -> bool:
    with unless_faulty(), path.open("rb") as file:
        return _PREDICTED.encode() in file.read(1024)  # The note follows the palette.
    return False


def _write(path: Path, mask: Tensor | np.ndarray, note: PngInfo | None) -> None:
    values = mask if isinstance(mask, np.ndarray) else mask.cpu().numpy()
    image = Image.fromarray(np.ascontiguousarray(values, dtype=np.uint8))
    image.putpalette(_FLAT_PALETTE)
    with replacing(path) as draft:
        image.save(draft, "PNG", compress_type=zlib.Z_RLE, pnginfo=note)  # Masks are runs of one value.


def require_fit(path: str | Path, shape: tuple[int, ...], size: tuple[int, ...]) -> None:
    """Refuse a label that was made for an image of `shape`, if the upright image has another `size`."""
    if tuple(shape[:2]) != tuple(size):
        hint = f" {BEFORE_ROTATION}" if tuple(shape[:2]) == tuple(size)[::-1] else ""
        found, upright = f"{shape[1]}x{shape[0]}", f"{size[1]}x{size[0]}"
        raise ValueError(f"{path} is {found}, but the upright image is {upright}.{hint}")


def classes_in(mask: np.ndarray) -> tuple[int, ...]:
    """The indices, counted from 0 like tags, of the classes that a mask shows."""
    return tuple(value - 1 for value in distinct_values(mask) if 0 < value < IGNORED)


def distinct_values(pixels: np.ndarray) -> list[int]:
    if pixels.dtype != np.uint8:
        return np.unique(pixels).tolist()
    # Pillow counts bytes several times faster than NumPy does.
    return [value for value, count in enumerate(Image.fromarray(pixels).histogram()) if count]
