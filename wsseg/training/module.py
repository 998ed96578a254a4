"""The Lightning module: it builds and holds the parts, and lets a Trainer drive `pipeline`."""

import copy
import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from lightning.fabric.plugins.precision.utils import _DtypeContextManager
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim import Optimizer

from wsseg.checkpoint import describe, migrate, without_absolute_paths
from wsseg.config.inference import InferenceSettings
from wsseg.config.method import MethodSettings
from wsseg.config.model import PRETRAINED
from wsseg.config.resolve import Facts, given_weights, model_name, resolve, unread_keys
from wsseg.inference.loading import open_checkpoint
from wsseg.inference.predictor import Predictor
from wsseg.method import Loss, Refiner, Seeds
from wsseg.method.optimizer import build_optimizer, freeze_leading
from wsseg.method.protocols import name_of
from wsseg.method.schedule import Schedule
from wsseg.method.student import update_average
from wsseg.models import Network, create_network
from wsseg.models.spec import backbone_family
from wsseg.nn import CPGSwitch
from wsseg.training import arguments, checkpoints
from wsseg.training.batches import Batch, checked_images, on_canvases
from wsseg.training.datamodule import DataFacts, TaggedDataModule
from wsseg.training.gradients import clip_gradients, reaching
from wsseg.training.graph import ReplayedStep, Watch, replayed
from wsseg.training.loader import BatchShape
from wsseg.training.memory import keep_freed_pages
from wsseg.training.metrics import TrainMetrics
from wsseg.training.outlines import require_sam
from wsseg.training.pipeline import TrainingPipeline
from wsseg.training.preparer import BatchPreparer, sides_for, uses_tokens
from wsseg.training.validation import Predictions, Validation

_ANY_LENGTH = 10**6  # Which phases a run has does not depend on its length.
_COST_OF_TUNING = 8  # times that of a step on cached features


