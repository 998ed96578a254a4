"""Write an evaluation's files: metrics.json, report.html and pictures."""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from wsseg.data import PALETTE
from wsseg.evaluation.examples import Example
from wsseg.evaluation.scores import TITLES, Scores
from wsseg.evaluation.sheets import as_jpeg, contact_sheet
from wsseg.files import write_atomically
from wsseg.metrics.counts import Counts, percent
from wsseg.metrics.tags import tag_precision_and_recall

RESULT_NAMES = ("metrics.json", "report.html", "pictures")

_TEMPLATE = Path(__file__).with_name("report.html.jinja")
_CONFUSIONS_LISTED = 10
_MAX_MATRIX_CLASSES = 32  # a larger matrix cannot be read; its largest cells are listed all the same


def write_results(out: Path, scores: Scores, extra: Mapping[str, Any] | None = None) -> list[Path]:
    """Write `RESULT_NAMES` under `out`, each whole or not at all, with `extra` added to metrics.json.

    Returns the pictures: image, prediction and truth side by side.
    """
    folder = out / "pictures"
    metrics = {**scores.as_dict(), **(extra or {})}
    _write(out / "metrics.json", json.dumps(metrics, indent=2, ensure_ascii=False, allow_nan=False) + "\n")

    pictures: list[Path] = []
    groups: dict[str, list[dict[str, Any]]] = {"worst": [], "best": [], "sample": []}
    for group in groups:
        for earlier in folder.glob(f"{group}_[0-9].jpg"):
            earlier.unlink()
    for example in scores.examples:
        panels = _panels(example, scores.classes)
        groups[example.group].append(_card(example, panels, scores.classes))
        pictures.append(folder / f"{example.group}_{len(groups[example.group])}.jpg")
        write_atomically(pictures[-1], as_jpeg(contact_sheet(list(panels.values()), len(panels))))
    _write(out / "report.html", _render(scores, metrics, groups))
    return pictures


def _write(path: Path, text: str) -> None:
    write_atomically(path, text.encode(errors="backslashreplace"))


def _panels(example: Example, classes: tuple[str, ...]) -> dict[str, Image.Image]:
    panels = {
        "Photo": Image.fromarray(example.photo),
        "Predicted": example.overlay(example.prediction, classes),
    }
    if example.truth is not None:
        panels["True mask"] = example.overlay(example.truth, classes)
    return panels


def _data_url(picture: Image.Image) -> str:
    return "data:image/jpeg;base64," + base64.b64encode(as_jpeg(picture)).decode()


def _card(example: Example, panels: dict[str, Image.Image], classes: tuple[str, ...]) -> dict[str, Any]:
    tags = [{"name": classes[label], "true": True, "probability": None} for label in example.tags]
    if example.tag_probabilities is not None:
        tags = [
            {"name": classes[label], "true": label in example.tags, "probability": probability}
            for label, probability in enumerate(example.tag_probabilities.tolist())
            if label in example.tags or probability >= 0.5
        ]
    images = {title: _data_url(panel) for title, panel in panels.items()}
    return {
        "name": example.name,
        "group": example.group,
        "quality": example.quality,
        "tags": tags,
        "images": images,
    }


def _class_rows(scores: Scores, metrics: dict[str, Any]) -> tuple[list[str], list[dict[str, Any]]]:
    """The columns that hold something, and a row for each class that has a score."""
    precision, recall = (
        {name: None if np.isnan(value) else value for name, value in zip(scores.classes, values, strict=True)}
        for values in tag_precision_and_recall(scores.tables["tags"])
    )
    columns = {
        "IoU": metrics["iou"],
        "Tag AP": metrics["tag_ap"],
        "Tag precision": precision,
        "Tag recall": recall,
        TITLES["corloc_true_tags"]: metrics["corloc_true_tags_per_class"],
    }
    columns = {title: column for title, column in columns.items() if set(column.values()) != {None}}
    tagged = dict(zip(scores.classes, scores.tables["tags"][:, 1].sum(axis=1).tolist(), strict=True))
    rows = []
    for value, name in enumerate(("background", *scores.classes)):
        cells = [column.get(name) for column in columns.values()]
        if any(cell is not None for cell in cells):
            colour = "#" + bytes(PALETTE[value]).hex()
            rows.append({"name": name, "colour": colour, "photos": tagged.get(name), "cells": cells})
    return list(columns), rows


def _largest_confusions(weights: Any, names: tuple[str, ...]) -> list[tuple[str, str, float]]:
    """The largest cells off the diagonal, as (row's name, column's name, value)."""
    weights = np.nan_to_num(weights) * (1 - np.eye(len(names)))
    cells = np.argsort(-weights, axis=None, kind="stable")[:_CONFUSIONS_LISTED]
    pairs = zip(*np.unravel_index(cells, weights.shape), strict=True)
    return [
        (names[row], names[column], weights[row, column]) for row, column in pairs if weights[row, column]
    ]


def _pixel_confusions(confusion: Counts, classes: tuple[str, ...]) -> dict[str, Any]:
    """Each true class's pixels by what they were taken for, in percent."""
    used = np.flatnonzero(confusion.any(axis=0) | confusion.any(axis=1))
    names = tuple(("background", *classes)[value] for value in used)
    counts = confusion[np.ix_(used, used)]
    shares = np.nan_to_num(percent(counts, counts.sum(axis=1, keepdims=True)))
    matrix = shares.tolist() if len(names) <= _MAX_MATRIX_CLASSES else None
    return {"names": names, "matrix": matrix, "largest": _largest_confusions(shares, names)}


def _render(scores: Scores, metrics: dict[str, Any], groups: dict[str, list[dict[str, Any]]]) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    columns, rows = _class_rows(scores, metrics)
    finds = {}
    if scores.trust is not None and not scores.has_objects:
        # Agreeing with its tags does not make an image's mask good, so the finds take the place of the best.
        groups = {**groups, "best": []}
        finds = {
            name: [_card(find, _panels(find, scores.classes), scores.classes) for find in found]
            for name, found in scores.trust.finds.items()
        }
    return environment.from_string(_TEMPLATE.read_text(encoding="utf-8")).render(
        protocol=metrics["protocol"],
        headlines={title: metrics[key] for key, title in TITLES.items() if metrics[key] is not None},
        has_masks=scores.has_masks,
        has_tags=bool(scores.tables["tags"].any()),
        columns=columns,
        rows=rows,
        pixels=_pixel_confusions(scores.tables["confusion"], scores.classes),
        tag_confusions=_largest_confusions(scores.tables["tag_confusion"], ("", *scores.classes)),
        groups=groups,
        warnings=metrics["warnings"],
        regions=metrics["median_regions"],
        trust=metrics["trust"],
        finds=finds,
    )
