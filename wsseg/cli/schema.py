"""A command's keys, as its settings class declares them, and the check of a config against them."""

import dataclasses
import difflib
import os
import typing
import warnings
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from wsseg.config.command import CommandSettings, Section, Values
from wsseg.config.data import LABEL_KEYS
from wsseg.config.fields import Settings, checked, did_you_mean


class Key(NamedTuple):
    kind: Any  # its annotation
    default: Any  # `dataclasses.MISSING` if it has none
    open: bool  # null and "auto" leave the choice to wsseg

    @property
    def options(self) -> list[Any]:
        """The annotation's alternatives."""
        is_union = typing.get_origin(self.kind) in (typing.Union, type(int | None))
        return list(typing.get_args(self.kind)) if is_union else [self.kind]

    @property
    def is_required(self) -> bool:
        return self.default is dataclasses.MISSING and not self.open

    @property
    def takes_words(self) -> bool:
        return any(option in (tuple[str, ...], tuple[Any, ...]) for option in self.options)

    @property
    def takes_text(self) -> bool:
        return self.takes_words or str in self.options

    @property
    def keywords(self) -> dict[str, Any]:
        """What is no text, even for a key that takes text."""
        return {"null": None} | ({"false": False} if Literal[False] in self.options else {})


class Schema:
    """The dotted keys of `settings`. A section has those of the variant that `config` names, or of all."""

    def __init__(self, settings: type[CommandSettings], config: Values | None = None) -> None:
        self.settings = settings
        self.inputs = [key for base in settings.__mro__ for key in vars(base).get("inputs", ())]
        self.keys: dict[str, Key] = {}
        self.sections = {
            field.name: field.metadata[Section] for field in dataclasses.fields(settings) if field.metadata
        }
        self._add(settings, "", self.sections, open_values=False)
        for name, section in self.sections.items():
            chosen = section.variants.get(str(select(config, f"{name}.name")))
            for variant in [chosen] if chosen else section.variants.values():
                self._add(variant, "" if section.flat else f"{name}.", section.without, section.open_values)

    def _add(
        self, settings: type[Settings], prefix: str, without: Collection[str], open_values: bool
    ) -> None:
        kinds = typing.get_type_hints(settings, include_extras=True)
        for field in (field for field in dataclasses.fields(settings) if field.name not in without):
            key = Key(kinds[field.name], field.default, open_values)
            if inner := nested_settings(key):
                self._add(inner, f"{prefix}{field.name}.", (), open_values)
            else:
                self.keys[prefix + field.name] = key

    def defaults(self) -> Values:
        """Of the keys that have one. An open key has none until the config is resolved."""
        config: Values = {}
        for name, key in self.keys.items():
            if not key.open and key.default is not dataclasses.MISSING:
                assign(config, name, plain(key.default))
        return config

    def check(self, config: Values, typed: Mapping[str, bool], quoted: Collection[str]) -> Values:
        """`config` with each value in its key's type. Raises a ValueError that names a wrong key or value.

        Args:
            typed: the keys on the command line, and whether each has a plus sign or is in a config file.
            quoted: the keys that a `${...}` refers to.
        """
        result: Values = {}
        for name, value in self._entries(config):
            if value == "???" and name not in typed:
                raise _required(name)
            if "_target_" in self._open_section(name, config):  # Its keys are the user's arguments.
                assign(result, name, value)
            elif key := self.keys.get(name):
                if value is None and key.is_required:
                    raise _required(name)
                if not (key.open and value in (None, "auto")):
                    value = plain(checked(name, value, key.kind))
                assign(
                    result, name, _with_home(value) if name in self.inputs or "~/" in str(value) else value
                )
            elif self._keeps_unknown(name, config, typed, quoted):
                assign(result, name, value)
        return result

    def build(self, config: Values) -> Any:
        """The settings of a checked config."""
        values = {}
        for field in dataclasses.fields(self.settings):
            if (section := self.sections.get(field.name)) and section.flat:
                [variant] = section.variants.values()
                names = [
                    each.name for each in dataclasses.fields(variant) if each.name not in section.without
                ]
                values[field.name] = {
                    key: config[key] for key in names if config.get(key) not in (None, "auto")
                }
            elif field.name in config:
                values[field.name] = config[field.name]
            elif field.name in self.keys and self.keys[field.name].is_required:
                raise _required(field.name)
        return self.settings.from_dict(values)

    def require_inputs(self, config: Values) -> None:
        root = select(config, "data.root")
        for key in self.inputs:
            value, may_be_in_root = select(config, key), root and key.removeprefix("data.") in LABEL_KEYS
            for path in [value] if isinstance(value, str) else value or ():
                if not (may_be_in_root and Path(root, path).exists()):
                    require_path(key, path)

    def _entries(self, config: Values, prefix: str = "") -> Iterator[tuple[str, Any]]:
        """Each dotted key and its value. The value of one of ours, or of an unknown key, may be a mapping."""
        for name, value in config.items():
            key = f"{prefix}{name}"
            if "." in str(name) and key in self.keys:
                nested = name.replace(".", ": {") + ": ..." + "}" * name.count(".")
                raise ValueError(f"A config file has '{name}' as one name. Write it as {nested}")
            if not any(other.startswith(f"{key}.") for other in self.keys):
                yield key, value
            elif isinstance(value, dict):
                yield from self._entries(value, f"{key}.")
            elif value is not None:
                hint = f" In a config file, choose an option with defaults: [override /{key}: {value}]"
                raise ValueError(
                    f"'{key}' takes keys of its own, got {value!r}.{hint * (key in self.sections)}"
                )

    def _open_section(self, name: str, config: Values) -> Values:
        """The values of the section that `name` lies in, if that takes further keys."""
        top = name.partition(".")[0]
        return config[top] if top in self.sections and self.sections[top].open_keys else {}

    def _keeps_unknown(
        self, name: str, config: Values, typed: Mapping[str, bool], quoted: Collection[str]
    ) -> bool:
        """A key that we lack is a slip if it was typed or is like one of ours, and else the user's own."""
        is_nested = "." in name
        known = [*self.keys, *(key for key, section in self.sections.items() if not section.flat)]
        takes_any = bool(self._open_section(name, config))
        pluses = [plus for key, plus in typed.items() if _overlap(key, name)]
        if pluses and not (all(pluses) and (takes_any or not is_nested)):
            word = next(key for key in (*typed, name) if f"{key}.".startswith(f"{name}."))
            hint = did_you_mean(word, known) + f" To pass it on, write +{word}=..." * takes_any
            raise ValueError(f"Unknown key '{word}'.{hint or ' --help lists the keys.'}")
        if not (pluses or takes_any or any(_overlap(key, name) for key in quoted)):
            hint = did_you_mean(name, known, cutoff=0.85 if is_nested else 0.8)
            # With equal values it is harmless: a saved config keeps the keys that once served a ${...}.
            if hint and select(config, hint.split("'")[1], ...) != select(config, name):
                raise ValueError(f"Unknown key '{name}' in a config file.{hint}")
            if not hint:
                warnings.warn(f"'{name}' in a config file is no key of wsseg.", stacklevel=1)
        return takes_any or not is_nested


