"""From an export's annotations to each image's mask, boxes or points."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from posixpath import splitext
from typing import Any

from wsseg.data.classes import ClassList
from wsseg.data.faults import LISTED, Faults, some_of
from wsseg.data.formats.annotation import Annotation
from wsseg.data.formats.exports import read_export
from wsseg.data.formats.pairing import join_parts, owner_of
from wsseg.data.images import IMAGE_SUFFIXES
from wsseg.data.mask_files import MaskFile, with_white_unless_numbered
from wsseg.data.masks import require_fit
from wsseg.data.names import FileIndex, only_one
from wsseg.data.records import Box, MaskSource, Point, Record

KINDS = ("masks", "boxes", "points")
_Records = Mapping[str, Record]
_Found = Mapping[str, list[Annotation]]  # An export may name one image in several ways.


def read_labels(
    path: Path, kind: str, records: _Records, images: FileIndex, classes: ClassList, faults: Faults
) -> Mapping[str, Any]:
    """The labels of one of `KINDS` in the export at `path`, by their images' names."""
    key, before = f"data.train_{kind}", len(faults.errors)
    found = _by_image(read_export(path, kind, classes, faults), images, key, faults)
    annotations = [annotation for own in found.values() for annotation in own]
    present = [each for each in KINDS if any(annotation.has(each) for annotation in annotations)]
    if present and kind not in present:
        raise ValueError(
            f"{key}: {path} holds no {kind}, but {present[0]}: give it as data.train_{present[0]}."
        )
    if not found and len(faults.errors) == before:
        raise ValueError(f"{key}: {path} holds no labels.")
    if kind == "masks":
        return _masks(found, records, classes, faults)
    found = _in_pixels(found, records, faults)
    return _boxes(found, records) if kind == "boxes" else _points(found)


def _by_image(annotations: Mapping[str, Annotation], images: FileIndex, key: str, faults: Faults) -> _Found:
    """A label that is lost would go unnoticed, so that is an error."""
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
            elif annotation.is_typed or not annotation.is_blank():
                reasons.append(images.why_missing(written))
        except ValueError as error:
            reasons.append(str(error))
    faults.errors += [f"{key}: {reason}" for reason in reasons[:LISTED]]
    if len(reasons) > LISTED:
        faults.errors.append(f"{key}: {len(reasons):,} names in all fit no one image.")
    return found


def _masks(found: _Found, records: _Records, classes: ClassList, faults: Faults) -> dict[str, MaskSource]:
    files, drawings = {}, {}
    for name, annotations in found.items():
        masks = {one.written: mask for one in annotations if (mask := one.as_mask())}
        parts = {written: mask for written, mask in masks.items() if isinstance(mask, MaskFile)}
        with faults.collecting():
            if parts:
                files[name] = join_parts(name, parts, classes)
            elif len(masks) > 1:
                raise ValueError(f"{name} has several masks to train on: {some_of(list(masks))}. Keep one.")
            elif masks:
                [drawings[name]] = masks.values()
    tags = {name: records[name].tags for name in files}
    files = with_white_unless_numbered(files, tags, may_be_scribbles=True)
    if any(mask.white for mask in files.values()):
        faults.warnings.append(
            "The masks of data.train_masks hold no class numbers, so white is read as an image's one tag, "
            "and not as unlabelled."
        )
    return {**drawings, **files}


def _boxes(found: _Found, records: _Records) -> dict[str, tuple[Box, ...]]:
    """No box means no object, unless a tagged image has none: the tool then lists untouched images."""
    boxes = {name: tuple(box for one in own for box in one.boxes) for name, own in found.items()}
    lists_all = any(records[name].tags and not (boxes[name] or found[name][0].is_typed) for name in boxes)
    return {name: own for name, own in boxes.items() if own or not lists_all}


def _points(found: _Found) -> dict[str, tuple[Point, ...]]:
    points = {name: tuple(point for one in own for point in one.points) for name, own in found.items()}
    return {name: own for name, own in points.items() if own}


def _in_pixels(found: _Found, records: _Records, faults: Faults) -> _Found:
    """Refuses labels that were drawn on an image of another size, and tables in other units."""
    result, typed = defaultdict(list), []
    for name, annotations in found.items():
        with faults.collecting():
            for annotation in annotations:
                if not annotation.is_blank():
                    size = records[name].read_size()
                    require_fit(annotation.path, annotation.size or size, size)
                    annotation = annotation.scaled(*size) if annotation.in_fractions else annotation
                    typed += [(annotation, max(size))] if annotation.is_typed else []
                result[name].append(annotation)
    if typed:
        _judge_units([annotation for annotation, _ in typed], min(side for _, side in typed), faults)
    return result


def _judge_units(annotations: list[Annotation], least_side: int, faults: Faults) -> None:
    table = annotations[0].path.name
    numbers = [number for one in annotations for place in (*one.boxes, *one.points) for number in place[1:5]]
    if max(numbers) <= 1 and set(numbers) - {0, 1}:
        faults.errors.append(f"{table}: no coordinate is above 1. Give pixels, not fractions of the image.")
    elif max(numbers) <= 100 and least_side >= 200 and len(numbers) >= 8:
        cause = f"{table} seems to hold percentages: none is above 100, in images of {least_side:,} pixels."
        if any(number % 1 for number in numbers):
            faults.errors.append(f"{cause} Give pixels; if they are pixels, round them.")
        else:
            faults.warnings.append(f"{cause} They are read as pixels.")
