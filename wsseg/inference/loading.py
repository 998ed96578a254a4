"""The checkpoint format: what wsseg adds to Lightning's file, and reading it without trusting it."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import reprlib
import warnings
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from wsseg.config.inference import InferenceSettings
from wsseg.data import PixelFormat
from wsseg.data.limits import MAX_CLASSES
from wsseg.inference.predictor import Predictor
from wsseg.inference.sam import load_sam
from wsseg.models import Network, build_network
from wsseg.models.spec import CUSTOM

FORMAT_VERSION = 2
WEIGHT_PREFIX = "network."

_LAST_CHECKPOINT = (Path("checkpoints", "last.ckpt"), Path("last.ckpt"))
# Where Lightning's ModelCheckpoint writes, seen from its own folder up to the Trainer's.
_OTHER_CHECKPOINTS = (
    "*.ckpt",
    "checkpoints/*.ckpt",
    "*/checkpoints/*.ckpt",
    "*/version_*/checkpoints/*.ckpt",
)
_ZIP_SIGNATURE = b"PK\x03\x04"
_MAX_DESCRIPTION_VALUES = 100_000
_MAX_DESCRIPTION_DEPTH = 32


def describe(
    network: Network,
    classes: Sequence[str],
    settings: InferenceSettings,
    config: Mapping[str, Any],
    *,
    pixels: Mapping[str, Any] | None = None,
    image_side: int | None = None,
) -> dict[str, Any]:
    """A checkpoint's "wsseg" entry: all that prediction needs besides the weights, as plain values.

    `pixels` is the training set's `PixelFormat.as_dict()`, and `image_side` its images' typical long side.
    """
    description = {
        "format_version": FORMAT_VERSION,
        "network": dict(network.spec),
        "classes": list(classes),
        "inference": settings.as_dict(),
        "config": dict(config),
        "pixels": dict(pixels or PixelFormat().as_dict()),
        "image_side": image_side,
    }
    # The round trip copies, and fails now on any object that would make the file unloadable later.
    plain: dict[str, Any] = json.loads(json.dumps(description))
    return plain


def find_checkpoint(path: str | os.PathLike[str]) -> Path:
    """The file that `path` stands for: itself, or the last checkpoint of the run in that folder."""
    path = Path(path).expanduser()
    if path.is_file():
        return path
    if not path.is_dir():
        raise FileNotFoundError(
            f"No checkpoint at {path}. Give a .ckpt file or the folder of a training run."
        )
    for name in _LAST_CHECKPOINT:
        if (path / name).is_file():
            return path / name
    for pattern in _OTHER_CHECKPOINTS:
        if found := sorted(path.glob(pattern)):
            newest = max(found, key=lambda file: file.stat().st_mtime_ns)
            if len(found) > 1:
                warnings.warn(
                    f"{path} holds {len(found)} checkpoints. Using the newest: {newest}", stacklevel=2
                )
            return newest
    raise FileNotFoundError(
        f"{path} holds no checkpoints. Give a .ckpt file or the folder of a training run."
    )


def read_checkpoint(path: str | os.PathLike[str], backbone: nn.Module | None = None) -> dict[str, Any]:
    """Load a checkpoint file, or a run's last one, onto the CPU, and check that it is ours and whole.

    Its strings are a stranger's text: pass none of them to OmegaConf, which would resolve `${...}`.
    `backbone` is the user's module, for a checkpoint that was trained with one.
    """
    path = find_checkpoint(path)
    checkpoint = _load(path, with_tensors=True)
    try:
        _check_weights(checkpoint, backbone)
    except ValueError as error:
        own_backbone = backbone is not None or has_custom_backbone(checkpoint["wsseg"])
        fault = "cannot be opened" if own_backbone else "is not a valid wsseg checkpoint"
        raise ValueError(f"{path} {fault}: {error}") from error
    return checkpoint


def read_description(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The entry "wsseg" of `read_checkpoint`, without reading the weights."""
    return dict(_load(find_checkpoint(path), with_tensors=False)["wsseg"])


