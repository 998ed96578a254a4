"""What happens between two steps: checking, logging, saving and stopping.

On one device, only logging and saving steps read anything from it.
"""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch import Tensor

from wsseg.files import writing_atomically
from wsseg.progress import Progress
from wsseg.training.run.ranks import Ranks
from wsseg.training.run.signals import StopRequest

SECONDS_BETWEEN_SAVES = 60


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes beside the file and renames. Lightning's own goes through the temporary folder."""

    def __init__(self, resumed: dict[str, Any] | None) -> None:
        super().__init__()
        self._resumed = resumed  # already read, checked and migrated

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with writing_atomically(Path(path)) as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:  # After a full disk, torch fails again as it ends the archive.
                raise error.__context__ if isinstance(error.__context__, OSError) else error from None

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        resumed, self._resumed = self._resumed, None
        return resumed or super().load_checkpoint(*args, **kwargs)


class FiniteGuard(Callback):
    """Keeps each step's loss on the device until a logging or saving step asks whether all were finite."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._losses: list[Tensor] = []

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, *_: Any) -> None:
        self._losses.append(outputs["loss"])

    def check(self, trainer: Trainer, network: torch.nn.Module | None = None) -> None:
        """A finite loss can still give a gradient that ruins the weights, so a save gives `network` too."""
        losses, self._losses = self._losses, []
        finite = torch.stack(losses).isfinite().tolist() if losses else []
        weights = network.state_dict().values() if network else ()
        whole = [each.isfinite().all() for each in weights if torch.is_tensor(each)]
        batches_ago, ruined = self._ranks.largest(
            0 if all(finite) else len(finite) - finite.index(False),
            bool(whole) and not torch.stack(whole).all(),
        )
        if batches_ago or ruined:
            step = trainer.global_step - max(batches_ago - 1, 0) // trainer.accumulate_grad_batches
            cause = "loss was not finite at" if batches_ago else "weights were not finite after"
            precision = "" if trainer.precision == "32-true" else ", or trainer.precision=32"
            raise FloatingPointError(
                f"The {cause} step {step}, so the run was stopped. Try a lower learning rate{precision}."
            )


class StepLogger(Callback):
    """Adds the rate and the speed to the module's metrics, and keeps the progress up to date."""

    def __init__(self, guard: FiniteGuard) -> None:
        self._guard, self._is_warm = guard, False
        self._since: tuple[int, float] | None = None  # the latest logged step, and its time
        self.task = Progress("Training")
        self.row: dict[str, float] = {}  # the metrics of that step

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self._step = trainer.global_step
        self._since = self._since or (self._step, time.perf_counter())

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        self.task.done = step = trainer.global_step
        if not self._is_warm:  # The first batch waits for the caches to fill.
            self._is_warm = True
            self.task.restart_clock(module.work_done)  # Steps differ in cost.
        if step == self._step or (step % trainer.log_every_n_steps and step != trainer.max_steps):
            return
        self._guard.check(trainer)
        assert self._since is not None
        now = time.perf_counter()
        speed, self._since = (step - self._since[0]) / (now - self._since[1]), (step, now)
        rate = float(trainer.optimizers[0].param_groups[0]["lr"])
        # Without "step", Lightning would count from 0.
        own = {"learning_rate": rate, "steps_per_second": speed, "step": float(step)}
        module.log_dict({name: torch.tensor(value) for name, value in own.items()})
        self.row = {name: float(torch.tensor(value)) for name, value in (module.metrics.latest | own).items()}
        self.task.detail = f"loss {self.row['loss']:.4g}, {speed:.1f} steps/s"

    def on_validation_epoch_end(self, trainer: Trainer, module: Any) -> None:
        module.log("step", float(trainer.global_step), sync_dist=True, reduce_fx="max")


class Checkpointer(Callback):
    """Saves on schedule and at the end, and ends the run on a signal or when its time is up.

    Lightning's ModelCheckpoint would save weights that are not finite, and skip a last step that is off its
    schedule. Lightning's SIGTERM handler saves nothing, and hangs the ranks unless rank 0 gets the signal.
    """

    def __init__(
        self,
        ranks: Ranks,
        guard: FiniteGuard,
        stop: StopRequest,
        every_n_steps: int | None,
        max_seconds: float,
        facts: dict[str, Any],
        saving: Callable[[], AbstractContextManager[Path]],
    ) -> None:
        self._ranks, self._guard, self._stop = ranks, guard, stop
        self._every_n_steps, self._max_seconds = every_n_steps, max_seconds
        self.facts = facts  # the checkpoint's "wsseg_run" entry
        self._saving = saving  # surrounds each save, and gives the path

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._stop.take_over_sigterm()
        # Filling the caches comes after this, and counts as training time.
        self._started_at = self._saved_at = time.monotonic()
        self._earlier_seconds, self._saved_step = self.facts["train_seconds"], -1
        if module.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(module.device)

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self._step, self._stop.deferred = trainer.global_step, self._stop.deferred or not self._stop.number

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        step, now, every = trainer.global_step, time.monotonic(), self._every_n_steps
        if step == self._step:  # Gradients are still being accumulated.
            return
        # Clocks and signals differ between ranks, yet all must save and stop after the same step.
        number, self.out_of_time, due = self._ranks.largest(
            self._stop.number,
            now - self._started_at >= self._max_seconds,
            step % every == 0 if every else now - self._saved_at >= SECONDS_BETWEEN_SAVES,
        )
        if number or self.out_of_time:
            trainer.should_stop, trainer.limit_val_batches = True, 0
        if due or trainer.should_stop or step == trainer.max_steps:
            self._save(trainer)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        if self._saved_step != trainer.global_step:  # Another callback has stopped the run.
            self._save(trainer)

    def _save(self, trainer: Any) -> None:
        module = trainer.lightning_module
        with self._stop.saving:
            self._guard.check(trainer, module.network)
            self.facts["train_seconds"] = self._earlier_seconds + time.monotonic() - self._started_at
            if module.device.type == "cuda":
                peak = torch.cuda.max_memory_allocated(module.device)
                [self.facts["peak_gpu_bytes"]] = self._ranks.largest(max(peak, self.facts["peak_gpu_bytes"]))
            module.switch.pool_figures()
            with self._saving() as path:
                trainer.save_checkpoint(path, weights_only=False)
        self._saved_at, self._saved_step = time.monotonic(), trainer.global_step

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint["wsseg_run"] = dict(self.facts)
