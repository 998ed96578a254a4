"""Intersection over union, from one confusion matrix for a whole split."""

import numpy as np
from numpy.typing import NDArray

from wsseg.metrics.counts import Counts, mean_of_defined, percent

IGNORED = 255

_CHUNK_PIXELS = 2**22


def confusion_matrix(truth: NDArray[np.uint8], prediction: NDArray[np.uint8], num_classes: int) -> Counts:
    """Pixel counts (C + 1, C + 1) of two masks (H, W): rows are true values, columns predicted ones.

    Pixels that the truth ignores are left out. A prediction cannot abstain: its 255 counts as background.
    """
    if truth.shape != prediction.shape:
        raise ValueError(f"The prediction has shape {prediction.shape}, and the true mask {truth.shape}.")
    size = num_classes + 1
    pairs = np.zeros(256 * 256, dtype=np.int64)
    true_values, predicted_values = truth.ravel(), prediction.ravel()
    for start in range(0, truth.size, _CHUNK_PIXELS):
        chunk = slice(start, start + _CHUNK_PIXELS)
        codes = true_values[chunk].astype(np.uint16) << 8 | predicted_values[chunk]
        # Masks hold long runs of one value, which are far quicker to count than their pixels.
        ends = np.append(np.flatnonzero(codes[1:] != codes[:-1]), len(codes) - 1)
        np.add.at(pairs, codes[ends], np.diff(ends, prepend=-1))
    table = pairs.reshape(256, 256)
    for name, axis in (("true mask", 1), ("prediction", 0)):
        strays = np.flatnonzero(table.sum(axis=axis)[size:IGNORED])
        if len(strays):
            raise ValueError(
                f"The {name} holds the value {size + strays[0]}, but the last class is {size - 1}."
            )
    table[:, 0] += table[:, IGNORED]
    return table[:size, :size].copy()


def class_pixels(confusion: Counts) -> Counts:
    """Confusions (..., C + 1, C + 1) -> each class's overlapping, true and predicted pixels (..., C, 3)."""
    counts = confusion.diagonal(axis1=-2, axis2=-1), confusion.sum(axis=-1), confusion.sum(axis=-2)
    return np.stack(counts, axis=-1)[..., 1:, :]


def iou_per_class(confusion: Counts) -> NDArray[np.float64]:
    """(C + 1,), background first; NaN for a class that is neither present nor predicted."""
    overlap = confusion.diagonal()
    return percent(overlap, confusion.sum(axis=0) + confusion.sum(axis=1) - overlap)


def mean_iou(confusion: Counts, background: bool = True) -> float:
    """With `background` false, the mean of the other classes."""
    return mean_of_defined(iou_per_class(confusion)[0 if background else 1 :])
