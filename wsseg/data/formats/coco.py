"""COCO's instance annotations: as `data=coco`, whose outlines and boxes serve for scoring, and as labels."""

import contextlib
import math
import pickle
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from wsseg.config.data import CocoData
from wsseg.data.classes import ClassList, class_key, negative_keys
from wsseg.data.dataset import PhotoSet
from wsseg.data.drawings import Outlines
from wsseg.data.faults import Faults, parsing
from wsseg.data.files import existing_folder, parse_json, sample_digest
from wsseg.data.formats.annotation import Annotation, as_points, rectangle, rotated
from wsseg.data.formats.listing import name_unlisted
from wsseg.data.limits import MAX_JSON_BYTES, require_size
from wsseg.data.masks import IGNORED
from wsseg.data.records import Box, FileRecord, Split

Item = dict[str, Any]
Made = TypeVar("Made")


@dataclass(frozen=True, kw_only=True)
class CocoRecord(FileRecord):
    annotations_digest: str

    def mask_digest(self) -> str:
        return super().mask_digest() if self.mask_file else self.annotations_digest


def open_coco(settings: CocoData, known: Collection[str] = ()) -> PhotoSet:
    """`known` are names that are classes in any case."""
    folder = existing_folder(settings.root, "annotations/, train2017/ and val2017/")
    files = {"train": settings.train_annotations, "val": settings.val_annotations}
    image_folders = {"train": str(settings.train_photos), "val": str(settings.val_photos)}

    def annotations_path(split: str) -> Path:
        if not (path := folder / str(files[split])).is_file():
            raise FileNotFoundError(f"{path} is missing. Name the file with data.{split}_annotations=.")
        return path

    # The classes come from val, so that scoring need not read the far larger training file.
    first = annotations_path("val" if files["val"] else "train")
    loaded = {first: load_coco(first)}
    classes = ClassList(class_names(loaded.items(), known), str(first), negative_keys(settings.negative_tags))

    def read_split(split: str) -> Split:
        if split not in files:
            raise ValueError(f"data=coco has the splits train and val, not {split!r}.")
        if not files[split]:
            return Split()
        path, places = (
            annotations_path(split),
            [base / image_folders[split] for base in (folder, folder / "images")],
        )
        if not any(place.is_dir() for place in places):
            raise FileNotFoundError(f"{places[0]} is missing. Name the folder with data.{split}_photos=.")
        document = loaded.pop(path, None) or load_coco(path)
        return read_coco_split(document, path, next(filter(Path.is_dir, places)), classes)

    read = list(filter(None, files.values()))
    unread = partial(name_unlisted, folder, read, "data.train_annotations or data.val_annotations")
    return PhotoSet(
        classes.names,
        read_split,
        origin={"Data": str(folder), "Tags": " and ".join(read)},
        name_unread=unread,
    )


def load_coco(path: Path, content: bytes | None = None) -> Item:
    if content is None:
        require_size(path, MAX_JSON_BYTES, "a JSON file")
    document = parse_json(content or path.read_bytes(), path, object_hook=_pack_outline)
    for key in ("images", "annotations", "categories"):
        entries = document.get(key) if isinstance(document, dict) else None
        if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
            raise ValueError(
                f"{path} is not a COCO instances file: it needs a list of objects under {key!r}."
            )
    return document


def class_names(documents: Iterable[tuple[Path, Item]], known: Collection[str] = ()) -> list[str]:
    """In the order of their ids, without a category that has no objects and only heads the others."""
    names = {}
    for path, document in documents:
        categories = _category_names(document, path)
        used = {_id(annotation.get("category_id")) for annotation in document["annotations"]}
        heads = [
            one.get("supercategory")
            for one in document["categories"]
            if one.get("supercategory") != one["name"]
        ]
        for number, name in categories.items():
            if number in used or name in known or heads.count(name) < max(1, len(categories) - 1):
                names[class_key(name)] = name
    return list(names.values())


def read_coco_split(document: Item, path: Path, image_folder: Path, classes: ClassList) -> Split:
    split, categories, digest = Split(), _category_names(document, path), sample_digest(path)
    if unknown := [name for name in class_names([(path, document)]) if not classes.knows(name)]:
        return Split(
            [
                f"{path}: the category {classes.describe_unknown(name)} List it in both files."
                for name in unknown
            ]
        )
    has_outlines = any(annotation.get("segmentation") for annotation in document["annotations"])

    def record(image: Item, annotations: list[Item]) -> tuple[str, CocoRecord]:
        tags, boxes, outlines = [], [], []
        for annotation in annotations:
            if (label := classes.index(_category(annotation, categories))) is None:
                continue
            crowd = annotation.get("iscrowd") in (1, "1")
            tags.append(label)
            if annotation.get("bbox"):
                boxes.append(Box(label, *_extent(annotation), crowd))
            if annotation.get("segmentation"):
                outlines.append((IGNORED if crowd else label + 1, annotation["segmentation"]))
        size, written = _size(image), str(image["file_name"]).replace("\\", "/")
        # Names become the paths of outputs, so they must stay relative.
        name = "/".join(part for part in written.split("/") if part not in ("", ".", ".."))
        file = image_folder / written
        mask = Outlines(file, tuple(outlines), size) if has_outlines and len(outlines) == len(tags) else None
        known_boxes = tuple(boxes) if len(boxes) == len(tags) else None
        return name, CocoRecord(
            name,
            tuple(sorted(set(tags))),
            file,
            mask,
            known_boxes,
            labelled_size=size,
            annotations_digest=digest,
        )

    records = _each_image(document, path, split, record)
    split.records = [records[name] for name in sorted(records)]
    return split


