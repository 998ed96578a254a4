"""wsseg-evaluate: score a checkpoint, or masks made by another tool."""

from __future__ import annotations

import atexit
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, get_args

from wsseg.cli.command import Command, Job, import_quickly
from wsseg.cli.parts import build_part
from wsseg.cli.stored_data import data_to_read
from wsseg.config.command import CheckpointKeys, DeviceKeys, OutputKeys, Values, section
from wsseg.config.data import DATA_SETTINGS
from wsseg.config.fields import Range
from wsseg.config.inference import InferenceSettings
from wsseg.config.method import RefinerName, SeedsName, Target
from wsseg.progress import say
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
  wsseg-evaluate ckpt=outputs/run baseline=outputs/earlier_run
  wsseg-evaluate ckpt=outputs/run split=train true_tags=true
  wsseg-evaluate ckpt=outputs/run split=train true_tags=true stages=true data.masks=train_masks
  wsseg-evaluate ckpt=outputs/run split=train localization=[corloc]
  wsseg-evaluate ckpt=outputs/run data=folder data.root=other_images split=all
  wsseg-evaluate predictions=their_masks data=voc data.root=VOCdevkit
  torchrun --nproc-per-node 4 --no-python wsseg-evaluate ckpt=outputs/run
"""

Localization = Literal["corloc", "pointing_game", "max_box_acc", "pxap"]


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings(DeviceKeys, OutputKeys, CheckpointKeys):
    inputs: ClassVar = ("predictions", "baseline")

    ckpt: str | None = None  # type: ignore[assignment]
    """A checkpoint, or the folder of a training run."""
    predictions: str | None = None
    """In place of `ckpt`: a folder of PNG masks or .npy heat maps made by any tool. It needs `data=`."""
    baseline: str | None = None
    """Another checkpoint or run, to score on the same images and compare with. It keeps its own test-time
    settings."""
    data: Values = section(DATA_SETTINGS)
    """The run's own, unless `data=` or these keys say otherwise."""
    split: str = "val"
    """Or `train`, `test` or `all`."""
    true_tags: bool = False
    """Limit each image's mask to its true tags. With `split=train`, that scores the pseudo-labels."""
    stages: bool = False
    """With those two, also score the seeds and each refiner, which are fitted again for it."""
    seeds: SeedsName | Target | None = None
    """For `stages`, in place of the run's `method.seeds`. A part of your own must be named again."""
    refiners: tuple[RefinerName | Target, ...] | None = None
    """The same for `method.refiners`."""
    localization: tuple[Localization, ...] = get_args(Localization)
    """The localization scores to compute where the split has boxes or masks. `max_box_acc` is slow."""
    trust: bool = True
    """Give each class a verdict."""
    target_iou: Annotated[float, Range(0, 100)] = 50
    """A class is `ok` if its IoU's whole interval lies above this, and `doubtful` if it lies below."""
    inference: Values = section(InferenceSettings, flat=True)
    """Test-time settings. null keeps the value that the checkpoint was scored with."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.ckpt is None) == (self.predictions is None):
            raise ValueError("Give one of ckpt=<checkpoint or run folder> and predictions=<folder of masks>.")
        model_keys = [key for key in self.inference if key != "threshold"] + ["true_tags"] * self.true_tags
        if self.predictions is not None and model_keys:
            raise ValueError(
                f"'{model_keys[0]}' is a setting of a model, and has no effect with predictions=."
            )
        if self.stages and not (self.true_tags and self.split == "train"):
            raise ValueError("stages=true scores pseudo-labels, so it needs split=train true_tags=true.")
        if not self.stages and (self.seeds, self.refiners) != (None, None):
            raise ValueError("seeds= and refiners= have no effect without stages=true.")


def _run(job: Job[EvaluateSettings]) -> None:
    import_quickly("wsseg.cli.model")
    import torch.distributed as dist

    from wsseg.evaluation.comparison import compare
    from wsseg.evaluation.report import RESULT_PATTERNS, write_results
    from wsseg.ops import use_backend

    settings = job.settings
    data = data_to_read(settings.data, settings.ckpt)
    if "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1 and not dist.is_initialized():
        dist.init_process_group("gloo")  # only small tables cross between ranks
        atexit.register(dist.destroy_process_group)  # One group serves all the jobs of a sweep.
    with use_backend(settings.ops), job.output(RESULT_PATTERNS) as out:
        scores = _score_checkpoint(job, data) if settings.ckpt else _score_predictions(settings, data)
        if settings.baseline:
            scores.baseline = compare(scores, _score_baseline(job, data, scores))
        scores.protocol["data"] = _reader_settings(data)
        if is_first_rank():
            write_results(out.work, scores)
    if is_first_rank():
        say(scores.summary(settings.ckpt))
        say(f"Scores: {out.path / 'metrics.json'}\nReport: {out.path / 'report.html'}")


def open_model_and_data(
    config: Values, data: Values, split_of: str | None = None
) -> tuple[dict[str, Any], Predictor, PhotoSet]:
    """The checkpoint, its model with the typed settings, and the data as that run read and split it.

    `split_of` is another run, whose split is to be used.
    """
    import torch

    from wsseg.cli.model import open_model
    from wsseg.data import RunSplit, open_dataset
    from wsseg.ops import backend_for

    device = config.get("device", "auto")
    if device in ("auto", "cuda") and "LOCAL_RANK" in os.environ and torch.cuda.is_available():
        device = f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}"
        torch.cuda.set_device(device)
    checkpoint, predictor = open_model(config, device)
    split = RunSplit.read(Path(split_of)) if split_of else RunSplit.from_checkpoint(checkpoint)
    dataset = open_dataset(data, predictor.pixels, split)
    if config.get("background") is None and not dataset.background:
        predictor = predictor.with_settings(background=False)
    backend_for(predictor.device)  # builds the kernels, or says why not, before the work starts
    return checkpoint, predictor, dataset


def _score_checkpoint(job: Job[EvaluateSettings], data: Values) -> Scores:
    from wsseg.data import sampled_pixel_warnings
    from wsseg.evaluation.scores import Stage

    settings = job.settings
    checkpoint, predictor, dataset = open_model_and_data(job.config, data)
    _warn_of_faults(dataset)
    records = _records(dataset, settings.split)
    pixel_warnings, stages = sampled_pixel_warnings(dataset, records), None
    if settings.stages and is_first_rank():
        from wsseg.training.stages import stages_of_run  # It needs Lightning, which is slow to import.

        def part(key: str) -> Any:
            return build_part(job.config, key) or job.config.get(key)

        stages = stages_of_run(checkpoint, dataset, data, predictor.device, part)
    scores = _score_model(settings, checkpoint, predictor, dataset, records, settings.localization)
    if stages is not None:
        scores.stages = [*stages, Stage("trained network", scores.tally.confusion)]
    scores.protocol["ckpt"] = settings.ckpt
    scores.notes += pixel_warnings
    if scores.target_iou is not None:
        scores.target_iou = settings.target_iou if settings.trust else None
    return scores


def _score_baseline(job: Job[EvaluateSettings], data: Values, scores: Scores) -> Scores:
    """On the images of `scores`, whichever split the baseline's own run gave them."""
    from wsseg.checkpoint import read_checkpoint
    from wsseg.inference.loading import has_custom_backbone

    settings = job.settings
    config: Values = {"ckpt": settings.baseline, "device": settings.device}
    if has_custom_backbone(read_checkpoint(config["ckpt"], lazily=True)["wsseg"]):
        config["backbone"] = settings.backbone
    checkpoint, predictor, dataset = open_model_and_data(config, data, split_of=settings.ckpt)
    records = _records(dataset, settings.split)
    baseline = _score_model(settings, checkpoint, predictor, dataset, records)
    baseline.protocol["ckpt"] = settings.baseline
    if baseline.trained_on is not None and (count := baseline.trained_on.sum()):
        scores.notes.append(f"The baseline trained on {count:,} of these images, which flatters it.")
    return baseline


