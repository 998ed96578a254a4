"""Per-image values, such as canvases, frozen features and a teacher's labels: cached, or made on the spot."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor

from wsseg.progress import Progress
from wsseg.training.batches import Batch, moved
from wsseg.training.loader import TrainLoader
from wsseg.training.order import Order

_FROM_FILES = ("image", "sizes")
# A training batch is too small to keep a GPU busy. A small block says that memory is short.
_MOST_IMAGES_AT_ONCE, _LEAST_BATCHES_PER_BLOCK = {"cuda": 64, "cpu": 16}, 10


class FeatureCache:
    """Holds every value of the images of one block of `order`. A set that fits is one block.

    Without an `order`, nothing is held. When the trainer is asked to stop, a table that is being filled is
    given up, so that the run can end.
    """

    def __init__(self, trainer: Trainer, loader: TrainLoader | None, order: Order | None) -> None:
        self._trainer, self._loader, self._order = trainer, loader, order
        self._device = trainer.strategy.root_device
        self._makers: dict[str, Callable[[Batch], Tensor]] = {}
        self._mirrored: set[str] = set()
        self._tables: dict[str, Tensor] = {}  # each (capacity, ...), or twice that with the mirror images
        self._block: int | None = None
        self._held = np.arange(0)
        self._rows = torch.zeros(len(loader.records) if loader else 0, dtype=torch.long, device=self._device)
        self._ahead: tuple[int, Iterator[Batch]] | None = None  # the next block, and its images
        self.batch_size = _MOST_IMAGES_AT_ONCE.get(self._device.type, 16)
        if order is not None:
            fitting = max(order.batch_size // order.ranks, order.capacity // _LEAST_BATCHES_PER_BLOCK)
            self.batch_size = min(self.batch_size, fitting)

    def define(self, name: str, make: Callable[[Batch], Tensor], mirrored: bool = False) -> None:
        """From now on, `get(name, batch)` gives `make(batch)`, which must not change from step to step.

        With `mirrored`, an image has two values, and a batch's "mirrored" (N,) chooses.
        """
        self.forget(name)
        self._makers[name] = make
        self._mirrored |= {name} if mirrored else set()

    def forget(self, *names: str) -> None:
        for name in names:
            self._tables.pop(name, None)
            self._makers.pop(name, None)
            self._mirrored.discard(name)

    def get(self, name: str, batch: Batch) -> Tensor:
        """`batch` names images of the held block, or has its own "image" and "sizes"."""
        if name in batch:
            return batch[name]
        if name in self._tables and "image" not in batch:
            rows = self._rows[batch["index"]]
            if name in self._mirrored and "mirrored" in batch:
                rows = rows + len(self._tables[name]) // 2 * batch["mirrored"]
            return self._tables[name].index_select(0, rows)
        if name in self._makers:
            return self._makers[name](batch)
        assert self._loader is not None  # The filling was given up, and this is the last step.
        return self._loader.read_now(batch["index"].cpu().numpy())[name].to(self._device)

    def batches(self, images: np.ndarray) -> Iterator[Batch]:
        """Any images, in order, as `get` takes them."""
        assert self._loader is not None
        groups = self._groups(images)
        is_held = "image" in self._tables and np.isin(images, self._held).all()
        for batch in map(self._loader.tagged, groups) if is_held else self._loader.read(groups):
            yield moved(batch, self._device)

    def hold(self, step: int) -> None:
        """Fill what the tables lack of the block of `step`."""
        if self._order is None or self._loader is None:
            return
        block = self._order.block_at(step)
        is_new = block != self._block or "image" not in self._tables
        names = [name for name in (*_FROM_FILES, *self._makers) if is_new or name not in self._tables]
        if not names:
            return
        self._block, self._held = block, self._order.held(block)
        self._rows[torch.from_numpy(self._held)] = torch.arange(len(self._held), device=self._device)
        batches = self._read_block(block) if is_new else map(self._loader.tagged, self._groups(self._held))
        if not self._fill(names, batches):
            self._tables = {name: table for name, table in self._tables.items() if name not in names}

    def _read_block(self, block: int) -> Iterator[Batch]:
        """The workers stay, and read ahead into the next block."""
        assert self._order is not None and self._loader is not None
        order, (ahead, self._ahead) = self._order, (self._ahead, None)
        groups = (
            group for each in range(block, order.num_blocks) for group in self._groups(order.held(each))
        )
        stream = ahead[1] if ahead and ahead[0] == block else self._loader.read(groups)
        is_last = block + 1 == order.num_blocks
        yield from stream if is_last else itertools.islice(stream, len(self._groups(self._held)))
        self._ahead = block + 1, stream

    def _fill(self, names: Sequence[str], batches: Iterator[Batch]) -> bool:
        """Each value may build on those before it. False if given up."""
        with Progress(
            f"Caching {', '.join(name for name in names if name != 'sizes')}", len(self._held)
        ) as task:
            for on_host in batches:
                if self._trainer.should_stop or self._trainer.received_sigterm:
                    return False
                batch = moved(on_host, self._device)
                for name in names:
                    self._write(name, batch, task.done)
                task.advance(len(batch["index"]))
        return True

    def _write(self, name: str, batch: Batch, row: int) -> None:
        assert self._order is not None
        capacity, views = self._order.capacity, 1 + (name in self._mirrored)
        from_tables = {"index": batch["index"], "tags": batch["tags"]}
        for view in range(views):
            mirrored = {"mirrored": torch.ones_like(batch["index"], dtype=torch.bool)} if view else {}
            values = batch[name] if name in _FROM_FILES else self._makers[name](from_tables | mirrored)
            if name not in self._tables:  # torch.cat would hold the pieces and the whole together.
                self._tables[name] = values.new_empty((views * capacity, *values.shape[1:]))
            self._tables[name][view * capacity + row :][: len(values)] = values

    def _groups(self, images: np.ndarray) -> list[np.ndarray]:
        return [images[start : start + self.batch_size] for start in range(0, len(images), self.batch_size)]
