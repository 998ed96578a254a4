"""Caches stay within what the process may use, on any system."""

import os
import signal
from types import SimpleNamespace

import pytest
import torch

from tests.training.fits import fit, segmenter, shapes
from wsseg.training import memory

GIB = 2**30


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job/step", "memory/job/memory.limit_in_bytes")],
)
def test_the_limit_of_an_enclosing_cgroup_counts(tmp_path, monkeypatch, line, file):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("1000000\n")
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / "own").write_text(f"{line}\n")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "OWN_CGROUPS", tmp_path / "own")
    cpu = torch.device("cpu")

    assert memory.spare_bytes(cpu, 1) == 2 * memory.spare_bytes(cpu, 2) == 200_000


@pytest.mark.parametrize(("cap", "largest"), [(80, 39), (8, 1), (4, 0.15)])
def test_a_capped_gpu_keeps_room_for_the_step(monkeypatch, cap, largest):
    for name, value in {
        "get_device_properties": SimpleNamespace(total_memory=80 * GIB),
        "mem_get_info": (78 * GIB, 80 * GIB),
        "get_per_process_memory_fraction": cap / 80,
        "memory_reserved": GIB,
        "memory_allocated": GIB,
    }.items():
        monkeypatch.setattr(torch.cuda, name, lambda _device, value=value: value)
    gpu = torch.device("cuda", 0)

    assert memory.spare_bytes(gpu, 1) == pytest.approx(largest * GIB)
    assert memory.spare_bytes(gpu, 1, promised=int(largest * GIB)) < 0.99 * largest * GIB


def test_training_needs_no_call_that_windows_lacks(monkeypatch):
    for owner, name in ((os, "sysconf"), (os, "sched_getaffinity"), (signal, "pthread_sigmask")):
        monkeypatch.delattr(owner, name)
    monkeypatch.setattr("wsseg.workers.CAN_FORK", False)
    data = shapes(num_workers=1)

    assert fit(segmenter(data.classes), data, max_steps=2).global_step == 2
