"""How honest finished runs' estimates are. It reads their files, and runs no model.

    python -m benchmarks.estimates runs/tiles runs/mri ...

Each folder is that of a training run whose val images all have masks.
"""

import csv
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

from wsseg.metrics.counts import Counts
from wsseg.metrics.intervals import estimate_from_pixels

MASKS, DRAWS = 10, 100
RULES = ("present", "probability > 0.5", "area > 0")


def figures(run: Path) -> dict[str, float]:
    """By title, in percent or in points of IoU. Each is a mean over the run's classes."""
    metrics = json.loads((run / "metrics.json").read_bytes())
    if not metrics.get("calibration") or metrics["foreground_miou"] is None:
        raise ValueError(f"{run} is not a calibrated training run with val masks.")
    with (run / "per_image.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    labels = {name.lstrip("'"): label for label, name in enumerate(metrics["decisions"])}
    for row in rows:
        row["label"] = labels[row["class"].lstrip("'")]
    calibration = metrics["calibration"]
    return {
        **_interval_figures(_pixels(rows, metrics["protocol"]["photos_with_masks"], len(labels))),
        **_decision_figures(rows, metrics),
        "Foreground mIoU": metrics["foreground_miou"],
        "Cross-fitted": calibration["foreground_miou_cross_validated"],
        "With no rule": calibration["foreground_miou_without_rule"],
    }


def _pixels(rows: list[dict[str, Any]], images: int, num_classes: int) -> Counts:
    """(N, C, 3). The table leaves out what is 0."""
    pixels, numbers = np.zeros((images, num_classes, 3), np.int64), dict[str, int]()
    for row in (row for row in rows if row["overlap"]):
        number = numbers.setdefault(row["image"], len(numbers))
        pixels[number, row["label"]] = [
            int(row[key]) for key in ("overlap", "true_pixels", "predicted_pixels")
        ]
    return pixels


def _interval_figures(pixels: Counts) -> dict[str, float]:
    """Does the interval from ten random masks hold the IoU on all? Only a class that they show has one."""
    rng, whole = np.random.default_rng(0), estimate_from_pixels(pixels)
    holds, widths = [], []
    for _ in range(DRAWS):
        few = estimate_from_pixels(pixels[rng.permutation(len(pixels))[:MASKS]])
        for estimate, truth in zip(few, whole, strict=True):
            if estimate.images and estimate.interval and truth.iou is not None:
                low, high = estimate.interval
                holds.append(low <= truth.iou <= high)
                widths.append(high - low)
    return {
        "Measured by ten masks": 100 * len(holds) / DRAWS / sum(truth.images > 0 for truth in whole),
        "Interval holds": 100 * float(np.mean(holds)),
        "Its width": float(np.mean(widths)),
    }


def _decision_figures(rows: list[dict[str, Any]], metrics: dict[str, Any]) -> dict[str, float]:
    """`present` is cross-validated. "area > 0" is of the masks with no rule."""
    decisions, calibration = metrics["decisions"].values(), metrics["calibration"]
    tagged, untagged = (
        np.array([one[f"images_{kind}_tag"] for one in decisions]) for kind in ("with", "without")
    )
    given = np.zeros((2, len(tagged)))  # on images without the tag, and with it
    for row in rows:
        given[int(row["tagged"]), row["label"]] += float(row["tag_probability"]) > 0.5
    errors = (
        [[one[key] for one in decisions] for key in ("misses", "false_alarms")],
        [tagged - given[1], given[0]],
        [list(calibration[f"{key}_without_rule"].values()) for key in ("misses", "false_alarms")],
    )
    found: dict[str, float] = {}
    for rule, (misses, false_alarms) in zip(RULES, np.array(errors), strict=True):
        hits, shown = tagged - misses, tagged > 0
        by_class = {
            "Errors": (misses + false_alarms) / (tagged + untagged),
            "Balanced errors": (misses / tagged.clip(1) + false_alarms / untagged.clip(1)) / 2,
            "F1": 2 * hits / (2 * hits + misses + false_alarms).clip(1),
        }
        found |= {f"{title}: {rule}": 100 * float(values[shown].mean()) for title, values in by_class.items()}
    return dict(sorted(found.items(), key=lambda item: item[0].partition(":")[0]))


def table(runs: list[Path]) -> str:
    """In Markdown: a column for each run, and their mean."""
    columns = [figures(run) for run in runs]
    lines = [["", *map(str, runs), "Mean"], ["---"] * (len(runs) + 2)]
    for title in columns[0]:
        values = [column[title] for column in columns]
        lines.append([title, *(f"{value:.1f}" for value in (*values, np.mean(values)))])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    print(table([Path(folder) for folder in sys.argv[1:]]))
