"""The benchmark command: choose, run, print a table and write JSON."""

import importlib
import json
import multiprocessing
import os
import pkgutil
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks.table import Row, format_table
from wsseg.cli.runner import Job, run_command

if TYPE_CHECKING:  # --help should not wait for torch.
    from benchmarks.harness import Bench

NAMES = sorted(
    {module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])}
    - {"command", "harness", "table"}
)
ABOUT = f"""
    Time wsseg beside eager PyTorch, torch.compile and the memory floor, after checking that they agree.
    The benchmarks are {", ".join(NAMES)}.

    examples:
      python scripts/benchmark.py warm=true && python scripts/benchmark.py
      python scripts/benchmark.py "benchmarks=[kl,margin]" compile=false out=outputs/losses
      python scripts/benchmark.py benchmarks=defaults sets=photos against=../older-wsseg
"""


def main(argv: Sequence[str] | None = None) -> None:
    run_command("benchmark", _run, argv, about=ABOUT)


def _run(job: Job) -> None:
    config = job.config
    chosen = config["benchmarks"] or NAMES
    names = chosen if isinstance(chosen, list) else [chosen]
    for name in names:
        if name not in NAMES:
            raise ValueError(f"There is no benchmark {name!r}. Choose from {', '.join(NAMES)}.")
    if config["repeats"] < 1:
        raise ValueError(f"repeats must be 1 or more, got {config['repeats']}.")

    from benchmarks.harness import Bench

    bench = Bench.from_config(config)
    if bench.warm:
        _warm(names, bench)
    else:
        _measure(names, bench, job.claim_out("benchmark.json") / "benchmark.json")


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


def _measure(names: list[str], bench: "Bench", path: Path) -> None:
    """A run that is cut short still leaves what it measured, in the table and in the file."""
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
            print(f"Wrote {path}")
    if failures:
        raise ValueError(" ".join(failures))
