"""Starting from a checkpoint, learning from one, and resuming one."""

import hashlib
import os
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor, nn

from wsseg.checkpoint import WEIGHT_PREFIX, network_weights
from wsseg.data import MAX_CLASSES
from wsseg.inference.loading import load_predictor, open_checkpoint
from wsseg.inference.predictor import Predictor
from wsseg.models import Network, build_network

COPIES = ("snapshot.", "average.")  # of the network, in a module's state dict

_ONE_ROW_PER_CLASS = ("tag_head.classifier.", "mask_head.classifier.")
_FREE_OF_THE_WEIGHTS = ("norm", "pooling", "top_percent", "smoothing_steps", "smoothing_area")


def checked_classes(classes: Sequence[str]) -> tuple[str, ...]:
    """Refuses now what would make the run's checkpoints unreadable."""
    names = () if isinstance(classes, str | int) else tuple(classes)
    if not (
        all(isinstance(name, str) for name in names) and 1 <= len(set(names)) == len(names) <= MAX_CLASSES
    ):
        raise ValueError(
            f"classes must list 1 to {MAX_CLASSES} different names, but is {reprlib.repr(classes)}."
        )
    return tuple(map(str, names))


def network_from(
    checkpoint: Mapping[str, Any],
    model: Mapping[str, Any],
    classes: Sequence[str],
    backbone: nn.Module | None,
) -> Network:
    """The checkpoint's network, with the settings of `model` that its weights leave free.

    Classes are matched by name, as tags are, whatever their case. One that is new keeps its fresh rows.
    """
    spec, stored = checkpoint["wsseg"]["network"], network_weights(checkpoint)
    spec = {"subpixel": False} | spec
    for key in ("name", "stride", "head_channels", "subpixel"):
        if key in spec and model[key] != spec[key]:
            raise ValueError(
                f"init= holds a network with model.{key}={spec[key]}, and not {model[key]}. Leave it open."
            )
    network = build_network(spec | {key: model[key] for key in _FREE_OF_THE_WEIGHTS}, len(classes), backbone)
    rows = {name.casefold(): row for row, name in enumerate(checkpoint["wsseg"]["classes"])}
    rows |= {name: row for row, name in enumerate(checkpoint["wsseg"]["classes"])}
    found = [rows.get(name, rows.get(name.casefold())) for name in classes]
    for key, fresh in network.state_dict().items():
        if key.startswith(_ONE_ROW_PER_CLASS):
            pairs = zip(fresh, found, strict=True)
            stored[key] = torch.stack([own if row is None else stored[key][row] for own, row in pairs])
    network.load_state_dict(stored)
    return network


def load_teacher(
    teacher: str | os.PathLike[str] | Predictor | None, classes: Sequence[str]
) -> Predictor | None:
    if isinstance(teacher, str | os.PathLike):
        teacher = load_predictor(open_checkpoint(teacher), "cpu")
    if teacher is not None and teacher.classes != tuple(classes):
        raise ValueError(
            "The teacher must have the data's classes, in the same order. "
            f"It has {list(teacher.classes)}, and the data has {list(classes)}. "
            "To add or drop classes, start from it with init= instead."
        )
    return teacher


def fit_to_module(stored: dict[str, Tensor], own: Mapping[str, Tensor]) -> None:
    """Only the network has to be in a stored state dict: parts that serve training may be left out or added.

    A copy of the network that is missing starts as the network stands.
    """
    for key in own.keys() ^ stored.keys():
        if key.startswith(WEIGHT_PREFIX):
            continue
        if key not in own:
            del stored[key]
        elif key.startswith(COPIES):
            stored[key] = stored.get(WEIGHT_PREFIX + key.partition(".")[2], own[key])
        else:
            stored[key] = own[key]


def swap_folders(checkpoint: dict[str, Any], trainer: Trainer, *, hide: bool) -> None:
    """In each `ModelCheckpoint`'s state, replace its folder by a digest of that path, or put the folder back.

    A checkpoint that is sent on then tells no absolute path, and a resumed run still knows its best files.
    """
    states = checkpoint.get("callbacks", {})
    for saver in trainer.checkpoint_callbacks:
        if isinstance(saver, ModelCheckpoint) and saver.dirpath and saver.state_key in states:
            folder = os.fspath(saver.dirpath)
            digest = hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]
            old, new = (folder, digest) if hide else (digest, folder)
            states[saver.state_key] = _replaced(states[saver.state_key], old, new)


def _replaced(value: Any, old: str, new: str) -> Any:
    if isinstance(value, dict):
        return {_replaced(key, old, new): _replaced(item, old, new) for key, item in value.items()}
    return value.replace(old, new, 1) if isinstance(value, str) else value
