"""Layouts whose labels tell the tags: masks, YOLO's and COCO's objects, and flags in file names."""

import re
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path
from posixpath import dirname, join, normpath

from wsseg.data.classes import ClassList, class_key, is_object_name
from wsseg.data.faults import parsing, summary, unless_faulty
from wsseg.data.files import first_found, stem_of, texts
from wsseg.data.formats.annotation import Annotation
from wsseg.data.formats.coco import CocoFile
from wsseg.data.formats.cvat import LABEL_MAP
from wsseg.data.formats.yolo import YoloMask, YoloNames, find_yolo_names, label_files, read_yolo_file
from wsseg.data.images import photo_size
from wsseg.data.layouts.source import NATURAL_ORDER, Layout, Source
from wsseg.data.limits import MAX_CLASSES
from wsseg.data.mask_files import Legend, MaskFile
from wsseg.data.masks import classes_in
from wsseg.data.names import SPLIT_NAMES, FileIndex, endings_of, own_folders, split_of, splits_by_folder
from wsseg.data.pairing import foreign_folders
from wsseg.data.records import Box
from wsseg.data.sheets import open_sheet
from wsseg.data.splits import Entry

FLAGS_IN_NAME = re.compile(r"\[([01](?:[ ,]*[01])+)\]\.\w+$")
_YOLO_LINE = re.compile(rb"(\xef\xbb\xbf)?\s*\d+(\.0*)?[ \t]+-?[\d.]+")
_PROBED = 50


def _by_masks(source: Source, classes: ClassList, order: str, legend: Legend | None = None) -> Layout:
    entries, cure = {name: Entry() for name in source.images}, "Give them masks, which may be blank"
    return Layout(classes, entries, "the masks", cure, order, list(entries), legend)


def read_roboflow_masks(source: Source, tables: list[str]) -> Layout:
    """Each split's folder has `a.jpg`, `a_mask.png`, and a table of the masks' values."""
    values: dict[int, str] = {}
    for path in map(source.take, tables):
        sheet = open_sheet(path, [["pixelvalue"], ["class"]])
        for row in sheet.rows():
            with parsing(f"{path}, row {row.number} needs a pixel value of its own, and a class"):
                value, name = (row.cells[sheet.column([heading])] for heading in ("pixelvalue", "class"))
                if not name or values.setdefault(int(re.sub(r"[.,]0+$", "", value)), name) != name:
                    raise ValueError(f"it has {value} and {name!r}")
    names = dict.fromkeys(values[value] for value in sorted(values))
    classes = source.classes(filter(is_object_name, names), tables[0], in_order=True)
    return _by_masks(source, classes, "in the order of _classes.csv", Legend(tables[0], classes, values, {}))


def read_cvat(source: Source, needs_marker: bool = True) -> Layout | None:
    if needs_marker and not any("JPEGImages/" in name for name in source.images):
        return None
    if (own := source.label_map(None)) is None:
        return None
    classes = source.classes(own.classes.names, own.classes.source, in_order=True)
    layout = _by_masks(source, classes, f"in the order of {LABEL_MAP}", replace(own, classes=classes))
    for name in filter(re.compile(r"(.*/)?ImageSets/\w+/[^/]+\.txt").fullmatch, source.names):
        images, split = _listed_in(source, name), split_of(stem_of(name))
        for image in images if split else ():
            layout.entries[image].splits.add(split)
    return layout


def read_masks(source: Source) -> Layout | None:
    """Only images and masks. The masks hold colours or numbers, or lie in a folder for each class."""
    if (coloured := read_cvat(source, needs_marker=False)) or not any(source.owners.values()):
        return coloured
    source.faults.warnings.append(
        "No table or folder gives tags, so each image's tags are the classes that its mask shows. "
        "Name a table with data.table. To learn from the masks themselves, give data.train_masks."
    )
    paired = {written: images[0] for written, images in source.owners.items() if images}
    folders = {"".join(foreign_folders(written, image)[-1:]) for written, image in paired.items()}
    are_few = 1 < len(folders) <= min(MAX_CLASSES, len(set(paired.values())) // 2)
    if are_few and all(folder and not split_of(folder) for folder in folders):
        return _by_masks(source, source.classes(folders, source.root), NATURAL_ORDER)
    names = [] if source.listed else _unnamed_classes(source, [source.masks[written] for written in paired])
    classes = source.classes(names, source.root, in_order=True)
    return _by_masks(source, classes, "by their values in the masks; classes.txt can name them")


def _unnamed_classes(source: Source, masks: list[Path]) -> list[str]:
    """One if the masks have two tones, or else their numbers."""
    with unless_faulty():
        for path in masks:
            MaskFile(path, 1, white=1, is_binary=source.settings.binary_masks).draw()
        return ["object"]
    labels = {0}
    for path in masks:
        with unless_faulty():
            labels.update(classes_in(MaskFile(path, MAX_CLASSES).draw()))
    return [str(label + 1) for label in range(max(labels) + 1)]


def read_flags_in_names(source: Source) -> Layout | None:
    """Names such as `a-[1 0 1].png` or `a[101].png`. An image with no flags takes its tags from its mask."""
    matches = {name: FLAGS_IN_NAME.search(name) for name in source.images}
    if not (flags := {name: re.sub("[ ,]", "", match[1]) for name, match in matches.items() if match}):
        return None
    numbers = range(1, max(map(len, flags.values())) + 1)
    classes = source.classes(map(str, numbers), source.root, in_order=True)
    layout = _by_masks(source, classes, "in the order of the flags; classes.txt can name them")
    for name, text in flags.items():
        if len(text) != len(classes.names):
            raise ValueError(f"{source.root / name} has {len(text)} flags, for {len(classes.names)} classes.")
        layout.entries[name].tags = {label for label, flag in enumerate(text) if flag == "1"}
    return replace(layout, tags="the flags in the files' names", from_masks=matches.keys() - flags.keys())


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
    splits, entries = _yolo_splits(source, names), {}
    parts = {name: min(splits[name]) if splits else dirname(name) for name in splits or source.images}
    labelled = {parts[name] for name in files if name in parts}
    for name in (name for name in parts if parts[name] in labelled):
        path = source.root / name
        own = annotations.get(name) or Annotation(path, mask=YoloMask(path))
        mask = own.mask_to_learn() if has_polygons else None
        boxes = partial(_in_pixels, own, path) if own.shapes else ()
        entries[name] = Entry(own.tags(), mask=mask, boxes=boxes)
    if any("train" not in splits[name] for name in entries if splits):  # Train may be given as val too.
        for name, entry in entries.items():
            entry.splits = splits[name]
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
            for name in first_found(_listed_in(source, path) for path in paths) or ():
                splits[name].add(split)
    if any("train" in own for own in splits.values()):
        return dict(splits)
    by_folder = splits_by_folder(source.images)
    return {name: {by_folder.get(name, "train")} for name in source.images if by_folder}


def _listed_in(source: Source, path: str) -> list[str]:
    """The images in a folder, or those that a text file lists."""
    if not (path.endswith(".txt") and path in source.names):
        return [name for name in source.images if name.startswith(f"{path}/")]
    images = FileIndex(source.root, source.images)
    found = {line: images.owners(line) for line in source.lines(path).values()}
    if lost := [line for line in found if len(found[line]) != 1]:
        source.faults.errors.append(f"{source.root / path} has names that fit no one image: {summary(lost)}.")
    return [names[0] for names in found.values() if names]
