"""The images that the page can show."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath
from typing import Literal

from wsseg.data import FileRecord, PhotoSet, PixelFormat, Record, find_photos
from wsseg.data.labels_folder import JOINED

Kind = Literal["train", "scoring", "joined"]


@dataclass(frozen=True, eq=False)
class Item:
    """A training image, a val image whose mask would score, or an image from a folder with no tags.

    Attributes:
        source: A joined image's file.
    """

    kind: Kind
    record: Record
    source: Path | None = None

    @property
    def name(self) -> str:
        return self.record.name

    @property
    def key(self) -> str:
        """Splits may repeat a name."""
        return f"{self.kind}:{self.name}"

    @cached_property
    def id(self) -> str:
        """All that a request says of an image, so that none can name a file. Ids sort at random."""
        return hashlib.blake2b(os.fsencode(self.key), digest_size=8).hexdigest()


def list_items(images: PhotoSet, labels: Path, untagged: Path | None, pixels: PixelFormat) -> list[Item]:
    """The images of a set, those that joined it in `labels`, and those of `untagged`, in a random order."""
    items = [Item("train", record) for record in images.split("train")]
    items += [Item("scoring", record) for record in images.split("val")]
    # A mask is named after its image, and must lie within the labels.
    items = [item for item in items if not (PurePath(item.name).anchor or ".." in PurePath(item.name).parts)]
    files = dict(_named(labels / JOINED, JOINED)) if (labels / JOINED).is_dir() else {}
    if untagged:
        known = {item.record.photo_digest() for item in items}
        for name, path in _named(untagged, f"{JOINED}/{untagged.resolve().name}"):
            if path.resolve().is_relative_to(labels.resolve()):
                continue
            digest = FileRecord(name, (), path).photo_digest()
            if name in files and FileRecord(name, (), files[name]).photo_digest() != digest:
                name = f"{JOINED}/{digest[:8]}{name.removeprefix(JOINED)}"  # another image has joined so
            if digest not in known:
                files.setdefault(name, path)
            known.add(digest)
    items += [Item("joined", FileRecord(name, (), path, pixels=pixels), path) for name, path in files.items()]
    return sorted(items, key=lambda item: item.id)


def _named(folder: Path, prefix: str) -> Iterable[tuple[str, Path]]:
    return ((f"{prefix}/{path.relative_to(folder).as_posix()}", path) for path in find_photos(folder))
