"""The `key=value` arguments of the suite's two commands, read as wsseg's own commands read theirs."""

import sys
from collections.abc import Callable, Sequence
from typing import TypeVar

from wsseg.cli.arguments import Argument
from wsseg.cli.compose import ConfigFiles
from wsseg.cli.reference import keys_help
from wsseg.cli.schema import Schema
from wsseg.config.command import CommandSettings

S = TypeVar("S", bound=CommandSettings)


def run_command(settings: type[S], run: Callable[[S], None], about: str, argv: Sequence[str]) -> None:
    """Call `run` with the checked keys. A user's mistake ends in one message."""
    files = ConfigFiles(settings, None, None)
    if not argv or {"-h", "--help"} & set(argv):
        print(about.strip(), keys_help(files, []), sep="\n\n")
        return
    try:
        run(Schema(settings).build(files.config([Argument.parse(argument) for argument in argv])))
    except (ValueError, OSError) as error:
        sys.exit(f"Error: {error}")
