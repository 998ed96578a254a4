"""`data.train_masks`, `data.train_boxes` and `data.train_points`: labels to learn from, beside the tags."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from posixpath import splitext
from typing import Any

from wsseg.config.data import LABEL_KEYS, DataSettings
from wsseg.data.classes import ClassList
from wsseg.data.dataset import PhotoSet
from wsseg.data.faults import LISTED, Faults, some_of
from wsseg.data.files import find_copies, given_path, texts
from wsseg.data.formats.annotation import Annotation
from wsseg.data.formats.exports import read_export
from wsseg.data.formats.pairing import join_parts, owner_of
from wsseg.data.images import IMAGE_SUFFIXES
from wsseg.data.labels_folder import MARKER, SPLIT, LabelsFolder, read_labels_folder
from wsseg.data.mask_files import MaskFile, with_white_unless_numbered
from wsseg.data.masks import require_fit
from wsseg.data.names import FileIndex, only_one
from wsseg.data.records import FileRecord, LabelSource, MaskSource, Record, Split

_Records = Mapping[str, Record]


@dataclass
class _Matched(Faults):
    """All the labels, by their images' names."""

    sources: dict[str, LabelSource] = field(default_factory=dict)
    folder: LabelsFolder = field(default_factory=lambda: LabelsFolder({}, {}, {}, {}, set()))


class UserLabels:
    """The labels that the `data.train_` keys name. Their faults are errors of the training split alone."""

    def __init__(self, settings: DataSettings, may_be_gone: bool) -> None:
        """`may_be_gone`: a trained model is scored, which needs none of its labels."""
        self._root, self._has_background = settings.root, settings.background is not False
        self._given: list[tuple[str, str]] = []
        self._matched: _Matched | None = None
        self._unused: set[str] = set()
        self.paths: list[Path] = []  # those that exist
        for key in LABEL_KEYS:
            for given in texts(getattr(settings, key)):
                try:
                    self.paths.append(given_path(key, given, self._root))
                except FileNotFoundError:
                    if may_be_gone:
                        continue
                self._given.append((key, given))

    def split_file(self) -> Path | None:
        """The split that a folder of `wsseg-label` keeps."""
        return next(
            (path / SPLIT for path in self.paths if (path / MARKER).exists() and (path / SPLIT).exists()),
            None,
        )

    def wishes(self, records: _Records, classes: Sequence[str]) -> list[dict[str, str]]:
        """The sides that the labels need: val for the masks that are kept for scoring, then train."""
        if not self._given:
            return []
        matched = self._match(records, classes)
        drawn = [
            name
            for name, source in matched.sources.items()
            if name in records and _is_drawn(source, records[name])
        ]
        if len(drawn) == len(records):  # There would be no score, so the held-out images' labels go unused.
            self._unused, drawn = set(drawn), []
        return [dict.fromkeys(matched.folder.scoring, "val"), dict.fromkeys(drawn, "train")]

    def add_to(self, photo_set: PhotoSet) -> None:
        """Have its splits carry the labels, the corrected tags and the masks that are kept for scoring."""
        if not self._given:
            return
        read_split = cache(photo_set.read_split)

        @cache
        def labelled() -> dict[str, Split]:
            splits = {}
            for name in photo_set.split_names:
                with contextlib.suppress(
                    ValueError, OSError
                ):  # It is raised again if the split is asked for.
                    splits[name] = read_split(name)
            return self._labelled(splits, photo_set.classes)

        photo_set.read_split = lambda name: labelled().get(name) or read_split(name)

    def _labelled(self, splits: Mapping[str, Split], classes: Sequence[str]) -> dict[str, Split]:
        # Where names repeat between splits, a label to train on is the training image's.
        records = {record.name: record for split in [*splits.values()][::-1] for record in split.records}
        matched = self._match(records, classes)
        folder = matched.folder
        result = {
            name: Split(list(split.errors), list(split.warnings), list(split.records))
            for name, split in splits.items()
        }
        train, val = result.get("train", Split()), result.get("val", Split())
        train.errors += matched.errors
        train.warnings += matched.warnings

        moving = folder.scoring.keys() - {record.name for record in val.records}
        val.records += [record for record in train.records if record.name in moving]
        train.records = [record for record in train.records if record.name not in moving]
        held_out = {
            record.name: name
            for name, split in result.items()
            if split is not train
            for record in split.records
        }
        train.records += _joined(
            folder, [record for name, record in records.items() if name in held_out], train
        )

        trained = {record.name for record in train.records}
        if refused := [
            f"{name} ({held_out[name]})"
            for name, source in matched.sources.items()
            if name in held_out.keys() - trained - self._unused and _is_drawn(source, records[name])
        ]:
            train.errors.append(
                "Labels to learn from name images that are held out for scoring: "
                f"{some_of(refused, LISTED)}. "
                "Take those labels out, or mark their images train in a `split` column."
            )
        if self._unused & held_out.keys():
            train.warnings.append(
                "Every image has labels to learn from. Those of the held-out images are not used."
            )
        for split in result.values():
            split.records = list(map(folder.corrected, split.records))
        train.records = [
            replace(record, label_source=source) if (source := matched.sources.get(record.name)) else record
            for record in train.records
        ]
        val.records = [
            record.with_mask(mask) if (mask := folder.scoring.get(record.name)) else record
            for record in val.records
        ]
        return result

    def _match(self, records: _Records, classes: Sequence[str]) -> _Matched:
        if self._matched:
            return self._matched
        self._matched = matched = _Matched()
        known = ClassList(classes, "the data's classes")
        images = FileIndex(Path(self._root or "the data"), records)
        for key, given in self._given:
            with matched.collecting():
                path = given_path(key, given, self._root)
                if (path / MARKER).is_file():
                    _add_folder(matched, read_labels_folder(path, known, self._has_background), records, path)
                    continue
                kind, before = key.removeprefix("train_"), len(matched.errors)
                found = _by_image(read_export(path, kind, known, matched), images, key, matched)
                labels = _READERS[kind](found, records, known, matched)
                if not labels and len(matched.errors) == before:
                    others = [
                        other
                        for other in _READERS
                        if any(one.has(other) for each in found.values() for one in each)
                    ]
                    hint = (
                        f"{kind}, but {others[0]}: give it as data.train_{others[0]}" if others else "labels"
                    )
                    raise ValueError(f"data.{key}: {path} holds no {hint}.")
                for name, label in labels.items():
                    matched.sources[name] = replace(matched.sources.get(name, LabelSource()), **label)
        return matched


