"""The Lightning module: classify, make targets, and train the mask head, phase by phase."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor

from wsseg.data.augment import Crop, jitter_colours
from wsseg.inference.predictor import Predictor
from wsseg.method.losses import background_loss, cross_entropy_loss, kl_loss, tag_loss
from wsseg.method.optimizer import build_optimizer
from wsseg.method.schedule import Schedule
from wsseg.method.settings import Method
from wsseg.method.supervision import View, make_targets
from wsseg.method.targets import IGNORE, to_targets
from wsseg.method.teaching import as_winners, teacher_labels
from wsseg.models import Features, Network
from wsseg.nn import CPGSwitch
from wsseg.ops.backend import backend_for
from wsseg.training.figures import Figures, sum_areas
from wsseg.training.replay import ReplayedStep
from wsseg.training.sources import Batch, Sources

_STEPS_TO_SETTLE = 100  # a younger mask head has not collapsed, only not yet learnt


def _planes(logits: Tensor) -> Tensor:
    """The losses and the switch are fastest on whole planes."""
    return logits.to(torch.float32, memory_format=torch.contiguous_format)


def _as_floats(canvases: Tensor) -> Tensor:
    return canvases.contiguous(memory_format=torch.channels_last) / 255


class WeakSegmenter(LightningModule):
    """Draws no random numbers: a step follows from its batch, the weights and the step's number."""

    def __init__(
        self,
        network: Network,
        classes: Sequence[str],
        method: Mapping[str, Any],
        crop_size: int,
        max_steps: int,
        cache: bool | str = "auto",
        teacher: Predictor | None = None,
        compile: bool = False,
        cuda_graph: bool = False,
    ) -> None:
        super().__init__()
        if cache not in (True, False, "auto"):
            raise ValueError(f"data.cache must be true, false or auto, but is {cache!r}.")
        self.network, self.teacher, self.cache = network, teacher, cache
        self.method = Method.from_config(method)
        self.schedule = Schedule.plan(self.method, max_steps, has_teacher=teacher is not None)
        multiple = network.size_multiple
        self.crop_size = max(2, round(crop_size / multiple)) * multiple
        self.photo_size = max(2, round(self.crop_size * self.method.photo_scale / multiple)) * multiple

        bound = self.method.switch_min_loss
        self.switch = CPGSwitch(self.method.switch_tau, math.inf if bound is None else bound)
        # A head that learns from its own live output drifts. A copy that changes only between rounds cannot.
        self.snapshot = (
            copy.deepcopy(network).requires_grad_(False).eval() if self.schedule.snapshots else None
        )
        if self.schedule.backbone >= max_steps:
            network.backbone.requires_grad_(False)
            if self.snapshot is not None:
                self.snapshot.backbone = network.backbone
        self.figures = Figures(classes)
        self._cuda_graph = cuda_graph
        self._replayed: ReplayedStep | None = None
        self._encode, self._segment = network.encode, network.segment
        if compile:
            self._encode = torch.compile(network.encode, dynamic=False)  # type: ignore[method-assign]
            self._segment = torch.compile(network.segment, dynamic=False)  # type: ignore[method-assign]

    def prepare(self, batches: Callable[[], Iterable[Batch]], num_photos: int, most_tags: int) -> None:
        """Fill the caches. Call it once the module is on its device, with any checkpoint restored."""
        trainer, self._most_tags = self.trainer, most_tags
        self.sources = Sources(
            batches,
            num_photos,
            self.photo_size,
            self.cache,
            self.device,
            trainer.num_devices,
            quiet=not trainer.is_global_zero,
        )
        if self.teacher is not None:
            self.teacher.network.to(self.device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
        if self._can_replay():
            self._replayed = ReplayedStep(self._step, self.network.parameters())
        self._entered: int | None = None
        self._enter(self.global_step)

    @property
    def needs_photos(self) -> bool:
        return not self.sources.has_photos

    def setup(self, stage: str) -> None:
        self.to(memory_format=torch.channels_last)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.snapshot is not None:
            self.snapshot.eval()
        return self

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._enter(self.global_step)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        outputs = (self._replayed or self._step)(self._inputs(batch))
        self.figures.add(outputs)
        return outputs["loss"]

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if self._replayed is None:
            super().backward(loss, *args, **kwargs)
        else:
            self._replayed.hand_over_gradients()

    def on_train_end(self) -> None:
        self._replayed = None

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer, scheduler = build_optimizer(self.network, self.method, self.schedule, self.device)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def read_figures(self) -> dict[str, float]:
        """Losses, areas and the switch's figures since the last call. Waits for the GPU and all ranks."""
        settling = max(_STEPS_TO_SETTLE, (self.schedule.end - self.schedule.masks) // 3)
        figures = self.figures.read(judge=self.global_step > self.schedule.masks + settling)
        sums = {name: float(value) for name, value in self.switch.read_figures().items()}
        if sums["eligible_count"]:
            figures["switch/share"] = sums["switched_count"] / sums["eligible_count"]
            for group in ("eligible", "switched"):
                figures[f"switch/{group}_count"] = count = sums[f"{group}_count"]
                figures[f"switch/{group}_loss"] = sums[f"{group}_loss"] / max(count, 1)
        return figures

    def area_warnings(self) -> list[str]:
        return self.figures.warnings()

    def _can_replay(self) -> bool:
        """A recorded backward can neither scale its loss, add to gradients, nor share them between ranks."""
        trainer = self.trainer
        is_plain = trainer.world_size == trainer.accumulate_grad_batches == 1 and trainer.scaler is None
        return self._cuda_graph and is_plain and backend_for(self.device) == "cuda"

    def _enter(self, step: int) -> None:
        """Set up what the phase of `step` needs, be it the next step or the first after a resume."""
        if step == self._entered or step >= self.schedule.end:
            return
        resumed, self._entered = self._entered is None, step
        schedule, backbone = self.schedule, self.network.backbone
        if self._replayed is not None and step in schedule.changes:
            self._replayed.forget()
        if step in schedule.snapshots:
            assert self.snapshot is not None
            self.snapshot.load_state_dict(self.network.state_dict())
        if resumed or step == schedule.backbone:
            backbone.train(step >= schedule.backbone)
            self.sources.forget("features")
            if step < schedule.backbone and not backbone.detail_channels:
                values = backbone.channels * (self.photo_size // backbone.stride) ** 2
                self.sources.define(
                    "features", self._frozen_features, values * self._feature_dtype().itemsize
                )
        if step >= schedule.teach and (resumed or step in schedule.snapshots):
            self.sources.define("labels", self._teacher_labels, 2 * self.photo_size**2)

    def _inputs(self, batch: Batch) -> Batch:
        """All that the step needs to know of its photos."""
        step, schedule = self.global_step, self.schedule
        uses_tokens = step < schedule.backbone and not self.network.backbone.detail_channels
        needs = {
            "sizes": True,
            "photos": step >= schedule.masks or not uses_tokens,
            "features": uses_tokens,
            "labels": step >= schedule.teach,
        }
        found = {name: self.sources.get(name, batch) for name, needed in needs.items() if needed}
        return {"tags": batch["tags"], "draws": batch["draws"], **found}

    def _step(self, inputs: Batch) -> Batch:
        """The losses and the masks' areas. Within a phase, it launches the same kernels every time."""
        method, step, tags = self.method, self.global_step, inputs["tags"]
        crop, photos, features = self._look(inputs)
        coarse_valid = crop.valid(features.deep.shape[2])
        class_logits, tag_logits = self.network.tag_head(features.deep, coarse_valid)
        losses, areas = {"loss_tags": tag_loss(tag_logits, tags, method.tag_loss)}, {}
        if method.background_weight:
            share, bias = method.background_share, method.background_border_bias
            loss = background_loss(class_logits, tags, coarse_valid, share, bias)
            losses["loss_background"] = method.background_weight * loss

        if step >= self.schedule.masks:
            assert photos is not None
            logits = _planes(self._segment(features, photos))
            valid = crop.valid(logits.shape[2])
            with torch.no_grad():
                if step >= self.schedule.teach:
                    labels = as_winners(crop.labels(inputs["labels"], logits.shape[2]))
                    targets = seed_targets = to_targets(labels, tags, valid, method.low, method.high)
                else:
                    scores = tag_logits.sigmoid()
                    view = View(photos, tags, features, scores, class_logits, coarse_valid, logits, valid)
                    own = self._snapshot_logits(view) if step >= self.schedule.switch else None
                    targets, seed_targets = make_targets(view, method, self.network, self.switch, own)
                areas["areas"] = sum_areas(logits > 0, seed_targets > IGNORE, tags, valid)
            if method.kl_weight:
                losses["loss_kl"] = method.kl_weight * kl_loss(logits, targets)
            if weight := method.cross_entropy_weight:
                losses["loss_cross_entropy"] = weight * cross_entropy_loss(logits, targets)
        return {"loss": torch.stack(list(losses.values())).sum(), **losses, **areas}

    def _look(self, inputs: Batch) -> tuple[Crop, Tensor | None, Features]:
        """The step's window on each photo, its pixels, and its features."""
        method, draws = self.method, inputs["draws"]
        extent = inputs["sizes"] / self.photo_size
        if "features" in inputs:
            photos = _as_floats(inputs["photos"]) if "photos" in inputs else None
            return Crop.whole(extent), photos, Features(inputs["features"].permute(0, 3, 1, 2))

        side = self.crop_size / self.photo_size
        crop = Crop.random(extent, draws[:, :4], (side / method.zoom[1], side / method.zoom[0]), method.flip)
        photos = crop.photos(inputs["photos"], self.crop_size)
        photos = jitter_colours(photos, draws[:, 4:7], method.colour_jitter)
        photos = photos.contiguous(memory_format=torch.channels_last)
        with torch.set_grad_enabled(self.global_step >= self.schedule.backbone):
            return crop, photos, self._encode(photos)

    def _snapshot_logits(self, view: View) -> Tensor:
        assert self.snapshot is not None
        tuned = self.global_step >= self.schedule.backbone
        features = self.snapshot.encode(view.photos) if tuned else view.features
        return _planes(self.snapshot.segment(features, view.photos))

    def _feature_dtype(self) -> torch.dtype:
        with self.trainer.precision_plugin.forward_context():
            kind = self.device.type
            return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32

    def _frozen_features(self, batch: Batch) -> Tensor:
        """(N, h, w, D): channels last, as the heads want them."""
        with torch.no_grad(), self.trainer.precision_plugin.forward_context():
            deep = self.network.encode(_as_floats(self.sources.get("photos", batch))).deep
        return deep.permute(0, 2, 3, 1).to(self._feature_dtype(), memory_format=torch.contiguous_format)

    def _teacher_labels(self, batch: Batch) -> Tensor:
        method = self.method
        network, side = self.snapshot, self.photo_size
        if self.teacher is not None:
            network, side = self.teacher.network, self.teacher.settings.size
        assert network is not None
        sides = [side * scale for scale in method.teach_scales]
        with self.trainer.precision_plugin.forward_context():
            photos = _as_floats(self.sources.get("photos", batch))
            valid = Crop.whole(self.sources.get("sizes", batch) / self.photo_size).valid(self.photo_size)
            return teacher_labels(
                network,
                photos,
                valid,
                batch["tags"],
                self._most_tags,
                sides,
                method.flip,
                method.teach_refine_iterations,
            )
