"""The files of wsseg-suggest: two tables, each with a contact sheet of its first images."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from PIL import Image
from tqdm.auto import tqdm

from wsseg.data import Record
from wsseg.evaluation.examples import SIDE, make_example
from wsseg.evaluation.ranking import candidates, doubtful_tags, images_to_label
from wsseg.evaluation.reading import read_photos
from wsseg.evaluation.sheets import as_jpeg, captioned, contact_sheet
from wsseg.evaluation.survey import survey
from wsseg.files import write_atomically
from wsseg.inference.predictor import Predictor
from wsseg.inference.spreadsheet import csv_lines, write_csv

SUGGESTION_NAMES = ("label_next.csv", "label_next.jpg", "doubtful_tags.csv", "doubtful_tags.jpg")

_DOUBTFUL_SHOWN, _MOST_SHOWN = 20, 100
_COLUMNS = 5


def write_suggestions(out: Path, predictor: Predictor, records: Sequence[Record], count: int) -> str:
    """Write `SUGGESTION_NAMES` for records with the model's class numbers. Returns a summary."""
    classes, surveyed = predictor.classes, survey(predictor, records, candidates(records, count))
    sketches = list(tqdm(surveyed, "Looking at images", len(records), unit="image", disable=None))

    def tags_of(index: int) -> str:
        return "; ".join(classes[tag] for tag in records[index].tags)

    chosen = images_to_label(sketches, [record.has_labels for record in records], count)
    rows = [(records[index].name, tags_of(index), round(gain, 4)) for index, gain in chosen]
    write_csv(out / "label_next.csv", ("image", "tags", "gain"), csv_lines(rows))
    captions = {index: f"tags: {tags_of(index) or 'none'}" for index, _ in chosen[:_MOST_SHOWN]}
    _write_sheet(out / "label_next.jpg", predictor, records, captions)

    doubtful, captions = [], {}
    for index, label, change, doubt in doubtful_tags(records, sketches, len(classes), predictor.device):
        doubtful.append((records[index].name, classes[label], change, round(doubt, 4), tags_of(index)))
        if len(captions) < _DOUBTFUL_SHOWN:
            captions[index] = f"{change} {classes[label]}? ({doubt:.2f})"
    write_csv(out / "doubtful_tags.csv", ("image", "tag", "change", "doubt", "tags"), csv_lines(doubtful))
    _write_sheet(out / "doubtful_tags.jpg", predictor, records, captions)

    taught = [record for record in records if record.has_labels] + [records[index] for index, _ in chosen]
    left = {tag for record in records for tag in record.tags} - {tag for one in taught for tag in one.tags}
    lines = [f"Label these {len(chosen):,} images next: {out / 'label_next.csv'} (and .jpg)"]
    if not chosen:
        lines = ["Every training image has labels already."]
    elif left:
        lines.append(f"  They leave out {', '.join(classes[tag] for tag in sorted(left))}: raise count=.")
    lines.append(f"Check the tags from the top of {out / 'doubtful_tags.csv'} (and .jpg)")
    return "\n".join(lines)


def _write_sheet(
    path: Path, predictor: Predictor, records: Sequence[Record], captions: dict[int, str]
) -> None:
    """The images that `captions` names, in order, under the masks that the model gives them now."""
    indices = list(captions)
    pictures: list[Image.Image] = []
    results = predictor.label(read_photos(records, indices))
    for index, photo, result in zip(indices, read_photos(records, indices), results, strict=True):
        shown = make_example(records[index], "sample", 0, photo, result.mask.cpu().numpy())
        picture = shown.overlay(shown.prediction, predictor.classes)
        lines = [f"{len(pictures) + 1}. {records[index].name}", captions[index]]
        pictures.append(captioned(picture, lines, SIDE))
    if pictures:
        write_atomically(path, as_jpeg(contact_sheet(pictures, _COLUMNS)))
    else:
        path.unlink(missing_ok=True)