def read_coco_labels(document: Item, path: Path, classes: ClassList, faults: Faults) -> dict[str, Annotation]:
    """By the images' names as the file writes them."""
    names = _category_names(document, path)

    def labels(image: Item, objects: list[Item]) -> tuple[str, Annotation]:
        annotation = Annotation(Path(f"{path}: {image['file_name']}"), _size(image))
        for each in objects:
            # CVAT marks whatever is drawn with a brush as a crowd, and a crowd's pixels are of its class.
            value = classes.mask_value(_category(each, names))
            if each.get("segmentation"):
                annotation.outlines.append((value, each["segmentation"]))
                annotation.has_regions = True
            if each.get("bbox") and not each.get("segmentation"):
                annotation.add_polygon(value, _corners(each), is_box=True)
            elif each.get("bbox"):
                annotation.add_box(value, _extent(each))
            elif each.get("segmentation") and isinstance(
                polygons := pickle.loads(each["segmentation"]), list
            ):
                annotation.add_box(value, [point for polygon in polygons for point in as_points(polygon)])
            numbers = each.get("keypoints") or []
            if seen := [
                numbers[start : start + 2] for start in range(0, len(numbers), 3) if numbers[start + 2] == 2
            ]:
                annotation.add_points(value, seen)
        return str(image["file_name"]), annotation

    return _each_image(document, path, faults, labels)


def _each_image(
    document: Item, path: Path, faults: Faults, make: Callable[[Item, list[Item]], tuple[str, Made]]
) -> dict[str, Made]:
    """What `make` gives for each image and its annotations, by the name that it gives."""
    objects = defaultdict(list)
    for annotation in document["annotations"]:
        objects[_id(annotation.get("image_id"))].append(annotation)
    ids, made = set(), {}
    for position, image in enumerate(document["images"], 1):
        with faults.collecting(), parsing(f"{path}, image {image.get('file_name', position)!r}"):
            ids.add(image_id := _id(image["id"]))
            name, result = make(image, objects.get(image_id, []))
            if name in made:
                raise ValueError("it is listed twice")
            made[name] = result
    if len(ids) < len(made):
        faults.errors.append(f"{path}: two images have the same id.")
    lost = [image_id for image_id in objects if image_id not in ids]
    faults.errors += [
        f"{path}: annotations refer to the image id {one}, which is not under 'images'." for one in lost
    ]
    return made


def _pack_outline(entry: Item) -> Item:
    """Pack outlines while parsing: as Python floats, COCO's training set would take gigabytes."""
    if entry.get("segmentation"):
        entry["segmentation"] = pickle.dumps(entry["segmentation"])
    return entry


def _category_names(document: Item, path: Path) -> dict[str, str]:
    """By id, in the order of the ids."""
    with parsing(f"{path}: each category needs a name and a whole number of its own as its id"):
        names = {int(category["id"]): category["name"] for category in document["categories"]}
        if not all(isinstance(name, str | int) and str(name).strip() for name in names.values()):
            raise ValueError("one has no name")
        if len(names) < len(document["categories"]):
            raise ValueError("two have the same id")
    return {str(category_id): str(names[category_id]) for category_id in sorted(names)}


def _id(value: object) -> str:
    """Exporters write the id 7 as 7, 7.0 or "7"."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _category(annotation: Item, names: dict[str, str]) -> str:
    if (category := _id(annotation["category_id"])) not in names:
        raise ValueError(f"an annotation has the category id {category}, which is not under 'categories'")
    return names[category]


def _size(image: Item) -> tuple[int, int]:
    with parsing("its height and width must be whole numbers"):
        return int(image["height"]), int(image["width"])


def _edges(annotation: Item) -> tuple[float, float, float, float]:
    bbox = annotation["bbox"]
    with contextlib.suppress(TypeError, ValueError):
        x, y, width, height = map(float, bbox if isinstance(bbox, list) else ())
        if math.isfinite(x + y + width + height) and width >= 0 and height >= 0:
            return x, y, x + width, y + height
    raise ValueError(f"a bbox must be [x, y, width, height], not {str(bbox)[:60]}")


def _rotation(annotation: Item) -> Any:
    """CVAT gives a turned box as it was before, with its angle among the attributes."""
    attributes = annotation.get("attributes")
    return isinstance(attributes, dict) and not annotation.get("segmentation") and attributes.get("rotation")


def _corners(annotation: Item) -> np.ndarray:
    return rotated(rectangle(*_edges(annotation)), _rotation(annotation))


def _extent(annotation: Item) -> tuple[float, float, float, float]:
    if not _rotation(annotation):
        return _edges(annotation)
    corners = _corners(annotation)
    (x0, y0), (x1, y1) = corners.min(axis=0).tolist(), corners.max(axis=0).tolist()
    return x0, y0, x1, y1
