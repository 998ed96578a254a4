"""The processes that read images ahead of the training step."""

import contextlib
import gc
import multiprocessing
import os
import shutil
import signal
import sys
import threading
import warnings
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path

import torch
from torch.utils.data import DataLoader

from wsseg.training.batches import Batch, Batches

MAX_DEFAULT_WORKERS = 12
BATCHES_AHEAD_PER_WORKER = 2
SHARED_MEMORY = Path("/dev/shm")


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_workers(device: torch.device, ranks_on_node: int, batch_bytes: int) -> int:
    """The cores that training leaves idle, as far as shared memory (64 MB in Docker) holds their batches."""
    cores = available_cores() // ranks_on_node
    workers = min(cores // 4 if device.type == "cpu" else cores - 1, MAX_DEFAULT_WORKERS)
    if sys.platform != "linux":
        return 0  # Elsewhere a worker runs the user's script again, which few scripts are ready for.
    if SHARED_MEMORY.is_dir():
        batches_that_fit = shutil.disk_usage(SHARED_MEMORY).free // ranks_on_node // batch_bytes
        if (room := batches_that_fit // (BATCHES_AHEAD_PER_WORKER + 2)) < workers:
            warnings.warn(
                f"{SHARED_MEMORY} has room for {room} of {workers} data workers, so images load more slowly. "
                "In Docker, add --shm-size=2g.",
                stacklevel=1,
            )
            return room
    return max(workers, 0)


def load_batches(
    batches: Batches, positions: Iterable[int], num_workers: int, pin: bool
) -> Generator[Batch, None, None]:
    """Yield the batches at `positions`. Closing the generator ends its workers."""
    loader = DataLoader(
        batches,
        batch_size=None,
        sampler=positions,
        num_workers=num_workers,
        pin_memory=pin,
        prefetch_factor=BATCHES_AHEAD_PER_WORKER if num_workers else None,
        worker_init_fn=_start_worker,
        multiprocessing_context="fork" if num_workers and sys.platform == "linux" else None,
        generator=torch.Generator(),  # Or the loader would draw from the global generator.
    )
    with _starting_workers():
        started = iter(loader)
    try:
        for batch in started:
            if isinstance(batch, Exception):
                raise batch
            yield batch
    finally:
        del started  # This ends the workers. A traceback would keep them alive.


def _can_hold_signals() -> bool:
    return hasattr(signal, "pthread_sigmask") and hasattr(signal, "sigwaitinfo")


@contextlib.contextmanager
def _starting_workers() -> Iterator[None]:
    """Workers inherit both of these settings, from their first instruction on."""
    with contextlib.ExitStack() as undo:
        if _can_hold_signals():
            # Terminals and schedulers signal every process, but the step under way still needs its batch.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
            undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        if gc.isenabled():  # A forked worker would crash if it collected garbage that holds GPU memory.
            gc.disable()
            undo.callback(gc.enable)
        yield


def _start_worker(_number: int) -> None:
    """A worker ends with its parent, whose lock on the run's folder it shares, and on its SIGTERM."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    gc.freeze()  # It collects only its own garbage.
    gc.enable()

    def follow() -> None:
        parent.join()
        os._exit(1)

    def obey() -> None:  # Python's exit sends one to any worker that is left, and then waits for it.
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent.pid:
            pass
        os._exit(0)

    for watch in (follow, obey) if _can_hold_signals() else (follow,):
        threading.Thread(target=watch, daemon=True).start()
