"""How well the map of a class that is known to be in an image finds its objects.

CorLoc is from Deselaers et al. 2012, the pointing game from Zhang et al. 2016, and MaxBoxAcc, MaxBoxAccV2 and
PxAP from Choe et al. 2020. Boxes are (K, 4) arrays of pixel edges x0, y0, x1, y1 in the image.
"""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from scipy import ndimage

from wsseg.metrics.counts import Counts, percent
from wsseg.metrics.segmentation import IGNORED

POINTING_TOLERANCE = 15  # pixels
SCORE_MAP_SIDE = 224
LEVELS = 255
PIXEL_BINS = 1001  # steps of 0.001, and one bin for exactly 1
BOX_CRITERIA = 4  # the largest contour at IoU 0.5, then any contour at each of _V2_IOUS

_V2_IOUS = (0.3, 0.5, 0.7)

Map = NDArray[np.float32]
Boxes = NDArray[np.number]
Shape = tuple[int, int]  # of the image: height, width


def box_iou(first: Boxes, second: Boxes) -> NDArray[np.float64]:
    """(K, L) for boxes (K, 4) and (L, 4)."""
    a, b = first.astype(np.float64)[:, None], second.astype(np.float64)[None]
    overlap = (np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])).clip(0).prod(axis=2)
    union = (a[..., 2:] - a[..., :2]).prod(axis=2) + (b[..., 2:] - b[..., :2]).prod(axis=2) - overlap
    return np.divide(overlap, union, out=np.zeros_like(overlap), where=union > 0)


def top_box(class_map: Map, shape: Shape, threshold: float) -> Boxes | None:
    """The box (4,) of the region with the most probability, among pixels above `threshold` times the peak."""
    bright = class_map > threshold * class_map.max()
    regions, count = ndimage.label(bright, structure=np.ones((3, 3)))
    if count == 0:
        return None
    if count > 1:
        bright = regions == np.bincount(regions[bright], class_map[bright]).argmax()
    rows, columns = np.flatnonzero(bright.any(axis=1)), np.flatnonzero(bright.any(axis=0))
    corners = np.array([columns[0], rows[0], columns[-1] + 1, rows[-1] + 1])
    return corners * np.tile(shape[::-1], 2) / np.tile(class_map.shape[::-1], 2)


def corloc_hit(class_map: Map, shape: Shape, boxes: Boxes, threshold: float) -> bool:
    box = top_box(class_map, shape, threshold)
    return box is not None and bool(box_iou(box[None], boxes).max() > 0.5)


def peak(class_map: Map, shape: Shape) -> tuple[int, int] | None:
    """The image's row and column under the map's highest value. A flat map points nowhere."""
    row, column = np.unravel_index(class_map.argmax(), class_map.shape)
    if class_map[row, column] == class_map.min():
        return None
    height, width = class_map.shape
    return int((row + 0.5) * shape[0] / height), int((column + 0.5) * shape[1] / width)


def points_at_boxes(class_map: Map, shape: Shape, boxes: Boxes) -> bool:
    point = peak(class_map, shape)
    if point is None:
        return False
    position = np.array(point[::-1])
    offsets = position.clip(boxes[:, :2], boxes[:, 2:] - 1) - position
    return bool((np.hypot(*offsets.T) < POINTING_TOLERANCE).any())


def points_at_mask(class_map: Map, truth: NDArray[np.uint8], value: int) -> bool:
    point = peak(class_map, (truth.shape[0], truth.shape[1]))
    if point is None:
        return False
    (row, column), reach = point, POINTING_TOLERANCE
    top, left = max(row - reach, 0), max(column - reach, 0)
    rows, columns = np.nonzero(truth[top : row + reach, left : column + reach] == value)
    return bool((np.hypot(rows + top - row, columns + left - column) < reach).any())


def score_map(class_map: Map) -> Map:
    """The map at 224 x 224, scaled to run from 0 to 1. A flat map becomes all 0."""
    size = (SCORE_MAP_SIDE, SCORE_MAP_SIDE)
    resized = F.interpolate(torch.from_numpy(class_map)[None, None], size, mode="bicubic")[0, 0].numpy()
    span = np.ptp(resized)
    # Resizing leaves rounding noise in a flat map, which scaling would blow up.
    if span == 0 or np.ptp(class_map) == 0:
        return np.zeros(size, dtype=np.float32)
    return (resized - resized.min()) / span


def box_hits(scores: Map, shape: Shape, boxes: Boxes) -> Counts:
    """(BOX_CRITERIA, LEVELS): 1 where the boxes of a `score_map`, cut at that level, find a true box."""
    import cv2  # no other score needs it

    image = (scores * 255).astype(np.uint8)
    # Choe et al. round true corners down, and count the row and column at x1 and y1 as inside every box.
    grown = np.array([0, 0, 1, 1])
    truth = np.floor(boxes * SCORE_MAP_SIDE / np.tile(shape[::-1], 2)) + grown
    hits = np.zeros((BOX_CRITERIA, LEVELS), dtype=np.int64)
    for level in range(image.max()):
        contours, _ = cv2.findContours((image > level).view(np.uint8), cv2.RETR_TREE, cv2.CHAIN_APPROX_SIMPLE)
        found = np.array([cv2.boundingRect(contour) for contour in contours])  # x, y, width, height
        found[:, 2:] += found[:, :2]
        best = box_iou(np.minimum(found + grown, SCORE_MAP_SIDE), truth).max(axis=1)
        largest = np.argmax([cv2.contourArea(contour) for contour in contours])
        hits[:, level] = [best[largest] >= 0.5, *(best.max() >= iou for iou in _V2_IOUS)]
    return hits


def max_box_accuracies(hits: Counts, maps: int) -> tuple[float, float]:
    """MaxBoxAcc and MaxBoxAccV2, from the summed `box_hits` of so many maps."""
    best = percent(hits.max(axis=1), np.array(maps))
    return float(best[0]), float(best[1:].mean())


def pixel_histogram(scores: Map, truth: NDArray[np.uint8], value: int) -> Counts:
    """(2, PIXEL_BINS): a `score_map`'s pixels outside and inside the class, for `average_precision`."""
    rows, columns = (np.arange(SCORE_MAP_SIDE) * side // SCORE_MAP_SIDE for side in truth.shape)
    small = truth[np.ix_(rows, columns)]
    bins = (scores.astype(np.float64) * (PIXEL_BINS - 1)).astype(np.intp) + PIXEL_BINS * (small == value)
    return np.bincount(bins[small != IGNORED], minlength=2 * PIXEL_BINS).reshape(2, PIXEL_BINS)
