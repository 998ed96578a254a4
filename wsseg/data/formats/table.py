"""Layouts whose tags are in tables: our own, Hugging Face's `imagefolder`, and Roboflow's."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from posixpath import dirname, join

from wsseg.data.classes import class_key, words_of
from wsseg.data.faults import parsing, some_of
from wsseg.data.files import first_found, given_path, texts
from wsseg.data.formats.annotation import Annotation
from wsseg.data.formats.masks import read_roboflow_masks
from wsseg.data.formats.source import Layout, Source
from wsseg.data.masks.drawings import EncodedPixels, Outlines
from wsseg.data.masks.files import MaskFile
from wsseg.data.names import FileIndex, split_of
from wsseg.data.records import Boxes
from wsseg.data.splits import Entry
from wsseg.data.tables import heading
from wsseg.data.tables.columns import PLAINLY_UNUSED, split_in
from wsseg.data.tables.tags import Table, split_tags

_Labels = Mapping[str, int | None]


class NoTags(ValueError):
    """A table of images that says nothing about their classes."""


def read_own_table(source: Source) -> Layout | None:
    tables = [given_path("table", name, source.root) for name in texts(source.settings.table)]
    tables = tables or [source.root / name for name in texts(source.at_root("tags.csv", "tags.tsv"))]
    return _read(source, dict.fromkeys(tables, ""), {}) if tables else None


def read_imagefolder(source: Source) -> Layout | None:
    names = source.named("metadata.jsonl", "metadata.csv", "metadata.parquet")
    # Many folders have a metadata.csv. Only one with this column is Hugging Face's.
    if not any(name.endswith(".parquet") or b"file_name" in source.read(name).lower() for name in names):
        return None
    listed = enumerate(source.listed.names if source.listed else ())  # Its numbers count them from 0.
    numbered = {f"{number}{end}": name for number, name in listed for end in ("", ".0")}
    numbered = {} if any(map(source.is_listed, numbered)) else numbered
    try:
        layout = _read(source, {source.root / name: dirname(name) for name in names}, numbered)
    except NoTags:  # It holds captions, say, and the folders' names are the tags.
        return None
    if all(name.isdecimal() for name in layout.classes.names):
        source.faults.warnings.append("The classes are numbers. Name them in classes.txt, from 0 on.")
    return layout


def read_roboflow(source: Source) -> Layout | None:
    """Each split has a `_classes.csv`: of its images' tags, or of the values in its masks."""
    names = source.named("_classes.csv")
    if any(re.search(rb"(?i)pixel[ _-]?value", source.read(name)) for name in names):
        return read_roboflow_masks(source, names)
    folders = {source.root / name: dirname(name) for name in names}
    return _read(source, folders, {"Unlabeled": ""}) if names else None


def _read(source: Source, folders: Mapping[Path, str], renamed: Mapping[str, str]) -> Layout:
    """`folders` has, for each table, the folder that its names start from. `renamed` replaces some tags."""
    tables = [_open(source, path, folder) for path, folder in folders.items()]
    first, entries = tables[0], defaultdict[str, Entry](Entry)
    names = {tag: renamed.get(tag, tag) for table in tables for tag in table.names}
    classes = source.classes(names.values(), first.path)
    labels = {tag: classes.index(name) for tag, name in names.items()}
    for table in tables:
        table.name_unknown_tags(classes, {tag for tag in table.names if not classes.knows(names[tag])})
        # Of several tables, each may be named for its split.
        split = first_found(map(split_of, words_of(table.path.stem))) if len(tables) > 1 else ""
        _add_rows(source, table, folders[table.path], split or "", labels, len(classes.names), entries)
    if set(classes.names) in ({"0", "1"}, {"0.0", "1.0"}) and not source.listed:
        source.faults.warnings.append(
            f"{first.path.name}: the tags 0 and 1 are read as two classes. If 0 means none, put the class's "
            f"name at the head of that column, or give data.negative_tags=[{classes.names[0]}]."
        )
    columns = [repr(column) for column in (*first.roles.tags, first.roles.runs) if column]
    how = f"the column {some_of(columns)}" if columns else "a column of 0 and 1 for each class"
    if first.roles.runs:
        # Such a table lists only what has a mask. Another folder holds the images that are to be predicted.
        how += "; an image with no row, beside listed ones, has no tag"
        beside = set(map(dirname, entries))
        for name in (name for name in source.images if dirname(name) in beside):
            entries[name].mask = entries[name].mask or EncodedPixels(source.root / name)
    _account_for_mask_files(source, entries)
    tags = f"{some_of([source.shown(source.take(path)) for path in folders])}, {how}"
    cure = ": add rows, which may have no tags" if columns else ", or one that is not filled in: write 0s"
    cure = f"They have no row in {first.path.name}{cure}"
    return Layout(classes, dict(entries), tags, cure, has_table=True)


