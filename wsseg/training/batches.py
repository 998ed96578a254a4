"""Training batches as a pure function of the seed and the position in the run.

Nothing here has state, so neither the number of workers nor a resume can change what a step sees.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from wsseg.data import Record
from wsseg.evaluation.training_set import tag_matrix
from wsseg.training.canvas import letterbox

# "index" (N,), "tags" (N, C) and "draws" (N, 16); unless cached, uint8 canvases "image" (N, 3, S, S), and the
# "sizes" (N, 2) that the images cover on them.
Batch = dict[str, Tensor]

DRAWS_PER_IMAGE = 16
ORDER_STREAM, DRAW_STREAM = 0, 1
_IMAGES_PER_LABELLED = 8  # A batch holds at least one labelled image in this many, if there are any.
_BALANCE, _MOST_REPEATS = 0.7, 12  # the power of a tag's rarity by which its images are repeated; its limit
_OVERSHOOT = 0.25  # Bicubic resizing and added noise leave values a little outside 0 to 1.


@lru_cache(maxsize=8)
def shuffled(seed: int, epoch: int, num_images: int) -> np.ndarray:
    return np.random.default_rng([seed, ORDER_STREAM, epoch]).permutation(num_images)


def image_order(seed: int, position: int, batch_size: int, num_images: int) -> np.ndarray:
    """The (batch_size,) images of batch number `position`, cut from an endless chain of shuffles."""
    first_epoch, offset = divmod(position * batch_size, num_images)
    pieces = []
    for epoch in range(first_epoch, first_epoch + (offset + batch_size - 1) // num_images + 1):
        start = offset - (epoch - first_epoch) * num_images
        pieces.append(shuffled(seed, epoch, num_images)[max(start, 0) : start + batch_size])
    return np.concatenate(pieces)


def labelled_places(num_labelled: int, num_images: int, batch_size: int) -> int:
    """How many of a batch's first places go to labelled images, which a shuffle would show too seldom."""
    are_few = 0 < num_labelled < num_images / _IMAGES_PER_LABELLED
    return -(-batch_size // _IMAGES_PER_LABELLED) if are_few and batch_size > 1 else 0


def repeats_of_rare_tags(tags: np.ndarray) -> np.ndarray:
    """(N,): how often a shuffle shows each image of tags (N, C), lest the untagged ones crowd them out."""
    rarities = np.count_nonzero(~tags.any(axis=1)) / tags.sum(axis=0).clip(min=1)
    return ((tags * rarities).max(axis=1) ** _BALANCE).round().clip(1, _MOST_REPEATS).astype(np.int64)


def augmentation_draws(seed: int, position: int, batch_size: int) -> np.ndarray:
    """(batch_size, 16) uniform numbers in [0, 1), from which the module augments each image."""
    generator = np.random.default_rng([seed, DRAW_STREAM, position])
    return generator.random((batch_size, DRAWS_PER_IMAGE), dtype=np.float32)


def on_canvases(images: Iterable[Tensor], side: int, stretch: bool) -> Batch:
    """uint8 images (3, H, W) of any sizes -> a batch's "image" and "sizes"."""
    canvases, sizes = zip(*(letterbox(image, side, stretch) for image in images), strict=True)
    return {"image": torch.utils.data.default_collate(list(canvases)), "sizes": torch.tensor(sizes)}


def checked_images(batch: Any) -> list[Tensor]:
    """The images of a user's batch, each uint8 (3, H, W)."""
    if not isinstance(batch, Mapping) or "image" not in batch:
        found = (
            f"has the keys {list(batch)}" if isinstance(batch, Mapping) else f"is a {type(batch).__name__}"
        )
        raise ValueError(f'A batch must be {{"image": (N, 3, H, W), "tags": (N, C)}}, but this one {found}.')
    images = batch["image"]
    return (
        list(_as_bytes(images)) if isinstance(images, Tensor) else [_as_bytes(one[None])[0] for one in images]
    )


def _as_bytes(images: Tensor) -> Tensor:
    if images.ndim != 4 or images.shape[1] not in (1, 3):
        raise ValueError(f'A batch\'s "image" must be (N, 3, H, W), but is {tuple(images.shape)}.')
    if images.dtype != torch.uint8:
        low, high = map(float, images.aminmax())
        if not (low >= -_OVERSHOOT and high <= 1 + _OVERSHOOT):
            raise ValueError(
                f'A batch\'s "image" runs from {low:g} to {high:g}, but must lie from 0 to 1. '
                "Give plain pixels: the model does its own normalisation."
            )
        images = (images.float() * 255).round_().clamp_(0, 255).byte()
    return images.expand(-1, 3, -1, -1)


def checked_tags(batch: Mapping[str, Any], num_classes: int) -> Tensor:
    """The tags of a user's batch, as float32 (N, C)."""
    tags, expected = batch.get("tags"), (len(batch["image"]), num_classes)
    if not isinstance(tags, Tensor) or tags.shape != expected:
        found = tuple(tags.shape) if isinstance(tags, Tensor) else "missing or no tensor"
        raise ValueError(f'A batch\'s "tags" must be {expected}, a 0 or 1 for each class, but are {found}.')
    return tags.float()


class Batches(Dataset[Batch | Exception]):
    """Whole batches by position. With `side=None` they carry no images, and no file is read.

    `share` is this rank's part of each batch. `order` gives its images, in place of the chain of shuffles.
    If the `labelled` images are few, each batch has some. A shuffle shows each image `repeats` (N,) times.
    """

    def __init__(
        self,
        records: Sequence[Record],
        num_classes: int,
        side: int | None,
        batch_size: int,
        seed: int,
        share: slice = slice(None),
        stretch: bool = False,
        order: Callable[[int], np.ndarray] | None = None,
        labelled: Sequence[int] = (),
        repeats: np.ndarray | None = None,
    ) -> None:
        self.records, self.side, self.batch_size = records, side, batch_size
        self.seed, self.share, self.stretch, self.order = seed, share, stretch, order
        self.labelled = np.array(labelled, dtype=np.int64)
        self.tags = tag_matrix(records, num_classes)
        self._pool = np.arange(len(records), dtype=np.int64).repeat(1 if repeats is None else repeats)

    def images_at(self, position: int) -> np.ndarray:
        if self.order is not None:
            return self.order(position)
        images = self._pool[image_order(self.seed, position, self.batch_size, len(self._pool))]
        if count := labelled_places(len(self.labelled), len(self.records), self.batch_size):
            images[:count] = self.labelled[image_order(self.seed, position, count, len(self.labelled))]
        return images[self.share]

    def __getitem__(self, position: int) -> Batch | Exception:
        index = self.images_at(position).copy()
        draws = augmentation_draws(self.seed, position, self.batch_size)[self.share][: len(index)].copy()
        batch = {
            "index": torch.from_numpy(index),
            "tags": torch.from_numpy(self.tags[index].astype(np.float32)),
            "draws": torch.from_numpy(draws),
        }
        if self.side is None:
            return batch
        try:
            images = (self.records[i].read_photo() for i in index.tolist())
            return batch | on_canvases(images, self.side, self.stretch)
        except (ValueError, OSError) as error:
            return error  # Raised in a worker, it would reach the user wrapped in a traceback.


class BatchesInOrder(Batches):
    """Each image once, or each that is `chosen`; the last batch may be short."""

    def __init__(self, *arguments: Any, chosen: np.ndarray | None = None, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.chosen = np.arange(len(self.records), dtype=np.int64) if chosen is None else chosen

    def __len__(self) -> int:
        return -(-len(self.chosen) // self.batch_size)

    def images_at(self, position: int) -> np.ndarray:
        return self.chosen[position * self.batch_size :][: self.batch_size]
