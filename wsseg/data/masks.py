"""Mask files: 0 is background, classes count from 1, 255 is ignored."""

from __future__ import annotations

import contextlib
import zlib
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from posixpath import splitext
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from wsseg.data.decoders import open_image
from wsseg.data.files import fold
from wsseg.data.images import as_tensor
from wsseg.data.limits import MAX_CLASSES, MAX_TABLE_BYTES, require_size
from wsseg.files import replacing

if TYPE_CHECKING:
    from torch import Tensor

IGNORED = 255  # a mask's value for pixels that are neither scored nor learnt from
MASK_SUFFIXES = (".png", ".tif", ".tiff", ".bmp", ".gif", ".pgm", ".jpg", ".jpeg", ".mat")
NO_DATA = -(2**31)  # in `decode_mask`'s result
BEFORE_ROTATION = (
    "It may have been labelled before its EXIF rotation: label the upright image, "
    "or save the image without EXIF."
)
_HALF = 128
_PREDICTED = "Predicted by wsseg"
_BLACK, _WHITE = (0, 0, 0), (255, 255, 255)


def _voc_colour(value: int) -> tuple[int, int, int]:
    """The value's bits are dealt in turn to red, green and blue, from each channel's top bit down."""
    red, green, blue = (
        sum((value >> (3 * place + channel) & 1) << (7 - place) for place in range(3)) for channel in range(3)
    )
    return red, green, blue


# The RGB colour of each mask value, as in PASCAL VOC.
PALETTE: tuple[tuple[int, int, int], ...] = tuple(_voc_colour(value) for value in range(256))
_VALUE_OF_COLOUR: dict[tuple[int, ...], int] = {colour: value for value, colour in enumerate(PALETTE)}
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
    with contextlib.suppress(OSError), path.open("rb") as file:
        return _PREDICTED.encode() in file.read(1024)  # The note follows the palette.
    return False


def _write(path: Path, mask: Tensor | np.ndarray, note: PngInfo | None) -> None:
    values = mask if isinstance(mask, np.ndarray) else mask.cpu().numpy()
    image = Image.fromarray(np.ascontiguousarray(values, dtype=np.uint8))
    image.putpalette(_FLAT_PALETTE)
    with replacing(path) as draft:
        image.save(draft, "PNG", compress_type=zlib.Z_RLE, pnginfo=note)  # Masks are runs of one value.


def read_mask(
    path: str | Path,
    num_classes: int = MAX_CLASSES,
    size: tuple[int, ...] | None = None,
    *,
    white_is_class: bool = True,
) -> Tensor:
    """Read a palette, greyscale or VOC-coloured mask as uint8 (H, W).

    Args:
        path: The file.
        num_classes: A higher value, other than 255, is an error.
        size: The (H, W) that it must have.
        white_is_class: With one class, a mask of only black and white marks that class in white, and its
            soft edges are cut at half. If false, 255 means "ignored", as it does in all other masks.

    Example:
        >>> cat = read_mask("masks/cat.png", num_classes=2) == 1
    """
    pixels, palette = decode_mask(Path(path))
    if size is not None:
        require_fit(path, pixels.shape, size)
    white = 1 if num_classes == 1 and white_is_class else None
    return as_tensor(mask_values(pixels, palette, path, num_classes, white))


def require_fit(path: str | Path, shape: tuple[int, ...], size: tuple[int, ...]) -> None:
    if tuple(shape[:2]) != tuple(size):
        hint = f" {BEFORE_ROTATION}" if tuple(shape[:2]) == tuple(size)[::-1] else ""
        raise ValueError(
            f"{path} is {shape[1]}x{shape[0]}, but the upright image is {size[1]}x{size[0]}.{hint}"
        )


