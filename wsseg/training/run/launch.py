"""One launch of a run, on each rank: build, claim the folder, train, score.

Whatever can refuse the user's input does so before the folder is touched.
"""

import contextlib
import gc
import os
import shlex
import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, ProgressBar
from lightning.pytorch.loggers import Logger

from wsseg.checkpoint import Checkpoint, write_checkpoint
from wsseg.config.resolve import open_keys
from wsseg.config.run import TrainerSettings
from wsseg.evaluation.finished_run import calibrate_and_score
from wsseg.evaluation.outline_settings import CHOICES, choose_outline_settings
from wsseg.evaluation.report import RESULT_PATTERNS, write_results
from wsseg.evaluation.scores import Scores
from wsseg.files import replacing
from wsseg.inference.loading import load_predictor, open_checkpoint
from wsseg.ops import use_backend
from wsseg.progress import Progress, showing_progress
from wsseg.training.arguments import describe_method
from wsseg.training.module import WeakSegmenter
from wsseg.training.run import provenance, resume
from wsseg.training.run.callbacks import Checkpointer, FiniteGuard, StepLogger
from wsseg.training.run.folder import (
    CONFIG,
    PROVENANCE,
    REQUESTED,
    SPLIT,
    RunFolder,
    claimed,
    new_folder,
    resume_argument,
)
from wsseg.training.run.history import HistoryLogger, read_history
from wsseg.training.run.loggers import log_scores, open_logger
from wsseg.training.run.plan import Plan
from wsseg.training.run.ranks import Ranks
from wsseg.training.run.signals import StopRequest
from wsseg.training.run.trainer import build_trainer, pool_norm_statistics, training_flags, users_callbacks

_PARTS = ("model.backbone", "method.seeds", "method.refiners", "method.extra_losses")


def run_rank(plan: Plan) -> tuple[Path, float | None]:
    """Carry out `plan`. Returns the run's folder, and val's mIoU or, if it has no masks, the tags' mAP."""
    ranks, stop = Ranks(plan.hardware.num_ranks, plan.hardware.devices), StopRequest()
    shown = ranks.is_first and plan.config["trainer"]["enable_progress_bar"]
    with use_backend(plan.config["ops"]), stop.obeyed(), showing_progress(shown), Progress("Working"):
        return _Launch(plan, ranks, stop).run()


def build_module(
    config: Mapping[str, Any], classes: Sequence[str], init: Checkpoint | None = None, **parts: Any
) -> WeakSegmenter:
    """The module of a resolved config. `parts` are the objects that it gives by `_target_`."""
    module = WeakSegmenter(
        classes,
        model=config["model"],
        method=config["method"],
        inference=config["inference"],
        crop_size=config["data"]["crop_size"],
        teacher=config["teacher"],
        init=init,
        cuda_graph=config["trainer"]["cuda_graph"],
        **parts,
    )
    # Only the network knows its depth and sizes.
    module.run_config = {**config, "model": module.config["model"]}
    return module


