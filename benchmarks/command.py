"""The benchmark command: choose, run, print a table and write JSON."""

import importlib
import json
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks.settings import NAMES, BenchmarkSettings
from benchmarks.table import Row, format_table
from wsseg.cli.command import Command, Job

if TYPE_CHECKING:  # --help should not wait for torch.
    from benchmarks.harness import Bench

ABOUT = f"""
    Time wsseg beside eager PyTorch, torch.compile and the memory floor, after checking that they agree.
    The benchmarks are {", ".join(NAMES)}.

    examples:
      python scripts/benchmark.py warm=true && python scripts/benchmark.py
      python scripts/benchmark.py "benchmarks=[kl,margin]" compile=false out=outputs/losses
      python scripts/benchmark.py benchmarks=defaults sets=photos against=../older-wsseg
"""


def _run(job: Job[BenchmarkSettings]) -> None:
    from benchmarks.harness import Bench

    names, bench = list(job.settings.benchmarks or NAMES), Bench.from_settings(job.settings)
    if bench.warm:
        _warm(names, bench)
        return
    with job.output(["benchmark.json"]) as out:
        failures = _measure(names, bench, out.work / "benchmark.json")
    if (path := out.path / "benchmark.json").exists():
        print(f"Wrote {path}")
    if failures:
        raise ValueError(" ".join(failures))


def _rows(name: str, bench: "Bench") -> Iterator[Row]:
    from wsseg.ops import use_backend

    with use_backend("cuda" if bench.on_gpu else "reference"):
        yield from importlib.import_module(f"benchmarks.{name}").run(bench)


def _warm(names: list[str], bench: "Bench") -> None:
    """Compiling is mostly Python, so each benchmark gets a process."""
    workers = max(1, min(len(names), (os.cpu_count() or 1) // 2))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        for future in [pool.submit(_warm_one, name, bench) for name in names]:
            future.result()


def _warm_one(name: str, bench: "Bench") -> None:
    start = time.monotonic()
    list(_rows(name, bench))
    print(f"{name}: compiled in {time.monotonic() - start:.0f} s", file=sys.stderr, flush=True)


def _measure(names: list[str], bench: "Bench", path: Path) -> list[str]:
    """-> what failed. A run that is cut short still prints the table of what it measured."""
    from benchmarks.harness import Disagreement

    machine, start = bench.describe(), time.monotonic()
    rows: list[Row] = []
    failures = []
    try:
        for name in names:
            try:
                for row in _rows(name, bench):
                    print(f"[{time.monotonic() - start:3.0f} s] {row.name}", file=sys.stderr, flush=True)
                    rows.append(row)
                    report = {"machine": machine, "rows": [asdict(each) for each in rows]}
                    path.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
            except Disagreement as error:
                failures.append(str(error))
            except Exception as error:
                traceback.print_exc()
                failures.append(f"The benchmark {name} failed with {type(error).__name__}.")
    finally:
        if rows:
            print(", ".join(f"{key}: {value}" for key, value in machine.items()))
            print(format_table(rows))
    return failures


main = Command("benchmark", BenchmarkSettings, _run, ABOUT)
