"""The peers that learn from masks alone: a U-Net, and a fine-tuned DINOv2. They see no other image."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.peers.common import Recipe, TaggedSet, augmented, fit, mixed_precision, normalised
from wsseg.config.resolve import Facts, resolve
from wsseg.data import IGNORED
from wsseg.models import create_network

_TRANSFORMER_LR = 3e-5


def unet(data: TaggedSet, recipe: Recipe, seed: int, masks: dict[str, Path]) -> dict[str, Any]:
    """That of segmentation_models.pytorch."""
    import segmentation_models_pytorch as smp

    torch.manual_seed(seed)
    model = smp.Unet(recipe.encoder, encoder_weights=None, classes=len(data.classes) + 1)
    recipe.load_weights(model.encoder)
    return _train_and_score(model, [{"params": model.parameters()}], data, recipe, masks)


def dinov2(data: TaggedSet, recipe: Recipe, seed: int, masks: dict[str, Path]) -> dict[str, Any]:
    """wsseg's own backbone and mask head, so that what it lacks is the tags and the images without masks."""
    torch.manual_seed(seed)
    model = _Dinov2Segmenter(recipe, len(data.classes))
    groups: list[dict[str, Any]] = [
        {"params": model.backbone.parameters(), "lr": _TRANSFORMER_LR},
        {"params": model.head.parameters()},
    ]
    return _train_and_score(model, groups, data, recipe, masks)


class _Dinov2Segmenter(nn.Module):
    def __init__(self, recipe: Recipe, num_classes: int) -> None:
        super().__init__()
        given = {"model": {"name": recipe.encoder, "weights": recipe.weights}}
        network = create_network(resolve(given, Facts(torch.cuda.is_available()))["model"], num_classes)
        self.backbone, self.head = network.backbone, network.mask_head

    def forward(self, images: Tensor) -> Tensor:
        """Normalised images (N, 3, H, W) -> logits (N, C + 1, H, W), of which the background's are 0."""
        logits = self.head(self.backbone(images), images, None).float()
        return F.interpolate(F.pad(logits, (0, 0, 0, 0, 1, 0)), images.shape[2:], mode="bilinear")


def _train_and_score(
    model: nn.Module, groups: list[dict[str, Any]], data: TaggedSet, recipe: Recipe, masks: dict[str, Path]
) -> dict[str, Any]:
    labelled, truths = data.labelled(masks)

    def loss(indices: Tensor) -> Tensor:
        images, targets = augmented(data.images[labelled[indices]], truths[indices], zoom=1.4)
        assert targets is not None
        with mixed_precision():
            logits = model(images)
        logits = logits.float().contiguous()
        return F.cross_entropy(logits, targets, ignore_index=IGNORED) + _dice_loss(logits, targets)

    def segment(images: Tensor) -> Tensor:
        with mixed_precision():
            return model(normalised(images)).float()

    losses = fit(model, groups, loss, data.tags[labelled], recipe)
    return data.score(segment) | {"steps": recipe.steps, "losses": losses}


def _dice_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Of logits (N, C + 1, H, W) and targets (N, H, W): the mean over the classes that the batch shows."""
    shares = logits.softmax(dim=1) * (targets != IGNORED)[:, None]
    truth = targets[:, None] == torch.arange(logits.shape[1], device=logits.device)[:, None, None]
    overlap, predicted, true = (each.sum(dim=(0, 2, 3)) for each in (shares * truth, shares, truth))
    is_shown = true > 0
    return ((1 - 2 * overlap / (predicted + true).clamp(min=1)) * is_shown).sum() / is_shown.sum().clamp(
        min=1
    )
