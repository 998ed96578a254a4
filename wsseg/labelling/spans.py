"""Masks on their way to and from the page: a flat list of start, length and value for each run of pixels."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from wsseg.data import IGNORED

Mask = NDArray[np.uint8]  # (H, W)


def to_spans(mask: Mask | NDArray[np.bool_], skip: int = 0) -> list[int]:
    """The runs in reading order, without those of the value `skip`."""
    values = mask.ravel()
    starts = np.concatenate([[0], np.flatnonzero(values[1:] != values[:-1]) + 1])
    spans = np.stack([starts, np.diff(starts, append=values.size), values[starts]], axis=1)
    return spans[spans[:, 2] != skip].ravel().tolist()


def paint(mask: Mask, spans: Sequence[int], num_classes: int) -> None:
    """Write `spans` into a contiguous mask."""
    values = mask.reshape(-1)
    for start, length, value in zip(spans[::3], spans[1::3], spans[2::3], strict=True):
        are_whole = type(start) is type(length) is type(value) is int
        fits = are_whole and 0 <= start < start + length <= values.size
        if not (fits and (0 <= value <= num_classes or value == IGNORED)):
            raise ValueError("The change does not fit this image and its classes. Reload the page.")
        values[start : start + length] = value
