"""One launch of a run, on each rank: build, claim the folder, train, score.

Whatever can refuse the user's input does so before the folder is touched.
"""

import contextlib
import gc
import os
import shlex
import sys
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, ProgressBar
from lightning.pytorch.loggers import Logger

from wsseg.config.inference import InferenceSettings
from wsseg.evaluation.report import write_results
from wsseg.evaluation.scoring import evaluate_run
from wsseg.files import write_atomically
from wsseg.inference.loading import load_predictor, read_checkpoint
from wsseg.method.settings import Method
from wsseg.nn import convert_sync_abn
from wsseg.ops import use_backend
from wsseg.training.checkpoints import Checkpoint
from wsseg.training.module import WeakSegmenter
from wsseg.training.run import provenance, resume
from wsseg.training.run.callbacks import Checkpointer, FiniteGuard, StepBar, StepLogger
from wsseg.training.run.folder import RunFolder, locked, new_folder
from wsseg.training.run.history import HistoryLogger, read_history
from wsseg.training.run.loggers import log_scores, open_logger
from wsseg.training.run.plan import Plan
from wsseg.training.run.ranks import Ranks
from wsseg.training.run.signals import StopRequest
from wsseg.training.run.trainer import build_trainer, max_seconds, training_flags

_PARTS = ("model.backbone", "method.seeds", "method.refiners", "method.extra_losses")


def run_rank(plan: Plan) -> tuple[Path, float | None]:
    """Carry out `plan`. Returns the run's folder, and val's mIoU or, if it has no masks, the tags' mAP."""
    ranks, stop = Ranks(plan.hardware.num_ranks, plan.hardware.devices), StopRequest()
    with use_backend(plan.config["ops"]), stop.obeyed(), contextlib.ExitStack() as cleanup:
        return _Launch(plan, ranks, stop, cleanup).run()


def build_module(
    config: Mapping[str, Any], classes: Sequence[str], init: Checkpoint | None = None, **parts: Any
) -> WeakSegmenter:
    """The module of a run's complete config. `parts` are the objects that it gives by `_target_`."""
    module = WeakSegmenter(
        classes,
        model=config["model"],
        method=Method.from_config(config["method"]),
        inference=config["inference"],
        crop_size=config["data"]["crop_size"],
        teacher=config["teacher"],
        init=init,
        cuda_graph=config["trainer"]["cuda_graph"],
        **parts,
    )
    module.run_config = dict(config)
    return module


