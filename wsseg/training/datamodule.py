"""The Lightning data module: a data set of tagged images, in batches that follow from the step alone."""

import dataclasses
import functools
import itertools
import os
import statistics
import warnings
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.utils.data import DataLoader

from wsseg.config.inference import MAX_TILE, MIN_TILE
from wsseg.data import PhotoSet, PixelFormat, Record, check_dataset, open_dataset
from wsseg.evaluation.training_set import describe_training_set, tag_matrix
from wsseg.method.seeds.ensemble import EnsembleSeeds
from wsseg.training.batches import Batch, Batches, BatchesInOrder, on_canvases, repeats_of_rare_tags
from wsseg.training.blocks import Blocks
from wsseg.training.cache import images_that_fit
from wsseg.training.defaults import RECIPES, kind_of
from wsseg.training.labels import has_outlines
from wsseg.training.windows import as_records, choose_windows, forget_images
from wsseg.training.workers import default_workers, load_batches

_IMAGES_PER_VAL_BATCH = 16
_IMAGES_TO_MEASURE = 64
_MOST_BYTES_ON_EVERY_RANK = 2**30  # Up to this, it is worth more that batches do not depend on the ranks.
_LEEWAY_ON_RESUME = 1.25  # The free memory is never quite the same, and the cache leaves plenty.


@dataclasses.dataclass(frozen=True)
class DataFacts:
    """What a checkpoint keeps of its training data. The defaults are those of a plain DataLoader."""

    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    pixels: Mapping[str, Any] | None = dataclasses.field(default_factory=PixelFormat().as_dict)
    image_side: int | None = None  # the typical long side
    images: Mapping[str, Tensor] | None = None  # enough to know them again in scoring


