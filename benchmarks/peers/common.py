"""What the peers share: a set held on the device, a training loop, and our own scorer."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wsseg.data import IGNORED, Record, open_dataset, read_mask
from wsseg.evaluation.scoring import evaluate_results, reading
from wsseg.evaluation.tally import ImageResult
from wsseg.evaluation.training_set import tag_matrix
from wsseg.inference.views import resize_photo
from wsseg.metrics.segmentation import confusion_matrix, mean_iou
from wsseg.models.weights import read_weights
from wsseg.workers import map_ahead

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BATCH = 32

_TRAINING_BATCH = 16


@dataclass(frozen=True)
class Recipe:
    encoder: str
    weights: str | None  # a hub name, a file or a folder
    side: int  # images are resized to squares
    steps: int

    def load_weights(self, encoder: nn.Module) -> None:
        if self.weights is not None:
            published = read_weights(self.weights)
            own = encoder.state_dict()
            encoder.load_state_dict(
                {key: own[key] if key.startswith("fc.") else published[key] for key in own}
            )


class TaggedSet:
    """A tagged folder on the device, decoded once: uint8 images (N, 3, side, side) and bool tags (N, C)."""

    def __init__(self, root: Path, side: int) -> None:
        photo_set = open_dataset({"name": "folder", "root": str(root)})
        self.classes, self.background, self.side = photo_set.classes, photo_set.background, side
        self.train, self.val = photo_set.split("train"), photo_set.split("val")
        self.images, _ = self._decode(self.train)
        self.val_images, self.val_shapes = self._decode(self.val)
        self.tags = torch.from_numpy(tag_matrix(self.train, len(self.classes))).to(DEVICE)

    def _decode(self, records: Sequence[Record]) -> tuple[Tensor, list[tuple[int, int]]]:
        images, shapes = [], []
        for photo in map_ahead(lambda record: record.read_photo(), records):
            images.append(resize_photo(photo, (self.side, self.side), DEVICE).mul_(255).round_().byte())
            shapes.append((photo.shape[1], photo.shape[2]))
        return torch.stack(images), shapes

    def labelled(self, masks: dict[str, Path]) -> tuple[Tensor, Tensor]:
        """The indices (K,) of the training images that `masks` names, and their masks (K, side, side)."""
        indices = [index for index, record in enumerate(self.train) if record.name in masks]

        def read(index: int) -> Tensor:
            mask = read_mask(masks[self.train[index].name], len(self.classes))
            return F.interpolate(mask[None, None], self.side, mode="nearest-exact")[0, 0]

        read_masks = torch.stack(list(map_ahead(read, indices)))
        return torch.tensor(indices, device=DEVICE), read_masks.to(DEVICE)

    def label(self, scores: Tensor, shape: Sequence[int]) -> Tensor:
        """Scores (C + 1, h, w), background first -> a uint8 mask of `shape`."""
        first = 0 if self.background else 1
        return (
            F.interpolate(scores[None, first:], tuple(shape), mode="bilinear")[0].argmax(0) + first
        ).byte()

    def score(self, segment: Callable[[Tensor], Tensor]) -> dict[str, Any]:
        """metrics.json for `segment`: images (N, 3, side, side) -> scores (N, C + 1, h, w)."""
        scores = (one for batch in self.val_images.split(BATCH) for one in segment(batch))
        masks = [
            self.label(one, shape).cpu().numpy() for one, shape in zip(scores, self.val_shapes, strict=True)
        ]

        def result(index: int) -> ImageResult:
            return ImageResult(index, self.val[index], self.val_shapes[index], masks[index])

        return evaluate_results(reading(result), self.val, self.classes, background=self.background).as_dict()

    def score_maps(self, maps_of: Callable[[Tensor], Tensor], few: dict[str, Path]) -> dict[str, Any]:
        """The same for maps (N, C, h, w) from 0 to 1, cut where that suits the few training masks best."""

        def cut(maps: Tensor, threshold: float) -> Tensor:
            return F.pad(maps, (0, 0, 0, 0, 1, 0), value=threshold)

        threshold = 0.5
        if few and self.background:
            indices, truths = self.labelled(few)
            maps = torch.cat([maps_of(batch) for batch in self.images[indices].split(BATCH)])

            def quality(candidate: float) -> float:
                masks = torch.stack([self.label(one, truths.shape[1:]) for one in cut(maps, candidate)])
                confusion = confusion_matrix(truths.cpu().numpy(), masks.cpu().numpy(), len(self.classes))
                return mean_iou(confusion, background=False)

            threshold = max((step / 20 for step in range(1, 20)), key=quality)
        return {**self.score(lambda images: cut(maps_of(images), threshold)), "threshold": threshold}


open_set = functools.lru_cache(maxsize=1)(TaggedSet)


def normalised(images: Tensor) -> Tensor:
    """Values from 0 to 255 -> ImageNet's statistics."""
    mean, std = images.new_tensor([[123.7, 116.3, 103.5], [58.4, 57.1, 57.4]], dtype=torch.float32)
    return ((images - mean[:, None, None]) / std[:, None, None]).contiguous(memory_format=torch.channels_last)


