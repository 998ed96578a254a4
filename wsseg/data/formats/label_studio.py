"""Label Studio's regions, from its JSON, JSON-MIN or CSV export. Coordinates are percentages of the image."""

import json
from itertools import chain
from typing import Any

import numpy as np

from wsseg.data.classes import ClassList
from wsseg.data.faults import Faults, parsing
from wsseg.data.formats.annotation import Annotation, as_points, ellipse, rotated
from wsseg.data.limits import require_pixels
from wsseg.data.tables import IMAGE_HEADINGS, Sheet


def is_label_studio(sheet: Sheet) -> bool:
    return all(map(sheet.column, (IMAGE_HEADINGS, ["annotationid"], ["annotator"])))


def read_label_studio(sheet: Sheet, classes: ClassList, faults: Faults) -> dict[str, Annotation]:
    annotations: dict[str, Annotation] = {}
    image = sheet.column(IMAGE_HEADINGS)
    for number, cells, _ in sheet.rows:
        annotation = annotations.setdefault(cells[image], Annotation(sheet.path))
        with faults.collecting(), parsing(f"{sheet.path.name}, row {number}"):
            lists = [json.loads(cell) for cell in cells.values() if cell.startswith("[{")]
            for region in chain.from_iterable(lists):
                names = next((region[key] for key in region if key.endswith("labels")), None)
                if names and "original_width" in region:
                    annotation.size = int(region["original_height"]), int(region["original_width"])
                    _add(annotation, classes.mask_value(names[0]), region, *annotation.size)
    return annotations


def _add(annotation: Annotation, value: int, region: dict[str, Any], height: int, width: int) -> None:
    def pixels(*keys: str) -> np.ndarray:
        return as_points([region[key] for key in keys]) * (width / 100, height / 100)

    if "rle" in region:
        annotation.add_region(value, _painted(bytes(region["rle"]), height, width))
    elif "points" in region:
        annotation.add_polygon(value, pixels("points"))
    elif "radiusX" in region:  # Shapes turn about their x and y.
        centre, radii = pixels("x", "y", "radiusX", "radiusY")
        annotation.add_polygon(value, rotated(ellipse(*centre, *radii), region.get("rotation"), centre))
    elif "height" in region:
        corner, size = pixels("x", "y", "width", "height")
        annotation.add_box(value, (*corner, *(corner + size)), region.get("rotation"), corner)
    else:
        annotation.add_points(value, pixels("x", "y"))


def _painted(packed: bytes, height: int, width: int) -> np.ndarray:
    """A brush's RGBA layer, in the bit stream of thi.ng's rle-pack, as a boolean (H, W) array."""
    require_pixels(width, height, "the image")
    bits, position = "".join(f"{byte:08b}" for byte in packed), 0

    def take(count: int) -> int:
        nonlocal position
        position += count
        return int(bits[position - count : position], 2)

    length, word = take(32), take(5) + 1
    widths = [take(4) + 1 for _ in range(4)]
    if length != 4 * height * width:
        raise ValueError("a brush's layer does not have the image's size")
    layer, filled = np.zeros(length, np.uint8), 0
    while filled < length:
        repeats, run = take(1), take(widths[take(2)]) + 1
        layer[filled : filled + run] = take(word) if repeats else [take(word) for _ in range(run)]
        filled += run
    alpha = layer[3::4].reshape(height, width)
    return alpha > alpha.max() // 2
