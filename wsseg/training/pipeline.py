"""What a training step does, phase by phase: features, pseudo-labels, and the heads' losses."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from wsseg.method import Step
from wsseg.method.losses import Lesson, step_losses
from wsseg.method.protocols import checked_loss, left_out_in
from wsseg.method.student import FirstLabels, student_lesson, switched_maps
from wsseg.models import Network
from wsseg.models.heads import winners
from wsseg.ops.devices import has_bfloat16
from wsseg.progress import Progress
from wsseg.training.batches import Batch
from wsseg.training.labels import known_pixels
from wsseg.training.metrics import sum_areas
from wsseg.training.parts import Parts, labeller_of
from wsseg.training.preparer import BatchPreparer, View


class TrainingPipeline:
    """Lives for one fit. Before each step comes `enter`, and then a call with the preparer's inputs."""

    def __init__(self, parts: Parts, preparer: BatchPreparer, compile: bool) -> None:
        self._parts, self.preparer, self._now = parts, preparer, -1
        self._encode: Any = parts.network.encode
        self._segment: Any = parts.network.segment
        if compile:
            self._encode = torch.compile(self._encode, dynamic=False)
            self._segment = torch.compile(self._segment, dynamic=False)

    def enter(self, now: int) -> None:
        """Set up what the phase of step `now` needs, be it the next step or the first after a resume."""
        parts, preparer = self._parts, self.preparer
        schedule, backbone = parts.schedule, parts.network.backbone
        for frozen in (parts.snapshot, parts.average, backbone if now < schedule.backbone else None):
            if frozen is not None and frozen.training:
                frozen.eval()
        if now == self._now or now >= schedule.end:
            return
        is_first, self._now = self._now < 0, now
        for network, starts in ((parts.snapshot, schedule.snapshots), (parts.average, {schedule.average})):
            if network is not None and now in starts:
                network.load_state_dict(parts.network.state_dict())
        if is_first or now == schedule.backbone:
            preparer.use_features(now)
        if is_first and now < schedule.teach:
            backbone.eval()
            with Progress("Fitting the seeds"):
                parts.findings = preparer.fit_parts(now)
        if is_first:  # A student that is resumed has the findings of its checkpoint.
            preparer.leave_out(left_out_in(parts.findings))
        if is_first or now == schedule.backbone:
            backbone.train(now >= schedule.backbone)
        if has_new_teacher := now >= schedule.teach and (is_first or now in schedule.snapshots):
            if parts.teacher is not None:
                preparer.use_teacher(parts.teacher.network, parts.teacher.settings.size)
            elif parts.snapshot is not None:
                preparer.use_teacher(parts.snapshot, None)
        preparer.cache.hold(now)
        if has_new_teacher:
            self._size_factors = preparer.size_factors()

    def __call__(self, inputs: Batch) -> Batch:
        """The losses and the masks' areas. Within a phase, it launches the same kernels every time."""
        parts, view, areas = self._parts, self.preparer.view(inputs), {}
        step, lesson = self._forward(inputs, view), None
        if self._now >= parts.schedule.masks:
            with torch.no_grad():
                if self._now >= parts.schedule.teach:
                    lesson = self._student_lesson(step, inputs, view)
                else:
                    lesson = Lesson.of(step, self._labels_from_seeds(step, inputs))
                areas["areas"] = sum_areas(winners(step.mask_logits), step.tags, step.valid)
            step = dataclasses.replace(step, pseudo_labels=lesson.labels)
        losses = step_losses(step, lesson, parts.method, self._now >= parts.schedule.labels)
        for name, part in parts.extra_losses.items():
            if (loss := part(step)) is not None:
                losses[name] = checked_loss(part, loss)
        return {"loss": torch.stack(list(losses.values())).sum(), **losses, **areas}

    @property
    def runs_mask_head(self) -> bool:
        return self._now >= self._parts.schedule.masks or len(self._parts.extra_losses) > 0

    def phase(self) -> object:
        """A value that changes whenever the step is to do other work."""
        return self._parts.method, sum(change <= self._now for change in self._parts.schedule.changes)

    def called_parts(self) -> list[nn.Module]:
        parts = self._parts
        seeds = [] if getattr(parts.seeds, "is_static", False) else [parts.seeds]
        backbone = getattr(parts.network.backbone, "model", parts.network.backbone)  # unwrapped, if a user's
        return [backbone, *seeds, *parts.refiners, parts.switch, *parts.extra_losses.values()]

    def _forward(self, inputs: Batch, view: View) -> Step:
        network, method, device = self._parts.network, self._parts.method, view.images.device
        with torch.set_grad_enabled(self._now >= self._parts.schedule.backbone):
            features = view.features or self._encode(view.images)
        step = self.preparer.step_of(inputs, view, features)
        deep = features.deep if method.tags_tune_backbone else features.deep.detach()
        class_logits, tag_logits = network.tag_head(deep, step.coarse_valid)
        step = dataclasses.replace(step, class_logits=class_logits, tag_logits=tag_logits)
        if not self.runs_mask_head:
            return step
        is_quicker = method.cpu_bfloat16 and device.type == "cpu" and has_bfloat16(device)
        with torch.autocast("cpu", enabled=is_quicker or torch.is_autocast_enabled("cpu")):
            logits = self._segment(features, view.images, self.preparer.dropout(inputs))
        return dataclasses.replace(step, mask_logits=_planes(logits))

    def _student_lesson(self, step: Step, inputs: Batch, view: View) -> Lesson:
        parts, method, side = self._parts, self._parts.method, step.valid.shape[2]
        first = FirstLabels.of(step, view.crop.labels(inputs["labels"], side), self._size_factors)
        maps = first.maps
        if self._now >= parts.schedule.average:
            own = self._logits_of(parts.average, view.true_colours, step)
            maps = switched_maps(step, first, own, parts.switch, method)
        fine_known = None if method.teach_power is None else known_pixels(inputs, view.crop, 2 * side)
        return student_lesson(step, first, maps, fine_known, method)

    def _labels_from_seeds(self, step: Step, inputs: Batch) -> Tensor:
        parts, own = self._parts, None
        if self._now >= parts.schedule.switch:
            own = self._logits_of(parts.snapshot, step.images, step)
        labeller = labeller_of(parts)
        return labeller(step, inputs["seeds"].float() if "seeds" in inputs else labeller.seed(step), own)

    def _logits_of(self, copy: Network | None, images: Tensor, step: Step) -> Tensor:
        assert copy is not None
        features = copy.encode(images) if self._now >= self._parts.schedule.backbone else step.levels
        return _planes(copy.segment(features, images))


def _planes(logits: Tensor) -> Tensor:
    """The losses and the switch are fastest on whole planes."""
    return logits.to(torch.float32, memory_format=torch.contiguous_format)
