"""The tag head, which finds where a class is, and the mask head, which finds its outline."""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wsseg.models.features import MASK_STRIDE, Features
from wsseg.nn import InPlaceABN
from wsseg.ops import reduce_back_mean
from wsseg.ops.join import convolve_joined, joined

BACKGROUND_LOGIT = 1.0
_CELLS = 4  # along a patch's side, in the sub-pixel layer


def winners(mask_logits: Tensor) -> Tensor:
    """(N, C, h, w) -> bool: where a class beats the background and all others."""
    return mask_logits >= mask_logits.amax(dim=1, keepdim=True).clamp(min=0)


def against_background(logits: Tensor) -> Tensor:
    """Class logits (N, C, h, w) -> each class's share of a softmax that includes a constant background."""
    return F.pad(logits, (0, 0, 0, 0, 1, 0), value=BACKGROUND_LOGIT).softmax(dim=1)[:, 1:]


class TagHead(nn.Module):
    def __init__(self, channels: int, num_classes: int, pooling: str, top_percent: int) -> None:
        super().__init__()
        self.classifier = nn.Conv2d(channels, num_classes, 1)
        if not self.classifier.weight.is_meta:  # There it would import torch's compiler, for a second.
            nn.init.normal_(self.classifier.weight, std=0.01 if pooling == "ngwp" else 0.001)
        nn.init.zeros_(self.classifier.bias)  # type: ignore[arg-type]
        self.pooling, self.top_percent = pooling, top_percent

    def forward(self, deep: Tensor, valid: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Features (N, D, h, w) -> float32 class logits (N, C, h, w) and tag logits (N, C).

        `valid` (N, 1, h, w) is false on padding.
        """
        logits = self.classifier(deep).float()
        shares = against_background(logits)
        if valid is not None:
            shares = shares * valid
        shares = shares.flatten(2)
        pixels = None if valid is None else valid.flatten(2).sum(dim=2).clamp(min=1)  # (N, 1)
        if self.pooling == "topk":
            return logits, top_k_logits(shares, self.top_percent, pixels)
        return logits, _ngwp(logits.flatten(2), shares, pixels)


def top_k_logits(shares: Tensor, percent: int, pixels: Tensor | None = None) -> Tensor:
    """The mean of the highest of `shares` (N, C, hw), as logits (N, C). Padding is 0, so it sorts last."""
    highest = shares.topk((shares.shape[2] * percent + 99) // 100, dim=2).values
    if pixels is None:
        probability = highest.mean(dim=2)
    else:
        k = ((pixels * percent + 99) // 100).expand(-1, shares.shape[1])
        probability = reduce_back_mean(highest, lengths=k.contiguous())
    # Added, not clamped: a clamp would leave a confident mistake without a gradient.
    return (probability + 1e-7).log() - (1 - probability + 1e-6).log()


def _ngwp(logits: Tensor, shares: Tensor, pixels: Tensor | None) -> Tensor:
    """Normalised global weighted pooling with its penalty on small masks (Araslanov and Roth 2020)."""
    total = shares.sum(dim=2)
    area = total / (shares.shape[2] if pixels is None else pixels)
    return (shares * logits).sum(dim=2) / (1 + total) + (1 - area) ** 3 * (0.01 + area).log()


class MaskHead(nn.Module):
    """Context from the deep features, joined at stride 4 with detail from the backbone or the image."""

    def __init__(
        self,
        channels: int,
        detail_channels: int,
        width: int,
        num_classes: int,
        layers: int = 0,
        subpixel: bool = False,
    ) -> None:
        super().__init__()
        self.channels = channels = channels * (1 + layers)
        # An early layer's tokens are mostly their mean, and would have no say beside the last one's.
        self.balance = nn.BatchNorm2d(channels, affine=False) if layers else None
        narrow, detail_width = width // 4, width // 8
        # A transformer's tokens have seen the whole image already.
        size = 3 if detail_channels else 1
        self.context = nn.Sequential(
            *_layer(channels, width, 1),
            *_layer(width, width, size, dilation=2),
            *_layer(width, narrow, size, dilation=4),
        )
        if detail_channels:
            self.detail = nn.Sequential(*_layer(detail_channels, detail_width, 1))
        else:
            self.detail = nn.Sequential(
                *_layer(3, detail_width, MASK_STRIDE, stride=MASK_STRIDE),
                *_layer(detail_width, detail_width, 3),
            )
        self.join = nn.Sequential(*_layer(narrow + detail_width, narrow, 3), *_layer(narrow, narrow, 3))
        self.classifier = nn.Conv2d(narrow, num_classes, 1)
        nn.init.constant_(self.classifier.bias, -2.0)  # type: ignore[arg-type]  # most pixels are not the class
        # A token knows where in its patch an edge lies, which resizing it cannot draw.
        self.subpixel = nn.Conv2d(width, detail_width * _CELLS**2, 1, bias=False) if subpixel else None
        if self.subpixel is not None:
            nn.init.zeros_(self.subpixel.weight)

    def forward(self, features: Features, images: Tensor, gains: Tensor | None = None) -> Tensor:
        """-> mask logits (N, C, H / 4, W / 4). `gains` (N, `channels`) scale the features, for dropout."""
        if features.detail is None:
            # Patches need not be a multiple of 4 wide, and the masks must cover the whole image.
            sides = [(side + MASK_STRIDE - 1) // MASK_STRIDE * MASK_STRIDE for side in images.shape[2:]]
            if torch.compiler.is_exporting() or sides != list(images.shape[2:]):
                images = F.interpolate(images, sides, mode="bilinear")
            detail = self.detail(images)
        else:
            detail = self.detail(features.detail)
        context = features.deep
        if self.balance is not None and features.layers is not None:
            context = self.balance(torch.cat([features.layers, context], dim=1))
        if gains is not None:
            context = context * gains[:, :, None, None].to(context.dtype)
        wide = self.context[:-2](context)
        if self.subpixel is not None:
            cells = F.pixel_shuffle(self.subpixel(wide), _CELLS).contiguous(memory_format=torch.channels_last)
            detail = torch.add(*joined(cells, detail).chunk(2, dim=1))
        mixed = convolve_joined(cast(nn.Conv2d, self.join[0]), self.context[-2:](wide), detail)
        return self.classifier(self.join[1:](mixed))


def _layer(
    channels: int, out_channels: int, size: int, stride: int = 1, dilation: int = 1
) -> tuple[nn.Module, nn.Module]:
    dilation = dilation if size > 1 else 1
    padding = dilation * (size - stride) // 2
    return nn.Conv2d(channels, out_channels, size, stride, padding, dilation, bias=False), InPlaceABN(
        out_channels
    )
