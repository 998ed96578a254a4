"""Whether masks, boxes and points agree with their images and tags."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from wsseg.data.check.files import Finding
from wsseg.data.check.report import Report
from wsseg.data.faults import some_of
from wsseg.data.masks import BEFORE_ROTATION, IGNORED, classes_in, require_fit
from wsseg.data.masks.files import RENUMBERED
from wsseg.data.records import LabelSource, Record
from wsseg.progress import progress

_UNTAGGED = "Labels show a class that the image's tags lack: {}. Add the tag, or correct the label."
_MISSING = "Masks or boxes lack a class that the image is tagged with: {}. Label it, or drop the tag."
_TURNED = (
    "Images with boxes or points have an EXIF rotation: {}. Coordinates are read in the upright image, but "
    "some tools give them before it. Look at them with wsseg-check draw=<folder>."
)
_LEAST_MASKS = 3  # that must disagree with their tags for the fault to be the set's, and not a slip
_OVERHANG = 2  # pixels by which tools let a box reach over the edge

_Shown = list[tuple[Record, set[int]]]  # the classes in each image's mask


def judge_masks(report: Report, findings: Sequence[Finding], folders_are_tags: bool) -> list[str]:
    """Warns of single masks that contradict their tags. Gives the faults that concern the whole set."""
    masks: _Shown = []
    cases, totals, blank = defaultdict(list), Counter[str](), 0
    for split, record, _, _, values in findings:
        if values is not None:
            shown = {value - 1 for value in values if 0 < value < IGNORED}
            masks.append((record, shown))
            totals[split] += 1
            blank += bool(record.tags and values == [0])
            if shown - set(record.tags):
                cases[split, "a class that the image's tags lack"].append(record.name)
            elif record.tags and not shown:
                cases[split, "none of the image's tags"].append(record.name)
            elif not shown and IGNORED in values and record.mask_file and record.mask_file.white:
                cases[split, "white on an image with no tag"].append(record.name)
    report.warnings += [
        f"{len(names):,} of {totals[split]:,} {split} masks show {fault}: {some_of(names)}. "
        f"Mask values count the classes from 1, in the order {some_of(report.classes, 3)}; "
        "white is the class only in an image with one tag, and is otherwise ignored."
        for (split, fault), names in cases.items()
    ]
    if folders_are_tags and blank >= max(_LEAST_MASKS, sum(bool(record.tags) for record, _ in masks) / 3):
        return [
            f"{blank:,} masks are blank, but their images lie in class folders. For folders of patients or "
            "parts, give data.format=masks \"data.group_by='^[^/]+'\"; for no class, data.negative_tags."
        ]
    return _wrong_numbering(report, masks, "masks")


def _wrong_numbering(report: Report, masks: _Shown, kind: str) -> list[str]:
    """A fault, if most masks show other classes than their images' tags: not only more, or fewer."""
    drawn = [(record.name, set(record.tags), shown) for record, shown in masks if shown and record.tags]
    swapped = [name for name, tags, shown in drawn if shown - tags and tags - shown]
    # Where a tool numbers the classes anew in each mask, the masks of the first classes are right by chance.
    restarted = [shown == set(range(len(tags))) for _, tags, shown in drawn if max(tags) >= len(tags)]
    if len(swapped) < max(_LEAST_MASKS, len(drawn) / 2) and sum(restarted) < max(2, 0.8 * len(restarted)):
        return []
    return [
        f"{len(swapped):,} of {len(drawn):,} {kind} show other classes than their images' tags: "
        f"{some_of(swapped)}. Their values must count the classes from 1, in the order "
        f"{some_of(report.classes, 3)}. {RENUMBERED}"
    ]


def judge_labels(report: Report, findings: Sequence[Finding]) -> list[str]:
    """As `judge_masks`, for the images that have labels to learn from."""
    masks: _Shown = []
    cases, counts = defaultdict(list), Counter[str]()
    labelled = [finding for finding in findings if finding.record.label_source and not finding.errors]
    for _, record, _, header, _ in progress(labelled, "Checking labels"):
        source, tags = record.label_source, set(record.tags)
        counts.update(masks=bool(source.mask), boxes=source.boxes is not None, points=bool(source.points))
        with report.collecting():
            size, orientation = (header.size, header.orientation) if header else (record.read_size(), 1)
            _require_inside(record, source, size, is_turned=orientation >= 5)
            if orientation != 1 and (source.boxes or source.points):
                cases[_TURNED].append(record.name)
            found = [(_UNTAGGED, "points", {value - 1 for value, _, _ in source.points if value} - tags)]
            if source.boxes is not None:
                boxed = {box.label for box in source.boxes}
                found += [(_UNTAGGED, "boxes", boxed - tags), (_MISSING, "boxes", tags - boxed)]
            if source.mask:
                mask = source.mask.draw(record.read_size)
                require_fit(source.mask.path, mask.shape, size)
                shown = set(classes_in(mask))
                if not getattr(source.mask, "legend", None):  # That names its classes.
                    masks.append((record, shown))
                found.append((_UNTAGGED, "mask", shown - tags))
                if 2 * (mask == IGNORED).sum() < mask.size:  # Scribbles need not touch every class.
                    found.append((_MISSING, "mask", tags - shown))
            for text, kind, labels in found:
                if names := ", ".join(repr(report.classes[label]) for label in sorted(labels)):
                    cases[text].append(f"{record.name} ({kind}: {names})")
    for text, images in cases.items():
        report.warn(text, images)
    if kinds := ", ".join(f"{kind} for {count:,}" for kind, count in counts.items() if count):
        report.origin["Labels"] = f"{kinds} of the training images"
    return _wrong_numbering(report, masks, "masks to train on")


def _require_inside(record: Record, source: LabelSource, size: tuple[int, int], is_turned: bool) -> None:
    """A box may reach over the edge, unless that suggests that it was drawn before the image was turned."""
    height, width = size
    strays = [point for point in source.points if not (0 <= point.x < width and 0 <= point.y < height)]
    outside = [f"the point ({x:g}, {y:g})" for _, x, y in strays]
    for _, x0, y0, x1, y1, _ in source.boxes or ():
        overhangs = is_turned and max(x1 - width, y1 - height) > _OVERHANG >= max(x1 - height, y1 - width)
        if overhangs or not (x0 < width and y0 < height and x1 > 0 and y1 > 0):
            outside.append(f"the box ({x0:g}, {y0:g}, {x1:g}, {y1:g})")
    if outside:
        hint = f" {BEFORE_ROTATION}" if is_turned else ""
        raise ValueError(f"{record.name} is {width}x{height}, so {some_of(outside)} lies outside it.{hint}")
