"""Results that several threads ask for, each computed once."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Generic, TypeVar

Result = TypeVar("Result")


class Memo(Generic[Result]):
    """`function`, remembered for the `size` latest arguments.

    Unlike `functools.lru_cache`, a second caller waits for the first, and a failure is remembered too, so
    that work done ahead is neither repeated nor retried without end.
    """

    def __init__(self, function: Callable[..., Result], size: int) -> None:
        self._function, self._size = function, size
        self._futures: OrderedDict[Hashable, Future[Result]] = OrderedDict()
        self._lock = threading.Lock()

    def __call__(self, *arguments: Hashable) -> Result:
        mine: Future[Result] = Future()
        with self._lock:
            future = self._futures.setdefault(arguments, mine)
            self._futures.move_to_end(arguments)
            if len(self._futures) > self._size:
                self._futures.popitem(last=False)
        if future is mine:
            try:
                future.set_result(self._function(*arguments))
            except Exception as error:
                future.set_exception(error)
        return future.result()

    def begun(self, *arguments: Hashable) -> bool:
        return arguments in self._futures

    def peek(self, *arguments: Hashable) -> Result | None:
        """The result, if it is there and no failure."""
        future = self._futures.get(arguments)
        return future.result() if future and future.done() and not future.exception() else None
