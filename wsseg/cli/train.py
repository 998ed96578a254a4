"""wsseg-train: learn masks from tagged images."""

from __future__ import annotations

import functools
import os
import pickle
import shlex
import signal
import sys
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import wsseg
from wsseg.cli.command import Command, Job, import_quickly
from wsseg.cli.compose import to_yaml
from wsseg.cli.parts import build_part, noting_faulty_parts
from wsseg.cli.train_config import (
    new_config,
    preview,
    requested_config,
    resolved,
    resumed_config,
    without_nulls,
)
from wsseg.config.command import Values, merged
from wsseg.config.resolve import Facts
from wsseg.config.run import TrainerSettings, TrainSettings, with_defaults
from wsseg.progress import showing_progress
from wsseg.training.run.folder import Resumed, RunFolder, check_out, find_resumed, is_first_rank
from wsseg.workers import CAN_FORK, Workers, available_cores

if TYPE_CHECKING:
    from wsseg.data import PhotoSet
    from wsseg.inference.predictor import Predictor
    from wsseg.training.run.plan import Plan

__all__ = ["main", "requested_config", "train"]

ABOUT = """
Train on images and their tags, then score. Writes checkpoints/last.ckpt, metrics.json and pictures.

examples:
  wsseg-train
  wsseg-train data.root=my_images out=outputs/mine
  wsseg-train experiment=voc_dinov2 data.root=VOCdevkit
  wsseg-train experiment=voc_resnet50_taught data.root=VOCdevkit teacher=outputs/dinov2
  wsseg-train resume=outputs/mine
  wsseg-train --multirun seed=0,1,2
  wsseg-train --config-dir outputs/mine --config-name config out=outputs/again
"""
_SPLITS = ("train", "val")


def train(
    data: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    overrides: Sequence[str] = (),
) -> Predictor:
    """Run the train command in this process, and open the model that it saved.

    Args:
        data: the folder of tagged images, as `data.root`. None leaves the data to `overrides`.
        out: the run's folder. The default is outputs/train/<time>.
        overrides: further arguments of the command, such as "seed=1" or "data=voc".

    Raises what the command would report, such as ValueError or FileNotFoundError.

    Example:
        >>> model = wsseg.train("images", out="runs/mine", overrides=["seed=1"])
    """
    if isinstance(overrides, str):
        raise TypeError(f"overrides takes a list, such as [{overrides!r}].")
    paths = [f"{key}={os.fspath(path)}" for key, path in (("data.root", data), ("out", out)) if path]
    flags, files, arguments = main.parse([*overrides, *paths])
    if flags.multirun or flags.cfg or flags.help:
        raise ValueError("wsseg.train makes one run. Use the command for --multirun, --cfg and --help.")
    job = main.prepare(files, arguments)
    try:
        with main.running():
            folder, _, config = _train(job)
    except SystemExit as stop:
        raise (KeyboardInterrupt if stop.code == 128 + signal.SIGINT else stop) from None
    return wsseg.load(folder, backbone=build_part(config, "model.backbone"))


class _Data(NamedTuple):
    images: PhotoSet
    warnings: Sequence[str]
    fingerprints: dict[str, str]  # of each split


def _train(job: Job[TrainSettings]) -> tuple[Path, float | None, Values]:
    """Returns the run's folder, its score and its config."""
    resumed, requested = _resumed(job.settings), new_config(job.config)
    config = with_defaults(resumed_config(requested, resumed) if any(resumed) else requested)
    out = Path(job.settings.out) if job.settings.out else resumed.out
    if out is not None and is_first_rank():
        check_out(out, job.settings.overwrite, resumed, {key: config[key] for key in ("teacher", "init")})
    data, saved = _load_libraries_and_data(config, resumed.checkpoint)

    from wsseg.training.datamodule import TaggedDataModule
    from wsseg.training.labels import label_kinds, untagged_share
    from wsseg.training.run import ranks
    from wsseg.training.run.hardware import choose_hardware
    from wsseg.training.run.loggers import check_logger
    from wsseg.training.run.plan import Plan
    from wsseg.training.run.resume import compare_configs

    for warning in data.warnings if is_first_rank() else ():
        warnings.warn(warning, stacklevel=1)
    check_logger(config["logger"])
    launcher = ranks.launcher_variables()
    hardware = choose_hardware(config["trainer"], launcher)
    if launcher:
        os.environ.update(launcher)
        config["trainer"] |= {"devices": len(hardware.devices), "num_nodes": hardware.num_nodes}

    records = data.images.split("train")
    facts = Facts(
        on_gpu=hardware.on_gpu,
        num_images=len(records),
        labels=label_kinds(records),
        untagged_share=untagged_share(records),
        background=data.images.background,
    )
    notices = []
    if saved is None:
        config = resolved(config, facts)
    else:  # Its test-time settings stay, whatever the defaults have become.
        earlier = resolved(saved["config"] | {"inference": saved["inference"]}, facts, is_new=False)
        inference = saved["inference"] | without_nulls(job.settings.inference)
        config = resolved(config | {"inference": inference}, facts, is_new=False)
        notices = compare_configs(earlier, config)
    if config["data"]["batch_size"] < hardware.num_ranks:
        raise ValueError(
            f"data.batch_size counts the images of all {hardware.num_ranks} ranks together, so it must be at "
            f"least {hardware.num_ranks}, but is {config['data']['batch_size']}."
        )
    source = resumed.folder or resumed.checkpoint
    plan = Plan(
        config=config,
        requested=merged(requested_config(source), requested) if source else requested,
        hardware=hardware,
        data=TaggedDataModule(data.images, seed=config["seed"], **config["data"]),
        images=data.images,
        fingerprints=data.fingerprints,
        part=functools.partial(build_part, config),
        to_yaml=to_yaml,
        out=out,
        overwrite=job.settings.overwrite,
        resumed=resumed,
        notices=notices,
        program=_program(),
        arguments=job.arguments,
        sweep=job.sweep,
    )
    if launcher or hardware.num_ranks == 1:
        return *_run_rank(plan), config
    return *ranks.run_on_local_ranks(functools.partial(_run_rank, plan), hardware.num_ranks), config


