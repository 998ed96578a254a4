"""From a batch to a `Step`: what each phase needs to know of its images, and where that comes from."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from wsseg.config.method import MethodSettings
from wsseg.method import Step, TrainingSet
from wsseg.method.schedule import Schedule
from wsseg.method.student import size_factors, teacher_labels
from wsseg.models import Features, Network
from wsseg.models.features import MASK_STRIDE
from wsseg.models.store import FeatureStore
from wsseg.training.augment import Crop, jitter_colours
from wsseg.training.batches import Batch, moved, sample_of, users_batch
from wsseg.training.cache import FeatureCache
from wsseg.training.datamodule import TaggedDataModule
from wsseg.training.labels import TrueLabels, known_pixels
from wsseg.training.loader import TrainLoader
from wsseg.training.memory import device_bytes
from wsseg.training.order import Order, augmentation_draws, repeats_of_rare_tags
from wsseg.training.outlines import SOURCE, outline
from wsseg.training.parts import Parts, labeller_of

_DROPOUT_PATTERNS = 2048


class View(NamedTuple):
    """How a step sees its images."""

    crop: Crop
    images: Tensor  # (N, 3, H, W), from 0 to 1
    true_colours: Tensor  # the same before their colours were changed
    features: Features | None  # where they are frozen


def sides_for(crop_size: int, method: MethodSettings, network: Network) -> tuple[int, int]:
    """The side of a crop and that of a canvas, as the network can take them."""
    multiple = network.size_multiple
    crop_side = max(2, round(crop_size / multiple)) * multiple
    return crop_side, max(2, round(crop_side * method.photo_scale / multiple)) * multiple


def uses_tokens(network: Network, schedule: Schedule, step: int) -> bool:
    """A frozen transformer sees whole canvases unchanged, so that its features are computed once."""
    return step < schedule.backbone and not network.backbone.detail_channels


class BatchPreparer:
    """Lives for one fit. The network must be on its device, with its weights restored.

    `data` is None for a user's own loader, whose images have no index to be cached under.
    """

    def __init__(self, parts: Parts, crop_size: int, trainer: Trainer, data: TaggedDataModule | None) -> None:
        network, method = parts.network, parts.method
        self._parts, self._network, self._method, self._schedule = parts, network, method, parts.schedule
        self._trainer, self._device, self._store = (
            trainer,
            trainer.strategy.root_device,
            FeatureStore(network),
        )
        self._crop_side, self._side = sides_for(crop_size, method, network)
        with trainer.precision_plugin.forward_context():
            kind = self._device.type
            self._dtype = (
                torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else network.mean.dtype
            )
        # Several depths' features are rounded to 16 bits, cached or not, so that more images fit.
        self._kept_dtype = torch.half if network.num_layers and self._dtype == torch.float32 else self._dtype
        shape, generator = (_DROPOUT_PATTERNS, network.mask_head.channels), torch.Generator().manual_seed(0)
        is_kept = torch.rand(shape, generator=generator) >= method.feature_dropout
        self._gains = (is_kept / (1 - method.feature_dropout)).to(self._device)

        self._loader = loader = None if data is None else data.loader
        self._seed, self._labels, order = 0 if data is None else data.seed, None, None
        self._mirrors = method.flip and (0 if loader is None else len(loader.records)) < method.mirror_below
        outlines: dict[int, Tensor] = {}
        if data is not None and loader is not None:
            if method.outline == "sam":
                outlines = outline(loader.records, method, parts.inference.background, self._device)
            if any(record.has_labels for record in loader.records):
                self._labels = TrueLabels(loader.records, self._side, method.stretch, self._device, outlines)
            whole = self._order(loader)
            order = data.cached_order(whole, self._bytes_by_phase())
            loader.follow(order or whole, with_images=order is None)
        self.cache = FeatureCache(trainer, self._loader, order)
        self.findings = {"outlines": {"source": SOURCE, "images": len(outlines)}} if outlines else {}

    # The phases

    def use_features(self, step: int) -> None:
        """Cache frozen features from `step` on, if the backbone is frozen then."""
        self.cache.forget("features", "seeds")
        if uses_tokens(self._network, self._schedule, step):
            self.cache.define("features", self._tokens, self._mirrors)

    def fit_parts(self, step: int) -> dict[str, Any]:
        """Fit the seeds and the refiners, and cache static seeds. Returns what the parts found out."""
        labeller = labeller_of(self._parts)
        if not (
            self._has_static_seeds
            or any(hasattr(part, "fit") for part in (labeller.seeds, *labeller.refiners))
        ):
            return {}
        self.cache.hold(step)
        if self._trainer.should_stop:  # No step will follow.
            return {}
        with torch.no_grad(), torch.autocast(self._device.type, enabled=False):
            findings = labeller.fit(self._training_set())
        if self._has_static_seeds:
            self.cache.define("seeds", self._seeds, self._mirrors)
        return findings

    def leave_out(self, images: Sequence[int]) -> None:
        """A user's own loader chooses its images itself."""
        if self._loader is not None and len(images):
            self._loader.order.leave_out(images)
            rank_zero_warn(
                f"Many tags seem wrong, so training leaves out {len(images):,} of {len(self._loader.tags):,} "
                "images. wsseg-suggest lists the tags to check."
            )

    def use_teacher(self, teacher: Network, side: int | None) -> None:
        """From now on `teacher` labels the images, seeing them at `side` or at the canvas's."""
        sides = [(side or self._side) * scale for scale in self._method.teach_scales]
        # Counting a batch's tags would wait for the GPU.
        most = (
            len(self._parts.classes) if self._loader is None else max(1, int(self._loader.tags.sum(1).max()))
        )

        def label(batch: Batch) -> Tensor:
            images = _as_floats(self.cache.get("image", batch))
            valid = Crop.whole(self.cache.get("sizes", batch) / self._side).valid(self._side)
            with self._trainer.precision_plugin.forward_context():
                return teacher_labels(teacher, images, valid, batch["tags"], most, sides, self._method)

        self.cache.forget("seeds")
        self.cache.define("labels", label)

    def size_factors(self) -> Tensor:
        """(C,): by how much the user's labels are larger than the teacher's. With none, they are 1."""
        is_read = self._method.kl_until is not None or self._schedule.average < self._schedule.end
        if self._labels is None or not is_read:
            return torch.ones(len(self._parts.classes), device=self._device)
        images, side, pairs = self._labels.images.numpy(), self._side // MASK_STRIDE, []
        for batch in self.cache.batches(images[:: -(-len(images) // self._method.size_images)]):
            inputs = self._gathered(batch, ["sizes", "labels"])
            whole = Crop.whole(inputs["sizes"] / self._side)
            pairs.append((whole.labels(inputs["labels"], side), known_pixels(inputs, whole, side)))
        taught, known = map(torch.cat, zip(*pairs, strict=True))
        return size_factors(taught, known, self._method)

    # A step

    def inputs(self, batch: Batch, batch_idx: int) -> Batch:
        """All that a step needs to know of its images. Within a phase, the names and shapes stay the same."""
        trainer, schedule = self._trainer, self._schedule
        step, per_step = trainer.global_step, trainer.accumulate_grad_batches
        if self._loader is None:
            batch = moved(
                users_batch(batch, self._side, self._method.stretch, len(self._parts.classes)), self._device
            )
            draws = augmentation_draws(
                trainer.global_rank, step * per_step + batch_idx % per_step, len(batch["tags"])
            )
            batch["draws"] = torch.from_numpy(draws).to(self._device)
        # A Trainer in true half precision has rounded these.
        batch = batch | {"tags": batch["tags"].float(), "draws": batch["draws"].float().clamp(max=1 - 2**-24)}
        names = ["image", "sizes"]
        if uses_tokens(self._network, schedule, step):
            names += ["features", *["seeds"] * (self._has_static_seeds and step < schedule.teach)]
            batch |= {"mirrored": batch["draws"][:, 3] < 0.5} if self._mirrors else {}
        return self._gathered(batch, names + ["labels"] * (step >= schedule.teach))

    def view(self, inputs: Batch) -> View:
        """Whole images with their frozen features, or else random crops."""
        if "features" in inputs:
            return self._whole_view(inputs)
        method, draws, share = self._method, inputs["draws"], self._crop_side / self._side
        sides = share / method.zoom[1], share / method.zoom[0]
        crop = Crop.random(inputs["sizes"] / self._side, draws[:, :4], sides, method.flip)
        if method.flip and method.turn_share:
            crop = crop.turned(draws[:, 8:10], method.turn_share)
        images = crop.images(inputs["image"], self._crop_side).contiguous(memory_format=torch.channels_last)
        jittered = jitter_colours(images, draws[:, 4:7], method.colour_jitter)
        return View(crop, jittered.contiguous(memory_format=torch.channels_last), images, None)

    def step_of(self, inputs: Batch, view: View, features: Features) -> Step:
        """With no logits yet."""
        side, unset = (
            -(-view.images.shape[2] // MASK_STRIDE),
            dict.fromkeys(("class_logits", "mask_logits", "tag_logits")),
        )
        return Step(
            images=view.images,
            tags=inputs["tags"],
            valid=view.crop.valid(side),
            features=features.deep,
            coarse_valid=view.crop.valid(features.deep.shape[2]),
            levels=features,
            network=self._network,
            background=self._parts.inference.background,
            known=known_pixels(inputs, view.crop, side),
            has_boxes=inputs.get("has_boxes"),
            **unset,  # type: ignore[arg-type]
        )

    def dropout(self, inputs: Batch) -> Tensor | None:
        """Gains (N, D) on the mask head's features. They follow from the draws, so a resume repeats them."""
        rows = (inputs["draws"][:, 7] * _DROPOUT_PATTERNS).long()
        return self._gains[rows] if self._method.feature_dropout else None

    def _gathered(self, batch: Batch, names: list[str]) -> Batch:
        batch = dict(batch)
        found: Batch = {name: batch[name] for name in ("tags", "draws", "mirrored") if name in batch}
        for name in names:
            found[name] = self.cache.get(name, batch)
            if name == "features":  # Seeds that are not cached build on them.
                batch[name] = found[name]
        return found if self._labels is None else found | self._labels.of(batch["index"])

    def _whole_view(self, inputs: Batch) -> View:
        extent = inputs["sizes"] / self._side
        crop = Crop.mirror(extent, inputs["mirrored"]) if "mirrored" in inputs else Crop.whole(extent)
        images, features = _as_floats(_as_seen(inputs["image"], inputs)), None
        if "features" in inputs:
            features = Features.from_tokens(
                inputs["features"].to(self._dtype), self._network.backbone.channels
            )
        return View(crop, images, images, features)

    # What is cached, and what parts are fitted to

    @property
    def _has_static_seeds(self) -> bool:
        return getattr(self._parts.seeds, "is_static", False)

    def _tokens(self, batch: Batch) -> Tensor:
        with self._trainer.precision_plugin.forward_context():
            return self._store.tokens(_as_seen(self.cache.get("image", batch), batch), self._kept_dtype)

    def _seeds(self, batch: Batch) -> Tensor:
        with torch.no_grad(), torch.autocast(self._device.type, enabled=False):
            return labeller_of(self._parts).seed(self._whole_step(batch)).half()

    def _whole_step(self, batch: Batch) -> Step:
        is_frozen = uses_tokens(self._network, self._schedule, self._trainer.global_step)
        inputs = self._gathered(batch, ["image", "sizes", *["features"] * is_frozen])
        view = self._whole_view(inputs)
        return self.step_of(inputs, view, view.features or self._network.encode(view.images))

    def _training_set(self) -> TrainingSet:
        if self._loader is None:
            sample = sample_of(
                self._trainer.train_dataloader, self._side, self._method.stretch, len(self._parts.classes)
            )
            tags = sample["tags"]

            def batches(rows: Tensor) -> Iterator[Batch]:
                for some in rows.split(self.cache.batch_size):
                    yield moved({name: values[some] for name, values in sample.items()}, self._device)
        else:
            tags = torch.from_numpy(self._loader.tags).float()

            def batches(rows: Tensor) -> Iterator[Batch]:
                return self.cache.batches(rows.numpy())

        labelled = torch.zeros(0, dtype=torch.long) if self._labels is None else self._labels.images
        return TrainingSet(
            classes=self._parts.classes,
            tags=tags,
            labelled=labelled,
            background=self._parts.inference.background,
            device=self._device,
            memory=device_bytes(self._device),
            seed=self._seed,
            steps=lambda rows: map(self._whole_step, batches(rows)),
        )

    def _order(self, loader: TrainLoader) -> Order:
        trainer, method, tags = self._trainer, self._method, loader.tags
        most = method.repeat_most if method.repeat_rare_tags else 1
        return Order(
            repeats=repeats_of_rare_tags(tags, method.repeat_power, most),
            batch_size=loader.shape.size,
            seed=self._seed,
            steps=max(1, self._schedule.end),
            labelled=np.arange(0) if self._labels is None else self._labels.images.numpy(),
            labelled_share=method.label_share,
            labelled_from=self._schedule.labels,
            batches_per_step=trainer.accumulate_grad_batches,
            rank=trainer.global_rank,
            ranks=trainer.world_size,
        )

    def _bytes_by_phase(self) -> list[list[int]]:
        """An image's bytes in each table of each phase."""
        network, schedule, pixels = self._network, self._schedule, self._side**2
        tokens = (1 + self._mirrors) * (self._side // network.backbone.stride) ** 2
        features = tokens * (1 + network.num_layers) * network.backbone.channels * self._kept_dtype.itemsize
        phases = []
        for step in (step for step in {0, *schedule.changes} if step < max(1, schedule.end)):
            is_frozen, is_taught = uses_tokens(network, schedule, step), step >= schedule.teach
            has_seeds = self._has_static_seeds and not is_taught
            sizes = (
                3 * pixels,
                features * is_frozen,
                2 * tokens * len(self._parts.classes) * has_seeds,
                2 * pixels * is_taught,
            )
            phases.append([size for size in sizes if size])
        return phases


def _as_floats(canvases: Tensor) -> Tensor:
    return canvases.contiguous(memory_format=torch.channels_last) / 255


def _as_seen(canvases: Tensor, batch: Batch) -> Tensor:
    if "mirrored" not in batch:
        return canvases
    return torch.where(batch["mirrored"][:, None, None, None], canvases.flip(3), canvases)
