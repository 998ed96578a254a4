"""Whether to trust each class's masks, judged from evidence that needs no true mask."""

from __future__ import annotations

from dataclasses import dataclass

MIN_IMAGES = 10
ENOUGH_LABELLED = 3
MAX_TAG_SHARE = 0.98
MAX_COMPANION_SHARE = 0.98
MAX_MUTUAL_SHARE = 0.9
MIN_TAG_FOUND = 0.5
MAX_EMPTY = 0.5
MAX_STRAY_PIXELS = 0.5
MAX_UNTAGGED_AREA = 0.5
MAX_TAG_ERASED = 0.85
MIN_TAG_KEPT = 0.95
MIN_TAG_HALF_ERASED = 0.7
MIN_AGREEMENT = 0.65
MAX_UNSURE = 0.7
MAX_AREA = 0.85


@dataclass(frozen=True)
class Evidence:
    """What is known of one class. Shares run from 0 to 1, and None is what could not be measured."""

    # From the training tags.
    images: int | None = None  # that have the tag
    tag_share: float | None = None  # the same, as a share of all images
    labelled: int | None = None  # those that also have a mask, boxes or points
    companion: str | None = None  # the class that it most often comes with
    companion_share: float | None = None  # of its images, those with the companion
    mutual_share: float | None = None  # of the companion's images, those with this class
    # From the model, on a sample of images with the tag.
    sampled: int = 0
    tag_found: float | None = None  # the share whose tag probability is 0.5 or more
    empty: float | None = None  # of those, the share with an empty mask
    area: float | None = None  # the mask's mean share of the image
    confidence: float | None = None  # the mean probability inside the mask
    unsure: float | None = None  # of the pixels that are nearly or wholly the class's, those near the line
    agreement: float | None = None  # mean IoU with the mask of a mirrored, smaller view
    tag_erased: float | None = None  # the share of the tag probability that is left with the mask erased,
    tag_half_erased: float | None = None  # with half of the mask erased,
    tag_kept: float | None = None  # and with all but the mask erased
    # And on images without the tag.
    stray_images: float | None = None  # the share of them that get a mask
    stray_pixels: float | None = None  # of all the class's predicted pixels, the share that lies on them
    untagged_area: float | None = None  # the area there over that on tagged images, before any tag filter


def failed_checks(evidence: Evidence, background: bool = True) -> list[str]:
    """The whole rule: a class is doubtful if it fails any of these. They are keys of `_FAULTS`."""
    e = evidence

    def above(value: float | None, limit: float) -> bool:
        return value is not None and value > limit

    def below(value: float | None, limit: float) -> bool:
        return value is not None and value < limit

    checks = {
        "few_images": below(e.images, MIN_IMAGES),
        "everywhere": above(e.tag_share, MAX_TAG_SHARE),
        # With no background, the companion claims its own pixels, if it is ever seen apart.
        "never_alone": above(e.companion_share, MAX_COMPANION_SHARE)
        and (background or above(e.mutual_share, MAX_MUTUAL_SHARE)),
        "tag_missed": below(e.tag_found, MIN_TAG_FOUND),
        "empty": above(e.empty, MAX_EMPTY),
        "stray": above(e.stray_pixels, MAX_STRAY_PIXELS),
        "unspecific": background and above(e.untagged_area, MAX_UNTAGGED_AREA),
        "misplaced": above(e.tag_erased, MAX_TAG_ERASED) and below(e.tag_kept, MIN_TAG_KEPT),
        "oversized": below(e.tag_half_erased, MIN_TAG_HALF_ERASED),
        "floods": background and above(e.area, MAX_AREA),
        "unstable": below(e.agreement, MIN_AGREEMENT),
        "unsure": above(e.unsure, MAX_UNSURE),
    }
    if above(e.labelled, ENOUGH_LABELLED - 1):  # labels tell apart what the tags cannot
        checks |= {"everywhere": False, "never_alone": False}
    return [name for name, failed in checks.items() if failed]
