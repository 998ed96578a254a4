"""Which images a batch holds: a pure function of the seed and the batch's position in the run.

So neither the number of workers nor a resume can change what a step sees.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

DRAWS_PER_IMAGE = 16
_ORDER_STREAM, _DRAW_STREAM = 0, 1
# Encoding an image costs more than a step on it. More passes would save little, and fit the block too well.
_MOST_PASSES = 8
_LEAST_PASSES, _LEAST_STEPS_PER_PASS = 2, 4  # With fewer, a block is not worth its filling.
_BLOCK_SHARE_FOR_LABELLED = 0.25


def augmentation_draws(seed: int, position: int, batch_size: int) -> np.ndarray:
    """(batch_size, 16) uniform numbers in [0, 1), from which each image is augmented."""
    generator = np.random.default_rng([seed, _DRAW_STREAM, position])
    return generator.random((batch_size, DRAWS_PER_IMAGE), dtype=np.float32)


def repeats_of_rare_tags(tags: np.ndarray, power: float, most: int) -> np.ndarray:
    """(N,): how often a shuffle shows each image of tags (N, C), lest the untagged ones crowd them out."""
    rarities = np.count_nonzero(~tags.any(axis=1)) / tags.sum(axis=0).clip(min=1)
    return ((tags * rarities).max(axis=1) ** power).round().clip(1, most).astype(np.int64)


@dataclasses.dataclass(eq=False, kw_only=True)
class Order:
    """One rank's view of an endless chain of shuffles of the whole set, which is its one block."""

    repeats: np.ndarray  # (N,): how often a shuffle shows each image
    batch_size: int  # over all ranks
    seed: int
    steps: int
    labelled: np.ndarray  # the images with masks, boxes or points
    labelled_share: float = 0.0  # of a batch's places, which go to those
    labelled_from: int = 0  # the first step in which they do
    batches_per_step: int = 1
    rank: int = 0
    ranks: int = 1

    @property
    def capacity(self) -> int:
        """The most images of a block."""
        return len(self.repeats)

    @property
    def num_blocks(self) -> int:
        return 1

    def block_at(self, step: int) -> int:
        return min(step, self.steps - 1) * self.num_blocks // self.steps

    def first_step(self, block: int) -> int:
        return -(-block * self.steps // self.num_blocks)

    def held(self, block: int) -> np.ndarray:
        """All the images that this rank needs in `block`, sorted."""
        return np.arange(len(self.repeats))

    def leave_out(self, images: Sequence[int]) -> None:
        """No batch will hold them. Call it before the first one."""
        self.repeats = self.repeats * ~np.isin(np.arange(len(self.repeats)), images)

    def images_at(self, position: int) -> np.ndarray:
        """This rank's images of batch number `position`. A batch's places are dealt out to the ranks."""
        images = self._cut(self._pool, position, self.batch_size)
        if self._reserved and position >= self.labelled_from * self.batches_per_step:
            images[: self._reserved] = self._cut(self.labelled, position, self._reserved)
        return images[self.rank :: self.ranks]

    def draws_at(self, position: int) -> np.ndarray:
        return augmentation_draws(self.seed, position, self.batch_size)[self.rank :: self.ranks].copy()

    @functools.cached_property
    def _pool(self) -> np.ndarray:
        return np.arange(len(self.repeats)).repeat(self.repeats)

    @functools.cached_property
    def _reserved(self) -> int:
        """A batch's first places, for labelled images that a shuffle would show too seldom."""
        are_few = 0 < len(self.labelled) < self.labelled_share * len(self.repeats)
        counts = are_few and self.batch_size > 1 and self.labelled_from < self.steps
        return math.ceil(self.labelled_share * self.batch_size) if counts else 0

    def _cut(self, pool: np.ndarray, number: int, size: int) -> np.ndarray:
        """Piece `number` of the chain of shuffles of `pool`, cut into pieces of `size`."""
        first, offset = divmod(number * size, len(pool))
        epochs = range(first, first + (offset + size - 1) // len(pool) + 1)
        starts = (offset - (epoch - first) * len(pool) for epoch in epochs)
        pieces = [
            _shuffled(self.seed, epoch, len(pool))[max(start, 0) : start + size]
            for epoch, start in zip(epochs, starts, strict=True)
        ]
        return pool[np.concatenate(pieces)]


@dataclasses.dataclass(eq=False, kw_only=True)
class Blocks(Order):
    """For a set that outgrows the cache: a sweep is a shuffle, cut into blocks that are shown several times.

    Each rank has images of its own in every block.
    """

    size: int  # the most images that a rank can hold

    def __post_init__(self) -> None:
        owners = np.arange(self.batch_size) % self.ranks
        self._reserved_by_rank, self._open_by_rank = (
            np.bincount(part, minlength=self.ranks).tolist() for part in np.split(owners, [self._reserved])
        )
        most_labelled = int(_BLOCK_SHARE_FOR_LABELLED * self.size) if self._reserved else 0
        self._labelled_per_block = min(len(self.labelled), most_labelled)
        count, places = len(self.repeats), sum(self._open_by_rank)
        self._epochs = self.steps * self.batches_per_step * places / count
        self._largest_share = math.ceil(count * max(self._open_by_rank) / places)

    def __str__(self) -> str:
        images = f"up to {self.capacity:,} images{' on each rank' * (self.ranks > 1)}"
        return f"{self.num_blocks:,} block{'s' * (self.num_blocks > 1)} of {images}"

    @property
    def pays_off(self) -> bool:
        per_step = self.batches_per_step * math.ceil(self.batch_size / self.ranks)
        is_long = self._epochs >= _LEAST_PASSES and self.size >= _LEAST_STEPS_PER_PASS * per_step
        return is_long and self.batch_size <= len(self.repeats) and self.capacity < len(self.repeats)

    @property
    def capacity(self) -> int:
        return min(self.size, self._largest_share + self._labelled_per_block)

    @property
    def num_blocks(self) -> int:
        return self._per_sweep * math.ceil(self._epochs / _MOST_PASSES) if self._per_sweep > 1 else 1

    def held(self, block: int) -> np.ndarray:
        return np.union1d(self._share(block), self._labelled_in(block))

    def images_at(self, position: int) -> np.ndarray:
        step = position // self.batches_per_step
        block = self.block_at(step)
        position -= self.batches_per_step * self.first_step(block)
        share, places = self._share(block), self._reserved_by_rank[self.rank] + self._open_by_rank[self.rank]
        reserved = self._reserved_by_rank[self.rank] if step >= self.labelled_from else 0
        repeats = self.repeats[share] if self.repeats[share].any() else 1  # if all are left out
        pool = share.repeat(repeats) if len(share) else self._labelled_in(block)
        pools = (self._labelled_in(block), reserved), (pool, places - reserved)
        return np.concatenate([self._cut(images, position, count) for images, count in pools if count])

    @property
    def _per_sweep(self) -> int:
        return math.ceil(self._largest_share / (self.size - self._labelled_per_block))

    def _share(self, block: int) -> np.ndarray:
        """A rank with more of a batch's open places has more of the block."""
        sweep, number = divmod(block, self._per_sweep)
        count, places = len(self.repeats), sum(self._open_by_rank)
        start, end = (
            (number * places + sum(self._open_by_rank[:rank])) * count // (self._per_sweep * places)
            for rank in (self.rank, self.rank + 1)
        )
        return _shuffled(self.seed, sweep, count)[start:end]

    def _labelled_in(self, block: int) -> np.ndarray:
        """Every block has all the labelled images, or the next of them if they would crowd it."""
        if not self._reserved_by_rank[self.rank]:
            return self.labelled[:0]
        turn = block * int(np.count_nonzero(self._reserved_by_rank)) + self.rank
        return self._cut(self.labelled, turn, self._labelled_per_block)


@functools.lru_cache(maxsize=8)
def _shuffled(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, _ORDER_STREAM, epoch]).permutation(count)
