"""provenance.json: what a run was made from, with one entry for each launch."""

import datetime
import hashlib
import importlib.metadata
import json
import platform
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from wsseg.checkpoint import WEIGHT_PREFIX, read_checkpoint
from wsseg.config.inference import InferenceSettings
from wsseg.ops import backend_for

PACKAGES = (
    "wsseg", "torch", "torchvision", "lightning", "hydra-core", "numpy", "pillow", "transformers", "wandb",
)  # fmt: skip
SOURCE_ROOT = Path(__file__).resolve().parents[3]


def describe_machine(device: torch.device, num_ranks: int, precision: str) -> dict[str, Any]:
    """What decides a run's bits, besides its config and data. Builds the kernels if the run will use them."""
    on_gpu = device.type == "cuda"
    return {
        "device": torch.cuda.get_device_name(device)
        if on_gpu
        else f"CPU ({platform.machine()}, {torch.backends.cpu.get_cpu_capability()})",
        "ranks": num_ranks,
        "cpu_threads": None if on_gpu else torch.get_num_threads(),
        "precision": precision,
        "ops": backend_for(device),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda if on_gpu else None,
        "cudnn": torch.backends.cudnn.version() if on_gpu else None,
    }


def describe_launch(command: str, first_step: int, machine: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "time": datetime.datetime.now().astimezone().isoformat(timespec="seconds"),
        "command": command,
        "directory": str(Path.cwd()),
        "first_step": first_step,
        **machine,
        "platform": platform.platform(),
        "python": platform.python_version(),
        "packages": {name: _version(name) for name in PACKAGES},
        "git": _source_commit(),
    }


def fingerprint_teacher(path: str) -> str:
    checkpoint = read_checkpoint(path)
    # Settings that came after the first seven count only when set, so that earlier runs still resume.
    plain = InferenceSettings(size=1).as_dict()
    settings = InferenceSettings.from_dict(checkpoint["wsseg"]["inference"]).as_dict().items()
    counted = {
        key: value for number, (key, value) in enumerate(settings) if number < 7 or value != plain[key]
    }
    digest = hashlib.sha256(json.dumps(counted).encode())
    for name, weight in checkpoint["state_dict"].items():  # in the file's order, which no later code changes
        if name.startswith(WEIGHT_PREFIX):
            digest.update(weight.contiguous().numpy().tobytes())
    return digest.hexdigest()[:16]


def read_provenance(path: Path) -> dict[str, Any]:
    """An earlier launch's record; empty if it was killed before it wrote one."""
    if not path.exists():
        return {}
    try:
        record = json.loads(path.read_bytes())
        return {key: record[key] for key in ("run_id", "launches")}
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"{path} has been changed since the run wrote it. Move it away to resume."
        ) from error


def as_json(content: Mapping[str, Any]) -> bytes:
    return (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode(errors="backslashreplace")


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _source_commit() -> dict[str, Any] | None:
    """wsseg's own commit: the checkout's, or the one that pip installed from a git URL."""
    try:
        if (SOURCE_ROOT / ".git").exists():
            return {"commit": _git("rev-parse", "HEAD"), "modified": bool(_git("status", "--porcelain"))}
        origin = json.loads(importlib.metadata.distribution("wsseg").read_text("direct_url.json") or "{}")
        return {"commit": origin["vcs_info"]["commit_id"], "modified": False}
    except (OSError, subprocess.SubprocessError, importlib.metadata.PackageNotFoundError, KeyError):
        return None


def _git(*arguments: str) -> str:
    command = ["git", "--no-optional-locks", "-C", str(SOURCE_ROOT), *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=10).stdout.strip()
