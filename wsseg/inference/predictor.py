"""A trained model: images in; masks, probabilities, tags and boxes out."""

from __future__ import annotations

import copy
import dataclasses
import functools
import itertools
import math
import os
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from wsseg.config.inference import MIN_TILE, InferenceSettings
from wsseg.data import PixelFormat, read_photo
from wsseg.inference import sam, tiles
from wsseg.inference.batches import Seen, look_at, look_in_order
from wsseg.inference.finishing import Finished, finish_batches
from wsseg.inference.images import ImageLike, Photo, Reader
from wsseg.inference.masks import contenders, label_pixels
from wsseg.inference.overlay import draw_overlay
from wsseg.inference.pipeline import Pipeline
from wsseg.inference.prediction import Extras, Prediction
from wsseg.inference.regions import absorb_specks, find_boxes
from wsseg.inference.replays import ReplayedPipeline, can_replay
from wsseg.inference.views import WORKING_SIDE, Shape, resize_photos, shape_of, working_shape
from wsseg.models import Network

_READ_AHEAD = 64  # files, for a GPU
_DECODED_MARGIN = 1.5  # a JPEG keeps this many times the pixels, a side, that any step looks at
_FAR_LARGER = 3  # than the training images
_FAR_LARGER_THAN_SIZE = 8  # where their size is not known


class Labelled(NamedTuple):
    """One image's result as tensors, on any device."""

    mask: Tensor  # uint8 (H, W)
    confidence: Tensor  # uint8 (H, W): on objects, their probability times 255
    maps: Tensor  # float32 (C, h, w), at the image's `working_shape`
    tags: Tensor  # float32 (C,)


