"""Before the first step: fitting ensemble seeds to a sample of the training images."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from wsseg.evaluation.training_set import tag_matrix
from wsseg.method.refiners import LevelByArea
from wsseg.method.seeds.ensemble import EnsembleSeeds
from wsseg.method.seeds.evidence import Reducer, Sample, Tokens, draw_images
from wsseg.method.seeds.labelled import Labelled
from wsseg.method.targets import resize
from wsseg.models.defaults import read_option
from wsseg.models.features import MASK_STRIDE
from wsseg.training.augment import Crop
from wsseg.training.batches import Batch
from wsseg.training.cache import device_bytes
from wsseg.training.defaults import FOR_LARGE_THINGS, FOR_SMALL_THINGS
from wsseg.training.labels import has_outlines, known_pixels

if TYPE_CHECKING:
    from wsseg.training.feed import Feed
    from wsseg.training.module import WeakSegmenter

_MOST_IMAGES = {True: 4096, False: 1024}  # by whether the run is on a GPU
_SHARE_OF_MEMORY = 0.16
_IMAGES_FOR_PCA = 96
_MOST_LABELLED, _MOST_BESIDE_LABELLED = 128, 256
_USUAL_SMOOTHING = read_option("model", "dinov2_small")["smoothing_steps"]  # any other is the user's choice
_SMOOTHING_OF_LARGE_THINGS = 6  # Averaging over like places would dissolve small ones.
_IMAGES_FOR_SURE_TAGS = 2_000  # With fewer, the tag head doubts too many classes that are there.
_THRESHOLD_OF_OUTLINED_THINGS = 0.38  # The usual, lower one makes up for seeds that show too little.
_SPECK, _SPECK_LIMITS = 0.025, (2e-4, 3e-3)  # of the smallest class's area; of an image


def fit_seeds(module: WeakSegmenter, feed: Feed) -> Callable[[Batch], Tensor] | None:
    """A function from a batch to its seeds (N, C, h, w); None if the trainer was asked to stop meanwhile.

    It depends only on the images, the frozen backbone and the data's seed, so a resumed run makes it anew.
    """
    seeds, backbone, trainer = module.seeds, module.network.backbone, module.trainer
    assert isinstance(seeds, EnsembleSeeds)
    generator = torch.Generator().manual_seed(0 if feed.data is None else feed.data.seed)
    on_gpu = module.device.type == "cuda"
    image_bytes = 2 * backbone.channels * (feed.canvas_side // backbone.stride) ** 2 * (2 if on_gpu else 4)
    room = int(_SHARE_OF_MEMORY * device_bytes(module.device) / image_bytes)
    count = max(_IMAGES_FOR_PCA, min(_MOST_IMAGES[on_gpu], room))

    on_host = itertools.takewhile(lambda _: not trainer.should_stop, _sample_batches(feed, count, generator))
    batches = ({name: value.to(module.device) for name, value in batch.items()} for batch in on_host)
    with torch.no_grad(), torch.autocast(module.device.type, enabled=False):
        gathered = _gather(feed, batches, count)
        if gathered is None or trainer.should_stop:
            return None
        sample, reducer = gathered
        seeds.fit(sample, reducer, module.has_background, generator)

    records = [] if feed.data is None else feed.data.train_records
    _adapt(module, seeds, len(records or sample.tags), has_outlines(records))

    def make(batch: Batch) -> Tensor:
        layers = feed.layers_of(batch)
        with torch.no_grad(), torch.autocast(module.device.type, enabled=False):
            return seeds.make(reducer(layers), batch["tags"]).half()

    return make


def _adapt(module: WeakSegmenter, seeds: EnsembleSeeds, num_images: int, is_outlined: bool) -> None:
    """Suit the refiners and the test-time settings to what the seeds have found."""
    for refiner in module.refiners:
        if isinstance(refiner, LevelByArea):
            refiner.has_outline = module.has_background
    areas = seeds.areas[seeds.areas > 0]
    if not len(areas):
        return
    if module.network.spec["smoothing_steps"] == _USUAL_SMOOTHING:
        module.network.spec["smoothing_steps"] = 0 if seeds.are_small else _SMOOTHING_OF_LARGE_THINGS
    measured = {
        "min_region": round(float((_SPECK * areas.min()).clamp(*_SPECK_LIMITS)), 5),
        **(FOR_SMALL_THINGS if seeds.are_small else FOR_LARGE_THINGS),
    }
    if not seeds.are_small and num_images >= _IMAGES_FOR_SURE_TAGS:
        measured["min_tag_probability"] = 0.5
    if seeds.are_small and is_outlined:
        measured["threshold"] = _THRESHOLD_OF_OUTLINED_THINGS
    module.inference |= {key: value for key, value in measured.items() if module.inference.get(key) is None}


def _sample_batches(feed: Feed, count: int, generator: torch.Generator) -> Iterable[Batch]:
    """Batches of `count` images or more, if there are so many. Those with labels come first."""
    if feed.data is None:
        return feed.plain_batches(about=count)
    tags = torch.from_numpy(tag_matrix(feed.data.train_records, len(feed.data.classes))).float()
    chosen = draw_images(tags, count, generator)
    if feed.labels is not None:
        labelled = feed.labels.images
        labelled = labelled[
            torch.randperm(len(labelled), generator=generator)[: _count_labelled(feed, count)]
        ]
        chosen = torch.cat([labelled, chosen[~torch.isin(chosen, labelled)]])[:count]
    return feed.data.in_order(None if feed.sources.has_images else feed.canvas_side, feed.stretch, chosen)


def _gather(feed: Feed, batches: Iterator[Batch], count: int) -> tuple[Sample, Reducer] | None:
    first: list[Batch] = []
    while sum(len(batch["tags"]) for batch in first) < _IMAGES_FOR_PCA and (batch := next(batches, None)):
        first.append(batch | {"features": feed.sources.get("features", batch)})
    if not first:
        return None
    reducer = Reducer(feed.layers_of({"features": torch.cat([batch["features"] for batch in first])}))

    tables: list[Tensor] = []
    few, images, wanted, filled = [], [], _count_labelled(feed, count), 0
    count = count if feed.data is None else min(count, len(feed.data.train_records))
    for batch in itertools.chain(first, batches):
        parts = (*reducer(feed.layers_of(batch)), batch["tags"])
        tables = tables or [part.new_empty((count, *part.shape[1:])) for part in parts]
        for table, part in zip(tables, parts, strict=True):
            table[filled : filled + len(part)] = part[: count - filled]
        if wanted and filled < wanted + _MOST_BESIDE_LABELLED:
            side = -(-feed.canvas_side // MASK_STRIDE)
            images.append(resize(feed.sources.get("image", batch) / 255, side, antialias=True))
        if filled < wanted:
            few.append(_labelled(feed, batch, images[-1]))
        filled = min(count, filled + len(batch["tags"]))
        if filled == count:
            break
    deep, joint, tags = (table[:filled] for table in tables)
    if not few:
        return Sample(Tokens(deep, joint), tags), reducer
    labelled = Labelled(*(torch.cat(field)[:wanted] for field in zip(*few, strict=True)))
    return Sample(Tokens(deep, joint), tags, labelled, torch.cat(images)[:filled]), reducer


def _count_labelled(feed: Feed, count: int) -> int:
    """In a sample of `count` images."""
    return 0 if feed.labels is None else min(len(feed.labels.images), count // 2, _MOST_LABELLED)


def _labelled(feed: Feed, batch: Batch, images: Tensor) -> Labelled:
    assert feed.labels is not None
    inputs = batch | feed.labels.of(batch["index"])
    known = known_pixels(inputs, Crop.whole(torch.ones_like(batch["draws"][:, :2])), images.shape[2])
    assert known is not None
    return Labelled.of(images, batch["tags"], known, inputs["is_boxed"])
