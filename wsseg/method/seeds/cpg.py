"""Classification probability gradients, the seeds of WS-JDS."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wsseg.config.fields import Fraction, PositiveCount
from wsseg.method.maps import peak_at_one
from wsseg.method.protocols import Part
from wsseg.method.step import Step

# WS-JDS takes a scaled gradient above the first as object, and below the second as background.
CPG_OBJECT, CPG_BACKGROUND = 0.1, 0.005


@dataclass(eq=False)
class CpgSeeds(Part):
    """The gradient of each tag's score by the image: `Step` -> (N, C, H / 4, W / 4).

    Gradients are finer than the features, so these seeds do best with no random walk after them.

    Example:
        >>> wsseg.WeakSegmenter(classes, "resnet50", seeds=CpgSeeds(classes=3), refiners=["colour"])
    """

    classes: PositiveCount = 2
    """How many tags of each image get a seed, the likeliest first. It is fixed, so that shapes are."""
    tau: Fraction = 0.7
    """A tag whose probability is lower gets none."""
    low: Fraction = 0.4
    """The pseudo-labels' lower threshold, to which WS-JDS's level of background is mapped."""
    high: Fraction = 0.6
    """The upper one, for its level of an object."""

    replay_safe = True
    abstains = True  # A tagged class with an empty map may be anywhere, so its pixels are ignored.

    def forward(self, step: Step) -> Tensor:
        scores, network = step.tag_logits.detach().sigmoid(), step.network
        wanted = scores * step.tags * (scores >= self.tau)
        ranked = wanted.topk(min(self.classes, wanted.shape[1]), dim=1)
        numbers = torch.arange(wanted.shape[1], device=wanted.device)
        picks = ((ranked.indices[..., None] == numbers) & (ranked.values[..., None] > 0)).float()  # (N, K, C)
        images = step.images.detach().requires_grad_()
        with _as_fixed_function(network), torch.enable_grad():
            _, tag_logits = network.tag_head(network.encode(images).deep)
            gradients = [
                torch.autograd.grad(tag_logits, images, pick, retain_graph=True)[0].abs().amax(dim=1)
                for pick in picks.unbind(dim=1)
            ]
        maps = peak_at_one(F.max_pool2d(torch.stack(gradients, dim=1), 4, ceil_mode=True))  # (N, K, h, w)
        levels = (maps / CPG_BACKGROUND).clamp(min=1e-12).log() / math.log(CPG_OBJECT / CPG_BACKGROUND)
        maps = (self.low + (self.high - self.low) * levels).clamp(0, 1)
        return torch.einsum("nkc,nkhw->nchw", picks, maps).float()


@contextmanager
def _as_fixed_function(network: nn.Module) -> Iterator[None]:
    """Running statistics, so that images do not mix, and no gradients for the weights."""
    training = [layer for layer in network.modules() if layer.training]
    trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
    network.eval().requires_grad_(False)
    try:
        yield
    finally:
        for layer in training:
            layer.training = True
        for parameter in trainable:
            parameter.requires_grad_(True)
