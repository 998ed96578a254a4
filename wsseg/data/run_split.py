"""The split and the class order that a run was trained with."""

from __future__ import annotations

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from wsseg.data.classes import class_key
from wsseg.data.faults import parsing
from wsseg.data.files import parse_json, sample_digest
from wsseg.data.splits import Entry, draw, holds_out

CHECKPOINT_KEY = "wsseg_split"
SIDES = ("train", "val")


def short_hash(text: str) -> int:
    """An int64. A checkpoint that is sent on must not list its images' names."""
    return int.from_bytes(hashlib.blake2b(os.fsencode(text), digest_size=8).digest(), signed=True)


@dataclass(frozen=True)
class RunSplit:
    """What `open_dataset` needs to give a run's own split again, also after images or masks were added.

    Attributes:
        classes: The run's, in order.
        chose_order: Whether that order was wsseg's choice, and not the data's own.
        sides: By the `short_hash` of an image's name. Runs begun in formats 1 and 2 have none.
        digests: The `short_hash` of each training image's `photo_digest`, which finds it under another name.
        fingerprint: Of the training split. Format 1 has nothing else.
    """

    classes: tuple[str, ...]
    chose_order: bool
    sides: Mapping[int, str] | None = None
    digests: frozenset[int] = field(default_factory=frozenset)
    fingerprint: str | None = None

    @classmethod
    def from_checkpoint(cls, checkpoint: Mapping[str, Any]) -> RunSplit | None:
        """None for a model that was trained on a plain DataLoader."""
        with parsing("The checkpoint's record of its split is damaged"):
            classes = tuple(checkpoint["wsseg"]["classes"])
            images = checkpoint.get("wsseg_images") or {}
            digests = frozenset(images["digests"].tolist() if "digests" in images else ())
            if (record := checkpoint.get(CHECKPOINT_KEY)) and not record.get("is_old_run"):
                sides = {name: side for side in SIDES for name in record[side].tolist()}
                return cls(classes, record["chose_order"], sides, digests)
            fingerprint = checkpoint.get("wsseg_run", {}).get("train_fingerprint")
        was_alphabetical = list(classes) == sorted(classes, key=class_key)
        return cls(classes, was_alphabetical, None, digests, fingerprint) if digests or fingerprint else None

    @classmethod
    def read(cls, path: Path) -> RunSplit | None:
        """From a file of `PhotoSet.split_json`, a checkpoint, or a run's folder."""
        if path.suffix != ".json":
            from wsseg.checkpoint import read_checkpoint  # which imports torch

            return cls.from_checkpoint(read_checkpoint(path, lazily=True))
        record = parse_json(path.read_bytes(), path)
        with parsing(f"{path} is not a run's split.json"):
            sides = {short_hash(name): side for side in SIDES for name in record[side]}
            return cls(tuple(map(str, record["classes"])), record["chose_order"], sides)

    def sides_of(self, root: Path, names: Iterable[str]) -> dict[str, str]:
        """For the images that the run knew."""
        sides = {name: (self.sides or {}).get(short_hash(name), "") for name in names}
        known = [name for name in sides if sides[name] or self._trained_on(root / name)]
        return {name: sides[name] or "train" for name in known}

    def _trained_on(self, path: Path) -> bool:
        return bool(self.digests) and path.is_file() and short_hash(sample_digest(path)) in self.digests

    def recover(
        self, root: Path, entries: Mapping[str, Entry], fraction: float, fingerprint: Callable[[list], str]
    ) -> dict[str, set[str]] | None:
        """The splits of a run of format 1 or 2, which recorded none. None if it was trained on other images.

        Those versions drew each open image, or group, by its name alone, and knew fewer ways to give a split
        or a group. Of the splits that they can have made, the run's digests or `fingerprint` pick its own.
        """
        unknown: list[dict] = [{"group": ""}, {}, {"group": "", "splits": set()}, {"splits": set()}]
        views = ({name: replace(entry, **blanks) for name, entry in entries.items()} for blanks in unknown)
        candidates = [_plain_draw(view, fraction) for view in views]
        trains = [{name for name in sides if "train" in sides[name]} for sides in candidates]
        if self.digests:
            trained = {name for name in entries if self._trained_on(root / name)}
            if 2 * len(trained) < len(self.digests):
                return None
            misses = [len(train ^ trained) for train in trains]
        else:
            misses = [fingerprint(sorted(train)) != self.fingerprint for train in trains]
        return candidates[misses.index(min(misses))]


def _plain_draw(entries: Mapping[str, Entry], fraction: float) -> dict[str, set[str]]:
    keys = {name: entry.group or name for name, entry in entries.items()}
    given, strata = defaultdict[str, set](set), defaultdict[str, set](set)
    for name, entry in entries.items():
        given[keys[name]] |= entry.splits
    for name, entry in entries.items():
        if not given[keys[name]]:
            strata[entry.stratum].add(keys[name])
    share = fraction if holds_out(entries) else 0
    val = {key for members in strata.values() for key in _drawn(sorted(members), share)}
    sides = {key: min(given[key], default="val" if key in val else "train") for key in given}
    return {name: entry.splits or {sides[keys[name]]} for name, entry in entries.items()}


def _drawn(keys: Sequence[str], fraction: float) -> list[str]:
    below = [key for key in keys if draw(key) < fraction]
    is_one_sided = fraction and len(below) in (0, len(keys))
    return sorted(keys, key=draw)[: len(keys) > 1] if is_one_sided else below
