"""The default seeds: blends of several cues, each class in the way that proves best on its own images."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from wsseg.config.fields import Count, Fraction, PositiveCount
from wsseg.method.label_loss import Labels
from wsseg.method.maps import IMPOSSIBLE, min_max, one_hot, resize
from wsseg.method.projection import IMAGES_FOR_PCA, Projection, TokenReducer
from wsseg.method.protocols import Part, TrainingSet, draw_balanced
from wsseg.method.seeds.doubt import Doubt
from wsseg.method.seeds.matching import Bank
from wsseg.method.seeds.probes import CamProbe, Probe
from wsseg.method.seeds.selection import Selection, count_true
from wsseg.method.step import Step
from wsseg.models import Features
from wsseg.models.affinity import affinity, random_walk
from wsseg.models.heads import against_background


@dataclass(eq=False)
class EnsembleSeeds(Part):
    """Seeds from a transformer's frozen features, fitted once to the training images: `Step` -> (N, C, h, w).

    `cues` says in several ways where a class is, and `blends` combines them. Each blend, after a short and a
    long random walk, is a candidate, and each class weighs the candidates by how well their masks can be
    learnt. Masks of a tumour can. Masks of the whole brain cannot, as untagged images show brains too.

    To add a cue, extend both methods, as examples/own_cue.py does.

    Example:
        >>> wsseg.WeakSegmenter(classes, seeds=EnsembleSeeds(walk_steps=4, selection={"temperature": 0.03}))
    """

    walk_steps: Count = 7
    """Of the long random walk. The short one has one."""
    images: PositiveCount = 4096
    """The most images that the cues are fitted to, drawn so that rare tags show. A CPU takes a quarter."""
    memory_share: Fraction = 0.16
    """The most of the device's memory that their features may take."""
    labelled_images: Count = 128
    """The most images with masks, boxes or points among them. The probes learn from those too."""
    width: PositiveCount = 256
    """Of each depth's features after PCA."""
    bank_images: PositiveCount = 256
    """That tokens are matched in. A CPU takes half."""
    neighbours: PositiveCount = 3
    """The best matches that novelty averages."""
    doubt: Doubt = field(default_factory=Doubt)
    """Which images are left out, as their tags seem wrong."""
    cam: CamProbe = field(default_factory=CamProbe)
    """The layer of the cue `cam`, on the last features."""
    probe: Probe = field(default_factory=Probe)
    """That of `probe`, on all depths."""
    selection: Selection = field(default_factory=Selection)
    """How the candidates are weighed."""

    is_static = True

    def cues(self, step: Step) -> dict[str, Tensor]:
        """Maps (N, C, h, w) from 0 to 1 by name, for images that have a tag. Each fails somewhere.

        cam         a tag head that also learns a background; it fails on classes that fill the border
        probe       a linear layer trained through each image's top tokens; on a backdrop that goes with a tag
        ridge       how much better a token matches in images with the tag, other tags being equal
        rare_ridge  the same on whitened tokens, in which rare patterns count as much as common ones
        novelty     how unlike a token is to all those in images without the tag; on classes that look alike
        """
        tokens, absent = self._reducer(step), step.tags[:, :, None, None] == 0
        logits = self._cam(step.features.permute(0, 2, 3, 1)).masked_fill(absent, IMPOSSIBLE)
        cam = min_max(against_background(logits))
        matched = self._bank.cues(tokens, step.tags, self.neighbours)
        others = {"probe": self._probe(tokens).sigmoid(), **matched}
        # A tag that is on every image has nothing to be told from, and only the CAM's background remains.
        return {"cam": cam} | {
            name: torch.where(self._is_everywhere, cam, min_max(maps)) for name, maps in others.items()
        }

    def blends(self, cues: dict[str, Tensor], background: bool) -> dict[str, Tensor]:
        """Maps (N, C, h, w) of any range, by name. A product keeps what two cues agree on."""
        if not background:  # Classes only have to win against each other.
            return {"sum": cues["probe"] + cues["ridge"] + cues["novelty"]}
        return {
            "cam": cues["cam"],
            "probed": (cues["cam"] + cues["probe"]) * cues["novelty"],
            "broad": cues["cam"] + cues["ridge"] * (cues["probe"] + cues["rare_ridge"]),
        }

    def forward(self, step: Step) -> Tensor:
        return self._weighted(self._candidates(step), step.background)

    def fit(self, data: TrainingSet) -> dict[str, Any]:
        """Returns each class's weights on the candidates, the heaviest one, and each class's median area."""
        generator, on_gpu = data.generator(), data.device.type == "cuda"
        [first] = data.steps(torch.tensor([0]))
        room = int(self.memory_share * data.memory / (2 * first.features.nbytes))
        count = max(IMAGES_FOR_PCA, min(self.images if on_gpu else self.images // 4, room))
        num_labelled = min(len(data.labelled), self.labelled_images, count // 2)
        drawn = data.draw(count, generator, num_labelled)
        self._reducer = TokenReducer(data.steps(drawn[:IMAGES_FOR_PCA]), self.width)
        rows, tokens = self._fit_cues(data, drawn, num_labelled, generator)

        judged = torch.randperm(len(rows), generator=generator)[
            : self.selection.images // (1 if on_gpu else 2)
        ]
        tags = data.tags[rows[judged]]
        masks = torch.cat([self._masks(step) for step in data.steps(rows[judged])])  # (M, K, C, h, w)
        shares = count_true(masks, (3, 4)).cpu() / masks[0, 0, 0].numel()
        areas = shares.masked_fill(tags[:, None] == 0, torch.nan).nanmedian(dim=0).values  # (K, C)
        self._weights = torch.full(areas.shape, 1 / len(areas), device=data.device)
        if data.background:
            tags, is_small = tags.to(data.device), bool(areas[0].nanmedian() < self.selection.small_area)
            scores = self.selection.learnability(tokens, judged.to(data.device), masks, tags, generator)
            scores = self.selection.from_tags(scores, tags.amax(dim=0), self._blends, is_small)
            if num_labelled:
                scores = self._with_labels(scores, data, rows[:num_labelled])
            self._weights = self.selection.weights(scores)
        counts = {"images": len(rows), "doubtful_images": len(drawn) - len(rows)}
        return {**counts, "left_out": self._left_out, **self._findings(data, areas)}

    def _fit_cues(
        self, data: TrainingSet, drawn: Tensor, num_labelled: int, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """Returns the rows (M,) of `drawn` that are not doubted, and their reduced tokens (M, h, w, J)."""
        deep, tokens = self._tables(data, drawn)
        is_doubtful, are_noisy = self.doubt(tokens, data.tags[drawn].to(data.device), data.generator())
        is_kept = ~is_doubtful.cpu() | torch.isin(drawn, data.labelled)
        self._left_out = sorted(drawn[~is_kept].tolist()) if are_noisy else []
        rows, deep, tokens = drawn[is_kept], _keep(deep, is_kept), _keep(tokens, is_kept)
        tags, width = data.tags[rows].to(data.device), self._reducer.width
        labels = Labels.of(data.steps(rows[:num_labelled])) if num_labelled else None
        self._cam = self.cam.fit(deep, tags, labels, generator)
        self._probe = self.probe.fit(tokens, tags, labels, generator)
        banked = draw_balanced(tags, self.bank_images // (1 if tags.is_cuda else 2), generator)
        self._bank = Bank(tokens[banked], tags[banked], width, Projection(tokens, width, whiten=True))
        self._is_everywhere = (tags[banked].amin(dim=0) > 0)[:, None, None]
        self._walk_space = Projection(tokens, width)
        tagged = next(data.steps(rows[tags.amax(dim=1).argmax().cpu()][None]))
        self._blends = list(self.blends(self.cues(tagged), data.background))
        return rows, tokens

    def _tables(self, data: TrainingSet, rows: Tensor) -> list[Tensor]:
        """The last features (M, h, w, D) and the reduced tokens. torch.cat would need twice the memory."""
        tables: list[Tensor] = []
        filled = 0
        for step in data.steps(rows):
            parts = step.features.permute(0, 2, 3, 1), self._reducer(step)
            tables = tables or [part.new_empty((len(rows), *part.shape[1:])) for part in parts]
            for table, part in zip(tables, parts, strict=True):
                table[filled : filled + len(part)] = part
            filled += len(step.tags)
        return tables

    def _candidates(self, step: Step) -> Tensor:
        """(N, K, C, h, w): each blend after the short walk and, given a background, after the long one."""
        count = len(self._blends) * (2 if step.background else 1)
        maps = step.tags.new_zeros(len(step.tags), count, step.tags.shape[1], *step.features.shape[2:])
        if len(tagged := step.tags.any(dim=1).nonzero()[:, 0]):  # Most images of defects have no tag.
            maps[tagged] = self._walked_blends(step.select(tagged))
        return maps

    def _walked_blends(self, step: Step) -> Tensor:
        weights = affinity(Features(self._walk_space(self._reducer(step)).permute(0, 3, 1, 2)))
        blends = torch.cat(
            [min_max(maps) for maps in self.blends(self.cues(step), step.background).values()], 1
        )
        # Centred, since half precision would lose a long walk's small differences in the mean.
        maps = random_walk(blends - blends.mean(dim=(2, 3), keepdim=True), weights, min(1, self.walk_steps))
        if step.background:
            maps = torch.cat([maps, random_walk(maps, weights, max(0, self.walk_steps - 1))], dim=1)
        maps = min_max(maps).unflatten(1, (-1, step.tags.shape[1])) * step.tags[:, None, :, None, None]
        if step.background:
            return maps
        # A class that is on every image takes what the others leave.
        rest = 1 - (maps * ~self._is_everywhere).amax(dim=2, keepdim=True)
        return torch.where(self._is_everywhere, rest, maps)

    def _weighted(self, candidates: Tensor, background: bool) -> Tensor:
        maps = (candidates * self._weights[:, :, None, None]).sum(dim=1)
        return min_max(maps) if background else maps

    def _masks(self, step: Step) -> Tensor:
        maps = self._candidates(step)
        value, winner = maps.flatten(0, 1).max(dim=1, keepdim=True)
        return (one_hot(winner, maps.shape[2]) & (value > 0.5 * step.background)).view(maps.shape)

    def _with_labels(self, scores: Tensor, data: TrainingSet, rows: Tensor) -> Tensor:
        steps = list(data.steps(rows[: self.selection.labelled_images]))
        labels, candidates = Labels.of(steps), torch.cat([self._candidates(step) for step in steps])
        images = torch.cat([resize(step.images, labels.known.shape[2], antialias=True) for step in steps])
        return self.selection.with_labels(scores, candidates, images, labels)

    def _findings(self, data: TrainingSet, areas: Tensor) -> dict[str, Any]:
        walks = ("short", "long") if data.background else ("short",)
        names = [f"{blend}, {walk} walk" for walk in walks for blend in self._blends]
        weights = self._weights.cpu()
        classes = {
            name: {
                "candidate": names[int(own.argmax())],
                "weights": {
                    candidate: round(weight, 3) for candidate, weight in zip(names, own.tolist(), strict=True)
                },
                "area": round(float(area), 5),
            }
            for name, own, area in zip(
                data.classes, weights.T, (areas * weights).sum(dim=0).nan_to_num(), strict=True
            )
        }
        return {"candidate": names[int(weights.sum(dim=1).argmax())], "classes": classes}


def _keep(table: Tensor, is_kept: Tensor) -> Tensor:
    """`table[is_kept]` in place, since a copy would need twice the memory."""
    kept = is_kept.nonzero()[:, 0].tolist()
    for target, source in enumerate(kept):
        if target != source:
            table[target] = table[source]
    return table[: len(kept)]
