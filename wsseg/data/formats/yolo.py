"""YOLO's files: a YAML that names the classes, and a text file of boxes or polygons for each image."""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from posixpath import dirname, join, normpath
from typing import Any, NamedTuple

import numpy as np
import yaml

from wsseg.data.classes import ClassList, is_object_name
from wsseg.data.faults import parsing
from wsseg.data.files import Bundle, first_found, stem_of, texts
from wsseg.data.formats.annotation import Annotation, Shape, extent_round
from wsseg.data.images import photo_size
from wsseg.data.masks.drawings import Drawing
from wsseg.data.names import SPLIT_NAMES, endings_of, own_folders, split_of, splits_by_folder
from wsseg.data.records import Box
from wsseg.data.source import Layout, Source
from wsseg.data.splits import Entry

_NAME_LISTS = ("obj.names", "classes.names", "_darknet.labels", "classes.txt")
_NAMES_KEY = re.compile(rb"\bnames[\"']?\s*:")
_NOT_LABELS = re.compile(r"(.*/)?(classes|train|val|valid|validation|test|readme.*|license)\.txt", re.I)
_YOLO_LINE = re.compile(rb"(\xef\xbb\xbf)?\s*\d+(\.0*)?[ \t]+-?[\d.]+")
_PROBED = 50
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
            key_points = np.reshape(numbers[4:], (-1, int(pose[1]))).tolist() if pose else []
            for x, y, *visible in key_points:
                if visible in ([], [2]) and (x or y):
                    annotation.add_points(value, (x, y))
    are_polygons = all(len(pairs) > 2 for _, pairs in objects)
    for value, pairs in objects:
        corners = pairs if len(pairs) > 2 else pairs[0] + pairs[1] * [[-0.5], [0.5]]  # centre and size
        annotation.shapes.append(Shape(value, extent_round(corners.clip(0, 1)), is_region=are_polygons))
    polygons = [(value, pairs.tobytes()) for value, pairs in objects if len(pairs) > 2]
    annotation.mask = YoloMask(annotation.path, tuple(polygons))
    return annotation


def read_yolo(source: Source) -> Layout | None:
    by_key = {_key(name): name for name in label_files(source)}
    files = {name: by_key[_key(name)] for name in source.images if _key(name) in by_key} if by_key else {}
    if not files or (names := find_yolo_names(source)) is None:
        return None
    # Beside a mere classes.txt, the text files may be captions.
    sample = map(source.read, list(files.values())[:_PROBED])
    if not (names.settings or any(map(_YOLO_LINE.match, sample))):
        return None
    listed = filter(is_object_name, names.names.values())
    classes = source.classes(listed, source.take(names.file), in_order=True)
    annotations = {}
    for image, file in files.items():
        with source.faults.collecting():
            annotations[image] = read_yolo_file(source, file, names, classes)
    has_polygons = any("masks" in annotation.kinds() for annotation in annotations.values())

    # An image with no file shows no object, unless its whole split, or else its folder, has none.
    splits = _yolo_splits(source, names)
    parts = {name: min(splits[name]) for name in splits} or {name: dirname(name) for name in source.images}
    labelled = {parts.get(name) for name in files}
    entries = {name: Entry() for name in parts if parts[name] in labelled}
    holds_some_out = splits and any("train" not in splits[name] for name in entries)  # Val may be train too.
    for name, entry in entries.items():
        path = source.root / name
        own = annotations.get(name) or Annotation(path, mask=YoloMask(path))
        entry.tags, entry.splits = own.tags(), splits[name] if holds_some_out else set()
        entry.mask = own.mask_to_learn() if has_polygons else None
        entry.boxes = partial(_in_pixels, own, path) if own.shapes else ()
    tags = f"YOLO's {'polygons' if has_polygons else 'boxes'}, of which an image with no label file has none"
    cure = f"Put them in a split of {names.file}, and give them label files"
    return Layout(classes, entries, tags, cure, f"in the order of {names.file}")


def _key(name: str) -> tuple[str, ...]:
    return *own_folders(dirname(name)), stem_of(name)


def _in_pixels(annotation: Annotation, image: Path) -> tuple[Box, ...]:
    return annotation.in_pixels(*photo_size(image)).boxes()


def _yolo_splits(source: Source, names: YoloNames) -> dict[str, set[str]]:
    """By the YAML's folders and lists, which may be another machine's; or else by the folders' names."""
    given = {SPLIT_NAMES[key]: value for key, value in names.settings.items() if key in SPLIT_NAMES and value}
    lists = {split_of(name[:-4]): name for name in source.ending(".txt") if "/" not in name}
    lists.pop("", None)
    splits: dict[str, set[str]] = defaultdict(set)
    for split, places in (given or lists).items():
        for place in texts(places):
            paths = [join(dirname(names.file), end) for end in endings_of(normpath(place.replace("\\", "/")))]
            for name in first_found(source.images_in(path) for path in paths) or ():
                splits[name].add(split)
    if any("train" in own for own in splits.values()):
        return dict(splits)
    by_folder = splits_by_folder(source.images)
    return {name: {by_folder.get(name, "train")} for name in source.images if by_folder}
