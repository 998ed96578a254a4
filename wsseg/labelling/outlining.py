"""The page's SAM tool: clicks and a box in, and the change to the mask out."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from wsseg.inference.prompts import Box, EmbeddedImage, Prompt, Segment, Window, window_around
from wsseg.inference.sam import SIDE
from wsseg.labelling.spans import Mask

Region = NDArray[np.bool_]  # (H, W)

_WINDOWS = 4  # of one image, at 16 MB each
_WORTH_A_WINDOW = 2  # times the magnification
_VIEW_CONTEXT = 1.1
_REDRAWN = (
    0.5  # An object with this share of its pixels in the draft replaces it. A smaller share adds to it.
)


class Prompts(NamedTuple):
    """What the user has said of one object, in the image's pixels.

    Attributes:
        clicks: In their order: x, y, and 1 on the object or 0 beside it.
        view: The part of the image that was on the screen. Without a box, it bounds the object.
        usual_area: That of the user's last object of the class. A lone click may mean a part or the whole,
            and the reading of the nearest area comes first.
        choice: Which of those readings is meant.
    """

    clicks: tuple[tuple[float, float, int], ...] = ()
    box: Box | None = None
    view: Box | None = None
    usual_area: float | None = None
    choice: int = 0


class Outliner:
    """SAM on one image, and on the windows of it that the user has looked at closely.

    Args:
        image: uint8 (3, H, W).
        lock: Held while SAM works.
    """

    def __init__(
        self, image: Tensor, device: torch.device, lock: contextlib.AbstractContextManager[Any] | None = None
    ) -> None:
        self._image, self._device, self._lock = image, device, lock or contextlib.nullcontext()
        self._shape = image.shape[1], image.shape[2]
        self._whole = self._embed(None)
        self._closer: Sequence[EmbeddedImage] = ()
        self._latest: dict[tuple[Window, Prompts], Segment] = {}

    def outline(self, prompts: Prompts) -> Region:
        """At once, from the tightest window that is prepared."""
        embedded = self._tightest(prompts)
        earlier = self._latest.get((embedded.window, prompts._replace(clicks=prompts.clicks[:-1])))
        prompt = Prompt(
            [(x, y) for x, y, is_on in prompts.clicks if is_on],
            [(x, y) for x, y, is_on in prompts.clicks if not is_on],
            prompts.box,
            earlier.logits if earlier and prompts.clicks else None,
        )
        with self._lock:
            [readings] = embedded.segment([prompt])
            if usual := prompts.usual_area:
                readings.sort(key=lambda reading: abs(math.log((1 + _area(reading)) / usual)))
            segment = readings[prompts.choice % len(readings)]
            logits = segment.logits.cpu().numpy()
        self._latest = dict(list(self._latest.items())[-8:]) | {(embedded.window, prompts): segment}
        x0, y0, x1, y1 = embedded.window
        region = np.zeros(self._shape, bool)
        region[y0:y1, x0:x1] = cv2.resize(logits, (x1 - x0, y1 - y0)) > 0
        return region

    def closer_window(self, prompts: Prompts) -> Window | None:
        """One that would give a much finer outline than any that is prepared."""
        side = _side(self._tightest(prompts).window)
        if prompts.box and side > SIDE:  # SAM has seen the object with fewer pixels than it has.
            wanted = window_around(self._bounds(prompts.box, prompts), self._shape)
        else:
            wanted = window_around(self._bounds(prompts.view, prompts), self._shape, _VIEW_CONTEXT)
        return wanted if _WORTH_A_WINDOW * _side(wanted) <= side else None

    def look_closer(self, prompts: Prompts) -> None:
        """Prepare that window. It takes seconds on a CPU."""
        if window := self.closer_window(prompts):
            embedded = self._embed(window)
            self._closer = [*self._closer, embedded][-_WINDOWS:]

    def _embed(self, window: Window | None) -> EmbeddedImage:
        with self._lock:
            return EmbeddedImage(self._image, self._device, window)

    def _tightest(self, prompts: Prompts) -> EmbeddedImage:
        needed = self._bounds(prompts.box or prompts.view, prompts)
        fitting = [embedded for embedded in self._closer if _holds(embedded.window, needed)]
        return min([self._whole, *fitting], key=lambda embedded: _side(embedded.window))

    def _bounds(self, part: Box | None, prompts: Prompts) -> Box:
        """Round a part of the image, or all of it, and the prompts."""
        height, width = self._shape
        boxes = [part or (0, 0, width, height), *([prompts.box] if prompts.box else [])]
        x0, y0, x1, y1 = zip(*boxes, *((x, y, x, y) for x, y, _ in prompts.clicks), strict=True)
        return max(0, min(x0)), max(0, min(y0)), min(width, max(x1)), min(height, max(y1))


def superseded(draft: Mask, value: int, region: Region) -> Region | None:
    """The regions of a draft that an object of class `value` redraws, so that their spill is to go."""
    drafted = draft == value
    if np.count_nonzero(drafted & region) <= _REDRAWN * np.count_nonzero(region):
        return None
    x, y, width, height = cv2.boundingRect(drafted.view(np.uint8))
    part = np.s_[y : y + height, x : x + width]
    count, numbers = cv2.connectedComponents(drafted[part].view(np.uint8))
    is_touched = np.zeros(count, bool)
    is_touched[numbers[region[part]]] = True
    drafted[part] &= is_touched[numbers]
    return drafted


def _area(segment: Segment) -> float:
    x0, y0, x1, y1 = segment.window
    return float((segment.logits > 0).float().mean()) * (x1 - x0) * (y1 - y0)


def _side(box: Box) -> float:
    return max(box[2] - box[0], box[3] - box[1])


def _holds(outer: Box, inner: Box) -> bool:
    return outer[0] <= inner[0] and outer[1] <= inner[1] and outer[2] >= inner[2] and outer[3] >= inner[3]
