"""The training loop as users run it: what feeding, the Trainer's settings and compiling cost, and scaling."""

import contextlib
import gc
import io
import itertools
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import yaml
from lightning.pytorch import Callback, LightningModule, Trainer
from PIL import Image
from torch import Tensor

from benchmarks.harness import Bench, Row, check_agreement
from wsseg.cli.train import main as train_command
from wsseg.config.inference import InferenceSettings
from wsseg.config.resolve import Facts, resolve
from wsseg.data import PhotoSet, Record, open_dataset
from wsseg.data.records import FileRecord, Split
from wsseg.evaluation.scoring import evaluate
from wsseg.inference.predictor import Predictor
from wsseg.models import Network
from wsseg.training.batches import moved
from wsseg.training.datamodule import TaggedDataModule
from wsseg.training.loader import TrainLoader
from wsseg.training.run.hardware import choose_hardware
from wsseg.training.run.launch import build_module
from wsseg.training.run.trainer import build_trainer, training_flags

Config = dict[str, Any]
Notes = dict[str, float | str]

JPEGS = 768
LOSS_CURVE_TOLERANCE = 0.1
UNTIMED_SHARE = 0.3  # Of the steps. It is more than the workers can have read ahead.


@dataclass(frozen=True)
class Measurement:
    steps_per_second: float
    start_seconds: float  # before the first step, which includes filling the cache
    untimed_seconds: float  # of the first steps, which include compiling
    peak_mib: float
    losses: Tensor  # (steps,)
    network: Network


class BatchOnDevice(TaggedDataModule):
    """The first batch again and again: the speed of a loader that costs nothing."""

    def start(self, *arguments: Any) -> TrainLoader:
        loader, device = super().start(*arguments), self.trainer.strategy.root_device  # type: ignore[union-attr]
        loader.read = lambda groups: itertools.repeat(moved(loader.read_now(next(groups)), device))  # type: ignore
        return loader


class Stopwatch(Callback):
    def __init__(self, bench: Bench, steps: Sequence[int]) -> None:
        self._bench, self._steps = bench, steps
        self.times: list[float] = []
        self.losses: list[Tensor] = []

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._read_clock()

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if len(self.times) == 1:
            self._read_clock()

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, outputs: Any, *_: Any) -> None:
        self.losses.append(outputs["loss"])
        if len(self.losses) / trainer.accumulate_grad_batches in self._steps:
            self._read_clock()

    def _read_clock(self) -> None:
        self._bench.synchronize()
        self.times.append(time.perf_counter())


def run(bench: Bench) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        records, classes = jpegs(bench, Path(folder))
        if not bench.warm:
            yield from _feeding(bench, records, classes)
            yield from _replaying(bench, records, classes)
            yield from _scaling(bench)
        if bench.compile:
            yield _compiling(bench, records, classes)


def _main_case(bench: Bench) -> tuple[str, Config]:
    model, batch, crop, steps = ("resnet_tiny", 2, 32, 4) if bench.small else ("resnet50", 32, 320, 100)
    return f"Training {model}, {batch} crops of {crop}", _config(bench, model, batch, crop, steps)


def _changed(config: Config, group: str, **values: Any) -> Config:
    return {**config, group: {**config[group], **values}}


def _feeding(bench: Bench, records: Sequence[Record], classes: Sequence[str]) -> Iterator[Row]:
    name, config = _main_case(bench)
    resident = _measure(bench, config, records, classes, BatchOnDevice).steps_per_second
    yield Row(f"{name}: one batch kept on the device", "steps/s", resident)
    for label, changed, feeder in (
        ("JPEGs, data.cache=false", config, TaggedDataModule),
        ("JPEGs, data.cache=true", _changed(config, "data", cache=True), TaggedDataModule),
        ("one batch, deterministic=true", _changed(config, "trainer", deterministic=True), BatchOnDevice),
        ("one batch, cuda_graph=false", _changed(config, "trainer", cuda_graph=False), BatchOnDevice),
    ):
        found = _measure(bench, changed, records, classes, feeder)
        notes: Notes = {
            "share of the first": found.steps_per_second / resident,
            "start s": found.start_seconds,
        }
        yield Row(f"{name}: {label}", "steps/s", found.steps_per_second, notes=notes)


def _replaying(bench: Bench, records: Sequence[Record], classes: Sequence[str]) -> Iterator[Row]:
    """Batches a second from a CUDA graph, beside the plain step's and the same settings' without a graph."""
    name, config = _main_case(bench)
    cases: list[tuple[str, Config, bool]] = [
        ("accumulate_grad_batches=2", {"accumulate_grad_batches": 2}, False),
        ("DDP on one rank", {}, True),
        *([("16-mixed", {"precision": "16-mixed"}, False)] if bench.on_gpu else []),
    ]

    def speed(ddp: bool = False, **settings: Any) -> float:
        found = _measure(bench, _changed(config, "trainer", **settings), records, classes, BatchOnDevice, ddp)
        return found.steps_per_second * settings.get("accumulate_grad_batches", 1)

    plain = speed()
    for label, settings, ddp in cases:
        found = speed(ddp, **settings)
        notes: Notes = {"share of the plain step": found / plain}
        if bench.on_gpu:
            notes["with cuda_graph=false"] = speed(ddp, **settings, cuda_graph=False) / plain
        yield Row(f"{name}: one batch, {label}", "batches/s", found, notes=notes)


