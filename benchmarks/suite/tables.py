"""The manual's tables, from the entries of results.json."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

from benchmarks.suite.settings import ROWS, VOC, Task

Entry = Mapping[str, Any]


def write_tables(results: Mapping[str, Entry]) -> str:
    entries = sorted(results.values(), key=lambda entry: list(ROWS).index(_task(entry).base))
    machines = sorted({f"{entry['device']}, {entry['jobs']} at once" for entry in entries})
    tables = {
        "Foreground mIoU on val": _by_set(entries, lambda entry: entry.get("foreground_miou"), mean=True),
        "mIoU with the background": _by_set(
            entries, lambda entry: entry["set"] == VOC and entry.get("miou") or None
        ),
        "The worst class's IoU": _by_set(
            entries, lambda entry: min(_class_ious(entry).values(), default=None)
        ),
        "Median regions in a mask": _by_set(entries, _regions("predicted"), truth=_regions("true")),
        "Percent of the flipped tags in the first tenth of doubtful_tags.csv": _by_set(
            entries, lambda entry: entry.get("flips_found")
        ),
        f"Seconds ({'; '.join(machines)})": _by_set(entries, lambda entry: entry["seconds"]),
    }
    return "\n".join(f"### {title}\n\n{_markdown(lines)}\n" for title, lines in tables.items() if lines[1:])


def _task(entry: Entry) -> Task:
    return Task(entry["row"], entry["set"], entry["seed"])


def _title(entry: Entry) -> str:
    task = _task(entry)
    return ROWS[task.base] + (f", `{task.variant}`" if task.variant else "")


def _class_ious(entry: Entry) -> dict[str, float]:
    return {name: iou for name, iou in list((entry.get("iou") or {}).items())[1:] if iou is not None}


def _regions(kind: str) -> Callable[[Entry], float | None]:
    return lambda entry: (entry.get("median_regions") or {}).get(kind)


def _by_set(
    entries: Sequence[Entry],
    value: Callable[[Entry], float | None],
    mean: bool = False,
    truth: Callable[[Entry], float | None] | None = None,
) -> list[list[str]]:
    """A line for each row, with each set's mean over the seeds. A row's mean needs every set but VOC."""
    cells: dict[str, dict[str, list[float]]] = {}
    for entry in entries:
        if truth and (true_value := truth(entry)) is not None:
            cells.setdefault("The true masks", {})[entry["set"]] = [true_value]
        if (found := value(entry)) is not None:
            cells.setdefault(_title(entry), {}).setdefault(entry["set"], []).append(found)
    sets = sorted({name for row in cells.values() for name in row}, key=lambda name: (name == VOC, name))
    averaged = [name for name in sets if name != VOC]
    lines = [["Trained on", *(f"`{name}`" for name in sets), *["Mean"] * mean, "Seeds"]]
    for title, row in cells.items():
        line = [title, *(f"{fmean(row[name]):.1f}" if name in row else "–" for name in sets)]
        if mean:
            whole = averaged and all(name in row for name in averaged)
            line.append(f"**{fmean(fmean(row[name]) for name in averaged):.1f}**" if whole else "–")
        lines.append([*line, " to ".join(map(str, sorted({len(values) for values in row.values()})))])
    return lines


def _markdown(lines: list[list[str]]) -> str:
    rows = ["| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines]
    return "\n".join([rows[0], "|---" * len(lines[0]) + "|", *rows[1:]])
