"""wsseg-evaluate: score a checkpoint, or masks made by another tool."""

from __future__ import annotations

import atexit
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, get_args

from wsseg.cli.command import Command, Job, import_quickly
from wsseg.cli.stored_data import data_to_read
from wsseg.config.command import CheckpointKeys, DeviceKeys, OutputKeys, Values, section
from wsseg.config.data import DATA_SETTINGS
from wsseg.config.inference import InferenceSettings, settings_in
from wsseg.training.run.folder import is_first_rank

if TYPE_CHECKING:
    from wsseg.data import PhotoSet, Record
    from wsseg.evaluation.scores import Scores
    from wsseg.inference.predictor import Predictor

ABOUT = """
Score a checkpoint, or a folder of masks or heat maps, and write metrics.json and report.html.

examples:
  wsseg-evaluate ckpt=outputs/run
  wsseg-evaluate ckpt=outputs/run scales=[0.75,1,1.5] flip=true refine=true
  wsseg-evaluate ckpt=outputs/run split=train localization=[corloc]
  wsseg-evaluate ckpt=outputs/run data=folder data.root=other_photos split=all
  wsseg-evaluate predictions=their_masks data=voc data.root=VOCdevkit
  torchrun --nproc-per-node 4 --no-python wsseg-evaluate ckpt=outputs/run
"""
_RESULT_FILES = (
    "metrics.json",
    "report.html",
    *(f"pictures/{group}_[0-9].jpg" for group in ("worst", "best", "sample")),
)

