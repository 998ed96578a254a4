"""Write docs/reference.md from the settings classes. Run it after changing a key or its description."""

import dataclasses
import inspect
import pkgutil
import re
import sys
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import wsseg.method  # noqa: E402
from wsseg.cli.command import Command  # noqa: E402
from wsseg.cli.reference import as_typed, rows_of  # noqa: E402
from wsseg.cli.schema import Schema  # noqa: E402
from wsseg.config.data import DATA_SETTINGS, DataSettings  # noqa: E402
from wsseg.config.fields import Documented, Settings  # noqa: E402
from wsseg.config.inference import InferenceSettings  # noqa: E402
from wsseg.config.method import MethodSettings  # noqa: E402
from wsseg.config.model import ModelSettings  # noqa: E402
from wsseg.config.run import TrainerSettings, WandbSettings  # noqa: E402

PAGE = ROOT / "docs" / "reference.md"
OPENING = """# Reference

Every key of every command, and the fields of the method's parts. [config.md](config.md) says how to set them.
`python scripts/reference.py` makes this page from the settings classes: change those, and not the page.
"""
GROUPS = {
    "model": (
        ModelSettings,
        "`auto` leaves a value to be [chosen](config.md#what-is-chosen-for-you).",
    ),
    "method": (MethodSettings, "The defaults are those of `method=ensemble`; see [method.md](method.md)."),
    "inference": (
        InferenceSettings,
        "The test-time settings. Training chooses those that you leave open, to suit the method, and stores "
        "them in the checkpoint. The other commands take them with no prefix, in place of the stored ones.",
    ),
    "trainer": (TrainerSettings, "Give any other argument of Lightning's Trainer with a plus sign."),
    "logger": (WandbSettings, "All but `name` are for `logger=wandb`."),
}


def page() -> str:
    scripts = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["scripts"]
    commands = [pkgutil.resolve_name(entry) for entry in scripts.values()]
    blocks = [OPENING, *(block for command in commands for block in _command(command)), *_data()]
    for name, (settings, about) in GROUPS.items():
        blocks += [f"## `{name}.*`\n\n{about}\n", _table(rows_of(settings, f"{name}."), missing="chosen")]
    return "\n".join([*blocks, *_parts()])


def _command(command: Command) -> Iterator[str]:
    sections = Schema(command.settings).sections
    summary = " ".join(command.about.strip().partition("\n\n")[0].split())
    yield f"## `wsseg-{command.name}`\n\n{summary}\n"
    rows = []
    for row in rows_of(command.settings):
        if (section := sections.get(row.name)) is None:
            rows.append(row)
        elif not section.flat:
            rows.append(Documented(f"{row.name}.*", f"[see below](#{row.name})", None, row.meaning))
        else:
            [variant] = section.variants.values()
            own = [
                each._replace(default=None) for each in rows_of(variant) if each.name not in section.without
            ]
            names = "`, `".join(each.name for each in own)
            is_below = variant is InferenceSettings
            rows += [Documented(names, "[see below](#inference)", None, row.meaning)] if is_below else own
    yield _table(rows)


def _data() -> Iterator[str]:
    common = list(rows_of(DataSettings, "data."))
    yield f"## `data.*`\n\nFor every `data=`; see [data.md](data.md).\n\n{_table(common[1:])}"
    readers = {
        name: list(rows_of(settings, "data."))[len(common) :] for name, settings in DATA_SETTINGS.items()
    }
    shared = [row for row in readers["folder"] if row in readers["voc"]]
    yield f"For every `data=` that reads files:\n\n{_table(shared)}"
    for name, rows in readers.items():
        own = [row for row in rows if row not in shared]
        yield f"### `data={name}`\n\n{inspect.getdoc(DATA_SETTINGS[name])}\n\n{_table(own)}"


def _parts() -> Iterator[str]:
    yield "## The parts in `wsseg.method`\n\nGive a field as an argument, in Python or beside a `_target_`.\n"
    for name in wsseg.method.__all__:
        part = getattr(wsseg.method, name)
        if isinstance(part, type) and issubclass(part, Settings):
            summary = " ".join((inspect.getdoc(part) or "").partition("\n\n")[0].split())
            yield f"### `{name}`\n\n{summary}\n\n{_table(rows_of(part))}"


def _table(rows: Iterable[Documented], missing: str = "required") -> str:
    lines = ["| Key | Takes | Default | Meaning |", "|---|---|---|---|"]
    for name, takes, default, meaning in rows:
        shown = missing if default is dataclasses.MISSING else f"`{as_typed(default)}`"
        meaning = re.sub(r"(`.*?`)|<", lambda match: match[1] or "&lt;", meaning)
        cells = (f"`{name}`", takes, "" if name.endswith("*") else shown, meaning)
        lines.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
