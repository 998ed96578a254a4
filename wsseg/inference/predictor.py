"""A trained model: images in; masks, probabilities, tags and boxes out."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import os
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from wsseg.config.fields import did_you_mean
from wsseg.config.inference import MIN_TILE, InferenceSettings
from wsseg.data import PixelFormat, read_quietly
from wsseg.inference import sam
from wsseg.inference.batches import Batcher
from wsseg.inference.evaluating import evaluating
from wsseg.inference.images import ImageLike, Input, Reader, Source
from wsseg.inference.masks import draft_whole
from wsseg.inference.overlay import draw_overlay
from wsseg.inference.pipeline import Pipeline
from wsseg.inference.prediction import Extras, Prediction, Result, cleaned, ranked
from wsseg.inference.regions import Regions
from wsseg.inference.tiles import blend_images, draft_tiled
from wsseg.inference.views import WORKING_SIDE, shape_of, upsampled_rows
from wsseg.models import Network
from wsseg.models.store import FeatureStore
from wsseg.workers import map_ahead

_DECODED_MARGIN = 1.5  # a JPEG keeps this many times the pixels, a side, that any step looks at
_FAR_LARGER = 3  # than the training images
_FAR_LARGER_THAN_SIZE = 8  # where their size is not known


@dataclasses.dataclass(eq=False, repr=False)
class Predictor:
    """A trained model, from `wsseg.load`. `predict`, `predict_many`, `classes` and `settings` are public.

    The network runs on the device that its weights are on, and is left in the mode it was found in.
    """

    network: Network
    classes: Sequence[str]
    settings: InferenceSettings
    pixels: PixelFormat = PixelFormat()  # how the training images were read
    image_side: int | None = None  # their typical long side
    presence: Mapping[str, Any] | None = None  # as in a checkpoint
    reduces_jpegs: bool = True  # large ones, as they are decoded

    def __post_init__(self) -> None:
        self.classes = tuple(self.classes)
        self._latest_maps: Tensor | None = None
        self._has_warned = False

    def predict(self, image: ImageLike, true_tags: Collection[str] | None = None) -> Prediction:
        """The mask, tags and boxes of one image.

        Args:
            image: A path, a PIL image, a NumPy array or a tensor. Arrays and tensors are grey, RGB or RGBA,
                with channels first or last, as uint8 or as floats from 0 to 1. uint16, and other values
                in the training images' own range, are scaled as those were.
            true_tags: The classes that the image is known to show. The mask is then limited to them.

        Example:
            >>> mask = wsseg.load("runs/pets").predict("cat.jpg").mask  # uint8 (H, W)
        """
        [prediction] = self._predictions(
            [self.reader.read(image)._replace(true_tags=self._indices(true_tags))]
        )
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
        with self._reading(images) as inputs:
            yield from self._predictions(inputs)

    # For the rest of wsseg

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    @property
    def pipeline(self) -> Pipeline:
        rules = self.presence["rules"] if self.presence else [None] * len(self.classes)
        return Pipeline(self.network, self.settings, rules)

    @property
    def reader(self) -> Reader:
        settings = self.settings
        if settings.tile or not self.reduces_jpegs:
            return Reader(self.pixels)
        largest = max(
            WORKING_SIDE, settings.size * max(1, *settings.scales), sam.SIDE if settings.sharpen else 0
        )
        return Reader(self.pixels, _DECODED_MARGIN * largest, settings.stretch)

    def with_settings(self, **changes: Any) -> Self:
        """A predictor that shares everything else with this one. None is a value like any other."""
        return dataclasses.replace(self, settings=dataclasses.replace(self.settings, **changes))

    def with_presence(self, presence: Mapping[str, Any] | None) -> Self:
        return dataclasses.replace(self, presence=presence)

    def with_feature_store(self) -> Self:
        """For images that will be seen again: on a CPU, the backbone's features are kept on disk.

        The masks stay the same, as long as the backbone's weights do.
        """
        network = copy.copy(self.network)
        network.encode = FeatureStore(self.network).encode  # type: ignore[method-assign, assignment]
        return dataclasses.replace(self, network=network)

    def segment(
        self,
        images: Iterable[Source],
        true_tags: Iterable[Collection[int] | None] | None = None,
        *,
        maps: bool = False,
        ordered: bool = True,
    ) -> Iterator[Result]:
        """Each image's result, lazily, with every test-time setting applied.

        Args:
            images: Paths; records; or uint8 tensors (3, H, W), which are taken with no range or bands.
            true_tags: For each image, the indices of the only classes that may enter its mask.
            maps: Whether to make `Result.maps`.
            ordered: If not, a GPU runs fewer short batches.
        """
        as_read = (Input(each, shape_of(each)) if isinstance(each, Tensor) else each for each in images)
        with self._reading(as_read) as inputs:
            pairs = zip(inputs, itertools.repeat(None) if true_tags is None else true_tags, strict=False)
            tagged = (image._replace(true_tags=tags) for image, tags in pairs)
            yield from self._cleaned(self.drafts(tagged, maps=maps, ordered=ordered))

    def drafts(
        self, inputs: Iterable[Input], *, maps: bool = False, ordered: bool = True, record: bool = False
    ) -> Iterator[Result]:
        """The device's share of `segment`, for a caller whose own workers read, and call `cleaned`."""
        if self.settings.tile:
            return draft_tiled(Batcher(self.pipeline, self.device, record=record), inputs, maps)
        batcher = Batcher(self.pipeline, self.device, ordered, record)
        return draft_whole(batcher, map(self._warn_if_shrunk, inputs), maps)

    def full_maps(
        self, image: Input, maps: Tensor | None, dtype: torch.dtype = torch.float32
    ) -> NDArray[Any]:
        """(C, H, W), at the image's own size. With tiles, or with no `maps` given, it is seen again."""
        full = torch.empty((len(self.classes), *image.size), dtype=dtype)
        if self.settings.tile:
            for _, pieces in blend_images(Batcher(self.pipeline, self.device), [image]):
                for piece in pieces:
                    full[:, piece.rows, piece.columns] = piece.maps
        else:
            maps = next(self.drafts([image], maps=True)).maps if maps is None else maps
            for plane, small in zip(full, maps, strict=True):  # type: ignore[arg-type]
                plane[:] = upsampled_rows(small, image.size, slice(0, image.size[0]))
        if image.no_data is not None:
            full.masked_fill_(torch.from_numpy(image.no_data), 0)
        return full.clamp_(0, 1).numpy()

    def evaluating(self) -> contextlib.AbstractContextManager[None]:
        """A context in which the network computes as it does in prediction."""
        return evaluating(self.network, self.device)

    @contextlib.contextmanager
    def _reading(self, images: Iterable[Source]) -> Iterator[Iterator[Input]]:
        """The images before the first that cannot be read. Its error waits until those are done with."""
        faults: list[Exception] = []

        def readable() -> Iterator[Input]:
            for image in self.reader.read_ahead(images, self.device):
                if isinstance(image, Exception):
                    return faults.append(image)
                yield image

        yield readable()
        if faults:
            raise faults[0]

    def _cleaned(self, drafts: Iterable[Result]) -> Iterator[Result]:
        def size(draft: Result) -> int:
            return 3 * draft.mask.size + (0 if draft.maps is None else draft.maps.nbytes)

        workers = None if self.device.type == "cuda" else 0  # a CPU's cores are busy with the network
        return map_ahead(functools.partial(cleaned, settings=self.settings), drafts, workers, size=size)

    def _predictions(self, inputs: Iterable[Input]) -> Iterator[Prediction]:
        waiting: deque[Input] = deque()  # itertools.tee would keep dozens of finished images

        def noted() -> Iterator[Input]:
            for image in inputs:
                waiting.append(image)
                yield image

        for result in self._cleaned(self.drafts(noted(), maps=not self.settings.tile)):
            image, regions = waiting.popleft(), Regions(result.mask, result.confidence)
            self._latest_maps = result.maps  # a list of predictions must not hold every image's
            kept = weakref.ref(result.maps) if result.maps is not None else lambda: None
            shares = regions.areas_by_class(len(self.classes)) / result.data_pixels
            yield Prediction(
                result.mask,
                ranked(self.classes, result.tags.tolist()),
                regions.boxes(self.classes, self.settings.view_area(image.size)),
                dict(zip(self.classes, result.present.tolist(), strict=True)),
                dict(zip(self.classes, shares.tolist(), strict=True)),
                Extras(
                    functools.partial(self._probabilities, image, kept, result.allowed),
                    functools.partial(self._overlay, image),
                ),
            )

    def _probabilities(
        self, image: Input, kept: Callable[[], Tensor | None], allowed: NDArray[np.bool_]
    ) -> NDArray[np.float32]:
        maps = self.full_maps(image, kept())
        maps[~allowed] = 0
        return maps

    def _overlay(self, image: Input, mask: NDArray[np.uint8]) -> Image.Image:
        whole = read_quietly(image.reduced_from, self.pixels) if image.reduced_from else image.pixels
        return draw_overlay(whole, mask, self.classes)

    def _indices(self, names: Collection[str] | None) -> list[int] | None:
        if names is None:
            return None
        names = [names] if isinstance(names, str) else names
        for name in names:
            if name not in self.classes:
                raise ValueError(f"The model has no class {name!r}.{did_you_mean(str(name), self.classes)}")
        return [self.classes.index(name) for name in names]

    def _warn_if_shrunk(self, image: Input) -> Input:
        side, size, usual = max(image.size), self.settings.size, self.image_side
        limit = _FAR_LARGER * max(usual, size) if usual else _FAR_LARGER_THAN_SIZE * size
        if side > limit and not self._has_warned:
            self._has_warned = True
            known = f"those trained on (about {usual})" if usual else "the network's input"
            warnings.warn(
                f"An image of {side} pixels is far larger than {known}, and is shrunk to {size}, so small "
                f"things will be missed. If they matter, add tile={max(usual or size, MIN_TILE)}.",
                stacklevel=2,
            )
        return image
