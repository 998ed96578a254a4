"""How many images' values fit on the device."""

import ctypes
import os
import platform
from collections.abc import Sequence
from pathlib import Path

import torch
from lightning.pytorch import Trainer

_SHARE_OF_FREE_GPU_MEMORY = 0.5
_GPU_BYTES_FOR_THE_STEP = 6 * 2**30
_SHARE_THAT_ALWAYS_FITS = 0.05
_SHARE_OF_HOST_MEMORY = 0.2  # Other programs need room too.
_ASSUMED_HOST_BYTES = 8 * 2**30  # where the system does not tell
CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def _fits(tables: Sequence[int], device: torch.device, ranks_on_node: int) -> bool:
    """Whether tables of so many bytes fit, one after another."""
    return all(
        size <= spare_bytes(device, ranks_on_node, sum(tables[:number])) for number, size in enumerate(tables)
    )


def spare_bytes(device: torch.device, ranks_on_node: int, promised: int = 0) -> float:
    """What one more table may take, once others have taken `promised` bytes of a GPU."""
    if device.type != "cuda":
        return _SHARE_OF_HOST_MEMORY * host_bytes() / ranks_on_node
    free, allowed = torch.cuda.mem_get_info(device)[0], device_bytes(device)
    room = min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)
    room -= promised
    spare = min(_SHARE_OF_FREE_GPU_MEMORY * room, room - _GPU_BYTES_FOR_THE_STEP)
    return max(spare, _SHARE_THAT_ALWAYS_FITS * room)


def images_that_fit(trainer: Trainer, phases: Sequence[Sequence[int]], num_images: int) -> int:
    """How many images every rank can cache. Each phase of the run lists its tables' bytes for one image."""
    place = trainer.strategy.root_device, trainer.num_devices
    if not all(_fits([size * num_images for size in tables], *place) for tables in phases):
        num_images = int(spare_bytes(*place) // max(map(sum, phases)))
    return _least_of_ranks(trainer, num_images)


def _least_of_ranks(trainer: Trainer, value: int) -> int:
    """Free memory differs between ranks, yet all must decide alike."""
    if trainer.world_size == 1:
        return value
    own = torch.tensor(int(value), device=trainer.strategy.root_device)
    return int(trainer.strategy.reduce(own, reduce_op="min"))


def device_bytes(device: torch.device) -> int:
    """All that this process may use. Unlike the free memory, it is the same for each launch of a run."""
    if device.type != "cuda":
        return host_bytes()
    total = torch.cuda.get_device_properties(device).total_memory
    return int(torch.cuda.get_per_process_memory_fraction(device) * total)


def keep_freed_pages() -> None:
    """glibc hands a large tensor's pages back at once, and faulting them in again slows every CPU step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(-3, 2**25)  # M_MMAP_THRESHOLD
        mallopt(-1, 2**29)  # M_TRIM_THRESHOLD


def host_bytes() -> int:
    """The machine's memory, or the least limit of the containers and jobs that hold this process."""
    known = hasattr(os, "sysconf")
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if known else _ASSUMED_HOST_BYTES]
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        own = Path(line.split(":", 2)[2].lstrip("/"))
        for group in (own, *own.parents):
            for file in (
                CGROUPS / group / "memory.max",
                CGROUPS / "memory" / group / "memory.limit_in_bytes",
            ):
                if os.access(file, os.R_OK) and (limit := file.read_text().strip()).isdigit():
                    limits.append(int(limit))
    return min(limits)
