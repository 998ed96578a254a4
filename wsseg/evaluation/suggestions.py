"""The files of wsseg-suggest: two tables with their contact sheets, and an archive of drafts for CVAT."""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from wsseg.data import Record, some_of
from wsseg.evaluation.examples import SIDE, overlay, reduced_image, reduced_mask
from wsseg.evaluation.ranking import candidates, doubtful_tags, images_to_label
from wsseg.evaluation.sheets import as_jpeg, captioned, contact_sheet
from wsseg.evaluation.survey import Sketch, survey
from wsseg.export.annotations import write_cvat
from wsseg.files import write_atomically
from wsseg.inference.image_files import list_records
from wsseg.inference.predictor import Predictor
from wsseg.inference.spreadsheet import csv_lines, write_csv
from wsseg.progress import Progress, progress

SUGGESTION_NAMES = ("label_next.csv", "label_next.jpg", "doubtful_tags.csv", "doubtful_tags.jpg")
ARCHIVE = "cvat.zip"

_DOUBTFUL_SHOWN, _MOST_SHOWN = 20, 100
_COLUMNS = 5


def write_suggestions(
    out: Path, predictor: Predictor, records: Sequence[Record], count: int, side: int | None = None
) -> list[Record]:
    """Write `SUGGESTION_NAMES` for records with the model's class numbers. Returns the images to label.

    `side` is as in `survey`.
    """
    surveyed = survey(predictor, records, candidates(records, count), side)
    sketches = list(progress(surveyed, "Looking at images", len(records)))
    # The sheets are small, and one view is enough for them.
    quick = predictor.with_settings(scales=predictor.settings.scales[:1], flip=False, sharpen=None)
    with Progress("Ranking images"):
        _write_doubtful_tags(out, quick, records, sketches)
        return _write_images_to_label(out, quick, records, sketches, count)


def write_archive(path: Path, predictor: Predictor, records: Sequence[Record]) -> None:
    """The images, upright and in 8 bits, each with its mask as a draft. A draft keeps to its image's tags."""
    files = list_records(records, [record.tags for record in records])

    def items() -> Iterator[tuple[str, NDArray[np.uint8], bytes]]:
        drafts = predictor.segment(records, (one.true_tags for one in files))
        for record, file, draft in zip(progress(records, "Writing drafts"), files, drafts, strict=True):
            kind = "JPEG" if record.name.lower().endswith((".jpg", ".jpeg")) else "PNG"
            image = Image.fromarray(record.read_photo().permute(1, 2, 0).numpy())
            image.save(content := io.BytesIO(), kind, quality=95, compress_level=1)
            yield file.stem, draft.mask, content.getvalue()

    write_cvat(path, predictor.classes, items())


def classes_left_out(classes: Sequence[str], records: Sequence[Record], chosen: Sequence[Record]) -> str:
    """Those that will still have no labelled image once the `chosen` ones are labelled."""
    taught = {tag for one in (*chosen, *(one for one in records if one.has_labels)) for tag in one.tags}
    return some_of(
        [classes[tag] for tag in sorted({tag for one in records for tag in one.tags} - taught)], 20
    )


def _write_images_to_label(
    out: Path, predictor: Predictor, records: Sequence[Record], sketches: Sequence[Sketch], count: int
) -> list[Record]:
    ranked = images_to_label(sketches, [record.has_labels for record in records], count)
    chosen = [records[index] for index, _ in ranked]
    tags = [_tags_of(record, predictor.classes) for record in chosen]
    rows = [(one.name, own, round(gain, 4)) for one, own, (_, gain) in zip(chosen, tags, ranked, strict=True)]
    write_csv(out / "label_next.csv", ("image", "tags", "gain"), csv_lines(rows))
    captions = [f"tags: {own or 'none'}" for own in tags]
    _write_sheet(out / "label_next.jpg", predictor, chosen[:_MOST_SHOWN], captions)
    return chosen


def _write_doubtful_tags(
    out: Path, predictor: Predictor, records: Sequence[Record], sketches: Sequence[Sketch]
) -> None:
    classes = predictor.classes
    ranked = doubtful_tags(records, sketches, len(classes), predictor.device)
    rows = [
        (records[image].name, classes[label], change, round(doubt, 4), _tags_of(records[image], classes))
        for image, label, change, doubt in ranked
    ]
    write_csv(out / "doubtful_tags.csv", ("image", "tag", "change", "doubt", "tags"), csv_lines(rows))
    shown = ranked[:_DOUBTFUL_SHOWN]
    captions = [f"{one.change} {classes[one.label]}? ({one.doubt:.2f})" for one in shown]
    _write_sheet(out / "doubtful_tags.jpg", predictor, [records[one.image] for one in shown], captions)


def _tags_of(record: Record, classes: Sequence[str]) -> str:
    return "; ".join(classes[tag] for tag in record.tags)


def _write_sheet(
    path: Path, predictor: Predictor, records: Sequence[Record], captions: Sequence[str]
) -> None:
    """The images under the masks that the model gives them now."""
    pictures = []
    for result in predictor.segment(records):
        record = records[result.number]
        picture = overlay(reduced_image(record.read_photo()), reduced_mask(result.mask), predictor.classes)
        pictures.append(
            captioned(picture, [f"{result.number + 1}. {record.name}", captions[result.number]], SIDE)
        )
    if pictures:
        write_atomically(path, as_jpeg(contact_sheet(pictures, _COLUMNS)))
