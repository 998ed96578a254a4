"""Train and score wsseg and its peers on a folder of tagged sets. Writes results.json and tables.md.

examples:
  python -m benchmarks.suite root=sets no_background=[aerial,scenes] jobs=4
  python -m benchmarks.suite root=sets rows=[tags,flipped] voc=VOCdevkit sets=[tiles,voc]
  python -m benchmarks.suite root=sets rows=[plain,masks+plain] variants.plain="inference.refine=false"
  python -m benchmarks.suite root=sets rows=[random,suggested] seeds=[0,1,2]
  python -m benchmarks.suite root=sets rows=[]      # only write the tables again
"""

from __future__ import annotations

import inspect
import json
import multiprocessing
import os
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from pathlib import Path
from typing import Any, cast

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from benchmarks.suite.settings import ROWS, Settings, Task, choose_tasks


def main(argv: Sequence[str]) -> None:
    if not argv or {"-h", "--help"} & set(argv):
        keys = inspect.getsource(Settings).split("\n\n")[0].split("\n", 2)[2]
        print(__doc__, "keys:", keys, "", f"rows: {', '.join(ROWS)}", sep="\n")
        return
    try:
        settings = cast(
            Settings, OmegaConf.to_object(OmegaConf.merge(Settings, OmegaConf.from_dotlist(list(argv))))
        )
        failed = _run(settings, choose_tasks(settings))
    except (OmegaConfBaseException, ValueError, OSError) as error:
        sys.exit(f"Error: {error}")
    if failed:
        sys.exit(f"Error: these tasks failed: {', '.join(failed)}")


def _run(settings: Settings, chosen: list[Task]) -> list[str]:
    """Run what results.json lacks, and save after each task. Returns the keys of those that failed."""
    path, start = Path(settings.out, "results.json"), time.monotonic()
    results = json.loads(path.read_bytes()) if path.exists() else {}
    tasks = [
        task
        for task in chosen
        if settings.redo or results.get(task.key, {}).get("recipe") != settings.recipe_of(task)
    ]
    for adviser in dict.fromkeys(filter(None, (task.adviser(settings) for task in tasks))):
        current = results.get(adviser.key, {}).get("recipe") == settings.recipe_of(adviser)
        if adviser not in tasks and not (
            current and (settings.folder_of(adviser) / "run/metrics.json").exists()
        ):
            tasks.insert(0, adviser)
    print(f"{len(tasks)} tasks to run, {len(results)} results kept.", flush=True)

    failed = []
    for task, result in _carry_out(settings, tasks):
        if "error" in result:
            failed.append(task.key)
            outcome = f"failed:\n{result['error']}"
        else:
            results[task.key] = {**task._asdict(), "recipe": settings.recipe_of(task), **result}
            _write(path, json.dumps(results, indent=1))
            score = result.get("flips_found", result.get("foreground_miou"))
            outcome = f"{'no score' if score is None else f'{score:.1f}'} in {result['seconds']:.0f} s"
        print(f"[{time.monotonic() - start:4.0f} s] {task.key}: {outcome}", flush=True)

    from benchmarks.suite.tables import write_tables

    tables = write_tables(results)
    _write(path.with_name("tables.md"), tables)
    print(f"\n{tables}\nWrote {path} and tables.md beside it.", flush=True)
    return failed


def _write(path: Path, text: str) -> None:
    from wsseg.files import write_atomically

    write_atomically(path, text.encode())


def _run_task(settings: Settings, task: Task) -> dict[str, Any]:
    from benchmarks.suite.rows import run_task  # only the process that works waits for the imports

    return run_task(settings, task)


def _carry_out(settings: Settings, tasks: list[Task]) -> Iterator[tuple[Task, dict[str, Any]]]:
    """Each task's result as it comes. A task waits for its adviser, and none starts after `seconds`."""
    end = time.monotonic() + (settings.seconds or float("inf"))
    waiting, running = list(tasks), dict[Future[dict[str, Any]], Task]()

    def take() -> Task | None:
        unfinished = {*waiting, *running.values()}
        task = next((task for task in waiting if task.adviser(settings) not in unfinished), None)
        if task is None or time.monotonic() > end:
            return None
        waiting.remove(task)
        return task

    if settings.jobs <= 1:
        while task := take():
            yield task, _run_task(settings, task)
    else:
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // settings.jobs)))
        with ProcessPoolExecutor(settings.jobs, multiprocessing.get_context("spawn")) as pool:
            while True:
                while len(running) < settings.jobs and (task := take()):
                    running[pool.submit(_run_task, settings, task)] = task
                if not running:
                    break
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    yield running.pop(future), future.result()
    if waiting:
        print(f"Out of time, with {len(waiting)} tasks left. The same command goes on with them.", flush=True)
