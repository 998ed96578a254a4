"""Seeds that blend several kinds of evidence, each class in the way that proves best on its own images."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from wsseg.method.refiners import RandomWalk, level_by_area
from wsseg.method.seeds.correction import Correction, Seeded
from wsseg.method.seeds.evidence import Evidence, Projection, Reducer, Sample, Tokens, Witnesses
from wsseg.method.seeds.labelled import Labelled, misfit
from wsseg.method.seeds.student import count_true, learnability
from wsseg.method.settings import Method
from wsseg.method.step import Step
from wsseg.method.targets import refine, resize, stretch, winners
from wsseg.models import Features
from wsseg.models.spreading import likeness, spread

_SMALL = 0.08  # of an image


class _Blend(NamedTuple):
    mix: Callable[[Evidence], Tensor]
    head_start: float = 0.0  # in `learnability`
    head_start_if_small: float = 0.0  # on top of that, where the CAM's masks are small


# A product keeps what two kinds of evidence agree on. A large CAM has the least of an object's surroundings
# in it. A small one may be only the few tokens that its tag needs.
_BLENDS = {
    "cam": _Blend(lambda e: e.cam, head_start=0.015),
    "probed": _Blend(lambda e: (e.cam + e.probe) * e.novelty),
    "contrasted": _Blend(lambda e: (e.cam + e.contrast) * e.novelty),
    "broad": _Blend(lambda e: e.cam + e.ridge * (e.probe + e.rare_ridge), head_start_if_small=0.09),
}
# A class's most telling part is always a little easier to learn than the whole of it.
_LONG_WALK_HEAD_START = 0.085
# The whole set's scores have the rest of the say. A rare class's own are mostly noise, and rails are
# as easy to learn as their train.
_OWN_SAY = 0.15
_TEMPERATURE = 0.015
_IMAGES_AT_ONCE = 32
_LABELS_SAY, _LABELLED_JUDGES = 2.0, 48  # the weight of a candidate's misfit, and on how many images
_TOLERATED_MISFIT = 0.2  # over the best: a few labels tell a failure, but not the better of two fits
_LOGIT_RANGE = 8.0  # of a candidate


class EnsembleSeeds(nn.Module):
    """Seeds from frozen tokens, fitted once to a sample of the training images.

    Candidates are blends of `Evidence` after a short or a long random walk, and each class weighs them by
    their `learnability`. Masks of the class can be learnt. Masks of a whole brain in place of its tumour
    cannot, because the untagged images show brains too.

    Attributes:
        weights: (candidates, C), after `fit`. The candidates are each blend's short walk, then each long one.
        areas: (C,), after `fit`: the median share that a class covers of the images with its tag.
        are_small: after `fit`, whether the median class is small.
        switches: after `fit`, whether any class gains by the switch.
    """

    replay_safe = True

    def __init__(self, method: Method) -> None:
        super().__init__()
        self._method, self._walk = method, RandomWalk(method.spread_steps)
        self._correction: Correction | None = None

    def forward(self, step: Step) -> Tensor:
        assert step.prepared_seeds is not None
        return step.prepared_seeds

    def before_switch(self, step: Step, logits: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        """The frozen copy's logits after a long walk, and scores that switch only the classes it suits."""
        walked = resize(self._walk(step, logits.sigmoid()), logits.shape[2])
        return torch.logit(walked, eps=1e-4), scores * self._walks_far

    def after_refiners(self, step: Step, maps: Tensor) -> Tensor:
        """Maps (N, C, H / 4, W / 4), as the user's labels would have them."""
        if self._correction is None:
            return maps
        depths = [step.features] if step.levels.layers is None else [step.levels.layers, step.features]
        layers = [
            layer for each in depths for layer in each.permute(0, 2, 3, 1).split(depths[-1].shape[1], 3)
        ]
        with torch.autocast(maps.device.type, enabled=False):
            return self._correction(self._reducer(layers).joint, step.images, step.tags, maps)

    def fit(self, sample: Sample, reducer: Reducer, background: bool, generator: torch.Generator) -> None:
        """`reducer` is the one that made the sample's tokens."""
        tags, labelled, width = sample.tags, sample.labelled, reducer.width
        self._reducer, self._correction = reducer, None
        bank_size, judged = (256, 1024) if tags.is_cuda else (128, 512)
        self._background = background
        self._witnesses = Witnesses(sample, self._method, width, bank_size, generator)
        self._project = Projection(sample.tokens.joint, width)

        rows = torch.randperm(len(tags), generator=generator)[: judged if background else judged // 4]
        rows = rows.to(tags.device)
        masks = torch.cat(
            [self._masks(sample.tokens.rows(some), tags[some]) for some in rows.split(_IMAGES_AT_ONCE)]
        )
        shares = count_true(masks, (3, 4)).cpu() / masks[0, 0, 0].numel()
        areas = shares.masked_fill(tags[rows, None].cpu() == 0, torch.nan).nanmedian(dim=0).values
        self.weights = torch.ones_like(tags[:1])
        if background:
            every_tag = tags[rows].repeat(1, masks.shape[1])
            scores = learnability(sample.tokens.joint, rows, masks.flatten(1, 2), every_tag, generator)
            is_small = bool(areas[0].nanmedian() < _SMALL)
            scores, seen = scores.view(masks.shape[1:3]), tags[rows].amax(dim=0)
            self.weights = _weigh(scores, seen, is_small)
            if labelled is not None:
                misfits = self._misfits(sample.tokens, labelled)
                excess = (misfits - misfits.min() - _TOLERATED_MISFIT).relu()
                self.weights = _weigh(scores - _LABELS_SAY * excess[:, None], seen, is_small)
        self._walks_far = self.weights[len(_BLENDS) :].sum(dim=0) > 0.5
        self.areas = (areas * self.weights.cpu()).sum(dim=0)
        self.are_small = bool(self.areas[self.areas > 0].median() < _SMALL)
        self.switches = bool(self._walks_far.any()) and not self.are_small
        if labelled is not None:
            images = labelled.images if sample.images is None else sample.images
            parts = torch.arange(len(images), device=tags.device).split(_IMAGES_AT_ONCE)
            maps = torch.cat([self._refined(sample.tokens.rows(r), tags[r], images[r]) for r in parts])
            seeded = Seeded(sample.tokens.joint[: len(maps)], images, tags[: len(maps)], maps)
            self._correction = Correction(labelled, seeded, background, generator)

    def make(self, tokens: Tokens, tags: Tensor) -> Tensor:
        """The seeds (N, C, h, w) of any images."""
        maps = (self._candidates(tokens, tags) * self.weights[:, :, None, None]).sum(dim=1)
        return stretch(maps) if self._background else maps

    def _candidates(self, tokens: Tokens, tags: Tensor) -> Tensor:
        """(N, candidates, C, h, w). Classes that only have to win against each other need one candidate."""
        count = 2 * len(_BLENDS) if self._background else 1
        maps = tags.new_zeros(len(tags), count, tags.shape[1], *tokens.deep.shape[1:3])
        if len(tagged := tags.any(dim=1).nonzero()[:, 0]):  # Most images of defects and lesions have no tag.
            maps[tagged] = self._candidates_of_tagged(tokens.rows(tagged), tags[tagged])
        return maps

    def _candidates_of_tagged(self, tokens: Tokens, tags: Tensor) -> Tensor:
        evidence, steps = self._witnesses(tokens, tags), self._method.spread_steps
        affinity = likeness(Features(self._project(tokens.joint).permute(0, 3, 1, 2)))
        if self._background:
            short = torch.cat([stretch(blend.mix(evidence)) for blend in _BLENDS.values()], dim=1)
        else:
            short = stretch(evidence.probe + evidence.ridge + evidence.novelty)
        # Centred, since half precision would lose a long walk's small differences in the mean.
        short = spread(short - short.mean(dim=(2, 3), keepdim=True), affinity, min(1, steps))
        if self._background:
            maps = stretch(torch.cat([short, spread(short, affinity, max(0, steps - 1))], dim=1))
            return maps.unflatten(1, (-1, tags.shape[1])) * tags[:, None, :, None, None]
        # A class that is on every image takes what the others leave.
        everywhere = self._witnesses.is_everywhere[:, None, None]
        maps = stretch(short) * tags[:, :, None, None] * ~everywhere
        return torch.where(everywhere, 1 - maps.amax(dim=1, keepdim=True), maps)[:, None]

    def _refined(self, tokens: Tokens, tags: Tensor, images: Tensor) -> Tensor:
        """The seeds (N, C, S, S) of images (N, 3, S, S), as the usual refiners will leave them."""
        maps = resize(self.make(tokens, tags), images.shape[2])
        maps = refine(images, maps, self._method.refine_iterations)
        return level_by_area(maps, tokens.deep.shape[1]) if self._background else stretch(maps)

    def _misfits(self, tokens: Tokens, labelled: Labelled) -> Tensor:
        """(candidates,), on the labelled images, which come first in `tokens`."""
        rows = torch.arange(min(len(labelled.tags), _LABELLED_JUDGES), device=labelled.tags.device)
        tokens, labelled, misfits = tokens.rows(rows), labelled.rows(rows), []
        chosen = self._refined(tokens, labelled.tags, labelled.images)  # by the tags alone
        areas = (chosen > 0.5).sum(dim=(2, 3))
        for maps in self._candidates(tokens, labelled.tags).unbind(dim=1):
            maps = level_by_area(resize(maps, labelled.known.shape[2]), maps.shape[2])
            misfits.append(misfit(_LOGIT_RANGE * (maps - 0.5), labelled, True, areas))
        return torch.stack(misfits)

    def _masks(self, tokens: Tokens, tags: Tensor) -> Tensor:
        maps = self._candidates(tokens, tags)
        best = winners(maps.flatten(0, 1))
        classes = torch.arange(tags.shape[1], device=maps.device)[:, None, None]
        return ((best.label == classes) & (best.value > 0.5 * self._background)).view(maps.shape)


def _weigh(scores: Tensor, seen: Tensor, is_small: bool) -> Tensor:
    """Scores (candidates, C), and which classes (C,) they mean anything for -> weights (candidates, C)."""
    shared = (scores * seen).sum(dim=1, keepdim=True) / seen.sum().clamp(min=1)
    starts = [blend.head_start + blend.head_start_if_small * is_small for blend in _BLENDS.values()]
    starts += [start + _LONG_WALK_HEAD_START for start in starts]
    scores = torch.lerp(shared, scores, _OWN_SAY * seen) + scores.new_tensor(starts)[:, None]
    return (scores / _TEMPERATURE).softmax(dim=0)