def decode_mask(path: Path, content: bytes | None = None) -> tuple[np.ndarray, np.ndarray | None]:
    """A mask file's upright pixels, (H, W) or RGB (H, W, 3), and its palette (N, 3) if it has one.

    Declared no-data is `NO_DATA`, unless it is 0: tools declare the background so.
    """
    if path.suffix.lower() == ".mat":
        return read_sbd(path)[0], None
    with open_image(path, content) as decoder:
        if decoder.header.pages > 1 or decoder.header.bands > 4:
            raise ValueError(
                "it has several pages or bands, but a mask is one that holds the numbers of classes"
            )
        values, no_data, palette, _ = decoder.read()
    if values.shape[2] == 4:  # Transparent pixels are background, whatever colour lies under them.
        values = values[..., :3] * (values[..., 3:] > 0)
    if path.suffix.lower() in (".jpg", ".jpeg"):  # Its noise would turn class numbers into other classes.
        levels = values.max(2)
        if np.ptp(values, axis=2).max() > 32 or (levels.any() and not _is_soft(levels)):
            raise ValueError(f"{path}: a mask must be a PNG file, unless it is black and white.")
        return (levels >= _HALF) * np.uint8(255), None
    if values.shape[2] == 3:
        return (values if values.max() <= 255 else values >> 8).astype(np.uint8, copy=False), None
    pixels = values[..., 0]
    if no_data is not None or pixels.dtype.kind == "f":
        is_gap = np.isnan(pixels) | (False if no_data is None else no_data & (pixels != 0))
        pixels = np.where(is_gap, NO_DATA, pixels.astype(np.float64))
        if not np.isfinite(pixels).all() or (pixels % 1).any():
            raise ValueError(f"{path} holds fractions, but a mask holds the numbers of classes.")
        pixels = pixels.clip(-(2**31), 2**31 - 1).astype(np.int32)
    return pixels, None if palette is None else palette[:, :3]


def black_and_white(pixels: np.ndarray) -> np.ndarray:
    """(H, W) or (H, W, 3) -> uint8 (H, W): 255 wherever it is not 0, but for the outer half of soft edges."""
    levels = np.atleast_3d(pixels).max(2)
    two_tone = (levels >= (_HALF if _is_soft(levels) else 1)) * np.uint8(255)
    return np.where(levels == NO_DATA, levels, two_tone) if levels.dtype == np.int32 else two_tone


def read_sbd(path: Path) -> tuple[np.ndarray, list[int]]:
    """The (H, W) values in one of SBD's MATLAB files and, if they are objects, each one's mask value."""
    from scipy.io import loadmat

    require_size(path, MAX_TABLE_BYTES, "a MATLAB file")
    try:
        document = loadmat(path)
        truth = document["GTcls" if "GTcls" in document else "GTinst"][0, 0]
        values = truth["Categories"].ravel().astype(int).tolist() if "GTcls" not in document else []
        return np.ascontiguousarray(truth["Segmentation"], np.uint8), values
    except Exception as error:  # SciPy meets a damaged file with whatever error comes first.
        raise ValueError(f"{path} is not one of SBD's masks, with GTcls.Segmentation: {error!r}.") from None


def mask_values(
    pixels: np.ndarray, palette: np.ndarray | None, path: str | Path, num_classes: int, white: int | None
) -> np.ndarray:
    """`decode_mask`'s result as uint8 (H, W). In a mask of only black and white, white becomes `white`."""
    if pixels.dtype == np.int32 and (no_data := pixels == NO_DATA).any():
        values = mask_values(np.where(no_data, 0, pixels), palette, path, num_classes, white)
        return np.where(no_data, np.uint8(IGNORED), values)
    top_is_white = True
    if pixels.ndim == 3:
        pixels, top_is_white = _values_from_colours(pixels, num_classes, path)
    elif palette is not None:
        pixels, top_is_white = _values_from_palette(pixels, palette, num_classes, white is not None)
    elif pixels.itemsize > 1:
        pixels = np.where(pixels == 65535, 255, pixels)

    present = distinct_values(pixels)
    unknown = [value for value in present if not _is_valid(value, num_classes)]
    if white and top_is_white and (set(present) <= {0, 255} or (unknown and _is_soft(pixels))):
        return (pixels >= _HALF) * np.uint8(white)
    if unknown:
        raise ValueError(
            f"{path} holds the value {unknown[0]}, but a mask's values are 0 (background), "
            f"1 to {num_classes} (the classes) and 255 (ignored). "
            "If all that is not 0 marks the image's tag, give data.binary_masks=true."
        )
    return np.ascontiguousarray(pixels, np.uint8)