class Predictor:
    """A trained model, from `wsseg.load`. `predict`, `predict_many`, `classes` and `settings` are public.

    The network runs on the device that its weights are on, and is left in the mode it was found in.
    `pixels` is how the training images were read, and `image_side` their typical long side.
    """

    def __init__(
        self,
        network: Network,
        classes: Sequence[str],
        settings: InferenceSettings,
        pixels: PixelFormat | None = None,
        image_side: int | None = None,
    ) -> None:
        self.network = network
        self.classes = tuple(classes)
        self.settings = settings
        self.pixels, self.image_side = pixels or PixelFormat(), image_side
        self._latest_maps: Tensor | None = None
        self._warned = False

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    def predict(self, image: ImageLike) -> Prediction:
        """The mask, tags and boxes of one image.

        Args:
            image: A path, a PIL image, a NumPy array or a tensor. Arrays and tensors are grey, RGB or RGBA,
                with channels first or last, as uint8 or as floats from 0 to 1. uint16, and other values
                in the training images' own range, are scaled as those were.

        Example:
            >>> mask = wsseg.load("runs/pets").predict("cat.jpg").mask  # uint8 (H, W)
        """
        [prediction] = self._predictions([self.reader.read(image)])
        return prediction

    def predict_many(self, images: Iterable[ImageLike]) -> Iterator[Prediction]:
        """Each image's prediction, lazily and in order. Files are read ahead, and batched on a GPU.

        Args:
            images: Any iterable of what `predict` takes, of any sizes. One that cannot be read raises its
                error in its turn, after the predictions before it.

        Example:
            >>> masks = [prediction.mask for prediction in model.predict_many(Path("photos").glob("*.jpg"))]
        """
        if isinstance(images, str | os.PathLike):
            raise ValueError(
                f"predict_many takes several images, such as a list of paths, but got '{images}'."
            )
        faults: list[Exception] = []

        def photos() -> Iterator[Photo]:
            for photo in self.read(images):
                if isinstance(photo, Exception):
                    faults.append(photo)
                    return
                yield photo

        yield from self._predictions(photos())
        if faults:
            raise faults[0]

    def with_settings(self, **changes: Any) -> Predictor:
        """A predictor that shares everything else with this one. None is a value like any other."""
        other = copy.copy(self)
        other.settings = dataclasses.replace(self.settings, **changes)
        return other

    def read(self, images: Iterable[ImageLike | Photo]) -> Iterator[Photo | Exception]:
        """Each image as this model reads it, or the error that says why it cannot be read."""
        return self.reader.read_ahead(images, _READ_AHEAD if self.device.type == "cuda" else 2)

    def label(
        self, photos: Iterable[Tensor | Photo], all_maps: bool = False, clean: bool = True
    ) -> Iterator[Labelled]:
        """Each uint8 image's (3, H, W) result, in order, with every test-time setting applied.

        `all_maps` keeps the maps of the classes that `min_tag_probability` leaves out of the mask, unless
        the image is tiled. `clean=False` leaves `min_region` to the caller, who may have workers for it.
        """
        settings = self.settings
        shapes: dict[int, Shape] = {}
        pixels, turns = self._pixels(photos, shapes), map(shapes.pop, itertools.count())

        def whole(maps: Tensor, shown: Tensor, tags: Tensor) -> Labelled:
            mask, confidence = label_pixels(shown, next(turns), settings.cutoff)
            return Labelled(mask, confidence, maps, tags)

        def tiled(photo: Tensor) -> Labelled:
            shape = next(turns)
            small = working_shape(shape, settings.size)
            return Labelled(*tiles.label_pieces(self._blend(photo), shape, small, settings.cutoff))

        found = map(tiled, pixels) if settings.tile else itertools.starmap(whole, self._see(pixels, all_maps))
        for result in found:
            yield result._replace(mask=self._cleaned(result.mask)) if clean else result

    def finish(self, photos: Iterable[Tensor | Photo], many: bool = False) -> Iterator[Finished]:
        """The masks of `label(photos, clean=False)` in any order, which lets a GPU work without a pause.

        For `many` images, it pays to record the network's launches.
        """
        if self.settings.tile or self.settings.sharpen:
            for number, found in enumerate(self.label(photos, clean=False)):
                yield Finished(
                    number, *(each.cpu().numpy() for each in (found.mask, found.confidence, found.tags))
                )
            return
        kind = ReplayedPipeline if many and can_replay(self.network) else Pipeline
        pipeline = kind(self.network, self.settings)
        shapes: dict[int, Shape] = {}
        batches = look_at(pipeline, len(self.classes), self._pixels(photos, shapes), self.device)
        yield from finish_batches(pipeline, batches, shapes.pop)

    def stream(self, photos: Iterable[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """For each uint8 photo (3, H, W), in order: its maps (C, h, w) and tag probabilities (C,).

        Both are float32 on the device, and (h, w) is the photo's `working_shape`. Some photos are read ahead,
        but only one photo's maps are made at a time, so memory does not grow with the number of photos.
        """
        if self.settings.tile:
            return ((result.maps, result.tags) for result in self.label(photos, clean=False))
        return ((maps, tags) for _, maps, tags in self._see(photos))

    def maps(self, photos: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """All of `stream(photos)` at once."""
        return list(self.stream(photos))

    def mask(self, maps: Tensor, shape: Sequence[int]) -> Tensor:
        """One photo's maps (C, h, w) -> its uint8 mask of `shape` (H, W). Only `label` has tiles' detail."""
        return self._cleaned(label_pixels(maps, (shape[0], shape[1]), self.settings.cutoff)[0])

    @property
    def reader(self) -> Reader:
        settings = self.settings
        if settings.tile or self.pixels.legacy:
            return Reader(self.pixels)
        largest = max(
            WORKING_SIDE, settings.size * max(1, *settings.scales), sam.SIDE if settings.sharpen else 0
        )
        return Reader(self.pixels, _DECODED_MARGIN * largest, settings.stretch)

    def _see(
        self, photos: Iterable[Tensor], all_maps: bool = False
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """For each photo or window, seen whole: `label`'s maps, the maps that make its mask, and its tags."""
        settings, pipeline = self.settings, Pipeline(self.network, self.settings)
        for seen in look_in_order(pipeline, len(self.classes), photos, self.device):
            maps, tags = self._maps(pipeline, seen, all_maps), seen.tags[0]
            shown = pipeline.filter(maps, tags) if all_maps else maps
            if settings.sharpen:
                shown = sam.sharpen(seen.stacks[0][0], shown, settings.cutoff)
            yield maps if all_maps else shown, shown, tags

    def _maps(self, pipeline: Pipeline, seen: Seen, all_maps: bool) -> Tensor:
        """One photo's maps (C, h, w). Only planes that pass the threshold need refining."""
        [photos] = seen.stacks
        maps = pipeline.average(seen.logits, shape_of(photos))
        maps = maps if all_maps else pipeline.filter(maps, seen.tags)
        if self.settings.refines and len(planes := contenders(maps, self.settings.cutoff)):
            maps[:, planes] = pipeline.refine(
                maps[:, planes], resize_photos(photos, shape_of(maps), maps.device)
            )
        return maps[0]

    def _pixels(self, photos: Iterable[Tensor | Photo], shapes: dict[int, Shape]) -> Iterator[Tensor]:
        """Each image's pixels. Its own shape goes into `shapes`, under its number."""
        for number, photo in enumerate(photos):
            shapes[number] = shape_of(photo) if isinstance(photo, Tensor) else photo.shape
            self._warn_if_shrunk(max(shapes[number]))
            yield photo if isinstance(photo, Tensor) else photo.pixels

    def _blend(self, photo: Tensor) -> Iterator[tiles.Piece]:
        tile, whole = self.settings.tile, self.with_settings(tile=None)
        assert tile is not None
        values = len(self.classes) * math.prod(working_shape((tile, tile), self.settings.size))
        return tiles.blend(photo, tile, whole.stream, values, self.device)

    def _cleaned(self, mask: Tensor) -> Tensor:
        least = self.settings.least_region(shape_of(mask))
        return torch.from_numpy(absorb_specks(mask.cpu().numpy(), least)).to(mask.device) if least else mask

    def _warn_if_shrunk(self, side: int) -> None:
        size, usual = self.settings.size, self.image_side
        limit = _FAR_LARGER * max(usual, size) if usual else _FAR_LARGER_THAN_SIZE * size
        if side > limit and not (self.settings.tile or self._warned):
            self._warned = True
            known = f"those trained on (about {usual})" if usual else "the network's input"
            warnings.warn(
                f"An image of {side} pixels is far larger than {known}, and is shrunk to {size}, so small "
                f"things will be missed. If they matter, add tile={max(usual or size, MIN_TILE)}.",
                stacklevel=2,
            )

    def _predictions(self, photos: Iterable[Photo]) -> Iterator[Prediction]:
        waiting: deque[Photo] = deque()  # itertools.tee would keep dozens of finished photos

        def noted() -> Iterator[Photo]:
            for photo in photos:
                waiting.append(photo)
                yield photo

        for mask, confidence, maps, tags in self.label(noted()):
            photo, values = waiting.popleft(), mask.cpu().numpy()
            self._latest_maps = maps  # a list of predictions must not hold every image's
            extras = Extras(
                functools.partial(self._probabilities, photo, weakref.ref(maps)),
                functools.partial(self._overlay, photo),
            )
            boxes = find_boxes(
                values, confidence.cpu().numpy(), self.classes, self.settings.view_area(photo.shape)
            )
            yield Prediction(values, ranked(self.classes, tags.tolist()), boxes, extras)

    def _probabilities(self, photo: Photo, kept: Callable[[], Tensor | None]) -> NDArray[np.float32]:
        if self.settings.tile:
            planes = torch.empty((len(self.classes), *photo.shape))
            for piece in self._blend(photo.pixels):
                planes[:, piece.rows, piece.columns] = piece.maps.cpu()
        else:
            if (maps := kept()) is None:
                [(maps, _)] = self.stream([photo.pixels])
            planes = F.interpolate(maps[None].cpu(), photo.shape, mode="bilinear")[0]
        return planes.clamp_(0, 1).numpy()

    def _overlay(self, photo: Photo, mask: NDArray[np.uint8]) -> Image.Image:
        return draw_overlay(
            read_photo(photo.file, self.pixels) if photo.file else photo.pixels, mask, self.classes
        )


def ranked(classes: Sequence[str], probabilities: Sequence[float]) -> dict[str, float]:
    return dict(sorted(zip(classes, probabilities, strict=True), key=lambda tag: -tag[1]))
