"""Train and score wsseg and its peers on a folder of tagged sets, and write the tables."""

import json
import math
import multiprocessing
import os
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

from benchmarks.suite.keys import run_command
from benchmarks.suite.settings import ROWS, SuiteSettings, Task, choose_tasks
from benchmarks.suite.tables import RESULT, Result, write_tables
from benchmarks.suite.variants import VARIANTS
from wsseg.files import write_atomically
from wsseg.workers import available_cores

ABOUT = f"""
{__doc__}

examples:
  python -m benchmarks.suite root=sets jobs=4
  python -m benchmarks.suite root=sets rows=[tags,masks,masks+no_switch] seeds=[0,1,2]
  python -m benchmarks.suite root=sets rows=[plain,masks+plain] variants.plain="inference.refine=false"
  python -m benchmarks.suite root=sets rows=[]      # only write the tables again

rows: {", ".join(ROWS)}
variants: {", ".join(VARIANTS)}
"""


def main(argv: Sequence[str]) -> None:
    run_command(SuiteSettings, _run, ABOUT, argv)


def _run(settings: SuiteSettings) -> None:
    out, start, failed = Path(settings.out), time.time(), []
    chosen, kept = choose_tasks(settings), {} if settings.redo else _read_results(out)
    tasks = [task for task in chosen if kept.get(task.key, {}).get("recipe") != settings.recipe_of(task)]
    print(f"{len(tasks)} tasks to run, {len(chosen) - len(tasks)} done before.", flush=True)

    for task, result in _carry_out(settings, tasks, start + (settings.seconds or math.inf)):
        if result is None:
            outcome = "out of time; the same command goes on with it"
        elif "error" in result:
            failed.append(task.key)
            outcome = f"failed:\n{result['error']}"
        else:
            score = result["foreground_miou"]
            outcome = f"{'no score' if score is None else f'{score:.1f}'} in {result['seconds']:.0f} s"
        print(f"[{time.time() - start:4.0f} s] {task.key}: {outcome}", flush=True)

    tables = write_tables(list(_read_results(out).values()))
    write_atomically(out / "tables.md", tables.encode())
    print(f"\n{tables}\nWrote {out / 'tables.md'}.", flush=True)
    if failed:
        sys.exit(f"Error: these tasks failed: {', '.join(failed)}")


def _read_results(out: Path) -> dict[str, Result]:
    paths = sorted(out.glob(f"*/*/*/{RESULT}"))
    return {path.parent.relative_to(out).as_posix(): json.loads(path.read_bytes()) for path in paths}


def _carry_out(
    settings: SuiteSettings, tasks: list[Task], end: float
) -> Iterator[tuple[Task, Result | None]]:
    """Each task's result as it comes."""
    if settings.jobs == 1:
        yield from ((task, _run_before(end, settings, task)) for task in tasks)
        return
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, available_cores() // settings.jobs)))
    pool = ProcessPoolExecutor(settings.jobs, multiprocessing.get_context("spawn"))
    try:
        futures = {pool.submit(_run_before, end, settings, task): task for task in tasks}
        yield from ((futures[future], future.result()) for future in as_completed(futures))
    finally:
        pool.shutdown(cancel_futures=True)


def _run_before(end: float, settings: SuiteSettings, task: Task) -> Result | None:
    if time.time() > end:
        return None
    from benchmarks.suite.tasks import run_task  # Only a process that works waits for torch.

    return run_task(settings, task)
