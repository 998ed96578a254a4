"""The pipeline's steps after the network, for images that it saw whole. Nothing here waits for a GPU.

What the CPU decides is in NumPy: each call into torch lets another thread take the interpreter.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from wsseg.inference import sam
from wsseg.inference.batches import Batcher, Seen
from wsseg.inference.images import Input
from wsseg.inference.pipeline import Pipeline
from wsseg.inference.prediction import Result
from wsseg.inference.transfers import downloaded, upload
from wsseg.inference.views import STRIP_VALUES, Shape, resize_photos, shape_of, upsampled_rows

_DOWNLOADS_AHEAD = 64
_ROUNDING = 1e-4  # by which upsampling may lift a probability


class Planes(NamedTuple):
    """The finished maps of the K classes that can reach the masks of N images."""

    planes: Tensor  # (N, K, h, w)
    values: Tensor  # uint8 (N, K): their mask values, and 0 for planes that an image does not need
    maps: Tensor | None  # (N, C, h, w): those of all classes, allowed or not


def draft_whole(batcher: Batcher, inputs: Iterable[Input], with_maps: bool) -> Iterator[Result]:
    """Each image's result, still to be `cleaned`."""
    pipeline = batcher.pipeline

    def label(seen: Seen) -> tuple[Tensor, tuple[Seen, Tensor | None]]:
        planes, values, maps = finish_planes(pipeline, seen, with_maps)
        return label_pixels(pipeline, planes, values, seen.stack.inputs[0].size), (seen, maps)

    ahead = 1 if with_maps else _DOWNLOADS_AHEAD  # maps are large
    for labelled, ((stack, _, evidence, allowed), maps) in downloaded(map(label, batcher.see(inputs)), ahead):
        own_maps = [None] * len(evidence) if maps is None else maps
        for parts in zip(
            stack.numbers, stack.inputs, labelled.numpy(), evidence, allowed, own_maps, strict=True
        ):
            yield draft(pipeline, *parts)


def draft(
    pipeline: Pipeline,
    number: int,
    image: Input,
    labelled: NDArray[np.uint8],
    evidence: NDArray[np.float32],
    allowed: NDArray[np.bool_],
    maps: Tensor | None,
) -> Result:
    """One image's arrays as a result. Classes are present so far if a rule or a true tag says so."""
    present = allowed & pipeline.presence.has_rule if image.true_tags is None else allowed
    mask, confidence = labelled
    return Result(number, mask, confidence, evidence, allowed, present, image.no_data, maps)


def finish_planes(pipeline: Pipeline, seen: Seen, with_maps: bool) -> Planes:
    """Average, refine and sharpen only the planes whose peak is above the threshold.

    Those steps only average a plane's values, so no other class can reach the mask. The cost then follows the
    classes in an image, not the classes that the model knows.
    """
    settings, images, device = pipeline.settings, seen.stack.images, seen.logits[0].device
    contends = seen.evidence[..., 1] > settings.cutoff - _ROUNDING
    wanted = contends if with_maps else contends & seen.allowed
    first = np.argsort(~wanted, axis=1, kind="stable")[:, : max(1, wanted.sum(axis=1).max())]
    numbered = (first + 1) * np.take_along_axis(contends & seen.allowed, first, 1)
    classes, values = upload(torch.from_numpy(np.stack([first, numbered])), device)
    places, is_shown = classes[..., None, None], values[..., None, None] > 0

    if with_maps:
        maps = pipeline.average(seen.logits, shape_of(images))
        planes = maps.take_along_dim(places, 1)
    else:
        chosen = [scale.take_along_dim(places[:, None], 2) for scale in seen.logits]
        planes = pipeline.average(chosen, shape_of(images)).mul_(is_shown)
    if settings.refines and wanted.any():
        passes = planes.amax(dim=(2, 3), keepdim=True) > max(settings.cutoff, 0)
        refined = pipeline.refine(planes * passes, resize_photos(images, shape_of(planes), device))
        planes = torch.where(passes, refined, planes)
    shown = planes * is_shown if with_maps else planes
    if settings.sharpen:
        shown = torch.stack([sam.sharpen(*each, settings.cutoff) for each in zip(images, shown, strict=True)])
    if with_maps:
        maps.scatter_(1, places.expand_as(planes), torch.where(is_shown, shown, planes))
    return Planes(shown, values.byte(), maps if with_maps else None)


def label_pixels(pipeline: Pipeline, planes: Tensor, values: Tensor, shape: Shape) -> Tensor:
    """`Pipeline.label` of `planes` (..., K, h, w) at `shape`, strip by strip.

    Returns:
        uint8 (..., 2, *shape) on the planes' device: the mask, and its probability times 255.
    """
    height, width = shape
    labelled = values.new_empty((*planes.shape[:-3], 2, height, width))
    step = height if shape_of(planes) == shape else max(1, STRIP_VALUES // (values.numel() * width))
    for top in range(0, height, step):
        rows = slice(top, min(top + step, height))
        mask, best = pipeline.label(upsampled_rows(planes, shape, rows), values)
        labelled[..., 0, rows, :], labelled[..., 1, rows, :] = mask, best.mul_(255).round_()
    return labelled