Localization = Literal["corloc", "pointing_game", "max_box_acc", "pxap"]


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings(DeviceKeys, OutputKeys, CheckpointKeys):
    inputs: ClassVar = ("predictions",)

    ckpt: str | None = None  # type: ignore[assignment]
    """A checkpoint, or the folder of a training run."""
    predictions: str | None = None
    """In place of `ckpt`: a folder of PNG masks or .npy heat maps made by any tool. It needs `data=`."""
    data: Values = section(DATA_SETTINGS)
    """The run's own, unless `data=` or these keys say otherwise."""
    split: str = "val"
    """Or `train`, `test` or `all`."""
    localization: tuple[Localization, ...] = get_args(Localization)
    """The localization scores to compute where the split has boxes or masks. `max_box_acc` is slow."""
    trust: bool = True
    """Give each class a verdict, from a sample of the split's images and tags."""
    inference: Values = section(InferenceSettings, flat=True)
    """Test-time settings. null keeps the value that the checkpoint was scored with."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.ckpt is None) == (self.predictions is None):
            raise ValueError("Give one of ckpt=<checkpoint or run folder> and predictions=<folder of masks>.")


def _run(job: Job[EvaluateSettings]) -> None:
    import_quickly("wsseg.cli.model")
    import torch.distributed as dist

    from wsseg.evaluation.report import write_results

    settings = job.settings
    config = settings.as_dict() | job.config | {"data": data_to_read(settings.data, settings.ckpt)}
    if "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1 and not dist.is_initialized():
        dist.init_process_group("gloo")  # only small integer tables cross between ranks
        atexit.register(dist.destroy_process_group)  # One group serves all the jobs of a sweep.
    with job.output(_RESULT_FILES) as out:
        scores = _score_checkpoint(config) if settings.ckpt else _score_predictions(config)
        source = "ckpt" if settings.ckpt else "predictions"
        scores.protocol |= {source: os.path.abspath(config[source]), "data": _reader_settings(config["data"])}
        if is_first_rank():
            write_results(out.work, scores)
    if is_first_rank():
        print(f"{scores.summary()}\nScores: {out.path / 'metrics.json'}\nReport: {out.path / 'report.html'}")


def open_model_and_data(
    config: dict[str, Any], data: dict[str, Any]
) -> tuple[dict[str, Any], Predictor, PhotoSet]:
    """The checkpoint, its model with the typed settings, and the data with its pixels read as in training."""
    import torch

    from wsseg.cli.model import open_model
    from wsseg.data import open_dataset
    from wsseg.ops import backend_for

    device = config.get("device", "auto")
    if device in ("auto", "cuda") and "LOCAL_RANK" in os.environ and torch.cuda.is_available():
        device = f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}"
        torch.cuda.set_device(device)
    checkpoint, predictor = open_model(config, device)
    photo_set = open_dataset(data, predictor.pixels)
    if config.get("background") is None and not photo_set.background:
        predictor = predictor.with_settings(background=False)
    backend_for(predictor.device)  # builds the kernels, or says why not, before the work starts
    return checkpoint, predictor, photo_set


def _score_checkpoint(config: Values) -> Scores:
    from wsseg.data.pixel_check import sampled_pixel_warnings
    from wsseg.evaluation.evidence import assess
    from wsseg.evaluation.matching import in_model_order
    from wsseg.evaluation.scoring import evaluate
    from wsseg.evaluation.training_set import count_trained_on, describe_training_set, training_set_in
    from wsseg.ops import use_backend

    split = config["split"]
    with use_backend(config["ops"]):
        checkpoint, predictor, photo_set = open_model_and_data(config, _for_scoring(config["data"]))
        classes = predictor.classes
        as_read = _records(photo_set, split)
        records = in_model_order(as_read, photo_set.classes, classes)
        training_set = training_set_in(checkpoint)
        if training_set is None and split != "val" and "train" in photo_set.split_names:
            # Format 1 keeps only one digest of the whole training split.
            fingerprint = checkpoint.get("wsseg_run", {}).get("train_fingerprint")
            readable = fingerprint and not photo_set.split_with_faults("train").errors
            if readable and fingerprint == photo_set.fingerprint(["train"]):
                training_set = describe_training_set(photo_set.split("train"), len(classes))
        scores = evaluate(
            predictor, records, split, localization=config["localization"], background=photo_set.background
        )
        scores.notes += sampled_pixel_warnings(photo_set, as_read)
        if is_first_rank() and training_set is not None:
            scores.trained_on = count_trained_on(records, training_set)
        if is_first_rank() and config["trust"]:
            scores.trust = assess(predictor, records, split, training_set)
        return scores


def _score_predictions(config: Values) -> Scores:
    from wsseg.data import open_dataset
    from wsseg.evaluation.predictions import Predictions

    photo_set = open_dataset(_for_scoring(config["data"]))
    records = _records(photo_set, config["split"])
    for key, value in settings_in(config).items():
        if value is not None and key != "threshold":
            raise ValueError(f"'{key}' is a setting of a model, and has no effect with predictions=.")
    predictions = Predictions.find(Path(config["predictions"]), records, photo_set.classes)
    if config.get("threshold") is not None and not predictions.heat_maps:
        raise ValueError("'threshold' has no effect on masks, and predictions= holds no heat maps.")
    threshold = InferenceSettings.from_dict({"size": 1, "threshold": config.get("threshold")}).threshold
    return predictions.evaluate(config["split"], config["localization"], threshold, photo_set.background)


def _for_scoring(data: dict[str, Any]) -> dict[str, Any]:
    """Without the training labels, which need not be where they were."""
    return {**data, "train_masks": None, "train_boxes": None, "train_points": None}


def _records(photo_set: PhotoSet, split: str) -> Sequence[Record]:
    """A split's records. "all" is for photos kept apart from training, which need no held-out part."""
    from wsseg.data.classes import printable

    for warning in photo_set.faults.warnings if is_first_rank() else ():
        print(f"Warning: {printable(warning)}")
    if split != "all":
        return photo_set.split(split)
    return list(
        {record.name: record for name in photo_set.split_names for record in photo_set.split(name)}.values()
    )


def _reader_settings(data: dict[str, Any]) -> dict[str, Any]:
    """The keys of a `data` config that decide which photos are scored."""
    loading = ("batch_size", "crop_size", "num_workers", "cache")
    idle = {"background": True, **dict.fromkeys(("tile", "train_masks", "train_boxes", "train_points"))}
    return {
        key: value for key, value in data.items() if key not in loading and (key, value) not in idle.items()
    }


main = Command("evaluate", EvaluateSettings, _run, ABOUT)
