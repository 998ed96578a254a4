"""The pipeline's steps after the network, for images that it saw whole. Nothing here waits for a GPU."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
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

    def label(seen: Seen) -> tuple[Tensor, tuple[Seen, Tensor, Tensor | None]]:
        allowed = allowed_in(pipeline, seen.stack.inputs, seen.evidence)
        planes, values, maps = finish_planes(pipeline, seen, allowed, with_maps)
        return label_pixels(pipeline, planes, values, seen.stack.inputs[0].size), (seen, allowed, maps)

    ahead = 1 if with_maps else _DOWNLOADS_AHEAD  # maps are large
    for labelled, ((stack, _, evidence), allowed, maps) in downloaded(map(label, batcher.see(inputs)), ahead):
        for row, (number, image) in enumerate(zip(stack.numbers, stack.inputs, strict=True)):
            own_maps = None if maps is None else maps[row]
            yield draft(pipeline, number, image, labelled[row], evidence[row], allowed[row], own_maps)


def draft(
    pipeline: Pipeline,
    number: int,
    image: Input,
    labelled: Tensor,
    evidence: Tensor,
    allowed: Tensor,
    maps: Tensor | None,
) -> Result:
    """One image's tensors as a result. Classes are present so far if a rule or a true tag says so."""
    present = allowed & pipeline.presence.fitted if image.true_tags is None else allowed
    mask, confidence = labelled.numpy()
    return Result(
        number, mask, confidence, evidence.numpy(), allowed.numpy(), present.numpy(), image.no_data, maps
    )


def allowed_in(
    pipeline: Pipeline, inputs: Sequence[Input], evidence: Tensor, by_rules: bool = True
) -> Tensor:
    """`Pipeline.allowed` (N, C), except that true tags decide where they are given."""
    allowed = pipeline.allowed(evidence, by_rules)
    for row, image in enumerate(inputs):
        if image.true_tags is not None:
            allowed[row] = False
            allowed[row, list(image.true_tags)] = True
    return allowed


def finish_planes(pipeline: Pipeline, seen: Seen, allowed: Tensor, with_maps: bool) -> Planes:
    """Average, refine and sharpen only the planes whose peak is above the threshold.

    Those steps only average a plane's values, so no other class can reach the mask. The cost then follows the
    classes in an image, not the classes that the model knows.
    """
    settings, images, device = pipeline.settings, seen.stack.images, seen.logits[0].device
    contends = seen.evidence[..., 1] > settings.cutoff - _ROUNDING
    wanted = contends if with_maps else contends & allowed
    classes = (~wanted).byte().argsort(dim=1, stable=True)[:, : max(1, int(wanted.sum(dim=1).max()))]
    values = (classes + 1) * (contends & allowed).gather(1, classes)
    classes, values = upload(torch.stack([classes, values]), device)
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
