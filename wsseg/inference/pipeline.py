"""The one path from images to masks, as steps that the predictor runs in batches and ONNX traces."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wsseg.config.inference import InferenceSettings
from wsseg.inference.presence import Presence, Rule, measure
from wsseg.inference.views import Shape, resize, shape_of, view_shape, working_shape
from wsseg.models import Network
from wsseg.ops import refine_masks


class Pipeline(nn.Module):
    """A network with its test-time settings. `forward` is the plain form of what `Predictor` computes.

    `rules` has each class's presence rule. A `min_tag_probability` takes their place.
    """

    def __init__(self, network: Network, settings: InferenceSettings, rules: Sequence[Rule]) -> None:
        super().__init__()
        self.network, self.settings, self.num_classes = network, settings, len(rules)
        in_force = rules if settings.min_tag_probability is None else [None] * len(rules)
        self.presence = Presence(in_force, settings.miss_cost)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Images (N, 3, H, W) from 0 to 1 -> masks (N, H, W), before `min_region`; tags (N, C); unrefined
        maps (N, C, h, w); and the classes (N, C) that are present even if the mask does not hold them."""
        settings, shape = self.settings, shape_of(images)
        views = [resize(images, self.view_shape(shape, scale)) for scale in settings.scales]
        logits, tags = zip(*map(self.look, views), strict=True)
        evidence = self.evidence(logits, tags)
        allowed = self.allowed(evidence)
        maps = self.average(logits, shape) * allowed[..., None, None]

        # The cost of what follows is that of the classes in these images, not of all that the model knows.
        peaks = maps.amax(dim=(0, 2, 3))
        classes = ((peaks > settings.cutoff) | (peaks == peaks.amax(dim=0))).nonzero()[:, 0]
        torch._check(classes.shape[0] >= 1)  # a trace cannot tell
        planes = maps.index_select(1, classes)
        if settings.refines:
            planes = self.refine(planes, resize(images, shape_of(maps)))
        values = (classes + 1) * allowed.index_select(1, classes)
        mask, _ = self.label(F.interpolate(planes, shape, mode="bilinear"), values)
        return mask, evidence[..., 0], maps, allowed & self.presence.fitted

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

    def evidence(self, logits: Sequence[Tensor], tags: Sequence[Tensor]) -> Tensor:
        """`look`'s outputs at each scale -> each class's tag probability, map peak and area, (N, C, 3)."""
        return measure(logits, sum(tags[1:], tags[0]) / len(tags))

    def allowed(self, evidence: Tensor, by_rules: bool = True) -> Tensor:
        """Which classes may enter the mask, bool (..., C)."""
        tags = evidence[..., 0]
        allowed = tags >= (self.settings.min_tag_probability or 0)
        if by_rules:
            allowed = allowed & self.presence(evidence)
        if not self.settings.background:  # some class has to fill the image
            is_likeliest = tags == tags.amax(dim=-1, keepdim=True)
            allowed = allowed | (is_likeliest & ~allowed.any(dim=-1, keepdim=True))
        return allowed

    def average(self, logits: Sequence[Tensor], shape: Shape) -> Tensor:
        """`look`'s logits at each scale -> maps (N, C, h, w) at the working shape of images of `shape`."""
        working = working_shape(shape, self.settings.size)
        # Upsampling logits, not probabilities, keeps the edges' place between the network's coarse pixels.
        first, *others = (view for scale in logits for view in scale.unbind(1))
        maps = F.interpolate(first, working, mode="bilinear").sigmoid_()
        for view in others:
            maps += F.interpolate(view, working, mode="bilinear").sigmoid_()
        return maps.div_(1 + len(others)) if others else maps

    def refine(self, planes: Tensor, guide: Tensor) -> Tensor:
        """Move the edges of `planes` (N, K, h, w) onto those of the images `guide` (N, 3, h, w)."""
        if torch.compiler.is_exporting():  # the check imports SymPy
            torch._check(math.prod(planes.shape[1:]) <= 2**32)  # the op's limit, of which a trace cannot tell
        # Whole grey levels: refinement would take the rounding noise in a flat area for edges.
        return refine_masks((guide * 255).round_().div_(255), planes, self.settings.refine_iterations)

    def label(self, planes: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Planes (..., K, H, W) with mask values (..., K) -> uint8 mask and its probability (..., H, W)."""
        best, winner = planes.max(dim=-3)
        mask = values.gather(-1, winner.flatten(-2)).view_as(best)
        return (mask * (best > self.settings.cutoff)).byte(), best
