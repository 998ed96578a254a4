"""The `labels=` folder. Each change is on the disk, whole, before its call returns."""

import contextlib
import dataclasses
import json
import os
import shutil
import threading
import uuid
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from wsseg.data import IGNORED, read_mask, write_mask
from wsseg.data.labels_folder import JOINED, MARKER, MASKS, SCORING, SPLIT
from wsseg.files import write_atomically
from wsseg.labelling.items import Item
from wsseg.labelling.spans import Mask, paint, to_spans

FORMAT = 1
UNFINISHED = "unfinished"  # masks that can neither train nor score yet

Status = Literal["open", "done", "skipped"]


@dataclasses.dataclass(frozen=True)
class Entry:
    """What the user has done with one image.

    Attributes:
        status: Only a mask that is `done` holds pixels of a draft. Any other holds the user's strokes alone.
        draft: The run whose draft lies under those strokes.
        drawn: The classes in the mask, or None without a mask.
        tags: The tags that the user set, or None.
        digest: Of the image that was labelled.
    """

    status: Status = "open"
    draft: str | None = None
    drawn: list[str] | None = None
    tags: list[str] | None = None
    digest: str | None = dataclasses.field(default=None, compare=False)


class LabelFolder:
    """Masks, corrected tags and joined images, as `data.train_masks` reads them.

    Attributes:
        id: Tells this folder from any other, wherever it is moved.
        runs: The runs that the page compares, oldest first: each one's `path` from here, and its `masks`.
    """

    def __init__(self, path: Path, classes: Sequence[str]) -> None:
        self.path, self.classes = path, list(classes)
        self._lock = threading.RLock()
        self._revisions: Counter[str] = Counter()
        stored = read_marker(path, self.classes)
        self.id: str = stored.get("id") or uuid.uuid4().hex
        self.runs: list[dict[str, Any]] = stored.get("runs", [])
        self._entries = {key: Entry(**entry) for key, entry in stored.get("images", {}).items()}
        for key, entry in self._entries.items():
            if entry.drawn is not None and not self._mask_path(key, entry).exists():  # deleted by hand
                self._entries[key] = Entry(tags=entry.tags, digest=entry.digest)
        self._commit(self._entries)

    def entry(self, item: Item) -> Entry:
        return self._entries.get(item.key, Entry())

    def entries(self) -> dict[str, Entry]:
        """By `Item.key`, the oldest first. It is never changed in place, so any thread may read it."""
        return self._entries

    def require_same(self, items: Sequence[Item]) -> None:
        """Raises if none of the labelled images is among `items`. Another project may use the same names."""
        is_used = any(entry.digest for entry in self._entries.values())
        labelled = (item for item in items if self.entry(item).digest)
        if is_used and not any(item.record.photo_digest() == self.entry(item).digest for item in labelled):
            raise ValueError(f"{self.path} holds the labels of other images. Give another labels=.")

    def revision(self, item: Item) -> int:
        """Rises with each change to the image."""
        return self._revisions[item.key]

    def tags(self, item: Item) -> list[str] | None:
        """With corrections. None for a joined image that has been given none yet."""
        corrected = _corrected_tags(item.key, self.entry(item))
        if corrected is None and item.kind != "joined":
            return [self.classes[tag] for tag in item.record.tags]
        return corrected

    def read_mask(self, item: Item) -> Mask:
        """255 wherever the user has neither drawn nor accepted."""
        size = item.record.read_size()
        # A new image does not wait for the last one to be saved.
        with self._lock if self.entry(item).drawn is not None else contextlib.nullcontext():
            entry = self.entry(item)
            if entry.drawn is None:
                return np.full(size, IGNORED, np.uint8)
            path = self._mask_path(item.key, entry)
            return read_mask(path, len(self.classes), size, white_is_class=False).contiguous().numpy()

    def edit(
        self,
        item: Item,
        spans: Sequence[int] = (),
        status: Status | None = None,
        draft: str | None = None,
        accepted: Sequence[int] | None = None,
    ) -> None:
        """Paint `spans` on the stored mask. Only changed pixels are given, so two tabs' strokes add up.

        Args:
            status: The new one, if it changes.
            draft: The run whose draft the user sees.
            accepted: The spans of that draft, to fill whatever the user has not drawn.
        """
        with self._lock:
            before = self.entry(item)
            if status == "skipped" and before.drawn is None and not spans:  # The image may be unreadable.
                return self._change(item, Entry(status, tags=before.tags))
            mask = self.read_mask(item)
            paint(mask, spans, len(self.classes))
            if accepted is not None:
                under = np.zeros_like(mask)
                paint(under, accepted, len(self.classes))
                np.copyto(mask, under, where=mask == IGNORED)
            values = set(to_spans(mask, skip=-1)[2::3])
            drawn = [name for value, name in enumerate(self.classes, 1) if value in values]
            entry = Entry(status or before.status, draft or before.draft, drawn, before.tags)
            if values == {IGNORED}:
                entry = Entry("skipped" if entry.status == "skipped" else "open", tags=before.tags)
            else:
                write_mask(self._mask_path(item.key, entry), mask)
            self._change(item, entry)
            # The old file goes last, so that a kill leaves the marker with a mask to point to.
            old = self._mask_path(item.key, before)
            if entry.drawn is None or old != self._mask_path(item.key, entry):
                old.unlink(missing_ok=True)

    def set_tags(self, item: Item, tags: Sequence[str] | None) -> None:
        """None takes the correction back."""
        if item.kind == "scoring":
            raise ValueError("The tags of an image that is kept for scoring stay as they are.")
        if unknown := set(tags or ()) - set(self.classes):
            raise ValueError(f"There is no class {min(unknown)!r}.")
        ordered = None if tags is None else [name for name in self.classes if name in tags]
        with self._lock:
            self._change(item, dataclasses.replace(self.entry(item), tags=ordered))

    def add_run(self, path: Path, masks: int | None = None) -> None:
        with self._lock:
            self.runs = [
                *self.runs,
                {"path": Path(os.path.relpath(path, self.path)).as_posix(), "masks": masks},
            ]
            self._commit(self._entries)

    def snapshot(self, target: Path) -> None:
        """Copy what training reads, so that a round is not changed by the labelling that goes on."""
        with self._lock:
            target.mkdir(parents=True)
            for name in (MASKS, SCORING, JOINED):
                if (self.path / name).is_dir():
                    copy = _link_or_copy if name == JOINED else shutil.copyfile
                    shutil.copytree(self.path / name, target / name, copy_function=copy)
            for name in (SPLIT, MARKER):
                shutil.copyfile(self.path / name, target / name)

    def _change(self, item: Item, entry: Entry) -> None:
        is_used = entry.drawn is not None or entry.tags is not None
        if item.source and is_used and not (self.path / item.name).exists():
            write_atomically(self.path / item.name, item.source.read_bytes())
        entry = dataclasses.replace(entry, digest=item.record.photo_digest() if is_used else None)
        entries = self._entries | {item.key: entry}
        self._commit({key: other for key, other in entries.items() if other != Entry()})
        self._revisions[item.key] += 1

    def _commit(self, entries: dict[str, Entry]) -> None:
        tags = {key.partition(":")[2]: _corrected_tags(key, entry) for key, entry in entries.items()}
        marker = {
            "format": FORMAT,
            "classes": self.classes,
            "tags": {name: given for name, given in tags.items() if given is not None},
            "id": self.id,
            "runs": self.runs,
            "images": {key: vars(entry) for key, entry in entries.items()},
        }
        write_atomically(self.path / MARKER, json.dumps(marker, indent=1).encode())
        self._entries = entries

    def _mask_path(self, key: str, entry: Entry) -> Path:
        kind, _, name = key.partition(":")
        if kind == "train" or entry.status == "done":
            return self.path / (SCORING if kind == "scoring" else MASKS) / f"{name}.png"
        return self.path / UNFINISHED / f"{name}.png"


def _corrected_tags(key: str, entry: Entry) -> list[str] | None:
    """A finished mask says what its image shows. Val tags set thresholds, which no scoring mask may steer."""
    return entry.drawn if entry.status == "done" and not key.startswith("scoring:") else entry.tags


def read_marker(folder: Path, classes: Sequence[str]) -> dict[str, Any]:
    """Raises unless the folder is new, empty, or one that wsseg-label wrote for these classes."""
    if not (path := folder / MARKER).exists():
        if folder.is_file() or any(not other.name.startswith(".") for other in folder.glob("*")):
            raise FileExistsError(f"{folder} exists, and wsseg-label did not write it. Give another labels=.")
        return {}
    try:
        stored = json.loads(path.read_bytes())
        known, its_classes = stored["format"] <= FORMAT, stored["classes"]
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(
            f"{path} is damaged ({error}). Each round in {folder / 'rounds'} has a copy."
        ) from None
    if not known:
        raise ValueError(f"{folder} was written by a newer wsseg. Upgrade it.")
    if its_classes != list(classes):
        raise ValueError(f"{folder} holds the labels of a model with other classes. Give another labels=.")
    return stored


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # FAT and some network drives have no links.
        shutil.copyfile(source, target)
