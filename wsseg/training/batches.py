"""Batches of images on square canvases, from ours or from a user's loader."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from lightning.fabric.utilities.data import sized_len
from torch import Tensor

from wsseg.models.canvas import letterbox

# Values by name, with a row for each image: "index", "tags" (N, C), "draws" (N, 16), uint8 canvases "image"
# (N, 3, S, S), the "sizes" (N, 2) that the images cover on them, and whatever the cache makes of those.
Batch = dict[str, Tensor]

_MOST_SAMPLED = 4096  # images of a user's loader, which parts are fitted to
_OVERSHOOT = 0.25  # Bicubic resizing and added noise leave values a little outside 0 to 1.


def on_canvases(images: Iterable[Tensor], side: int, stretch: bool) -> Batch:
    """uint8 images (3, H, W) of any sizes -> a batch's "image" and "sizes"."""
    canvases, sizes = zip(*(letterbox(image, side, stretch) for image in images), strict=True)
    return {"image": torch.stack(canvases), "sizes": torch.tensor(sizes)}


def moved(batch: Batch, device: torch.device) -> Batch:
    return {name: value.to(device, non_blocking=True) for name, value in batch.items()}


def users_batch(batch: Mapping[str, Any], side: int, stretch: bool, num_classes: int) -> Batch:
    return on_canvases(checked_images(batch), side, stretch) | {"tags": checked_tags(batch, num_classes)}


def sample_of(loader: Any, side: int, stretch: bool, num_classes: int) -> Batch:
    """Images from all over an epoch of a user's loader, as one batch on the CPU."""
    taken: list[Batch] = []
    for number, batch in enumerate(loader):
        size = len(checked_images(batch))
        if number % max(1, -(-(sized_len(loader) or 0) * size // _MOST_SAMPLED)) == 0:
            taken.append(users_batch(batch, side, stretch, num_classes))
        if len(taken) * size >= _MOST_SAMPLED:
            break
    return {name: torch.cat([batch[name].cpu() for batch in taken]) for name in taken[0]}


def checked_images(batch: Any) -> list[Tensor]:
    """The images of a user's batch, each uint8 (3, H, W)."""
    if not isinstance(batch, Mapping) or "image" not in batch:
        found = (
            f"has the keys {list(batch)}" if isinstance(batch, Mapping) else f"is a {type(batch).__name__}"
        )
        raise ValueError(f'A batch must be {{"image": (N, 3, H, W), "tags": (N, C)}}, but this one {found}.')
    images = batch["image"]
    return (
        list(_as_bytes(images)) if isinstance(images, Tensor) else [_as_bytes(one[None])[0] for one in images]
    )


def _as_bytes(images: Tensor) -> Tensor:
    if images.ndim != 4 or images.shape[1] not in (1, 3):
        raise ValueError(f'A batch\'s "image" must be (N, 3, H, W), but is {tuple(images.shape)}.')
    if images.dtype != torch.uint8:
        low, high = map(float, images.aminmax())
        if not (low >= -_OVERSHOOT and high <= 1 + _OVERSHOOT):
            raise ValueError(
                f'A batch\'s "image" runs from {low:g} to {high:g}, but must lie from 0 to 1. '
                "Give plain pixels: the model does its own normalisation."
            )
        images = (images.float() * 255).round_().clamp_(0, 255).byte()
    return images.expand(-1, 3, -1, -1)


def checked_tags(batch: Mapping[str, Any], num_classes: int) -> Tensor:
    """The tags of a user's batch, as float32 (N, C)."""
    tags, expected = batch.get("tags"), (len(batch["image"]), num_classes)
    if not isinstance(tags, Tensor) or tags.shape != expected:
        found = tuple(tags.shape) if isinstance(tags, Tensor) else "missing or no tensor"
        raise ValueError(f'A batch\'s "tags" must be {expected}, a 0 or 1 for each class, but are {found}.')
    return tags.float()
