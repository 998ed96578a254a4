"""Reading and writing files beside the thread that feeds the network."""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from typing import TypeVar

import torch

_MAX_WORKERS = 8  # more threads only queue for the interpreter's lock
_MAX_PENDING_PIXELS = 2**26

Result = TypeVar("Result")


@contextlib.contextmanager
def pool(fork: bool = False) -> Iterator[Executor]:
    """Threads, or forked processes, which must come before any thread and cannot take CUDA tensors."""
    count = min(_MAX_WORKERS, os.cpu_count() or 1)
    workers: Executor
    if fork:  # a fresh process would spend seconds importing torch
        workers = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), serve_parent)
        workers.submit(os.getpid)  # the first task starts them all
    else:
        workers = ThreadPoolExecutor(count)
    try:
        yield workers
    finally:
        workers.shutdown(cancel_futures=True)


def in_order(tasks: Iterable[tuple[Future[Result], int]], ahead: int) -> Iterator[Result]:
    """The results of tasks that are started lazily, and come with the number of pixels that they hold."""
    pending: deque[tuple[Future[Result], int]] = deque()
    held = 0
    for task in tasks:
        pending.append(task)
        held += task[1]
        while pending and (len(pending) > ahead or held > _MAX_PENDING_PIXELS or pending[0][0].done()):
            held -= pending[0][1]
            yield pending.popleft()[0].result()
    while pending:
        yield pending.popleft()[0].result()


def serve_parent() -> None:
    """In a forked process: leave signals to the parent, and end when it does, even if it is killed."""

    def wait_and_exit(wait: Callable[[], None]) -> None:
        wait()
        os._exit(1)

    gc.freeze()  # collecting the parent's garbage could free a CUDA tensor
    torch.set_num_threads(1)  # the parent's OpenMP threads did not survive the fork
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    parent = multiprocessing.parent_process()
    assert parent is not None
    threading.Thread(target=wait_and_exit, args=[parent.join], daemon=True).start()
