"""Score a model, or what another tool made, on a split."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np
import torch.distributed as dist
from numpy.typing import NDArray
from tqdm.auto import tqdm

from wsseg.data import Record
from wsseg.data.check import predicted_truth
from wsseg.evaluation.evidence import assess
from wsseg.evaluation.examples import Example, make_example
from wsseg.evaluation.reading import map_ahead, read_photos
from wsseg.evaluation.scores import Scores
from wsseg.evaluation.tally import (
    EXAMPLES_PER_GROUP,
    LOCALIZATION_SCORES,
    PhotoResult,
    Tally,
    count_photo,
    read_truth,
    tag_quality,
)
from wsseg.evaluation.training_set import count_trained_on, describe_training_set
from wsseg.inference.predictor import Predictor
from wsseg.inference.regions import absorb_specks
from wsseg.metrics.segmentation import confusion_matrix, mean_iou

# Record indices -> their results, in any order.
Source = Callable[[Sequence[int]], Iterator[PhotoResult]]


def evaluate(
    predictor: Predictor,
    records: Sequence[Record],
    split: str = "val",
    *,
    localization: Collection[str] = (),
    background: bool = True,
    progress: bool = True,
) -> Scores:
    """Score `predictor` on `records`, with the `LOCALIZATION_SCORES` that are asked for.

    Background takes no part in the means if either the data (`background`) or the model has none.
    In a process group every rank must call this. Each scores its share of the images, and gets the totals.
    """
    settings = predictor.settings

    def result_of(index: int, mask: NDArray[np.uint8], tags: NDArray[np.float32]) -> PhotoResult:
        if not np.isfinite(tags).all():
            raise FloatingPointError(
                f"The model's output for {records[index].name} is not finite: its weights are broken."
            )
        shape = mask.shape[0], mask.shape[1]
        return PhotoResult(
            index, records[index], shape, absorb_specks(mask, settings.least_region(shape)), tags
        )

    def predict(indices: Sequence[int]) -> Iterator[PhotoResult]:
        photos = read_photos(records, indices)
        if not localization:
            for number, mask, _, tags in predictor.finish(photos):
                yield result_of(indices[number], mask, tags)
            return
        # Localization scores every true tag's map, also where the model would have dropped the tag.
        for index, found in zip(indices, predictor.label(photos, all_maps=True, clean=False), strict=True):
            result = result_of(index, found.mask.cpu().numpy(), found.tags.cpu().numpy())
            for label in result.record.tags:
                result.class_maps[label] = found.maps[label].to("cpu", copy=True).numpy()
            yield result

    scores = evaluate_results(
        predict,
        records,
        predictor.classes,
        split,
        localization=localization,
        threshold=settings.threshold,
        background=background and settings.background,
        progress=progress,
    )
    scores.protocol["inference"] = settings.as_dict()
    return scores


def evaluate_run(predictor: Predictor, train: Sequence[Record], val: Sequence[Record]) -> Scores:
    """The end of a run, on every rank: scores on `val`, which may be empty, and verdicts on `train`."""
    classes, settings = predictor.classes, predictor.settings
    if val:
        scores = evaluate(predictor, val)
    else:
        protocol = {"split": "val", "inference": settings.as_dict()}
        scores = Scores(classes, Tally(len(classes), False).tables, protocol, background=settings.background)
    if rank_and_size()[0] == 0:
        training_set = describe_training_set(train, len(classes))
        scores.trained_on = count_trained_on(val, training_set)
        scores.trust = assess(predictor, train, "train", training_set)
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
    progress: bool = True,
) -> Scores:
    """Score whatever `source` gives for `records`. Ranks take uneven shares, which are never padded."""
    check_localization(localization)
    if not records:
        raise ValueError(f"The split {split!r} has no photos to score.")
    tally = Tally(len(classes), rank_by_masks=any(record.has_mask for record in records))
    rank, size = rank_and_size()
    indices = range(rank, len(records), size)
    counted = map_ahead(
        lambda result: count_photo(result, len(classes), localization, threshold, background),
        source(indices),
        lambda counts: 4 * counts.result.shape[0] * counts.result.shape[1],
    )
    quiet = None if progress and rank == 0 else True  # None: a bar only on a terminal
    error = None
    try:
        for counts in tqdm(counted, f"Scoring {split}", len(indices), unit="photo", disable=quiet):
            tally.add(counts)
    except (ValueError, OSError, FloatingPointError) as caught:
        error = caught
    tally.sum_over_ranks(error)
    examples = _examples(tally, records, source, background) if rank == 0 else []
    protocol = {"split": split, "inference": None}
    return Scores(
        tuple(classes), tally.tables, protocol, examples, background, notes=predicted_truth(records)
    )


def check_localization(names: Collection[object]) -> None:
    for name in names:
        if name not in LOCALIZATION_SCORES:
            raise ValueError(
                f"There is no localization score {name!r}. Choose from {', '.join(LOCALIZATION_SCORES)}."
            )


def rank_and_size() -> tuple[int, int]:
    return (
        (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)
    )


def _examples(tally: Tally, records: Sequence[Record], source: Source, background: bool) -> list[Example]:
    """The best, the worst and some evenly spaced images. They are predicted again, as no mask was kept."""
    candidates = [index for index, record in enumerate(records) if record.has_mask or not tally.rank_by_masks]
    worst = [index for _, index in tally.worst[: (len(candidates) + 1) // 2]]
    best = [index for _, index in tally.best if index not in worst]
    others = [index for index in candidates if index not in worst and index not in best]
    sample = others[:: max(1, len(others) // EXAMPLES_PER_GROUP)][:EXAMPLES_PER_GROUP]
    groups = dict.fromkeys(sample, "sample") | dict.fromkeys(best, "best") | dict.fromkeys(worst, "worst")

    examples = {}
    for result in source(list(groups)):
        record, mask, probabilities = result.record, result.mask, result.tag_probabilities
        if mask is None:
            continue
        truth = read_truth(record, mask.shape)
        if truth is not None:
            quality = mean_iou(confusion_matrix(truth, mask, len(tally.tables["tags"])), background)
        else:
            quality = np.nan if probabilities is None else tag_quality(probabilities, record.tags)
        group, photo = groups[result.index], record.read_photo()
        examples[result.index] = make_example(record, group, quality, photo, mask, truth, probabilities)
    return [examples[index] for index in groups if index in examples]
