"""What a checkpoint remembers of its training images: enough to know them again, and how their tags fell."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from wsseg.data import PhotoSet, Record

CHECKPOINT_KEY = "wsseg_images"


def describe_training_set(records: Sequence[Record], num_classes: int) -> dict[str, Tensor]:
    """A checkpoint's entry: the images' `digests` (N,), and counts of images.

    `tag_pairs` (C, C) counts those with both of two tags, and `labelled` (C,) those with a tag and labels.
    """
    tags = torch.from_numpy(tag_matrix(records, num_classes)).double()
    labelled = tags[torch.tensor([record.has_labels for record in records], dtype=torch.bool)].sum(dim=0)
    return {"digests": _digests(records), "tag_pairs": (tags.T @ tags).long(), "labelled": labelled.long()}


def training_set_in(checkpoint: Mapping[str, Any]) -> dict[str, Tensor] | None:
    """The entry of `describe_training_set`. Format 1 and runs on a plain DataLoader have none."""
    entry, count = checkpoint.get(CHECKPOINT_KEY, {}), len(checkpoint["wsseg"]["classes"])
    shapes = {"tag_pairs": (count, count), "labelled": (count,)}
    whole = isinstance(entry, dict) and all(
        isinstance(entry.get(key), Tensor) for key in ("digests", *shapes)
    )
    if not whole or entry["digests"].ndim != 1 or any(entry[key].shape != shapes[key] for key in shapes):
        return None  # it only serves warnings, so it is no reason to refuse the model
    return dict(entry)


def recognised_training_set(checkpoint: Mapping[str, Any], dataset: PhotoSet) -> dict[str, Tensor] | None:
    """For format 1, which keeps one digest of its whole training split: that split, if `dataset` has it."""
    fingerprint = checkpoint.get("wsseg_run", {}).get("train_fingerprint")
    is_readable = (
        fingerprint and "train" in dataset.split_names and not dataset.split_with_faults("train").errors
    )
    if is_readable and fingerprint == dataset.fingerprint(["train"]):
        return describe_training_set(dataset.split("train"), len(dataset.classes))
    return None


def trained_on(records: Sequence[Record], training_set: Mapping[str, Tensor]) -> NDArray[np.bool_]:
    """(N,): which of `records` are training images, under whatever name."""
    return torch.isin(_digests(records), training_set["digests"]).numpy()


def tag_matrix(records: Sequence[Record], num_classes: int) -> NDArray[np.bool_]:
    """(N, C)."""
    tags = np.zeros((len(records), num_classes), dtype=bool)
    for row, record in zip(tags, records, strict=True):
        row[list(record.tags)] = True
    return tags


def _digests(records: Sequence[Record]) -> Tensor:
    hashes = (hashlib.blake2b(record.photo_digest().encode(), digest_size=8) for record in records)
    return torch.tensor([int.from_bytes(one.digest(), signed=True) for one in hashes], dtype=torch.int64)
