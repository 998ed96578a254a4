"""`--multirun`: Hydra's sweeper and launcher run the jobs, in the folders out/0, out/1 and so on."""

import copy
import itertools
import os
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.experimental.callback import Callback
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from wsseg.cli.job import Job
from wsseg.cli.overrides import Override, escape
from wsseg.cli.runner import Command, report
from wsseg.training.run import USER_ERRORS
from wsseg.training.run.folder import claim_folder, is_first_rank, timestamp

# Hydra is to write no logs or files of its own into a job's folder.
_QUIET = ["hydra/job_logging=none", "hydra/hydra_logging=none", "hydra.output_subdir=null"]


class Sweep:
    """The sweeper sees only the swept keys. The others stay here, out of Hydra's grammar."""

    def __init__(self, command: Command, job: Job) -> None:
        self.command, self.out, self.failed, self.count = command, "", list[str](), 0
        self.plugins = [str(each) for each in job.overrides if each.key.startswith(("hydra.", "hydra/"))]
        others = [each for each in job.overrides if str(each) not in self.plugins]
        self.swept = [sweep for each in others if (sweep := each.sweep())]
        self.job = replace(job, overrides=tuple(each for each in others if not each.sweep()))

    def run(self) -> None:
        # A mistake in the last job should not wait for the others to finish.
        parsed = OverridesParser.create(self.job.files.loader).parse_overrides(self.swept)
        axes = [
            [f"{each.get_key_element()}={text}" for text in each.sweep_string_iterator()]
            for each in parsed
            if each.is_discrete_sweep()
        ]
        points = itertools.islice(itertools.product(*axes), 200)  # A search's space may have no end.
        first, *_ = [self.command.prepare(self._job(point)) for point in points]
        selections = [each for each in self.job.overrides if first.files.selects_group(each)]
        master = copy.deepcopy(first.files.compose(selections, [*_QUIET, *self.plugins]))
        plain = all("core_plugins" in master.hydra[kind]._target_ for kind in ("launcher", "sweeper"))
        if len(axes) < len(parsed) and "core_plugins" in master.hydra.sweeper._target_:
            raise ValueError("An interval needs a sweeper, such as hydra/sweeper=optuna. Or list the values.")
        if str(master.hydra.sweeper.get("direction")).endswith("minimize"):
            print("Warning: scores are best high. Add hydra.sweeper.direction=maximize.", file=sys.stderr)

        out, overwrite = first.config.get("out"), bool(first.config.get("overwrite"))
        numbers = [str(number) for number in range(1000)]
        with (
            claim_folder(first.command, out, overwrite, numbers) as root,
            tempfile.TemporaryDirectory() as scratch,
        ):
            self.out = str(root)
            self.job = replace(self.job, sweep=f"{root.resolve().name}_{timestamp()}" if out else root.name)
            # Plug-ins keep their logs and results beside the jobs. Hydra's own have nothing worth keeping.
            master.hydra.sweep.dir = escape(scratch if plain else str(root))
            context: Any = HydraContext(config_loader=self, callbacks=Callback())  # type: ignore[arg-type]
            sweeper = Plugins.instance().instantiate_sweeper(
                hydra_context=context, task_function=self._launch, config=master
            )
            try:
                sweeper.sweep(self.swept)
            except USER_ERRORS as error:
                if not self.failed:
                    raise
                raise ValueError(
                    f"{len(self.failed)} of {self.count} jobs failed: {', '.join(self.failed)}."
                ) from error
            finally:
                if not plain:
                    (root / "multirun.yaml").unlink(missing_ok=True)

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: Sequence[str]) -> DictConfig:
        """What sweepers and launchers ask of Hydra's ConfigLoader: the config to call `_launch` with."""
        self.command.prepare(self._job(sweep_overrides))
        point = {"point": escape(list(sweep_overrides)), "number": "${hydra:job.num}"}
        return OmegaConf.create({"hydra": master_config.hydra, **point})

    def _job(self, point: Sequence[str]) -> Job:
        return replace(self.job, overrides=(*self.job.overrides, *map(Override.parse, point)))

    def _launch(self, config: DictConfig) -> float | None:
        out = os.path.join(self.out, str(config.number))
        self.count += 1
        if is_first_rank():
            print(f"Job {config.number} ({' '.join(config.point)}) writes to {out}", flush=True)
        try:
            return self.command.launch(self.command.prepare(self._job([*config.point, f"++out={out}"])))
        except USER_ERRORS as error:
            report(error)
            if "RANK" in os.environ or int(os.environ.get("SLURM_NTASKS", "1")) > 1:
                raise SystemExit(1) from None  # the other ranks may still be inside this job
            self.failed.append(str(config.number))
            raise
