"""Layouts whose tags are in tables: our own, Hugging Face's `imagefolder`, Roboflow's multi-label export."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from posixpath import dirname, join

from wsseg.config.data import Columns
from wsseg.data.classes import ClassList, words_of
from wsseg.data.columns import open_tags_sheet
from wsseg.data.drawings import EncodedPixels, Outlines
from wsseg.data.faults import Faults, parsing, some_of
from wsseg.data.files import given_path, texts
from wsseg.data.formats.source import Reading, Source
from wsseg.data.mask_files import MaskFile
from wsseg.data.names import FileIndex, split_of, splits_by_folder
from wsseg.data.records import Box
from wsseg.data.splits import Entry
from wsseg.data.tables import NoTags, Row, Table, read_table
from wsseg.data.tag_cells import split_tags

_PIXEL_VALUE = re.compile(rb"pixel[ _-]?value", re.IGNORECASE)


def read_own_table(source: Source) -> Reading | None:
    tables = [given_path("table", name, source.root) for name in texts(source.settings.table)]
    tables = tables or [
        source.root / name for name in [source.listing.at_root("tags.csv", "tags.tsv")] if name
    ]
    return _read(source, dict.fromkeys(tables, "")) if tables else None


def read_imagefolder(source: Source) -> Reading | None:
    names = source.listing.named("metadata.jsonl", "metadata.csv", "metadata.parquet")
    # Many folders have a metadata.csv. Only one with this column is Hugging Face's.
    if not any(
        name.endswith(".parquet") or b"file_name" in source.listing.read(name).lower() for name in names
    ):
        return None
    # Its numbers count the classes from 0.
    numbered = {
        f"{n}{end}": name
        for n, name in enumerate(source.listed.names if source.listed else ())
        for end in ("", ".0")
    }
    numbered = {} if any(map(source.is_listed, numbered)) else numbered
    try:
        reading = _read(source, {source.root / name: dirname(name) for name in names}, numbered)
    except NoTags:  # It holds captions, say, and the folders' names are the tags.
        return None
    if all(name.isdecimal() for name in reading.classes.names):
        source.faults.warnings.append(
            "The classes are numbers. To name them, list their names in classes.txt, from 0 on."
        )
    return reading


def read_roboflow_tags(source: Source) -> Reading | None:
    names = source.listing.named("_classes.csv")
    # The export of masks has a table of the same name.
    if not names or any(_PIXEL_VALUE.search(source.listing.read(name)) for name in names):
        return None
    return _read(source, {source.root / name: dirname(name) for name in names}, {"Unlabeled": ""})


def _read(source: Source, folders: Mapping[Path, str], renamed: Mapping[str, str] | None = None) -> Reading:
    """`folders` has, for each table, the folder that its names start from. `renamed` replaces some tags."""
    root, first, renamed = source.root, next(iter(folders)), renamed or {}
    tables = {path: _read_one(source, path, folder) for path, folder in folders.items()}
    classes = source.classes(
        {renamed.get(name, name) for table in tables.values() for name in table.names}, first
    )

    entries: dict[str, Entry] = defaultdict(Entry)
    unfilled = set()
    for path, table in tables.items():
        # Of several tables, each may be named for its split.
        split = next(filter(None, map(split_of, words_of(path.stem))), "") if len(tables) > 1 else ""
        rows = table.rows + table.unfilled * source.keeps_faults
        unfilled |= {join(folders[path], row.image) for row in table.unfilled}
        _name_unknown_tags(path, table, classes, renamed, source.faults)
        mask_paths = _find_masks(source, folders[path], rows)
        for row in rows:
            name = join(folders[path], row.image)
            entry, labels = entries[name], [classes.index(renamed.get(tag, tag)) for tag in row.tags]
            entry.tags |= {label for label in labels if label is not None}
            entry.group = entry.group or row.group
            entry.splits |= {row.split or split} - {""}
            if "bbox" in row.objects:
                with (
                    source.faults.collecting(),
                    parsing(f"{path.name}, row {row.number}: each object needs a bbox [x, y, width, height]"),
                ):
                    entry.boxes = _boxes(row.objects, classes, renamed)
            if row.runs and labels and labels[0] is not None:
                objects = (*getattr(entry.mask, "objects", ()), (labels[0] + 1, row.runs))
                entry.mask = EncodedPixels(root / name, objects, is_relative=source.settings.relative_runs)
            if row.mask:
                entry.mask = _with_file(
                    entry, MaskFile(mask_paths[row.mask], len(classes.names), white_up_to=source.white_up_to)
                )
    entries = dict(entries)
    _account_for_mask_files(source, entries)
    source.leave_out(
        unfilled - entries.keys(), f"whose rows in {first.name} are not filled in", "write their 0s"
    )

    layout, unlisted = tables[first].roles.describe(), set(source.images) - entries.keys() - unfilled
    if any(table.roles.runs is not None for table in tables.values()):
        # Such a table lists only what has a mask. Another folder holds the images that are to be predicted.
        beside = set(map(dirname, entries))
        layout += "; an image with no row, in a folder of listed ones, has no tag"
        entries |= {name: Entry() for name in sorted(unlisted) if dirname(name) in beside}
        for name, entry in entries.items():
            entry.mask = entry.mask or EncodedPixels(root / name)
    source.leave_out(unlisted - entries.keys(), f"with no row in {first.name}", "give them rows with no tags")
    if not any(entry.splits for entry in entries.values()):
        for name, split in splits_by_folder(entries).items():
            entries[name].splits = {split}
    if set(classes.names) in ({"0", "1"}, {"0.0", "1.0"}) and not source.listed:
        source.faults.warnings.append(
            f"{first.name}: the tags 0 and 1 are read as two classes. "
            "If 0 means that the image shows nothing, "
            "put the class's name at the head of that column, "
            f"or give data.negative_tags=[{classes.names[0]}]."
        )
    shown = [source.listing.shown(source.listing.take(path)) for path in tables]
    return Reading(classes, entries, f"{some_of(shown)}, {layout}", has_table=True)


def _read_one(source: Source, path: Path, folder: str) -> Table:
    start = join(folder, "")
    # An image that only looks like a mask is an image if a row names it exactly.
    lookalikes = {name for name, file in source.mask_files.items() if file == source.root / name}
    names = [name.removeprefix(start) for name in source.images if name.startswith(start)]
    images = FileIndex(
        source.root / folder, names, only_exactly={name.removeprefix(start) for name in lookalikes}
    )
    if not (names or lookalikes):
        count = sum(1 for _ in open_tags_sheet(path, source.settings.columns or Columns())[0].rows())
        raise FileNotFoundError(
            f"{source.root / folder} holds {path.name} but no images for its {count:,} rows."
            f"{source.listing.other_types()}"
        )
    table = read_table(path, images, source.settings, source.is_listed, source.faults)
    source.listing.unused += [text for text in table.unused if text not in source.listing.unused]
    if listed := sorted(lookalikes.intersection(start + row.image for row in table.rows)):
        source.mask_files = {
            name: file for name, file in source.mask_files.items() if name not in set(listed)
        }
        source.images = sorted(source.images + listed)
        source.faults.warn("These look like masks, but have rows, so are images: {}.", listed)
    return table


def _name_unknown_tags(
    path: Path, table: Table, classes: ClassList, renamed: Mapping[str, str], faults: Faults
) -> None:
    for tag in sorted(name for name in table.names if not classes.knows(renamed.get(name, name))):
        first, *others = [str(row.number) for row in table.rows if tag in row.tags] or ["?"]
        also = f" It is also in row {some_of(others)}." if others and not table.roles.flags else ""
        place = f"{path.name}: the column" if table.roles.flags else f"{path.name}, row {first}: the tag"
        faults.errors.append(
            f"{place} {classes.describe_unknown(tag)}{also} If it means no class, "
            "give it in data.negative_tags."
        )


def _find_masks(source: Source, folder: str, rows: Sequence[Row]) -> dict[str, Path]:
    """By their cells. A path that leads to no file is looked up as an image's is."""
    paths = {row.mask: source.root / folder / row.mask.replace("\\", "/") for row in rows if row.mask}
    files = FileIndex(source.root, map(source.listing.shown, source.mask_files.values() if paths else ()))
    return {
        cell: path if path.is_file() else source.root / (files.find(cell) or path)
        for cell, path in paths.items()
    }


