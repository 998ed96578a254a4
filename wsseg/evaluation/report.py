"""Write an evaluation's files: metrics.json, per_image.csv, report.html and pictures."""

from __future__ import annotations

import base64
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from wsseg.checkpoint import without_absolute_paths
from wsseg.data import PALETTE, some_of
from wsseg.evaluation import summary
from wsseg.evaluation.examples import GROUPS, Example, overlay
from wsseg.evaluation.scores import Scores
from wsseg.evaluation.sheets import as_jpeg, contact_sheet
from wsseg.files import write_atomically
from wsseg.inference.presence import EVIDENCE
from wsseg.inference.spreadsheet import csv_lines, write_csv
from wsseg.metrics.counts import Counts, percent
from wsseg.metrics.tags import tag_confusions

_PICTURES = [f"pictures/{group}_{number}.jpg" for group in GROUPS for number in ("[0-9]", "[0-9][0-9]")]
RESULT_PATTERNS = ("metrics.json", "per_image.csv", "report.html", *_PICTURES)

_TEMPLATE = Path(__file__).with_name("report.html.jinja")
_CONFUSIONS_LISTED = 10
_MAX_MATRIX_CLASSES = 32  # a larger matrix cannot be read; its largest cells are listed all the same


def write_results(out: Path, scores: Scores, extra: Mapping[str, Any] | None = None) -> list[Path]:
    """Write `RESULT_PATTERNS` under `out`, each file whole or not at all, with `extra` in metrics.json.

    Returns the pictures: image, prediction and truth side by side.
    """
    metrics = {**scores.as_dict(), **(extra or {})}
    _write(out / "metrics.json", json.dumps(metrics, indent=2, ensure_ascii=False, allow_nan=False) + "\n")
    header = ("image", "class", "tagged", "present", *EVIDENCE, "overlap", "true_pixels", "predicted_pixels")
    write_csv(out / "per_image.csv", header, csv_lines(_image_rows(scores)))

    pictures: list[Path] = []
    groups: dict[str, list[dict[str, Any]]] = {group: [] for group in GROUPS}
    present = scores.decisions.present() if scores.decisions else None
    for example in scores.examples:
        panels = _panels(example, scores.classes)
        groups[example.group].append(_card(example, panels, scores, present))
        pictures.append(out / "pictures" / f"{example.group}_{len(groups[example.group])}.jpg")
        write_atomically(pictures[-1], as_jpeg(contact_sheet(list(panels.values()), len(panels))))
    _write(out / "report.html", _render(scores, metrics, groups))
    return pictures


def _write(path: Path, text: str) -> None:
    write_atomically(path, text.encode(errors="backslashreplace"))


def _image_rows(scores: Scores) -> Iterator[list[object]]:
    """One for each image and class, unless neither the labels nor the model have the class there."""
    tally = scores.tally
    listed = tally.tags | tally.pixels.any(axis=2)
    if tally.evidence is not None and tally.present is not None:
        listed |= tally.present | (tally.evidence[..., 0] > 0.5)
    for image, label in np.argwhere(listed).tolist():
        found: list[object] = [None] * (1 + len(EVIDENCE))
        if tally.evidence is not None and tally.present is not None:
            found = [
                int(tally.present[image, label]),
                *(round(x, 6) for x in tally.evidence[image, label].tolist()),
            ]
        pixels = tally.pixels[image, label].tolist() if tally.has_mask[image] else [None] * 3
        yield [tally.names[image], scores.classes[label], int(tally.tags[image, label]), *found, *pixels]


def _panels(example: Example, classes: tuple[str, ...]) -> dict[str, Image.Image]:
    masks = {"Predicted": example.prediction, "True mask": example.truth}
    overlays = {
        title: overlay(example.image, mask, classes) for title, mask in masks.items() if mask is not None
    }
    return {"Image": Image.fromarray(example.image), **overlays}


def _card(
    example: Example, panels: dict[str, Image.Image], scores: Scores, present: NDArray[np.bool_] | None
) -> dict[str, Any]:
    tags = [{"name": scores.classes[label], "fault": None} for label in example.tags]
    if present is not None:
        faults = {(True, True): None, (True, False): "missed", (False, True): "false alarm"}
        answers = (
            (label in example.tags, given) for label, given in enumerate(present[example.index].tolist())
        )
        tags = [
            {"name": name, "fault": faults[answer]}
            for name, answer in zip(scores.classes, answers, strict=True)
            if any(answer)
        ]
    return {
        "name": without_absolute_paths(example.name),
        "miou": None if example.truth is None or not len(scores.tally) else scores.tally.miou[example.index],
        "tags": tags,
        "images": {title: base64.b64encode(as_jpeg(panel)).decode() for title, panel in panels.items()},
    }


def _class_rows(scores: Scores, metrics: dict[str, Any]) -> list[dict[str, Any]]:
    rows, answers = [], scores.decisions.present() if scores.decisions else None
    for name in summary.weakest_first(metrics):
        label, cells = scores.classes.index(name), summary.class_cells(metrics, name)
        further = {"Typical area error": ("median_area_error", "{:,.0f}%"), "Tag AP": ("tag_ap", "{:.1f}")}
        further["CorLoc"] = ("corloc_true_tags_per_class", "{:.1f}")
        for title, (key, form) in further.items():
            cells[title] = "" if metrics[key][name] is None else form.format(metrics[key][name])
        if answers is not None:
            present, tagged = answers[:, label], scores.tally.tags[:, label]
            for title, wrong in (("Missed in", tagged & ~present), ("False alarms in", present & ~tagged)):
                cells[title] = some_of([scores.tally.names[index] for index in np.flatnonzero(wrong)], 3)
        rows.append({"name": name, "colour": "#" + bytes(PALETTE[label + 1]).hex(), "cells": cells})
    return rows


def _largest_confusions(weights: Any, names: tuple[str, ...]) -> list[tuple[str, str, float]]:
    """The largest cells off the diagonal, as (row's name, column's name, value)."""
    weights = weights * (1 - np.eye(len(names)))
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
    decisions, swapped = scores.decisions, []
    if decisions is not None:
        swaps = tag_confusions(decisions.present(), decisions.tags)
        swapped = _largest_confusions(swaps, scores.classes)
    return environment.from_string(_TEMPLATE.read_text(encoding="utf-8")).render(
        metrics=metrics,
        protocol=metrics["protocol"],
        headlines=summary.headlines(metrics),
        steps=summary.next_steps(metrics),
        comparison=metrics["baseline"] and summary.comparison(metrics["baseline"]),
        rows=_class_rows(scores, metrics),
        decisions=decisions,
        swapped=swapped,
        pixels=_pixel_confusions(scores.tally.confusion, scores.classes),
        groups=groups,
    )