def has_custom_backbone(description: Mapping[str, Any]) -> bool:
    return bool(description["network"].get("name") == CUSTOM)


def _load(path: Path, with_tensors: bool) -> dict[str, Any]:
    _check_archive(path, with_tensors)
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=not with_tensors)
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"{path} is not a wsseg checkpoint: it holds more than tensors and plain values, "
            "and loading that could run code."
        ) from error
    except (RuntimeError, ValueError, TypeError, LookupError, AttributeError, EOFError) as error:
        raise ValueError(f"{path} is not a wsseg checkpoint: PyTorch cannot read this archive.") from error

    description = checkpoint.get("wsseg") if isinstance(checkpoint, dict) else None
    if not isinstance(description, dict):
        raise ValueError(
            f"{path} is a PyTorch file, but not a wsseg checkpoint. "
            "Give the checkpoints/last.ckpt of a wsseg training run."
        )
    version = description.get("format_version")
    if type(version) is int and version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has checkpoint format {version}, and this wsseg reads formats up to {FORMAT_VERSION}. "
            "Upgrade wsseg to use it."
        )
    try:
        _check_description(description)
    except ValueError as error:
        raise ValueError(f"{path} is not a valid wsseg checkpoint: {error}") from error
    return dict(checkpoint)


def load_network(checkpoint: Mapping[str, Any], backbone: nn.Module | None = None) -> Network:
    """The trained network of a checkpoint from `read_checkpoint`, on the CPU and in eval mode."""
    description = checkpoint["wsseg"]
    # The initial weights are thrown away, so drawing them must not move the caller's random state.
    with torch.random.fork_rng(devices=[]), _WithoutInit() if backbone is None else contextlib.nullcontext():
        network = build_network(description["network"], len(description["classes"]), backbone)
    network.load_state_dict(_network_weights(checkpoint))
    return network.eval()


class _WithoutInit(TorchFunctionMode):
    """Layers keep their weights at zero: drawing them takes most of the time that building does."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is nn.init.kaiming_uniform_:
            return kwargs["tensor"].detach().zero_()
        return function(*args, **kwargs or {})


def load_predictor(
    checkpoint: Mapping[str, Any],
    device: str | torch.device | None = None,
    overrides: Mapping[str, Any] | None = None,
    backbone: nn.Module | None = None,
) -> Predictor:
    """A predictor with the checkpoint's test-time settings, but for the overrides that are not None."""
    description = checkpoint["wsseg"]
    settings = InferenceSettings.from_dict(description["inference"]).updated(overrides or {})
    device = choose_device(device)
    network = load_network(checkpoint, backbone).to(device)
    if device.type == "cuda":
        network.to(memory_format=torch.channels_last)
    if settings.sharpen:
        load_sam(device)  # or says why not, before the work starts
    pixels = PixelFormat.from_dict(description.get("pixels"))
    return Predictor(network, description["classes"], settings, pixels, description.get("image_side"))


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


def _check_archive(path: Path, with_tensors: bool) -> None:
    """Tell a cut or corrupted file from a foreign one. `torch.load` does not look at the checksums."""
    with path.open("rb") as file:
        start = file.read(len(_ZIP_SIGNATURE))
    if not _ZIP_SIGNATURE.startswith(start):
        raise ValueError(
            f"{path} is not a wsseg checkpoint. Give the checkpoints/last.ckpt of a wsseg training run."
        )
    damaged = f"{path} is truncated or damaged. Copy it again from the run that made it."
    try:
        with zipfile.ZipFile(path) as archive:
            entries = archive.infolist()
            # PyTorch neither compresses nor encrypts, so unpacking never takes more than the file's size.
            plain = all(
                entry.compress_type == zipfile.ZIP_STORED and not entry.flag_bits & 1 for entry in entries
            )
            fits = sum(entry.file_size for entry in entries) <= path.stat().st_size
            corrupted = plain and (not fits or (with_tensors and archive.testzip() is not None))
            for entry in entries if plain and fits and not with_tensors else ():
                if entry.filename.endswith(".pkl"):
                    archive.read(entry)  # raises if its checksum is wrong
    except (zipfile.BadZipFile, EOFError, NotImplementedError, UnicodeDecodeError) as error:
        raise ValueError(damaged) from error
    if not plain:
        raise ValueError(f"{path} is a compressed archive, not a wsseg checkpoint. Unpack it first.")
    if corrupted:
        raise ValueError(damaged)


