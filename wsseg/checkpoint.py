"""The checkpoint: what wsseg adds to Lightning's file, reading it without trusting it, and older formats."""

import dataclasses
import json
import os
import pickle
import reprlib
import warnings
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Annotated, Any

import torch
import yaml
from torch import Tensor

from wsseg.config import migrations
from wsseg.config.fields import PositiveCount, Range, Settings
from wsseg.config.inference import InferenceSettings
from wsseg.files import writing_atomically

FORMAT_VERSION = 3
WEIGHT_PREFIX = "network."

Checkpoint = dict[str, Any]

# Our own last checkpoint, then where Lightning's ModelCheckpoint writes, from its folder up to the Trainer's.
_PLACES = (
    "checkpoints/last.ckpt",
    "last.ckpt",
    "*.ckpt",
    "checkpoints/*.ckpt",
    "*/checkpoints/*.ckpt",
    "*/version_*/checkpoints/*.ckpt",
)
_ZIP_SIGNATURE = b"PK\x03\x04"
_MAX_VALUES, _MAX_DEPTH = 100_000, 32  # of a description


@dataclasses.dataclass(frozen=True)
class _Presence(Settings):
    rules: list[Annotated[list[float], Range(4, 4)] | None]
    fitted_on: str


@dataclasses.dataclass(frozen=True)
class _Description(Settings):
    """The entry "wsseg": all that prediction needs besides the weights."""

    format_version: PositiveCount
    network: dict[str, Any]
    classes: Annotated[list[str], Range(1, 254)]
    inference: InferenceSettings
    config: dict[str, Any]
    pixels: dict[str, Any]
    image_side: PositiveCount | None
    presence: _Presence | None
    findings: dict[str, Any]
    reduces_jpegs: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(set(self.classes)) < len(self.classes):
            raise ValueError("its classes must have different names.")
        if self.presence and len(self.presence.rules) != len(self.classes):
            raise ValueError("it must have one presence rule for each class.")


def describe(
    spec: Mapping[str, Any],
    classes: Sequence[str],
    settings: InferenceSettings,
    config: Mapping[str, Any],
    *,
    pixels: Mapping[str, Any] | None = None,
    image_side: int | None = None,
    presence: Mapping[str, Any] | None = None,
    findings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """A checkpoint's entry "wsseg", as plain values and with no absolute path.

    Args:
        spec: The network's.
        classes: In mask order.
        settings: The test-time settings.
        config: The run's.
        pixels: The training set's `PixelFormat.as_dict()`.
        image_side: The typical long side of its images.
        presence: What calibration fitted.
        findings: What the seeds' fit found out.
    """
    description = {
        "format_version": FORMAT_VERSION,
        "network": spec,
        "classes": classes,
        "inference": settings.as_dict(),
        "config": without_absolute_paths(config),
        "pixels": pixels or {},
        "image_side": image_side,
        "presence": presence,
        "findings": findings or {},
    }
    # The round trip copies, and fails now on any object that would make the file unloadable later.
    return json.loads(json.dumps(description))


def read_checkpoint(path: str | os.PathLike[str], *, lazily: bool = False) -> Checkpoint:
    """A checkpoint on the CPU, checked and in today's format. "written_format" is that of the file.

    Its strings are a stranger's text: pass none of them to OmegaConf, which would resolve `${...}`.

    Args:
        path: The file, or the folder of a run. Inside that folder, the config's paths are absolute again.
        lazily: For the description alone. Tensors are then mapped and not read, nor checked.
    """
    path = find_checkpoint(path)
    checkpoint = _load(path, lazily)
    version = checkpoint["wsseg"].get("format_version")
    if type(version) is int and version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has checkpoint format {version}, and this wsseg reads formats up to {FORMAT_VERSION}. "
            "Upgrade wsseg to use it."
        )
    try:
        _check_plain(checkpoint["wsseg"])
        migrate(checkpoint)
        _Description.from_dict(checkpoint["wsseg"])
        if not lazily:
            _check_weights(checkpoint)
    except (ValueError, TypeError, LookupError, AttributeError) as error:  # the others from a migration
        raise ValueError(f"{path} is not a valid wsseg checkpoint: {error}") from error
    if path.parent.name == "checkpoints" and (run_config := path.parent.parent / "config.yaml").is_file():
        _restore_paths(checkpoint["wsseg"]["config"], run_config)
    return checkpoint


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """Save what `read_checkpoint` gave, perhaps changed since, whole or not at all."""
    description = checkpoint["wsseg"] | {"config": without_absolute_paths(checkpoint["wsseg"]["config"])}
    entries = {key: value for key, value in checkpoint.items() if key != "written_format"}
    with writing_atomically(path) as file:
        torch.save(entries | {"wsseg": description}, file)