def _compiling(bench: Bench, records: Sequence[Record], classes: Sequence[str]) -> Row:
    name, config = _main_case(bench)
    config = _changed(config, "data", cache=True)
    eager = _measure(bench, config, records, classes)
    compiled = _measure(bench, _changed(config, "model", compile=True), records, classes)
    notes: Notes = {
        "share of eager": compiled.steps_per_second / eager.steps_per_second,
        "compiling s": compiled.untimed_seconds - eager.untimed_seconds,
        "loss curve error": check_agreement(name, [compiled.losses], [eager.losses], LOSS_CURVE_TOLERANCE),
    }
    return Row(f"{name}: model.compile=true", "steps/s", compiled.steps_per_second, notes=notes)


def _scaling(bench: Bench) -> Iterator[Row]:
    model, batch, side, steps, photos = (
        ("resnet_tiny", 2, 32, 3, 2) if bench.small else ("resnet18", 32, 128, 100, 128)
    )
    config = _changed(_config(bench, model, batch, side, steps), "data", cache=True)
    for num_classes, num_photos in ((20, photos), (200, photos), (20, 10 * photos)):
        settings = {"name": "shapes", "size": side, "num_train": photos, "num_classes": num_classes}
        shapes = open_dataset(settings)
        records = list(shapes.split("train")) * (num_photos // photos)
        case = f"{model} at {side}: {num_classes} classes, {num_photos} shapes"

        found = _measure(bench, config, records, shapes.classes)
        notes: Notes = {"start s": found.start_seconds, "peak GPU MiB": found.peak_mib}
        yield Row(f"A step of {batch}, {case}", "ms", 1e3 / found.steps_per_second, notes=notes)
        inference = InferenceSettings.from_dict(config["inference"])
        predictor = Predictor(found.network.to(bench.device).eval(), shapes.classes, inference)
        yield _scoring(bench, f"Scoring, {case}", predictor, records)


def _scoring(bench: Bench, name: str, predictor: Predictor, records: Sequence[Record]) -> Row:
    _reset_peak(bench)
    began = time.perf_counter()
    evaluate(predictor, records)
    return Row(name, "s", time.perf_counter() - began, notes={"peak GPU MiB": peak_mib(bench)})


def _reset_peak(bench: Bench) -> None:
    gc.collect()  # The last run's module and cache.
    if bench.on_gpu:
        torch.cuda.reset_peak_memory_stats()


def peak_mib(bench: Bench) -> float:
    return torch.cuda.max_memory_allocated() / 2**20 if bench.on_gpu else 0


def train_config(bench: Bench, overrides: Config, num_images: int) -> Config:
    """The train command's config with random weights, and with its defaults filled in."""
    overrides = {"model.weights": "null", "trainer.accelerator": bench.device.type, **overrides}
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        train_command(["--cfg", "job", *(f"{key}={value}" for key, value in overrides.items())])
    config: Config = yaml.safe_load(printed.getvalue())
    return resolve(config, Facts(bench.on_gpu, num_images=num_images))


def _config(bench: Bench, model: str, batch: int, crop: int, steps: int) -> Config:
    overrides = {
        "model": model,
        "data.batch_size": batch,
        "data.crop_size": crop,
        "data.cache": "false",
        # One phase throughout: a few timed steps would mostly measure the change to the next.
        "method.mask_start": 0,
        "method.switch_start": "null",
        "method.teach_start": "null",
        "trainer.max_steps": steps,
    }
    return train_config(bench, overrides, JPEGS)


def jpegs(bench: Bench, folder: Path, count: int = JPEGS) -> tuple[Sequence[Record], Sequence[str]]:
    """The user's VOC photos, or shapes saved as JPEGs with about as many pixels."""
    if bench.photos is not None:
        voc = open_dataset({"name": "voc", "root": bench.photos})
        return voc.split("train")[:count], voc.classes
    side, drawn = (48, 4) if bench.small else (432, 32)
    shapes = open_dataset({"name": "shapes", "size": side, "num_train": drawn, "num_classes": 20})
    records = []
    for number, shape in enumerate(shapes.split("train")):
        path = folder / f"{number}.jpg"
        Image.fromarray(shape.read_photo().permute(1, 2, 0).numpy()).save(path)
        records.append(FileRecord(path.name, shape.tags, path))
    return records * (1 if bench.small else count // drawn), shapes.classes


def _measure(
    bench: Bench,
    config: Config,
    records: Sequence[Record],
    classes: Sequence[str],
    feeder: type[TaggedDataModule] = TaggedDataModule,
    ddp: bool = False,
) -> Measurement:
    last = config["trainer"]["max_steps"]
    first = max(1, round(UNTIMED_SHARE * last))
    stopwatch = Stopwatch(bench, (first, last))
    network = fit(bench, config, records, classes, stopwatch, feeder, ddp)
    began, ready, warm, done = stopwatch.times
    speed, losses = (last - first) / (done - warm), torch.stack(stopwatch.losses)
    return Measurement(speed, ready - began, warm - ready, peak_mib(bench), losses, network)


def fit(
    bench: Bench,
    config: Config,
    records: Sequence[Record],
    classes: Sequence[str],
    stopwatch: Callback,
    feeder: type[TaggedDataModule] = TaggedDataModule,
    ddp: bool = False,
) -> Network:
    """A run with its logging steps, but no checkpoint and no scoring."""
    images = PhotoSet(classes, lambda name: Split(records=list(records) if name == "train" else []))
    _reset_peak(bench)
    with training_flags(), mock.patch.dict(os.environ):  # DDP leaves its variables there.
        torch.manual_seed(0)
        module = build_module(config, classes)
        trainer = build_trainer(config["trainer"], choose_hardware(config["trainer"]), [stopwatch], ddp=ddp)
        trainer.fit(module, feeder(images, **config["data"]))
    if ddp:
        dist.destroy_process_group()
    return module.network