def _with_file(entry: Entry, file: MaskFile) -> MaskFile:
    """Each of an image's rows may name a mask of its own."""
    if not isinstance(mask := entry.mask, MaskFile):
        return file
    return (
        mask
        if file.path in (part.path for part in (mask, *mask.parts))
        else replace(mask, parts=(*mask.parts, file))
    )


def _account_for_mask_files(source: Source, entries: Mapping[str, Entry]) -> None:
    """The files that a `mask` column names are no images. It names none where there is nothing to draw."""
    files = [entry.mask for entry in entries.values() if isinstance(entry.mask, MaskFile)]
    if named := {part.path for file in files for part in (file, *file.parts)}:
        source.mask_files = {name: path for name, path in source.mask_files.items() if path not in named}
        source.images = [name for name in source.images if name in entries or source.root / name not in named]
        for name, entry in entries.items():
            entry.mask = entry.mask or (None if entry.tags else Outlines(source.root / name))


def _boxes(cell: str, classes: ClassList, renamed: Mapping[str, str]) -> tuple[Box, ...]:
    """From a cell of Hugging Face's `objects`."""
    objects, boxes = json.loads(cell), []
    sized = objects["bbox"] if isinstance(objects, dict) else [item["bbox"] for item in objects]
    for name, numbers in zip(split_tags(cell), sized, strict=True):
        x, y, width, height = map(float, numbers)
        if not (0 <= width < 1e9 and 0 <= height < 1e9 and abs(x + y) < 1e9):
            raise ValueError(f"one has {numbers}")
        if (label := classes.index(renamed.get(name, name))) is not None:
            boxes.append(Box(label, x, y, x + width, y + height))
    return tuple(boxes)
