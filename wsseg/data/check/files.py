"""What the check finds in each record's files: damage, copies, and pixels that are lost."""

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from statistics import median_low
from typing import Any, NamedTuple

import numpy as np

from wsseg.data.check.report import Report
from wsseg.data.dataset import PhotoSet
from wsseg.data.faults import Faults, printable, some_of, unless_faulty
from wsseg.data.files import find_copies, spread
from wsseg.data.images import ANOTHER_RANGE, left_out, read_bands, verify_image
from wsseg.data.images.decoders import Header
from wsseg.data.images.pixels import sample_of
from wsseg.data.masks import distinct_values, is_prediction, require_fit
from wsseg.data.records import FileRecord, Record
from wsseg.progress import Progress
from wsseg.workers import map_ahead

_CHUNK = 256
_WORTH_FORKING = 8  # chunks. Headers are parsed in Python, where threads only hinder each other.
_PROBED = 16
_OTHER_DEPTH = f"has a bit depth or range that the model's images had not. {ANOTHER_RANGE}"
_USUAL_SIDE = 448  # about what the models see of an image's longer side


class Finding(NamedTuple):
    split: str
    record: Any  # a FileRecord, if there is a header
    errors: list[str]
    header: Header | None  # None if the image cannot be read, or has no file
    mask_values: list[int] | None


def inspect_files(records: Sequence[Record], split: str, decode: bool, shows_progress: bool) -> list[Finding]:
    def inspect_chunk(start: int) -> list[tuple]:
        return [_inspect(record, decode, split != "train") for record in records[start : start + _CHUNK]]

    starts = range(0, len(records), _CHUNK)
    workers = None if len(starts) > 1 else 0
    chunks = map_ahead(inspect_chunk, starts, workers, processes=len(starts) >= _WORTH_FORKING)
    results, task = [], Progress(f"Checking {split}", len(records))
    with contextlib.closing(chunks), task if shows_progress else contextlib.nullcontext():
        for chunk in chunks:
            results += chunk
            task.advance(len(chunk))
    return [Finding(split, record, *result) for record, result in zip(records, results, strict=True)]


def _inspect(record: Record, decode: bool, is_scored: bool) -> tuple:
    """The last three fields of a `Finding`."""
    faults, header, values = Faults(), None, None
    if not isinstance(record, FileRecord):
        return faults.errors, header, values
    with faults.collecting():
        header = verify_image(record.path, record.pixels, decode)
        size = header.size
        if record.labelled_size:
            require_fit(f"The annotation of {record.path}", record.labelled_size, size)
        # A mask file is always read. Outlines are drawn, and boxes read, only where they are scored.
        if record.mask and (decode or is_scored or record.mask_file):
            mask = record.mask.draw(lambda: size)
            require_fit(record.mask.path, mask.shape, size)
            values = distinct_values(mask)
        if decode or is_scored:
            record.read_boxes()
    return faults.errors, header, values


def predicted_truth(records: Sequence[Record]) -> list[str]:
    """A warning, if a sample of the true masks has some that a model made."""
    files = spread([file.path for record in records if (file := record.mask_file)], 2 * _PROBED)
    return [
        f"Masks such as {path} were predicted by wsseg. Unless you corrected them, scores against them "
        "mean nothing: take them out, or name the true ones with data.masks."
        for path in list(filter(is_prediction, files))[:1]
    ]


