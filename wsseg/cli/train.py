"""wsseg-train: learn masks from tagged images."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import shlex
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import wsseg
from wsseg.cli.config import to_yaml
from wsseg.cli.keys import INPUT_PATH_KEYS, assign, check_bounds, select
from wsseg.cli.parts import build_part, noting_faulty_parts
from wsseg.cli.runner import Command, Job, import_quickly, require_path, run_command
from wsseg.cli.train_config import LAUNCH_KEYS, Resumed, configure, family_of, find_resumed
from wsseg.training.run.folder import RunFolder, is_first_rank, locked

if TYPE_CHECKING:
    from wsseg.data import PhotoSet
    from wsseg.data.report import Report
    from wsseg.inference.predictor import Predictor
    from wsseg.training.run.plan import Plan

    _Checked = tuple[PhotoSet, Report, dict[str, str]]  # and the fingerprint of each split

_SPLITS = ("train", "val")

ABOUT = """
Train on images and their tags, then score. Writes checkpoints/last.ckpt, metrics.json and pictures.

examples:
  wsseg-train
  wsseg-train data=folder data.root=my_photos out=outputs/mine
  wsseg-train experiment=voc_dinov2 data.root=VOCdevkit
  wsseg-train experiment=voc_resnet50_taught data.root=VOCdevkit teacher=outputs/dinov2
  wsseg-train resume=outputs/mine
  wsseg-train --multirun seed=0,1,2
  wsseg-train --config-dir outputs/mine --config-name config out=outputs/again
"""


def main(argv: Sequence[str] | None = None) -> None:
    run_command("train", _run, argv, about=ABOUT, configure=configure)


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
        >>> model = wsseg.train("photos", out="runs/mine", overrides=["seed=1"])
    """
    if isinstance(overrides, str):
        raise TypeError(f"overrides takes a list, such as [{overrides!r}].")
    command = Command("train", _run, configure, ABOUT)
    paths = [f"{key}={os.fspath(path)}" for key, path in (("data.root", data), ("out", out)) if path]
    flags, job = command.parse([*overrides, *paths])
    if flags.multirun or flags.cfg or flags.help:
        raise ValueError("wsseg.train makes one run. Use the command for --multirun, --cfg and --help.")
    try:
        command.launch(job := command.prepare(job))
    except SystemExit as stop:
        raise (KeyboardInterrupt if stop.code == 128 + signal.SIGINT else stop) from None
    return wsseg.load(job.config["out"], backbone=build_part(job.config, "model.backbone"))