def nested_settings(key: Key) -> type[Settings] | None:
    return next((each for each in key.options if isinstance(each, type) and issubclass(each, Settings)), None)


def select(config: Any, key: str, default: Any = None) -> Any:
    for name in key.split("."):
        if not isinstance(config, Mapping) or name not in config:
            return default
        config = config[name]
    return config


def assign(config: Values, key: str, value: Any) -> None:
    *parents, last = key.split(".")
    for name in parents:
        if not isinstance(config.get(name), dict):
            config[name] = {}
        config = config[name]
    config[last] = value


def remove(config: Values, key: str) -> None:
    parent, _, last = key.rpartition(".")
    if isinstance(holder := select(config, parent) if parent else config, dict):
        holder.pop(last, None)


def plain(value: Any) -> Any:
    return [plain(item) for item in value] if isinstance(value, tuple) else value


def require_path(key: str, path: str) -> None:
    if not os.path.exists(path):
        parent = Path(path).parent
        names = os.listdir(parent)[:1000] if parent.is_dir() else []
        nearest = difflib.get_close_matches(Path(path).name, names, n=1)
        hint = f" Did you mean '{nearest[0]}'?" if nearest else ""
        raise FileNotFoundError(f"{key}: there is no file or folder '{path}'.{hint}")


def _required(key: str) -> ValueError:
    return ValueError(f"'{key}' is required: add {key}=... to the command. --help shows examples.")


def _overlap(key: str, other: str) -> bool:
    """Whether one is the other, or lies within it."""
    return f"{key}.".startswith(f"{other}.") or f"{other}.".startswith(f"{key}.")


def _with_home(value: Any) -> Any:
    """A shell expands `~` after `out=`, but not after `data.root=`, nor in quotes or in a file."""
    if isinstance(value, list):
        return [_with_home(item) for item in value]
    return os.path.expanduser(value) if isinstance(value, str) and not os.path.lexists(value) else value
