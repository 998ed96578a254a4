"""COCO's instance annotations, and `data=coco`."""

import math
import pickle
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from posixpath import dirname, join
from typing import Any

from wsseg.config.data import CocoData
from wsseg.data.classes import ClassList, class_key, negative_keys
from wsseg.data.dataset import PhotoSet, name_unlisted
from wsseg.data.faults import Faults, parsing
from wsseg.data.files import existing_folder, parse_json, read_file, sample_digest
from wsseg.data.formats.annotation import Annotation, Shape
from wsseg.data.masks import IGNORED
from wsseg.data.masks.drawings import Outlines
from wsseg.data.names import FileIndex
from wsseg.data.records import Boxes, FileRecord, MaskSource, Split
from wsseg.data.source import Layout, Source
from wsseg.data.splits import Entry

Item = dict[str, Any]


class CocoFile:
    def __init__(self, path: Path, content: bytes | None = None) -> None:
        self.path = path
        document = parse_json(content or read_file(path, "a JSON file"), path, object_hook=_pack_outline)
        with parsing(f"{path} is not a COCO instances file"):
            self.images: list[Item] = list(map(dict, document["images"]))
            self.objects: dict[str, list[Item]] = defaultdict(list)  # by their image's id
            for item in document["annotations"]:
                self.objects[_id(item.get("image_id"))].append(item)
            self.used = {_id(item.get("category_id")) for item in document["annotations"]}
            self.has_outlines = any(item.get("segmentation") for item in document["annotations"])
            categories = document["categories"]
        with parsing(f"{path}: each category needs a name, and a whole number of its own as its id"):
            names = {int(one["id"]): one["name"] for one in categories if str(one["name"] or "").strip()}
            if len(names) < len(categories):
                raise ValueError("one has not")
        self.names = {str(number): str(names[number]) for number in sorted(names)}
        self._heads = [head for one in categories if (head := one.get("supercategory")) != one["name"]]

    def class_names(self, known: Collection[str] = ()) -> list[str]:
        """In the order of their ids. One that has no objects and only heads the others must be `known`."""
        return [
            name
            for number, name in self.names.items()
            if number in self.used or name in known or self._heads.count(name) < max(1, len(self.names) - 1)
        ]

    def annotations(self, classes: ClassList, faults: Faults) -> dict[str, Annotation]:
        """By the images' names as the file writes them."""
        with parsing(self.path):
            values = {key: classes.mask_value(name) for key, name in self.names.items() if key in self.used}
        annotations, ids = {}, set()
        for position, image in enumerate(self.images, 1):
            with faults.collecting(), parsing(f"{self.path}, image {image.get('file_name', position)!r}"):
                is_new = _id(image["id"]) not in ids
                ids.add(_id(image["id"]))
                name = str(image["file_name"]).replace("\\", "/")
                if name in annotations or not is_new:
                    raise ValueError("it is listed twice" if is_new else "two images have the same id")
                with parsing("its height and width must be whole numbers"):
                    size = int(image["height"]), int(image["width"])
                annotation = Annotation(Path(f"{self.path}: {name}"), size)
                for item in self.objects.get(_id(image["id"]), ()):
                    _add(annotation, item, values)
                annotations[name] = annotation
        for lost in sorted(self.objects.keys() - ids):
            faults.errors.append(f"{self.path}: annotations refer to the image id {lost}, which it lacks.")
        return annotations

    def truth(self, annotation: Annotation) -> tuple[MaskSource | None, Boxes]:
        """Its mask and boxes for scoring, each if every object has its part in them. A crowd is ignored."""
        objects, mask = annotation.objects(), None
        if self.has_outlines and all(shape.is_region for shape in objects):
            outlines = tuple((IGNORED if shape.is_hard else shape.value, shape.outline) for shape in objects)
            mask = Outlines(annotation.path, outlines, annotation.size)
        return mask, annotation.boxes() if all(shape.extent for shape in objects) else None


def _add(annotation: Annotation, item: Item, values: dict[str, int]) -> None:
    if (value := values.get(_id(item["category_id"]))) is None:
        raise ValueError(f"an annotation has the category id {item['category_id']}, which is not listed")
    outline, attributes = item.get("segmentation"), item.get("attributes")
    is_crowd = item.get("iscrowd") in (1, "1")
    extent = box_edges(item["bbox"]) if item.get("bbox") else None
    # CVAT gives a turned box as it was before, with its angle among the attributes.
    if extent and not outline and isinstance(attributes, dict) and attributes.get("rotation"):
        annotation.add_box(value, extent, attributes["rotation"], is_hard=is_crowd)
    else:
        annotation.shapes.append(Shape(value, extent, outline or None, bool(outline), is_crowd))
    if numbers := item.get("keypoints"):
        for x, y, visibility in zip(numbers[::3], numbers[1::3], numbers[2::3], strict=True):
            if visibility == 2:
                annotation.add_points(value, (x, y))


