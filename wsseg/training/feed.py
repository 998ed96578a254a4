"""What each phase of a run needs to know of its images, and where that comes from."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from lightning.fabric.utilities.data import sized_len
from torch import Tensor

from wsseg.method.seeds.ensemble import EnsembleSeeds
from wsseg.method.teaching import teacher_labels
from wsseg.models.features import Features, token_features
from wsseg.training.augment import Crop, jitter_colours
from wsseg.training.batches import Batch, augmentation_draws, checked_images, checked_tags, on_canvases
from wsseg.training.labels import TrueLabels
from wsseg.training.seeding import fit_seeds
from wsseg.training.sources import Sources

if TYPE_CHECKING:
    from wsseg.training.datamodule import TaggedDataModule
    from wsseg.training.module import WeakSegmenter

_DROPOUT_PATTERNS = 2048


def _as_floats(canvases: Tensor) -> Tensor:
    return canvases.contiguous(memory_format=torch.channels_last) / 255


def _as_seen(canvases: Tensor, batch: Batch) -> Tensor:
    if "mirrored" not in batch:
        return canvases
    return torch.where(batch["mirrored"][:, None, None, None], canvases.flip(3), canvases)


class Feed:
    """Lives for one fit. It fills the caches, so the module must be on its device, with its weights restored.

    `data` is None for a plain DataLoader, whose images have no index to be cached under.
    """

    def __init__(self, module: WeakSegmenter, data: TaggedDataModule | None) -> None:
        self._module, network = module, module.network
        multiple = network.size_multiple
        self.crop_side = max(2, round(module.crop_size / multiple)) * multiple
        self.canvas_side = side = (
            max(2, round(self.crop_side * module.method.photo_scale / multiple)) * multiple
        )
        self.data, self.stretch, self.labels = data, module.method.stretches, None
        count = 0 if data is None else len(data.train_records)
        self.mirrors = module.method.flip and count < module.method.mirror_below
        self._entered: int | None = None
        self._dtype = self._feature_dtype()
        self._most_tags = None
        if data is not None:
            self._most_tags = max(len(record.tags) for record in data.train_records)
            if any(record.has_labels for record in data.train_records):
                self.labels = TrueLabels(data.train_records, side, self.stretch, module.device)
            data.plan_blocks(self._tables_by_phase(), module.schedule.end)
        self.sources = Sources(module.trainer, data, side, self.stretch)
        self.is_plain = data is None
        self._gains = None
        if share := module.method.feature_dropout:
            shape, generator = (_DROPOUT_PATTERNS, network.mask_head.channels), torch.Generator()
            kept = torch.rand(shape, generator=generator.manual_seed(0)) >= share
            self._gains = (kept / (1 - share)).to(module.device)
        self.encode, self.segment = network.encode, network.segment
        if module.model_config.get("compile"):
            self.encode = torch.compile(network.encode, dynamic=False)
            self.segment = torch.compile(network.segment, dynamic=False)

    def enter(self, step: int) -> None:
        """Set up what the phase of `step` needs, be it the next step or the first after a resume."""
        module = self._module
        schedule, backbone = module.schedule, module.network.backbone
        if module.snapshot is not None and module.snapshot.training:
            module.snapshot.eval()
        if backbone.training and step < schedule.backbone:
            backbone.eval()
        if step == self._entered or step >= schedule.end:
            return
        resumed, self._entered = self._entered is None, step
        if step in schedule.snapshots:
            assert module.snapshot is not None
            module.snapshot.load_state_dict(module.network.state_dict())
        if resumed or step == schedule.backbone:
            backbone.train(step >= schedule.backbone)
            self.sources.forget("features")
            self.sources.forget("seeds")
            if self._uses_tokens(step):
                self._keep_tokens(with_seeds=self._uses_prepared_seeds(step))
        if step >= schedule.teach and (resumed or step in schedule.snapshots):
            self.sources.forget("seeds")
            self.sources.define("labels", self._teacher_labels, self._bytes_of("labels"))
        self.sources.hold_block_of(step)

    def inputs(self, batch: Batch, batch_idx: int) -> Batch:
        """All that the step needs to know of its images."""
        module, trainer = self._module, self._module.trainer
        step, per_step = module.global_step, trainer.accumulate_grad_batches
        if self.is_plain:
            batch = self._on_canvases(batch)
            position = step * per_step + batch_idx % per_step
            draws = augmentation_draws(trainer.global_rank, position, len(batch["tags"]))
            batch["draws"] = torch.from_numpy(draws).to(module.device)
        if self.data is not None and not self.sources.has_images and "image" not in batch:
            # A signal has cut the filling of a block short, and this is the last step.
            images = (self.data.train_records[index].read_photo() for index in batch["index"].tolist())
            placed = on_canvases(images, self.canvas_side, self.stretch)
            batch = batch | {name: value.to(module.device) for name, value in placed.items()}
        if self.mirrors and self._uses_tokens(step):
            batch = batch | {"mirrored": batch["draws"][:, 3] < 0.5}
        needs = {
            "sizes": True,
            "image": module.runs_mask_head or not self._uses_tokens(step),
            "features": self._uses_tokens(step),
            "labels": step >= module.schedule.teach,
        }
        found = {name: self.sources.get(name, batch) for name, needed in needs.items() if needed}
        if self._uses_prepared_seeds(step):
            found["seeds"] = self.sources.get("seeds", batch | found)
        if self.labels is not None:
            found |= self.labels.of(batch["index"])
        return {name: batch[name] for name in ("tags", "draws", "mirrored") if name in batch} | found

    def look(self, inputs: Batch) -> tuple[Crop, Any, Features]:
        """The step's window on each image, its pixels (None if no part needs them), and its features."""
        module, draws = self._module, inputs["draws"]
        method, extent = module.method, inputs["sizes"] / self.canvas_side
        if "features" in inputs:
            images = _as_floats(_as_seen(inputs["image"], inputs)) if "image" in inputs else None
            crop = Crop.mirror(extent, inputs["mirrored"]) if "mirrored" in inputs else Crop.whole(extent)
            tokens = inputs["features"].to(self._dtype).permute(0, 3, 1, 2)
            split = tokens.shape[1] - module.network.backbone.channels
            if not split:
                return crop, images, Features(tokens)
            deep = tokens[:, split:].contiguous(memory_format=torch.channels_last)
            return crop, images, token_features(deep, tokens[:, :split])

        side = self.crop_side / self.canvas_side
        crop = Crop.random(extent, draws[:, :4], (side / method.zoom[1], side / method.zoom[0]), method.flip)
        images = crop.photos(inputs["image"], self.crop_side)
        images = jitter_colours(images, draws[:, 4:7], method.colour_jitter)
        images = images.contiguous(memory_format=torch.channels_last)
        with torch.set_grad_enabled(module.global_step >= module.schedule.backbone):
            return crop, images, self.encode(images)

    def dropout(self, inputs: Batch) -> Tensor | None:
        """Gains (N, D) on the mask head's features. They follow from the draws, so a resume repeats them."""
        return None if self._gains is None else self._gains[(inputs["draws"][:, 7] * len(self._gains)).long()]

    def layers_of(self, batch: Batch) -> list[Tensor]:
        """The frozen tokens (N, h, w, D) of each of the backbone's layers, the deepest last."""
        tokens = batch["features"] if "features" in batch else self.sources.get("features", batch)
        return list(tokens.to(self._dtype).split(self._module.network.backbone.channels, dim=3))

    def plain_batches(self, about: int | None = None) -> Iterator[Batch]:
        """A plain loader's batches; with `about`, that many images' worth from all over the epoch."""
        loader: Any = self._module.trainer.train_dataloader
        for number, batch in enumerate(loader):
            every = max(1, -(-(sized_len(loader) or 0) * len(batch["image"]) // about)) if about else 1
            if number % every == 0:
                yield self._on_canvases(batch)

    def _keep_tokens(self, with_seeds: bool) -> None:
        self.sources.define("features", self._tokens, self._bytes_of("features"), self.mirrors)
        if with_seeds and (make := fit_seeds(self._module, self)) is not None:
            self.sources.define("seeds", make, self._bytes_of("seeds"), self.mirrors)

    def _bytes_of(self, name: str) -> int:
        """Of one image's value."""
        network, side = self._module.network, self.canvas_side
        if name in ("image", "labels"):
            return (3 if name == "image" else 2) * side**2
        token_bytes = (1 + network.num_layers) * network.backbone.channels * self._kept_dtype().itemsize
        seed_bytes = 2 * len(self._module.classes)
        return (side // network.backbone.stride) ** 2 * (token_bytes if name == "features" else seed_bytes)

    def _tables_by_phase(self) -> list[list[int]]:
        """An image's bytes in each table of each phase."""
        schedule, phases = self._module.schedule, []
        for step in (step for step in {0, *schedule.changes} if step < schedule.end):
            views = (1 + self.mirrors) * self._uses_tokens(step)
            counts = {
                "image": 1,
                "features": views,
                "seeds": views * self._uses_prepared_seeds(step),
                "labels": step >= schedule.teach,
            }
            phases.append([count * self._bytes_of(name) for name, count in counts.items() if count])
        return phases

    def _uses_prepared_seeds(self, step: int) -> bool:
        return isinstance(self._module.seeds, EnsembleSeeds) and step < self._module.schedule.teach

    def _uses_tokens(self, step: int) -> bool:
        """A frozen transformer sees whole canvases unchanged, so that its tokens are computed once."""
        return step < self._module.schedule.backbone and not self._module.network.backbone.detail_channels

    def _on_canvases(self, batch: Mapping[str, Any]) -> Batch:
        images = checked_images(batch)
        tags = checked_tags(batch, len(self._module.classes)).to(self._module.device)
        placed = on_canvases(images, self.canvas_side, self.stretch)
        return {"tags": tags, **{key: value.to(tags.device) for key, value in placed.items()}}

    def _feature_dtype(self) -> torch.dtype:
        with self._module.trainer.precision_plugin.forward_context():
            kind = self._module.device.type
            return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32

    def _kept_dtype(self) -> torch.dtype:
        """Several layers' tokens are rounded to 16 bits, cached or not, so that more images fit."""
        is_rounded = self._module.network.num_layers and self._dtype == torch.float32
        return torch.float16 if is_rounded else self._dtype

    def _tokens(self, batch: Batch) -> Tensor:
        """(N, h, w, layers * D): channels last, as the heads want them."""
        module = self._module
        with torch.no_grad(), module.trainer.precision_plugin.forward_context():
            found = module.network.encode(_as_floats(_as_seen(self.sources.get("image", batch), batch)))
        tokens = found.deep if found.layers is None else torch.cat([found.layers, found.deep], dim=1)
        return tokens.permute(0, 2, 3, 1).to(self._kept_dtype(), memory_format=torch.contiguous_format)

    def _teacher_labels(self, batch: Batch) -> Tensor:
        module, tags = self._module, batch["tags"]
        method, network, side = module.method, module.snapshot, self.canvas_side
        if module.teacher is not None:
            network, side = module.teacher.network, module.teacher.settings.size
        assert network is not None
        most_tags = int(tags.sum(dim=1).max()) if self._most_tags is None else self._most_tags
        sides = [side * scale for scale in method.teach_scales]
        with module.trainer.precision_plugin.forward_context():
            images = _as_floats(self.sources.get("image", batch))
            valid = Crop.whole(self.sources.get("sizes", batch) / self.canvas_side).valid(self.canvas_side)
            return teacher_labels(
                network, images, valid, tags, most_tags, sides, method.flip, method.teach_refine_iterations
            )
