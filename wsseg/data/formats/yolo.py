"""YOLO's files: a YAML that names the classes, and a text file of boxes or polygons for each image."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import yaml

from wsseg.data.classes import ClassList
from wsseg.data.drawings import Drawing
from wsseg.data.faults import parsing
from wsseg.data.files import Bundle
from wsseg.data.formats.annotation import Annotation, Shape, extent_round

_NAME_LISTS = ("obj.names", "classes.names", "_darknet.labels", "classes.txt")
_NAMES_KEY = re.compile(rb"\bnames[\"']?\s*:")
_NOT_LABELS = re.compile(r"(.*/)?(classes|train|val|valid|validation|test|readme.*|license)\.txt", re.I)
_ROUNDING = 0.05  # of a pixel: a corner written to a few digits must not fall into the pixel before
_MARGIN = 0.1  # Tools let a shape reach a little over the image's edge.


class YoloNames(NamedTuple):
    file: str
    names: dict[int, str]
    settings: Mapping[str, Any]  # the rest of the YAML


class YoloMask(Drawing):
    """Each object is a mask value and float64 fractions. As in Ultralytics, a polygon holds its outline."""

    def _draw(self, mask: np.ndarray) -> np.ndarray:
        import cv2

        corners = [
            (value, (np.frombuffer(points).reshape(-1, 2) * mask.shape[::-1] + _ROUNDING).astype(np.int32))
            for value, points in self.objects
        ]
        # Small objects lie in front of the large ones that they overlap.
        for value, points in sorted(corners, key=lambda item: -cv2.contourArea(item[1])):
            cv2.fillPoly(mask, [points], (value,))
        return mask


def find_yolo_names(bundle: Bundle) -> YoloNames | None:
    """The classes by their numbers, from a YAML with `names` or from Darknet's list."""
    files = [name for name in bundle.ending(".yaml", ".yml") if name.count("/") < 2]
    for file in sorted(files, key=lambda name: (name.count("/"), not name.startswith("data"))):
        if _NAMES_KEY.search(content := bundle.read(file)):
            with parsing(f"{bundle.root / file} is not a YOLO data set's YAML", yaml.YAMLError):
                # Every value stays text, or the classes `no` and `007` would become False and 7.
                settings = yaml.load(content, yaml.BaseLoader)
                listed = settings["names"]
                pairs = listed.items() if isinstance(listed, dict) else enumerate(listed)
                names = dict(sorted((int(number), name) for number, name in pairs))
                if isinstance(listed, str) or not all(isinstance(one, str) and one for one in names.values()):
                    raise TypeError("`names` must list the classes")
                return YoloNames(file, names, settings)
    for file in bundle.named(*_NAME_LISTS):
        return YoloNames(file, dict(enumerate(bundle.lines(file).values())), {})
    return None


def label_files(bundle: Bundle) -> list[str]:
    """The text files that are not a list of classes, a list of a split's images, or a note."""
    return [name for name in bundle.ending(".txt") if not _NOT_LABELS.fullmatch(name)]


def read_yolo_file(bundle: Bundle, file: str, names: YoloNames, classes: ClassList) -> Annotation:
    """One image's boxes or polygons, and a pose's key points. With any mere box, it has no mask."""
    annotation, objects = Annotation(bundle.root / file, in_fractions=True), []
    for number, line in bundle.lines(file).items():
        with parsing(f"{annotation.path}, line {number}"):
            index, *numbers = map(float, line.split())
            # A pose's key points follow its box, and a prediction's confidence comes last.
            pose = names.settings.get("kpt_shape")
            shape = numbers[: 4 if pose else len(numbers) // 2 * 2]
            if len(shape) < 4 or not all(-_MARGIN <= value <= 1 + _MARGIN for value in shape):
                raise ValueError(f"{line[:60]!r} is not a class number and a box or polygon in fractions")
            if index not in names.names:
                raise ValueError(f"it has the class {index:g}, which {names.file} does not list")
            value = classes.mask_value(names.names[int(index)])
            objects.append((value, np.reshape(shape, (-1, 2))))
            for x, y, *visible in np.reshape(numbers[4:], (-1, int(pose[1]))).tolist() if pose else ():
                if visible in ([], [2]) and (x or y):
                    annotation.add_points(value, (x, y))
    are_polygons = all(len(pairs) > 2 for _, pairs in objects)
    for value, pairs in objects:
        corners = pairs if len(pairs) > 2 else pairs[0] + pairs[1] * [[-0.5], [0.5]]  # centre and size
        annotation.shapes.append(Shape(value, extent_round(corners.clip(0, 1)), is_region=are_polygons))
    polygons = [(value, pairs.tobytes()) for value, pairs in objects if len(pairs) > 2]
    annotation.mask = YoloMask(annotation.path, tuple(polygons))
    return annotation
