"""`data.train_masks`, `data.train_boxes` and `data.train_points`: labels to learn from, beside the tags."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from posixpath import splitext
from statistics import median_high
from typing import Any

from wsseg.config.data import DataSettings
from wsseg.data.classes import ClassList
from wsseg.data.dataset import PhotoSet
from wsseg.data.faults import LISTED, Faults, some_of, unless_faulty
from wsseg.data.files import given_path, texts
from wsseg.data.formats.annotation import Annotation
from wsseg.data.formats.exports import read_export
from wsseg.data.images import IMAGE_SUFFIXES
from wsseg.data.labels_folder import MARKER, SPLIT, LabelsFolder
from wsseg.data.masks import require_fit
from wsseg.data.masks.files import MaskFile, with_white_unless_numbered
from wsseg.data.masks.pairing import join_parts, owners_of_mask
from wsseg.data.names import FileIndex
from wsseg.data.records import LABEL_FIELDS, LabelSource, MaskSource, Record, Split

_LEAST_NUMBERS = 8  # to tell percentages by: two boxes, or four points
_Records = Mapping[str, Record]
_Found = Mapping[str, Mapping[str, Annotation]]  # by image, and by each name that the export has for it


class UserLabels:
    """The labels that the `data.train_` keys name. Their faults are errors of the training split alone.

    Args:
        settings: The data's.
        may_be_gone: Pass over paths that do not exist, as a trained model needs none of its labels.
        has_run: A stored run's data is asked for, whose coordinates stay the pixels that it took them for.
    """

    def __init__(self, settings: DataSettings, may_be_gone: bool, has_run: bool) -> None:
        self._settings, self._faults, self._folder = settings, Faults(), LabelsFolder()
        self.paths: list[tuple[str, Path]] = []  # each with its kind
        self._records: _Records = {}
        self._sources: dict[str, LabelSource] = {}
        self._undrawn: dict[str, MaskSource] = {}
        self._labels_all = False
        self._judges_units = not (settings.in_pixels or has_run)
        for kind in LABEL_FIELDS:
            for given in texts(getattr(settings, f"train_{kind}")):
                with (Faults() if may_be_gone else self._faults).collecting():
                    self.paths.append((kind, given_path(f"train_{kind}", given, settings.root)))

    def split_file(self) -> Path | None:
        """The split that a folder of `wsseg-label` keeps."""
        files = [path / SPLIT for _, path in self.paths if (path / MARKER).exists()]
        return next(filter(Path.exists, files), None)

    def wishes(self, records: _Records, classes: Sequence[str]) -> list[dict[str, str]]:
        """The sides that the labels need: val for the masks that are kept for scoring, then train."""
        self._read(records, classes)
        self._labels_all = self._sources.keys() >= records.keys()  # A score then matters more.
        trained = () if self._labels_all else self._sources
        return [dict.fromkeys(self._folder.scoring, "val"), dict.fromkeys(trained, "train")]

    def add_to(self, photo_set: PhotoSet) -> None:
        """Give its splits the labels, the corrected tags and the masks that are kept for scoring."""
        if not (self.paths or self._faults.errors):
            return
        splits, classes = {name: photo_set.as_read(name) for name in photo_set.split_names}, photo_set.classes
        train = splits.get("train", Split())
        # Where names repeat between splits, a label to train on is the training image's.
        self._read({one.name: one for split in (*splits.values(), train) for one in split.records}, classes)
        train.errors += self._faults.errors
        train.warnings += self._faults.warnings
        self._folder.apply(splits)
        train.records = [
            replace(one, label_source=self._sources.get(one.name), undrawn_mask=self._undrawn.get(one.name))
            if one.name in self._sources or one.name in self._undrawn
            else one
            for one in train.records
        ]
        unused = self._sources.keys() - {record.name for record in train.records}
        sides = {one.name: name for name in splits for one in splits[name].records if one.name in unused}
        held_out = [f"{image} ({side})" for image, side in sides.items()]
        if held_out and self._labels_all:
            train.warnings.append("Every image has labels to learn from. Those of val images are not used.")
        elif held_out:
            train.errors.append(
                f"There are labels for images that are held out for scoring: {some_of(held_out, LISTED)}. "
                "Take those labels out, or mark their images train in a `split` column."
            )

    def _read(self, records: _Records, class_names: Sequence[str]) -> None:
        if self._records or not self.paths:
            return
        self._records, folder, faults = records, self._folder, self._faults
        classes = ClassList(class_names, "the data's classes")
        images = FileIndex(Path(self._settings.root or "the data"), records)
        fields: dict[str, dict[str, Any]] = defaultdict(dict)  # of each image's `LabelSource`
        exported: dict[str, MaskSource] = {}
        for kind, path in self.paths:
            with faults.collecting():
                labels: Mapping[str, object]
                if (path / MARKER).is_file():
                    kind, labels = "masks", folder.read(path, classes, self._settings.background is not False)
                else:
                    found = _match(path, kind, images, classes, faults)
                    if self._judges_units:
                        _judge_units(f"data.train_{kind}", found, records, faults)
                    if kind == "masks":
                        masks = _masks(found, records, classes, faults)
                        labels, exported = masks, exported | masks
                    else:
                        labels = _places(found, records, kind, faults)
                for name, label in labels.items():
                    fields[name][LABEL_FIELDS[kind]] = label
        in_use = {name: mask for name, mask in exported.items() if fields[name]["mask"] is mask}
        self._undrawn = {name: fields[name].pop("mask") for name in self._untouched(in_use)}
        self._sources = {name: LabelSource(**own) for name, own in fields.items() if own}
        gone = {*fields, *folder.tags, *folder.scoring}.difference(records, folder.joined)
        faults.warn("There are labels for images that are not in the data: {}.", sorted(gone))

    def _untouched(self, masks: Mapping[str, MaskSource]) -> list[str]:
        """The images with blank masks, if any of them has a tag: the tool then exported its whole project."""
        blank = []
        for name, mask in masks.items():
            with unless_faulty():
                if not mask.draw(self._records[name].read_size).any():
                    blank.append(name)
        tagged = [name for name in blank if self._folder.corrected(self._records[name]).tags]
        text = "Masks that are all background, on images with tags, count as not drawn yet and are left out"
        self._faults.warn(text + ": {}.", tagged)
        return blank if tagged else []


def _match(path: Path, kind: str, images: FileIndex, classes: ClassList, faults: Faults) -> _Found:
    """An export's annotations. A label that is lost would go unnoticed, so that is an error."""
    key, before, reasons = f"data.train_{kind}", len(faults.errors), []
    found: dict[str, dict[str, Annotation]] = defaultdict(dict)
    for written, annotation in read_export(path, kind, classes, faults).items():
        stem = splitext(written)[0] if written.lower().endswith(IMAGE_SUFFIXES) else written
        if annotation.is_typed:
            names = images.find(written)
        elif isinstance(annotation.mask, MaskFile):
            names = owners_of_mask(stem, images)
        else:
            names = images.owners(written) or images.owners(stem)
        if len(names) == 1:
            found[names[0]][written] = annotation
        elif annotation.is_typed or annotation.kinds():
            reasons.append(f"{key}: {images.why_not(written, names)}")
    faults.errors += reasons[:LISTED]
    if len(reasons) > LISTED:
        faults.errors.append(f"{key}: {len(reasons):,} names in all fit no one image.")
    held = {each for own in found.values() for annotation in own.values() for each in annotation.kinds()}
    if held and kind not in held:
        other = next(each for each in LABEL_FIELDS if each in held)
        raise ValueError(f"{path} holds no {kind}: give it as data.train_{other}.")
    if not found and len(faults.errors) == before:
        raise ValueError(f"{key}: {path} holds no labels.")
    return found


