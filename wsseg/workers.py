"""The one way to run work beside the main thread: in threads, or in forked processes."""

import contextlib
import copyreg
import gc
import io
import itertools
import mmap
import os
import pickle
import queue
import signal
import sys
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn, Self, TypeVar

CAN_FORK = sys.platform == "linux"  # a fresh interpreter would spend seconds importing torch

_MAX_THREADS = 8  # more only queue for the interpreter's lock
_MAX_PROCESSES = 15  # more only wait for the thread that feeds them
_BYTES_AHEAD = 2**28
_ALIGNMENT = 64

Item = TypeVar("Item")
Result = TypeVar("Result")


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextlib.contextmanager
def without_garbage_collection() -> Generator[None, None, None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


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
        self._nursery = _Nursery(self._forked, self.count) if self._forked and self.count else None
        # With processes, each thread hands a task over and waits for the answer.
        self._threads = ThreadPoolExecutor(self.count) if self.count else None
        self._idle: queue.LifoQueue[_Mailbox] = queue.LifoQueue()  # so that few grow for large values
        for mailbox in self._nursery.mailboxes if self._nursery else ():
            self.submit(self._await_start, mailbox)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._nursery:
            self._nursery.end()
        self.wind_down()
        for mailbox in self._nursery.mailboxes if self._nursery else ():
            mailbox.close()

    def wind_down(self) -> None:
        """Drop the tasks that wait, and let those that have begun finish. Leaving the context kills them."""
        if self._threads:
            self._threads.shutdown(cancel_futures=True)

    def submit(
        self, work: Callable[[Item], Result], item: Item, keep: Callable[[Result], Result] | None = None
    ) -> Future[Result]:
        if self._threads is None:
            return _done(work(item))
        if work in self._forked:
            return self._threads.submit(self._delegate, self._forked.index(work), item, keep)
        return self._threads.submit(work, item)

    def map(
        self,
        work: Callable[[Item], Result],
        items: Iterable[Item],
        ahead: int | None = None,
        size: Callable[[Item], int] | None = None,
        keep: Callable[[Result], Result] | None = None,
        is_quick: Callable[[Item], bool] = lambda _: False,
    ) -> Generator[Result, None, None]:
        """Each item's result, lazily and in order. An error is raised as it is, in its turn.

        Args:
            work: What to call on each item.
            items: May be endless. It is advanced by the thread that takes the results.
            ahead: How many items are begun beyond the one that is asked for. None is two for each worker.
            size: The bytes that an item or its result holds. Large items are begun less far ahead.
            keep: Makes the copy of a process's result, such as one in pinned memory, in place of the usual
                one. It runs in a thread, and the arrays that it is given are only valid until it returns.
            is_quick: Whether an item is less work than handing it over. It is then done as it is taken.
        """
        ahead = 2 * self.count if ahead is None else ahead if self.count else 0
        pending: deque[tuple[Future[Result], int]] = deque()
        held = 0
        for item in items:
            future = _done(work(item)) if is_quick(item) else self.submit(work, item, keep)
            pending.append((future, size(item) if size else 0))
            held += pending[-1][1]
            while len(pending) > ahead or held > _BYTES_AHEAD:
                held -= pending[0][1]
                yield pending.popleft()[0].result()
        while pending:
            yield pending.popleft()[0].result()

    def _await_start(self, mailbox: "_Mailbox") -> None:
        """So that the first tasks go to the first processes."""
        with contextlib.suppress(EOFError, ConnectionError):  # its first task will say so
            mailbox.receive()
        self._idle.put(mailbox)

    def _delegate(self, function: int, item: Any, keep: Callable[[Any], Any] | None) -> Any:
        mailbox = self._idle.get()
        try:
            mailbox.send((function, item))
            result, error, trace, notices = mailbox.receive(copy=keep is None)
            if keep is not None and error is None:
                result = keep(result)
        except (EOFError, ConnectionError):
            raise ChildProcessError("A worker process died, perhaps for lack of memory.") from None
        finally:
            self._idle.put(mailbox)
        for notice in notices:
            warnings.warn(notice, stacklevel=1)
        if error is not None:
            raise error from RuntimeError(f"in a worker process:\n{trace}")
        return result


def _done(result: Result) -> Future[Result]:
    future: Future[Result] = Future()
    future.set_result(result)
    return future


class _Nursery:
    """A process that forks the workers and ends them, as each fork stalls the process that makes it."""

    def __init__(self, functions: Sequence[Callable[[Any], Any]], count: int) -> None:
        pairs = [_Mailbox.pair() for _ in range(count)]
        self.mailboxes, theirs = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        self._end_heard, self._end_said = Pipe(duplex=False)
        self._parent = os.getpid()
        with contextlib.ExitStack() as undo:
            # The child keeps both settings, from its first instruction on.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
            undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            undo.callback(gc.enable if gc.isenabled() else gc.disable)
            gc.disable()
            self._pid = os.fork()
            if self._pid == 0:
                self._tend(functions, theirs)
        for mailbox in theirs:
            mailbox.close()

    def end(self) -> None:
        """Kill the workers, and wait until they are gone."""
        with self._end_heard, self._end_said:
            self._end_said.send(None)
            os.waitpid(self._pid, 0)

    def _tend(self, functions: Sequence[Callable[[Any], Any]], unserved: list["_Mailbox"]) -> NoReturn:
        workers = []
        try:
            gc.freeze()  # collecting the parent's garbage could free a CUDA tensor
            for mailbox in self.mailboxes:
                mailbox.close()
            while os.getppid() == self._parent and not self._end_heard.poll(0 if unserved else 0.05):
                if unserved:
                    workers.append(_fork_worker(functions, unserved.pop(), unserved))
        finally:
            with contextlib.suppress(OSError):
                for pid in workers:
                    os.kill(pid, signal.SIGKILL)
                for pid in workers:
                    os.waitpid(pid, 0)
            os._exit(0)


def _fork_worker(functions: Sequence[Callable[[Any], Any]], own: "_Mailbox", others: list["_Mailbox"]) -> int:
    if pid := os.fork():
        own.close()
        return pid
    try:
        for mailbox in others:  # a worker's death only shows if no other holds its end
            mailbox.close()
        gc.enable()
        if set_num_threads := getattr(sys.modules.get("torch"), "set_num_threads", None):
            set_num_threads(1)  # the parent's OpenMP threads did not survive the fork
        own.send("started")
        while True:
            function, item = own.receive()
            with warnings.catch_warnings(record=True) as caught:
                try:
                    own.send((functions[function](item), None, "", [each.message for each in caught]))
                except Exception as error:
                    own.send((None, _portable(error), traceback.format_exc(), []))
    finally:
        os._exit(1)


class _Mailbox:
    """One end of a line between two processes, which take turns.

    Values pass through a mapped file in memory: a pipe is slow, and /dev/shm may be small. However many
    arrays a value holds, its thread gives up the interpreter's lock only a few times.
    """

    def __init__(self, file: int, bell: Connection) -> None:
        self._file, self._bell, self._memory = file, bell, memoryview(bytearray())

    @classmethod
    def pair(cls) -> tuple[Self, Self]:
        file, (ours, theirs) = os.memfd_create("wsseg"), Pipe()
        return cls(file, ours), cls(os.dup(file), theirs)

    def send(self, value: Any) -> None:
        arrays: list[pickle.PickleBuffer] = []
        _pickler(stream := io.BytesIO(), arrays.append).dump(value)
        parts = [stream.getbuffer(), *(array.raw() for array in arrays)]
        starts = itertools.accumulate((len(part) + -len(part) % _ALIGNMENT for part in parts), initial=0)
        places = [slice(start, start + len(part)) for start, part in zip(starts, parts, strict=False)]
        memory = self._mapped(places[-1].stop)
        for place, part in zip(places, parts, strict=True):
            memory[place] = part
        self._bell.send(places)

    def receive(self, copy: bool = True) -> Any:
        """Without `copy`, the value's arrays lie in the mailbox, where the next message overwrites them."""
        places = self._bell.recv()
        memory = self._mapped(places[-1].stop)
        stream, *arrays = (memory[place] for place in places)
        return pickle.loads(stream, buffers=map(_copy, arrays) if copy else arrays)

    def close(self) -> None:
        self._bell.close()
        os.close(self._file)
        self._memory = memoryview(bytearray())

    def _mapped(self, size: int) -> memoryview:
        """Both ends see each message, so they grow alike."""
        if size > len(self._memory):
            os.ftruncate(self._file, 2 * size)
            self._memory = memoryview(mmap.mmap(self._file, 2 * size))
        return self._memory


def _copy(array: memoryview) -> Any:
    import numpy  # which unpickling needs anyway, and which copies without the interpreter's lock

    return numpy.array(array)


def _pickler(file: io.BytesIO, take_array: Callable[[pickle.PickleBuffer], None]) -> pickle.Pickler:
    """Tensors go as NumPy arrays, whose values need no pickling."""
    pickler = pickle.Pickler(file, protocol=5, buffer_callback=take_array)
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
