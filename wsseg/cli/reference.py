"""The keys of the settings classes as text: for --help, and as the manual's reference page."""

import dataclasses
import json
import textwrap
import typing
from collections.abc import Collection, Iterator

from wsseg.cli.compose import ConfigFiles
from wsseg.cli.schema import Key, Schema, nested_settings
from wsseg.config.command import Section
from wsseg.config.fields import Documented, Settings, documented

_WIDTH = 110


def keys_help(files: ConfigFiles, topics: Collection[str]) -> str:
    """The command's own keys, or those of the sections among `topics`."""
    schema, lines = Schema(files.settings), []
    if asked := [name for name in schema.sections if name in topics]:
        rows = {row.name: row for name in asked for row in section_rows(name, schema.sections[name])}
        return "\n".join(["keys:", *map(_help_entry, rows.values())])
    for row in documented(files.settings):
        if (section := schema.sections.get(row.name)) is None:
            lines.append(_help_entry(row))
        elif section.flat:
            lines += [f"\n{row.meaning}", *map(_help_entry, section_rows(row.name, section)), ""]
        else:
            keys = [key.partition(".")[2] for key in schema.keys if key.startswith(f"{row.name}.")]
            lines.append(_wrapped(f"{row.name}.*", f"{row.meaning} Keys: {', '.join(keys)}."))
    groups = [f"  {group}={'|'.join(files.options(group))}" for group in files.groups()]
    return "\n".join([*(["groups:", *groups, ""] if groups else []), "keys:", *lines]).rstrip()


def section_rows(name: str, section: Section) -> Iterator[Documented]:
    for variant in section.variants.values():
        for row in rows_of(variant, "" if section.flat else f"{name}."):
            if row.name.rpartition(".")[2] not in section.without:
                yield row._replace(default=None) if section.open_values else row


def rows_of(settings: type[Settings], prefix: str = "") -> Iterator[Documented]:
    kinds = typing.get_type_hints(settings, include_extras=True)
    for row in documented(settings):
        if inner := nested_settings(Key(kinds[row.name], None, False)):
            yield from rows_of(inner, f"{prefix}{row.name}.")
        else:
            yield row._replace(name=prefix + row.name)


def _help_entry(row: Documented) -> str:
    return _wrapped(f"{row.name}={as_typed(row.default)}", row.meaning)


def _wrapped(head: str, text: str) -> str:
    return textwrap.fill(
        text.replace("`", "") or ".", _WIDTH, initial_indent=f"  {head:<26} ", subsequent_indent=" " * 29
    )


def as_typed(value: object) -> str:
    """As on the command line."""
    if value is dataclasses.MISSING:
        return "(required)"
    return json.dumps(value, separators=(",", ":")).replace('"', "")
