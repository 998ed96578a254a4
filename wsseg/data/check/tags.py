"""What the tags alone say about how well a data set can be learnt and scored."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from itertools import combinations

from wsseg.data.check.report import Report
from wsseg.data.classes import class_key, words_of
from wsseg.data.dataset import PhotoSet
from wsseg.data.records import Record

FEW_EXAMPLES = 10
_NEARLY_ALWAYS = 0.95
_PUNCTUATION = re.compile(r"""[\s_\-.!'"()\[\]]""")
_NEGATIVE_WORD = re.compile(
    r"good|ok|okay|normal|nominal|healthy|clean|intact|flawless|pass(ed)?|free|none|nothing|neg|negatives?"
    r"|empty|blank|false|absent|control|no|non|not|without|nan|null|unknown|missing|\w*defectfree|-|\?|n/?a"
    r"|(no|non|not|un)(defect|tumou?r|crack|damage|finding|infect|fire|disease|fault|anomal|label|tagged)\w*"
)


def judge_training_tags(report: Report, records: Sequence[Record]) -> None:
    counts, names = report.counts["train"].per_class, [repr(name) for name in report.classes]
    if not any(counts):
        if not report.errors:  # Otherwise they are the cause.
            report.errors.append("No training image has a tag." if records else "The train split is empty.")
        return
    # Such as `good`, `ok_front` and `Tomato___healthy`.
    words = {name: (class_key(name), *words_of(name)) for name in report.classes}
    suspects = [repr(name) for name in words if any(map(_NEGATIVE_WORD.fullmatch, words[name]))]
    report.warn(
        "{} will be learnt and painted as a class. If it means that an image shows none of the classes, "
        f'give "data.negative_tags=[{",".join(suspects)}]".',
        suspects,
    )
    report.warn("Classes that may be one, spelt two ways: {}. Use one spelling.", list(_misspellings(report)))
    tally = list(zip(names, counts, strict=True))
    absent = [name for name, count in tally if not count]
    report.warn("Classes with no training image: {}. They cannot be learnt.", absent)
    report.warn(
        f"Classes with too few examples (under {FEW_EXAMPLES} training images): {{}}. Add images of them.",
        [f"{name} ({count})" for name, count in tally if 0 < count < FEW_EXAMPLES],
    )
    report.warn(
        "Classes in every training image: {}. Tags cannot tell them from background. Add images without.",
        [name for name, count in tally if count == len(records)],
    )
    pairs = Counter(pair for record in records for pair in combinations(record.tags, 2))
    together = [
        f"{names[first]} and {names[second]} ({both:,} of {either:,} images)"
        for (first, second), both in pairs.most_common()
        if both > 1 and both >= _NEARLY_ALWAYS * (either := counts[first] + counts[second] - both)
    ]
    report.warn("Classes that always come together: {}. Add images with only one, or merge them.", together)


def judge_scoring(report: Report) -> None:
    train, val = report.counts["train"], report.counts.get("val")
    if val and not val.photos:
        report.warnings.append("The val split has no images, so the run will have no score.")
    elif val:
        per_class = zip(report.classes, train.per_class, val.per_class, strict=True)
        unscored = [repr(name) for name, in_train, in_val in per_class if in_train and not in_val]
        report.warn("Classes with no val image: {}. The score says nothing of them.", unscored)
        if train.with_mask > val.with_mask and val.with_mask < val.photos:
            report.warnings.append(
                f"More masks belong to training images ({train.with_mask:,}) than to val images "
                f"({val.with_mask:,}). Masks are only for scoring: mark their images val in a `split` column."
            )


def judge_background(report: Report, photo_set: PhotoSet, masks_may_show_it: bool) -> None:
    counts = report.counts.values()
    if photo_set.given_background is not None or len(report.classes) == 1:
        return
    if not photo_set.background:
        report.origin["Masks"] = "none has background, so every pixel is taken for a class (data.background)"
    elif not (masks_may_show_it or any(split.untagged for split in counts)):
        advice = "If every pixel belongs to a class, as in land cover, give data.background=false"
        if sum(sum(split.per_class) for split in counts) >= 1.5 * sum(split.photos for split in counts):
            report.warnings.append(f"Every image has a tag, and most have several. {advice}.")
        else:
            report.origin["Tags"] = f"{report.origin.get('Tags', 'given')}. Every image has one. {advice}"


def _misspellings(report: Report) -> Iterator[str]:
    """Pairs that differ in punctuation or a plural's s, and rare names that are much like a common one."""
    counts = [sum(each) for each in zip(*(split.per_class for split in report.counts.values()), strict=True)]
    letters = [_PUNCTUATION.sub("", class_key(name)).removesuffix("s") or name for name in report.classes]
    for rare, common in combinations(sorted(range(len(counts)), key=counts.__getitem__), 2):
        first, second = letters[rare], letters[common]
        is_stray = 0 < counts[rare] < FEW_EXAMPLES and counts[common] >= 5 * counts[rare]
        is_stray = is_stray and not re.search(r"\d", first)  # `type 1` and `type 2` differ on purpose.
        is_slip = is_stray and (sorted(first) == sorted(second) or get_close_matches(first, [second], 1, 0.8))
        if first == second or is_slip:
            yield " and ".join(f"{report.classes[label]!r} ({counts[label]:,})" for label in (rare, common))
