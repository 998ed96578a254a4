"""Running sums of losses and mask areas, kept on the device and read at logging steps."""

from collections import Counter
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from wsseg.method.schedule import Schedule
from wsseg.nn import CPGSwitch
from wsseg.ops import reduce_front_sum

_STEPS_TO_SETTLE = 100  # a younger mask head has not yet learnt
_FLOODED = 0.75  # of an image, as the mean over those that carry the class's tag
_IMAGES_TO_JUDGE = 20


def sum_areas(masks: Tensor, tags: Tensor, valid: Tensor) -> Tensor:
    """Boolean masks (N, C, h, w) and tags (N, C) -> (2, C): each class's images, and its shares of them."""
    shares = (masks & valid).sum(dim=(2, 3)) / valid.sum(dim=(2, 3)).clamp(min=1)
    return reduce_front_sum(torch.stack([tags, tags * shares], dim=1))


class TrainMetrics:
    def __init__(self, classes: Sequence[str]) -> None:
        self._classes = classes
        self._sums: dict[str, Tensor] = {}
        self._loss_counts: Counter[str] = Counter()
        self._unjudged = torch.zeros(2, len(classes))
        self._warned: set[str] = set()
        self.latest: dict[str, float] = {}  # what was logged last

    def log_if_due(
        self, module: LightningModule, schedule: Schedule, switch: CPGSwitch, background: bool
    ) -> None:
        """At the Trainer's logging steps and an epoch's last. Only then does a step wait for the GPU."""
        trainer, step = module.trainer, module.global_step + 1
        interval = trainer.log_every_n_steps  # type: ignore[attr-defined]
        if not (trainer.is_last_batch or step == schedule.end or (interval and step % interval == 0)):
            return
        # Lightning repeats a key's last value until the epoch ends.
        ended = {name: 0.0 for name in self.latest if name.startswith("switch/")}
        settling = max(_STEPS_TO_SETTLE, (schedule.end - schedule.masks) // 3)
        self.latest = self.read(judge=step > schedule.masks + settling) | _switch_metrics(switch)
        for name, value in (ended | self.latest).items():
            # On the CPU, because the progress bar reads its values at every step.
            module.log(name, torch.tensor(value), prog_bar=name == "loss")
        # Without a background, a class may well fill its images.
        for line in self.warnings() if background else ():
            rank_zero_warn(line)

    def add(self, step: Mapping[str, Tensor]) -> None:
        """A step's losses by name and, as "areas", any result of `sum_areas`."""
        for name, value in step.items():
            value = value.detach()
            self._sums[name] = self._sums[name] + value if name in self._sums else value.clone()
        self._loss_counts.update(name for name in step if name != "areas")

    def read(self, judge: bool) -> dict[str, float]:
        """Means since the last read, over all ranks. With `judge`, the areas count towards `warnings`."""
        sums, counts, ranks = self._sums, self._loss_counts, 1
        self._sums, self._loss_counts = {}, Counter()
        if dist.is_available() and dist.is_initialized():
            ranks = dist.get_world_size()
            for total in sums.values():
                dist.all_reduce(total)
        metrics = {name: float(sums[name]) / (count * ranks) for name, count in counts.items()}
        if "areas" in sums:
            areas = sums["areas"].cpu()
            self._unjudged += areas * judge
            for name, (images, area) in zip(self._classes, areas.T.tolist(), strict=True):
                if images:
                    metrics[f"area/{name}"] = area / images
        return metrics

    def warnings(self) -> list[str]:
        """One line for each class whose masks have newly flooded its images."""
        lines = []
        for number, name in enumerate(self._classes):
            images, area = self._unjudged[:, number].tolist()
            if images < _IMAGES_TO_JUDGE:
                continue
            self._unjudged[:, number] = 0
            if area / images > _FLOODED and name not in self._warned:
                self._warned.add(name)
                lines.append(
                    f"The masks of {name!r} have flooded: they cover {area / images:.0%} of its images. If "
                    "that is too much, correct a few of them with wsseg-label, and train again."
                )
        return lines


def _switch_metrics(switch: CPGSwitch) -> dict[str, float]:
    sums = {name: float(value) for name, value in switch.read_figures().items()}
    metrics = {}
    if sums["eligible_count"]:
        metrics["switch/share"] = sums["switched_count"] / sums["eligible_count"]
        for group in ("eligible", "switched"):
            metrics[f"switch/{group}_count"] = count = sums[f"{group}_count"]
            metrics[f"switch/{group}_loss"] = sums[f"{group}_loss"] / max(count, 1)
    return metrics
