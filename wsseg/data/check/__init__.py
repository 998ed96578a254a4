"""Everything that is wrong with a data set, or worth a second look, in one report."""

from collections import Counter
from collections.abc import Sequence

from wsseg.data.check.files import Finding, inspect_files, judge_copies, predicted_truth
from wsseg.data.check.labels import judge_labels, judge_masks
from wsseg.data.check.pixels import judge_pixels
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
    faults = photo_set.faults
    report = Report(
        list(faults.errors), list(faults.warnings), photo_set.classes, origin=dict(photo_set.origin)
    )
    findings: dict[str, list[Finding]] = {}
    for name in splits or photo_set.split_names:
        with report.collecting():
            split = photo_set.split_with_faults(name)
            findings[name] = inspect_files(split.records, name, decode, progress)
            report.errors += split.errors + [error for finding in findings[name] for error in finding.errors]
            report.warnings += split.warnings
            report.counts[name] = _count(split.records, len(photo_set.classes))

    everything = [finding for found in findings.values() for finding in found]
    records = [finding.record for finding in everything]
    labelled = [finding for finding in everything if finding.record.has_labels and not finding.errors]
    systematic = judge_masks(report, findings) + judge_labels(report, labelled)
    # A run that has begun with such masks must be able to go on.
    (report.errors if photo_set.measures_pixels else report.warnings).extend(systematic)
    report.warnings += predicted_truth(records)
    if (
        splits is None
        and not report.errors
        and photo_set.name_unread
        and (unread := photo_set.name_unread(records))
    ):
        report.origin["Unused"] = unread
    judge_copies(report, findings, photo_set.copies)
    judge_pixels(report, photo_set, everything)
    if "train" in findings:
        training = [finding.record for finding in findings["train"]]
        judge_training_tags(report, training)
        judge_scoring(report)
        judge_background(report, photo_set)
    # An image in two splits would have its fault named twice.
    report.errors = list(dict.fromkeys(map(printable, report.errors)))
    report.warnings = list(map(printable, report.warnings))
    return report


def _count(records: Sequence[Record], num_classes: int) -> SplitCounts:
    tagged = Counter(tag for record in records for tag in record.tags)
    return SplitCounts(
        len(records),
        sum(not record.tags for record in records),
        sum(record.has_mask for record in records),
        [tagged[label] for label in range(num_classes)],
    )
