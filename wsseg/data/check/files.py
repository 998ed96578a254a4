"""What the check finds in each record's files."""

import contextlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from wsseg.data.check.report import Report
from wsseg.data.decoders import Header
from wsseg.data.drawings import Drawing
from wsseg.data.faults import Faults, some_of
from wsseg.data.files import find_copies, spread
from wsseg.data.images import verify_image
from wsseg.data.masks import BEFORE_ROTATION, distinct_values, is_prediction, require_fit
from wsseg.data.records import FileRecord, Record
from wsseg.progress import Progress
from wsseg.workers import map_ahead

_CHUNK = 256
_WORTH_FORKING = 8  # chunks. Headers are parsed in Python, where threads only hinder each other.
_PROBED = 32


class Finding(NamedTuple):
    record: Record
    errors: list[str]
    header: Header | None  # None if the image cannot be read, or has no file
    mask_values: list[int] | None


def inspect_files(records: Sequence[Record], split: str, decode: bool, shows_progress: bool) -> list[Finding]:
    def inspect_chunk(start: int) -> list[tuple[list[str], Header | None, list[int] | None]]:
        return [_inspect(record, decode, split != "train") for record in records[start : start + _CHUNK]]

    starts = range(0, len(records), _CHUNK)
    workers = None if len(starts) > 1 else 0
    chunks = map_ahead(inspect_chunk, starts, workers, processes=len(starts) >= _WORTH_FORKING)
    results, task = [], Progress(f"Checking {split}", len(records))
    with contextlib.closing(chunks), task if shows_progress else contextlib.nullcontext():
        for chunk in chunks:
            results += chunk
            task.advance(len(chunk))
    return [Finding(record, *result) for record, result in zip(records, results, strict=True)]


def _inspect(
    record: Record, decode: bool, is_scored: bool
) -> tuple[list[str], Header | None, list[int] | None]:
    if not isinstance(record, FileRecord):
        return [], None, None
    try:
        header = verify_image(record.path, record.pixels, decode)
    except (ValueError, OSError) as error:
        return [str(error)], None, None
    faults, values, size = Faults(), None, header.size
    if (stated := record.labelled_size) not in (None, size) and stated:
        faults.errors.append(
            f"{record.path} is {size[1]}x{size[0]} when upright, but its annotations are for "
            f"{stated[1]}x{stated[0]}.{f' {BEFORE_ROTATION}' * (stated == size[::-1])}"
        )
    # A mask file is always read. Outlines are drawn, and boxes read, only where they are scored.
    elif record.mask and (decode or is_scored or not isinstance(record.mask, Drawing)):
        with faults.collecting():
            mask = record.mask.draw(lambda: size)
            require_fit(record.mask.path, mask.shape, size)
            values = distinct_values(mask)
    if decode or is_scored:
        with faults.collecting():
            record.read_boxes()
    return faults.errors, header, values


def predicted_truth(records: Sequence[Record]) -> list[str]:
    """A warning, if a sample of the true masks has some that a model made."""
    files = spread([file.path for record in records if (file := record.mask_file)], _PROBED)
    return [
        f"Masks such as {path} were predicted by wsseg. Unless you corrected them, scores against them "
        "mean nothing: take them out, or name the true ones with data.masks."
        for path in list(filter(is_prediction, files))[:1]
    ]


def judge_copies(
    report: Report, findings: Mapping[str, Sequence[Finding]], known: list[list[str]] | None
) -> None:
    """`known` has the names of identical files, if the reader has looked for them."""
    files = [
        (split, one.record)
        for split in findings
        for one in findings[split]
        if isinstance(one.record, FileRecord)
    ]
    if known is None:
        copies = find_copies({index: record.path for index, (_, record) in enumerate(files)})
        groups = [[files[index] for index in group] for group in copies]
    else:
        first, by_name = {name: group[0] for group in known for name in group}, defaultdict(list)
        for split, record in files:
            by_name[first.get(record.name, record.name)].append((split, record))
        groups = [group for group in by_name.values() if len(group) > 1]

    leaked, disagreeing = [], []
    for group in groups:
        names = {split: [record.name for place, record in group if place == split] for split, _ in group}
        if len(names) > 1:
            leaked.append(" = ".join(f"{some_of(names[split], 3)} ({split})" for split in names))
        if len({record.tags for _, record in group}) > 1:
            disagreeing.append(" = ".join(record.name for _, record in group[:3]))
    report.warn(
        "The same image is in several splits, which flatters the score: {}. Keep each in one split.", leaked
    )
    report.warn(
        "Copies of one image have different tags: {}. Keep one copy, and give it all its tags in the table.",
        disagreeing,
    )
