"""A refiner that learns from a few labelled images where the maps go wrong, and corrects them in all images.

A mask head on frozen features cannot do that: it learns the few by heart, and follows the seeds elsewhere.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from wsseg.config.fields import Count, Fraction, NonNegative, Positive, PositiveCount
from wsseg.method.descent import descend, draw_batches
from wsseg.method.label_loss import LabelLoss, Labels
from wsseg.method.maps import log_shares, min_max, resize
from wsseg.method.projection import IMAGES_FOR_PCA, TokenReducer
from wsseg.method.protocols import Part, TrainingSet
from wsseg.method.step import Step


class _Sample(NamedTuple):
    """M images, of which the labelled ones come first."""

    tokens: Tensor  # (M, h, w, J)
    images: Tensor  # (M, 3, S, S)
    tags: Tensor  # (M, C)
    maps: Tensor  # (M, C, S, S): what is to be corrected


@dataclass(eq=False)
class LabelCorrection(Part):
    """Adds to the logits of maps (N, C, S, S) a linear layer on the features, and units that see pixels.

    Both start at 0, so a class that no labelled image shows keeps its maps, as all do with no labels.

    Example:
        >>> wsseg.WeakSegmenter(classes, refiners=["colour", "contour", LabelCorrection(steps=300)])
    """

    labelled_images: PositiveCount = 128
    """The most labelled images that it learns from."""
    other_images: Count = 256
    """Further images, whose confident pixels it must keep. It would else call all that is new background."""
    width: PositiveCount = 256
    """Of each depth's features after PCA."""
    pixel_units: PositiveCount = 16
    """Hidden units that see each pixel's colour and its features."""
    steps: PositiveCount = 150
    """Of AdamW."""
    batch_size: PositiveCount = 6
    """Labelled images in a step, beside as many others."""
    lr: Positive = 0.02
    """AdamW's rate."""
    exposure_noise: NonNegative = 0.15
    """The deviation of a random factor on each image. Two images of a class would else teach their light."""
    map_gain: Positive = 12.0
    """Logits for a map's step from 0 to 1."""
    map_gain_in_fit: Positive = 3.0
    """The same while it learns: less, so that its errors are its own, and average out with the maps'."""
    confident: Fraction = 0.8
    """A winning map above this is a confident pixel."""
    confident_weight: NonNegative = 0.2
    """Of the loss on losing such pixels, times their precision on the labelled images, cubed."""
    click_margin: NonNegative = 2.0
    """Logits by which a class must lose where a click denies it."""
    least_weight: Fraction = 0.4
    """Of the correction. The mask head averages out the maps' errors, but not those that a few teach."""
    weight_per_gain: NonNegative = 1.5
    """Its weight is this times the fall in the label loss that it brings, from `least_weight` to 1."""
    images_for_full_weight: PositiveCount = 4
    """Its weight is at most n over this for n labelled images: one may be the rare one on which maps fail."""
    loss: LabelLoss = field(default_factory=LabelLoss)
    """How labels judge a map."""

    replay_safe = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._layers: _Layers | None = None

    def forward(self, step: Step, maps: Tensor) -> Tensor:
        if self._layers is None:
            return maps
        with torch.autocast(maps.device.type, enabled=False):
            images = resize(step.images, maps.shape[2], antialias=True)
            coarse, fine = self._layers(self._reducer(step), images)
            logits = self._weight * (coarse + fine) + self.map_gain * (maps - 0.5)
            shares = log_shares(logits, step.tags, step.background)[:, 1:].exp()
        return min_max(shares) if step.background else shares

    def fit(self, data: TrainingSet) -> dict[str, Any] | None:
        self._layers, count = None, min(len(data.labelled), self.labelled_images)
        if not count:
            return None
        generator = data.generator()
        rows = data.draw(count + self.other_images, generator, labelled=count)
        self._reducer = TokenReducer(data.steps(rows[:IMAGES_FOR_PCA]), self.width)
        labels = Labels.of(data.steps(rows[:count]))
        sample = _Sample(
            *map(torch.cat, zip(*(self._read(step, data) for step in data.steps(rows)), strict=True))
        )
        layers = _Layers(sample, labels, self.pixel_units, generator)
        descend(layers.weights, self._losses(layers, sample, labels, data, generator), self.steps, self.lr)
        self._layers, self._weight = (
            layers,
            self._earned_weight(layers, sample, labels) if data.background else 1.0,
        )
        return {"labelled_images": count, "weight": round(self._weight, 3)}

    def _read(self, step: Step, data: TrainingSet) -> _Sample:
        undecided = step.valid * step.tags[:, :, None, None] / 2
        maps = undecided if data.maps is None else data.maps(step)
        return _Sample(
            self._reducer(step), resize(step.images, maps.shape[2], antialias=True), step.tags, maps
        )

    def _losses(
        self,
        layers: "_Layers",
        sample: _Sample,
        labels: Labels,
        data: TrainingSet,
        generator: torch.Generator,
    ) -> Iterable[Tensor]:
        count = len(labels.tags)
        batches = draw_batches(count, self.steps, self.batch_size, generator).to(data.device)
        noise = torch.randn(*batches.shape, 1, 1, 1, generator=generator).to(data.device)
        is_tagged = sample.tags.amax(dim=1).cpu() + 1e-9
        others = torch.multinomial(is_tagged, batches.numel(), True, generator=generator).to(data.device)
        areas = (sample.maps[:count] > 0.5).sum(dim=(2, 3))
        # The maps of a tiny thing can be many times too large, and then their confident pixels mean little.
        confident = self._confident(sample.maps[:count])
        precision = (confident & (labels.known > 0)).sum(dim=(0, 2, 3)) / confident.sum(dim=(0, 2, 3)).clamp(
            min=1
        )

        for rows, exposure, other_rows in zip(batches, noise, others.view_as(batches), strict=True):
            few = labels.select(rows)
            coarse, fine = layers(
                sample.tokens[rows], sample.images[rows] * (1 + self.exposure_noise * exposure)
            )
            # From clicks, units that see pixels would learn to draw specks.
            from_clicks = fine.detach() + self.click_margin * (few.known == 0)
            fine = torch.where(few.is_sparse[:, None, None, None], from_clicks, fine)
            logits = coarse + fine + self.map_gain_in_fit * (sample.maps[rows] - 0.5)
            lost = self._lost_share(layers, _Sample(*(each[other_rows] for each in sample)), data.background)
            kept = self.confident_weight * (precision**3 * lost).sum()
            yield self.loss(logits, few, data.background, areas[rows]) + kept

    def _lost_share(self, layers: "_Layers", some: _Sample, background: bool) -> Tensor:
        """(C,): of the confident pixels. An image counts by a bounded amount, as some maps are wrong."""
        coarse, fine = layers(some.tokens, some.images)
        logits = coarse + fine + self.map_gain_in_fit * (some.maps - 0.5)
        confident, lost = (
            self._confident(some.maps),
            1 - log_shares(logits, some.tags, background)[:, 1:].exp(),
        )
        by_image = (lost * confident).sum(dim=(2, 3)) / confident.sum(dim=(2, 3)).clamp(min=1)
        return by_image.sum(dim=0) / some.tags.sum().clamp(min=1)

    def _confident(self, maps: Tensor) -> Tensor:
        return (maps > self.confident) & (maps == maps.amax(dim=1, keepdim=True))

    def _earned_weight(self, layers: "_Layers", sample: _Sample, labels: Labels) -> float:
        count, loss = len(labels.tags), replace(self.loss, growth_weight=0)
        maps = sample.maps[:count]
        plain, areas = self.map_gain * (maps - 0.5), (maps > 0.5).sum(dim=(2, 3))
        coarse, fine = layers(sample.tokens[:count], sample.images[:count])
        gain = loss(plain, labels, True, areas) - loss(plain + coarse + fine, labels, True, areas)
        weight = float((self.weight_per_gain * gain).clamp(self.least_weight, 1))
        return min(weight, count / self.images_for_full_weight)


