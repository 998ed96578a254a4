"""The Lightning module: classify, make pseudo-labels, and train the mask head, phase by phase."""

import copy
import dataclasses
import functools
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim import Optimizer

from wsseg.config.inference import InferenceSettings
from wsseg.inference.predictor import Predictor
from wsseg.method import Loss, Refiner, Seeds, Step
from wsseg.method.losses import default_losses
from wsseg.method.optimizer import build_optimizer
from wsseg.method.parts import as_module, checked_loss
from wsseg.method.pseudo_labels import Thresholds, default_refiners, default_seeds, make_pseudo_labels
from wsseg.method.schedule import Schedule
from wsseg.method.seeds.ensemble import EnsembleSeeds
from wsseg.method.settings import Method
from wsseg.method.targets import IGNORE
from wsseg.method.teaching import as_winners
from wsseg.models.defaults import PRETRAINED
from wsseg.nn import CPGSwitch
from wsseg.training.batches import Batch, checked_images
from wsseg.training.checkpoints import (
    Checkpoint,
    checked_classes,
    entries_for,
    first_network,
    load_teacher,
    restore_entries,
    saved_arguments,
)
from wsseg.training.datamodule import DataFacts, data_module_of
from wsseg.training.defaults import RECIPES, Recipe, choose_method, default_inference, kind_of
from wsseg.training.feed import Feed
from wsseg.training.figures import Figures, sum_areas
from wsseg.training.gradients import clip_gradients, reaching
from wsseg.training.idle_keys import check_keys
from wsseg.training.labels import known_pixels
from wsseg.training.replay import ReplayedStep, replay_of
from wsseg.training.validation import Predictions, Validation

_ANY_LENGTH = 10**6  # Which phases a run has does not depend on its length.


def _planes(logits: Tensor) -> Tensor:
    """The losses and the switch are fastest on whole planes."""
    return logits.to(torch.float32, memory_format=torch.contiguous_format)


