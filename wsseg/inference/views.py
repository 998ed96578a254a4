"""The sizes at which an image is seen, and resizing in bounded memory."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Shape = tuple[int, int]  # height, width

# Each new input shape makes cuDNN plan every convolution again, so aspect ratios are rounded to twelfths,
# which hold 1:1, 4:3, 3:2 and 2:1 exactly. Narrower images would be stretched too much, and keep theirs.
ASPECT_STEPS = 12
MIN_ROUNDED_STEP = 5

# Maps are held at the image's own size up to this long side, or up to the network's input size if larger.
WORKING_SIDE = 640

# The most float values that one strip of a large image or of its upsampled maps may hold.
STRIP_VALUES = 2**23

# CUDA's antialiased resize keeps its filter in shared memory, and fails on much larger reductions.
_MAX_GPU_REDUCTION = 32

# As the built-in ones, but a trace keeps both sides.
_max: Callable[..., Any] = torch.sym_max
_min: Callable[..., Any] = torch.sym_min


def shape_of(planes: Tensor) -> Shape:
    return planes.shape[-2], planes.shape[-1]


def view_shape(image_shape: Shape, side: float, multiple: int) -> Shape:
    """The network's input shape for an image: a long side near `side`, and both sides whole multiples."""
    long, cells = _max(*image_shape), max(1, round(side / multiple))

    def view_side(length: int) -> int:
        steps = _rounded_ratio(length * ASPECT_STEPS, long)
        exact, rounded = _rounded_ratio(length * cells, long), _rounded_ratio(steps * cells, ASPECT_STEPS)
        rounds = _min(1, steps // MIN_ROUNDED_STEP)  # not a branch, which a trace would fix
        return _max(1, exact + rounds * (rounded - exact)) * multiple

    return view_side(image_shape[0]), view_side(image_shape[1])


def working_shape(image_shape: Shape, size: int) -> Shape:
    """The shape at which views are averaged and refined."""
    long = _max(*image_shape)
    capped = _min(long, max(WORKING_SIDE, size))
    height, width = (_max(1, _rounded_ratio(side * capped, long)) for side in image_shape)
    return height, width


def resize_photo(image: Tensor, shape: Shape, device: torch.device) -> Tensor:
    """uint8 (3, H, W) on any device -> float32 (3, *shape) in [0, 1] on `device`, antialiased."""
    return resize_photos(image[None], shape, device)[0]


def resize_photos(images: Tensor, shape: Shape, device: torch.device) -> Tensor:
    """As `resize_photo`, for a stack (N, 3, H, W)."""
    height, width = shape_of(images)
    steep = max(height / shape[0], width / shape[1]) > _MAX_GPU_REDUCTION
    worker = torch.device("cpu") if steep else device

    def as_float(pixels: Tensor) -> Tensor:
        return pixels.to(worker).to(torch.float32, memory_format=torch.contiguous_format)

    if 3 * height * width <= STRIP_VALUES:
        pixels = as_float(images)
    else:
        # The filter is separable, so narrowing strip by strip gives the result of one big resize.
        strips = images.split(max(1, STRIP_VALUES // (3 * width)), dim=2)
        narrow = min(width, shape[1])
        pixels = torch.cat([resize(as_float(strip), (strip.shape[2], narrow)) for strip in strips], dim=2)
    return (pixels if shape_of(pixels) == shape else resize(pixels, shape)).div_(255).to(device)


def resize(pixels: Tensor, shape: Shape) -> Tensor:
    """Floats (N, 3, H, W) -> (N, 3, *shape), antialiased."""
    return F.interpolate(pixels, shape, mode="bilinear", antialias=True)


def upsampled_rows(planes: Tensor, shape: Shape, rows: slice) -> Tensor:
    """Those `rows` of what a bilinear resize of `planes` (..., h, w) to `shape` would give."""
    if shape_of(planes) == shape:
        return planes[..., rows, :]
    height, width = shape_of(planes)
    centres = torch.arange(rows.start, rows.stop, dtype=torch.float32, device=planes.device) + 0.5
    source = (centres * (height / shape[0]) - 0.5).clamp_(0, height - 1)
    above = source.long()
    below = (above + 1).clamp_(max=height - 1)
    strip = torch.lerp(planes[..., above, :], planes[..., below, :], (source - above)[:, None])
    wide = F.interpolate(strip.reshape(1, -1, len(centres), width), (len(centres), shape[1]), mode="bilinear")
    return wide.view(*planes.shape[:-2], len(centres), shape[1])


def _rounded_ratio(numerator: int, denominator: int) -> int:
    """Integer arithmetic, so that the ONNX graph arrives at the very same shapes."""
    return (2 * numerator + denominator) // (2 * denominator)
