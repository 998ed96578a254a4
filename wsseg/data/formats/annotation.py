"""What a labelling tool says about one image. Each tool's reader fills these, and each key takes its kind."""

import pickle
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from wsseg.data.drawings import Outlines, encoded
from wsseg.data.masks import IGNORED
from wsseg.data.records import Box, MaskSource, Point

_FARTHEST = 10**7


@dataclass
class Annotation:
    """Each `value` is as in a mask: 0 is background, classes count from 1, and 255 is ignored."""

    path: Path  # names it in messages
    size: tuple[int, int] | None = None  # the (H, W) of the image as the tool saw it
    boxes: list[Box] = field(default_factory=list)  # of every object with an area
    points: list[Point] = field(default_factory=list)
    outlines: list[tuple[int, bytes]] = field(default_factory=list)  # as in `Outlines`
    mask: MaskSource | None = None  # in their place, where the tool has its own way to draw
    has_regions: bool = False  # Some object is more than a box.
    in_fractions: bool = False  # as are `boxes` and `points`
    is_typed: bool = False  # in a table of coordinates
    written: str = ""  # the image's name, as the export has it

    def has(self, kind: str) -> bool:
        return bool({"masks": self.has_regions, "boxes": self.boxes, "points": self.points}[kind])

    def is_blank(self) -> bool:
        return not (self.has_regions or self.boxes or self.points)

    def as_mask(self) -> MaskSource | None:
        """None if there are only boxes or points."""
        if not (self.has_regions or self.is_blank()):
            return None
        return self.mask or Outlines(self.path, tuple(self.outlines), self.size)

    def scaled(self, height: int, width: int) -> "Annotation":
        points = [Point(value, x * width, y * height) for value, x, y in self.points]
        return replace(
            self, boxes=[box.scaled(height, width) for box in self.boxes], points=points, in_fractions=False
        )

    def add_box(self, value: int, corners: Any, difficult: bool = False) -> None:
        """The upright box round these (N, 2) points."""
        corners = as_points(corners)
        if 0 < value < IGNORED:
            (x0, y0), (x1, y1) = corners.min(axis=0).tolist(), corners.max(axis=0).tolist()
            self.boxes.append(Box(value - 1, x0, y0, x1, y1, difficult))

    def add_points(self, value: int, points: Any) -> None:
        self.points += [Point(value, x, y) for x, y in as_points(points).tolist() if value != IGNORED]

    def add_polygon(self, value: int, outer: Any, *holes: Any, is_box: bool = False) -> None:
        rings = [as_points(ring).ravel().tolist() for ring in (outer, *holes)]
        self.outlines.append((value, pickle.dumps({"rings": rings} if holes else rings)))
        self.add_box(value, outer)
        self.has_regions |= not is_box

    def add_region(self, value: int, region: np.ndarray) -> None:
        """A boolean (H, W) array."""
        rows, columns = (np.flatnonzero(region.any(axis=axis)) for axis in (1, 0))
        if rows.size:
            self.outlines.append((value, pickle.dumps(encoded(region))))
            self.add_box(value, [(columns[0], rows[0]), (columns[-1] + 1, rows[-1] + 1)])
            self.has_regions = True


def as_points(numbers: Any) -> np.ndarray:
    """(N, 2), from x, y, x, y... or from pairs."""
    points = np.array(numbers, float).reshape(-1, 2)
    if not (points.size and (np.abs(points) < _FARTHEST).all()):
        raise ValueError(f"{str(numbers)[:60]} are not coordinates in an image")
    return points


def rectangle(x0: float, y0: float, x1: float, y1: float) -> np.ndarray:
    return as_points([x0, y0, x1, y0, x1, y1, x0, y1])


def ellipse(x: float, y: float, x_radius: float, y_radius: float) -> np.ndarray:
    angles = np.linspace(0, 2 * np.pi, 64, endpoint=False)
    return as_points(np.stack([x + x_radius * np.cos(angles), y + y_radius * np.sin(angles)], axis=1))


def rotated(points: np.ndarray, degrees: Any, centre: Any = None) -> np.ndarray:
    """Clockwise on the screen, about `centre` or else their own."""
    if not (angle := np.radians(float(degrees or 0))):
        return points
    centre = points.mean(axis=0) if centre is None else centre
    cos, sin = np.cos(angle), np.sin(angle)
    return ((points - centre) @ np.array([[cos, sin], [-sin, cos]]) + centre).round(6)