def find_checkpoint(path: str | os.PathLike[str]) -> Path:
    """The file that `path` stands for: itself, or the last checkpoint of the run in that folder."""
    path, advice = Path(path).expanduser(), "Give a .ckpt file or the folder of a training run."
    if path.is_file():
        return path
    if not path.is_dir():
        raise FileNotFoundError(f"No checkpoint at {path}. {advice}")
    for pattern in _PLACES:
        if found := sorted(path.glob(pattern)):
            newest = max(found, key=lambda file: file.stat().st_mtime_ns)
            if len(found) > 1:
                warnings.warn(
                    f"{path} holds {len(found)} checkpoints. Using the newest: {newest}", stacklevel=2
                )
            return newest
    raise FileNotFoundError(f"{path} holds no checkpoints. {advice}")


def network_weights(checkpoint: Mapping[str, Any]) -> dict[str, Tensor]:
    return {
        name.removeprefix(WEIGHT_PREFIX): weight
        for name, weight in checkpoint["state_dict"].items()
        if name.startswith(WEIGHT_PREFIX)
    }


# Older formats

_FORMAT_1_PIXELS = {"range": [0, 65535], "bands": None, "tiff_alpha": True, "no_data": "stored"}


def migrate(checkpoint: Checkpoint) -> None:
    """Bring a loaded checkpoint to today's format, in place. No other code knows of older ones."""
    description = checkpoint["wsseg"]
    checkpoint.setdefault("written_format", description["format_version"])
    for version, migration in enumerate((_from_format_1, _from_format_2), start=1):
        if description["format_version"] == version:
            migration(checkpoint)
            description["format_version"] += 1


def _from_format_1(checkpoint: Checkpoint) -> None:
    """wsseg 0.1 to format 2."""
    description = checkpoint["wsseg"]
    description["config"] = migrations.from_format_1(description["config"])
    description |= {"pixels": dict(_FORMAT_1_PIXELS), "image_side": None, "reduces_jpegs": False}
    description["inference"] |= {"background": True, "tile": None, "sharpen": None}
    description["inference"] |= {"min_region": 0.0, "stretch": False}


def _from_format_2(checkpoint: Checkpoint) -> None:
    """wsseg 0.2 to format 3."""
    description = checkpoint["wsseg"]
    description |= {"presence": None, "findings": {}}
    description["network"]["smoothing_area"] = 0.0
    if description["pixels"] is None or description["pixels"].pop("legacy", False):  # begun in format 1
        description["pixels"] = dict(_FORMAT_1_PIXELS)
    description["pixels"].setdefault("no_data", "black")
    description["config"] = migrations.from_format_2(description["config"])


# Paths