def _add_folder(matched: _Matched, folder: LabelsFolder, records: _Records, path: Path) -> None:
    for name in ("tags", "masks", "scoring", "joined", "judged"):
        getattr(matched.folder, name).update(getattr(folder, name))
    for name, mask in folder.masks.items():
        matched.sources[name] = replace(matched.sources.get(name, LabelSource()), mask=mask, is_exact=True)
    gone = {*folder.tags, *folder.masks, *folder.scoring} - records.keys() - folder.joined.keys()
    matched.warn(
        f"{path} has labels for images that are not in the data, which are left out: {{}}.", sorted(gone)
    )


def _joined(folder: LabelsFolder, held_out: Sequence[Record], faults: Faults) -> list[Record]:
    """The images that joined, but for copies of held-out ones."""
    names = sorted(folder.joined)
    paths = [
        *map(folder.joined.__getitem__, names),
        *(one.path for one in held_out if isinstance(one, FileRecord)),
    ]
    groups = find_copies(paths) if names else []
    leaks = [
        names[index] for group in groups if group[-1] >= len(names) for index in group if index < len(names)
    ]
    faults.warn("Images that joined are copies of held-out ones, and are left out: {}.", leaks)
    return [FileRecord(name, (), folder.joined[name]) for name in names if name not in leaks]


def _is_drawn(source: LabelSource, record: Record) -> bool:
    """Tools also export the images that nobody drew on."""
    if source.boxes or source.points or source.is_exact:
        return True
    with contextlib.suppress(ValueError, OSError):
        return bool(source.mask and source.mask.draw(record.read_size).any())
    return True


def _by_image(
    annotations: Mapping[str, Annotation], images: FileIndex, key: str, faults: Faults
) -> dict[str, list[Annotation]]:
    """An image may be named in several ways. A label that is lost would go unnoticed, so that is an error."""
    found, reasons = defaultdict(list), []
    for written, annotation in annotations.items():
        stem = splitext(written)[0] if written.lower().endswith(IMAGE_SUFFIXES) else written
        try:
            if annotation.is_typed:
                name = images.find(written)
            elif isinstance(annotation.mask, MaskFile):
                name = owner_of(stem, images)
            else:
                name = only_one(written, images.owners(written) or images.owners(stem))
            if name:
                found[name].append(replace(annotation, written=written))
            elif not annotation.is_blank():
                reasons.append(images.why_missing(written))
        except ValueError as error:
            reasons.append(str(error))
    faults.errors += [f"data.{key}: {reason}" for reason in reasons[:LISTED]]
    if len(reasons) > LISTED:
        faults.errors.append(f"data.{key}: {len(reasons):,} names in all fit no one image.")
    return found


