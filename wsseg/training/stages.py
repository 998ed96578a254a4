"""The pseudo-labels' scores after each stage: the seeds, and then each refiner. Nothing is trained."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, Trainer
from numpy.typing import NDArray
from torch import Tensor, nn

from wsseg.checkpoint import Checkpoint
from wsseg.config.data import LABEL_KEYS
from wsseg.config.run import TrainerSettings
from wsseg.data import PhotoSet, Record
from wsseg.data.files import given_path, texts
from wsseg.evaluation.scores import Stage
from wsseg.inference.loading import open_checkpoint
from wsseg.method import Step, TrainingSet
from wsseg.method.protocols import as_module
from wsseg.metrics.segmentation import confusion_matrix
from wsseg.progress import progress
from wsseg.training.datamodule import TaggedDataModule
from wsseg.training.module import WeakSegmenter
from wsseg.training.parts import labeller_of
from wsseg.training.run.hardware import choose_hardware
from wsseg.training.run.trainer import build_trainer, training_flags
from wsseg.workers import map_ahead

_ANY_LENGTH = 1000  # No step is taken.
_NO_SEEDS = "There are no stages to score, as a teacher makes all of this run's pseudo-labels."


def stages_of_run(
    checkpoint: Checkpoint,
    images: PhotoSet,
    data: Mapping[str, Any],
    device: torch.device,
    part: Callable[[str], Any],
) -> list[Stage]:
    """Fit the run's seeds and refiners again, and score them on the training images that have true masks.

    Args:
        checkpoint: the run's.
        images: its data, as the settings `data` give it.
        part: gives what the user named as "backbone", "seeds" or "refiners", or None.
    """
    config = checkpoint["wsseg"]["config"]
    if config.get("teacher"):
        raise ValueError(_NO_SEEDS)
    for key in LABEL_KEYS:  # Scoring a model passes over labels that are gone, but the parts need them.
        for path in texts(data.get(key)):
            given_path(key, path, data.get("root"))
    module = _module(checkpoint, checkpoint, part)
    if getattr(module.seeds, "is_static", False) and module.schedule.backbone < module.schedule.end:
        # They were fitted before the backbone learnt. Other seeds, such as CAMs, need the trained network.
        start = config.get("init") and open_checkpoint(config["init"], part("backbone"))
        module = _module(checkpoint, start or None, part)

    devices = [device.index or 0] if device.type == "cuda" else 1
    settings = TrainerSettings.from_dict({"accelerator": device.type, "devices": devices}).as_dict()
    scorer = StageScorer()
    with training_flags():
        trainer = build_trainer(settings | {"max_steps": _ANY_LENGTH}, choose_hardware(settings), [scorer])
        trainer.fit(module, TaggedDataModule(images, seed=config.get("seed", 0), **data))
    return scorer.stages


def _module(checkpoint: Checkpoint, start: Checkpoint | None, part: Callable[[str], Any]) -> WeakSegmenter:
    """With the run's settings and the network of `start`, or else a new one."""
    saved = checkpoint["wsseg"]
    config = saved["config"]
    torch.manual_seed(config.get("seed", 0))
    parts = {key: part(key) for key in ("backbone", "seeds", "refiners")}
    # No mirror image is scored or fitted to, so none need be cached.
    method = config.get("method", {}) | {"extra_losses": None, "mirror_below": 0}
    for key in ("seeds", "refiners"):
        if parts[key] is not None:
            method.pop(key, None)
        elif "_target_" in str(method.get(key)):
            raise ValueError(
                f"The run has {key} of your own, whose code no checkpoint holds. Give {key}= as you gave "
                f"method.{key}= in training."
            )
    module = WeakSegmenter(
        saved["classes"],
        model=config.get("model"),
        method=method,
        inference=saved["inference"],
        crop_size=config.get("data", {}).get("crop_size"),
        init=start,
        cuda_graph=False,
        **parts,
    )
    learnt = checkpoint["state_dict"].items()
    module.load_state_dict(
        {key: value for key, value in learnt if key.startswith(("seeds.", "refiners."))}, strict=False
    )
    return module


