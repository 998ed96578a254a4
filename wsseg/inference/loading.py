"""From a checkpoint to its network, and to a predictor."""

import contextlib
import os
import reprlib
import warnings
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from wsseg.checkpoint import Checkpoint, find_checkpoint, network_weights, read_checkpoint
from wsseg.config.inference import InferenceSettings
from wsseg.data import PixelFormat
from wsseg.inference.predictor import Predictor
from wsseg.inference.sam import load_sam
from wsseg.models import Network, build_network
from wsseg.models.spec import CUSTOM
from wsseg.workers import Workers


def open_checkpoint(path: str | os.PathLike[str], backbone: nn.Module | None = None) -> Checkpoint:
    """`read_checkpoint`, if its weights fit the architecture that it describes. No memory is taken for that.

    `backbone` is the user's module, for a checkpoint that was trained with one.
    """
    path = find_checkpoint(path)
    checkpoint = read_checkpoint(path)
    description, stored = checkpoint["wsseg"], network_weights(checkpoint)
    try:
        PixelFormat.from_dict(description["pixels"])
        with torch.device("meta"), _without_init(backbone):
            expected = build_network(
                description["network"], len(description["classes"]), backbone
            ).state_dict()
        if odd := sorted(stored.keys() ^ expected.keys()):
            raise ValueError(f"its weights and its architecture differ in {reprlib.repr(odd[0])}.")
        for name, weight in expected.items():
            if stored[name].shape != weight.shape:
                raise ValueError(f"its weight {name!r} is not of shape {tuple(weight.shape)}.")
    except ValueError as error:
        is_users = backbone is not None or has_custom_backbone(description)
        fault = "cannot be opened" if is_users else "is not a valid wsseg checkpoint"
        raise ValueError(f"{path} {fault}: {error}") from error
    return checkpoint


def has_custom_backbone(description: Mapping[str, Any]) -> bool:
    return bool(description["network"].get("name") == CUSTOM)


def load_network(checkpoint: Mapping[str, Any], backbone: nn.Module | None = None) -> Network:
    """The trained network of a checkpoint from `open_checkpoint`, on the CPU and in eval mode."""
    description = checkpoint["wsseg"]
    # The initial weights are thrown away, so drawing them must not move the caller's random state.
    with torch.random.fork_rng(devices=[]), _without_init(backbone):
        network = build_network(description["network"], len(description["classes"]), backbone)
    network.load_state_dict(network_weights(checkpoint))
    return network.eval()


def _without_init(backbone: nn.Module | None) -> contextlib.AbstractContextManager[Any]:
    """A user's backbone is probed by running it, which needs real weights."""
    return _WithoutInit() if backbone is None else contextlib.nullcontext()


class _WithoutInit(TorchFunctionMode):
    """Layers keep their weights at zero: drawing them takes most of the time that building does."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (nn.init.kaiming_uniform_, nn.init.normal_):
            return kwargs["tensor"].detach().zero_()
        return function(*args, **kwargs or {})


def open_predictor(
    path: str | os.PathLike[str],
    device: str | torch.device | None = None,
    overrides: Mapping[str, Any] | None = None,
    backbone: nn.Module | None = None,
) -> tuple[Checkpoint, Predictor]:
    """`open_checkpoint` and `load_predictor`, while a thread starts the GPU."""
    device = choose_device(device)
    with Workers(1) as workers:
        workers.submit(_wake, device)  # If that fails, so does the work, which names the fault.
        checkpoint = open_checkpoint(path, backbone)
        return checkpoint, load_predictor(checkpoint, device, overrides, backbone)


def _wake(device: torch.device) -> None:
    """CUDA and its libraries take seconds to load."""
    if device.type == "cuda" and not torch.cuda.is_initialized():
        values = torch.zeros((8, 8, 8, 8), dtype=torch.half, device=device)
        F.linear(F.conv2d(values, values), values[0, 0, :, :1])


def load_predictor(
    checkpoint: Mapping[str, Any],
    device: str | torch.device | None = None,
    overrides: Mapping[str, Any] | None = None,
    backbone: nn.Module | None = None,
) -> Predictor:
    """A predictor with the checkpoint's settings, `range` and `bands`, but for overrides other than None."""
    description, overrides = checkpoint["wsseg"], dict(overrides or {})
    typed_pixels = {key: overrides.pop(key, None) for key in ("range", "bands")}
    pixels = PixelFormat.from_dict(description["pixels"]).with_keys(**typed_pixels)
    settings = InferenceSettings.from_dict(description["inference"]).updated(overrides)
    if overrides.get("miss_cost") and not (description["presence"] and settings.min_tag_probability is None):
        warnings.warn(
            "miss_cost has no effect: the checkpoint has no presence rules, or min_tag_probability takes "
            "their place. Change min_tag_probability or threshold instead.",
            stacklevel=2,
        )
    device = choose_device(device)
    network = load_network(checkpoint, backbone).to(device)
    if device.type == "cuda":
        network.to(memory_format=torch.channels_last)
    if settings.sharpen:
        load_sam(device)  # or says why not, before the work starts
    stored = {
        key: description[key] for key in ("image_side", "presence", "reduces_jpegs") if key in description
    }
    return Predictor(network, description["classes"], settings, pixels, **stored)


def choose_device(name: str | torch.device | None) -> torch.device:
    """The device that a user's `device` setting means; None and "auto" take the GPU if there is one."""
    if name is None or name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device("cuda" if name == "gpu" else name)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be auto, cpu, cuda or cuda:<number>, but is {name!r}.")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"device is {device}, but PyTorch finds {torch.cuda.device_count()} GPUs here. Use device=auto."
        )
    return device
