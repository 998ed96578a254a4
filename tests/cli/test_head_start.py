import multiprocessing
import os
import sys
import time

import pytest

from wsseg.cli.head_start import in_a_process
from wsseg.data import open_dataset

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks")


def test_a_data_set_that_another_process_has_read_is_the_same():
    settings = {"name": "shapes", "num_train": 6, "num_val": 2}

    def read():
        photo_set = open_dataset(settings)
        return os.getpid(), photo_set.fingerprint(), photo_set.settled()

    with in_a_process(read) as result:
        reader, fingerprint, photo_set = result()
    assert reader != os.getpid()
    assert photo_set.fingerprint() == fingerprint == open_dataset(settings).fingerprint()


@pytest.mark.parametrize("failure", [lambda: os._exit(1), lambda: 1 / 0], ids=["killed", "raises"])
def test_work_that_fails_there_is_done_here(failure, capfd):
    here = os.getpid()
    with in_a_process(lambda: "done" if os.getpid() == here else failure()) as result:
        assert result() == "done"
    assert capfd.readouterr().err == ""


def test_work_that_nobody_waits_for_is_ended():
    with in_a_process(lambda: time.sleep(3600)):
        assert multiprocessing.active_children()
    assert not multiprocessing.active_children()