_Found = Mapping[str, list[Annotation]]
_Fields = dict[str, dict[str, Any]]  # for each image, those of its LabelSource


def _masks(found: _Found, records: _Records, classes: ClassList, faults: Faults) -> _Fields:
    masks: dict[str, MaskSource] = {}
    for name, annotations in found.items():
        files = {one.written: one.mask for one in annotations if isinstance(one.mask, MaskFile)}
        drawn = [mask for one in annotations if (mask := one.as_mask())]
        with faults.collecting():
            if files and len(files) == len(drawn):
                masks[name] = join_parts(name, files, classes)
            elif len(drawn) > 1:
                raise ValueError(
                    f"{name} has several masks to train on: "
                    f"{some_of([str(one.path) for one in drawn])}. Keep one."
                )
            elif drawn:
                masks[name] = drawn[0]
    files = {name: mask for name, mask in masks.items() if isinstance(mask, MaskFile)}
    files = with_white_unless_numbered(
        files, {name: records[name].tags for name in files}, may_be_scribbles=True
    )
    if any(mask.white for mask in files.values()):
        faults.warnings.append(
            "The masks of data.train_masks hold no class numbers, so white is read as an image's one tag, "
            "and not as unlabelled."
        )
    has_any = any(one.has("masks") for each in found.values() for one in each)
    is_empty = all(one.is_blank() for each in found.values() for one in each)
    return {
        name: {"mask": mask, "is_exact": False}
        for name, mask in (masks | files).items()
        if has_any or is_empty
    }


def _boxes(found: _Found, records: _Records, _: ClassList, faults: Faults) -> _Fields:
    labels: _Fields = {}
    for name, annotations in _in_pixels(found, records, faults).items():
        boxes = tuple(box for one in annotations for box in one.boxes)
        # A row with only an image's name says that it has no object; a tool lists untouched images too.
        if boxes or any(one.is_typed or (one.is_blank() and not records[name].tags) for one in annotations):
            labels[name] = {"boxes": boxes}
    return labels if any(one.is_typed or one.boxes for each in found.values() for one in each) else {}


def _points(found: _Found, records: _Records, _: ClassList, faults: Faults) -> _Fields:
    points = {
        name: [point for one in each for point in one.points]
        for name, each in _in_pixels(found, records, faults).items()
    }
    return {name: {"points": tuple(own)} for name, own in points.items() if own}


def _in_pixels(found: _Found, records: _Records, faults: Faults) -> _Found:
    """Refuses labels that were drawn on an image of another size, and tables in other units."""
    result, sizes = defaultdict(list), {}
    for name, annotations in found.items():
        with faults.collecting():
            for annotation in annotations:
                if not annotation.is_blank():
                    sizes[name] = size = records[name].read_size()
                    require_fit(annotation.path, annotation.size or size, size)
                    annotation = annotation.scaled(*size) if annotation.in_fractions else annotation
                result[name].append(annotation)
    typed = {name: one for name in sizes for one in result[name] if one.is_typed}
    numbers = [n for one in typed.values() for place in (*one.boxes, *one.points) for n in place[1:5]]
    if not numbers:
        return result
    table, sides = next(iter(typed.values())).path.name, [max(sizes[name]) for name in typed]
    if max(numbers) <= 1 and set(numbers) - {0, 1}:
        faults.errors.append(f"{table}: no coordinate is above 1. Give pixels, not fractions of the image.")
    elif max(numbers) <= 100 and min(sides) >= 200 and len(numbers) >= 8:
        cause = (
            f"{table}: no coordinate is above 100, in images of {min(sides):,} pixels or more, "
            "so they seem to be percentages."
        )
        if any(number % 1 for number in numbers):
            faults.errors.append(f"{cause} Give pixels; if they are pixels, round them.")
        else:
            faults.warnings.append(f"{cause} They are read as pixels.")
    return result


_READERS: dict[str, Callable[[_Found, _Records, ClassList, Faults], _Fields]] = {
    "masks": _masks,
    "boxes": _boxes,
    "points": _points,
}
