"""The largest inputs that wsseg reads. docs/data.md lists them."""

import numpy as np

MIB = 2**20

MAX_PIXELS = 250_000_000
MAX_SIDE = 200_000
MAX_VALUES = 4 * MAX_PIXELS
MAX_CLASSES = 254  # A mask's byte also has to hold background and "ignored".
MAX_CLASS_NAME = 200
MAX_ROWS = 2_000_000
MAX_LINE = 4_000_000  # A cell may hold a mask's run lengths.
MAX_OUTLINE = 2_000_000  # pycocotools takes about 100 bytes for each pixel of a polygon's length.
MAX_BYTES = {"a table or list": 256 * MIB, "an XML file": 64 * MIB, "a JSON file": 1024 * MIB}
MAX_BYTES |= {"a MATLAB file": 256 * MIB, "the labels in an archive": 1024 * MIB}
_BYTES_PER_PIXEL = 16  # the decoder's buffer, its copies, and a mask with its overlay


def require_bytes(size: int, kind: str, source: object) -> None:
    """Refuse a file by its size, before any of it is read."""
    if size > MAX_BYTES[kind]:
        limit = f"{MAX_BYTES[kind] // MIB} MiB"
        raise ValueError(f"{source} holds {size:,} bytes; the limit for {kind} is {limit}.")


def require_pixels(width: int, height: int, source: object, bands: int = 1) -> None:
    """Refuse an image by its size, before it is decoded."""
    pixels, cure = width * height, "Scale it down, or cut it into parts."
    if pixels > MAX_PIXELS or max(width, height) > MAX_SIDE or pixels * bands > MAX_VALUES:
        raise ValueError(
            f"{source} is {width}x{height}; the limit is {MAX_PIXELS // 10**6} megapixels, {MAX_SIDE:,} "
            f"pixels a side, and {MAX_VALUES:,} values in all bands and pages. {cure}"
        )
    try:
        if pixels * _BYTES_PER_PIXEL > 256 * MIB:
            np.empty(pixels * _BYTES_PER_PIXEL, np.uint8)  # Costs nothing, as its pages are never touched.
    except MemoryError:
        raise ValueError(f"{source} is {width}x{height}, past this process's memory limit. {cure}") from None
