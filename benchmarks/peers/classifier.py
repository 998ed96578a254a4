"""The peers that learn from tags: Grad-CAM, and PatchCore. Both take their tags from a fine-tuned ResNet."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.peers.common import (
    BATCH,
    DEVICE,
    Recipe,
    TaggedSet,
    augmented,
    fit,
    mixed_precision,
    normalised,
)

_MOST_NORMAL_PATCHES = 2**18
_CORESET_SHARE = 0.02


@functools.lru_cache(maxsize=1)
def _classifier(data: TaggedSet, recipe: Recipe, seed: int) -> Any:
    """At stride 16 and with mean plus max pooling, which small objects need."""
    torch.manual_seed(seed)
    model = timm.create_model(
        recipe.encoder, num_classes=len(data.classes), output_stride=16, global_pool="avgmax"
    )
    recipe.load_weights(model)

    def loss(indices: Tensor) -> Tensor:
        images, _ = augmented(data.images[indices], None, zoom=1.1)  # more would cut off what is tagged
        with mixed_precision():
            logits = model(images)
        return F.binary_cross_entropy_with_logits(logits.float(), data.tags[indices].float())

    fit(model, [{"params": model.parameters()}], loss, data.tags, recipe)
    return model


def _features_and_tags(model: Any, images: Tensor) -> tuple[Tensor, Tensor]:
    with mixed_precision():
        features = model.forward_features(normalised(images)).float()
    return features, model.forward_head(features).sigmoid()


def grad_cam(data: TaggedSet, recipe: Recipe, seed: int, few: dict[str, Path]) -> dict[str, Any]:
    """The last stage's Grad-CAM for each tag that the classifier gives."""
    from pytorch_grad_cam import GradCAM
    from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget

    model = _classifier(data, recipe, seed)
    head = nn.Sequential(nn.Identity(), model.global_pool, model.fc)  # no gradient is needed below it
    explain = GradCAM(head, [head[0]])

    def maps_of(images: Tensor) -> Tensor:
        features, tags = _features_and_tags(model, images)
        given = tags >= 0.5
        if not data.background:
            given |= tags == tags.amax(dim=1, keepdim=True)
        maps = features.new_zeros(*tags.shape, *features.shape[2:])
        for rows, labels in (pairs.T for pairs in given.nonzero().split(BATCH) if len(pairs)):
            targets = [ClassifierOutputTarget(label) for label in labels.tolist()]
            found = explain(features[rows].requires_grad_(), targets)
            maps[rows, labels] = torch.from_numpy(found).to(DEVICE) + 1e-4  # a given tag beats the others
        return maps

    return data.score_maps(maps_of, few)


def patchcore(data: TaggedSet, recipe: Recipe, seed: int, few: dict[str, Path]) -> dict[str, Any]:
    """Anomaly maps against the untagged images. PatchCore knows no classes, so the classifier names one."""
    from anomalib.models.image.patchcore.torch_model import PatchcoreModel

    classifier = _classifier(data, recipe, seed)
    torch.manual_seed(seed)
    backbone: Any = timm.create_model(recipe.encoder, num_classes=0).eval()
    recipe.load_weights(backbone)
    model = PatchcoreModel(["layer2", "layer3"], backbone, pre_trained=False).to(DEVICE)
    normal = (~data.tags.any(dim=1)).nonzero()[:, 0]
    normal = normal[torch.randperm(len(normal))[: _MOST_NORMAL_PATCHES // (data.side // 8) ** 2]]
    for indices in normal.split(BATCH):
        model.train()(normalised(data.images[indices]))
    model.subsample_embedding(_CORESET_SHARE)
    model.eval()

    def maps_of(images: Tensor) -> Tensor:
        _, tags = _features_and_tags(classifier, images)
        named = (tags >= 0.5) & (tags == tags.amax(dim=1, keepdim=True))
        anomaly = model(normalised(images)).anomaly_map
        anomaly = anomaly - anomaly.amin(dim=(2, 3), keepdim=True)
        return anomaly / anomaly.amax(dim=(2, 3), keepdim=True).clamp(min=1e-9) * named[:, :, None, None]

    return data.score_maps(maps_of, few)
