"""Seeing a large image in overlapping windows, and blending their maps at full detail in bounded memory."""

import bisect
import functools
import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from wsseg.inference.batches import Batcher, allowed_in
from wsseg.inference.images import Input
from wsseg.inference.masks import draft, finish_planes, label_pixels
from wsseg.inference.prediction import Result
from wsseg.inference.transfers import downloaded, upload
from wsseg.inference.views import STRIP_VALUES, Shape, shape_of, upsampled_rows, working_shape

_OVERLAP = 0.25  # the least share of a window that its neighbour sees too
_ROW_VALUES = 2**26  # the most in the maps of one row of windows; a wider image is done in stripes
_DOWNLOADS_AHEAD = 8


class Piece(NamedTuple):
    """A rectangle of an image's blended maps."""

    rows: slice
    columns: slice
    maps: Tensor  # (C, rows, columns)
    evidence: NDArray[np.float32]  # (C, 3): the highest of all windows so far


class _Span(NamedTuple):
    """Where a window lies along one axis."""

    start: int
    stop: int
    weights: Tensor  # (stop - start,); at each pixel, those of all windows sum to 1


class Tiling:
    """The windows of an image of `shape`. `window_values` is the size of one window's maps."""

    def __init__(self, shape: Shape, tile: int, window_values: int, device: torch.device) -> None:
        self._down, across = (_spans(length, tile, device) for length in shape)
        # Ranges of columns, each with the windows that reach it. Those on a border are seen twice.
        borders = [*(span.start for span in across[:: max(4, _ROW_VALUES // window_values)]), shape[1]]
        self._stripes = [
            (slice(left, right), [span for span in across if span.start < right and span.stop > left])
            for left, right in itertools.pairwise(borders)
        ]

    def cut(self, image: Tensor) -> Iterator[Tensor]:
        for _, stripe in self._stripes:
            for y, x in itertools.product(self._down, stripe):
                yield image[:, y.start : y.stop, x.start : x.stop]

    def blend(self, seen: Iterator[tuple[Tensor, NDArray[np.float32]]]) -> Iterator[Piece]:
        """Pieces that cover the image once. `seen` gives the maps and evidence of each window in turn."""
        ends = [*(span.start for span in self._down[1:]), self._down[-1].stop]
        evidence = np.zeros((), np.float32)
        for columns, stripe in self._stripes:
            held: list[tuple[_Span, _Span, Tensor]] = []
            for y, end in zip(self._down, ends, strict=True):
                held = [window for window in held if window[0].stop > y.start]
                for x, (maps, window_evidence) in zip(stripe, seen, strict=False):
                    held.append((y, x, maps))
                    evidence = np.maximum(evidence, window_evidence)
                # No later window reaches the rows above `end`.
                step = max(1, STRIP_VALUES // (len(evidence) * (columns.stop - columns.start)))
                for top in range(y.start, end, step):
                    rows = slice(top, min(top + step, end))
                    yield Piece(rows, columns, _weighted_sum(held, rows, columns), evidence)


def blend_images(batcher: Batcher, inputs: Iterable[Input]) -> Iterator[tuple[Input, Iterator[Piece]]]:
    """Each image with its pieces, which must be taken before the next. Windows are batched across images."""
    pipeline, tile = batcher.pipeline, batcher.pipeline.settings.tile
    assert tile is not None and batcher.ordered
    window_values = pipeline.num_classes * math.prod(working_shape((tile, tile), pipeline.settings.size))
    begun: deque[tuple[Input, Tiling]] = deque()

    def windows() -> Iterator[Input]:
        for image in inputs:
            tiling = Tiling(image.size, tile, window_values, batcher.device)
            begun.append((image, tiling))
            for window in tiling.cut(upload(image.pixels, batcher.device)):
                yield Input(window, shape_of(window), true_tags=image.true_tags)

    def window_maps() -> Iterator[tuple[Tensor, NDArray[np.float32]]]:
        for seen in batcher.see(windows()):
            maps = finish_planes(pipeline, seen, with_maps=True).maps
            assert maps is not None
            allowed = upload(torch.from_numpy(seen.allowed), maps.device)
            yield from zip(maps.mul_(allowed[..., None, None]), seen.evidence, strict=True)

    seen = window_maps()
    for first in seen:
        image, tiling = begun.popleft()
        yield image, tiling.blend(itertools.chain([first], seen))


def draft_tiled(batcher: Batcher, inputs: Iterable[Input], with_maps: bool) -> Iterator[Result]:
    """Each image's result, still to be `cleaned`. Its maps are samples of the blend, at the working shape."""
    pipeline = batcher.pipeline

    def label(
        image: Input, pieces: Iterator[Piece]
    ) -> tuple[Tensor, tuple[Input, NDArray[np.float32], Tensor | None]]:
        is_small = 2 * math.prod(image.size) <= STRIP_VALUES
        labelled = torch.empty(
            (2, *image.size), dtype=torch.uint8, device=batcher.device if is_small else "cpu"
        )
        values = torch.arange(1, pipeline.num_classes + 1, dtype=torch.uint8, device=batcher.device)
        small = working_shape(image.size, pipeline.settings.size)
        maps = torch.empty((len(values), *small), device=batcher.device) if with_maps else None
        for piece in pieces:
            labelled[:, piece.rows, piece.columns] = label_pixels(
                pipeline, piece.maps, values, shape_of(piece.maps)
            )
            if maps is not None:
                _sample(piece, image.size, maps)
        return labelled, (image, piece.evidence, maps)

    labelled_images = downloaded(itertools.starmap(label, blend_images(batcher, inputs)), _DOWNLOADS_AHEAD)
    for number, (labelled, (image, evidence, maps)) in enumerate(labelled_images):
        [allowed] = allowed_in(pipeline, [image], evidence[None])
        allowed |= (
            image.true_tags is None and not pipeline.presence.has_rule.any()
        )  # each window was filtered
        result = draft(pipeline, number, image, labelled.numpy(), evidence, allowed, maps)
        for index in np.flatnonzero(~allowed & (evidence[:, 1] > pipeline.settings.cutoff)).tolist():
            result.mask[result.mask == index + 1] = 0
        if not pipeline.settings.background and allowed.any() and not result.mask.all():
            # Their pixels go to the next likeliest class, whose maps were not kept.
            limited = image._replace(true_tags=np.flatnonzero(allowed).tolist())
            [again] = draft_tiled(batcher, [limited], with_maps=False)
            result = result._replace(mask=again.mask, confidence=again.confidence)
        yield result


def _sample(piece: Piece, shape: Shape, maps: Tensor) -> None:
    """Fill in those of the evenly spread pixels of `maps` (C, h, w) that lie in `piece`."""

    def within(part: slice, length: int, count: int) -> tuple[slice, Tensor]:
        places = [(2 * at + 1) * length // (2 * count) for at in range(count)]
        chosen = slice(bisect.bisect_left(places, part.start), bisect.bisect_left(places, part.stop))
        return chosen, upload(torch.tensor(places[chosen], dtype=torch.long) - part.start, maps.device)

    (rows, from_rows), (columns, from_columns) = map(within, piece[:2], shape, shape_of(maps))
    maps[:, rows, columns] = piece.maps[:, from_rows][:, :, from_columns].clamp_(max=1)


@functools.lru_cache(maxsize=16)
def _spans(length: int, tile: int, device: torch.device) -> list[_Span]:
    """Evenly spread windows. Each one's weight falls to nothing at its edge, so that no seam shows."""
    side = min(tile, length)
    gaps = math.ceil((length - side) / (side * (1 - _OVERLAP)))
    starts = [round(index * (length - side) / max(1, gaps)) for index in range(gaps + 1)]
    centres = torch.arange(side) + 0.5
    tent = torch.minimum(centres, side - centres)
    total = torch.zeros(length)
    for start in starts:
        total[start : start + side] += tent
    return [
        _Span(start, start + side, upload(tent / total[start : start + side], device)) for start in starts
    ]


def _weighted_sum(windows: list[tuple[_Span, _Span, Tensor]], rows: slice, columns: slice) -> Tensor:
    some_maps = windows[0][2]
    total = some_maps.new_zeros((len(some_maps), rows.stop - rows.start, columns.stop - columns.start))
    for y, x, maps in windows:
        own_rows = slice(rows.start - y.start, min(rows.stop, y.stop) - y.start)
        if (height := own_rows.stop - own_rows.start) > 0:
            left, right = max(columns.start, x.start), min(columns.stop, x.stop)
            inside = slice(left - x.start, right - x.start)
            part = upsampled_rows(maps, (len(y.weights), len(x.weights)), own_rows)[:, :, inside]
            weights = y.weights[own_rows, None] * x.weights[inside]
            total[:, :height, left - columns.start : right - columns.start].addcmul_(part, weights)
    return total