class WeakSegmenter(LightningModule):
    """Learns masks from tags, under any Trainer. Its phases are fractions of the Trainer's length.

    It takes a `TaggedDataModule`, or loaders of `{"image": floats (N, 3, H, W) from 0 to 1, "tags": (N, C)}`.
    Validation logs "val/tag_map" and, from 0 to 100, "val/miou" and "val/foreground_miou" if batches have a
    "mask" (N, H, W) in which k is `classes[k - 1]`, 0 is background and 255 is ignored. `wsseg.load` opens
    its checkpoints.

    Args:
        classes: the names of the C classes.
        backbone: a name such as "resnet50" or "timm/<name>", or an `nn.Module`. The default is DINOv2.
        weights: the backbone's: "pretrained", a file, folder or hub name, or None for random ones.
        seeds: "ensemble", "cam", "cpg", or a part: `seeds(step)` gives maps (N, C, h, w) from 0 to 1.
        refiners: the whole list, of "walk", "colour", "contour", "correction" and parts, for which
            `refiner(step, maps)` gives maps.
        extra_losses: parts by name: `loss(step)` is a scalar that is added and logged. Their weights train.
        method: keys of the `method` config to change, such as `{"high": 0.7}`, or the name of a preset.
        model: keys of the `model` config to change, such as `{"head_channels": 128}`.
        inference: test-time settings to change, for validation and for its checkpoints.
        crop_size: the side at which it sees images. The default suits the backbone and the device.
        teacher: a checkpoint, or a model from `wsseg.load`, whose maps are distilled in place of seeds.
        init: a checkpoint whose network it starts from. Classes are matched by name.
        cuda_graph: on a GPU, record each phase's step and replay it, if all parts are safe to replay.

    Attributes:
        config: the resolved settings. Those that follow the device or the data are final once a fit starts.
        findings: what the parts' `fit` returned.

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
        refiners: Sequence[str | Refiner] | None = None,
        extra_losses: Mapping[str, Loss] | None = None,
        method: str | Mapping[str, Any] | None = None,
        model: Mapping[str, Any] | None = None,
        inference: Mapping[str, Any] | None = None,
        crop_size: int | None = None,
        teacher: str | os.PathLike[str] | Predictor | None = None,
        init: str | os.PathLike[str] | Mapping[str, Any] | None = None,
        cuda_graph: bool = True,
    ) -> None:
        super().__init__()
        self.classes, self.cuda_graph = checkpoints.checked_classes(classes), cuda_graph
        self.teacher = checkpoints.load_teacher(teacher, self.classes)
        own = backbone if isinstance(backbone, nn.Module) else None
        start = open_checkpoint(init, own) if isinstance(init, str | os.PathLike) else init
        self._given: dict[str, Any] = {
            "data": {"crop_size": crop_size},
            "model": arguments.given_model(model, backbone, weights),
            "method": arguments.given_method(method, seeds, refiners, extra_losses),
            "inference": dict(inference or {}),
            "teacher": teacher is not None,
        }
        facts = Facts(torch.cuda.is_available(), init=start["wsseg"] if start else {})
        name, source = model_name(self._given, facts), given_weights(self._given, facts)
        family = backbone_family(name, source) if own is None else backbone_family(own, weights)
        self._facts = dataclasses.replace(facts, family=family)

        model = resolve(self._given, self._facts)["model"]
        if start is None:
            self.network = create_network(model, len(self.classes), own)
        else:
            self.network = checkpoints.network_from(start, model, self.classes, own)
        built = {key: self.network.spec.get(key) for key in ("vit", "layers")}
        smoothing = {"smoothing_steps": self._given["model"].get("smoothing_steps")}  # It follows the labels.
        self._given["model"] = model | built | smoothing
        self._tunable = [each for each in self.network.backbone.parameters() if each.requires_grad]
        self._settle()

        self.seeds = arguments.built(self.method.seeds if seeds is None else seeds, "seeds", self.method)
        refiners = self.method.refiners if refiners is None else refiners  # type: ignore[assignment]
        self.refiners = nn.ModuleList(
            arguments.built(each, "refiners", self.method) for each in refiners or ()
        )
        self.extra_losses = arguments.built_losses(extra_losses or {})
        bound = self.method.switch_min_loss
        self.switch = CPGSwitch(self.method.switch_tau, math.inf if bound is None else bound)
        has_seeds = self.schedule.teach > 0
        stays_frozen = uses_tokens(self.network, self.schedule, self.schedule.teach - 1)
        if has_seeds and getattr(self.seeds, "is_static", False) and not stays_frozen:
            raise ValueError(
                f"{name_of(self.seeds)} needs the features of a frozen transformer, such as "
                "model=dinov2_small with method.freeze_backbone=true. Otherwise choose method.seeds=cam."
            )

        self.run_config: dict[str, Any] | None = None  # for checkpoints, in place of `config`
        self.findings: dict[str, Any] = {}
        self.data_facts, self.metrics = DataFacts(), TrainMetrics(self.classes)
        self._replay: ReplayedStep | None = None

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Images (N, 3, H, W) from 0 to 1 -> mask logits (N, C, H / 4, W / 4) and tag logits (N, C)."""
        return self.network(images)

    # One step

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        with _DtypeContextManager(torch.float32):  # Pseudo-labels need it, also beside 16-bit weights.
            inputs = self._pipeline.preparer.inputs(batch, batch_idx)
            self._replays = self._replay is not None and self._replay.fits()
            outputs = self._replay(inputs) if self._replay and self._replays else self._pipeline(inputs)
        self.metrics.add(outputs)
        if isinstance(self.trainer.strategy, ParallelStrategy) and not self._replays:
            return reaching(outputs["loss"], self.parameters())
        return outputs["loss"]

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if self._replay is not None and self._replays and self._replay.replaces_backward:
            self._replay.hand_over_gradients()
        else:
            super().backward(loss, *args, **kwargs)

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        if isinstance(self.trainer.strategy, ParallelStrategy):  # Zero gradients would still decay weights.
            if not self._pipeline.runs_mask_head:
                self.network.mask_head.zero_grad()
            if self.global_step < self.schedule.backbone:
                self.network.backbone.zero_grad()
        self.metrics.log_if_due(self, self.schedule, self.switch, self.inference.background)

    def configure_gradient_clipping(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: Any = None,
    ) -> None:
        clip_gradients(self.trainer, optimizer, gradient_clip_val, gradient_clip_algorithm)

    def _update_average(self, *_: Any) -> None:
        if self.average is not None and self.global_step >= self.schedule.average:
            update_average(self.average, self.network, self.method.average_rate)

    # Settings

    def _settle(self) -> None:
        """Resolve the settings with what is known by now."""
        self.config = config = resolve(self._given, self._facts)
        self.inference = InferenceSettings.from_dict(config["inference"])
        self.network.spec["smoothing_steps"] = config["model"]["smoothing_steps"]
        if (method := MethodSettings.from_dict(config["method"])) != getattr(self, "method", None):
            self.method, self.schedule = method, Schedule.plan(method, _ANY_LENGTH, self.teacher is not None)
            self._freeze_and_copy()
        logged = {"classes": list(self.classes), "model": config["model"], "method": config["method"]}
        self.save_hyperparameters(without_absolute_paths(logged))

    def _freeze_and_copy(self) -> None:
        """A network that learns from its own live output drifts, so it learns from copies."""
        backbone, schedule = self.network.backbone, self.schedule
        for parameter in self._tunable:
            parameter.requires_grad_(True)
        is_tuned = schedule.backbone < schedule.end
        freeze_leading(backbone, self.method.frozen_share if is_tuned else 1)
        shared = (
            [each for each in backbone.parameters() if not each.requires_grad] if is_tuned else [backbone]
        )

        def copied() -> Network:
            return copy.deepcopy(self.network, {id(each): each for each in shared}).requires_grad_(False)

        self.snapshot = copied() if schedule.snapshots else None
        if self.snapshot is not None and self.method.teach_smoothing_steps is not None:
            self.snapshot.spec["smoothing_steps"] = self.method.teach_smoothing_steps
        self.average = copied() if schedule.average < schedule.end else None

    def setup(self, stage: str) -> None:
        self._facts = dataclasses.replace(self._facts, on_gpu=self.device.type == "cuda")
        if (data := self._data) is not None:
            if data.classes != self.classes:
                raise ValueError(
                    f"The module has the classes {self.classes}, but the data has {data.classes}."
                )
            self._facts = dataclasses.replace(
                self._facts,
                labels=data.label_kinds,
                untagged_share=data.untagged_share,
                background=data.background,
            )
            crop_size = self._given["data"]["crop_size"] or data.crop_size
            self._given["data"] = {"crop_size": crop_size, "batch_size": data.batch_size, "tile": data.tile}
        self._settle()
        for network in (self.network, self.snapshot, self.average, getattr(self.teacher, "network", None)):
            if network is not None:
                network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        if stage == "fit":
            for warning in unread_keys(self.config):
                rank_zero_warn(warning)
            if self.method.outline == "sam" and {"boxes", "points"} & set(self._facts.labels):
                require_sam(self.device)
            self._given = dict(self.config)  # A later validation keeps the settings that it was trained with.

    @property
    def _data(self) -> TaggedDataModule | None:
        data = getattr(self.trainer, "datamodule", None)
        return data if isinstance(data, TaggedDataModule) else None

    # A run

    def configure_optimizers(self) -> OptimizerLRScheduler:
        if self._data is not None:  # Here the weights are restored, and the epoch's length is not yet needed.
            _, side = sides_for(self.config["data"]["crop_size"], self.method, self.network)
            self._data.start(
                BatchShape(self.config["data"]["batch_size"], side, self.method.stretch), self._look_at
            )
        length = self.trainer.estimated_stepping_batches
        if not 0 <= length < math.inf:
            raise ValueError("The method's phases are fractions of the run. Give the Trainer max_steps.")
        self.schedule = Schedule.plan(self.method, int(length), has_teacher=self.teacher is not None)
        ours = set(self.network.parameters())
        others = [each for each in self.parameters() if each.requires_grad and each not in ours]
        optimizer, scheduler = build_optimizer(self.network, others, self.method, self.schedule, self.device)
        optimizer.register_step_post_hook(self._update_average)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def _look_at(self, crops: list[Tensor]) -> tuple[Tensor, Tensor]:
        """uint8 crops -> their canvases from 0 to 1, and the features at all depths."""
        side, _ = sides_for(self.config["data"]["crop_size"], self.method, self.network)
        canvases = on_canvases(crops, side, stretch=True)["image"].to(self.device) / 255
        with self.predictor().evaluating():
            features = self.network.encode(canvases.contiguous(memory_format=torch.channels_last))
        return canvases, torch.cat(features.by_depth(), dim=3).permute(0, 3, 1, 2)

    def on_train_start(self) -> None:
        data = self._data
        self.data_facts = DataFacts() if data is None else data.facts()
        if self.device.type == "cpu":
            keep_freed_pages()
        preparer = BatchPreparer(self, self.config["data"]["crop_size"], self.trainer, data)
        self._pipeline = pipeline = TrainingPipeline(self, preparer, self.config["model"]["compile"])
        self.network.train()
        pipeline.enter(self.global_step)
        self.findings |= preparer.findings
        if self.cuda_graph and data is not None:
            self._replay = replayed(pipeline, self, Watch(self, pipeline.called_parts, pipeline.phase))

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._pipeline.enter(self.global_step)

    def work_done(self) -> float:
        """The share of the run's training time that should have passed."""
        schedule = self.schedule
        cheap = schedule.backbone if uses_tokens(self.network, schedule, 0) else 0

        def cost(steps: int) -> float:
            return min(steps, cheap) + _COST_OF_TUNING * max(0, steps - cheap)

        # A step without the mask head takes about half as long.
        done, total = (
            cost(each) - cost(min(each, schedule.masks)) / 2 for each in (self.global_step, schedule.end)
        )
        return done / max(1, total)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self.global_step == self.trainer.max_steps:
            self.trainer.should_stop = True  # Lightning then logs and validates, also in mid-epoch.

    def on_train_end(self) -> None:
        self._replay = None
        del self._pipeline  # and with it the caches

    # Validation and prediction

    def predictor(self) -> Predictor:
        """The network as it stands, as `wsseg.load` would give it."""
        return Predictor(self.network, self.classes, self.inference)

    def on_validation_epoch_start(self) -> None:
        self._validation = Validation(self.predictor(), self.trainer)

    def validation_step(self, batch: Mapping[str, Any], batch_idx: int, dataloader_idx: int = 0) -> None:
        self._validation.add(batch)

    def on_validation_epoch_end(self) -> None:
        scores = self._validation.scores("test" if self.trainer.testing else "val")
        self.log_dict(scores, prog_bar=True, sync_dist=True, reduce_fx="max")
        del self._validation

    on_test_epoch_start, test_step, on_test_epoch_end = (
        on_validation_epoch_start,
        validation_step,
        on_validation_epoch_end,
    )

    def predict_step(self, batch: Mapping[str, Any], batch_idx: int, dataloader_idx: int = 0) -> Predictions:
        """A list with one prediction for each image of the batch, as `wsseg.load(...).predict` gives."""
        return Predictions(self.predictor().predict_many(checked_images(batch)))

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Adds all that prediction and scoring need besides the weights, as plain values."""
        facts, own = self.data_facts, self.config
        config = self.run_config or {
            "data": {**facts.settings, "crop_size": own["data"]["crop_size"]},
            "model": own["model"],
            "method": own["method"],
        }
        checkpoint["wsseg"] = describe(
            self.network.spec, self.classes, self.inference, config,
            pixels=facts.pixels, image_side=facts.image_side, findings=self.findings,
        )  # fmt: skip
        checkpoint |= facts.entries
        if self._trainer:
            checkpoints.swap_folders(checkpoint, self._trainer, hide=True)
        if self.global_step >= self.schedule.end:  # The copies have done their work, and are large.
            weights = checkpoint["state_dict"]
            for key in [key for key in weights if key.startswith(checkpoints.COPIES)]:
                del weights[key]

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        migrate(checkpoint)
        saved = checkpoint["wsseg"]
        if tuple(saved["classes"]) != self.classes:
            raise ValueError(
                f"The checkpoint has the classes {saved['classes']}, and the module {list(self.classes)}. "
                "To add or drop classes, start from it with init= instead."
            )
        self.findings, self.data_facts = saved["findings"], DataFacts.stored_in(checkpoint)
        checkpoints.fit_to_module(checkpoint["state_dict"], self.state_dict())
        if self._trainer:
            checkpoints.swap_folders(checkpoint, self._trainer, hide=False)

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:  # type: ignore[override]
        """Open any checkpoint of wsseg, with no download. Give a custom `backbone=` again."""
        own = kwargs.get("backbone")
        start = open_checkpoint(checkpoint_path, own if isinstance(own, nn.Module) else None)
        saved = start["wsseg"]
        method = arguments.without_users_parts(saved["config"].get("method", {}))
        again = {
            "classes": saved["classes"],
            "init": start,
            "model": {"smoothing_steps": saved["network"]["smoothing_steps"]},
            "method": method,
            "inference": saved["inference"],
        }
        return super().load_from_checkpoint(
            checkpoint_path, *args, **{**again, "weights_only": True, **kwargs}
        )
