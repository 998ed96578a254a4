"""What the tags alone say about how well a data set can be learnt and scored."""

import re
from collections import Counter
from collections.abc import Sequence
from difflib import SequenceMatcher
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
    r"|empty|blank|false|absent|control|no|non|not|without|nan|null|unknown|missing|\w*defectfree"
    r"|(no|non|not|un)(defect|tumou?r|crack|damage|finding|infect|fire|disease|fault|anomal|label|tagged)\w*"
)
_MISSPELT = "Classes that may be one, spelt two ways: {}. Use one spelling for each class."
_ABSENT = "Classes with no training image: {}. They cannot be learnt."
_RARE = f"Classes with too few examples (under {FEW_EXAMPLES} training images): {{}}. Add images of them."
_EVERYWHERE = (
    "Classes in every training image: {}. Tags cannot tell them from background: add images without them."
)
_TOGETHER = (
    "Classes that always come together: {}. "
    "Tags cannot tell them apart: add images that show one without the other, or merge them."
)
_UNSCORED = "Classes with no val image: {}. The score will not say how well they are found."


def judge_training_tags(report: Report, records: Sequence[Record]) -> None:
    counts, names = report.counts["train"].per_class, [repr(name) for name in report.classes]
    if not any(counts):
        if not report.errors:  # Otherwise they are the cause.
            report.errors.append(
                "No training image has a tag." if records else "The train split has no images."
            )
        return

    # Such as `good`, `ok_front` and `Tomato___healthy`.
    suspects = [
        repr(name)
        for name in report.classes
        if class_key(name) in ("-", "?", "na", "n/a") or any(map(_NEGATIVE_WORD.fullmatch, words_of(name)))
    ]
    report.warn(
        "{} will be learnt and painted as a class. If it means that an image shows none of the classes, "
        f'give "data.negative_tags=[{",".join(suspects)}]".',
        suspects,
    )
    tally = list(zip(names, counts, strict=True))
    keys = [class_key(name) for name in report.classes]
    absent = [name for name, count in tally if count == 0]
    rare = [f"{name} ({count})" for name, count in tally if 0 < count < FEW_EXAMPLES]
    everywhere = [name for name, count in tally if count == len(records)]
    pairs = Counter(pair for record in records for pair in combinations(record.tags, 2))
    together = [
        f"{names[first]} and {names[second]} ({both:,} of {either:,} images)"
        for (first, second), both in pairs.most_common()
        if both > 1 and both >= _NEARLY_ALWAYS * (either := counts[first] + counts[second] - both)
    ]
    for text, cases in (
        (_MISSPELT, _misspellings(report, keys)),
        (_ABSENT, absent),
        (_RARE, rare),
        (_EVERYWHERE, everywhere),
        (_TOGETHER, together),
    ):
        report.warn(text, cases)


def judge_scoring(report: Report) -> None:
    train, val = report.counts["train"], report.counts.get("val")
    if val is None:
        return
    if not val.photos:
        report.warnings.append("The val split has no images, so the run will have no score.")
        return
    per_class = zip(report.classes, train.per_class, val.per_class, strict=True)
    report.warn(_UNSCORED, [repr(name) for name, in_train, in_val in per_class if in_train and not in_val])
    if train.with_mask > val.with_mask and val.with_mask < val.photos:
        report.warnings.append(
            f"More masks belong to training images ({train.with_mask:,}) than to val images "
            f"({val.with_mask:,}). Masks are only for scoring: mark their images val in a `split` column."
        )


def judge_background(report: Report, photo_set: PhotoSet) -> None:
    counts = report.counts.values()
    if photo_set.given_background is not None:
        return
    if not photo_set.background:
        report.origin["Masks"] = (
            "none has background, so every pixel is taken to belong to a class (data.background)"
        )
    elif not any(split.untagged or split.with_mask for split in counts) and len(report.classes) > 1:
        advice = "If every pixel belongs to a class, as in land cover, give data.background=false"
        if sum(sum(split.per_class) for split in counts) >= 1.5 * sum(split.photos for split in counts):
            report.warnings.append(f"Every image has a tag, and most have several. {advice}.")
        else:
            report.origin["Tags"] = f"{report.origin.get('Tags', 'given')}. Every image has one. {advice}"


def _misspellings(report: Report, keys: list[str]) -> list[str]:
    """Pairs that differ in punctuation or a plural's s, and rare names one slip away from a common one."""
    counts = [
        sum(column) for column in zip(*(split.per_class for split in report.counts.values()), strict=True)
    ]
    letters = [_PUNCTUATION.sub("", key).removesuffix("s") for key in keys]
    pairs = []
    for pair in combinations(range(len(keys)), 2):
        rare, common = sorted(pair, key=counts.__getitem__)
        is_stray = 0 < counts[rare] < FEW_EXAMPLES and counts[common] >= 5 * counts[rare]
        if (letters[rare] and letters[rare] == letters[common]) or (
            is_stray and _one_slip_apart(keys[rare], keys[common])
        ):
            pairs.append(
                " and ".join(f"{report.classes[label]!r} ({counts[label]:,})" for label in (rare, common))
            )
    return pairs


def _one_slip_apart(first: str, second: str) -> bool:
    """A letter added, dropped, changed or moved. `type 1` and `type 2` differ on purpose."""
    longest = max(len(first), len(second))
    if longest < 3 or abs(len(first) - len(second)) > 1 or any(map(str.isdigit, set(first) ^ set(second))):
        return False
    shared = sum(block.size for block in SequenceMatcher(None, first, second).get_matching_blocks())
    # Short words such as `cat` and `car` are one changed letter apart by chance.
    return shared == longest - 1 and (
        longest > 4 or Counter(first) >= Counter(second) or Counter(first) <= Counter(second)
    )
