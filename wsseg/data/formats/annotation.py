"""What a labelling tool says about one image. Each tool's reader gives this, for scoring or for training."""

import pickle
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from wsseg.data.masks import IGNORED
from wsseg.data.masks.drawings import Outlines, encoded, extent_of
from wsseg.data.records import Box, MaskSource, Point

DOCUMENTS = (".json", ".geojson", ".xml")
_FARTHEST = 10**7


class Shape(NamedTuple):
    value: int  # as in a mask: 0 is background, classes count from 1, and 255 is ignored
    extent: tuple[float, ...] | None  # x0, y0, x1 and y1 of the upright box round it
    outline: bytes | None = None  # as in `Outlines`
    is_region: bool = False  # It is more than a box.
    is_hard: bool = False  # COCO's crowd, or VOC's "difficult"


@dataclass
class Annotation:
    path: Path  # names it in messages
    size: tuple[int, int] | None = None  # the (H, W) of the image as the tool saw it
    shapes: list[Shape] = field(default_factory=list)
    points: list[Point] = field(default_factory=list)
    mask: MaskSource | None = None  # in place of the outlines, where the tool has its own way to draw
    in_fractions: bool = False  # of the image, as extents and points are
    is_typed: bool = False  # in a table of coordinates

    def objects(self) -> list[Shape]:
        return [shape for shape in self.shapes if 0 < shape.value < IGNORED]

    def tags(self) -> set[int]:
        return {shape.value - 1 for shape in self.objects()}

    def kinds(self) -> list[str]:
        """The kinds of labels that it can serve as. A blank one has none."""
        has_boxes = any(shape.extent or shape.outline for shape in self.objects())
        has_regions = any(shape.is_region for shape in self.shapes)
        held = {"masks": has_regions, "boxes": has_boxes, "points": self.points}
        return [kind for kind in held if held[kind]]

    def boxes(self) -> tuple[Box, ...]:
        boxes = []
        for value, extent, outline, _, is_hard in self.objects():
            if extent := extent or (extent_of(outline, *self.size) if outline and self.size else None):
                x0, y0, x1, y1 = extent
                boxes.append(Box(value - 1, x0, y0, x1, y1, is_hard))
        return tuple(boxes)

    def mask_to_learn(self) -> MaskSource | None:
        """None if there are only boxes or points. A box beside other shapes is filled, and so is a crowd."""
        if self.kinds() and "masks" not in self.kinds():
            return None
        outlines = (
            (shape.value, shape.outline or pickle.dumps([_corners(*shape.extent or ())]))
            for shape in self.shapes
            if shape.outline or shape.extent
        )
        return self.mask or Outlines(self.path, tuple(outlines), self.size)

    def in_pixels(self, height: int, width: int) -> "Annotation":
        if not self.in_fractions:
            return self
        scale = np.array([width, height] * 2)
        shapes = [shape._replace(extent=tuple((scale * shape.extent).tolist())) for shape in self.shapes]
        points = [Point(value, x * width, y * height) for value, x, y in self.points]
        return replace(self, shapes=shapes, points=points, in_fractions=False)

    def add_box(
        self, value: int, edges: Any, degrees: Any = 0, centre: Any = None, is_hard: bool = False
    ) -> None:
        """`edges` are x0, y0, x1 and y1 before it is `rotated`."""
        x0, y0, x1, y1 = extent = tuple(map(float, edges))
        if not (-_FARTHEST < x0 <= x1 < _FARTHEST and -_FARTHEST < y0 <= y1 < _FARTHEST):
            raise ValueError(f"{extent} are not the corners of a box")
        if float(degrees or 0):
            self.add_polygon(value, rotated(as_points(_corners(*extent)), degrees, centre))
            self.shapes[-1] = self.shapes[-1]._replace(is_region=False, is_hard=is_hard)
        else:
            self.shapes.append(Shape(value, extent, is_hard=is_hard))

    def add_polygon(self, value: int, outer: Any, *holes: Any) -> None:
        rings = [as_points(ring).ravel().tolist() for ring in (outer, *holes)]
        outline = pickle.dumps({"rings": rings} if holes else rings)
        self.shapes.append(Shape(value, extent_round(outer), outline, is_region=True))

    def add_region(self, value: int, region: np.ndarray) -> None:
        """A boolean (H, W) array."""
        if region.any():
            self.shapes.append(Shape(value, None, pickle.dumps(encoded(region)), is_region=True))

    def add_points(self, value: int, points: Any) -> None:
        self.points += [Point(value, x, y) for x, y in as_points(points).tolist() if value != IGNORED]


def _corners(x0: float, y0: float, x1: float, y1: float) -> list[float]:
    return [x0, y0, x1, y0, x1, y1, x0, y1]


def as_points(numbers: Any) -> np.ndarray:
    """(N, 2), from x, y, x, y... or from pairs."""
    points = np.array(numbers, float).reshape(-1, 2)
    if not (points.size and (np.abs(points) < _FARTHEST).all()):
        raise ValueError(f"{str(numbers)[:60]} are not coordinates in an image")
    return points


def extent_round(numbers: Any) -> tuple[float, ...]:
    points = as_points(numbers)
    return *points.min(axis=0).tolist(), *points.max(axis=0).tolist()


def ellipse(x: float, y: float, x_radius: float, y_radius: float) -> np.ndarray:
    angles = np.linspace(0, 2 * np.pi, 64, endpoint=False)
    return np.stack([x + x_radius * np.cos(angles), y + y_radius * np.sin(angles)], axis=1)


def rotated(points: np.ndarray, degrees: Any, centre: Any = None) -> np.ndarray:
    """Clockwise on the screen, about `centre` or else their own."""
    centre, angle = points.mean(axis=0) if centre is None else centre, np.radians(float(degrees or 0))
    cos, sin = np.cos(angle), np.sin(angle)
    return ((points - centre) @ np.array([[cos, sin], [-sin, cos]]) + centre).round(6)
