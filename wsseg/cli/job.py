"""One run of a command: its config as plain values, and its output folder."""

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from wsseg.cli import keys
from wsseg.cli.config import ConfigFiles, resolve
from wsseg.cli.keys import assign, leaves, select
from wsseg.cli.overrides import Override, escape
from wsseg.training.run.folder import claim_folder


@dataclass(frozen=True)
class Job:
    command: str
    files: ConfigFiles
    overrides: tuple[Override, ...]
    sweep: str | None = None  # the name that the jobs of one --multirun share
    config: dict[str, Any] = field(default_factory=dict)
    choices: dict[str, str | None] = field(default_factory=dict)  # the option chosen in each group
    cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)  # closed when the job ends

    @property
    def typed(self) -> frozenset[str]:
        """The groups and dotted keys on the command line."""
        return frozenset(override.key for override in self.overrides)

    @property
    def arguments(self) -> tuple[str, ...]:
        """The command line that runs this job alone."""
        flags = [f"--config-dir={self.files.user_folder}"] * (self.files.user_folder is not None)
        flags += [f"--config-name={self.files.name}"] * (self.files.name != self.command)
        return (*flags, *map(str, self.overrides))

    def draft(self) -> "Job":
        """Compose with no checks, for a first look: the groups that declare a key may not be chosen yet."""
        return self._compose((), {}, check=False)

    def compose(self, groups: Sequence[str] = (), saved: Mapping[str, Any] | None = None) -> "Job":
        """Compose with further choices such as "model=resnet50", and check the keys and their types.

        The top-level entries of `saved` replace those of the YAML files, except for groups that the user
        chose; typed values go on top. `saved` comes from checkpoints, so its strings are never resolved.
        """
        return self._compose(groups, saved or {}, check=True)

    def claim_out(self, *names: str) -> Path:
        """Create the output folder, keep other commands out of it until the job ends, and return it.

        Without `overwrite=true`, refuse a folder that holds one of `names` or, given no names, anything.
        """
        overwrite = bool(self.config.get("overwrite"))
        out = self.cleanup.enter_context(claim_folder(self.command, self.config.get("out"), overwrite, names))
        self.config["out"] = str(out)
        return out

    def _compose(self, groups: Sequence[str], saved: Mapping[str, Any], check: bool) -> "Job":
        files = self.files
        latest = {each.key: each for each in (*self.overrides, *map(Override.parse, groups))}
        if (model := latest.get("model")) and model.text.startswith("timm/"):
            latest = {"model.name": Override("+", "model.name", model.text), **latest}
        selections = [override for override in latest.values() if files.selects_group(override)]
        config, choices = files.load(selections)
        saved = {key: value for key, value in saved.items() if key not in self.typed & set(choices)}
        written = {key: config[key] for key in config if key not in saved}
        keys.check_nesting(written, files.defaults, files.groups.keys() - {"experiment"})
        from_files = dict(leaves(written))
        config = files.completed(config | escape(saved))
        older = tuple(f"{group}." for group in files.groups if group in saved or not choices.get(group))
        known = [*dict(leaves(config)), *choices, *(key for key in files.defaults if key.startswith(older))]

        for change in latest.values():
            if change not in selections:
                if check and not change.prefix.startswith("+"):
                    keys.check_typed_key(change.key, config, known)
                change.apply(config)
        interpolated, config = tuple(re.findall(r"\$\{([\w.]+)", str(config))), resolve(config)
        if check:
            keys.check_file_keys(
                [key for key in from_files if not key.startswith(interpolated)], config, files.defaults
            )
            keys.check_types(config, files.defaults)
        for key in keys.PATH_KEYS:
            if isinstance(path := select(config, key), str) and not os.path.lexists(path):
                assign(config, key, os.path.expanduser(path))
        return replace(self, config=config, choices=choices)