def _run(job: Job) -> float | None:
    """Returns the score for a sweeper."""
    config = copy.deepcopy(job.config) | LAUNCH_KEYS
    check_bounds(config)
    resumed = find_resumed(job.config["resume"]) if job.config["resume"] else Resumed(None, None)
    _make_paths_absolute(config, skip=("init",) if resumed.checkpoint else ())
    out = Path(job.config["out"]) if job.config["out"] else resumed.folder
    if out is not None and is_first_rank():
        _check_out(out, resumed, job.config)

    checked: Callable[[], _Checked] = functools.partial(_check_data, config["data"], None)
    with contextlib.ExitStack() as meanwhile:
        if "lightning" not in sys.modules:
            from wsseg.cli.head_start import in_a_process, waking_the_gpu

            if not resumed.checkpoint:  # which says how to read the images
                checked = job.cleanup.enter_context(in_a_process(checked))
            meanwhile.enter_context(waking_the_gpu(config["trainer"]))
        import_quickly("wsseg.training.run.launch")
    from wsseg.training.datamodule import TaggedDataModule
    from wsseg.training.defaults import fill_defaults
    from wsseg.training.run.hardware import choose_hardware
    from wsseg.training.run.loggers import check_logger
    from wsseg.training.run.plan import Plan
    from wsseg.training.run.ranks import launcher_variables, run_on_local_ranks
    from wsseg.training.run.resume import compare_configs
    from wsseg.training.run.trainer import check_trainer_settings

    check_trainer_settings(config["trainer"])
    check_logger(config["logger"])
    launcher = launcher_variables()
    hardware = choose_hardware(config["trainer"], launcher)
    if launcher:
        os.environ.update(launcher)
        config["trainer"] |= {"devices": len(hardware.devices), "num_nodes": hardware.num_nodes}

    saved = resumed.description(config) if resumed.checkpoint else None
    images, report, fingerprints = _check_data(config["data"], saved) if saved else checked()
    report.raise_for_errors()
    for warning in report.warnings if is_first_rank() else ():
        print(f"Warning: {warning}", file=sys.stderr, flush=True)
    fill_defaults(config, family_of(config), len(images.split("train")), hardware.on_gpu)
    if config["data"]["batch_size"] < hardware.num_ranks:
        raise ValueError(
            f"data.batch_size counts the images of all {hardware.num_ranks} ranks together, so it must be at "
            f"least {hardware.num_ranks}, but is {config['data']['batch_size']}."
        )
    notices = []
    if job.config["resume"]:
        config["inference"] = job.config["inference"]  # An earlier release's run takes no later default.
        earlier = saved["config"] if saved else resumed.config({})
        notices = compare_configs(job.files.completed(earlier), config)
    plan = Plan(
        config=config,
        config_yaml=to_yaml(config),
        hardware=hardware,
        data=TaggedDataModule(images, seed=config["seed"], **config["data"]),
        fingerprints=fingerprints,
        part=functools.partial(build_part, config),
        out=out,
        overwrite=job.config["overwrite"],
        resumed_checkpoint=resumed.checkpoint,
        resumed_folder=resumed.folder,
        notices=notices,
        program=_program(),
        arguments=job.arguments,
        sweep=job.sweep,
    )
    work = functools.partial(_run_rank, plan)
    folder, score = (
        work() if launcher or hardware.num_ranks == 1 else run_on_local_ranks(work, hardware.num_ranks)
    )
    job.config["out"] = str(folder)
    return score


def _run_rank(plan: Plan) -> tuple[Path, float | None]:
    from wsseg.training.run.launch import run_rank

    with noting_faulty_parts(plan.config):  # here, because a traceback does not leave its process
        return run_rank(plan)


def _make_paths_absolute(config: dict[str, Any], skip: Sequence[str]) -> None:
    """So that the run can be scored, resumed and repeated from any directory."""
    for key in INPUT_PATH_KEYS:
        if (path := select(config, key)) is not None and key not in skip:
            require_path(key, path)
            assign(config, key, os.path.abspath(path))
    weights = select(config, "model.weights")
    if isinstance(weights, str) and os.path.exists(weights):
        assign(config, "model.weights", os.path.abspath(weights))


def _check_out(out: Path, resumed: Resumed, config: Mapping[str, Any]) -> None:
    """Refuse at once, before the slow imports. The run checks again when it takes the folder for good."""
    if not out.exists():
        return
    with locked(out):
        folder = RunFolder(out)
    folder.refuse_users_folders()
    if resumed.folder is not None and out.samefile(resumed.folder):
        return
    if not config["overwrite"]:
        folder.refuse_earlier_run()
    replaced = [path.resolve() for path in (out, folder.checkpoint.parent, folder.checkpoint)]
    for key in ("teacher", "init"):
        if config[key] and Path(config[key]).resolve() in replaced:
            raise ValueError(f"The run would overwrite its own {key} in {out}. Choose another out=.")


def _check_data(settings: Mapping[str, Any], saved: Mapping[str, Any] | None) -> _Checked:
    from wsseg.data import PixelFormat, check_dataset, open_dataset

    photo_set = open_dataset(settings, PixelFormat.from_dict(saved.get("pixels")) if saved else None)
    report = check_dataset(photo_set, _SPLITS, progress=is_first_rank() and sys.stderr.isatty())
    fingerprints = {} if report.errors else {split: photo_set.fingerprint([split]) for split in _SPLITS}
    return photo_set.settled(), report, fingerprints


def _program() -> str:
    script = sys.argv[0]
    return shlex.join([sys.executable, script]) if Path(script).name == "train.py" else "wsseg-train"