def _score_model(
    settings: EvaluateSettings,
    checkpoint: dict[str, Any],
    predictor: Predictor,
    dataset: PhotoSet,
    records: Sequence[Record],
    localization: Sequence[str] = (),
) -> Scores:
    from wsseg.evaluation.matching import in_model_order
    from wsseg.evaluation.scoring import evaluate
    from wsseg.evaluation.training_set import recognised_training_set, trained_on, training_set_in

    scores = evaluate(
        predictor.with_feature_store(),
        in_model_order(records, dataset.classes, predictor.classes),
        settings.split,
        localization=localization,
        background=dataset.background,
        true_tags=settings.true_tags,
    )
    scores.training_set = training_set_in(checkpoint)
    if scores.training_set is None and settings.split != "val":
        scores.training_set = recognised_training_set(checkpoint, dataset)
    if scores.training_set is not None:
        scores.trained_on = trained_on(records, scores.training_set)
    return scores


def _score_predictions(settings: EvaluateSettings, data: Values) -> Scores:
    from wsseg.data import RunSplit, open_dataset
    from wsseg.evaluation.predictions import Predictions

    dataset = open_dataset(data, split=RunSplit.read(Path(settings.baseline)) if settings.baseline else None)
    _warn_of_faults(dataset)
    predictions = Predictions.find(
        Path(str(settings.predictions)), _records(dataset, settings.split), dataset.classes
    )
    if "threshold" in settings.inference and not predictions.heat_maps:
        raise ValueError("'threshold' has no effect on masks, and predictions= holds no heat maps.")
    threshold = settings.inference.get("threshold", InferenceSettings.threshold)
    scores = predictions.evaluate(settings.split, settings.localization, threshold, dataset.background)
    scores.protocol["predictions"] = settings.predictions
    return scores


def _warn_of_faults(dataset: PhotoSet) -> None:
    from wsseg.data import printable

    for warning in dataset.faults.warnings if is_first_rank() else ():
        say(f"Warning: {printable(warning)}")


def _records(dataset: PhotoSet, split: str) -> Sequence[Record]:
    """A split's records. "all" is for images kept apart from training, which need no held-out part."""
    if split != "all":
        return dataset.split(split)
    return list(
        {record.name: record for name in dataset.split_names for record in dataset.split(name)}.values()
    )


def _reader_settings(data: Values) -> Values:
    """The keys of a `data` config that decide which images are scored."""
    loading = ("batch_size", "crop_size", "num_workers", "cache")
    return {key: value for key, value in data.items() if key not in loading}


main = Command("evaluate", EvaluateSettings, _run, ABOUT)
