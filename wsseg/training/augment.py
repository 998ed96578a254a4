"""Random crops, flips and colours, applied to a batch of canvases on its device.

All randomness comes in as `draws`, so a step's view of an image can be made again exactly.
"""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from wsseg.models.canvas import PADDING_COLOUR

_PADDING = sum(PADDING_COLOUR) / 3 / 255


@dataclass(frozen=True)
class Crop:
    """A square window on each canvas. Lengths are fractions of the canvas's side, as (y, x)."""

    extent: Tensor  # (N, 2): what the image covers
    start: Tensor  # (N, 2): the window's first corner
    span: Tensor  # (N, 2): from there to the opposite corner; a negative x mirrors
    is_whole: bool = False
    turns: Tensor | None = None  # (N, 2): whether the window is then turned upside down, and transposed

    @classmethod
    def whole(cls, extent: Tensor) -> "Crop":
        return cls(extent, torch.zeros_like(extent), torch.ones_like(extent), is_whole=True)

    @classmethod
    def mirror(cls, extent: Tensor, mirrored: Tensor) -> "Crop":
        """The whole canvases, turned round where `mirrored` (N,) says."""
        start = F.pad(mirrored[:, None].float(), (1, 0))
        return cls(extent, start, 1 - 2 * start)

    @classmethod
    def random(cls, extent: Tensor, draws: Tensor, sides: tuple[float, float], flip: bool) -> "Crop":
        """Windows whose side is log-uniform within `sides`, from `draws` (N, 4)."""
        side = (math.log(sides[0]) + draws[:, :1] * math.log(sides[1] / sides[0])).exp()  # (N, 1)
        # A window lies inside the image or, where it is the larger, around it.
        start = draws[:, 1:3] * (extent - side)
        mirrored = (draws[:, 3:4] < (0.5 if flip else 0)).float()
        start = start + F.pad(mirrored * side, (1, 0))
        return cls(extent, start, torch.cat([side, side * (1 - 2 * mirrored)], dim=1))

    def turned(self, draws: Tensor, share: float) -> "Crop":
        """A `share` of the windows, upside down or transposed or both, from `draws` (N, 2)."""
        way = (3 * draws[:, 1:]).floor()
        return replace(self, turns=torch.cat([way != 0, way != 1], dim=1) & (draws[:, :1] < share))

    def orient(self, planes: Tensor) -> Tensor:
        """Planes (N, K, side, side) whose rows and columns lie at `centres` -> as the window shows them."""
        if self.turns is None:
            return planes
        upside_down, transposed = self.turns.T[:, :, None, None, None]
        planes = torch.where(upside_down, planes.flip(2), planes)
        return torch.where(transposed, planes.mT, planes).contiguous()

    def valid(self, side: int) -> Tensor:
        """(N, 1, side, side): whether a pixel of the window shows the image, not padding."""
        centres = self.centres(side)
        inside = (centres >= 0) & (centres < self.extent[:, :, None])
        return self.orient((inside[:, 0, :, None] & inside[:, 1, None, :])[:, None])

    def images(self, canvases: Tensor, side: int) -> Tensor:
        """uint8 canvases (N, 3, S, S) -> windows (N, 3, side, side) in [0, 1]."""
        images = canvases / 255
        if self.is_whole and side == canvases.shape[2]:
            return images
        return self._sample(images - _PADDING, side, "bilinear") + _PADDING

    def labels(self, planes: Tensor, side: int) -> Tensor:
        """Per-pixel values (N, K, S, S) that must not be blended -> float32 (N, K, side, side), 0 outside."""
        return self._sample(planes.float(), side, "nearest")

    def centres(self, side: int) -> Tensor:
        """(N, 2, side): where the window's rows and columns lie on the canvas."""
        steps = (torch.arange(side, device=self.start.device) + 0.5) / side
        return self.start[:, :, None] + self.span[:, :, None] * steps

    def _sample(self, planes: Tensor, side: int, mode: str) -> Tensor:
        rows, columns = (self.centres(side) * 2 - 1).unbind(dim=1)
        grid = torch.stack(torch.broadcast_tensors(columns[:, None, :], rows[:, :, None]), dim=1)
        return F.grid_sample(planes, self.orient(grid).permute(0, 2, 3, 1), mode=mode, align_corners=False)


def jitter_colours(images: Tensor, draws: Tensor, strength: float) -> Tensor:
    """Scale saturation, contrast and brightness by 1 ± `strength`, from `draws` (N, 3).

    torchvision's ColorJitter draws once for a whole batch, and from the global generator.
    """
    if strength == 0:
        return images
    saturation, contrast, brightness = (1 + strength * (2 * draws - 1)).T[:, :, None, None, None]
    grey = images.mean(dim=1, keepdim=True)
    images = torch.lerp(grey, images, saturation)
    images = torch.lerp(grey.mean(dim=(2, 3), keepdim=True), images, contrast)
    return images.mul_(brightness).clamp_(0, 1)
