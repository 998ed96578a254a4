"""What every command shares: flags, help and short error messages."""

import argparse
import gc
import importlib
import io
import os
import re
import signal
import sys
import textwrap
import traceback
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import wsseg
from wsseg.cli.config import CONFIGS, ConfigFiles, to_yaml
from wsseg.cli.job import Job
from wsseg.cli.keys import INPUT_PATH_KEYS, did_you_mean, leaves, select
from wsseg.cli.overrides import Override
from wsseg.training.run import USER_ERRORS
from wsseg.training.run.signals import StopRequest

__all__ = ["Job", "require_path", "run_command"]


def run_command(
    name: str,
    run: Callable[[Job], float | None],
    argv: Sequence[str] | None = None,
    *,
    about: str,
    configure: Callable[[Job], Job] = Job.compose,
) -> None:
    """Run the command whose config is `configs/<name>.yaml`, once or for each job of a sweep.

    `about` opens the help: what the command does, then examples. `configure` turns a draft of the job into
    the job to run, by way of `Job.compose`. What `run` returns is for a sweeper to optimise. Users' mistakes
    end in one message and `SystemExit(1)`.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the terminal cannot show must not end a run
        sys.stdout.reconfigure(errors="backslashreplace")
    plain = warnings.formatwarning
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"  # type: ignore[assignment]
    try:
        Command(name, run, configure, about).main(sys.argv[1:] if argv is None else argv)
    except USER_ERRORS as error:
        report(error)
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        raise SystemExit(130) from None
    finally:
        warnings.formatwarning = plain
        if argv is None:  # The process ends here, and would first search all of torch for garbage.
            gc.freeze()


@dataclass(frozen=True)
class Command:
    name: str
    run: Callable[[Job], float | None]
    configure: Callable[[Job], Job]
    about: str

    def main(self, argv: Sequence[str]) -> None:
        flags, job = self.parse(argv)
        if flags.help:
            print(self._help(job.files))
        elif flags.multirun and not flags.cfg:
            from wsseg.cli.sweep import Sweep

            Sweep(self, job).run()
        elif flags.cfg:
            print(to_yaml(self.configure(job.draft()).config), end="")
        else:
            self.launch(self.prepare(job))

    def parse(self, argv: Sequence[str]) -> tuple[argparse.Namespace, Job]:
        # wandb's sweeps pass --key=value, with Python's None.
        dashed = re.compile(r"--(?!(?:cfg|config-dir|config-name)=)([+~\w./]+)=(?:(None)|(.*))", re.DOTALL)
        argv = [
            f"{match[1]}={'null' if match[2] else match[3]}" if (match := dashed.fullmatch(each)) else each
            for each in argv
        ]
        flags = self._parser().parse_intermixed_args(argv)
        overrides = tuple(Override.parse(argument) for argument in flags.overrides)
        for key in (override.key for override in overrides if re.match(r"hydra[./]", override.key)):
            if not re.match(r"hydra[./](launcher|sweeper)", key):
                raise ValueError(f"'{key}' has no effect here. Choose the output folder with out=.")
            if not flags.multirun or flags.cfg:
                raise ValueError(f"'{key}' is for sweeps: it needs --multirun, and no --cfg.")
        folder = Path(flags.config_dir).expanduser() if flags.config_dir else None
        return flags, Job(self.name, ConfigFiles(self.name, flags.config_name, folder), overrides)

    def prepare(self, job: Job) -> Job:
        draft = job.draft()
        for key in INPUT_PATH_KEYS:
            if key in draft.typed and select(draft.config, key) is not None:
                require_path(key, select(draft.config, key))
        job = self.configure(draft)
        for key, value in leaves(job.config):
            if value == "???" and key not in job.typed:
                raise ValueError(f"'{key}' is required: add {key}=... to the command. --help shows examples.")
        return job

    def launch(self, job: Job) -> float | None:
        try:
            with StopRequest().obeyed((signal.SIGTERM,)), job.cleanup:
                return self.run(job)
        except RuntimeError as error:
            if type(error).__name__ == "OutOfMemoryError":  # torch's, which this module must not import
                raise ValueError(
                    "The GPU ran out of memory. Free it of other programs, or lower data.batch_size or "
                    "data.crop_size in training, and size or scales in scoring and prediction."
                ) from error
            raise

    def _parser(self) -> argparse.ArgumentParser:
        parser = argparse.ArgumentParser(
            prog=f"wsseg-{self.name.removesuffix('_data')}",
            usage="%(prog)s [options] [key=value ...]",
            description=textwrap.dedent(self.about).strip(),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            add_help=False,
            allow_abbrev=False,
        )
        add = parser.add_argument
        add("overrides", nargs="*", help=argparse.SUPPRESS)
        add("--help", "-h", action="store_true", help="show this page")
        add("--version", action="version", version=f"wsseg {wsseg.__version__}")
        add("--cfg", "-c", choices=["job"], help="print the config and stop")
        add("--resolve", action="store_true", help=argparse.SUPPRESS)  # --cfg always resolves
        add("--multirun", "-m", action="store_true", help="one job for each value of key=a,b,c")
        add("--config-dir", "-cd", metavar="DIR", help="a folder with configs of your own")
        add("--config-name", "-cn", metavar="NAME", help="start from NAME.yaml in that folder")
        return parser

    def _help(self, files: ConfigFiles) -> str:
        text = (CONFIGS / f"{self.name}.yaml").read_text(encoding="utf-8")
        keys = re.sub(r"^defaults:.*\n(?:[ -].*\n)*", "", text, flags=re.MULTILINE).strip()
        groups = [f"  {group}={'|'.join(files.loader.get_group_options(group))}" for group in files.groups]
        heading = ["groups (--cfg job shows the keys inside them):", *groups, ""] if groups else []
        return "\n".join([self._parser().format_help(), *heading, "keys:", textwrap.indent(keys, "  ")])


def import_quickly(name: str) -> None:
    """Import a module that brings in torch, with no garbage collection: that would take seconds."""
    if name not in sys.modules and gc.isenabled():
        gc.disable()
        try:
            importlib.import_module(name)
        finally:
            gc.freeze()
            gc.enable()


def require_path(key: str, path: str) -> None:
    if not os.path.exists(path):
        parent = Path(path).parent
        names = os.listdir(parent)[:1000] if parent.is_dir() else []
        raise FileNotFoundError(
            f"{key}: there is no file or folder '{path}'.{did_you_mean(Path(path).name, names)}"
        )


def report(error: BaseException) -> None:
    if os.environ.get("HYDRA_FULL_ERROR") == "1":
        raise error
    if any("your part" in note for note in getattr(error, "__notes__", ())):
        traceback.print_exception(error)
    else:
        print(f"Error: {error}", file=sys.stderr, flush=True)
