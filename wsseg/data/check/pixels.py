"""What the check says about how the images' pixels are read."""

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from statistics import median_low
from typing import cast

import numpy as np

from wsseg.data.check.files import Finding, inspect_files
from wsseg.data.check.report import Report
from wsseg.data.dataset import PhotoSet
from wsseg.data.decoders import Header
from wsseg.data.faults import printable, some_of
from wsseg.data.files import spread
from wsseg.data.images import FLAT_LEVELS, TAKEN_FOR_TRANSPARENCY, Bands, left_out, open_bands
from wsseg.data.pixels import PixelFormat
from wsseg.data.records import FileRecord, Record

_PROBED = 16
_USUAL_SIDE = 448  # about what the models see of an image's longer side
_FAR_LARGER = 4


def judge_pixels(report: Report, photo_set: PhotoSet, findings: Sequence[Finding]) -> None:
    if not (images := [(cast(FileRecord, one.record), one.header) for one in findings if one.header]):
        return
    _judge_values(report, photo_set, images)
    side = median_low(max(header.size) for _, header in images)
    if side > _FAR_LARGER * _USUAL_SIDE and not photo_set.tile:
        report.warnings.append(
            f"The images are about {side:,} pixels long, and shrink about {side / _USUAL_SIDE:.0f} times for "
            f"the model. If what you look for is small, see them in windows with data.tile={_USUAL_SIDE}."
        )


def sampled_pixel_warnings(photo_set: PhotoSet, records: Sequence[Record]) -> list[str]:
    """For images that are scored with no check, in the range and bands of a model that never saw them."""
    report, findings = Report(), inspect_files(spread(records, _PROBED), "train", False, False)
    if images := [(cast(FileRecord, one.record), one.header) for one in findings if one.header]:
        _judge_values(report, photo_set, images)
    return list(map(printable, report.warnings))


def _judge_values(report: Report, photo_set: PhotoSet, images: Sequence[tuple[FileRecord, Header]]) -> None:
    pixels, cases = images[0][0].pixels, defaultdict(list)
    for record, header in images:
        if (header.pages > 1 or header.bands != 3) and (text := left_out(header, pixels)):
            cases[f"{text}."].append(record.name)
    # Only these can lose what their headers do not tell.
    for record, _ in spread(
        [one for one in images if one[1].has_alpha or one[1].is_deep or pixels.brightness], _PROBED
    ):
        with contextlib.suppress(ValueError, OSError), open_bands(record.path, pixels) as bands:
            if bands.is_transparent and not pixels.tiff_alpha:
                cases[f"has a last band that {TAKEN_FOR_TRANSPARENCY}"].append(record.name)
            elif not photo_set.measures_pixels and (
                text := pixels.depth_mismatch(bands.with_data(), bands.white)
            ):
                cases[
                    "has another bit depth than the model's training images. "
                    "Give data.range=[<black>,<white>]."
                ].append(record.name)
            elif bands.header.is_deep and pixels.range and _loses_contrast(bands, pixels):
                low, high = pixels.range
                text = f"is nearly flat, or mostly clipped, in the range {low:g} to {high:g}."
                cases[f"{text} Give another with data.range=[<black>,<white>]."].append(record.name)
    report.warnings += [
        f"Each of {some_of(names, 3)} {text}" if names[1:] else f"{names[0]} {text}"
        for text, names in list(cases.items())[:8]
    ]

    facts = [f"bands {', '.join(map(str, pixels.bands))}"] if pixels.bands else []
    deep = [record.name for record, header in images if header.is_deep]
    if deep and pixels.range:
        how = "as given" if photo_set.given_pixels.range else "as measured on the training images"
        facts.append(f"{pixels.range[0]:g} is black and {pixels.range[1]:g} is white, {how} (data.range)")
    elif deep and photo_set.measures_pixels:
        advice = "They may be nearly black, unless you give data.range=[<black>,<white>]."
        report.warnings.append(f"{some_of(deep)}: images of more than 8 bits, too few to measure. {advice}")
    elif photo_set.given_pixels.range and photo_set.measures_pixels:
        report.warnings.append("data.range has no effect, as no image has more than 8 bits.")
    if facts:
        report.origin["Pixels"] = "; ".join(facts)


def _loses_contrast(bands: Bands, pixels: PixelFormat) -> bool:
    values, (low, high) = bands.with_data(), pixels.range or (0, 0)
    sample = values[:: len(values) // 256 + 1, :: values.shape[1] // 256 + 1]
    distinct = np.unique(sample[np.isfinite(sample)])
    if len(distinct) < 2:
        return False
    # One far value at either end, for no data or a hot pixel, is no contrast.
    levels = pixels.scale(distinct[1:-1] if len(distinct) > 10 else distinct, bands.white)
    return bool(((sample < low) | (sample > high)).mean() > 0.75 or np.ptp(levels) < FLAT_LEVELS)
