"""A network with its test-time settings, as one module: the predictor runs its steps, and ONNX traces it."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wsseg.config.inference import InferenceSettings
from wsseg.inference.masks import contenders, label_planes
from wsseg.inference.views import Shape, resize, shape_of, view_shape, working_shape
from wsseg.models import Network
from wsseg.ops import refine_masks


class Pipeline(nn.Module):
    """`forward` joins the steps for images of one shape. The predictor joins them for images of many."""

    def __init__(self, network: Network, settings: InferenceSettings) -> None:
        super().__init__()
        self.network, self.settings = network, settings

    def forward(self, photos: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Images (N, 3, H, W) from 0 to 1 -> mask (N, H, W), tags (N, C) and unrefined maps (N, C, h, w)."""
        settings, shape = self.settings, shape_of(photos)
        views = [resize(photos, self.view_shape(shape, scale)) for scale in settings.scales]
        logits, tags_by_scale = zip(*map(self.look, views), strict=True)
        tags = mean_of(tags_by_scale)
        maps = self.filter(self.average(logits, shape), tags)

        classes = contenders(maps, settings.cutoff, at_least_one=True)
        planes = maps.index_select(1, classes)
        if settings.refines:
            planes = self.refine(planes, resize(photos, shape_of(maps)))
        mask, _ = label_planes(F.interpolate(planes, shape, mode="bilinear"), classes, settings.cutoff)
        return mask, tags, maps

    def view_shape(self, shape: Shape, scale: float) -> Shape:
        shape = (1, 1) if self.settings.stretch else shape
        return view_shape(shape, self.settings.size * scale, self.network.size_multiple)

    def look(self, views: Tensor) -> tuple[Tensor, Tensor]:
        """Views (N, 3, H, W) -> mask logits (N, flips, C, h, w), unmirrored, and tag probabilities (N, C)."""
        count = views.shape[0]
        if self.settings.flip:
            views = torch.cat([views, views.flip(3)])
        if not torch.compiler.is_exporting():
            views = views.contiguous(memory_format=torch.channels_last)
        logits, tag_logits = self.network(views)
        flips = [logits[:count], logits[count:].flip(3)] if self.settings.flip else [logits]
        tags = tag_logits.float().sigmoid().unflatten(0, (len(flips), count)).mean(dim=0)
        return torch.stack(flips, dim=1).contiguous().float(), tags

    def average(self, logits: Sequence[Tensor], shape: Shape) -> Tensor:
        """`look`'s logits at each scale -> maps (N, C, h, w) at the working shape of images of `shape`."""
        working = working_shape(shape, self.settings.size)
        # Upsampling logits, not probabilities, keeps the edges' place between the network's coarse pixels.
        first, *others = (view for scale in logits for view in scale.unbind(1))
        maps = F.interpolate(first, working, mode="bilinear").sigmoid_()
        for view in others:
            maps += F.interpolate(view, working, mode="bilinear").sigmoid_()
        return maps.div_(1 + len(others)) if others else maps

    def filter(self, maps: Tensor, tags: Tensor) -> Tensor:
        """Maps (..., C, h, w), with zeros for the classes whose tags (..., C) are too unlikely."""
        if not self.settings.min_tag_probability:
            return maps
        kept = tags >= self.settings.min_tag_probability
        if not self.settings.background:  # some class has to fill the image
            kept = kept | (tags == tags.amax(dim=-1, keepdim=True))
        return maps * kept[..., None, None]

    def refine(self, planes: Tensor, guide: Tensor) -> Tensor:
        """Move the edges of `planes` (N, K, h, w) onto those of the images `guide` (N, 3, h, w)."""
        torch._check(math.prod(planes.shape[1:]) <= 2**32)  # the op's limit, of which a trace cannot tell
        # Whole grey levels: refinement would take the rounding noise in a flat area for edges.
        return refine_masks((guide * 255).round_().div_(255), planes, self.settings.refine_iterations)


def mean_of(terms: Sequence[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0]) / len(terms)
