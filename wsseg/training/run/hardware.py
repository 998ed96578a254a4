"""From the `trainer` config to the devices and the precision of a run."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.accelerators import CPUAccelerator, CUDAAccelerator

from wsseg.config.run import PRECISIONS

FIRST_CAPABILITY_WITH_BF16 = (8, 0)


@dataclass(frozen=True)
class Hardware:
    devices: tuple[torch.device, ...]  # one for each rank on this node
    num_nodes: int
    precision: str

    @property
    def on_gpu(self) -> bool:
        return self.devices[0].type == "cuda"

    @property
    def num_ranks(self) -> int:
        return len(self.devices) * self.num_nodes


def choose_hardware(settings: Mapping[str, Any], launcher: Mapping[str, str] | None = None) -> Hardware:
    """Under torchrun or srun, the `launcher`'s variables say how many processes and nodes there are."""
    accelerator, wanted, num_nodes = settings["accelerator"], settings["devices"], settings["num_nodes"]
    on_gpu = accelerator != "cpu" and torch.cuda.is_available()
    if accelerator in ("gpu", "cuda") and not on_gpu:
        raise ValueError(f"trainer.accelerator is {accelerator}, but PyTorch finds no GPU. Use auto or cpu.")

    if launcher:
        per_node = int(launcher["LOCAL_WORLD_SIZE"])
        num_nodes = int(launcher["WORLD_SIZE"]) // per_node
        wanted = wanted if isinstance(wanted, list) and len(wanted) == per_node else per_node
    elif num_nodes != 1:
        raise ValueError(
            f"trainer.num_nodes is {num_nodes}. Start a run on several nodes with torchrun or srun, "
            "or set trainer.num_nodes=1."
        )
    devices = _devices(wanted, on_gpu)
    return Hardware(devices, num_nodes, _precision(settings["precision"], devices))


def _devices(wanted: Any, on_gpu: bool) -> tuple[torch.device, ...]:
    if wanted in ("auto", -1):
        wanted = torch.cuda.device_count() if on_gpu else 1
    accelerator = CUDAAccelerator() if on_gpu else CPUAccelerator()
    with contextlib.suppress(MisconfigurationException, TypeError, ValueError):
        if parsed := accelerator.parse_devices(wanted):
            return tuple(accelerator.get_parallel_devices(parsed))  # type: ignore[arg-type]
    allowed = (
        f"a count or a list of the {torch.cuda.device_count()} GPUs that PyTorch finds"
        if on_gpu
        else "a number of processes, as this run is on the CPU"
    )
    raise ValueError(f"trainer.devices is {wanted!r}, but must be {allowed}.")


def _precision(wanted: Any, devices: tuple[torch.device, ...]) -> str:
    if wanted != "auto":
        precision = PRECISIONS.get(str(wanted), wanted)
        if precision == "16-mixed" and devices[0].type == "cpu":
            raise ValueError(f"trainer.precision={wanted} needs a GPU. On the CPU, use auto or bf16-mixed.")
        return precision
    if devices[0].type == "cpu":
        return "32-true"
    oldest = min(torch.cuda.get_device_capability(device) for device in devices)
    return "bf16-mixed" if oldest >= FIRST_CAPABILITY_WITH_BF16 else "16-mixed"
