"""Per-image values, such as canvases, frozen features and a teacher's labels: cached, or made on the spot."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from torch import Tensor
from tqdm.auto import tqdm

from wsseg.training.batches import Batch
from wsseg.training.cache import fits, least_of_ranks

if TYPE_CHECKING:
    from wsseg.training.datamodule import TaggedDataModule

_FROM_FILES = ("image", "sizes")


class Sources:
    """The values of `data`'s training images, on canvases of `side`. Without `data`, nothing is cached.

    If the data comes in blocks, the tables hold all values of one block. Otherwise each holds one value of
    all images, as `data.cache` says. When the trainer is asked to stop, a table that is being filled is given
    up, so that the run can end.
    """

    def __init__(self, trainer: Trainer, data: TaggedDataModule | None, side: int, stretch: bool) -> None:
        self._trainer, self._data, self._side, self._stretch = trainer, data, side, stretch
        self._device = trainer.strategy.root_device
        self._tables: dict[str, Tensor] = {}  # each (views * capacity, ...)
        self._makers: dict[str, Callable[[Batch], Tensor]] = {}
        self._views: dict[str, int] = {}
        self._blocks = None if data is None else data.blocks
        self._block: int | None = None
        self._num_images = 0 if data is None else len(data.train_records)
        self._capacity = self._num_images if self._blocks is None else self._blocks.size
        self._rows = torch.zeros(self._num_images, dtype=torch.long, device=self._device)  # in a block
        # The canvases are filled along with the first table that is made of them, so that the two overlap.
        self._owed_bytes = 3 * side**2 if self._has_room(3 * side**2) else 0  # for each image

    @property
    def has_images(self) -> bool:
        return "image" in self._tables

    def define(
        self, name: str, make: Callable[[Batch], Tensor], bytes_per_image: int, mirrors: bool = False
    ) -> None:
        """From now on, `get(name, batch)` gives `make(batch)`, which must not change from step to step.

        With `mirrors`, an image has two values, and a batch's "mirrored" (N,) chooses.
        """
        self.forget(name)
        self._makers[name], self._views[name] = make, 1 + mirrors
        has_room = self._has_room(self._owed_bytes, self._views[name] * bytes_per_image)
        self._keep_whole([name] if has_room else [])

    def forget(self, name: str) -> None:
        self._tables.pop(name, None)
        self._makers.pop(name, None)

    def get(self, name: str, batch: Batch) -> Tensor:
        if name in self._tables:
            rows = batch["index"] if self._blocks is None else self._rows[batch["index"]]
            if self._views.get(name, 1) > 1 and "mirrored" in batch:
                rows = rows + self._capacity * batch["mirrored"]
            return self._tables[name][rows]
        return self._makers[name](batch) if name in self._makers else batch[name]

    def hold_block_of(self, step: int) -> None:
        """Fill what the tables lack: of the block of `step`, if the data comes in blocks."""
        if self._data is None or self._blocks is None:
            self._keep_whole([])
            return
        block = self._blocks.at(step)
        is_new = block != self._block or not self.has_images
        names = [name for name in (*_FROM_FILES, *self._makers) if is_new or name not in self._tables]
        if not names:
            return
        self._block, held = block, torch.from_numpy(self._blocks.held(block))
        self._rows[held] = torch.arange(len(held), device=self._device)
        batches = self._data.in_block(block, self._side if is_new else None, self._stretch)
        if not self._fill(names, batches, range(len(held))):
            self._drop(names)

    def _has_room(self, *bytes_per_image: int) -> bool:
        """Whether to keep these tables, one after another, for all images."""
        trainer, data = self._trainer, self._data
        if data is None or self._blocks is not None or not data.cache:
            return False
        tables = [size * self._num_images for size in bytes_per_image if size]
        return data.cache != "auto" or bool(
            least_of_ranks(trainer, fits(tables, self._device, trainer.num_devices))
        )

    def _keep_whole(self, names: Sequence[str]) -> None:
        """Each rank makes a part, in the very batches that a lone process would, and gets the others."""
        trainer, data = self._trainer, self._data
        names, self._owed_bytes = [*_FROM_FILES, *names] if self._owed_bytes else names, 0
        if data is None or not names:
            return
        parts = data.parts_for_ranks()
        own = parts[trainer.global_rank % len(parts)]
        side = None if self.has_images else self._side
        is_filled = self._fill(names, data.in_order(side, self._stretch, torch.tensor(own)), own)
        if not least_of_ranks(trainer, is_filled):
            self._drop(names)
        elif len(parts) > 1:
            for name, (rank, part) in itertools.product(names, enumerate(parts)):
                for view in self._tables[name].split(self._capacity):
                    dist.broadcast(view[part.start : part.stop], rank)

    def _fill(self, names: Sequence[str], batches: Iterable[Batch], rows: range) -> bool:
        """Write these values of `batches` to `rows`. Each may build on those before it. False if given up."""
        trainer, row = self._trainer, rows.start
        hidden = None if trainer.is_global_zero else True  # None: a bar on terminals only
        doing = f"Caching {', '.join(name for name in names if name != 'sizes')}"
        with tqdm(total=len(rows), desc=doing, unit="image", leave=False, disable=hidden) as bar:
            for on_host in batches:
                if trainer.should_stop or trainer.received_sigterm:
                    return False
                batch = {key: value.to(self._device, non_blocking=True) for key, value in on_host.items()}
                for name in names:
                    self._write(name, batch, row)
                row += len(batch["index"])
                bar.update(len(batch["index"]))
        assert row == rows.stop
        return True

    def _write(self, name: str, batch: Batch, row: int) -> None:
        make, views = self._makers.get(name, operator.itemgetter(name)), self._views.get(name, 1)
        for view in range(views):
            mirrored = {"mirrored": torch.ones_like(batch["index"], dtype=torch.bool)} if view else {}
            values = make(batch | mirrored)
            if name not in self._tables:  # torch.cat would hold the pieces and the whole together.
                self._tables[name] = values.new_empty((views * self._capacity, *values.shape[1:]))
            start = view * self._capacity + row
            self._tables[name][start : start + len(values)] = values

    def _drop(self, names: Sequence[str]) -> None:
        self._tables = {name: table for name, table in self._tables.items() if name not in names}
