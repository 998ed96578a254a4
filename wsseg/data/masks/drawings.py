"""Masks that are kept as polygons or run lengths, and drawn when they are asked for."""

import hashlib
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as coco_masks

from wsseg.data.faults import parsing
from wsseg.data.limits import MAX_OUTLINE, require_pixels
from wsseg.data.masks import IGNORED


@dataclass(frozen=True)
class Drawing(ABC):
    """A mask that is kept as its objects. With none, it is all background."""

    path: Path
    objects: tuple[Any, ...] = ()
    size: tuple[int, int] | None = None  # None: the image's own

    def draw(self, read_size: Callable[[], tuple[int, int]]) -> np.ndarray:
        """uint8 (H, W)."""
        height, width = self.size or read_size()
        require_pixels(width, height, self.path)
        with parsing(f"{self.path} has an object that cannot be drawn"):
            return self._draw(np.zeros((height, width), np.uint8))

    @abstractmethod
    def _draw(self, mask: np.ndarray) -> np.ndarray:
        """The blank `mask`, or another array, with the objects on it."""

    def digest(self) -> str:
        return hashlib.sha256(repr(self.objects).encode()).hexdigest()


class Outlines(Drawing):
    """Each object is a mask value and a pickled outline: COCO's polygons or runs, or {"rings": polygons}.

    Of rings, the first is the outer edge and the others are holes.
    """

    def _draw(self, mask: np.ndarray) -> np.ndarray:
        layers = [(value, _run_lengths(pickle.loads(packed), *mask.shape)) for value, packed in self.objects]
        # Crowds lie at the back, and small objects in front of the large ones that they overlap.
        layers.sort(key=lambda layer: (layer[0] != IGNORED, -int(coco_masks.area(layer[1]))))
        for value, runs in layers:
            mask[coco_masks.decode(runs) > 0] = value
        return mask

    def digest(self) -> str:
        objects = [(value, pickle.loads(outline)) for value, outline in self.objects]  # Pickles may vary.
        return hashlib.sha256(repr(objects).encode()).hexdigest()


@dataclass(frozen=True)
class EncodedPixels(Drawing):
    """Each object is a mask value, and Kaggle's runs: starts from 1 and lengths, down the columns."""

    is_relative: bool = False  # Each start counts from the end of the run before.

    def _draw(self, mask: np.ndarray) -> np.ndarray:
        flat = mask.ravel()
        for value, text in self.objects:
            numbers = list(map(int, text.split()))
            starts = list(accumulate(numbers, initial=1))[1::2] if self.is_relative else numbers[::2]
            runs = list(zip_longest(starts, numbers[1::2], fillvalue=-1))
            overlap = any(sum(run) > later[0] > run[0] for run, later in pairwise(sorted(runs)))
            if overlap or (starts != sorted(starts) and sum(numbers) <= flat.size):
                raise ValueError("its runs overlap. If each counts on, give data.relative_runs=true")
            for start, length in runs:
                if start < 1 or not 0 <= length <= flat.size + 1 - start:
                    raise ValueError("EncodedPixels must be pairs of start and length within the image")
                flat[start - 1 : start - 1 + length] = value
        return flat.reshape(mask.shape[::-1]).T.copy()


def extent_of(outline: bytes, height: int, width: int) -> tuple[float, ...]:
    """x0, y0, x1 and y1 of a pickled outline."""
    x, y, across, down = coco_masks.toBbox(_run_lengths(pickle.loads(outline), height, width)).tolist()
    return x, y, x + across, y + down


def encoded(region: np.ndarray) -> dict[str, Any]:
    """A boolean (H, W) array as COCO's compressed runs."""
    runs = coco_masks.encode(np.asfortranarray(region, np.uint8))
    return {"size": runs["size"], "counts": runs["counts"].decode()}


def _run_lengths(outline: Any, height: int, width: int) -> dict[str, Any]:
    """An outline in pycocotools' own form. Its C code trusts its input, so that is checked here."""
    if isinstance(outline, dict) and "rings" in outline:
        outer, *holes = outline["rings"]
        inside = coco_masks.decode(_run_lengths([outer], height, width))
        return encoded(inside > coco_masks.decode(_run_lengths(holes, height, width)))
    if isinstance(outline, dict):
        if list(map(int, outline["size"])) != [height, width]:
            raise ValueError(f"its size is {outline['size']}, but the image's is {[height, width]}")
        counts = outline["counts"]
        counts = _expand_counts(counts) if isinstance(counts, str) else list(map(int, counts))
        if min(counts) < 0 or sum(counts) != height * width:
            raise ValueError("its run lengths do not add up to the image's size")
        return coco_masks.frPyObjects({"size": [height, width], "counts": counts}, height, width)

    polygons = [np.array(each, float) for each in (outline if isinstance(outline[0], list) else [outline])]
    if not all(each.size % 2 == 0 and (np.abs(each) <= 4 * max(height, width)).all() for each in polygons):
        raise ValueError("a polygon must be x, y pairs in or near the image")
    if sum(np.abs(np.diff(points.reshape(-1, 2), axis=0)).sum() for points in polygons) > MAX_OUTLINE:
        raise ValueError(f"its polygons are past the limit of {MAX_OUTLINE:,} pixels in length")
    # Fewer than three corners enclose nothing, and pycocotools would take two for a box.
    closed = [points.ravel().tolist() for points in polygons if points.size >= 6] or [[0.0] * 6]
    return coco_masks.merge(coco_masks.frPyObjects(closed, height, width))


def _expand_counts(text: str) -> list[int]:
    """Compressed run lengths: signed numbers in 5-bit digits, from the fourth on relative to two before.

    pycocotools cannot give these back, and decodes a cut-off string into uninitialised pixels.
    """
    counts: list[int] = []
    number = shift = 0
    for digit in (ord(character) - ord("0") for character in text):
        if not 0 <= digit < 64 or shift > 30:
            raise ValueError("its compressed run lengths are damaged")
        number |= (digit & 31) << shift
        shift += 5
        if digit < 32:
            number -= 1 << shift if digit & 16 else 0
            counts.append(number + (counts[-2] if len(counts) > 2 else 0))
            number = shift = 0
    return counts
