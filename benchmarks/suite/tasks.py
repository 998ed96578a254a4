"""Carry out one task, and keep its result and its log."""

import contextlib
import gc
import json
import shutil
import tempfile
import time
import traceback
from pathlib import Path
from typing import Any

import torch

from benchmarks.suite.rows import Experiment, run_row
from benchmarks.suite.settings import GLAS, SuiteSettings, Task
from benchmarks.suite.tables import RESULT, Result
from wsseg.files import write_atomically

_OF_A_RUN = ("metrics.json", "per_image.csv", "metrics.csv", "config.yaml")
_FIGURES = (
    "miou", "tag_map", "iou", "median_regions", "warnings", "steps", "train_seconds", "peak_gpu_memory_mib",
    "labelled", "flips", "flips_found", "threshold", "losses", "stages",
)  # fmt: skip
_LOG_TAIL = 1500


def run_task(settings: SuiteSettings, task: Task) -> Result:
    """If the task fails, its result has only `error`, the end of its log, and an earlier result stays."""
    folder, start = Path(settings.out, task.key), time.monotonic()
    folder.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(folder / "work", ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix="wsseg-suite-") as scratch:
        experiment = Experiment(settings, task, folder / "work" if settings.keep_runs else Path(scratch))
        metrics = _logged(experiment, folder / "log.txt")
        if metrics is None:
            return {"error": (folder / "log.txt").read_text(encoding="utf-8")[-_LOG_TAIL:]}
        if (experiment.run / "metrics.json").exists():
            for name in _OF_A_RUN:
                shutil.copyfile(experiment.run / name, folder / name)
    result = {
        **task._asdict(),
        "recipe": settings.recipe_of(task),
        "foreground_miou": _published(metrics, task),
        "plain_foreground_miou": metrics["foreground_miou"],
        **{key: metrics[key] for key in _FIGURES if metrics.get(key) is not None},
        "seconds": round(time.monotonic() - start, 1),
        "device": torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU",
        "jobs": settings.jobs,
    }
    write_atomically(folder / RESULT, json.dumps(result, indent=1).encode())
    return result


def _logged(experiment: Experiment, log: Path) -> dict[str, Any] | None:
    with (
        log.open("w", encoding="utf-8") as file,
        contextlib.redirect_stdout(file),
        contextlib.redirect_stderr(file),
    ):
        try:
            return run_row(experiment)
        except SystemExit as stop:
            if stop.code != 1:  # a signal; with 1, the command has said what is wrong
                raise
        except Exception:
            traceback.print_exc()
        finally:
            gc.collect()
            torch.cuda.empty_cache()
    return None


def _published(metrics: dict[str, Any], task: Task) -> float | None:
    """Val's tags fit the rule for `present`, and no image's own tag may reach the mask that is scored.

    Under GlaS's protocol, no test tag may be used at all.
    """
    key = "foreground_miou_without_rule" if task.set in GLAS else "foreground_miou_cross_validated"
    return metrics["calibration"][key] if metrics.get("calibration") else metrics["foreground_miou"]
