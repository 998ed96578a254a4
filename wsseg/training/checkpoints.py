"""The module and checkpoints: what it adds to them, and starting, resuming or learning from one."""

from __future__ import annotations

import dataclasses
import os
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from wsseg.data.limits import MAX_CLASSES
from wsseg.evaluation.training_set import CHECKPOINT_KEY
from wsseg.inference.loading import WEIGHT_PREFIX, describe, load_predictor, read_checkpoint
from wsseg.inference.predictor import Predictor
from wsseg.method.settings import Method
from wsseg.models import Network, build_network, create_network
from wsseg.models.architectures import MIDDLE
from wsseg.models.defaults import backbone_family, default_model_config
from wsseg.training.datamodule import DataFacts
from wsseg.training.defaults import FOR_SMALL_THINGS, default_model

if TYPE_CHECKING:
    from wsseg.training.module import WeakSegmenter

Checkpoint = str | os.PathLike[str] | Mapping[str, Any]

_ONE_ROW_PER_CLASS = ("tag_head.classifier.", "mask_head.classifier.")


class Start(NamedTuple):
    network: Network
    model_config: dict[str, Any]
    family: str
    crop_size: int = 0  # at which it was trained, if it was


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


def first_network(
    classes: Sequence[str],
    backbone: str | nn.Module | None,
    weights: str | os.PathLike[str] | None,
    model: Mapping[str, Any],
    init: Checkpoint | None,
    method_for: Callable[[str], Method],
) -> Start:
    """The network for these arguments of `WeakSegmenter`. `method_for` a family gives the run's method."""
    own = backbone if isinstance(backbone, nn.Module) else None
    model = {key: value for key, value in model.items() if value is not None or key == "weights"}
    backbone = model.get("name") if backbone is None else backbone
    if init is None:
        chosen = default_model(torch.cuda.is_available()) if backbone is None else backbone
        config = {**default_model_config(chosen, weights), **model}
        chosen = config["name"] if own is None else own
        # A user's module keeps the weights that it comes with.
        family = backbone_family(chosen, config["weights"] if own is None else weights)
        wants_layers = method_for(family).seeds == "ensemble" and config.get("layers", ()) is None
        network = create_network(config | {"layers": MIDDLE} if wants_layers else config, len(classes), own)
        return Start(network, config, family)

    checkpoint = init if isinstance(init, Mapping) else read_checkpoint(init, own)
    saved = checkpoint["wsseg"]
    name = saved["network"]["name"]
    if isinstance(backbone, str) and backbone != name:
        raise ValueError(
            f"init= holds a {name}, but the model is {backbone}. Choose {name}, or leave it open."
        )
    network = build_network(saved["network"], len(classes), own)
    _load_by_class_name(network, classes, checkpoint["state_dict"], saved["classes"])
    config = {**saved["config"].get("model", {}), **saved["network"], "compile": model.get("compile", False)}
    family = backbone_family(name, config.get("weights")) if own is None else backbone_family(own)
    return Start(network, config, family, saved["config"].get("data", {}).get("crop_size") or 0)


def load_teacher(
    teacher: str | os.PathLike[str] | Predictor | None, classes: Sequence[str]
) -> Predictor | None:
    if isinstance(teacher, str | os.PathLike):
        teacher = load_predictor(read_checkpoint(teacher), "cpu")
    if teacher is not None and teacher.classes != tuple(classes):
        raise ValueError(
            "The teacher must have the data's classes, in the same order. "
            f"It has {list(teacher.classes)}, and the data has {list(classes)}. "
            "To add or drop classes, start from it with init= instead."
        )
    return teacher


def entries_for(module: WeakSegmenter) -> dict[str, Any]:
    """All that prediction and scoring need besides the weights, as plain values."""
    facts = module.data_facts
    config = module.run_config or {
        "data": {**facts.settings, "crop_size": module.crop_size},
        "model": module.model_config,
        "method": dataclasses.asdict(module.method),
    }
    settings = module.predictor().settings
    description = describe(
        module.network, module.classes, settings, config, pixels=facts.pixels, image_side=facts.image_side
    )
    return {"wsseg": description} | ({} if facts.images is None else {CHECKPOINT_KEY: facts.images})


def restore_entries(module: WeakSegmenter, checkpoint: dict[str, Any]) -> None:
    """Only the network has to be in `checkpoint`: parts that serve training may be left out or added."""
    saved, stored = checkpoint["wsseg"], checkpoint["state_dict"]
    if tuple(saved["classes"]) != module.classes:
        raise ValueError(
            f"The checkpoint has the classes {saved['classes']}, but the module has {list(module.classes)}. "
            "To add or drop classes, start from it with init= instead."
        )
    module.data_facts = DataFacts(
        saved["config"].get("data", {}),
        saved.get("pixels"),
        saved.get("image_side"),
        checkpoint.get(CHECKPOINT_KEY),
    )
    if module.method.seeds == "ensemble":  # What they measured: a run in its last phase fits no seeds.
        module.network.spec["smoothing_steps"] = saved["network"].get("smoothing_steps", 0)
        for key in ("min_region", *FOR_SMALL_THINGS):
            if module.inference.get(key) is None:
                module.inference[key] = saved["inference"].get(key)
    own = module.state_dict()
    for key in own.keys() ^ stored.keys():
        if key.startswith(WEIGHT_PREFIX):
            continue
        if key in own:
            stored[key] = own[key]
        else:
            del stored[key]


def saved_arguments(path: str | os.PathLike[str], backbone: object) -> dict[str, Any]:
    """The arguments of `WeakSegmenter` that make the module of this checkpoint again."""
    checkpoint = read_checkpoint(path, backbone if isinstance(backbone, nn.Module) else None)
    saved = checkpoint["wsseg"]
    return {
        "classes": saved["classes"],
        "init": checkpoint,
        "method": Method.from_config(
            {k: v for k, v in saved["config"]["method"].items() if k not in ("name", "stretch")}
        )
        if "method" in saved["config"]
        else None,
        "inference": saved["inference"],
    }


def _load_by_class_name(
    network: Network, classes: Sequence[str], stored: Mapping[str, Any], stored_classes: Sequence[str]
) -> None:
    """A class that the checkpoint lacks keeps its fresh rows. Names match as tags do, whatever their case."""
    rows = {name.casefold(): row for row, name in enumerate(stored_classes)}
    rows |= {name: row for row, name in enumerate(stored_classes)}
    state = network.state_dict()
    for key, fresh in state.items():
        state[key] = weight = stored[WEIGHT_PREFIX + key]
        if key.startswith(_ONE_ROW_PER_CLASS):
            found = (rows.get(name, rows.get(name.casefold())) for name in classes)
            kept = [own if row is None else weight[row] for own, row in zip(fresh, found, strict=True)]
            state[key] = torch.stack(kept)
    network.load_state_dict(state)
