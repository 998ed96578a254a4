"""The largest inputs that wsseg reads. docs/data.md lists them."""

from pathlib import Path

import numpy as np

MIB = 2**20

MAX_PIXELS = 250_000_000
MAX_SIDE = 200_000
MAX_VALUES = 4 * MAX_PIXELS
MAX_CLASSES = 254  # A mask's byte also has to hold background and "ignored".
MAX_CLASS_NAME = 200
MAX_ROWS = 2_000_000
MAX_LINE = 4_000_000  # A cell may hold a mask's run lengths.
MAX_TABLE_BYTES = 256 * MIB
MAX_XML_BYTES = 64 * MIB
MAX_JSON_BYTES = 1024 * MIB
MAX_OUTLINE = 2_000_000  # pycocotools takes about 100 bytes for each pixel of a polygon's length.
_BYTES_PER_PIXEL = 16  # the decoder's buffer, its copies, and a mask with its overlay


def require_size(path: Path, limit: int, kind: str, size: int | None = None) -> None:
    """Refuse a file by its size, before any of it is read."""
    if (size := path.stat().st_size if size is None else size) > limit:
        raise ValueError(f"{path} holds {size:,} bytes; the limit for {kind} is {limit // MIB} MiB.")


def require_pixels(width: int, height: int, source: object, bands: int = 1) -> None:
    """Refuse an image by its size, before it is decoded."""
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise ValueError(
            f"{source} is {width}x{height}; the limit is {MAX_PIXELS // 10**6} megapixels, and "
            f"{MAX_SIDE:,} pixels a side. Scale it down, or cut it into parts."
        )
    if width * height * bands > MAX_VALUES:
        raise ValueError(
            f"{source} is {width}x{height} in {bands} bands or pages; the limit is {MAX_VALUES:,} values. "
            "Cut it into parts."
        )
    if (needed := width * height * _BYTES_PER_PIXEL) > 256 * MIB:
        try:
            np.empty(needed, np.uint8)  # Costs nothing, as its pages are never touched.
        except MemoryError:
            raise ValueError(
                f"{source} is {width}x{height} and needs about {needed / 2**30:.1f} GiB, which is past this "
                "process's memory limit. Scale it down, or cut it into parts."
            ) from None