def _open(source: Source, path: Path, folder: str) -> Table:
    start = join(folder, "")
    # An image that only looks like a mask is an image if a row names it exactly.
    lookalikes = {key.removeprefix(start) for key, file in source.masks.items() if file == source.root / key}
    names = [name.removeprefix(start) for name in source.images if name.startswith(start)]
    images = FileIndex(source.root / folder, names, only_exactly=lookalikes)
    table = Table(path, images, source.settings, source.is_listed, source.faults)
    roles = table.roles
    unknown = [repr(column) for column in roles.others if not PLAINLY_UNUSED.fullmatch(heading(column))]
    if not (roles.tags or roles.flags or roles.runs):
        text = f"{path} has neither a `tags` column nor a column of 0 and 1 for each class."
        hint = f" Beside the image it has {some_of(unknown)}: name one with data.columns.tags."
        raise NoTags(text + hint if unknown else text)
    source.faults.warn(
        f"{path.name}: these columns are passed over: {{}}. If one holds tags, the split, or a patient, part "
        "or scene, name it with data.columns.tags, data.columns.split or data.columns.group.",
        unknown,
    )
    source.unused += [f"the column {column!r}" for column in roles.others if repr(column) not in unknown]
    source.unused += [f"{table.skipped:,} rows of missing images (data.missing)"] if table.skipped else []
    if listed := {start + name for name, _ in table.rows if name in lookalikes}:
        source.masks = {name: file for name, file in source.masks.items() if name not in listed}
        source.images = sorted([*source.images, *listed])
        source.faults.warn("These look like masks, but have rows, so are images: {}.", sorted(listed))
    return table


def _add_rows(
    source: Source, table: Table, folder: str, usual_split: str, labels: _Labels, count: int, entries: dict
) -> None:
    """`labels` has the class of each tag, of `count`. A new name in `entries` makes its entry."""
    roles = table.roles
    mask_files = FileIndex(source.root, map(source.shown, source.masks.values() if roles.mask else ()))
    for image, row in table.filled_rows(keep_blank=source.is_old_run):
        entry: Entry = entries[join(folder, image)]
        own = [label for label in map(labels.get, table.tags(row)) if label is not None]
        entry.tags.update(own)
        # pandas makes floats of a column with gaps.
        entry.group = entry.group or class_key(row.cell(roles.group)).removesuffix(".0")
        if (split := split_in(roles.split, row.cell(roles.split))) is None:
            table.fault(row, f": the split is {row.cell(roles.split)[:40]!r}, not train, val or test.")
        entry.splits |= {split or usual_split} - {""}
        if own and roles.runs:
            objects = (*getattr(entry.mask, "objects", ()), (own[0] + 1, row.cell(roles.runs)))
            is_relative = source.settings.relative_runs
            entry.mask = EncodedPixels(source.root / folder / image, objects, is_relative=is_relative)
        if written := row.cell(roles.mask).replace("\\", "/"):
            path = source.root / folder / written
            if not path.is_file() and len(found := mask_files.find(written)) == 1:
                path = source.root / found[0]
            file = MaskFile(path, count, is_binary=source.settings.binary_masks)
            entry.add_mask(file)
        if "bbox" in row.cell(roles.objects):
            where = f"{table.path.name}, row {row.number}: each object needs a bbox [x, y, width, height]"
            with source.faults.collecting(), parsing(where):
                entry.boxes = _boxes(row.cell(roles.objects), labels, table.path)


def _account_for_mask_files(source: Source, entries: Mapping[str, Entry]) -> None:
    """The files that a `mask` column names are no images. It names none where there is nothing to draw."""
    files = [entry.mask for entry in entries.values() if isinstance(entry.mask, MaskFile)]
    if named := {part.path for file in files for part in (file, *file.parts)}:
        source.masks = {name: path for name, path in source.masks.items() if path not in named}
        source.images = [name for name in source.images if name in entries or source.root / name not in named]
        for name, entry in entries.items():
            entry.mask = entry.mask or (None if entry.tags else Outlines(source.root / name))


def _boxes(cell: str, labels: _Labels, path: Path) -> Boxes:
    """From a cell of Hugging Face's `objects`."""
    objects, annotation = json.loads(cell), Annotation(path)
    sized = objects["bbox"] if isinstance(objects, dict) else [item["bbox"] for item in objects]
    for name, (x, y, width, height) in zip(split_tags(cell), sized, strict=True):
        if (label := labels.get(name)) is not None:
            annotation.add_box(label + 1, (x, y, float(x) + float(width), float(y) + float(height)))
    return annotation.boxes()
