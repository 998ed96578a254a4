import itertools
import os
import signal
import subprocess
import sys
import threading
import time
import warnings

import pytest
import torch

from wsseg.workers import CAN_FORK, Workers, map_ahead

forks = pytest.mark.skipif(not CAN_FORK, reason="forks")
kinds = pytest.mark.parametrize(
    "kind",
    [{"workers": 0}, {"workers": 2}, {"workers": 2, "processes": True}],
    ids=["none", "threads", "forks"],
)


def is_running(pid):
    try:
        with open(f"/proc/{pid}/stat") as stat:
            return stat.read().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@kinds
def test_an_endless_stream_is_mapped_lazily_and_in_order(kind):
    numbers = itertools.count()
    results = map_ahead(lambda number: {"x": torch.full((300, 400), number).T}, numbers, **kind)
    for number, result in enumerate(itertools.islice(results, 7)):
        assert torch.equal(result["x"], torch.full((400, 300), number))
    assert next(numbers) == 7 + 2 * kind["workers"]


def test_large_items_are_not_begun_ahead():
    numbers = itertools.count()
    assert next(map_ahead(str, numbers, 2, size=lambda _: 2**30)) == "0"
    assert next(numbers) == 1


def test_quick_items_are_done_by_the_caller_and_keep_their_turn():
    def work(number):
        return number, threading.current_thread() is threading.main_thread()

    with Workers(2) as workers:
        results = list(workers.map(work, range(4), is_quick=lambda number: number % 2))
    assert results == [(0, False), (1, True), (2, False), (3, True)]


@forks
@pytest.mark.parametrize("keep", [None, lambda parts: [part.clone() for part in parts]])
def test_results_of_any_size_outlast_later_ones(keep):
    def work(values):
        return [values, values[::2], values[:0], values.double() + 1]

    items = [torch.arange(count).byte() for count in (3, 10**6 + 1, 0, 77, 3 * 10**6)]
    with Workers(1, forked=[work]) as workers:
        results = list(workers.map(work, items, keep=keep))
    for item, parts in zip(items, results, strict=True):
        assert all(map(torch.equal, parts, work(item)))


@kinds
def test_errors_and_warnings_come_through_as_they_are(kind):
    def work(number):
        if number == 2:
            raise FileNotFoundError("no image 2")
        warnings.warn(f"image {number} is odd", stacklevel=1)
        return number

    results = map_ahead(work, range(3), **kind)
    with pytest.warns(UserWarning, match="image . is odd"):
        assert [next(results), next(results)] == [0, 1]
    with pytest.raises(FileNotFoundError, match="^no image 2$"):
        next(results)


@forks
def test_what_cannot_be_pickled_and_a_dead_worker_are_errors():
    class Local(Exception):
        pass

    def fail(_):
        raise Local("mine")

    for work, error, words in (
        (fail, RuntimeError, "Local: mine"),
        (lambda _: lambda: 0, Exception, "local object"),
        (os._exit, ChildProcessError, "died"),
    ):
        with pytest.raises(error, match=words):
            list(map_ahead(work, range(3), 1, processes=True))


@forks
def test_workers_leave_signals_to_the_parent_and_end_with_their_context():
    def work(seconds):
        time.sleep(seconds)
        return os.getpid()

    with Workers(1, forked=[work]) as workers:
        pid = workers.submit(work, 0).result()
        assert pid != os.getpid()
        for number in (signal.SIGINT, signal.SIGTERM):
            os.kill(pid, number)
        assert workers.submit(work, 0.01).result() == pid
        workers.submit(work, 3600)
    assert not is_running(pid)


@forks
@pytest.mark.parametrize("end", ["os.kill(os.getpid(), 9)", "pass"])
def test_workers_end_with_their_parent(end):
    script = (
        "import os; from wsseg.workers import map_ahead\n"
        "results = map_ahead(lambda _: os.getpid(), range(99), 1, processes=True)\n"
        f"print(next(results), flush=True); {end}"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert done.stderr == b""
    deadline = time.monotonic() + 10
    while is_running(int(done.stdout)):
        assert time.monotonic() < deadline
