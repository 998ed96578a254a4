"""Copies to and from a GPU that do not wait for the work in its queue."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

from wsseg.inference.views import STRIP_VALUES

_BYTES_AHEAD = 2**28

Note = TypeVar("Note")


def upload(values: Tensor, device: torch.device) -> Tensor:
    """`values` on `device`. A large image stays where it is, and goes there strip by strip."""
    if values.device == device or values.numel() > STRIP_VALUES:
        return values
    if not (values.is_cpu and device.type == "cuda"):
        return values.to(device)
    return pinned(values).to(device, non_blocking=True)


def pinned(values: Tensor) -> Tensor:
    copy = torch.empty_like(values, pin_memory=True)
    copy.numpy()[...] = values.numpy()  # torch would wake a thread on every core for this
    return copy


def downloaded(items: Iterable[tuple[Tensor, Note]], ahead: int) -> Iterator[tuple[Tensor, Note]]:
    """Each tensor on the CPU, with its note. While one is on its way, up to `ahead` more are asked for."""
    pending: deque[tuple[Tensor, Note, torch.cuda.Event | None]] = deque()

    def oldest() -> tuple[Tensor, Note]:
        tensor, note, arrival = pending.popleft()
        if arrival is not None:
            arrival.synchronize()
        return tensor, note

    held = 0
    for tensor, note in items:
        is_small = tensor.numel() <= 4 * STRIP_VALUES  # pinned memory is never given back
        copy = tensor.to("cpu", non_blocking=tensor.is_cuda and is_small)
        arrival = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None
        pending.append((copy, note, arrival))
        held += copy.nbytes
        while pending:
            first, _, arrival = pending[0]
            if arrival is not None and len(pending) <= ahead and held <= _BYTES_AHEAD and not arrival.query():
                break
            held -= first.nbytes
            yield oldest()
    while pending:
        yield oldest()
