"""A backbone under the tag head and the mask head."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wsseg.models.affinity import affinity, random_walk
from wsseg.models.features import Backbone, Features
from wsseg.models.heads import MaskHead, TagHead


class Network(nn.Module):
    """`spec` is the plain description from which `build_network` makes the same architecture again.

    With `saves_normalisation`, the backbone's mean and deviation are part of the state dict.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self, backbone: Backbone, num_classes: int, spec: dict[str, Any], saves_normalisation: bool = False
    ) -> None:
        super().__init__()
        self.spec = spec
        self.size_multiple = backbone.size_multiple
        self.backbone = backbone
        self.tag_head = TagHead(backbone.channels, num_classes, spec["pooling"], spec["top_percent"])
        self.num_layers = len(spec.get("layers", ()))  # besides the last
        self.mask_head = MaskHead(
            backbone.channels,
            backbone.detail_channels,
            spec["head_channels"],
            num_classes,
            self.num_layers,
            spec.get("subpixel", False),
        )
        for name, values in (("mean", backbone.mean), ("std", backbone.std)):
            self.register_buffer(name, torch.tensor(values).view(1, 3, 1, 1), persistent=saves_normalisation)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Images (N, 3, H, W) in [0, 1] -> mask logits (N, C, H / 4, W / 4) and tag logits (N, C)."""
        return self.decode(self.encode(images), images)

    def encode(self, images: Tensor) -> Features:
        return self.backbone(self._normalise(images))

    def decode(self, features: Features, images: Tensor) -> tuple[Tensor, Tensor]:
        """`forward`, given the images' features."""
        return self._smooth(self.segment(features, images), features), self.tag_head(features.deep)[1]

    def segment(self, features: Features, images: Tensor, gains: Tensor | None = None) -> Tensor:
        """The mask head's own logits, with no smoothing."""
        return self.mask_head(features, self._normalise(images) if features.detail is None else images, gains)

    def _smooth(self, logits: Tensor, features: Features) -> Tensor:
        """Half the head's own probability, for the edges, and half that of places that look alike."""
        if not self.spec["smoothing_steps"]:
            return logits
        own = logits.float().sigmoid()
        coarse = F.interpolate(own, features.deep.shape[2:], mode="bilinear")
        alike = random_walk(coarse, affinity(features), self.spec["smoothing_steps"])
        smoothed = (own + F.interpolate(alike, own.shape[2:], mode="bilinear")) / 2
        if least_area := self.spec["smoothing_area"]:
            # From none at half of that area to all at one and a half times it.
            weight = ((own > 0.5).float().mean(dim=(2, 3), keepdim=True) / least_area - 0.5).clamp(0, 1)
            smoothed = own + weight * (smoothed - own)
        return torch.logit(smoothed, eps=1e-4)

    def _normalise(self, images: Tensor) -> Tensor:
        return ((images - self.mean) / self.std).to(self.mean.dtype)
