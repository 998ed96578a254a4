"""One pass of a model over a set, which keeps a few vectors for each image."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from wsseg.data import Record
from wsseg.inference.predictor import Predictor
from wsseg.method.tag_noise import pool
from wsseg.models import Features
from wsseg.models.canvas import letterbox
from wsseg.models.store import FeatureStore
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
    predictor: Predictor,
    records: Sequence[Record],
    asked: Mapping[int, Sequence[int]] | None = None,
    side: int | None = None,
) -> Iterator[Sketch]:
    """Each record's sketch, lazily. `pooled` takes no account of the heads, so they memorised none of it.

    Args:
        predictor: The model.
        records: With the model's class numbers.
        asked: By index, the classes whose doubts are kept. The default is each record's tags.
        side: At which images are seen. With the run's `data.crop_size`, a CPU finds their features on disk.
    """
    multiple = predictor.network.size_multiple
    side = max(1, min(side or predictor.settings.size, _MAX_SIDE) // multiple) * multiple
    by_image = map_ahead(
        lambda record: _canvases(record.read_photo(), side, predictor.settings.tile), records
    )
    canvases = ((index, canvas) for index, own in enumerate(by_image) for canvas in own)
    for index, results in itertools.groupby(_run(predictor, canvases), key=lambda result: result[0]):
        _, features, maps = zip(*results, strict=True)
        labels = records[index].tags if asked is None else asked.get(index, ())
        yield _sketch(torch.cat(features, dim=1), torch.cat(maps, dim=1), labels)


def _canvases(image: Tensor, side: int, tile: int | None) -> list[Tensor]:
    """The uint8 image, or each of its tiles, as a square: one shape makes full batches."""
    rows, columns = (math.ceil(length / (tile or length)) for length in image.shape[1:])
    windows = (
        window for strip in image.tensor_split(rows, dim=1) for window in strip.tensor_split(columns, dim=2)
    )
    return [letterbox(window, side, stretch=True)[0] for window in windows]


def _run(
    predictor: Predictor, canvases: Iterator[tuple[int, Tensor]]
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """For each canvas: its image's index, its features (D, P) and its maps (C, P) at the same P places."""
    network, store = predictor.network, FeatureStore(predictor.network)
    while batch := list(itertools.islice(canvases, _GPU_BATCH if predictor.device.type == "cuda" else 1)):
        indices, pixels = zip(*batch, strict=True)
        with predictor.evaluating():
            images = torch.stack(pixels).to(predictor.device, memory_format=torch.channels_last)
            if images.is_cpu and network.num_layers:  # in the form that training stores
                features = Features.from_tokens(store.tokens(images).float(), network.backbone.channels)
            else:
                features = store.encode(images / 255)
            logits, _ = network.decode(features, images / 255)
        _, _, height, width = features.deep.shape
        maps = F.adaptive_avg_pool2d(logits.float().sigmoid(), (height, width))
        yield from zip(indices, features.deep.float().flatten(2), maps.flatten(2), strict=True)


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
