"""Images of any shape on square canvases, so that they can be stacked."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

PADDING_COLOUR = (124, 116, 104)  # ImageNet's mean, which normalises to zero.


def covered(size: Sequence[int], side: int, stretch: bool) -> tuple[int, int]:
    """The (height, width) that an image of `size` covers on its canvas."""
    height, width = (side if stretch else max(1, round(length * (side / max(size)))) for length in size)
    return height, width


def letterbox(image: Tensor, side: int, stretch: bool = False) -> tuple[Tensor, tuple[int, int]]:
    """Scale a uint8 (3, H, W) image's long side to `side`, and pad it below or to the right, or `stretch` it.

    Returns the uint8 (3, side, side) canvas and the (height, width) that the image covers.
    """
    height, width = covered(image.shape[1:], side, stretch)
    if (height, width) != image.shape[1:]:
        # Channels last is the CPU's fast path for uint8.
        batch = image[None].contiguous(memory_format=torch.channels_last)
        batch = batch if batch.is_cpu else batch.float()  # Only the CPU resizes uint8.
        image = F.interpolate(batch, (height, width), mode="bilinear", antialias=True)[0]
        image = image if image.is_cpu else image.round_()
    canvas = (
        torch.tensor(PADDING_COLOUR, dtype=torch.uint8, device=image.device)
        .view(3, 1, 1)
        .repeat(1, side, side)
    )
    canvas[:, :height, :width] = image
    return canvas, (height, width)