class _Launch:
    def __init__(self, plan: Plan, ranks: Ranks, stop: StopRequest, cleanup: contextlib.ExitStack) -> None:
        self.plan, self.config, self.ranks, self.stop, self.cleanup = plan, plan.config, ranks, stop, cleanup
        self.step = 0
        self.facts: dict[str, Any] = {"train_seconds": 0.0, "peak_gpu_bytes": 0}  # the entry "wsseg_run"
        self.loggers: list[Logger] = []

    def run(self) -> tuple[Path, float | None]:
        with training_flags():
            module, trainer = self._build()
            path, self.facts["run_id"] = self.ranks.from_first(self._claim_folder)
            self.folder = RunFolder(path)
            self.cleanup.enter_context(self._saying_how_to_resume())
            if self.step < trainer.max_steps:
                self._fit(module, trainer)
        self.plan.data.trainer = None
        del module, trainer
        gc.collect()  # They refer to each other, and hold memory that scoring needs.
        return path, self._score()

    def _build(self) -> tuple[WeakSegmenter, Trainer]:
        plan, config, ranks = self.plan, self.config, self.ranks
        InferenceSettings.from_dict(config["inference"])
        torch.manual_seed(config["seed"])
        parts = {key.partition(".")[2]: plan.part(key) for key in _PARTS}
        source = plan.resumed_checkpoint or config["init"]
        start = read_checkpoint(source, parts["backbone"]) if source else None
        checkpoint = start if plan.resumed_checkpoint else None
        trainer = build_trainer(config["trainer"], plan.hardware, self._callbacks(), checkpoint)
        self.users_logger = plan.part("logger")
        if not isinstance(self.users_logger, Logger | None):
            raise ValueError("logger._target_ must name one of Lightning's loggers, or a subclass of Logger.")
        module = build_module(config, plan.data.classes, start, **parts)
        if checkpoint is not None:
            module.inference = dict(checkpoint["wsseg"]["inference"])
        if ranks.size > 1 and config["trainer"]["sync_batchnorm"]:
            convert_sync_abn(module)  # Lightning's conversion would drop the layers' activations.
            if plan.hardware.on_gpu:  # Synced plain layers have no CPU form.
                from timm.layers import convert_sync_batchnorm

                convert_sync_batchnorm(module)  # torch's would drop the activations in timm's layers.

        now = {
            "train_fingerprint": plan.fingerprints["train"],
            "teacher_fingerprint": config["teacher"] and provenance.fingerprint_teacher(config["teacher"]),
            "machine": provenance.describe_machine(ranks.device, ranks.size, plan.hardware.precision),
        }
        if checkpoint is not None:
            for notice in (*plan.notices, *resume.compare_runs(checkpoint["wsseg_run"], now)):
                ranks.say(f"Note: {notice}")
            self.facts |= checkpoint["wsseg_run"]
            self.step = checkpoint["global_step"]
        self.facts |= now
        return module, trainer

    def _callbacks(self) -> list[Callback]:
        given, settings = self.plan.part("callbacks") or [], self.config["trainer"]
        given = [given] if isinstance(given, Callback) else given
        users = [each for each in (given.values() if isinstance(given, dict) else given) if each is not None]
        masks = any(record.has_mask for record in self.plan.data.val_records)
        for callback in users:
            if not isinstance(callback, Callback):
                raise ValueError(
                    f"callbacks must each have a Lightning callback as _target_, got {callback!r}."
                )
            if getattr(callback, "monitor", None) == "val/miou" and not masks:
                raise ValueError("A callback monitors val/miou, but val has no masks. Monitor val/tag_map.")
        shown = settings["enable_progress_bar"] and not any(isinstance(each, ProgressBar) for each in users)
        guard, on_terminal = FiniteGuard(self.ranks), sys.stderr.isatty()
        step_logger = StepLogger(guard, prints_lines=shown and not on_terminal)
        every = self.config["checkpoint"]["every_n_steps"]
        self.saver = Checkpointer(self.ranks, guard, self.stop, every, max_seconds(settings))
        self.saver.facts = self.facts
        # Lightning logs a step only after its callbacks, but no saved step may lack its row.
        self.saver.before_save = lambda: self._write_row(step_logger.row)
        return [guard, step_logger, *[StepBar()] * (shown and on_terminal), *users, self.saver]

    def _write_row(self, row: dict[str, float]) -> None:
        if row and self.ranks.is_first:
            self.loggers[0].log_metrics(row, int(row["step"]))
            row.clear()

    def _claim_folder(self) -> tuple[Path, str]:
        """On rank 0: lock the folder, record the launch and start the loggers. Returns folder and run id."""
        plan = self.plan
        folder = RunFolder(plan.out or new_folder("train"))
        self.cleanup.enter_context(locked(folder.path))
        earlier, rows = {}, []
        if plan.resumed_folder is not None:
            source = RunFolder(plan.resumed_folder)
            earlier, rows = provenance.read_provenance(source.provenance), read_history(source.history)
        if plan.resumed_folder is None or not folder.path.samefile(plan.resumed_folder):
            # Read first: the checkpoint may lie in the folder that is about to be cleared.
            copied = plan.resumed_checkpoint.read_bytes() if plan.resumed_checkpoint else None
            folder.remove_earlier_run() if plan.overwrite else folder.refuse_earlier_run()
            if copied is not None:
                write_atomically(folder.checkpoint, copied)
        if self.step < self.config["trainer"]["max_steps"]:
            folder.remove_results()

        given_id = None if plan.sweep else os.environ.get("WANDB_RUN_ID")
        run_id = self.facts.get("run_id") or earlier.get("run_id") or given_id or uuid.uuid4().hex[:12]
        command = f"{plan.program} {shlex.join(plan.arguments)}".strip()
        launch = provenance.describe_launch(command, self.step, self.facts["machine"])
        write_atomically(folder.config, plan.config_yaml.encode())
        record = {
            "run_id": run_id,
            "sweep": plan.sweep,
            "data_fingerprint": plan.fingerprints,
            "teacher_fingerprint": self.facts["teacher_fingerprint"],
            "launches": [*earlier.get("launches", []), launch],
        }
        provenance.write_json(folder.provenance, record)
        steps = (self.step, int(rows[-1]["step"]) if rows else 0)
        self.loggers = [HistoryLogger(folder.history, [row for row in rows if int(row["step"]) <= self.step])]
        if named := self.cleanup.enter_context(
            open_logger(self.config["logger"], folder, run_id, plan.sweep, steps)
        ):
            self.loggers.append(named)
        return folder.path, run_id

    def _fit(self, module: WeakSegmenter, trainer: Trainer) -> None:
        ranks, folder, machine, data = self.ranks, self.folder, self.facts["machine"], self.plan.data
        self.saver.path = folder.checkpoint
        trainer.loggers = self.loggers = self.loggers + [self.users_logger] * (self.users_logger is not None)
        for logger in self.loggers:
            if logger is self.users_logger or self.config["logger"].get("name") == "wandb":
                logger.log_hyperparams(dict(self.config))
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, ModelCheckpoint) and callback.dirpath is None:
                callback.dirpath, callback.save_last = os.path.realpath(folder.checkpoint.parent), False
        classes = "one class" if len(data.classes) == 1 else f"{len(data.classes)} classes"
        ranks.say(
            f"Training {module.model_config['name']} on {len(data.train_records):,} images of {classes}, "
            f"steps {self.step + 1} to {trainer.max_steps} with {data.batch_size} images each.\n"
            f"{f'{ranks.size} x ' * (ranks.size > 1)}{machine['device']}, {machine['precision']}, "
            f"{machine['ops']} ops. Writing to {folder.path}"
        )
        trainer.fit(module, data, ckpt_path=folder.checkpoint if self.plan.resumed_checkpoint else None)
        self.step, self.stop.deferred = trainer.global_step, False
        if number := ranks.largest(self.stop.number)[0]:
            ranks.say(f"Stopped, and saved step {self.step} in {folder.checkpoint}.")
            raise SystemExit(128 + number)
        if self.step < trainer.max_steps:
            cause = "trainer.max_time" if self.saver.out_of_time else "A callback"
            ranks.say(f"{cause} ended training at step {self.step} of {trainer.max_steps}.")
            ranks.say(f"To go on: {self._resume_command()}")

    def _score(self) -> float | None:
        ranks, folder, data = self.ranks, self.folder, self.plan.data
        costs = {
            "steps": self.step,
            "train_seconds": round(self.facts["train_seconds"], 2),
            "peak_gpu_memory_mib": round(self.facts["peak_gpu_bytes"] / 2**20) or None,
        }
        ranks.say(
            f"Trained {self.step} steps in {costs['train_seconds']:.1f} s. Checkpoint: {folder.checkpoint}"
        )
        # From the file, as wsseg-evaluate does, so that the two cannot disagree.
        backbone = self.plan.part("model.backbone")
        predictor = load_predictor(
            read_checkpoint(folder.checkpoint, backbone), ranks.device, backbone=backbone
        )
        scores = evaluate_run(predictor, data.train_records, data.val_records)
        ranks.from_first(
            lambda: log_scores(self.loggers, scores, write_results(folder.path, scores, costs), self.step)
        )
        ranks.say(
            f"{scores.summary()}\nScores: {folder.scores}\n"
            f"Report: {folder.report}\nPictures: {folder.pictures}"
        )
        metrics = scores.as_dict()
        return metrics["tag_map"] if metrics["miou"] is None else metrics["miou"]

    def _resume_command(self) -> str:
        return f"{self.plan.program} {self.folder.resume_argument}"

    @contextlib.contextmanager
    def _saying_how_to_resume(self) -> Iterator[None]:
        try:
            yield
        except (SystemExit, KeyboardInterrupt):
            self.ranks.say(f"To go on: {self._resume_command()}")
            raise
        except OSError as error:
            raise OSError(f"{error}\nOnce that is put right, go on with: {self._resume_command()}") from error
        except FloatingPointError as error:
            if not self.folder.checkpoint.exists():
                raise
            raise FloatingPointError(
                f"{error} The last good checkpoint is {self.folder.checkpoint}."
            ) from error
