"""Tables of points and of boxes, in pixels; and Label Studio's exports, which are tables too."""

import math
import re
from pathlib import Path

from wsseg.data.classes import ClassList
from wsseg.data.faults import Faults, parsing
from wsseg.data.formats.annotation import Annotation
from wsseg.data.formats.label_studio import is_label_studio, read_label_studio
from wsseg.data.records import Box, Point
from wsseg.data.sheets import IMAGE_HEADINGS, Sheet, open_sheet

_CLASS_HEADINGS = ("class", "label", "tag", "classname", "category", "classes", "labels", "tags")
_POINT = [("x",), ("y",)]
_BOX = [("x0", "xmin", "left"), ("y0", "ymin", "top"), ("x1", "xmax", "right"), ("y1", "ymax", "bottom")]
_GROUPED = re.compile(r"[1-9]\d?([.,])\d{3}")  # 1,205 or 1.205
_DECIMAL = re.compile(r"-?\d*([.,])\d+")


def read_coordinates(path: Path, kind: str, classes: ClassList, faults: Faults) -> dict[str, Annotation]:
    """By the images' names as the table writes them. `kind` is the one that is asked for."""

    def rank(sheet: Sheet) -> int | None:
        return sheet.width if _columns(sheet, kind) or is_label_studio(sheet) else None

    sheet = open_sheet(path, rank, "image,class,x,y" if kind == "points" else "image,class,x0,y0,x1,y1")
    return read_sheet(sheet, kind, classes, faults)


def read_sheet(sheet: Sheet, kind: str, classes: ClassList, faults: Faults) -> dict[str, Annotation]:
    if is_label_studio(sheet):
        return read_label_studio(sheet, classes, faults)
    if not (columns := _columns(sheet, kind)):
        raise ValueError(f"{sheet.path} is neither Label Studio's export nor a table of coordinates.")
    for column in columns:
        sheet.require_once(column)
    rotation = sheet.column(["rotation", "angle"])
    others = [
        repr(cell) for column, cell in enumerate(sheet.cells) if cell and column not in (*columns, rotation)
    ]
    faults.warn(f"{sheet.path.name}: these columns are passed over: {{}}.", others)
    rows = list(sheet.rows())
    cells = {row[column] for _, row in rows for column in columns[2:]}
    # A mark is surely the decimal one if some number has it in a place where thousands are never marked.
    marks = {
        match[1] for cell in cells if (match := _DECIMAL.fullmatch(cell)) and not _GROUPED.fullmatch(cell)
    }
    marks = marks or ({"."} if sheet.delimiter == "," else set())

    annotations: dict[str, Annotation] = {}
    for number, row in rows:
        with faults.collecting(), parsing(f"{sheet.path.name}, row {number}"):
            image, name, *texts = (row[column] for column in columns)
            if any(row[sheet.width :]):
                raise ValueError(f"it has more cells than the header. Put quotes around {sheet.delimiter!r}")
            if not image:
                raise ValueError("it names no image")
            if rotation is not None and row[rotation] and _number(row[rotation], marks) % 180:
                raise ValueError(
                    "the box is rotated. Give the upright box round it, or the tool's own export"
                )
            value, numbers = classes.mask_value(name), [_number(text, marks) for text in texts if any(texts)]
            annotation = annotations.setdefault(image, Annotation(sheet.path, is_typed=True))
            if len(texts) == 2 and name and numbers:
                annotation.points.append(Point(value, *numbers))
            elif len(texts) == 2:
                raise ValueError("it needs a class, which may be `background`, and x and y")
            elif value or numbers:  # A row with only an image says that it has no object.
                annotation.boxes.append(_box(value, numbers, len(classes.names)))
    return annotations


def _columns(sheet: Sheet, kind: str) -> list[int]:
    for coordinates in (_POINT, _BOX) if kind == "points" else (_BOX, _POINT):
        found = [sheet.column(names) for names in (IMAGE_HEADINGS, _CLASS_HEADINGS, *coordinates)]
        is_sized_box = coordinates is _POINT and kind != "points" and sheet.column(["w", "width"]) is not None
        if None not in found and not is_sized_box:
            return [column for column in found if column is not None]
    return []


def _box(value: int, numbers: list[float], num_classes: int) -> Box:
    if not (0 < value <= num_classes and numbers):
        raise ValueError("it needs an object's class, and x0, y0, x1 and y1")
    x0, y0, x1, y1 = numbers
    if x0 >= x1 or y0 >= y1:
        raise ValueError("a box needs x0 < x1 and y0 < y1. They are corners, not a size")
    return Box(value - 1, x0, y0, x1, y1)


def _number(text: str, decimal_marks: set[str]) -> float:
    if (match := _GROUPED.fullmatch(text)) and decimal_marks != {match[1]}:
        raise ValueError(
            f"{text!r} could be {text.replace(match[1], '')} or {text.replace(',', '.')}. "
            "Write it without a mark for thousands, and with fewer or more decimals"
        )
    try:
        number = float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{text[:40]!r} is not a number of pixels")
    return number