class _Layers:
    """Plain tensors and no module, since they are fitted anew at each launch, and not trained or saved."""

    def __init__(self, sample: _Sample, labels: Labels, units: int, generator: torch.Generator) -> None:
        def weight(*shape: int, scale: float = 0.0) -> Tensor:
            return (scale * torch.randn(shape, generator=generator)).to(sample.maps.device).requires_grad_()

        classes, width, half = sample.maps.shape[1], sample.tokens.shape[3], max(1, units // 2)
        deviation, self._mean = torch.std_mean(sample.images[: len(labels.tags)], dim=(0, 2, 3), keepdim=True)
        self._deviation = deviation.clamp(min=0.01)
        self._linear = weight(classes, width), weight(classes)
        self._context = weight(half, width, scale=0.1)
        self._colours = weight(half, 3, 3, 3, scale=0.2), weight(half)
        self._hidden = weight(units, 2 * half, 1, 1, scale=0.3), weight(units)
        self._out = weight(classes, units, 1, 1)
        self.weights = [*self._linear, self._context, *self._colours, *self._hidden, self._out]
        self._is_outlined = (labels.tags * ~labels.is_sparse[:, None]).amax(dim=0)[:, None, None]  # (C, 1, 1)

    def __call__(self, tokens: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
        """The linear layer's logits and the pixel units', each (N, C, S, S)."""
        tokens = tokens.float()
        # Tokens have unit length, so these factors set how fast the two layers learn beside the others.
        linear, context = (
            resize(maps.permute(0, 3, 1, 2), images.shape[2])
            for maps in (3 * F.linear(tokens, *self._linear), F.linear(tokens, self._context) / 2)
        )
        colours = F.conv2d((images - self._mean) / self._deviation, *self._colours, padding=1).relu()
        hidden = F.conv2d(torch.cat([context, colours], dim=1), *self._hidden).relu()
        return linear, F.conv2d(hidden, self._out) * self._is_outlined
