"""The one way to run work beside the main thread: in threads, or in forked processes."""

import contextlib
import copyreg
import gc
import io
import os
import pickle
import queue
import signal
import socket
import sys
import threading
import time
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NoReturn, Self, TypeVar

CAN_FORK = sys.platform == "linux"  # a fresh interpreter would spend seconds importing torch

_MAX_THREADS = 8  # more only queue for the interpreter's lock
_MAX_PROCESSES = 12  # each takes a while to fork, and more only wait for their parent
_BYTES_AHEAD = 2**28

Item = TypeVar("Item")
Result = TypeVar("Result")


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_ahead(
    work: Callable[[Item], Result],
    items: Iterable[Item],
    workers: int | None = None,
    *,
    processes: bool = False,
    ahead: int | None = None,
    size: Callable[[Item], int] | None = None,
) -> Generator[Result, None, None]:
    """`map(work, items)` on `Workers` of its own, which start with the first result and end with the last.

    Closing the generator ends them too. `Workers` and `Workers.map` describe the arguments.

    Example:
        >>> batches = map_ahead(load_batch, itertools.count(), workers=4, processes=True)
    """
    with Workers(workers, forked=[work] if processes else []) as pool:
        yield from pool.map(work, items, ahead, size)


class Workers:
    """A context whose workers end with it.

    Args:
        count: How many there are. None follows the cores, and 0 leaves the work to the calling thread.
        forked: The functions that are to run in processes, where the system can fork. All others run in
            threads. Processes inherit these as they are now, so they may be closures. Arguments, results,
            errors and warnings are pickled. A process ignores SIGINT and SIGTERM, which terminals and
            schedulers send to all, and ends when its parent does, however that ends.
    """

    def __init__(self, count: int | None = None, forked: Sequence[Callable[[Any], Any]] = ()) -> None:
        self._forked = list(forked) if CAN_FORK else []
        most = _MAX_PROCESSES if self._forked else _MAX_THREADS
        self.count = min(most, available_cores()) if count is None else count
        self._idle: queue.SimpleQueue[_Process] = queue.SimpleQueue()
        self._processes = [_Process(self._forked) for _ in range(self.count if self._forked else 0)]
        for process in self._processes:
            self._idle.put(process)
        # With processes, each thread hands a task over and waits for the answer.
        self._threads = ThreadPoolExecutor(self.count) if self.count else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.kill()
        self.wind_down()
        for process in self._processes:
            process.close()

    def wind_down(self) -> None:
        """Drop the tasks that wait, and let those that have begun finish. Leaving the context kills them."""
        if self._threads:
            self._threads.shutdown(cancel_futures=True)

    def submit(self, work: Callable[[Item], Result], item: Item) -> Future[Result]:
        if self._threads is None:
            done: Future[Result] = Future()
            done.set_result(work(item))
            return done
        if work in self._forked:
            return self._threads.submit(self._delegate, self._forked.index(work), item)
        return self._threads.submit(work, item)

    def map(
        self,
        work: Callable[[Item], Result],
        items: Iterable[Item],
        ahead: int | None = None,
        size: Callable[[Item], int] | None = None,
    ) -> Generator[Result, None, None]:
        """Each item's result, lazily and in order. An error is raised as it is, in its turn.

        Args:
            work: What to call on each item.
            items: May be endless. It is advanced by the thread that takes the results.
            ahead: How many items are begun beyond the one that is asked for. None is two for each worker.
            size: The bytes that an item or its result holds. Large items are begun less far ahead.
        """
        ahead = 2 * self.count if ahead is None else ahead if self.count else 0
        pending: deque[tuple[Future[Result], int]] = deque()
        held = 0
        for item in items:
            pending.append((self.submit(work, item), size(item) if size else 0))
            held += pending[-1][1]
            while len(pending) > ahead or held > _BYTES_AHEAD:
                held -= pending[0][1]
                yield pending.popleft()[0].result()
        while pending:
            yield pending.popleft()[0].result()

    def _delegate(self, function: int, item: Any) -> Any:
        process = self._idle.get()
        try:
            return process.call(function, item)
        finally:
            self._idle.put(process)


class _Process:
    """A forked worker. Values pass through a file in memory: a pipe is slow, and /dev/shm may be small."""

    def __init__(self, functions: Sequence[Callable[[Any], Any]]) -> None:
        self._mailbox = os.memfd_create("wsseg")
        self._bell, theirs = socket.socketpair()
        parent = os.getpid()
        with contextlib.ExitStack() as undo:
            # The child keeps both settings, from its first instruction on.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
            undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            undo.callback(gc.enable if gc.isenabled() else gc.disable)
            gc.disable()
            self._pid = os.fork()
            if self._pid == 0:
                self._bell = theirs
                self._serve(functions, parent)
        theirs.close()

    def call(self, function: int, item: Any) -> Any:
        try:
            self._send((function, item))
            result, error, trace, notices = self._receive()
        except ConnectionError:
            raise ChildProcessError("A worker process died, perhaps for lack of memory.") from None
        for notice in notices:
            warnings.warn(notice, stacklevel=1)
        if error is not None:
            raise error from RuntimeError(f"in a worker process:\n{trace}")
        return result

    def kill(self) -> None:
        os.kill(self._pid, signal.SIGKILL)

    def close(self) -> None:
        os.waitpid(self._pid, 0)
        self._bell.close()
        os.close(self._mailbox)

    def _serve(self, functions: Sequence[Callable[[Any], Any]], parent: int) -> NoReturn:
        try:
            gc.freeze()  # collecting the parent's garbage could free a CUDA tensor
            gc.enable()
            if set_num_threads := getattr(sys.modules.get("torch"), "set_num_threads", None):
                set_num_threads(1)  # the parent's OpenMP threads did not survive the fork
            threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
            while True:
                function, item = self._receive()
                with warnings.catch_warnings(record=True) as caught:
                    try:
                        self._send((functions[function](item), None, "", [each.message for each in caught]))
                    except Exception as error:
                        self._send((None, _portable(error), traceback.format_exc(), []))
        finally:
            os._exit(1)

    def _send(self, value: Any) -> None:
        with open(self._mailbox, "wb", closefd=False) as file:
            file.seek(0)
            _pickler(file).dump(value)
        self._bell.sendall(b"!")

    def _receive(self) -> Any:
        if not self._bell.recv(1):
            raise ConnectionError
        with open(self._mailbox, "rb", closefd=False) as file:
            file.seek(0)
            return pickle.load(file)


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.05)
    os._exit(1)


def _pickler(file: io.BufferedWriter) -> pickle.Pickler:
    """Tensors go as NumPy arrays, which are written and read without a further copy."""
    pickler = pickle.Pickler(file, protocol=5)
    torch: Any = sys.modules.get("torch")
    if hasattr(torch, "Tensor"):  # another thread may be importing it
        as_array = {torch.Tensor: lambda tensor: (torch.from_numpy, (tensor.numpy(),))}
        pickler.dispatch_table = copyreg.dispatch_table | as_array
    return pickler


def _portable(error: Exception) -> Exception:
    """An exception of a class that is local, or has arguments of its own, does not survive pickling."""
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