def _with_inference(saved: dict[str, Any], chosen: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's entry "wsseg", with the test-time settings that the masks have `chosen`."""
    if not chosen:
        return saved
    inference = saved["inference"] | chosen
    return saved | {
        "inference": inference,
        "config": saved["config"] | {"inference": inference},
        "findings": saved["findings"] | {"inference": chosen},
    }


class _Launch:
    def __init__(self, plan: Plan, ranks: Ranks, stop: StopRequest) -> None:
        self.plan, self.config, self.ranks, self.stop = plan, plan.config, ranks, stop
        self.step = 0
        self.facts: dict[str, Any] = {"train_seconds": 0.0, "peak_gpu_bytes": 0}  # the entry "wsseg_run"
        self.facts["open_inference"] = open_keys(plan.requested, "inference", CHOICES)
        self.loggers: list[Logger] = []
        self.cleanup = contextlib.ExitStack()

    def run(self) -> tuple[Path, float | None]:
        with self.cleanup:
            with training_flags():
                module, trainer = self._build()
                # `folder` is where the files are written: in `out`, or beside an earlier run that lies there.
                self.out, self.folder, self.facts["run_id"] = self.ranks.from_first(self._claim_folder)
                self.cleanup.enter_context(self._saying_how_to_resume())
                if self.step < trainer.max_steps:
                    self._fit(module, trainer)
            self.plan.data.trainer = None
            del module, trainer
            gc.collect()  # They refer to each other, and hold memory that scoring needs.
            scores = self._score()
        if scores is None:
            return self.out, None
        self.ranks.say(
            f"{scores.summary(str(self.out))}\nCheckpoint: {RunFolder(self.out).checkpoint}\n"
            f"Scores: {self.out / 'metrics.json'}\nReport: {self.out / 'report.html'}"
        )
        metrics = scores.as_dict()
        return self.out, metrics["tag_map"] if metrics["miou"] is None else metrics["miou"]

    def _build(self) -> tuple[WeakSegmenter, Trainer]:
        plan, config, ranks = self.plan, self.config, self.ranks
        torch.manual_seed(config["seed"])
        parts = {key.partition(".")[2]: plan.part(key) for key in _PARTS}
        source = plan.resumed.checkpoint or config["init"]
        start = open_checkpoint(source, parts["backbone"]) if source else None
        checkpoint = start if plan.resumed.checkpoint else None
        trainer = build_trainer(config["trainer"], plan.hardware, self._callbacks(), checkpoint)
        self.users_logger = plan.part("logger")
        if not isinstance(self.users_logger, Logger | None):
            raise ValueError("logger._target_ must name one of Lightning's loggers, or a subclass of Logger.")
        module = build_module(config, plan.data.classes, start, **parts)
        self.config = module.run_config or config
        if ranks.size > 1 and config["trainer"]["sync_batchnorm"]:
            pool_norm_statistics(module, plan.hardware)

        now = {
            "train_fingerprint": plan.fingerprints["train"],
            "teacher_fingerprint": config["teacher"] and provenance.fingerprint_teacher(config["teacher"]),
            "machine": provenance.describe_machine(ranks.device, ranks.size, plan.hardware.precision),
        }
        if checkpoint is not None:
            resume.refuse_lost_method(checkpoint, trainer.max_steps)
            for notice in (*plan.notices, *resume.compare_runs(checkpoint["wsseg_run"], now)):
                ranks.say(f"Note: {notice}")
            self.facts |= checkpoint["wsseg_run"]
            self.step = checkpoint["global_step"]
        self.facts |= now
        return module, trainer

    def _callbacks(self) -> list[Callback]:
        has_masks = any(record.has_mask for record in self.plan.data.val_records)
        users = users_callbacks(self.plan.part("callbacks"), has_masks)
        guard, every = FiniteGuard(self.ranks), self.config["checkpoint"]["every_n_steps"]
        max_seconds = TrainerSettings.among(self.config["trainer"]).max_seconds()
        self.step_logger = StepLogger(guard)
        self.saver = Checkpointer(self.ranks, guard, self.stop, every, max_seconds, self.facts, self._saving)
        return [guard, self.step_logger, *users, self.saver]

    @contextlib.contextmanager
    def _saving(self) -> Iterator[Path]:
        """Gives the checkpoint's path."""
        # Lightning logs a step only after its callbacks, but no saved step may lack its row.
        if self.ranks.is_first and (row := self.step_logger.row):
            self.loggers[0].log_metrics(row, int(row["step"]))
            row.clear()
        yield self.folder.checkpoint
        if self.ranks.is_first:  # Scores and pictures belong to one checkpoint.
            self.output.remove(RESULT_PATTERNS)

    def _claim_folder(self) -> tuple[Path, RunFolder, str]:
        """On rank 0: take the folder, record the launch and start the loggers. Also returns the run's id."""
        plan, resumed = self.plan, self.plan.resumed
        out = plan.out or new_folder("train")
        self.output = output = self.cleanup.enter_context(
            claimed(out, plan.overwrite, resumed, RESULT_PATTERNS)
        )
        folder, earlier, rows = RunFolder(output.work), {}, []
        if resumed.folder is not None:
            source = RunFolder(resumed.folder)
            earlier, rows = provenance.read_provenance(source.provenance), read_history(source.history)
        if resumed.checkpoint is not None and not resumed.goes_on_in(out):
            with replacing(folder.checkpoint) as draft:
                shutil.copyfile(resumed.checkpoint, draft)

        given_id = None if plan.sweep else os.environ.get("WANDB_RUN_ID")
        run_id = self.facts.get("run_id") or earlier.get("run_id") or given_id or uuid.uuid4().hex[:12]
        command = f"{plan.program} {shlex.join(plan.arguments)}".strip()
        launch = provenance.describe_launch(command, self.step, self.facts["machine"])
        record = {
            "run_id": run_id,
            "sweep": plan.sweep,
            "data_fingerprint": plan.fingerprints,
            "teacher_fingerprint": self.facts["teacher_fingerprint"],
            "launches": [*earlier.get("launches", []), launch],
        }
        output.write(REQUESTED, plan.to_yaml(plan.requested).encode())
        output.write(CONFIG, plan.to_yaml(self.config).encode())
        output.write(SPLIT, plan.images.split_json())
        output.write(PROVENANCE, provenance.as_json(record))

        steps = (self.step, int(rows[-1]["step"]) if rows else 0)
        self.loggers = [HistoryLogger(folder.history, [row for row in rows if int(row["step"]) <= self.step])]
        settings = {"run_name": out.resolve().name, "group": plan.sweep, "project": "wsseg"}
        settings |= {key: value for key, value in self.config["logger"].items() if value is not None}
        if named := self.cleanup.enter_context(open_logger(settings, folder, run_id, steps)):
            self.loggers.append(named)
        return out, folder, run_id

    def _fit(self, module: WeakSegmenter, trainer: Trainer) -> None:
        ranks, folder = self.ranks, self.folder
        trainer.loggers = self.loggers = self.loggers + [self.users_logger] * (self.users_logger is not None)
        for logger in self.loggers:
            if logger is self.users_logger or self.config["logger"].get("name") == "wandb":
                logger.log_hyperparams(dict(self.config))
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, ModelCheckpoint) and callback.dirpath is None:
                callback.dirpath, callback.save_last = os.path.realpath(folder.checkpoint.parent), False
        ranks.say(self._header(module, trainer.max_steps))
        has_own_bar = isinstance(trainer.progress_bar_callback, ProgressBar)
        self.step_logger.task = task = Progress("Training", trainer.max_steps, "steps", self.step)
        with showing_progress(False) if has_own_bar else task:
            trainer.fit(
                module, self.plan.data, ckpt_path=folder.checkpoint if self.plan.resumed.checkpoint else None
            )
        self.step, self.stop.deferred = trainer.global_step, False
        if number := ranks.largest(self.stop.number)[0]:
            ranks.say(f"Stopped, and saved step {self.step} in {folder.checkpoint}.")
            raise SystemExit(128 + number)
        ranks.say(f"Trained {self.step} steps in {self.facts['train_seconds']:.1f} s.")
        if self.step < trainer.max_steps:
            cause = "trainer.max_time" if self.saver.out_of_time else "A callback"
            ranks.say(f"{cause} ended training at step {self.step} of {trainer.max_steps}.")
            ranks.say(f"To go on: {self._resume_command()}")

    def _header(self, module: WeakSegmenter, max_steps: int) -> str:
        data, machine, size = self.plan.data, self.facts["machine"], self.ranks.size
        classes = "one class" if len(data.classes) == 1 else f"{len(data.classes)} classes"
        ops = "CUDA kernels" if machine["ops"] == "cuda" else "plain PyTorch ops"
        devices = machine["device"] if size == 1 else f"{size} x {machine['device']}"
        caveat = "" if self.folder.path == self.out else ", whose earlier run stays until this one has ended"
        return (
            f"Training {self.config['model']['name']} on {len(data.train_records):,} images of {classes}, "
            f"steps {self.step + 1} to {max_steps} with {data.batch_size} images each.\n"
            f"Method: {describe_method(module.method, module.teacher is not None)}\n"
            f"Device: {devices}, {ops}, precision {machine['precision']}\n"
            f"Writing to {self.out}{caveat}"
        )

    def _score(self) -> Scores | None:
        # From the file, as wsseg-evaluate does, so that the two cannot disagree.
        backbone = self.plan.part("model.backbone")
        checkpoint = open_checkpoint(self.folder.checkpoint, backbone)
        predictor = load_predictor(checkpoint, self.ranks.device, backbone=backbone)
        train, val = self.plan.data.train_records, self.plan.data.val_records
        keys = self.facts["open_inference"]
        chosen = self.ranks.from_first(lambda: choose_outline_settings(predictor, train, keys))
        presence, scores = calibrate_and_score(predictor.with_settings(**chosen), train, val)
        saved = _with_inference(checkpoint["wsseg"] | {"presence": presence}, chosen)
        findings = saved["findings"]
        if source := findings.get("outlines", {}).get("source"):  # A score says which labels training saw.
            scores.protocol["outlines"] = source
        extra = {
            "steps": self.step,
            "train_seconds": round(self.facts["train_seconds"], 2),
            "peak_gpu_memory_mib": round(self.facts["peak_gpu_bytes"] / 2**20) or None,
            "fit": findings,
        }

        def write() -> None:
            self.output.remove(RESULT_PATTERNS)
            if saved != checkpoint["wsseg"]:
                write_checkpoint(self.folder.checkpoint, checkpoint | {"wsseg": saved})
            if chosen:
                config = {**self.config, "inference": saved["inference"]}
                self.output.write(CONFIG, self.plan.to_yaml(config).encode())
            log_scores(self.loggers, scores, write_results(self.folder.path, scores, extra), self.step)

        self.ranks.from_first(write)
        return scores

    def _resume_command(self) -> str:
        return f"{self.plan.program} {resume_argument(self.out)}"

    @contextlib.contextmanager
    def _saying_how_to_resume(self) -> Iterator[None]:
        def can_resume() -> bool:
            return self.folder.path == self.out or self.folder.checkpoint.exists()

        try:
            yield
        except (SystemExit, KeyboardInterrupt):
            if can_resume():
                self.ranks.say(f"To go on: {self._resume_command()}")
            raise
        except OSError as error:
            if not can_resume():
                raise
            raise OSError(f"{error}\nOnce that is put right, go on with: {self._resume_command()}") from error
        except FloatingPointError as error:
            if not self.folder.checkpoint.exists():
                raise
            raise FloatingPointError(
                f"{error} The last good checkpoint is {self.folder.checkpoint}."
            ) from error
