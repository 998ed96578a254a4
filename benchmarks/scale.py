"""The defaults on a set and on 120,000 repeats of its images, with 80 classes and 8 GiB of GPU."""

import contextlib
import dataclasses
import resource
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from benchmarks.harness import Bench, Row
from benchmarks.training import Config, Notes, fit, jpegs, peak_mib, train_config
from wsseg.config.resolve import Facts, model_name
from wsseg.data import Record

IMAGES, MOST_IMAGES = 4_608, 120_000
CLASSES = 80
BLOCKS = range(2, 5)  # those that are timed; the first two meet new batch sizes, which cuDNN has to plan
GPU_BYTES = 8 * 2**30
SMALL: Config = {
    "model.vit": "{hidden_size:32,num_hidden_layers:2,num_attention_heads:2}",
    "model.head_channels": 16,
    "data.crop_size": 28,
    "data.batch_size": 2,
}


class BlockWatch(Callback):
    """Times some later blocks with their filling, or steps of a set that fits. Then it ends the run."""

    def __init__(self, bench: Bench) -> None:
        self._bench, self._began = bench, time.perf_counter()
        self.times: dict[int, float] = {}  # by the number of steps done

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if not self.times:
            order, end = trainer.datamodule.loader.order, trainer.max_steps  # type: ignore[attr-defined]
            self.blocks = order.num_blocks
            self.timed = self.cached = range(end // 10 + 1, end // 2)
            if self.blocks >= BLOCKS.stop:
                first, second, last = map(order.first_step, (BLOCKS[0], BLOCKS[1], BLOCKS.stop))
                self.timed, self.cached = range(first, last), range(first + 1, second)  # A first step fills.
        if trainer.global_step in (1, self.timed.start, self.timed.stop, self.cached.start, self.cached.stop):
            self._bench.synchronize()
            self.times[trainer.global_step] = time.perf_counter() - self._began
        trainer.should_stop = trainer.global_step >= self.timed.stop

    def speed(self, steps: range) -> float:
        return len(steps) / (self.times[steps.stop] - self.times[steps.start])


def run(bench: Bench) -> Iterator[Row]:
    if bench.warm:
        return
    with tempfile.TemporaryDirectory() as folder, _capped(bench):
        records, classes = jpegs(bench, Path(folder), IMAGES)
        speeds = []
        for count in (len(records), 10 * len(records) if bench.small else MOST_IMAGES):
            images = _repeated(records, -(-count // len(records)), len(classes))[:count]
            overrides: Config = {
                "model": model_name({}, Facts(bench.on_gpu)),
                "method": "ensemble",
            }
            overrides |= {**SMALL, "trainer.max_steps": len(images) + 4} if bench.small else {}
            config, watch = train_config(bench, overrides, len(images)), BlockWatch(bench)
            fit(bench, config, images, [f"class {number}" for number in range(CLASSES)], watch)
            speeds.append(watch.speed(watch.timed))
            notes: Notes = {
                "share of the first": speeds[-1] / speeds[0],
                "share of its cached steps": speeds[-1] / watch.speed(watch.cached),
                "blocks": watch.blocks,
                "start s": watch.times[1],
                "projected run s": watch.times[1] + config["trainer"]["max_steps"] / speeds[-1],
                "peak GPU MiB": peak_mib(bench),
                "peak host MiB so far": _peak_host_mib(),
            }
            name = f"Training {overrides['model']} on {len(images):,} images of {CLASSES} classes"
            yield Row(name, "steps/s", speeds[-1], notes=notes)


@contextlib.contextmanager
def _capped(bench: Bench) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        if bench.on_gpu:
            total = torch.cuda.get_device_properties().total_memory
            torch.cuda.set_per_process_memory_fraction(min(1.0, GPU_BYTES / total))
            undo.callback(torch.cuda.set_per_process_memory_fraction, 1.0)
        yield


def _repeated(records: Sequence[Record], times: int, num_classes: int) -> list[Record]:
    """Under new names, and with each class split into several."""
    return [
        dataclasses.replace(
            record,
            name=f"{copy}/{number}",
            tags=tuple(tag + num_classes * (number % (CLASSES // num_classes)) for tag in record.tags),
        )
        for copy in range(times)
        for number, record in enumerate(records)
    ]


def _peak_host_mib() -> float:
    """Of this process, without its data workers."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
