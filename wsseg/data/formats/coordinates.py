"""Tables of points and of boxes, in pixels."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress

from wsseg.data.classes import ClassList
from wsseg.data.faults import Faults, parsing
from wsseg.data.formats.annotation import Annotation
from wsseg.data.tables import IMAGE_HEADINGS, Sheet

_CLASS = ("class", "label", "tag", "classname", "category", "classes", "labels", "tags")
_BOX = [("x0", "xmin", "left"), ("y0", "ymin", "top"), ("x1", "xmax", "right"), ("y1", "ymax", "bottom")]
_GROUPED = re.compile(r"[1-9]\d?([.,])\d{3}")  # 1,205 or 1.205
_DECIMAL = re.compile(r"-?\d*([.,])\d+")


def headings_for(kind: str) -> list[Sequence[str]]:
    return [IMAGE_HEADINGS, _CLASS, *([("x",), ("y",)] if kind == "points" else _BOX)]


def read_coordinates(sheet: Sheet, kind: str, classes: ClassList, faults: Faults) -> dict[str, Annotation]:
    """By the images' names as the table writes them."""
    columns, rotation = list(map(sheet.column, headings_for(kind))), sheet.column(["rotation", "angle"])
    if not all(columns):
        raise ValueError(
            f"{sheet.path} needs a header row with image,class,x0,y0,x1,y1 for data.train_boxes, or with "
            f"image,class,x,y for data.train_points. It has {','.join(sheet.columns)[:160]!r}."
        )
    others = [repr(column) for column in sheet.columns if column not in ("", *columns, rotation)]
    faults.warn(f"{sheet.path.name}: these columns are passed over: {{}}.", others)
    rows = list(sheet.rows)
    # A mark is surely the decimal one if some number has it in a place where thousands are never marked.
    texts = {row.cells[column] for row in rows for column in columns[2:]}
    sure = (text for text in texts if not _GROUPED.fullmatch(text))
    marks = {match[1] for match in map(_DECIMAL.fullmatch, sure) if match}
    marks = marks or ({"."} if sheet.delimiter == "," else set())

    annotations: dict[str, Annotation] = {}
    for number, cells, surplus in rows:
        with faults.collecting(), parsing(f"{sheet.path.name}, row {number}"):
            image, name, *written = (cells[column] for column in columns)
            if surplus:
                raise ValueError(f"it has more cells than the header. Put quotes round {sheet.delimiter!r}")
            if _number(cells.get(rotation) or "0", marks) % 180:
                raise ValueError("the box is rotated. Give the upright box round it, or the tool's export")
            annotation = annotations.setdefault(image, Annotation(sheet.path, is_typed=True))
            value = classes.mask_value(name)
            if kind != "points" and not (value or any(written)):
                continue  # A row with only an image says that it has no object.
            numbers = [_number(text, marks) for text in written]
            if not name or (kind != "points" and classes.index(name) is None):
                raise ValueError("it needs a class. Only a point's may be `background`")
            if kind == "points":
                annotation.add_points(value, numbers)
            elif numbers[0] < numbers[2] and numbers[1] < numbers[3]:
                annotation.add_box(value, numbers)
            else:
                raise ValueError("a box needs x0 < x1 and y0 < y1. They are corners, not a size")
    return annotations


def _number(text: str, decimal_marks: set[str]) -> float:
    if (match := _GROUPED.fullmatch(text)) and decimal_marks != {match[1]}:
        raise ValueError(
            f"{text!r} could be {text.replace(match[1], '')} or {text.replace(',', '.')}. "
            "Write it without a mark for thousands, and with fewer or more decimals"
        )
    with suppress(ValueError):
        if math.isfinite(number := float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))):
            return number
    raise ValueError(f"{text[:40]!r} is not a number of pixels")