def mixed_precision() -> torch.autocast:
    return torch.autocast(DEVICE.type, torch.bfloat16, enabled=DEVICE.type == "cuda")


def augmented(images: Tensor, masks: Tensor | None, zoom: float) -> tuple[Tensor, Tensor | None]:
    """Mirrored, zoomed by up to `zoom` either way, shifted, and changed in brightness and contrast."""
    scale, x, y, mirror, gain, offset = torch.rand(6, len(images), device=DEVICE) * 2 - 1
    scale, zero = zoom**scale, torch.zeros_like(x)
    reach = (1 - scale).abs()
    theta = torch.stack([scale * mirror.sign(), zero, x * reach, zero, scale, y * reach], dim=1)
    grid = F.affine_grid(theta.view(-1, 2, 3), list(images.shape), align_corners=False)
    lit = normalised(images) * (1 + 0.2 * gain.view(-1, 1, 1, 1)) + 0.2 * offset.view(-1, 1, 1, 1)
    moved = F.grid_sample(lit, grid, align_corners=False).contiguous(memory_format=torch.channels_last)
    if masks is not None:
        shifted = masks[:, None].float() - IGNORED  # so that the padding is ignored
        masks = (F.grid_sample(shifted, grid, "nearest", align_corners=False)[:, 0] + IGNORED).long()
    return moved, masks


def fit(
    model: nn.Module,
    groups: list[dict[str, Any]],
    loss: Callable[[Tensor], Tensor],
    tags: Tensor,
    recipe: Recipe,
) -> list[float]:
    """Lower `loss(indices)` on batches that show each tag, and no tag, about equally often.

    `groups` are AdamW's. Returns the mean loss in each tenth of the run, which shows whether it levelled off.
    """
    kinds = torch.cat([tags, ~tags.any(dim=1, keepdim=True)], dim=1).float()
    chances = (kinds / kinds.sum(dim=0).clamp(min=1)).sum(dim=1)
    model.to(DEVICE, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    optimizer = torch.optim.AdamW(groups, 1e-3, weight_decay=0.05, fused=DEVICE.type == "cuda")
    peaks = [group["lr"] for group in optimizer.param_groups]
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, peaks, total_steps=recipe.steps, pct_start=0.15)
    losses = []
    for indices in chances.multinomial(recipe.steps * _TRAINING_BATCH, replacement=True).split(
        _TRAINING_BATCH
    ):
        optimizer.zero_grad()
        (value := loss(indices)).backward()
        losses.append(value.detach())
        optimizer.step()
        schedule.step()
    model.eval().requires_grad_(False)
    return [round(float(tenth.mean()), 4) for tenth in torch.stack(losses).chunk(10)]
