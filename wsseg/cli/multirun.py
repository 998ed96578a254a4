"""`--multirun`: Hydra's sweeper and launcher run the jobs, in the folders out/0, out/1 and so on."""

import contextlib
import copy
import itertools
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.experimental.callback import Callback
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from wsseg.cli.arguments import Argument, escape
from wsseg.cli.compose import ConfigFiles, create_loader
from wsseg.cli.schema import Schema
from wsseg.files import OutputFolder, locked
from wsseg.progress import say
from wsseg.training.run import USER_ERRORS
from wsseg.training.run.folder import is_first_rank, new_folder, timestamp

# Hydra is to write no logs or files of its own into a job's folder.
_QUIET = ["hydra/job_logging=none", "hydra/hydra_logging=none", "hydra.output_subdir=null"]
_PLUGINS_FILES = ("multirun.yaml", "optimization_results.yaml")
_MOST_JOBS_CHECKED = 200  # A search's space may have no end.


class Sweep:
    """The sweeper sees only the swept keys. The others stay here, out of Hydra's grammar."""

    def __init__(
        self,
        command: str,
        files: ConfigFiles,
        arguments: Sequence[Argument],
        prepare: Callable[[ConfigFiles, Sequence[Argument], str | None], Any],
        launch: Callable[[Any], float | None],
    ) -> None:
        self.command, self.files, self.prepare, self.launch = command, files, prepare, launch
        self.plugins = [str(each) for each in arguments if each.name.startswith(("hydra.", "hydra/"))]
        keys = Schema(files.settings).keys
        sweeps = {
            each: each.as_sweep(keys.get(each.name)) for each in arguments if str(each) not in self.plugins
        }
        self.swept = [sweep for sweep in sweeps.values() if sweep]
        self.fixed = [argument for argument, sweep in sweeps.items() if not sweep]
        self.out, self.name, self.failed, self.count = Path(), "", list[str](), 0

    def run(self) -> None:
        # A mistake in the last job should not wait for the others to finish.
        parsed = OverridesParser.create(create_loader(self.files.user_folder)).parse_overrides(self.swept)
        axes = [
            [f"{each.get_key_element()}={text}" for text in each.sweep_string_iterator()]
            for each in parsed
            if each.is_discrete_sweep()
        ]
        first, *_ = map(self._job, itertools.islice(itertools.product(*axes), _MOST_JOBS_CHECKED))
        selections = list(filter(self.files.selects_group, self.fixed))
        master = copy.deepcopy(self.files.compose(selections, [*_QUIET, *self.plugins]))
        is_core = {kind: "core_plugins" in master.hydra[kind]._target_ for kind in ("launcher", "sweeper")}
        if len(axes) < len(parsed) and is_core["sweeper"]:
            raise ValueError("An interval needs a sweeper, such as hydra/sweeper=optuna. Or list the values.")
        if str(master.hydra.sweeper.get("direction")).endswith("minimize"):
            warnings.warn("Scores are best high. Add hydra.sweeper.direction=maximize.", stacklevel=1)

        out, overwrite = first.config.get("out"), first.config.get("overwrite", False)
        with self._claimed(out, overwrite), tempfile.TemporaryDirectory() as scratch:
            # Plug-ins keep their logs and results beside the jobs. Hydra's own have nothing worth keeping.
            master.hydra.sweep.dir = escape(scratch if all(is_core.values()) else str(self.out))
            context: Any = HydraContext(config_loader=self, callbacks=Callback())  # type: ignore[arg-type]
            sweeper = Plugins.instance().instantiate_sweeper(
                hydra_context=context, task_function=self._launch, config=master
            )
            try:
                sweeper.sweep(self.swept)
            except USER_ERRORS as error:
                if not self.failed:
                    raise
                failed = ", ".join(self.failed)
                raise ValueError(f"{len(self.failed)} of {self.count} jobs failed: {failed}.") from error
            finally:
                Path(self.out, "multirun.yaml").unlink(missing_ok=True)

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: Sequence[str]) -> DictConfig:
        """What sweepers and launchers ask of Hydra's ConfigLoader: the config to call `_launch` with."""
        self._job(sweep_overrides)
        point = {"point": escape(list(sweep_overrides)), "number": "${hydra:job.num}"}
        return OmegaConf.create({"hydra": master_config.hydra, **point})

    @contextlib.contextmanager
    def _claimed(self, out: str | None, overwrite: bool) -> Iterator[None]:
        """Lock the sweep's folder. Each job answers for its own."""
        is_first = is_first_rank()
        self.out = Path(out) if out else new_folder(self.command) if is_first else Path(timestamp())
        self.name = f"{self.out.resolve().name}_{timestamp()}" if out else self.out.name
        if not is_first:
            yield
            return
        with locked(self.out):
            if (self.out / "0").exists() and not overwrite:
                raise FileExistsError(
                    f"'{self.out}' holds a sweep. Choose another out=, or add overwrite=true."
                )
            folder = OutputFolder(self.out, "sweep")
            folder.check(_PLUGINS_FILES, overwrite)
            with folder.recording(_PLUGINS_FILES):
                yield

    def _job(self, point: Sequence[str]) -> Any:
        return self.prepare(self.files, [*self.fixed, *map(Argument.parse, point)], self.name)

    def _launch(self, config: DictConfig) -> float | None:
        out = self.out / str(config.number)
        self.count += 1
        if is_first_rank():
            say(f"Job {config.number} ({' '.join(config.point)}) writes to {out}")
        try:
            return self.launch(self._job([*config.point, f"++out={out}"]))
        except USER_ERRORS:
            if "RANK" in os.environ or int(os.environ.get("SLURM_NTASKS", "1")) > 1:
                raise SystemExit(1) from None  # The other ranks may still be inside this job.
            self.failed.append(str(config.number))
            raise
