"""Progress of long work: a bar on a terminal, and a line every few seconds in a log.

One thread shows the innermost task, so counting costs nothing, and a long step is not silent. Nothing is
shown outside `showing_progress`, which the commands enter: calls from Python are quiet.
"""

import contextlib
import os
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Self, TextIO, TypeVar

SECONDS_BETWEEN_LINES = float(os.environ.get("WSSEG_PROGRESS_SECONDS") or 5)
SECONDS_BETWEEN_BARS = 0.2

Item = TypeVar("Item")


class Progress:
    """A task, shown while its `with` block runs.

    Args:
        label: what is being done.
        total: how many things there are to do. Without it, only the time is shown.
        unit: those things, in the plural.
        done: how many were done before this task began.

    Example:
        >>> with Progress("Predicting", len(paths)) as task:
        ...     for batch in batches:
        ...         task.advance(len(batch))
    """

    def __init__(
        self,
        label: str,
        total: int | None = None,
        unit: str = "images",
        done: int = 0,
    ) -> None:
        self.label, self.total, self.unit, self.done = label, total, unit, done
        self.detail = ""  # ends the line
        self.restart_clock(lambda: self.done / total if total else 0.0)

    def __enter__(self) -> Self:
        _screen.tasks.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        with _screen.lock:
            _screen.tasks.remove(self)
            _screen.draw("")

    def advance(self, count: int = 1) -> None:
        self.done += count

    def restart_clock(self, share: Callable[[], float]) -> None:
        """Estimate the time left from here on, by a function that gives the share of the work done."""
        with _screen.lock:
            self._began_at, self._share, self._first_share = time.monotonic(), share, share()

    def line(self, bar_width: int = 0) -> str:
        seconds, share = time.monotonic() - self._began_at, self._share()
        gained = share - self._first_share
        count = f"{self.done:,}/{self.total:,} {self.unit}" if self.total else ""
        clock = (
            f"{_clock(seconds * (1 - share) / gained)} left" if gained > 0 else f"{_clock(seconds)} so far"
        )
        bar = f"[{'#' * round(share * bar_width):<{bar_width}}] " if bar_width else ""
        return f"{self.label}: {bar}{', '.join(filter(None, [count, clock, self.detail]))}"


def progress(
    items: Iterable[Item], label: str, total: int | None = None, unit: str = "images"
) -> Iterator[Item]:
    """`items`, as a task that counts them."""
    with Progress(label, len(items) if isinstance(items, Sized) else total, unit) as task:
        for item in items:
            yield item
            task.advance()


def say(text: str, file: TextIO | None = None) -> None:
    """As `print`, but at once, and without running into a bar."""
    with _screen.lock:
        _screen.draw("")
        print(text, file=file, flush=True)
        _screen.spoke_at = time.monotonic()


@contextlib.contextmanager
def showing_progress(shown: bool = True) -> Iterator[None]:
    """Show tasks on stderr within the block or, given False, show none."""
    over = threading.Event()

    def tick() -> None:
        with contextlib.suppress(OSError):  # The terminal may be gone.
            while not over.wait(SECONDS_BETWEEN_BARS):
                _screen.show()

    earlier, _screen.shown = _screen.shown, shown
    if shown and not earlier:
        threading.Thread(target=tick, daemon=True).start()
    try:
        yield
    finally:
        _screen.shown = earlier
        over.set()


class _Screen:
    def __init__(self) -> None:
        self.tasks: list[Progress] = []
        self.reset()

    def reset(self) -> None:
        self.shown, self.spoke_at = False, time.monotonic()
        self.lock = threading.RLock()
        self._drawn = ""

    def show(self) -> None:
        with self.lock:
            if not (self.shown and self.tasks):
                return
            if (task := self.tasks[-1]).total and sys.stderr.isatty():
                self.draw(task.line(bar_width=20)[: shutil.get_terminal_size().columns - 1])
                self.spoke_at = time.monotonic()
            elif time.monotonic() - self.spoke_at >= SECONDS_BETWEEN_LINES:
                say(task.line(), sys.stderr)

    def draw(self, bar: str) -> None:
        """Write `bar` over the previous one."""
        if bar != self._drawn:
            print(f"\r{bar:<{len(self._drawn)}}", end="\r", file=sys.stderr, flush=True)
            self._drawn = bar


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"


_screen = _Screen()
if hasattr(os, "register_at_fork"):  # A child has no thread to show tasks, or to let go of the lock.
    os.register_at_fork(after_in_child=_screen.reset)