class StageScorer(Callback):
    """Scores the stages once a fit has fitted them, and ends it before its first step.

    So the parts see exactly what they see in training.
    """

    def __init__(self) -> None:
        self.stages: list[Stage] = []

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        data: TaggedDataModule = trainer.datamodule  # type: ignore[attr-defined]
        records = data.train_records
        if not module.schedule.teach:
            raise ValueError(_NO_SEEDS)
        if data.loader is None or data.loader.records is not records:
            raise ValueError("Stages cannot be scored with data.tile, as they label only chosen windows.")
        if not any(record.has_mask for record in records):
            raise ValueError("No training image has a mask to score the stages on. Give data.masks=<folder>.")

        def score(training_set: TrainingSet) -> None:
            del module.refiners[-1]
            with trainer.precision_plugin.forward_context():
                self.stages = _score(module, training_set, records)
            trainer.should_stop = True

        # Refiners are fitted in order, so a last one gets the training set when all others are ready.
        module.refiners.append(_LastRefiner(score))


class _LastRefiner(nn.Module):
    def __init__(self, fit: Callable[[TrainingSet], None]) -> None:
        super().__init__()
        self.fit = fit


def _score(module: WeakSegmenter, training_set: TrainingSet, records: Sequence[Record]) -> list[Stage]:
    method, classes = module.method, module.classes
    names = ["seeds", *(name if isinstance(name, str) else name["_target_"] for name in method.refiners)]
    rows = [index for index, record in enumerate(records) if record.has_mask]
    # Training ignores what lies between its two thresholds. A score needs a label on every pixel.
    cutoff = (method.low + method.high) / 2 if training_set.background else -1

    module.eval()
    maps = itertools.chain.from_iterable(
        _maps_by_image(module, step) for step in training_set.steps(torch.tensor(rows))
    )
    confusions = np.zeros((len(names), len(classes) + 1, len(classes) + 1), np.int64)
    truths = map_ahead(lambda row: records[row].read_mask(), rows)
    for row, own, truth in progress(zip(rows, maps, truths, strict=True), "Scoring the stages", len(rows)):
        assert truth is not None
        masks = _masks(own, records[row].tags, cutoff, truth.shape)
        confusions += [confusion_matrix(truth.numpy(), mask, len(classes)) for mask in masks]
    return list(map(Stage, names, confusions))


def _maps_by_image(module: WeakSegmenter, step: Step) -> Iterator[Tensor]:
    """(stages, C, h, w) for each image, without its padding. No part is shown the user's labels."""
    labeller, network = labeller_of(module), module.network
    class_logits, tag_logits = network.tag_head(step.features, step.coarse_valid)
    mask_logits = network.segment(step.levels, step.images).float()
    step = dataclasses.replace(
        step, class_logits=class_logits, tag_logits=tag_logits, mask_logits=mask_logits, known=None
    )
    # As in training, static seeds are made outside mixed precision.
    kind = step.images.device.type
    is_mixed = torch.is_autocast_enabled(kind) and not getattr(labeller.seeds, "is_static", False)
    with torch.autocast(kind, enabled=is_mixed):
        seeds = labeller.seed(step)
    seeded = labeller._replace(seeds=as_module(lambda step: seeds, "seeds"))
    counts = range(len(labeller.refiners) + 1)
    maps = torch.stack(
        [seeded._replace(refiners=labeller.refiners[:count]).maps(step) for count in counts], 1
    )
    for own, [valid] in zip(maps, step.valid, strict=True):
        yield own[:, :, : int(valid[:, 0].sum()), : int(valid[0].sum())]


def _masks(maps: Tensor, tags: Sequence[int], cutoff: float, shape: Sequence[int]) -> NDArray[np.uint8]:
    """Maps (stages, C, h, w) -> masks (stages, H, W) of the likeliest of `tags`, where it passes `cutoff`."""
    if not tags:
        return np.zeros((len(maps), *shape), np.uint8)
    value, winner = F.interpolate(maps[:, list(tags)], tuple(shape), mode="bilinear").max(dim=1)
    values = torch.tensor(tags, dtype=torch.uint8, device=maps.device) + 1
    return (values[winner] * (value > cutoff)).cpu().numpy()
