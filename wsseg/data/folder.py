"""`data=folder`: a user's own images. A layout gives their tags; masks and splits are then added alike."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from posixpath import splitext

from wsseg.config.data import Columns, FolderData
from wsseg.data.dataset import PhotoSet, fingerprint
from wsseg.data.faults import parsing, printable, some_of, summary, unless_faulty
from wsseg.data.files import existing_folder, find_copies, first_found, given_path
from wsseg.data.formats import class_folders, coco, masks, table, yolo
from wsseg.data.labels import UserLabels
from wsseg.data.masks import classes_in
from wsseg.data.masks.files import MaskFile, with_white
from wsseg.data.masks.pairing import join_parts
from wsseg.data.names import ambiguity, splits_by_folder
from wsseg.data.records import FileRecord, Record, Split
from wsseg.data.run_split import RunSplit
from wsseg.data.source import NATURAL_ORDER, Layout, Source
from wsseg.data.splits import assign_splits, holds_out
from wsseg.progress import progress

# By `data.format`. Each gives None for a folder that is not in its layout.
_MARKED: dict[str, Callable[[Source], Layout | None]] = {
    "table": table.read_own_table,
    "imagefolder": table.read_imagefolder,
    "roboflow": table.read_roboflow,
    "cvat": masks.read_cvat,
    "yolo": yolo.read_yolo,
    "coco": coco.read_coco,
}
_UNMARKED = {"folders": class_folders.read_class_folders, "masks": masks.read_masks}
_FORMATS = _MARKED | _UNMARKED | {"names": masks.read_flags_in_names}
_TABLE = r"\.(csv|tsv|jsonl|parquet|xlsx?|ods|numbers)"
# Files that show, where no marker is found, that the folders are no classes; and the way out.
_OTHER_LAYOUTS = {
    rf"tags[^/]*({_TABLE}|\.txt|\.json)": "Save it under that name, or give data.table={name}.",
    r"[^/]+/tags\.csv": "Did you mean data.root={folder}?",
    r"ImageSets/.*|(.*/)?cls/.*\.mat": "Use data=voc.",
    r"annotations/instances_.*\.json": "Use data=coco.",
}
_NOTES = r"(?i)(.*/)?((readme|licen[cs]e|citation)[^/]*|.*\.(md|py|ipynb|sh|cache|msk)|obj\.data|DICOMDIR)"


def open_folder(settings: FolderData, labels: UserLabels, own_run: RunSplit | None) -> PhotoSet:
    """`own_run` is the one whose very split is asked for, and not one that builds on it."""
    root, run = existing_folder(settings.root, "your images and tags.csv"), own_run
    if not run and (earlier := settings.split_from or labels.split_file()):
        run = RunSplit.read(given_path("split_from", str(earlier), None))
    is_old_run = own_run is not None and own_run.sides is None
    source = Source(root, settings, [path for _, path in labels.paths], run, is_old_run)
    layout = _read(source)
    _add_masks(source, layout)
    _name_the_rest(source, layout)

    entries, copies = layout.entries, None
    _add_sides(source, layout)
    if layout.folders_are_tags or not all(entry.splits for entry in entries.values()):
        copies = find_copies({name: f"{root}/{name}" for name in entries})
    if copies and layout.folders_are_tags and not is_old_run:
        copies = class_folders.merge_copies(source, entries, copies)
    records = {
        name: FileRecord(name, tuple(sorted(entry.tags)), root / name, entry.mask, entry.boxes)
        for name, entry in sorted(entries.items())
    }
    is_open = not all(entry.splits for entry in entries.values())
    wishes = labels.wishes(records, layout.classes.names) if is_open else []
    sides, how = _split(source, layout, records, copies or [], wishes, own_run is not None)
    splits = {"train": Split(), "val": Split()}
    for name, record in records.items():
        for side in sorted(sides[name]):
            splits.setdefault(side, Split()).records.append(record)
    split_names = list(splits)
    if "test" in splits and not splits["val"].records:
        source.faults.warnings.append("No image is marked val, so the test images serve as val.")
        splits["val"], split_names = splits["test"], ["train", "val"]

    def read_split(name: str) -> Split:
        if name not in splits:
            raise ValueError(f"{root} has the splits {', '.join(splits)}, not {name!r}.")
        return splits[name]

    order = "in the order of classes.txt" if source.listed else layout.order
    origin = {"Data": str(root), "Tags": layout.tags, "Classes": order, "Splits": how}
    if joined := [name for name, record in records.items() if record.mask_file and record.mask_file.parts]:
        origin["Masks"] = f"several files are joined for {some_of(joined, 3)}"
    if source.unused:
        origin["Unused"] = "; ".join(dict.fromkeys(source.unused))
    source.faults.warnings[:] = dict.fromkeys(source.faults.warnings)  # Each split's table gives the same.
    photo_set = PhotoSet(layout.classes.names, read_split, split_names, source.faults, origin)
    photo_set.chose_order, photo_set.copies = order == NATURAL_ORDER, copies
    photo_set.folders_are_tags = layout.folders_are_tags
    return photo_set


def _read(source: Source) -> Layout:
    root, settings = source.root, source.settings
    readers = _MARKED.values() if settings.format == "auto" else [_FORMATS[settings.format]]
    layout = first_found(read(source) for read in readers)
    if (settings.columns or Columns()) != Columns() and not (layout and layout.has_table):
        raise ValueError(f"data.columns names columns, but {root} has no tags.csv. Give data.table.")
    if layout:
        return layout
    others = f" It has {summary(source.unread)}." if source.unread else ""
    if not source.images:
        raise FileNotFoundError(f"{root} holds no images, such as JPEG, PNG or TIFF files.{others}")
    if settings.format != "auto":
        raise FileNotFoundError(f"{root} is not in the layout of data.format={settings.format}.{others}")
    flagged = list(filter(masks.FLAGS_IN_NAME.search, source.images))
    if flagged and 2 * len(flagged) > len(source.images) - len(source.masks):
        if source.is_old_run and (layout := masks.read_flags_in_names(source)):  # as that run guessed
            return layout
        raise ValueError(f"{flagged[0]} ends in flags. Give data.format=names, or data.format=folders.")
    for pattern, advice in _OTHER_LAYOUTS.items():
        for name in filter(re.compile(pattern, re.IGNORECASE).fullmatch, source.names):
            advice = advice.format(name=name, folder=(root / name).parent)
            raise ValueError(f"{root} has {name} but no tags.csv of its own. {advice} See also data.format.")
    sheet = min(filter(re.compile(f".*{_TABLE}", re.IGNORECASE).fullmatch, source.unread), default=None)
    hint = f" If {sheet} holds the tags, save it as tags.csv, or give data.table={sheet}." if sheet else ""
    if layout := first_found(read(source) for read in _UNMARKED.values()):
        if sheet and layout.folders_are_tags:
            source.faults.warnings.append(f"There is no tags.csv, so the folders' names are the tags.{hint}")
        return layout
    hint = hint or f"{others} A table needs data.table, COCO data.format=coco, and YOLO a data.yaml."
    problem = f"{root} has no tags.csv, and no folder of images for each class.{hint}"
    raise FileNotFoundError("\n  ".join([problem, *map(printable, source.faults.warnings)]))


def _add_masks(source: Source, layout: Layout) -> None:
    """Give the entries their mask files, and the tags that only those tell."""
    entries, count, faults = layout.entries, len(layout.classes.names), source.faults
    legend, white = layout.legend or source.label_map(layout.classes), 1 if count == 1 else None
    shares: dict[str, dict[str, MaskFile]] = defaultdict(dict)  # by image
    strays = []
    for written, path in source.masks.items():
        names = source.owners[written]
        names = [name for name in names if name in entries and entries[name].tags] or names  # of namesakes
        if len(names) > 1:
            faults.errors.append(f"{path}: {ambiguity(splitext(written)[0], names)}")
        elif names and names[0] in entries:
            file = MaskFile(path, count, white, legend, is_binary=source.settings.binary_masks)
            shares[names[0]][written] = file
        else:
            strays.append(source.shown(path))
    cure = "The mask of a/b.jpg is masks/a/b.png, or a/b_mask.png."
    faults.warn_of_files(f"Masks that match no image with tags are left out: {{}}. {cure}", strays)

    files = {name: entry.mask for name, entry in entries.items() if isinstance(entry.mask, MaskFile)}
    for name in sorted(shares.keys() - files.keys()):
        with faults.collecting():
            files[name] = join_parts(name, shares[name], layout.classes)
    for name in progress(list(layout.from_masks), "Reading masks"):
        with unless_faulty():
            if name in files:
                entries[name].tags = set(classes_in(files[name].draw()))
            else:
                del entries[name]
    for name, mask in with_white(files, {name: sorted(entries[name].tags) for name in files}).items():
        entries[name].mask = mask


def _name_the_rest(source: Source, layout: Layout) -> None:
    source.faults.warn_of_files(
        f"Images whose tags are not known are left out: {{}}. {layout.cure}, or name them in data.ignore.",
        [name for name in source.images if name not in layout.entries],
    )
    notes = set(filter(re.compile(_NOTES).fullmatch, source.unread))
    source.pass_over(notes, "not data")
    source.faults.warn_of_files(
        "Files that are not read: {}. Name a table of tags with data.table, masks with data.masks, labels to "
        "learn from with data.train_masks, and the rest with data.ignore.",
        source.unread - notes,
    )
    unmet = sorted(map(repr, source.negatives - source.seen_tags))
    source.faults.warn("data.negative_tags: no image has the tag {}.", unmet)


def _add_sides(source: Source, layout: Layout) -> None:
    """The splits that folders give, and the groups that `data.group_by` does."""
    entries, pattern = layout.entries, source.settings.group_by
    if not layout.folders_are_tags and not any(entry.splits for entry in entries.values()):
        for name, split in splits_by_folder(entries).items():
            entries[name].splits = {split}
    if not layout.has_table and all(entry.splits == {"train"} for entry in entries.values()):
        for entry in entries.values():  # A share of a lone train/ is held out.
            entry.splits = set()
    if pattern:
        with parsing(f"data.group_by={pattern!r}", re.error):
            matches = {name: match for name in entries if (match := re.search(pattern, name))}
            if not matches:
                raise ValueError(f"it matches no image's path, such as {min(entries, default='')!r}")
        for name, match in matches.items():
            entries[name].group = match[min(1, match.re.groups)] or ""


def _split(
    source: Source, layout: Layout, records: Mapping[str, Record], copies: list, wishes: list, is_own: bool
) -> tuple[dict[str, set[str]], str]:
    """Each image's splits, and how they came about, in words. `is_own` asks for the run's very split."""
    entries, run, fraction = layout.entries, source.run, source.settings.val_fraction
    open_names, kept = [name for name, entry in entries.items() if not entry.splits], {}

    def fingerprint_of(train: list[str]) -> str:
        return fingerprint(layout.classes.names, {"train": [records[name] for name in train]})

    if run and run.sides is not None:
        kept = run.sides_of(source.root, open_names)
    elif run and (recovered := run.recover(source.root, entries, fraction, fingerprint_of)):
        if is_own:
            return recovered, "as the run was trained"
        kept = {name: min(sides) for name, sides in recovered.items()}
    # New labels may move an image in a new run, but never in the run's own split.
    wishes = [kept, *wishes] if is_own else [*wishes, kept]
    sides = assign_splits(entries, fraction, source.faults, copies, wishes)
    if not holds_out(entries):
        return sides, "as given"
    unit = "group" if any(entry.group for entry in entries.values()) else "file name"
    how = "as in the earlier run" if kept else f"by {unit} (data.val_fraction)"
    share = sum(sides[name] == {"val"} for name in open_names) / len(open_names)
    return sides, f"{share:.0%} held out as val, {how}"