def judge_copies(report: Report, findings: Sequence[Finding], known: list[list[str]] | None) -> None:
    """`known` has the names of identical files, if the reader has looked for them."""
    files = [finding for finding in findings if finding.header]
    keys = [str(one.record.path) if known is None else one.record.name for one in files]
    copies = find_copies({key: key for key in keys}) if known is None else known
    first, alike = {key: group[0] for group in copies for key in group}, defaultdict(list)
    for key, finding in zip(keys, files, strict=True):
        alike[first.get(key, key)].append(finding)
    leaked, disagreeing = [], []
    for group in alike.values():
        if len(examples := {one.split: one.record.name for one in group}) > 1:
            leaked.append(" = ".join(f"{name} ({split})" for split, name in examples.items()))
        if len(examples := {one.record.tags: one.record.name for one in group}) > 1:
            disagreeing.append(" = ".join(examples.values()))
    report.warn("The same image is in several splits, which flatters the score: {}. Keep one.", leaked)
    report.warn("Copies of one image have different tags: {}. Keep one, with all its tags.", disagreeing)


def judge_pixels(report: Report, photo_set: PhotoSet, findings: Sequence[Finding]) -> None:
    if not (headers := [finding.header for finding in findings if finding.header]):
        return
    report.warnings += _in_words(_losses(findings, photo_set))
    if (side := median_low(max(header.size) for header in headers)) > 4 * _USUAL_SIDE and not photo_set.tile:
        report.warnings.append(
            f"The images are about {side:,} pixels long, and shrink about {side / _USUAL_SIDE:.0f} times for "
            f"the model. If what you look for is small, see them in windows with data.tile={_USUAL_SIDE}."
        )
    pixels, given = next(one.record.pixels for one in findings if one.header), photo_set.given_pixels.range
    facts = [f"bands {', '.join(map(str, pixels.bands))}"] if pixels.bands else []
    if pixels.range and any(header.is_deep for header in headers):
        how = "as given" if given else "as measured on the training images"
        facts.append(f"{pixels.range[0]:g} is black and {pixels.range[1]:g} is white, {how} (data.range)")
    elif given and photo_set.measures_pixels:
        report.warnings.append("data.range has no effect, as no image has more than 8 bits.")
    if facts:
        report.origin["Pixels"] = "; ".join(facts)


def sampled_pixel_warnings(photo_set: PhotoSet, records: Sequence[Record]) -> list[str]:
    """For images that are read with no check, in the range and bands of a model that never saw them.

    Raises if most have another bit depth, as the model would see them black or white.
    """
    findings = inspect_files(spread(records, _PROBED), "train", False, False)
    cases = _losses(findings, photo_set)
    if 2 * len(others := cases.get(_OTHER_DEPTH, set())) > len(findings):
        raise ValueError(printable(_in_words({_OTHER_DEPTH: others})[0]))
    return list(map(printable, _in_words(cases)))


def _losses(findings: Sequence[Finding], photo_set: PhotoSet) -> dict[str, set[str]]:
    """The images with each loss: what each header tells, and a sample of those that can lose more."""
    cases: dict[str, set[str]] = defaultdict(set)
    readable = [(finding.record, finding.header) for finding in findings if finding.header]
    for record, header in readable:
        for text in left_out(header, record.pixels):
            cases[text].add(record.name)
    doubtful = [
        one for one, header in readable if header.has_alpha or header.is_deep or one.pixels.brightness
    ]
    for record in spread(doubtful, _PROBED):
        with unless_faulty():
            pixels, bands = record.pixels, read_bands(record.path, record.pixels)
            texts, values = bands.losses(bands.as_rgb(pixels), pixels), sample_of(bands.with_data())
            low, high = pixels.range or (-np.inf, np.inf)
            if not photo_set.measures_pixels and pixels.depth_mismatch(values, bands.white):
                texts = [_OTHER_DEPTH]
            elif bands.header.is_deep and np.mean((values < low) | (values > high)) > 0.75:
                texts = [f"is mostly clipped to the range. {ANOTHER_RANGE}"]
            for text in texts:
                cases[text].add(record.name)
    return cases


def _in_words(cases: dict[str, set[str]]) -> list[str]:
    subjects = {text: some_of(sorted(names), 3) for text, names in list(cases.items())[:8]}
    return [f"{'Each of ' if len(cases[text]) > 1 else ''}{subjects[text]} {text}" for text in subjects]
