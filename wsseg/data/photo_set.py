"""A data set: its classes, its splits and how its pixels are read."""

import contextlib
import hashlib
import json
import os
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from heapq import nsmallest
from itertools import islice

import numpy as np

from wsseg.data.photos import read_deep_values
from wsseg.data.pixels import PixelFormat, measure_range
from wsseg.data.records import Faults, FileRecord, Record, Split

_JPEG_SUFFIXES = (".jpg", ".jpeg")
_PROBED, _MEASURED = 256, 64


class PhotoSet:
    """Classes and named splits. A split is read when first asked for, so scoring never reads `train`.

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

    def __init__(
        self,
        classes: Sequence[str],
        read_split: Callable[[str], Split],
        split_names: Sequence[str] = ("train", "val"),
        faults: Faults | None = None,
        origin: Mapping[str, str] | None = None,
        name_unread: Callable[[Sequence[Record]], str] | None = None,
    ) -> None:
        self.classes = tuple(classes)
        self.split_names = tuple(split_names)
        self.faults = faults or Faults()
        self.origin = dict(origin or {})
        self.name_unread = name_unread
        self.background = True
        self.tile: int | None = None
        self.add_labels: Callable[[PhotoSet, Split], Split] | None = None
        self.given_pixels = PixelFormat()
        self.measures_range = True
        self._read_split = read_split
        self._as_read: dict[str, Split] = {}
        self._splits: dict[str, Split] = {}

    def split(self, name: str) -> Sequence[Record]:
        """The split's records. Raises if any of them could not be read: none is ever dropped in silence."""
        split = self.split_with_faults(name)
        Faults(self.faults.errors + split.errors).raise_for_errors()
        return split.records

    def split_with_faults(self, name: str) -> Split:
        if name not in self._splits:
            split = self._split_as_read(name)
            # JPEGs have no range to measure, so scoring them still reads no other split.
            needs_format = self.given_pixels != PixelFormat() or _maybe_deep(split.records)
            if needs_format and self.pixels != PixelFormat():
                records = [
                    replace(record, pixels=self.pixels) if isinstance(record, FileRecord) else record
                    for record in split.records
                ]
                split = replace(split, records=records)
            if self.add_labels and name == "train":
                split = self.add_labels(self, split)
            self._splits[name] = split
        return self._splits[name]

    def settled(self) -> "PhotoSet":
        """A copy that can be pickled. It holds the splits that have been read, and can read no other."""
        other = PhotoSet(self.classes, self._splits.__getitem__, list(self._splits), self.faults, self.origin)
        other.background, other.tile, other.pixels = self.background, self.tile, self.pixels
        other._splits = self._splits
        return other

    def _split_as_read(self, name: str) -> Split:
        if name not in self._as_read:
            self._as_read[name] = self._read_split(name)
        return self._as_read[name]

    @cached_property
    def pixels(self) -> PixelFormat:
        """The given format, with its range measured on training images if none is given."""
        if self.given_pixels.range or not self.measures_range:
            return self.given_pixels
        for name in self.split_names:  # A set that is only scored may have no training images.
            with contextlib.suppress(ValueError, OSError):
                if records := self._split_as_read(name).records:
                    images = islice(_deep_images(_maybe_deep(records), self.given_pixels), _MEASURED)
                    return replace(self.given_pixels, range=measure_range(images))
        return self.given_pixels

    def fingerprint(self, splits: Sequence[str] = ("train", "val")) -> str:
        """A digest of the classes, names, tags, photos, labels and scoring masks, wherever they lie."""
        digest = hashlib.sha256(json.dumps(self.classes).encode())
        for name in splits:
            for record in self.split(name):
                mask = "" if name == "train" else record.mask_digest()
                entry = [name, record.name, record.tags, record.photo_digest(), mask]
                labels = record.label_source.digest() if record.label_source else []
                digest.update(json.dumps(entry + labels).encode())
        return digest.hexdigest()[:16]


def _maybe_deep(records: Sequence[Record]) -> list[FileRecord]:
    return [
        record
        for record in records
        if isinstance(record, FileRecord) and not record.name.lower().endswith(_JPEG_SUFFIXES)
    ]


def _deep_images(records: list[FileRecord], pixels: PixelFormat) -> Iterator[np.ndarray]:
    """A sample that adding images hardly changes, and that no folder fills alone."""
    for record in nsmallest(_PROBED, records, key=lambda record: zlib.crc32(os.fsencode(record.name))):
        with contextlib.suppress(ValueError, OSError):  # The check names a bad file.
            if (values := read_deep_values(record.path, pixels)) is not None:
                yield values
