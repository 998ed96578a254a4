"""What a backbone declares, and what it hands to the heads."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

MASK_STRIDE = 4


class Features(NamedTuple):
    """A backbone's maps for images (N, 3, H, W), with h = H / stride and w = W / stride."""

    deep: Tensor  # (N, channels, h, w)
    detail: Tensor | None = None  # (N, detail_channels, H / 4, W / 4), where the backbone has any
    middle: Tensor | None = None  # (N, any, h, w); where given, affinities come from it and not from `deep`
    layers: Tensor | None = None  # (N, len(model.layers) * channels, h, w): a transformer's earlier blocks

    @classmethod
    def from_tokens(cls, tokens: Tensor, channels: int) -> "Features":
        """From a transformer's (N, h, w, depths * channels), the deepest last."""
        layers, deep = tokens.permute(0, 3, 1, 2).tensor_split([-channels], dim=1)
        deep = deep.contiguous(memory_format=torch.channels_last)
        return cls(deep, layers=layers if layers.numel() else None)

    def by_depth(self) -> list[Tensor]:
        """Tokens (N, h, w, channels) of each of `layers`, and then of `deep`."""
        earlier = () if self.layers is None else self.layers.split(self.deep.shape[1], dim=1)
        return [maps.permute(0, 2, 3, 1) for maps in (*earlier, self.deep)]


class Backbone(nn.Module):
    """Images (N, 3, H, W), normalised by `mean` and `std` -> `Features`.

    H and W are multiples of `size_multiple`. A module need not subclass this: any that returns a map
    (N, D, h, w), or a list of maps, is probed for its channels and strides.
    """

    channels: int
    stride: int
    detail_channels: int = 0  # 0: it has no features at stride 4
    mean: Sequence[float] = (0.485, 0.456, 0.406)
    std: Sequence[float] = (0.229, 0.224, 0.225)

    @property
    def size_multiple(self) -> int:
        return self.stride
