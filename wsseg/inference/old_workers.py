"""Reading and writing files beside the thread that feeds the network."""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Protocol, TypeVar

import torch

_MAX_THREADS = 8  # more only queue for the interpreter's lock
_MAX_PENDING_PIXELS = 2**26

Result = TypeVar("Result", covariant=True)


class Pending(Protocol[Result]):
    def done(self) -> bool: ...
    def result(self) -> Result: ...


@contextlib.contextmanager
def pool() -> Iterator[Executor]:
    threads = ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1))
    try:
        yield threads
    finally:
        threads.shutdown(cancel_futures=True)


def in_order(
    tasks: Iterable[tuple[Pending[Result], int]], ahead: int, early: bool = True
) -> Iterator[Result]:
    """The results of tasks that are started lazily, and come with the number of pixels that they hold.

    With `early`, all that are done come before another starts. Workers that are ahead then run dry.
    """
    pending: deque[tuple[Pending[Result], int]] = deque()
    held = 0
    for task in tasks:
        pending.append(task)
        held += task[1]
        while (
            len(pending) > ahead or held > _MAX_PENDING_PIXELS or (early and pending and pending[0][0].done())
        ):
            held -= pending[0][1]
            yield pending.popleft()[0].result()
    while pending:
        yield pending.popleft()[0].result()


def serve_parent() -> None:
    """In a forked process: leave signals to the parent, and end when it does, even if it is killed."""
    parent = multiprocessing.parent_process()

    def wait_and_exit() -> None:
        assert parent is not None
        parent.join()
        os._exit(1)

    gc.freeze()  # collecting the parent's garbage could free a CUDA tensor
    torch.set_num_threads(1)  # the parent's OpenMP threads did not survive the fork
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=wait_and_exit, daemon=True).start()
