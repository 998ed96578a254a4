"""A stock Trainer from the `trainer` config."""

import contextlib
import logging
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.utils.deterministic
from lightning.fabric.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.strategies import DDPStrategy
from torch.nn.parallel import DistributedDataParallel

from wsseg.nn import InPlaceABN, convert_sync_abn
from wsseg.training.run.callbacks import AtomicCheckpointIO
from wsseg.training.run.hardware import Hardware

# Carried out by wsseg's own code rather than passed on.
_HANDLED_HERE = ("max_time", "sync_batchnorm", "strategy", "cuda_graph")
# Some phases leave a head unused. Looking for that also fixes DDP's buckets for the whole run, so that a
# resumed run adds its gradients in the order of the unbroken one. Views spare a copy of each gradient.
_DDP: dict[str, Any] = {"find_unused_parameters": True, "gradient_as_bucket_view": True}
_CHATTY_LOGGERS = (
    "lightning.pytorch.utilities.rank_zero",
    "lightning.fabric.utilities.rank_zero",
    "lightning.pytorch.accelerators.cuda",
)


class _KeepPooledStatistics(Callback):
    """Pooled statistics are the same on all ranks, so DDP need not send rank 0's in each step."""

    def setup(self, trainer: Trainer, module: torch.nn.Module, stage: str) -> None:
        names = [
            name
            for prefix, layer in module.named_modules()
            if isinstance(layer, InPlaceABN | torch.nn.SyncBatchNorm)
            for name, _ in layer.named_buffers(prefix)
        ]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, names)


def pool_norm_statistics(module: torch.nn.Module, hardware: Hardware) -> None:
    """Lightning's and torch's conversions would drop the activations within our layers and timm's."""
    convert_sync_abn(module)
    if hardware.on_gpu:  # Synced plain layers have no CPU form.
        from timm.layers import convert_sync_batchnorm

        convert_sync_batchnorm(module)


def users_callbacks(given: Any, val_has_masks: bool) -> list[Callback]:
    """What the key `callbacks` built: nothing, one, a list or a dict of them."""
    listed = given.values() if isinstance(given, dict) else given if isinstance(given, list) else [given]
    callbacks = [callback for callback in listed if callback is not None]
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise ValueError(f"callbacks must each have a Lightning callback as _target_, got {callback!r}.")
        if getattr(callback, "monitor", None) == "val/miou" and not val_has_masks:
            raise ValueError("A callback monitors val/miou, but val has no masks. Monitor val/tag_map.")
    return callbacks


def build_trainer(
    settings: Mapping[str, Any],
    hardware: Hardware,
    callbacks: Sequence[Callback],
    resumed: dict[str, Any] | None = None,
    ddp: bool = False,
) -> Trainer:
    """A trainer with no loggers yet. It sets torch's flags: build it inside `training_flags`.

    With `ddp`, even a lone rank runs under DDP, which shows what that costs.
    """
    watched = any(str(getattr(callback, "monitor", "")).startswith("val/") for callback in callbacks)
    steps = max(settings["max_steps"] // 10, 1) if watched else settings["max_steps"]
    several = hardware.num_ranks > 1
    if (several or ddp) and settings["sync_batchnorm"]:
        callbacks = [_KeepPooledStatistics(), *callbacks]
    arguments: dict[str, Any] = {
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
        "limit_val_batches": None if watched or "val_check_interval" in settings else 0,
        "val_check_interval": steps * settings["accumulate_grad_batches"],
        **{key: value for key, value in settings.items() if key not in _HANDLED_HERE},
        "check_val_every_n_epoch": None,
        "accelerator": "cuda" if hardware.on_gpu else "cpu",
        "devices": [gpu.index for gpu in hardware.devices] if hardware.on_gpu else len(hardware.devices),
        "num_nodes": hardware.num_nodes,
        "precision": hardware.precision,
        "strategy": DDPStrategy(**_DDP) if several or ddp else "auto",
        "plugins": [
            TorchElasticEnvironment() if several else LightningEnvironment(),
            AtomicCheckpointIO(resumed),
        ],
        "callbacks": list(callbacks),
        "logger": False,
        "enable_checkpointing": any(isinstance(callback, Checkpoint) for callback in callbacks),
        "enable_progress_bar": any(isinstance(callback, ProgressBar) for callback in callbacks),
        "enable_autolog_hparams": False,
        "use_distributed_sampler": False,
    }
    try:
        return Trainer(**arguments)
    except (MisconfigurationException, TypeError) as error:
        raise ValueError(f"Lightning refuses the trainer settings: {error}") from error


@contextlib.contextmanager
def training_flags() -> Iterator[None]:
    """Undo the process-wide settings of a trainer, so that scoring runs as it does in wsseg-evaluate."""
    deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    benchmark = torch.backends.cudnn.benchmark
    flags: Any = torch.utils.deterministic
    fill = flags.fill_uninitialized_memory
    workspace = os.environ.get("CUBLAS_WORKSPACE_CONFIG")
    levels = {logger: logger.level for logger in map(logging.getLogger, _CHATTY_LOGGERS)}

    # Deterministic mode would write NaN into every new tensor: one more pass over memory for each op.
    flags.fill_uninitialized_memory = False
    for logger in levels:
        logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            # Lightning's hints about workers, frozen layers and its own use of torch do not apply to users.
            warnings.filterwarnings("ignore", category=PossibleUserWarning)
            warnings.filterwarnings(
                "ignore", ".*(LeafSpec|not supported by the model summary|exists and is not empty)"
            )
            yield
    finally:
        if (deterministic, warn_only) != (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        ):
            torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)
        torch.backends.cudnn.benchmark = benchmark
        flags.fill_uninitialized_memory = fill
        if workspace is None:
            os.environ.pop("CUBLAS_WORKSPACE_CONFIG", None)
        for logger, level in levels.items():
            logger.setLevel(level)
