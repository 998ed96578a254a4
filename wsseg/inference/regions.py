"""The connected regions of a mask: their boxes, and the removal of specks."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, sparse
from scipy.sparse import csgraph

from wsseg.data.masks import IGNORED, distinct_values

MAX_BOXES = 100
MIN_REGION_SHARE = 0.0005  # of the image, or of a tile; smaller specks get no box

_STRIP_PIXELS = 2**22
_CORNERS_TOUCH = np.ones((3, 3), bool)

Window = tuple[slice, slice]


class Box(NamedTuple):
    """One connected region of a class. `photo[y0:y1, x0:x1]` is its crop."""

    label: str
    score: float  # the class's mean probability over the region
    x0: int
    y0: int
    x1: int
    y1: int


class Regions(NamedTuple):
    """The 8-connected regions of one class."""

    value: int
    window: Window  # the part of the mask that holds them
    numbers: NDArray[np.int32]  # in the window: 0 outside, and k in the k-th region
    areas: NDArray[Any]  # (count,)

    @property
    def corner(self) -> tuple[int, int]:
        return self.window[1].start, self.window[0].start

    def crops(self) -> Iterator[tuple[NDArray[np.bool_], tuple[int, int, int, int]]]:
        """Each region: where it lies in its box, and that box's x0, y0, x1, y1."""
        (left, top), (height, width) = self.corner, self.numbers.shape
        # A class's only region fills its window.
        extents = [np.s_[0:height, 0:width]] if len(self.areas) == 1 else ndimage.find_objects(self.numbers)
        for number, (rows, columns) in enumerate(extents, 1):
            corners = left + columns.start, top + rows.start, left + columns.stop, top + rows.stop
            yield self.numbers[rows, columns] == number, corners


def class_regions(mask: NDArray[np.uint8]) -> Iterator[Regions]:
    """The regions of each class in `mask` (H, W), one class at a time."""
    for value, window in _windows(mask):
        yield _labelled(mask, value, window)


def _windows(mask: NDArray[np.uint8]) -> Iterator[tuple[int, Window]]:
    """Each class's value and extent. For a few classes, this is several times quicker than find_objects."""
    for value in (value for value in distinct_values(mask) if 0 < value < IGNORED):
        inside = mask == value
        rows, columns = (np.flatnonzero(inside.any(axis=axis)).tolist() for axis in (1, 0))
        yield value, np.s_[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]


class Measures(NamedTuple):
    """The R 8-connected regions of all classes in a mask, by class and then by their first pixel."""

    values: NDArray[np.int64]  # (R,)
    areas: NDArray[np.int64]  # (R,)
    masses: NDArray[np.int64]  # (R,): their sums of confidence
    corners: NDArray[np.int64]  # (R, 4): x0, y0, x1, y1

    def boxes(self, classes: Sequence[str], view_area: int) -> list[Box]:
        """The region with the most probability first. Specks are measured against `view_area`."""
        order = np.lexsort((self.corners[:, 0], self.corners[:, 1], -self.masses))
        order = order[self.areas[order] >= MIN_REGION_SHARE * view_area][:MAX_BOXES]
        return [
            Box(classes[value - 1], mass / (255 * area), *corners)
            for value, area, mass, corners in zip(*(column[order].tolist() for column in self), strict=True)
        ]


def find_boxes(
    mask: NDArray[np.uint8],
    confidence: NDArray[np.uint8],
    classes: Sequence[str],
    view_area: int | None = None,
) -> list[Box]:
    """Boxes of the regions of `mask` (H, W). `confidence` (H, W) is each pixel's probability times 255."""
    return measure(mask, confidence).boxes(classes, view_area or mask.size)


def count_regions(mask: NDArray[np.uint8]) -> int:
    """Of all classes in `mask` (H, W)."""
    return len(measure(mask, mask).values)


