"""The order of a set that outgrows the cache: block by block, each shown several times while it is cached.

It is a pure function of the seed and the step. Each rank has images of its own in every block.
"""

import dataclasses
import functools
import math

import numpy as np

from wsseg.training.batches import image_order, labelled_places, shuffled

# Encoding an image costs more than a step on it. More passes would save little, and fit the block too well.
_MOST_PASSES = 8
_LEAST_PASSES, _LEAST_STEPS_PER_PASS = 2, 4  # With fewer, a block is not worth its filling.
_SHARE_FOR_LABELLED = 0.25
# A training batch is too small to keep a GPU busy in filling. A small block says that memory is short.
_MOST_IMAGES_AT_ONCE, _LEAST_BATCHES_PER_FILL = 64, 4


@dataclasses.dataclass(eq=False)
class Blocks:
    """One rank's view of a run. A sweep is a shuffle of the whole set, cut into blocks."""

    size: int  # the most images that a rank holds
    num_images: int
    labelled: np.ndarray  # the images with masks, boxes or points
    seed: int
    steps: int
    batch_size: int  # over all ranks
    batches_per_step: int = 1
    rank: int = 0
    ranks: int = 1
    repeats: np.ndarray | None = None  # (num_images,): how often a pass over its block shows each

    def __post_init__(self) -> None:
        # A batch's places are dealt out to the ranks in turn, and its first ones go to labelled images.
        reserved = labelled_places(len(self.labelled), self.num_images, self.batch_size)
        owners = np.arange(self.batch_size) % self.ranks
        self._reserved, self._open = (
            np.bincount(part, minlength=self.ranks).tolist() for part in np.split(owners, [reserved])
        )
        self._num_labelled = min(len(self.labelled), int(_SHARE_FOR_LABELLED * self.size)) if reserved else 0
        self._epochs = self.steps * self.batches_per_step * sum(self._open) / self.num_images
        self._largest_share = math.ceil(self.num_images * max(self._open) / sum(self._open))
        self._per_rank = math.ceil(self.batch_size / self.ranks)
        self.fill_size = max(self._per_rank, min(self.size // _LEAST_BATCHES_PER_FILL, _MOST_IMAGES_AT_ONCE))
        self._latest: tuple[int, np.ndarray] | None = None

    def __str__(self) -> str:
        images = f"up to {self.size:,} images{' on each rank' * (self.ranks > 1)}"
        return f"{self.count:,} block{'s' * (self.count > 1)} of {images}"

    @property
    def pay_off(self) -> bool:
        return (
            self._epochs >= _LEAST_PASSES
            and self.size >= _LEAST_STEPS_PER_PASS * self.batches_per_step * self._per_rank
            and self.num_images >= self.batch_size
        )

    @functools.cached_property
    def per_sweep(self) -> int:
        return math.ceil(self._largest_share / (self.size - self._num_labelled))

    def trimmed(self) -> "Blocks":
        """With no more room than a rank needs for all its images."""
        return dataclasses.replace(self, size=min(self.size, self._largest_share + self._num_labelled))

    @property
    def count(self) -> int:
        return self.per_sweep * math.ceil(self._epochs / _MOST_PASSES) if self.per_sweep > 1 else 1

    def at(self, step: int) -> int:
        return min(step, self.steps - 1) * self.count // self.steps

    def first_step(self, block: int) -> int:
        return -(-block * self.steps // self.count)

    def images_at(self, position: int) -> np.ndarray:
        """This rank's images of batch number `position`."""
        block = self.at(position // self.batches_per_step)
        position -= self.batches_per_step * self.first_step(block)
        share = self._share(block)
        pools = (
            (self._labelled(block), self._reserved[self.rank]),
            (share if self.repeats is None else share.repeat(self.repeats[share]), self._open[self.rank]),
        )
        return np.concatenate(
            [pool[image_order(self.seed, position, places, len(pool))] for pool, places in pools if places]
        )

    def held(self, block: int) -> np.ndarray:
        """All the images that this rank needs in `block`, sorted."""
        if self._latest is None or self._latest[0] != block:
            self._latest = block, np.union1d(self._share(block), self._labelled(block))
        return self._latest[1]

    def to_fill(self, block: int) -> range:
        """The positions at which `filling` gives the images that are held in `block`."""
        return range(block * self.size, block * self.size + math.ceil(len(self.held(block)) / self.fill_size))

    def filling(self, position: int) -> np.ndarray:
        block, number = divmod(position, self.size)
        return self.held(block)[number * self.fill_size :][: self.fill_size]

    def _share(self, block: int) -> np.ndarray:
        """A rank with more of a batch's open places has more of the block."""
        sweep, number = divmod(block, self.per_sweep)
        places = sum(self._open)
        start, end = (
            (number * places + sum(self._open[:rank])) * self.num_images // (self.per_sweep * places)
            for rank in (self.rank, self.rank + 1)
        )
        return shuffled(self.seed, sweep, self.num_images)[start:end]

    def _labelled(self, block: int) -> np.ndarray:
        """Every block has all the labelled images, or the next of them if they would crowd it."""
        if not self._reserved[self.rank]:
            return self.labelled[:0]
        turn = block * int(np.count_nonzero(self._reserved)) + self.rank
        return self.labelled[image_order(self.seed, turn, self._num_labelled, len(self.labelled))]
