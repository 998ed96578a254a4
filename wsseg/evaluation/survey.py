"""One pass of a model over a set, which keeps a few vectors for each image."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from wsseg.data import Record
from wsseg.inference.predictor import Predictor
from wsseg.inference.views import resize_photo
from wsseg.method.tag_noise import pool
from wsseg.workers import map_ahead

_MAX_SIDE = 448
_GPU_BATCH = 32
_PLACES = 48  # kept for an image and a class
_ABSENT, _SURE_WEIGHT = 0.02, 0.05


class Doubts(NamedTuple):
    """Where the model is unsure of one class in one image. D counts channels."""

    features: Tensor  # float16 (K, D), of places drawn by their doubt
    amount: float  # the mean doubt of all places


class Sketch(NamedTuple):
    """One image, on the CPU."""

    pooled: Tensor  # float16 (3 D,): each channel's mean, highest and lowest value
    doubts: dict[int, Doubts]  # by class


def survey(
    predictor: Predictor, records: Sequence[Record], asked: Mapping[int, Sequence[int]] | None = None
) -> Iterator[Sketch]:
    """Each record's sketch, lazily. It keeps the doubts of the record's tags, or of those `asked` by index.

    Pooling takes no account of the heads, so `pooled` holds nothing that they have memorised.
    """
    views = (
        (index, view)
        for index, photo in enumerate(map_ahead(lambda record: record.read_photo(), records))
        for view in _views(predictor, photo)
    )
    for index, results in itertools.groupby(_run(predictor, views), key=lambda result: result[0]):
        _, features, maps = zip(*results, strict=True)
        labels = records[index].tags if asked is None else asked.get(index, ())
        yield _sketch(torch.cat(features, dim=1), torch.cat(maps, dim=1), labels)


def _views(predictor: Predictor, photo: Tensor) -> Iterator[Tensor]:
    """The image, or each of its tiles, as a square: one shape makes full batches."""
    multiple, settings = predictor.network.size_multiple, predictor.settings
    side = max(1, min(settings.size, _MAX_SIDE) // multiple) * multiple
    rows, columns = (math.ceil(length / (settings.tile or length)) for length in photo.shape[1:])
    for strip in photo.tensor_split(rows, dim=1):
        for window in strip.tensor_split(columns, dim=2):
            yield resize_photo(window, (side, side), predictor.device)


def _run(predictor: Predictor, views: Iterable[tuple[int, Tensor]]) -> Iterator[tuple[int, Tensor, Tensor]]:
    """For each view: its image's index, its features (D, P) and its maps (C, P) at the same P places."""
    network, on_gpu, views = predictor.network.eval(), predictor.device.type == "cuda", iter(views)
    bfloat16 = on_gpu and torch.cuda.get_device_capability(predictor.device) >= (8, 0)
    outputs: list[Any] = []
    while batch := list(itertools.islice(views, _GPU_BATCH if on_gpu else 1)):
        indices, images = zip(*batch, strict=True)
        with (
            network.backbone.register_forward_hook(lambda _module, _inputs, output: outputs.append(output)),
            torch.no_grad(),
            torch.autocast(predictor.device.type, torch.bfloat16, enabled=bfloat16),
        ):
            logits, _ = network(torch.stack(images).contiguous(memory_format=torch.channels_last))
        features = outputs.pop().deep.float()
        maps = F.adaptive_avg_pool2d(logits.float().sigmoid(), features.shape[2:])
        yield from zip(indices, features.flatten(2), maps.flatten(2), strict=True)


def _sketch(features: Tensor, maps: Tensor, labels: Iterable[int]) -> Sketch:
    return Sketch(pool(features).half().cpu(), {label: _doubts(features, maps[label]) for label in labels})


def _doubts(features: Tensor, shares: Tensor) -> Doubts:
    """Doubt peaks below a half, as tags leave masks too small. A sure place of the class counts a little."""
    weights = (shares.sqrt() * (1 - shares) + _SURE_WEIGHT * shares) * (shares > _ABSENT) + 1e-6 * shares
    places = evenly_by_weight(weights.cpu(), _PLACES)
    return Doubts(features.T[places].half().cpu(), float(weights.mean()))


def evenly_by_weight(weights: Tensor, count: int) -> Tensor:
    """`count` indices, among which each of `weights` (N,) has its share, with no chance in it."""
    sums = weights.double().cumsum(dim=0)
    return torch.searchsorted(sums, (torch.arange(count) + 0.5) / count * sums[-1]).clamp(max=len(sums) - 1)