def measure(mask: NDArray[np.uint8], confidence: NDArray[np.uint8]) -> Measures:
    """Joins runs of pixels, which are few. Labelling the pixels of each class takes several times as long."""
    height, width = mask.shape
    rows = max(1, _STRIP_PIXELS // width)  # sums widen the values
    runs = np.hstack([_runs(mask, confidence, top, top + rows) for top in range(0, height, rows)])
    values, y, x, lengths, masses = runs[:, runs[0].argsort(kind="stable")]

    # On one line, with gaps between rows and classes, the runs that touch a run from above lie together.
    row = width + 1
    starts = (values * (height + 1) + y) * row + x
    first = np.searchsorted(starts + lengths, starts - row)
    counts = np.searchsorted(starts, starts + lengths - row, side="right") - first
    offsets = np.append(0, counts.cumsum())
    above = np.arange(offsets[-1]) + np.repeat(first - offsets[:-1], counts)
    touching = sparse.csr_array((np.ones(len(above)), above, offsets), (len(starts), len(starts)))
    regions = csgraph.connected_components(touching, directed=False)[1]

    order = regions.argsort(kind="stable")
    heads = np.flatnonzero(np.diff(regions[order], prepend=-1))
    lows = np.minimum.reduceat(np.stack([values, x, y])[:, order], heads, axis=1)
    highs = np.maximum.reduceat(np.stack([x + lengths, y + 1])[:, order], heads, axis=1)
    areas, masses = np.add.reduceat(np.stack([lengths, masses])[:, order], heads, axis=1)
    return Measures(lows[0], areas, masses, np.vstack([lows[1:], highs]).T)


def _runs(mask: NDArray[np.uint8], confidence: NDArray[np.uint8], top: int, bottom: int) -> NDArray[np.int64]:
    """(5, N): the value, y, x, length and sum of confidence of each run of a class in these rows."""
    strip = mask[top:bottom]
    is_start = np.ones(strip.shape, bool)
    np.not_equal(strip[:, 1:], strip[:, :-1], out=is_start[:, 1:])
    starts = np.flatnonzero(is_start)
    y, x = np.divmod(starts, strip.shape[1])
    widest = np.min_scalar_type(255 * strip.shape[1])  # the whole strip is copied to this type
    masses = np.add.reduceat(confidence[top:bottom].ravel(), starts, dtype=widest).astype(np.int64)
    runs = np.stack([values := strip[y, x], y + top, x, np.diff(starts, append=strip.size), masses])
    return runs[:, (values > 0) & (values < IGNORED)]


def absorb_specks(mask: NDArray[np.uint8], least: float) -> NDArray[np.uint8]:
    """`mask` (H, W), with each region or hole of under `least` pixels given the label around it."""
    if least <= 1:
        return mask
    small = np.zeros(mask.shape, bool)
    for regions in itertools.chain([_labelled(mask, 0, np.s_[0:, 0:])], class_regions(mask)):
        small[regions.window] |= np.append(False, regions.areas < least)[regions.numbers]
    cleaned = mask.copy()
    specks, _ = ndimage.label(small)
    for number, extent in enumerate(ndimage.find_objects(specks), 1):
        window = tuple(slice(max(0, part.start - 1), part.stop + 1) for part in extent)
        inside = specks[window] == number
        rim = ndimage.binary_dilation(inside) & ~inside
        cleaned[window][inside] = np.bincount(mask[window][rim if rim.any() else inside]).argmax()
    return cleaned


def _labelled(mask: NDArray[np.uint8], value: int, window: Window) -> Regions:
    # Background is 4-connected: an outline that is closed at its corners encloses a hole.
    numbers, count = ndimage.label(mask[window] == value, _CORNERS_TOUCH if value else None)
    if count == 1:
        return Regions(value, window, numbers, np.array([np.count_nonzero(numbers)]))
    strips = np.array_split(numbers.ravel(), 1 + numbers.size // _STRIP_PIXELS)  # bincount widens to 64 bits
    return Regions(
        value,
        window,
        numbers,
        np.sum([np.bincount(strip, minlength=count + 1)[1:] for strip in strips], axis=0),
    )
