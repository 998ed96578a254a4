"""LabelMe's files: one JSON of shapes for each image."""

import base64
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from wsseg.data.classes import ClassList
from wsseg.data.faults import parsing
from wsseg.data.formats.annotation import Annotation, Shape, as_points, ellipse, extent_round
from wsseg.data.images.decoders import open_image
from wsseg.data.masks.drawings import Drawing

# The fewest points of each kind of shape. X-AnyLabeling writes `rotation`.
_KINDS = {"polygon": 3, "oriented_rectangle": 4, "rotation": 4, "rectangle": 2, "circle": 2, "mask": 2}
_KINDS |= {"line": 2, "linestrip": 2, "point": 1, "points": 1}
_LINE_WIDTH, _POINT_RADIUS = 10, 5  # as LabelMe's own export draws them


class _Shape(NamedTuple):
    value: int
    kind: str
    points: list[tuple[float, float]]
    patch: bytes  # a PNG, for a shape that was painted


class LabelMeMask(Drawing):
    def _draw(self, mask: np.ndarray) -> np.ndarray:
        canvas = Image.fromarray(mask).copy()
        draw = ImageDraw.Draw(canvas)
        for value, kind, points, patch in self.objects:  # Later shapes lie in front.
            xs, ys = zip(*points, strict=True)
            if kind == "rectangle":
                draw.rectangle((min(xs), min(ys), max(xs), max(ys)), value)
            elif kind == "circle":
                draw.circle(points[0], math.dist(*points[:2]), value)
            elif kind in ("line", "linestrip"):
                draw.line(points, value, _LINE_WIDTH)
            elif kind in ("point", "points"):
                for point in points:
                    draw.circle(point, _POINT_RADIUS, value)
            elif kind == "mask":
                with open_image(self.path, patch) as decoder:
                    region = Image.fromarray(decoder.read().values[..., 0] > 0)
                canvas.paste(value, (int(min(xs)), int(min(ys))), region)
            else:
                draw.polygon(points, value)
        return np.array(canvas)


def read_labelme(document: dict[str, Any], path: Path, classes: ClassList) -> Annotation:
    annotation, shapes = Annotation(path), []
    with parsing(path):
        if document.get("imageHeight") and document.get("imageWidth"):
            annotation.size = abs(int(document["imageHeight"])), abs(int(document["imageWidth"]))
        for shape in document["shapes"]:
            kind = shape.get("shape_type") or "polygon"
            points = [(x, y) for x, y in as_points(shape["points"]).tolist()]
            if len(points) < _KINDS.get(kind, math.inf):
                raise ValueError(f"a shape of the type {kind!r}, with {len(points)} points, cannot be drawn")
            if not str(shape["label"] or "").strip():
                raise ValueError("a shape has no label")
            value = classes.mask_value(str(shape["label"]))
            patch = base64.b64decode(shape["mask"]) if kind == "mask" else b""
            shapes.append(_Shape(value, kind, points, patch))
            extent = None
            if kind.startswith(("point", "line")):
                annotation.add_points(value, points)
            else:
                radius = math.dist(*points[:2])
                extent = extent_round(ellipse(*points[0], radius, radius) if kind == "circle" else points)
            annotation.shapes.append(Shape(value, extent, is_region=True))  # LabelMe's masks show every kind.
    annotation.mask = LabelMeMask(path, tuple(shapes), annotation.size)
    return annotation
