"""Everything that is wrong with a data set, or worth a second look, in one report."""

from collections import Counter
from collections.abc import Sequence

from wsseg.data.check.files import Finding, inspect_files, judge_copies, judge_pixels, predicted_truth
from wsseg.data.check.labels import judge_labels, judge_masks
from wsseg.data.check.report import Report, SplitCounts
from wsseg.data.check.tags import judge_background, judge_scoring, judge_training_tags
from wsseg.data.dataset import PhotoSet
from wsseg.data.faults import printable
from wsseg.data.records import Record


def check_dataset(
    photo_set: PhotoSet, splits: Sequence[str] | None = None, *, decode: bool = False, progress: bool = True
) -> Report:
    """Check a data set, as `wsseg-check` does. Errors would stop a run; warnings are for the user to judge.

    Args:
        photo_set: From `open_dataset`.
        splits: The names of those to check. None stands for all.
        decode: Decode every pixel. Otherwise images are checked by their header and their end.
        progress: Show it, within a command.

    Example:
        >>> check_dataset(open_dataset({"name": "folder", "root": "plates"})).raise_for_errors()
    """
    report = Report([*photo_set.faults.errors], [*photo_set.faults.warnings], tuple(photo_set.classes))
    report.origin |= photo_set.origin
    findings: list[Finding] = []
    for name in splits or photo_set.split_names:
        with report.collecting():
            split = photo_set.split_with_faults(name)
            found = inspect_files(split.records, name, decode, progress)
            report.errors += split.errors + [error for finding in found for error in finding.errors]
            report.warnings += split.warnings
            report.counts[name] = _count(split.records, len(photo_set.classes))
            findings += found

    records = [finding.record for finding in findings]
    systematic = judge_masks(report, findings, photo_set.folders_are_tags) + judge_labels(report, findings)
    # A run that has begun with such masks must be able to go on.
    (report.errors if photo_set.measures_pixels else report.warnings).extend(systematic)
    report.warnings += predicted_truth(records)
    if photo_set.name_unread and not (splits or report.errors) and (unread := photo_set.name_unread(records)):
        report.origin["Unused"] = unread
    judge_copies(report, findings, photo_set.copies)
    judge_pixels(report, photo_set, findings)
    if "train" in report.counts:
        judge_training_tags(report, photo_set.split_with_faults("train").records)
        judge_scoring(report)
        masks = [finding.mask_values for finding in findings if finding.record.has_mask]  # None: not drawn
        judge_background(report, photo_set, any(values is None or 0 in values for values in masks))
    # An image in two splits would have its fault named twice.
    report.errors = list(dict.fromkeys(map(printable, report.errors)))
    report.warnings = list(map(printable, report.warnings))
    return report


def _count(records: Sequence[Record], num_classes: int) -> SplitCounts:
    tagged = Counter(tag for record in records for tag in record.tags)
    untagged, with_mask = sum(not one.tags for one in records), sum(one.has_mask for one in records)
    return SplitCounts(len(records), untagged, with_mask, [tagged[label] for label in range(num_classes)])
