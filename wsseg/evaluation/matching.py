"""Pair a split's records with what is scored against them: a model's classes, or a folder's files."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from posixpath import splitext

import numpy as np
import torch
from torch import Tensor

from wsseg.data import Box, ClassList, MaskFile, Record, fold, some_of, walk


@dataclass(frozen=True)
class _Renumbered(Record):
    original: Record
    labels: tuple[int, ...]  # the new index of each of the original's classes

    @property
    def has_mask(self) -> bool:
        return self.original.has_mask

    @property
    def mask_file(self) -> MaskFile | None:
        return self.original.mask_file

    @property
    def has_labels(self) -> bool:
        return self.original.has_labels

    def read_photo(self) -> Tensor:
        return self.original.read_photo()

    def read_size(self) -> tuple[int, int]:
        return self.original.read_size()

    def read_mask(self) -> Tensor | None:
        mask = self.original.read_mask()
        if mask is None:
            return None
        values = np.arange(256, dtype=np.uint8)
        values[1 : len(self.labels) + 1] = np.add(self.labels, 1)
        return torch.from_numpy(values[mask.numpy()])

    def read_boxes(self) -> Sequence[Box] | None:
        boxes = self.original.read_boxes()
        return None if boxes is None else [box._replace(label=self.labels[box.label]) for box in boxes]

    def photo_digest(self) -> str:
        return self.original.photo_digest()


def in_model_order(
    records: Sequence[Record],
    data_classes: Sequence[str],
    model_classes: Sequence[str],
    source: str = "the checkpoint's classes",
) -> Sequence[Record]:
    """`records` with their classes numbered as the model's are. Classes are matched by name."""
    if tuple(data_classes) == tuple(model_classes):
        return records
    known = ClassList(model_classes, source)
    labels = []
    for name in data_classes:
        if (label := known.index(name)) is None:
            raise ValueError(f"The model cannot be scored on this data: {known.describe_unknown(name)}")
        labels.append(label)
    order = tuple(labels)
    return [
        _Renumbered(record.name, tuple(sorted(order[tag] for tag in record.tags)), record, order)
        for record in records
    ]


def find_files(
    folder: Path, records: Sequence[Record], suffix: str, optional: bool = False
) -> dict[str, Path]:
    """By record name, its file in `folder` or its masks/: `a/b.jpg` has `a/b.png` or `a/b.jpg.png`.

    The first folders of all the names may be left out, as they are when only one folder was predicted.
    `optional` files may be missing, if all of them are.
    """
    exact = {name: name for name in walk(folder, {suffix})}
    files = {fold(name): name for name in exact} | exact

    def look_up(name: str) -> str | None:
        spellings = (name + suffix, splitext(name)[0] + suffix)
        return next((files[key] for key in (*spellings, *map(fold, spellings)) if key in files), None)

    layouts = [
        [look_up(prefix + record.name.split("/", dropped)[-1]) for record in records]
        for dropped in range(1 + max((record.name.count("/") for record in records), default=0))
        for prefix in ("masks/", "maps/", "")
    ]
    found = max(layouts, key=lambda layout: len(set(layout) - {None}))
    kind = "mask" if suffix == ".png" else "heat map"
    owners: dict[str, str] = {}
    missing = []
    for record, name in zip(records, found, strict=True):
        if name is None:
            missing.append(splitext(record.name)[0] + suffix)
        elif owners.setdefault(name, record.name) != record.name:
            raise ValueError(
                f"{folder / name} could be the {kind} of {owners[name]} or of {record.name}. "
                f"Give each its image's whole name, as in {record.name}{suffix}."
            )
    if missing and (owners or not optional):
        raise FileNotFoundError(
            f"{folder} lacks {len(missing):,} of the {len(records):,} {kind}s: {some_of(missing)}."
        )
    return {owner: folder / name for name, owner in owners.items()}
