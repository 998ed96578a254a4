"""Masks from clicks and boxes, by SAM 2 (Ravi et al. 2024), which was itself trained on masks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from wsseg.inference.sam import MEAN, STD, load_sam

Point = tuple[float, float]  # x, y; the first pixel's centre is (0.5, 0.5)
Box = tuple[float, float, float, float]  # x0, y0, x1, y1, on pixel edges
Window = tuple[int, int, int, int]  # a box of whole pixels

_OUTSIDE, _INSIDE, _TOP_LEFT, _BOTTOM_RIGHT = range(4)  # SAM's kinds of point
_SURE = 8.0  # the logit of a mask that is given as booleans
_GPU_BATCH = 32  # a CPU is fastest on one prompt at a time


class Prompt(NamedTuple):
    """What is known of one object, in the whole image's pixels. It needs a click or a box.

    Attributes:
        inside, outside: Clicks on the object, and beside it.
        box: Its extent.
        earlier: A mask to improve on: a `Segment.logits` of the same window, or bool (H, W).
    """

    inside: Sequence[Point] = ()
    outside: Sequence[Point] = ()
    box: Box | None = None
    earlier: Tensor | None = None


class Segment(NamedTuple):
    """One answer to a prompt.

    Attributes:
        logits: float32 (256, 256), over the window.
        quality: The IoU that SAM expects of it.
        window: The part of the image that SAM saw.
    """

    logits: Tensor
    quality: float
    window: Window

    def mask(self) -> Tensor:
        """bool, of the window's height and width."""
        x0, y0, x1, y1 = self.window
        return F.interpolate(self.logits[None, None], (y1 - y0, x1 - x0), mode="bilinear")[0, 0] > 0


class EmbeddedImage:
    """An image, or a window of it, that SAM has encoded. That is the slow step; prompts are then quick.

    SAM draws on a grid of 256 by 256 cells, so give a small thing in a large image a `window_around` it.

    Args:
        image: uint8 (3, H, W).
        device: Where SAM runs, and its answers lie.
        window: The part to encode. None is the whole image.

    Attributes:
        levels: SAM's features, each float32 (1, D, h, w), the coarsest last.

    Example:
        >>> embedded = EmbeddedImage(image, torch.device("cpu"))
        >>> [[best, *others]] = embedded.segment([Prompt(box=(40, 30, 200, 180))])
        >>> mask = best.mask()
    """

    def __init__(self, image: Tensor, device: torch.device, window: Window | None = None) -> None:
        self.window = x0, y0, x1, y1 = window or (0, 0, image.shape[2], image.shape[1])
        self._device, self._model = device, load_sam(device)
        self._side = self._model.config.prompt_encoder_config.image_size
        pixels = F.interpolate(
            image[None, :, y0:y1, x0:x1].cpu(), (self._side, self._side), mode="bilinear", antialias=True
        )
        mean, std = torch.tensor([MEAN, STD], device=device)[..., None, None]
        with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, enabled=_has_bfloat16(device)):
            levels = self._model.get_image_embeddings((pixels.to(device) / 255 - mean) / std)
        self.levels = [level.float() for level in levels]

    def segment(self, prompts: Sequence[Prompt]) -> list[list[Segment]]:
        """Each prompt's answers, the best first.

        A lone click may mean a part or the whole, and has three answers. Any other prompt has one.
        """
        alike = defaultdict(list)  # Padding would change the answers, so a batch holds prompts of one form.
        for number, prompt in enumerate(prompts):
            if not (prompt.inside or prompt.box):
                raise ValueError("A prompt needs a click on the object, or a box round it.")
            alike[len(_points(prompt)), prompt.earlier is None].append(number)
        answers: dict[int, list[Segment]] = {}
        size = _GPU_BATCH if self._device.type == "cuda" else 1
        for numbers in alike.values():
            for start in range(0, len(numbers), size):
                batch = numbers[start : start + size]
                answers.update(zip(batch, self._decode([prompts[number] for number in batch]), strict=True))
        return [answers[number] for number in range(len(prompts))]

    @torch.no_grad()
    def _decode(self, prompts: Sequence[Prompt]) -> list[list[Segment]]:
        x0, y0, x1, y1 = self.window
        points = torch.tensor([_points(prompt) for prompt in prompts], dtype=torch.float32)  # (B, P, 3)
        places = (points[..., :2] - torch.tensor([x0, y0])) / torch.tensor([x1 - x0, y1 - y0])
        earlier = [self._as_logits(prompt.earlier) for prompt in prompts if prompt.earlier is not None]
        found = self._model(
            image_embeddings=[level.expand(len(prompts), -1, -1, -1) for level in self.levels],
            input_points=(places * self._side - 0.5)[:, None].to(self._device),
            input_labels=points[:, None, :, 2].long().to(self._device),
            input_masks=torch.stack(earlier)[:, None] if earlier else None,
            multimask_output=points.shape[1] == 1 and not earlier,
        )
        answers = []
        for planes, qualities in zip(found.pred_masks[:, 0], found.iou_scores[:, 0].tolist(), strict=True):
            segments = [Segment(*pair, self.window) for pair in zip(planes.float(), qualities, strict=True)]
            answers.append(sorted(segments, key=lambda segment: -segment.quality))
        return answers

    def _as_logits(self, earlier: Tensor) -> Tensor:
        if earlier.dtype != torch.bool:
            return earlier
        x0, y0, x1, y1 = self.window
        inside = earlier[None, None, y0:y1, x0:x1].to(self._device, torch.float32)
        return (2 * F.adaptive_avg_pool2d(inside, self._side // 4)[0, 0] - 1) * _SURE


def window_around(box: Box, shape: Sequence[int], context: float = 3, least: int = 256) -> Window:
    """A square window on `box`, `context` times its long side, as far as an image of `shape` (H, W) has room.

    At `least` pixels a side, each cell of SAM's grid is one pixel.
    """
    side = max(least, round(context * max(box[2] - box[0], box[3] - box[1])))
    width, height = min(side, shape[1]), min(side, shape[0])
    x0 = min(max(0, round((box[0] + box[2] - width) / 2)), shape[1] - width)
    y0 = min(max(0, round((box[1] + box[3] - height) / 2)), shape[0] - height)
    return x0, y0, x0 + width, y0 + height


def _points(prompt: Prompt) -> list[tuple[float, float, int]]:
    corners = [(*prompt.box[:2], _TOP_LEFT), (*prompt.box[2:], _BOTTOM_RIGHT)] if prompt.box else []
    return [
        *corners,
        *((x, y, _INSIDE) for x, y in prompt.inside),
        *((x, y, _OUTSIDE) for x, y in prompt.outside),
    ]


def _has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware has it. Where it is only emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
