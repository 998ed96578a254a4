"""The keys of `wsseg-train`, but for those of the data, the model, the method and inference."""

import dataclasses
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Annotated, Any, ClassVar, Literal, Self

from wsseg.config.command import OpsKey, OutputKeys, Values, section, with_reader
from wsseg.config.data import DATA_SETTINGS, data_settings
from wsseg.config.fields import Auto, NonNegative, PositiveCount, Range, Settings
from wsseg.config.inference import InferenceSettings
from wsseg.config.method import MethodSettings, Target
from wsseg.config.model import ModelSettings

# They belong to one launch, so no saved config holds them.
LAUNCH_KEYS = ("out", "overwrite", "resume")

PRECISIONS = {"32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed"}  # short names, and Lightning's
_REFUSED_ARGUMENTS = {
    **dict.fromkeys(
        ("max_epochs", "min_epochs", "min_steps", "limit_train_batches", "overfit_batches", "fast_dev_run"),
        "a run is counted in steps; set trainer.max_steps",
    ),
    **dict.fromkeys(
        ("check_val_every_n_epoch", "reload_dataloaders_every_n_epochs"),
        "a run has no epochs; to validate on the way, set +trainer.val_check_interval",
    ),
    **dict.fromkeys(
        ("plugins", "barebones", "use_distributed_sampler", "model_registry"), "exact resume depends on it"
    ),
    "callbacks": "give them with callbacks=",
    "logger": "choose one with logger=",
    "default_root_dir": "choose the folder with out=",
    "enable_checkpointing": "set checkpoint.every_n_steps",
}


@dataclass(frozen=True)
class TrainerSettings(Settings):
    section: ClassVar[str] = "trainer"

    max_steps: Annotated[int, Range(1, 10**9)] | Auto | None = None
    """The run's length. Left open, it fits the method, the device and the number of images."""
    max_time: str | dict[str, float] | None = None
    """As DD:HH:MM:SS. Each launch ends after this long, with a checkpoint and a score."""
    accelerator: Literal["auto", "gpu", "cuda", "cpu"] = "auto"
    """`auto` is the GPU if there is one."""
    devices: int | tuple[int, ...] | Auto = 1
    """On each node: a count, a list of GPUs, or -1 for all."""
    num_nodes: PositiveCount = 1
    """Set by torchrun or srun."""
    strategy: Literal["auto", "ddp"] = "auto"
    """Several devices always use DDP."""
    precision: str | int = "auto"
    """`bf16-mixed`, `16-mixed`, `32` or `bf16-true`. `auto`: the first that the GPU has; 32 on the CPU."""
    deterministic: bool | Literal["warn"] = False
    """The same bits on every GPU run."""
    benchmark: bool = False
    """Let cuDNN time its algorithms first."""
    cuda_graph: bool = True
    """On a GPU, record each phase's step once and replay it. Turn it off for hooks and debuggers."""
    sync_batchnorm: bool = True
    """Pool the norm layers' statistics over the ranks."""
    accumulate_grad_batches: PositiveCount = 1
    """Batches for each step."""
    gradient_clip_val: NonNegative | None = None
    """The largest norm of the gradient."""
    log_every_n_steps: PositiveCount = 50
    """Steps between two rows of `metrics.csv`."""
    enable_progress_bar: bool = True
    """Show progress while training."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if str(self.precision) not in ("auto", *PRECISIONS, *PRECISIONS.values(), "bf16-true"):
            raise ValueError(
                "trainer.precision must be auto, bf16-mixed, bf16-true, 16-mixed or 32, "
                f"but is {self.precision!r}."
            )
        self.max_seconds()

    @classmethod
    def among(cls, values: Mapping[str, Any]) -> Self:
        """From a `trainer` config, whose other keys are for Lightning."""
        for key in values.keys() & _REFUSED_ARGUMENTS.keys():
            raise ValueError(f"trainer.{key} cannot be set: {_REFUSED_ARGUMENTS[key]}.")
        return cls(
            **{each.name: values[each.name] for each in dataclasses.fields(cls) if each.name in values}
        )

    def max_seconds(self) -> float:
        time, units = self.max_time, ("days", "hours", "minutes", "seconds")
        if time is None:
            return math.inf
        if isinstance(time, str) and re.fullmatch(r"\d+(:\d+){3}", time):
            time = dict(zip(units, map(float, time.split(":")), strict=True))
        if isinstance(time, str) or not time.keys() <= set(units):
            raise ValueError(
                f"trainer.max_time must be DD:HH:MM:SS, as in 00:00:05:00 for five minutes, but is {time!r}."
            )
        return timedelta(**time).total_seconds()


@dataclass(frozen=True)
class LoggerSettings(Settings):
    section: ClassVar[str] = "logger"

    name: Literal["wandb", "csv", "tensorboard"] = "wandb"
    """Which `logger=` sets. Every run also writes `metrics.csv`."""


@dataclass(frozen=True)
class WandbSettings(LoggerSettings):
    offline: bool = True
    """False: upload as the run goes. That needs `WANDB_API_KEY`, or an earlier `wandb login`."""
    project: str | None = field(default=None, metadata={"variable": "WANDB_PROJECT"})
    """null: `WANDB_PROJECT`, or else `wsseg`."""
    entity: str | None = field(default=None, metadata={"variable": "WANDB_ENTITY"})
    """null: `WANDB_ENTITY`, or else your own."""
    group: str | None = field(default=None, metadata={"variable": "WANDB_RUN_GROUP"})
    """null: `WANDB_RUN_GROUP`, or else one group for a `--multirun` sweep."""
    run_name: str | None = field(default=None, metadata={"variable": "WANDB_NAME"})
    """null: `WANDB_NAME`, or else the name of the run's folder."""