class TaggedDataModule(LightningDataModule):
    """Tagged images for a `WeakSegmenter`. An error lists every file that cannot be read.

    Args:
        root: a folder of images in any layout that `data=folder` reads, or a mapping like `settings`.
        batch_size: the images of a step, over all ranks. The default suits the backbone and the device.
        num_workers: processes that read images. The default suits the machine.
        cache: keep images and frozen features on the device: True, False, or "auto" for what fits.
            With "auto", a set that does not fit is trained on in blocks that do.
        seed: of the order and the augmentations. A step's batch follows from it and the step's number.
        **settings: other keys of the `data` config, such as `val_fraction=0.2` or `name="voc"`.
            `tile=448` trains on windows of 448 of the images' own pixels; tags stay those of whole images.

    Attributes:
        classes: the names of the classes; mask value k is `classes[k - 1]`.

    Example:
        >>> data = wsseg.TaggedDataModule("photos", batch_size=16)
        >>> shapes = wsseg.TaggedDataModule(name="shapes", num_train=200)
    """

    def __init__(
        self,
        root: str | os.PathLike[str] | Mapping[str, Any] | PhotoSet | None = None,
        /,
        *,
        batch_size: int | None = None,
        num_workers: int | None = None,
        cache: bool | str | None = None,
        seed: int = 0,
        **settings: Any,
    ) -> None:
        super().__init__()
        if isinstance(root, str | os.PathLike):
            settings["root"] = root
        given = {"batch_size": batch_size, "num_workers": num_workers, "cache": cache}
        given = {key: value for key, value in given.items() if value is not None}
        settings = {"name": "folder", **(root if isinstance(root, Mapping) else {}), **settings, **given}
        self.settings = {key: _plain(key, value) for key, value in settings.items()}
        self.batch_size, self.num_workers = settings.get("batch_size"), settings.get("num_workers")
        self.cache, self.seed = settings.get("cache", "auto"), seed
        if self.cache not in (True, False, "auto"):
            raise ValueError(f"data.cache must be true, false or auto, but is {self.cache!r}.")
        self.tile = settings.get("tile") or None
        if self.tile is not None and not (type(self.tile) is int and MIN_TILE <= self.tile <= MAX_TILE):
            raise ValueError(
                f"data.tile must be a whole number from {MIN_TILE} to {MAX_TILE}, but is {self.tile!r}."
            )

        images = root if isinstance(root, PhotoSet) else _open_checked(self.settings)
        self.classes, self.pixels, self.background = images.classes, images.pixels, images.background
        self._train_images, self.val_records = images.split("train"), images.split("val")
        self.train_records = self._train_images  # During a fit with `tile`, these are windows.
        self._windows: Tensor | None = None
        self.blocks: Blocks | None = None  # during a fit in which no rank holds the whole set
        self._block_size: int | None = None
        self._next_block: tuple[int, Iterator[Batch]] | None = None
        self._streams: list[Generator[Batch, None, None]] = []

    def train_dataloader(self) -> "_Epochs | DataLoader[dict[str, Tensor]]":
        """Outside a Trainer, where no module sets the size, this is a plain loader of square images."""
        if self.trainer is not None:
            if self.tile and any(max(record.read_size()) > self.tile for record in self._train_images):
                self._use_windows(self.tile)
            return _Epochs(self)
        recipe = RECIPES["dinov2", False]
        side = self.settings.get("crop_size") or recipe.crop_size
        return DataLoader(
            self.train_records,  # type: ignore[arg-type]
            self.batch_size or recipe.batch_size,
            shuffle=True,
            num_workers=self.num_workers or 0,
            collate_fn=functools.partial(_plain_batch, side=side, num_classes=len(self.classes)),
        )

    def val_dataloader(self) -> "_WholeImages | list[Any]":
        return _WholeImages(self, self.val_records, with_masks=True) if self.val_records else []

    def predict_dataloader(self) -> "_WholeImages":
        return _WholeImages(self, self.val_records or self.train_records, with_masks=False)

    def setup(self, stage: str) -> None:
        if stage == "fit" and self.trainer is not None and self.trainer.global_step == 0:
            self._windows = self._block_size = None

    def state_dict(self) -> dict[str, Any]:
        """The first weights chose the windows, and the first launch's free memory the size of a block."""
        state = {} if self._block_size is None else {"block_size": self._block_size}
        if self._windows is None:
            return state
        return {**state, "tile": self.tile, "images": len(self._train_images), "windows": self._windows}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._block_size = state_dict.get("block_size")
        if (state_dict.get("tile"), state_dict.get("images")) == (self.tile, len(self._train_images)):
            self._windows = state_dict["windows"].cpu()

    def teardown(self, stage: str | None = None) -> None:
        """End the workers."""
        self.train_records, self.blocks, self._next_block = self._train_images, None, None
        forget_images()
        while self._streams:
            self._streams.pop().close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown()

    def facts(self) -> DataFacts:
        sample = self._train_images[:: max(1, len(self._train_images) // _IMAGES_TO_MEASURE)]
        image_side = statistics.median_low(max(record.read_size()) for record in sample)
        images = describe_training_set(self._train_images, len(self.classes))
        return DataFacts(
            self.settings, self.pixels.as_dict(), min(image_side, self.tile or image_side), images
        )

    def in_order(self, side: int | None, stretch: bool, chosen: Tensor | None = None) -> Iterable[Batch]:
        """Every training image once, or each that is `chosen`, on canvases of `side`."""
        batches = BatchesInOrder(
            self.train_records, len(self.classes), side, self._per_rank(), self.seed,
            stretch=stretch, chosen=None if chosen is None else chosen.numpy(),
        )  # fmt: skip
        return self._stream(batches, range(len(batches)))

    def parts_for_ranks(self) -> list[range]:
        """The images, cut between the batches of `in_order`. Too few to give each rank some stay together."""
        count, size, ranks = len(self.train_records), self._per_rank(), self._fitting().world_size
        batches = -(-count // size)
        ranks = ranks if batches >= ranks else 1
        cuts = (min(count, batches * rank // ranks * size) for rank in range(ranks + 1))
        return list(itertools.starmap(range, itertools.pairwise(cuts)))

    def plan_blocks(self, phases: Sequence[Sequence[int]], steps: int) -> None:
        """Set `blocks` if no rank is to hold the whole set. Each phase lists its tables' bytes an image."""
        trainer, count, self.blocks = self._fitting(), len(self.train_records), None
        saved, self._block_size = self._block_size, None
        if self.cache != "auto" or not phases or (trainer.global_step > 0 and saved is None):
            return  # A run that began without blocks keeps its order.
        size = images_that_fit(trainer, phases, count)
        if saved is not None and saved <= _LEEWAY_ON_RESUME * size:
            size = saved
        elif saved is not None:
            rank_zero_warn(
                f"The run began with blocks of {saved:,} images, but the cache now has room for {size:,}. "
                "From here on, the images come in another order than in an unbroken run."
            )
        blocks = Blocks(
            size, count, np.array(self._favoured(), dtype=np.int64),
            self.seed, steps, self._whole_batch(), trainer.accumulate_grad_batches,
            trainer.global_rank, trainer.world_size, self._repeats(),
        )  # fmt: skip
        is_large = count * max(map(sum, phases)) > _MOST_BYTES_ON_EVERY_RANK
        if saved is None and trainer.world_size > 1 and is_large:
            blocks = blocks.trimmed()
        if blocks.size < count and blocks.pay_off:
            self.blocks, self._block_size = blocks, blocks.size
            trainer.print(f"The set is cached in {blocks}.", flush=True)

    def in_block(self, block: int, side: int | None, stretch: bool) -> Iterator[Batch]:
        """The images that this rank holds in `block`. The workers stay, and read ahead into the next."""
        blocks = self.blocks
        assert blocks is not None

        def stream_to(end: int) -> Iterator[Batch]:
            batches = Batches(
                self.train_records, len(self.classes), side, blocks.fill_size, self.seed,
                stretch=stretch, order=blocks.filling,
            )  # fmt: skip
            return self._stream(
                batches, itertools.chain.from_iterable(map(blocks.to_fill, range(block, end)))
            )

        if side is None:
            yield from stream_to(block + 1)
            return
        ahead, self._next_block = self._next_block, None
        stream = ahead[1] if ahead and ahead[0] == block else stream_to(blocks.count)
        yield from itertools.islice(stream, len(blocks.to_fill(block)))
        self._next_block = block + 1, stream

    def _use_windows(self, tile: int) -> None:
        trainer = self._fitting()
        if self._windows is None:
            chosen = choose_windows(trainer.lightning_module, self._train_images, tile, self.seed)
            self._windows = torch.tensor(trainer.strategy.broadcast(chosen.tolist()), dtype=torch.int32)
        self.train_records = as_records(self._windows, self._train_images)

    def _from_this_step(self) -> Iterator[Batch]:
        trainer = self._fitting()
        feed: Any = trainer.lightning_module.feed
        side = None if feed.sources.has_images or self.blocks else feed.canvas_side
        share = slice(trainer.global_rank, None, trainer.world_size)
        batches = Batches(
            self.train_records, len(self.classes), side, self._whole_batch(), self.seed, share, feed.stretch,
            self.blocks.images_at if self.blocks else None, self._favoured(), self._repeats(),
        )  # fmt: skip
        per_step = trainer.accumulate_grad_batches
        if self.blocks is None:
            return self._stream(batches, itertools.count(trainer.global_step * per_step))
        # A batch must come from its step's block, even if the end of an epoch has cut earlier steps short.
        within_step = itertools.cycle(range(per_step))
        return self._stream(batches, (trainer.global_step * per_step + number for number in within_step))

    def _favoured(self) -> list[int]:
        """The labelled images, if they have a loss of their own: one that seldom applies upsets the head."""
        module: Any = self._fitting().lightning_module
        if not module.method.label_weight:
            return []
        return [index for index, record in enumerate(self.train_records) if record.has_labels]

    def _repeats(self) -> np.ndarray | None:
        """Masks and boxes make the seeds tight, which leaves the head too few pixels of small, rare things.

        Uncorrected seeds are too wide, and the head would learn that from repeats.
        """
        module: Any = self._fitting().lightning_module
        if not isinstance(module.seeds, EnsembleSeeds) or not has_outlines(self.train_records):
            return None
        return repeats_of_rare_tags(tag_matrix(self.train_records, len(self.classes)))

    def _stream(self, batches: Batches, positions: Iterable[int]) -> Iterator[Batch]:
        trainer, workers = self._fitting(), self.num_workers
        device = trainer.strategy.root_device
        if batches.side is None:
            workers = 0
        elif workers is None:
            images = len(range(batches.batch_size)[batches.share])
            workers = default_workers(device, trainer.num_devices, images * 3 * batches.side**2)
        self._streams.append(load_batches(batches, positions, workers, pin=device.type == "cuda"))
        return self._streams[-1]

    def _fitting(self) -> Trainer:
        assert self.trainer is not None
        return self.trainer

    def _whole_batch(self) -> int:
        trainer = self._fitting()
        module: Any = trainer.lightning_module
        size = self.batch_size
        if size is None:
            kind = kind_of(module.family, module.method.seeds)
            size = RECIPES[kind, trainer.strategy.root_device.type == "cuda"].batch_size
        if size < trainer.world_size:
            raise ValueError(
                f"batch_size counts the images of all ranks together, so it must be at least "
                f"{trainer.world_size}, but is {size}."
            )
        return size

    def _per_rank(self) -> int:
        return -(-self._whole_batch() // self._fitting().world_size)


def data_module_of(trainer: Any) -> TaggedDataModule | None:
    return trainer.datamodule if isinstance(trainer.datamodule, TaggedDataModule) else None


class _Epochs:
    """One endless stream of batches, cut into epochs. It starts at the step where the trainer stands."""

    def __init__(self, data: TaggedDataModule) -> None:
        self.data = data
        self._stream: Iterator[Batch] | None = None

    def __len__(self) -> int:
        """Whole steps that show each image about once. A Trainer that counts only steps may ask for more."""
        trainer = self.data._fitting()
        per_step = trainer.accumulate_grad_batches
        steps = -(-len(self.data.train_records) // (self.data._whole_batch() * per_step))
        if trainer.max_steps > 0 and trainer.max_epochs == -1:
            if trainer.check_val_every_n_epoch is None:
                steps = trainer.max_steps
            elif isinstance(trainer.val_check_interval, int):
                steps = max(steps, -(-trainer.val_check_interval // per_step))
        return steps * per_step

    def __iter__(self) -> Iterator[Batch]:
        # A generator, so that this runs only once the step is restored and the caches are filled.
        self._stream = self._stream or self.data._from_this_step()
        for _ in range(len(self)):
            yield next(self._stream)

    def state_dict(self) -> dict[str, Any]:
        """Tells Lightning that a resume in the middle of an epoch is exact. The step is all the state."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass


class _WholeImages:
    """Lists of images and masks at their own sizes. Ranks get equally many batches, and no image twice."""

    def __init__(self, data: TaggedDataModule, records: Sequence[Record], with_masks: bool) -> None:
        trainer = data.trainer
        rank, ranks = (trainer.global_rank, trainer.world_size) if trainer else (0, 1)
        size = _IMAGES_PER_VAL_BATCH * ranks
        self._groups = [records[start : start + size][rank::ranks] for start in range(0, len(records), size)]
        self._num_classes, self._with_masks = len(data.classes), with_masks

    def __len__(self) -> int:
        return len(self._groups)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for records in self._groups:
            yield {
                "name": [record.name for record in records],
                "image": [record.read_photo() for record in records],
                "tags": torch.from_numpy(tag_matrix(records, self._num_classes)).float(),
                "mask": [record.read_mask() if self._with_masks else None for record in records],
            }


def _plain_batch(records: Sequence[Record], side: int, num_classes: int) -> dict[str, Tensor]:
    canvases = on_canvases((record.read_photo() for record in records), side, stretch=True)["image"]
    return {"image": canvases / 255, "tags": torch.from_numpy(tag_matrix(records, num_classes)).float()}


def _plain(key: str, value: Any) -> Any:
    """A setting as a checkpoint can hold it, and as it can be used from any directory."""
    if key == "root" and value is not None:
        return os.path.abspath(os.path.expanduser(value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _open_checked(settings: Mapping[str, Any]) -> PhotoSet:
    images = open_dataset(settings)
    report = check_dataset(images, ("train", "val"), progress=False)
    report.raise_for_errors()
    for warning in report.warnings:
        warnings.warn(warning, stacklevel=3)
    return images
