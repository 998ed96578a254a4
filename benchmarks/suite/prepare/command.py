"""Make the suite's sets from their public repositories."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.suite.keys import run_command
from benchmarks.suite.prepare.catalogue import SETS, PublicSet
from benchmarks.suite.prepare.repository import export
from benchmarks.suite.prepare.writing import LABELS, write_set
from wsseg.config.command import CommandSettings

ABOUT = f"""
Make the suite's sets from their public repositories. Each set stays under its makers' terms.

examples:
  python -m benchmarks.suite.prepare out=sets
  python -m benchmarks.suite.prepare out=sets sets=[glas,pets] source='clones/{{name}}'

sets: {", ".join(SETS)}
"""


@dataclass(frozen=True, kw_only=True)
class PrepareSettings(CommandSettings):
    out: str
    """The folder for the sets. One that is already there is left as it is."""
    sets: tuple[str, ...] | None = None
    """Which to make. null: all."""
    source: str = "https://github.com/{owner}/{name}.git"
    """Where each repository is: a URL, or the path of a git copy. `{owner}` and `{name}` are filled in."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.sets or ():
            if name not in SETS:
                raise ValueError(f"There is no set {name!r}. Choose from {', '.join(SETS)}.")


def main(argv: Sequence[str]) -> None:
    run_command(PrepareSettings, _run, ABOUT, argv)


def _run(settings: PrepareSettings) -> None:
    out = Path(settings.out).expanduser()
    (out / LABELS).mkdir(parents=True, exist_ok=True)
    for name in settings.sets or SETS:
        print(f"{name}: {SETS[name].credit}. Its makers' terms apply.", flush=True)
        if (out / name).exists():
            print(f"  {out / name} is already there.")
        elif (out / LABELS / name).exists():
            raise FileExistsError(f"{out / LABELS / name} is there without its set. Move it away.")
        else:
            print(f"  {_make(name, SETS[name], settings.source, out)}", flush=True)


def _make(name: str, public: PublicSet, source: str, out: Path) -> str:
    """A set appears only once it is whole."""
    owner, repository = public.repository.split("/")
    source = source.replace("{owner}", owner).replace("{name}", repository)
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=out) as draft:
        files, images, labels = (Path(draft, part) for part in ("files", "images", "labels"))
        export(source, public.commit, public.paths, files)
        train, val = write_set(public, files, images, labels)
        labels.rename(out / LABELS / name)
        images.rename(out / name)
    return f"Wrote {train:,} training and {val:,} val images to {out / name}."