LOGGERS = {"csv": LoggerSettings, "tensorboard": LoggerSettings, "wandb": WandbSettings}


@dataclass(frozen=True)
class CheckpointSettings(Settings):
    section: ClassVar[str] = "checkpoint"

    every_n_steps: PositiveCount | None = None
    """Steps between two saves. null: about once a minute. The last step is always saved."""


@dataclass(frozen=True, kw_only=True)
class TrainSettings(OpsKey, OutputKeys):
    inputs: ClassVar = ("teacher", "init")

    resume: str | None = None
    """A run's folder, or a checkpoint, to go on from with its own config. `out` may name a new folder."""
    seed: Annotated[int, Range(0, 2**63 - 1)] = 0
    """Of the first weights, the order of the images and their augmentation."""
    teacher: str | None = None
    """A checkpoint or run with the same classes, whose maps are distilled."""
    init: str | None = None
    """A checkpoint or run whose weights to start from. Classes are matched by name, and may come or go."""
    callbacks: dict[str, Any] | list[Target] | None = None
    """Lightning callbacks, by name or in a list, each given by `_target_`."""
    checkpoint: CheckpointSettings = field(default_factory=CheckpointSettings)
    data: Values = section(DATA_SETTINGS)
    """The images and their labels. With no `data=`, it is `folder` for a `data.root`, and else `shapes`."""
    model: Values = section(ModelSettings, open_values=True)
    """The network. What you leave open is chosen for the backbone."""
    method: Values = section(MethodSettings, open_values=True)
    """How it learns. What you leave open is chosen for the backbone."""
    inference: Values = section(InferenceSettings, open_values=True)
    """How the run is scored, and how its checkpoint predicts."""
    trainer: Values = section(TrainerSettings, open_keys=True)
    """Arguments of Lightning's Trainer. Add others with a plus sign: `+trainer.profiler=simple`."""
    logger: Values = section(LOGGERS, open_keys=True)
    """Where figures go: one of ours, or a logger given by `_target_`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        TrainerSettings.among(self.trainer)
        if self.resume is None:  # A resumed run names the reader.
            data_settings(with_reader(self.data))


def with_defaults(config: Mapping[str, Any]) -> Values:
    """Every key of a run, but for the launch's own and those that `resolve` fills."""
    own = TrainSettings().as_dict()
    config = {key: value for key, value in (own | dict(config)).items() if key not in LAUNCH_KEYS}
    data = data_settings(with_reader(config["data"])).as_dict()
    return config | {
        "checkpoint": own["checkpoint"] | config["checkpoint"],
        "data": data | {"num_workers": None} if data["num_workers"] == "auto" else data,
        "trainer": TrainerSettings.among(config["trainer"]).as_dict() | config["trainer"],
        "logger": _logger(config["logger"]),
    }


def _logger(given: Values) -> Values:
    if "_target_" in given:  # An earlier `logger=csv` names no argument of the user's.
        return {key: value for key, value in given.items() if key != "name" or value not in LOGGERS}
    settings = LOGGERS[LoggerSettings(given.get("name", "wandb")).name]
    logger = settings().as_dict() | given
    # What a variable says is written down, so that a later launch keeps to it.
    for each in dataclasses.fields(settings):
        if "variable" in each.metadata and logger[each.name] is None:
            logger[each.name] = os.environ.get(each.metadata["variable"]) or None
    return logger
