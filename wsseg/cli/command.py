"""What every command shares: flags, the check of its keys, progress, and short error messages.

Example:
    def _run(job: Job[BlurSettings]) -> None:
        with job.output(["*.png"]) as folder:
            blur(job.settings.radius, folder.work)

    main = Command("blur", BlurSettings, _run, "Blur images.")
"""

import argparse
import contextlib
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
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import wsseg
from wsseg.cli.arguments import Argument
from wsseg.cli.compose import CONFIGS, ConfigFiles, to_yaml
from wsseg.cli.multirun import Sweep
from wsseg.cli.reference import keys_help
from wsseg.cli.schema import Schema
from wsseg.config.command import CommandSettings, Values
from wsseg.files import OutputFolder, output_folder
from wsseg.progress import Progress, say, showing_progress
from wsseg.training.run import USER_ERRORS
from wsseg.training.run.folder import is_first_rank, new_folder
from wsseg.training.run.signals import StopRequest

S = TypeVar("S", bound=CommandSettings)


@dataclass(frozen=True)
class Job(Generic[S]):
    """One run of a command."""

    command: str
    settings: S
    config: Values  # only what the user set, as plain values
    arguments: tuple[str, ...]  # the command line that runs this job alone
    sweep: str | None = None  # the name that the jobs of one --multirun share

    def output(self, patterns: Collection[str]) -> contextlib.AbstractContextManager[OutputFolder]:
        """`wsseg.files.output_folder` for `out` and `overwrite`. Other ranks than the first touch nothing."""
        out = self.config.get("out")
        if not is_first_rank():
            return contextlib.nullcontext(OutputFolder(Path(out or "."), self.command))
        path = Path(out) if out else new_folder(self.command)
        return output_folder(path, self.command, patterns, self.config.get("overwrite", False))


