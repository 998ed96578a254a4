"""One step's way from seeds to the mask head's pseudo-labels: seed, switch, refine, threshold."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from wsseg.config.method import MethodSettings
from wsseg.method.maps import IGNORE, one_hot, resize, resize_valid
from wsseg.method.protocols import TrainingSet, checked_maps, left_out_in
from wsseg.method.step import Step
from wsseg.ops import balanced_kl


class PseudoLabeller(NamedTuple):
    """The parts that make pseudo-labels, in their order."""

    seeds: nn.Module
    refiners: Sequence[nn.Module]
    switch: nn.Module
    method: MethodSettings

    def fit(self, data: TrainingSet) -> dict[str, Any]:
        """Fit each part that has a `fit`. Returns what they found out, under "seeds" and "refiners"."""
        findings: dict[str, Any] = {}
        if hasattr(self.seeds, "fit") and (found := self.seeds.fit(data)):  # type: ignore[operator]
            findings["seeds"] = found
        data = replace(data, left_out=left_out_in(findings))
        for number, refiner in enumerate(self.refiners):
            # Other seeds, such as CAMs, say nothing until the network has learnt.
            is_known = getattr(self.seeds, "is_static", False)
            maps = self._replace(refiners=self.refiners[:number]).maps if is_known else None
            if hasattr(refiner, "fit") and (found := refiner.fit(replace(data, maps=maps))):  # type: ignore[operator]
                findings.setdefault("refiners", {})[type(refiner).__name__] = found
        return findings

    def maps(self, step: Step) -> Tensor:
        """The refined seeds (N, C, H / 4, W / 4), with no switch, and blind to the user's labels."""
        step = replace(step, known=None)
        return self._fine(step, self._coarse(step, self.seed(step)))

    def seed(self, step: Step) -> Tensor:
        """The seeds of the tagged classes, at their own size."""
        return checked_maps(self.seeds, self.seeds(step), step) * step.tags[:, :, None, None]

    def __call__(self, step: Step, seeds: Tensor, copy_logits: Tensor | None = None) -> Tensor:
        """`seed(step)` -> targets. Classes switch to `copy_logits`, a frozen copy's mask logits, if given."""
        if not self._coarse_refiners or seeds.shape[2] != seeds.shape[3]:
            seeds = _at_mask_size(step, seeds)
        maps = self._coarse(step, seeds)
        if copy_logits is not None:
            loss = balanced_kl(step.mask_logits, threshold(step, maps, self.method), IGNORE)
            own = resize(copy_logits, seeds.shape[2], antialias=True)
            switched = self.switch(seeds.contiguous(), own, loss, step.tags, step.tag_logits.sigmoid())
            maps = self._coarse(step, switched)
        labels = threshold(step, self._fine(step, maps), self.method)
        if getattr(self.seeds, "abstains", False):
            is_unknown = (seeds.amax(dim=(2, 3)) == 0) & (step.tags > 0)
            labels.masked_fill_(is_unknown[:, :, None, None], IGNORE)
        return labels

    @property
    def _coarse_refiners(self) -> list[nn.Module]:
        return list(takewhile(lambda refiner: getattr(refiner, "coarse", False), self.refiners))

    def _coarse(self, step: Step, maps: Tensor) -> Tensor:
        for refiner in self._coarse_refiners:
            maps = checked_maps(refiner, refiner(step, maps), step)
        return _at_mask_size(step, maps)

    def _fine(self, step: Step, maps: Tensor) -> Tensor:
        for refiner in self.refiners[len(self._coarse_refiners) :]:
            maps = _at_mask_size(step, checked_maps(refiner, refiner(step, _allowed(step, maps)), step))
        return maps


def threshold(step: Step, maps: Tensor, method: MethodSettings) -> Tensor:
    """Maps (N, C, H / 4, W / 4) -> targets, in which the user's own labels have the last word.

    A tagged class is 1 where it wins above `high`. Where the winner lies between `low` and `high`, the
    image's classes are ignored, and on padding all are. With no background, every winner counts.
    """
    low, high = (method.low, method.high) if step.background else (-1, 0)
    value, winner = _allowed(step, maps).max(dim=1, keepdim=True)
    tagged = step.tags[:, :, None, None] > 0
    is_sure, is_unsure = value > high, (value > low) & (value <= high)
    positive = one_hot(winner, maps.shape[1]) & is_sure & tagged
    labels = torch.where((is_unsure & tagged) | ~step.valid, IGNORE, positive.float())
    return labels if step.known is None else torch.where(step.known == IGNORE, labels, step.known)


def _allowed(step: Step, maps: Tensor) -> Tensor:
    return maps if step.known is None else maps * (step.known != 0)


def _at_mask_size(step: Step, maps: Tensor) -> Tensor:
    if maps.shape[2:] == step.coarse_valid.shape[2:]:
        return resize_valid(maps, step.coarse_valid, step.valid.shape[2])
    return resize(maps, step.valid.shape[2], antialias=True)
