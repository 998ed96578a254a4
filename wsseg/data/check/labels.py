"""Whether masks, boxes and points agree with their images and tags."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from wsseg.data.check.files import Finding
from wsseg.data.check.report import Report
from wsseg.data.faults import some_of
from wsseg.data.mask_files import RENUMBERED
from wsseg.data.masks import BEFORE_ROTATION, IGNORED, classes_in, require_fit
from wsseg.data.records import LabelSource, Record
from wsseg.progress import progress

_UNTAGGED = "Labels show a class that the image's tags lack: {}. Add the tag, or correct the label."
_MISSING = "Masks or boxes lack a class that the image is tagged with: {}. Label it, or drop the tag."
_BLANK = "Masks that are all background, on images with tags, count as not drawn yet and are left out: {}."
_TURNED = (
    "Images with boxes or points have an EXIF rotation: {}. Coordinates are read in the upright image, "
    "but some "
    "tools give them before it. Look at them with wsseg-check draw=<folder>."
)
_LEAST_MASKS = 3  # that must disagree with their tags for the fault to be the set's, and not a slip
_OVERHANG = 2  # pixels by which tools let a box reach over the edge


def judge_masks(report: Report, findings: Mapping[str, Sequence[Finding]]) -> list[str]:
    """Warns of single masks that contradict their tags. Gives the faults that concern the whole set."""
    shown_by, blank, with_tags = {}, 0, 0
    for split, found in findings.items():
        faults = defaultdict(list)
        masked = [(one.record, one.mask_values) for one in found if one.mask_values is not None]
        for record, values in masked:
            shown = shown_by[record.name, record.tags] = {
                value - 1 for value in values if 0 < value < IGNORED
            }
            with_tags, blank = with_tags + bool(record.tags), blank + bool(record.tags and values == [0])
            if shown - set(record.tags):
                faults["a class that the image's tags lack"].append(record.name)
            elif record.tags and not shown:
                faults["none of the image's tags"].append(record.name)
            elif not shown and IGNORED in values and record.mask_file and record.mask_file.white:
                faults["white on an image with no tag"].append(record.name)
        report.warnings += [
            f"{len(names):,} of {len(masked):,} {split} masks show {fault}: {some_of(names)}. "
            f"Mask values count the classes from 1, in the order {some_of(report.classes, 3)}; "
            "white is the class only in an image with one tag, and is otherwise ignored."
            for fault, names in faults.items()
        ]
    systematic = _wrong_numbering(report, shown_by, "masks")
    folders_are_tags = report.origin.get("Tags", "").startswith("the names of the folders")
    if folders_are_tags and blank >= max(_LEAST_MASKS, with_tags / 3):
        systematic.append(
            f"{blank:,} of {with_tags:,} masks are blank, but their images lie in class folders. If the "
            "folders are patients or parts, give data.format=masks \"data.group_by='^[^/]+'\". "
            "If a folder means no class, give it in data.negative_tags. "
            "If the masks are not drawn yet, take them out."
        )
    return systematic


def _wrong_numbering(
    report: Report, shown_by: Mapping[tuple[str, tuple[int, ...]], set[int]], kind: str
) -> list[str]:
    """A fault, if most masks show other classes than their images' tags: not only more, or fewer."""
    drawn = {image: shown for image, shown in shown_by.items() if shown and image[1]}
    swapped = [name for (name, tags), shown in drawn.items() if shown - set(tags) and set(tags) - shown]
    # Where a tool numbers the classes anew in each mask, the masks of the first classes are right by chance.
    telling = [(tags, shown) for (_, tags), shown in drawn.items() if tags != tuple(range(len(tags)))]
    restarted = sum(shown == set(range(len(tags))) for tags, shown in telling)
    if len(swapped) < max(_LEAST_MASKS, len(drawn) / 2) and restarted < max(2, 0.8 * len(telling)):
        return []
    return [
        f"{len(swapped):,} of {len(drawn):,} {kind} show other classes than their images' tags: "
        f"{some_of(swapped)}. Their values must count the classes from 1, in the order "
        f"{some_of(report.classes, 3)}. {RENUMBERED}"
    ]


def judge_labels(report: Report, findings: Sequence[Finding]) -> list[str]:
    """As `judge_masks`, for the images that have labels to learn from."""
    cases: dict[str, list[str]] = defaultdict(list)
    shown_by = {}
    sources = [(one.record, one.header, source) for one in findings if (source := one.record.label_source)]
    for record, header, source in progress(sources, "Checking labels"):
        with report.collecting():
            size, orientation = (header.size, header.orientation) if header else (record.read_size(), 1)
            _require_inside(record, source, size, is_turned=orientation >= 5)
            if orientation != 1 and (source.boxes or source.points):
                cases[_TURNED].append(record.name)
            tags = set(record.tags)
            found = [
                (_UNTAGGED, "points", {point.value - 1 for point in source.points if point.value} - tags)
            ]
            if source.boxes is not None:
                boxed = {box.label for box in source.boxes}
                found += [(_UNTAGGED, "boxes", boxed - tags), (_MISSING, "boxes", tags - boxed)]
            if source.mask:
                mask = source.mask.draw(record.read_size)
                require_fit(source.mask.path, mask.shape, size)
                shown = set(classes_in(mask))
                found.append((_UNTAGGED, "mask", shown - tags))
                if not source.is_exact:
                    shown_by[record.name, record.tags] = shown
                if 2 * (mask == IGNORED).sum() < mask.size:  # Scribbles need not touch every class.
                    found.append(
                        (_MISSING if mask.any() or source.is_exact else _BLANK, "mask", tags - shown)
                    )
            for text, kind, labels in found:
                names = ", ".join(repr(report.classes[label]) for label in sorted(labels))
                cases[text] += [f"{record.name} ({kind}: {names})"] if labels else []
    for text, images in cases.items():
        report.warn(text, images)
    counts = {
        "masks": sum(source.mask is not None for *_, source in sources),
        "boxes": sum(source.boxes is not None for *_, source in sources),
        "points": sum(bool(source.points) for *_, source in sources),
    }
    if sources:
        kinds = ", ".join(f"{kind} for {count:,}" for kind, count in counts.items() if count)
        report.origin["Labels"] = f"{kinds} of the training images"
    return _wrong_numbering(report, shown_by, "masks to train on")


def _require_inside(record: Record, source: LabelSource, size: tuple[int, int], is_turned: bool) -> None:
    """A box may reach over the edge, unless that suggests that it was drawn before the image was turned."""
    height, width = size
    outside = [
        f"the point ({x:g}, {y:g})" for _, x, y in source.points if not (0 <= x < width and 0 <= y < height)
    ]
    for _, x0, y0, x1, y1, _ in source.boxes or ():
        overhangs = is_turned and max(x1 - width, y1 - height) > _OVERHANG >= max(x1 - height, y1 - width)
        if overhangs or not (x0 < width and y0 < height and x1 > 0 and y1 > 0):
            outside.append(f"the box ({x0:g}, {y0:g}, {x1:g}, {y1:g})")
    if outside:
        hint = f" {BEFORE_ROTATION}" if is_turned else ""
        raise ValueError(f"{record.name} is {width}x{height}, so {some_of(outside)} lies outside it.{hint}")
