"""The Lightning data module: a data set of tagged images, in batches that follow from the step alone."""

import dataclasses
import functools
import os
import statistics
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.utils.data import DataLoader

from wsseg.config.data import data_settings
from wsseg.config.presets import BUDGETS
from wsseg.data import PhotoSet, PixelFormat, Record, check_dataset, open_dataset
from wsseg.data.run_split import CHECKPOINT_KEY as SPLIT_KEY
from wsseg.evaluation.training_set import CHECKPOINT_KEY, describe_training_set, tag_matrix
from wsseg.training.batches import on_canvases
from wsseg.training.labels import label_kinds, untagged_share
from wsseg.training.loader import BatchShape, TrainLoader
from wsseg.training.memory import images_that_fit
from wsseg.training.order import Blocks, Order
from wsseg.training.tiling.windows import as_records, choose_windows, forget_images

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
    entries: Mapping[str, Any] = dataclasses.field(
        default_factory=dict
    )  # which images they were, and the split

    @classmethod
    def stored_in(cls, checkpoint: Mapping[str, Any]) -> "DataFacts":
        saved, keys = checkpoint["wsseg"], checkpoint.keys() & {CHECKPOINT_KEY, SPLIT_KEY}
        entries = {key: checkpoint[key] for key in keys}
        return cls(saved["config"].get("data", {}), saved["pixels"], saved["image_side"], entries)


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
        keys = data_settings(self.settings)
        self.batch_size, self.crop_size, self.num_workers = (
            value if isinstance(value, int) else None
            for value in (keys.batch_size, keys.crop_size, keys.num_workers)
        )
        self.cache, self.tile, self.seed = keys.cache, keys.tile or None, seed

        images = root if isinstance(root, PhotoSet) else _open_checked(self.settings)
        self.classes, self.pixels, self.background = images.classes, images.pixels, images.background
        self.train_records, self.val_records = images.split("train"), images.split("val")
        self.label_kinds = label_kinds(self.train_records)
        self.untagged_share = untagged_share(self.train_records)
        self._test = images.split_with_faults("test" if "test" in images.split_names else "val")
        self._split = images.split_record()
        self.loader: TrainLoader | None = None  # during a fit
        self._windows: Tensor | None = None
        self._block_size: int | None = None

    def train_dataloader(self) -> "TrainLoader | DataLoader[dict[str, Tensor]]":
        """Unless a `WeakSegmenter` has called `start`, this is a plain loader of square images."""
        if self.loader is not None:
            return self.loader
        usual = BUDGETS["dinov2", False]
        collate = functools.partial(
            _plain_batch, side=self.crop_size or usual.crop_size, num_classes=len(self.classes)
        )
        return DataLoader(
            self.train_records,  # type: ignore[arg-type]
            self.batch_size or usual.batch_size,
            shuffle=True,
            num_workers=self.num_workers or 0,
            collate_fn=collate,
        )

    def val_dataloader(self) -> "_WholeImages | list[Any]":
        return _WholeImages(self, self.val_records, with_masks=True) if self.val_records else []

    def test_dataloader(self) -> "_WholeImages":
        """The split "test" if the data has one, and otherwise "val"."""
        self._test.raise_for_errors()
        return _WholeImages(self, self._test.records, with_masks=True)

    def predict_dataloader(self) -> "_WholeImages":
        return _WholeImages(self, self.val_records or self.train_records, with_masks=False)

    def start(
        self, shape: BatchShape, encode: Callable[[list[Tensor]], tuple[Tensor, Tensor]]
    ) -> TrainLoader:
        """The loader of this fit. With `tile`, its images are windows, which `encode` helps to choose."""
        trainer, records = self.trainer, self.train_records
        assert trainer is not None
        if shape.size < trainer.world_size:
            raise ValueError(
                f"batch_size counts the images of all ranks together, so it must be at least "
                f"{trainer.world_size}, but is {shape.size}."
            )
        if self.tile and any(max(record.read_size()) > self.tile for record in records):
            if self._windows is None:
                tags, device = (
                    torch.from_numpy(tag_matrix(records, len(self.classes))),
                    trainer.strategy.root_device,
                )
                chosen = choose_windows(records, tags, self.tile, encode, self.background, device, self.seed)
                self._windows = torch.tensor(trainer.strategy.broadcast(chosen.tolist()), dtype=torch.int32)
            records = as_records(self._windows, records)
        self.loader = TrainLoader(
            records, tag_matrix(records, len(self.classes)), shape, self.num_workers, trainer
        )
        return self.loader

    def cached_order(self, order: Order, phases: Sequence[Sequence[int]]) -> Order | None:
        """`order` if its set can be cached whole, else blocks if they pay, else None.

        Each phase of the run lists the bytes of one image in each of its tables.
        """
        trainer, count = self.trainer, len(order.repeats)
        assert trainer is not None
        saved, self._block_size = self._block_size, None
        if self.cache != "auto":
            return order if self.cache else None
        size = room = images_that_fit(trainer, phases, count)
        if saved is not None and saved <= _LEEWAY_ON_RESUME * room:
            size = saved
        elif saved is not None:
            rank_zero_warn(
                f"The run began with blocks of {saved:,} images, but the cache now has room for {room:,}. "
                "From here on, the images come in another order than in an unbroken run."
            )
        is_shared_out = trainer.world_size > 1 and count * max(map(sum, phases)) > _MOST_BYTES_ON_EVERY_RANK
        may_change = trainer.global_step == 0 or saved is not None  # A run that began whole keeps its order.
        blocks = Blocks(
            **{key.name: getattr(order, key.name) for key in dataclasses.fields(order)}, size=size
        )
        if may_change and (size < count or is_shared_out) and blocks.pays_off:
            self._block_size = blocks.capacity
            trainer.print(f"The set is cached in {blocks}.", flush=True)
            return blocks
        return order if room >= count else None

    def facts(self) -> DataFacts:
        sample = self.train_records[:: max(1, len(self.train_records) // _IMAGES_TO_MEASURE)]
        side = statistics.median_low(max(record.read_size()) for record in sample)
        entries = {
            CHECKPOINT_KEY: describe_training_set(self.train_records, len(self.classes)),
            SPLIT_KEY: self._split,
        }
        return DataFacts(self.settings, self.pixels.as_dict(), min(side, self.tile or side), entries)

    def setup(self, stage: str) -> None:
        if stage == "fit" and self.trainer is not None and self.trainer.global_step == 0:
            self._windows = self._block_size = None

    def state_dict(self) -> dict[str, Any]:
        """The first weights chose the windows, and the first launch's free memory the size of a block."""
        state = {} if self._block_size is None else {"block_size": self._block_size}
        if self._windows is None:
            return state
        return {**state, "tile": self.tile, "images": len(self.train_records), "windows": self._windows}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._block_size = state_dict.get("block_size")
        if (state_dict.get("tile"), state_dict.get("images")) == (self.tile, len(self.train_records)):
            self._windows = state_dict["windows"].cpu()

    def teardown(self, stage: str | None = None) -> None:
        if self.loader is not None:
            self.loader.close()
        self.loader = None
        forget_images()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown()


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
    report = check_dataset(images, ("train", "val"))
    report.raise_for_errors()
    for warning in report.warnings:
        warnings.warn(warning, stacklevel=3)
    return images