class WeakSegmenter(LightningModule):
    """Learns masks from tags, under any Trainer. Its phases are fractions of the Trainer's length.

    It takes a `TaggedDataModule`, or loaders of `{"image": floats (N, 3, H, W) from 0 to 1, "tags": (N, C)}`.
    Validation logs "val/tag_map", and "val/miou" (0 to 100) if batches have a "mask" (N, H, W) in which k is
    `classes[k - 1]`, 0 is background and 255 is ignored. `wsseg.load` opens its checkpoints.

    Args:
        classes: the names of the C classes.
        backbone: a name such as "resnet50" or "timm/<name>", or an `nn.Module`. The default is DINOv2.
        weights: the backbone's: "pretrained", a file, folder or hub name, or None for random ones.
        seeds: "ensemble", "cam", "cpg", or a part: `seeds(step)` gives maps (N, C, h, w) from 0 to 1.
        refiners: parts, in place of the random walk and colour refinement: `refiner(step, maps)` gives maps.
        extra_losses: parts by name: `loss(step)` is a scalar that is added and logged. Their weights train.
        method: keys of the `method` config to change, such as `{"high": 0.7}`, or the name of a preset.
        model: keys of the `model` config to change, such as `{"head_channels": 128}`.
        inference: test-time settings to change, for validation and for its checkpoints.
        crop_size: the side at which it sees images. The default suits the backbone and the device.
        teacher: a checkpoint, or a model from `wsseg.load`, whose maps are distilled in place of seeds.
        init: a checkpoint whose network it starts from. Classes are matched by name.
        cuda_graph: on a GPU, record each phase's step and replay it, if all parts are safe to replay.

    Example:
        >>> data = wsseg.TaggedDataModule("photos")
        >>> lightning.Trainer(max_steps=1000).fit(wsseg.WeakSegmenter(data.classes, "dinov2_small"), data)
    """

    replay_safe = True

    def __init__(
        self,
        classes: Sequence[str],
        backbone: str | nn.Module | None = None,
        *,
        weights: str | os.PathLike[str] | None = PRETRAINED,
        seeds: str | Seeds | None = None,
        refiners: Sequence[Refiner] | None = None,
        extra_losses: Mapping[str, Loss] | None = None,
        method: str | Mapping[str, Any] | Method | None = None,
        model: Mapping[str, Any] | None = None,
        inference: Mapping[str, Any] | None = None,
        crop_size: int | None = None,
        teacher: str | os.PathLike[str] | Predictor | None = None,
        init: Checkpoint | None = None,
        cuda_graph: bool = True,
    ) -> None:
        super().__init__()
        self.classes = checked_classes(classes)
        self.teacher = load_teacher(teacher, self.classes)
        method_for = functools.partial(choose_method, method, seeds, has_teacher=teacher is not None)
        start = first_network(classes, backbone, weights, model or {}, init, method_for)
        self.network, self.model_config, self.family = start.network, start.model_config, start.family
        self.method = method_for(self.family)
        self.crop_size = crop_size or start.crop_size  # 0 until the device is known
        self.inference, self.cuda_graph = dict(inference or {}), cuda_graph
        self.run_config: dict[str, Any] | None = None  # for checkpoints, in place of the module's own keys
        self.data_facts = DataFacts()

        self.seeds = (
            default_seeds(self.method) if isinstance(seeds, str | None) else as_module(seeds, "seeds")
        )
        refiners = default_refiners(self.method, self.seeds) if refiners is None else refiners
        self.refiners = nn.ModuleList(as_module(refiner, "refiners") for refiner in refiners)
        self.losses = nn.ModuleDict(default_losses(self.method))
        self.extra_losses = nn.ModuleDict()
        for name, loss in (extra_losses or {}).items():
            if name in ("loss", "areas", *self.losses):
                raise ValueError(f"extra_losses cannot have the name {name!r}, which wsseg logs itself.")
            self.extra_losses[name] = as_module(loss, "extra_losses")
        bound = self.method.switch_min_loss
        self.switch = CPGSwitch(self.method.switch_tau, math.inf if bound is None else bound)

        self.schedule = Schedule.plan(self.method, _ANY_LENGTH, has_teacher=teacher is not None)
        shared: list[object] = [self.network.spec]  # which ensemble seeds still adapt
        if self.schedule.backbone == self.schedule.end:
            shared.append(self.network.backbone.requires_grad_(False))
        # A head that learns from its own live output drifts. A copy that changes only between rounds cannot.
        self.snapshot = None
        if self.schedule.snapshots:
            self.snapshot = copy.deepcopy(self.network, {id(each): each for each in shared})
            self.snapshot.requires_grad_(False)
        check_keys(self, method)
        self.figures = Figures(self.classes)
        self._replay: ReplayedStep | None = None
        plain_method = dataclasses.asdict(self.method)
        self.save_hyperparameters(
            {"classes": list(self.classes), "model": self.model_config, "method": plain_method}
        )

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Images (N, 3, H, W) from 0 to 1 -> mask logits (N, C, H / 4, W / 4) and tag logits (N, C)."""
        return self.network(images)

    # One step

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        inputs = self.feed.inputs(batch, batch_idx)
        self._replays = self._replay is not None and self._replay.fits()
        outputs = self._replay(inputs) if self._replay and self._replays else self._step(inputs)
        self.figures.add(outputs)
        if isinstance(self.trainer.strategy, ParallelStrategy) and not self._replays:
            return reaching(outputs["loss"], self.parameters())
        return outputs["loss"]

    @property
    def runs_mask_head(self) -> bool:
        return self.global_step >= self.schedule.masks or len(self.extra_losses) > 0

    def _step(self, inputs: Batch) -> Batch:
        """The losses and the masks' areas. Within a phase, it launches the same kernels every time."""
        tags, areas = inputs["tags"], {}
        crop, images, features = self.feed.look(inputs)
        coarse_valid = crop.valid(features.deep.shape[2])
        class_logits, tag_logits = self.network.tag_head(features.deep, coarse_valid)
        logits: Any = None
        if self.runs_mask_head:
            logits = _planes(self.feed.segment(features, images, self.feed.dropout(inputs)))
        valid = coarse_valid if logits is None else crop.valid(logits.shape[2])
        step = Step(
            images, tags, valid, features.deep, class_logits, logits,
            tag_logits, coarse_valid, features, self.network,
            inputs.get("seeds"), None if logits is None else known_pixels(inputs, crop, logits.shape[2]),
        )  # fmt: skip
        if self.global_step >= self.schedule.masks:
            with torch.no_grad():
                thresholds = Thresholds(self.method.low, self.method.high, self.has_background)
                if "labels" in inputs:
                    taught = as_winners(crop.labels(inputs["labels"], logits.shape[2]))
                    labels = seed_labels = thresholds(step, taught)
                else:
                    labels, seed_labels = make_pseudo_labels(
                        step, thresholds, self.seeds, self.refiners, self.switch, self._snapshot_logits(step)
                    )
                areas["areas"] = sum_areas(logits > 0, seed_labels > IGNORE, tags, valid)
            step = dataclasses.replace(step, pseudo_labels=labels)
        losses = {}
        for name, part in (*self.losses.items(), *self.extra_losses.items()):
            if (loss := part(step)) is not None:
                losses[name] = checked_loss(part, loss)
        return {"loss": torch.stack(list(losses.values())).sum(), **losses, **areas}

    @property
    def has_background(self) -> bool:
        return self.inference.get("background") is not False

    def _snapshot_logits(self, step: Step) -> Tensor | None:
        if self.snapshot is None or self.global_step < self.schedule.switch:
            return None
        if isinstance(self.seeds, EnsembleSeeds) and not self.seeds.switches:
            return None
        tuned = self.global_step >= self.schedule.backbone
        features = self.snapshot.encode(step.images) if tuned else step.levels
        return _planes(self.snapshot.segment(features, step.images))

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if self._replay is not None and self._replays and self._replay.replaces_backward:
            self._replay.hand_over_gradients()
        else:
            super().backward(loss, *args, **kwargs)

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        if isinstance(
            self.trainer.strategy, ParallelStrategy
        ):  # Zero gradients would still decay the weights.
            if not self.runs_mask_head:
                self.network.mask_head.zero_grad()
            if self.global_step < self.schedule.backbone:
                self.network.backbone.zero_grad()
        self.figures.log_if_due(self)

    def configure_gradient_clipping(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: Any = None,
    ) -> None:
        clip_gradients(self.trainer, optimizer, gradient_clip_val, gradient_clip_algorithm)

    # A run

    @property
    def recipe(self) -> Recipe:
        return RECIPES[kind_of(self.family, self.method.seeds), self.device.type == "cuda"]

    def setup(self, stage: str) -> None:
        for network in (self.network, self.snapshot, getattr(self.teacher, "network", None)):
            if network is not None:
                network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        data = data_module_of(self.trainer)
        if data is not None and data.classes != self.classes:
            raise ValueError(f"The module has the classes {self.classes}, but the data has {data.classes}.")
        self.crop_size = self.crop_size or (data and data.settings.get("crop_size")) or self.recipe.crop_size
        if data is not None and self.inference.get("background") is None:
            self.inference["background"] = data.background
        if data is not None and data.tile and self.inference.get("tile") is None:
            self.inference["tile"] = data.tile

    def configure_optimizers(self) -> OptimizerLRScheduler:
        length = self.trainer.estimated_stepping_batches
        if not 0 <= length < math.inf:
            raise ValueError("The method's phases are fractions of the run. Give the Trainer max_steps.")
        self.schedule = Schedule.plan(self.method, int(length), has_teacher=self.teacher is not None)
        ours = set(self.network.parameters())
        others = [each for each in self.parameters() if each.requires_grad and each not in ours]
        optimizer, scheduler = build_optimizer(self.network, others, self.method, self.schedule, self.device)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def on_train_start(self) -> None:
        data = data_module_of(self.trainer)
        self.data_facts = DataFacts() if data is None else data.facts()
        self.network.train()
        self.feed = Feed(self, data)
        self.feed.enter(self.global_step)
        self._replay = replay_of(self._step, self)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self.feed.enter(self.global_step)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self.global_step == self.trainer.max_steps:
            self.trainer.should_stop = True  # Lightning then logs and validates, also in mid-epoch.

    def on_train_end(self) -> None:
        self._replay = None
        del self.feed  # and with it the caches

    # Validation and prediction

    def predictor(self) -> Predictor:
        """The network as it stands, as `wsseg.load` would give it."""
        crop_size = self.crop_size or self.recipe.crop_size
        settings = InferenceSettings.from_dict(
            default_inference(self.family, crop_size, dataclasses.asdict(self.method))
        )
        return Predictor(self.network, self.classes, settings.updated(self.inference))

    def on_validation_epoch_start(self) -> None:
        self._validation = Validation(self.predictor(), self.trainer)

    def validation_step(self, batch: Mapping[str, Any], batch_idx: int, dataloader_idx: int = 0) -> None:
        self._validation.add(batch)

    def on_validation_epoch_end(self) -> None:
        self.log_dict(self._validation.scores(), prog_bar=True, sync_dist=True, reduce_fx="max")
        del self._validation

    def predict_step(self, batch: Mapping[str, Any], batch_idx: int, dataloader_idx: int = 0) -> Predictions:
        """A list with one prediction for each image of the batch, as `wsseg.load(...).predict` gives."""
        return Predictions(self.predictor().predict_many(checked_images(batch)))

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(entries_for(self))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        restore_entries(self, checkpoint)

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:  # type: ignore[override]
        """Open any checkpoint of wsseg, with no download. Only a custom `backbone=` must be given again."""
        saved = saved_arguments(checkpoint_path, kwargs.get("backbone"))
        return super().load_from_checkpoint(
            checkpoint_path, *args, **{**saved, "weights_only": True, **kwargs}
        )
