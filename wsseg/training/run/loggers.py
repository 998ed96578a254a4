"""Lightning's wandb and TensorBoard loggers, kept inside the run's folder. Only rank 0 has any."""

import contextlib
import importlib.util
import os
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch.loggers import Logger, TensorBoardLogger, WandbLogger
from numpy.typing import NDArray
from PIL import Image

from wsseg.evaluation.scores import Scores
from wsseg.training.run.folder import RunFolder


def check_logger(settings: Mapping[str, Any]) -> None:
    """Fail before anything is written, if the logger will not start."""
    name = "csv" if "_target_" in settings else settings["name"]
    if name != "csv" and importlib.util.find_spec(name) is None:
        raise ImportError(
            f"logger={name} needs the {name} package. Run `pip install {name}`, or choose logger=csv."
        )
    if name == "wandb" and not settings["offline"] and _wandb_mode(settings) == "online" and not _has_key():
        raise ValueError("logger.offline=false needs a wandb key. Run `wandb login` or set WANDB_API_KEY.")


def _wandb_mode(settings: Mapping[str, Any]) -> str:
    """WANDB_MODE may hold a run back, and only a sweep's agent or logger.offline=false sends it."""
    asked = os.environ.get("WANDB_MODE")
    if asked == "disabled":
        return asked
    stays = asked in ("offline", "dryrun") or (settings["offline"] and "WANDB_SWEEP_ID" not in os.environ)
    return "offline" if stays else "online"


def _has_key() -> bool:
    import wandb

    if wandb.run is not None:
        return True
    with _wandb_session({"WANDB_MODE": "online"}):
        return bool(wandb.login(prompt=False))


@contextlib.contextmanager
def open_logger(
    settings: Mapping[str, Any], folder: RunFolder, run_id: str, steps: tuple[int, int]
) -> Iterator[Logger | None]:
    """The logger of that name; None for csv, which every run writes.

    `steps` are the last one that earlier launches saved, and the last one that they logged.
    """
    name = None if "_target_" in settings else settings["name"]
    if name == "wandb" and _wandb_mode(settings) != "disabled":
        with _wandb_run(settings, folder, run_id) as run:
            yield _WandbLogger(experiment=run, last_step=steps[1])
    elif name == "tensorboard":
        # TensorBoard hides what a killed launch logged from `purge_step` on.
        logger = TensorBoardLogger(
            folder.path / "tensorboard", "", "", default_hp_metric=False, purge_step=steps[0] + 1
        )
        with contextlib.closing(logger.experiment) as board:
            board.add_text("config", textwrap.indent(folder.config.read_text("utf-8"), "    "), steps[0] + 1)
            yield logger
    else:
        yield None


class _WandbLogger(WandbLogger):
    """An offline run cannot be resumed: wandb would count its steps from 0 again, under the same id."""

    def __init__(self, experiment: Any, last_step: int) -> None:
        super().__init__(experiment=experiment)
        self._last_step = last_step

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        if step is not None and step <= self._last_step:
            self.experiment.summary.update(dict(metrics))
        else:  # A run of the user's own may be further on.
            at = max(step or 0, self.experiment.step)
            self.experiment.log({**metrics, "trainer/global_step": step}, step=at)


@contextlib.contextmanager
def _wandb_run(settings: Mapping[str, Any], folder: RunFolder, run_id: str) -> Iterator[Any]:
    import wandb

    if wandb.run is not None:  # The program that calls wsseg.train has opened it, and will finish it.
        yield wandb.run
        return
    root, mode = folder.path.absolute() / "wandb", _wandb_mode(settings)
    if mode == "online" and settings["offline"] and not _has_key():
        warnings.warn("wandb has no key, so this run of the sweep is logged offline.", stacklevel=1)
        mode = "offline"
    variables = {
        "WANDB_MODE": mode,
        "WANDB_DIR": str(root.parent),
        "WANDB_ARTIFACT_DIR": str(root / "artifacts"),
    }
    variables |= {"WANDB_CACHE_DIR": str(root / "cache"), "WANDB_DATA_DIR": str(root / "data")}
    if mode == "offline":
        variables |= {"WANDB_CONFIG_DIR": str(root), "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}
    place = {"id": run_id, "project": settings["project"], "entity": settings.get("entity")}
    root.mkdir(exist_ok=True)
    with _wandb_session(variables):
        # WandbLogger would start the run with an argument that wandb warns about.
        run = wandb.init(
            name=settings["run_name"],
            dir=root.parent,
            group=settings["group"],
            resume="allow" if mode == "online" else None,
            settings=wandb.Settings(console="off"),
            **({} if "WANDB_SWEEP_ID" in os.environ else place),  # A sweep's agent has set these.
        )
        exit_code = 1
        try:
            run.define_metric("*", step_metric="trainer/global_step")
            yield run
            exit_code = 0
        finally:
            run.finish(exit_code)


@contextlib.contextmanager
def _wandb_session(variables: Mapping[str, str]) -> Iterator[None]:
    """wandb under these environment variables, which the next job of a sweep must not inherit."""
    import wandb

    earlier = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    except wandb.Error as error:
        raise ValueError(f"wandb cannot log this run: {error}") from error
    finally:
        wandb.teardown()
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(earlier)


def log_scores(loggers: Sequence[Logger], scores: Scores, pictures: Sequence[Path], step: int) -> None:
    figures = scores.figures()
    verdicts = {f"val/verdict/{name}": entry["verdict"] for name, entry in (scores.verdicts() or {}).items()}
    for logger in loggers:
        logger.log_metrics(figures, step)
        if isinstance(logger, WandbLogger):
            logger.experiment.summary.update(verdicts)
        if isinstance(logger, WandbLogger) and scores.examples:
            _log_overlays(logger, scores, step)
        elif isinstance(logger, TensorBoardLogger):
            for path in pictures:
                with Image.open(path) as picture:
                    pixels = np.asarray(picture)
                logger.experiment.add_image(f"val/{path.stem}", pixels, step, dataformats="HWC")
        logger.finalize("success")


def _log_overlays(logger: WandbLogger, scores: Scores, step: int) -> None:
    labels = dict(enumerate(("background", *scores.classes)))
    # wandb records one size for a list of images, so each is padded to the largest height and width.
    largest = np.max([example.image.shape[:2] for example in scores.examples], axis=0)

    def padded(pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
        margins = [(0, missing) for missing in largest - pixels.shape[:2]]
        return np.pad(pixels, margins + [(0, 0)] * (pixels.ndim - 2))

    masks = [
        {
            kind: {"mask_data": padded(mask), "class_labels": labels}
            for kind, mask in (("prediction", example.prediction), ("truth", example.truth))
            if mask is not None
        }
        for example in scores.examples
    ]
    images = [Image.fromarray(padded(example.image)) for example in scores.examples]
    captions = [f"{example.name} ({example.group})" for example in scores.examples]
    logger.log_image("val/masks", images, step, masks=masks, caption=captions)
