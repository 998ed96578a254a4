"""The connected regions of a mask: their measures and boxes, and the removal of specks."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse import csgraph

from wsseg.data import IGNORED

MAX_BOXES = 100
MIN_BOX_SHARE = 0.0005  # of the image, or of a window; smaller specks get no box

_STRIP_PIXELS = 2**22

Mask = NDArray[np.uint8]
Numbers = NDArray[np.int64]


class Box(NamedTuple):
    """One connected region of a class. `image[y0:y1, x0:x1]` is its crop."""

    label: str
    score: float  # the class's mean probability over the region
    x0: int
    y0: int
    x1: int
    y1: int


class Regions:
    """The R regions of `mask` (H, W), by value and then by their first pixel. Ignored pixels are in none.

    A class's regions are 8-connected. Those of the background are 4-connected, so that an outline that is
    closed at its corners encloses a hole. Runs of pixels are joined, as they are few: labelling the pixels of
    each class takes several times the time and the memory.

    Args:
        mask: uint8 (H, W).
        confidence: uint8 (H, W), each pixel's probability times 255.
        background: Whether its regions count too.

    Attributes:
        values, areas: (R,).
        scores: (R,), their mean probabilities.
        corners: (R, 4), as x0, y0, x1, y1.
    """

    def __init__(self, mask: Mask, confidence: Mask | None = None, background: bool = False) -> None:
        height, width = mask.shape
        step = max(1, _STRIP_PIXELS // width)  # sums widen the values
        runs = np.hstack([_runs(mask, confidence, slice(top, top + step)) for top in range(0, height, step)])
        runs = runs[:, (runs[0] < IGNORED) & ((runs[0] > 0) | background)]
        runs = runs[:, runs[0].argsort(kind="stable")]
        numbers = _join(runs, mask.shape)
        order = numbers.argsort(kind="stable")
        values, y, x, lengths, masses = runs[:, order]
        self._runs, self._numbers = np.stack([y, x, lengths]), numbers[order]
        self._heads = heads = np.flatnonzero(np.diff(self._numbers, prepend=-1))

        self.values, self.areas = values[heads], np.add.reduceat(lengths, heads)
        self.scores = np.add.reduceat(masses, heads) / (255 * self.areas)
        lows = np.minimum.reduceat(np.stack([x, y]), heads, axis=1)
        self.corners = np.vstack([lows, np.maximum.reduceat(np.stack([x + lengths, y + 1]), heads, axis=1)]).T
        self._width = width

    def __len__(self) -> int:
        return len(self.values)

    def areas_by_class(self, num_classes: int) -> Numbers:
        return np.bincount(self.values, self.areas, num_classes + 1)[1:].astype(np.int64)

    def boxes(self, classes: Sequence[str], view_area: int) -> list[Box]:
        """The region with the most probability first. Specks are measured against `view_area`."""
        order = np.lexsort((self.corners[:, 0], self.corners[:, 1], -self.scores * self.areas))
        order = order[self.areas[order] >= MIN_BOX_SHARE * view_area][:MAX_BOXES]
        columns = (column[order].tolist() for column in (self.values, self.scores, self.corners))
        return [
            Box(classes[value - 1], score, *corners) for value, score, corners in zip(*columns, strict=True)
        ]

    def crops(self) -> Iterator[NDArray[np.bool_]]:
        """For each region, where it lies in its box."""
        for runs, (x0, y0, x1, y1) in zip(np.hsplit(self._runs, self._heads[1:]), self.corners, strict=False):
            y, x, lengths = runs
            is_edge = np.zeros((y1 - y0, x1 - x0 + 1), bool)
            is_edge[y - y0, x - x0] = is_edge[y - y0, x - x0 + lengths] = True
            yield np.logical_xor.accumulate(is_edge, axis=1)[:, :-1]

    def pixels(self, chosen: NDArray[np.bool_]) -> tuple[Numbers, Numbers]:
        """The flat index and the region's number of each pixel in the `chosen` (R,) regions."""
        is_chosen = chosen[self._numbers]
        y, x, lengths = self._runs[:, is_chosen]
        return _ranges(y * self._width + x, lengths), np.repeat(self._numbers[is_chosen], lengths)


