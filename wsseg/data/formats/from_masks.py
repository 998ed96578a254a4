"""Layouts whose masks tell the tags: Roboflow's and CVAT's mask exports, bare masks, and flags in names."""

import contextlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from posixpath import dirname

from wsseg.data.classes import ClassList, is_object_name
from wsseg.data.formats.cvat import LABEL_MAP
from wsseg.data.formats.pairing import foreign_folders
from wsseg.data.formats.source import NATURAL_ORDER, Reading, Source
from wsseg.data.limits import MAX_CLASSES
from wsseg.data.mask_files import Legend, MaskFile
from wsseg.data.masks import classes_in
from wsseg.data.names import FileIndex, split_of, splits_by_folder
from wsseg.data.sheets import open_sheet
from wsseg.data.splits import Entry
from wsseg.progress import progress

FLAGS_IN_NAME = re.compile(r"\[([01](?:[ ,]*[01])+)\]\.\w+$")
_IMAGE_LIST = re.compile(r"(?:.*/)?ImageSets/\w+/([^/]+)\.txt")


def read_roboflow_masks(source: Source) -> Reading | None:
    """Each split's folder has `a.jpg`, `a_mask.png`, and a `_classes.csv` of pixel values."""
    tables = {dirname(name): _pixel_values(source, name) for name in source.listing.named("_classes.csv")}
    if not tables:
        return None
    names = dict.fromkeys(name for values in tables.values() for name in values.values())
    classes = source.classes(filter(is_object_name, names), "_classes.csv", in_order=True)
    legends = {folder: Legend("_classes.csv", classes, values, {}) for folder, values in tables.items()}
    return _read(source, classes, "in the order of _classes.csv", legends)


def read_cvat(source: Source) -> Reading | None:
    return _read_coloured(source) if any("JPEGImages/" in name for name in source.images) else None


def _read_coloured(source: Source) -> Reading | None:
    if (own := source.label_map(None)) is None:
        return None
    classes = source.classes(own.classes.names, own.classes.source, in_order=True)
    reading = _read(source, classes, f"in the order of {LABEL_MAP}", {"": replace(own, classes=classes)})
    images = FileIndex(source.root, reading.entries)
    lists = {
        name: split_of(match[1])
        for name in source.listing.ending(".txt")
        if (match := _IMAGE_LIST.fullmatch(name))
    }
    for name, split in lists.items():
        lines = filter(None, map(str.strip, source.listing.text(name).splitlines()))
        for image in filter(None, map(images.find, lines)) if split else ():
            reading.entries[image].splits.add(split)
    return reading


def read_masks(source: Source) -> Reading | None:
    """Only images and masks. The masks hold colours or numbers, or lie in a folder for each class."""
    if (coloured := _read_coloured(source)) or not source.masks:
        return coloured
    source.faults.warnings.append(
        "No table or folder gives tags, so each image's tags are the classes that its mask shows. "
        "Name a table with data.table. To learn from the masks themselves, give data.train_masks."
    )
    folders = {
        tuple(foreign_folders(written, name)[-1:])
        for name, files in source.masks.items()
        for written in files
    }
    if (
        1 < len(folders) <= min(MAX_CLASSES, len(source.masks) // 2)
        and all(folders)
        and not any(split_of(name) for (name,) in folders)
    ):
        return _read(source, source.classes([name for (name,) in folders], source.root), NATURAL_ORDER)
    one = ClassList(["object"], "")
    names = list(one.names)
    if not source.listed and any(_tags(source, name, one) is None for name in source.masks):  # not two-tone
        numbers = ClassList(map(str, range(1, MAX_CLASSES + 1)), "")
        names = list(
            numbers.names[: max(max(_tags(source, name, numbers) or [0]) for name in source.masks) + 1]
        )
    classes = source.classes(names, source.root, in_order=True)
    return _read(source, classes, "by their values in the masks; classes.txt can name them")


def read_flags_in_names(source: Source) -> Reading | None:
    """Names such as `a-[1 0 1].png` or `a[101].png`. An image with no flags takes its tags from its mask."""
    flags = {
        name: re.sub("[ ,]", "", match[1]) for name in source.images if (match := FLAGS_IN_NAME.search(name))
    }
    if not flags:
        return None
    classes = source.classes(
        map(str, range(1, max(map(len, flags.values())) + 1)), source.root, in_order=True
    )
    for name in (name for name in flags if len(flags[name]) != len(classes.names)):
        raise ValueError(
            f"{source.root / name} has {len(flags[name])} flags, but there are {len(classes.names)} classes."
        )
    known = {
        name: Entry({label for label, flag in enumerate(text) if flag == "1"}) for name, text in flags.items()
    }
    reading = _read(source, classes, "in the order of the flags; classes.txt can name them", known=known)
    return replace(reading, tags="the flags in the files' names")


def entries_from_masks(
    source: Source, names: Iterable[str], classes: ClassList, legends: Mapping[str, Legend] | None = None
) -> dict[str, Entry]:
    """For the images that have masks. `legends` are by folder."""
    entries = {}
    for name in progress([name for name in names if name in source.masks], "Reading masks"):
        legend = legends.get(dirname(name), next(iter(legends.values()))) if legends else None
        with source.faults.collecting():
            mask = source.mask_of(name, classes, legend)
            entries[name] = Entry(set(_shown(mask) or ()), mask=mask)
    return entries


def _read(
    source: Source,
    classes: ClassList,
    order: str,
    legends: Mapping[str, Legend] | None = None,
    known: Mapping[str, Entry] | None = None,
) -> Reading:
    rest = [name for name in source.images if name not in (known or {})]
    entries = {**(known or {}), **entries_from_masks(source, rest, classes, legends)}
    source.leave_out(
        [name for name in rest if name not in source.masks],
        "with neither tags nor a mask",
        "give them blank masks",
    )
    for name, split in splits_by_folder(entries).items():
        entries[name].splits = {split}
    return Reading(classes, entries, "the masks", order)


def _tags(source: Source, name: str, classes: ClassList) -> tuple[int, ...] | None:
    with contextlib.suppress(ValueError):
        return _shown(source.mask_of(name, classes))
    return None


def _shown(mask: MaskFile) -> tuple[int, ...] | None:
    with contextlib.suppress(ValueError, OSError):  # The check names a mask that cannot be read.
        return classes_in(mask.draw())
    return None


def _pixel_values(source: Source, name: str) -> dict[int, str]:
    path = source.listing.take(name)
    sheet = open_sheet(
        path,
        lambda sheet: {"pixelvalue", "class"} <= set(sheet.headings) or None,
        "`Pixel Value` and `Class`",
    )
    values: dict[int, str] = {}
    for number, cells in sheet.rows():
        value, class_name = (cells[sheet.headings.index(heading)] for heading in ("pixelvalue", "class"))
        digits = re.fullmatch(r"(\d{1,5})([.,]0+)?", value)
        if not digits or not class_name or values.setdefault(int(digits[1]), class_name) != class_name:
            raise ValueError(f"{path}, row {number} needs a pixel value of its own, and a class.")
    return dict(sorted(values.items()))
