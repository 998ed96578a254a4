"""Layouts whose masks give the tags: Roboflow's, CVAT's and plain ones; and flags in file names."""

import re
from dataclasses import replace
from pathlib import Path

from wsseg.data.classes import ClassList, is_object_name
from wsseg.data.faults import parsing, unless_faulty
from wsseg.data.files import stem_of
from wsseg.data.limits import MAX_CLASSES
from wsseg.data.masks import classes_in
from wsseg.data.masks.files import MaskFile
from wsseg.data.masks.legends import LABEL_MAP, Legend
from wsseg.data.masks.pairing import foreign_folders
from wsseg.data.names import split_of
from wsseg.data.source import NATURAL_ORDER, Layout, Source
from wsseg.data.splits import Entry
from wsseg.data.tables import open_sheet

FLAGS_IN_NAME = re.compile(r"\[([01](?:[ ,]*[01])+)\]\.\w+$")


def _by_masks(source: Source, classes: ClassList, order: str, legend: Legend | None = None) -> Layout:
    entries, cure = {name: Entry() for name in source.images}, "Give them masks, which may be blank"
    return Layout(classes, entries, "the masks", cure, order, list(entries), legend)


def read_roboflow_masks(source: Source, tables: list[str]) -> Layout:
    """Each split's folder has `a.jpg`, `a_mask.png`, and a table of the masks' values."""
    values: dict[int, str] = {}
    for path in map(source.take, tables):
        sheet = open_sheet(path, [["pixelvalue"], ["class"]])
        for row in sheet.rows:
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
        images, split = source.images_in(name), split_of(stem_of(name))
        for image in images:
            layout.entries[image].splits |= {split} - {""}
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
