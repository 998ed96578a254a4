"""Layouts whose tags are in tables: our own, Hugging Face's `imagefolder`, and Roboflow's."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from posixpath import dirname

from wsseg.data.classes import class_key, words_of
from wsseg.data.faults import parsing, some_of
from wsseg.data.files import first_found, given_path, texts
from wsseg.data.formats.coco import box_edges
from wsseg.data.formats.masks import read_roboflow_masks
from wsseg.data.masks.drawings import EncodedPixels, Outlines
from wsseg.data.masks.files import MaskFile
from wsseg.data.names import FileIndex, split_of
from wsseg.data.records import Box
from wsseg.data.source import Layout, Source
from wsseg.data.splits import Entry
from wsseg.data.tables.columns import flag, split_in
from wsseg.data.tables.tags import NoTags, Table, split_tags

_Labels = Mapping[str, int]  # the class of each tag that has one


def read_own_table(source: Source) -> Layout | None:
    paths = [given_path("table", name, source.root) for name in texts(source.settings.table)]
    paths = paths or [source.root / name for name in texts(source.at_root("tags.csv", "tags.tsv"))]
    return _layout(source, [Table(source, path) for path in paths], {}) if paths else None


def read_imagefolder(source: Source) -> Layout | None:
    names = source.named("metadata.jsonl", "metadata.csv", "metadata.parquet")
    # Many folders have a metadata.csv. Only one with this column is Hugging Face's.
    if not any(name.endswith(".parquet") or b"file_name" in source.read(name).lower() for name in names):
        return None
    try:
        tables = [Table(source, source.root / name, dirname(name)) for name in names]
    except NoTags:  # It holds captions, say, and the folders' names are the tags.
        return None
    listed = enumerate(source.listed.names if source.listed else ())  # Its numbers count them from 0.
    numbered = {str(number): name for number, name in listed}
    layout = _layout(source, tables, {} if any(map(source.is_listed, numbered)) else numbered)
    if all(name.isdecimal() for name in layout.classes.names):
        source.faults.warnings.append("The classes are numbers. Name them in classes.txt, from 0 on.")
    return layout


def read_roboflow(source: Source) -> Layout | None:
    """Each split has a `_classes.csv`: of its images' tags, or of the values in its masks."""
    names = source.named("_classes.csv")
    if any(re.search(rb"(?i)pixel[ _-]?value", source.read(name)) for name in names):
        return read_roboflow_masks(source, names)
    tables = [Table(source, source.root / name, dirname(name)) for name in names]
    return _layout(source, tables, {"unlabeled": ""}) if tables else None


def _layout(source: Source, tables: list[Table], renamed: Mapping[str, str]) -> Layout:
    """`renamed` replaces the tags with some keys."""
    path, roles, entries = tables[0].path, tables[0].roles, defaultdict[str, Entry](Entry)
    names = {tag: renamed.get(class_key(tag), tag) for table in tables for tag in table.names}
    classes = source.classes(names.values(), path)
    labels = {tag: label for tag, name in names.items() if (label := classes.index(name)) is not None}
    for table in tables:
        table.name_unknown_tags(classes, {tag for tag in table.names if not classes.knows(names[tag])})
        # Of several tables, each may be named for its split.
        split = first_found(map(split_of, words_of(table.path.stem))) if len(tables) > 1 else ""
        _add_rows(table, entries, labels, len(classes.names), split or "")
    if set(map(class_key, classes.names)) == {"0", "1"} and not source.listed:
        source.faults.warnings.append(
            f"{path.name}: the tags 0 and 1 are read as two classes. If 0 means none, put the class's "
            f"name at the head of that column, or give data.negative_tags=[{classes.names[0]}]."
        )
    columns = [repr(column) for column in (*roles.tags, roles.runs) if column]
    how = f"the column {some_of(columns)}" if columns else "a column of 0 and 1 for each class"
    if roles.runs:
        # Such a table lists only what has a mask. Another folder holds the images that are to be predicted.
        how += "; an image with no row, beside listed ones, has no tag"
        beside = set(map(dirname, entries))
        for name in source.images:
            if dirname(name) in beside:
                entries[name].mask = entries[name].mask or EncodedPixels(source.root / name)
    _account_for_mask_files(source, entries)
    tags = f"{some_of([source.shown(source.take(table.path)) for table in tables])}, {how}"
    cure = ": add rows, which may have no tags" if columns else ", or one that is not filled in: write 0s"
    return Layout(classes, dict(entries), tags, f"They have no row in {path.name}{cure}", has_table=True)


def _add_rows(table: Table, entries: dict[str, Entry], labels: _Labels, count: int, usual_split: str) -> None:
    """`count` is that of the classes. A new name in `entries` makes its entry."""
    source, roles = table.source, table.roles
    mask_files = FileIndex(source.root, map(source.shown, source.masks.values() if roles.mask else ()))
    for image, row in table.filled_rows():
        entry, own = entries[image], [labels[tag] for tag in table.tags(row) if tag in labels]
        entry.tags.update(own)
        entry.group = entry.group or class_key(row.cell(roles.group))
        column = max(roles.splits, key=lambda one: flag(row.cell(one)) == 1, default="")
        if (split := split_in(column, row.cell(column))) is None:
            table.fault(row, f": the split is {row.cell(column)[:40]!r}, not train, val or test.")
        entry.splits |= {split or usual_split} - {""}
        if own and roles.runs:
            objects = (*getattr(entry.mask, "objects", ()), (own[0] + 1, row.cell(roles.runs)))
            entry.mask = EncodedPixels(
                source.root / image, objects, is_relative=source.settings.relative_runs
            )
        if written := row.cell(roles.mask).replace("\\", "/"):
            path = source.root / table.folder / written
            if not path.is_file() and len(found := mask_files.find(written)) == 1:
                path = source.root / found[0]
            entry.add_mask(MaskFile(path, count, is_binary=source.settings.binary_masks))
        if "bbox" in row.cell(roles.objects):
            with source.faults.collecting(), parsing(f"{table.path.name}, row {row.number}"):
                entry.boxes = _boxes(row.cell(roles.objects), labels)


def _account_for_mask_files(source: Source, entries: Mapping[str, Entry]) -> None:
    """The files that a `mask` column names are no images. It names none where there is nothing to draw."""
    files = [entry.mask for entry in entries.values() if isinstance(entry.mask, MaskFile)]
    if named := {part.path for file in files for part in (file, *file.parts)}:
        source.masks = {name: path for name, path in source.masks.items() if path not in named}
        source.images = [name for name in source.images if name in entries or source.root / name not in named]
        for name, entry in entries.items():
            entry.mask = entry.mask or (None if entry.tags else Outlines(source.root / name))


def _boxes(cell: str, labels: _Labels) -> tuple[Box, ...]:
    """From a cell of Hugging Face's `objects`."""
    objects = json.loads(cell)
    sized = objects["bbox"] if isinstance(objects, dict) else [item["bbox"] for item in objects]
    if len(tags := split_tags(cell)) != len(sized):
        raise ValueError("each object needs a category and a bbox")
    return tuple(
        Box(labels[tag], *box_edges(bbox)) for tag, bbox in zip(tags, sized, strict=True) if tag in labels
    )
