"""Ctrl-C and SIGTERM: obeyed at once, or between two steps with a checkpoint, and always within 10 s."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
SECONDS_FOR_A_STEP, SECONDS_TO_UNWIND = 6, 2.5

Handler = Callable[[int, FrameType | None], None]


@contextlib.contextmanager
def handling(handler: Handler, numbers: tuple[int, ...] = STOP_SIGNALS) -> Iterator[None]:
    """Send these signals to `handler` for a while. Python allows that in the main thread only."""
    in_main = threading.current_thread() is threading.main_thread()
    earlier = {number: signal.signal(number, handler) for number in numbers if in_main}
    try:
        yield
    finally:
        for number, earlier_handler in earlier.items():
            signal.signal(number, earlier_handler)


class StopRequest:
    """A signal handler that raises SystemExit unless it is `deferred`."""

    def __init__(self) -> None:
        self.number = 0
        self.deferred = False  # only take note: the run answers after its step
        self.saving = threading.Lock()  # held while a checkpoint is written, which is never cut short
        self._over = threading.Event()

    @contextlib.contextmanager
    def obeyed(self, numbers: tuple[int, ...] = STOP_SIGNALS) -> Iterator[None]:
        try:
            with handling(self, numbers):
                yield
        finally:
            self._over.set()

    def take_over_sigterm(self) -> None:
        """From the handler that a Trainer sets. At its end the Trainer puts back the one that it found."""
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self)

    def __call__(self, number: int, _frame: FrameType | None = None) -> None:
        earlier, self.number = self.number, self.number or int(number)
        if number == signal.SIGTERM and not earlier:
            threading.Thread(target=self._enforce, daemon=True).start()
        if not self.deferred or number == earlier == signal.SIGINT:
            raise SystemExit(128 + self.number)
        if not earlier and os.environ.get("RANK", "0") == "0":
            _tell("\nStopping after this step, with a checkpoint. Ctrl-C again stops at once.")

    def _enforce(self) -> None:
        """A step may hold a long cache fill, and a library may not let go of the main thread."""
        if self._over.wait(SECONDS_FOR_A_STEP):
            return
        with self.saving:
            was_deferred, self.deferred = self.deferred, False
        if was_deferred and not self._over.is_set():
            os.kill(os.getpid(), signal.SIGTERM)
        if not self._over.wait(SECONDS_TO_UNWIND):
            _tell("Stopped by SIGTERM. The files that were written are whole.")
            os._exit(128 + signal.SIGTERM)


def _tell(message: str) -> None:
    with contextlib.suppress(OSError):  # print() fails inside another print, and the terminal may be gone.
        os.write(2, f"{message}\n".encode())