def _is_soft(levels: np.ndarray) -> bool:
    """Whether the greys are only the edges of something white. Greys that stand for classes lie flat."""
    inner = levels[1:-1, 1:-1]
    neighbours = (levels[:-2, 1:-1], levels[2:, 1:-1], levels[1:-1, :-2], levels[1:-1, 2:])
    is_grey = (inner > 0) & (inner < 224)
    is_flat = np.logical_and.reduce([is_grey, *(inner == other for other in neighbours)])
    return bool(_HALF <= levels.max() <= 255 and 4 * is_flat.sum() <= is_grey.sum())


def classes_in(mask: np.ndarray) -> tuple[int, ...]:
    """The indices, counted from 0 like tags, of the classes that a mask shows."""
    return tuple(value - 1 for value in distinct_values(mask) if 0 < value < IGNORED)


def distinct_values(pixels: np.ndarray) -> list[int]:
    if pixels.dtype != np.uint8:
        return np.unique(pixels).tolist()
    # Pillow counts bytes several times faster than NumPy does.
    return [value for value, count in enumerate(Image.fromarray(pixels).histogram()) if count]


def distinct_colours(pixels: np.ndarray) -> tuple[list[tuple[int, ...]], np.ndarray]:
    """The colours of (H, W, 3), cut off once they are too many for a mask, and each pixel's among them."""
    packed = pixels[..., 0].astype(np.int32) << 16 | pixels[..., 1].astype(np.int32) << 8 | pixels[..., 2]
    codes = np.unique(packed)
    colours = [(code >> 16, code >> 8 & 255, code & 255) for code in codes[:257].tolist()]
    return list(colours), np.searchsorted(codes, packed)


def _is_valid(value: int, num_classes: int) -> bool:
    return 0 <= value <= num_classes or value == IGNORED


def _values_from_palette(
    indices: np.ndarray, palette: np.ndarray, num_classes: int, white_is_class: bool
) -> tuple[np.ndarray, bool]:
    """A palette mask's values, and whether 255 is drawn white."""
    used = distinct_values(indices)
    colours = [tuple(colour) for colour in palette[used].tolist()]
    renumbering = np.zeros(256, np.uint8)
    # PNG optimisers drop unused colours and renumber the rest. The colours then still tell the classes.
    if used == list(range(len(used))) and not palette[len(used) :].any():
        values = [_VALUE_OF_COLOUR.get(colour, -1) for colour in colours]
        if len(set(values)) == len(used) and all(_is_valid(value, num_classes) for value in values):
            renumbering[used] = values
            return renumbering[indices], False
    # Paint programs put black and white anywhere in their palette. But white at index 0 of a palette
    # with colours in it is how the background is shown.
    is_index = colours[0] == _WHITE and used[0] == 0 and palette[1:].any()
    if white_is_class and sorted(colours) in ([_WHITE], [_BLACK, _WHITE]) and not is_index:
        renumbering[used] = [colour[0] for colour in colours]
        return renumbering[indices], True
    is_grey_ramp = used[-1] >= _HALF and colours == [(index,) * 3 for index in used]
    return indices, colours[-1] == _WHITE or is_grey_ramp


def _values_from_colours(pixels: np.ndarray, num_classes: int, path: str | Path) -> tuple[np.ndarray, bool]:
    """An RGB mask's values, and whether 255 is drawn white."""
    colours, indices = distinct_colours(pixels)
    values = [_VALUE_OF_COLOUR.get(colour, -1) for colour in colours]
    unknown = [
        colour for colour, value in zip(colours, values, strict=True) if not _is_valid(value, num_classes)
    ]
    if not unknown:
        return np.array(values, np.uint8)[indices], False
    if all(red == green == blue for red, green, blue in colours):
        return np.ascontiguousarray(pixels[..., 0]), True
    raise ValueError(
        f"{path} is an RGB mask with the unknown colour {unknown[0]}. "
        "Save it as a palette or greyscale PNG of class numbers, use PASCAL VOC's colours, "
        "give data.binary_masks=true if all that is not black marks the image's tag, "
        "or name its colours in a labelmap.txt, with lines such as crack:255,0,0::"
    )
