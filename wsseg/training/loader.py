"""The training images of one fit: reading them on workers, and the stream of batches for the Trainer."""

import contextlib
import itertools
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import Trainer

from wsseg.data import Record
from wsseg.training.batches import Batch, on_canvases
from wsseg.training.order import Order
from wsseg.workers import available_cores, map_ahead

_MOST_WORKERS = 12


class BatchShape(NamedTuple):
    size: int  # images, over all ranks
    side: int  # of a canvas
    stretch: bool


class TrainLoader:
    """One endless stream of batches, cut into epochs. It starts at the step where the trainer stands.

    Call `follow` before the first batch.
    """

    def __init__(
        self,
        records: Sequence[Record],
        tags: np.ndarray,
        shape: BatchShape,
        workers: int | None,
        trainer: Trainer,
    ) -> None:
        self.records, self.tags, self.shape, self._trainer = records, tags, shape, trainer
        self._device = trainer.strategy.root_device
        if workers is None:  # The cores that training leaves idle.
            cores = available_cores() // trainer.num_devices
            workers = max(0, min(cores // 4 if self._device.type == "cpu" else cores - 1, _MOST_WORKERS))
        self._workers, self._streams = workers, contextlib.ExitStack()
        self._batches: Iterator[Batch] = iter(())

    def follow(self, order: Order, with_images: bool) -> None:
        """Batches carry no images where the cache holds them."""
        self.order, self._batches = order, self._in_order(order, with_images)

    def read(self, groups: Iterable[np.ndarray]) -> Generator[Batch, None, None]:
        """A batch with "image" and "sizes" for each group of images, read ahead."""
        stream = map_ahead(self.read_now, groups, self._workers, processes=True)
        self._streams.callback(stream.close)
        if self._device.type == "cuda":
            stream = map_ahead(self._pinned, stream, 1)
            self._streams.callback(stream.close)
        return stream

    def read_now(self, index: np.ndarray) -> Batch:
        images = (self.records[number].read_photo() for number in index.tolist())
        return self.tagged(index) | on_canvases(images, self.shape.side, self.shape.stretch)

    def tagged(self, index: np.ndarray) -> Batch:
        return {"index": torch.tensor(index), "tags": torch.from_numpy(self.tags[index].astype(np.float32))}

    def close(self) -> None:
        """End the workers."""
        self._streams.close()

    def __len__(self) -> int:
        """Whole steps that show each image about once. A Trainer that counts only steps may ask for more."""
        trainer = self._trainer
        per_step = trainer.accumulate_grad_batches
        steps = -(-len(self.records) // (self.shape.size * per_step))
        if trainer.max_steps > 0 and trainer.max_epochs == -1:
            if trainer.check_val_every_n_epoch is None:
                steps = trainer.max_steps
            elif isinstance(trainer.val_check_interval, int):
                steps = max(steps, -(-trainer.val_check_interval // per_step))
        return steps * per_step

    def __iter__(self) -> Iterator[Batch]:
        # A generator, so that this runs only once the step is restored and `follow` has been called.
        for _ in range(len(self)):
            yield next(self._batches)

    def state_dict(self) -> dict[str, Any]:
        """Tells Lightning that a resume in the middle of an epoch is exact. The step is all the state."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass

    def _in_order(self, order: Order, with_images: bool) -> Iterator[Batch]:
        trainer, per_step = self._trainer, order.batches_per_step
        if with_images:
            first = trainer.global_step * per_step
            for position, batch in enumerate(self.read(map(order.images_at, itertools.count(first))), first):
                yield batch | self._pinned({"draws": torch.from_numpy(order.draws_at(position))})
        # A batch must come from its step's block, even if the end of an epoch has cut earlier steps short.
        for number in itertools.cycle(range(per_step)):
            position = trainer.global_step * per_step + number
            batch = self.tagged(order.images_at(position)) | {
                "draws": torch.from_numpy(order.draws_at(position))
            }
            yield self._pinned(batch)

    def _pinned(self, batch: Batch) -> Batch:
        """So that the copy to the GPU need not wait for it."""
        if self._device.type != "cuda":
            return batch
        with torch.cuda.device(self._device):
            return {name: value.pin_memory() for name, value in batch.items()}