def _masks(found: _Found, records: _Records, classes: ClassList, faults: Faults) -> dict[str, MaskSource]:
    files, drawings = {}, {}
    for name, annotations in found.items():
        masks = {written: mask for written, one in annotations.items() if (mask := one.mask_to_learn())}
        with faults.collecting():
            if parts := {written: mask for written, mask in masks.items() if isinstance(mask, MaskFile)}:
                files[name] = join_parts(name, parts, classes)
            elif len(masks) > 1:
                raise ValueError(f"{name} has several masks to train on: {some_of(list(masks))}. Keep one.")
            elif masks:
                [drawings[name]] = masks.values()
    files = with_white_unless_numbered(files, {name: records[name].tags for name in files}, True)
    if any(mask.white for mask in files.values()):
        faults.warnings.append("data.train_masks hold no class numbers, so white is an image's one tag.")
    return {**drawings, **files}


def _places(found: _Found, records: _Records, kind: str, faults: Faults) -> dict[str, tuple]:
    """Each image's boxes or points, in its pixels."""
    places, is_typed = defaultdict[str, tuple](tuple), False
    for name, annotations in found.items():
        with faults.collecting():
            for annotation in annotations.values():
                if annotation.kinds():
                    size = records[name].read_size()
                    require_fit(annotation.path, annotation.size or size, size)
                    annotation = annotation.in_pixels(*size)
                    is_typed |= annotation.is_typed
                places[name] += annotation.boxes() if kind == "boxes" else tuple(annotation.points)
    # No box means no object, unless a tagged image has none: the tool then lists untouched images.
    lists_all = not is_typed and any(records[name].tags for name in places if not places[name])
    return {name: own for name, own in places.items() if own or (kind == "boxes" and not lists_all)}


def _judge_units(key: str, found: _Found, records: _Records, faults: Faults) -> None:
    """Refuse fractions and percentages, where the format does not say that it holds them."""
    numbers, names = list[float](), []
    for name, annotations in found.items():
        for one in annotations.values():
            if one.kinds() and not one.in_fractions:
                numbers += [number for shape in one.shapes for number in shape.extent or ()]
                numbers += [number for point in one.points for number in point[1:]]
                names.append(name)
    cure = "Give pixels. If they are pixels, give data.in_pixels=true."
    if set(numbers) - {0, 1} and max(numbers) <= 1:
        faults.errors.append(f"{key} seems to hold fractions of the image: no coordinate is above 1. {cure}")
    elif len(numbers) >= _LEAST_NUMBERS and 0 < max(numbers) <= 101:  # A corner plus a size, both rounded up.
        side = median_high(max(records[name].read_size()) for name in names)
        if side >= 200:
            cause = f"no coordinate is above {max(numbers):g}, in images of {side:,} pixels"
            faults.errors.append(f"{key} seems to hold percentages: {cause}. {cure}")