def _check_description(description: dict[str, Any]) -> None:
    _check_plain(description)
    version = description.get("format_version")
    if type(version) is not int or version < 1:
        raise ValueError(f"its format version is {reprlib.repr(version)}.")
    kind: type
    for key, kind in (("network", dict), ("classes", list), ("inference", dict), ("config", dict)):
        if not isinstance(description.get(key), kind):
            raise ValueError(f"its {key!r} entry is missing or is not a {kind.__name__}.")
    classes = description["classes"]
    if not (
        1 <= len(classes) <= MAX_CLASSES
        and all(isinstance(name, str) for name in classes)
        and len(set(classes)) == len(classes)
    ):
        raise ValueError(f"its classes must be 1 to {MAX_CLASSES} different names.")
    InferenceSettings.from_dict(description["inference"])
    for key, kind in (("pixels", dict), ("image_side", int)):  # format 1 has neither
        if not isinstance(description.get(key), kind | None):
            raise ValueError(f"its {key!r} entry is not a {kind.__name__}.")
    PixelFormat.from_dict(description.get("pixels"))


def _check_plain(description: dict[str, Any]) -> None:
    """Only what JSON holds. The limits stop lists that contain themselves, or one another many times over."""
    level: list[object] = [description]
    count = 0
    for _ in range(_MAX_DESCRIPTION_DEPTH):
        children: list[object] = []
        for value in level:
            if isinstance(value, dict) and all(isinstance(key, str) for key in value):
                children.extend(value.values())
            elif isinstance(value, list):
                children.extend(value)
            elif not isinstance(value, str | int | float | None):
                raise ValueError(f"its description holds a {type(value).__name__} that is not a plain value.")
            if count + len(children) > _MAX_DESCRIPTION_VALUES:
                raise ValueError(f"its description has more than {_MAX_DESCRIPTION_VALUES:,} values.")
        count += len(children)
        level = children
    if level:
        raise ValueError(f"its description is nested more than {_MAX_DESCRIPTION_DEPTH} deep.")


def _check_weights(checkpoint: Mapping[str, Any], backbone: nn.Module | None) -> None:
    """The file must hold the whole network that it describes, so a small file cannot ask for much memory."""
    description = checkpoint["wsseg"]
    if not isinstance(checkpoint.get("state_dict"), dict):
        raise ValueError("it has no weights.")
    stored = _network_weights(checkpoint)
    with torch.device("meta"):
        expected = build_network(description["network"], len(description["classes"]), backbone).state_dict()
    if odd := sorted(stored.keys() ^ expected.keys()):
        raise ValueError(f"its weights and its architecture differ in {reprlib.repr(odd[0])}.")
    storages = {}
    for name, weight in stored.items():
        dense = isinstance(weight, Tensor) and weight.layout == torch.strided and weight.is_cpu
        if not dense or weight.shape != expected[name].shape:
            raise ValueError(f"its weight {name!r} is not a tensor of shape {tuple(expected[name].shape)}.")
        storages[weight.untyped_storage().data_ptr()] = weight.untyped_storage().nbytes()
    if sum(weight.numel() for weight in stored.values()) > sum(storages.values()):
        raise ValueError("its weights claim more values than the file holds.")
    for name, weight in stored.items():
        if not (weight.sum().isfinite() or weight.isfinite().all()):  # The sum is quicker, but may overflow.
            raise ValueError(f"its weight {name!r} is not finite.")


def _network_weights(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name.removeprefix(WEIGHT_PREFIX): weight
        for name, weight in checkpoint["state_dict"].items()
        if isinstance(name, str) and name.startswith(WEIGHT_PREFIX)
    }