def without_absolute_paths(value: Any) -> Any:
    """A copy of plain values that tells nothing of this machine's folders, as a checkpoint may be sent on.

    A path becomes relative to the working folder or, if the two share only the root, ".../<its name>".
    """
    if isinstance(value, Mapping):
        return {key: without_absolute_paths(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_absolute_paths(item) for item in value]
    if not _is_local_path(value):
        return value
    is_near = PurePath(value).parts[:2] == Path.cwd().parts[:2]
    return os.path.relpath(value) if is_near else f".../{PurePath(value).name}"


def _is_local_path(value: Any) -> bool:
    """A separator such as "/", or a tag such as "/m/01g317", is none."""
    top = PurePath(value).parts[:2] if isinstance(value, str) and os.path.isabs(value) else ()
    return len(top) == 2 and os.path.exists(PurePath(*top))


def _restore_paths(config: dict[str, Any], run_config: Path) -> None:
    """A run's config.yaml stays on its machine, and has the paths in full."""

    def restored(stored: Any, full: Any) -> Any:
        if isinstance(stored, dict) and isinstance(full, dict):
            return {key: restored(value, full.get(key)) for key, value in stored.items()}
        if isinstance(stored, list) and isinstance(full, list) and len(stored) == len(full):
            return list(map(restored, stored, full))
        if isinstance(stored, str) and isinstance(full, str) and os.path.isabs(full):
            return full.replace("\\${", "${")  # as OmegaConf escapes it
        return stored

    try:
        config |= restored(config, yaml.safe_load(run_config.read_bytes()))
    except yaml.YAMLError:
        warnings.warn(f"{run_config} is not valid YAML, so its paths are not used.", stacklevel=3)


# Checks


def _load(path: Path, lazily: bool) -> Checkpoint:
    foreign = f"{path} is not a wsseg checkpoint"
    advice = "Give the checkpoints/last.ckpt of a wsseg training run."
    with path.open("rb") as file:
        if not _ZIP_SIGNATURE.startswith(file.read(len(_ZIP_SIGNATURE))):
            raise ValueError(f"{foreign}. {advice}")
    _check_archive(path, lazily)
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=lazily)
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"{foreign}: it holds more than tensors and plain values, and loading that could run code."
        ) from error
    except (RuntimeError, ValueError, TypeError, LookupError, AttributeError, EOFError) as error:
        raise ValueError(f"{foreign}: PyTorch cannot read this archive.") from error
    if not (isinstance(checkpoint, dict) and isinstance(checkpoint.get("wsseg"), dict)):
        raise ValueError(f"{path} is a PyTorch file, but not a wsseg checkpoint. {advice}")
    return checkpoint


def _check_archive(path: Path, lazily: bool) -> None:
    """`torch.load` does not look at the checksums."""
    try:
        with zipfile.ZipFile(path) as archive:
            entries = archive.infolist()
            # PyTorch neither compresses nor encrypts, so unpacking never takes more than the file's size.
            if any(entry.compress_type != zipfile.ZIP_STORED or entry.flag_bits & 1 for entry in entries):
                raise ValueError(f"{path} is a compressed archive, not a wsseg checkpoint. Unpack it first.")
            if sum(entry.file_size for entry in entries) > path.stat().st_size:
                raise zipfile.BadZipFile
            for entry in entries:
                if not lazily or entry.filename.endswith(".pkl"):
                    archive.read(entry)  # raises if its checksum is wrong
    except (zipfile.BadZipFile, EOFError, NotImplementedError, UnicodeDecodeError) as error:
        raise ValueError(
            f"{path} is truncated or damaged. Copy it again from the run that made it."
        ) from error


def _check_plain(description: dict[str, Any]) -> None:
    """Only what JSON holds. The limits stop lists that contain themselves, or one another many times over."""
    pending: list[tuple[object, int]] = [(description, 0)]
    for _ in range(_MAX_VALUES):
        if not pending:
            return
        value, depth = pending.pop()
        if depth > _MAX_DEPTH:
            raise ValueError(f"its description is nested more than {_MAX_DEPTH} deep.")
        if isinstance(value, dict) and all(isinstance(key, str) for key in value):
            value = list(value.values())
        if isinstance(value, list):
            pending += [(item, depth + 1) for item in value[:_MAX_VALUES]]
        elif not isinstance(value, str | int | float | None):
            raise ValueError(f"its description holds a {type(value).__name__} that is not a plain value.")
    raise ValueError(f"its description has more than {_MAX_VALUES:,} values.")


def _check_weights(checkpoint: Checkpoint) -> None:
    """The file must hold every value of its weights, so that a small file cannot ask for much memory."""
    if not isinstance(checkpoint.get("state_dict"), dict):
        raise ValueError("it has no weights.")
    weights = network_weights(checkpoint)
    for name, weight in weights.items():
        if not (isinstance(weight, Tensor) and weight.layout == torch.strided and weight.is_cpu):
            raise ValueError(f"its weight {reprlib.repr(name)} is not a plain tensor.")
    storages = {weight.untyped_storage().data_ptr(): weight.untyped_storage() for weight in weights.values()}
    if sum(map(Tensor.numel, weights.values())) > sum(storage.nbytes() for storage in storages.values()):
        raise ValueError("its weights claim more values than the file holds.")
    for name, weight in weights.items():
        if not (weight.sum().isfinite() or weight.isfinite().all()):  # the sum is quicker, but may overflow
            raise ValueError(f"its weight {name!r} is not finite.")
