"""A data set: its classes, its splits and how its pixels are read."""

import hashlib
import json
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from heapq import nsmallest
from pathlib import Path
from typing import Any

import numpy as np

from wsseg.data.faults import Faults, summary, unless_faulty
from wsseg.data.files import first_found, spread, stem_of, walk
from wsseg.data.images import read_bands
from wsseg.data.images.decoders import open_image
from wsseg.data.images.pixels import PixelFormat
from wsseg.data.masks import IGNORED, classes_in
from wsseg.data.records import FileRecord, LabelSource, Record, Split
from wsseg.data.run_split import SIDES, short_hash

_JPEG_SUFFIXES = (".jpg", ".jpeg")
_PROBED, _MEASURED_DEEP, _MEASURED_PLAIN = 256, 64, 8  # images
# To tell that there is no background: the masks with several classes, and the median's unlabelled share.
_LEAST_MASKS, _MOST_UNLABELLED = 3, 1 / 3


@dataclass(eq=False)
class PhotoSet:
    """Classes and named splits. A split is read when first asked for, so scoring need not read `train`.

    `open_dataset` makes one. Its `background` is false where every pixel belongs to a class, and its
    `pixels` is how the records read their files.

    Args:
        classes: The names, in the order of their values in masks.
        read_split: Gives the records and the faults of the split with that name.
        split_names: The splits that a check covers by default.
        faults: Those that belong to no one split.
        origin: Tells the user how the files were understood, such as where the tags came from.
        name_unread: Names the files that these records leave over, in a layout that is read by its lists.

    Example:
        >>> photo_set = open_dataset({"name": "shapes"})
        >>> [photo_set.classes[tag] for tag in photo_set.split("val")[0].tags]
    """

    classes: Sequence[str]
    read_split: Callable[[str], Split]
    split_names: Sequence[str] = ("train", "val")
    faults: Faults = field(default_factory=Faults)
    origin: Mapping[str, str] = field(default_factory=dict)
    name_unread: Callable[[Sequence[Record]], str] | None = None
    chose_order: bool = False  # The order of the classes is wsseg's, and not the data's own.
    is_old_run: bool = False  # It is read as a run of format 1 or 2 read it.
    folders_are_tags: bool = False
    copies: list[list[str]] | None = None  # the names of identical files, if the reader looked for them
    tile: int | None = None
    given_background: bool | None = None
    given_pixels: PixelFormat = PixelFormat()
    measures_pixels: bool = True  # False for a trained model, which has its own format.

    def __post_init__(self) -> None:
        self.classes, self.split_names = tuple(self.classes), tuple(self.split_names)
        self._as_read: dict[str, Split] = {}
        self._splits: dict[str, Split] = {}

    def split(self, name: str) -> Sequence[Record]:
        """The split's records. Raises if any of them could not be read: none is ever dropped in silence."""
        split = self.split_with_faults(name)
        Faults(self.faults.errors + split.errors).raise_for_errors()
        return split.records

    def split_with_faults(self, name: str) -> Split:
        if name not in self._splits:
            split = self._read(name)
            # JPEGs have no range to measure, so scoring them still reads no other split.
            are_jpegs = all(record.name.lower().endswith(_JPEG_SUFFIXES) for record in _files(split.records))
            pixels = self.given_pixels if are_jpegs else self.pixels
            records = [self._finished(record, pixels) for record in split.records]
            self._splits[name] = replace(split, records=records)
        return self._splits[name]

    def as_read(self, name: str) -> Split:
        """The reader's own split. Empty if it cannot be read, as a set that is only scored needs no train."""
        with unless_faulty():
            return self._read(name)
        return Split()

    def _read(self, name: str) -> Split:
        if name not in self._as_read:
            self._as_read[name] = self.read_split(name)
        return self._as_read[name]

    def _finished(self, record: Record, pixels: PixelFormat) -> Record:
        """With what is only known of the whole set."""
        if isinstance(record, FileRecord) and pixels != record.pixels:
            record = replace(record, pixels=pixels)
        if (source := record.label_source) and not self.background:
            source = replace(source, points=tuple(p for p in source.points if p.value), has_background=False)
            has_labels = source.mask or source.points or source.boxes is not None
            record = replace(record, label_source=source if has_labels else None)
        return record

    @cached_property
    def pixels(self) -> PixelFormat:
        """The given format, with what is measured on the training images: the range, if none is given."""
        if not self.measures_pixels:
            return self.given_pixels
        records = first_found(self.as_read(name).records for name in self.split_names) or []
        return self.given_pixels.measured(_sampled_values(_files(records), self.given_pixels))

    @cached_property
    def background(self) -> bool:
        """As given, or else false if every image has a tag, and the masks share it out among the classes.

        A mask with no 0 is not enough: one object may fill its image, and the rest may be left unlabelled.
        """
        if self.given_background is not None:
            return self.given_background
        unlabelled, shared_out = [], 0
        for name in reversed(self.split_names):
            records = self.as_read(name).records
            if len(self.classes) == 1 or not all(record.tags for record in records):
                return True
            for mask in _sampled_masks(records):
                if not mask.all():
                    return True
                unlabelled.append(np.mean(mask == IGNORED))
                shared_out += len(classes_in(mask)) > 1
        return bool(shared_out < _LEAST_MASKS or np.median(unlabelled) > _MOST_UNLABELLED)

    def fingerprint(self, splits: Sequence[str] = ("train", "val")) -> str:
        """A digest of the classes, names, tags, images, labels and scoring masks, wherever they lie."""
        return fingerprint(self.classes, {name: self.split(name) for name in splits})

    def split_record(self) -> dict[str, Any]:
        """For a checkpoint's "wsseg_split", from which `RunSplit.from_checkpoint` gives the split again."""
        import torch

        hashes = {side: list(map(short_hash, names)) for side, names in self._names().items()}
        tensors = {side: torch.tensor(hashes[side], dtype=torch.int64) for side in SIDES}
        return {"chose_order": self.chose_order, "is_old_run": self.is_old_run, **tensors}

    def split_json(self) -> bytes:
        """The classes, and the names in train and val. `data.split_from` reads such a file."""
        record = {"classes": self.classes, "chose_order": self.chose_order, **self._names()}
        return json.dumps(record, indent=1).encode()

    def _names(self) -> dict[str, list[str]]:
        return {side: [record.name for record in self.split_with_faults(side).records] for side in SIDES}

    def settled(self) -> "PhotoSet":
        """A copy that can be pickled. It holds the splits that have been read, and can read no other."""
        other = PhotoSet(self.classes, self._splits.__getitem__, list(self._splits), self.faults, self.origin)
        other.background, other.pixels, other.is_old_run = self.background, self.pixels, self.is_old_run
        other.chose_order, other.tile, other._splits = self.chose_order, self.tile, self._splits
        return other