def box_edges(bbox: Any) -> tuple[float, float, float, float]:
    with suppress(TypeError, ValueError):
        x, y, width, height = map(float, bbox if isinstance(bbox, list) else ())
        if math.isfinite(x + y + width + height) and width >= 0 and height >= 0:
            return x, y, x + width, y + height
    raise ValueError(f"a bbox must be [x, y, width, height], not {str(bbox)[:60]}")


def _pack_outline(entry: Item) -> Item:
    """Pack outlines while parsing: as Python floats, COCO's training set would take gigabytes."""
    if entry.get("segmentation"):
        entry["segmentation"] = pickle.dumps(entry["segmentation"])
    return entry


def _id(value: object) -> str:
    """Exporters write the id 7 as 7, 7.0 or "7"."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def read_coco(source: Source) -> Layout | None:
    """Roboflow puts an `_annotations.coco.json` in each split's folder. `data.format` allows any name."""
    names = source.ending(".json" if source.settings.format == "coco" else ".coco.json")
    if not (files := {name: CocoFile(source.take(name)) for name in names}):
        return None
    known = source.run.classes if source.run else ()
    listed = {class_key(one): one for file in files.values() for one in file.class_names(known)}
    classes = source.classes(listed.values(), names[0], in_order=True)
    images, entries = FileIndex(source.root, source.images), {}
    for name, file in files.items():
        for written, annotation in file.annotations(classes, source.faults).items():
            if len(found := images.find(join(dirname(name), written)) or images.find(written)) != 1:
                source.faults.errors.append(f"{name}: {images.why_not(written, found)}")
            else:
                mask, boxes = file.truth(annotation)
                entries[found[0]] = Entry(annotation.tags(), mask=mask, boxes=boxes)
    tags = f"the objects in {', '.join(names)}"
    return Layout(classes, entries, tags, "List them in the COCO file", "in the order of their ids")


def open_coco(settings: CocoData, known: Collection[str] = ()) -> PhotoSet:
    """`known` are names that are classes in any case."""
    root = existing_folder(settings.root, "annotations/, train2017/ and val2017/")
    files = {"train": settings.train_annotations, "val": settings.val_annotations}
    folders = {"train": str(settings.train_photos), "val": str(settings.val_photos)}

    def load(split: str) -> CocoFile:
        if not (path := root / str(files[split])).is_file():
            raise FileNotFoundError(f"{path} is missing. Name the file with data.{split}_annotations=.")
        return CocoFile(path)

    # The classes come from val, so that scoring need not read the far larger training file.
    first = "val" if files["val"] else "train"
    loaded = {first: load(first)}
    negatives = negative_keys(settings.negative_tags)
    classes = ClassList(loaded[first].class_names(known), str(loaded[first].path), negatives)

    def read_split(split: str) -> Split:
        if split not in files:
            raise ValueError(f"data=coco has the splits train and val, not {split!r}.")
        if not files[split]:
            return Split()
        places = [base / folders[split] for base in (root, root / "images")]
        if not (folder := next(filter(Path.is_dir, places), None)):
            raise FileNotFoundError(f"{places[0]} is missing. Name the folder with data.{split}_photos=.")
        return _read_split(loaded.pop(split) if split in loaded else load(split), folder, classes)

    read = list(filter(None, files.values()))
    unread = partial(name_unlisted, root, read, "data.train_annotations or data.val_annotations")
    origin = {"Data": str(root), "Tags": " and ".join(read)}
    return PhotoSet(classes.names, read_split, origin=origin, name_unread=unread)


def _read_split(file: CocoFile, folder: Path, classes: ClassList) -> Split:
    split, digest = Split(), sample_digest(file.path)
    for written, annotation in file.annotations(classes, split).items():
        # Names become the paths of outputs, so they must stay relative.
        name = "/".join(part for part in written.split("/") if part not in ("", ".", ".."))
        tags, facts = tuple(sorted(annotation.tags())), (folder / written, *file.truth(annotation))
        record = FileRecord(name, tags, *facts, labelled_size=annotation.size, annotations_digest=digest)
        split.records.append(record)
    split.records.sort(key=lambda record: record.name)
    return split
