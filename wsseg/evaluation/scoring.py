"""Score a model, or what another tool made, on a split."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from wsseg.data import Record, predicted_truth
from wsseg.evaluation.calibration import cross_validate, log_odds, tags_digest
from wsseg.evaluation.decisions import Decisions
from wsseg.evaluation.examples import Example, choose_examples
from wsseg.evaluation.localizing import Increment, Localization
from wsseg.evaluation.scores import Scores
from wsseg.evaluation.tally import ImageCounts, ImageResult, Tally, count_image
from wsseg.inference.images import Input
from wsseg.inference.predictor import Predictor
from wsseg.inference.stream import Finished, Stream
from wsseg.progress import progress
from wsseg.workers import map_ahead

# Record indices and a function -> what that makes of each record's result, in a worker and in any order.
Source = Callable[[Sequence[int], Callable[[ImageResult], Any]], Iterator[Any]]


def evaluate(
    predictor: Predictor,
    records: Sequence[Record],
    split: str = "val",
    *,
    localization: Collection[str] = (),
    background: bool = True,
    true_tags: bool = False,
) -> Scores:
    """Score `predictor` on `records`, with the `LOCALIZATION_SCORES` that are asked for.

    Background takes no part in the means if either the data (`background`) or the model has none.
    With `true_tags`, each image's mask is limited to its tags: the scores are those of pseudo-labels.
    In a process group every rank must call this. Each scores its share of the images, and gets the totals.
    """
    settings, limits = predictor.settings, [record.tags for record in records] if true_tags else None
    scores = evaluate_results(
        functools.partial(predict, predictor, records, limits=limits, maps=bool(localization)),
        records,
        predictor.classes,
        split,
        localization=localization,
        threshold=settings.threshold,
        background=background and settings.background,
    )
    scores.protocol |= {"inference": settings.as_dict(), "true_tags": true_tags}
    if true_tags:
        scores.target_iou = None  # new images come with no tags
    else:
        add_decisions(scores, predictor, records)
    return scores


def evaluate_results(
    source: Source,
    records: Sequence[Record],
    classes: Sequence[str],
    split: str = "val",
    *,
    localization: Collection[str] = (),
    threshold: float = 0.5,
    background: bool = True,
) -> Scores:
    """Score whatever `source` gives for `records`."""
    if not records:
        raise ValueError(f"The split {split!r} has no images to score.")
    totals = Localization(len(classes), localization, threshold)
    counts = count_images(source, range(len(records)), totals, f"Scoring {split}")
    tally = Tally(records, list(counts.values()), len(classes), background)
    return scores_of(tally, totals, source, records, classes, split)


def scores_of(
    tally: Tally,
    totals: Localization,
    source: Source,
    records: Sequence[Record],
    classes: Sequence[str],
    split: str,
) -> Scores:
    """With examples, which `source` predicts again, as no mask was kept."""
    protocol = {"split": split, "inference": None, "true_tags": False, "presence": None}
    scores = Scores(
        tuple(classes), tally, totals, protocol, examples=examples_of(source, choose_examples(tally))
    )
    if warnings := predicted_truth(records):
        scores.notes += warnings
        scores.target_iou = None
    has_no_untagged = tally.evidence is not None and len(classes) > 1 and tally.tags.any(axis=1).all()
    if has_no_untagged and tally.background and not tally.has_mask.any():
        scores.notes.append(
            "Every image has a tag. If every pixel belongs to a class, set data.background=false."
        )
    return scores


def predict(
    predictor: Predictor,
    records: Sequence[Record],
    indices: Sequence[int],
    use: Callable[[ImageResult], Any],
    limits: Sequence[Sequence[int]] | Mapping[int, Sequence[int]] | None = None,
    maps: bool = False,
) -> Iterator[Any]:
    """A `Source` for a model. `limits` has, by record index, the only classes that may enter the mask."""
    own = [records[index] for index in indices]

    def finish(finished: Finished) -> Any:
        place, found, _, tagged_maps = finished
        record, (height, width) = own[place], found.mask.shape
        if not np.isfinite(found.tags).all():
            raise FloatingPointError(
                f"The model's output for {record.name} is not finite: its weights are broken."
            )
        result = ImageResult(
            indices[place], record, (height, width), found.mask, found.evidence, found.present
        )
        if tagged_maps is not None:
            result.class_maps = dict(zip(record.tags, tagged_maps, strict=True))
        return use(result)

    def fail(_: int, error: Exception) -> None:
        raise error

    def of_true_tags(place: int, _: Input, all_maps: Tensor) -> NDArray[np.float32]:
        return all_maps[list(own[place].tags)].cpu().numpy()

    true_tags = None if limits is None else [limits[index] for index in indices]
    return Stream(predictor, own, finish, fail, true_tags, of_true_tags if maps else None).outcomes()


def reading(read: Callable[[int], ImageResult]) -> Source:
    """A `Source` for results that are made already, and that `read` gives by record index."""
    return lambda indices, use: map_ahead(lambda index: use(read(index)), indices, ahead=4)


def count_images(
    source: Source, indices: Sequence[int], totals: Localization, task: str
) -> dict[int, ImageCounts]:
    """By rising index; `totals` get the localization scores.

    Ranks take uneven shares, with no padding. If any meets an error, all raise it, and none waits.
    """

    def count(result: ImageResult) -> tuple[int, ImageCounts, list[Increment]]:
        truth = result.read_truth()
        return result.index, count_image(result, truth, totals.num_classes), totals.count(result, truth)

    rank, size = rank_and_size()
    own, counts, error = indices[rank::size], {}, None
    try:
        for index, image, increments in progress(source(own, count), task, len(own)):
            counts[index] = image
            totals.add(increments)
    except (ValueError, OSError, FloatingPointError) as caught:
        error = caught

    shares: list[Any] = [(error, counts, totals.tables)] * size
    if size > 1:
        dist.all_gather_object(shares, shares[0])
    errors, parts, tables = zip(*shares, strict=True)
    if error := error or next(filter(None, errors), None):
        raise error
    totals.tables = {name: np.sum([each[name] for each in tables], axis=0) for name in totals.tables}
    counts = {index: image for part in parts for index, image in part.items()}
    return {index: counts[index] for index in sorted(counts)}


def examples_of(source: Source, groups: Mapping[int, str]) -> list[Example]:
    """On rank 0: an example for each record index in `groups` that has a predicted mask."""
    if rank_and_size()[0]:
        return []
    drawn = source(list(groups), lambda one: None if one.mask is None else Example.of(one, groups[one.index]))
    examples = {each.index: each for each in progress(drawn, "Drawing examples", len(groups)) if each}
    return [examples[index] for index in groups if index in examples]


def add_decisions(scores: Scores, predictor: Predictor, records: Sequence[Record]) -> None:
    """Judge `present`: by cross-validation, if these very images' tags set its rules."""
    tally, settings = scores.tally, predictor.settings
    assert tally.evidence is not None and tally.present is not None
    stored = predictor.presence if settings.min_tag_probability is None else None
    rules = stored["rules"] if stored else [None] * len(scores.classes)
    is_fitted_here = bool(stored and stored["fitted_on"] == tags_digest(records))
    odds = (
        cross_validate(tally.evidence, tally.tags, rules)
        if is_fitted_here
        else log_odds(tally.evidence, rules)
    )
    probabilities = tally.evidence[..., 0]
    fillers = (probabilities == probabilities.max(axis=1, keepdims=True)) & (not settings.background)
    scores.decisions = Decisions(
        scores.classes, rules, settings.miss_cost, tally.tags, tally.present, odds, is_fitted_here, fillers
    )
    if any(rules):
        whose = "these images' tags" if is_fitted_here else "the tags of the run's val split"
        scores.protocol["presence"] = f"Its rule was fitted on {whose}, and on no mask."
    elif settings.miss_cost != 1:
        scores.notes.append("miss_cost has no effect, as no class has a fitted rule for present.")


def rank_and_size() -> tuple[int, int]:
    return (
        (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)
    )
