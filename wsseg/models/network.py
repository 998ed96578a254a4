"""A backbone under the tag head and the mask head."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wsseg.models.features import Backbone, Features
from wsseg.models.heads import MaskHead, TagHead
from wsseg.models.probed import ProbedBackbone
from wsseg.models.spreading import likeness, spread


class Network(nn.Module):
    """`spec` is the plain description from which `build_network` makes the same architecture again."""

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: Backbone, num_classes: int, spec: dict[str, Any]) -> None:
        super().__init__()
        self.spec = spec
        self.size_multiple = backbone.size_multiple
        self.backbone = backbone
        self.tag_head = TagHead(backbone.channels, num_classes, spec["pooling"], spec["top_percent"])
        self.num_layers = len(spec.get("layers", ()))  # besides the last
        self.mask_head = MaskHead(
            backbone.channels, backbone.detail_channels, spec["head_channels"], num_classes, self.num_layers
        )
        # Checkpoints carry a normalisation that is another's to change.
        is_foreign = isinstance(backbone, ProbedBackbone)
        for name, values in (("mean", backbone.mean), ("std", backbone.std)):
            self.register_buffer(name, torch.tensor(values).view(1, 3, 1, 1), persistent=is_foreign)

    def forward(self, photos: Tensor) -> tuple[Tensor, Tensor]:
        """Photos (N, 3, H, W) in [0, 1] -> mask logits (N, C, H / 4, W / 4) and tag logits (N, C)."""
        features = self.encode(photos)
        return self._smooth(self.segment(features, photos), features), self.tag_head(features.deep)[1]

    def encode(self, photos: Tensor) -> Features:
        return self.backbone(self._normalise(photos))

    def segment(self, features: Features, photos: Tensor, gains: Tensor | None = None) -> Tensor:
        return self.mask_head(features, self._normalise(photos) if features.detail is None else photos, gains)

    def _smooth(self, logits: Tensor, features: Features) -> Tensor:
        """Half the head's own probability, for the edges, and half that of places that look alike."""
        if not self.spec["smoothing_steps"]:
            return logits
        own = logits.float().sigmoid()
        coarse = F.interpolate(own, features.deep.shape[2:], mode="bilinear")
        alike = spread(coarse, likeness(features), self.spec["smoothing_steps"])
        return torch.logit((own + F.interpolate(alike, own.shape[2:], mode="bilinear")) / 2, eps=1e-4)

    def _normalise(self, photos: Tensor) -> Tensor:
        return (photos - self.mean) / self.std
