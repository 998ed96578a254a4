"""Replays a series of launches from a CUDA graph, whenever it meets the same addresses again.

In a training loop, torch's allocator soon hands out the same addresses in every step. A graph is used only
for the very arguments that it was recorded with, and holds none of them, so only the host's time changes.
"""

import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from wsseg.ops.kernels.backend import launch_on, launch_raw

# Takes cuBLAS's handle and tensors, and works on the current stream. It keeps nothing that it allocates.
Series = Callable[..., None]

_MOST_ENTRIES = 16
_recorder_lock = threading.Lock()
# Dropped at the next recording: when the collector finds them, the caller may be capturing a graph.
_unused: list[tuple[int, int]] = []


class _Recording:
    def __init__(self, device: int, stream: int, series: Series, tensors: Sequence[Tensor]) -> None:
        handle = ctypes.c_void_p()
        blas = torch._C._cuda_getCurrentBlasHandle()  # On the recorder's stream, it would get a workspace.
        with _recorder_lock:
            while _unused:
                launch_raw("drop_recording", *_unused.pop())
            with torch.cuda.use_mem_pool(_pool(device, stream), device), torch.cuda.stream(_recorder(device)):
                launch_raw("begin_recording", device)
                try:
                    series(blas, *tensors)
                finally:
                    launch_raw("end_recording", device, ctypes.addressof(handle))
        self.handle = handle.value or 0
        weakref.finalize(self, _unused.append, (device, self.handle))


@functools.cache
def _recorder(device: int) -> torch.cuda.Stream:
    stream = ctypes.c_void_p()
    launch_raw("create_recorder", device, ctypes.addressof(stream))
    return torch.cuda.ExternalStream(stream.value or 0, device)


@functools.cache
def _pool(device: int, stream: int) -> torch.cuda.MemPool:
    """For what a series allocates. Replays on one stream take turns, so they all share it."""
    return torch.cuda.MemPool()


@functools.cache
def _has_pools() -> bool:
    is_cached = not os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING")
    return is_cached and torch.cuda.get_allocator_backend() == "native"


class Replays:
    """The recordings made for one owner on one device, which must be the current one."""

    def __init__(self, device: int) -> None:
        self._device = device
        self._entries: dict[str, dict[tuple[Any, ...], _Recording | None]] = {}  # None: met once

    def run(self, series: Series, *tensors: Tensor) -> None:
        """`series` must launch the same work whenever its tensors lie at the same addresses."""
        device = self._device
        if not torch._C._cuda_isCurrentStreamCapturing() and _has_pools():
            entries = self._entries.setdefault(series.__name__, {})
            stream = torch._C._cuda_getCurrentRawStream(device)
            # cuDNN plans for each thread, and must not do so in a recording.
            key = (stream, threading.get_ident(), *cudnn_choices(), *map(Tensor.data_ptr, tensors))
            if key in entries:
                recording = entries.pop(key, None) or _Recording(device, stream, series, tensors)
                entries[key] = recording  # now the latest
                return launch_on("replay_recording", device, stream, recording.handle)
            entries[key] = None
            if len(entries) > _MOST_ENTRIES:
                entries.pop(next(iter(entries)), None)
        series(torch._C._cuda_getCurrentBlasHandle(), *tensors)


def cudnn_choices() -> tuple[bool, bool]:
    """Whether cuDNN is to time its algorithms, and to be deterministic."""
    cudnn = torch.backends.cudnn
    return cudnn.benchmark, cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
