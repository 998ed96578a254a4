"""Layouts whose objects give the tags, and boxes and masks for scoring: YOLO's and COCO's."""

import re
from collections import defaultdict
from posixpath import dirname, join, normpath, splitext
from typing import cast

from wsseg.data.classes import is_object_name
from wsseg.data.faults import summary
from wsseg.data.formats.annotation import Annotation
from wsseg.data.formats.coco import class_names, load_coco, read_coco_split
from wsseg.data.formats.source import Reading, Source
from wsseg.data.formats.yolo import YoloMask, YoloNames, find_yolo_names, label_files, read_objects
from wsseg.data.names import SPLIT_NAMES, FileIndex, own_folders, split_of, splits_by_folder
from wsseg.data.records import FileRecord
from wsseg.data.splits import Entry

_OBJECT = re.compile(rb"(\xef\xbb\xbf)?\s*\d+(\.0*)?[ \t]+-?[\d.]+")
_PROBED = 50


def read_coco(source: Source) -> Reading | None:
    """Roboflow puts an `_annotations.coco.json` in each split's folder. `data.format` allows any name."""
    names = source.listing.ending(".json" if source.settings.format == "coco" else ".coco.json")
    if not (documents := {source.listing.take(name): load_coco(source.root / name) for name in names}):
        return None
    known = source.run.classes if source.run else ()
    classes, entries = source.classes(class_names(documents.items(), known), names[0], in_order=True), {}
    for name, (path, document) in zip(names, documents.items(), strict=True):
        split = read_coco_split(document, path, path.parent, classes)
        source.faults.errors += split.errors
        images = FileIndex(source.root, source.images)
        for record in cast(list[FileRecord], split.records):
            with source.faults.collecting():
                if not (image := images.find(join(dirname(name), record.name)) or images.find(record.name)):
                    raise ValueError(f"{name}: {images.why_missing(record.name)}")
                entries[image] = Entry(set(record.tags), mask=record.mask, boxes=record.boxes)
    source.leave_out(
        set(source.images) - entries.keys(), "that no COCO file lists", "list them with no annotation"
    )
    for name, side in splits_by_folder(entries).items():
        entries[name].splits = {side}
    return Reading(classes, entries, f"the objects in {', '.join(names)}", "in the order of their ids")


def read_yolo(source: Source) -> Reading | None:
    listing = source.listing
    by_key = {_key(name): name for name in label_files(listing)}
    files = {name: by_key[_key(name)] for name in source.images if _key(name) in by_key} if by_key else {}
    if not files or (names := find_yolo_names(listing)) is None:
        return None
    # Beside a mere classes.txt, the text files may be captions.
    if not names.settings and not any(
        _OBJECT.match(listing.read(name)) for name in [*files.values()][:_PROBED]
    ):
        return None
    classes = source.classes(
        filter(is_object_name, names.names.values()), listing.take(names.file), in_order=True
    )
    objects = {}
    for image, name in files.items():
        with source.faults.collecting():
            objects[image] = read_objects(listing, name, names, classes)
    has_polygons = any(annotation.has_regions for annotation in objects.values())

    splits = _splits(source, names)
    if splits and (outside := [name for name in source.images if name not in splits]):
        advice = "List them there, or in data.ignore."
        source.faults.warnings.append(
            f"Images in no split of {names.file} are left out: {summary(outside)}. {advice}"
        )
    # An image with no file shows no object, unless its whole split, or else its folder, has none.
    parts = {name: min(splits[name]) if splits else dirname(name) for name in splits or source.images}
    labelled = {parts[name] for name in files if name in parts}
    unknown = [name for name in parts if parts[name] not in labelled]
    source.leave_out(unknown, "in a folder with no labels", "give them empty label files")
    entries = {}
    for image in (name for name in parts if parts[name] in labelled):
        own = objects.get(image) or Annotation(source.root / image, mask=YoloMask(source.root / image))
        mask = own.as_mask() if has_polygons else None
        entries[image] = Entry({box.label for box in own.boxes}, mask=mask, boxes=tuple(own.boxes))
    # With train given as val too, a share is held out.
    if splits and any("train" not in splits[name] for name in entries):
        for name, entry in entries.items():
            entry.splits = splits[name]
    tags = f"YOLO's {'polygons' if has_polygons else 'boxes'}, of which an image with no label file has none"
    return Reading(classes, entries, tags, f"in the order of {names.file}", boxes_are_fractions=True)


def _key(name: str) -> tuple[str, ...]:
    folder, _, file_name = name.rpartition("/")
    return *own_folders(folder), splitext(file_name)[0]


def _splits(source: Source, names: YoloNames) -> dict[str, set[str]]:
    """By the YAML's folders and lists, which may be another machine's; or else by the folders' names."""
    listing = source.listing
    given = {SPLIT_NAMES[key]: value for key, value in names.settings.items() if key in SPLIT_NAMES and value}
    lists = [name for name in listing.ending(".txt") if "/" not in name and split_of(name[:-4])]
    images = FileIndex(listing.root, source.images)
    splits: dict[str, set[str]] = defaultdict(set)
    for split, places in (given or {split_of(name[:-4]): name for name in lists}).items():
        for place in places if isinstance(places, list) else [places]:
            parts = normpath(str(place).replace("\\", "/")).split("/")
            for path in (join(dirname(names.file), *parts[start:]) for start in range(len(parts))):
                if path in listing.unread and path.endswith(".txt"):
                    lines = [line.strip() for line in listing.text(path).splitlines() if line.strip()]
                    found = [next(iter(images.owners(line)), "") for line in lines]
                    if lost := [line for line, name in zip(lines, found, strict=True) if not name]:
                        source.faults.errors.append(
                            f"{listing.root / path} lists missing images: {summary(lost)}."
                        )
                else:
                    found = [name for name in source.images if name.startswith(f"{path}/")]
                for name in filter(None, found):
                    splits[name].add(split)
                if found:
                    break
    if any("train" in kinds for kinds in splits.values()):
        return dict(splits)
    by_folder = splits_by_folder(source.images)
    return {name: {by_folder.get(name, "train")} for name in source.images if by_folder}
