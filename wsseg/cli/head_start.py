"""Work that is done while Lightning is imported, which takes seconds and leaves the other cores idle."""

import contextlib
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
import torch.nn.functional as F

from wsseg.workers import serve_parent

T = TypeVar("T")


@contextlib.contextmanager
def in_a_process(work: Callable[[], T]) -> Iterator[Callable[[], T]]:
    """Begin `work` in a forked process, and give a function that waits for its result.

    If that process fails, the function does the work itself, so that errors come in their turn.
    """
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        yield work
        return
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def answer() -> None:
        serve_parent()
        with contextlib.suppress(Exception):
            sender.send(work())

    def result() -> T:
        with contextlib.suppress(EOFError, OSError):
            return receiver.recv()
        return work()

    process = context.Process(target=answer)
    with receiver:
        with sender:
            process.start()
        try:
            yield result
        finally:
            process.kill()
            process.join()


@contextlib.contextmanager
def waking_the_gpu(trainer: Mapping[str, Any]) -> Iterator[None]:
    """Have a thread start CUDA and load its libraries, if the run is sure to use the first GPU alone."""

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # The run meets the same fault, and names it.
            if torch.cuda.is_available():
                values = torch.zeros((8, 8, 64, 64), dtype=torch.half, device="cuda")
                F.conv2d(values, values[:, :, :3, :3].contiguous())
                F.linear(values, values[0, 0], values[0, 0, 0])
                F.scaled_dot_product_attention(values, values, values)

    is_alone = trainer["devices"] == 1 and not {"LOCAL_RANK", "SLURM_PROCID"} & os.environ.keys()
    # A deterministic run has to set cuBLAS up in its own way.
    if not is_alone or trainer["accelerator"] == "cpu" or trainer["deterministic"]:
        yield
        return
    thread = threading.Thread(target=wake)
    thread.start()
    try:
        yield
    finally:
        thread.join()
