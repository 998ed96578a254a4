"""`data=folder`: a user's own images, in any of the layouts that tools give them."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from wsseg.config.data import Columns, FolderData, VocData
from wsseg.data.dataset import PhotoSet, fingerprint
from wsseg.data.faults import printable, some_of, summary
from wsseg.data.files import child, existing_folder, find_copies, fold, given_path
from wsseg.data.formats.from_folders import read_class_folders
from wsseg.data.formats.from_masks import (
    FLAGS_IN_NAME,
    read_cvat,
    read_flags_in_names,
    read_masks,
    read_roboflow_masks,
)
from wsseg.data.formats.from_objects import read_coco, read_yolo
from wsseg.data.formats.from_tables import read_imagefolder, read_own_table, read_roboflow_tags
from wsseg.data.formats.source import NATURAL_ORDER, Reading, Source
from wsseg.data.formats.voc import find_sbd, open_voc
from wsseg.data.labels import UserLabels
from wsseg.data.mask_files import MaskFile, with_white
from wsseg.data.records import FileRecord, Record, Split
from wsseg.data.run_split import RunSplit
from wsseg.data.sheets import WORKBOOKS
from wsseg.data.splits import Entry, assign_splits, holds_out

# By `data.format`. Each reader gives None for a folder that is not in its layout.
_MARKED: dict[str, Sequence[Callable[[Source], Reading | None]]] = {
    "table": [read_own_table],
    "imagefolder": [read_imagefolder],
    "roboflow": [read_roboflow_tags, read_roboflow_masks],
    "cvat": [read_cvat],
    "yolo": [read_yolo],
    "coco": [read_coco],
}
_FORMATS = _MARKED | {"folders": [read_class_folders], "masks": [read_masks], "names": [read_flags_in_names]}
_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet", *WORKBOOKS)


def open_folder(settings: FolderData, labels: UserLabels, run: RunSplit | None) -> PhotoSet:
    """`run` is the one whose own split is asked for."""
    root = existing_folder(settings.root, "your images and tags.csv")
    if settings.table is None and not child(root, "tags.csv") and find_sbd(root):
        return open_voc(VocData(root=str(root), negative_tags=settings.negative_tags))
    source = Source(root, settings, labels.paths, run or _earlier_split(settings, labels), run is not None)
    reading = _read(source)
    unmet = sorted(map(repr, source.negatives - source.seen_tags))
    source.faults.warn("data.negative_tags: no image has the tag {}.", unmet)
    _add_masks(source, reading)
    source.listing.name_the_rest()

    entries, copies = reading.entries, None
    if not reading.has_table and all(entry.splits == {"train"} for entry in entries.values()):
        for entry in entries.values():  # A share of a lone train/ is held out.
            entry.splits = set()
    if settings.group_by:
        _group_by(settings.group_by, entries)
    if reading.folders_are_tags or not all(entry.splits for entry in entries.values()):
        copies = find_copies({name: f"{root}/{name}" for name in entries})
    if copies and reading.folders_are_tags and not source.keeps_faults:
        copies = _merge_copies(source, entries, copies)
    in_fractions = reading.boxes_are_fractions
    records = {
        name: FileRecord(name, tuple(sorted(entry.tags)), root / name, entry.mask, entry.boxes, in_fractions)
        for name, entry in sorted(entries.items())
    }
    photo_set = _as_photo_set(
        source, reading, records, *_split(source, reading, records, copies or [], labels)
    )
    photo_set.copies = copies
    return photo_set


def _as_photo_set(
    source: Source, reading: Reading, records: Mapping[str, Record], sides: Mapping[str, set[str]], how: str
) -> PhotoSet:
    splits, faults = {"train": Split(), "val": Split()}, source.faults
    for name, record in records.items():
        for side in sorted(sides[name]):
            splits.setdefault(side, Split()).records.append(record)
    split_names = list(splits)
    if "test" in splits and not splits["val"].records:
        faults.warnings.append("No image is marked val, so the test images serve as val.")
        splits["val"], split_names = splits["test"], ["train", "val"]

    def read_split(name: str) -> Split:
        if name not in splits:
            raise ValueError(f"{source.root} has the splits {', '.join(splits)}, not {name!r}.")
        return splits[name]

    order = "in the order of classes.txt" if source.listed else reading.order
    origin = {"Data": str(source.root), "Tags": reading.tags, "Classes": order, "Splits": how}
    if joined := [name for name, record in records.items() if record.mask_file and record.mask_file.parts]:
        origin["Masks"] = f"several files are joined for {some_of(joined, 3)}"
    if source.listing.unused:
        origin["Unused"] = "; ".join(source.listing.unused)
    faults.warnings[:] = dict.fromkeys(faults.warnings)  # Each split's table gives the same ones.
    photo_set = PhotoSet(reading.classes.names, read_split, split_names, faults, origin)
    photo_set.chose_order = order == NATURAL_ORDER
    return photo_set


def _earlier_split(settings: FolderData, labels: UserLabels) -> RunSplit | None:
    path = given_path("split_from", settings.split_from, None) if settings.split_from else labels.split_file()
    return RunSplit.read(path) if path else None


def _read(source: Source) -> Reading:
    root, settings, listing = source.root, source.settings, source.listing
    is_auto = settings.format == "auto"
    for reader in (
        [one for readers in _MARKED.values() for one in readers] if is_auto else _FORMATS[settings.format]
    ):
        if reading := reader(source):
            break
    if not reading and not source.images:
        raise FileNotFoundError(f"{root} holds no images.{listing.other_types()}")
    if not reading and not is_auto:
        raise FileNotFoundError(
            f"{root} is not in the layout of data.format={settings.format}. See docs/data.md."
        )
    if (settings.columns or Columns()) != Columns() and not (reading and reading.has_table):
        raise ValueError(
            f"data.columns names columns, but {root} has no tags.csv. Name the table with data.table."
        )
    if reading:
        return reading

    _refuse_other_layouts(source)
    flagged = [name for name in source.images if "[" in name and FLAGS_IN_NAME.search(name)]
    if flagged and 2 * len(flagged) > len(source.images) - len(source.mask_files):
        if source.keeps_faults and (reading := read_flags_in_names(source)):  # as that run guessed
            return reading
        raise ValueError(
            f"Names such as {flagged[0]} end in flags. If those are the tags, give data.format=names; "
            "if the folders are, data.format=folders."
        )
    table = min((name for name in listing.unread if name.lower().endswith(_TABLE_SUFFIXES)), default=None)
    hint = f" If {table} holds the tags, save it as tags.csv, or give data.table={table}." if table else ""
    if reading := read_class_folders(source) or read_masks(source):
        if table and reading.folders_are_tags:
            source.faults.warnings.append(f"There is no tags.csv, so the folders' names are the tags.{hint}")
        return reading
    if not table and any("labels/" in name for name in listing.unread):
        hint = " YOLO's labels need a data.yaml that names their classes."
    elif not table and listing.unread:
        hint = f" It also has {summary(listing.unread)}. For a COCO file, give data.format=coco."
    elif not table:
        hint = " Name a table of tags with data.table."
    problem = f"{root} has no tags.csv, and no folder of images for each class.{hint}"
    raise FileNotFoundError("\n  ".join([problem, *map(printable, source.faults.warnings)]))


def _refuse_other_layouts(source: Source) -> None:
    root, suffixes = source.root, (*_TABLE_SUFFIXES, ".txt", ".json")
    if tables := sorted(
        name
        for name in source.listing.unread
        if fold(name).startswith("tags") and fold(name).endswith(suffixes)
    ):
        advice = "Save the table under that name, as CSV, or name it with data.table."
        raise FileNotFoundError(f"{root} has {some_of(tables)} but no tags.csv. {advice}")
    if child(root, "JPEGImages") and child(root, "ImageSets"):
        raise ValueError(f"{root} is in VOC's layout. Use data=voc.")
    if any(root.glob("annotations/instances_*.json")):
        raise ValueError(f"{root} is in COCO's layout. Use data=coco.")
    if inner := sorted(root.glob("*/tags.csv")):
        raise ValueError(f"tags.csv must lie in data.root itself. Did you mean data.root={inner[0].parent}?")


def _add_masks(source: Source, reading: Reading) -> None:
    entries, legend = reading.entries, source.label_map(reading.classes)
    source.tagged = {name for name, entry in entries.items() if entry.tags}
    files = {name: entry.mask for name, entry in entries.items() if isinstance(entry.mask, MaskFile)}
    for name in (name for name in source.masks if name in entries and name not in files):
        with source.faults.collecting():
            files[name] = source.mask_of(name, reading.classes, legend)
    for name, mask in with_white(files, {name: tuple(sorted(entries[name].tags)) for name in files}).items():
        entries[name].mask = mask
    if idle := [
        path.name for name, paths in source.masks.items() if name not in entries for path in paths.values()
    ]:
        source.listing.unused.append(f"{summary(idle)} (masks of images that are left out)")


def _merge_copies(source: Source, entries: dict[str, Entry], copies: list[list[str]]) -> list[list[str]]:
    """One image in several class folders has all their tags. Gives the sets of copies that are left."""
    merged = []
    for group in copies:
        by_side = defaultdict(list)
        for name in sorted(group):
            by_side[frozenset(entries[name].splits)].append(name)
        for first, *others in by_side.values():
            kept = entries[first]
            for name in others if any(entries[name].tags != kept.tags for name in others) else ():
                other = entries.pop(name)
                kept.tags |= other.tags
                if isinstance(kept.mask, MaskFile) and isinstance(other.mask, MaskFile):
                    kept.mask = replace(kept.mask, parts=(*kept.mask.parts, other.mask))
                kept.mask = other.mask if not isinstance(kept.mask, MaskFile) and other.mask else kept.mask
                merged.append(name)
    if merged:
        source.listing.unused.append(f"{summary(merged)} (copies, whose tags go to the same image elsewhere)")
    return [left for group in copies if len(left := [name for name in group if name in entries]) > 1]


def _group_by(pattern: str, entries: Mapping[str, Entry]) -> None:
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise ValueError(f"data.group_by is not a regular expression: {error}.") from None
    matches = {name: match for name in entries if (match := expression.search(name))}
    if not matches:
        raise ValueError(
            f"data.group_by: {pattern!r} matches no image's path, such as {min(entries, default='')!r}."
        )
    for name, match in matches.items():
        entries[name].group = match[min(1, expression.groups)] or ""


def _split(
    source: Source,
    reading: Reading,
    records: Mapping[str, Record],
    copies: list[list[str]],
    labels: UserLabels,
) -> tuple[dict[str, set[str]], str]:
    """Each image's splits, and how they came about, in words."""
    entries, classes = reading.entries, reading.classes.names
    run, fraction = source.run, source.settings.val_fraction
    open_names = [name for name, entry in entries.items() if not entry.splits]
    wishes, kept = labels.wishes(records, classes) if open_names else [], {}
    if run and run.sides is None:
        recovered = run.recover(
            source.root,
            entries,
            fraction,
            lambda names: fingerprint(classes, {"train": map(records.__getitem__, names)}),
        )
        if recovered and source.is_own_run:
            return recovered, "as the run was trained"
        kept = {name: min(sides) for name, sides in (recovered or {}).items()}
    elif run:
        kept = run.sides_of(source.root, open_names)
    # New labels may move an image in a new run, but never in the run's own split.
    sides = assign_splits(
        entries, fraction, source.faults, copies, [kept, *wishes] if source.is_own_run else [*wishes, kept]
    )
    if not holds_out(entries):
        return sides, "as given"
    unit = "group" if any(entry.group for entry in entries.values()) else "file name"
    how = "as in the earlier run" if kept else f"by {unit} (data.val_fraction)"
    share = sum(sides[name] == {"val"} for name in open_names) / len(open_names)
    return (
        sides,
        f"{share:.0%} held out as val, {how}",
    )
