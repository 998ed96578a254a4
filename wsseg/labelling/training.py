"""Rounds: `wsseg-train` in a process of its own, on a copy of the labels."""

import itertools
import os
import re
import subprocess
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from wsseg.labelling.runs import ROUNDS
from wsseg.labelling.store import LabelFolder

TrainCommand = Callable[[Path, Path], Sequence[str]]  # of the labels to read, and the folder to write

_NICENESS = 5  # The page comes first.
_VARIABLES = {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8", "WSSEG_PROGRESS_SECONDS": "1"}
_SECONDS_TO_STOP = 20
_LOG_BYTES, _LOG_LINES = 16_384, 40
_COUNT = re.compile(r": (\d+)/([1-9]\d*) ")  # as in "Training: 120/800 steps, 0:12 left"
_PROGRESS = re.compile(r"\d:\d\d (left|so far)")


class Trainer:
    """Round N reads `rounds/N.labels`, writes the run folder `rounds/N`, and prints to `rounds/N.log`."""

    def __init__(self, folder: LabelFolder, command: TrainCommand) -> None:
        self._folder, self._command = folder, command
        self._rounds = folder.path.resolve() / ROUNDS
        self._process: subprocess.Popen[bytes] | None = None
        self._number, self._cancelled = 0, False
        self._lock = threading.Lock()

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def start(self, masks: int) -> None:
        """`masks` is how many finished masks there are to train on."""
        with self._lock:
            if self.is_running:
                raise ValueError(f"Round {self._number} is still training.")
            taken = {path.name.partition(".")[0] for path in self._rounds.glob("*")}
            number = next(n for n in itertools.count(len(taken) + 1) if str(n) not in taken)
            labels, out = self._rounds / f"{number}.labels", self._rounds / str(number)
            command = self._command(labels, out)
            self._folder.snapshot(labels)
            self._folder.add_run(out, masks)
            # A file, not a pipe: if the server is killed, the round goes on and counts at the next start.
            with (self._rounds / f"{number}.log").open("wb") as log:
                process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env=os.environ | _VARIABLES,
                )
            self._process, self._number, self._cancelled = process, number, False
        with suppress(OSError, AttributeError):  # Windows has no such call.
            os.setpriority(os.PRIO_PROCESS, process.pid, _NICENESS)

    def cancel(self) -> None:
        """Returns once the process has ended. It saves its checkpoint first, so `resume=` can go on."""
        if (process := self._process) and self.is_running:
            self._cancelled = True
            process.terminate()
            try:
                process.wait(_SECONDS_TO_STOP)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()

    def describe(self) -> dict[str, Any] | None:
        """The latest round since the server started: its state, and what it last said."""
        if self._process is None:
            return None
        code, path = self._process.poll(), self._rounds / f"{self._number}.log"
        lines = _last_lines(path)
        if code is None:
            line = lines[-1] if lines else "Starting"
            count = _COUNT.search(line.replace(",", ""))
            share = int(count[1]) / int(count[2]) if count else None
            state = "cancelling" if self._cancelled else "running"
            return {"number": self._number, "state": state, "line": line, "share": share}
        if code == 0 or self._cancelled:
            return {"number": self._number, "state": "cancelled" if code else "finished"}
        lines = [line for line in lines if not _PROGRESS.search(line)][-_LOG_LINES:]
        return {
            "number": self._number,
            "state": "failed",
            "cause": _cause(code, lines),
            "log": "\n".join(lines),
            "path": str(path),
        }


def _last_lines(path: Path) -> list[str]:
    with suppress(OSError), path.open("rb") as log:
        log.seek(max(0, path.stat().st_size - _LOG_BYTES))
        return [line for line in log.read().decode(errors="replace").splitlines() if line.strip()]
    return []


def _cause(code: int, lines: Sequence[str]) -> str:
    if code < 0:
        return f"The system ended it with signal {-code}, as it does when memory runs out."
    starts = [number for number, line in enumerate(lines) if re.match(r"[\w.]*Error: ", line)]
    return "\n".join(lines[starts[-1] if starts else -1 :]) or f"It ended with status {code}."