def absorb_specks(mask: Mask, least: float) -> Mask:
    """`mask` (H, W), with each region or hole of under `least` pixels given the commonest label around it.

    Small regions that share an edge are one speck. One with no label around it takes its own commonest.
    """
    if least <= 1:
        return mask
    regions = Regions(mask, background=True)
    small, _ = regions.pixels(regions.areas < least)
    if not len(small):
        return mask
    marked = np.full(mask.shape, IGNORED, np.uint8)
    marked.flat[small] = 0
    specks = Regions(marked, background=True)
    inside, numbers = specks.pixels(np.ones(len(specks), bool))

    cleaned, (height, width) = mask.copy(), mask.shape
    cleaned.flat[inside] = IGNORED  # which has no vote
    y, x = np.divmod(inside, width)
    sides = ((y > 0, -width), (y < height - 1, width), (x > 0, -1), (x < width - 1, 1))
    rims = []
    for exists, step in sides:
        votes = exists & (cleaned.take(inside + step, mode="clip") != IGNORED)
        rims.append(numbers[votes] * mask.size + inside[votes] + step)
    rim_numbers, rim = np.divmod(np.unique(np.concatenate(rims)), mask.size)

    has_rim = np.bincount(rim_numbers, minlength=len(specks)) > 0
    voters = np.concatenate([rim, inside[~has_rim[numbers]]])
    for_speck = np.concatenate([rim_numbers, numbers[~has_rim[numbers]]])
    pairs, counts = np.unique(256 * for_speck + mask.flat[voters], return_counts=True)
    owners, labels = np.divmod(pairs[np.lexsort((-counts, pairs // 256))], 256)  # the commonest first
    cleaned.flat[inside] = labels[np.searchsorted(owners, numbers)]
    return cleaned


def _runs(mask: Mask, confidence: Mask | None, rows: slice) -> Numbers:
    """(5, N): the value, y, x, length and sum of confidence of each run in these rows."""
    strip = mask[rows]
    is_start = np.ones(strip.shape, bool)
    np.not_equal(strip[:, 1:], strip[:, :-1], out=is_start[:, 1:])
    starts = np.flatnonzero(is_start)
    y, x = np.divmod(starts, strip.shape[1])
    masses = np.zeros_like(starts)
    if confidence is not None:
        widest = np.min_scalar_type(255 * strip.shape[1])  # the whole strip is copied to this type
        masses[:] = np.add.reduceat(confidence[rows].ravel(), starts, dtype=widest)
    return np.stack([strip[y, x], y + rows.start, x, np.diff(starts, append=strip.size), masses])


def _join(runs: Numbers, shape: tuple[int, ...]) -> Numbers:
    """Each run's region, for runs that are sorted by value and place."""
    values, y, x, lengths, _ = runs
    # On one line, with gaps between rows and values, the runs that touch a run from above lie together.
    row, no_corners = shape[1] + 1, values == 0
    starts = (values * (shape[0] + 1) + y) * row + x
    first = np.searchsorted(starts + lengths, starts - row + no_corners)
    counts = np.searchsorted(starts, starts + lengths - row - no_corners, side="right") - first
    above, offsets = _ranges(first, counts), np.append(0, counts.cumsum())
    touching = sparse.csr_array((np.ones(len(above)), above, offsets), (len(starts), len(starts)))
    return csgraph.connected_components(touching, directed=False)[1].astype(np.int64)


def _ranges(starts: Numbers, lengths: Numbers) -> Numbers:
    """The numbers from each start on, one range after another."""
    return np.arange(lengths.sum()) + np.repeat(starts - (lengths.cumsum() - lengths), lengths)
