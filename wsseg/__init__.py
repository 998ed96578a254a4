"""Weakly supervised semantic segmentation: masks and boxes from images that carry only tags."""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

    from wsseg.cli.train import train
    from wsseg.inference.predictor import Predictor
    from wsseg.training.datamodule import TaggedDataModule
    from wsseg.training.module import WeakSegmenter

__all__ = ["TaggedDataModule", "WeakSegmenter", "load", "train"]
__version__ = "0.3.0"

# Imported on first use, so that `import wsseg`, and with it every command's --help, does not wait for torch.
_LAZY = {
    "TaggedDataModule": "wsseg.training.datamodule",
    "WeakSegmenter": "wsseg.training.module",
    "train": "wsseg.cli.train",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'wsseg' has no attribute {name!r}")
    from wsseg.workers import without_garbage_collection

    with without_garbage_collection():  # which would add half a second to importing Lightning
        return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})


def load(
    ckpt: str | os.PathLike[str],
    device: str | torch.device | None = None,
    *,
    backbone: torch.nn.Module | None = None,
    **settings: Any,
) -> Predictor:
    """Open a trained model, ready for `.predict(image)` and `.predict_many(images)`.

    Args:
        ckpt: a checkpoint of `WeakSegmenter`, whichever Trainer saved it, or the folder of a training run.
        device: where to run. The default is the GPU if there is one.
        backbone: for a model with a custom backbone, a module of the same class. It gets the saved weights.
        **settings: test-time settings that replace the checkpoint's, such as `size`, `scales`, `flip`,
            `refine`, `threshold`, `miss_cost` or `tile`; and `range` and `bands`, for images of other depths.

    Example:
        >>> mask = wsseg.load("runs/mine").predict("photo.jpg").mask  # uint8 (H, W)
    """
    from wsseg.inference.loading import open_predictor

    return open_predictor(ckpt, device, settings, backbone)[1]
