"""YOLO's layout: a YAML that names the classes, and a text file of boxes or polygons for each image."""

import re
from collections.abc import Mapping
from posixpath import splitext
from typing import Any, NamedTuple

import numpy as np
import yaml

from wsseg.data.classes import ClassList
from wsseg.data.drawings import Drawing
from wsseg.data.faults import Faults, parsing
from wsseg.data.files import Bundle
from wsseg.data.formats.annotation import Annotation
from wsseg.data.limits import MAX_XML_BYTES

_NAME_LISTS = ("obj.names", "classes.names", "_darknet.labels", "classes.txt")
_NAMES_KEY = re.compile(rb"\bnames[\"']?\s*:")
_LABELS_FOLDER = re.compile(r"(?:^|/)labels/", re.IGNORECASE)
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
    for name in sorted(files, key=lambda name: (name.count("/"), not name.startswith("data"))):
        if _NAMES_KEY.search(bundle.read(name, MAX_XML_BYTES)):
            return _read_yaml(bundle, name)
    for name in bundle.named(*_NAME_LISTS):
        lines = filter(None, map(str.strip, bundle.text(name).splitlines()))
        return YoloNames(name, dict(enumerate(lines)), {})
    return None


def _read_yaml(bundle: Bundle, name: str) -> YoloNames:
    try:
        # Every value stays text, or the classes `no` and `007` would become False and 7.
        settings = yaml.load(bundle.text(name), yaml.BaseLoader)
        listed = settings["names"]
        names = (
            {int(key): listed[key] for key in listed} if isinstance(listed, dict) else dict(enumerate(listed))
        )
        if isinstance(listed, str) or not all(isinstance(name, str) and name for name in names.values()):
            raise TypeError("`names` must list the classes")
    except (yaml.YAMLError, KeyError, TypeError, ValueError, RecursionError) as error:
        reason = " ".join(str(error).split())
        raise ValueError(f"{bundle.root / name} is not a YOLO data set's YAML: {reason}.") from None
    return YoloNames(name, dict(sorted(names.items())), settings)


def read_objects(bundle: Bundle, name: str, names: YoloNames, classes: ClassList) -> Annotation:
    """One image's boxes or polygons, and a pose's key points."""
    annotation, polygons = Annotation(bundle.root / name, in_fractions=True), []
    for number, line in enumerate(bundle.text(name).splitlines(), 1):
        with parsing(f"{annotation.path}, line {number}"):
            if line.strip():
                value, numbers = _add(annotation, line, names, classes)
                polygons.append((value, np.array(numbers).tobytes()) if len(numbers) > 4 else None)
    # With an object that is only a box, the image has no mask.
    annotation.has_regions = bool(polygons) and all(polygons)
    annotation.mask = YoloMask(annotation.path, tuple(filter(None, polygons)))
    return annotation


def _add(annotation: Annotation, line: str, names: YoloNames, classes: ClassList) -> tuple[int, list[float]]:
    try:
        index, *numbers = map(float, line.split())
    except ValueError:
        index, numbers = -1, []
    # A pose's key points follow its box, and a prediction's confidence comes last.
    pose = names.settings.get("kpt_shape")
    shape = numbers[: 4 if pose else len(numbers) // 2 * 2]
    if len(shape) < 4 or not all(-_MARGIN <= value <= 1 + _MARGIN for value in shape):
        raise ValueError(
            f"it must be a class number and a box or polygon, in fractions from 0 to 1, but is {line[:60]!r}"
        )
    if index not in names.names:
        raise ValueError(f"it has the class {index:g}, which {names.file} does not list")
    value = classes.mask_value(names.names[int(index)])
    corners = np.reshape(shape, (-1, 2))
    annotation.add_box(
        value, (corners if len(shape) > 4 else corners[0] + corners[1] * [[-0.5], [0.5]]).clip(0, 1)
    )
    for x, y, *visible in np.reshape(numbers[4:], (-1, int(pose[1]))).tolist() if pose else ():
        if visible in ([], [2]) and (x or y):
            annotation.add_points(value, (x, y))
    return value, shape


def label_files(bundle: Bundle) -> list[str]:
    """The text files that are not a list of classes, a list of a split's images, or a note."""
    return [name for name in bundle.ending(".txt") if not _NOT_LABELS.fullmatch(name)]


def read_yolo_labels(bundle: Bundle, classes: ClassList, faults: Faults) -> dict[str, Annotation] | None:
    """A YOLO export, by its images' stems. None if it is not one."""
    names = find_yolo_names(bundle)
    files = label_files(bundle)
    files = [name for name in files if _LABELS_FOLDER.search(name)] or files
    if names is None and bundle.root.name == "labels":  # The YAML lies beside that folder.
        parent = bundle.root.parent
        names = find_yolo_names(Bundle(parent, [path.name for path in parent.iterdir() if path.is_file()]))
    if not files or (names is None and len(files) < len(bundle.names)):
        return None
    if names is None:
        raise ValueError(
            f"{bundle.root} holds YOLO labels, but no data.yaml or classes.txt names their classes."
        )
    annotations = {}
    for name in files:
        with faults.collecting():
            stem = splitext(_LABELS_FOLDER.sub("/", name, count=1).lstrip("/"))[0]
            annotations[stem] = read_objects(bundle, name, names, classes)
    return annotations