def fingerprint(classes: Sequence[str], splits: Mapping[str, Iterable[Record]]) -> str:
    digest = hashlib.sha256(json.dumps(classes).encode())
    for name, records in splits.items():
        for record in records:
            facts: list[object] = [name, record.name, record.tags, record.photo_digest()]
            facts.append("" if name == "train" else record.mask_digest())
            if record.label_source or record.undrawn_mask:
                source = record.label_source or LabelSource()
                mask = source.mask or record.undrawn_mask
                facts += [mask and mask.digest(), source.boxes, source.points]
            digest.update(json.dumps(facts).encode())
    return digest.hexdigest()[:16]


def name_unlisted(root: Path, read: Sequence[str], keys: str, records: Sequence[Record]) -> str:
    """The files that are named after none of the records, and whose names start with none of `read`."""
    stems = {stem_of(record.name) for record in records}
    rest = [name for name in walk(root) if not name.startswith(tuple(read)) and stem_of(name) not in stems]
    return f"{summary(rest)} (not in {keys})" if rest else ""


def _files(records: Sequence[Record]) -> list[FileRecord]:
    return [record for record in records if isinstance(record, FileRecord)]


def _sampled_values(records: list[FileRecord], pixels: PixelFormat) -> Iterator[np.ndarray]:
    """Of a sample that adding images hardly changes, and that no folder fills alone. JPEGs come last."""

    def order(record: FileRecord) -> tuple[bool, int]:
        return record.name.lower().endswith(_JPEG_SUFFIXES), zlib.crc32(os.fsencode(record.name))

    room = {True: _MEASURED_DEEP, False: _MEASURED_PLAIN}
    for record in nsmallest(_PROBED, records, key=order):
        with unless_faulty(), open_image(record.path) as decoder:
            room[decoder.header.is_deep] -= 1
            if room[decoder.header.is_deep] >= 0:
                yield read_bands(record.path, pixels, least_size=(64, 64)).with_data()


def _sampled_masks(records: Sequence[Record]) -> Iterator[np.ndarray]:
    """For scoring or for training."""
    for record in spread([one for one in records if one.has_mask or one.has_labels], _PROBED):
        with unless_faulty():
            if mask := getattr(record, "mask", None):  # `read_mask` would import torch.
                yield mask.draw(record.read_size)
            elif record.has_mask:
                yield np.asarray(record.read_mask())
            if record.label_source and record.label_source.mask:
                yield record.label_source.mask.draw(record.read_size)
