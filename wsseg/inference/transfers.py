"""Copies to and from a GPU that do not wait for the work in its queue."""

from __future__ import annotations

from typing import Generic, TypeVar

import torch
from torch import Tensor

from wsseg.inference.views import STRIP_VALUES

Note = TypeVar("Note")


def upload(photo: Tensor, device: torch.device) -> Tensor:
    """A uint8 photo (3, H, W) on `device`. A large one stays where it is, and goes there strip by strip."""
    if photo.device == device or photo.numel() > STRIP_VALUES:
        return photo
    if not (photo.is_cpu and device.type == "cuda"):
        return photo.to(device)
    pinned = torch.empty_like(photo, pin_memory=True)
    pinned.numpy()[...] = photo.numpy()  # torch would wake a thread on every core for this
    return pinned.to(device, non_blocking=True)


class Download(Generic[Note]):
    """A tensor on its way to the CPU, with a note for its receiver. It is asked like a future."""

    def __init__(self, note: Note, tensor: Tensor) -> None:
        is_small = tensor.numel() <= 4 * STRIP_VALUES  # pinned memory is never given back
        self._result = note, tensor.to("cpu", non_blocking=tensor.is_cuda and is_small)
        self._arrival = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def done(self) -> bool:
        return self._arrival is None or self._arrival.query()

    def result(self) -> tuple[Note, Tensor]:
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._result
