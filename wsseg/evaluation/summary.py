"""An evaluation in words and rows, for the terminal and the report alike."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from wsseg.data import printable, some_of
from wsseg.evaluation.verdicts import NOT_MEASURED

Metrics = Mapping[str, Any]  # as in metrics.json

# The key of each single-number score in metrics.json, and its name for people.
TITLES = {
    "miou": "mIoU",
    "foreground_miou": "Foreground mIoU",
    "tag_map": "Tag mAP",
    "corloc_true_tags": "CorLoc (true tags)",
    "pointing_game_true_tags": "Pointing game (true tags)",
    "max_box_acc_true_tags_best_threshold": "MaxBoxAcc (true tags, best threshold)",
    "max_box_acc_v2_true_tags_best_threshold": "MaxBoxAccV2 (true tags, best threshold)",
    "pxap_true_tags": "PxAP (true tags)",
}
_MOST_ROWS = 30


def summarise(metrics: Metrics) -> str:
    """The scores, a row for each class, the warnings, and what to do next."""
    protocol = metrics["protocol"]
    lines = [f"The {protocol['split']} split has no images, so there is no score."]
    if protocol["photos"]:
        counts = f"{protocol['photos']:,} images, {protocol['photos_with_masks']:,} with masks"
        lines = [f"Scores on {protocol['split']} ({counts}{', true tags' * protocol['true_tags']}):"]
        lines += _aligned([[title, f"{score:.2f}", note] for title, score, note in headlines(metrics)])
        lines += _class_lines(metrics)
    if metrics["stages"] and metrics["foreground_miou"] is not None:
        rows = [[stage["name"], f"{stage['foreground_miou']:.2f}"] for stage in metrics["stages"]]
        lines += _aligned([["After", "Foreground mIoU"], *rows])
    if metrics["baseline"]:
        lines.append(f"  {comparison(metrics['baseline'])}")
    lines += [f"  Warning: {warning}" for warning in (*metrics["warnings"], *tag_warnings(metrics))]
    lines += [f"  {some_of(names)}: {verdict}. {cure}" for names, verdict, cure in next_steps(metrics)]
    return "\n".join(map(printable, lines))


def headlines(metrics: Metrics) -> list[tuple[str, float, str]]:
    """Each single-number score that there is: its title, its value and a remark."""
    fair = (metrics["calibration"] or {}).get("foreground_miou_cross_validated")
    differs = fair is not None and abs(fair - metrics["foreground_miou"]) >= 0.005
    notes = {"foreground_miou": f"{fair:.2f} with present cross-validated"} if differs else {}
    return [
        (title, metrics[key], notes.get(key, "")) for key, title in TITLES.items() if metrics[key] is not None
    ]


def class_cells(metrics: Metrics, name: str) -> dict[str, str]:
    """One class's results as text, by column. A cell with nothing to say is empty."""
    iou, images, area_error = (metrics[key][name] for key in ("iou", "iou_images", "area_error"))
    cells = {
        "Verdict": metrics["trust"][name]["verdict"] if metrics["trust"] else "",
        "IoU": f"{iou:.1f}" if images else "",
        "90% interval": span(metrics["iou_interval"][name]) if images else "",
        "Masks": f"{images:,}" if metrics["protocol"]["photos_with_masks"] else "",
        "Area error": "" if area_error is None else f"{area_error:+,.0f}%",
    }
    if metrics["baseline"]:
        change, interval = (
            metrics["baseline"][key].get(name) for key in ("iou_difference", "iou_difference_interval")
        )
        cells["Against baseline"] = "" if change is None else f"{change:+.1f} ({span(interval, '+')})"
    if metrics["decisions"]:
        decision = metrics["decisions"][name]
        cells["Misses"] = f"{decision['misses']:,} of {decision['images_with_tag']:,}"
        cells["False alarms"] = f"{decision['false_alarms']:,} of {decision['images_without_tag']:,}"
    return cells


def weakest_first(metrics: Metrics) -> list[str]:
    """The classes by rising IoU, and then those that no mask shows, in their own order."""
    images = metrics["iou_images"]
    return sorted(images, key=lambda name: (0, metrics["iou"][name]) if images[name] else (1, 0))


def comparison(baseline: Metrics) -> str:
    change, interval = baseline["foreground_miou_difference"], baseline["foreground_miou_difference_interval"]
    if change is None:
        tags = "" if baseline["tag_map"] is None else f" Its tag mAP is {baseline['tag_map']:.2f}."
        return f"Against {baseline['ckpt']}: not measured, as no true mask shows a class.{tags}"
    outcome = "better" if interval[0] > 0 else "worse" if interval[1] < 0 else "not clearly better or worse"
    return (
        f"Against {baseline['ckpt']}, which scores {baseline['foreground_miou']:.2f}: {outcome}. "
        f"Foreground mIoU differs by {change:+.2f} (90% interval: {span(interval, '+', digits=1)})."
    )


def tag_warnings(metrics: Metrics) -> list[str]:
    verdicts = metrics["trust"] or {}
    found = [f"{name}: {reason}." for name, entry in verdicts.items() for reason in entry["reasons"]]
    return found[:_MOST_ROWS] + [f"metrics.json has {len(found) - _MOST_ROWS:,} more."] * (
        len(found) > _MOST_ROWS
    )


def next_steps(metrics: Metrics) -> list[tuple[list[str], str, str]]:
    """Each cure once: the classes that it is for, their trouble, and the cure. The gravest comes first."""
    steps: dict[tuple[str, str], list[str]] = {}
    for verdict in ("doubtful", "uncertain", NOT_MEASURED):
        for name, entry in (metrics["trust"] or {}).items():
            if entry["verdict"] == verdict:
                steps.setdefault((verdict, entry["cures"][0]), []).append(name)
    return [(names, verdict, cure) for (verdict, cure), names in steps.items()]


def span(interval: Sequence[float] | None, sign: str = "", digits: int = 0) -> str:
    return " to ".join(f"{end:{sign}.{digits}f}" for end in interval or ())


def _class_lines(metrics: Metrics) -> list[str]:
    names = weakest_first(metrics)
    rows = [{"Class": name, **class_cells(metrics, name)} for name in names[:_MOST_ROWS]]
    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    if len(columns) == 1:
        return []
    lines = _aligned([columns, *([row[column] for column in columns] for row in rows)])
    return [
        "",
        *lines,
        *[f"  The report has {len(names) - _MOST_ROWS} more classes."] * (len(names) > _MOST_ROWS),
        "",
    ]


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [("  " + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows]
