"""The manual's tables, from the tasks' results."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from benchmarks.suite.settings import GLAS, ROWS, VOC, Task

RESULT = "result.json"

Result = dict[str, Any]
_Figures = dict[str, dict[int, float]]  # of one row, by set and seed

_APART = (*GLAS, VOC)  # These have protocols of their own, and stay out of the mean.


def write_tables(results: Sequence[Result]) -> str:
    results = sorted(results, key=lambda result: (list(ROWS).index(_task(result).base), result["row"]))
    machines = sorted({f"{result['device']}, {result['jobs']} at once" for result in results})
    figures: dict[str, Callable[[Result], float | None]] = {
        "Foreground mIoU on val": lambda result: result["foreground_miou"],
        "The same with the rule for `present` fitted on all of val's tags": _plain_of_ours,
        "mIoU with the background": lambda result: result.get("miou") if result["set"] == VOC else None,
        "The worst class's IoU": _worst_iou,
        "Percent of the wrong tags in the first tenth of doubtful_tags.csv": lambda one: one.get(
            "flips_found"
        ),
        f"Seconds ({'; '.join(machines)})": lambda result: result["seconds"],
    }
    trained = [result for result in results if "stages" not in result]
    tables = {title: _by_row(trained, figure) for title, figure in figures.items()}
    tables["The pseudo-labels' foreground mIoU, on the training images"] = _by_stage(results)
    return "\n".join(f"### {title}\n\n{_markdown(rows)}\n" for title, rows in tables.items() if rows)


def _task(result: Result) -> Task:
    return Task(result["row"], result["set"], result["seed"])


def _plain_of_ours(result: Result) -> float | None:
    return None if ROWS[_task(result).base].peer else result["plain_foreground_miou"]


def _worst_iou(result: Result) -> float | None:
    _background, *ious = result.get("iou", {"": None}).values()
    return min((iou for iou in ious if iou is not None), default=None)


def _by_row(results: Sequence[Result], figure: Callable[[Result], float | None]) -> dict[str, _Figures]:
    rows: dict[str, _Figures] = {}
    for result in results:
        _enter(rows, result, figure(result))
    return rows


def _by_stage(results: Sequence[Result]) -> dict[str, _Figures]:
    rows: dict[str, _Figures] = {}
    for result in results:
        for number, stage in enumerate(result.get("stages", ()), 1):
            _enter(rows, result, stage["foreground_miou"], f": {number}. {stage['name']}")
    return rows


def _enter(rows: dict[str, _Figures], result: Result, value: float | None, suffix: str = "") -> None:
    task = _task(result)
    title = ROWS[task.base].title + (f", `{task.variant}`" if task.variant else "") + suffix
    if value is not None:
        rows.setdefault(title, {}).setdefault(task.set, {})[task.seed] = value


def _markdown(rows: dict[str, _Figures]) -> str:
    """Each set's mean over its seeds, and the mean of those where the row has every set."""
    names = {name for row in rows.values() for name in row}
    averaged, apart = sorted(names.difference(_APART)), sorted(names.intersection(_APART))
    lines = [
        ["Trained on", *(f"`{name}`" for name in averaged), "Mean", *(f"`{name}`" for name in apart), "Seeds"]
    ]
    for title, row in rows.items():
        means = {name: fmean(by_seed.values()) for name, by_seed in row.items()}
        cells = {name: f"{means[name]:.1f}" if name in means else "–" for name in names}
        is_whole = averaged and means.keys() >= set(averaged)
        mean = f"**{fmean(means[name] for name in averaged):.1f}**" if is_whole else "–"
        counts = [len(by_seed) for by_seed in row.values()]
        seeds = " to ".join(map(str, sorted({min(counts), max(counts)})))
        lines.append(
            [title, *(cells[name] for name in averaged), mean, *(cells[name] for name in apart), seeds]
        )
    header, *body = ("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)
    return "\n".join([header, "|---" * len(lines[0]) + "|", *body])