@dataclass(frozen=True)
class Command(Generic[S]):
    """A command's entry point: call it with a list of arguments, or with none for those of the process."""

    name: str  # wsseg-<name>
    settings: type[S]
    run: Callable[[Job[S]], float | None]  # What it returns is for a sweeper to optimise.
    about: str  # opens the help: what the command does, then examples
    resolve: Callable[[Values], Values] | None = None  # fills in what --cfg is to show

    def __call__(self, argv: Sequence[str] | None = None) -> None:
        """Run once, or for each job of a sweep. Users' mistakes end in one message and `SystemExit(1)`."""
        if isinstance(
            sys.stdout, io.TextIOWrapper
        ):  # A name that the terminal cannot show must not end a run.
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            with _plain_warnings():
                self._main(*self.parse(sys.argv[1:] if argv is None else argv))
        except USER_ERRORS as error:
            report(error)
            raise SystemExit(1) from None
        except KeyboardInterrupt:
            say("Interrupted.", sys.stderr)
            raise SystemExit(130) from None
        finally:
            if argv is None:  # The process ends here, and would first search all of torch for garbage.
                gc.freeze()

    def parse(self, argv: Sequence[str]) -> tuple[argparse.Namespace, ConfigFiles, list[Argument]]:
        # wandb's sweeps pass --key=value, with Python's None.
        dashed = re.compile(r"--(?!(?:cfg|config-dir|config-name)=)([+~\w./]+)=(?:(None)|(.*))", re.DOTALL)
        flags = self._parser().parse_intermixed_args(
            [
                f"{match[1]}={'null' if match[2] else match[3]}"
                if (match := dashed.fullmatch(each))
                else each
                for each in argv
            ]
        )
        arguments = [] if flags.help else list(map(Argument.parse, flags.arguments))
        for key in (argument.name for argument in arguments if re.match(r"hydra[./]", argument.name)):
            if not re.match(r"hydra[./](launcher|sweeper)", key):
                raise ValueError(f"'{key}' has no effect here. Choose the output folder with out=.")
            if not flags.multirun or flags.cfg:
                raise ValueError(f"'{key}' is for sweeps: it needs --multirun, and no --cfg.")
        folder = Path(flags.config_dir).expanduser() if flags.config_dir else None
        if folder is not None and not folder.is_dir():
            raise FileNotFoundError(f"--config-dir: there is no folder '{folder}'.")
        ours = self.name if (CONFIGS / f"{self.name}.yaml").is_file() else None
        return flags, ConfigFiles(self.settings, flags.config_name or ours, folder), arguments

    def prepare(self, files: ConfigFiles, arguments: Sequence[Argument], sweep: str | None = None) -> Job[S]:
        """Raises for a wrong key or value, and for an input that is not there."""
        schema, config = Schema(self.settings), files.config(arguments)
        schema.require_inputs(config)
        flags = [f"--config-dir={files.user_folder}"] if files.user_folder else []
        flags += [f"--config-name={files.name}"] if files.name not in (None, self.name) else []
        return Job(self.name, schema.build(config), config, (*flags, *map(str, arguments)), sweep)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        try:
            with (
                StopRequest().obeyed((signal.SIGTERM,)),
                showing_progress(is_first_rank()),
                Progress("Working"),
            ):
                yield
        except RuntimeError as error:
            if type(error).__name__ == "OutOfMemoryError":  # torch's, which this module must not import
                raise ValueError(
                    "The GPU ran out of memory. Free it of other programs, or lower data.batch_size or "
                    "data.crop_size in training, and size or scales in scoring and prediction."
                ) from error
            raise

    def _main(self, flags: argparse.Namespace, files: ConfigFiles, arguments: list[Argument]) -> None:
        if flags.help:
            print(self._parser().format_help(), keys_help(files, flags.arguments), sep="\n")
        elif flags.cfg:
            config, schema = files.config(arguments), Schema(self.settings)
            own = {key: value for key, value in schema.defaults().items() if key not in schema.sections}
            print(to_yaml(self.resolve(config) if self.resolve else own | config), end="")
        else:
            job = None if flags.multirun else self.prepare(files, arguments)
            if is_first_rank():
                say(f"wsseg-{self.name} {wsseg.__version__}")  # PyTorch is about to take seconds to load.
            with self.running():
                if job is None:
                    Sweep(self.name, files, arguments, self.prepare, self._run_or_report).run()
                else:
                    self.run(job)

    def _run_or_report(self, job: Job[S]) -> float | None:
        try:
            with self.running():
                return self.run(job)
        except USER_ERRORS as error:
            report(error)
            raise

    def _parser(self) -> argparse.ArgumentParser:
        parser = argparse.ArgumentParser(
            prog=f"wsseg-{self.name}",
            usage="%(prog)s [options] [key=value ...]",
            description=textwrap.dedent(self.about).strip(),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            add_help=False,
            allow_abbrev=False,
        )
        add = parser.add_argument
        add("arguments", nargs="*", help=argparse.SUPPRESS)
        add("--help", "-h", action="store_true", help="show this page or, as in --help data, a group's keys")
        add("--version", action="version", version=f"wsseg {wsseg.__version__}")
        add("--cfg", "-c", choices=["job"], help="print the config and stop")
        add("--resolve", action="store_true", help=argparse.SUPPRESS)  # --cfg always resolves
        add("--multirun", "-m", action="store_true", help="one job for each value of key=a,b,c")
        add("--config-dir", "-cd", metavar="DIR", help="a folder with configs of your own")
        add("--config-name", "-cn", metavar="NAME", help="start from NAME.yaml in that folder")
        return parser


def import_quickly(name: str) -> None:
    """Import a module that brings in torch, with no garbage collection: that would take seconds."""
    if name not in sys.modules and gc.isenabled():
        gc.disable()
        try:
            importlib.import_module(name)
        finally:
            gc.freeze()
            gc.enable()


def report(error: BaseException) -> None:
    if os.environ.get("HYDRA_FULL_ERROR") == "1":
        raise error
    if any("your part" in note for note in getattr(error, "__notes__", ())):
        traceback.print_exception(error)
    else:
        say(f"Error: {error}", sys.stderr)


@contextlib.contextmanager
def _plain_warnings() -> Iterator[None]:
    """Each as one line, clear of the progress bar, and with no control character from a user's names."""

    def show(message: Warning | str, *_: object) -> None:
        text = "".join(
            each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in str(message)
        )
        say(f"Warning: {text}", sys.stderr)

    with warnings.catch_warnings():
        warnings.showwarning = show  # type: ignore[assignment]
        yield