def _resumed(settings: TrainSettings) -> Resumed:
    if settings.resume is None:
        return Resumed()
    # With `out=X resume=X`, a job that is queued again needs no second command.
    is_out = settings.out is not None and Path(settings.out).resolve() == Path(settings.resume).resolve()
    if is_out and not RunFolder(settings.resume).has_started:
        return Resumed()
    return find_resumed(Path(settings.resume))


def _load_libraries_and_data(config: Values, checkpoint: Path | None) -> tuple[_Data, Values | None]:
    """The data, and the description in `checkpoint`, if any, which says how to read it."""
    if checkpoint is not None:
        _load_libraries(config)
        from wsseg.training.run.resume import read_resumed

        saved = read_resumed(checkpoint)
        return _check_data(config["data"], saved), saved["wsseg"]

    settings = config["data"]
    if settings["name"] == "folder" and not settings["split_from"]:  # Val must be new to that model too.
        settings = settings | {"split_from": config["init"] or config["teacher"]}

    if "lightning" in sys.modules or not CAN_FORK or available_cores() == 1:
        data = _check_data(settings, None)
        _load_libraries(config)
        return data, None

    def check(settings: Values) -> bytes:
        # As bytes: a thread that unpickled it would import modules while the main one does.
        return pickle.dumps(_check_data(settings, None))

    with Workers(1, forked=[check]) as process:
        checked = process.submit(check, settings)
        _load_libraries(config)
        with showing_progress(False):  # The other process shows it.
            return pickle.loads(checked.result()), None


def _load_libraries(config: Values) -> None:
    """Lightning takes seconds to import, in which a thread starts the GPU."""
    import_quickly("wsseg.training.run.gpu")
    from wsseg.training.run.gpu import wake_gpu

    with Workers(1) as thread:
        if "lightning" not in sys.modules:
            thread.submit(wake_gpu, TrainerSettings.among(config["trainer"]))
        import_quickly("wsseg.training.run.launch")


def _check_data(settings: Mapping[str, Any], resumed: Mapping[str, Any] | None) -> _Data:
    with showing_progress(is_first_rank()):
        from wsseg.data import PixelFormat, RunSplit, check_dataset, open_dataset

        if resumed:
            pixels = PixelFormat.from_dict(resumed["wsseg"]["pixels"])
            images = open_dataset(settings, pixels, RunSplit.from_checkpoint(resumed))
        else:
            images = open_dataset(settings)
        report = check_dataset(images, _SPLITS)
        report.raise_for_errors()
        return _Data(
            images.settled(), report.warnings, {split: images.fingerprint([split]) for split in _SPLITS}
        )


def _run_rank(plan: Plan) -> tuple[Path, float | None]:
    from wsseg.training.run.launch import run_rank

    with noting_faulty_parts(plan.config):  # here, because a traceback does not leave its process
        return run_rank(plan)


def _program() -> str:
    script = sys.argv[0]
    is_script = Path(script).parts[-2:] != ("cli", "train.py") and Path(script).name == "train.py"
    return shlex.join([sys.executable, script]) if is_script else "wsseg-train"


main = Command("train", TrainSettings, lambda job: _train(job)[1], ABOUT, preview)

if __name__ == "__main__":
    main()
