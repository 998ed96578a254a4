"""A region's pixels as a polygon, or as run lengths."""

from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray


def outline(inside: NDArray[np.bool_]) -> NDArray[np.int32]:
    """A polygon (P, 2) of pixels' x and y for the one region in `inside` (H, W), with three points or more.

    A hole is joined to the outline by a cut of no width, as YOLO has one ring for each object.
    """
    import cv2

    rings, tree = cv2.findContours(inside.astype(np.uint8), cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    is_hole = (tree[0, :, 3] >= 0).tolist()
    polygon: NDArray[Any] = rings[is_hole.index(False)][:, 0]
    for hole in sorted((ring[:, 0] for ring in compress(rings, is_hole)), key=lambda hole: hole[0, 1]):
        nearest = np.square(polygon - hole[0], dtype=np.int64).sum(axis=1).argmin()
        polygon = np.concatenate([polygon[: nearest + 1], hole, hole[:1], polygon[nearest:]])
    return np.resize(polygon, (max(3, len(polygon)), 2))


def run_lengths(inside: NDArray[np.bool_], left: int, top: int, shape: tuple[int, int]) -> list[int]:
    """COCO's runs, down the columns of an image of `shape`, for a crop `inside` with that corner.

    The cost follows the crop. pycocotools' own encoder would go over the whole image for each speck.
    """
    columns, rows = np.nonzero(np.diff(inside.T, prepend=False, append=False))
    changes, counts = np.unique((left + columns) * shape[0] + top + rows, return_counts=True)
    total = shape[0] * shape[1]
    # A run may go on from one column's end into the next.
    changes = changes[(counts == 1) & (changes < total)]
    lengths: list[int] = np.diff(changes, prepend=0, append=total).tolist()
    return lengths
